"""Tensors of which only a part is held, such as the gradient of a few rows of a table."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from . import dispatch, ops
from .dtypes import DType
from .functions import concat, where
from .protocol import Backend
from .shapes import Shape
from .tensor import Tensor


@dataclass(frozen=True, eq=False)
class PartialTensor(ABC):
    """Stands for a tensor of `shape`, of which it holds `values`.

    It has those methods of `Tensor` that are needed to scale, convert and move a gradient.
    """

    values: Tensor
    shape: Shape

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def backend(self) -> Backend:
        return self.values.backend

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @abstractmethod
    def whole(self) -> Tensor:
        """The tensor that this stands for."""

    @abstractmethod
    def plus(self, other: Gradient) -> Gradient:
        """The sum, as a partial tensor if it can be one."""

    @abstractmethod
    def same_part_of(self, other: Tensor) -> Self:
        """What this holds of its whole, of another tensor of that shape."""

    def total(self, sums: Tensor) -> Tensor:
        """Sums over the whole, given those over `values`."""
        return sums

    def on_host(self, is_split: bool) -> Any:
        """The whole as an array. With `is_split`, what other ranks hold stays with them."""
        return self.whole().numpy()

    def with_values(self, values: Tensor) -> Self:
        return dataclasses.replace(self, values=values)

    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in vars(self).items() if type(x) is Tensor}

    def map_tensors(self, function: Callable[[Tensor], Any]) -> Self:
        return dataclasses.replace(self, **{k: function(x) for k, x in self.tensors().items()})

    def astype(self, dtype: DType) -> Self:
        return self.with_values(self.values.astype(dtype))

    def to_device(self, backend: Backend) -> Self:
        return self.map_tensors(lambda x: x.to_device(backend))

    def _move(self, backend: Backend, dtype: DType) -> Self:
        return self.map_tensors(lambda x: x._move(backend, x.dtype)).astype(dtype)

    def __mul__(self, factor: Any) -> Self:
        return self.with_values(self.values * factor)

    def __truediv__(self, divisor: Any) -> Self:
        return self.with_values(self.values / divisor)


Gradient: TypeAlias = Tensor | PartialTensor


def whole(x: Gradient) -> Tensor:
    return x if isinstance(x, Tensor) else x.whole()


def held(x: Gradient) -> Tensor:
    """The values that are in memory here."""
    return x if isinstance(x, Tensor) else x.values


def map_held(function: Callable[[Tensor], Tensor], x: Gradient) -> Gradient:
    return function(x) if isinstance(x, Tensor) else x.map_tensors(function)


def on_host(x: Gradient, is_split: bool) -> Any:
    return x.numpy() if isinstance(x, Tensor) else x.on_host(is_split)


def added(a: Gradient, b: Gradient) -> Gradient:
    """a + b, on the device of `a`."""
    if b.backend.base is not a.backend.base:
        b = b._move(b.backend._on_device(lambda _: a.backend.base), b.dtype)
    if not isinstance(a, Tensor):
        return a.plus(b)
    return a + b if isinstance(b, Tensor) else b.plus(a)


@dataclass(frozen=True, eq=False)
class Rows(PartialTensor):
    """A table that is zero outside some rows: row `indices[i]` is `values[i]`.

    The indices are distinct and ascend. So that no shape depends on a value, spare places may
    follow, whose index is the table's height and whose values are zero. Only in the backward pass
    are indices in any order, until `summed` has seen them.
    """

    indices: Tensor

    @staticmethod
    def summed(parts: Sequence[Rows]) -> Rows:
        """The sum of rows that may repeat, with the terms of each added in their order."""
        shape, height = parts[0].shape, parts[0].shape[0]
        indices = concat([x.indices for x in parts]) if parts[1:] else parts[0].indices
        values = concat([x.values for x in parts]) if parts[1:] else parts[0].values
        if len(indices) < 2:
            return Rows(values, shape, indices)
        order, count = indices.argsort(), min(len(indices), height + 1)
        ordered = dispatch.apply(ops.TAKE, indices, order)
        is_first = ordered != concat([ordered[:1] - 1, ordered[:-1]])
        places = is_first.cumsum() - 1
        distinct = _add_rows(where(is_first, ordered - height, 0), places, count) + height
        return Rows(_add_rows(values, _add_rows(places, order, len(order)), count), shape, distinct)

    def whole(self) -> Tensor:
        return _add_rows(self.values, self.indices, self.shape[0] + 1)[:-1]

    def plus(self, other: Gradient) -> Gradient:
        if not isinstance(other, Rows):
            return added(self.whole(), other)
        return Rows.summed([self, other])

    def same_part_of(self, other: Tensor) -> Self:
        is_used = _as_column(self.indices < self.shape[0], self.values.ndim)
        return self.with_values(where(is_used, self.taken_from([other])[0], 0.0))

    def trimmed(self) -> Rows:
        """Without the spare places. The host waits for their number."""
        count = (self.indices < self.shape[0]).sum().item()
        return self.map_tensors(lambda x: x[:count])

    def taken_from(self, tables: Sequence[Tensor]) -> list[Tensor]:
        """A copy of these rows of each table. The last row stands in for each spare place."""
        indices = self.indices.clip(max=self.shape[0] - 1)
        return [dispatch.apply(ops.TAKE, table, indices) for table in tables]

    def put_into(self, table: Tensor, rows: Tensor) -> Tensor:
        """A copy of `table` with other values in these rows."""
        height, numbers = self.shape[0], Tensor.arange(len(rows), rows.backend) + 1
        places = _add_rows(numbers, self.indices, height + 1)[:height]
        new = dispatch.apply(ops.TAKE, concat([table[:1], rows]), places)
        return where(_as_column(places > 0, table.ndim), new, table)


def _add_rows(values: Tensor, indices: Tensor, height: int) -> Tensor:
    return dispatch.apply(ops.ADD_ROWS, values, indices, shape=(height, *values.shape[1:]))


def _as_column(x: Tensor, rank: int) -> Tensor:
    return x._reshape(x.shape + (1,) * (rank - 1))
