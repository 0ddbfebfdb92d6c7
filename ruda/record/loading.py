"""Loading a file of any format."""

import os
from typing import Any

from ruda.record.burn import BurnRecorder
from ruda.record.burnpack import BurnpackRecorder
from ruda.record.errors import RecorderError, attempting
from ruda.record.files import open_regular
from ruda.record.formats import HEAD_SIZE, Format, identify
from ruda.record.native import MsgpackRecorder
from ruda.record.paths import FilePath, located
from ruda.record.safetensors import SafetensorsRecorder


def format_of(path: FilePath) -> Format:
    """The format of a file, by its content."""
    with attempting(f"load {os.fspath(path)!r}"), open_regular(located(path)) as file:
        head = file.read(HEAD_SIZE)
        found = identify(head)
        if found is None:
            cause = f"it starts with {head[:16]!r}" if head else "it is empty"
            raise RecorderError(f"{cause}, so it is not a whole ruda, Burn or safetensors file")
        return found


def load_any(path: FilePath) -> Any:
    """The plain tree in a ruda, Burn or safetensors file. The content decides, not the name."""
    match format_of(path):
        case "ruda":
            return MsgpackRecorder().load(path)
        case "Burn":
            return BurnRecorder().load(path)
        case "burnpack":
            return BurnpackRecorder().load(path)
        case "safetensors":
            return SafetensorsRecorder().load(path)
