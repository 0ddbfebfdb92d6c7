"""Reductions that widen their input, running products, the top k, and maxima over windows."""

import math

from .. import dtypes, ops
from ..dtypes import BOOL, FLOAT64, INT64, DType
from ..functions import concat, where, windows
from ..ops import composite
from ..shapes import Shape
from ..tensor import Tensor


def _sum_as(x: Tensor, axes: Shape, dtype: DType, is_mean: bool) -> Tensor:
    """The sum or mean in `dtype`. As one op, it needs no widened copy of `x`."""
    total = x.astype(dtypes.working(dtype)).sum(axes, keepdims=True)
    count = math.prod(x.shape[axis] for axis in axes)
    return (total / float(count) if is_mean else total).astype(dtype)


def _any(x: Tensor, axes: Shape, truth: bool) -> Tensor:
    """Whether any value is true, or without `truth` whether any is false."""
    found = x.astype(BOOL) if truth else ~x.astype(BOOL)
    return found.astype(INT64).sum(axes, keepdims=True) != 0


def _times(a: Tensor, b: Tensor) -> Tensor:
    """a·b, where 0 beats a factor that is not finite. For finite factors the gradient is exact."""
    return where(a.isfinite() | (b != 0.0), a, 0.0) * where(b.isfinite() | (a != 0.0), b, 0.0)


def _cumprod(x: Tensor, axis: int) -> Tensor:
    # A scan by doubling divides by nothing, so its gradients are exact at zeros. It multiplies
    # runs from the middle of x, which may overflow although no running product does.
    is_float, span = dtypes.is_float(x.dtype), 1
    y = x.astype(FLOAT64) if is_float else x
    while span < x.shape[axis]:
        later, earlier = y._narrow(axis, span, None), y._narrow(axis, 0, -span)
        products = _times(later, earlier) if is_float else later * earlier
        y, span = concat([y._narrow(axis, 0, span), products], axis), span * 2
    if not is_float:
        return y
    # 0 beats an overflow, but not an infinity or NaN in x itself.
    return where((y == 0.0) & ((~x.isfinite()).cumsum(axis) > 0), math.nan, y).astype(x.dtype)


def _cumprod_backward(grad: Tensor, x: Tensor, axis: int) -> Tensor:
    """The product before each element, times r[i] = grad[i] + x[i + 1]·r[i + 1]."""
    length, span = x.shape[axis], 1
    if length < 2:
        return grad
    wide, rest = x.astype(FLOAT64), grad.astype(FLOAT64)
    factors = wide._narrow(axis, 1, None)  # the products of the `span` elements after each
    while span < length:
        nearer = rest._narrow(axis, 0, -span) + _times(factors, rest._narrow(axis, span, None))
        rest = concat([nearer, rest._narrow(axis, -span, None)], axis)
        factors = _times(factors._narrow(axis, 0, -span), factors._narrow(axis, span, None))
        span *= 2
    later = _times(wide._narrow(axis, 0, -1).cumprod(axis), rest._narrow(axis, 1, None))
    return concat([rest._narrow(axis, 0, 1), later], axis).astype(x.dtype)


def _top_places(x: Tensor, k: int, axis: int, largest: bool) -> Tensor:
    return x.argsort(axis, largest)._narrow(axis, 0, k)


def _places(x: Tensor, size: Shape) -> Tensor:
    return Tensor.arange(math.prod(size), x.backend, "int32").reshape(size)


def _max_pool(x: Tensor, size: Shape, stride: Shape, dilation: Shape) -> tuple[Tensor, Tensor]:
    """The maximum of each window, and its first place there, which alone gets the gradient.

    NaN counts as largest.
    """
    view, axes = windows(x, size, stride, dilation), tuple(range(-len(size), 0))
    peak, places = view.detach().max(axes, keepdims=True), _places(x, size)
    is_peak = (view == peak) | view.isnan()
    first = where(is_peak, places, math.prod(size) - 1).min(axes, keepdims=True)
    if x.backend.tapes:  # `max` would share the gradient among equal values
        return where(places == first, view, 0.0).sum(axes), first
    return peak.squeeze(axes), first


def _max_pool_backward(grad: Tensor, first: Tensor, shape: Shape, **window: Shape) -> Tensor:
    spread = where(first == _places(grad, window["size"]), grad._reshape(first.shape), 0.0)
    return spread._apply(ops.FOLD, shape=shape, **window)


SUM_AS, ANY = composite(_sum_as), composite(_any)
SUM_AS.widens = False  # it does so itself, and its result may stay wide
CUMPROD, CUMPROD_BACKWARD = composite(_cumprod), composite(_cumprod_backward)
TOP_PLACES = composite(_top_places)
MAX_POOL, MAX_POOL_BACKWARD = composite(_max_pool), composite(_max_pool_backward)
