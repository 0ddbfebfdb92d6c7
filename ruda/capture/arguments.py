"""The containers among the arguments. A trace works on copies, and a replay on the caller's own."""

from __future__ import annotations

import dis
import gc
import types
from collections.abc import Iterator
from dataclasses import dataclass
from operator import getitem
from typing import Any

from .. import trees
from ..module import Module, Param, RunningState
from ..module.walker import flatten
from ..tensor import Backend, Tensor
from .script import Script, Variable, pack
from .signature import tensor_of
from .writes import Real, refill

_MOST_OBJECTS_SEARCHED = 10_000


@dataclass
class Copy:
    """A container in the trace whose counterpart a replay has: the copy of a list, dict or
    dataclass that the function was given, or one that it has made and handed out."""

    original: object
    container: Any
    variable: Variable
    is_changed: bool = False

    def __post_init__(self) -> None:
        self._items, self._attributes = self._parts()

    def _parts(self) -> tuple[dict[Any, Any], dict[Any, Any]]:
        items = dict(trees.children(self.container) or {})
        attributes = trees.attributes_of(self.container)
        if not isinstance(self.container, list | dict):
            return {}, attributes | items
        return items, {} if attributes is self.container else dict(attributes)

    def add_to_script(self, script: Script, real: Real) -> None:
        """Make replays change the caller's container as the copy has changed since last time."""
        items, attributes = self._parts()
        if list(items) != list(self._items) or any(items[x] is not self._items[x] for x in items):
            # An item that stays is the caller's own, which for an array is not its proxy.
            old = {id(item): key for key, item in self._items.items()}
            values = [
                script.call(getitem, self.variable, old[id(x)]) if id(x) in old else real(x)
                for x in items.values()
            ]
            keys = None if isinstance(self.container, list) else tuple(items)
            script.write(refill, self.variable, keys, script.call(pack, *values))
            self.is_changed = True
        for name in [x for x in self._attributes if x not in attributes]:
            script.write(object.__delattr__, self.variable, name)
            self.is_changed = True
        for name, value in attributes.items():
            if name not in self._attributes or self._attributes[name] is not value:
                script.write(object.__setattr__, self.variable, name, real(value))
                self.is_changed = True
        self._items, self._attributes = items, attributes


def backend_in_sight(function: object, arguments: object) -> Backend:
    """Where NumPy arguments go: the first backend among the arguments, or else the nearest one
    that the function refers to."""
    queue = [*trees.nodes(arguments), function]
    seen = set(map(id, queue))
    for value in queue:
        if isinstance(value, Backend):
            return value
        for leaf in flatten(value)[1] if isinstance(value, Module) else [value]:
            if isinstance(leaf, Tensor | Param | RunningState):
                return tensor_of(leaf).backend
        for part in _referred_to(value):
            if id(part) not in seen and len(queue) < _MOST_OBJECTS_SEARCHED:
                seen.add(id(part))
                queue.append(part)
    raise TypeError("compile: no backend is in sight for a NumPy argument; pass a Tensor")


def _referred_to(value: object) -> Iterator[object]:
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, map(gc.get_referents, value.__closure__ or ()))
        scope = value.__globals__ | {name: held[0] for name, held in cells if held}
        found = None
        for name in _names(value.__code__):  # such as `config`, and then its `backend`
            found = getattr(found, "__dict__", {}).get(name, scope.get(name))
            yield found
    elif not isinstance(value, type | types.ModuleType):
        yield from gc.get_referents(value)


def _names(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, types.CodeType):
            yield from _names(instruction.argval)
        elif instruction.opcode in dis.hasname or instruction.opname == "LOAD_DEREF":
            yield instruction.argval
