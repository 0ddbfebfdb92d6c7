"""An optimizer's states as both of Burn's formats hold them: fields in groups, by the rule."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ruda.record.arrays import Array, StoredArray
from ruda.record.errors import RecorderError, attempting, brief, expect
from ruda.record.modules import check_id

# For each rule, Burn's groups and their fields.
_Groups = dict[str, tuple[str, ...]]
_MOMENTUM: _Groups = {"momentum": ("velocity",)}
_ADAM: _Groups = {"momentum": ("time", "moment_1", "moment_2", "max_moment_2")}
_RULES: dict[str, _Groups] = {
    "Sgd": _MOMENTUM,
    "Muon": _MOMENTUM,
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "AdaGrad": {"lr_decay": ("time", "sum")},
    "RmsProp": {
        "square_avg": ("square_avg",),
        "centered": ("grad_avg", "avg"),
        "momentum": ("buf",),
    },
    "Adan": {"momentum": ("time", "exp_avg", "exp_avg_sq", "exp_avg_diff", "neg_pre_grad")},
}
_OPTIONAL = {"velocity", "max_moment_2", "grad_avg", "avg", "buf"}
# The rule, path and shape only describe the state, so Burn's files can do without them.
_ENTRY_KEYS = {"version", "rank", "rule", "path", "shape", "state"}
_OPTIONS_WITH_STATE = {"loss_scaler", "average", "schedules"}
RANKS = range(9)

Field = TypeVar("Field")


class State(NamedTuple):
    """One parameter's state. A group or a field that the rule's settings leave unused is None."""

    rank: int
    path: str | None
    groups: dict[str, dict[str, StoredArray | int | None] | None]


def states_by_id(tree: dict[str, Any]) -> dict[str, State]:
    """The states of a prepared optimizer tree."""
    _refuse(tree.keys() & _OPTIONS_WITH_STATE)
    states = {}
    for param_id, entry in expect(tree.get("states"), dict, "the states of an optimizer").items():
        with attempting(f"write the state of {brief(param_id)}"):
            check_id(param_id)
            states[param_id] = _state_of(expect(entry, dict, "an entry"))
    return states


def entry_of(
    rank: int, path: str | None, fields: Mapping[str, Field], to_array: Callable[[Field], Array]
) -> dict[str, Any]:
    """The entry of an optimizer tree for the fields of all groups of one state."""
    state = {
        name: _check_time(value) if name == "time" else to_array(value)
        for name, value in fields.items()
        if name != "avg"  # which Burn works out afresh in every step
    }
    _groups_for(state, None)
    return {"version": 1, "rank": rank, "rule": None, "path": path, "state": state}


def _refuse(keys: set[str]) -> None:
    if keys:
        raise RecorderError(f"Burn has no place for {brief(sorted(keys))}; use MsgpackRecorder")


def _state_of(entry: dict[str, Any]) -> State:
    _refuse(entry.keys() - _ENTRY_KEYS)
    version = expect(entry.get("version"), int, "its version")
    rank = expect(entry.get("rank"), int, "its rank")
    if version != 1 or rank not in RANKS:
        raise RecorderError(
            f"Burn has no version {brief(version)} of Rank{brief(rank)}; use MsgpackRecorder"
        )
    path = None if entry.get("path") is None else expect(entry["path"], str, "its path")
    state = dict(expect(entry.get("state"), dict, "its state"))
    layout = _groups_for(state, entry.get("rule"))
    for name, value in state.items():
        if name == "time":
            _check_time(value)
        elif isinstance(value, dict) and "codes" in value:
            raise RecorderError(
                f'Burn has no state_dtype="int8", as {name} has; use MsgpackRecorder'
            )
        elif type(value) is not StoredArray:
            raise RecorderError(f"{name} must be an array, but is {brief(value)}")
    if "square_avg" in state:
        state["avg"] = _centered_average(state["square_avg"], state.get("grad_avg"))
    groups = {
        group: {name: state.get(name) for name in names} if state.keys() & names else None
        for group, names in layout.items()
    }
    return State(rank, path, groups)


def _groups_for(state: dict[str, Any], rule: Any) -> _Groups:
    """The groups of the named rule or, without a name, of the first rule that fits the state."""
    if rule is not None and expect(rule, str, "its rule") not in _RULES:
        raise RecorderError(f"Burn has no rule {brief(rule)}; use MsgpackRecorder")
    for groups in _RULES.values() if rule is None else [_RULES[rule]]:
        names = {name for group in groups.values() for name in group}
        # ruda counts the steps of every rule, also of those that make no use of the count.
        if names - _OPTIONAL <= state.keys() <= names | {"time"}:
            return groups
    raise RecorderError(
        f"the fields {sorted(state)!r:.200} are not those of Burn's {rule or ', '.join(_RULES)}; "
        "only MsgpackRecorder keeps other state"
    )


def _centered_average(square: StoredArray, mean: StoredArray | None) -> StoredArray:
    if mean is None:
        return square
    if mean.array.shape != square.array.shape:
        raise RecorderError("grad_avg and square_avg must have the same shape")
    return StoredArray(np.asarray(square.array - mean.array**2), square.dtype, square.path)


def _check_time(time: Any) -> int:
    if not 0 <= expect(time, int, "time") < 2**64:
        raise RecorderError(f"time must be a count of steps, but is {brief(time)}")
    return int(time)
