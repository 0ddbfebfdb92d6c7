"""The one walk over a module. It yields the leaves, and a layout that takes others in their place.

Visitors, mappers, records and `ruda.compile` work from these two. A module is frozen, so the walk
is done once, and a module built from a layout inherits it.
"""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..tensor import Tensor
from ..trees import sequence_of
from .fields import Frozen, FrozenDict, FrozenList
from .param import Param, ParamId, RunningState

# A frozen module refuses `setattr`, and these are quicker than `object.__setattr__`.
_set_fields, _set_frozen, _set_flat = (
    vars(Frozen)[name].__set__ for name in ("__dict__", "_is_frozen", "_flat")
)


class Branch:
    """A module or container: its plain items, and a leaf's number or a branch for the rest."""

    __slots__ = ("_branches", "_leaves", "children", "is_module", "items", "kind", "unchanging")

    def __init__(self, kind: type, items: Any, children: list[tuple[Any, Branch | int]]) -> None:
        self.kind, self.items, self.children = kind, items, children
        self._leaves = [(key, child) for key, child in children if isinstance(child, int)]
        self._branches = [(key, child) for key, child in children if isinstance(child, Branch)]
        self.is_module = issubclass(kind, Frozen)
        self.unchanging: Any = None  # the value itself, if there is no leaf below it

    @property
    def name(self) -> str:
        names: dict[type, str] = {FrozenList: "list", FrozenDict: "dict"}
        return names.get(self.kind, self.kind.__name__)

    def make(self, items: Any) -> Any:
        if not self.is_module:
            return FrozenList(items) if self.kind is FrozenList else sequence_of(self.kind, items)
        module: Any = object.__new__(self.kind)
        _set_fields(module, items)
        _set_frozen(module, True)
        return module

    def build(self, leaves: Sequence[Any]) -> Any:
        if self.unchanging is not None:
            return self.unchanging
        items = self.items.copy()
        for key, at in self._leaves:
            items[key] = leaves[at]
        for key, branch in self._branches:
            items[key] = branch.build(leaves)
        return self.make(items)

    def walk(self, path: str = "") -> Iterator[tuple[str, Branch | int]]:
        """This branch and every place below it, with dotted paths."""
        yield path, self
        for key, child in self.children:
            if isinstance(child, int):
                yield join(path, key), child
            else:
                yield from child.walk(join(path, key))


