"""Optimizer state that is shared out among the ranks (ZeRO; Rajbhandari et al., 2020).

A fused rule needs no more than a piece of a parameter, so each is cut into one piece a rank. Any
other rule needs the whole parameter, which then has one owner. The stages differ only in what is
already in pieces when the step gets it: nothing, the gradients, or those and the weights.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from ..module import Module, ParamId
from ..module.module import overrides_map
from ..module.visitors import cuts_of, replace_values
from ..optim import AdaptorRecord, Collective, CollectiveError
from ..optim.base import M, map_tensors
from ..optim.options.groups import ResolvedGroup
from ..optim.options.small_state import BLOCK, Storage, widened
from ..optim.simple.fused import StepInputs, UpdateQueue
from ..optim.simple.record import tagged, untagged
from ..optim.simple.restore import check_fit, check_rule, first_record, private_copy
from ..optim.simple.rule_kernel import fused_rule, storage_for
from ..optim.simple.state import OptimizerState, ParamState
from ..record.split import held_by_rank
from ..tensor import Tensor, dtypes
from ..tensor.decorator import on_base
from ..tensor.partial import Gradient, whole
from .agreement import check_same, exchange
from .buckets import in_buckets
from .pieces import Cut, Piece


def sharded_state(states: OptimizerState, collective: Collective | None) -> OptimizerState:
    """The state for a step on these ranks. State loaded without its module is whole until then."""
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
        self.cuts: dict[ParamId, Cut] = {}  # of the others

    def fitted(
        self, id: ParamId, group: ResolvedGroup, path: str, value: Any, storage: Storage
    ) -> ParamState:
        live, storage = self.live.get(id), storage_for(group, value, by_rows=False)
        record = live.to_record(copy=False) if live else self.waiting.get(id)
        is_owned = id in self.owners or fused_rule(group, value, value.dtype, storage) is None
        is_cut = not is_owned and live is not None and live.shape == value.shape
        if record is not None and is_cut:
            check_rule(record, group, path)
        elif record is not None:
            check_fit(record, group, path, value, is_saved=not live)
        record = record or first_record(group, path, value)
        if is_owned:
            is_mine = self._owner(id, value.size) == self.collective.rank
            state = ParamState(id, group, path, whole(value), record if is_mine else None, storage)
            if not is_mine:
                state.hold(None, None)
            return state
        cut = self.cuts[id] = Cut(path, value.shape, self.collective)
        if record is not None and not is_cut:
            record = _mapped(Cut.piece_of, cut, _in_whole_blocks(record, value))
        piece = value.values if isinstance(value, Piece) else cut.piece_of(value)
        state = ParamState(id, group, path, piece, record, storage)
        state.shape = value.shape
        return state

    def _owner(self, id: ParamId, size: int) -> int:
        if id not in self.owners:
            self.owners[id] = self._loads.index(min(self._loads))
            self._loads[self.owners[id]] += size
        return self.owners[id]

    def whole(self, state: ParamState) -> Any:
        if state.id not in self.owners:
            return map_tensors(self.cuts[state.id].gathered, super().whole(state))
        is_mine = self.owners[state.id] == self.collective.rank
        own = map_tensors(Tensor.numpy, super().whole(state)) if is_mine else None
        arrays = exchange(self.collective, "state", own)[self.owners[state.id]]
        return map_tensors(lambda x: Tensor(x, state.backend, x.dtype), arrays)

    def records(self, is_split: bool = False) -> dict[ParamId, AdaptorRecord]:
        """In arrays on the host, since the whole state may not fit a GPU. With `is_split` they stay
        on their ranks, and otherwise every rank gets them all."""
        counts = exchange(self.collective, "to_record of a sharded optimizer", len(self.live))
        check_same("to_record", "the number of states", counts, "record the same optimizer")
        records, rank = dict(self.waiting), self.collective.rank

        def on_host(cut: Cut, piece: Tensor) -> Any:
            return cut.holding(piece).on_host(is_split)

        for id, state in self.live.items():
            record = state.to_record(copy=is_split)
            if id in self.owners:
                tree = record and record.to_tree()
                tree = held_by_rank(tree, rank, self.collective.size) if is_split else tree
                theirs = exchange(self.collective, "to_record", tree)[self.owners[id]]
                tree = tree if self.owners[id] == rank else theirs
                record = None if tree is None else AdaptorRecord.from_tree(tree)
            elif record is not None:
                record = _mapped(on_host, self.cuts[id], record)
            if record is not None:
                records[id] = record
        return records


def _mapped(function: Callable[[Cut, Any], Any], cut: Cut, record: AdaptorRecord) -> AdaptorRecord:
    """The record of an element-wise rule with `function` of each array and of its cut."""

    def mapped(x: Any) -> Any:
        if not isinstance(x, dict):
            return map_tensors(functools.partial(function, cut), x)
        return x | {"codes": mapped(x["codes"]), "scales": function(cut.of_blocks(), x["scales"])}

    state, sides = untagged(record.state)
    state = tagged(state and {name: mapped(x) for name, x in state.items()}, sides)
    return dataclasses.replace(record, state=state, master=mapped(record.master))


def _in_whole_blocks(record: AdaptorRecord, value: Gradient) -> AdaptorRecord:
    """The blocks of a sparse table's 8-bit state do not end where pieces do, so it is widened."""

    def aligned(x: Any) -> Any:
        if not isinstance(x, dict) or x["block"] == BLOCK:
            return x
        placed = map_tensors(lambda array: private_copy(array, value.backend, array.dtype), x)
        return widened(placed, dtypes.working(value.dtype))

    state, sides = untagged(record.state)
    return record._with_state(tagged(state and {k: aligned(x) for k, x in state.items()}, sides))


