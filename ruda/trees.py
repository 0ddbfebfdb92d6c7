"""The one walk over containers: lists, tuples, named tuples, dicts and dataclasses."""

import copy
import dataclasses
import types
from collections import OrderedDict, defaultdict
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


def unwalked(value: Any, items: dict[Any, Any]) -> list[Any]:
    """The attributes of a container that are not among its `children`. `rebuild` shares them."""
    if type(value) in (list, tuple, dict):
        return []
    attributes = [item for name, item in attributes_of(value).items() if name not in items]
    return [*attributes, value.default_factory] if isinstance(value, defaultdict) else attributes


def attributes_of(value: object) -> dict[str, Any]:
    """Its `__dict__`, if any. A subclass of `dict` may answer every name with `__getattr__`."""
    return vars(value) if type(value).__dictoffset__ else {}


def _is_dataclass(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__") and not isinstance(value, (Opaque, Enum))


def rebuild(like: Any, items: Iterable[Any]) -> Any:
    """A container like `like`, with `items` in the places of its children."""
    if type(like) is dict:
        return dict(zip(like, items))
    if isinstance(like, dict):
        return _dict_like(like, dict(zip(like, items)))
    if isinstance(like, (list, tuple)):
        result = sequence_of(type(like), items)
        attributes_of(result).update(attributes_of(like))
        return result
    result = copy.copy(like)
    for name, item in zip(children(like) or (), items):
        object.__setattr__(result, name, item)
    return result


def _dict_like(like: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    """None of a subclass's code runs, since its constructor may take anything."""
    base = OrderedDict if isinstance(like, OrderedDict) else dict
    result: dict[Any, Any] = base.__new__(type(like))
    for key, item in items.items():
        base.__setitem__(result, key, item)
    if isinstance(like, defaultdict) and isinstance(result, defaultdict):
        result.default_factory = like.default_factory
    if (attributes := attributes_of(like)) is like:
        object.__setattr__(result, "__dict__", result)
    else:  # some keep each item as an attribute too
        attributes_of(result).update({key: items.get(key, x) for key, x in attributes.items()})
    return result


def sequence_of(kind: type, items: Iterable[Any]) -> Any:
    """None of a subclass's code runs, since its constructor may take anything."""
    if kind is list or kind is tuple:
        return kind(items)
    if issubclass(kind, tuple):
        return allocator_of(kind)(kind, items)
    list.extend(result := allocator_of(kind)(kind), items)
    return result


def allocator_of(kind: type) -> Callable[..., Any]:
    """The nearest `__new__` of a class that is not written in Python."""
    methods = (vars(base).get("__new__") for base in kind.__mro__)
    return next(x for x in methods if isinstance(x, types.BuiltinFunctionType))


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


def copied(tree: Any) -> Any:
    """New containers around the same leaves."""
    return map_leaves(lambda leaf: leaf, tree)
