"""`Stateful`: the base of objects that change from step to step, such as optimizers."""

import inspect
from typing import Any

from ..settings import is_built_in
from ..trees import Opaque
from .tracing import refusing


class Stateful(Opaque):
    """A compiled function knows it only by its identity, and reaches its state through effects.

    Each public method or property of ruda's own subclasses is an `effect` or `traceable`, or else
    it refuses to run in a trace. An override is treated like the method that it overrides, so a
    user's `step` runs on every replay. Users' other methods are traced like any function.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in dir(cls):
            if not name.startswith("_"):
                _inherit_mark(cls, name)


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
