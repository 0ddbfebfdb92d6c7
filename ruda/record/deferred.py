"""Arrays that stay in their file until they are read, a block at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ruda.record.arrays import Array, byte_view, swap_if_big_endian

_BLOCK_BYTES = 2**19


@dataclass(frozen=True, eq=False)
class DeferredArray:
    """`read(offset, buffer)` fills the buffer from that offset in the array's bytes."""

    stored_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[int, memoryview], None]
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored_shape[::-1] if self.is_transposed else self.stored_shape

    @property
    def T(self) -> "DeferredArray":
        return replace(self, is_transposed=not self.is_transposed)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        whole = self._part(0, self.stored_shape)
        return np.asarray(whole.T if self.is_transposed else whole, dtype)

    def blocks(self, target: Array) -> Iterator[tuple[Array, Array]]:
        """Each block of the values, and the view of the C-contiguous `target` where it belongs."""
        if not target.size:
            return
        rows = target.T if self.is_transposed and target.ndim else target.reshape(-1)
        row_bytes = math.prod(rows.shape[1:]) * self.dtype.itemsize
        step = max(_BLOCK_BYTES // row_bytes, 1)
        for start in range(0, len(rows), step):
            place = rows[start : start + step]
            yield self._part(start * row_bytes, place.shape), place

    def has_bytes_of(self, other: "DeferredArray") -> bool:
        """Whether an array of the same size has the same bytes in its file."""
        size = math.prod(self.shape) * self.dtype.itemsize
        for start in range(0, size, _BLOCK_BYTES):
            own, others = (bytearray(min(_BLOCK_BYTES, size - start)) for _ in range(2))
            self.read(start, memoryview(own))
            other.read(start, memoryview(others))
            if own != others:
                return False
        return True

    def _part(self, offset: int, shape: tuple[int, ...]) -> Array:
        is_bool = self.dtype == np.bool_  # whose bytes in a file may be other than 0 and 1
        array = np.empty(shape, np.uint8 if is_bool else self.dtype)
        self.read(offset, byte_view(array))
        return array.astype(bool) if is_bool else swap_if_big_endian(array)


def are_identical(a: Any, b: Any) -> bool:
    """Whether two arrays, which may be deferred or split, have the same dtype and bits."""
    if a is b:
        return True
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if type(a) is type(b) is DeferredArray and a.is_transposed == b.is_transposed:
        return a.has_bytes_of(b)
    bits = f"V{a.dtype.itemsize}"
    return np.array_equal(np.asarray(a).view(bits), np.asarray(b).view(bits))
