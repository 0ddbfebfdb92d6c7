"""Rules that follow the gradient or its momentum."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from ...settings import Checked, Count, Decay, Flag, Fraction, NotNegative, Positive
from ...tensor import Tensor, where
from ..simple.base import Buffers, ElementwiseRule, SimpleOptimizer
from .terms import average, with_l2


@dataclass(frozen=True, kw_only=True)
class Sgd(ElementwiseRule, Checked):
    """Gradient descent, with momentum if it is not 0.

    v = g at first, then μv + (1 - dampening)g;  p -= lr·(g + μv if nesterov else v)
    """

    momentum: Fraction = 0.0
    dampening: Fraction = 0.0
    nesterov: Flag = False
    weight_decay: NotNegative = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and not self.momentum:
            raise ValueError("Sgd: nesterov needs a momentum above 0")

    @property
    def state_names(self) -> Sequence[str]:
        return ("velocity",) if self.momentum else ()

    @property
    def _is_stateless(self) -> bool:
        return not self.state_names and type(self).scalars is Sgd.scalars

    def scalars(self, lr: float, time: int) -> dict[str, float]:
        return {"lr": lr, "gain": 1.0 if time == 1 else 1 - self.dampening}

    def update(self, param: Tensor, grad: Tensor, state: Buffers, scalars: Buffers) -> Tensor:
        grad = with_l2(grad, param, self.weight_decay)
        if self.momentum:
            state.velocity = state.velocity * self.momentum + grad * scalars.gain
            grad = grad + state.velocity * self.momentum if self.nesterov else state.velocity
        return param - grad * scalars.lr


@dataclass(frozen=True, kw_only=True)
class Lion(ElementwiseRule, Checked):
    """Chen et al., 2023, with decoupled decay.

    p -= lr·(sign(β₁m + (1-β₁)g) + weight_decay·p);  m = β₂m + (1-β₂)g
    """

    beta_1: Decay = 0.9
    beta_2: Decay = 0.99
    weight_decay: NotNegative = 0.0

    @property
    def state_names(self) -> Sequence[str]:
        return ("moment",)

    def update(self, param: Tensor, grad: Tensor, state: Buffers, scalars: Buffers) -> Tensor:
        direction = average(state.moment, grad, self.beta_1).sign()
        state.moment = average(state.moment, grad, self.beta_2)
        return param - with_l2(direction, param, self.weight_decay) * scalars.lr


@dataclass(frozen=True, kw_only=True)
class Lars(SimpleOptimizer, Checked):
    """Momentum with a trust ratio for each tensor (You et al., 2017), in optax's form.

    u = g + weight_decay·p;  r = trust_coefficient·‖p‖/(‖u‖ + ε), or 1 if either norm is 0;
    v = μv + lr·r·u;  p -= lr·r·u + μv if nesterov else v
    """

    momentum: Fraction = 0.9
    nesterov: Flag = False
    trust_coefficient: Positive = 1e-3
    epsilon: NotNegative = 0.0
    weight_decay: NotNegative = 0.0

    def step(self, lr: float, tensor: Tensor, grad: Tensor, state: Any) -> tuple[Tensor, Any]:
        grad = with_l2(grad, tensor, self.weight_decay)
        size, length = tensor.norm(), grad.norm()
        ratio = size * self.trust_coefficient / (length + self.epsilon)
        change = grad * (where((size == 0) | (length == 0), 1.0, ratio) * lr)
        velocity = change if state is None else state["velocity"] * self.momentum + change
        change = change + velocity * self.momentum if self.nesterov else velocity
        return tensor - change, {"velocity": velocity}


@dataclass(frozen=True, kw_only=True)
class Muon(SimpleOptimizer, Checked):
    """Momentum made orthogonal by Newton-Schulz steps (Jordan et al., 2024). For matrices only.

    p = p(1 - lr·weight_decay) - lr·r·X. `adjust_lr` chooses r: "original" is √max(1, rows/cols)
    as in Burn; "original_transposed" reads a weight as [out, in], which matches PyTorch for a
    `Linear`; "match_rms_adamw" is 0.2·√max(rows, cols). The momentum is that of `Sgd`.
    """

    momentum: Fraction = 0.95
    dampening: Fraction = 0.0
    nesterov: Flag = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    ns_steps: Count = 5
    epsilon: Positive = 1e-7
    weight_decay: NotNegative = 0.0
    adjust_lr: Annotated[str, ("original", "original_transposed", "match_rms_adamw")] = "original"

    def __post_init__(self) -> None:
        super().__post_init__()
        if np.shape(self.ns_coefficients) != (3,) or not np.isfinite(self.ns_coefficients).all():
            raise ValueError(f"Muon: ns_coefficients must be 3 numbers, got {self.ns_coefficients}")

    def _lr_ratio(self, rows: int, columns: int) -> float:
        if self.adjust_lr == "match_rms_adamw":
            return 0.2 * math.sqrt(max(rows, columns))
        return math.sqrt(max(1, rows / columns if self.adjust_lr == "original" else columns / rows))

    def _orthogonal(self, x: Tensor) -> Tensor:
        if x.shape[0] > x.shape[1]:
            return self._orthogonal(x.T).T
        a, b, c = self.ns_coefficients
        x = x / x.norm().clip(min=self.epsilon)
        for _ in range(self.ns_steps):
            gram = x @ x.T
            x = x * a + (gram * b + gram @ gram * c) @ x
        return x

    def step(self, lr: float, tensor: Tensor, grad: Tensor, state: Any) -> tuple[Tensor, Any]:
        if tensor.ndim != 2:
            raise ValueError(
                f"Muon updates matrices, not shape {tensor.shape}; "
                "give it the matrices in a ParamGroup, and the rest to another rule"
            )
        velocity = grad
        if state is not None:
            damped = grad * (1 - self.dampening) if self.dampening else grad
            velocity = state["velocity"] * self.momentum + damped
        change = self._orthogonal(grad + velocity * self.momentum if self.nesterov else velocity)
        rate = lr * self._lr_ratio(*tensor.shape) if tensor.size else 0.0
        return tensor * (1 - lr * self.weight_decay) - change * rate, {"velocity": velocity}
