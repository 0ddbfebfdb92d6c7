"""`Optimizer`, which updates a module, and what the adaptor asks of a rule for one tensor."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar, runtime_checkable

from .. import trees
from ..module import Module, ModuleMapper, Param
from ..module.param import new_leaf
from ..module.visitors import transform
from ..record.split import ARRAYS
from ..tensor import Backend, Tensor
from ..tensor.decorator import moved_to
from ..tensor.stateful import Stateful
from ..tensor.tracing import effect
from .grads import GradientsParams, MultiGradientsParams, consume_traced, parts_of
from .lr_scheduler import LrScheduler

M = TypeVar("M", bound=Module)


class _FollowGradients(ModuleMapper):
    """Makes each parameter that a step will update a new leaf, on the device where it will be."""

    def __init__(self, parts: list[GradientsParams]) -> None:
        self.are_known = all(isinstance(part._by_id, dict) for part in parts)
        self.grads = MultiGradientsParams(parts if self.are_known else [])

    def map_float(self, param: Param) -> Param:
        shares = self.grads._shares(param.id)
        if not param.is_trainable or (self.are_known and not shares):
            return param
        value = moved_to(shares[0].backend, param._stored) if shares else param._stored
        return new_leaf(param.id, value, param._mapper)


def predict_step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
    """What `ruda.compile` assumes of a step. One that takes, say, a closure is traced instead."""
    given = [*args, *kwargs.values()]
    grads = [x for x in given if isinstance(x, GradientsParams | MultiGradientsParams)]
    callables = [x for x in given if callable(x) and not isinstance(x, Stateful)]
    if len(grads) != 1 or len(callables) != 1 or not isinstance(callables[0], Module):
        return NotImplemented
    module = transform(callables[0], _FollowGradients(parts_of(grads[0])))
    consume_traced(grads[0])
    return module


class Optimizer(Stateful, ABC):
    """Updates a whole module. Under `ruda.compile`, every call runs the real `step`."""

    @abstractmethod
    @effect(predict_step)
    def step(self, lr: float | LrScheduler, module: M, grads: GradientsParams) -> M:
        """The module after one update. `grads` is consumed, and `module` stays as it is."""

    @abstractmethod
    @effect(predict_step)
    def step_multi(self, lr: float | LrScheduler, module: M, grads: MultiGradientsParams) -> M:
        """The module after one update with the sum of gradients from several devices."""

    @abstractmethod
    def to_record(self) -> Any:
        """A snapshot of the state, which later steps do not change."""

    @abstractmethod
    def load_record(self, record: Any, module: Module | None = None) -> Self:
        """Take the state of a record, and return this optimizer."""


@runtime_checkable
class UpdateRule(Protocol):
    """A `SimpleOptimizer`. Its `init` makes the adaptor, which therefore cannot import it."""

    def step(self, lr: float, tensor: Tensor, grad: Tensor, state: Any) -> tuple[Tensor, Any]: ...
    def to_device(self, state: Any, backend: Backend) -> Any: ...
    def _is_elementwise(self) -> bool: ...
    def _unwrapped(self) -> tuple[Any, tuple[str, ...]]: ...
    def _with_settings(self, settings: dict[str, Any]) -> Any: ...


class TracedScalars(dict[str, Tensor]):
    """Takes the place of the rate while `step` is traced: the scalars, as inputs of the kernel."""


def map_tensors(function: Callable[[Any], Any], state: Any) -> Any:
    """A rule's state with `function` applied to each tensor or array."""
    return trees.map_leaves(lambda x: function(x) if _is_tensor(x) else x, state)


def tensors_in(state: Any) -> list[Any]:
    return list(filter(_is_tensor, trees.nodes(state)))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, (Tensor, *ARRAYS))
