"""The standard's reductions, running totals and differences."""

import math
from collections.abc import Callable

from ..settings import WHOLE, check_value
from ..tensor import Tensor, concat, shapes
from ..tensor.dispatch import expect_tensor
from ..tensor.dtypes import BOOL, DTypeLike
from ..tensor.shapes import Axes
from .manipulation import only_axis

__all__ = [
    "all", "any", "argmax", "argmin", "count_nonzero", "cumulative_prod", "cumulative_sum", "diff",
    "max", "mean", "min", "prod", "std", "sum", "var",
]  # fmt: skip


def all(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether every value is true."""
    return expect_tensor("all", x).all(axis, keepdims)


def any(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether any value is true."""
    return expect_tensor("any", x).any(axis, keepdims)


def count_nonzero(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """How many values are not 0."""
    return expect_tensor("count_nonzero", x).astype(BOOL).sum(axis, keepdims)


def max(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest value."""
    return expect_tensor("max", x).max(axis, keepdims)


def min(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest value."""
    return expect_tensor("min", x).min(axis, keepdims)


def argmax(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first largest value."""
    return expect_tensor("argmax", x).argmax(axis, keepdims)


def argmin(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first smallest value."""
    return expect_tensor("argmin", x).argmin(axis, keepdims)


def mean(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The arithmetic mean."""
    return expect_tensor("mean", x).mean(axis, keepdims)


def var(
    x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    """The variance, divided by n - correction. It is NaN unless that is above 0."""
    return _spread(Tensor.var, x, axis, correction, keepdims)


def std(
    x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    """The square root of `var`."""
    return _spread(Tensor.std, x, axis, correction, keepdims)


def _spread(
    method: Callable[..., Tensor], x: Tensor, axis: Axes, correction: float, keepdims: bool
) -> Tensor:
    count = expect_tensor(method.__name__, x)._count(method.__name__, axis)
    result = method(x, axis, keepdims, correction)
    return result if count > correction else result * math.nan


def sum(
    x: Tensor, /, *, axis: Axes = None, dtype: DTypeLike = None, keepdims: bool = False
) -> Tensor:
    """The sum, in `dtype`. Without one, integers add up in 64 bits."""
    return _in_dtype("sum", x, dtype, lambda x: x.sum(axis, keepdims))


def prod(
    x: Tensor, /, *, axis: Axes = None, dtype: DTypeLike = None, keepdims: bool = False
) -> Tensor:
    """The product, in `dtype`. Without one, integers multiply in 64 bits."""
    return _in_dtype("prod", x, dtype, lambda x: x.prod(axis, keepdims))


def cumulative_sum(
    x: Tensor, /, *, axis: int | None = None, dtype: DTypeLike = None, include_initial: bool = False
) -> Tensor:
    """Running sums, after a 0 if `include_initial`."""
    at = only_axis("cumulative_sum", x, axis)
    x = _after(0, x, at) if include_initial else x
    return _in_dtype("cumulative_sum", x, dtype, lambda x: x.cumsum(at))


def cumulative_prod(
    x: Tensor, /, *, axis: int | None = None, dtype: DTypeLike = None, include_initial: bool = False
) -> Tensor:
    """Running products, after a 1 if `include_initial`."""
    at = only_axis("cumulative_prod", x, axis)
    x = _after(1, x, at) if include_initial else x
    return _in_dtype("cumulative_prod", x, dtype, lambda x: x.cumprod(at))


def _after(first: int, x: Tensor, axis: int) -> Tensor:
    return x.pad([(int(at == axis), 0) for at in range(x.ndim)], first)


def _in_dtype(name: str, x: Tensor, dtype: DTypeLike, total: Callable[[Tensor], Tensor]) -> Tensor:
    if expect_tensor(name, x).dtype.kind == "u" and dtype is None:
        dtype = "uint64"  # where the methods give int64
    return total(x) if dtype is None else total(x.astype(dtype)).astype(dtype)


def diff(
    x: Tensor,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """Each element less the one before it along `axis`, `n` times over, after joining `prepend`,
    `x` and `append`."""
    axis = shapes.axis_of("diff", axis, expect_tensor("diff", x).shape)
    parts = [expect_tensor("diff", part) for part in (prepend, x, append) if part is not None]
    x = concat(parts, axis) if len(parts) > 1 else x
    for _ in range(check_value("diff", "n", n, WHOLE, TypeError)):
        x = x._narrow(axis, 1, None) - x._narrow(axis, None, -1)
    return x
