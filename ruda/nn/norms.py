"""Normalization layers. Most are y = (x - mean) / √(variance + epsilon) · gamma + beta."""

from typing import Any

from ..module import ForeignLayout, Module, Param, RunningState
from ..tensor import Backend, Tensor, dtypes
from . import checks, functional


class _Norm(Module):
    def __init__(self, size: int, epsilon: float) -> None:
        self.size = checks.count(type(self).__name__, "the size", size)
        self.epsilon = checks.number(type(self).__name__, "epsilon", epsilon)

    def _by_last_axis(self, x: Tensor, gamma: Param, beta: Param | None) -> list[Any]:
        x, *factors = checks.operands(type(self).__name__, x, gamma, beta)
        checks.last_axis(type(self).__name__, x, self.size)
        return [
            x,
            *(f if f is None or f.shape == x.shape[-1:] else f.reshape(self.size) for f in factors),
        ]

    def _by_channel(self, x: Tensor, gamma: Param | None, beta: Param | None) -> list[Any]:
        values = checks.operands(type(self).__name__, x, gamma, beta)
        if x.shape[1:2] != (self.size,):
            raise checks.shape_error(type(self).__name__, x, "batch", self.size, ...)
        return values

    def foreign_layout(self, layout: str) -> ForeignLayout:
        return ForeignLayout({"gamma": "weight", "beta": "bias"} if layout == "pytorch" else {})