def join(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


class Layout:
    """The structure of a module and the ids of its leaves, without their values."""

    def __init__(self, root: Branch, leaves: Sequence[Any], has_copies: bool) -> None:
        self.has_copies = has_copies  # of one running state, in the module that was walked
        self.root, self.kinds = root, list(map(type, leaves))
        self.params = [at for at, kind in enumerate(self.kinds) if kind is Param]
        self.states = [at for at, kind in enumerate(self.kinds) if kind is RunningState]
        self._with_id = [at for at, kind in enumerate(self.kinds) if kind is not Tensor]
        self._ids = [leaves[at]._id for at in self._with_id]
        self.signature: Any = None  # kept here by `ruda.compile`

    @functools.cached_property
    def places(self) -> list[list[str]]:
        """The paths of each leaf. A tied one has several."""
        places: list[list[str]] = [[] for _ in self.kinds]
        for path, child in self.root.walk():
            if isinstance(child, int):
                places[child].append(path)
        return places

    @functools.cached_property
    def paths_by_id(self) -> dict[ParamId, list[str]]:
        return {id: self.places[at] for at, id in zip(self._with_id, self._ids)}

    def path(self, leaf: int) -> str:
        return self.places[leaf][0]

    def build(self, leaves: Sequence[Any]) -> Any:
        """The module with these leaves, each of the same type as the one it stands for."""
        module = self.root.build(leaves)
        if [leaves[at]._id for at in self._with_id] != self._ids:
            return tied(module)  # other ids make another layout
        if leaves:
            _set_flat(module, (self, leaves))
        return module


def flatten(module: Any) -> tuple[Layout, Sequence[Any]]:
    try:
        flat: tuple[Layout, Sequence[Any]] = module._flat
    except AttributeError:
        if not isinstance(module, Frozen):
            raise TypeError(f"expected a Module, got {type(module).__name__}") from None
        walk = _Walk()
        root = walk.branch(module, "")
        assert root is not None
        flat = Layout(root, walk.leaves, walk.has_copies), walk.leaves
        if walk.leaves and hasattr(module, "_is_frozen"):
            _set_flat(module, flat)
    return flat


def tied(module: Any) -> Any:
    """The module with equal copies of a running state as one. Raises if an id has two values."""
    layout, leaves = flatten(module)
    return layout.build(leaves) if layout.has_copies else module


def with_own_states(module: Any, source: Any) -> Any:
    """`module` with copies of the running states that it shares with `source`.

    What holds none of them stays the same object.
    """
    layout, leaves = flatten(module)
    shared = set(map(id, flatten(source)[1])) if layout.states else ()
    new: dict[Branch | int, Any]
    new = {at: leaves[at]._copy() for at in layout.states if id(leaves[at]) in shared}

    def rebuilt(node: Branch | int, value: Any) -> Any:
        if isinstance(node, Branch) and node not in new:
            old, items = vars(value) if node.is_module else value, node.items.copy()
            for key, child in node.children:
                items[key] = rebuilt(child, old[key])
            if any(items[key] is not old[key] for key, _ in node.children):
                new[node] = node.make(items)
        return new.get(node, value)

    return rebuilt(layout.root, module) if new else module


class _Walk:
    def __init__(self) -> None:
        self.leaves: list[Any] = []
        self.has_copies = False
        self._first: dict[Any, tuple[int, str]] = {}
        self._branches: dict[int, Branch | None] = {}

    def leaf(self, leaf: Any, path: str) -> int:
        key = (id(leaf),) if type(leaf) is Tensor else leaf._id
        at, first_path = self._first.setdefault(key, (len(self.leaves), path))
        if at == len(self.leaves):
            self.leaves.append(leaf)
        first = self.leaves[at]
        self.has_copies |= first is not leaf and type(leaf) is RunningState
        if first is not leaf and not _are_one(first._value, leaf._value):
            raise ValueError(
                f"{first_path} and {path} have one id but are two values. For separate weights "
                "use clone() or load with keep_ids=False; to tie them use one Param in both places"
            )
        return at

    def branch(self, value: Any, path: str) -> Branch | None:
        if id(value) in self._branches:  # a layer that is used twice
            if self._branches[id(value)] is None:
                raise ValueError(f"{path} refers to a module that contains it")
            return self._branches[id(value)]
        is_module = isinstance(value, Frozen)
        items: Any = vars(value) if is_module else value
        items = dict(items) if isinstance(items, dict) else list(items)
        self._branches[id(value)], children = None, []
        for key, item in list(items.items() if isinstance(items, dict) else enumerate(items)):
            child: Branch | int | None = None
            if isinstance(item, Param | RunningState | Tensor):
                child = self.leaf(item, join(path, key))
            elif isinstance(item, Frozen | list | tuple | dict):
                child = self.branch(item, join(path, key))
            if child is not None:
                children.append((key, child))
                items[key] = None
        if not children and not is_module:
            del self._branches[id(value)]
            return None
        _check_keys([key for key, _ in children], path)
        plain: dict[type, type] = {list: FrozenList, dict: FrozenDict}
        branch = self._branches[id(value)] = Branch(
            plain.get(type(value), type(value)), items, children
        )
        if all(type(child) is Branch and child.unchanging is not None for _, child in children):
            branch.unchanging = value
        return branch


def _are_one(a: Tensor, b: Tensor) -> bool:
    """Lazy first weights are new tensors where others are shared, as after two `valid()` calls."""
    return a is b or (a.backend == b.backend and a._value is b._value and a._node is b._node)


def _check_keys(keys: list[Any], path: str) -> None:
    names = [str(key) for key in keys if isinstance(key, str | int) and "." not in str(key)]
    if len(set(names)) != len(keys):
        raise ValueError(f"{path}: the keys {keys} must be distinct ints, or strings with no dot")


def matches(pattern: str, paths: Iterable[str]) -> bool:
    """Whether a glob fits one of the paths, or a module that contains it.

    `*` also spans dots, and `*.bias` also fits a plain `bias`.
    """
    return any(
        fnmatch.fnmatchcase(form, glob)
        for path in paths
        for form in (path, "." + path)
        for glob in (pattern, pattern + ".*")
    )
