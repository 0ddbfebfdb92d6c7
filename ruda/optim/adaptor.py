"""`OptimizerAdaptor`: applies a rule for one tensor to a whole module."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from sys import getrefcount
from typing import Any, Self

from ..module import Module, ParamId, RunningState
from ..module.must_use import must_use
from ..module.param import assemble, on_base
from ..module.records import abridged
from ..module.walker import Layout, flatten
from ..record import RecorderError
from ..settings import check_value
from ..tensor import Tensor, tracing
from .average import ExponentialMovingAverage
from .base import M, Optimizer, SimpleOptimizer
from .batches import Batch, joint_norm, set_clip_scales
from .clipping import GradientClipping
from .gradients import GradAdaptor, GradientsParams, MultiGradientsParams, misfit, strangers
from .groups import ParamGroup, Treatment, assign
from .records import OptimizerRecord
from .replicas import Replicas, replicas_of
from .report import NonFiniteError, StepReport
from .routine import Routine
from .scaling import LossScaler
from .schedules import LrScheduler, rate_of
from .sharding import ShardedStore, sharded_store
from .slots import Slot
from .store import Store


def _predict_step(self: Any, lr: Any, module: M, grads: Any) -> M:
    GradAdaptor(grads)._consume()
    return module


class OptimizerAdaptor(Optimizer):
    """Makes an optimizer of a rule. `rule.init(**options)` is the same.

    `groups` give some parameters other settings. `non_finite` is "skip" or "raise" to guard
    against NaN and infinite gradients; a `loss_scaler` implies "skip". An `average` is updated on
    each step that is applied. `report_norm` measures the gradient norm even if nothing needs it.
    `sharded` gives each rank of a replicated module only its share of the state (ZeRO stage 1);
    every rank must then call `to_record`, which returns the whole.
    """

    def __init__(
        self,
        optim: SimpleOptimizer,
        *,
        grad_clipping: GradientClipping | None = None,
        groups: Sequence[ParamGroup] = (),
        non_finite: str | None = None,
        loss_scaler: LossScaler | None = None,
        average: ExponentialMovingAverage[Any] | None = None,
        report_norm: bool = False,
        sharded: bool = False,
    ) -> None:
        check_value(
            "init", "non_finite", non_finite, (None, "skip") + ("raise",) * (not loss_scaler)
        )
        self._groups = tuple(groups)
        options = [(loss_scaler, LossScaler), (average, ExponentialMovingAverage)]
        for value, kind in options + [(group, ParamGroup) for group in self._groups]:
            if value is not None and not isinstance(value, kind):
                raise TypeError(f"init: expected a {kind.__name__}, got {value!r}")
        self._optim, self._scaler, self._average = optim, loss_scaler, average
        self._guard, self._reports_norm = "skip" if loss_scaler else non_finite, report_norm
        self._store, self._is_sharded = Store(), sharded
        self._last_step: StepReport | None = None
        self._members: dict[str, int] = {}  # the group of each path, for the record
        self.with_grad_clipping(grad_clipping)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_routine": None}  # it points at this optimizer's own buffers

    @property
    def optim(self) -> SimpleOptimizer:
        """The rule."""
        return self._optim

    @property
    def grad_clipping(self) -> GradientClipping | None:
        """The clipping of parameters whose group has none of its own."""
        return self._clipping

    @property
    def loss_scaler(self) -> LossScaler | None:
        """The scaler that the loss must pass through before `backward`, if there is one."""
        return self._scaler

    def has_gradient_clipping(self) -> bool:
        """Whether `grad_clipping` is set."""
        return self._clipping is not None

    def with_grad_clipping(self, gradient_clipping: GradientClipping | None) -> Self:
        """Set the clipping, and return this optimizer."""
        tracing.refuse("making or changing an optimizer")
        groups = [*self._groups, ParamGroup("*")]
        self._treatments = [Treatment(group, self._optim, gradient_clipping) for group in groups]
        clips = any(x.clipping and x.clipping.kind != "value" for x in self._treatments)
        self._needs_norms = bool(clips or self._guard or self._reports_norm)
        self._clipping = gradient_clipping
        self._routine: Routine | None = None
        self._assigned: tuple[Layout | None, list[Treatment]] = None, []
        return self

    @property
    def last_step(self) -> StepReport | None:
        """The report of the latest step."""
        tracing.refuse("reading last_step")
        return self._last_step

    @must_use
    @tracing.effect(_predict_step)
    def step(self, lr: float | LrScheduler, module: M, grads: GradientsParams) -> M:
        result: M = self._step(lr, module, grads)
        return result

    @must_use
    @tracing.effect(_predict_step)
    def step_multi(self, lr: float | LrScheduler, module: M, grads: MultiGradientsParams) -> M:
        result: M = self._step(lr, module, grads)
        return result

    def _step(self, lr: Any, module: Module, grads: Any) -> Any:
        rate, (layout, leaves), source = rate_of(lr), flatten(module), GradAdaptor(grads)
        summed, routine, self._routine = source._summed(module), self._routine, None
        if routine and routine.leaves is leaves and (repeated := routine.run(rate, summed)):
            source._consume()
            self._routine = routine
            return self._finish(lr, StepReport(False, rate, None), layout, repeated, None)
        replicas = replicas_of(layout, leaves)
        if replicas or self._is_sharded:
            summed = self._across_ranks(replicas, summed, source, rate)
        batches, new_slots = self._gather(module, summed)
        unscale = 1 / self._scaler.loss_scale if self._scaler else 1.0
        norm = self._measure(batches, unscale) if self._needs_norms and batches else None
        is_skipped = bool(self._guard) and norm is not None and not math.isfinite(norm)
        if is_skipped and self._guard == "raise":
            raise NonFiniteError(f"step: non-finite gradients in {_non_finite(batches)}")
        if self._average:
            self._average._check_module(module)
        if is_skipped:
            prepared = []
        elif type(self._store) is ShardedStore:
            prepared = [self._store.prepare(batch, leaves, rate, unscale) for batch in batches]
        else:
            prepared = [batch.prepare(rate, unscale) for batch in batches]

        # All is checked. From here on nothing fails.
        source._consume()
        updated = list(leaves)
        for batch, (values, write) in zip(batches, prepared):
            write()
            for row, value in zip(batch.rows, values):
                param = leaves[row[0]]
                updated[row[0]] = assemble(param._id, _like(param._value, value), param._mapper)
        if not is_skipped:
            self._store.adopt(new_slots)
        if not (self._needs_norms or replicas or self._is_sharded):
            self._routine = Routine.after(batches, updated)
        return self._finish(lr, StepReport(is_skipped, rate, norm), layout, updated, replicas)

    def _finish(
        self,
        lr: Any,
        report: StepReport,
        layout: Layout,
        updated: list[Any],
        replicas: Replicas | None,
    ) -> Any:
        """The module with the updated parameters. All else that a step moves on is done here."""
        is_skipped, self._last_step = report.skipped, report
        for at in layout.states:
            state = updated[at]  # a skipped step also forgets what its batch did to the statistics
            updated[at] = RunningState._of(state._id, state._base if is_skipped else state._value)
            state._pending = None
        if replicas:
            replicas.share_states(updated)
        result = layout.build(updated)
        if self._scaler:
            self._scaler._observe(not is_skipped)
        if not is_skipped:
            if type(lr) is not float and isinstance(lr, LrScheduler):
                lr.step()
            if self._average:
                self._average.update(result)
        return result

    def _across_ranks(
        self,
        replicas: Replicas | None,
        grads: dict[ParamId, Tensor],
        source: GradAdaptor,
        rate: float,
    ) -> dict[ParamId, Tensor]:
        """The mean gradients, which are the same bits on every rank. So is all that follows."""
        if self._is_sharded:
            self._store = sharded_store(self._store, replicas.collective if replicas else None)
        if replicas is None:
            return grads
        if self._is_sharded or self._needs_norms:
            replicas.check_whole()
        scale = self._scaler and self._scaler.loss_scale
        settings = {"the rate": rate, "the loss scale": scale, "sharded": self._is_sharded}
        return replicas.mean(grads, source._parts, settings)

    def _treatments_of(self, layout: Layout, leaves: Sequence[Any]) -> list[Treatment]:
        if self._assigned[0] is not layout:
            numbers = assign(self._groups, layout, leaves, self._members)
            self._assigned = layout, [self._treatments[number] for number in numbers]
            self._store.follow(layout, leaves)
            paths = map(layout.path, layout.params)
            self._members = {p: n for p, n in zip(paths, numbers) if n < len(self._groups)}
        return self._assigned[1]

    def _gather(self, module: Module, grads: dict[ParamId, Tensor]) -> tuple[list[Batch], Any]:
        """Check each gradient and its state, and sort the parameters into batches."""
        layout, leaves = flatten(module)
        batches: dict[Any, Batch] = {}
        new_slots: dict[ParamId, Slot] = {}
        slots, found = self._store.slots, 0
        for at, treatment in zip(layout.params, self._treatments_of(layout, leaves)):
            param = leaves[at]
            key = param._id
            if key not in grads:
                continue
            found += 1
            if not param._mapper.is_trainable:
                continue
            is_owned = getrefcount(grads[key]) == 2  # by the dict, and as this call's argument
            value, grad = on_base(param._value), grads[key]
            backend = grad.backend
            if not (is_owned := is_owned and backend._is_private(grad)):
                grad, original = backend._contiguous(grad), grad
                is_owned = grad is not original
            differs = grad.shape != value.shape or grad.dtype is not value.dtype
            if differs and (problem := misfit("step", layout.path(at), value, grad)):
                raise problem
            if value.backend is not backend:  # a parameter follows its gradient
                value = value._move(backend, value.dtype)
            slot = slots.get(key)
            if slot is None or (slot.treatment, slot.shape, slot.dtype, slot.backend) != (
                treatment, value.shape, value.dtype, backend
            ):  # fmt: skip
                slot = new_slots[key] = self._store.fitted(key, treatment, layout.path(at), value)
            kind = (treatment, value.dtype, grad.dtype, id(backend))
            if kind not in batches:
                batches[kind] = Batch(treatment, value, grad)
            batches[kind].rows.append((at, slot, value, grad, is_owned))
        if found != len(grads):
            raise strangers("step", grads, module)
        if new_slots and self._store.waiting:
            self._store.check_not_cold(new_slots, {leaves[at].id for at in layout.params})
        return list(batches.values()), new_slots

    def _measure(self, batches: list[Batch], unscale: float) -> Tensor:
        """The norm of all gradients. Clip scales stay on the device."""
        norms = [batch.norms() if unscale == 1 else batch.norms() * unscale for batch in batches]
        total = joint_norm(batches, norms)
        set_clip_scales(batches, norms, total)
        return total

    def to_record(self) -> OptimizerRecord:
        tracing.refuse("recording an optimizer")
        scaler, average = (part and part.to_record() for part in (self._scaler, self._average))
        return OptimizerRecord(self._store.records(), self._members, scaler, average)

    def load_record(self, record: Any, module: Module | None = None) -> Self:
        """Take the state of a record, and return this optimizer.

        With `module`, state is also matched by path, and everything is checked now. Without it,
        shapes and ids are checked by the first step.
        """
        tracing.refuse("loading an optimizer")
        record, trial = OptimizerRecord.from_tree(record), copy.copy(self)
        trial._members, trial._assigned, trial._store = dict(record.groups), (None, []), Store()
        if module is None:
            trial._store = Store.unplaced(record, self._treatments)
        else:
            layout, leaves = flatten(module)
            trial._store = Store.placed(
                record, layout, leaves, trial._treatments_of(layout, leaves)
            )
        options: dict[str, Any] = {"loss_scaler": self._scaler, "average": self._average}
        saved = {name: tree for name in options if (tree := getattr(record, name)) is not None}
        for name, tree in saved.items():
            if options[name] is None:
                raise RecorderError(f"the record has a {name}; pass one to init({name}=...) too")
            copy.copy(options[name]).load_record(tree)
        for name, tree in saved.items():
            options[name].load_record(tree)
        vars(self).update(vars(trial), _last_step=None, _routine=None)
        return self


def _like(old: Tensor, value: Tensor) -> Tensor:
    """`value` as a leaf under as many `Autodiff`s as `old` has."""
    backend: Any = old.backend
    if not backend.is_autodiff:
        return value
    if backend.base is not value.backend and backend.base != value.backend:
        backend = value.backend
        for _ in range(old.backend.depth - old.backend.base.depth):
            backend = backend.with_autodiff()
    result: Tensor = backend._leaf(value)
    return result


def _non_finite(batches: list[Batch]) -> str:
    rows = [row for batch in batches for row in batch.rows]
    return abridged([slot.path for _, slot, _, grad, _ in rows if not grad.isfinite().all()])
