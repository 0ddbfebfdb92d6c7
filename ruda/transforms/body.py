"""Notes the ops of one step of a scan."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

from ..kernel.forms import Like, results_like
from ..tensor import Backend, Op, Tensor, ops, random
from ..tensor.composites.scan import Body, Step, Value
from ..tensor.decorator import on_base
from ..tensor.dispatch import all_results, map_results
from ..tensor.dtypes import UINT32, DType
from ..tensor.protocol import Array
from ..tensor.shapes import Shape
from ..tensor.tensor import make
from ..tensor.tracing import ON_TAPE, Capture, LoopScope, Placeholder, current, refused_in_scan


class OtherBackend(BaseException):
    """The function uses a tensor with more decorators than its inputs have, so it starts again."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend


class BodyTrace(Backend):
    """Stands for `device` while the function runs. It sits under `Autodiff`, as a device would."""

    _is_symbolic = True

    def __init__(self, device: Backend) -> None:
        self.device, self.float_dtype, self.is_open = device, device.float_dtype, False
        self._keeps_views = device._keeps_views
        self.steps: list[Step] = []
        self.likes: list[Any] = []  # with the shape and dtype of each value
        self.constants: dict[Value, Any] = {}  # tensors of `device`, and floats
        self.varying: set[Value] = set()  # the values that may differ from step to step
        self._makers: dict[Value, Step] = {}
        self._keys: list[list[Tensor]] = []  # the two words of each random draw

    @property
    def key(self) -> Hashable:
        return id(self)

    def __repr__(self) -> str:
        return f"a step of scan on {self.device}"

    def standing_for(self, backend: Backend) -> Backend:
        """`backend` on this trace, if it is on the device that this stands for."""
        if isinstance(self.device, BodyTrace):
            backend = self.device.standing_for(backend)
        return backend._on_device(lambda device: self if device == self.device else device)

    def input(self, like: Any) -> Tensor:
        """A value that each step is given."""
        result = self._new(like)
        self.varying.add(result._value)
        return result

    def step_key(self, shape: Shape) -> list[Tensor]:
        self._keys.append([self.input(Like(shape, UINT32)) for _ in range(2)])
        return self._keys[-1]

    def drawn_keys(self, backend: Backend, length: int, reverse: bool) -> dict[Value, Tensor]:
        """For each word of `step_key`, what it is in every step: what a loop would draw."""
        if not self._keys:
            return {}
        ends = list(itertools.accumulate(first.size for first, _ in self._keys))
        sequences = {}
        for side, words in enumerate(random.key_on(backend, (length, ends[-1]))):
            parts = (words.flip(0) if reverse else words).split(ends[:-1], 1)
            for key, part in zip(self._keys, parts):
                sequences[key[side]._value] = part.reshape(length, *key[side].shape)
        return sequences

    def _new(self, like: Any) -> Tensor:
        self.likes.append(like)
        return make(self, Value(len(self.likes) - 1), like.shape, like.dtype)

    def tensor(self, value: Value) -> Tensor:
        return make(self, value, self.likes[value.number].shape, self.likes[value.number].dtype)

    def constant(self, tensor: Tensor) -> Tensor:
        result = self._new(tensor)
        self.constants[result._value] = tensor
        return result

    def apply(self, op: Op, *inputs: Any, **attrs: Any) -> Any:
        self._check_open()
        if op is ops.CAST and inputs[0]._value in self.constants:  # once, as for a weight
            return self.constant(self.constants[inputs[0]._value].astype(attrs["dtype"]))
        operands = tuple([self._operand(x) for x in inputs])
        results = map_results(self._new, results_like(op, self.float_dtype, inputs, attrs))
        values = tuple([x._value for x in all_results(results)])
        self.steps.append(Step(values, op, operands, tuple(attrs.items())))
        self._makers |= dict.fromkeys(values, self.steps[-1])
        if not self.varying.isdisjoint(operands):
            self.varying.update(values)
        return results

    def _operand(self, x: Any) -> Any:
        if type(x) is Tensor:
            return x._value
        if type(x) is not float and not isinstance(x, Placeholder):
            return x
        self.likes.append(None)  # a float is an input, so that another needs no new plan
        self.constants[value := Value(len(self.likes) - 1)] = x
        return value

    def _check_open(self) -> None:
        if not self.is_open:
            raise refused_in_scan("keep a tensor for later")

    def from_numpy(self, array: Array, dtype: DType) -> Tensor:
        self._check_open()
        return self.constant(self.device.from_numpy(array, dtype))

    def to_numpy(self, tensor: Tensor) -> NoReturn:
        self._check_open()
        raise refused_in_scan("read a tensor's value, or move it to another device")

    def _lift(self, tensor: Tensor) -> Tensor | None:
        if tensor.backend is self:
            return tensor
        outside = None if tensor.backend.depth else self.device._lift(tensor)
        return None if outside is None else self.constant(outside)

    def maker(self, value: Value) -> Step | None:
        return self._makers.get(value)

    def needed(self, outputs: Iterable[Value], given: set[Value]) -> tuple[list[Step], set[Value]]:
        """The steps that compute `outputs` from the `given` values, and all that they read."""
        wanted, steps = set(outputs), []
        for step in reversed(self.steps):
            if any(x in wanted and x not in given for x in step.results):
                wanted.update(x for x in step.inputs if type(x) is Value)
                steps.append(step)
        return steps[::-1], wanted

    def loop(
        self, carries: Sequence[Value], sequences: Sequence[Value], outputs: Sequence[Value]
    ) -> tuple[Body, list[Any]]:
        """The body with these inputs and outputs, and the constants that it takes after them."""
        steps, read = self.needed(outputs, {*carries, *sequences})
        constants = [value for value in self.constants if value in read]
        forms = [(self.likes[x.number].shape, self.likes[x.number].dtype) for x in outputs]
        parts = (*carries, *sequences, *constants), tuple(steps), tuple(outputs), tuple(forms)
        return Body(*parts, len(carries), len(sequences)), [self.constants[x] for x in constants]


