"""Running products, and maxima over windows."""

import math

from .. import ops
from ..functions import concat, where, windows
from ..ops import composite
from ..shapes import Shape
from ..tensor import Tensor


def _cumprod(x: Tensor, axis: int) -> Tensor:
    # A scan by doubling divides by nothing, so its gradients are exact at zeros.
    span = 1
    while span < x.shape[axis]:
        products = x._narrow(axis, span, None) * x._narrow(axis, 0, -span)
        x, span = concat([x._narrow(axis, 0, span), products], axis), span * 2
    return x


def _places(x: Tensor, size: Shape) -> Tensor:
    return Tensor.arange(math.prod(size), x.backend, "int32").reshape(size)


def _max_pool(x: Tensor, size: Shape, stride: Shape, dilation: Shape) -> tuple[Tensor, Tensor]:
    """The maximum of each window, and its first place there, which alone gets the gradient."""
    view, axes = windows(x, size, stride, dilation), tuple(range(-len(size), 0))
    peak, places = view.detach().max(axes, keepdims=True), _places(x, size)
    first = where(view < peak, math.prod(size) - 1, places).min(axes, keepdims=True)
    if x.backend.tapes:  # `max` would share the gradient among equal values
        return where((places == first) | view.isnan(), view, 0.0).sum(axes), first
    return peak.squeeze(axes), first


def _max_pool_backward(grad: Tensor, first: Tensor, shape: Shape, **window: Shape) -> Tensor:
    spread = where(first == _places(grad, window["size"]), grad._reshape(first.shape), 0.0)
    return spread._apply(ops.FOLD, shape=shape, **window)


CUMPROD = composite(_cumprod)
MAX_POOL, MAX_POOL_BACKWARD = composite(_max_pool), composite(_max_pool_backward)
