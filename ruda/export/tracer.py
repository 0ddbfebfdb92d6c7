"""Runs a module on tensors without values, and notes its ops."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..kernel.forms import results_like
from ..tensor import Backend, Op, Tensor, dispatch, ops, random
from ..tensor.composites.scan import SCAN, Body
from ..tensor.decorator import on_base
from ..tensor.dtypes import DType
from ..tensor.library import LibraryOp
from ..tensor.protocol import Array
from ..tensor.tensor import make
from .constants import Constants
from .errors import ExportError, refusal
from .operators import OPERATORS
from .program import Constant, Form, Program, Span, Step, Value, map_leaves


class TooManySteps(BaseException):
    """A loop in Python runs over a long axis. No `except Exception` in the module stops this."""


class _Extra(NamedTuple):
    """A further result of a composite, which ONNX's operator does not give. If it is ever used, it
    comes from the decomposition."""

    decomposition: Callable[[], tuple[Tensor, ...]]
    position: int


class _Block:
    """The steps of the module, or of the body of a scan."""

    def __init__(self) -> None:
        self.inputs: dict[Value, Form] = {}
        self.steps: list[tuple[Step, tuple[Value, ...]]] = []

    def program(self, outputs: Sequence[Value | Constant]) -> Program:
        """With only the steps that the outputs need, and the values numbered anew."""
        wanted, needed = set(outputs), []
        for step, results in reversed(self.steps):
            if not wanted.isdisjoint(results):
                wanted.update(x for x in step.inputs if type(x) is Value)
                needed.append((step, results))
        needed.reverse()
        order = [*self.inputs, *(value for _, results in needed for value in results)]
        numbers = {value: Value(at) for at, value in enumerate(order)}

        def renumbered(operands: Iterable[Any]) -> tuple[Any, ...]:
            return tuple([numbers[x] if type(x) is Value else x for x in operands])

        steps = [step._replace(inputs=renumbered(step.inputs)) for step, _ in needed]
        return Program(tuple(self.inputs.values()), tuple(steps), renumbered(outputs))


class Recording:
    """One run of the module. It is the `tracing.Capture` meanwhile."""

    def __init__(self, constants: Constants, most_steps: float = math.inf) -> None:
        self.constants, self.is_open = constants, True
        self.refusals: list[ExportError] = []  # kept, since the module may catch them
        self._tracers: dict[DType, Tracer] = {}
        self._block, self._most_steps = _Block(), most_steps
        self.count = 0  # of the values so far

    def _new_value(self) -> Value:
        self.count += 1
        if self.count > self._most_steps:
            raise TooManySteps(_source_line())
        return Value(self.count)

    def tensor(self, backend: Backend, value: Value | Constant, form: Form) -> Tensor:
        """Under the decorators of `backend`."""
        inside = self.translate(backend)
        return make(inside.base, value, *form)._move(inside, form.dtype)

    def input(self, backend: Backend, form: Form) -> Tensor:
        self._block.inputs[value := self._new_value()] = form
        return self.tensor(backend, value, form)

    def note(
        self, op: Op, inputs: Sequence[Any], attrs: dict[str, Any], forms: Sequence[Form]
    ) -> tuple[Value, ...]:
        operands = tuple([self._operand(x) for x in inputs])
        settings = map_leaves(_plain, tuple(attrs.items()))
        results = tuple([self._new_value() for _ in forms])
        step = Step(op, operands, settings, tuple(forms), _source_line())
        self._block.steps.append((step, results))
        return results

    def _operand(self, x: Any) -> Any:
        if type(x) is not Tensor:
            return _plain(x)
        value = on_base(self.adopt(x))._value
        if type(value) is _Extra:
            return self._operand(value.decomposition()[value.position])
        return value

    def program(self, outputs: Sequence[Tensor]) -> Program:
        return self._block.program([self._operand(x) for x in outputs])

    def body(self, body: Body, inputs: Sequence[Any]) -> Program:
        """The body of a scan, whose inputs stand for the tensors among `inputs`."""
        outer, self._block = self._block, _Block()
        try:
            sliced = range(body.carries, body.carries + body.sequences)
            stand_ins = [
                self.input(x.backend, Form(x.shape[1:] if at in sliced else x.shape, x.dtype))
                if type(x) is Tensor
                else x
                for at, x in enumerate(inputs)
            ]
            return self.program(body(*stand_ins))
        finally:
            self._block = outer

    def refuse(self, cause: str, remedy: str) -> NoReturn:
        self.refusals.append(refusal(cause, remedy, _source_line()))
        raise self.refusals[-1]

    def check_open(self) -> None:
        if not self.is_open:
            raise refusal(
                "the module kept a tensor from one call for the next, as in a cache",
                "compute it in each call, or in __init__",
                _source_line(),
            )

    # `tracing.Capture`

    def translate(self, backend: Backend) -> Backend:
        return backend._on_device(self._tracer_for)

    def _tracer_for(self, device: Backend) -> Backend:
        if device._is_symbolic:
            return device
        if device.float_dtype not in self._tracers:
            self._tracers[device.float_dtype] = Tracer(self, device.float_dtype)
        return self._tracers[device.float_dtype]

    def adopt(self, tensor: Tensor) -> Tensor:
        device = tensor.backend.base
        if isinstance(device, Tracer):
            device.recording.check_open()
        if device._is_symbolic:
            return tensor
        tensor = tensor.backend._at_hand(tensor)
        constant = self.constants.of_tensor(tensor)
        return self.tensor(tensor.backend, constant, Form(tensor.shape, tensor.dtype))

    def check_owned(self, tensor: Tensor, what: str) -> None:
        """What the module closed over is a constant."""

    def text_for(self, tensor: Tensor) -> str:
        del self.refusals[-1:]  # `repr` asked for the values, but can do without them
        return f"<{tensor.dtype} tensor of shape {tensor.shape} in save_onnx>"

    def placeholder(self) -> NoReturn:
        self.refuse("the module steps a schedule", "do that outside of forward")

    def call(self, function: Callable[..., Any], *rest: Any) -> NoReturn:
        if function.__module__ == random.__name__:
            self.refuse(
                "the module uses the random stream although it is not in training",
                "pass the random numbers as an input",
            )
        self.refuse(f"the module calls {function.__qualname__}", "do that outside of forward")


class Tracer(Backend):
    """Stands for every device with one float dtype.

    It also gets the views that change nothing. Otherwise a module would seem to take another path
    wherever a size happens to be 1, or a slice happens to be the whole axis.
    """

    _is_symbolic = _keeps_views = True

    def __init__(self, recording: Recording, float_dtype: DType) -> None:
        self.recording, self.float_dtype = recording, float_dtype

    @property
    def key(self) -> Hashable:
        return id(self)

    def __repr__(self) -> str:
        return "the trace of save_onnx"

    def apply(self, op: Op, *inputs: Any, **attrs: Any) -> Any:
        self.recording.check_open()
        if dispatch.needs_widening(op, inputs):
            return dispatch.decomposed(self, op, inputs, attrs)
        if op.decompose and op is not SCAN and not isinstance(op, LibraryOp):
            return self._composite(op, op.decompose, inputs, attrs)
        likes = results_like(op, self.float_dtype, inputs, attrs)
        forms = [Form(x.shape, x.dtype) for x in dispatch.all_results(likes)]
        if op is ops.CHECK_INDEX:
            del attrs["name"]  # a message, which may have sizes in it
        elif op is SCAN:
            body = attrs["body"]
            attrs |= {"carries": body.carries, "sequences": body.sequences}
            attrs["body"] = self.recording.body(body, inputs)
            inputs = tuple(x for x in inputs if type(x) is Tensor)
        values = self.recording.note(op, inputs, attrs, forms)
        results = tuple([make(self, value, *form) for value, form in zip(values, forms)])
        return results if type(likes) is tuple else results[0]

    def _composite(
        self, op: Op, decompose: Callable[..., Any], inputs: Sequence[Any], attrs: dict[str, Any]
    ) -> Any:
        """Whole if ONNX has an operator for it, and otherwise its decomposition."""
        forms = OPERATORS[op].forms(*inputs, **attrs) if op in OPERATORS else None
        if forms is None:
            return decompose(*inputs, **attrs)
        (value,) = self.recording.note(op, inputs, attrs, forms[:1])
        if len(forms) == 1:
            return make(self, value, *forms[0])
        decomposition = functools.cache(lambda: decompose(*inputs, **attrs))
        extras = [_Extra(decomposition, at) for at in range(1, len(forms))]
        return tuple([make(self, x, *form) for x, form in zip([value, *extras], forms)])

    def from_numpy(self, array: Array, dtype: DType) -> Tensor:
        array = np.array(array, dtype, order="C")
        if array.size == 1:  # as a number it may become a formula
            return dispatch.create(self, ops.FULL, array.item(), shape=array.shape, dtype=dtype)
        return make(self, self.recording.constants.of_array(array), array.shape, dtype)

    def to_numpy(self, tensor: Tensor) -> NoReturn:
        self.recording.check_open()
        self.recording.refuse(
            "the module reads a tensor's values in Python, as item(), numpy(), `if x > 0` and a "
            "boolean index do, and the graph would keep those of the example",
            "use ruda.where, or return the tensor",
        )

    def _lift(self, tensor: Tensor) -> Tensor | None:
        if tensor.backend.depth:
            return None
        own = self.recording.adopt(tensor)
        return make(self, own._value, own.shape, own.dtype) if type(own.backend) is Tracer else None


def _plain(leaf: Any) -> Any:
    if type(leaf) is range:
        return Span(leaf.start, leaf.stop, leaf.step)
    return leaf.item() if isinstance(leaf, np.generic) else leaf


def _source_line() -> str:
    """Of the innermost frame outside ruda, or in a layer's `forward`."""
    frame = inspect.currentframe()
    while frame is not None:
        is_rudas = frame.f_globals.get("__name__", "").startswith("ruda.")
        if not is_rudas or frame.f_code.co_name == "forward":
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return ""
