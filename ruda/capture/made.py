"""Objects that a traced function makes and hands out: returns, stores, or passes to an effect.

Each replay builds them anew, so that no two calls share one that can change. A trace that serves
only its own call uses the very objects instead, since more may refer to them than a replay builds.
"""

from __future__ import annotations

import abc
import collections.abc
import copy
import functools
import types
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable
from typing import Any, Generic

import numpy as np

from .. import trees
from ..module import Module
from ..settings import is_built_in
from ..tensor import Tensor
from ..tensor.stateful import Stateful
from . import origins
from .attributes import assembled, attributes_in, is_own_dict
from .containers import contents_of, refill
from .copies import Copy, items_in, make_like
from .origins import Origin
from .reads import Reads
from .script import Real, Script, Variable
from .snapshots import BUFFERS, METHODS, PLAIN_KINDS, has_state, is_read_only

CONSTANTS = (*PLAIN_KINDS, *METHODS, Tensor, Module, type, types.FunctionType, frozenset)
_NAMESPACES = (types.SimpleNamespace, UserDict, UserList, ChainMap)
_INTERFACES = [x for x in vars(collections.abc).values() if isinstance(x, abc.ABCMeta)]
_PLAIN_BASES = (object, abc.ABC, Generic, *_NAMESPACES, *_INTERFACES)


class Made:
    def __init__(self, script: Script, reads: Reads, real: Real) -> None:
        self._script, self._reads, self._real = script, reads, real
        self.copies: list[Copy] = []
        # These are by the `id` of the object.
        self.variables: dict[int, tuple[object, Variable]] = {}
        self._unfinished: set[int] = set()
        self._memory: set[int] = set()  # the arrays that own the memory of those handed out

    def real(self, value: Any) -> object:
        """The variable or constant that is, in a replay, what `value` is in the trace."""
        if id(value) in self.variables:
            return self.variables[id(value)][1]
        if id(value) in self._unfinished:
            return self._itself(value, f"a {type(value).__name__} that contains itself")
        if self._has_own_state(value):
            return self._itself(value, "a new function")
        if isinstance(value, CONSTANTS) or is_read_only(value) or type(value) is object:
            return value
        if isinstance(value, tuple):
            return self._container(value)
        if isinstance(value, np.ndarray) and self._shares_memory(value):
            return self._itself(value, "a view of another array")
        self._unfinished.add(id(value))
        variable = self._built(value)
        self._unfinished.remove(id(value))
        if variable is not None:  # it stays one object, wherever else it goes
            self.variables[id(value)] = value, variable
            if not isinstance(value, Stateful) or self._is_namespace(value):
                self.copies.append(Copy(value, variable))
            return variable
        if is_built_in(type(value)):
            return value
        self._reads.meet(value, type(value).__name__)
        return self._itself(value, f"a new {type(value).__name__}")

    def _itself(self, value: object, what: str) -> object:
        self._reads.use_once(f"it makes {what}, which outlasts the trace")
        return value

    def _built(self, value: Any) -> Variable | None:
        """The step that makes an equal object, if there is a way to."""
        script = self._script
        if isinstance(value, BaseException):  # even a dataclass then has state that C code keeps
            return None
        if trees.children(value) is not None or self._is_namespace(value):
            return self._container(value)
        if isinstance(value, set | deque):
            refill(empty := copy.copy(value), ())
            return script.call(_refilled, empty, script.pack(contents_of(value), self._real))
        if isinstance(value, BUFFERS) and not isinstance(value, memoryview):
            return script.call(copy.copy, copy.copy(value))
        if isinstance(value, Stateful) and is_built_in(type(value)):
            held = [script.hold(x) for x in self._reads.outside() if isinstance(x, Stateful)]
            return script.call(_copy_without, _copy_without(value, *held), *held)
        return None

    def _container(self, value: Any) -> Variable:
        """Its keys, items and attributes may all be traced values, or outside objects."""
        script, kind = self._script, type(value)
        if kind in (dict, tuple):
            return script.pack(value, self._real)
        if kind is list:
            return script.call(list, script.pack(value, self._real))
        items = value if isinstance(value, tuple) else items_in(value)
        parts = script.pack(items, self._real), script.pack(attributes_in(value), self._real)
        return script.call(assembled, kind, *parts, is_own_dict(value))

    def _is_namespace(self, value: object) -> bool:
        """Whether it is an object of the user's that is nothing but its attributes."""
        kind = type(value)
        own = [x for x in kind.__mro__ if x not in _PLAIN_BASES]
        is_plain = all(origins.of_class(x) is Origin.USER and "__dict__" in dir(x) for x in own)
        has_hooks = any(
            name in vars(x) for x in own for name in ("__slots__", "__new__", "__del__")
        )
        is_users = own and is_plain and not has_hooks and self._reads.is_outside(kind)
        return kind in _NAMESPACES or bool(is_users)

    def _has_own_state(self, value: Any) -> bool:
        """Whether it is a function or a method that may refer to objects of this one call."""
        if type(value) is types.FunctionType:
            return has_state(value) and not self._reads.is_outside(value)
        if type(value) in METHODS:
            owner = value.__self__
            return not self._reads.is_outside(owner) and not isinstance(owner, CONSTANTS)
        return False

    def _shares_memory(self, array: Any) -> bool:
        """Whether an outside array, or one that was handed out before, may have its memory."""
        owner = id(_owner_of(array))
        others = self._reads.outside() if array.base is not None else []
        is_shared = owner in self._memory or any(id(_owner_of(x)) == owner for x in others)
        self._memory.add(owner)
        return is_shared

    def keep_identities(self, holds_proxy: Callable[[object], bool]) -> None:
        """Make the one replay of a finished script fill the very objects that the trace made."""
        built = {call.result for call in self._script.calls}
        copies = [copied for copied in self.copies if copied.variable in built]
        for container in [x.container for x in copies if holds_proxy(x.container)]:
            make_like(container, None)
        for copied in copies:
            wrapper = functools.partial(_take_over, [copied.container])
            self._script.wrappers[copied.variable] = wrapper


def _owner_of(value: object) -> object:
    while isinstance(value, np.ndarray) and value.base is not None:
        value = value.base
    return value.obj if type(value) is memoryview else value


# What the steps of a replay call


def _refilled(empty: object, items: tuple[object, ...]) -> object:
    refill(result := copy.copy(empty), items)
    return result


def _copy_without(value: object, *shared: object) -> object:
    return copy.deepcopy(value, {id(x): x for x in shared})


def _take_over(box: list[object], built: object) -> object:
    """Takes the object out of its box, so that the script does not keep the results alive."""
    make_like(original := box.pop(), built)
    return original
