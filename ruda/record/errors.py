"""The one exception of this package, and helpers that word it and its warnings."""

import errno
import inspect
import reprlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

RESTORE = "restore it from a copy, or use an earlier one"
_REMEDIES = {
    errno.ENOENT: "check the path",
    errno.ENOSPC: "free some space, or use another disk",
    errno.EDQUOT: "free some space, or use another disk",
    errno.EFBIG: "raise the limit on file size, or use another disk",
    errno.EACCES: "check the permissions of the file and its folder",
    errno.EPERM: "check the permissions of the file and its folder",
    errno.EROFS: "use a folder that can be written to",
}


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring, self.maxlevel = 200, 2

    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print an int of thousands of digits.
        return repr(x) if x.bit_length() <= 256 else f"<int of {x.bit_length()} bits>"


class RecorderError(Exception):
    """A record could not be saved or loaded. An `OSError` behind it is its `__cause__`."""


def warn(message: str) -> None:
    """Warn at the line of the user's program, however deep in ruda the cause was found."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("ruda.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def brief(value: object) -> str:
    """A `repr` that stays short and printable, whatever a file holds."""
    return _Brief().repr(value)


def expect(value: Any, kind: type[T], what: str) -> T:
    """Return `value` if its type is exactly `kind`, so that True is not taken for an int."""
    if type(value) is not kind:
        raise RecorderError(f"{what} must be of type {kind.__name__}, but is {brief(value)}")
    return value


@contextmanager
def attempting(action: str) -> Iterator[None]:
    """Report a failure inside the block as a `RecorderError` that starts "cannot `action`"."""
    try:
        yield
    except RecorderError as error:
        error.args = (f"cannot {action}: {error}",)
        raise
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "check the path and the disk")
        raise RecorderError(f"cannot {action}: {error.strerror or error}; {remedy}") from error
    except UnicodeEncodeError as error:
        raise RecorderError(
            f"cannot {action}: {brief(error.object)} is not valid Unicode; rename it"
        ) from error
