"""Gradients on the host, as a record."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from ..module import ParamId
from ..module.records import parse_id
from ..record import RecorderError
from ..record.plain import field_of, tree_of
from ..tensor import Tensor
from ..tensor.protocol import Array

Result = TypeVar("Result")


class GradientsParamsRecord(Mapping[ParamId, Array]):
    """Gradients by id. An accumulator's record also has its `count` and its total `weight`."""

    def __init__(
        self, gradients: Iterable[tuple[ParamId, Array]] = (), count: int = 0, weight: float = 0.0
    ) -> None:
        self._arrays: dict[ParamId, Array] = {}
        for id, array in gradients:
            if id in self._arrays:
                raise RecorderError(f"the gradient record has the id {id} twice")
            if not isinstance(array, np.ndarray) or "float" not in array.dtype.name:
                kind = getattr(array, "dtype", type(array).__name__)
                raise RecorderError(f"the gradient of {id} must be a float array, not {kind}")
            self._arrays[id] = array
        if count < 0 or not 0 <= weight < math.inf:
            raise RecorderError(f"the gradient record has count {count} and weight {weight}")
        self.count, self.weight = count, weight

    @staticmethod
    def _of(
        tensors: Mapping[ParamId, Tensor], count: int = 0, weight: float = 0.0
    ) -> GradientsParamsRecord:
        return GradientsParamsRecord(
            ((id, tensors[id].numpy()) for id in sorted(tensors)), count, weight
        )

    def __getitem__(self, id: ParamId) -> Array:
        return self._arrays[id]

    def __iter__(self) -> Iterator[ParamId]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def to_tree(self) -> dict[str, Any]:
        """The record as plain data."""
        gradients = [{"id": str(id), "value": array} for id, array in self.items()]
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
        pairs = [(parse_id(field_of(entry, "id", str)), entry.get("value")) for entry in entries]
        return GradientsParamsRecord(
            pairs, field_of(tree, "count", int), field_of(tree, "weight", float, int)
        )


def in_background(function: Callable[..., Result], *args: Any) -> Awaitable[Result]:
    import asyncio  # slow to import, and few programs need it

    return asyncio.to_thread(function, *args)
