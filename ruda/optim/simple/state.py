"""The state that an optimizer keeps for each parameter: Burn's `records`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

from ... import trees
from ...module import Module, ParamId
from ...module.param import held_by
from ...module.records import abridged
from ...record import RecorderError
from ...record.split import read_whole
from ...tensor import Tensor, dtypes
from ...tensor.dtypes import DType
from ...tensor.partial import Gradient
from ...transaction import Transaction
from ..base import map_tensors
from ..options.groups import Groups, ResolvedGroup
from ..options.small_state import BLOCK, Storage, tensors_of, widened
from .record import AdaptorRecord, AdaptorRecordV1, tagged, untagged
from .restore import check_fit, check_rule, first_record, private_copy, restored
from .rule_kernel import FusedRule, storage_for


class ParamState:
    """The state of one parameter, fitted to its group, shape, dtype and backend.

    `state` is what the rule's `step` takes. `master` is the float32 copy of a half-precision
    parameter. A fused kernel updates both in place, so nobody else may hold their memory.
    """

    def __init__(
        self,
        id: ParamId,
        group: ResolvedGroup,
        path: str,
        value: Tensor,
        record: Any,
        storage: Storage,
    ) -> None:
        self.id, self.group, self.path, self.storage = id, group, path, storage
        self.shape, self.dtype, self.backend = value.shape, value.dtype, value.backend
        working, master = dtypes.working(value.dtype), None
        if working != value.dtype:
            source = value if record is None or record.master is None else record.master
            master = private_copy(source, value.backend, working)
        state: Any = None if record is None else restored(record, group, value)
        if group.is_elementwise:
            state = self._completed(state or {})
        self.hold(None if state is None else tagged(state, group.sides), master)

    def _completed(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Every counter and buffer of an element-wise rule, in the form of the `storage`."""
        state = {name: saved.get(name, first) for name, first in self.group.counters.items()}
        if saved and "time" not in saved:  # some of Burn's records have no count
            state["time"] = 1
        working = dtypes.working(self.dtype)
        for name in self.group.state_names:
            if name in saved:
                buffer = self.storage.kept(name, saved[name], working, state["time"])
            else:
                buffer = self.storage.zeros(name, self.shape, self.backend, working)
            state[name] = buffer if buffer is saved.get(name) else _copied(buffer)
        return state

    def hold(self, state: Any, master: Tensor | None) -> None:
        self.state, self.master = state, master
        # What a kernel needs: the dict with the step count, and the tensors in order.
        self.fields = untagged(state)[0]
        names = () if state is None else self.group.state_names
        self.buffers = [x for name in names for x in tensors_of(self.fields[name])]
        self.buffers += [] if master is None else [master]
        # The kernel for gradients of this type and dtype, or None if the rule has none.
        self.fused: FusedRule | None = None
        self.grad_type: type | None = None
        self.grad_dtype: DType | None = None
        # The last step's result, with and without its decorators. It is known to fit.
        self.last_tensor: Tensor | None = None
        self.last_value: Any = None

    def fits(self, group: ResolvedGroup, value: Gradient, storage: Storage) -> bool:
        own = self.group, self.shape, self.dtype, self.backend, self.storage
        return own == (group, value.shape, value.dtype, value.backend, storage)

    def widened(self, state: Any) -> Any:
        """A state of this parameter as the rule takes it, in containers of its own."""
        if not self.storage.small:
            return trees.copied(state)
        working, fields = dtypes.working(self.dtype), untagged(state)[0]
        return tagged({name: widened(x, working) for name, x in fields.items()}, self.group.sides)

    def narrowed(self, state: Any) -> Any:
        """The inverse of `widened`."""
        if not self.storage.small:
            return state
        working, fields = dtypes.working(self.dtype), untagged(state)[0]
        kept = {k: self.storage.kept(k, x, working, fields["time"]) for k, x in fields.items()}
        return tagged(kept, self.group.sides)

    def to_record(self, copy: bool = True) -> AdaptorRecord | None:
        state, master, rule = self.state, self.master, self.group.inner
        if self.group.is_elementwise:
            state = None if rule._is_stateless else state
            state, master = _copied((state, master)) if copy else (state, master)
        if state is None and master is None:
            return None
        state = tagged(None, self.group.sides) if state is None else state
        name = self.group.rule_name
        return AdaptorRecordV1(state, len(self.shape), name, self.path, self.shape, master)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(
            ("fields", "buffers", "fused", "last_tensor", "last_value")
        )

    def __setstate__(self, fields: dict[str, Any]) -> None:
        # `deepcopy` shares tensors, and two optimizers must not write to the same buffers.
        vars(self).update(fields)
        self.hold(*_copied((self.state, self.master)))


