"""Update rules that reduce over a whole tensor, and so cannot be one element-wise pass."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..settings import COUNT, DECAY, FLAG, FRACTION, NOT_NEGATIVE, POSITIVE, Range, check
from ..tensor import Tensor, where
from .base import SimpleOptimizer
from .rules import average


@dataclass(frozen=True, kw_only=True)
class Muon(SimpleOptimizer):
    """Momentum made orthogonal by Newton-Schulz steps (Jordan et al., 2024). For matrices only.

    p = p(1 - lr·weight_decay) - lr·r·X. `adjust_lr` chooses r: "original" is √max(1, rows/cols)
    as in Burn; "original_transposed" reads a weight as [out, in], which matches PyTorch for a
    `Linear`; "match_rms_adamw" is 0.2·√max(rows, cols).
    """

    momentum: float = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    ns_steps: int = 5
    epsilon: float = 1e-7
    weight_decay: float = 0.0
    adjust_lr: str = "original"

    def __post_init__(self) -> None:
        check(self, momentum=FRACTION, ns_steps=COUNT, epsilon=POSITIVE, weight_decay=NOT_NEGATIVE)
        check(self, nesterov=FLAG, adjust_lr=("original", "original_transposed", "match_rms_adamw"))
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
        velocity = grad if state is None else state["velocity"] * self.momentum + grad
        change = self._orthogonal(grad + velocity * self.momentum if self.nesterov else velocity)
        rate = lr * self._lr_ratio(*tensor.shape) if tensor.size else 0.0
        return tensor * (1 - lr * self.weight_decay) - change * rate, {"velocity": velocity}


@dataclass(frozen=True, kw_only=True)
class Lamb(SimpleOptimizer):
    """Adam with a trust ratio for each tensor (You et al., 2019).

    u = m̂/(√v̂ + ε) + weight_decay·p;  p -= lr·u·‖p‖/‖u‖, with a ratio of 1 if either norm is 0
    """

    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-6
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        check(self, beta_1=DECAY, beta_2=DECAY, epsilon=NOT_NEGATIVE, weight_decay=NOT_NEGATIVE)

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


@dataclass(frozen=True, kw_only=True)
class Adafactor(SimpleOptimizer):
    """Shazeer and Stern, 2018, in PyTorch's form: v is kept as one row and one column.

    u = g/max(√v, ε₁);  p = p(1 - lr·weight_decay) - min(lr, 1/√t)·max(ε₂, rms p)·u/max(1, rms u/d)
    where v averages g² with weight t^beta_2_decay. ε₁ defaults to the dtype's precision.
    """

    beta_2_decay: float = -0.8
    epsilon_1: float | None = None
    epsilon_2: float = 1e-3
    d: float = 1.0
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        check(self, beta_2_decay=Range("at most 0", lambda x: x <= 0), epsilon_2=NOT_NEGATIVE)
        check(self, d=Range("at least 1", lambda x: x >= 1), weight_decay=NOT_NEGATIVE)
        if self.epsilon_1 is not None:
            check(self, epsilon_1=NOT_NEGATIVE)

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
