"""Samples into a batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import trees

_PAD = "give the loader a collate function that pads them"


def default_collate(samples: Sequence[Any]) -> Any:
    """Stack samples along a new first axis, as NumPy arrays.

    Tuples and dicts are collated field by field. Numbers, lists of numbers, images and the
    tensors of any framework become arrays. Strings and other objects stay in a list.
    """
    if len(samples) == 0:
        raise ValueError("collate: needs at least one sample")
    return _collate(samples, "sample")


def _collate(samples: Sequence[Any], path: str) -> Any:
    fields = _fields(samples[0])
    for sample in samples:
        if _fields(sample) != fields:
            found = [sorted(x, key=str) if x else "none" for x in (fields, _fields(sample))]
            raise ValueError(f"collate: one {path} has the fields {found[0]}, another {found[1]}")
    if fields is not None:
        keys = samples[0] if isinstance(samples[0], Mapping) else sorted(fields)
        columns = {key: _collate([x[key] for x in samples], f"{path}[{key!r}]") for key in keys}
        return columns if isinstance(samples[0], Mapping) else _like(samples[0], columns.values())
    try:
        arrays = [np.asarray(sample) for sample in samples]
    except ValueError as error:
        raise ValueError(f"collate: {path} has rows of unequal length; {_PAD}") from error
    if any(array.dtype.kind in "OSU" for array in arrays):
        return list(samples)
    if len(shapes := sorted({array.shape for array in arrays})) > 1:
        raise ValueError(
            f"collate: {path} has both the shapes {shapes[0]} and {shapes[-1]}; {_PAD}"
        )
    return np.stack(arrays)


def _fields(sample: Any) -> set[Any] | None:
    if isinstance(sample, Mapping):
        return set(sample)
    # `[image, label]` is a pair of fields, while a list of tokens is one value.
    has_fields = isinstance(sample, list) and any(getattr(x, "ndim", 0) for x in sample)
    return set(range(len(sample))) if has_fields or isinstance(sample, tuple) else None


def _like(model: Any, values: Any) -> Any:
    return trees.sequence_of(type(model) if hasattr(model, "_fields") else tuple, values)


def map_columns(function: Callable[[Any], Any], batch: Any) -> Any:
    """The tuples and dicts of `batch`, with `function` applied to everything else in them."""

    def on_leaf(leaf: Any) -> Any:
        return map_columns(function, dict(leaf)) if isinstance(leaf, Mapping) else function(leaf)

    # A list or a dataclass here is a data set or one column of a batch.
    return trees.map_leaves(on_leaf, batch, lambda node: not isinstance(node, tuple | dict))


def map_arrays(function: Callable[[Any], Any], batch: Any) -> Any:
    """The batch with `function` applied to each array of numbers, also inside lists."""

    def convert(column: Any) -> Any:
        if isinstance(column, list):
            return [map_arrays(function, item) for item in column]
        if hasattr(column, "__array__") and (array := np.asarray(column)).dtype.kind not in "OSU":
            return function(array)
        return column

    return map_columns(convert, batch)
