"""Large arrays reuse freed memory. Fresh memory costs a page fault for every 4 KiB."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ...tensor.dtypes import DType
from ...tensor.protocol import Array
from ...tensor.shapes import Shape

SMALLEST, LARGEST = 2**16, 2**30  # bytes; outside these the system allocator does well enough
HEADROOM = 1.25  # the pool holds at most this many times the most that was ever in use

_free: dict[int, list[memoryview]] = {}  # by size
_leases: dict[int, tuple[Any, memoryview]] = {}  # by the id of the weak reference in each
_peak = 0


@functools.lru_cache(maxsize=4096)
def allocator(shape: Shape, dtype: DType) -> Callable[[], Array]:
    """A function that returns a new array with any contents."""
    count = math.prod(shape)
    size = count * dtype.itemsize
    if not SMALLEST <= size <= LARGEST:
        return functools.partial(np.empty, shape, dtype)
    grain = 1 << (size.bit_length() - 4)  # eight sizes for each power of two
    return functools.partial(_lease, -(-size // grain) * grain, count, shape, dtype)


def empty(shape: Shape, dtype: DType) -> Array:
    return allocator(shape, dtype)()


def _lease(size: int, count: int, shape: Shape, dtype: DType) -> Array:
    try:
        memory = _free[size].pop()
    except LookupError:
        memory = _allocate(size)
    # Every view refers to this array, so its end marks the moment that the memory is free.
    array = np.frombuffer(memory, dtype, count)
    watch = weakref.ref(array, _give_back)
    _leases[id(watch)] = watch, memory
    return array.reshape(shape)


def _give_back(watch: Any, leases: Any = _leases, free: Any = _free) -> None:
    memory = leases.pop(id(watch))[1]
    free.setdefault(len(memory), []).append(memory)


def _allocate(size: int) -> memoryview:
    global _peak
    idle = list(_free.items())
    if surplus := sum(length * len(blocks) for length, blocks in idle):
        in_use = size + sum(len(memory) for _, memory in list(_leases.values()))
        _peak = max(_peak, in_use)
        surplus -= int(_peak * HEADROOM) - in_use
        for length, blocks in idle:
            while surplus > 0 and blocks:
                del blocks[:1]
                surplus -= length
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw.data[start : start + size]
