"""`UpdateQueue`: one kernel for all the parameters that share an element-wise rule.

`_step_now` is Burn's update of one parameter. The rest of this file is its optimization: the same
`rule.step`, traced once, and launched over many parameters at the end of the step.
"""

import copy
import operator
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from sys import getrefcount
from typing import Any

from ...module import ParamId
from ...tensor import Tensor, random
from ...tensor.partial import Gradient, Rows, held, whole
from ...tensor.references import ONE_HOLDER
from ...transaction import Transaction
from ..base import M
from ..grads import GradientsParams
from ..options.norms import GradientScale
from ..squares import contiguous
from .restore import private_copy
from .rows import as_table, rows_of, with_rows
from .rule_kernel import FusedRule, rule_inputs
from .state import ParamState

_FIELDS = operator.attrgetter("fields")


@dataclass(slots=True)
class StepInputs:
    """What all the updates of one step share."""

    lr: float
    scale: GradientScale
    spare: Collection[ParamId]  # the gradients whose memory may take the new weights
    donated: Collection[ParamId]  # the weights whose own memory may
    transaction: Transaction


class Remaining(GradientsParams):
    """A step's own gradients, which it takes out as they are: whole, as rows or as pieces."""

    _by_id: dict[ParamId, Gradient]

    def remove(self, id: ParamId) -> Any:
        return self._by_id.pop(id, None)


def contiguous_and_spare(
    grads: dict[ParamId, Any],
) -> tuple[dict[ParamId, Gradient], set[ParamId]]:
    """The gradients, contiguous, and the ids of those whose memory may take the new weights."""
    spare = {
        id
        for id in grads
        if getrefcount(grads[id]) == ONE_HOLDER
        and (
            grads[id].backend._is_private(grads[id])
            if type(grads[id]) is Tensor
            else getrefcount(grads[id].values) == ONE_HOLDER
            and grads[id].backend._is_private(grads[id].values)
        )
    }
    own = dict(grads)
    for id in grads.keys() - spare if len(spare) < len(grads) else ():
        own[id] = contiguous(grads[id])
        if held(own[id]) is not held(grads[id]):
            spare.add(id)
    return own, spare


def _new_batch() -> tuple[list[ParamState], list[Tensor]]:
    return [], []


