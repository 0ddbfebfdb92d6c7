"""Places where Python keeps a value: variables, attributes and items."""

from __future__ import annotations

import functools
from collections.abc import Callable

from .containers import update

ABSENT = object()  # what a place without a value holds


class Place:
    """`get` runs none of the user's code. It is an attribute so that guards can call it quickly."""

    __slots__ = ("get", "key", "name", "owner")
    get: Callable[[], object]

    def __init__(self, owner: object, key: object, name: str) -> None:
        self.owner, self.key, self.name = owner, key, name

    def set(self, value: object) -> None:
        """Store a value, or remove it for `ABSENT`."""
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and (id(other.owner), other.key) == self._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def _identity(self) -> tuple[int, object]:
        return id(self.owner), self.key


class DictItem(Place):
    """An item of a dict, which includes a global and an attribute of an instance."""

    __slots__ = ()
    owner: dict[object, object]

    def __init__(self, owner: dict[object, object], key: object, name: str) -> None:
        super().__init__(owner, key, name)
        self.get = functools.partial(dict.get, owner, key, ABSENT)

    def set(self, value: object) -> None:
        if value is ABSENT:
            update(self.owner, [self.key], {})
        else:
            self.owner[self.key] = value


class ListItem(Place):
    __slots__ = ()
    owner: list[object]
    key: int

    def __init__(self, owner: list[object], key: int, name: str) -> None:
        super().__init__(owner, key, name)
        self.get = lambda: owner[key] if -len(owner) <= key < len(owner) else ABSENT

    def set(self, value: object) -> None:
        self.owner[self.key] = value


class ClassAttribute(Place):
    __slots__ = ()
    owner: type
    key: str

    def __init__(self, owner: type, key: str) -> None:
        super().__init__(owner, key, f"{owner.__name__}.{key}")
        self.get = functools.partial(vars(owner).get, key, ABSENT)

    def set(self, value: object) -> None:
        if value is not ABSENT:
            setattr(self.owner, self.key, value)
        elif self.key in vars(self.owner):
            delattr(self.owner, self.key)


class Slot(Place):
    """An attribute that C code keeps, such as one of `__slots__` or the content of a cell."""

    __slots__ = ()
    key: str

    def __init__(self, owner: object, key: str, name: str) -> None:
        super().__init__(owner, key, name)
        self.get = functools.partial(_slot, _in_c(type(owner), "__getattribute__"), owner, key)

    def set(self, value: object) -> None:
        if value is not ABSENT:
            _in_c(type(self.owner), "__setattr__")(self.owner, self.key, value)
        elif self.get() is not ABSENT:
            _in_c(type(self.owner), "__delattr__")(self.owner, self.key)


class Measure(Place):
    """The result of a pure function of the owner, such as its length or its type."""

    __slots__ = ()

    def __init__(self, owner: object, function: Callable[..., object], name: str) -> None:
        super().__init__(owner, function, name)
        self.get = functools.partial(function, owner)


def _slot(getter: Callable[..., object], owner: object, key: str) -> object:
    try:
        return getter(owner, key)
    except (AttributeError, ValueError):  # the second is an empty cell's
        return ABSENT


def _in_c(kind: type, name: str) -> Callable[..., object]:
    """The nearest version of a special method that is not written in Python."""
    methods = (vars(base)[name] for base in kind.__mro__ if name in vars(base))
    method: Callable[..., object] = next(x for x in methods if type(x) is type(object.__init__))
    return method
