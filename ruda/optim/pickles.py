"""Opens what version 0.1.0 pickled. A pickle names the file of each class, and those have moved."""

import sys
import types
from typing import Any

from .options.groups import Groups, StepOptions
from .simple.record import AdaptorRecordV1, tagged
from .simple.state import OptimizerState
from .simple.strategy import Strategy

_OLD_FILES = (
    "accumulator adaptor average choice clipping gradients gradients_record groups lbfgs records "
    "report scaling schedules slots store tensor_rules"
)


class _Removed:
    """Takes the fields of a private class that is gone."""


def register_old_files(exported: dict[str, Any]) -> None:
    names = exported | dict.fromkeys(("Slot", "Store", "Treatment"), _Removed)
    vars(sys.modules["ruda.optim.rules"]).update(exported)
    for file in _OLD_FILES.split():
        module = sys.modules[f"ruda.optim.{file}"] = types.ModuleType(f"ruda.optim.{file}")
        vars(module).update(names)


def upgraded(old: dict[str, Any]) -> dict[str, Any]:
    """The fields of a pickled `OptimizerAdaptor`, in today's form."""
    if "_store" not in old:
        return old
    records = old["_store"].waiting
    for id, slot in old["_store"].slots.items():
        rule, sides = slot.treatment.rule, slot.treatment.sides
        state = None if slot.treatment.is_elementwise and rule._is_stateless else slot.state
        if state is not None or slot.master is not None:
            about = len(slot.shape), type(rule).__name__, slot.path, slot.shape
            records[id] = AdaptorRecordV1(tagged(state, sides), *about, slot.master)
    groups = Groups(
        old["_groups"], old["_optim"], old["_clipping"], StepOptions(bool(old["_scaler"]))
    )
    gone = (
        "_store",
        "_treatments",
        "_assigned",
        "_members",
        "_needs_norms",
        "_routine",
        "_is_sharded",
    )
    return {name: old[name] for name in old if name not in gone} | {
        "_param_groups": old["_groups"],
        "_groups": groups.with_members(old["_members"]),
        "_states": OptimizerState(records),
        "_strategy": Strategy(),
        "_last_module": None,
        "_donates": False,
        "_sharding": int(bool(old["_is_sharded"])),
    }
