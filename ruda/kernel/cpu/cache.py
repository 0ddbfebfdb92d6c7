"""Compiled kernels, kept in memory and on disk.

The disk holds object code, so a process that finds its kernels there does not even import numba.
"""

import functools
import hashlib
import importlib.util
import os
import threading
from pathlib import Path

from .. import disk
from . import machine

compiled = 0  # kernels that this process had to compile


@functools.cache
def _toolchain() -> bytes:
    """Everything besides its source that a kernel's code depends on."""
    here, numba = Path(__file__).parent, importlib.util.find_spec("numba")
    if numba is None or numba.origin is None:
        raise ImportError("ruda compiles its kernels with numba: pip install numba")
    version = Path(numba.origin).with_name("_version.py")
    files = [
        here / "machine.py",
        *sorted(here.glob("native/*.py")),
        *filter(Path.exists, [version]),
    ]
    facts = (machine.cpu(), machine.lanes(), machine.llvm().llvm_version_info)
    return hashlib.sha256(repr(facts).encode() + b"".join(map(Path.read_bytes, files))).digest()


_addresses: dict[str, int] = {}


def address(source: str) -> int:
    """The address of the function `kernel(args, arrays, task)` that `source` defines."""
    with machine.lock:
        if source not in _addresses:
            symbol = "ruda_" + hashlib.sha256(_toolchain() + source.encode()).hexdigest()[:32]
            code = disk.cached(symbol, lambda: _compile(source, symbol))
            _addresses[source] = machine.load(code, symbol)
        return _addresses[source]


def _compile(source: str, symbol: str) -> bytes:
    from .native.compiler import object_code

    global compiled
    compiled += 1
    return object_code(source, symbol)


def _renew_lock() -> None:
    machine.lock = threading.RLock()


if hasattr(os, "register_at_fork"):  # a child must not inherit a half-loaded kernel
    os.register_at_fork(
        before=lambda: machine.lock.acquire(),
        after_in_parent=lambda: machine.lock.release(),
        after_in_child=_renew_lock,
    )
