"""Operations on several tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..settings import check_value
from . import dispatch, interop, ops, shapes
from .dispatch import Operand
from .dtypes import BOOL, INT64
from .shapes import Axes, Region, Shape
from .tensor import Tensor


def where(condition: Tensor, if_true: Operand, if_false: Operand) -> Tensor:
    """`if_true` where `condition` holds and `if_false` elsewhere, with broadcasting."""
    backend, _ = dispatch.unify("where", (condition, if_true, if_false))
    if isinstance(condition, np.ndarray | list):
        condition = Tensor(condition, backend)
    if dispatch.expect_tensor("where", condition).dtype != BOOL:
        raise TypeError(f"where: the condition must be bool, got {condition.dtype}")
    if type(if_true) is not Tensor and type(if_false) is not Tensor:
        kinds: dict[type, Any] = {bool: BOOL, int: INT64}
        if_true = Tensor(if_true, backend, kinds.get(type(if_true)))
    branches = dispatch.promoted("where", (if_true, if_false))
    shapes.broadcast("where", condition.shape, *[x.shape for x in branches if type(x) is Tensor])
    return dispatch.apply(ops.WHERE, condition, *branches)


def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of each pair. NaN wins, and equal values share the gradient."""
    return dispatch.binary(ops.MAXIMUM, a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of each pair. NaN wins, and equal values share the gradient."""
    return dispatch.binary(ops.MINIMUM, a, b)


def concat(tensors: Iterable[Tensor], axis: int = 0) -> Tensor:
    """The tensors joined along an axis that they have."""
    parts = dispatch.promoted("concat", _several("concat", tensors))
    first = parts[0].shape
    axis = shapes.axis_of("concat", axis, first)
    regions, end = [], 0
    for part in parts:
        rest = shapes.without(part.shape, (axis,))
        if part.ndim != len(first) or rest != shapes.without(first, (axis,)):
            raise ValueError(f"concat: shapes {first} and {part.shape} differ outside axis {axis}")
        regions.append(shapes.region_along(first, axis, range(end, end := end + part.shape[axis])))
    return assemble(parts, regions, (*first[:axis], end, *first[axis + 1 :]))


def stack(tensors: Iterable[Tensor], axis: int = 0) -> Tensor:
    """The tensors joined along a new axis."""
    parts = _several("stack", tensors)
    axis = shapes.axis_of("stack", axis, parts[0].shape, extra=1)
    for part in parts:
        if part.shape != parts[0].shape:
            raise ValueError(f"stack: shapes {parts[0].shape} and {part.shape} differ")
    return concat([part.expand_dims(axis) for part in parts], axis)


def _several(name: str, tensors: Iterable[Tensor]) -> list[Tensor]:
    parts = [dispatch.expect_tensor(name, tensor) for tensor in tensors]
    if not parts:
        raise ValueError(f"{name}: needs at least one tensor")
    return parts


def assemble(parts: list[Tensor], regions: Iterable[Region], shape: Shape) -> Tensor:
    """Zeros of `shape` with each part in its region. The regions do not overlap."""
    return dispatch.apply(ops.ASSEMBLE, *parts, shape=shape, regions=tuple(regions))


def pad(x: Tensor, widths: Any, value: float = 0, mode: str = "constant") -> Tensor:
    check_value("pad", "mode", mode, ("constant", "reflect", "edge", "wrap"))
    is_zero = isinstance(value, int | float) and value == 0
    if mode != "constant" and not is_zero:
        raise ValueError(f"pad: mode {mode!r} takes no value")
    try:
        pairs = np.broadcast_to(widths, (x.ndim, 2))
    except ValueError:
        raise ValueError(f"pad: widths {widths} do not fit shape {x.shape}") from None
    if pairs.size and (pairs.dtype.kind not in "iu" or pairs.min() < 0):
        raise ValueError(f"pad: widths must be integers of at least 0, got {widths}")
    if not pairs.any() and not x.backend._keeps_views:
        return x
    if mode != "constant":
        from ..functions.layout import extended  # which builds on this package

        return extended(x, pairs.tolist(), mode)
    padded = zero_padded(x, pairs.tolist())
    if is_zero:
        return padded
    if interop.is_tracked(value):
        interop.warn_gradient_stops("pad", "use concat or where")
    inside = zero_padded(Tensor.ones(x.shape, x.backend, BOOL), pairs.tolist())
    return where(inside, padded, dispatch.number("pad", value, x.dtype))


def zero_padded(x: Tensor, pairs: Sequence[Sequence[int]]) -> Tensor:
    """With a checked (before, after) for each axis."""
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, pairs))
    region = tuple(shapes.span(at, at + size) for size, (at, _) in zip(x.shape, pairs))
    return x if shape == x.shape and not x.backend._keeps_views else assemble([x], [region], shape)


def windows(x: Tensor, size: Shape, stride: Shape, dilation: Shape) -> Tensor:
    """A view [..., *positions, *size] of the sliding windows over the last axes."""
    return x._apply(ops.WINDOWS, size=size, stride=stride, dilation=dilation)


def in_c_order(x: Tensor) -> Tensor:
    """Flattening copies the elements unless they lie in this order already."""
    return x.flatten()._reshape(x.shape)


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """Undo a broadcast from `shape` by summing."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple([axis for axis, size in enumerate(padded) if size != x.shape[axis]])
    return (x._apply(ops.SUM, axes=axes) if axes else x)._reshape(shape)


def finite_peak(x: Tensor, axis: Axes, otherwise: float) -> Tensor:
    """The maximum as a constant to shift or scale by, with `otherwise` where it is not finite."""
    peak = x.detach().max(axis, keepdims=True)
    return where(peak.isfinite(), peak, otherwise)
