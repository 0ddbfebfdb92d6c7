"""Learning-rate schedules. In the formulas k counts the steps from 0."""

import bisect
import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from ..record import RecorderError
from ..record.plain import field_of, tree_of
from ..settings import (
    NOT_NEGATIVE,
    WHOLE,
    Checked,
    Count,
    Decay,
    Flag,
    NotNegative,
    Positive,
    Whole,
    between,
    check_value,
)
from ..tensor import Tensor, tracing
from ..tensor.stateful import Stateful
from ..transaction import Transaction


class LrScheduler(Stateful, ABC):
    """A rate for each step. Pass it to `optim.step`, which advances it when it applies an update.

    A schedule of your own implements `rate_at`.
    """

    _steps = 0
    _state: ClassVar[tuple[str, ...]] = ("_steps",)

    @abstractmethod
    @tracing.traceable
    def rate_at(self, k: int) -> float:
        """The rate of step `k`."""

    @property
    @tracing.effect(tracing.a_float)
    def rate(self) -> float:
        """The rate that the next `step` returns."""
        return float(self.rate_at(self._steps))

    @tracing.effect(tracing.a_float)
    def step(self) -> float:
        """The rate to use now. The schedule moves on."""
        rate = self.rate
        self._steps += 1
        return rate

    def _advance(self, transaction: Transaction) -> Callable[[], Any] | None:
        """Add `step` to a transaction. An override is Python, so it is returned to run later."""
        if type(self).step is not LrScheduler.step:
            return self.step
        transaction.add(vars(self).update, {"_steps": self._steps + 1})
        return None

    @tracing.traceable
    def with_warmup(self, steps: int) -> "LrScheduler":
        """This schedule, after `steps` steps that rise linearly to its first rate."""
        check_value("with_warmup", "steps", steps, WHOLE)
        first = self.rate_at(0)
        ramp = LinearLr(first / (steps + 1), first, max(steps, 1))
        return SequentialLr([ramp, self], [steps])

    def _parts(self) -> "Sequence[LrScheduler]":
        return ()

    def to_record(self) -> dict[str, Any]:
        """The position, as plain data. The settings are not part of it."""
        state = {name.lstrip("_"): getattr(self, name) for name in self._state}
        parts = [part.to_record() for part in self._parts()]
        return {"kind": "schedule", "name": type(self).__name__, **state, "parts": parts}

    def load_record(self, record: Any) -> Self:
        """Go to the position of a record, and return this schedule."""
        copy.deepcopy(self)._restore(record)  # so that a bad part changes nothing
        self._restore(record)
        return self

    def _restore(self, record: Any) -> None:
        tree, name = tree_of(record, "schedule"), type(self).__name__
        parts = field_of(tree, "parts", list)
        if field_of(tree, "name", str) != name or len(parts) != len(self._parts()):
            raise RecorderError(f"the record is of a {tree.get('name')}, which is not this {name}")
        for attribute in self._state:
            kind = type(getattr(self, attribute))
            setattr(self, attribute, field_of(tree, attribute.lstrip("_"), kind))
        if self._steps < 0:
            raise RecorderError(f"the record of {name} has taken {self._steps} steps")
        for part, saved in zip(self._parts(), parts):
            part._restore(saved)


