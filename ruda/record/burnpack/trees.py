"""Module and optimizer trees to and from the names in a burnpack file."""

import json
import re
from collections import defaultdict
from typing import Any

import numpy as np

from ruda.record.arrays import Array, StoredArray
from ruda.record.burn import values
from ruda.record.burn.params import Identified, params_by_path, tree_of_params
from ruda.record.burn.states import RANKS, entry_of, states_by_id
from ruda.record.burnpack.container import Pack, printed_id
from ruda.record.errors import RecorderError, attempting, brief, expect, warn
from ruda.record.modules import kind_of, settings_of
from ruda.record.safetensors.reader import parse_json

_RANK = "__rank"
# The id of a parameter in decimal, and then its rank, or a group and a field of its state.
_STATE_NAME = re.compile(rf"(0|[1-9][0-9]{{0,19}})\.(?:{_RANK}|\w+\.(\w+))")
# Burn numbers these differently in a `norm_first` layer, so their state is found by id alone.
_TRANSFORMER_NORM = re.compile(r"(^|\.)norm_[123]\.")

_Field = Array | int | float


def pack_of(tree: Any) -> Pack[StoredArray]:
    """The content of a file for a prepared tree."""
    match kind_of(tree):
        case "module":
            pack = Pack(params_by_path(tree))
            if settings := settings_of(tree["params"]):
                pack.metadata["ruda"] = json.dumps({"settings": settings})
            return pack
        case "optimizer":
            return _pack_optimizer(tree)
    raise RecorderError("Burn's format holds a module or an optimizer; use MsgpackRecorder")


def _pack_optimizer(tree: dict[str, Any]) -> Pack[StoredArray]:
    pack: Pack[StoredArray] = Pack()
    for param_id, state in states_by_id(tree).items():
        number = values.id_number(param_id)
        pack.scalars[f"{number}.{_RANK}"] = state.rank
        if state.path is not None:
            pack.metadata[str(number)] = state.path
        for group, fields in state.groups.items():
            for name, value in (fields or {}).items():
                if isinstance(value, StoredArray):
                    pack.tensors[f"{number}.{group}.{name}"] = Identified(param_id, value)
                elif value is not None:
                    pack.scalars[f"{number}.{group}.{name}"] = value
    if not pack.scalars:  # before its first step, nothing else tells it from an empty module
        pack.metadata["ruda"] = json.dumps({"kind": "optimizer"})
    return pack


def tree_of(pack: Pack[Array]) -> dict[str, Any]:
    """The module tree or optimizer tree of a file's content."""
    ours = parse_json(pack.metadata.get("ruda", "{}"), "ruda's metadata")
    if kind_of(ours) == "optimizer" or any(name.endswith(f".{_RANK}") for name in pack.scalars):
        return _read_optimizer(pack)
    if pack.scalars and not pack.tensors:
        raise RecorderError(
            f"it has only the scalars {brief(list(pack.scalars))}, as a scheduler does; "
            "only the records of modules and optimizers can be read"
        )
    if pack.scalars:
        warn(
            f"a module has no place for the file's scalars {brief(pack.scalars)}; they are skipped"
        )
    return tree_of_params(pack.tensors.items(), ours)


def _read_optimizer(pack: Pack[Array]) -> dict[str, Any]:
    fields_by_number: dict[str, dict[str, _Field]] = defaultdict(dict)
    tensors = [(name, tensor.value) for name, tensor in pack.tensors.items()]
    entries: list[tuple[str, _Field]] = [*pack.scalars.items(), *tensors]
    for name, value in entries:
        found = _STATE_NAME.fullmatch(name)
        if found is None:
            raise RecorderError(
                f"it is an optimizer's record, but {brief(name)} is not a field of any rule that "
                "ruda can read from Burn's files"
            )
        fields, field = fields_by_number[found[1]], found[2] or _RANK
        if field in fields:
            raise RecorderError(f"{brief(name)} repeats another field of its state")
        fields[field] = value
    states = {}
    for number, fields in fields_by_number.items():
        path = pack.metadata.get(number)
        with attempting(f"read the state of {brief(path or number)}"):
            rank = expect(fields.pop(_RANK, None), int, "its rank")
            if rank not in RANKS:
                raise RecorderError(f"Burn has no state of rank {rank}")
            path = None if _TRANSFORMER_NORM.search(path or "") else path
            states[printed_id(int(number))] = entry_of(rank, path, fields, _as_array)
    return {"kind": "optimizer", "states": states}


def _as_array(value: _Field) -> Array:
    if not isinstance(value, np.ndarray):
        raise RecorderError(f"{brief(value)} is not a tensor")
    return value
