"""`OptimizerAdaptor`: applies a rule for one tensor to a whole module.

The parts come in the order of Burn's `optim/simple/adaptor.rs`.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

from ...module import Module, ModuleMapper, Param, ParamId, RunningState
from ...module.module import overrides_map
from ...module.must_use import must_use
from ...module.param import make_param
from ...module.visitors import params_of, running_states, transform
from ...record import RecorderError
from ...settings import check_value
from ...tensor import Backend, Tensor
from ...tensor.decorator import moved_to, on_base
from ...tensor.observer import observe_kernel, thread
from ...tensor.tracing import effect, traceable
from ...transaction import Transaction
from .. import pickles
from ..base import M, Optimizer, UpdateRule, predict_step
from ..grad_clipping import GradientClipping
from ..grads import GradientsParams, MultiGradientsParams, check_gradients, parts_of, shape_error
from ..lr_scheduler import LrScheduler, rate_of
from ..options.average import ExponentialMovingAverage
from ..options.groups import Groups, ParamGroup
from ..options.loss_scaler import LossScaler
from ..options.norms import GradientScale, StepReport
from .fused import StepInputs, UpdateQueue, contiguous_and_spare
from .record import OptimizerRecord
from .rule_kernel import fused_rule
from .state import OptimizerState, ParamState
from .strategy import Strategy, strategy_for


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
        optim: UpdateRule,
        *,
        grad_clipping: GradientClipping | None = None,
        groups: Sequence[ParamGroup] = (),
        non_finite: str | None = None,
        loss_scaler: LossScaler | None = None,
        average: ExponentialMovingAverage[Any] | None = None,
        report_norm: bool = False,
        sharded: bool = False,
    ) -> None:
        guards = (None, "skip") if loss_scaler else (None, "skip", "raise")
        check_value("init", "non_finite", non_finite, guards)
        self._param_groups = tuple(groups)
        options = [(loss_scaler, LossScaler), (average, ExponentialMovingAverage)]
        for value, kind in options + [(group, ParamGroup) for group in self._param_groups]:
            if value is not None and not isinstance(value, kind):
                raise TypeError(f"init: expected a {kind.__name__}, got {value!r}")
        self._optim, self._scaler, self._average = optim, loss_scaler, average
        self._guard, self._reports_norm = "skip" if loss_scaler else non_finite, report_norm
        self._states, self._is_sharded, self._strategy = OptimizerState(), sharded, Strategy()
        self._last_step: StepReport | None = None
        self._last_module: Module | None = None
        self._groups = Groups((), optim, None, False)
        self.with_grad_clipping(grad_clipping)

    @property
    @traceable
    def optim(self) -> Any:
        """The rule."""
        return self._optim

    @traceable
    def has_gradient_clipping(self) -> bool:
        """Whether `grad_clipping` is set."""
        return self._clipping is not None

    @property
    @traceable
    def grad_clipping(self) -> GradientClipping | None:
        """The clipping of parameters whose group has none of its own."""
        return self._clipping

    def with_grad_clipping(self, gradient_clipping: GradientClipping | None) -> Self:
        """Set the clipping, and return this optimizer."""
        groups = Groups(self._param_groups, self._optim, gradient_clipping, bool(self._scaler))
        self._groups, self._clipping = groups.with_members(self._groups.members), gradient_clipping
        return self

    @property
    @traceable
    def loss_scaler(self) -> LossScaler | None:
        """The scaler that the loss must pass through before `backward`, if there is one."""
        return self._scaler

    @property
    def last_step(self) -> StepReport | None:
        """The report of the latest step."""
        return self._last_step

    @property
    def last_module(self) -> Any:
        """The module of the latest step, or None. It is there even if Ctrl-C lost the result."""
        return self._last_module

    def _step_common(self, lr: float | LrScheduler, module: M, parts: list[GradientsParams]) -> M:
        """Each stage only reads, or adds its changes to the transaction."""
        rate, transaction = rate_of(lr), Transaction()
        groups, strategy = self._groups, self._strategy
        if is_new := module is not self._last_module or not groups.paths:
            groups, strategy = groups.following(module), strategy_for(module, self._is_sharded)
        states = strategy.states(self._states)
        if is_new:
            states.follow(groups, transaction)
        if self._average:
            self._average._check_step(module)

        # Gather and measure the gradients.
        scale = GradientScale(1 / self._scaler.loss_scale if self._scaler else 1.0)
        measures = bool(groups.needs_norms or self._guard or self._reports_norm)
        grads = strategy.reduce(module, parts, rate, scale.unscale, measures)
        grads, spare = contiguous_and_spare(grads)
        if measures:
            scale.measure(module, grads, groups)
        for part in parts:
            part._consume(transaction)

        # Skip or map.
        running = running_states(module)
        if is_skipped := scale.guard_skips(self._guard, module, grads):
            check_gradients("step", module, grads)
            result = module.map(rewind := _DropPendingState(running))
            if overrides_map(module):  # which may have left some out
                result = transform(result, rewind)
        else:
            updates = strategy.queue(module, StepInputs(rate, scale, spare, transaction))
            remaining = GradAdaptor(GradientsParams._of(grads))
            mapper = SimpleOptimizerMapper(states, groups, remaining, updates)
            result = module.map(mapper)
            if grads:  # of no parameter here, or of one that an override of `map` left out
                check_gradients("step", module, grads)
                mapper.mapped.clear()
                result = transform(result, mapper)
            if mapper.new_states:
                states.adopt(mapper.new_states, groups, transaction)
            result = updates.finish(result)
        result = strategy.finish(result)

        # The new module has taken the pending running state, and the old one gives it up.
        for state in running:
            transaction.add(setattr, state, "_pending", None)
        own = {"_states": states, "_groups": groups, "_strategy": strategy, "_last_module": result}
        own["_last_step"] = StepReport(is_skipped, rate, scale.norm)
        transaction.add(vars(self).update, own)
        if self._scaler:
            self._scaler._observe(not is_skipped, transaction)
        if self._average and not is_skipped:
            self._average._follow(result, transaction)
        afterwards = None
        if type(lr) is not float and isinstance(lr, LrScheduler) and not is_skipped:
            afterwards = lr._advance(transaction)
        self._commit(transaction, result, afterwards)
        return result

    def _commit(
        self, transaction: Transaction, result: Module, afterwards: Callable[[], Any] | None
    ) -> None:
        """The launch and all bookkeeping, as one unit."""
        try:
            if thread.observers and (params := params_of(result)):
                observe_kernel(params[0].value.backend, "optimizer kernel", transaction.commit)
            else:
                transaction.commit()
            if self._average:
                self._average._catch_up()
            if afterwards:
                afterwards()
        except BaseException as error:
            if self._last_module is result:
                error.add_note("The step was applied. Its module is optim.last_module.")
            raise

    @must_use
    @effect(predict_step)
    def step(self, lr: float | LrScheduler, module: M, grads: GradientsParams) -> M:
        return self._step_common(lr, module, parts_of(grads))

    @must_use
    @effect(predict_step)
    def step_multi(self, lr: float | LrScheduler, module: M, grads: MultiGradientsParams) -> M:
        return self._step_common(lr, module, parts_of(grads))

    def to_record(self) -> OptimizerRecord:
        scaler, average = (part and part.to_record() for part in (self._scaler, self._average))
        return OptimizerRecord(self._states.records(), self._groups.members, scaler, average)

    def load_record(self, record: Any, module: Module | None = None) -> Self:
        """Take the state of a record, and return this optimizer.

        With `module`, state is also matched by path, and everything is checked now. Without it,
        shapes and ids are checked by the first step.
        """
        record = OptimizerRecord.from_tree(record)
        groups = self._groups.with_members(record.groups)
        if module is None:
            states = OptimizerState.unplaced(record, groups)
        else:
            groups = groups.following(module)
            states = OptimizerState.placed(record, groups, module)
        options: dict[str, Any] = {"loss_scaler": self._scaler, "average": self._average}
        saved = {name: tree for name in options if (tree := getattr(record, name)) is not None}
        for name, tree in saved.items():
            if options[name] is None:
                raise RecorderError(f"the record has a {name}; pass one to init({name}=...) too")
            copy.copy(options[name]).load_record(tree)
        for name, tree in saved.items():
            options[name].load_record(tree)
        vars(self).update(_states=states, _groups=groups, _last_step=None, _last_module=None)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last_module": None, "_strategy": Strategy()}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(pickles.upgraded(fields))


class GradAdaptor:
    """One interface to `GradientsParams` and `MultiGradientsParams`."""

    def __init__(self, grads: GradientsParams | MultiGradientsParams) -> None:
        parts_of(grads)  # which refuses anything else
        self._grads: Any = grads

    def remove(self, id: ParamId) -> tuple[Tensor, Backend] | None:
        """Take out the gradient for `id` with its backend, or return None."""
        found: Any = self._grads.remove(id)
        return (found, found.backend) if type(found) is Tensor else found


class SimpleOptimizerMapper(ModuleMapper):
    """Gives each parameter its new value. `grads` is the step's own, so a failure costs nothing."""

    def __init__(
        self, states: OptimizerState, groups: Groups, grads: GradAdaptor, updates: UpdateQueue
    ) -> None:
        self.states, self.groups, self.grads, self.updates = states, groups, grads, updates
        self.new_states: dict[ParamId, ParamState] = {}
        self.mapped: dict[ParamId, Param] = {}  # an override of `map` may bring a tie twice

    def map_float(self, param: Param) -> Param:
        id, tensor, mapper = param.consume()
        found = self.grads.remove(id)
        if found is None or not mapper.is_trainable:
            return self.mapped.get(id, param)
        grad, device = found
        state = self.states.live.get(id)
        if (
            state is not None
            and state.last_tensor is tensor  # so only the gradient is new
            and state.backend is device
            and state.shape == grad.shape
            and state.grad_dtype is grad.dtype
        ):
            value = state.last_value
        else:
            tensor = moved_to(device, tensor)  # a parameter follows its gradient
            value = device._contiguous(on_base(tensor))
            state = self._fitted(id, value, grad)
        value = self.updates.add(value, grad, state)
        tensor = tensor.backend._leaf(value)
        # In this order, so that no interrupt can pair the old tensor with the new value.
        state.last_tensor, state.last_value = tensor, value
        self.mapped[id] = param = make_param(id, tensor, mapper)
        return param

    def _fitted(self, id: ParamId, value: Tensor, grad: Tensor) -> ParamState:
        """Check the gradient, and give the state that fits the parameter as it is now."""
        group, path = self.groups.by_id[id], self.groups.paths[id][0]
        state = self.states.live.get(id)
        if error := shape_error("step", path, value, grad):
            raise error
        if state is None or not state.fits(group, value):
            state = self.new_states[id] = self.states.fitted(id, group, path, value)
        state.last_tensor = None
        if state.grad_dtype is not grad.dtype:
            state.fused, state.grad_dtype = fused_rule(group, value, grad.dtype), grad.dtype
        return state


class _DropPendingState(ModuleMapper):
    """A skipped step also forgets what its batch did to the running statistics."""

    def __init__(self, running: list[RunningState]) -> None:
        self.before = {state.id: state._base for state in running}

    def map_state(self, state: RunningState) -> RunningState:
        return state.map(lambda _: self.before[state.id])
