"""Writing through the safetensors library, which is imported on first use."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ruda.record.arrays import Array, StoredArray
from ruda.record.errors import RecorderError


def write(tensors: dict[str, StoredArray], metadata: dict[str, str], path: Path) -> None:
    """Write one file, not yet atomically."""
    with _library("the write failed ({}); check the free space and the permissions") as library:
        library.numpy.save_file(_contiguous(tensors), path, metadata or None)


def encode(tensors: dict[str, StoredArray], metadata: dict[str, str]) -> bytes:
    """The bytes of one file."""
    with _library("safetensors refused it ({}); use MsgpackRecorder") as library:
        return bytes(library.numpy.save(_contiguous(tensors), metadata))


def _contiguous(tensors: dict[str, StoredArray]) -> dict[str, Array]:
    # The library takes an array's memory as it lies, whatever the strides.
    return {name: stored.whole() for name, stored in tensors.items()}


@contextmanager
def _library(failure: str) -> Iterator[Any]:
    """Yield the library, and report its errors in the `failure` template."""
    try:
        library = importlib.import_module("safetensors")
        importlib.import_module("safetensors.numpy")
    except ImportError as error:
        raise RecorderError(
            "safetensors is not installed: pip install safetensors ml_dtypes"
        ) from error
    try:
        yield library
    except library.SafetensorError as error:
        raise RecorderError(failure.format(error)) from error