def _decorates(outer: Backend, inner: Backend) -> bool:
    return outer.depth > inner.depth and (outer.inner == inner or _decorates(outer.inner, inner))


class Scope(LoopScope):
    """The `tracing.Capture` while the function runs. `outer` is the one around it, if any."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.trace = backend, BodyTrace(backend.base)
        self.outer: Capture | None = None
        self.inside = backend._on_device(lambda _: self.trace)
        self.adopted: dict[int, tuple[Tensor, Tensor]] = {}  # with their stand-ins, by `id`
        self._originals: list[Tensor] = []  # kept, so that no other tensor gets such an `id`

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self.outer = current.capture
        try:
            current.capture, self.trace.is_open = self, True
            yield
        finally:
            current.capture, self.trace.is_open = self.outer, False

    def leaf(self, values: Tensor, backend: Backend, is_tracked: bool) -> Tensor:
        """A tensor of the trace, under the decorators of `backend`."""
        inside = backend._on_device(lambda _: self.trace)
        is_tracked = is_tracked and values.dtype.kind in "fV"
        return inside._leaf(values) if is_tracked else values._move(inside, values.dtype)

    def adopt(self, tensor: Tensor) -> Tensor:
        if tensor.backend.base is self.trace:
            return tensor
        if id(tensor) not in self.adopted:
            outside = tensor.backend._at_hand(tensor)
            outside = self.outer.adopt(outside) if self.outer else outside
            own = outside.backend
            if own.base != self.backend.base:
                return outside
            if _decorates(own, self.backend):
                raise OtherBackend(own)
            if own.tapes > self.backend.tapes:
                raise OtherBackend(self.backend.with_autodiff())
            stand_in = self.leaf(self.trace.constant(on_base(outside)), own, bool(outside._node))
            self.adopted[id(tensor)] = outside, stand_in
            self._originals.append(tensor)
        return self.adopted[id(tensor)][1]

    def step_key(self, shape: Shape) -> list[Tensor]:
        return self.trace.step_key(shape)

    def destination(self, tensor: Tensor, backend: Backend) -> Backend:
        if tensor.backend.base is not self.trace:
            if backend.base is self.trace:  # it moves outside, and keeps its tape until it is used
                backend = backend._on_device(lambda _: self.backend.base)
            outer = self.outer
            return outer.destination(tensor, backend) if isinstance(outer, Scope) else backend
        return self.trace.standing_for(backend)

    def translate(self, backend: Backend) -> Backend:
        return self.outer.translate(backend) if self.outer else backend

    def check_owned(self, tensor: Tensor, what: str) -> None:
        if tensor.backend.base is not self.trace:
            if what == ON_TAPE:
                raise refused_in_scan("take the gradient of a tensor from outside")
            if self.outer:
                self.outer.check_owned(tensor, what)

    def text_for(self, tensor: Tensor) -> str:
        return f"<{tensor.dtype} tensor of shape {tensor.shape} in scan>"

    def placeholder(self) -> NoReturn:
        raise refused_in_scan("step a schedule")

    def call(self, function: Callable[..., Any], *rest: Any) -> NoReturn:
        raise refused_in_scan(f"call {function.__qualname__}")
