"""The calls into the safetensors library, which is imported on first use."""

import importlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ruda.record import arrays, formats
from ruda.record.arrays import Array, StoredArray
from ruda.record.errors import RESTORE, RecorderError, attempting, brief, expect


def write(tensors: dict[str, StoredArray], metadata: dict[str, str], path: Path) -> None:
    """Write one file, not yet atomically."""
    with _library("the write failed ({}); check the free space and the permissions") as library:
        library.numpy.save_file(_contiguous(tensors), path, metadata or None)


def encode(tensors: dict[str, StoredArray], metadata: dict[str, str]) -> bytes:
    """The bytes of one file."""
    with _library("safetensors refused it ({}); use MsgpackRecorder") as library:
        return bytes(library.numpy.save(_contiguous(tensors), metadata))


def decode(data: bytes) -> tuple[dict[str, Array], dict[str, Any]]:
    """The tensors and the metadata in the bytes of one file."""
    formats.refuse_other(data[: formats.HEAD_SIZE], "safetensors")
    with _library(f"it is truncated, damaged or not safetensors ({{}}); {RESTORE}") as library:
        entries = dict(library.deserialize(data))
    # The library has checked the header, but returns neither its metadata nor its order.
    header = parse_json(data[8 : 8 + int.from_bytes(data[:8], "little")], "the header")
    del data
    tensors = {name: _array(name, entries.pop(name)) for name in header if name in entries}
    return tensors, header.get("__metadata__") or {}


def parse_json(text: str | bytes, what: str) -> dict[str, Any]:
    """A JSON object that came from a file."""
    try:
        return expect(json.loads(text), dict, what)
    except (ValueError, RecursionError) as error:
        raise RecorderError(
            f"{what} is not valid JSON ({error}); correct it, or {RESTORE}"
        ) from None


def _array(name: str, entry: dict[str, Any]) -> Array:
    is_bool = entry["dtype"] == "BOOL"
    with attempting(f"read {brief(name)}"):
        dtype_name = "uint8" if is_bool else arrays.LONG_NAMES.get(entry["dtype"], entry["dtype"])
        dtype = arrays.dtype_named(dtype_name)
        array = arrays.array_from_bytes(entry["data"], dtype, entry["shape"])
    return array.astype(bool) if is_bool else array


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
