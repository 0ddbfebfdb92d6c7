"""Forward mode: `jvp`. Each tensor carries its tangent beside it, and there is no tape.

The derivative of an op is written once, as its gradient rule. That of an element-wise op is its own
transpose, and a linear op is its own derivative. Any other pullback is transposed by `vjp`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..autodiff.rules import RULES
from ..autodiff.tape import TapeNode, taping
from ..tensor import Backend, Op, Tensor, dispatch, dtypes, ops, where
from ..tensor.composites.lookup import SPARSE_TAKE
from ..tensor.composites.reductions import SUM_AS
from ..tensor.functions import assemble
from ..tensor.library import LibraryOp
from ..tensor.tensor import make
from ..tensor.tracing import Pullback
from .arguments import (
    check_function,
    derivative_of,
    map_tensors,
    map_variables,
    with_aux,
    with_tensors,
)
from .host import NoDerivativeError
from .level import Level, Move, Transform
from .reverse import Tape, vjp_on

Tangents = Sequence[Tensor | None]
_Lazy = Tensor | Callable[[], Tensor]
# In their first input, which is the only one of floats.
_LINEAR = {ops.SUM, ops.CUMSUM, ops.FOLD, ops.TAKE, ops.ADD_ROWS, SUM_AS, SPARSE_TAKE}
_LINEAR |= {op for op in ops.PRIMITIVES.values() if op.kind == "view"}


class Tangent(TapeNode):
    """Stands where a tensor on a tape has its node.

    One from a pullback is worked out only if it is used, since it may not exist. Only inside a
    `custom_gradient` does it know its parents, which shows what the function has closed over.
    """

    __slots__ = ("_value",)

    def __init__(self, like: Tensor, value: _Lazy, inputs: Sequence[Any] = ()) -> None:
        known = inputs if taping.is_in_custom else ()
        super().__init__(like.shape, like.dtype, [x._node for x in known if type(x) is Tensor])
        self._value, self.is_reported = value, False

    def value(self) -> Tensor:
        if not isinstance(self._value, Tensor):
            self._value = self._value()
        return self._value.astype(self.dtype)._broadcast(self.shape)


class Forward(Transform):
    def __init__(self, inner: Backend, level: Level) -> None:
        super().__init__(inner, level)
        self.tapes += 1

    def apply(self, op: Op, *inputs: Any, **attrs: Any) -> Any:
        if not any(type(x) is Tensor and x._node for x in inputs):
            return super().apply(op, *inputs, **attrs)
        if isinstance(op, LibraryOp):
            return op.differentiated(self, self._level.derived, inputs, attrs)
        is_direct = not op.decompose or op in _LINEAR or (op.is_elementwise and op in RULES)
        if not is_direct:
            return dispatch.decomposed(self, op, inputs, attrs)
        values = [x._value if type(x) is Tensor else x for x in inputs]
        y = self._inner.apply(op, *values, **attrs)
        if not dtypes.is_float(y.dtype):
            return self._wrap(y)
        tangent = _from_tangents(inputs, lambda given: _tangent(op, y, values, given, attrs))
        return make(self, y, y.shape, y.dtype, Tangent(y, tangent, inputs))

    def _wrap(self, inner: Tensor) -> Tensor:
        return make(self, inner, inner.shape, inner.dtype)


def _from_tangents(inputs: Sequence[Any], compute: Callable[[Tangents], _Lazy]) -> _Lazy:
    """A missing derivative is passed on, since a `custom_gradient` may yet replace it."""
    try:
        return compute(_tangents(inputs))
    except NoDerivativeError as error:
        return functools.partial(_raise, str(error))


def _raise(message: str) -> Tensor:
    raise NoDerivativeError(message)


def _tangents(inputs: Sequence[Any]) -> Tangents:
    return [x._node.value() if type(x) is Tensor and x._node else None for x in inputs]


def _tangent(op: Op, y: Tensor, inputs: list[Any], tangents: Tangents, attrs: Any) -> Tensor:
    given = [(at, x) for at, x in enumerate(tangents) if x is not None]
    if op in _LINEAR:
        return dispatch.apply(op, tangents[0], *inputs[1:], **attrs)
    if op is ops.ASSEMBLE:
        return assemble([x for _, x in given], [attrs["regions"][at] for at, _ in given], y.shape)
    if op in (ops.MAX, ops.MIN):  # equal values count alike, as they share a gradient
        hits, axes = (inputs[0] == y) | inputs[0].isnan(), attrs["axes"]
        wide = given[0][1].astype(dtypes.working(y.dtype))
        total = where(hits, wide, 0.0).sum(axes, keepdims=True)
        return dispatch.binary(ops.DIVIDE, total, hits.sum(axes, keepdims=True))
    if op is ops.CONTRACT:
        factors = [(tangents[0], inputs[1]), (inputs[0], tangents[1])]
        terms = [
            dispatch.apply(op, *factors[at], None, **attrs) if at < 2 else x for at, x in given
        ]
    else:
        pullbacks = RULES[op](y, *inputs, **attrs)
        terms = [pullbacks[at](x.astype(y.dtype)._broadcast(y.shape)) for at, x in given]
    return functools.reduce(Tensor.__add__, terms)


class Perturbation(Level):
    decorator = Forward

    def variable(self, x: Tensor, tangent: Tensor | None) -> Tensor:
        if tangent is None:
            return x
        tangent = dispatch.unify(self.name, (x, tangent))[1][1]
        return make(self.around(x.backend), x, x.shape, x.dtype, Tangent(x, tangent))

    def tangent_of(self, x: Tensor) -> Tensor | None:
        return _tangents([x])[0] if self.has(x) else None

    def carried(self, tensor: Tensor, move: Move) -> Tensor:
        moved = move(tensor._value)
        if tensor._node is None or not dtypes.is_float(moved.dtype):
            return moved
        tangent = Tangent(
            moved, _from_tangents([tensor], lambda _: move(tensor._node.value())), [tensor]
        )
        return make(self.around(moved.backend), moved, moved.shape, moved.dtype, tangent)

    def derived(
        self, results: list[Tensor], inputs: Sequence[Tensor], lowered: Pullback
    ) -> list[Tensor]:
        def tangent(at: int, given: Tangents) -> Tensor:
            """The pullback is linear, so its own pullback is the derivative."""

            def shares(grad: Tensor) -> list[Tensor | None]:
                return list(lowered([grad if at == k else None for k in range(len(results))]))

            (tape := Tape("jvp")).is_transposing = True
            found: Tensor = vjp_on(tape, shares, [results[at]._value.zeros_like()])[1](given)[0]
            return found

        def when_used(at: int) -> _Lazy:
            return _from_tangents(inputs, lambda given: functools.partial(tangent, at, given))

        is_tracked = any(x._node for x in inputs)
        nodes = [
            Tangent(y, when_used(at), inputs) if is_tracked and dtypes.is_float(y.dtype) else None
            for at, y in enumerate(results)
        ]
        return [make(y.backend, y._value, y.shape, y.dtype, x) for y, x in zip(results, nodes)]


def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`(out, tangent)`: `f(*primals)`, and its derivative in the direction of `tangents`.

    Both are tuples with one item for each argument: a tensor, a module, or a container of them. A
    module's tangent is a `GradientsParams`, and None stands for zeros. With `has_aux`, `f` returns
    `(out, aux)`, and the result is `(out, tangent, aux)`.
    """
    check_function("jvp", f)
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp: primals and tangents are tuples, as in jvp(f, (x,), (v,))")
    if len(primals) != len(tangents):
        raise TypeError(f"jvp: got {len(primals)} primals, but {len(tangents)} tangents")
    level, pairs = Perturbation("jvp"), list(zip(primals, tangents))
    primals = [x if v is None else with_tensors("jvp", x, pairs) for x, v in pairs]
    variables = map_variables("jvp", level.variable, primals, tangents)
    with level.entered():
        out, aux = with_aux("jvp", f(*variables), has_aux)
        tangent = derivative_of(out, level.tangent_of, level.without)
    out, aux = map_tensors("jvp", level.without, (out, aux))
    return (out, tangent, aux) if has_aux else (out, tangent)
