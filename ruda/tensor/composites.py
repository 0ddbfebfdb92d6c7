"""The second tier of ops. Each is defined by its decomposition into primitives.

A backend may run one as fused kernels. Where a tuple is returned, the first element is the result
and the others are saved for the backward op that follows it here.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from . import ops
from .dtypes import BOOL
from .functions import concat, finite_peak, sum_to, where, windows
from .ops import Op
from .shapes import Shape
from .tensor import Tensor

COMPOSITES: dict[str, Op] = {}


def composite(decompose: Callable[..., Any]) -> Op:
    name = decompose.__name__.lstrip("_")
    return COMPOSITES.setdefault(name, Op(name, "composite", decompose=decompose))


def _cumprod(x: Tensor, axis: int) -> Tensor:
    # A scan by doubling divides by nothing, so its gradients are exact at zeros.
    span = 1
    while span < x.shape[axis]:
        products = x._narrow(axis, span, None) * x._narrow(axis, 0, -span)
        x, span = concat([x._narrow(axis, 0, span), products], axis), span * 2
    return x


def _relu(x: Tensor) -> Tensor:
    return where(x <= 0.0, 0.0, x)


def _relu_backward(grad: Tensor, y: Tensor) -> Tensor:
    return where(y <= 0.0, 0.0, grad)


def _sigmoid(x: Tensor) -> Tensor:
    negative = x < 0.0
    small = where(negative, x, -x).exp()
    return where(negative, small, 1.0) / (small + 1.0)


def _sigmoid_backward(grad: Tensor, y: Tensor) -> Tensor:
    return grad * y * (1.0 - y)


def _tanh_backward(grad: Tensor, y: Tensor) -> Tensor:
    return grad * (1.0 - y * y)


def _softplus(x: Tensor) -> Tensor:
    negative = x < 0.0
    return where(negative, 0.0, x) + where(negative, x, -x).exp().log1p()


_CUBIC, _TANH_SCALE = 0.044715, math.sqrt(2 / math.pi)


def _normal_cdf(x: Tensor, approximate: bool) -> Tensor:
    if approximate:
        return ((x + x * x * x * _CUBIC) * _TANH_SCALE).tanh() * 0.5 + 0.5
    return (x * math.sqrt(0.5)).erf() * 0.5 + 0.5


def _gelu(x: Tensor, approximate: bool) -> Tensor:
    return x * _normal_cdf(x, approximate)


def _gelu_backward(grad: Tensor, x: Tensor, approximate: bool) -> Tensor:
    cdf = _normal_cdf(x, approximate)
    if approximate:
        density = cdf * (1.0 - cdf) * (x * x * (6 * _CUBIC * _TANH_SCALE) + 2 * _TANH_SCALE)
    else:
        density = (x * x * -0.5).exp() * (1 / math.sqrt(2 * math.pi))
    return grad * (cdf + x * density)


def _shifted(x: Tensor, axis: int) -> Tensor:
    return x - x.detach().max(axis, keepdims=True)


def _softmax(x: Tensor, axis: int) -> Tensor:
    powers = _shifted(x, axis).exp()
    return powers * (1.0 / powers.sum(axis, keepdims=True))


def _softmax_backward(grad: Tensor, y: Tensor, axis: int, scale: float = 1.0) -> Tensor:
    result = y * (grad - (grad * y).sum(axis, keepdims=True))
    return result if scale == 1.0 else result * scale


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = _shifted(x, axis)
    return shifted - shifted.exp().sum(axis, keepdims=True).log()


def _log_softmax_backward(grad: Tensor, y: Tensor, axis: int) -> Tensor:
    return grad - y.exp() * grad.sum(axis, keepdims=True)


def _is_target(logits: Tensor, targets: Tensor) -> Tensor:
    return Tensor.arange(logits.shape[-1], logits.backend) == targets.expand_dims(-1)


def _cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The loss of each row, with the classes on the last axis."""
    peak = logits.detach().max(-1, keepdims=True)
    shifted = logits - peak
    log_total = shifted.exp().sum(-1, keepdims=True).log()
    picked = where(_is_target(logits, targets), shifted, 0.0).sum(-1, keepdims=True)
    return (log_total - picked).squeeze(-1), peak, log_total


def _cross_entropy_backward(
    grad: Tensor, logits: Tensor, targets: Tensor, peak: Tensor, log_total: Tensor
) -> Tensor:
    chances = (logits - peak - log_total).exp()
    return where(_is_target(logits, targets), chances - 1.0, chances) * grad.expand_dims(-1)


