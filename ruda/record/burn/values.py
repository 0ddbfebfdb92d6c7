"""Burn's tensors and parameter ids."""

import base64
import hashlib
import os
import re
from typing import Any

import numpy as np

from ruda.record import arrays
from ruda.record.arrays import Array, StoredArray
from ruda.record.errors import RecorderError, brief, expect
from ruda.record.modules import ID_PATTERN
from ruda.record.packing import MAX_CHUNK
from ruda.tensor.dtypes import DType

_BOOL_STORAGE = [
    ("Bool", "uint8"),
    ({"Bool": "Native"}, "uint8"),
    ({"Bool": "U8"}, "uint8"),
    ({"Bool": "U32"}, "uint32"),
]


def print_id(data: bytes) -> str:
    """The printed form of the 8 little-endian bytes of an id."""
    return base64.b32hexencode(data).decode().rstrip("=").lower()


def random_id() -> str:
    """A fresh id, for a parameter that has none."""
    return print_id(os.urandom(8))


def id_number(text: str) -> int:
    """The number that a printed id stands for."""
    return int.from_bytes(base64.b32hexdecode(f"{text}===", casefold=True), "little")


def read_id(text: Any) -> str:
    """An id of any Burn version in today's form. One id always gives the same result."""
    if ID_PATTERN.fullmatch(expect(text, str, "an id")):
        return str(text)
    if re.fullmatch("[0-9a-v]{10}", text):
        return f"{text}000"
    return print_id(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:8])


def write_tensor(stored: StoredArray) -> dict[str, Any]:
    """Burn 0.21's form of an array. The bytes stay unconverted until they are written."""
    if stored.nbytes > MAX_CHUNK:
        raise RecorderError(
            f"{brief(stored.path)} is over Burn's limit of 4 GiB a tensor; use MsgpackRecorder"
        )
    return {"bytes": stored, "shape": list(stored.array.shape), "dtype": write_dtype(stored.dtype)}


def write_dtype(dtype: DType) -> str | dict[str, str]:
    """A dtype as Burn spells it since 0.21."""
    return arrays.SHORT_NAMES.get(dtype.name, {"Bool": "Native"})


def read_dtype(spelling: object) -> tuple[DType, DType]:
    """The dtype of a tensor's bytes, and that of its values. They differ only for bools."""
    for bool_spelling, storage in _BOOL_STORAGE:
        if spelling == bool_spelling:
            return np.dtype(storage), np.dtype(bool)
    if type(spelling) is dict and "QFloat" in spelling:
        raise RecorderError("it is quantized (QFloat); dequantize it in Burn and save it again")
    # Flex32 is stored as float32. It only lets a GPU compute with less precision.
    dtype = _dtype("F32" if spelling == "Flex32" else spelling)
    return dtype, dtype


def is_tensor(node: Any) -> bool:
    """Whether a node is a tensor, and not a module with fields of the same names."""
    if type(node) is not dict or type(node.get("shape")) is not list:
        return False
    return node.keys() in ({"bytes", "shape", "dtype"}, {"value", "shape"})


def read_tensor(node: Any, metadata: dict[str, Any]) -> Array:
    """The array in a tensor of any Burn version."""
    if not is_tensor(node):
        raise RecorderError(f"{brief(node)} is not a tensor")
    if "value" in node:
        return _read_numbers(expect(node["value"], list, "its values"), node["shape"], metadata)
    data = expect(node["bytes"], bytes, "its data")
    storage, dtype = read_dtype(node["dtype"])
    return arrays.array_from_bytes(data, storage, node["shape"]).astype(dtype, copy=False)


def _dtype(name: object) -> DType:
    if type(name) is not str or name not in arrays.LONG_NAMES:
        raise RecorderError(f"dtype {brief(name)} is not one of {', '.join(arrays.LONG_NAMES)}")
    return arrays.dtype_named(arrays.LONG_NAMES[name])


def _read_numbers(values: list[Any], shape: Any, metadata: dict[str, Any]) -> Array:
    """A tensor of Burn 0.13, which has no dtype of its own."""

    def declared(key: str) -> DType:
        rust_type = expect(metadata.get(key), str, f"{key!r} in the metadata")
        return _dtype(rust_type.rpartition("::")[2].upper())

    if arrays.element_count(shape) != len(values):
        raise RecorderError(f"shape {shape} does not fit its {len(values)} values")
    kinds = set(map(type, values))
    dtype = storage = declared("float")
    if kinds == {bool}:
        dtype = storage = np.dtype(bool)
    elif kinds == {int} and dtype.itemsize == 2 and min(values) >= 0:
        # 16-bit floats are stored as bit patterns; only a sign gives an integer tensor away.
        storage = np.dtype(np.uint16)
    elif kinds == {int}:
        dtype = storage = declared("int")
    elif kinds - {float}:
        raise RecorderError(f"its values {brief(values)} are not numbers of one type")
    try:
        with np.errstate(all="ignore", over="raise"):
            return np.array(values, storage).view(dtype).reshape(shape).copy()
    except (ArithmeticError, ValueError):
        raise RecorderError(f"its values {brief(values)} do not fit in {dtype}") from None
