"""Compiled kernels, kept in memory and on disk.

The disk holds object code, so a process that finds its kernels there imports no compiler.
"""

import ctypes
import functools
import hashlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

import numpy as np

from .. import disk
from . import linker, machine
from .buffers import give_back
from .isolation import KernelError, isolated

FOR_NUMBA = "# numba\n"  # the first line of a source that numba is to compile
compiled = 0  # kernels that this process had to compile
# numba's settings that do not reach the code, and that often differ from one process to the next.
_IDLE_SETTINGS = ("NUMBA_NUM_THREADS", "NUMBA_THREADING_LAYER", "NUMBA_CACHE_DIR", "NUMBA_CUDA")


@isolated
def address(source: str) -> int:
    """The address of the function `kernel(args, arrays, task)` that `source` defines."""
    symbol = "ruda_" + hashlib.sha256(_toolchain() + source.encode()).hexdigest()[:32]
    return linker.load(disk.cached(symbol, lambda: _compile(source, symbol)), symbol)


def _compile(source: str, symbol: str) -> bytes:
    global compiled
    give_back()  # LLVM ends the process if it runs out of memory
    compiler = _compiler("jitted" if source.startswith(FOR_NUMBA) else "compiler")
    code: bytes = compiler.object_code(source, symbol)
    compiled += 1
    return code


@isolated
def _compiler(name: str) -> ModuleType:
    """Isolated on its own, so that a numba that fails is not imported again for each kernel."""
    if name == "jitted":
        if importlib.util.find_spec("numba") is None:
            raise KernelError("numba is not installed")
        if importlib.import_module("numba").config.DISABLE_JIT:
            raise KernelError("NUMBA_DISABLE_JIT is set")
    return importlib.import_module(f".native.{name}", __package__)


@functools.cache
def _toolchain() -> bytes:
    """Everything besides its source that a kernel's code depends on."""
    _check_object_layout()
    here, numba = Path(__file__).parent, importlib.util.find_spec("numba")
    files = [here / "machine.py", here / "linker.py", *sorted(here.glob("native/*.py"))]
    if numba is not None and numba.origin is not None:
        of_numba = [Path(numba.origin).with_name("_version.py"), Path(".numba_config.yaml")]
        files += filter(os.path.isfile, of_numba)
    return hashlib.sha256(repr(_facts()).encode() + b"".join(map(Path.read_bytes, files))).digest()


def _facts() -> dict[str, object]:
    import llvmlite

    settings = [name for name in sorted(os.environ) if name.startswith("NUMBA_")]
    return {
        "python": (sys.implementation.name, sys.version_info[:2], getattr(sys, "abiflags", "")),
        "layout": (object.__basicsize__, tuple.__basicsize__, np.ndarray.__basicsize__),
        "numpy": np.__version__,
        "platform": (sys.platform, sys.byteorder, ctypes.sizeof(ctypes.c_void_p)),
        "cpu": (machine.cpu(), machine.lanes()),
        "llvm": (llvmlite.__version__, machine.llvm().llvm_version_info),
        "settings": {x: os.environ[x] for x in settings if not x.startswith(_IDLE_SETTINGS)},
    }


def _check_object_layout() -> None:
    """Kernels find an array's data from a tuple's address, as `native.intrinsics.data` does."""

    def word(address: int) -> int:
        return ctypes.c_uint64.from_address(address).value

    arrays = (np.zeros(1),)
    if not (
        sys.implementation.name == "cpython"
        and ctypes.sizeof(ctypes.c_void_p) == 8
        and word(id(arrays) + tuple.__basicsize__) == id(arrays[0])
        and word(id(arrays[0]) + object.__basicsize__) == arrays[0].ctypes.data
    ):
        raise KernelError("kernels need the object layout of a 64-bit CPython")
