"""An exponential moving average of a model's weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Generic, Self

from ...module import Module, ModuleMapper, Param, RunningState
from ...module.param import held_by, make_param
from ...module.visitors import named_leaves, paths_by_id, transform
from ...record import RecorderError
from ...record.plain import field_of, tree_of
from ...record.split import ARRAYS
from ...settings import FRACTION, check_value
from ...tensor import Tensor, dtypes, tracing
from ...tensor.dtypes import DType
from ...tensor.partial import Gradient, PartialTensor, held, on_host
from ...tensor.stateful import Stateful
from ...transaction import Transaction
from ..base import M


def _tensors(module: Module) -> dict[str, Gradient]:
    leaves = [(paths[0], x) for paths, x in named_leaves(module) if not isinstance(x, Tensor)]
    leaves.sort(key=lambda pair: not isinstance(pair[1], Param))
    return {path: held_by(leaf) for path, leaf in leaves}


def _held_like(like: Any, x: Any) -> Any:
    """All of `x`, or this rank's piece of it if `like` is sharded."""
    if isinstance(like, Tensor):
        return x.whole() if isinstance(x, PartialTensor) else x
    return x.values if isinstance(x, PartialTensor) else like.cut.piece_of(x)


def _holding(like: Gradient, values: Tensor) -> Gradient:
    return values if isinstance(like, Tensor) else like.with_values(values)


class _WithValues(ModuleMapper):
    """Gives each leaf the value for its path, in the dtype for its path if there is one."""

    def __init__(
        self, module: Module, values: Mapping[str, Gradient], dtypes: Mapping[str, DType]
    ) -> None:
        self.paths, self.values, self.dtypes = paths_by_id(module), values, dtypes

    def _value_for(self, leaf: Any) -> Tensor:
        path = self.paths[leaf.id][0]
        value: Tensor = _held_like(held_by(leaf), self.values[path])
        return value._move(leaf._value.backend, self.dtypes.get(path, value.dtype))

    def map_float(self, param: Param) -> Param:
        return make_param(param.id, self._value_for(param), param._mapper)

    map_int = map_bool = map_float

    def map_state(self, state: RunningState) -> RunningState:
        return state.map(lambda _: self._value_for(state))


class ExponentialMovingAverage(Stateful, Generic[M]):
    """average = decay·average + (1 - decay)·weights, kept in at least float32.

    Pass it to `init(average=...)` to update it on every step that is applied, or call `update`.
    Running state and frozen parameters are copied, not averaged. With `warmup`, update n uses
    min(decay, (1 + n)/(10 + n)).
    """

    _pending: M | None = None  # the module of a step that was applied, until it is averaged in
    _dtypes: Mapping[str, DType] = {}  # none in an average that an earlier version pickled

    def __init__(self, module: M, decay: float = 0.999, warmup: bool = False) -> None:
        self.decay, self.warmup, self._updates = decay, warmup, 0
        check_value("ExponentialMovingAverage", "decay", decay, FRACTION)
        self._values = _tensors(module)
        self._latest, self._dtypes = self._remembered(module, self._values)

    @staticmethod
    def _remembered(module: M, values: dict[str, Gradient]) -> tuple[M, dict[str, DType]]:
        """The module's form and its dtypes. Its own parameters may be donated to a step."""
        own = {
            paths[0]: x._value.dtype for paths, x in named_leaves(module) if type(x) is not Tensor
        }
        return transform(module, _WithValues(module, values, {})), own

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
                new = held(values[path]).astype(dtypes.working(values[path].dtype))
                old = _held_like(values[path], self._values[path])._move(new.backend, new.dtype)
                values[path] = _holding(values[path], old + (new - old) * float(rate))
        latest, own = self._remembered(module, values)
        vars(self).update(
            _latest=latest, _dtypes=own, _values=values, _updates=count, _pending=None
        )

    def model(self) -> M:
        """The averaged model, as `valid()` gives it."""
        self._catch_up()
        own = self._dtypes or {path: x.dtype for path, x in _tensors(self._latest).items()}
        model = self._latest.valid()
        result: M = transform(model, _WithValues(self._latest, self._values, own))
        return result

    def to_record(self) -> dict[str, Any]:
        """The state, as plain data. No precision setting narrows it."""
        return self._record(is_split=False)

    def _record(self, is_split: bool) -> dict[str, Any]:
        self._catch_up()
        values = {path: on_host(tensor, is_split) for path, tensor in self._values.items()}
        return {"kind": "average", "updates": self._updates, "values": values}

    def load_record(self, record: Any) -> Self:
        """Take the state of a record, and return this average."""
        tree = tree_of(record, "average")
        updates, saved = field_of(tree, "updates", int), field_of(tree, "values", Mapping)
        arrays = {path: field_of(saved, path, *ARRAYS) for path in saved}
        self._check(arrays, RecorderError)
        values = {}
        for path, array in arrays.items():
            like = self._values[path]
            values[path] = _holding(
                like, Tensor(_held_like(like, array), like.backend, array.dtype)
            )
        self._values = values
        self._updates, self._pending = updates, None
        return self
