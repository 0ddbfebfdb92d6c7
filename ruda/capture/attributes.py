"""What a trace reads and changes of a user's `Stateful` objects, such as an optimizer."""

import functools
import types
from typing import Any

from .. import trees
from ..settings import is_built_in
from ..tensor.stateful import ABSENT, Stateful, assign
from ..tensor.tracing import CaptureError
from .guards import Guard
from .signature import is_fixed, snapshot


class Attributes:
    """Reads are guarded. Assignments are taken back after the trace, and each replay makes them.

    Any other change stays, and makes the trace good for one call only.
    """

    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self._known: set[tuple[int, str]] = set()  # read or assigned
        self._states: dict[int, tuple[Stateful, Any]] = {}
        self._replaced: list[tuple[Stateful, str, Any]] = []

    def watch(self, owner: Stateful) -> None:
        if id(owner) not in self._states:
            self._states[id(owner)] = owner, snapshot(_fields(owner))

    def read(self, owner: Stateful, name: str) -> Any:
        """A snapshot of the attribute."""
        self.watch(owner)
        if (id(owner), name) not in self._known:
            self._known.add((id(owner), name))
            label = f"{type(owner).__name__}.{name}"
            self.guards.append(Guard(label, functools.partial(_stored, owner, name)))
        return snapshot(_stored(owner, name))

    def write(self, owner: Stateful, name: str, value: Any, is_repeatable: bool) -> None:
        self.find_change()
        if not is_repeatable or not _fields(owner):  # without fields, it may be under construction
            self._use_once(owner)
        old = _stored(owner, name) if _is_slot(owner, name) else _fields(owner).get(name, ABSENT)
        assign(owner, name, value)
        self._known.add((id(owner), name))
        self._replaced.append((owner, name, old))
        self._states[id(owner)] = owner, snapshot(_fields(owner))

    def find_change(self) -> Stateful | None:
        """An object that has changed otherwise than by assignment since this was last called."""
        changed = None
        for key, (owner, before) in self._states.items():
            if (now := snapshot(_fields(owner))) != before:
                self._states[key], changed = (owner, now), owner
                self._use_once(owner)
        return changed

    def _use_once(self, owner: Stateful) -> None:
        # No two new objects are the same, so this guard always fails.
        self.guards.append(Guard(type(owner).__name__, object))

    def take_back(self) -> None:
        for owner, name, old in reversed(self._replaced):
            if old is not ABSENT or _is_slot(owner, name) or name in _fields(owner):
                assign(owner, name, old)
        self._states, self._replaced = {}, []


def check_unchanged(owner: Stateful, name: str, expected: Any) -> None:
    if snapshot(_stored(owner, name)) != expected:
        raise CaptureError(
            f"the compiled function reads {type(owner).__name__}.{name} after a call that changed "
            "it. Read it before that call, or outside the compiled function"
        )


def has_plain_state(owner: Stateful, seen: tuple[int, ...] = ()) -> bool:
    """Whether it holds only constants and other such objects, so that a trace can be taken back."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, Stateful):
            return id(value) in seen or has_plain_state(value, (*seen, id(owner)))
        parts = list((trees.children(value) or {}).values())
        is_group = bool(parts) and all(isinstance(x, Stateful) and is_plain(x) for x in parts)
        return is_group or is_fixed(value) or is_built_in(type(value))

    return is_built_in(type(owner)) or all(map(is_plain, _fields(owner).values()))


def has_setter(owner: Stateful, name: str) -> bool:
    return hasattr(getattr(type(owner), name, None), "__set__") and not _is_slot(owner, name)


def _fields(owner: Stateful) -> dict[str, Any]:
    fields: dict[str, Any] = object.__getattribute__(owner, "__dict__")
    return fields


def _is_slot(owner: Stateful, name: str) -> bool:
    return isinstance(getattr(type(owner), name, None), types.MemberDescriptorType)


def _stored(owner: Stateful, name: str) -> Any:
    """The attribute, without running code: for a method or a property, its definition."""
    if name == "__dict__" or _is_slot(owner, name):
        try:
            return object.__getattribute__(owner, name)
        except AttributeError:
            return ABSENT
    return _fields(owner).get(name, getattr(type(owner), name, ABSENT))
