"""A rule that averages its iterates in place of a decaying rate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from ...settings import Checked, Decay, NotNegative, Range, Whole
from ...tensor import Tensor
from ..simple.base import Buffers, Counters, ElementwiseRule
from .terms import average, with_l2


@dataclass(frozen=True, kw_only=True)
class ScheduleFreeAdamW(ElementwiseRule, Checked):
    """Defazio et al., 2024. The module holds y. Evaluate and ship x, from `optim.eval_module`.

    v = β₂v + (1-β₂)g²;  z -= γ·(g/(√v̂ + ε) + weight_decay·y);  x += c·(z - x);  y = β₁x + (1-β₁)z

    γ is lr·min(1, t/warmup_steps). c is this step's share of the weights of all steps so far, each
    of which is the largest γ until then to the power `weight_lr_power`.
    """

    beta_1: Annotated[float, Range("in (0, 1)", lambda x: 0 < x < 1)] = 0.9
    beta_2: Decay = 0.999
    epsilon: NotNegative = 1e-8
    weight_decay: NotNegative = 0.0
    warmup_steps: Whole = 0
    weight_lr_power: NotNegative = 2.0
    _on_missed_steps = "its average hardly moves from the first weights"

    @property
    def state_names(self) -> Sequence[str]:
        return "z", "moment_2"

    def init_state(self, param: Tensor) -> dict[str, Any]:
        return {"z": param}

    def scalars(self, lr: float, time: int) -> dict[str, float]:
        return {"lr": self._rate(lr, time), "unbias": 1 / math.sqrt(1 - self.beta_2**time)}

    def _rate(self, lr: float, time: int) -> float:
        return lr * time / self.warmup_steps if time < self.warmup_steps else lr

    def _first_counters(self) -> Counters:
        return {"time": 0, "max_lr": 0.0, "weight_sum": 0.0}

    def _counters_after(self, lr: float, counters: Counters) -> Counters:
        time = counters["time"] + 1
        max_lr = float(max(counters["max_lr"], self._rate(lr, time)))
        weight_sum = counters["weight_sum"] + math.pow(max_lr, self.weight_lr_power)
        return {"time": time, "max_lr": max_lr, "weight_sum": weight_sum}

    def _scalars_for(self, lr: float, counters: Counters) -> dict[str, float]:
        weight, total = math.pow(counters["max_lr"], self.weight_lr_power), counters["weight_sum"]
        share, scalars = weight / total if total else 0.0, self.scalars(lr, counters["time"])
        return scalars | {"share": share, "step": scalars["lr"] * (1 - self.beta_1 * (1 - share))}

    def update(self, param: Tensor, grad: Tensor, state: Buffers, scalars: Buffers) -> Tensor:
        state.moment_2 = average(state.moment_2, grad * grad, self.beta_2)
        change = grad / (state.moment_2.sqrt() * scalars.unbias + self.epsilon)
        change = with_l2(change, param, self.weight_decay)
        # x is a mix of y and z, so it drops out of the update and needs no memory.
        param = param + (state.z - param) * scalars.share - change * scalars.step
        state.z = state.z - change * scalars.lr
        return param

    def _for_evaluation(self, param: Tensor, state: Any) -> Tensor:
        x: Tensor = param + (state["z"] - param) * (1 - 1 / self.beta_1)
        return x
