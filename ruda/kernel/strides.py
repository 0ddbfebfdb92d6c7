"""Memory layouts. Strides count elements."""

import itertools
import math
from collections.abc import Sequence

from ..tensor.shapes import Shape


def dense(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """The strides of a gapless array whose axes lie in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return normal(shape, strides)


def normal(shape: Shape, strides: Sequence[int]) -> Shape:
    """An axis of size 1 has no meaningful stride. Make it 0, so that equal layouts match."""
    return tuple([0 if size == 1 else stride for size, stride in zip(shape, strides)])


def spread(strides: Shape, rank: int) -> Shape:
    """The strides after broadcasting to `rank` axes."""
    return (0,) * (rank - len(strides)) + strides


def order_of(strides: Shape) -> list[int]:
    """The axes from outermost to innermost. Repeated axes do not disturb a C order."""
    present = [abs(stride) for stride in strides if stride]
    if present == sorted(present, reverse=True):
        return list(range(len(strides)))
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis] or math.inf))


def merged(sizes: Sequence[int], strides: Sequence[int]) -> int | None:
    """The one stride that walks these axes in order, or None if there is none."""
    axes = [(size, stride) for size, stride in zip(sizes, strides) if size != 1]
    for (_, outer), (size, inner) in itertools.pairwise(axes):
        if outer != size * inner:
            return None
    return axes[-1][1] if axes else 1


def reshaped(shape: Shape, strides: Shape, target: Shape) -> Shape | None:
    """The strides of a reshaped view, or None if the elements have to be copied."""
    result, start, target_start = [0] * len(target), 0, 0
    while start < len(shape) and target_start < len(target):
        end, target_end = start + 1, target_start + 1
        while (have := math.prod(shape[start:end])) != (
            want := math.prod(target[target_start:target_end])
        ):
            end, target_end = (end + 1, target_end) if have < want else (end, target_end + 1)
        step = merged(shape[start:end], strides[start:end])
        if step is None:
            return None
        for axis in reversed(range(target_start, target_end)):
            result[axis], step = step, step * target[axis]
        start, target_start = end, target_end
    return normal(target, result)
