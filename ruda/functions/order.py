"""Running extremes, medians, and the search in a sorted tensor."""

import math

from ..tensor import Tensor, dispatch, dtypes, minimum, ops, shapes, where
from ..tensor.dispatch import Operand
from ..tensor.dtypes import INT64
from ..tensor.shapes import Axes
from .elementwise import as_comparable
from .segments import Parts, associative_scan


def cummax(x: Tensor, axis: int = 0) -> Tensor:
    """The largest value so far along `axis`. NaN wins, and of equal values the latest gets the
    gradient."""
    return _running_extreme("cummax", x, axis, largest=True)


def cummin(x: Tensor, axis: int = 0) -> Tensor:
    """The smallest value so far along `axis`. NaN wins, and of equal values the latest gets the
    gradient."""
    return _running_extreme("cummin", x, axis, largest=False)


def _running_extreme(name: str, x: Tensor, axis: int, largest: bool) -> Tensor:
    def extreme(earlier: Parts, later: Parts) -> Parts:
        (a,), (b,) = earlier, later
        return [where((b >= a if largest else b <= a) | b.isnan(), b, a)]

    axis = shapes.axis_of(name, axis, dispatch.expect_tensor(name, x).shape)
    return associative_scan(extreme, [x.moveaxis(axis, 0)])[0].moveaxis(0, axis)


def median(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The middle value over the given axes or all, or the mean of the two middle ones. NaN wins."""
    axes = shapes.axes_of("median", axis, dispatch.expect_tensor("median", x).shape)
    kept, count = shapes.without(x.shape, axes), math.prod(x.shape[at] for at in axes)
    if not count:
        raise ValueError(f"median: shape {x.shape} has no values along axes {axes}")
    rows = x.transpose([*(at for at in range(x.ndim) if at not in axes), *axes])
    rows = rows.reshape(*kept, count)
    ranks = rows.argsort()[..., [(count - 1) // 2, count // 2, count - 1]]
    dtype = x.dtype if dtypes.is_float(x.dtype) else x.backend.float_dtype
    low, high, last = rows.gather(ranks).astype(dtypes.working(dtype)).moveaxis(-1, 0)
    middle = where((low + high).isinf(), low * 0.5 + high * 0.5, (low + high) * 0.5)
    result = where(last.isnan(), last, middle).astype(dtype)
    return result.reshape(shapes.reduced(x.shape, axes)) if keepdims else result


def searchsorted(table: Tensor, values: Operand, after_equal: bool) -> Tensor:
    """Where each value belongs in the ascending `table`, by bisection. NaN counts as largest."""
    if dispatch.expect_tensor("searchsorted", table).ndim != 1:
        raise ValueError(f"searchsorted: the sorted tensor needs one axis, got shape {table.shape}")
    table, x = (given.detach() for given in as_comparable("searchsorted", table, values))
    length = len(table)
    found = Tensor.zeros(x.shape, x.backend, INT64)
    for bit in reversed(range(length.bit_length())):
        further = minimum(found + 2**bit, length)
        entry = dispatch.apply(ops.TAKE, table, further - 1)
        if after_equal:
            found = where((entry <= x) | x.isnan(), further, found)
        else:
            found = where((entry >= x) | entry.isnan(), found, further)
    return found
