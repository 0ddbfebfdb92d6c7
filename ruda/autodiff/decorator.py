"""`Autodiff`: the backend decorator that writes the tape."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..tensor import Backend, Op, Tensor, dispatch
from ..tensor.composites.scan import DETACH
from ..tensor.decorator import Decorator
from ..tensor.dtypes import DType, is_float
from ..tensor.library import LibraryOp
from ..tensor.tensor import make
from ..tensor.tracing import Pullback
from .rules import FIRST_ORDER_ONLY, RULES
from .tape import (
    Gradients,
    MixedTapeNode,
    TapeNode,
    backward,
    joint_nodes,
    reaches_inner_tape,
    taping,
)

# For ops that no rule of the table fits. These take the backend and the op with its arguments, and
# give the tracked results.
OWN_RULES: dict[Op, Callable[..., Any]] = {
    DETACH: lambda tape, op, x: tape._wrap(tape.inner.apply(op, x._value))
}


class Autodiff(Decorator):
    """Adds gradients to any backend. `Autodiff(Autodiff(backend))` gives second derivatives."""

    is_autodiff = True

    def __init__(self, inner: Backend) -> None:
        super().__init__(inner)
        self.tapes += 1
        inner._autodiff = inner._autodiff or self

    def __reduce__(self) -> tuple[Any, ...]:
        return Autodiff, (self._inner,)

    def apply(self, op: Op, *inputs: Any, **attrs: Any) -> Any:
        values, parents, tracked = [], [], False
        for value in inputs:
            if type(value) is Tensor:
                values.append(value._value)
                parents.append(value._node)
                tracked = tracked or value._node is not None
            else:
                values.append(value)
                parents.append(None)
        if tracked and op.decompose and (op not in RULES or self.tapes > 1):
            if isinstance(op, LibraryOp):
                return op.differentiated(self, tracked_jointly, inputs, attrs)
            if op in OWN_RULES:
                return OWN_RULES[op](self, op, *inputs, **attrs)
            if op not in RULES or self._needs_higher_orders(op, values):
                return dispatch.decomposed(self, op, inputs, attrs)
        outputs = self._inner.apply(op, *values, **attrs)
        first = outputs[0] if type(outputs) is tuple else outputs
        node = None
        if tracked and first.dtype.kind in "fV":
            pullbacks, kind = RULES[op](outputs, *values, **attrs), TapeNode
            if callable(pullbacks):
                pullbacks = functools.partial(pullbacks, [x is not None for x in parents])
            elif None in parents:
                pullbacks = [parent and pullback for parent, pullback in zip(parents, pullbacks)]
                if self.tapes > 1 and any(map(is_only_tracked_inside, inputs)):
                    kind = MixedTapeNode
            node = kind(first.shape, first.dtype, parents, pullbacks)
        result = make(self, first, first.shape, first.dtype, node)
        return (result, *map(self._wrap, outputs[1:])) if first is not outputs else result

    def _needs_higher_orders(self, op: Op, values: Sequence[Any]) -> bool:
        """Whether the op's own rule would hide something from an inner tape."""
        return op in FIRST_ORDER_ONLY

    def _wrap(self, inner: Tensor, node: TapeNode | None = None) -> Tensor:
        return make(self, inner, inner.shape, inner.dtype, node)

    def _with_inner(self, inner: Backend) -> Backend:
        return inner.with_autodiff()

    def _receive(self, tensor: Tensor, dtype: DType) -> Tensor:
        if tensor.backend.tapes < self.tapes:
            return super()._receive(tensor, dtype)
        node, source, own_dtype = None, tensor.backend.inner, tensor.dtype
        if tensor._node is not None and is_float(dtype):
            node = TapeNode(
                tensor.shape, dtype, [tensor._node], [lambda g: g._move(source, own_dtype)]
            )
        return self._wrap(tensor.inner()._move(self._inner, dtype), node)

    def _require_grad(self, tensor: Tensor) -> Tensor:
        if not is_float(tensor.dtype):
            raise TypeError(f"require_grad: only floats have gradients, got {tensor.dtype}")
        inner = tensor._value.require_grad() if self.tapes > 1 else tensor._value
        if tensor._node is None:
            return self._wrap(inner, TapeNode(tensor.shape, tensor.dtype))
        tensor._node.is_reported = True
        return tensor

    def _leaf(self, values: Tensor) -> Tensor:
        inner = values if self.depth == 1 else self._inner._leaf(values)
        return make(self, inner, values.shape, values.dtype, TapeNode(values.shape, values.dtype))

    def _backward(self, tensor: Tensor, keep_tape: bool, seed: Tensor | None) -> Gradients:
        if tensor._node is None:
            raise RuntimeError(
                "backward: the tensor depends on nothing that requires a gradient; "
                "is the module frozen, or is a require_grad() missing?"
            )
        if taping.log is not None:
            taping.log.roots.append(tensor)
        is_partial = self.tapes > 1 and reaches_inner_tape(tensor._node)
        grad = tensor._value.ones_like() if seed is None else seed._value
        return Gradients(backward(tensor._node, grad, keep_tape), is_partial)


def tracked_jointly(
    results: Sequence[Tensor], inputs: Sequence[Tensor], pullback: Pullback
) -> list[Tensor]:
    """`results` as those of one op on `inputs`. Both are on one `Autodiff`."""
    if not any(x._node for x in inputs):
        return [make(x.backend, x._value, x.shape, x.dtype) for x in results]
    kind = MixedTapeNode if any(map(is_only_tracked_inside, inputs)) else TapeNode
    nodes = joint_nodes(results, [x._node for x in inputs], pullback, kind)
    return [
        make(x.backend, x._value, x.shape, x.dtype, node if is_float(x.dtype) else None)
        for x, node in zip(results, nodes)
    ]


def is_only_tracked_inside(value: Any) -> bool:
    if type(value) is not Tensor or value._node is not None:
        return False
    while value.backend.tapes and value._node is None:
        value = value._value
    return value._node is not None
