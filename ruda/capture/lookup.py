"""Python's rules for attributes and items, followed without running the user's code."""

from __future__ import annotations

import inspect
import operator
import re
import types
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..module.fields import Frozen
from ..tensor import Tensor
from . import origins
from .places import ABSENT, ClassAttribute, DictItem, ListItem, Measure, Place, Slot
from .reads import ATOMS, REFLECTIVE, REFLECTIVE_NAMES, Reads, fields_of, is_changeable
from .snapshots import FROZEN, PLAIN, PLAIN_KINDS, snapshot
from .trace import Scalar, is_proxy


class Operand(NamedTuple):
    """A value on a frame's stack.

    An int that was loaded from an outside place has that place and its value as `source`, and so
    does a sum that starts from it. It is guarded only once it goes anywhere but back to its place.
    """

    value: Any
    source: tuple[Place, object] | None = None
    awaits: types.CodeType | None = None  # of the function that is about to return this value

    def counts(self, place: Place) -> bool:
        return self.source is not None and self.source[0] == place


UNKNOWN = Operand(object())


def result_of(function: Any) -> Operand:
    """The result of a watched function, which its own frame will tell."""
    is_suspended = function.__code__.co_flags & _SUSPENDING
    return UNKNOWN if is_suspended else Operand(UNKNOWN.value, awaits=function.__code__)


_IN_C = (types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType)
_BINDING = (*_IN_C, types.FunctionType, staticmethod, classmethod)
_SUSPENDING = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# A guard on a whole container is quicker than many on its parts. The first is in bytes.
_SMALL_ARRAY, _FEW_ITEMS = 2**18, 64
_FIELD_WITH_ATTRIBUTE = re.compile(r"\{[^:{}]*\.")  # as in "{config.rate}"
_SIZED = (list, dict, set, tuple)
_ARRAY_FORM = ("shape", "dtype", "ndim", "size")


