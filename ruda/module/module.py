"""`Module`: a frozen tree of parameters."""

from __future__ import annotations

import math
import os
from abc import ABCMeta
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from ..record import RecorderError
from ..record.errors import warn
from ..record.opening import opened
from ..tensor import Backend, Tensor, dtypes
from ..tensor.dtypes import DTypeLike
from . import records, visitors
from .fields import Frozen, frozen
from .must_use import must_use, warn_if_unused
from .param import Param, ParamId, RunningState
from .records import ForeignLayout, LoadReport, ModuleRecord
from .summary import summary
from .visitors import ModuleMapper, ModuleVisitor
from .walker import flatten, matches, tied, with_own_states

Path: TypeAlias = str | os.PathLike[str]

_PYTORCH_HABITS = {
    "eval": "model = model.valid()",
    "to": "model = model.to_device(backend)",
    "half": 'model = model.astype("float16")',
    "double": 'model = model.astype("float64")',
    "cuda": "model = model.to_device(Autodiff(CupyBackend(0)))",
    "parameters": "model.named_params()",
    "named_parameters": "model.named_params()",
    "state_dict": "model.into_record()",
    "load_state_dict": "model = model.load_record(record)",
    "zero_grad": "nothing: each backward() returns fresh gradients",
}


class _Freezing(ABCMeta):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        module = tied(super().__call__(*args, **kwargs)._freeze())
        layout, leaves = flatten(module)
        # As in Burn, a model that is built where it cannot learn is built for inference.
        if layout.params and not any(leaves[at]._value.backend.tapes for at in layout.params):
            return module.with_training(False)
        return module


