"""One view of everything that a loader can read by index."""

from __future__ import annotations

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

from ..tensor.protocol import Array
from .collate import Collate, default_collate, map_columns, without_rows


def is_indexable(dataset: object) -> bool:
    has_items = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    return has_items and not isinstance(dataset, str)


class Source:
    """A data set, an array, or a tuple or dict of them that are read side by side."""

    def __init__(self, dataset: Any, collate: Collate | None) -> None:
        lengths: list[int] = []

        def checked(column: Any) -> Any:
            if not is_indexable(column):
                raise TypeError(
                    f"DataLoader: got a {type(column).__name__}, but needs an array, an object "
                    "with __len__ and __getitem__, a tuple or dict of those, or one stream "
                    "of samples in a fixed order"
                )
            lengths.append(len(column))
            return np.asarray(column) if hasattr(column, "__array__") else column

        # A mapping with other keys than names is a data set that is indexed by number.
        is_indexed = isinstance(dataset, Mapping) and 0 in dataset
        dataset = [dataset[at] for at in range(len(dataset))] if is_indexed else dataset
        self._columns, self._collate = map_columns(checked, dataset), collate
        if len(set(lengths)) > 1:
            raise ValueError(f"DataLoader: the columns need one length, but have {lengths}")
        if not any(lengths):
            raise ValueError("DataLoader: the data set is empty")
        self.length = lengths[0]

    def batch(self, indices: Array) -> Any:
        if len(indices) == 0:  # only a real sample can tell the shapes and dtypes
            return without_rows(self.batch(np.zeros(1, np.int64)))
        if self._collate is None:
            return map_columns(lambda column: _stacked(column, indices), self._columns)
        columns = map_columns(lambda column: _samples(column, indices), self._columns)
        return self._collate([_row(columns, at) for at in range(len(indices))])


def _row(columns: Any, at: int) -> Any:
    return map_columns(lambda column: column[at], columns)


def _stacked(column: Any, indices: Array) -> Any:
    if isinstance(column, np.ndarray) and column.dtype.kind != "O":
        return column[indices]
    return default_collate(_samples(column, indices))


def _samples(column: Any, indices: Array) -> list[Any]:
    if isinstance(column, np.ndarray):
        return list(column[indices])  # a copy, so a collate function may write to its samples
    if getattr(column, "__getitems__", None):  # Hugging Face reads a batch much faster this way
        return list(column.__getitems__(indices.tolist()))
    samples = []
    for index in indices.tolist():
        try:
            samples.append(column[index])
        except Exception as error:
            error.add_note(f"DataLoader: raised by sample {index} of {type(column).__name__}")
            raise
    return samples
