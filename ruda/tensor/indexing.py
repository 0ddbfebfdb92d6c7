"""NumPy's indexing rules, reduced to `slice` and to `take` on one flat axis."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import dispatch, dtypes, ops, shapes
from .dtypes import BOOL, INT64
from .shapes import Shape
from .tensor import Tensor


def as_indices(name: str, indices: Any, like: Tensor) -> Tensor:
    if not isinstance(indices, Tensor):
        empty = np.size(indices) == 0  # NumPy reads [] as floats
        indices = Tensor(indices, like.backend, INT64 if empty else None)
    if not dtypes.is_integer(indices.dtype):
        raise TypeError(f"{name}: indices must be integers, got {indices.dtype}")
    result: Tensor = indices
    return result


def checked(name: str, indices: Tensor, size: int, wrap: bool = True) -> Tensor:
    """int64 indices in [0, size), or an IndexError. Negative ones count back if `wrap`."""
    if size == 0 and indices.size:
        raise IndexError(f"{name}: cannot take from an axis of size 0")
    return indices._apply(ops.CHECK_INDEX, name=name, lowest=-size if wrap else 0, size=size)


def index(x: Tensor, key: Any) -> Tensor:
    items = _expand(x, key)
    has_arrays = any(type(item) is Tensor for item in items)
    region: list[range] = []
    shape: list[int] = []
    arrays: dict[int, Tensor] = {}
    for item in items:
        if item is None:
            shape.append(1)
        elif item is not Ellipsis:
            size = x.shape[len(region)]
            if type(item) is int and not -size <= item < size:
                raise ops.index_error(item, f"index: axis {len(region)} of {x.shape}", -size, size)
            if type(item) is int and not has_arrays:
                region.append(range(item % size, item % size + 1))
                continue
            if type(item) is not slice:
                arrays[len(shape)] = as_indices("index", item, x)
            region.append(_sliced(size, item) if type(item) is slice else range(size))
            shape.append(len(region[-1]))
    x = x._slice(tuple(region))._reshape(tuple(shape))
    if not arrays:
        return x
    rest = [axis for axis in range(x.ndim) if axis not in arrays]
    rows = _flat_rows("index", list(arrays.values()), [x.shape[axis] for axis in arrays])
    table = x.transpose([*arrays, *rest]).flatten(0, len(arrays) - 1)
    picked = dispatch.apply(ops.TAKE, table, rows)
    places = [at for at, item in enumerate(items) if type(item) in (int, Tensor)]
    if places[-1] - places[0] >= len(places):
        return picked  # as in NumPy, index arrays that stand apart put their axes first
    order, before = list(range(picked.ndim)), min(arrays)
    moved = rows.ndim + before
    return picked.transpose(order[rows.ndim : moved] + order[: rows.ndim] + order[moved:])


def _sliced(size: int, item: slice) -> range:
    try:
        return range(size)[item]
    except (TypeError, ValueError) as error:
        raise type(error)(f"index: {item} needs integer bounds and a step other than 0") from None


def _expand(x: Tensor, key: Any) -> list[Any]:
    """One int, slice or index tensor for each axis of `x`, among any None and Ellipsis."""
    items: list[Any] = []
    masks: dict[int, Shape] = {}
    for item in key if type(key) is tuple else (key,):
        if item is None or item is Ellipsis or type(item) in (int, slice):
            items.append(item)
        elif isinstance(item, np.integer):
            items.append(operator.index(item))
        elif (item.dtype if isinstance(item, Tensor) else np.asarray(item).dtype) != BOOL:
            items.append(as_indices("index", item, x))
        elif np.ndim(item) == 0:
            raise TypeError("index: a single bool is not an index")
        else:
            masks[len(items)] = np.shape(item)
            items += [Tensor(places, x.backend) for places in np.nonzero(np.asarray(item))]
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    missing = x.ndim - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0 or len(ellipses) > 1:
        raise IndexError(f"index: too many indices for shape {x.shape}")
    for at, shape in masks.items():
        axis = sum(missing if item is Ellipsis else item is not None for item in items[:at])
        if x.shape[axis : axis + len(shape)] != shape:
            raise IndexError(f"index: a mask of shape {shape} does not fit shape {x.shape}")
    at = ellipses[0] if ellipses else len(items)
    return [*items[:at], *[slice(None)] * missing, *items[at:]]


def _flat_rows(name: str, indices: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    shapes.broadcast(name, *(along.shape for along in indices))
    rows = checked(name, indices[0], sizes[0])
    for along, size in zip(indices[1:], sizes[1:]):
        rows = rows * size + checked(name, along, size)
    return rows


def _positions(name: str, x: Tensor, indices: Any, axis: int) -> Tensor:
    """The flat positions in `x` that `indices` select along `axis`."""
    indices, axis = as_indices(name, indices, x), shapes.axis_of(name, axis, x.shape)
    pairs = zip(shapes.without(x.shape, (axis,)), shapes.without(indices.shape, (axis,)))
    if indices.ndim != x.ndim or any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        raise ValueError(
            f"{name}: indices of shape {indices.shape} do not fit shape {x.shape} along axis {axis}"
        )
    positions = checked(name, indices, x.shape[axis]) * math.prod(x.shape[axis + 1 :])
    for other, size in enumerate(x.shape):
        if other != axis:
            steps = Tensor.arange(size, x.backend) * math.prod(x.shape[other + 1 :])
            positions = positions + steps._reshape((size,) + (1,) * (x.ndim - other - 1))
    return positions


def gather(x: Tensor, indices: Any, axis: int) -> Tensor:
    return dispatch.apply(ops.TAKE, x.flatten(), _positions("gather", x, indices, axis))


def scatter_add(x: Tensor, indices: Any, values: Any, axis: int) -> Tensor:
    positions = _positions("scatter_add", x, indices, axis)
    x, values = dispatch.promoted("scatter_add", (x, values))
    if not isinstance(values, Tensor):
        values = Tensor.full((), values, x.backend, x.dtype)
    if shapes.broadcast("scatter_add", values.shape, positions.shape) != positions.shape:
        raise ValueError(f"scatter_add: values {values.shape} exceed indices {positions.shape}")
    values = values.broadcast_to(positions.shape)
    added = dispatch.apply(ops.ADD_ROWS, values, positions, shape=(x.size,))
    return dispatch.binary(ops.ADD, x, added._reshape(x.shape))
