"""The items of a list, dict, set or deque, read and set without running a subclass's code."""

from __future__ import annotations

import operator
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Any

CHANGEABLE = (OrderedDict, dict, list, set, deque)
Contents = list[Any] | dict[Any, Any]


def base_of(container: object) -> Any:
    return next(base for base in CHANGEABLE if issubclass(type(container), base))


def contents_of(container: object) -> Contents:
    """A plain copy of a dict, or the items of a list, set or deque."""
    base = base_of(container)
    return dict(base.items(container)) if issubclass(base, dict) else list(base.__iter__(container))


def is_same(a: Contents, b: Contents) -> bool:
    """Whether they hold the very same objects in the same order."""
    if isinstance(a, dict) and isinstance(b, dict):
        return is_same([*a, *a.values()], [*b, *b.values()])
    return len(a) == len(b) and all(map(operator.is_, a, b))


def refill(container: Any, contents: Any) -> None:
    base = base_of(container)
    if not issubclass(base, dict):
        base.clear(container)
        (base.update if base is set else base.extend)(container, contents)
        return
    # A dict that only grows is not emptied, since it may be the globals of running code.
    keys = list(base.keys(container))
    if not is_same(list(contents)[: len(keys)], keys):
        base.clear(container)
    update(container, (), contents)


def update(table: Any, removed: Iterable[object], stored: dict[Any, Any]) -> None:
    base = base_of(table)
    for key in removed:
        if dict.__contains__(table, key):
            base.__delitem__(table, key)
    for key, value in stored.items():
        base.__setitem__(table, key, value)
