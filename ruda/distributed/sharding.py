"""Optimizer state that is shared out among the ranks (ZeRO stage 1; Rajbhandari et al., 2020).

A fused rule needs no more than a piece of a parameter, so each is cut into one piece a rank. Any
other rule needs the whole parameter, which then has one owner.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

from ..module import ParamId
from ..module.module import overrides_map
from ..module.visitors import replace_values
from ..optim import AdaptorRecord, Collective, CollectiveError
from ..optim.base import M, map_tensors
from ..optim.options.groups import ResolvedGroup
from ..optim.simple.fused import StepInputs, UpdateQueue
from ..optim.simple.restore import check_fit, check_rule
from ..optim.simple.rule_kernel import fused_rule
from ..optim.simple.state import OptimizerState, ParamState
from ..tensor import Tensor, concat, ops
from ..tensor.decorator import on_base
from ..tensor.shapes import Shape
from .agreement import check_same, exchange
from .buckets import in_buckets


def sharded_state(states: OptimizerState, collective: Collective | None) -> OptimizerState:
    """The state for a step on these ranks. Loaded state is whole until its first step."""
    if not isinstance(states, ShardedState):
        return states if collective is None else ShardedState(collective, states.records())
    if states.collective != collective:
        raise ValueError(
            "step: the optimizer's state is sharded, but the module is not replicated on the "
            "same ranks; replicate it, or load to_record() into a new optimizer"
        )
    return states


class ShardedState(OptimizerState):
    """Each rank's `ParamState` has the whole shape, and holds that rank's share."""

    def __init__(self, collective: Collective, waiting: dict[ParamId, AdaptorRecord]) -> None:
        super().__init__(waiting)
        self.collective, self._loads = collective, [0] * collective.size
        self.owners: dict[ParamId, int] = {}  # of the parameters that are not cut

    def piece(self, whole: Any) -> Any:
        """Pieces have one length, so the last may overlap. Both ranks then compute the same."""
        size = whole.size
        length = -(-size // self.collective.size)
        start = min(self.collective.rank * length, size - length)
        if type(whole) is not Tensor:  # an array of a loaded record
            return whole.reshape(size)[start : start + length]
        return whole._reshape((size,))._apply(ops.SLICE, region=(range(start, start + length),))

    def fitted(self, id: ParamId, group: ResolvedGroup, path: str, value: Tensor) -> ParamState:
        if id in self.owners or fused_rule(group, value, value.dtype) is None:
            state = super().fitted(id, group, path, value)
            if id not in self.owners:
                self.owners[id] = self._loads.index(min(self._loads))
                self._loads[self.owners[id]] += value.size
            if self.owners[id] != self.collective.rank:
                state.hold(None, None)
            return state
        live = self.live.get(id)
        record = live.to_record(copy=False) if live else self.waiting.get(id)
        if record is not None and live and live.shape == value.shape:
            check_rule(record, group, path)
        elif record is not None:
            check_fit(record, group, path, value, is_saved=not live)
            record = _mapped(self.piece, record)
        state = ParamState(id, group, path, self.piece(value), record)
        state.shape = value.shape
        return state

    def joined(self, pieces: list[Tensor], shapes: list[Shape]) -> list[Tensor]:
        return in_buckets(self.collective.all_gather, pieces, self.collective.size, shapes, _whole)

    def records(self) -> dict[ParamId, AdaptorRecord]:
        """The whole state on every rank, in arrays on the host, since it may not fit a GPU."""
        counts = exchange(self.collective, "to_record of a sharded optimizer", len(self.live))
        check_same("to_record", "the number of states", counts, "record the same optimizer")
        records = dict(self.waiting)
        for id, state in self.live.items():
            record = state.to_record(copy=False)
            if id in self.owners:
                trees = exchange(self.collective, "to_record", record and record.to_tree())
                tree = trees[self.owners[id]]
                record = tree and AdaptorRecord.from_tree(tree)
            elif record is not None:
                record = _mapped(functools.partial(self._on_host, state.shape), record)
            if record is not None:
                records[id] = record
        return records

    def _on_host(self, shape: Shape, piece: Tensor) -> Any:
        return self.joined([piece], [shape])[0].numpy()


class ShardedQueue(UpdateQueue):
    """Updates this rank's share. The module gets the whole new weights only in `finish`."""

    def __init__(self, states: ShardedState, inputs: StepInputs) -> None:
        super().__init__(inputs)
        self._states, self._collective = states, states.collective
        self._pieces: dict[ParamId, Tensor] = {}
        self._old: dict[ParamId, Tensor] = {}  # which stand in the module until `finish`
        self._wholes: dict[ParamId, Tensor] = {}
        self._error: Exception | None = None

    def add(self, value: Tensor, grad: Tensor, state: ParamState) -> Tensor:
        id, piece = state.id, self._states.piece
        owner, self._old[id] = self._states.owners.get(id), value
        if owner is None:
            self._pieces[id] = super().add(piece(value), piece(grad), state)
            return value
        self._wholes[id] = value
        if owner == self._collective.rank:
            try:
                self._wholes[id] = super().add(value, grad, state)
            except Exception as error:  # the other ranks would wait for this one
                self._error = self._error or error
        return value

    def finish(self, module: M) -> M:
        collective, owners = self._collective, self._states.owners
        for path, param in module.named_params() if overrides_map(module) else ():
            if param.id in self._old and on_base(param.value) is not self._old[param.id]:
                raise ValueError(
                    f"step: {type(module).__name__}.map changes {path}, whose new value a sharded "
                    "step has only at its end; change it after the step"
                )
        if self._wholes:
            problems = exchange(collective, "a sharded step", self._error and str(self._error))
            for rank, problem in enumerate(problems):
                if problem is not None:
                    raise self._error or CollectiveError(f"{problem} (on rank {rank})")
        module = super().finish(module)
        self.transaction.commit()  # the other ranks need this one's share
        self.transaction.clear()
        pieces, shapes = list(self._pieces.values()), [self._old[id].shape for id in self._pieces]
        values = dict(zip(self._pieces, self._states.joined(pieces, shapes)))
        for root in sorted({owners[id] for id in self._wholes}):
            own = {id: x for id, x in self._wholes.items() if owners[id] == root}
            send = functools.partial(collective.broadcast, root=root)
            values.update(zip(own, in_buckets(send, list(own.values()), collective.size)))
        return replace_values(module, values)


def _mapped(function: Callable[[Any], Any], record: AdaptorRecord) -> AdaptorRecord:
    state, master = map_tensors(function, (record.state, record.master))
    return dataclasses.replace(record, state=state, master=master)


def _whole(pieces: Tensor, shape: Shape) -> Tensor:
    """The tensor whose pieces are the rows of `pieces`."""
    if pieces.size == math.prod(shape):
        return pieces.reshape(shape)
    full, rest = divmod(math.prod(shape), pieces.shape[1])
    return concat([pieces[:full].flatten(), pieces[-1, pieces.shape[1] - rest :]]).reshape(shape)
