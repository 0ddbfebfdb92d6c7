"""What a plain tree may hold, and how a record becomes one."""

import os
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from ruda.record.arrays import DTYPE_NAMES, StoredArray, dtype_named
from ruda.record.errors import RecorderError, attempting, brief
from ruda.record.split import SplitArray

Precision = Literal["full", "half", "bfloat16", "double"]

MAX_DEPTH = 100
SCALARS = (type(None), bool, int, float, str, bytes)
_CONVERSIONS: dict[str, dict[str, str]] = {
    "full": {},
    # bfloat16 is already half the size, and float16 would only cut its range.
    "half": {"float32": "float16", "float64": "float16"},
    "bfloat16": {"float16": "bfloat16", "float32": "bfloat16", "float64": "bfloat16"},
    "double": {"float16": "float64", "bfloat16": "float64", "float32": "float64"},
}


PRECISIONS = tuple(_CONVERSIONS)
_READERS = {
    "module": "; weights load with model.load_file(path)",
    "training": "; a checkpoint loads with TrainingRecord.load_file(path).restore(model, ...)",
}


def prepare(
    record: object, precision: Precision, layout: str | None = None, is_split: bool = False
) -> Any:
    """Check a record and return its plain tree, with a `StoredArray` for each array.

    With a `layout`, an object's `to_foreign_tree` is preferred to its `to_tree`. A `SplitArray` is
    read whole, unless the record `is_split`.
    """

    def walk(node: Any, path: str, depth: int, in_params: bool) -> Any:
        kind = type(node)
        if depth > MAX_DEPTH:
            raise RecorderError(
                f"{brief(path)} is nested more than {MAX_DEPTH} deep; does it contain itself?"
            )
        if kind in SCALARS:
            return node
        if kind is SplitArray:
            return node if is_split else walk(np.asarray(node), path, depth, in_params)
        if kind in (np.ndarray, np.memmap) or isinstance(node, np.generic):
            name = node.dtype.name
            if name not in DTYPE_NAMES:
                raise RecorderError(
                    f"{brief(path)} has dtype {node.dtype}; "
                    f"convert it to one of {', '.join(DTYPE_NAMES)}"
                )
            if isinstance(node, np.generic):
                return node
            with attempting(f"store {brief(path)}"):
                dtype = dtype_named(_CONVERSIONS[precision].get(name, name) if in_params else name)
            return StoredArray(np.asarray(node), dtype, path)
        if kind in (list, tuple):
            return kind(
                walk(item, f"{path}.{index}", depth + 1, in_params)
                for index, item in enumerate(node)
            )
        if kind in (dict, OrderedDict):
            is_module = type(node.get("kind")) is str and node["kind"] == "module"
            for key in node:
                if type(key) is not str:
                    raise RecorderError(
                        f"{brief(path)} has the key {brief(key)}; keys must be of type str"
                    )
            return {
                key: walk(
                    item, f"{path}.{key}", depth + 1, key == "params" if is_module else in_params
                )
                for key, item in node.items()
            }
        if layout is not None and hasattr(kind, "to_foreign_tree"):
            return walk(node.to_foreign_tree(layout), path, depth + 1, in_params)
        if hasattr(kind, "to_tree"):
            return walk(node.to_tree(), path, depth + 1, in_params)
        raise RecorderError(
            f"{brief(path)} is a {kind.__name__}, which is not plain data; convert it to dicts, "
            "lists, numbers, strings and NumPy arrays, or give it a to_tree() method"
        )

    return walk(record, "record", 0, False)


def tree_of(record: Any, kind: str) -> Mapping[str, Any]:
    """A record or its plain tree, as a tree of the given kind."""
    tree = record.to_tree() if hasattr(record, "to_tree") else record
    found = tree.get("kind") if isinstance(tree, Mapping) else None
    if not isinstance(found, str) or found != kind:
        what = f"one of kind {found!r}" if isinstance(found, str) else type(record).__name__
        remedy = _READERS.get(found, "") if isinstance(found, str) else ""
        if isinstance(record, str | os.PathLike):
            remedy = "; read the file first, with ruda.record.load_any(path)"
        raise RecorderError(f"expected a record of kind {kind!r}, got {what}{remedy}")
    result: Mapping[str, Any] = tree
    return result


def field_of(tree: Any, name: str, *kinds: type | None) -> Any:
    """`tree[name]`, checked to be of one of the types. None among them allows it to be absent."""
    value = tree.get(name) if isinstance(tree, Mapping) else None
    if not any(value is None if kind is None else isinstance(value, kind) for kind in kinds):
        raise RecorderError(f"the record's {name!r} is missing or is a {type(value).__name__}")
    return value
