"""`x.at[index]`: copies of a tensor with some elements changed."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, NoReturn

import numpy as np

from ..tensor import (
    Tensor,
    concat,
    dispatch,
    dtypes,
    indexing,
    maximum,
    minimum,
    ops,
    shapes,
    where,
)
from ..tensor.dispatch import Operand, apply
from ..tensor.dtypes import BOOL, FLOAT64, INT64, DType
from ..tensor.functions import assemble
from ..tensor.shapes import Shape
from ..tensor.tracing import Placeholder
from .segments import EXTREME_ROWS, per_row, reduce_rows


class At:
    """What `Tensor.at` gives. It takes any index that the tensor takes."""

    def __init__(self, x: Tensor) -> None:
        self._x = x

    def __getitem__(self, index: object) -> Update:
        return Update(self._x, indexing.select(self._x, index))

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise TypeError("at: a Tensor is immutable; write x = x.at[index].set(value)")


class Update:
    """What `x.at[index]` gives. Each method returns a new tensor of x's shape and dtype.

    `value` broadcasts to the shape of `x[index]`. Where the index names an element several times,
    all its values count, in an order that is the same in every run.
    """

    def __init__(self, x: Tensor, chosen: indexing.Selection) -> None:
        self._x, self._chosen = x, chosen

    def set(self, value: Operand) -> Tensor:
        """With `value` at the index. Of several for one element the last wins, and only it gets a
        gradient."""
        return self._updated("at.set", _SET, value)

    def add(self, value: Operand) -> Tensor:
        """With `value` added at the index."""
        return self._updated("at.add", _MAX if self._x.dtype == BOOL else _ADD, value)

    def multiply(self, value: Operand) -> Tensor:
        """With the elements at the index multiplied by `value`."""
        return self._updated("at.multiply", _MIN if self._x.dtype == BOOL else _MULTIPLY, value)

    def min(self, value: Operand) -> Tensor:
        """With the smaller values at the index. NaN wins, and equal values share the gradient."""
        return self._updated("at.min", _MIN, value)

    def max(self, value: Operand) -> Tensor:
        """With the larger values at the index. NaN wins, and equal values share the gradient."""
        return self._updated("at.max", _MAX, value)

    def _updated(self, name: str, kind: _Kind, operand: Operand) -> Tensor:
        x, chosen = self._x, self._chosen
        value = _operand(name, operand, x)
        # The value is narrowed only as part of the result, which may fit where it does not.
        wide = x.dtype if kind is _SET else dtypes.promote(x.dtype, value.dtype)
        view, value = (
            x._slice(chosen.region)._reshape(chosen.shape).astype(wide),
            value.astype(wide),
        )
        if chosen.arrays:
            view = _updated_rows(name, kind, chosen, view, value)
        else:
            view = kind.pairwise(view, _fitted(name, value, view.shape))
        part = view.astype(x.dtype)._reshape(shapes.lengths(chosen.region))
        if chosen.region == shapes.whole(x.shape):
            return part
        inside = assemble([Tensor.ones(part.shape, x.backend, BOOL)], [chosen.region], x.shape)
        return where(inside, assemble([part], [chosen.region], x.shape), x)


def _updated_rows(
    name: str, kind: _Kind, chosen: indexing.Selection, view: Tensor, value: Tensor
) -> Tensor:
    table, place, order = chosen.table(view), chosen.place, chosen.order
    before, after = table.shape[1 : 1 + place], table.shape[1 + place :]
    mask, *others = chosen.arrays.values()
    is_one_value = value.ndim <= len(after) or value.shape[-len(after) - 1] == 1
    if isinstance(mask, Tensor) and mask.dtype == BOOL and not others and is_one_value:
        # It does not matter how many elements the mask picks, so its values are not read.
        value = _fitted(name, value, (*before, 1, *after)).moveaxis(place, 0)
        table = kind.masked(per_row(mask.flatten(), table), value, table)
    else:
        rows = chosen.rows(name, view.backend)
        value, moved = _fitted(name, value, (*before, *rows.shape, *after)), place + rows.ndim
        value = value.transpose([*range(place, moved), *range(place), *range(moved, value.ndim)])
        if value.size:
            table = kind.by_rows(table, rows.flatten(), value.reshape(rows.size, *before, *after))
        else:  # the value still gets its empty gradient
            table = concat([table.flatten(), value.flatten()])
    view = table._reshape(tuple(view.shape[axis] for axis in order))
    return view.transpose([order.index(axis) for axis in range(view.ndim)])


def _operand(name: str, value: Operand, x: Tensor) -> Tensor:
    """`value` as a tensor, of a kind that `x` can hold. Integers from Python must fit its dtype."""
    working = dtypes.working(x.dtype)
    if isinstance(value, np.ndarray | list | tuple):
        is_whole = not isinstance(value, np.ndarray) and np.asarray(value).dtype.kind in "iu"
        is_exact = dtypes.is_float(x.dtype) or not np.size(value) or (is_whole and x.dtype != BOOL)
        value = Tensor(value, x.backend, working if is_exact else None)
    elif isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int | float | Placeholder):
        dtype = BOOL if type(value) is bool else INT64 if isinstance(value, int) else FLOAT64
        _check_kind(name, dtype, x.dtype)
        return Tensor.full((), dispatch.number(name, value, working), x.backend, working)
    given = dispatch.expect_tensor(name, value)
    _check_kind(name, given.dtype, x.dtype)
    lifted: Tensor = dispatch.unify(name, (given, x))[1][0]
    return lifted


def _check_kind(name: str, given: DType, own: DType) -> None:
    if not (dtypes.is_float(own) or given == BOOL or (own != BOOL and dtypes.is_integer(given))):
        kind = "floats" if dtypes.is_float(given) else "integers"
        raise TypeError(f"{name}: a tensor of {own} cannot hold {kind}; convert one with astype")


def _fitted(name: str, value: Tensor, shape: Shape) -> Tensor:
    extra = max(value.ndim - len(shape), 0)  # as in NumPy, further axes of size 1 do no harm
    pairs = zip(value.shape[::-1], (*shape[::-1], *[1] * extra))
    if any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(f"{name}: a value of shape {value.shape} does not broadcast to {shape}")
    return value._reshape(value.shape[extra:])._broadcast(shape)


class _Kind(NamedTuple):
    """One way to combine, for the three forms of an index."""

    pairwise: Callable[[Tensor, Tensor], Tensor]  # (old, value)
    masked: Callable[[Tensor, Tensor, Tensor], Tensor]  # (mask, value, old)
    by_rows: Callable[[Tensor, Tensor, Tensor], Tensor]  # (table, rows, values)


def _set_rows(table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    none = Tensor.full(len(table), -1, rows.backend, INT64)
    last = apply(EXTREME_ROWS, none, rows, Tensor.arange(len(rows), rows.backend), largest=True)
    return where(per_row(last >= 0, table), apply(ops.TAKE, values, maximum(last, 0)), table)


def _add_rows(table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    wide = values.astype(dtypes.working(table.dtype))  # so that half precision is rounded once
    return (table + apply(ops.ADD_ROWS, wide, rows, shape=table.shape)).astype(table.dtype)


def _multiply_where(mask: Tensor, value: Tensor, old: Tensor) -> Tensor:
    # Choosing between two results instead would let an infinity outside the mask into a gradient.
    return where(mask, value, 1) * old


def _multiply_rows(table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """It divides by nothing, so gradients of any order are right at zeros."""
    wide = dtypes.accumulator(table.dtype)
    products = reduce_rows(table.astype(wide), rows, values.astype(wide), _multiply_where)
    return products.astype(table.dtype)


def _extreme(pairwise: Callable[[Tensor, Tensor], Tensor]) -> _Kind:
    def by_rows(table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        if table.dtype == BOOL:
            return by_rows(table.astype("uint8"), rows, values.astype("uint8")).astype(BOOL)
        return apply(EXTREME_ROWS, table, rows, values, largest=pairwise is maximum)

    return _Kind(pairwise, lambda mask, x, old: where(mask, pairwise(old, x), old), by_rows)


_SET = _Kind(lambda old, value: value, where, _set_rows)
_ADD = _Kind(Tensor.__add__, lambda mask, x, old: where(mask, old + x, old), _add_rows)
_MULTIPLY = _Kind(Tensor.__mul__, _multiply_where, _multiply_rows)
_MIN, _MAX = _extreme(minimum), _extreme(maximum)
