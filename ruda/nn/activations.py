"""Activation functions, and the layers that apply one."""

import math

from ..module import ForeignLayout, Module
from ..tensor import Backend, Op, Tensor, shapes, where
from ..tensor.composites import activations
from ..tensor.composites.softmax import LOG_SOFTMAX, SOFTMAX
from . import checks
from .initializer import Initializer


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


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    """x · Φ(x), with the normal distribution's Φ. `approximate` is the tanh form of GPT-2."""
    if not isinstance(approximate, bool):
        raise TypeError(f"gelu: approximate must be True or False, got {approximate!r}")
    return checks.floats("gelu", x)._apply(activations.GELU, approximate=approximate)


def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + e⁻ˣ)"""
    return checks.floats("sigmoid", x)._apply(activations.SIGMOID)


def log_sigmoid(x: Tensor) -> Tensor:
    """ln sigmoid(x), without underflow."""
    return -softplus(-checks.floats("log_sigmoid", x))


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return checks.floats("tanh", x).tanh()


def silu(x: Tensor) -> Tensor:
    """x · sigmoid(x), also called swish."""
    return checks.floats("silu", x)._apply(activations.SILU)


def softplus(x: Tensor) -> Tensor:
    """ln(1 + eˣ), without overflow."""
    return checks.floats("softplus", x)._apply(activations.SOFTPLUS)


def mish(x: Tensor) -> Tensor:
    """x · tanh(softplus(x))"""
    return softplus(checks.floats("mish", x)).tanh() * x


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """eˣ / Σ eˣ along `axis`."""
    return _along(SOFTMAX, x, axis)


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """x - ln Σ eˣ along `axis`."""
    return _along(LOG_SOFTMAX, x, axis)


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
