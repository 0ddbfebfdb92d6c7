"""What the first kernel of a long reduction does. `order` is the axes in memory, outermost first,
without those of size 1."""

import itertools
import math
import operator
from typing import NamedTuple

from ..tensor import shapes
from ..tensor.shapes import Shape
from ..tensor.sizes import for_any_size

# The longest reduction that one kernel does across memory, and along it if rows are few.
ACROSS_LIMIT, ALONG_LIMIT = 64, 16384
FEW_ROWS = 4  # a reduction of fewer leaves cores idle
SHORT_ROW = 16  # elements, fewer than which are not worth a vector
SHARED_FROM, COLUMNS_OF_A_TASK, TASKS = 2**16, 256, 32
# On a GPU: the rows that fill it with blocks or with threads, and the elements that are not worth a
# second launch. The length of a run is limited, and with it the error of a sum in float32.
GPU_BLOCKS, GPU_THREADS, GPU_SMALL, GPU_RUN = 256, 2**17, 2**15, 4096


class Stage(NamedTuple):
    """The `shape` of the result. An axis that is neither whole nor 1 has been reduced in runs.

    A streamed kernel reads whole rows in order, and keeps a row of totals in memory. The last
    of the runs of a ragged one may be shorter.
    """

    shape: Shape
    is_streamed: bool = False
    is_ragged: bool = False


def in_runs(shape: Shape, order: list[int], axes: Shape) -> Stage:
    inward = [axis for axis in reversed(order) if axis in axes]
    limit = ACROSS_LIMIT if order[-1] not in axes else ALONG_LIMIT
    count = math.prod(shape[axis] for axis in inward)
    if count <= limit or (limit == ALONG_LIMIT and math.prod(shape) >= FEW_ROWS * count):
        return Stage(shapes.reduced(shape, axes))
    counts = itertools.accumulate((shape[axis] for axis in inward), operator.mul)
    now = [axis for axis, count in zip(inward, counts) if count <= limit] or inward[:1]
    result, length = list(shapes.reduced(shape, tuple(now))), shape[now[0]]
    if length > limit:
        result[now[0]] = length // (_divisor(length, limit // 16, limit) or length)
    return Stage(tuple(result))


def in_ragged_runs(shape: Shape, order: list[int], axes: Shape) -> Stage:
    """For a GPU, which is idle unless a kernel has many results, whatever a size's divisors."""
    inward = [axis for axis in reversed(order) if axis in axes]
    size, count = math.prod(shape), math.prod(shape[axis] for axis in inward)
    if order[-1] in axes:
        is_whole, limit = count <= GPU_SMALL or size >= GPU_BLOCKS * count, GPU_RUN
    else:
        is_whole = size <= GPU_SMALL or (size >= GPU_THREADS * count and count <= GPU_RUN)
        limit = min(max(ACROSS_LIMIT, size // (2 * GPU_THREADS)), GPU_RUN)
    if is_whole:
        return Stage(shapes.reduced(shape, axes))
    result = list(shape)
    for axis in inward:
        result[axis] = -(-shape[axis] // limit)
        limit = max(limit // shape[axis], 1)
    return Stage(tuple(result), is_ragged=True)


def streamed(shape: Shape, order: list[int], axes: Shape) -> Stage | None:
    """For a CPU, where the reduction is a long one across memory."""
    inner = list(itertools.takewhile(axes.__contains__, reversed(order)))
    outer = tuple(axis for axis in order if axis in axes and axis not in inner)
    count, size = math.prod(shape[axis] for axis in outer), math.prod(shape)
    if count <= ACROSS_LIMIT or math.prod(shape[axis] for axis in inner) >= SHORT_ROW:
        return None
    if math.prod(shape[axis] for axis in order[order.index(outer[-1]) + 1 :]) < SHORT_ROW:
        return None  # the totals of such a row are better kept in a register
    result, length = list(shapes.reduced(shape, outer)), shape[outer[0]]
    if size >= SHARED_FROM and size < count * COLUMNS_OF_A_TASK * TASKS:
        # Partial totals make more tasks: one for each place of the outermost axis, or for runs.
        runs = length if count >= 8 * length else _divisor(length, 1, min(count // 16, TASKS))
        result[outer[0]] = runs or (length if outer[1:] else 1)
    return Stage(tuple(result), is_streamed=True)


@for_any_size
def _divisor(length: int, above: int, most: int) -> int:
    """The largest in that range, or 0."""
    return next((n for n in range(most, above, -1) if length % n == 0), 0)
