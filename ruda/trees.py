"""The one walk over containers: lists, tuples, named tuples, dicts and dataclasses."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from typing import Any

import numpy as np


class Opaque:
    """A base for classes whose objects are leaves even if they are dataclasses."""

    __slots__ = ()


def children(value: Any) -> dict[Any, Any] | None:
    """A container's items by position, key or attribute, or None for a leaf."""
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    if not _is_dataclass(value):
        return None
    names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    items = {name: getattr(value, name) for name in names}
    # Of the attributes that are not fields, numbers and arrays are mostly derived settings, and a
    # container may well lead back to the dataclass.
    for name, item in getattr(value, "__dict__", {}).items():
        if not (
            isinstance(item, list | tuple | dict | float | np.ndarray | np.generic)
            or _is_dataclass(item)
        ):
            items[name] = item
    return items


def _is_dataclass(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__") and not isinstance(value, (Opaque, Enum))


def rebuild(like: Any, items: Iterable[Any]) -> Any:
    """A container like `like`, with `items` in the places of its children.

    A dict becomes a plain one, unless it is a dataclass too. A tuple with other items works out its
    attributes anew, in its constructor, while a list or a dataclass keeps them.
    """
    if type(like) in (list, tuple):
        return type(like)(items)
    if isinstance(like, tuple):
        items = tuple(items)
        is_same = len(items) == len(like) and all(map(operator.is_, items, like))
        return like if is_same else sequence_of(type(like), items)
    if isinstance(like, list):
        list.__setitem__(other := copy.copy(like), slice(None), items)
        return other
    if isinstance(like, dict):
        table = dict(zip(like, items))
        return _dataclass_dict(like, table) if _is_dataclass(like) else table
    result = copy.copy(like)
    for name, item in zip(children(like) or (), items):
        object.__setattr__(result, name, item)
    return result


def _dataclass_dict(like: dict[Any, Any], table: dict[Any, Any]) -> dict[Any, Any]:
    """Such a class keeps its fields both as attributes and as items."""
    result = type(like).__new__(type(like))
    vars(result).update({name: table.get(name, item) for name, item in vars(like).items()})
    for key, item in table.items():
        result[key] = item
    return result


def sequence_of(kind: type, items: Iterable[Any]) -> Any:
    if not hasattr(kind, "_fields"):
        return kind(items)
    code = getattr(kind.__new__, "__code__", None)
    if code and code.co_argcount == 1 and code.co_kwonlyargcount:  # it takes only keywords
        return kind(**dict(zip(kind._fields, items)))
    return kind(*items)


def map_leaves(
    function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """New containers with `function` applied to each leaf. `is_leaf` stops the walk early."""
    items = None if is_leaf and is_leaf(tree) else children(tree)
    if items is None:
        return function(tree)
    return rebuild(tree, [map_leaves(function, item, is_leaf) for item in items.values()])


def nodes(tree: Any, _ancestors: tuple[int, ...] = ()) -> Iterator[Any]:
    """The tree and everything in it, containers included. A way back is not followed."""
    yield tree
    if id(tree) not in _ancestors:
        for child in (children(tree) or {}).values():
            yield from nodes(child, (*_ancestors, id(tree)))


def leaves(tree: Any) -> list[Any]:
    """In order. None stands for nothing, and is no leaf."""
    return [x for x in nodes(tree) if x is not None and children(x) is None]


def with_leaves(tree: Any, new: Iterable[Any]) -> Any:
    """New containers with other values in the places of `leaves(tree)`."""
    rest = iter(new)
    return map_leaves(lambda x: None if x is None else next(rest), tree)


def copied(tree: Any) -> Any:
    """New containers around the same leaves."""
    return map_leaves(lambda leaf: leaf, tree)
