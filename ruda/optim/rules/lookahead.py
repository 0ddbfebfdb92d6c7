"""A rule around another rule."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...settings import Checked, Count, Fraction
from ...tensor import Backend, Tensor, where
from ..simple.base import Buffers, Counters, ElementwiseRule, SimpleOptimizer


@dataclass(frozen=True)
class Lookahead(ElementwiseRule, Checked):
    """Zhang et al., 2019. `rule` moves the weights p, and every `sync_period` steps

    slow += slow_step_size·(p - slow);  p = slow

    Around an element-wise rule it runs in that rule's kernel. A group's settings reach `rule` too.
    """

    rule: Any
    sync_period: Count = 5
    slow_step_size: Fraction = 0.5
    _on_missed_steps = "it is synchronized only if it is in the batch of such a step"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.rule, SimpleOptimizer):
            raise TypeError(f"Lookahead: expected a rule such as Adam(), got {self.rule!r}")
        if self.rule._unwrapped()[1]:
            raise TypeError("Lookahead: put it inside the OptimizerChoice, and not around it")

    @property
    def _slow(self) -> str:
        """The name of the slow weights, which is none of the rule's own."""
        name = "slow"
        while name in getattr(self.rule, "state_names", ()):
            name = "outer_" + name
        return name

    @property
    def state_names(self) -> Sequence[str]:
        return *self.rule.state_names, self._slow

    def init_state(self, param: Tensor) -> dict[str, Any]:
        return {**self.rule.init_state(param), self._slow: param}

    def scalars(self, lr: float, time: int) -> dict[str, float]:
        return {f"syncs_{self._slow}": float(time % self.sync_period == 0)}

    def update(self, param: Tensor, grad: Tensor, state: Buffers, scalars: Buffers) -> Tensor:
        fast, slow = self.rule.update(param, grad, state, scalars), getattr(state, self._slow)
        syncs, synced = getattr(scalars, f"syncs_{self._slow}") > 0, self._synced(fast, slow)
        setattr(state, self._slow, where(syncs, synced, slow))
        return where(syncs, synced, fast)

    def _synced(self, fast: Tensor, slow: Tensor) -> Tensor:
        return slow + (fast - slow) * self.slow_step_size

    def step(self, lr: float, tensor: Tensor, grad: Tensor, state: Any) -> tuple[Tensor, Any]:
        if self.rule._is_elementwise():
            return super().step(lr, tensor, grad, state)
        state = state or {"time": 0, "slow": tensor, "fast": None}
        time, slow = state["time"] + 1, state["slow"]
        tensor, fast = self.rule.step(lr, tensor, grad, state["fast"])
        if time % self.sync_period == 0:
            tensor = slow = self._synced(tensor, slow)
        return tensor, {"time": time, "slow": slow, "fast": fast}

    def to_device(self, state: Any, backend: Backend) -> Any:
        if self.rule._is_elementwise() or state["fast"] is None:
            return super().to_device(state, backend)
        slow = super().to_device(state["slow"], backend)
        return {**state, "slow": slow, "fast": self.rule.to_device(state["fast"], backend)}

    # What the adaptor asks of a rule is mostly the inner rule's to answer.

    def _is_elementwise(self) -> bool:
        return type(self).step is Lookahead.step and self.rule._is_elementwise()

    def _nested_rules(self) -> list[SimpleOptimizer]:
        return [self, *self.rule._nested_rules()]

    def _with_settings(self, settings: dict[str, Any]) -> Any:
        own = {name: x for name, x in settings.items() if name in self.__dataclass_fields__}
        inner = {name: x for name, x in settings.items() if name not in own}
        rule = self.rule._with_settings(inner) if inner else self.rule
        return dataclasses.replace(self, rule=rule, **own)

    @property
    def _wide_buffers(self) -> Sequence[str]:
        return tuple(self.rule._wide_buffers)

    def _first_counters(self) -> Counters:
        counters: Counters = self.rule._first_counters()
        return counters

    def _counters_after(self, lr: float, counters: Counters) -> Counters:
        after: Counters = self.rule._counters_after(lr, counters)
        return after

    def _scalars_for(self, lr: float, counters: Counters) -> dict[str, float]:
        return {**self.rule._scalars_for(lr, counters), **self.scalars(lr, counters["time"])}

    def _for_evaluation(self, param: Tensor, state: Any) -> Tensor:
        own = state if self.rule._is_elementwise() else state["fast"]
        weights: Tensor = self.rule._for_evaluation(param, own)
        return weights
