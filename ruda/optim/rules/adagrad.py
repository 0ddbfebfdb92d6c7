"""Rules that divide by the root of accumulated squares."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from ...settings import NOT_NEGATIVE, Checked, Decay, Flag, Fraction, NotNegative, Range
from ...tensor import Tensor
from ..simple.base import Buffers, ElementwiseRule, SimpleOptimizer
from .terms import average, with_l2


@dataclass(frozen=True, kw_only=True)
class AdaGrad(ElementwiseRule, Checked):
    """Duchi et al., 2011.

    s += g²;  p -= lr/(1 + (t-1)·lr_decay)·g/(√s + ε)
    """

    lr_decay: NotNegative = 0.0
    epsilon: NotNegative = 1e-5
    weight_decay: NotNegative = 0.0

    @property
    def state_names(self) -> Sequence[str]:
        return ("sum",)

    def scalars(self, lr: float, time: int) -> dict[str, float]:
        return {"lr": lr / (1 + (time - 1) * self.lr_decay)}

    def update(self, param: Tensor, grad: Tensor, state: Buffers, scalars: Buffers) -> Tensor:
        grad = with_l2(grad, param, self.weight_decay)
        state.sum = state.sum + grad * grad
        return param - grad * scalars.lr / (state.sum.sqrt() + self.epsilon)


@dataclass(frozen=True, kw_only=True)
class Adadelta(ElementwiseRule, Checked):
    """Zeiler, 2012. Its usual learning rate is 1.

    v = ρv + (1-ρ)g²;  Δ = g·√(u + ε)/√(v + ε);  u = ρu + (1-ρ)Δ²;  p -= lr·Δ
    """

    rho: Fraction = 0.9
    epsilon: NotNegative = 1e-6
    weight_decay: NotNegative = 0.0

    @property
    def state_names(self) -> Sequence[str]:
        return "square_avg", "delta_avg"

    def update(self, param: Tensor, grad: Tensor, state: Buffers, scalars: Buffers) -> Tensor:
        grad = with_l2(grad, param, self.weight_decay)
        state.square_avg = average(state.square_avg, grad * grad, self.rho)
        delta = grad * ((state.delta_avg + self.epsilon) / (state.square_avg + self.epsilon)).sqrt()
        state.delta_avg = average(state.delta_avg, delta * delta, self.rho)
        return param - delta * scalars.lr


@dataclass(frozen=True, kw_only=True)
class RmsProp(ElementwiseRule, Checked):
    """Tieleman and Hinton, 2012. `centered` subtracts the squared moving average of g from v.

    v = αv + (1-α)g²;  buf = μ·buf + g/(√v + ε);  p -= lr·buf
    """

    alpha: Decay = 0.99
    momentum: Fraction = 0.9
    epsilon: NotNegative = 1e-5
    centered: Flag = False
    weight_decay: NotNegative = 0.0

    @property
    def state_names(self) -> Sequence[str]:
        needed = {"square_avg": True, "grad_avg": self.centered, "buf": self.momentum}
        return [name for name in needed if needed[name]]

    @property
    def _wide_buffers(self) -> Sequence[str]:
        # Under a steady gradient their difference, the divisor, is below the rounding of each.
        return ("square_avg", "grad_avg") if self.centered else ()

    def update(self, param: Tensor, grad: Tensor, state: Buffers, scalars: Buffers) -> Tensor:
        grad = with_l2(grad, param, self.weight_decay)
        variance = state.square_avg = average(state.square_avg, grad * grad, self.alpha)
        if self.centered:  # rounding can take the difference below 0
            state.grad_avg = average(state.grad_avg, grad, self.alpha)
            variance = (variance - state.grad_avg * state.grad_avg).clip(min=0.0)
        change = grad / (variance.sqrt() + self.epsilon)
        if self.momentum:
            change = state.buf = state.buf * self.momentum + change
        return param - change * scalars.lr


@dataclass(frozen=True, kw_only=True)
class Adafactor(SimpleOptimizer, Checked):
    """Shazeer and Stern, 2018, in PyTorch's form: v is kept as one row and one column.

    u = g/max(√v, ε₁);  p = p(1 - lr·weight_decay) - min(lr, 1/√t)·max(ε₂, rms p)·u/max(1, rms u/d)
    where v averages g² with weight t^beta_2_decay. ε₁ defaults to the dtype's precision.
    """

    beta_2_decay: Annotated[float, Range("at most 0", lambda x: x <= 0)] = -0.8
    epsilon_1: Annotated[float | None, NOT_NEGATIVE] = None
    epsilon_2: NotNegative = 1e-3
    d: Annotated[float, Range("at least 1", lambda x: x >= 1)] = 1.0
    weight_decay: NotNegative = 0.0

    def step(self, lr: float, tensor: Tensor, grad: Tensor, state: Any) -> tuple[Tensor, Any]:
        state = {"time": 0, **(state or {})}
        time = state["time"] = state["time"] + 1
        decay = 1 - time**self.beta_2_decay
        floor = float(np.finfo(tensor.dtype).eps if self.epsilon_1 is None else self.epsilon_1)

        def track(name: str, squares: Tensor) -> Tensor:
            state[name] = result = average(state.get(name, 0.0), squares, decay)
            return result

        if tensor.ndim > 1:
            rows = track("row_variance", (grad * grad).mean(-1, keepdims=True))
            columns = track("column_variance", (grad * grad).mean(-2, keepdims=True))
            variance = rows * columns / rows.mean(-2, keepdims=True).clip(min=floor)
        else:
            variance = track("variance", grad * grad)
        change, root = grad / variance.clip(min=floor**2).sqrt(), math.sqrt(tensor.size)
        rate = (tensor.norm() / root).clip(min=self.epsilon_2) * min(lr, time**-0.5)
        rate = rate / (change.norm() / (root * self.d)).clip(min=1.0)
        return tensor * (1 - lr * self.weight_decay) - change * rate, state