def _copied(state: Any) -> Any:
    return map_tensors(
        lambda x: private_copy(x, x.backend, x.dtype) if isinstance(x, Tensor) else x.copy(), state
    )


class OptimizerState:
    """The `live` states, and loaded records that are `waiting` for a step with their parameter."""

    def __init__(self, waiting: Mapping[ParamId, AdaptorRecord] | None = None) -> None:
        self.live: dict[ParamId, ParamState] = {}
        self.waiting = dict(waiting or {})

    def fitted(
        self, id: ParamId, group: ResolvedGroup, path: str, value: Any, storage: Storage
    ) -> ParamState:
        """A new state for `value`, from whatever `id` has now. Nothing changes until `adopt`."""
        record = self.live[id].to_record(copy=False) if id in self.live else self.waiting.get(id)
        if record is not None:
            check_fit(record, group, path, value, is_saved=id not in self.live)
        record = record or first_record(group, path, value)
        return ParamState(id, group, path, value, record, storage)

    def whole(self, state: ParamState) -> Any:
        """The rule's state as it takes it, without tags. It is not a copy."""
        return untagged(state.widened(state.state))[0]

    def adopt(
        self, new: dict[ParamId, ParamState], groups: Groups, transaction: Transaction
    ) -> None:
        if self.waiting:
            self._check_ids_match(new, groups)
        transaction.add(self.live.update, new)
        transaction.extend((self.waiting.pop, id) for id in new if id in self.waiting)

    def follow(self, groups: Groups, transaction: Transaction) -> None:
        """Prepare for another module than the last step's. Records name its paths."""
        for id, state in self.live.items():
            state.last_tensor = state.last_value = None
            if id in groups.paths and state.path != groups.paths[id][0]:
                transaction.add(setattr, state, "path", groups.paths[id][0])

    def _check_ids_match(self, new: dict[ParamId, ParamState], groups: Groups) -> None:
        """Raise if loaded state seems meant for parameters that are about to start without any."""
        unstarted = {
            x.path for id, x in new.items() if id not in self.waiting and id not in self.live
        }
        orphans = [record for id, record in self.waiting.items() if id not in groups.by_id]
        none_fits = not self.live and len(orphans) == len(self.waiting)
        if unstarted and any(none_fits or x.path is None or x.path in unstarted for x in orphans):
            raise RecorderError(
                "step: the loaded optimizer state is for other ids than those of "
                f"{abridged(sorted(unstarted))}. Load the model from the same run, or match by "
                "path with load_record(record, model)"
            )

    def records(self, is_split: bool = False) -> dict[ParamId, AdaptorRecord]:
        live = {id: state.to_record() for id, state in self.live.items()}
        return self.waiting | {id: record for id, record in live.items() if record is not None}

    @staticmethod
    def unplaced(records: Mapping[ParamId, AdaptorRecord], groups: Groups) -> OptimizerState:
        """The state of records whose module is not known yet. Each must suit some group's rule."""
        for id, record in records.items():
            problems = []
            for group in groups.resolved:
                try:
                    check_rule(record, group, record.path or str(id))
                except RecorderError as problem:
                    problems.append(problem)
            if len(problems) == len(groups.resolved):
                raise problems[-1]
        return OptimizerState({id: read_whole(record) for id, record in records.items()})

    def with_placed(
        self, records: Mapping[ParamId, AdaptorRecord], groups: Groups, module: Module
    ) -> Self:
        """This new state, filled with each record on its parameter, found by id or else by path."""
        by_id = {param.id: param for _, param in module.named_params()}
        by_path = {path: param for id, param in by_id.items() for path in groups.paths[id]}
        for id, record in records.items():
            param = by_id.get(id, by_path.get(record.path or ""))
            if param is not None and id not in by_id and param.id in records:
                self.waiting[id] = read_whole(record)  # of a replaced layer, or of another module
                continue
            if param is None or param.id in self.live:
                raise RecorderError(
                    f"the optimizer's record has state for {record.path or id}, but the module has "
                    "no parameter left with that id or path; to match by id alone, give no module"
                )
            group, value = groups.by_id[param.id], held_by(param)
            storage = storage_for(group, value, by_rows=_has_blocks_in_rows(record))
            self.waiting[param.id] = record
            self.live[param.id] = self.fitted(
                param.id, group, groups.paths[param.id][0], value, storage
            )
            del self.waiting[param.id]
        return self


def _has_blocks_in_rows(record: AdaptorRecord) -> bool:
    blocks = [x.get("block") for x in trees.nodes(record.state) if isinstance(x, dict)]
    return any(type(block) is int and block != BLOCK for block in blocks)
