"""Activation functions, and the layers that apply one."""

import math

from ..module import ForeignLayout, Module
from ..settings import POSITIVE, Range, check_value
from ..tensor import Backend, Op, Tensor, dtypes, shapes, where
from ..tensor.composites import activations
from ..tensor.composites.softmax import LOG_SOFTMAX, SOFTMAX
from ..tensor.dtypes import DType
from . import checks
from .initializer import Initializer

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_NOT_ZERO = Range("a finite number other than 0", lambda x: x != 0 and math.isfinite(x))


def _widened(name: str, x: Tensor) -> tuple[Tensor, DType]:
    """Half precision in float32, so that the result is rounded once, and the result's dtype."""
    x = checks.floats(name, x)
    return x.astype(dtypes.working(x.dtype)), x.dtype


def relu(x: Tensor) -> Tensor:
    """max(x, 0). NaN stays NaN."""
    return checks.floats("relu", x)._apply(activations.RELU)


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """x where it is positive, otherwise negative_slope · x."""
    x = checks.floats("leaky_relu", x)
    return where(x > 0.0, x, x * negative_slope)


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """x where it is positive, otherwise alpha · (eˣ - 1)."""
    x = checks.floats("elu", x)
    positive = x > 0.0
    return where(positive, x, where(positive, 0.0, x).expm1() * alpha)


def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """x where it is positive, otherwise alpha · (exp(x / alpha) - 1)."""
    alpha = float(check_value("celu", "alpha", alpha, _NOT_ZERO, TypeError))
    x, dtype = _widened("celu", x)
    positive = x > 0.0
    return where(positive, x, (where(positive, 0.0, x) / alpha).expm1() * alpha).astype(dtype)


def selu(x: Tensor) -> Tensor:
    """1.0507 · elu(x, 1.6733), which keeps a mean of 0 and a variance of 1 from layer to layer."""
    x, dtype = _widened("selu", x)
    return (elu(x, _SELU_ALPHA) * _SELU_SCALE).astype(dtype)


def thresholded_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """0 where x is at most `alpha`, otherwise x."""
    alpha = checks.number("thresholded_relu", "alpha", alpha, -math.inf)
    x, dtype = _widened("thresholded_relu", x)
    return where(x <= alpha, 0.0, x).astype(dtype)


def shrink(x: Tensor, threshold: float = 0.5, bias: float = 0.5) -> Tensor:
    """0 where |x| is at most `threshold`, otherwise x - bias · sign(x)."""
    return _shrunk("shrink", x, threshold, bias)


def hard_shrink(x: Tensor, threshold: float = 0.5) -> Tensor:
    """0 where |x| is at most `threshold`, otherwise x."""
    return _shrunk("hard_shrink", x, threshold, 0.0)


def soft_shrink(x: Tensor, threshold: float = 0.5) -> Tensor:
    """x moved towards 0 by `threshold`, and no further than 0."""
    return _shrunk("soft_shrink", x, threshold, threshold)


def _shrunk(name: str, x: Tensor, threshold: float, bias: float) -> Tensor:
    threshold = checks.number(name, "threshold", threshold)
    bias = checks.number(name, "bias", bias, -math.inf)
    x, dtype = _widened(name, x)
    moved = x - x.detach().sign() * bias if bias else x
    return where(x.detach().abs() <= threshold, 0.0, moved).astype(dtype)


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    """x · Φ(x), with the normal distribution's Φ. `approximate` is the tanh form of GPT-2."""
    if not isinstance(approximate, bool):
        raise TypeError(f"gelu: approximate must be True or False, got {approximate!r}")
    return checks.floats("gelu", x)._apply(activations.GELU, approximate=approximate)