class ShardedQueue(UpdateQueue):
    """Updates this rank's share. Whole parameters get their new values only in `finish`."""

    def __init__(self, states: ShardedState, module: Module, inputs: StepInputs) -> None:
        super().__init__(inputs)
        self._states, self._collective = states, states.collective
        self._sharded = cuts_of(module)
        self.donated = self._sharded.keys() & self.donated  # of a whole one, a piece is a view
        self._is_read_early = overrides_map(module)
        self._pieces: dict[ParamId, Tensor] = {}
        self._old: dict[ParamId, Tensor] = {}  # which stand in the module until `finish`
        self._wholes: dict[ParamId, Tensor] = {}
        self._error: Exception | None = None

    def add(self, value: Tensor, grad: Any, state: ParamState) -> Tensor:
        id, owner = state.id, self._states.owners.get(state.id)
        if owner is not None:
            return self._add_owned(value, whole(grad), state, owner)
        cut = self._states.cuts[id]
        grad = grad.values if isinstance(grad, Piece) else cut.piece_of(grad)
        if id in self._sharded:
            return super().add(value, grad, state)
        self._old[id], self._pieces[id] = value, super().add(cut.piece_of(value), grad, state)
        return value

    def _add_owned(self, value: Tensor, grad: Tensor, state: ParamState, owner: int) -> Tensor:
        cut = self._sharded.get(state.id)
        new = value if cut is None else cut.gathered(value)
        if owner == self._collective.rank:
            try:
                new = super().add(new, grad, state)
            except Exception as error:  # the other ranks would wait for this one
                self._error = self._error or error
        if cut is None:
            self._old[state.id], self._wholes[state.id] = value, new
            return value
        self._raise_on_all()
        piece: Tensor = cut.to_store(self._collective.broadcast(new, owner))
        return piece

    def _raise_on_all(self) -> None:
        problems = exchange(self._collective, "a sharded step", self._error and str(self._error))
        for rank, problem in enumerate(problems):
            if problem is not None:
                raise self._error or CollectiveError(f"{problem} (on rank {rank})")

    def finish(self, module: M) -> M:
        collective, owners = self._collective, self._states.owners
        for path, param in module.named_params() if self._is_read_early else ():
            if param.id in self._old and on_base(param.value) is not self._old[param.id]:
                raise ValueError(
                    f"step: {type(module).__name__}.map changes {path}, whose new value a sharded "
                    "step has only at its end; change it after the step"
                )
        if self._wholes:
            self._raise_on_all()
        module = super().finish(module)
        if not self._old:
            return module
        self.transaction.commit()  # the other ranks need this one's share
        self.transaction.clear()
        for id in self._old:  # or each state would keep the old weights for a whole step
            self._states.live[id].last_tensor = self._states.live[id].last_value = None
        cuts, pieces = [self._states.cuts[id] for id in self._pieces], list(self._pieces.values())
        joined = in_buckets(collective.all_gather, pieces, collective.size, cuts, _PIECES_TO_WHOLE)
        values = dict(zip(self._pieces, joined))
        for root in sorted({owners[id] for id in self._wholes}):
            own = {id: x for id, x in self._wholes.items() if owners[id] == root}
            send = functools.partial(collective.broadcast, root=root)
            values.update(zip(own, in_buckets(send, list(own.values()), collective.size)))
        return replace_values(module, values)


def _new_weight(cut: Cut, pieces: Tensor) -> Tensor:
    """Without the padding, it fits the memory that its gradient has just left to the pool."""
    weight = cut.joined(pieces)
    if weight.size == pieces.size or weight.backend._is_symbolic:
        return weight
    return private_copy(weight, weight.backend, weight.dtype)


_PIECES_TO_WHOLE = Cut.padded, _new_weight
