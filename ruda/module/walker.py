"""The one walk over a module. It yields the leaves, and a layout that takes others in their place.

Visitors, mappers, records, optimizers and capture all work from these two. A module is frozen, so
the walk is done once, and a module built from a layout inherits it.
"""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from ..tensor import Tensor
from .fields import Frozen, FrozenDict, FrozenList, retuple
from .param import Param, RunningState

Leaf: TypeAlias = Param | RunningState | Tensor
_set = object.__setattr__


class Branch:
    """A module or container: its plain items, and a leaf's number or a branch for the rest."""

    __slots__ = ("children", "is_module", "items", "kind", "unchanging")

    def __init__(self, kind: type, items: Any, children: list[tuple[Any, Branch | int]]) -> None:
        self.kind, self.items, self.children = kind, items, children
        self.is_module = issubclass(kind, Frozen)
        self.unchanging: Any = None  # the value itself, if there is no leaf below it

    @property
    def name(self) -> str:
        names: dict[type, str] = {FrozenList: "list", FrozenDict: "dict"}
        return names.get(self.kind, self.kind.__name__)

    def make(self, items: Any) -> Any:
        if not self.is_module:
            return retuple(self.kind, items)
        module: Any = object.__new__(self.kind)
        _set(module, "__dict__", items)
        _set(module, "_is_frozen", True)
        return module

    def build(self, leaves: Sequence[Any]) -> Any:
        if self.unchanging is not None:
            return self.unchanging
        items = self.items.copy()
        for key, child in self.children:
            items[key] = leaves[child] if type(child) is int else child.build(leaves)  # type: ignore[union-attr]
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
    """The structure of a module, without its leaves."""

    def __init__(self, root: Branch, leaves: Sequence[Leaf]) -> None:
        self.root, self._count = root, len(leaves)
        self.params = [at for at, leaf in enumerate(leaves) if type(leaf) is Param]
        self.signature: Any = None  # kept here by `ruda.compile`
        self.states = [at for at, leaf in enumerate(leaves) if type(leaf) is RunningState]

    @functools.cached_property
    def places(self) -> list[list[str]]:
        """The paths of each leaf. A tied one has several."""
        places: list[list[str]] = [[] for _ in range(self._count)]
        for path, child in self.root.walk():
            if isinstance(child, int):
                places[child].append(path)
        return places

    def path(self, leaf: int) -> str:
        return self.places[leaf][0]

    def build(self, leaves: Sequence[Any]) -> Any:
        """The module with these leaves, each of the same type as the one it stands for."""
        module = self.root.build(leaves)
        if leaves:
            _set(module, "_flat", (self, leaves))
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
        flat = Layout(root, walk.leaves), walk.leaves
        if walk.leaves and hasattr(module, "_is_frozen"):
            _set(module, "_flat", flat)
    return flat


class _Walk:
    def __init__(self) -> None:
        self.leaves: list[Any] = []
        self._first: dict[Any, tuple[int, str]] = {}
        self._branches: dict[int, Branch | None] = {}

    def leaf(self, leaf: Any, path: str) -> int:
        key = (id(leaf),) if type(leaf) is Tensor else leaf._id
        at, first_path = self._first.setdefault(key, (len(self.leaves), path))
        if at == len(self.leaves):
            self.leaves.append(leaf)
        first = self.leaves[at]
        if first is not leaf and (type(leaf) is not Param or first._value is not leaf._value):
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
