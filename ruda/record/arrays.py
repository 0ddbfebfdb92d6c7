"""Arrays as little-endian, row-major bytes, and back."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ruda.record.errors import RecorderError, brief
from ruda.tensor import dtypes
from ruda.tensor.protocol import Array as Array

# The names that Burn and safetensors both use. Each spells bool in a way of its own.
SHORT_NAMES = {
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
LONG_NAMES = {short: name for name, short in SHORT_NAMES.items()}
DTYPE_NAMES = (*SHORT_NAMES, "bool")
MAX_RANK = 64


def dtype_named(name: object) -> np.dtype[Any]:
    """The native dtype for one of `DTYPE_NAMES`."""
    if not isinstance(name, str) or name not in DTYPE_NAMES:
        raise RecorderError(f"dtype {brief(name)} is not one of {', '.join(DTYPE_NAMES)}")
    try:
        return dtypes.resolve(name)
    except ImportError as error:
        raise RecorderError(str(error)) from error


def element_count(shape: Any) -> int:
    """Check a shape that came from a file, and count its elements."""
    if (
        type(shape) is not list
        or len(shape) > MAX_RANK
        or not all(type(size) is int and size >= 0 for size in shape)
        # NumPy refuses such a shape even where a zero makes the array empty.
        or math.prod(filter(None, shape)) >= 2**60
    ):
        raise RecorderError(f"{brief(shape)} is not a possible shape")
    return math.prod(shape)


def byte_view(array: Array) -> memoryview:
    """The memory of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8).data


def swap_if_big_endian(array: Array) -> Array:
    """Convert between the machine's byte order and the file's."""
    return array.byteswap() if sys.byteorder == "big" else array


def array_from_bytes(data: bytes | bytearray, dtype: np.dtype[Any], shape: Any) -> Array:
    """A fresh array from bytes that must fit the shape exactly."""
    needed = element_count(shape) * dtype.itemsize
    if needed != len(data):
        raise RecorderError(f"shape {shape} of {dtype} needs {needed} bytes, but has {len(data)}")
    return swap_if_big_endian(np.frombuffer(data, dtype).reshape(shape)).copy()


@dataclass(frozen=True)
class StoredArray:
    """An array with the dtype it gets in the file. It is converted only as it is written."""

    array: Array
    dtype: np.dtype[Any]
    path: str

    @property
    def nbytes(self) -> int:
        """The size in the file."""
        return self.array.size * self.dtype.itemsize

    def whole(self) -> Array:
        """The array, C-contiguous and in the stored dtype."""
        return self._convert(self.array)

    def chunks(self, size: int) -> Iterator[memoryview]:
        """The bytes in pieces of at most `size`, so that no whole copy is ever made."""
        if self.array.size:
            for piece in _pieces(self.array, size // self.dtype.itemsize):
                yield byte_view(swap_if_big_endian(self._convert(piece)))

    def _convert(self, piece: Array) -> Array:
        if (result := converted(piece, self.dtype)) is None:
            raise RecorderError(
                f"{brief(self.path)} has a finite value that would become inf in {self.dtype}; "
                'save with precision="full"'
            )
        return result


def converted(array: Array, dtype: np.dtype[Any]) -> Array | None:
    """The array, C-contiguous and in `dtype`, or None if a value is out of that dtype's range."""
    with np.errstate(all="ignore"):  # its flags would not do: bfloat16 sets none on an overflow
        result = array.astype(dtype, order="C", copy=False)
        if np.can_cast(array.dtype, dtype):
            return result
        if not dtypes.is_float(dtype):
            return result if (result == array).all() else None
        is_inf = np.isinf(result)
        return None if is_inf.any() and (is_inf > np.isinf(array)).any() else result


def _pieces(array: Array, count: int) -> Iterator[Array]:
    """Views of at most `count` elements that cover the array in row-major order."""
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    rows = count // (array.size // len(array))
    if rows:
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from _pieces(row, count)
