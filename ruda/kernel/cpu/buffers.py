"""Large arrays reuse freed memory. Fresh memory costs a page fault for every 4 KiB.

The pool gives its spare memory back when it is idle, and when an allocation fails.
"""

import _thread
import contextlib
import ctypes
import functools
import itertools
import math
import os
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from time import sleep  # bound now, since a program's tests may put a mock in `time`

import numpy as np

from ...memory import pools, with_room
from ...tensor.dtypes import DType
from ...tensor.protocol import Array
from ...tensor.shapes import Shape

SMALLEST, LARGEST = 2**16, 2**30  # bytes; outside these the system allocator does well enough
# The pool holds at most so many times the most that was ever in use. The second figure holds for a
# size that it has dropped and needed again, as in a loop whose passes need blocks of other sizes.
HEADROOM, HEADROOM_IN_A_LOOP = 1.25, 1.7
# A spare block of one of the next sizes does too. A full pool looks further, to 16 times the size.
SIZES_TRIED, SIZES_TRIED_WHEN_FULL = 5, 33
# Seconds after which spare memory goes back: all of it if nothing was leased in that time, and a
# block that a busy pool did not lease. A long step leaves its blocks unused for a while.
IDLE_POOL, IDLE_BLOCK = 2, 30

_Kind = tuple[int, Hashable]  # a block's size, and what its contents are known to be
_empty: Callable[..., Array] = with_room(np.empty)
_zeros: Callable[..., Array] = with_room(np.zeros)


class _Lease(weakref.ref[Array]):
    """A block of memory, and a weak reference to the array that lies in it."""

    __slots__ = ("age", "memory")
    memory: memoryview
    age: int  # in seconds. Only `_tick` sets it, so that leasing does not pay for it


# Loops take a `copy()` of these. `list(items())` can start a garbage collection, in whose
# finalizers another thread may change them.
_free: defaultdict[_Kind, list[_Lease]] = defaultdict(list)  # those that have ended
_leases: dict[int, _Lease] = {}  # by id. A reference must be alive for its callback to run
_dropped: set[_Kind] = set()
_peak, _sizes_tried = 0, SIZES_TRIED
_is_watched = False


@functools.lru_cache(maxsize=4096)
def allocator(shape: Shape, dtype: DType) -> Callable[[], Array]:
    """A function that returns a new array with any contents."""
    count = math.prod(shape)
    size = count * dtype.itemsize
    if size < SMALLEST:
        return functools.partial(np.empty, shape, dtype)
    if size > LARGEST:
        return functools.partial(_empty, shape, dtype)
    return functools.partial(_lease, _kinds(_rounded(size)), count, shape, dtype)


def _rounded(size: int) -> int:
    grain = 1 << (size.bit_length() - 4)  # eight sizes for each power of two
    return -(-size // grain) * grain


@functools.cache
def _kinds(size: int) -> list[_Kind]:
    sizes = itertools.accumulate(
        range(1, SIZES_TRIED_WHEN_FULL), lambda x, _: _rounded(x + 1), initial=size
    )
    return [(x, None) for x in sizes]


def marked_allocator(shape: Shape, dtype: DType, marks: int) -> Callable[[], Array]:
    """For a kernel that notes, in `marks` words before its result, how much of it is not zero.

    New memory is all zeros, and reused memory is as that kernel left it for the same shape.
    """
    start = -(-marks // 8) * 64
    size = start + math.prod(shape) * dtype.itemsize
    kinds: list[_Kind] = [(size, (shape, marks))]
    return lambda: (
        _lease(kinds, size, (size,), np.dtype("uint8"))[start:].view(dtype).reshape(shape)
    )


def empty(shape: Shape, dtype: DType) -> Array:
    return allocator(shape, dtype)()


def give_back(older_than: int = 0) -> None:
    """Return the spare blocks to the system: all, or those of at least this age."""
    global _peak, _sizes_tried
    freed = 0
    for (size, _), blocks in _free.copy().items():
        # Leasing takes from the end, so the blocks that have been spare longest come first.
        ages = [getattr(lease, "age", 0) for lease in blocks[:]]
        count = next((at for at, age in enumerate(ages) if age < older_than), len(ages))
        del blocks[:count]
        freed += size * count
    if freed:
        _forget_ended()
        _dropped.clear()
        _peak, _sizes_tried = max(_peak - freed, 0), SIZES_TRIED
        if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
            libc.malloc_trim(0)  # glibc keeps what lies below a block that is still in use


def _lease(kinds: list[_Kind], count: int, shape: Shape, dtype: DType) -> Array:
    for kind in filter(_free.get, kinds[:_sizes_tried]):
        try:
            ended = _free[kind].pop()
        except IndexError:  # another thread was first
            continue
        memory = _leases.pop(id(ended), ended).memory
        break
    else:
        memory = _allocate(kind := kinds[0])
    # Every view refers to this array, so its end marks the moment that the memory is free. The
    # callback is native, because Python would swallow an interrupt that landed in one of its own.
    array = np.frombuffer(memory, dtype, count)
    lease = _Lease(array, _free[kind].append)
    lease.memory, _leases[id(lease)] = memory, lease
    return array.reshape(shape)


def _allocate(kind: _Kind) -> memoryview:
    global _peak, _sizes_tried
    size, idle = kind[0], _free.copy().items()
    _sizes_tried = SIZES_TRIED
    if surplus := sum(length * len(blocks) for (length, _), blocks in idle):
        live = [(len(x.memory), a.nbytes) for x in list(_leases.values()) if (a := x()) is not None]
        in_use = size + sum(length for length, _ in live)
        _peak = max(_peak, size + sum(needed for _, needed in live))
        surplus -= int(_peak * (HEADROOM_IN_A_LOOP if kind in _dropped else HEADROOM)) - in_use
        # Arrays that live long must not come to hold much more than they need.
        if _dropped and in_use <= _peak * HEADROOM_IN_A_LOOP:
            _sizes_tried = SIZES_TRIED_WHEN_FULL
        for spare, blocks in idle:
            while surplus > 0 and blocks:
                del blocks[:1]
                _dropped.add(spare)
                surplus -= spare[0]
        _forget_ended()
    _start_watching()
    raw = (_empty if kind[1] is None else _zeros)(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw.data[start : start + size]


def _forget_ended() -> None:
    for key, lease in _leases.copy().items():
        if lease() is None:  # `_free` holds it, unless it was just dropped
            _leases.pop(key, None)


def _start_watching() -> None:
    global _is_watched
    if not _is_watched:
        with contextlib.suppress(RuntimeError):  # no more threads can start
            _is_watched = True
            _thread.start_new_thread(_watch, ())


def _watch() -> None:
    while True:
        sleep(1)
        with contextlib.suppress(MemoryError):
            _tick()


def _tick() -> None:
    """Another second has passed."""
    give_back(0 if _grow_older() >= IDLE_POOL else IDLE_BLOCK)


def _grow_older() -> int:
    """Add a second to the age of every lease, and return that of the youngest."""
    spare = [lease for blocks in list(_free.values()) for lease in blocks[:]]
    leases = {id(lease): lease for lease in spare} | _leases
    for lease in leases.values():
        lease.age = getattr(lease, "age", -1) + 1
    return min((lease.age for lease in leases.values()), default=0)


def _start_empty() -> None:
    """No thread would watch the blocks that a forked child inherits, so it pools none of them."""
    global _peak, _is_watched
    _free.clear()
    _leases.clear()  # an array that is in use holds its own memory
    _peak, _is_watched = 0, False


pools.append(give_back)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_empty)
