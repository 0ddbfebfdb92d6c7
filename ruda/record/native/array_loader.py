"""Allocating the arrays of a ruda file, and filling them from its chunks."""

import mmap
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ruda.record import arrays
from ruda.record.arrays import Array
from ruda.record.errors import RecorderError, brief
from ruda.record.native.frames import FrameReader

_WORTH_A_THREAD = 2**20


class ArrayLoader:
    """Hands out empty arrays in the order of the file, and then fills them together."""

    def __init__(self, reader: FrameReader) -> None:
        self._reader = reader
        self._pending: list[Array] = []
        self._pending_bytes = 0

    def allocate(self, description: Any) -> Array:
        """An array of the described dtype and shape, whose values `fill` will read."""
        if type(description) is not list or len(description) != 2:
            raise RecorderError(f"{brief(description)} is not a dtype and a shape")
        dtype, shape = arrays.dtype_named(description[0]), description[1]
        self._pending_bytes += arrays.element_count(shape) * dtype.itemsize
        self._reader.require(self._pending_bytes)
        self._pending.append(np.empty(shape, dtype))
        return self._pending[-1]

    def fill(self) -> None:
        """Read and verify the values of the arrays allocated so far."""
        pending, self._pending, self._pending_bytes = self._pending, [], 0
        # The first touch of fresh memory costs more than the read, so threads go ahead to pay it.
        # Another follows with the checksums.
        pool, checker, checks = ThreadPoolExecutor(2), ThreadPoolExecutor(1), []
        try:
            touches = [
                pool.submit(_touch, array) if array.nbytes >= _WORTH_A_THREAD else None
                for array in pending
            ]
            for array, touch in zip(pending, touches):
                if touch is not None:
                    touch.result()
                for check in self._reader.fill(arrays.byte_view(array)):
                    if touch is None:
                        check()
                    else:
                        checks.append(checker.submit(check))
            for outcome in checks:
                outcome.result()
        finally:
            pool.shutdown(cancel_futures=True)
            checker.shutdown(cancel_futures=True)
        for array in pending if sys.byteorder == "big" else ():
            array.byteswap(inplace=True)


def _touch(array: Array) -> None:
    array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE] = 0
