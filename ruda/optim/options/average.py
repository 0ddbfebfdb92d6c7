"""An exponential moving average of a model's weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Generic, Self

import numpy as np

from ...module import Module, Param
from ...module.visitors import named_leaves, paths_by_id, replace_values
from ...record import RecorderError
from ...record.plain import field_of, tree_of
from ...settings import FRACTION, check_value
from ...tensor import Tensor, dtypes, tracing
from ...tensor.decorator import on_base
from ...tensor.stateful import Stateful
from ...transaction import Transaction
from ..base import M


def _tensors(module: Module) -> dict[str, Tensor]:
    leaves = [(paths[0], x) for paths, x in named_leaves(module) if not isinstance(x, Tensor)]
    leaves.sort(key=lambda pair: not isinstance(pair[1], Param))
    return {path: on_base(leaf.value) for path, leaf in leaves}


class ExponentialMovingAverage(Stateful, Generic[M]):
    """average = decay·average + (1 - decay)·weights, kept in at least float32.

    Pass it to `init(average=...)` to update it on every step that is applied, or call `update`.
    Running state and frozen parameters are copied, not averaged. With `warmup`, update n uses
    min(decay, (1 + n)/(10 + n)).
    """

    _pending: M | None = None  # the module of a step that was applied, until it is averaged in

    def __init__(self, module: M, decay: float = 0.999, warmup: bool = False) -> None:
        self.decay, self.warmup, self._updates = decay, warmup, 0
        check_value("ExponentialMovingAverage", "decay", decay, FRACTION)
        self._latest, self._values = module, _tensors(module)

    def _check(self, values: Mapping[str, Any], error: type[Exception] = ValueError) -> None:
        for path in sorted(self._values.keys() | values.keys()):
            own, given = (getattr(x.get(path), "shape", "absent") for x in (self._values, values))
            if own != given:
                raise error(f"moving average: {path} is {own} in the average, but {given} here")

    def _check_module(self, module: M) -> None:
        if paths_by_id(module) is not paths_by_id(self._latest):
            self._check(_tensors(module))

    def _check_step(self, module: M) -> None:
        self._catch_up()
        self._check_module(module)

    def _follow(self, module: M, transaction: Transaction) -> None:
        """Note a step's module, whose weights exist only once the transaction is committed."""
        transaction.add(vars(self).update, {"_pending": module})

    def _catch_up(self) -> None:
        """The step calls this. If an interrupt cuts it short, the next use of the average does."""
        if (module := self._pending) is not None:
            if type(self).update is not ExponentialMovingAverage.update:
                self._pending = None  # an override may use the average, and would come back here
            self.update(module)

    @tracing.effect(tracing.nothing)
    def update(self, module: M) -> None:
        """Move the average towards the weights of `module`."""
        if module is not self._pending:
            self._catch_up()
        values, count = _tensors(module), self._updates + 1
        self._check_module(module)
        rate = 1 - (min(self.decay, (1 + count) / (10 + count)) if self.warmup else self.decay)
        for path, param in module.named_params():
            if param.is_trainable:
                new = values[path].astype(dtypes.working(values[path].dtype))
                old = self._values[path]._move(new.backend, new.dtype)
                values[path] = old + (new - old) * float(rate)
        vars(self).update(_latest=module, _values=values, _updates=count, _pending=None)

    def model(self) -> M:
        """The averaged model, as `valid()` gives it."""
        self._catch_up()
        paths = paths_by_id(self._latest)
        return replace_values(
            self._latest.valid(), {id: self._values[paths[id][0]] for id in paths}
        )

    def to_record(self) -> dict[str, Any]:
        """The state, as plain data. No precision setting narrows it."""
        self._catch_up()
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
        self._updates, self._pending = updates, None
        return self
