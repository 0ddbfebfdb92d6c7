"""`ModuleVisitor` reads every tensor of a module, and `ModuleMapper` builds a new module."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from ..tensor import Tensor
from ..tensor.dtypes import BOOL, is_float
from .fields import Frozen
from .param import Param, ParamId, RunningState
from .walker import Branch, flatten, join, tied

if TYPE_CHECKING:
    from .module import Module

M = TypeVar("M", bound="Module")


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


def _follows_structure(walker: _Walker) -> bool:
    """Whether it needs the way to each leaf. If not, a loop over the leaves is much faster."""
    return (
        getattr(walker.enter_module, "__func__", None) is not _Walker.enter_module
        or getattr(walker.exit_module, "__func__", None) is not _Walker.exit_module
    )


def visit(module: Module, visitor: ModuleVisitor) -> None:
    layout, leaves = flatten(module)
    if not _follows_structure(visitor):
        for leaf in leaves:
            if type(leaf) is Param and leaf._value._node is not None:  # so it holds floats
                visitor.visit_float(leaf)
            else:
                getattr(visitor, f"visit_{_kind(leaf)}")(leaf)
        return
    seen = set()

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
    maps_modules = getattr(mapper.map_module, "__func__", None) is not ModuleMapper.map_module
    if maps_modules or _follows_structure(mapper):
        return _transform_tree(layout.root, leaves, mapper)
    mapped = [
        mapper.map_float(leaf)
        if type(leaf) is Param and leaf._value._node is not None  # so it holds floats
        else _map_leaf(mapper, leaf)
        for leaf in leaves
    ]
    if list(map(type, mapped)) != layout.kinds:
        for at, (old, new) in enumerate(zip(leaves, mapped)):
            _expect(new, type(old), f"map_{_kind(old)}", layout.path(at))
    return layout.build(mapped)


def _map_leaf(mapper: ModuleMapper, leaf: Any) -> Any:
    own = RunningState._of(leaf._id, leaf.value) if type(leaf) is RunningState else leaf
    return getattr(mapper, f"map_{_kind(leaf)}")(own)


def _transform_tree(root: Branch, leaves: Sequence[Any], mapper: ModuleMapper) -> Any:
    done: dict[Branch | int, Any] = {}

    def map_child(child: Branch | int, path: str) -> Any:
        if isinstance(child, Branch):
            return map_branch(child, path)
        leaf = leaves[child]
        return _expect(_map_leaf(mapper, leaf), type(leaf), f"map_{_kind(leaf)}", path)

    def map_branch(branch: Branch, path: str) -> Any:
        items = branch.items.copy()
        for key, child in branch.children:
            if child not in done:
                mapper.enter_module(str(key), branch.name)
                done[child] = map_child(child, join(path, key))
                mapper.exit_module(str(key), branch.name)
            items[key] = done[child]
        value = branch.make(items)
        if not branch.is_module:
            return value
        return _expect(mapper.map_module(path, value), Frozen, "map_module", path)

    return tied(map_branch(root, ""))


def _expect(value: Any, kind: type, method: str, path: str) -> Any:
    if not isinstance(value, kind):
        name = "Module" if kind is Frozen else kind.__name__
        hint = "; to change a value, return param.map(function)" if kind is Param else ""
        raise TypeError(f"{method} returned {type(value).__name__} at {path!r}, not a {name}{hint}")
    return value


def list_param_ids(module: Module) -> list[ParamId]:
    """The id of each parameter, in order."""
    return [param.id for param in params_of(module)]


def named_leaves(module: Module) -> list[tuple[list[str], Any]]:
    """Each parameter, running state and constant, with all its paths."""
    layout, leaves = flatten(module)
    return list(zip(layout.places, leaves))


def named_modules(module: Module) -> Iterator[tuple[str, Module]]:
    """The module and each one in it, outermost first. A tied one comes once for each place."""

    def descend(branch: Branch, value: Any, path: str) -> Iterator[tuple[str, Module]]:
        if branch.is_module:
            yield path, value
        for key, child in branch.children:
            if isinstance(child, Branch):
                item = (vars(value) if branch.is_module else value)[key]
                yield from descend(child, item, join(path, key))

    return descend(flatten(module)[0].root, module, "")


def paths_by_id(module: Module) -> dict[ParamId, list[str]]:
    """The paths of parameters and states. It is one object for as long as no path or id changes."""
    return flatten(module)[0].paths_by_id


def params_of(module: Module) -> list[Param]:
    layout, leaves = flatten(module)
    return [leaves[at] for at in layout.params]


def cuts_of(module: Module) -> dict[ParamId, Any]:
    """The `distributed.pieces.Cut` of each sharded parameter."""
    return {param.id: cut for param in params_of(module) if (cut := param._mapper.cut)}


def running_states(module: Module) -> list[RunningState]:
    layout, leaves = flatten(module)
    return [leaves[at] for at in layout.states]


class _ValueMapper(ModuleMapper):
    def __init__(self, values: Mapping[ParamId, Tensor]) -> None:
        self.values = values

    def map_float(self, param: Any) -> Any:
        if (new := self.values.get(param.id)) is None:
            return param
        return param.map(lambda old: new._move(old.backend, old.dtype))

    map_int = map_bool = map_float

    def map_state(self, state: RunningState) -> Any:
        return self.map_float(state)


def replace_values(module: M, values: Mapping[ParamId, Tensor]) -> M:
    """The module with other values for some ids, each on its leaf's backend and in its dtype."""
    result: M = transform(module, _ValueMapper(values))
    return result


def with_weights_at_hand(module: M) -> M:
    """For a `forward` that loops: any sharded weight is gathered now, and not in every turn."""
    if not cuts_of(module):
        return module
    layout, leaves = flatten(module)
    result: M = layout.build([x._at_hand() if type(x) is Param else x for x in leaves])
    return result
