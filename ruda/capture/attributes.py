"""What a trace reads and assigns of a user's `Stateful` objects, such as an optimizer."""

import functools
import types
from typing import Any

from ..tensor.stateful import Stateful
from ..tensor.tracing import CaptureError
from .guards import Guard
from .signature import snapshot

_ABSENT = object()


class Attributes:
    """A trace's assignments are taken back when it ends, since its first replay makes them."""

    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self._known: dict[tuple[int, str], tuple[Stateful, Any]] = {}
        self._replaced: list[tuple[Stateful, str, Any]] = []

    def read(self, owner: Stateful, name: str) -> Any:
        """A snapshot of the attribute. It is guarded, unless the trace has assigned it."""
        value = snapshot(_stored(owner, name))
        if (id(owner), name) not in self._known:
            self._known[id(owner), name] = owner, value
            label = f"{type(owner).__name__}.{name}"
            self.guards.append(Guard(label, functools.partial(_stored, owner, name)))
        return value

    def write(self, owner: Stateful, name: str, value: Any) -> None:
        self._known[id(owner), name] = owner, snapshot(value)
        is_slot = isinstance(getattr(type(owner), name, None), types.MemberDescriptorType)
        old = _stored(owner, name) if is_slot else own_fields(owner).get(name, _ABSENT)
        self._replaced.append((owner, name, old))

    def check_only_assigned(self) -> None:
        for (_, name), (owner, value) in list(self._known.items()):
            if snapshot(_stored(owner, name)) != value:
                raise CaptureError(
                    f"the compiled function changes {type(owner).__name__}.{name} in place, which "
                    "a replay would not do again. Assign a new value, or change it outside"
                )

    def take_back(self) -> None:
        for owner, name, old in reversed(self._replaced):
            if old is _ABSENT:
                object.__delattr__(owner, name)
            else:
                object.__setattr__(owner, name, old)
        self._known, self._replaced = {}, []


def check_unchanged(owner: Stateful, name: str, expected: Any) -> None:
    if snapshot(_stored(owner, name)) != expected:
        raise CaptureError(
            f"the compiled function reads {type(owner).__name__}.{name} after a call that changed "
            "it. Read it before that call, or outside the compiled function"
        )


def has_containers(owner: Stateful) -> bool:
    """Whether it has state that could be changed in place, which cannot be taken back."""
    return any(isinstance(value, list | dict | set) for value in own_fields(owner).values())


def own_fields(owner: Stateful) -> dict[str, Any]:
    fields: dict[str, Any] = object.__getattribute__(owner, "__dict__")
    return fields


def _stored(owner: Stateful, name: str) -> Any:
    """The attribute, without running code: for a method or a property, its definition."""
    in_class = getattr(type(owner), name, _ABSENT)
    if isinstance(in_class, types.MemberDescriptorType):  # a slot
        try:
            return in_class.__get__(owner)
        except AttributeError:
            return _ABSENT
    return own_fields(owner) if name == "__dict__" else own_fields(owner).get(name, in_class)
