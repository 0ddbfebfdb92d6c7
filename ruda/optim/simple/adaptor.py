"""`OptimizerAdaptor`: applies a rule for one tensor to a whole module.

The parts come in the order of Burn's `optim/simple/adaptor.rs`.
"""

from collections.abc import Sequence
from typing import Any, Self

from ...module import Module, ModuleMapper, Param, ParamId
from ...module.must_use import must_use
from ...module.param import make_param
from ...module.visitors import params_of, running_states, transform
from ...tensor import Backend, Tensor
from ...tensor.decorator import moved_to, on_base
from ...tensor.observer import observe_kernel, thread
from ...tensor.partial import Gradient, Rows
from ...tensor.tracing import effect, traceable
from ...transaction import Transaction
from .. import pickles
from ..base import M, Optimizer, UpdateRule, predict_step
from ..grad_clipping import GradientClipping
from ..grads import GradientsParams, MultiGradientsParams, check_gradients, parts_of, shape_error
from ..lr_scheduler import LrScheduler, rate_of
from ..options import checks, donation, skipping
from ..options.average import ExponentialMovingAverage
from ..options.groups import Groups, ParamGroup
from ..options.loss_scaler import LossScaler
from ..options.norms import GradientScale, StepReport
from . import reading
from .fused import Remaining, StepInputs, UpdateQueue, contiguous_and_spare
from .record import OptimizerRecord
from .rows import warn_of_missed_steps
from .rule_kernel import fused_rule, storage_for
from .state import OptimizerState, ParamState
from .strategy import Strategy, strategy_for


class OptimizerAdaptor(Optimizer):
    """Makes an optimizer of a rule. `rule.init(**options)` is the same.

    `groups` give some parameters other settings. `non_finite` is "skip" or "raise" to guard
    against NaN and infinite gradients; a `loss_scaler` implies "skip". An `average` is updated on
    each step that is applied. `report_norm` measures the gradient norm even if nothing needs it.
    `sharded` gives each rank of a replicated module only its share of the state (ZeRO stage 1), and
    with 2 of the mean gradients too. `state_dtype` is "bfloat16" or "int8" for smaller buffers.
    `donate` lets `step` consume the module and write in place. `maximize` climbs the gradient.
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
        sharded: bool | int = False,
        state_dtype: str | None = None,
        donate: bool = False,
        maximize: bool = False,
    ) -> None:
        self._param_groups = tuple(groups)
        checks.check_parts(self._param_groups, non_finite, loss_scaler, average)
        self._optim, self._scaler, self._average = optim, loss_scaler, average
        self._guard, self._reports_norm = "skip" if loss_scaler else non_finite, report_norm
        self._sharding, self._donates = checks.zero_stage(sharded), checks.flag("donate", donate)
        self._states, self._strategy = OptimizerState(), Strategy()
        self._last_step: StepReport | None = None
        self._last_module: Module | None = None
        options = checks.step_options(loss_scaler, maximize, state_dtype)
        self._groups = Groups((), optim, None, options)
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
        groups = Groups(self._param_groups, self._optim, gradient_clipping, self._groups.options)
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

    @traceable
    def state(self, param: Param) -> Any:
        """A copy of a parameter's state as its rule sees it, or None before its first update."""
        return reading.state(self, param)

    def eval_module(self, module: M) -> M:
        """A copy with the weights to evaluate, which only a schedule-free rule keeps apart."""
        return reading.for_evaluation(self._states, self._groups, module)

    def _step_common(self, lr: float | LrScheduler, module: M, parts: list[GradientsParams]) -> M:
        """Each stage only reads, or adds its changes to the transaction."""
        rate, transaction = rate_of(lr), Transaction()
        groups, strategy = self._groups, self._strategy
        if is_new := module is not self._last_module or not groups.paths:
            groups, strategy = groups.following(module), strategy_for(module, self._sharding)
        states = strategy.states(self._states)
        if is_new:
            states.follow(groups, transaction)
        if self._average:
            self._average._check_step(module)

        # Gather and measure the gradients.
        scale = GradientScale(1 / self._scaler.loss_scale if self._scaler else 1.0)
        measures = bool(groups.needs_norms or self._guard or self._reports_norm)
        grads = strategy.reduce(module, parts, groups.rates(rate), scale.unscale, measures)
        grads, spare = contiguous_and_spare(grads)
        if measures:
            scale.measure(module, grads, groups)
        for part in parts:
            part._consume(transaction)

        # Skip or map.
        running = running_states(module)
        if is_skipped := scale.guard_skips(self._guard, module, grads):
            result = skipping.skipped(module, grads)
        else:
            donated = donation.private_weights(module, states.live) if self._donates else ()
            updates = strategy.queue(module, StepInputs(rate, scale, spare, donated, transaction))
            remaining = GradAdaptor(Remaining._of(grads))
            mapper = SimpleOptimizerMapper(states, groups, remaining, updates)
            result = module.map(mapper)
            if grads:  # of no parameter here, or of one that an override of `map` left out
                check_gradients("step", module, grads)
                mapper.mapped.clear()
                result = transform(result, mapper)
            if mapper.new_states:
                states.adopt(mapper.new_states, groups, transaction)
            result = updates.finish(result)
            if self._donates:
                donation.consume(module, result, transaction)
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
        schedules = [] if is_skipped else groups.schedules_beside(lr)
        self._commit(transaction, result, [x._advance(transaction) for x in schedules])
        return result

    def _commit(self, transaction: Transaction, result: Module, afterwards: Sequence[Any]) -> None:
        """The launch and all bookkeeping, as one unit."""
        try:
            if thread.observers and (params := params_of(result)):
                observe_kernel(params[0]._value.backend, "optimizer kernel", transaction.commit)
            else:
                transaction.commit()
            if self._average:
                self._average._catch_up()
            for call in filter(None, afterwards):
                call()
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
        return self._record(is_split=False)

    def _record(self, is_split: bool) -> OptimizerRecord:
        """With `is_split`, what is sharded in stage 2 or 3 stays on its ranks."""
        states = self._states.records(is_split and self._strategy.stage > 1)
        parts = checks.saved_parts(self._scaler, self._average, self._groups.schedules, is_split)
        return OptimizerRecord(states, self._groups.members, *parts)

    def load_record(self, record: Any, module: Module | None = None) -> Self:
        """Take the state of a record, and return this optimizer.

        With `module`, state is also matched by path, and everything is checked now. Without it,
        shapes and ids are checked by the first step.
        """
        record = OptimizerRecord.from_tree(record)
        groups, strategy = self._groups.with_members(record.groups), Strategy()
        if module is None:
            states = OptimizerState.unplaced(record, groups)
        else:
            groups, strategy = groups.following(module), strategy_for(module, self._sharding)
            states = strategy.states(OptimizerState()).with_placed(record, groups, module)
        checks.load_parts(record, self._scaler, self._average, groups.schedules)
        vars(self).update(_states=states, _groups=groups, _strategy=strategy)
        self._last_step = self._last_module = None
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
        return found if found is None or type(found) is tuple else (found, found.backend)


