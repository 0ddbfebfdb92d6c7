"""The standard's sorting, searching and sets.

The shapes of `nonzero` and of the `unique_*` functions depend on values, so these read a mask on
the host, and cannot be compiled.
"""

from typing import NamedTuple

from .. import tensor
from ..functions import order
from ..functions.elementwise import as_comparable
from ..settings import check_value
from ..tensor import Tensor
from ..tensor.dispatch import Operand, expect_tensor
from ..tensor.dtypes import BOOL

__all__ = [
    "argsort", "isin", "nonzero", "searchsorted", "sort", "unique_all", "unique_counts",
    "unique_inverse", "unique_values", "where",
]  # fmt: skip


def argsort(
    x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """The indices that sort along `axis`. The sort is always stable."""
    return expect_tensor("argsort", x).argsort(axis, descending)


def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The values in order along `axis`. NaN counts as largest."""
    return expect_tensor("sort", x).sort(axis, descending)


def where(condition: Tensor, x1: Operand, x2: Operand, /) -> Tensor:
    """`x1` where `condition` holds, and `x2` elsewhere."""
    return tensor.where(condition, x1, x2)


def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """The indices of the values that are not 0, as one tensor for each axis."""
    if not expect_tensor("nonzero", x).ndim:
        raise ValueError("nonzero: a tensor of shape () has no indices")
    return tuple(Tensor(places, x.backend, "int64") for places in x.astype(BOOL).numpy().nonzero())


def searchsorted(
    x1: Tensor, x2: Operand, /, *, side: str = "left", sorter: Tensor | None = None
) -> Tensor:
    """The first place, or with side="right" the last, at which each of `x2` could be inserted in
    the ascending vector `x1`, or in `x1[sorter]`."""
    check_value("searchsorted", "side", side, ("left", "right"))
    shape = expect_tensor("searchsorted", x1).shape
    if sorter is not None and expect_tensor("searchsorted", sorter).shape != shape:
        raise ValueError(f"searchsorted: a sorter of shape {sorter.shape} does not fit {shape}")
    return order.searchsorted(x1 if sorter is None else x1[sorter], x2, side == "right")


def isin(x1: Operand, x2: Operand, /, *, invert: bool = False) -> Tensor:
    """Whether each of `x1` is among the values of `x2`, or with `invert` whether it is not."""
    x, table = as_comparable("isin", x1, x2)
    if not table.size:
        return Tensor.full(x.shape, invert, x.backend, BOOL)
    table = table.detach().flatten().sort()
    nearest = table[order.searchsorted(table, x, after_equal=False).clip(max=len(table) - 1)]
    return nearest != x if invert else nearest == x


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def unique_all(x: Tensor, /) -> UniqueAll:
    """The distinct values in order, where each first stands in the flattened `x`, which of them
    each element is, and how often each occurs. No two NaN are equal."""
    flat = expect_tensor("unique_all", x).flatten()
    ranks = flat.argsort()
    ordered = flat.detach()[ranks]
    is_first = Tensor.ones(flat.shape, x.backend, BOOL).at[1:].set(ordered[1:] != ordered[:-1])
    (starts,) = nonzero(is_first)
    inverse = ranks.at[ranks].set(is_first.cumsum() - 1).reshape(x.shape)
    indices, counts = ranks[starts], starts.pad((0, 1), x.size)[1:] - starts
    return UniqueAll(flat[indices], indices, inverse, counts)


def unique_counts(x: Tensor, /) -> UniqueCounts:
    """The distinct values in order, and how often each occurs."""
    found = unique_all(expect_tensor("unique_counts", x))
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Tensor, /) -> UniqueInverse:
    """The distinct values in order, and which of them each element is."""
    found = unique_all(expect_tensor("unique_inverse", x))
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Tensor, /) -> Tensor:
    """The distinct values in order."""
    return unique_all(expect_tensor("unique_values", x)).values
