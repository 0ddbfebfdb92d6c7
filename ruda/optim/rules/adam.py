"""Rules with moving averages of the gradient and of its size."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...settings import Checked, Decay, Flag, NotNegative, Whole
from ...tensor import Tensor, maximum, where
from ..simple.base import Buffers, ElementwiseRule, SimpleOptimizer
from .terms import average, with_l2


@dataclass(frozen=True, kw_only=True)
class _Moments(ElementwiseRule, Checked):
    """m and v are moving averages of g and g²."""

    beta_1: Decay = 0.9
    beta_2: Decay = 0.999
    epsilon: NotNegative = 1e-8

    @property
    def state_names(self) -> Sequence[str]:
        return "moment_1", "moment_2"

    def scalars(self, lr: float, time: int) -> dict[str, float]:
        step, unbias = lr / (1 - self.beta_1**time), 1 / math.sqrt(1 - self.beta_2**time)
        return {"lr": lr, "step": step, "unbias": unbias}

    def _track(self, grad: Tensor, state: Buffers) -> None:
        state.moment_1 = average(state.moment_1, grad, self.beta_1)
        state.moment_2 = average(state.moment_2, grad * grad, self.beta_2)


@dataclass(frozen=True, kw_only=True)
class Adam(_Moments):
    """Kingma and Ba, 2014. `amsgrad` uses the running maximum of v (Reddi et al., 2018).

    m = β₁m + (1-β₁)g;  v = β₂v + (1-β₂)g²;  p -= lr·m̂/(√v̂ + ε), m̂ = m/(1-β₁ᵗ), v̂ = v/(1-β₂ᵗ)
    """

    epsilon: float = 1e-5
    amsgrad: Flag = False
    weight_decay: NotNegative = 0.0

    @property
    def state_names(self) -> Sequence[str]:
        return ("moment_1", "moment_2", "max_moment_2")[: 3 if self.amsgrad else 2]

    def _change(self, grad: Tensor, state: Buffers, scalars: Buffers) -> Tensor:
        self._track(grad, state)
        moment_2 = state.moment_2
        if self.amsgrad:
            moment_2 = state.max_moment_2 = maximum(state.max_moment_2, moment_2)
        return state.moment_1 * scalars.step / (moment_2.sqrt() * scalars.unbias + self.epsilon)

    def update(self, param: Tensor, grad: Tensor, state: Buffers, scalars: Buffers) -> Tensor:
        return param - self._change(with_l2(grad, param, self.weight_decay), state, scalars)


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """Adam with decoupled decay (Loshchilov and Hutter, 2017).

    p = p(1 - lr·weight_decay) - lr·m̂/(√v̂ + ε). Cautious decay needs p and m of one sign.
    """

    weight_decay: NotNegative = 1e-4
    cautious_weight_decay: Flag = False

    def scalars(self, lr: float, time: int) -> dict[str, float]:
        return super().scalars(lr, time) | {"keep": 1 - lr * self.weight_decay}

    def update(self, param: Tensor, grad: Tensor, state: Buffers, scalars: Buffers) -> Tensor:
        change, decayed = self._change(grad, state, scalars), param * scalars.keep
        if self.cautious_weight_decay:
            decayed = where((param >= 0) == (state.moment_1 >= 0), decayed, param)
        return decayed - change


@dataclass(frozen=True, kw_only=True)
class AdEMAMix(_Moments):
    """AdamW with a second, slow average of the gradient (Pagliardini et al., 2024).

    s = β₃s + (1-β₃)g;  p = p(1 - lr·weight_decay) - lr·(m̂ + αs)/(√v̂ + ε)

    Over `warmup_steps`, α rises linearly from 0, and the half-life of β₃ from that of β₁.
    """

    beta_3: Decay = 0.9999
    alpha: NotNegative = 5.0
    warmup_steps: Whole = 0
    weight_decay: NotNegative = 0.0

    @property
    def state_names(self) -> Sequence[str]:
        return "moment_1", "moment_2", "slow_moment"

    def scalars(self, lr: float, time: int) -> dict[str, float]:
        alpha, beta_3 = self.alpha, self.beta_3
        if time < self.warmup_steps:
            done, ends = time / self.warmup_steps, (self.beta_1, self.beta_3)
            first, last = (-1 / math.log(beta) if beta else 0.0 for beta in ends)
            life = first + (last - first) * done
            alpha, beta_3 = alpha * done, math.exp(-1 / life) if life else 0.0
        own = {"keep": 1 - lr * self.weight_decay, "of_slow": lr * alpha, "slow_gain": 1 - beta_3}
        return super().scalars(lr, time) | own

    def update(self, param: Tensor, grad: Tensor, state: Buffers, scalars: Buffers) -> Tensor:
        self._track(grad, state)
        state.slow_moment = state.slow_moment + (grad - state.slow_moment) * scalars.slow_gain
        change = state.moment_1 * scalars.step + state.slow_moment * scalars.of_slow
        return param * scalars.keep - change / (
            state.moment_2.sqrt() * scalars.unbias + self.epsilon
        )


@dataclass(frozen=True, kw_only=True)
class NAdam(_Moments):
    """Adam with Nesterov momentum (Dozat, 2016), where μₜ = β₁(1 - 0.96^(t·momentum_decay)/2).

    p -= lr·(μₜ₊₁m/(1 - μ₁…μₜ₊₁) + (1-μₜ)g/(1 - μ₁…μₜ))/(√v̂ + ε)
    """

    weight_decay: NotNegative = 0.0
    momentum_decay: NotNegative = 4e-3

    def _mu(self, time: int) -> float:
        return self.beta_1 * (1 - math.pow(0.96, time * self.momentum_decay) / 2)

    @functools.cached_property
    def _mu_products(self) -> list[float]:
        """μ₁…μₜ for each t until it no longer shows in 1 - product."""
        products = [1.0]
        while products[-1] > 1e-18:
            products.append(products[-1] * self._mu(len(products)))
        return products

    def scalars(self, lr: float, time: int) -> dict[str, float]:
        product = self._mu_products[min(time, len(self._mu_products) - 1)]
        now, following = self._mu(time), self._mu(time + 1)
        return super().scalars(lr, time) | {
            "of_moment": lr * following / (1 - product * following),
            "of_grad": lr * (1 - now) / (1 - product),
        }

    def update(self, param: Tensor, grad: Tensor, state: Buffers, scalars: Buffers) -> Tensor:
        grad = with_l2(grad, param, self.weight_decay)
        self._track(grad, state)
        change = state.moment_1 * scalars.of_moment + grad * scalars.of_grad
        return param - change / (state.moment_2.sqrt() * scalars.unbias + self.epsilon)


@dataclass(frozen=True, kw_only=True)
class RAdam(_Moments):
    """Rectified Adam (Liu et al., 2019).

    p -= lr·m̂ while the variance is unreliable (ρₜ ≤ 5), then p -= lr·m̂·rₜ·√(1-β₂ᵗ)/(√v + ε)
    """

    weight_decay: NotNegative = 0.0

    def scalars(self, lr: float, time: int) -> dict[str, float]:
        step, rest = lr / (1 - self.beta_1**time), self.beta_2**time
        limit = 2 / (1 - self.beta_2) - 1
        rho = limit - 2 * time * rest / (1 - rest)
        if rho <= 5:
            return {"plain": step, "adaptive": 0.0}
        rectifier = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
        return {"plain": 0.0, "adaptive": step * math.sqrt(rectifier * (1 - rest))}

    def update(self, param: Tensor, grad: Tensor, state: Buffers, scalars: Buffers) -> Tensor:
        self._track(with_l2(grad, param, self.weight_decay), state)
        rate = scalars.plain + scalars.adaptive / (state.moment_2.sqrt() + self.epsilon)
        return param - state.moment_1 * rate


@dataclass(frozen=True, kw_only=True)
class Adamax(_Moments):
    """Adam on the infinity norm (Kingma and Ba, 2014).

    u = max(β₂u, |g| + ε);  p -= lr·m̂/u
    """

    weight_decay: NotNegative = 0.0

    @property
    def state_names(self) -> Sequence[str]:
        return "moment_1", "peak"

    def update(self, param: Tensor, grad: Tensor, state: Buffers, scalars: Buffers) -> Tensor:
        grad = with_l2(grad, param, self.weight_decay)
        state.moment_1 = average(state.moment_1, grad, self.beta_1)
        state.peak = maximum(state.peak * self.beta_2, grad.abs() + self.epsilon)
        return param - state.moment_1 * scalars.step / state.peak


@dataclass(frozen=True, kw_only=True)
class Adan(ElementwiseRule, Checked):
    """Xie et al., 2022. With Δ the change of g, m, d and n average g, Δ and (g + β₂Δ)².

    u = (m̂ + β₂d̂)/(√n̂ + ε);  p = (p - lr·u)/(1 + lr·weight_decay), or with `no_prox`
    p = p(1 - lr·weight_decay) - lr·u
    """

    beta_1: Decay = 0.98
    beta_2: Decay = 0.92
    beta_3: Decay = 0.99
    epsilon: NotNegative = 1e-8
    weight_decay: NotNegative = 0.0
    no_prox: Flag = False

    @property
    def state_names(self) -> Sequence[str]:
        return "exp_avg", "exp_avg_sq", "exp_avg_diff", "neg_pre_grad"

    def scalars(self, lr: float, time: int) -> dict[str, float]:
        decay = lr * self.weight_decay
        return {
            "has_previous": float(time > 1),
            "of_avg": lr / (1 - self.beta_1**time),
            "of_diff": lr * self.beta_2 / (1 - self.beta_2**time),
            "unbias": 1 / math.sqrt(1 - self.beta_3**time),
            "keep": 1 - decay if self.no_prox else 1 / (1 + decay),
        }

    def update(self, param: Tensor, grad: Tensor, state: Buffers, scalars: Buffers) -> Tensor:
        difference, state.neg_pre_grad = (grad + state.neg_pre_grad) * scalars.has_previous, -grad
        state.exp_avg = average(state.exp_avg, grad, self.beta_1)
        state.exp_avg_diff = average(state.exp_avg_diff, difference, self.beta_2)
        ahead = grad + difference * self.beta_2
        state.exp_avg_sq = average(state.exp_avg_sq, ahead * ahead, self.beta_3)
        change = state.exp_avg * scalars.of_avg + state.exp_avg_diff * scalars.of_diff
        change = change / (state.exp_avg_sq.sqrt() * scalars.unbias + self.epsilon)
        return param * scalars.keep - change if self.no_prox else (param - change) * scalars.keep


@dataclass(frozen=True, kw_only=True)
class Lamb(SimpleOptimizer, Checked):
    """Adam with a trust ratio for each tensor (You et al., 2019).

    u = m̂/(√v̂ + ε) + weight_decay·p;  p -= lr·u·‖p‖/‖u‖, with a ratio of 1 if either norm is 0
    """

    beta_1: Decay = 0.9
    beta_2: Decay = 0.999
    epsilon: NotNegative = 1e-6
    weight_decay: NotNegative = 0.0

    def step(self, lr: float, tensor: Tensor, grad: Tensor, state: Any) -> tuple[Tensor, Any]:
        state = state or {"time": 0, "moment_1": 0.0, "moment_2": 0.0}
        time = state["time"] + 1
        moment_1 = average(state["moment_1"], grad, self.beta_1)
        moment_2 = average(state["moment_2"], grad * grad, self.beta_2)
        spread = (moment_2 / (1 - self.beta_2**time)).sqrt() + self.epsilon
        change = moment_1 / (1 - self.beta_1**time) / spread + tensor * self.weight_decay
        size, length = tensor.norm(), change.norm()
        rate = where((size == 0) | (length == 0), 1.0, size / length) * lr
        return tensor - change * rate, {"time": time, "moment_1": moment_1, "moment_2": moment_2}