def rate_of(lr: Any) -> float:
    """The rate that `lr` stands for now."""
    if type(lr) is float and 0 <= lr < math.inf:
        return lr
    rate = lr.rate if isinstance(lr, LrScheduler) else lr.item() if isinstance(lr, Tensor) else lr
    check_value("step", "lr, its first argument,", rate, NOT_NEGATIVE)
    return float(rate)


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def _linear(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


@dataclass(eq=False)
class ConstantLr(LrScheduler, Checked):
    """Always `lr`."""

    lr: NotNegative

    def rate_at(self, k: int) -> float:
        return self.lr


@dataclass(eq=False)
class LinearLr(LrScheduler, Checked):
    """initial + (final - initial)·min(k, N)/N"""

    initial_lr: NotNegative
    final_lr: NotNegative
    num_iters: Count

    def rate_at(self, k: int) -> float:
        return max(_linear(self.initial_lr, self.final_lr, min(k / self.num_iters, 1)), 0)


@dataclass(eq=False)
class CosineLr(LrScheduler, Checked):
    """min + (initial - min)(1 + cos(πk/N))/2, then min. `restart` starts over, as Burn does."""

    initial_lr: NotNegative
    num_iters: Count
    min_lr: float = 0.0
    restart: Flag = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_value("CosineLr", "min_lr", self.min_lr, between(0, self.initial_lr))

    def rate_at(self, k: int) -> float:
        k = k % (self.num_iters + 1) if self.restart else min(k, self.num_iters)
        return _cosine(self.initial_lr, self.min_lr, k / self.num_iters)


@dataclass(eq=False)
class ExponentialLr(LrScheduler, Checked):
    """initial·γᵏ"""

    initial_lr: NotNegative
    gamma: Positive

    def rate_at(self, k: int) -> float:
        return self.initial_lr * self.gamma**k


@dataclass(eq=False)
class StepLr(LrScheduler, Checked):
    """initial·γ^(k // step_size)"""

    initial_lr: NotNegative
    step_size: Count
    gamma: Positive = 0.1

    def rate_at(self, k: int) -> float:
        return self.initial_lr * self.gamma ** (k // self.step_size)


@dataclass(eq=False)
class NoamLr(LrScheduler, Checked):
    """factor·min(s^-½, s·warmup^-1.5)/√size with s = k + 1 (Vaswani et al., 2017)."""

    factor: NotNegative
    warmup_steps: Count = 4000
    model_size: Count = 512

    def rate_at(self, k: int) -> float:
        shape = min(math.pow(k + 1, -0.5), (k + 1) * math.pow(self.warmup_steps, -1.5))
        return self.factor * shape / math.sqrt(self.model_size)


@dataclass(eq=False)
class OneCycleLr(LrScheduler, Checked):
    """Up from max_lr/div_factor for `pct_start` of the steps, then down (Smith and Topin, 2017).

    It ends at its first rate divided by `final_div_factor`, and stays there.
    """

    max_lr: NotNegative
    total_steps: Count
    pct_start: Decay = 0.3
    div_factor: Positive = 25.0
    final_div_factor: Positive = 1e4
    anneal_strategy: Annotated[str, ("cos", "linear")] = "cos"

    def rate_at(self, k: int) -> float:
        anneal = _cosine if self.anneal_strategy == "cos" else _linear
        first, peak = self.max_lr / self.div_factor, self.pct_start * self.total_steps - 1
        if k < peak:
            return anneal(first, self.max_lr, k / peak)
        progress = min((k - peak) / (self.total_steps - 1 - peak), 1)
        return anneal(self.max_lr, first / self.final_div_factor, progress)


@dataclass(eq=False)
class PlateauLr(LrScheduler, Checked):
    """Multiplies the rate by `factor` when `observe` sees no gain more than `patience` times.

    A gain is a change by more than the fraction `threshold` in the direction of `mode`.
    """

    initial_lr: NotNegative
    mode: Annotated[str, ("min", "max")] = "min"
    factor: Decay = 0.1
    patience: Whole = 10
    threshold: NotNegative = 1e-4
    cooldown: Whole = 0
    min_lr: NotNegative = 0.0
    _state = ("_steps", "_lr", "_best", "_bad_count", "_cooling")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._lr, self._best = float(self.initial_lr), math.inf
        self._bad_count = self._cooling = 0

    @tracing.refusing
    def rate_at(self, k: int) -> float:
        return self._lr

    @tracing.effect(tracing.nothing)
    def observe(self, metric: float) -> None:
        """Take note of a validation metric."""
        loss = float(metric) if self.mode == "min" else -float(metric)
        margin = abs(self._best) * self.threshold if math.isfinite(self._best) else 0
        self._bad_count += 1
        if loss < self._best - margin:
            self._best, self._bad_count = loss, 0
        if self._cooling:
            self._cooling, self._bad_count = self._cooling - 1, 0
        if self._bad_count > self.patience:
            self._lr = float(min(self._lr, max(self._lr * self.factor, self.min_lr)))
            self._cooling, self._bad_count = int(self.cooldown), 0


@dataclass(eq=False)
class _Combined(LrScheduler, Checked, ABC):
    schedulers: Sequence[LrScheduler | float]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._all = [x if isinstance(x, LrScheduler) else ConstantLr(x) for x in self.schedulers]
        if not self._all:
            raise ValueError(f"{type(self).__name__}: needs at least one schedule")

    def _parts(self) -> Sequence[LrScheduler]:
        return self._all


@dataclass(eq=False)
class ComposedLr(_Combined):
    """The "product", "sum" or "mean" of schedules that step together."""

    reduction: Annotated[str, ("product", "sum", "mean")] = "product"

    def rate_at(self, k: int) -> float:
        rates = [part.rate_at(k) for part in self._all]
        if self.reduction == "product":
            return math.prod(rates)
        return sum(rates) / (len(rates) if self.reduction == "mean" else 1)


@dataclass(eq=False)
class SequentialLr(_Combined):
    """One schedule after another. At each of `milestones` the next starts from its step 0."""

    milestones: Sequence[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        for milestone in self.milestones:
            check_value("SequentialLr", "each milestone", milestone, WHOLE)
        rising = all(a < b for a, b in itertools.pairwise(self.milestones))
        if len(self.milestones) != len(self._all) - 1 or not rising:
            raise ValueError(
                f"SequentialLr: {len(self._all)} schedules need {len(self._all) - 1} rising "
                f"milestones, got {self.milestones}"
            )

    def rate_at(self, k: int) -> float:
        phase = bisect.bisect_right(self.milestones, k)
        return self._all[phase].rate_at(k - [0, *self.milestones][phase])
