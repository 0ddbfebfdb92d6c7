"""`Stateful`: the base of objects that change from step to step, such as optimizers."""

import inspect
from typing import Any

from ..settings import is_built_in
from ..trees import Opaque
from .tracing import current, refusing

ABSENT = object()


class Stateful(Opaque):
    """A compiled function knows it only by its identity, and reaches its state through effects.

    Each public method or property of ruda's own subclasses is an `effect` or `traceable`, or else
    it refuses to run in a trace. An override is treated like the method that it overrides, so a
    user's `step` runs on every replay. Users' other methods are traced: the attributes that they
    read are guarded, and each replay repeats their assignments.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in dir(cls):
            if not name.startswith("_"):
                _inherit_mark(cls, name)
        # This slows every access, and ruda's own classes do not need it.
        if not is_built_in(cls) and cls.__getattribute__ is object.__getattribute__:
            cls.__getattribute__ = _guarded_get  # type: ignore[method-assign, assignment]

    def __setattr__(self, name: str, value: Any) -> None:
        if current.capture is None or is_built_in(type(self)):
            assign(self, name, value)
        else:
            current.capture.write(self, name, value)

    def __delattr__(self, name: str) -> None:
        Stateful.__setattr__(self, name, ABSENT)


def assign(owner: Stateful, name: str, value: Any) -> None:
    """Set an attribute, or delete it for `ABSENT`, unseen by a trace."""
    if value is ABSENT:
        super(Stateful, owner).__delattr__(name)
    else:
        super(Stateful, owner).__setattr__(name, value)


def _inherit_mark(cls: type, name: str) -> None:
    """Decorate an unmarked method or property like the nearest marked one that it overrides."""
    members = [vars(base)[name] for base in cls.__mro__ if name in vars(base)]
    own, marks = members[0], [_mark_of(member) for member in members]
    decorate = next(filter(None, marks), refusing if is_built_in(cls) else None)
    if decorate is None or _mark_of(own):
        return
    if inspect.isfunction(own):
        setattr(cls, name, decorate(own))
    elif type(own) is property and own.fget:
        setattr(cls, name, own.getter(decorate(own.fget)))


def _mark_of(member: Any) -> Any:
    return getattr(getattr(member, "fget", member), "_under_trace", None)


def _guarded_get(self: Stateful, name: str) -> Any:
    if current.capture is not None and name != "__class__":
        current.capture.read(self, name)
    return object.__getattribute__(self, name)
