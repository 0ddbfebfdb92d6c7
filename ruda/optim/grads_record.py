"""Gradients on the host, as a record."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..module import ParamId
from ..module.records import parse_id
from ..record import RecorderError
from ..record.plain import field_of, tree_of
from ..record.split import ARRAYS
from ..tensor import Backend, Tensor
from ..tensor.partial import Gradient, Rows, on_host
from ..tensor.protocol import Array
from ..tensor.shapes import Shape

Result = TypeVar("Result")


class _SavedRows(NamedTuple):
    """`Rows` on the host, without spare places."""

    values: Array
    shape: Shape
    indices: Array

    def whole(self) -> Array:
        table = np.zeros(self.shape, self.values.dtype)
        table[self.indices] = self.values
        return table


class GradientsParamsRecord(Mapping[ParamId, Array]):
    """Gradients by id. An accumulator's record also has its `count` and its total `weight`.

    Of a sparse embedding's gradient it keeps only the rows, though it shows the whole table.
    """

    def __init__(
        self, gradients: Iterable[tuple[ParamId, Array]] = (), count: int = 0, weight: float = 0.0
    ) -> None:
        self._arrays: dict[ParamId, Any] = {}
        for id, saved in gradients:
            if id in self._arrays:
                raise RecorderError(f"the gradient record has the id {id} twice")
            array = saved.values if isinstance(saved, _SavedRows) else saved
            if not isinstance(array, ARRAYS) or "float" not in array.dtype.name:
                kind = getattr(array, "dtype", type(array).__name__)
                raise RecorderError(f"the gradient of {id} must be a float array, not {kind}")
            self._arrays[id] = saved
        if count < 0 or not 0 <= weight < math.inf:
            raise RecorderError(f"the gradient record has count {count} and weight {weight}")
        self.count, self.weight = count, weight

    @staticmethod
    def _of(
        tensors: Mapping[ParamId, Gradient],
        count: int = 0,
        weight: float = 0.0,
        is_split: bool = False,
    ) -> GradientsParamsRecord:
        def saved(grad: Gradient) -> Any:
            if not isinstance(grad, Rows):
                return on_host(grad, is_split)
            rows = grad.trimmed()
            return _SavedRows(rows.values.numpy(), rows.shape, rows.indices.numpy())

        pairs = ((id, saved(tensors[id])) for id in sorted(tensors))
        return GradientsParamsRecord(pairs, count, weight)

    def _on(self, device: Backend) -> dict[ParamId, Gradient]:
        def placed(saved: Any) -> Gradient:
            if not isinstance(saved, _SavedRows):
                return Tensor(saved, device, saved.dtype)
            values = Tensor(saved.values, device, saved.values.dtype)
            return Rows(values, saved.shape, Tensor(saved.indices, device))

        return {id: placed(saved) for id, saved in self._arrays.items()}

    def _dense(self, id: ParamId) -> Any:
        """An array in the parameter's shape, which may be split."""
        saved = self._arrays[id]
        return saved.whole() if isinstance(saved, _SavedRows) else saved

    def __getitem__(self, id: ParamId) -> Array:
        return np.asarray(self._dense(id))

    def __contains__(self, id: object) -> bool:
        return id in self._arrays

    def __iter__(self) -> Iterator[ParamId]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def to_tree(self) -> dict[str, Any]:
        """The record as plain data."""
        gradients = [{"id": str(id), **_entry(saved)} for id, saved in self._arrays.items()]
        return {
            "kind": "gradients",
            "gradients": gradients,
            "count": self.count,
            "weight": self.weight,
        }

    @staticmethod
    def from_tree(tree: Any) -> GradientsParamsRecord:
        """The record in a plain tree."""
        tree = tree_of(tree, "gradients")
        entries = field_of(tree, "gradients", list)
        pairs = [(parse_id(field_of(entry, "id", str)), _saved(entry)) for entry in entries]
        return GradientsParamsRecord(
            pairs, field_of(tree, "count", int), field_of(tree, "weight", float, int)
        )


def _entry(saved: Any) -> dict[str, Any]:
    if not isinstance(saved, _SavedRows):
        return {"value": saved}
    return {"value": saved.values, "rows": saved.indices, "height": saved.shape[0]}


def _saved(entry: Mapping[str, Any]) -> Any:
    if "rows" not in entry:
        return entry.get("value")
    values, indices = (np.asarray(field_of(entry, name, *ARRAYS)) for name in ("value", "rows"))
    height = field_of(entry, "height", int)
    fits = indices.dtype == np.int64 and values.ndim and indices.shape == values.shape[:1]
    if not (fits and 0 < height < 2**60 and (np.diff(indices, 1, 0, -1, height) > 0).all()):
        raise RecorderError(
            f"the gradient of {entry['id']} needs one ascending index below {height} for each row"
        )
    return _SavedRows(values, (height, *values.shape[1:]), indices)


def in_background(function: Callable[..., Result], *args: Any) -> Awaitable[Result]:
    import asyncio  # slow to import, and few programs need it

    return asyncio.to_thread(function, *args)
