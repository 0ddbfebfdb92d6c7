"""Whose code something is, which decides whether a trace watches it run."""

from __future__ import annotations

import enum
import functools
import gc
import inspect
import itertools
import sys
import types
from collections.abc import Iterable
from pathlib import Path
from typing import cast

import numpy as np

from ..module.module import Module, overrides_map
from ..tensor import Backend, Tensor
from ..tensor.stateful import Stateful
from .trace import Scalar


class Origin(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()  # watched unless ruda calls it for its own ends
    RUDA = enum.auto()  # depends only on its arguments, or tells the trace itself
    IGNORED = enum.auto()  # neither it nor what it calls can change a result


_IGNORED = ("logging", "warnings", "_py_warnings", "importlib", "_frozen_importlib")
_QUERIES = ("Logger.isEnabledFor", "Logger.getEffectiveLevel", "LoggerAdapter.isEnabledFor")
_IGNORED_IN_RUDA = ("ruda.kernel.", "ruda.backend.")
# These store values that they work out on first use, and never a value on the user's behalf.
_LAZY = ("copyreg", "enum", "functools", "pathlib", "re", "typing")
_IMMUTABLE_TYPE = 1 << 8  # one of a class's flags
_DEAD_ENDS = (type, types.ModuleType, types.FunctionType, np.dtype, Tensor, Backend, Scalar)


@functools.cache
def of_module(name: str) -> Origin:
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names and not _is_standard(package):
        return Origin.USER  # such as the user's own sched.py
    if package in _IGNORED or name.startswith(_IGNORED_IN_RUDA):
        return Origin.IGNORED
    if package == "ruda":  # the Learner's steps close over the user's loss function
        return Origin.USER if name.startswith("ruda.train.") else Origin.RUDA
    is_library = package in (*sys.stdlib_module_names, "numpy") or name.startswith("namedtuple_")
    return Origin.LIBRARY if is_library else Origin.USER


def _is_standard(package: str) -> bool:
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    folder = str(Path(enum.__file__).parent)
    return not file.endswith(".py") or file.startswith(folder)


def of_code(code: types.CodeType, scope: dict[str, object]) -> Origin:
    """The origin of code whose globals are `scope`."""
    origin = of_module(str(scope.get("__name__")))
    if origin is Origin.IGNORED and code.co_qualname in _QUERIES:
        return Origin.LIBRARY
    if origin is Origin.RUDA:  # the settings of an optimizer or a schedule can be assigned
        owner = scope.get(code.co_qualname.partition(".")[0])
        return Origin.USER if isinstance(owner, type) and Stateful in owner.__mro__ else origin
    return origin


def of_class(kind: type) -> Origin:
    return of_module(str(kind.__module__))


def is_written_in_c(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE)


def is_lazy(scope: dict[str, object]) -> bool:
    """Whether library code with these globals stores a new value only to have it next time."""
    return str(scope.get("__name__")).partition(".")[0] in _LAZY


@functools.lru_cache(maxsize=256)
def private_names(kind: type) -> frozenset[str]:
    """The private attributes that ruda's classes among its bases define or initialize."""
    bases = [vars(base) for base in kind.__mro__ if of_class(base) is Origin.RUDA]
    constructors = [inspect.unwrap(x["__init__"]).__code__ for x in bases if "__init__" in x]
    names = itertools.chain(*bases, *(code.co_names for code in constructors))
    return frozenset(name for name in names if name.startswith("_"))


def is_watched(function: object) -> bool:
    """Whether all that a call of it does with its arguments is either seen or of no account."""
    if type(function) is types.MethodType:
        function = function.__func__
    if type(function) is not types.FunctionType:
        return False
    return of_code(function.__code__, function.__globals__) is not Origin.RUDA


def leads_to_users_code(values: Iterable[object]) -> bool:
    """Whether ruda, given these, may call something that a user wrote, such as a schedule."""
    queue = list(values)
    seen = set(map(id, queue))
    for value in queue:
        kind = type(value)
        if issubclass(kind, Module):
            if overrides_map(cast(Module, value)):
                return True
            continue
        origin = of_module(str(value.__module__)) if kind is types.FunctionType else of_class(kind)
        if origin is Origin.USER and (callable(value) or not is_written_in_c(kind)):
            return True
        if origin is not Origin.IGNORED and not issubclass(kind, _DEAD_ENDS):
            parts = {id(x): x for x in gc.get_referents(value) if id(x) not in seen}
            seen.update(parts)
            queue += parts.values()
    return False
