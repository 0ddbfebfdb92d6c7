"""One trace of a function: arguments become proxies, and results become steps of a script."""

from __future__ import annotations

import copy
from collections.abc import Callable
from operator import getitem
from typing import Any

import numpy as np

from .. import trees
from ..autodiff.tape import TapeNode
from ..module import Module, Param, RunningState
from ..module.module import overrides_map
from ..module.param import make_param
from ..module.walker import flatten
from ..optim import GradientsParams
from ..optim.grads import CONSUMED
from ..settings import is_built_in
from ..tensor import Backend, Tensor, dtypes
from ..tensor.decorator import on_base
from ..tensor.stateful import ABSENT, Stateful, assign
from ..tensor.tensor import make
from ..tensor.tracing import CaptureError
from .attributes import Attributes, check_unchanged, has_setter
from .script import Variable, pack, pack_dict
from .signature import is_fixed, module_form
from .trace import Scalar, Symbols, Trace

_INPUTS = (float, np.floating, np.ndarray, Module, Tensor, Param, RunningState, GradientsParams)


class _Unknown:
    """What an override returns where ruda's method returns None. It can only be passed on."""

    def __bool__(self) -> bool:
        raise TypeError(
            "in a compiled function, what your override of this method returns can only be "
            "returned; use it outside"
        )


