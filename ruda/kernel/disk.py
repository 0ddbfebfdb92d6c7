"""Compiled code on disk. A damaged file, or a folder that cannot be written, only costs time."""

import contextlib
import hashlib
import os
import secrets
from collections.abc import Callable
from pathlib import Path

import platformdirs

from .notice import compiling


def folder() -> Path | None:
    """None for a user without a home folder, who has chosen no other."""
    try:
        if chosen := os.environ.get("RUDA_CACHE_DIR"):
            return Path(chosen).expanduser() / "kernels"
        default = Path(platformdirs.user_cache_dir("ruda"))
    except (OSError, RuntimeError, ValueError):
        return None
    return default / "kernels" if default.is_absolute() else None  # "~" was not expanded


def cached(name: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, which `name` must identify."""
    build = compiling()(build)
    if (parent := folder()) is None:
        return build()
    with contextlib.suppress(OSError):
        content = (parent / name).read_bytes()
        if content[:32] == _checksum(name, content[32:]):
            return content[32:]
    code = build()
    with contextlib.suppress(OSError):
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Not `tempfile`, which on Windows tries for hours in a folder that it may not write to.
        draft = parent / f"draft_{secrets.token_hex(8)}"
        try:
            draft.write_bytes(_checksum(name, code) + code)
            draft.replace(parent / name)
        finally:
            draft.unlink(missing_ok=True)
    return code


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()
