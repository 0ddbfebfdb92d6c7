"""Containers of which a trace has one copy and a replay another, and keeping the two alike."""

from __future__ import annotations

import copy
from collections import deque
from dataclasses import dataclass
from operator import getitem
from typing import Any

import numpy as np

from .. import trees
from .attributes import assembled, attributes_in, delete_attribute, is_own_dict, set_attribute
from .containers import CHANGEABLE, Contents, base_of, contents_of, is_same, refill, update
from .script import Real, Script, Variable
from .snapshots import BUFFERS, snapshot


@dataclass
class Copy:
    """The copy of an `original` that the function was given, or, without one, a container or an
    array that the function has made and handed out. `variable` is its counterpart in a replay."""

    container: Any
    variable: Variable
    original: object = None
    is_changed: bool = False

    def __post_init__(self) -> None:
        self._items, self._attributes = items_in(self.container), attributes_in(self.container)
        self._bytes = snapshot(self.container) if isinstance(self.container, BUFFERS) else None

    def add_to_script(self, script: Script, real: Real) -> None:
        """Make replays change the counterpart as the container has changed since last time.

        They write only the differences, since a user's `step` may have changed it too.
        """
        position, attributes = script.position, attributes_in(self.container)
        if not is_same(items := items_in(self.container), self._items):
            self._add_items(script, real, items)
        if self._bytes is not None and self._bytes != (now := snapshot(self.container)):
            script.write(_overwrite, self.variable, copy.copy(self.container))
            self._bytes = now
        for name in [x for x in self._attributes if x not in attributes]:
            script.write(delete_attribute, self.variable, name)
        for name, value in attributes.items():
            if name not in self._attributes or self._attributes[name] is not value:
                script.write(set_attribute, self.variable, name, real(value))
        self._items, self._attributes = items, attributes
        self.is_changed |= script.position != position

    def _add_items(self, script: Script, real: Real, new: Contents) -> None:
        old = self._items
        pairs = old.items() if isinstance(old, dict) else enumerate(old)
        # An item that an argument had is the caller's own, which for an array is not its proxy.
        keys = {} if self.original is None else {id(item): key for key, item in pairs}

        def item(value: object) -> object:
            if id(value) in keys:
                return script.call(getitem, self.variable, real(keys[id(value)]))
            return real(value)

        if isinstance(old, dict) and isinstance(new, dict):
            kept = [key for key in old if key in new]
            if is_same(list(new)[: len(kept)], kept):
                removed = script.pack([key for key in old if key not in new], real)
                stored = {key: x for key, x in new.items() if key not in old or old[key] is not x}
                script.write(update, self.variable, removed, script.pack(stored, item))
                return
        elif isinstance(self.container, list | deque) and is_same(list(new)[: len(old)], old):
            added = script.pack(list(new)[len(old) :], item)
            script.write(base_of(self.container).extend, self.variable, added)
            return
        script.write(refill, self.variable, script.pack(new, item))


def with_children(container: Any, children: dict[Any, Any], shared: dict[str, Any]) -> Any:
    """A copy with other `trees.children`. `shared` are its `unwalked` attributes, which stay."""
    if not isinstance(container, list | tuple | dict):
        return trees.rebuild(container, children.values())
    # Some dicts keep each item as an attribute too.
    attributes = {x: shared[x] if x in shared else children[x] for x in attributes_in(container)}
    items = children if isinstance(container, dict) else children.values()
    return assembled(type(container), items, attributes, is_own_dict(container))


def make_like(container: object, model: object) -> None:
    """Give a container or an array the items and attributes of `model`, or none for None."""
    if isinstance(container, BUFFERS):
        _overwrite(container, model)
    elif isinstance(container, CHANGEABLE):
        items = {} if model is None else items_in(model)
        if not is_same(items_in(container), items):
            refill(container, items)
    attributes = attributes_in(model)
    for name in [x for x in attributes_in(container) if x not in attributes]:
        delete_attribute(container, name)
    for name, value in attributes.items():
        set_attribute(container, name, value)


def items_in(container: object) -> Contents:
    return contents_of(container) if isinstance(container, CHANGEABLE) else []


def _overwrite(buffer: Any, values: object) -> None:
    buffer[... if isinstance(buffer, np.ndarray) else slice(None)] = values
