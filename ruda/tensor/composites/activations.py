"""Element-wise activations."""

import functools
import math

from ..functions import where
from ..ops import composite
from ..tensor import Tensor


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


def _silu(x: Tensor) -> Tensor:
    return _sigmoid(x) * x


def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = _sigmoid(x)
    return grad * gate * (x * (1.0 - gate) + 1.0)


def _hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    line = x * alpha + beta
    return where(line <= 0.0, 0.0, where(line >= 1.0, 1.0, line))


def _hard_sigmoid_backward(grad: Tensor, x: Tensor, alpha: float, beta: float) -> Tensor:
    line = x * alpha + beta
    return where((line <= 0.0) | (line >= 1.0), 0.0, grad * alpha)


def _hard_swish(x: Tensor) -> Tensor:
    inside = x.clip(-3.0, 3.0)
    return where(x <= -3.0, 0.0, where(x >= 3.0, x, inside * (inside + 3.0) / 6.0))


def _hard_swish_backward(grad: Tensor, x: Tensor) -> Tensor:
    return where(x <= -3.0, 0.0, where(x >= 3.0, grad, grad * (x.clip(-3.0, 3.0) / 3.0 + 0.5)))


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


_elementwise = functools.partial(composite, is_elementwise=True)
RELU, RELU_BACKWARD = _elementwise(_relu), _elementwise(_relu_backward)
SIGMOID, SIGMOID_BACKWARD = _elementwise(_sigmoid), _elementwise(_sigmoid_backward)
TANH_BACKWARD, SOFTPLUS = _elementwise(_tanh_backward), _elementwise(_softplus)
GELU, GELU_BACKWARD = _elementwise(_gelu), _elementwise(_gelu_backward)
SILU, SILU_BACKWARD = _elementwise(_silu), _elementwise(_silu_backward)
HARD_SIGMOID, HARD_SWISH = _elementwise(_hard_sigmoid), _elementwise(_hard_swish)
HARD_SIGMOID_BACKWARD = _elementwise(_hard_sigmoid_backward)
HARD_SWISH_BACKWARD = _elementwise(_hard_swish_backward)
