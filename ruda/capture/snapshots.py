"""Values in a form that compares equal for as long as they would give the same trace."""

from __future__ import annotations

import array
import decimal
import enum
import marshal
import pathlib
import types
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from .. import trees
from ..module.fields import FrozenDict, FrozenList
from ..settings import is_built_in
from ..tensor import Backend
from .attributes import attributes_in, unwalked
from .containers import CHANGEABLE, contents_of

PLAIN = (bool, int, float, complex, str, bytes, types.NoneType, range, slice)
_IMMUTABLE = (decimal.Decimal, pathlib.PurePath)
PLAIN_KINDS = (*PLAIN, *_IMMUTABLE, np.generic, np.dtype, enum.Enum, Backend)
METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
METHODS += tuple(types.BuiltinMethodType.__subclasses__())  # type: ignore[assignment]
FROZEN = (tuple, frozenset, FrozenList, FrozenDict)
BUFFERS = (np.ndarray, bytearray, array.array, memoryview)
_MARSHALLED = {bool, int, float, str, bytes, types.NoneType}


class Same:
    """Equal only for the very same object."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is Same and other.value is self.value

    def __repr__(self) -> str:
        return f"<{type(self.value).__name__} at {id(self.value):#x}>"


def items_of(value: Any, contents: Any = None) -> Collection[object] | None:
    """All that a container holds, with a dict's keys and a subclass's attributes, or else None.

    `contents`, a plain list or dict, stands in for its present items.
    """
    kind, contents = type(value), value if contents is None else contents
    if kind is list or kind is tuple:
        return contents  # type: ignore[no-any-return]
    if issubclass(kind, CHANGEABLE) and contents is value and kind is not dict:
        contents = contents_of(value)
    if issubclass(kind, dict):
        return [*contents.keys(), *contents.values(), *unwalked(value, value).values()]
    if issubclass(kind, list | tuple | set | frozenset | deque):
        return [*contents, *unwalked(value, {}).values()]
    if kind is np.ndarray and value.dtype == object:
        return list(value.flat)
    if (fields := trees.children(value)) is None:
        return None
    attributes = attributes_in(value) | fields
    return [*attributes, *attributes.values()]


def snapshot(
    value: Any, earlier: Mapping[int, object] = {}, ancestors: tuple[int, ...] = ()
) -> object:
    """Numbers, arrays and containers by their contents, and other objects by their identity.

    `earlier` has contents to take in place of the present ones, by the `id` of their container.
    """
    kind = type(value)
    if issubclass(kind, PLAIN_KINDS):
        return kind, repr(value) if issubclass(kind, float | np.floating) else value
    if kind in METHODS or kind is Same:  # a method is made anew on each access, but equal
        return value
    if id(value) in ancestors:
        return ancestors.index(id(value))
    if (items := items_of(value, earlier.get(id(value)))) is not None:
        if _MARSHALLED.issuperset(map(type, items)):  # many times quicker for a long list
            return kind, marshal.dumps(list(items), 2)
        ancestors = (*ancestors, id(value))
        return kind, [snapshot(item, earlier, ancestors) for item in items]
    if issubclass(kind, BUFFERS) and not is_read_only(value):
        values = np.asarray(value)
        return kind, values.shape, values.dtype, values.tobytes()
    return Same(value)


def identity(value: object) -> object:
    """Like `snapshot`, but what can change in place is taken by its identity."""
    kind = type(value)
    if issubclass(kind, PLAIN_KINDS) or kind in METHODS:
        return snapshot(value)
    if (issubclass(kind, FROZEN) or is_built_in(kind)) and (items := items_of(value)) is not None:
        return kind, list(map(identity, items))
    return Same(value)


def is_read_only(value: object) -> bool:
    """Whether it is an array that cannot be written, either directly or through its base."""
    if not isinstance(value, np.ndarray) or value.flags.writeable:
        return False
    base: object = value.base
    base = base.obj if type(base) is memoryview else base
    return is_read_only(base) if isinstance(base, BUFFERS) else True


def has_state(function: types.FunctionType) -> bool:
    """Whether it holds values of its own, beside its code and its globals."""
    return bool(function.__closure__ or function.__defaults__ or function.__kwdefaults__)
