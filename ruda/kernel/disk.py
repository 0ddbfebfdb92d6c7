"""Compiled code on disk. A damaged file, or a folder that cannot be written, only costs time."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs


def folder() -> Path:
    return Path(os.environ.get("RUDA_CACHE_DIR") or platformdirs.user_cache_dir("ruda"), "kernels")


def cached(name: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, which `name` must identify."""
    path = folder() / name
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if content[:32] == _checksum(name, content[32:]):
            return content[32:]
    code = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(_checksum(name, code) + code)
        os.replace(file.name, path)
    return code


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()
