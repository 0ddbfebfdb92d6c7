"""Samples into a batch, and walks over the fields of a batch."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import trees
from ..record.arrays import DTYPE_NAMES
from ..tensor import Tensor
from ..tensor.protocol import Array

Collate = Callable[[list[Any]], Any]
Path = tuple[Any, ...]  # the keys that lead to a field of a sample

_PAD = "give the loader a collate function that pads them, such as pad_collate()"


def default_collate(samples: Sequence[Any]) -> Any:
    """Stack samples along a new first axis, as NumPy arrays.

    Tuples and dicts are collated field by field. Numbers, lists of numbers, images and the
    tensors of any framework become arrays. Strings and other objects stay in a list.
    """
    return collate_fields(samples, _stack, into_dataclasses=False)


def _stack(samples: Sequence[Any], path: Path) -> Array | list[Any]:
    try:
        arrays = [np.asarray(sample) for sample in samples]
    except ValueError as error:
        raise ValueError(f"collate: {describe(path)} has rows of unequal length; {_PAD}") from error
    if not all(map(holds_numbers, arrays)):
        return list(samples)
    if len(shapes := sorted({array.shape for array in arrays})) > 1:
        raise ValueError(
            f"collate: {describe(path)} has both the shapes {shapes[0]} and {shapes[-1]}; {_PAD}"
        )
    return np.stack(arrays)


def collate_fields(
    samples: Sequence[Any],
    join: Callable[[Sequence[Any], Path], Any],
    into_dataclasses: bool,
    path: Path = (),
) -> Any:
    """One sample's containers, around what `join` makes of each field of all the samples."""
    if len(samples) == 0:
        raise ValueError("collate: needs at least one sample")
    tables = [fields_of(sample, into_dataclasses) for sample in samples]
    names = [None if table is None else set(table) for table in tables]
    for other in names:
        if other != names[0]:
            found = [sorted(x, key=str) if x else "none" for x in (names[0], other)]
            is_sequence = isinstance(samples[0], tuple | list)
            raise ValueError(
                f"collate: one {describe(path)} has the fields {found[0]}, another {found[1]}"
                + ("; if it is a sequence, make it one array" if is_sequence else "")
            )
    if tables[0] is None:
        return join(samples, path)
    columns = {
        key: collate_fields([x[key] for x in tables if x], join, into_dataclasses, (*path, key))
        for key in tables[0]
    }
    first = samples[0]
    if isinstance(first, Mapping):
        return columns
    if isinstance(first, tuple | list):
        kind = type(first) if hasattr(first, "_fields") else tuple
        return trees.sequence_of(kind, columns.values())
    return _with_attributes(first, columns)


def fields_of(sample: Any, into_dataclasses: bool) -> Mapping[Any, Any] | None:
    """The fields of a sample by key, or None if it is one value."""
    if isinstance(sample, Mapping):
        return sample
    if isinstance(sample, list):
        # `[image, label]` is a pair of fields, while a list of tokens is one value.
        return trees.children(sample) if any(getattr(x, "ndim", 0) for x in sample) else None
    if isinstance(sample, tuple):
        return trees.children(sample)
    return _attributes(sample) if into_dataclasses and _is_dataclass(sample) else None


def _is_dataclass(value: object) -> bool:
    """One that wraps an array is that array."""
    is_container = dataclasses.is_dataclass(value) and trees.children(value) is not None
    return is_container and not hasattr(value, "__array__")


def _attributes(instance: object) -> dict[str, Any]:
    """The fields of a dataclass, and the arrays that its `__post_init__` worked out from them."""
    return (trees.children(instance) or {}) | getattr(instance, "__dict__", {})


def _with_attributes(instance: object, attributes: Mapping[str, Any]) -> object:
    """A copy, made without the constructor, which may check or convert what it is given."""
    result = copy.copy(instance)
    for name, value in attributes.items():
        object.__setattr__(result, name, value)
    return result


def describe(path: Path) -> str:
    return "sample" + "".join(f"[{key!r}]" for key in path)


def holds_numbers(array: Array) -> bool:
    return array.dtype.kind not in "OSU"


def map_columns(function: Callable[[Any], Any], batch: Any) -> Any:
    """The tuples and dicts of `batch`, with `function` applied to everything else in them."""

    def on_leaf(leaf: Any) -> Any:
        return map_columns(function, dict(leaf)) if isinstance(leaf, Mapping) else function(leaf)

    # A list or a dataclass here is a data set or one column of a batch.
    return trees.map_leaves(on_leaf, batch, lambda node: not isinstance(node, tuple | dict))


def map_arrays(function: Callable[[Array], Any], batch: Any) -> Any:
    """The batch with `function` applied to each array of numbers, also in lists and dataclasses."""

    def convert(column: Any) -> Any:
        if isinstance(column, list):
            # Dataclasses in a list are the samples that `default_collate` has left as they are.
            return [x if _is_dataclass(x) else map_arrays(function, x) for x in column]
        if _is_dataclass(column):
            return _map_dataclass(function, column, ())
        if hasattr(column, "__array__") and holds_numbers(array := np.asarray(column)):
            return function(array)
        return column

    return map_columns(convert, batch)


def _map_dataclass(
    function: Callable[[Array], Any], instance: object, ancestors: tuple[int, ...]
) -> object:
    def convert(leaf: object) -> Any:
        if _is_dataclass(leaf):
            return _map_dataclass(function, leaf, (*ancestors, id(instance)))
        return function(np.asarray(leaf)) if _is_plain_array(leaf) else leaf

    if id(instance) in ancestors:  # a way back, as from a node to its parent
        return instance
    attributes = trees.map_leaves(convert, _attributes(instance), _is_dataclass)
    return _with_attributes(instance, attributes)


def _is_plain_array(value: object) -> bool:
    """A tensor in a dataclass keeps the backend and the dtype that the collate function gave it."""
    if isinstance(value, Tensor) or not hasattr(value, "__array__"):
        return False
    return np.asarray(value).dtype.name in DTYPE_NAMES


def without_rows(batch: Any) -> Any:
    """The batch with each array and list cut to length 0."""

    def cut(column: Any) -> Any:
        if _is_dataclass(column):
            return _with_attributes(column, without_rows(_attributes(column)))
        return column[:0] if isinstance(column, list) or getattr(column, "shape", None) else column

    return map_columns(cut, batch)