class Lookup:
    def __init__(self, reads: Reads) -> None:
        self.reads = reads

    def load(self, place: Place) -> Operand:
        value = place.get()
        if type(value) is int and not self.reads.writes.is_assigned(place):
            return Operand(value, (place, value))
        return Operand(self.reads.read(place))

    def settle(self, operand: Operand) -> Any:
        """The value, which the code now depends on, though not on what is inside it."""
        if operand.source is not None:
            self.reads.depend_on(*operand.source)
        return operand.value

    def use(self, operand: Operand) -> None:
        self.reads.use(self.settle(operand))

    # Attributes

    def attribute(self, operand: Operand, name: str) -> Operand:
        found = self._attribute(self.settle(operand), name)
        self.reads.is_seeded |= name == "seed" and type(found.value) not in PLAIN
        return found

    def _attribute(self, owner: Any, name: str) -> Operand:
        kind = type(owner)
        if owner is UNKNOWN.value:
            self.reads.read_name(name)
        if kind is Tensor and name == "shape":
            return Operand(owner.shape)
        if kind is str and name.startswith("format") and _FIELD_WITH_ATTRIBUTE.search(owner):
            self.reads.reflect()
        if kind in ATOMS:
            self.reads.has_ids |= name in ("id", "consume")
            return UNKNOWN
        if issubclass(kind, type):
            return self._of_class(owner, name)
        found, is_outside = _static(kind, name), self.reads.is_outside(owner)
        if type(_static(kind, "__getattribute__")) not in _IN_C:
            return self._computed(owner, name)
        if type(found) in (types.MemberDescriptorType, types.GetSetDescriptorType):
            return self._slot(owner, name)
        if not hasattr(type(found), "__set__"):
            fields = fields_of(owner)
            own = Operand((fields or {}).get(name, ABSENT))
            if issubclass(kind, Frozen):
                self.reads.meet(own.value if is_outside else None, f"{kind.__name__}.{name}")
            elif is_outside and (fields is not None or found is ABSENT):
                own = self.load(self.reads.attribute(owner, name))
            if own.value is not ABSENT:
                return own
        return self._bound(self._inherited(kind, name), owner, name)

    def _of_class(self, kind: type, name: str) -> Operand:
        found = self._inherited(kind, name)
        if type(found.value) in _BINDING:
            return Operand(found.value.__get__(None, kind))
        is_plain = found.value is not ABSENT and not hasattr(type(found.value), "__get__")
        if is_plain and _static(type(kind), name) is ABSENT:
            return found
        self.use(found)
        return self._computed(kind, name)

    def _inherited(self, kind: type, name: str) -> Operand:
        for base in kind.__mro__:
            is_guarded = is_changeable(base) and self.reads.is_outside(base)
            found = Operand(vars(base).get(name, ABSENT))
            found = self.load(ClassAttribute(base, name)) if is_guarded else found
            if found.value is not ABSENT:
                return found
        return Operand(ABSENT)

    def _bound(self, found: Operand, owner: object, name: str) -> Operand:
        value, kind = found.value, type(found.value)
        if kind in _BINDING:
            return Operand(value.__get__(owner, type(owner)))
        if kind is property and origins.is_watched(value.fget):
            return result_of(value.fget)
        if value is not ABSENT and not hasattr(kind, "__get__"):
            return found
        self.use(found)
        return self._computed(owner, name)

    def _computed(self, owner: object, name: str) -> Operand:
        self.reads.use(owner)
        self.reads.read_name(name)
        return UNKNOWN

    def _slot(self, owner: object, name: str) -> Operand:
        if isinstance(owner, np.ndarray) and name not in _ARRAY_FORM:
            return self._computed(owner, name)
        place = Slot(owner, name, f"{type(owner).__name__}.{name}")
        if (value := place.get()) is not place.get() and snapshot(value) != snapshot(place.get()):
            return self._computed(owner, name)  # C code makes it anew each time
        return self.load(place) if self.reads.is_outside(owner) else Operand(value)

    def attribute_to_store(self, operand: Operand, name: str) -> Place | None:
        """The outside place that an assignment writes, if it is known to write just that."""
        owner = self.settle(operand)
        found = _static(type(owner), name)
        hooks = [_static(type(owner), hook) for hook in ("__setattr__", "__delattr__")]
        is_hooked = any(type(hook) not in _IN_C for hook in hooks)
        is_computed = (
            hasattr(type(found), "__set__") and type(found) is not types.MemberDescriptorType
        )
        if owner is UNKNOWN.value or is_hooked or is_computed:
            self._computed(owner, name)
            return None
        return self.reads.attribute(owner, name) if self.reads.is_outside(owner) else None

    # Items

    def item(self, container: Operand, key: Operand) -> Operand:
        owner, index = self.settle(container), self.settle(key)
        if (place := self._item_place(owner, index)) is not None:
            is_outside = self.reads.is_outside(owner) and not isinstance(owner, FROZEN)
            found = self.load(place) if is_outside else Operand(place.get())
            if self.reads.is_outside(owner) and not is_outside:
                self.reads.meet(found.value, place.name)
            if found.value is not ABSENT or type(owner) is dict:  # else `__missing__` may run
                return found
        if type(owner) is list and type(index) is slice and self._read_few(owner, index):
            return UNKNOWN
        if (part := self._part_of_array(owner, index)) is not None:
            self.reads.take(part, self.reads.name_of(owner))
            return UNKNOWN
        self.use(container)
        self.use(key)
        return UNKNOWN

    def _read_few(self, items: list[object], part: slice) -> bool:
        """Read the items of a short slice one by one. Returns whether it was one."""
        if not is_basic_index(part) or part.step == 0 or self.reads.writes.is_log(items):
            return False
        positions = range(len(items))[part]
        if is_short := len(positions) <= _FEW_ITEMS:
            self._size(items, len)
            for at in positions:
                self.use(self.item(Operand(items), Operand(at)))
        return is_short

    def _part_of_array(self, owner: object, index: object) -> object:
        """A view of what a basic index reads of a large outside array, or None."""
        if type(owner) is not np.ndarray or owner.nbytes <= _SMALL_ARRAY:
            return None
        parts = index if type(index) is tuple else (index,)
        if not self.reads.is_outside(owner) or not all(map(is_basic_index, parts)):
            return None
        try:
            return owner[(*parts, None)]  # the new axis makes it a view even for one element
        except (IndexError, ValueError):
            return None

    def entry(self, owner: object, key: Operand) -> Place | None:
        """The place of an item of an outside dict, which one of its methods reads and writes."""
        is_plain = type(owner) in (dict, defaultdict) and self.reads.is_outside(owner)
        return self._item_place(owner, self.settle(key)) if is_plain else None

    def contains(self, container: Operand, key: Operand) -> None:
        owner, value = self.settle(container), self.settle(key)
        is_outside = self.reads.is_outside(owner)
        if type(owner) is dict:
            self.settle(self.item(container, key))
        elif type(owner) is set and is_outside and _is_plain_key(value):
            test = operator.methodcaller("__contains__", value)
            self.reads.read(Measure(owner, test, self.reads.name_of(owner)))
        else:
            self.use(container)
            self.use(key)
            self.reads.compare(owner if type(owner) in (list, tuple) and is_outside else ())

    def test(self, operand: Operand) -> None:
        """The code asks whether a value is true."""
        value = self.settle(operand)
        if type(value) in _SIZED:
            self._size(value, bool)
        elif any(_static(type(value), name) is not ABSENT for name in ("__bool__", "__len__")):
            self.use(operand)

    def item_to_store(self, container: Operand, key: Operand, deletes: bool) -> Place | None:
        owner, index = self.settle(container), self.settle(key)
        place = self._item_place(owner, index)
        moves_items = deletes and place is not None and self.moves_items(place)
        if place is None or moves_items or type(_static(type(owner), "__setitem__")) not in _IN_C:
            self.use(container)
            self.use(key)
            return None
        if type(place) is ListItem:
            self._size(owner, len)
        return place if self.reads.is_outside(owner) else None

    def moves_items(self, place: Place) -> bool:
        """Whether deleting it loses an order that storing the value again would not bring back."""
        before = self.reads.writes.value_before(place, place.get())
        return type(place) is ListItem or before is not ABSENT

    def _item_place(self, owner: Any, key: Any) -> Place | None:
        kind = type(owner)
        if not issubclass(kind, dict | list | tuple) or not _is_plain_key(key):
            return None
        if type(_static(kind, "__getitem__")) not in _IN_C or self.reads.writes.is_log(owner):
            return None
        name = f"{self.reads.name_of(owner)}[{key!r}]"
        if issubclass(kind, dict):
            return DictItem(owner, key, name)
        if type(key) is not int or not -len(owner) <= key < len(owner):
            return None
        if key < 0:
            self._size(owner, len)
        return ListItem(owner, key % len(owner), name)

    def _size(self, owner: object, measure: Callable[[Any], object]) -> None:
        writes = self.reads.writes
        has_changed = writes.is_log(owner) or (type(owner) is dict and writes.is_written(owner))
        if has_changed or id(owner) in writes.watched:
            self.reads.use(owner)
        elif self.reads.is_outside(owner):
            self.reads.read(Measure(owner, measure, f"the length of {self.reads.name_of(owner)}"))

    # Built-in functions

    def call(self, function: Any, args: list[Operand]) -> Operand | None:
        """The result of a call that reads only a part of its arguments, or None for another."""
        first = self.settle(args[0]) if args else None
        is_array = type(first) is np.ndarray and first.ndim > 0
        if function is len and (is_array or type(first) in _SIZED):
            self._size(first, len)
            return UNKNOWN
        if function is type and len(args) == 1 and type(first) is Scalar:
            return Operand(Scalar)
        if type(function) is types.WrapperDescriptorType:  # such as `object.__setattr__`
            is_reflective = function.__name__ in REFLECTIVE_NAMES
            return self._reflective(setattr, args) if is_reflective and args else None
        if type(function) is not types.BuiltinMethodType or not args:
            return None
        if function in REFLECTIVE:
            return self._reflective(function, args)
        if type(function.__self__) is dict and function.__name__ == "get":
            found = self.item(Operand(function.__self__), args[0])
            for default in args[1:]:
                self.use(default)
            return UNKNOWN if found.value is ABSENT else found
        return None

    def _reflective(self, function: object, args: list[Operand]) -> Operand | None:
        owner, name = args[0].value, args[1].value if len(args) > 1 else None
        for operand in args[1:]:
            self.use(operand)
        if function in (getattr, hasattr) and type(name) is str:
            found = self.attribute(args[0], name)
            if function is getattr and found.value is not ABSENT:
                return found
            self.settle(found)
            return UNKNOWN
        if owner is UNKNOWN.value:
            return None
        self.reads.expose(owner)
        return self._computed(owner, name) if type(name) is str else UNKNOWN

    def hand_to_c(self, operands: list[Operand]) -> None:
        """Code that is not Python gets these objects, and may read any of their attributes."""
        for value in map(self.settle, operands):
            if type(value) not in ATOMS and not issubclass(type(value), type | types.ModuleType):
                self.reads.expose(value)


def _static(kind: type, name: str) -> Any:
    """What a class or one of its bases defines under this name."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), ABSENT)


def is_basic_index(index: object) -> bool:
    bounds = (index.start, index.stop, index.step) if type(index) is slice else (index,)
    return index is Ellipsis or all(x is None or type(x) is int for x in bounds)


def _is_plain_key(key: object) -> bool:
    """Whether it is known, and hashing it runs none of the user's code."""
    if type(key) is tuple:
        return all(map(_is_plain_key, key))
    is_plain = issubclass(type(key), (*PLAIN_KINDS, type)) and type(key) is not slice
    return is_plain and not is_proxy(key)
