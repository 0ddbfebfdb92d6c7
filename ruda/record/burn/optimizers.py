"""Optimizer trees to and from Burn's nested states."""

import re
from typing import Any

import numpy as np

from ruda.record.arrays import StoredArray
from ruda.record.burn import values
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
_RANKS = {f"Rank{rank}": rank for rank in range(9)}


def is_optimizer(item: Any) -> bool:
    """Whether Burn's item maps ids to versioned states."""

    def only_entry(node: Any, pattern: str) -> Any:
        matches = type(node) is dict and len(node) == 1 and re.fullmatch(pattern, *node)
        return next(iter(node.values())) if matches else None

    return type(item) is dict and all(
        only_entry(only_entry(entry, r"V\d+"), r"Rank\d+") is not None for entry in item.values()
    )


def read_optimizer(item: dict[str, Any], metadata: dict[str, Any]) -> dict[str, Any]:
    """The optimizer tree of an item that `is_optimizer` accepts."""
    states = {}
    for text, entry in item.items():
        with attempting(f"read the state of {brief(text)}"):
            ((version, ranked),) = entry.items()
            ((rank, groups),) = ranked.items()
            if version != "V1" or rank not in _RANKS:
                raise RecorderError(f"Burn 0.13 to 0.21 have no {brief(version)}, {brief(rank)}")
            param_id = values.read_id(text)
            if param_id in states:
                raise RecorderError("another state has the same id")
            state = _read_state(groups, metadata)
        states[param_id] = {
            "version": 1,
            "rank": _RANKS[rank],
            "rule": None,
            "path": None,
            "state": state,
        }
    return {"kind": "optimizer", "states": states}


def _read_state(groups: Any, metadata: dict[str, Any]) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for group, fields in expect(groups, dict, "a state").items():
        for name, value in expect({} if fields is None else fields, dict, brief(group)).items():
            if name == "time":
                state[name] = _check_time(value)
            # Burn works `avg` out afresh in every step.
            elif value is not None and name != "avg":
                state[name] = values.read_tensor(value, metadata)
    _groups_for(state, None)
    return state


def write_optimizer(tree: dict[str, Any]) -> dict[str, Any]:
    """Burn's item for a prepared optimizer tree."""
    _refuse(tree.keys() & _OPTIONS_WITH_STATE)
    item = {}
    for param_id, entry in expect(tree.get("states"), dict, "the states of an optimizer").items():
        with attempting(f"write the state of {brief(param_id)}"):
            check_id(param_id)
            item[param_id] = _write_entry(expect(entry, dict, "an entry"))
    return item


def _refuse(keys: set[str]) -> None:
    if keys:
        raise RecorderError(f"Burn has no place for {brief(sorted(keys))}; use MsgpackRecorder")


def _write_entry(entry: dict[str, Any]) -> dict[str, Any]:
    _refuse(entry.keys() - _ENTRY_KEYS)
    version, rank = expect(entry.get("version"), int, "its version"), f"Rank{entry.get('rank')}"
    if version != 1 or rank not in _RANKS:
        raise RecorderError(f"Burn has no version {version} of {rank}; use MsgpackRecorder")
    state = dict(expect(entry.get("state"), dict, "its state"))
    layout = _groups_for(state, entry.get("rule"))
    for name, value in state.items():
        if name == "time":
            _check_time(value)
        elif type(value) is not StoredArray:
            raise RecorderError(f"{name} must be an array, but is {brief(value)}")
    if "square_avg" in state:
        state["avg"] = _centered_average(state["square_avg"], state.get("grad_avg"))
    fields = {
        name: value if name == "time" else values.write_tensor(value)
        for name, value in state.items()
    }
    groups = {
        group: {name: fields.get(name) for name in names} if fields.keys() & names else None
        for group, names in layout.items()
    }
    return {"V1": {rank: groups}}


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
