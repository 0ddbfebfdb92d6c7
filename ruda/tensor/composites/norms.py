"""The one op behind every norm layer."""

from ..functions import sum_to
from ..ops import composite
from ..shapes import Shape
from ..tensor import Tensor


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


NORMALIZE, NORMALIZE_BACKWARD = composite(_normalize), composite(_normalize_backward)
NORMALIZE_GAMMA_BACKWARD = composite(_normalize_gamma_backward)