class Capture:
    """Implements `tracing.Capture`.

    A user's override of an effect is an effect too, unless this trace `enters_overrides`.
    """

    def __init__(self, array_backend: Backend | None, enters_overrides: bool) -> None:
        self.attributes, self._enters_overrides = Attributes(), enters_overrides
        self.overriders: list[Stateful] = []  # the objects whose overrides became effects
        self.symbols, self._array_backend = Symbols(), array_backend
        self.script = self.symbols.script
        self._traces: dict[Backend, Trace] = {}
        # Proxies for which a replay has the real object at hand, by their `id`.
        self._known: dict[int, tuple[Any, Variable]] = {}
        self._states: list[tuple[RunningState, Variable]] = []
        self._gradients: list[tuple[GradientsParams, Variable]] = []
        self._proxies: dict[int, Any] = {}  # by the `id` of what they stand for
        # For each module from a user's code: its check, and the script's position just after it.
        self._predictions: list[tuple[Variable, int]] = []
        self._follows_effect = False

    def close(self) -> None:
        self.symbols.close()
        self.attributes.take_back()
        self._known, self._states, self._gradients, self._proxies = {}, [], [], {}

    # What the rest of ruda asks of a trace

    def translate(self, backend: Backend) -> Backend:
        return backend._on_device(self._trace_of)

    def _trace_of(self, device: Backend) -> Backend:
        if device._is_symbolic:
            return device
        return self._traces.setdefault(device, Trace(device, self.symbols))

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

    def read(self, owner: Stateful, name: str) -> None:
        value = self.attributes.read(owner, name)
        if self._follows_effect:  # only a replay shows whether that effect changes it
            self.script.effect(check_unchanged, owner, name, value)

    def write(self, owner: Stateful, name: str, value: Any) -> None:
        if has_setter(owner, name):  # which is traced like a method
            assign(owner, name, value)
            return
        is_proxy = isinstance(value, Tensor | Scalar | Module | Param)
        self.attributes.write(owner, name, value, is_proxy or is_fixed(value) or value is ABSENT)
        self.script.effect(assign, owner, name, self.real(value) if is_proxy else value)

    def call(self, function: Callable[..., Any], predict: Callable[..., Any], *given: Any) -> Any:
        args, kwargs = given
        is_override = not is_built_in(function)
        if is_override and self._enters_overrides:
            return function(*args, **kwargs)
        if any(isinstance(value, Module) for value in trees.nodes((args, kwargs))):
            self._write_states()
        real_args = [self.real(value) for value in args]
        real_kwargs = {name: self.real(value) for name, value in kwargs.items()}
        prediction = predict(*args, **kwargs)
        if prediction is NotImplemented:
            return function(*args, **kwargs)
        if is_override:
            self.overriders.append(args[0])
            self.attributes.find_change()  # so that `finish` finds only later ones
        result = self.script.effect(function, *real_args, **real_kwargs)
        self._proxies, self._follows_effect = {}, True
        if isinstance(prediction, Module):  # a step has taken the pending statistics
            for state, real in self._states:
                state._base = self._tensor(state._base, self.script.call(getattr, real, "_value"))
        return self._result(prediction, result, is_override)

    def _result(self, prediction: Any, real: Variable, is_override: bool = False) -> Any:
        if isinstance(prediction, tuple):
            parts = [self.script.call(getitem, real, at) for at in range(len(prediction))]
            return tuple(map(self._result, prediction, parts))
        if isinstance(prediction, Scalar):
            return Scalar(self.symbols, self.script.call(float, real) if is_override else real)
        if isinstance(prediction, GradientsParams):
            return self._know(prediction, real)
        if isinstance(prediction, Module):
            tensors = [x if type(x) is Tensor else x._value for x in flatten(prediction)[1]]
            form, backends = module_form(prediction), [_real(x.backend) for x in tensors]
            leaves = self.script.call(_leaves_as_predicted, real, form, backends)
            proxy = self._module(prediction, real, leaves)
            if is_override or overrides_map(prediction):
                self._predictions.append((leaves, self.script.position))
            return proxy
        if prediction is None:
            return self._know(_Unknown(), real) if is_override else None
        return self._proxy(prediction, real)

    # From real values to proxies

    def argument(self, value: Any) -> Any:
        """A proxy for an argument. The order is that of `signature.describe`."""

        def proxy(leaf: Any) -> Any:
            if isinstance(leaf, Stateful) and not is_built_in(type(leaf)):
                self.attributes.watch(leaf)
            if not isinstance(leaf, _INPUTS):
                return leaf
            self.script.parameters.append(real := self.script.variable())
            return self._proxy(leaf, real)

        return trees.map_leaves(proxy, value)

    def _proxy(self, value: Any, real: Variable) -> Any:
        call = self.script.call
        if isinstance(value, float | np.floating):
            return Scalar(self.symbols, real)
        if isinstance(value, np.ndarray):
            return self._array(value, real)
        if isinstance(value, Tensor):
            return self._tensor(value, real)
        if isinstance(value, GradientsParams):
            by_id, items = call(getattr, real, "_tensors"), value._tensors.items()
            proxies = {id: self._tensor(x, call(getitem, by_id, id)) for id, x in items}
            self._gradients.append((grads := GradientsParams._of(proxies), real))
            return grads
        if isinstance(value, Module):
            return self._module(value, real, call(getitem, call(flatten, real), 1))
        if id(value) not in self._proxies:
            tensor = self._tensor(value._value, call(getattr, real, "_value"))
            if isinstance(value, Param):
                proxy: Any = make_param(value._id, tensor, value._mapper)
            else:
                self._states.append((proxy := RunningState._of(value._id, tensor), real))
            self._proxies[id(value)] = self._know(proxy, real)
        return self._proxies[id(value)]

    def _module(self, module: Module, real: Variable, real_leaves: Variable) -> Any:
        (layout, leaves), call = flatten(module), self.script.call
        proxies = [self._proxy(x, call(getitem, real_leaves, at)) for at, x in enumerate(leaves)]
        return self._know(layout.build(proxies), real) if proxies else module

    def _know(self, proxy: Any, real: Variable) -> Any:
        self._known[id(proxy)] = proxy, real
        return proxy

    def _tensor(self, like: Tensor, real: Variable) -> Tensor:
        backend = self.translate(like.backend)
        for _ in range(backend.depth):
            real = self.script.call(getattr, real, "_value")
        trace: Any = backend.base
        tensor: Tensor = trace.tensor(real, like.shape, like.dtype)
        return tensor._move(backend, like.dtype) if like._node is None else backend._leaf(tensor)

    def _array(self, array: Any, real: Variable) -> Tensor:
        if self._array_backend is None:
            raise TypeError("compile: no backend is in sight for a NumPy argument; pass a Tensor")
        device, dtype = self._array_backend.base, dtypes.resolve(array.dtype)
        trace: Any = self.translate(device)
        copied = self.script.call(device.from_numpy, real, dtype)
        tensor: Tensor = trace.tensor(copied, array.shape, dtype)
        return tensor

    # From proxies to real values

    def finish(self, result: Any) -> None:
        """End the script. Gradients that were passed in are left as the function left them."""
        if (changed := self.attributes.find_change()) is not None and self.overriders:
            raise CaptureError(
                f"the compiled function changes a {type(changed).__name__} in place after a step, "
                "which runs only later. Change it before the step, in it, or outside the function"
            )
        # Reading a plain field leaves no step, so a module is checked if anything came after it.
        has_constants = any(map(_is_constant, trees.nodes(result)))
        end = self.script.position
        for check, position in self._predictions:
            if has_constants or position != end:
                self.script.effect(len, check)  # any use keeps it from being dropped
        self._write_states()
        for grads, real in self._gradients:
            is_consumed = isinstance(grads._by_id, Exception)
            by_id = CONSUMED if is_consumed else self.real(grads._by_id)
            self.script.effect(setattr, real, "_by_id", by_id)
        self.script.finish(self.real(result))

    def _write_states(self) -> None:
        """Hand the updates of running state to the real modules."""
        for state, real in self._states:
            if state._pending is not None:
                self.script.effect(setattr, real, "_pending", self.real(state._pending))
                state._base, state._pending = state._pending, None

    def real(self, value: Any) -> Any:
        """The variable or constant that is, in a replay, what `value` is in the trace."""
        call = self.script.call
        if id(value) in self._known:
            return self._known[id(value)][1]
        if isinstance(value, Scalar):
            return value.variable
        if isinstance(value, Tensor) and isinstance(value.backend.base, Trace):
            variable = on_base(value)._value.variable
            if not value.backend.depth:
                return variable
            is_tracked = value._node is not None and value._node.parents is not None
            return call(_wrapped, _real(value.backend), variable, is_tracked)
        if isinstance(value, Param):
            tensor = self.real(value.value.detach())
            return call(Param.from_mapped_value, value._id, tensor, value._mapper)
        if isinstance(value, RunningState):
            self.check_owned(value._base, "RunningState")
            return call(
                _running_state, value._id, self.real(value._base), self.real(value._pending)
            )
        if isinstance(value, Module) and (leaves := flatten(value)[1]):
            return call(flatten(value)[0].build, self.real(tuple(leaves)))
        if isinstance(value, GradientsParams):
            for grad in value._tensors.values():
                self.check_owned(grad, "gradient")
            return call(GradientsParams._of, self.real(value._tensors))
        if (items := trees.children(value)) is None:
            return _real(value) if isinstance(value, Backend) else value
        if isinstance(value, dict):
            return call(pack_dict, *(x for key in value for x in (key, self.real(value[key]))))
        packed = call(pack, *map(self.real, items.values()))
        if type(value) is tuple:
            return packed
        empty = trees.rebuild(value, [None] * len(items))
        if trees.unwalked(value, items):  # which two results must not share
            empty = call(copy.deepcopy, empty)
        return call(trees.rebuild, empty, packed)


def _is_constant(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not value.backend.base._is_symbolic
    return isinstance(value, int | float | str | np.ndarray | np.generic)


def _real(backend: Backend) -> Backend:
    return backend._on_device(lambda x: x.device if isinstance(x, Trace) else x)


# What the steps of a replay call


def _leaves_as_predicted(module: Any, form: Any, backends: list[Backend]) -> list[Any]:
    """The leaves of a step's module, for the ops that were traced on the predicted one."""
    if not isinstance(module, Module) or module_form(module) != form:
        raise CaptureError(
            "step returned a module that is built otherwise than the one that it was given, and "
            "the compiled function goes on to use it. Return the module, and use it in another call"
        )
    return [
        x
        if type(x) is Tensor or x._value.backend == on
        else x.map(lambda v, on=on: v.to_device(on))
        for x, on in zip(flatten(module)[1], backends)
    ]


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
    node = inner._node
    if is_tracked and backend.is_autodiff:
        node = TapeNode(values.shape, values.dtype, [None], _no_tape)
    return make(backend, inner, values.shape, values.dtype, node)
