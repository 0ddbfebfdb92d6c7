"""An exponential moving average of a model's weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Generic, Self

import numpy as np

from ..module import Module, Param
from ..module.param import on_base
from ..module.walker import flatten
from ..record import RecorderError
from ..record.plain import field_of, tree_of
from ..settings import FRACTION, check
from ..tensor import Tensor, dtypes, tracing
from .base import M


def _tensors(module: Module) -> dict[str, Tensor]:
    layout, leaves = flatten(module)
    return {layout.path(at): on_base(leaves[at].value) for at in layout.params + layout.states}


class ExponentialMovingAverage(Generic[M]):
    """average = decay·average + (1 - decay)·weights, kept in at least float32.

    Pass it to `init(average=...)` to update it on every step that is applied, or call `update`.
    Running state and frozen parameters are copied, not averaged. With `warmup`, update n uses
    min(decay, (1 + n)/(10 + n)).
    """

    def __init__(self, module: M, decay: float = 0.999, warmup: bool = False) -> None:
        self.decay, self.warmup, self._updates = decay, warmup, 0
        check(self, decay=FRACTION)
        self._latest, self._values = module, _tensors(module)

    def _check(self, values: Mapping[str, Any], error: type[Exception] = ValueError) -> None:
        for path in sorted(self._values.keys() | values.keys()):
            own, given = (getattr(x.get(path), "shape", "absent") for x in (self._values, values))
            if own != given:
                raise error(f"moving average: {path} is {own} in the average, but {given} here")

    def _check_module(self, module: M) -> None:
        if flatten(module)[0] is not flatten(self._latest)[0]:
            self._check(_tensors(module))

    @tracing.effect(tracing.nothing)
    def update(self, module: M) -> None:
        """Move the average towards the weights of `module`."""
        values, count = _tensors(module), self._updates + 1
        self._check_module(module)
        rate = 1 - (min(self.decay, (1 + count) / (10 + count)) if self.warmup else self.decay)
        for path, param in module.named_params():
            if param.is_trainable:
                new = values[path].astype(dtypes.working(values[path].dtype))
                old = self._values[path]._move(new.backend, new.dtype)
                values[path] = old + (new - old) * float(rate)
        self._latest, self._values, self._updates = module, values, count

    def model(self) -> M:
        """The averaged model, as `valid()` gives it."""
        tracing.refuse("reading a moving average")
        layout, leaves = flatten(self._latest.valid())
        averaged = list(leaves)
        for at in layout.params + layout.states:
            leaf: Param = leaves[at]
            value = self._values[layout.path(at)]._move(leaf.value.backend, leaf.value.dtype)
            averaged[at] = leaf.map(lambda _, value=value: value)  # type: ignore[misc]
        result: M = layout.build(averaged)
        return result

    def to_record(self) -> dict[str, Any]:
        """The state, as plain data. No precision setting narrows it."""
        tracing.refuse("recording a moving average")
        values = {path: tensor.numpy() for path, tensor in self._values.items()}
        return {"kind": "average", "updates": self._updates, "values": values}

    def load_record(self, record: Any) -> Self:
        """Take the state of a record, and return this average."""
        tree = tree_of(record, "average")
        updates, saved = field_of(tree, "updates", int), field_of(tree, "values", Mapping)
        arrays = {path: field_of(saved, path, np.ndarray) for path in saved}
        self._check(arrays, RecorderError)
        backends = {path: tensor.backend for path, tensor in self._values.items()}
        self._values = {path: Tensor(x, backends[path], x.dtype) for path, x in arrays.items()}
        self._updates = updates
        return self
