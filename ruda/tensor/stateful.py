"""`Stateful`: the base of objects that change from step to step, such as optimizers."""

import inspect
from typing import Any

from ..trees import Opaque
from .tracing import CaptureError, current, refusing


class Stateful(Opaque):
    """A compiled function knows it only by its identity, and reaches its state through effects.

    Each public method or property of ruda's own subclasses is an `effect` or `traceable`, or else
    it refuses to run in a trace. An override is treated like the method that it overrides, so a
    user's `step` runs on every replay. Users' other methods are traced: what they read of the
    object is guarded, and they may not change it.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        is_own = cls.__module__.startswith("ruda.")
        for name in (name for name in dir(cls) if not name.startswith("_")):
            found = [vars(base)[name] for base in cls.__mro__ if name in vars(base)]
            marks = [getattr(getattr(x, "fget", x), "_under_trace", None) for x in found]
            mark: Any = next(filter(None, marks), refusing if is_own else None)
            if mark and not marks[0] and inspect.isfunction(found[0]):
                setattr(cls, name, mark(found[0]))
            elif mark and not marks[0] and type(found[0]) is property:
                setattr(cls, name, found[0].getter(mark(found[0].fget)))
        if not is_own:  # these slow every access, which ruda's own classes do not need
            for name, hook in (("__getattribute__", _guarded_get), ("__setattr__", _guarded_set)):
                if getattr(cls, name) is getattr(object, name):
                    setattr(cls, name, hook)


def _guarded_get(self: Stateful, name: str) -> Any:
    if current.capture is not None and name in object.__getattribute__(self, "__dict__"):
        current.capture.read(self, name)
    return object.__getattribute__(self, name)


def _guarded_set(self: Stateful, name: str, value: Any) -> None:
    if current.capture is not None and hasattr(self, name):
        raise changed_in_trace(self, name)
    object.__setattr__(self, name, value)


def changed_in_trace(owner: Stateful, name: str) -> CaptureError:
    return CaptureError(
        f"the compiled function changes {type(owner).__name__}.{name}, which a replay would not "
        "do again. Change it in step(), or outside the compiled function"
    )
