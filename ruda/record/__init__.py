"""Plain trees of arrays and scalars, to and from files. Loading runs no code."""

from ruda.record.burn import BurnRecorder
from ruda.record.burnpack import BurnpackRecorder
from ruda.record.errors import RecorderError
from ruda.record.loading import load_any
from ruda.record.native import MsgpackRecorder
from ruda.record.safetensors import SafetensorsRecorder

__all__ = [
    "BurnRecorder",
    "BurnpackRecorder",
    "MsgpackRecorder",
    "RecorderError",
    "SafetensorsRecorder",
    "load_any",
]