class Module(Frozen, metaclass=_Freezing):
    """A model or layer. It freezes after `__init__`; every method returns a new module.

    Its fields are found by their values: `Param`, `RunningState`, modules, and lists, tuples and
    dicts of them. A bare `Tensor` is a constant that moves with the module and is not saved.
    """

    training: bool = True
    """Whether dropout and batch norm are in training mode."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the module does."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    # Walking

    def visit(self, visitor: ModuleVisitor) -> None:
        """Show every tensor to `visitor`."""
        visitors.visit(self, visitor)

    @must_use
    def map(self, mapper: ModuleMapper) -> Self:
        """The module that `mapper` makes of this one. No constructor runs."""
        result: Self = visitors.transform(self, mapper)
        return result

    def named_params(self) -> list[tuple[str, Param]]:
        """Each parameter with its dotted path. A tie is listed once."""
        layout, leaves = flatten(self)
        return [(layout.path(at), leaves[at]) for at in layout.params]

    def num_params(self) -> int:
        """The number of values in the parameters, frozen ones included."""
        return sum(math.prod(param._shape) for _, param in self.named_params())

    def _map_leaves(
        self, on_param: Callable[[Param], Param], on_tensor: Callable[[Tensor], Tensor]
    ) -> Self:
        def mapped(leaf: Any) -> Any:
            if type(leaf) is Param:
                return on_param(leaf)
            return leaf.map(on_tensor) if type(leaf) is RunningState else on_tensor(leaf)

        layout, leaves = flatten(self)
        result: Self = layout.build([mapped(leaf) for leaf in leaves])
        return result

    # New modules

    @must_use
    def replace(self, **fields: Any) -> Self:
        """The module with other values in the given fields, and running state of its own."""
        if unknown := fields.keys() - vars(self).keys() - {"training"}:
            raise TypeError(
                f"replace: {type(self).__name__} has no field {min(unknown)!r}; "
                f"it has {', '.join(vars(self))}"
            )
        result: Self = with_own_states(_rebuild(type(self), vars(self) | fields), self)
        return result

    @must_use
    def with_values(self, mapping: Mapping[ParamId, Tensor]) -> Self:
        """The module with other values for some parameters, by id, which keep their tape.

        Gradients flow through them to what they were computed from, frozen parameters included.
        Each value has its parameter's shape, dtype and device, and fills all places of a tie.
        """
        if not isinstance(mapping, Mapping):
            kind = type(mapping).__name__
            raise TypeError(f"with_values: expected a dict from ParamId to tensor, got {kind}")
        paths = {param.id: path for path, param in self.named_params()}
        if unknown := [repr(id) for id in mapping if id not in paths]:
            raise ValueError(
                f"with_values: this {type(self).__name__} has no parameter with the ids "
                f"{records.abridged(unknown)}; use param.id of those in named_params()"
            )
        return self._map_leaves(
            lambda p: p._with_value(paths[p.id], mapping[p.id]) if p.id in mapping else p,
            lambda x: x,
        )

    @must_use
    def clone(self) -> Self:
        """Equal values under fresh ids, with ties kept: for a teacher or a repeated layer."""
        layout, leaves = flatten(self)
        fresh = [leaf if type(leaf) is Tensor else leaf._with_id(ParamId()) for leaf in leaves]
        result: Self = layout.build(fresh)
        return result

    @must_use
    def to_device(self, backend: Backend) -> Self:
        """The same ids and flags on another backend. Gradients also reach this module."""
        return self._map_leaves(lambda p: p._moved(backend, True), lambda x: x.to_device(backend))

    @must_use
    def astype(self, dtype: DTypeLike) -> Self:
        """The same ids and flags, with all floats in `dtype`. Gradients also reach this module."""
        if not dtypes.is_float(dtype := dtypes.resolve(dtype)):
            raise TypeError(f"astype: a module's floats need a float dtype, got {dtype}")

        def convert(x: Tensor) -> Tensor:
            return x.astype(dtype) if dtypes.is_float(x.dtype) else x

        return self._map_leaves(lambda p: p._astype(dtype), convert)

    @must_use
    def fork(self, backend: Backend) -> Self:
        """The same ids and flags on a backend, with no link to this module's tape."""
        return self._map_leaves(
            lambda p: p._moved(backend, False), lambda x: x.detach().to_device(backend)
        )

    @must_use
    def no_grad(self, *patterns: str) -> Self:
        """With the parameters frozen: all, or those that a glob such as "encoder.*" selects."""
        return self._map_selected("no_grad", patterns, Param.no_grad)

    @must_use
    def require_grad(self, *patterns: str) -> Self:
        """With the parameters unfrozen: all, or those that a glob such as "*.bias" selects."""
        return self._map_selected("require_grad", patterns, Param.require_grad)

    def _map_selected(
        self, name: str, patterns: tuple[str, ...], change: Callable[[Param], Param]
    ) -> Self:
        layout, leaves = flatten(self)
        chosen = set() if patterns else {leaves[at].id for at in layout.params}
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise TypeError(f"{name}: expected patterns such as 'encoder.*', got {pattern!r}")
            found = {leaves[at].id for at in layout.params if matches(pattern, layout.places[at])}
            if not found:
                paths = records.abridged([layout.path(at) for at in layout.params])
                raise ValueError(f"{name}: {pattern!r} matches no parameter of {paths}")
            chosen |= found
        return self._map_leaves(lambda p: change(p) if p.id in chosen else p, lambda x: x)

    @must_use
    def valid(self) -> Self:
        """For inference: on the inner backend, with training off."""
        return self._map_leaves(Param._lowered, Tensor.inner).with_training(False)

    @must_use
    def train(self) -> Self:
        """The inverse of `valid`. What was frozen stays frozen."""
        lifted = self._map_leaves(
            Param._raised, lambda x: x if x.backend.is_autodiff else Tensor.from_inner(x)
        )
        return lifted.with_training(True)

    @must_use
    def with_training(self, flag: bool) -> Self:
        """With dropout and batch norm in the given mode. Gradients still flow."""
        return self.map(_SetTraining(bool(flag)))

    # Records

    def into_record(self, trainable_only: bool = False) -> ModuleRecord:
        """The parameters and running state. A partial record loads with `load_partial`."""
        return records.record_of(self, trainable_only)

    # These two do without `must_use`, whose wrapper would keep every array of the record alive.

    def load_record(self, record: Any, keep_ids: bool = True) -> Self:
        """The module with the record's values, which must fit it exactly.

        It takes the record's ids, so that saved optimizer state finds its parameters. With
        `keep_ids=False` it gets fresh ones.
        """
        module: Self
        record = records.own_record(record)
        module, report = records.fit(self, record, keep_ids)
        if report:
            raise RecorderError(
                f"the record does not fit {type(self).__name__}: {report}. "
                "To load what fits, use load_partial"
            )
        warn_if_unused("load_record")
        return module

    def load_partial(
        self, source: Any, keep_ids: bool = True, *, recorder: Any = None
    ) -> tuple[Self, LoadReport]:
        """The module with all that fits from a record or file, and a report of the rest."""
        if hasattr(keep_ids, "load"):  # where `load_file` takes its recorder
            warn(
                f"load_partial: its second argument is keep_ids, so the {type(keep_ids).__name__} "
                "is not used; write recorder=..."
            )
        if isinstance(source, str | os.PathLike):
            with opened(source, recorder) as read:
                result = records.load(self, records.own_record(read()), keep_ids)
        elif recorder is None:
            source = records.own_record(source)
            result = records.load(self, source, keep_ids)
        else:
            raise TypeError(f"load_partial: a recorder needs a path, got {type(source).__name__}")
        warn_if_unused("load_partial")
        return result

    def save_file(self, path: Path, recorder: Any = None) -> None:
        """Write the record atomically, in ruda's format unless another recorder is given."""
        records.save(self.into_record(), path, recorder)

    @must_use
    def load_file(self, path: Path, recorder: Any = None, keep_ids: bool = True) -> Self:
        """`load_record` from a ruda, safetensors or Burn file, which is told by its content."""
        # An override of `load_record` may look at the arrays, so it gets them whole.
        with opened(path, recorder, type(self).load_record is Module.load_record) as read:
            return self.load_record(read(), keep_ids)

    def foreign_layout(self, layout: str) -> ForeignLayout:
        """How "pytorch" or "burn" stores this layer. It may read settings, but no tensors."""
        return ForeignLayout()

    # Freezing

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if vars(cls).get("__slots__"):
            raise TypeError(f"{cls.__name__}: fields in __slots__ would be lost; remove the slots")
        for name, value in vars(cls).items():
            if isinstance(value, Module | Param | RunningState):
                raise TypeError(
                    f"{cls.__name__}.{name} belongs to the class, where it would be neither "
                    "trained nor saved; assign it in __init__"
                )
            if isinstance(value, cached_property):
                raise TypeError(
                    f"{cls.__name__}.{name} is cached, and would outlive the weights that it "
                    "came from; use a plain property, or compute it in __init__"
                )

    def _freeze(self) -> Self:
        fields = vars(self)
        for name, value in fields.items():
            if name != "training" and name in vars(Module):
                raise TypeError(
                    f"{type(self).__name__}: the field {name!r} would shadow Module.{name}; "
                    "give it another name"
                )
            fields[name] = frozen(value, f"{type(self).__name__}.{name}")
        object.__setattr__(self, "_is_frozen", True)
        return self

    def _refuse_change(self, name: str) -> None:
        if hasattr(self, "_is_frozen"):
            raise AttributeError(
                f"{type(self).__name__} is frozen after __init__; "
                f"make a new one with module.replace({name}=...)"
            )

    def __setattr__(self, name: str, value: Any) -> None:
        self._refuse_change(name)
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        self._refuse_change(name)
        object.__delattr__(self, name)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in _PYTORCH_HABITS:
                raise AttributeError(f"a Module has no {name}(); use {_PYTORCH_HABITS[name]}")
            return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        return summary(self)

    def __copy__(self) -> Self:
        return self.replace()

    def __deepcopy__(self, memo: Any) -> Self:
        return self.clone()

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), vars(self))


def overrides_map(module: Module) -> bool:
    """Whether it has a `map` of its own, which may read, change or skip what a mapper gives."""
    return type(module).map is not Module.map


def _rebuild(kind: type[Module], fields: dict[str, Any]) -> Any:
    module = object.__new__(kind)
    vars(module).update(fields)
    return module._freeze()


class _SetTraining(ModuleMapper):
    def __init__(self, flag: bool) -> None:
        self.flag = flag

    def map_module(self, path: str, module: Module) -> Module:
        vars(module)["training"] = self.flag  # `map` has just made it, so nobody else holds it
        return module
