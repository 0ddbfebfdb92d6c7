"""Whether two traces did the same."""

from __future__ import annotations

import functools
import types
from typing import Any

from .. import trees
from ..module.walker import Layout
from ..tensor import Tensor
from ..tensor.stateful import Stateful
from .backward import Backward
from .late import Places
from .places import Place
from .script import Call, Script, Segment, Variable, variables_in
from .signature import structure_of
from .snapshots import Same, has_state, snapshot


class _Values:
    """Equal for tensors with the same bits. They are read only if the tensors are not the same."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __eq__(self, other: Any) -> bool:
        if type(other) is not _Values:
            return False
        a, b = self.tensor, other.tensor
        is_alike = (a.backend, a.shape, a.dtype, a._node) == (b.backend, b.shape, b.dtype, b._node)
        return is_alike and (a._value is b._value or a.numpy().tobytes() == b.numpy().tobytes())


class Fingerprint:
    """Three parts of a finished script, each of which is worked out when it is first compared."""

    def __init__(self, script: Script) -> None:
        self._script = script

    @functools.cached_property
    def kernels(self) -> object:
        """Equal if one script's fused segments can stand for the other's."""
        return [
            (x.device, x.outputs, [call.op for call in x.ops], repr(x.ops))
            for x in self._script.segments
        ]

    @functools.cached_property
    def plan(self) -> object:
        """The calls that the kernels, the effects and the result need."""
        needed, calls = set(variables_in([self._script.result])), []
        for step in reversed(self._script.steps):
            if isinstance(step, Segment):
                needed.update(step.inputs)
            elif step.result in needed or not (step.is_pure or step.is_write):
                needed.update(step.inputs)
                calls.append(self._call(step))
        return self.kernels, calls, self._constant(self._script.result)

    @functools.cached_property
    def whole(self) -> object:
        """With the writes, such as a line of a log."""
        return self.plan, list(map(self._call, self._script.calls))

    def _call(self, call: Call) -> object:
        values = (call.function, *call.args, *call.kwargs.values())
        return call.result, tuple(call.kwargs), list(map(self._constant, values))

    def _constant(self, value: object) -> object:
        if id(value) in self._script.held:
            return Same(value)
        if isinstance(value, Variable | Place):
            return type(value), value
        if isinstance(value, Places):
            return [place.name for place in value]
        if isinstance(value, Tensor):
            return _Values(value)
        if isinstance(value, types.MethodType):
            return value.__func__, self._constant(value.__self__)
        if isinstance(value, types.FunctionType) and not has_state(value) and not vars(value):
            return Same(value.__code__), Same(value.__globals__)  # a lambda is new in each trace
        if isinstance(value, Backward):
            return Fingerprint(value.whole).plan
        if isinstance(value, Layout):
            return structure_of(value)
        if isinstance(value, Stateful):  # one that the function makes anew on each call
            return type(value), list(map(self._constant, trees.nodes(vars(value))))[1:]
        return snapshot(value)
