"""`Autodiff`: the backend decorator that writes the tape."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from ..tensor import Backend, Op, Tensor, dispatch
from ..tensor.dtypes import DType, is_float
from ..tensor.protocol import Array
from ..tensor.tensor import make
from .rules import RULES
from .tape import Gradients, MixedNode, Node, backward, reaches_inner_tape


class Autodiff(Backend):
    """Adds gradients to any backend. `Autodiff(Autodiff(backend))` gives second derivatives."""

    is_autodiff = True

    def __init__(self, inner: Backend) -> None:
        if not isinstance(inner, Backend):
            raise TypeError(f"Autodiff: expected a backend such as NumpyBackend(), got {inner!r}")
        self._inner, self._base = inner, inner.base
        self.float_dtype, self.depth = inner.float_dtype, inner.depth + 1
        inner._autodiff = inner._autodiff or self

    @property
    def inner(self) -> Backend:
        return self._inner

    @property
    def base(self) -> Backend:
        return self._base

    @property
    def key(self) -> Hashable:
        return self._inner

    def __repr__(self) -> str:
        return f"Autodiff({self._inner})"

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
        rule = RULES.get(op)
        # A fused backward uses saved values that an inner tape does not follow.
        if tracked and op.decompose and (rule is None or self._inner.is_autodiff):
            if dispatch.needs_widening(op, inputs):
                return dispatch.widened(self.apply, op, inputs, attrs)
            return op.decompose(*inputs, **attrs)
        outputs = self._inner.apply(op, *values, **attrs)
        first = outputs[0] if type(outputs) is tuple else outputs
        node = None
        if tracked and first.dtype.kind in "fV":
            pullbacks, kind = RULES[op](outputs, *values, **attrs), Node
            if None in parents:
                pullbacks = [parent and pullback for parent, pullback in zip(parents, pullbacks)]
                if self.depth > 1 and any(map(_is_only_tracked_inside, inputs)):
                    kind = MixedNode
            node = kind(first.shape, first.dtype, parents, pullbacks)
        result = make(self, first, first.shape, first.dtype, node)
        return (result, *map(self._wrap, outputs[1:])) if first is not outputs else result

    def _wrap(self, inner: Tensor, node: Node | None = None) -> Tensor:
        return make(self, inner, inner.shape, inner.dtype, node)

    def from_numpy(self, array: Array, dtype: DType) -> Tensor:
        return self._wrap(self._inner.from_numpy(array, dtype))

    def to_numpy(self, tensor: Tensor) -> Array:
        return self._inner.to_numpy(tensor._value)

    def _export(self, tensor: Tensor) -> Any:
        return self._inner._export(tensor._value)

    def _lift(self, tensor: Tensor) -> Tensor | None:
        if tensor.backend == self:
            return tensor
        inner = self._inner._lift(tensor)
        return None if inner is None else self._wrap(inner)

    def _receive(self, tensor: Tensor, dtype: DType) -> Tensor:
        if tensor.backend.depth < self.depth:
            return self._wrap(tensor._move(self._inner, dtype))
        node, source, own_dtype = None, tensor.backend.inner, tensor.dtype
        if tensor._node is not None and is_float(dtype):
            node = Node(tensor.shape, dtype, [tensor._node], [lambda g: g._move(source, own_dtype)])
        return self._wrap(tensor.inner()._move(self._inner, dtype), node)

    def _require_grad(self, tensor: Tensor) -> Tensor:
        if not is_float(tensor.dtype):
            raise TypeError(f"require_grad: only floats have gradients, got {tensor.dtype}")
        inner = tensor._value.require_grad() if self._inner.is_autodiff else tensor._value
        if tensor._node is None:
            return self._wrap(inner, Node(tensor.shape, tensor.dtype))
        tensor._node.is_reported = True
        return tensor

    def _leaf(self, values: Tensor) -> Tensor:
        """A tensor of the base backend as a new leaf of every tape."""
        inner: Any = self._inner
        shape, dtype = values.shape, values.dtype
        return make(
            self,
            inner._leaf(values) if inner.is_autodiff else values,
            shape,
            dtype,
            Node(shape, dtype),
        )

    def _backward(self, tensor: Tensor, keep_tape: bool) -> Gradients:
        if tensor._node is None:
            raise RuntimeError(
                "backward: the tensor depends on nothing that requires a gradient; "
                "is the module frozen, or is a require_grad() missing?"
            )
        is_partial = self.depth > 1 and reaches_inner_tape(tensor._node)
        return Gradients(backward(tensor._node, tensor._value.ones_like(), keep_tape), is_partial)


def _is_only_tracked_inside(value: Any) -> bool:
    if type(value) is not Tensor or value._node is not None:
        return False
    while value.backend.is_autodiff and value._node is None:
        value = value._value
    return value._node is not None


Backend._decorate = Autodiff
