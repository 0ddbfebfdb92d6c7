"""The integers that a module may compare a size with, as in `if length == self.window`."""

import contextlib
import dis
import functools
import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, TypeGuard

import numpy as np

from .. import trees
from ..module import Module
from ..module.visitors import named_modules

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "ruda"}
_STRIDES = 2, 4, 8, 16, 32  # by which the size that is compared may be smaller than an input's
_MOST_COMBINED = 8
_MOST_ITEMS = 32  # a longer container holds data, and not settings
_DEPTH = 3  # of attributes and keys, as in `self.config.text.limit`
_RANKS = range(2, 6)  # of a tuple that may be a shape


@dataclass
class Hints:
    """`shapes` are those that several axes may be compared with, as in `(h, w) == self.size`."""

    sizes: set[int]
    shapes: set[tuple[int, ...]] = field(default_factory=set)


def _integers(values: Iterable[object]) -> set[int]:
    """Also those in tuples and sets, as in `length in (64, 128)`."""
    groups = (x if isinstance(x, tuple | frozenset) else [x] for x in values)
    items = (x for group in groups for x in itertools.islice(group, _MOST_ITEMS))
    return {abs(int(x)) for x in items if isinstance(x, int | np.integer)}


def settings_of(module: Module) -> set[int]:
    """Those in the fields and the classes of all its layers."""
    found: set[int] = set()
    for _, layer in named_modules(module):
        for value in [*vars(layer).values(), *type(layer).__mro__]:
            leaves = trees.leaves(value)[:_MOST_ITEMS]
            found |= _integers(leaves)
            for leaf in leaves:
                found |= _integers(getattr(leaf, "__dict__", {}).values())
    return found


@functools.lru_cache(maxsize=256)
def _literals(code: CodeType) -> list[object]:
    """Since Python 3.14, `co_consts` lacks small integers."""
    loads = "LOAD_CONST", "LOAD_SMALL_INT"
    return [x.argval for x in dis.get_instructions(code) if x.opname in loads]


@functools.lru_cache(maxsize=256)
def _tests_equality(code: CodeType) -> bool:
    return any(
        x.opname == "CONTAINS_OP" or (x.opname == "COMPARE_OP" and x.argval in ("==", "!="))
        for x in dis.get_instructions(code)
    )


def _named(frame: FrameType) -> list[object]:
    """The globals, attributes and items that the function's names and strings may stand for."""
    code, found = frame.f_code, []
    names = {*code.co_names, *(x for x in _literals(code) if isinstance(x, str))}
    owners = [frame.f_globals, *frame.f_locals.values()]
    for _ in range(_DEPTH):
        scopes = [x if isinstance(x, dict) else _attributes(x) for x in owners]
        owners = [scope[name] for scope in scopes for name in names if name in scope]
        found += owners
    return found


def _attributes(owner: object) -> Mapping[str, object]:
    """With those of its class. No property is run."""
    return {**vars(type(owner)), **getattr(owner, "__dict__", {})}


def _is_shape(value: object) -> TypeGuard[Sequence[int]]:
    if not isinstance(value, tuple | list) or len(value) not in _RANKS:
        return False
    return all(type(x) is int and x > 0 for x in value)


def _add_frame(frame: FrameType, hints: Hints) -> None:
    code, found = frame.f_code, hints.sizes
    constants = [*_literals(code), *_named(frame)]
    fixed = _integers(constants)
    found |= fixed | _integers(frame.f_locals.values())
    if _tests_equality(code):  # large sizes show any other comparison, but this needs the very one
        terms = sorted(fixed - {0, 1})[-_MOST_COMBINED:]
        found |= {term * stride for term in terms for stride in _STRIDES}
        for a, b in itertools.combinations(terms, 2):
            found |= {a + b, b - a, a * b, b // a}
        found |= {term - 1 for term in terms}
        hints.shapes.update(tuple(x) for x in constants if _is_shape(x))
        sides = {*terms, *(math.isqrt(term) for term in terms if math.isqrt(term) ** 2 == term)}
        hints.shapes.update((side, side) for side in sides)


def _is_library(frame: FrameType) -> bool:
    """Each hint costs traces. A named tuple's constructor has a module of its own, and would give
    every integer that ruda keeps in one."""
    module = frame.f_globals.get("__name__", "")
    return module.partition(".")[0] in _LIBRARIES or module.startswith("namedtuple_")


@contextlib.contextmanager
def watching(hints: Hints) -> Iterator[None]:
    """Add the literals, variables and globals of the user's functions that run meanwhile."""

    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        if _is_library(frame):
            return None
        frame.f_trace_lines = False
        return on_return

    def on_return(frame: FrameType, event: str, argument: object) -> Any:
        _add_frame(frame, hints)
        return on_return

    before = sys.gettrace()
    try:
        sys.settrace(on_call)
        yield
    finally:
        sys.settrace(before)
