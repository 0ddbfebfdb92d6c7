"""A model's outputs on the host: kept batch by batch, and joined over a data set."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from ..tensor import Tensor, dtypes
from ..tensor.protocol import Array


def host_array(owner: str, name: str, value: object) -> Array:
    """A copy with at least one axis, in which half precision has become float32."""
    if isinstance(value, Tensor):
        value = value.detach().numpy()
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        found = f"an array of {array.dtype}" if array is value else type(value).__name__
        raise TypeError(f"{owner}: {name} must be a tensor or an array of numbers, got {found}")
    # A view would keep all that it was cut from.
    return np.array(array, dtypes.working(array.dtype), ndmin=1)


def on_host(owner: str, name: str, value: object) -> Any:
    """A batch as plain data. As in a loader, a tuple or a dict has columns and a list has rows."""
    if isinstance(value, Mapping):
        return {str(key): on_host(owner, name, item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(on_host(owner, name, item) for item in value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "OU":  # texts, as a loader gives them
        value = value.tolist()
    if isinstance(value, list) and not all(isinstance(row, Real) for row in value):
        return [_row(owner, name, row) for row in value]
    return host_array(owner, name, value)


def _row(owner: str, name: str, row: object) -> Array | str | list[str]:
    """Numbers, a text, or a text for each token."""
    if isinstance(row, str):
        return str(row)
    if isinstance(row, list | np.ndarray) and np.asarray(row).dtype.kind == "U":
        return [str(word) for word in row]
    return host_array(owner, name, row)


def joined(owner: str, batches: Sequence[Any]) -> Any:
    """The results of `on_host` as one batch.

    Arrays whose rows differ in shape become a list of their rows. Padding them would make up
    values that the caller could not tell from real ones.
    """
    first = batches[0]
    if any(_fields(batch) != _fields(first) for batch in batches):
        raise ValueError(f"{owner}: the batches gave different fields; give the same for each")
    if isinstance(first, dict):
        return {key: joined(owner, [batch[key] for batch in batches]) for key in first}
    if isinstance(first, tuple):
        return tuple(joined(owner, column) for column in zip(*batches))
    if all(isinstance(x, np.ndarray) and x.shape[1:] == first.shape[1:] for x in batches):
        return np.concatenate(batches)
    shapes = [batch.shape for batch in batches if isinstance(batch, np.ndarray)]
    if len({len(shape) for shape in shapes}) > 1:
        raise ValueError(
            f"{owner}: one batch gave the shape {max(shapes, key=len)}, and another "
            f"{min(shapes, key=len)}; if that is from squeeze(), name its axis"
        )
    return [copy.copy(row) for batch in batches for row in batch]


def _fields(batch: object) -> set[str] | int | None:
    if isinstance(batch, dict):
        return set(batch)
    return len(batch) if isinstance(batch, tuple) else None