def _attention_weights(scores: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """softmax(scores·scale + mask) over the keys, with zeros for a query that may see none.

    Under `causal` the last query lines up with the last key, as a key-value cache needs.
    """
    scores = scores * scale
    if mask is not None:
        scores = where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + mask
    if causal:
        queries, keys = (Tensor.arange(size, scores.backend, "int32") for size in scores.shape[-2:])
        last_key = queries.expand_dims(1) + (len(keys) - len(queries))
        scores = where(keys <= last_key, scores, -math.inf)
    powers = (scores - finite_peak(scores, -1, 0.0)).exp()
    total = powers.sum(-1, keepdims=True)
    return powers * (1.0 / where(total == 0.0, 1.0, total))


def _standardized(x: Tensor, mean: Tensor | None, variance: Tensor, epsilon: float) -> Tensor:
    return (x if mean is None else x - mean) * (1.0 / (variance + epsilon).sqrt())


def _normalize(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, axes: Shape, epsilon: float, center: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Every norm layer: (y, mean, biased variance). Without `center` the mean counts as 0."""
    mean = x.mean(axes, keepdims=True)
    variance = ((x - mean if center else x) ** 2).mean(axes, keepdims=True)
    y = _standardized(x, mean if center else None, variance, epsilon)
    y = y if gamma is None else y * gamma
    return (y if beta is None else y + beta), mean, variance


def _normalize_backward(
    grad: Tensor,
    x: Tensor,
    gamma: Tensor | None,
    mean: Tensor | None,
    variance: Tensor,
    axes: Shape,
    epsilon: float,
) -> Tensor:
    unit = _standardized(x, mean, variance, epsilon)
    grad = grad if gamma is None else grad * gamma
    result = grad - unit * (grad * unit).mean(axes, keepdims=True)
    if mean is not None:
        result = result - grad.mean(axes, keepdims=True)
    return _standardized(result, None, variance, epsilon)


def _normalize_gamma_backward(
    grad: Tensor, x: Tensor, mean: Tensor | None, variance: Tensor, shape: Shape, epsilon: float
) -> Tensor:
    return sum_to(grad * _standardized(x, mean, variance, epsilon), shape)


def _places(x: Tensor, size: Shape) -> Tensor:
    return Tensor.arange(math.prod(size), x.backend, "int32").reshape(size)


def _max_pool(x: Tensor, size: Shape, stride: Shape, dilation: Shape) -> tuple[Tensor, Tensor]:
    """The maximum of each window, and its first place there, which alone gets the gradient."""
    view, axes = windows(x, size, stride, dilation), tuple(range(-len(size), 0))
    peak, places = view.detach().max(axes, keepdims=True), _places(x, size)
    first = where(view < peak, math.prod(size) - 1, places).min(axes, keepdims=True)
    if x.backend.is_autodiff:  # `max` would share the gradient among equal values
        return where((places == first) | view.isnan(), view, 0.0).sum(axes), first
    return peak.squeeze(axes), first


def _max_pool_backward(grad: Tensor, first: Tensor, shape: Shape, **window: Shape) -> Tensor:
    spread = where(first == _places(grad, window["size"]), grad._reshape(first.shape), 0.0)
    return spread._apply(ops.FOLD, shape=shape, **window)


CUMPROD, SOFTPLUS = composite(_cumprod), composite(_softplus)
RELU, RELU_BACKWARD = composite(_relu), composite(_relu_backward)
SIGMOID, SIGMOID_BACKWARD = composite(_sigmoid), composite(_sigmoid_backward)
TANH_BACKWARD = composite(_tanh_backward)
GELU, GELU_BACKWARD = composite(_gelu), composite(_gelu_backward)
SOFTMAX, SOFTMAX_BACKWARD = composite(_softmax), composite(_softmax_backward)
LOG_SOFTMAX, LOG_SOFTMAX_BACKWARD = composite(_log_softmax), composite(_log_softmax_backward)
CROSS_ENTROPY = composite(_cross_entropy)
CROSS_ENTROPY_BACKWARD = composite(_cross_entropy_backward)
ATTENTION_WEIGHTS = composite(_attention_weights)
NORMALIZE, NORMALIZE_BACKWARD = composite(_normalize), composite(_normalize_backward)
NORMALIZE_GAMMA_BACKWARD = composite(_normalize_gamma_backward)
MAX_POOL, MAX_POOL_BACKWARD = composite(_max_pool), composite(_max_pool_backward)
