"""One trace of a function: arguments become stand-ins, and results become lines of a script."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..autodiff.tape import Node
from ..kernel.graph import Graph
from ..module import Module, Param, RunningState
from ..module.param import assemble, on_base
from ..module.walker import flatten
from ..optim import GradientsParams
from ..tensor import Backend, Tensor, dtypes
from ..tensor.tensor import make
from ..tensor.tracing import CaptureError
from .script import Name
from .trace import Scalar, Symbols, Trace
from .trees import leaves_of, map_leaves, put_together, take_apart


class Capture:
    """Implements `tracing.Capture`."""

    def __init__(self, array_backend: Backend | None) -> None:
        self.symbols, self._array_backend = Symbols(), array_backend
        self.script = self.symbols.script
        self.parameters: list[Name] = []
        self._traces: dict[Backend, Trace] = {}
        # Stand-ins for which a replay has the real object at hand, by their `id`.
        self._known: dict[int, tuple[Any, Name]] = {}
        self._states: list[tuple[RunningState, Name]] = []
        self._gradients: list[tuple[GradientsParams, Name]] = []
        self._twins: dict[int, Any] = {}

    def close(self) -> None:
        self.symbols.close()
        self._known, self._states, self._gradients, self._twins = {}, [], [], {}

    # What the rest of ruda asks of a trace

    def translate(self, backend: Backend) -> Backend:
        if backend.is_autodiff:
            inner = self.translate(backend.inner)
            return backend if inner is backend.inner else inner.with_autodiff()
        if isinstance(backend, Trace | Graph):
            return backend
        return self._traces.setdefault(backend, Trace(backend, self.symbols))

    def adopt(self, tensor: Tensor) -> Tensor:
        backend = self.translate(tensor.backend)
        if backend is tensor.backend:
            return tensor
        if tensor._node is not None:
            self.check_owned(tensor, "tensor that is on the tape")
        return on_base(tensor)._move(backend, tensor.dtype)

    def check_owned(self, tensor: Tensor, what: str) -> None:
        if not isinstance(tensor.backend.base, Trace):
            raise CaptureError(
                f"the compiled function uses a {what} that is not among its arguments, and would "
                "keep its present value for ever. Pass it, or its module, as an argument"
            )

    def placeholder(self) -> Scalar:
        return Scalar(self.symbols, self.script.variable())

    def call(self, function: Callable[..., Any], predict: Callable[..., Any], *given: Any) -> Any:
        args, kwargs = given
        if any(isinstance(value, Module) for value in leaves_of((args, kwargs))):
            self.write_states()
        words = [
            self.script.assign(x) if "(" in x else x
            for x in self._closed([*args, *kwargs.values()])
        ]
        words[len(args) :] = [f"{key}={word}" for key, word in zip(kwargs, words[len(args) :])]
        prediction = predict(*args, **kwargs)
        name = self.script.assign(f"{self.script.constant(function)}({', '.join(words)})", False)
        if isinstance(prediction, Module):  # a step has taken the pending statistics
            for state, real in self._states:
                state._base = self._tensor(state._base, f"{real}._value")
        self._twins = {}
        return self._result(prediction, name)

    def _result(self, prediction: Any, name: Name) -> Any:
        if isinstance(prediction, tuple):
            parts = enumerate(prediction)
            return tuple(self._result(x, self.script.assign(f"{name}[{at}]")) for at, x in parts)
        if isinstance(prediction, Scalar):
            return Scalar(self.symbols, name)
        if isinstance(prediction, GradientsParams):
            return self._know(prediction, name)
        return prediction if prediction is None else self._twin(prediction, name)

    # From real values to stand-ins

    def argument(self, value: Any) -> Any:
        """A stand-in for an argument. The order is that of `signature.describe`."""
        kinds = (
            float,
            np.floating,
            np.ndarray,
            Module,
            Tensor,
            Param,
            RunningState,
            GradientsParams,
        )

        def stand_in(leaf: Any) -> Any:
            if not isinstance(leaf, kinds):
                return leaf
            self.parameters.append(name := self.script.variable())
            return self._twin(leaf, name)

        return map_leaves(stand_in, value)

    def _twin(self, value: Any, name: Name) -> Any:
        script = self.script
        if isinstance(value, float | np.floating):
            return Scalar(self.symbols, name)
        if isinstance(value, np.ndarray):
            return self._array(value, name)
        if isinstance(value, Tensor):
            return self._tensor(value, name)
        if isinstance(value, GradientsParams):
            items = value._tensors.items()
            real = {
                id: self._tensor(x, f"{name}._tensors[{script.constant(id)}]") for id, x in items
            }
            self._gradients.append((twin_grads := GradientsParams._of(real), name))
            return twin_grads
        if isinstance(value, Module):
            layout, leaves = flatten(value)
            real_leaves = script.assign(f"{script.constant(flatten)}({name})[1]")
            twins = [
                self._twin(x, script.assign(f"{real_leaves}[{at}]")) for at, x in enumerate(leaves)
            ]
            return self._know(layout.build(twins), name) if twins else value
        if id(value) not in self._twins:
            tensor = self._tensor(value._value, f"{name}._value")
            if isinstance(value, Param):
                twin: Any = assemble(value._id, tensor, value._mapper)
            else:
                self._states.append((twin := RunningState._of(value._id, tensor), name))
            self._twins[id(value)] = self._know(twin, name)
        return self._twins[id(value)]

    def _know(self, stand_in: Any, name: Name) -> Any:
        self._known[id(stand_in)] = stand_in, name
        return stand_in

    def _tensor(self, like: Tensor, expression: str) -> Tensor:
        backend: Any = self.translate(like.backend)
        name = self.script.assign(expression + "._value" * backend.depth)
        tensor: Tensor = backend.base.tensor(name, like.shape, like.dtype)
        return tensor._move(backend, like.dtype) if like._node is None else backend._leaf(tensor)

    def _array(self, array: Any, name: Name) -> Tensor:
        if self._array_backend is None:
            raise TypeError("compile: no backend is in sight for a NumPy argument; pass a Tensor")
        device, dtype = self._array_backend.base, dtypes.resolve(array.dtype)
        trace: Any = self.translate(device)
        call = f"{self.script.constant(device.from_numpy)}({name}, {self.script.constant(dtype)})"
        tensor: Tensor = trace.tensor(self.script.assign(call), array.shape, dtype)
        return tensor

    # From stand-ins to expressions for the real values

    def write_states(self) -> None:
        """Hand the updates of running state to the real modules."""
        for state, real in self._states:
            if state._pending is not None:
                (value,) = self._closed([state._pending])
                self.script.assign(f"setattr({real}, '_pending', {value})", is_pure=False)
                state._base, state._pending = state._pending, None

    def write_gradients(self) -> None:
        """Leave gradients that were passed in as the function left them, which may be consumed."""
        for grads, real in self._gradients:
            if isinstance(grads._by_id, Exception):
                self.script.assign(f"{real}._consume()", is_pure=False)
            else:
                (value,) = self._closed([grads])
                self.script.assign(f"setattr({real}, '_by_id', {value}._by_id)", is_pure=False)

    def _closed(self, values: list[Any]) -> list[str]:
        expressions = [self.expression(value) for value in values]
        self.script.close_if_used(" ".join(expressions))
        return expressions

    def expression(self, value: Any) -> str:
        def call(function: Any, *args: str) -> str:
            return f"{constant(function)}({', '.join(args)})"

        def listed(values: Any) -> str:
            return "".join(f"{self.expression(item)}, " for item in values)

        constant = self.script.constant
        if id(value) in self._known:
            return self._known[id(value)][1]
        if isinstance(value, Scalar):
            return value.name
        if isinstance(value, Tensor) and isinstance(value.backend.base, Trace):
            name: str = on_base(value)._value.name
            if not value.backend.is_autodiff:
                return name
            is_tracked = value._node is not None and value._node.parents is not None
            return call(_wrapped, constant(_real(value.backend)), name, repr(is_tracked))
        if isinstance(value, Param):
            tensor = self.expression(value.value.detach())
            return call(
                Param.from_mapped_value, constant(value._id), tensor, constant(value._mapper)
            )
        if isinstance(value, RunningState):
            self.check_owned(value._base, "RunningState")
            return call(_running_state, constant(value._id), listed([value._base, value._pending]))
        if isinstance(value, Module) and (leaves := flatten(value)[1]):
            return call(flatten(value)[0].build, f"[{listed(leaves)}]")
        if isinstance(value, GradientsParams):
            for grad in value._tensors.values():
                self.check_owned(grad, "gradient")
            pairs = (f"{constant(id)}: {self.expression(x)}" for id, x in value._tensors.items())
            return call(GradientsParams._of, f"{{{', '.join(pairs)}}}")
        if type(value) is tuple:
            return f"({listed(value)})"
        if parts := take_apart(value):
            return call(put_together, constant(parts[0]), f"[{listed(parts[1])}]")
        return constant(_real(value) if isinstance(value, Backend) else value)


def _real(backend: Backend) -> Backend:
    if isinstance(backend, Trace):
        return backend.device
    return _real(backend.inner).with_autodiff() if backend.is_autodiff else backend


def _running_state(id: Any, base: Tensor, pending: Tensor | None) -> RunningState:
    state = RunningState._of(id, base)
    state._pending = pending
    return state


def _no_tape(grad: Tensor) -> Any:
    raise CaptureError(
        "backward cannot pass through the result of a compiled function; "
        "call backward inside it, or detach() the result"
    )


def _wrapped(backend: Backend, values: Tensor, is_tracked: bool) -> Tensor:
    inner = _wrapped(backend.inner, values, is_tracked) if backend.depth > 1 else values
    node = Node(values.shape, values.dtype, [None], _no_tape) if is_tracked else None
    return make(backend, inner, values.shape, values.dtype, node)
