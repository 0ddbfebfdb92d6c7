"""Plain trees of arrays and scalars, to and from files. Loading runs no code."""

from ruda.record.errors import RecorderError
from ruda.record.native import MsgpackRecorder

__all__ = ["MsgpackRecorder", "RecorderError"]