class UpdateQueue:
    """Collects the updates of a step. Nothing changes before its transaction is committed."""

    def __init__(self, inputs: StepInputs) -> None:
        self.lr, self.scale, self.transaction = inputs.lr, inputs.scale, inputs.transaction
        self.spare, self.donated = inputs.spare, inputs.donated
        # For each kernel: the parameters' states, and their rows end to end.
        self._batches: dict[FusedRule, tuple[list[ParamState], list[Tensor]]]
        self._batches = defaultdict(_new_batch)
        self._sparse: list[tuple[FusedRule, ParamState, Rows, list[Tensor]]] = []
        self.stream: random.Stream | None = None  # a copy for the rules to draw from

    def add(self, value: Tensor, grad: Any, state: ParamState) -> Tensor:
        """The new value. On the fused path it is the memory that the launch will fill."""
        fused = state.fused
        if fused is None:
            return self._step_now(value, grad, state)
        if type(grad) is Rows:
            if state.id not in self.donated:
                value = private_copy(value, value.backend, value.dtype)
            self._sparse.append((fused, state, grad, [value, *state.buffers]))
            return value
        if state.id in self.donated:
            result = value
        elif fused.fits_gradient and state.id in self.spare:
            result = grad
        else:
            result = grad.backend._empty(value.shape, value.dtype)
        states, tensors = self._batches[fused]
        states.append(state)
        tensors += value, grad, result
        tensors += state.buffers
        return result

    def _step_now(self, value: Tensor, grad: Gradient, state: ParamState) -> Tensor:
        old = value, state.state, state.master
        if isinstance(grad, Rows) and state.group.is_elementwise:
            new = self._stepped(state, grad.values, *rows_of(old, grad))
            value, new_state, master = with_rows(old, grad, new)
        else:
            value, new_state, master = self._stepped(state, whole(grad), *old)
        if new_state is None and state.group.is_elementwise:
            new_state = state.state
        # What only a kernel needs is dropped, or it would keep the first state alive.
        changes: dict[str, Any] = {
            "state": new_state,
            "master": master,
            "fields": None,
            "buffers": [],
        }
        self.transaction.add(vars(state).update, changes)
        return value

    def _stepped(
        self, state: ParamState, grad: Tensor, value: Tensor, old: Any, master: Tensor | None
    ) -> tuple[Tensor, Any, Tensor | None]:
        """The value, the state and the master weight after `rule.step`."""
        group, dtype = state.group, value.dtype
        factors: list[Any] = [self.scale.unscale] if group.unscales else []
        if group.clips_by_norm:
            factors.append(self.scale.clip_scales([state.id], grad.backend).reshape(()))
        value, grad = rule_inputs(group, value, grad, master, factors)
        self.stream = self.stream or copy.copy(random.stream())
        before = self.stream.to_tree()
        try:  # on a copy of the containers, in case the rule assigns to them and then fails
            arguments = group.rate(self.lr), value, grad, state.widened(old)
            result, new = random.call_using(self.stream, group.rule.step, *arguments)
        except ValueError as error:
            raise ValueError(f"step: {state.path}: {error}") from error
        fits = isinstance(result, Tensor) and result.shape == value.shape
        if not fits or result.backend != value.backend:
            raise ValueError(
                f"step: for {state.path} of shape {value.shape}, {group.rule_name} gave {result!r}"
            )
        if (after := self.stream.to_tree()) != before:
            # The copy may be another rank's, so a seed or lane is taken only if the rule set it.
            changed = {name: x for name, x in after.items() if x != before[name] or name == "draws"}
            self.transaction.add(vars(random.stream()).update, changed)
        result = result.astype(value.dtype)
        return result.astype(dtype), state.narrowed(new), None if master is None else result

    def finish(self, module: M) -> M:
        """Compile the launches and add them to the transaction. Returns the step's module."""
        self._prepare_launches(self.transaction)
        return module

    def _prepare_launches(self, transaction: Transaction) -> None:
        for fused, (states, tensors) in self._batches.items():
            self._prepare(fused, states, tensors, transaction, transaction)
        for fused, state, grad, tables in self._sparse:
            # The kernel updates copies of the rows now, and the transaction puts them back.
            tables, launch = [as_table(x, grad) for x in tables], Transaction()
            value, *buffers = rows = grad.taken_from(tables)
            self._prepare(
                fused, [state], [value, grad.values, value, *buffers], launch, transaction
            )
            launch.commit()
            for table, own in zip(tables, rows):
                fused.backend._put_rows(transaction, table, grad.indices, own)
        self._batches.clear()
        self._sparse.clear()

    def _prepare(
        self,
        fused: FusedRule,
        states: list[ParamState],
        tensors: list[Tensor],
        launch: Transaction,
        transaction: Transaction,
    ) -> None:
        group, fields, scales = fused.group, list(map(_FIELDS, states)), None
        lr, before = group.rate(self.lr), list(map(fused.counters_of, fields))
        if before.count(before[0]) == len(before):
            counters = [group.inner._counters_after(lr, fields[0])] * len(fields)
        else:
            counters = [group.inner._counters_after(lr, own) for own in fields]
        if group.clips_by_norm:
            scales = self.scale.clip_scales([state.id for state in states], fused.backend)
        numbers = fused.numbers(lr, counters, self.scale.unscale)
        fused.kernel.prepare(launch, tensors, numbers, scales)
        # A loop in C that sets each step count, since a transaction may run no Python.
        transaction.add(list, map(dict.update, fields, counters))


class ImmediateQueue(UpdateQueue):
    """For a module with a `map` of its own, which may read the new weights before it returns."""

    def add(self, value: Tensor, grad: Any, state: ParamState) -> Tensor:
        self.spare, self.donated, draft, launch = (), (), copy.copy(state), Transaction()
        draft.fused = state.fused
        result = super().add(value, grad, draft)
        self._prepare_launches(launch)
        launch.commit()  # which writes only to new memory
        self.transaction.add(vars(state).update, vars(draft))
        return result
