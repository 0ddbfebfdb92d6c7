"""`Initializer`: how a layer's weights start."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..module import Param, lazy
from ..module.param import lazy_param
from ..tensor import Backend, Distribution, Tensor, dispatch, random, shapes
from ..tensor.protocol import Array
from ..transforms.host import on_host
from . import checks


@dataclass(frozen=True)
class Initializer:
    """A rule for first values, made by one of the static methods. It draws from the stream."""

    _kind: str
    _settings: tuple[float, ...]

    @staticmethod
    def constant(value: float) -> Initializer:
        """Every element is `value`."""
        return Initializer("constant", (checks.number("constant", "value", value, -math.inf),))

    @staticmethod
    def zeros() -> Initializer:
        """Every element is 0."""
        return Initializer.constant(0)

    @staticmethod
    def ones() -> Initializer:
        """Every element is 1."""
        return Initializer.constant(1)

    @staticmethod
    def uniform(low: float, high: float) -> Initializer:
        """Uniform from `low` up to `high`."""
        Distribution.uniform(low, high)
        return Initializer("uniform", (low, high))

    @staticmethod
    def normal(mean: float = 0.0, std: float = 1.0) -> Initializer:
        """Normal with the given mean and standard deviation."""
        Distribution.normal(mean, std)
        return Initializer("normal", (mean, std))

    @staticmethod
    def truncated_normal(
        mean: float = 0.0, std: float = 1.0, lower: float = -2.0, upper: float = 2.0
    ) -> Initializer:
        """The part of `normal(mean, std)` from mean + lower·std to mean + upper·std."""
        Distribution.truncated_normal(mean, std, lower, upper)
        return Initializer("truncated_normal", (mean, std, lower, upper))

    @staticmethod
    def kaiming_uniform(gain: float = math.sqrt(2), fan_out_only: bool = False) -> Initializer:
        """Uniform with standard deviation gain / √fan_in, or gain / √fan_out."""
        return _scaled("kaiming_uniform", gain, float(fan_out_only))

    @staticmethod
    def kaiming_normal(gain: float = math.sqrt(2), fan_out_only: bool = False) -> Initializer:
        """Normal with standard deviation gain / √fan_in, or gain / √fan_out."""
        return _scaled("kaiming_normal", gain, float(fan_out_only))

    @staticmethod
    def xavier_uniform(gain: float = 1.0) -> Initializer:
        """Uniform with standard deviation gain · √(2 / (fan_in + fan_out))."""
        return _scaled("xavier_uniform", gain, 0.5)

    @staticmethod
    def xavier_normal(gain: float = 1.0) -> Initializer:
        """Normal with standard deviation gain · √(2 / (fan_in + fan_out))."""
        return _scaled("xavier_normal", gain, 0.5)

    @staticmethod
    def orthogonal(gain: float = 1.0) -> Initializer:
        """`gain` times an orthogonal matrix; the axes after the first count as one."""
        return _scaled("orthogonal", gain, 0.0)

    def init(
        self,
        shape: int | Sequence[int],
        backend: Backend,
        fan_in: int | None = None,
        fan_out: int | None = None,
    ) -> Param:
        """A new parameter. The fans default to those of an [in, out] matrix.

        It takes its key from the stream now, and computes its values when they are first used.
        """
        shape = shapes.as_shape("Initializer", shape)
        draw = self._draw(shape, (fan_in, fan_out))
        if not lazy.can_wait(dispatch.place("Initializer", backend)):
            return Param(draw(backend))
        if self._kind == "constant":
            return lazy_param(lambda: draw(backend), shape, backend)
        start = random.stream().reserve_key()
        # Each attempt gets a copy of that stream, since one may be interrupted.
        return lazy_param(
            lambda: random.call_using(copy.copy(start), draw, backend), shape, backend
        )

    def _draw(self, shape: shapes.Shape, fans: Sequence[int | None]) -> Callable[[Backend], Tensor]:
        """Check everything, and return what makes the values. That takes at most one key."""
        kind = self._kind
        if kind == "constant":
            return partial(Tensor.full, shape, self._settings[0])
        if kind == "orthogonal":
            if len(shape) < 2:
                raise ValueError(f"orthogonal: needs at least two axes, got shape {shape}")
            return lambda backend: _orthogonal(shape, backend) * self._settings[0]
        if kind == "truncated_normal":
            return partial(Tensor.random, shape, Distribution.truncated_normal(*self._settings))
        first, second = self._settings
        if kind not in ("uniform", "normal"):
            std = first / math.sqrt(self._fan(shape, *fans))
            first, second = (0, std) if "normal" in kind else (-std * 3**0.5, std * 3**0.5)
        distribution = Distribution.normal if "normal" in kind else Distribution.uniform
        return partial(Tensor.random, shape, distribution(first, second))

    def _fan(self, shape: shapes.Shape, *given: int | None) -> float:
        total, share_out = 0.0, self._settings[1]
        for at, (setting, share) in enumerate([("fan_in", 1 - share_out), ("fan_out", share_out)]):
            if share:
                fan = shape[at] if given[at] is None and len(shape) == 2 else given[at]
                total += share * checks.count(f"{self._kind} of shape {shape}", setting, fan)
        return total


def _scaled(kind: str, gain: float, share_out: float) -> Initializer:
    """`share_out` is the weight of fan_out in the mean of the two fans."""
    return Initializer(kind, (checks.number(kind, "gain", gain), share_out))


def _orthogonal(shape: shapes.Shape, backend: Backend) -> Tensor:
    rows, columns = shape[0], math.prod(shape[1:])
    tall = (max(rows, columns), min(rows, columns))
    draw = Tensor.random(tall, Distribution.normal(), backend)

    def orthogonalized(matrix: Array) -> Array:
        basis, triangle = np.linalg.qr(matrix.astype("float64"))
        basis = basis * np.sign(np.diag(triangle))  # without this the draw would not be uniform
        return np.reshape(basis if rows >= columns else basis.T, shape)

    return on_host(orthogonalized, shape, draw.dtype, draw)


def expect_initializer(name: str, initializer: Initializer) -> Initializer:
    if not isinstance(initializer, Initializer):
        raise TypeError(f"{name}: expected, say, Initializer.normal(0, 1), got {initializer!r}")
    return initializer


def weight_and_bias(
    name: str,
    shape: shapes.Shape,
    bias_size: int | None,
    fans: tuple[int, int],
    initializer: Initializer | None,
    backend: Backend,
) -> tuple[Param, Param | None]:
    """By default both are uniform within 1 / √fan_in. Beside an initializer the bias is 0."""
    for_weight = for_bias = Initializer.kaiming_uniform(1 / math.sqrt(3))
    if initializer is not None:
        for_weight, for_bias = expect_initializer(name, initializer), Initializer.zeros()
    weight = for_weight.init(shape, backend, *fans)
    return weight, None if bias_size is None else for_bias.init(bias_size, backend, *fans)
