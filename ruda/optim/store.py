"""All the per-parameter state of an optimizer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..module import ParamId
from ..module.param import on_base
from ..module.records import abridged
from ..module.walker import Layout
from ..record import RecorderError
from ..tensor import Tensor
from .groups import Treatment
from .records import AdaptorRecord, OptimizerRecord
from .slots import Slot, check_fit, check_rule


class Store:
    """Live `slots`, and loaded records that are `waiting` for a step to show their parameter."""

    def __init__(self) -> None:
        self.slots: dict[ParamId, Slot] = {}
        self.waiting: dict[ParamId, AdaptorRecord] = {}

    def fitted(self, id: ParamId, treatment: Treatment, path: str, value: Tensor) -> Slot:
        """A new slot for `value` with whatever state `id` has. The store does not change."""
        record = self.slots[id].to_record(copy=False) if id in self.slots else self.waiting.get(id)
        if record is not None:
            check_fit(record, treatment, path, value, is_saved=id not in self.slots)
        return Slot(treatment, path, value, record)

    def adopt(self, slots: dict[ParamId, Slot]) -> None:
        self.slots |= slots
        for id in slots:
            self.waiting.pop(id, None)

    def follow(self, layout: Layout, leaves: Sequence[Any]) -> None:
        """Note where each parameter now stands, since a record may be matched by path."""
        for at in layout.params:
            if slot := self.slots.get(leaves[at].id):
                slot.path = layout.path(at)

    def check_not_cold(self, new: dict[ParamId, Slot], ids: set[ParamId]) -> None:
        """Raise if loaded state seems meant for parameters that are about to start without any."""
        cold = {
            slot.path for id, slot in new.items() if id not in self.waiting and id not in self.slots
        }
        orphans = [record for id, record in self.waiting.items() if id not in ids]
        none_fits = not self.slots and len(orphans) == len(self.waiting)
        if (
            cold
            and orphans
            and (none_fits or any(x.path is None or x.path in cold for x in orphans))
        ):
            raise RecorderError(
                "step: the loaded optimizer state is for other ids than those of "
                f"{abridged(sorted(cold))}. Load the model from the same run, or match by path "
                "with load_record(record, model)"
            )

    def records(self) -> dict[ParamId, AdaptorRecord]:
        live = {id: slot.to_record() for id, slot in self.slots.items()}
        return self.waiting | {id: record for id, record in live.items() if record is not None}

    @staticmethod
    def unplaced(record: OptimizerRecord, treatments: Sequence[Treatment]) -> Store:
        """A store for a record whose module is not known yet. Each state must suit some rule."""
        for id, entry in record.items():
            problems = []
            for treatment in treatments:
                try:
                    check_rule(entry, treatment, entry.path or str(id))
                except RecorderError as problem:
                    problems.append(problem)
            if len(problems) == len(treatments):
                raise problems[-1]
        store = Store()
        store.waiting = dict(record)
        return store

    @staticmethod
    def placed(
        record: OptimizerRecord,
        layout: Layout,
        leaves: Sequence[Any],
        treatments: Sequence[Treatment],
    ) -> Store:
        """A store with each state on its parameter, found by id or else by path."""
        by_id = {leaves[at].id: at for at in layout.params}
        by_path = {path: at for at in layout.params for path in layout.places[at]}
        treatment_at, store = dict(zip(layout.params, treatments)), Store()
        for id, entry in record.items():
            at = by_id.get(id, by_path.get(entry.path or ""))
            if at is not None and id not in by_id and leaves[at].id in record:
                store.waiting[id] = entry  # of a replaced layer, or of another module
                continue
            if at is None or leaves[at].id in store.slots:
                raise RecorderError(
                    f"the optimizer's record has state for {entry.path or id}, but the module has "
                    "no parameter left with that id or path; to match by id alone, give no module"
                )
            path, value = layout.path(at), on_base(leaves[at].value)
            check_fit(entry, treatment_at[at], path, value, is_saved=True)
            store.slots[leaves[at].id] = Slot(treatment_at[at], path, value, entry)
        return store