def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + e⁻ˣ)"""
    return checks.floats("sigmoid", x)._apply(activations.SIGMOID)


def hard_sigmoid(x: Tensor, alpha: float = 1 / 6, beta: float = 0.5) -> Tensor:
    """alpha · x + beta, limited to [0, 1]."""
    name = "hard_sigmoid"
    alpha = checks.number(name, "alpha", alpha, -math.inf)
    beta = checks.number(name, "beta", beta, -math.inf)
    return checks.floats(name, x)._apply(activations.HARD_SIGMOID, alpha=alpha, beta=beta)


def log_sigmoid(x: Tensor) -> Tensor:
    """ln sigmoid(x), without underflow."""
    return -softplus(-checks.floats("log_sigmoid", x))


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return checks.floats("tanh", x).tanh()


def softsign(x: Tensor) -> Tensor:
    """x / (1 + |x|)"""
    x, dtype = _widened("softsign", x)
    x = x.clip(-1e30, 1e30)  # so that infinity gives 1
    return (x / (x.abs() + 1.0)).astype(dtype)


def silu(x: Tensor) -> Tensor:
    """x · sigmoid(x), also called swish."""
    return checks.floats("silu", x)._apply(activations.SILU)


def hard_swish(x: Tensor) -> Tensor:
    """x · hard_sigmoid(x), which is 0 up to -3 and x from 3."""
    return checks.floats("hard_swish", x)._apply(activations.HARD_SWISH)


def glu(x: Tensor, axis: int = -1) -> Tensor:
    """a · sigmoid(b), where a and b are the first and second half of `x` along `axis`."""
    x, dtype = _widened("glu", x)
    if x.shape[shapes.axis_of("glu", axis, x.shape)] % 2:
        raise ValueError(f"glu: axis {axis} of shape {x.shape} must have an even size")
    values, gates = x.split(2, axis)
    return (values * sigmoid(gates)).astype(dtype)


def softplus(x: Tensor, beta: float = 1.0) -> Tensor:
    """ln(1 + exp(beta · x)) / beta, without overflow. A larger `beta` is closer to `relu`."""
    if type(beta) is float and beta == 1:
        return checks.floats("softplus", x)._apply(activations.SOFTPLUS)
    beta = float(check_value("softplus", "beta", beta, POSITIVE, TypeError))
    x, dtype = _widened("softplus", x)
    scaled = x * beta
    return where(scaled == math.inf, x, softplus(scaled) / beta).astype(dtype)


def mish(x: Tensor) -> Tensor:
    """x · tanh(softplus(x))"""
    return softplus(checks.floats("mish", x)).tanh() * x


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """eˣ / Σ eˣ along `axis`."""
    return _along(SOFTMAX, x, axis)


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """x - ln Σ eˣ along `axis`."""
    return _along(LOG_SOFTMAX, x, axis)


def softmin(x: Tensor, axis: int = -1) -> Tensor:
    """softmax(-x) along `axis`."""
    x = checks.floats("softmin", x)
    return softmax(-x, shapes.axis_of("softmin", axis, x.shape))


def quiet_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """eˣ / (1 + Σ eˣ) along `axis`, which is near 0 everywhere if all of x is far below 0."""
    x = checks.floats("quiet_softmax", x)
    axis = shapes.axis_of("quiet_softmax", axis, x.shape)
    with_zero = x.pad([(0, int(at == axis)) for at in range(x.ndim)])
    return softmax(with_zero, axis)._narrow(axis, 0, -1)


def _along(op: Op, x: Tensor, axis: int) -> Tensor:
    x = checks.floats(op.name, x)
    axis = shapes.axis_of(op.name, axis, x.shape)
    return x._apply(op, axis=axis) if x.shape[axis] else x


class Relu(Module):
    """`relu` as a layer."""

    def forward(self, x: Tensor) -> Tensor:
        return relu(x)


class Gelu(Module):
    """`gelu` as a layer."""

    def __init__(self, approximate: bool = False) -> None:
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return gelu(x, self.approximate)


class PRelu(Module):
    """`leaky_relu` with a learned slope `alpha`: one in all, or one for each channel on axis 1."""

    def __init__(self, num_parameters: int = 1, alpha: float = 0.25, *, backend: Backend) -> None:
        size = checks.count("PRelu", "num_parameters", num_parameters)
        alpha = checks.number("PRelu", "alpha", alpha, -math.inf)
        self.alpha = Initializer.constant(alpha).init(size, backend)

    def forward(self, x: Tensor) -> Tensor:
        x, alpha = checks.operands("PRelu", x, self.alpha)
        if alpha.size > 1 and x.shape[1:2] != alpha.shape:
            raise checks.shape_error("PRelu", x, "batch", alpha.size, ...)
        shape = alpha.shape + (1,) * (x.ndim - 2) if x.ndim else ()
        return where(x > 0.0, x, x * alpha.reshape(shape))

    def foreign_layout(self, layout: str) -> ForeignLayout:
        return ForeignLayout({"alpha": "weight"} if layout == "pytorch" else {})
