"""NumPy's indexing rules, reduced to `slice` and to `take` on one flat axis."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from . import dispatch, dtypes, ops, shapes
from .dtypes import BOOL, INT64
from .protocol import Array, Backend
from .shapes import Region, Shape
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


class Selection(NamedTuple):
    """What an index picks: a view of the tensor, and perhaps some rows of that."""

    region: Region
    shape: Shape  # of the view, which lacks the axes of integers and has those of None
    arrays: dict[int, Tensor | Array]  # integer tensors and masks, by their first axis in the view
    place: int  # of the axes that the arrays give the result

    @property
    def axes(self) -> list[int]:
        """The axes of the view that the arrays index."""
        spans = ((at, max(_axes_used(x), 1)) for at, x in self.arrays.items())
        return [axis for at, count in spans for axis in range(at, at + count)]

    @property
    def order(self) -> list[int]:
        """The axes of the view, with those first."""
        axes = self.axes
        return axes + [axis for axis in range(len(self.shape)) if axis not in axes]

    def table(self, view: Tensor) -> Tensor:
        """The view with the indexed axes as one, in front."""
        return view.transpose(self.order).flatten(0, len(self.axes) - 1)

    def rows(self, name: str, backend: Backend) -> Tensor:
        """The rows of the table that are picked. This reads the values of a mask."""
        indices: list[Any] = []
        for array in self.arrays.values():
            if array.dtype == BOOL:
                indices += [Tensor(x, backend) for x in np.atleast_1d(np.asarray(array)).nonzero()]
            else:
                indices.append(array)
        return _flat_rows(name, indices, [self.shape[axis] for axis in self.axes])


def index(x: Tensor, key: Any) -> Tensor:
    chosen = select(x, key)
    view = x._slice(chosen.region)._reshape(chosen.shape)
    if not chosen.arrays:
        return view
    rows = chosen.rows("index", x.backend)
    picked = dispatch.apply(ops.TAKE, chosen.table(view), rows)
    order, moved = list(range(picked.ndim)), rows.ndim + chosen.place
    return picked.transpose(order[rows.ndim : moved] + order[: rows.ndim] + order[moved:])


def select(x: Tensor, key: Any) -> Selection:
    region: list[range] = []
    shape: list[int] = []
    arrays: dict[int, Tensor | Array] = {}
    places: dict[int, int] = {}  # where integers and arrays stand in the key, and in the view
    for at, item in enumerate(_expand(x, key)):
        if item is None:
            shape.append(1)
        elif type(item) is slice:
            region.append(_sliced(x.shape[len(region)], item))
            shape.append(len(region[-1]))
        elif type(item) is int:
            size, places[at] = x.shape[len(region)], len(shape)
            if not -size <= item < size:
                raise ops.index_error(item, f"index: axis {len(region)} of {x.shape}", -size, size)
            region.append(range(item % size, item % size + 1))
        elif item is not Ellipsis:
            sizes = x.shape[len(region) : len(region) + _axes_used(item)]
            if item.dtype == BOOL and item.shape != sizes:
                raise IndexError(
                    f"index: a mask of shape {item.shape} does not fit shape {x.shape}"
                )
            arrays[len(shape)], places[at] = item, len(shape)
            region += map(range, sizes)
            shape += sizes or [1]  # as in NumPy, a mask of shape () indexes a new axis
    # As in NumPy, index arrays that stand apart put their axes first.
    are_adjacent = arrays and max(places) - min(places) < len(places)
    return Selection(tuple(region), tuple(shape), arrays, min(arrays) if are_adjacent else 0)


def _sliced(size: int, item: slice) -> range:
    try:
        return range(size)[item]
    except (TypeError, ValueError) as error:
        raise type(error)(f"index: {item} needs integer bounds and a step other than 0") from None


def _axes_used(item: Any) -> int:
    if type(item) in (int, slice):
        return 1
    return 0 if item is None or item is Ellipsis else item.ndim if item.dtype == BOOL else 1


def _expand(x: Tensor, key: Any) -> list[Any]:
    """Ints, slices, index tensors and masks for all axes of `x`, among any None and Ellipsis."""
    items: list[Any] = []
    for item in key if type(key) is tuple else (key,):
        if item is None or item is Ellipsis or type(item) in (int, slice):
            items.append(item)
        elif isinstance(item, np.integer):
            items.append(operator.index(item))
        elif isinstance(item, bool | np.bool_):
            raise TypeError("index: a single bool is not an index")
        elif (array := item if isinstance(item, Tensor) else np.asarray(item)).dtype == BOOL:
            items.append(array)
        else:
            items.append(as_indices("index", item, x))
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    missing = x.ndim - sum(map(_axes_used, items))
    if missing < 0 or len(ellipses) > 1:
        raise IndexError(f"index: too many indices for shape {x.shape}")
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