class SimpleOptimizerMapper(ModuleMapper):
    """Gives each parameter its new value. `grads` is the step's own, so a failure costs nothing."""

    def __init__(
        self, states: OptimizerState, groups: Groups, grads: GradAdaptor, updates: UpdateQueue
    ) -> None:
        self.states, self.groups, self.grads, self.updates = states, groups, grads, updates
        self.new_states: dict[ParamId, ParamState] = {}
        self.mapped: dict[ParamId, Param] = {}  # an override of `map` may bring a tie twice

    def map_float(self, param: Param) -> Param:
        id, tensor, mapper = param._id, param._value, param._mapper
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
            and state.grad_type is type(grad)
        ):
            value = state.last_value
        else:
            tensor = moved_to(device, tensor)  # a parameter follows its gradient
            value = device._contiguous(on_base(tensor))
            state = self._fitted(id, mapper.cut.holding(value) if mapper.cut else value, grad)
        value = self.updates.add(value, grad, state)
        tensor = tensor.backend._leaf(value)
        # In this order, so that no interrupt can pair the old tensor with the new value.
        state.last_tensor, state.last_value = tensor, value
        self.mapped[id] = param = make_param(id, tensor, mapper)
        return param

    def _fitted(self, id: ParamId, value: Gradient, grad: Gradient) -> ParamState:
        """Check the gradient, and give the state that fits the parameter as it is now."""
        group, path = self.groups.by_id[id], self.groups.paths[id][0]
        state = self.states.live.get(id)
        if error := shape_error("step", path, value, grad):
            raise error
        storage = storage_for(group, value, by_rows=type(grad) is Rows)
        if state is None or not state.fits(group, value, storage):
            state = self.new_states[id] = self.states.fitted(id, group, path, value, storage)
        state.last_tensor = None
        if state.grad_dtype is not grad.dtype or state.grad_type is not type(grad):
            if type(grad) is Rows:
                warn_of_missed_steps(group, path)
            fused = fused_rule(group, value, grad.dtype, storage)
            state.fused, state.grad_dtype, state.grad_type = fused, grad.dtype, type(grad)
        return state
