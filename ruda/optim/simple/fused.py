"""`UpdateQueue`: one kernel for all the parameters that share an element-wise rule.

`_step_now` is Burn's update of one parameter. The rest of this file is its optimization: the same
`rule.step`, traced once, and launched over many parameters at the end of the step.
"""

import copy
import operator
from collections import defaultdict
from dataclasses import dataclass
from itertools import repeat
from sys import getrefcount
from typing import Any

from ... import trees
from ...module import ParamId
from ...tensor import Tensor, random
from ...tensor.references import ONE_HOLDER
from ...transaction import Transaction
from ..base import M
from ..options.norms import GradientScale
from .rule_kernel import FusedRule, rule_inputs
from .state import ParamState

_FIELDS = operator.attrgetter("fields")


@dataclass(slots=True)
class StepInputs:
    """What all the updates of one step share."""

    lr: float
    scale: GradientScale
    spare: set[ParamId]  # the gradients whose memory may take the new weights
    transaction: Transaction


def contiguous_and_spare(
    grads: dict[ParamId, Tensor],
) -> tuple[dict[ParamId, Tensor], set[ParamId]]:
    """The gradients, contiguous, and the ids of those whose memory may take the new weights."""
    spare = {
        id
        for id in grads
        if getrefcount(grads[id]) == ONE_HOLDER and grads[id].backend._is_private(grads[id])
    }
    own = dict(grads)
    for id in grads.keys() - spare if len(spare) < len(grads) else ():
        own[id] = grads[id].backend._contiguous(grads[id])
        if own[id] is not grads[id]:
            spare.add(id)
    return own, spare


def _new_batch() -> tuple[list[ParamState], list[Tensor]]:
    return [], []


class UpdateQueue:
    """Collects the updates of a step. Nothing changes before its transaction is committed."""

    def __init__(self, inputs: StepInputs) -> None:
        self.lr, self.scale, self.spare = inputs.lr, inputs.scale, inputs.spare
        self.transaction = inputs.transaction
        # For each kernel: the parameters' states, and their rows end to end.
        self._batches: dict[FusedRule, tuple[list[ParamState], list[Tensor]]]
        self._batches = defaultdict(_new_batch)
        self.stream: random.Stream | None = None  # a copy for the rules to draw from

    def add(self, value: Tensor, grad: Tensor, state: ParamState) -> Tensor:
        """The new value. On the fused path it is the memory that the launch will fill."""
        fused, result = state.fused, grad
        if fused is None:
            return self._step_now(value, grad, state)
        if not (fused.fits_gradient and state.id in self.spare):
            result = grad.backend._empty(value.shape, value.dtype)
        states, tensors = self._batches[fused]
        states.append(state)
        tensors += value, grad, result
        tensors += state.buffers
        return result

    def _step_now(self, value: Tensor, grad: Tensor, state: ParamState) -> Tensor:
        group, dtype = state.group, value.dtype
        factors: list[Any] = [self.scale.unscale] if group.unscales else []
        if group.clips_by_norm:
            factors.append(self.scale.clip_scales([state.id], grad.backend).reshape(()))
        value, grad = rule_inputs(group, value, grad, state.master, factors)
        self.stream = self.stream or copy.copy(random.stream())
        before, lr = self.stream.to_tree(), self.lr * group.lr_factor
        try:  # on a copy of the containers, in case the rule assigns to them and then fails
            arguments = lr, value, grad, trees.copied(state.state)
            result, new_state = random.call_using(self.stream, group.rule.step, *arguments)
        except ValueError as error:
            raise ValueError(f"step: {state.path}: {error}") from error
        fits = isinstance(result, Tensor) and result.shape == value.shape
        if not fits or result.backend != value.backend:
            name = type(group.inner).__name__
            raise ValueError(
                f"step: for {state.path} of shape {value.shape}, {name} gave {result!r}"
            )
        result = result.astype(value.dtype)
        if new_state is not None or not group.is_elementwise:
            self.transaction.add(setattr, state, "state", new_state)
        if state.master is not None:
            self.transaction.add(setattr, state, "master", result)
        if (after := self.stream.to_tree()) != before:
            # The copy may be another rank's, so a seed or lane is taken only if the rule set it.
            changed = {name: x for name, x in after.items() if x != before[name] or name == "draws"}
            self.transaction.add(vars(random.stream()).update, changed)
        return result.astype(dtype)

    def finish(self, module: M) -> M:
        """Compile the launches and add them to the transaction. Returns the step's module."""
        self._prepare_launches(self.transaction)
        return module

    def _prepare_launches(self, transaction: Transaction) -> None:
        for fused, (states, tensors) in self._batches.items():
            group, fields, scales = fused.group, list(map(_FIELDS, states)), None
            times = [own["time"] + 1 for own in fields]
            numbers = fused.numbers(self.lr, times, self.scale.unscale)
            if group.clips_by_norm:
                scales = self.scale.clip_scales([state.id for state in states], fused.backend)
            fused.kernel.prepare(transaction, tensors, numbers, scales)
            # A loop in C that sets each step count, since a transaction may run no Python.
            transaction.add(list, map(operator.setitem, fields, repeat("time"), times))
        self._batches.clear()


class ImmediateQueue(UpdateQueue):
    """For a module with a `map` of its own, which may read the new weights before it returns."""

    def add(self, value: Tensor, grad: Tensor, state: ParamState) -> Tensor:
        self.spare, draft, launch = set(), copy.copy(state), Transaction()
        draft.fused = state.fused
        result = super().add(value, grad, draft)
        self._prepare_launches(launch)
        launch.commit()  # which writes only to new memory
        self.transaction.add(vars(state).update, vars(draft))
        return result
