"""One trace of a function: arguments become proxies, and results become steps of a script."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable
from operator import getitem
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .. import trees
from ..autodiff.tape import TapeNode
from ..module import Module, Param, ParamId, RunningState
from ..module.module import overrides_map
from ..module.param import make_param, new_leaf
from ..module.walker import flatten
from ..optim import GradientsParams
from ..settings import is_built_in
from ..tensor import Backend, Tensor, dtypes
from ..tensor.decorator import on_base
from ..tensor.partial import Gradient, held
from ..tensor.stateful import Stateful
from ..tensor.tensor import make
from ..tensor.tracing import ON_TAPE, CaptureError
from . import origins
from .attributes import unwalked
from .backward import Backward
from .containers import is_same
from .copies import Copy, with_children
from .made import CONSTANTS, Made
from .outside import Outside
from .script import Variable, pack
from .signature import is_float_input, module_form, tensor_of
from .tapes import Tapes
from .trace import Scalar, Symbols, Trace

Proxy = TypeVar("Proxy")
_INPUTS = (np.ndarray, Module, Tensor, Param, RunningState, GradientsParams)


class _UnknownValueError(TypeError):
    """Not a `CaptureError`, so that the trace may be tried again through the override."""


class _Unknown:
    """What an override returns where ruda's method returns None. It can only be passed on."""

    def __bool__(self) -> bool:
        raise _UnknownValueError(
            "in a compiled function, what your override of this method returns can only be "
            "returned; use it outside"
        )


class _Gradients(NamedTuple):
    proxy: GradientsParams
    real: Variable
    noted: dict[ParamId, Gradient]  # what the script has put in the real one so far


