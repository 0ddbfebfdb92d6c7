"""The state that an optimizer keeps for each parameter: Burn's `records`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...module import Module, ParamId
from ...module.records import abridged
from ...record import RecorderError
from ...tensor import Tensor, dtypes
from ...tensor.decorator import on_base
from ...tensor.dtypes import DType
from ...transaction import Transaction
from ..base import map_tensors
from ..options.groups import Groups, ResolvedGroup
from .record import AdaptorRecord, AdaptorRecordV1, tagged, untagged
from .restore import check_fit, check_rule, private_copy, restored
from .rule_kernel import FusedRule


class ParamState:
    """The state of one parameter, fitted to its group, shape, dtype and backend.

    `state` is what the rule's `step` takes. `master` is the float32 copy of a half-precision
    parameter. A fused kernel updates both in place, so nobody else may hold their memory.
    """

    def __init__(
        self, id: ParamId, group: ResolvedGroup, path: str, value: Tensor, record: Any
    ) -> None:
        self.id, self.group, self.path = id, group, path
        self.shape, self.dtype, self.backend = value.shape, value.dtype, value.backend
        working, master = dtypes.working(value.dtype), None
        if working != value.dtype:
            source = value if record is None or record.master is None else record.master
            master = private_copy(source, value.backend, working)
        state: Any = None if record is None else restored(record, group, value)
        if group.is_elementwise and not state:
            zeros = Tensor.zeros(value.shape, value.backend, working) if group.state_names else None
            state = _copied({"time": 0, **dict.fromkeys(group.state_names, zeros)})
        elif group.is_elementwise:
            state = {"time": 1} | state  # some of Burn's records have no count
        self.hold(None if state is None else tagged(state, group.sides), master)

    def hold(self, state: Any, master: Tensor | None) -> None:
        self.state, self.master = state, master
        # What a kernel needs: the dict with the step count, and the tensors in order.
        self.fields = untagged(state)[0]
        names = () if state is None else self.group.state_names
        self.buffers = [self.fields[name] for name in names] + ([] if master is None else [master])
        # The kernel for gradients of `grad_dtype`, or None if the rule has none.
        self.fused: FusedRule | None = None
        self.grad_dtype: DType | None = None
        # The last step's result, with and without its decorators. It is known to fit.
        self.last_tensor: Tensor | None = None
        self.last_value: Any = None

    def fits(self, group: ResolvedGroup, value: Tensor) -> bool:
        own = self.group, self.shape, self.dtype, self.backend
        return own == (group, value.shape, value.dtype, value.backend)

    def to_record(self, copy: bool = True) -> AdaptorRecord | None:
        state, master, rule = self.state, self.master, self.group.inner
        if self.group.is_elementwise:
            state = None if rule._is_stateless else state
            state, master = _copied((state, master)) if copy else (state, master)
        if state is None and master is None:
            return None
        state = tagged(None, self.group.sides) if state is None else state
        name = type(rule).__name__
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

    def fitted(self, id: ParamId, group: ResolvedGroup, path: str, value: Tensor) -> ParamState:
        """A new state for `value`, from whatever `id` has now. Nothing changes until `adopt`."""
        record = self.live[id].to_record(copy=False) if id in self.live else self.waiting.get(id)
        if record is not None:
            check_fit(record, group, path, value, is_saved=id not in self.live)
        return ParamState(id, group, path, value, record)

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

    def records(self) -> dict[ParamId, AdaptorRecord]:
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
        return OptimizerState(records)

    @staticmethod
    def placed(
        records: Mapping[ParamId, AdaptorRecord], groups: Groups, module: Module
    ) -> OptimizerState:
        """The state with each record on its parameter, found by id or else by path."""
        by_id = {param.id: param for _, param in module.named_params()}
        by_path = {path: param for id, param in by_id.items() for path in groups.paths[id]}
        states = OptimizerState()
        for id, record in records.items():
            param = by_id.get(id, by_path.get(record.path or ""))
            if param is not None and id not in by_id and param.id in records:
                states.waiting[id] = record  # of a replaced layer, or of another module
                continue
            if param is None or param.id in states.live:
                raise RecorderError(
                    f"the optimizer's record has state for {record.path or id}, but the module has "
                    "no parameter left with that id or path; to match by id alone, give no module"
                )
            place = groups.by_id[param.id], groups.paths[param.id][0], on_base(param.value)
            check_fit(record, *place, is_saved=True)
            states.live[param.id] = ParamState(param.id, *place, record)
        return states
