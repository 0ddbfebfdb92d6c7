"""`ModuleVisitor` reads every tensor of a module, and `ModuleMapper` builds a new module."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..tensor import Tensor
from ..tensor.dtypes import BOOL, is_float
from .fields import Frozen
from .param import Param, ParamId, RunningState
from .walker import Branch, flatten, join

if TYPE_CHECKING:
    from .module import Module


class _Walker:
    def enter_module(self, name: str, container_type: str) -> None:
        """Called before each field. The names on the way down spell a parameter's path."""

    def exit_module(self, name: str, container_type: str) -> None:
        """Called after each field."""


class ModuleVisitor(_Walker):
    """Override what you need and pass it to `Module.visit`. A tie is visited once."""

    def visit_float(self, param: Param) -> None:
        """Called for each parameter that holds floats."""

    def visit_int(self, param: Param) -> None:
        """Called for each parameter that holds integers."""

    def visit_bool(self, param: Param) -> None:
        """Called for each parameter that holds booleans."""

    def visit_state(self, state: RunningState) -> None:
        """Called for each running state."""

    def visit_constant(self, tensor: Tensor) -> None:
        """Called for each bare tensor."""


class ModuleMapper(_Walker):
    """Override what you need and pass it to `Module.map`. A tie is mapped once, for all places."""

    def map_float(self, param: Param) -> Param:
        """The new form of a parameter that holds floats; see `Param.map`."""
        return param

    def map_int(self, param: Param) -> Param:
        """The new form of a parameter that holds integers."""
        return param

    def map_bool(self, param: Param) -> Param:
        """The new form of a parameter that holds booleans."""
        return param

    def map_state(self, state: RunningState) -> RunningState:
        """The new form of a running state; see `RunningState.map`."""
        return state

    def map_constant(self, tensor: Tensor) -> Tensor:
        """The new form of a bare tensor."""
        return tensor

    def map_module(self, path: str, module: Module) -> Module:
        """The module to stand at `path`. Its fields have already been mapped."""
        return module


def _kind(leaf: Any) -> str:
    if type(leaf) is not Param:
        return "constant" if type(leaf) is Tensor else "state"
    dtype = leaf._value.dtype
    return "float" if is_float(dtype) else "bool" if dtype == BOOL else "int"


def visit(module: Module, visitor: ModuleVisitor) -> None:
    (layout, leaves), seen = flatten(module), set()

    def descend(branch: Branch) -> None:
        for key, child in branch.children:
            if child not in seen:
                seen.add(child)
                visitor.enter_module(str(key), branch.name)
                if isinstance(child, int):
                    getattr(visitor, f"visit_{_kind(leaves[child])}")(leaves[child])
                else:
                    descend(child)
                visitor.exit_module(str(key), branch.name)

    descend(layout.root)


def transform(module: Module, mapper: ModuleMapper) -> Any:
    layout, leaves = flatten(module)
    done: dict[Branch | int, Any] = {}

    def map_leaf(leaf: Any, path: str) -> Any:
        method = f"map_{_kind(leaf)}"
        own = leaf.map(lambda value: value) if type(leaf) is RunningState else leaf
        return _expect(getattr(mapper, method)(own), type(leaf), method, path)

    def map_branch(branch: Branch, path: str) -> Any:
        items = branch.items.copy()
        for key, child in branch.children:
            if child not in done:
                mapper.enter_module(str(key), branch.name)
                if isinstance(child, int):
                    done[child] = map_leaf(leaves[child], join(path, key))
                else:
                    done[child] = map_branch(child, join(path, key))
                mapper.exit_module(str(key), branch.name)
            items[key] = done[child]
        value = branch.make(items)
        if not branch.is_module:
            return value
        return _expect(mapper.map_module(path, value), Frozen, "map_module", path)

    result = map_branch(layout.root, "")
    flatten(result)  # raises if the mapper gave one id two values
    return result


def _expect(value: Any, kind: type, method: str, path: str) -> Any:
    if not isinstance(value, kind):
        name = "Module" if kind is Frozen else kind.__name__
        hint = "; to change a value, return param.map(function)" if kind is Param else ""
        raise TypeError(f"{method} returned {type(value).__name__} at {path!r}, not a {name}{hint}")
    return value


def list_param_ids(module: Module) -> list[ParamId]:
    """The id of each parameter, in order."""
    return [param.id for _, param in module.named_params()]