class Capture:
    """Implements `tracing.Capture`.

    A user's override of an effect is an effect too, unless this trace `enters_overrides`.
    """

    def __init__(
        self, array_backend: Callable[[], Backend], enters_overrides: bool, cause: str | None
    ) -> None:
        """`cause` says why no gradient can pass through the results, if that is known."""
        self.uses_state = False  # whether it has called an optimizer, a schedule or the like
        self.overriders: list[Stateful] = []  # the objects whose overrides became effects
        self.last_host: Stateful | None = None  # of the latest effect that may run a user's code
        self.is_nested = False  # whether an argument is on several tapes
        self.symbols, self._array_backend = Symbols(), array_backend
        self.script, self._enters_overrides = self.symbols.script, enters_overrides
        self.outside = Outside(self.script, self.real)
        self.made = Made(self.script, self.outside.reads, self.real)
        self._tapes = Tapes(self.script, self._gradient_stand_in)
        self._tapes.cause = cause or self._tapes.cause
        self._traces: dict[Backend, Trace] = {}
        # Proxies for which a replay has the real object at hand, by their `id`.
        self._known: dict[int, tuple[Any, Variable]] = {}
        self._states: list[tuple[RunningState, Variable]] = []
        self._gradients: dict[int, _Gradients] = {}  # by the `id` of the proxy
        self._proxies: dict[int, Any] = {}  # by the `id` of what they stand for
        self._copies: list[Copy] = []  # of the containers among the arguments
        # The attributes that those copies share with their originals, by their `id`.
        self._attributes: dict[int, Variable] = {}
        self._attributes_handed_out: set[int] = set()
        # For each module from a user's code: its check, and the script's position just after it.
        self._predictions: list[tuple[Variable, int]] = []

    def written_arguments(self) -> list[int]:
        """The positions among the inputs of the containers that a replay changes."""
        changed = {copied.variable for copied in self._copies if copied.is_changed}
        return [at for at, variable in enumerate(self.script.parameters) if variable in changed]

    def close(self) -> None:
        """Let go of every proxy."""
        self.symbols.close()
        self._known, self._states, self._gradients, self._proxies = {}, [], {}, {}
        del self._copies, self._tapes, self.outside, self.made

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
            self.check_owned(tensor, ON_TAPE)
        return on_base(tensor)._move(backend, tensor.dtype)

    def check_owned(self, tensor: Tensor, what: str) -> None:
        if not isinstance(tensor.backend.base, Trace):
            raise CaptureError(
                f"the compiled function uses a {what} that is not among its arguments, and would "
                "keep its present value for ever. Pass it, or its module, as an argument"
            )

    def text_for(self, tensor: Tensor) -> str:
        return self.symbols.text_for(tensor, f"{tensor.dtype} tensor of shape {tensor.shape}")

    def placeholder(self) -> Scalar:
        return Scalar(self.symbols, self.script.variable())

    def call(self, function: Callable[..., Any], predict: Callable[..., Any], *given: Any) -> Any:
        args, kwargs = given
        is_override = not is_built_in(function)
        if is_override and self._enters_overrides:
            return function(*args, **kwargs)
        if any(isinstance(value, Module) for value in trees.nodes((args, kwargs))):
            self._write_states()
        if is_method := bool(args) and isinstance(args[0], Stateful):
            self._add_writes()
            self.uses_state = True
        real_args = [self.real(value) for value in args]
        real_kwargs = {name: self.real(value) for name, value in kwargs.items()}
        prediction = predict(*args, **kwargs)
        if prediction is NotImplemented:
            return function(*args, **kwargs)
        if is_override:
            self.overriders.append(args[0])
        if hasattr(function, "_is_barrier"):
            self.script.close_segment()
        add = functools.partial(self.script.effect, function, *real_args, **real_kwargs)
        if is_method:
            runs_users_code = is_override or origins.leads_to_users_code([*args, *kwargs.values()])
            result = self.outside.add_effect(add, runs_users_code)
            self.last_host = args[0] if runs_users_code else self.last_host
        else:
            result = add()
        self._proxies = {}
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
            tensors = map(tensor_of, flatten(prediction)[1])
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

    def arguments(self, values: Any) -> Any:
        """Proxies for a tuple of arguments. The order is that of `signature.describe`."""
        proxies = self._argument(values)
        self._tapes.link_arguments()
        return proxies

    def _argument(self, value: Any) -> Any:
        reads, name = self.outside.reads, f"an argument of type {type(value).__name__}"
        is_input = isinstance(value, _INPUTS) or is_float_input(value)
        items = None if is_input else trees.children(value)
        if isinstance(value, Module) or (items is None and not is_input):
            reads.take(value, name)
        if items is None and not is_input:
            return value
        if not isinstance(value, tuple):
            self.script.parameters.append(real := self.script.variable())
        if items is None:
            is_shared = not isinstance(value, float | np.floating | np.ndarray)
            if not is_shared or id(value) not in self._proxies:
                self._proxies[id(value)] = self._proxy(value, real)
            return self._proxies[id(value)]
        shared = unwalked(value, items)
        for part in (type(value), *items, *shared.values()):
            reads.take(part, name)
        children = {key: self._argument(item) for key, item in items.items()}
        container = with_children(value, children, shared)
        if isinstance(value, tuple):
            return container
        if id(value) not in self._proxies:
            self._proxies[id(value)] = self._know(container, real)
            self._copies.append(Copy(container, real, original=value))
            for field, part in shared.items():
                # The key has only the contents of these, so another call may bring other objects.
                if not isinstance(part, (*CONSTANTS, tuple)):
                    self._attributes[id(part)] = self.script.call(
                        object.__getattribute__, real, field
                    )
        return self._proxies[id(value)]

    def _proxy(self, value: Any, real: Variable) -> Any:
        call = self.script.call
        if isinstance(value, float | np.floating):
            return Scalar(self.symbols, real)
        if isinstance(value, np.ndarray):
            return self._array(value, real)
        if isinstance(value, GradientsParams):
            by_id, items = call(getattr, real, "_tensors"), value._tensors.items()
            proxies = {id: self._gradient(x, call(getitem, by_id, id)) for id, x in items}
            weight: Any = None
            if value._weight is not None:
                weight = Scalar(self.symbols, call(getattr, real, "_weight"))
            grads = GradientsParams._of(proxies, weight, value._is_reduced)
            self._gradients[id(grads)] = _Gradients(grads, real, dict(proxies))
            return grads
        if isinstance(value, Module):
            return self._module(value, real, call(getitem, call(flatten, real), 1))
        if isinstance(value, Tensor) and id(value) not in self._proxies:
            self._proxies[id(value)] = self._tensor(value, real)
        if id(value) not in self._proxies:
            tensor = self._tensor(value._value, call(getattr, real, "_value"))
            if isinstance(value, Param):
                proxy: Any = make_param(value._id, tensor, value._mapper)
            else:
                self._states.append((proxy := RunningState._of(value._id, tensor), real))
            self._proxies[id(value)] = self._know(proxy, real)
        return self._proxies[id(value)]

    def _gradient(self, grad: Gradient, real: Variable) -> Gradient:
        if isinstance(grad, Tensor):
            return self._tensor(grad, real)
        parts = grad.tensors().items()
        proxies: Any = {k: self._tensor(x, self.script.call(getattr, real, k)) for k, x in parts}
        return dataclasses.replace(grad, **proxies)

    def _module(self, module: Module, real: Variable, real_leaves: Variable) -> Any:
        (layout, leaves), call = flatten(module), self.script.call
        proxies = [self._proxy(x, call(getitem, real_leaves, at)) for at, x in enumerate(leaves)]
        return self._know(layout.build(proxies), real) if proxies else module

    def _know(self, proxy: Proxy, real: Variable) -> Proxy:
        self._known[id(proxy)] = proxy, real
        return proxy

    def _tensor(self, like: Tensor, real: Variable) -> Tensor:
        if like.backend._is_deferred:
            raise CaptureError(
                "the value of a sharded parameter cannot be an argument of a compiled function; "
                "pass the Param or its module"
            )
        backend: Any = self.translate(like.backend)
        if not backend.depth:
            tensor: Tensor = backend.tensor(real, like.shape, like.dtype)
            return tensor
        self.is_nested |= backend.tapes > 1
        inner = self._tensor(like._value, self.script.call(getattr, real, "_value"))
        node = self._tapes.node_for(like, real, backend) if backend.is_autodiff else inner._node
        tensor = make(backend, inner, like.shape, like.dtype, node)
        return tensor if node is None else self._know(tensor, real)

    def _gradient_stand_in(self, real: Variable, node: TapeNode, backend: Backend) -> Tensor:
        trace: Any = backend.base
        tensor: Tensor = trace.tensor(real, node.shape, node.dtype)
        return tensor._move(backend.inner, node.dtype)

    def _array(self, array: Any, real: Variable) -> Tensor:
        if np.ma.isMaskedArray(array):
            raise CaptureError(
                "an array argument arrives as a tensor, which has no mask. Pass array.filled() "
                "and array.mask"
            )
        device, dtype = self._array_backend().base, dtypes.resolve(array.dtype)
        trace: Any = self.translate(device)
        copied = self.script.call(device.from_numpy, real, dtype)
        tensor: Tensor = trace.tensor(copied, array.shape, dtype)
        return tensor

    # From proxies to real values

    def hand_over(self, result: Any) -> Any:
        """Add the steps that give the caller all that the function did. Returns the real result."""
        self._add_writes()
        self.outside.finish(self._copies)
        # Reading a plain field leaves no step, so a module is checked if anything came after it.
        has_constants = any(map(_is_constant, trees.nodes(result)))
        end = self.script.position
        for check, position in self._predictions:
            if has_constants or position != end:
                self.script.effect(len, check)  # any use keeps it from being dropped
        self._write_states()
        return self.real(result)

    @property
    def has_tracked_results(self) -> bool:
        return bool(self._tapes.outputs)

    def add_backward(self, keeps_activations: bool) -> Backward:
        """Trace the backward pass of the tracked results, and put them on the caller's tape."""
        if any(hasattr(call.function, "_is_barrier") for call in self.script.calls):
            raise CaptureError("it uses sharded weights")
        with self.outside.only_reading():
            backward = Backward(self.symbols, *self._tapes.ends(), keeps_activations)
        self._tapes.link_results(backward.link, backward.saved)
        return backward

    def finish(self, result: Any) -> None:
        """End the script with the real result."""
        self.script.finish(result)
        reads = self.outside.reads
        if not self._attributes_handed_out.isdisjoint(reads.met_again):  # by which way is unknown
            reads.use_once("it hands out an argument's attribute that it also reaches elsewhere")
        reads.check_caches(self.made.variables)
        self._tapes.check_nothing_is_lost()

    def _add_writes(self) -> None:
        self.outside.add_writes()
        for copied in [*self._copies, *self.made.copies]:
            copied.add_to_script(self.script, self.real)
        for known in list(self._gradients.values()):
            if not isinstance(known.proxy._by_id, Exception):  # else an effect has the real ones
                self._real_gradients(known.proxy)

    def _write_states(self) -> None:
        """Hand the updates of running state to the real modules."""
        for state, real in self._states:
            if state._pending is not None:
                self.script.effect(setattr, real, "_pending", self.real(state._pending))
                state._base, state._pending = state._pending, None

    def real(self, value: Any) -> Any:
        """The variable or constant that is, in a replay, what `value` is in the trace."""
        if id(value) in self._known:
            return self._known[id(value)][1]
        if id(value) in self._attributes:
            self._attributes_handed_out.add(id(value))
            return self._attributes[id(value)]
        if isinstance(value, Scalar):
            return value.variable
        if isinstance(value, Tensor):
            value = value.backend._at_hand(value)
        is_traced = isinstance(value, Tensor) and isinstance(value.backend.base, Trace)
        if is_traced and not value.backend.depth:
            return value._value.variable
        has_leaves = isinstance(value, Module) and flatten(value)[1]
        if is_traced or has_leaves or isinstance(value, Param | RunningState):
            self._know(value, real := self._built(value))  # it stays one object, wherever it goes
            return real
        if isinstance(value, GradientsParams):
            return self._real_gradients(value)
        if isinstance(value, Backend):
            return _real(value)
        if type(value) is str and self.symbols.shown:
            return self._text(value)
        if self.outside.reads.is_outside(value) and not isinstance(value, CONSTANTS):
            return self.script.hold(value)
        return self.made.real(value)

    def _built(self, value: Tensor | Param | RunningState | Module) -> Variable:
        call = self.script.call
        if isinstance(value, Tensor):
            return self._tapes.wrap(value, _real(value.backend), self.real(value._value))
        if isinstance(value, Param):
            if not self._tapes.is_new_leaf(value._stored):
                return call(make_param, value._id, self.real(value._value), value._mapper)
            tensor = self.real(value._value.detach())
            return call(new_leaf, value._id, tensor, value._mapper)
        if isinstance(value, RunningState):
            self.check_owned(value._base, "RunningState")
            parts = self.real(value._base), self.real(value._pending)
            self._states.append((value, real := call(_running_state, value._id, *parts)))
            value._base, value._pending = value._value, None  # the real one has the update now
            return real
        layout, leaves = flatten(value)
        return call(layout.build, self.real(tuple(leaves)))

    def _real_gradients(self, grads: GradientsParams) -> Variable:
        """Their one counterpart in a replay, brought up to date."""
        by_id, known = dict(grads._tensors), self._gradients.get(id(grads))
        if known is not None and is_same(by_id, known.noted):
            return known.real
        for grad in by_id.values():
            self.check_owned(held(grad), "gradient")
        packed = self.script.pack(by_id, self.real)
        if known is None:
            weight = self.real(grads._weight)
            real = self.script.call(GradientsParams._of, packed, weight, grads._is_reduced)
        else:
            self.script.effect(setattr, real := known.real, "_by_id", packed)
        self._gradients[id(grads)] = _Gradients(grads, real, by_id)
        return real

    def _text(self, text: str) -> object:
        shown = self.symbols.shown
        parts = re.split(r"(<traced [^<>]*>)", text)
        if shown.keys().isdisjoint(parts):
            return text
        call = self.script.call
        words = [call(repr, self.real(shown[x])) if x in shown else x for x in parts]
        return call("".join, call(pack, *words))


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
