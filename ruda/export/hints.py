"""The integers that a module may compare a size with, as in `if length == self.window`."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import numpy as np

from .. import trees
from ..module import Module
from ..module.visitors import named_modules

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "ruda"}


def integers(values: Iterable[object]) -> set[int]:
    return {abs(int(x)) for x in values if isinstance(x, int | np.integer)}


def settings_of(module: Module) -> set[int]:
    """Those in the fields and the classes of all its layers."""
    found: set[int] = set()
    for _, layer in named_modules(module):
        for field in trees.leaves(vars(layer)):
            found |= integers([field, *getattr(field, "__dict__", {}).values()])
        for kind in type(layer).__mro__:
            found |= integers(vars(kind).values())
    return found


@contextlib.contextmanager
def watching(found: set[int]) -> Iterator[None]:
    """Add the literals, variables and globals of the user's functions that run meanwhile."""

    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        if frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
            return None
        frame.f_trace_lines = False
        return on_return

    def on_return(frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        used = [frame.f_globals.get(name) for name in code.co_names]
        for value in (*code.co_consts, *frame.f_locals.values(), *used):
            found.update(integers(value if isinstance(value, tuple | frozenset) else [value]))
        return on_return

    before = sys.gettrace()
    try:
        sys.settrace(on_call)
        yield
    finally:
        sys.settrace(before)
