"""The attributes that an object stores, read and set without running its class's code."""

from __future__ import annotations

import contextlib
import functools
import types
from collections import defaultdict
from typing import Any

from .containers import CHANGEABLE, refill


def attributes_in(owner: object) -> dict[str, Any]:
    """Those in its `__dict__` and its slots. A dict that is its own `__dict__` has only items."""
    own = _own_dict(owner)
    attributes = {} if own is owner else dict(own)
    for name, slot in _slots_of(owner).items():
        with contextlib.suppress(AttributeError):  # it is empty
            attributes[name] = slot.__get__(owner)
    return attributes


def unwalked(container: object, items: dict[Any, Any]) -> dict[str, Any]:
    """The attributes that are not also among the `items` that `trees.children` gives."""
    if type(container) in (list, tuple, dict):
        return {}
    attributes = attributes_in(container).items()
    return {name: x for name, x in attributes if name not in items or items[name] is not x}


def set_attribute(owner: object, name: str, value: object) -> None:
    if name in (slots := _slots_of(owner)):
        slots[name].__set__(owner, value)
    else:
        dict.__setitem__(_own_dict(owner), name, value)


def delete_attribute(owner: object, name: str) -> None:
    if name in (slots := _slots_of(owner)):
        slots[name].__delete__(owner)
    else:
        dict.__delitem__(_own_dict(owner), name)


def is_own_dict(owner: object) -> bool:
    return _own_dict(owner) is owner


def assembled(kind: type, items: Any, attributes: dict[str, object], is_own_dict: bool) -> Any:
    """An object of this class. Its constructor does not run, since it may take anything."""
    methods = (vars(base).get("__new__") for base in kind.__mro__)
    allocate = next(x for x in methods if isinstance(x, types.BuiltinFunctionType))
    result = allocate(kind, items) if issubclass(kind, tuple) else allocate(kind)
    if isinstance(result, CHANGEABLE):
        refill(result, items)
    if is_own_dict:
        object.__setattr__(result, "__dict__", result)
    for name, value in attributes.items():
        set_attribute(result, name, value)
    return result


def _own_dict(owner: object) -> dict[str, Any]:
    """A subclass of `dict` may answer every name with `__getattr__`, so the class is asked."""
    return vars(owner) if type(owner).__dictoffset__ else {}


def _slots_of(owner: object) -> dict[str, types.MemberDescriptorType]:
    kind: Any = type(owner)
    return _slots(kind)


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> dict[str, types.MemberDescriptorType]:
    bases = [x for x in reversed(kind.__mro__) if "__slots__" in vars(x) or x is defaultdict]
    members = (member for base in bases for member in vars(base).items())
    return {name: x for name, x in members if type(x) is types.MemberDescriptorType}
