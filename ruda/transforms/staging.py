"""`scan` inside a transform: its step becomes a pure body, and the loop one op on all its tensors.

The step runs once, at a level of its own. An op on what is the same in every step runs at once, and
any other is noted. Each decorator underneath then has its rule for the op `scan`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ..autodiff.rules import FIRST_ORDER_ONLY
from ..kernel.forms import Like
from ..tensor import Backend, Op, Tensor, dispatch
from ..tensor.composites.scan import DETACH, apply_scan
from ..tensor.decorator import users_part
from ..tensor.protocol import Array
from ..tensor.shapes import Shape
from ..tensor.tensor import make
from ..tensor.tracing import Pullback
from . import scan_rules  # noqa: F401 (which adds them to the tables)
from .body import BodyTrace
from .level import Level, Move, Transform

Step = Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]


class _NeedsLoop(BaseException):
    """The step does what a body cannot hold. No `except Exception` of the user's may catch this."""

    def __init__(self, stage: "Stage") -> None:
        self.stage = stage


class Staging(Transform):
    """A tensor that varies from step to step holds a tensor of the trace, in place of a value."""

    _level: "Stage"

    def __init__(self, inner: Backend, level: "Stage") -> None:
        super().__init__(inner, level)
        self.tapes += 1  # since one may yet come with a tensor from outside
        if (own := users_part(inner)).depth > own.is_autodiff:
            level.give_up()  # such as `Autocast`, whose changes to an op the body would lack

    def apply(self, op: Op, *inputs: Any, **attrs: Any) -> Any:
        stage = self._level
        if not any(map(stage.varies, inputs)):
            return super().apply(op, *inputs, **attrs)
        if op in FIRST_ORDER_ONLY:
            return dispatch.decomposed(self, op, inputs, attrs)
        results = stage.trace.apply(op, *map(stage.in_trace, inputs), **attrs)
        return dispatch.map_results(self._wrap, results)

    def to_numpy(self, tensor: Tensor) -> Array:
        return self._level.give_up() if self._level.varies(tensor) else super().to_numpy(tensor)

    def _lift(self, tensor: Tensor) -> Tensor | None:
        return self._wrap(tensor._value) if self._level.varies(tensor) else super()._lift(tensor)


class Stage(Level):
    decorator, is_loop = Staging, True

    def __init__(self, backend: Backend) -> None:
        super().__init__("scan")
        self.trace, self._backend = BodyTrace(backend.base), backend
        self._constants: dict[int, Tensor] = {}  # by the `id` of the tensor, which the trace keeps

    def give_up(self) -> NoReturn:
        raise _NeedsLoop(self)

    def varies(self, x: Any) -> bool:
        return type(x) is Tensor and self.has(x) and x._value.backend is self.trace

    def input(self, like: Like | Tensor) -> Tensor:
        return self.around(self._backend)._wrap(self.trace.input(like))

    def in_trace(self, x: Any) -> Any:
        if type(x) is not Tensor or (x := self.without(x)).backend is self.trace:
            return x
        if id(x) not in self._constants:
            self._constants[id(x)] = self.trace.constant(x)
        return self._constants[id(x)]

    def rewrapped(self, tensor: Tensor, inner: Tensor) -> Tensor:
        return make(self.around(inner.backend), inner, inner.shape, inner.dtype, inner._node)

    def key(self, outside: Callable[[], list[Tensor]], shape: Shape) -> list[Tensor]:
        return list(map(self.around(self._backend)._wrap, self.trace.step_key(shape)))

    def note_effect(self) -> NoReturn:
        self.give_up()

    def detached(self, tensor: Tensor) -> Tensor:
        return tensor._apply(DETACH) if self.varies(tensor) else super().detached(tensor)

    def inner(self, tensor: Tensor) -> Tensor:
        return self.give_up() if self.varies(tensor) else self.without(tensor).inner()

    def carried(self, tensor: Tensor, move: Move) -> Tensor:
        return self.give_up() if self.varies(tensor) else move(tensor._value)

    def with_pullback(
        self, results: Sequence[Tensor], inputs: Sequence[Tensor], pullback: Pullback
    ) -> NoReturn:
        self.give_up()


def staged(
    step: Step, carries: list[Tensor], sequences: list[Tensor], reverse: bool
) -> tuple[list[Tensor], list[Tensor]] | None:
    """The last carries and the stacked outputs, or None if the step needs a loop in Python."""
    stage = Stage(sequences[0].backend)
    trace = stage.trace
    try:
        trace.is_open = True
        with stage.entered():
            inputs = list(map(stage.input, carries))
            slices = [stage.input(Like(x.shape[1:], x.dtype)) for x in sequences]
            sides = step(list(inputs), list(slices))
    except _NeedsLoop as refusal:
        if refusal.stage is not stage:
            raise
        return None
    finally:
        trace.is_open = False
    outputs = [stage.in_trace(x)._value for side in sides for x in side]
    given = {x._value._value: sequence for x, sequence in zip(slices, sequences)}
    given |= trace.drawn_keys(trace.device, len(sequences[0]), reverse)
    body, constants = trace.loop([x._value._value for x in inputs], [*given], outputs)
    results = list(apply_scan((*carries, *given.values(), *constants), body, reverse))
    return results[: len(carries)], results[len(carries) :]
