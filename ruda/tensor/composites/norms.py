"""The one op behind every norm layer."""

import math

from ..functions import in_c_order, sum_to
from ..ops import composite
from ..shapes import Shape, reduced
from ..sizes import as_float
from ..tensor import Tensor


class _Axes:
    """The axes of a norm. Along those of `space` gamma is constant, as in a batch or group norm.

    Sums go over those first. All else is then work on a few numbers for each channel.
    """

    def __init__(self, x: Tensor, gamma: Tensor | None, axes: Shape) -> None:
        own = (1,) * x.ndim + (() if gamma is None else gamma.shape)
        # The statistics of nothing are NaN, which must not reach the gradient of gamma.
        constant = [axis for axis in axes if own[axis - x.ndim] == 1 and x.size]
        self.all = axes
        self.space = tuple(constant[1:] if gamma is None and axes[0] else constant)
        self.count = as_float(math.prod(x.shape[axis] for axis in axes))
        self._channels = reduced(x.shape, self.space)

    def by_channel(self, statistic: Tensor) -> Tensor:
        """With a copy for each channel of a group, so that a vector can run across groups."""
        if not self.space or statistic.shape == self._channels:
            return statistic
        return in_c_order(statistic._broadcast(self._channels))

    def mean(self, x: Tensor) -> Tensor:
        return x.sum(self.all, keepdims=True) / self.count


def _inverse_deviation(variance: Tensor, epsilon: float) -> Tensor:
    return 1.0 / (variance + epsilon).sqrt()


def _normalize(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, axes: Shape, epsilon: float, center: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Every norm layer: (y, mean, biased variance). Without `center` the mean counts as 0."""
    along = _Axes(x, gamma, axes)
    mean = along.mean(x)
    centered = x - along.by_channel(mean) if center else x
    variance = along.mean(centered * centered)
    if along.space:
        y = centered * _gain(along, gamma, variance, epsilon)
    else:
        y = _scaled(centered * _inverse_deviation(variance, epsilon), gamma)
    return (y if beta is None else y + beta), mean, variance


def _gain(along: _Axes, gamma: Tensor | None, variance: Tensor, epsilon: float) -> Tensor:
    inverse = along.by_channel(_inverse_deviation(variance, epsilon))
    return inverse if gamma is None else inverse * gamma


def _normalize_backward(
    grad: Tensor,
    x: Tensor,
    gamma: Tensor | None,
    mean: Tensor | None,
    variance: Tensor,
    axes: Shape,
    epsilon: float,
    shapes: tuple[Shape | None, Shape | None],
) -> tuple[Tensor, ...]:
    """The gradient of x, and those of gamma and beta whose `shapes` are given."""
    along, inverse = _Axes(x, gamma, axes), _inverse_deviation(variance, epsilon)
    centered = x if mean is None else x - along.by_channel(mean)
    total = grad.sum(along.space, keepdims=True)
    for_beta = [] if shapes[1] is None else [sum_to(total, shapes[1])]
    if along.space:
        moment = (grad * centered).sum(along.space, keepdims=True) * inverse
        slope = along.mean(_scaled(moment, gamma)) * inverse * inverse
        for_x = grad * _gain(along, gamma, variance, epsilon) - centered * along.by_channel(slope)
        if mean is not None:
            for_x = for_x - along.by_channel(along.mean(_scaled(total, gamma)) * inverse)
    else:
        unit, scaled = centered * inverse, _scaled(grad, gamma)
        for_x = scaled - unit * along.mean(scaled * unit)
        for_x = (for_x if mean is None else for_x - along.mean(scaled)) * inverse
        moment = grad * unit
    for_gamma = [] if shapes[0] is None else [sum_to(moment, shapes[0])]
    return for_x, *for_gamma, *for_beta


def _scaled(x: Tensor, gamma: Tensor | None) -> Tensor:
    return x if gamma is None else x * gamma


NORMALIZE, NORMALIZE_BACKWARD = composite(_normalize), composite(_normalize_backward)
