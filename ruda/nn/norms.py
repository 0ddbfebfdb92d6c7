"""Normalization layers: y = (x - mean) / √(variance + epsilon) · gamma + beta."""

from typing import Any

from ..module import ForeignLayout, Module, Param, RunningState
from ..tensor import Backend, Tensor, composites, dtypes
from ..tensor.shapes import Shape
from . import checks


class _Norm(Module):
    def _start(self, size: int, epsilon: float, backend: Backend, **fields: bool) -> None:
        """Make `gamma` and `beta`, each where its flag is set."""
        name = type(self).__name__
        self.size = checks.count(name, "the size", size)
        self.epsilon = checks.number(name, "epsilon", epsilon)
        for field, is_wanted in fields.items():
            values = Tensor.full(size, float(field == "gamma"), backend)
            setattr(self, field, Param(values) if is_wanted else None)

    def _normalize(
        self, x: Tensor, factors: list[Any], shape: Shape, axes: Shape, center: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        """(y, mean, biased variance), with gamma and beta in the given shape."""
        gamma, beta = (None if f is None else f._reshape(shape) for f in factors)
        result: tuple[Tensor, Tensor, Tensor] = x.backend.apply(
            composites.NORMALIZE, x, gamma, beta, axes=axes, epsilon=self.epsilon, center=center
        )
        return result

    def _last_axis(self, x: Tensor, gamma: Param, beta: Param | None, center: bool) -> Tensor:
        x, *factors = checks.operands(type(self).__name__, x, gamma, beta)
        checks.last_axis(type(self).__name__, x, self.size)
        return self._normalize(x, factors, (self.size,), (len(x.shape) - 1,), center)[0]

    def _by_channel(self, x: Tensor, gamma: Param | None, beta: Param | None) -> list[Any]:
        values = checks.operands(type(self).__name__, x, gamma, beta)
        if x.shape[1:2] != (self.size,):
            raise checks.misfit(type(self).__name__, x, "batch", self.size, ...)
        return values

    def foreign_layout(self, layout: str) -> ForeignLayout:
        return ForeignLayout({"gamma": "weight", "beta": "bias"} if layout == "pytorch" else {})


class LayerNorm(_Norm):
    """Normalizes the last axis of [..., d]. Without `bias` there is no `beta`."""

    gamma: Param
    beta: Param | None

    def __init__(
        self, d: int, epsilon: float = 1e-5, bias: bool = True, *, backend: Backend
    ) -> None:
        self._start(d, epsilon, backend, gamma=True, beta=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self._last_axis(x, self.gamma, self.beta, center=True)


class RmsNorm(_Norm):
    """y = x / √(mean(x²) + epsilon) · gamma, over the last axis of [..., d]."""

    gamma: Param

    def __init__(self, d: int, epsilon: float = 1e-5, *, backend: Backend) -> None:
        self._start(d, epsilon, backend, gamma=True)

    def forward(self, x: Tensor) -> Tensor:
        return self._last_axis(x, self.gamma, None, center=False)


class GroupNorm(_Norm):
    """Normalizes each sample of [batch, c, ...] within each of `groups` groups of channels."""

    gamma: Param | None
    beta: Param | None

    def __init__(
        self, groups: int, c: int, epsilon: float = 1e-5, affine: bool = True, *, backend: Backend
    ) -> None:
        self._start(c, epsilon, backend, gamma=affine, beta=affine)
        self.groups = checks.count("GroupNorm", "groups", groups)
        checks.divides("GroupNorm", "groups", groups, "c", c)

    def forward(self, x: Tensor) -> Tensor:
        x, *factors = self._by_channel(x, self.gamma, self.beta)
        split, space = (self.groups, self.size // self.groups), x.shape[2:]
        grouped = x._reshape((x.shape[0], *split, *space))
        axes = tuple(range(2, grouped.ndim))
        return self._normalize(grouped, factors, split + (1,) * len(space), axes)[0]._reshape(
            x.shape
        )


class InstanceNorm(GroupNorm):
    """Normalizes each channel of each sample of [batch, c, *space]. It keeps no statistics."""

    def __init__(
        self, c: int, epsilon: float = 1e-5, affine: bool = True, *, backend: Backend
    ) -> None:
        super().__init__(c, c, epsilon, affine, backend=backend)

    def forward(self, x: Tensor) -> Tensor:
        if checks.floats("InstanceNorm", x).ndim < 3:
            raise checks.misfit("InstanceNorm", x, "batch", self.size, "length", ...)
        return super().forward(x)


class BatchNorm(_Norm):
    """Normalizes each channel of [batch, c, ...], of any rank from 2.

    In training it uses the batch's statistics, and moves `running_mean` and `running_var` (which
    is unbiased) towards them by `momentum`. Otherwise, and whenever `gamma` is frozen, it uses the
    running statistics and keeps them.
    """

    gamma: Param
    beta: Param

    def __init__(
        self, c: int, epsilon: float = 1e-5, momentum: float = 0.1, *, backend: Backend
    ) -> None:
        self._start(c, epsilon, backend, gamma=True, beta=True)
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
            result: Tensor = x * scale._reshape(shape) + shift._reshape(shape)
            return result.astype(x.dtype)
        count = x.size // self.size
        if count < 2:
            raise ValueError(
                f"BatchNorm: training needs more than one value for each channel, got shape "
                f"{x.shape}; use a larger batch, or valid() for inference"
            )
        y, mean, variance = self._normalize(x, [gamma, beta], shape, (0, *range(2, x.ndim)))
        self._track(self.running_mean, mean, 1.0)
        self._track(self.running_var, variance, count / (count - 1))
        return y

    def _track(self, state: RunningState, batch: Tensor, correction: float) -> None:
        new = batch.inner()._reshape((self.size,)) * (self.momentum * correction)
        state.update(state.value.inner() * (1 - self.momentum) + new)

    def foreign_layout(self, layout: str) -> ForeignLayout:
        constants = {"num_batches_tracked": 0} if layout == "pytorch" else {}
        return ForeignLayout(super().foreign_layout(layout).rename, constants=constants)