class LayerNorm(_Norm):
    """Normalizes the last axis of [..., d]. Without `bias` there is no `beta`."""

    def __init__(
        self, d: int, epsilon: float = 1e-5, bias: bool = True, *, backend: Backend
    ) -> None:
        super().__init__(d, epsilon)
        self.gamma = Param(Tensor.ones(d, backend))
        self.beta = Param(Tensor.zeros(d, backend)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        x, gamma, beta = self._by_last_axis(x, self.gamma, self.beta)
        return functional.normalize(x, (x.ndim - 1,), gamma, beta, self.epsilon, center=True)[0]


class RmsNorm(_Norm):
    """y = x / √(mean(x²) + epsilon) · gamma, over the last axis of [..., d]."""

    def __init__(self, d: int, epsilon: float = 1e-5, *, backend: Backend) -> None:
        super().__init__(d, epsilon)
        self.gamma = Param(Tensor.ones(d, backend))

    def forward(self, x: Tensor) -> Tensor:
        x, gamma, _ = self._by_last_axis(x, self.gamma, None)
        return functional.normalize(x, (x.ndim - 1,), gamma, None, self.epsilon, center=False)[0]


class GroupNorm(_Norm):
    """Normalizes each sample of [batch, c, ...] within each of `groups` groups of channels."""

    def __init__(
        self, groups: int, c: int, epsilon: float = 1e-5, affine: bool = True, *, backend: Backend
    ) -> None:
        super().__init__(c, epsilon)
        self.gamma = Param(Tensor.ones(c, backend)) if affine else None
        self.beta = Param(Tensor.zeros(c, backend)) if affine else None
        self.groups = checks.count("GroupNorm", "groups", groups)
        checks.divides("GroupNorm", "groups", groups, "c", c)

    def forward(self, x: Tensor) -> Tensor:
        x, *factors = self._by_channel(x, self.gamma, self.beta)
        split, space = (self.groups, self.size // self.groups), x.shape[2:]
        grouped, shape = x.reshape(x.shape[0], *split, *space), split + (1,) * len(space)
        gamma, beta = (None if factor is None else factor.reshape(shape) for factor in factors)
        axes = tuple(range(2, grouped.ndim))
        y, _, _ = functional.normalize(grouped, axes, gamma, beta, self.epsilon, center=True)
        return y.reshape(x.shape)


class InstanceNorm(GroupNorm):
    """Normalizes each channel of each sample of [batch, c, *space]. It keeps no statistics."""

    def __init__(
        self, c: int, epsilon: float = 1e-5, affine: bool = True, *, backend: Backend
    ) -> None:
        super().__init__(c, c, epsilon, affine, backend=backend)

    def forward(self, x: Tensor) -> Tensor:
        if checks.floats("InstanceNorm", x).ndim < 3:
            raise checks.shape_error("InstanceNorm", x, "batch", self.size, "length", ...)
        return super().forward(x)


class BatchNorm(_Norm):
    """Normalizes each channel of [batch, c, ...], of any rank from 2.

    In training it uses the batch's statistics, and moves `running_mean` and `running_var` (which
    is unbiased) towards them by `momentum`. Otherwise, and whenever `gamma` is frozen, it uses the
    running statistics and keeps them.
    """

    def __init__(
        self, c: int, epsilon: float = 1e-5, momentum: float = 0.1, *, backend: Backend
    ) -> None:
        super().__init__(c, epsilon)
        self.gamma, self.beta = Param(Tensor.ones(c, backend)), Param(Tensor.zeros(c, backend))
        self.momentum = checks.number("BatchNorm", "momentum", momentum, 0, 1)
        self.running_mean = RunningState(Tensor.zeros(c, backend))
        self.running_var = RunningState(Tensor.ones(c, backend))

    def forward(self, x: Tensor) -> Tensor:
        x, gamma, beta = self._by_channel(x, self.gamma, self.beta)
        shape = (self.size,) + (1,) * (x.ndim - 2)
        if not (self.training and self.gamma.is_trainable):
            wide = dtypes.working(x.dtype)
            scale = gamma / (self.running_var.value.astype(wide) + self.epsilon).sqrt()
            shift = beta - self.running_mean.value * scale
            result: Tensor = x * scale.reshape(shape) + shift.reshape(shape)
            return result.astype(x.dtype)
        count = x.size // self.size
        if count < 2:
            raise ValueError(
                f"BatchNorm: training needs more than one value for each channel, got shape "
                f"{x.shape}; use a larger batch, or valid() for inference"
            )
        axes, gamma, beta = (0, *range(2, x.ndim)), gamma.reshape(shape), beta.reshape(shape)
        y, mean, variance = functional.normalize(x, axes, gamma, beta, self.epsilon, center=True)
        self._track(self.running_mean, mean, 1.0)
        self._track(self.running_var, variance, count / (count - 1))
        return y

    def _track(self, state: RunningState, batch: Tensor, correction: float) -> None:
        new = batch.inner().reshape((self.size,)) * (self.momentum * correction)
        state.update(state.value.inner() * (1 - self.momentum) + new)

    def foreign_layout(self, layout: str) -> ForeignLayout:
        constants = {"num_batches_tracked": 0} if layout == "pytorch" else {}
        return ForeignLayout(super().foreign_layout(layout).rename, constants=constants)


class LocalResponseNorm(Module):
    """y = x / (k + alpha · mean(x²))^beta on [batch, channels, *space] (Krizhevsky et al., 2012).

    The mean is over the `size` channels around each one, with zeros beyond the first and the last.
    An even `size` takes one more from before than from after.
    """

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        self.size = checks.count("LocalResponseNorm", "size", size)
        self.alpha = checks.number("LocalResponseNorm", "alpha", alpha)
        self.beta = checks.number("LocalResponseNorm", "beta", beta)
        self.k = checks.number("LocalResponseNorm", "k", k)

    def forward(self, x: Tensor) -> Tensor:
        x = checks.floats("LocalResponseNorm", x)
        if x.ndim < 3:
            raise checks.shape_error("LocalResponseNorm", x, "batch", "channels", "length", ...)
        y = x.astype(dtypes.working(x.dtype))  # squares overflow half precision
        if x.size:
            ends, ones = (self.size // 2, (self.size - 1) // 2), (1,) * (x.ndim - 1)
            squares = (y * y).pad([ends if axis == 1 else (0, 0) for axis in range(x.ndim)])
            means = functional.avg_pool(squares, (self.size, *ones[1:]), ones, ones)
            y = y / (means * self.alpha + self.k) ** self.beta
        return y.astype(functional.norm_dtype(x))
