"""Large arrays reuse freed memory. Fresh memory costs a page fault for every 4 KiB."""

import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from ...tensor.dtypes import DType
from ...tensor.protocol import Array
from ...tensor.shapes import Shape

SMALLEST, LARGEST = 2**16, 2**30  # bytes; outside these the system allocator does well enough
HEADROOM = 1.25  # the pool holds at most this many times the most that was ever in use


class _Lease(weakref.ref[Array]):
    """A block of memory, and a weak reference to the array that lies in it."""

    __slots__ = ("memory",)
    memory: memoryview


_free: defaultdict[int, list[_Lease]] = defaultdict(list)  # those that have ended, by size
_leases: dict[int, _Lease] = {}  # by id. A reference must be alive for its callback to run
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
        ended = _free[size].pop()
    except IndexError:
        memory = _allocate(size)
    else:
        memory = _leases.pop(id(ended), ended).memory
    # Every view refers to this array, so its end marks the moment that the memory is free. The
    # callback is native, because Python would swallow an interrupt that landed in one of its own.
    array = np.frombuffer(memory, dtype, count)
    lease = _Lease(array, _free[size].append)
    lease.memory, _leases[id(lease)] = memory, lease
    return array.reshape(shape)


def _allocate(size: int) -> memoryview:
    global _peak
    idle = list(_free.items())
    if surplus := sum(length * len(blocks) for length, blocks in idle):
        in_use = size + sum(len(x.memory) for x in list(_leases.values()) if x() is not None)
        _peak = max(_peak, in_use)
        surplus -= int(_peak * HEADROOM) - in_use
        for length, blocks in idle:
            while surplus > 0 and blocks:
                del blocks[:1]
                surplus -= length
        for key, lease in list(_leases.items()):
            if lease() is None:  # `_free` holds it, unless it was just dropped
                _leases.pop(key, None)
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw.data[start : start + size]
