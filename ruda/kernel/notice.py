"""Tells a person at a terminal why a first call takes long."""

import contextlib
import sys
import time
from collections.abc import Iterator

PATIENCE = 3.0  # seconds of compiling, with no longer break between two kernels

_spent, _last_end, _has_told = 0.0, 0.0, False


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Stands around the compilation of one kernel. A process gives the notice at most once."""
    global _spent, _last_end, _has_told
    start = time.monotonic()
    _spent = _spent if start - _last_end < PATIENCE else 0.0
    if _spent > PATIENCE and not _has_told:
        _has_told = True
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it is missing or closed
            if sys.stderr.isatty():
                print("ruda: compiling kernels, which are kept for later runs", file=sys.stderr)
    yield
    _last_end = time.monotonic()
    _spent += _last_end - start
