"""Optimizer trees to and from Burn's nested states."""

import functools
import re
from typing import Any

from ruda.record.arrays import StoredArray
from ruda.record.burn import values
from ruda.record.burn.states import RANKS, State, entry_of, states_by_id
from ruda.record.errors import RecorderError, attempting, brief, expect

_RANKS = {f"Rank{rank}": rank for rank in RANKS}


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
    read_tensor = functools.partial(values.read_tensor, metadata=metadata)
    for text, entry in item.items():
        with attempting(f"read the state of {brief(text)}"):
            ((version, ranked),) = entry.items()
            ((rank, groups),) = ranked.items()
            if version != "V1" or rank not in _RANKS:
                raise RecorderError(f"Burn 0.13 to 0.21 have no {brief(version)}, {brief(rank)}")
            param_id = values.read_id(text)
            if param_id in states:
                raise RecorderError("another state has the same id")
            states[param_id] = entry_of(_RANKS[rank], None, _fields(groups), read_tensor)
    return {"kind": "optimizer", "states": states}


def _fields(groups: Any) -> dict[str, Any]:
    """The fields of all groups that are not nil."""
    return {
        name: value
        for group, fields in expect(groups, dict, "a state").items()
        for name, value in expect({} if fields is None else fields, dict, brief(group)).items()
        if value is not None
    }


def write_optimizer(tree: dict[str, Any]) -> dict[str, Any]:
    """Burn's item for a prepared optimizer tree."""
    return {param_id: _write_state(state) for param_id, state in states_by_id(tree).items()}


def _write_state(state: State) -> dict[str, Any]:
    def write(value: StoredArray | int | None) -> object:
        return values.write_tensor(value) if isinstance(value, StoredArray) else value

    groups = {
        group: None if fields is None else {name: write(value) for name, value in fields.items()}
        for group, fields in state.groups.items()
    }
    return {"V1": {f"Rank{state.rank}": groups}}
