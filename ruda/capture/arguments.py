"""Which backend the NumPy arrays among the arguments of a compiled function go to."""

from __future__ import annotations

import dis
import gc
import types
from collections.abc import Iterator

from .. import trees
from ..module import Module, Param, RunningState
from ..module.walker import flatten
from ..tensor import Backend, Tensor
from .signature import tensor_of

_MOST_OBJECTS_SEARCHED = 10_000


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
