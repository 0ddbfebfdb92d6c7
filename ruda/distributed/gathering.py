"""Backends on which a sharded weight has its whole shape, but is gathered for each op that uses it.

The tape keeps such a tensor as it is, so the backward pass gathers it again, and nothing holds the
whole weight in between. Only such tensors are on these backends: an op's result is an ordinary one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ..autodiff import Autodiff
from ..autodiff.tape import TapeNode
from ..tensor import Backend, Op, Tensor, dispatch, ops, tracing
from ..tensor.decorator import Decorator
from ..tensor.dtypes import DType
from ..tensor.protocol import Array
from ..tensor.shapes import Shape
from ..tensor.tensor import make

Exchange = Callable[[Tensor], Tensor]


class _Recipe(NamedTuple):
    """How to get the values. It stands where a decorator's tensor has the inner tensor."""

    backend: Gathering
    piece: Tensor
    gather: Exchange
    views: tuple[tuple[Op, dict[str, Any]], ...] = ()  # and casts

    @property
    def _value(self) -> Tensor:
        whole: Tensor = tracing.outside_loops(self.gather, self.piece)
        whole = whole._move(self.backend.inner, whole.dtype)
        for op, attrs in self.views:
            whole = whole._apply(op, **attrs)
        return whole

    def _move(self, backend: Backend, dtype: DType) -> Tensor:
        return self._value._move(backend, dtype)


class Gathering(Decorator):
    """Under the tape. A view or a cast is deferred too, since the tape may keep it."""

    _is_deferred = True

    def apply(self, op: Op, *inputs: Any, **attrs: Any) -> Any:
        tensors = [x for x in inputs if type(x) is Tensor]
        if not tensors:
            return self._inner.apply(op, *inputs, **attrs)
        if (op.kind == "view" or op is ops.CAST) and op.infer and inputs[0].backend._is_deferred:
            recipe = inputs[0]._value
            recipe = recipe._replace(views=(*recipe.views, (op, attrs)))
            return make(self, recipe, *op.infer(*inputs, **attrs))
        values = [x.backend._at_hand(x) if type(x) is Tensor else x for x in inputs]
        return dispatch.apply_all(op, *values, **attrs)

    def to_numpy(self, tensor: Tensor) -> Array:
        return self._inner.to_numpy(self._at_hand(tensor))

    def with_autodiff(self) -> Backend:
        return _TapedGathering(self)

    def _at_hand(self, tensor: Tensor) -> Tensor:
        whole: Tensor = tensor._value._value
        return whole

    def _wrap(self, inner: Tensor) -> Tensor:
        return inner

    def _lift(self, tensor: Tensor) -> Tensor | None:
        return tensor if tensor.backend.base == self.base else self._inner._lift(tensor)

    def _export(self, tensor: Tensor) -> Any:
        return self._inner._export(self._at_hand(tensor))


class _TapedGathering(Autodiff):
    _is_deferred = True

    def __init__(self, inner: Gathering) -> None:
        Decorator.__init__(self, inner)  # `Autodiff` would tie each of these into a cycle
        self.tapes, self.plain = 1, inner.inner.with_autodiff()

    def __repr__(self) -> str:
        return f"sharded on {self.plain}"

    def apply(self, op: Op, *inputs: Any, **attrs: Any) -> Any:
        results = super().apply(op, *inputs, **attrs)
        return dispatch.map_results(lambda x: self._wrap(x._value, x._node), results)

    def _wrap(self, inner: Tensor, node: TapeNode | None = None) -> Tensor:
        backend = self if inner.backend._is_deferred else self.plain
        return make(backend, inner, inner.shape, inner.dtype, node)

    def _at_hand(self, tensor: Tensor) -> Tensor:
        return self._wrap(self._inner._at_hand(tensor._value), tensor._node)

    def _leaf(self, values: Tensor) -> Tensor:
        return self.plain._leaf(values)

    def _lift(self, tensor: Tensor) -> Tensor | None:
        if not tensor.backend._is_deferred:
            return self.plain._lift(tensor)
        if tensor.backend.base != self.base:
            return None
        return tensor if tensor.backend.tapes else self._wrap(tensor)


def deferred(stored: Tensor, shape: Shape, gather: Exchange, scatter: Exchange) -> Tensor:
    """The weight of which `stored` is a piece."""
    if stored.backend.tapes > 1:
        raise ValueError("a sharded model has no second derivatives; use one Autodiff")
    piece, node = stored.inner(), None
    backend, dtype = Gathering(piece.backend), piece.dtype
    weight = make(backend, _Recipe(backend, piece, gather), shape, dtype)
    if not stored.backend.tapes:
        return weight
    if stored._node is not None:
        # This node is newer than all that came before the layer, so the backward pass reaches it,
        # and drops the whole gradient, as soon as it is through the layer.
        inner = piece.backend
        node = TapeNode(shape, dtype, [stored._node], [lambda g: scatter(g)._move(inner, dtype)])
    return make(backend.with_autodiff(), weight, shape, dtype, node)


def plain(backend: Backend) -> Backend:
    """The backend of ordinary tensors that is like this one."""
    if isinstance(backend, _TapedGathering):
        return backend.plain
    return backend.inner if backend._is_deferred else backend


def piece_behind(tensor: Tensor, gather: Exchange) -> Tensor | None:
    """The piece, if the tensor is just what `gather` would make of it."""
    if not tensor.backend._is_deferred:
        return None
    recipe: _Recipe = tensor.inner()._value
    is_same = getattr(recipe.gather, "__self__", None) == getattr(gather, "__self__", gather)
    return recipe.piece if is_same and not recipe.views else None
