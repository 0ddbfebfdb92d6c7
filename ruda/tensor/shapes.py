"""Arithmetic on shapes and axes, with the errors that name the operation."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, cast

from .sizes import Size, Span

Shape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = int | Sequence[int] | None
Region: TypeAlias = tuple[range, ...]


def integers(name: str, values: Any) -> Shape:
    """One integer or several, also as the only element of `*args`, as a tuple."""
    if isinstance(values, tuple) and len(values) == 1 and isinstance(values[0], (tuple, list)):
        values = values[0]
    is_several = type(values) is tuple or (
        isinstance(values, Iterable) and getattr(values, "shape", None) != ()
    )
    try:
        return tuple(map(operator.index, values if is_several else (values,)))
    except TypeError:
        raise TypeError(f"{name}: expected integers, got {values!r}") from None


def as_shape(name: str, values: Any) -> Shape:
    shape = integers(name, values)
    if shape and min(shape) < 0:
        raise ValueError(f"{name}: shape {shape} has a negative size")
    return shape


def axis_of(name: str, axis: int, shape: Shape, extra: int = 0) -> int:
    """`axis` counted from the front, in a shape that is about to gain `extra` axes."""
    rank = len(shape) + extra
    if type(axis) is not int:
        (axis,) = integers(name, [axis])
    if not -rank <= axis < rank:
        raise ValueError(f"{name}: axis {axis} is out of range for shape {shape}")
    return axis % rank


def axes_of(name: str, axes: Axes, shape: Shape) -> Shape:
    if axes is None:
        return tuple(range(len(shape)))
    if type(axes) is int:
        return (axis_of(name, axes, shape),)
    found = sorted(axis_of(name, axis, shape) for axis in integers(name, axes))
    if len(set(found)) != len(found):
        raise ValueError(f"{name}: axes {axes} repeat an axis")
    return tuple(found)


@functools.lru_cache(maxsize=4096)
def broadcast(name: str, *shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                listed = " and ".join(map(str, shapes))
                raise ValueError(f"{name}: shapes {listed} do not broadcast")
    return tuple(result)


def reduced(shape: Shape, axes: Shape) -> Shape:
    return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])


def without(shape: Shape, axes: Shape) -> Shape:
    return tuple([size for axis, size in enumerate(shape) if axis not in axes])


def reshaped(shape: Shape, target: Shape) -> Shape:
    """`target` with its -1 filled in."""
    size, filled = math.prod(shape), target
    if target.count(-1) == 1 and (known := -math.prod(target)) > 0:
        filled = tuple([size // known if length == -1 else length for length in target])
    if math.prod(filled) != size or (filled and min(filled) < 0):
        raise ValueError(f"reshape: cannot give shape {shape} the shape {target}")
    return filled


def span(start: int, stop: int, step: int = 1) -> range:
    """`range`, also of sizes that are not fixed."""
    ends: tuple[object, ...] = start, stop, step
    if Size in map(type, ends):
        return cast(range, Span(start, stop, step))
    return range(start, stop, step)


def whole(shape: Shape) -> Region:
    return tuple([span(0, size) for size in shape])


def lengths(region: Region) -> Shape:
    return tuple([len(x) if type(x) is range else cast(Span, x).length for x in region])


def region_along(shape: Shape, axis: int, positions: range) -> Region:
    return tuple([positions if at == axis else span(0, size) for at, size in enumerate(shape)])


def windowed(shape: Shape, size: Shape, stride: Shape, dilation: Shape) -> Shape:
    """The shape [..., *positions, *size] of the sliding windows over the last axes."""
    lead = len(shape) - len(size)
    spans = zip(shape[lead:], size, stride, dilation)
    return (
        *shape[:lead],
        *((n - gap * (k - 1) - 1) // step + 1 for n, k, step, gap in spans),
        *size,
    )


def window_region(shape: Shape, at: Shape, counts: Shape, stride: Shape, dilation: Shape) -> Region:
    """The elements that stand at place `at` of their windows."""
    spans = zip(at, counts, stride, dilation)
    moving = (span(k * gap, k * gap + count * step, step) for k, count, step, gap in spans)
    return (*whole(shape[: len(shape) - len(at)]), *moving)
