"""The decorator of `vmap`, and the rule by which each op runs on a whole batch.

A batched tensor has the shape of one example. Its inner tensor has one more axis in front.
"""

from __future__ import annotations

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any

from ..linalg.solves import SOLVE
from ..tensor import Op, Tensor, dispatch, dtypes, ops, random, shapes
from ..tensor.composites import attention, convolution, ctc, lookup, norms, reductions, softmax
from ..tensor.protocol import Array
from ..tensor.shapes import Shape
from ..tensor.tensor import make
from ..tensor.tracing import Pullback
from .level import Level, Move, Transform


def is_batched(x: Any) -> bool:
    """For an operand at this level."""
    return type(x) is Tensor and len(x._value.shape) > len(x.shape)


class Batching(Transform):
    _level: Batch

    def apply(self, op: Op, *inputs: Any, **attrs: Any) -> Any:
        if not any(map(is_batched, inputs)):
            return super().apply(op, *inputs, **attrs)
        usual = _elementwise if op.is_elementwise else _leading if op.kind == "library" else None
        if rule := RULES.get(op, usual):
            results = rule(self._level, op, *inputs, **attrs)
            if results is not None:
                return dispatch.map_results(self._at_this_level, results)
        return dispatch.decomposed(self, op, inputs, attrs)

    def _at_this_level(self, result: Tensor) -> Tensor:
        return result if self._level.has(result) else self._level.batched(result)

    def to_numpy(self, tensor: Tensor) -> Array:
        if is_batched(tensor):
            raise TypeError(
                "vmap: a tensor has another value in each example, so it cannot be read, as by if, "
                "item(), numpy(), nonzero or a boolean index. Return it, or choose with where()"
            )
        return super().to_numpy(tensor)

    def _export(self, tensor: Tensor) -> Any:
        return self.to_numpy(tensor) if is_batched(tensor) else super()._export(tensor)


class Batch(Level):
    decorator = Batching

    def __init__(self, size: int) -> None:
        super().__init__("vmap")
        self.size = size

    def batched(self, inner: Tensor) -> Tensor:
        """The examples on axis 0 of `inner`."""
        return make(self.around(inner.backend), inner, inner.shape[1:], inner.dtype, inner._node)

    def stacked(self, x: Any) -> Any:
        """All examples of a tensor on axis 0, also if they are the same."""
        if type(x) is not Tensor:
            return x
        inner = self.without(x)
        return inner if inner.ndim > x.ndim else inner._broadcast((self.size, *x.shape))

    def aligned(self, x: Any, rank: int) -> Any:
        """The inner tensor, in a shape that broadcasts with a batch of examples of `rank` axes."""
        if not is_batched(x):
            return _inner(x)
        return x._value._reshape((self.size, *(1,) * (rank - x.ndim), *x.shape))

    def rewrapped(self, tensor: Tensor, inner: Tensor) -> Tensor:
        return make(self.around(inner.backend), inner, tensor.shape, inner.dtype, inner._node)

    def carried(self, tensor: Tensor, move: Move) -> Tensor:
        return self.batched(move(tensor._value)) if is_batched(tensor) else move(tensor._value)

    def inner(self, tensor: Tensor) -> Tensor:
        return self.rewrapped(tensor, tensor._value.inner())

    def key(self, outside: Callable[[], list[Tensor]], shape: Shape) -> list[Tensor]:
        """Each example gets keys of its own, which are themselves a draw."""
        how = {"kind": "uniform", "shape": (*shape, 2, self.size), "dtype": dtypes.FLOAT64}
        words = dispatch.apply(random.SAMPLE, *outside(), 0.0, 2.0**32, **how).astype(dtypes.UINT32)
        return [self.batched(words[..., side, :].moveaxis(-1, 0)) for side in range(2)]

    def with_pullback(
        self, results: Sequence[Tensor], inputs: Sequence[Tensor], pullback: Pullback
    ) -> list[Tensor]:
        if any(map(is_batched, [*results, *inputs])):  # so that each example has its own gradient
            results = [self.batched(self.stacked(x)) for x in results]
        return super().with_pullback(results, inputs, pullback)

    def lowered(
        self, pullback: Pullback, results: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Pullback:
        if not is_batched(results[0]):
            return super().lowered(pullback, results, inputs)
        forms = [(x.shape, is_batched(x)) for x in inputs]

        def lowered(grads: list[Tensor | None]) -> list[Tensor | None]:
            given = [x if x is None else self.batched(x) for x in grads]
            shares = map(self.stacked, self.pulled(pullback, given, [shape for shape, _ in forms]))
            return [x if x is None or has else x.sum(0) for x, (_, has) in zip(shares, forms)]

        return lowered


def _inner(x: Any) -> Any:
    return x._value if type(x) is Tensor else x


# A rule takes the level and the op with its arguments. It returns the inner results, with the batch
# in front, or results at that level, or None if the op is to be decomposed.
Rule = Callable[..., Any]


def _elementwise(batch: Batch, op: Op, *inputs: Any, **attrs: Any) -> Any:
    rank = max(x.ndim for x in inputs if type(x) is Tensor)
    return dispatch.apply(op, *[batch.aligned(x, rank) for x in inputs], **attrs)


def _leading(batch: Batch, op: Op, *inputs: Any, **attrs: Any) -> Any:
    """For an op that takes any number of leading axes."""
    return dispatch.apply_all(op, *map(batch.stacked, inputs), **attrs)


def _shifted(batch: Batch, op: Op, *inputs: Any, **attrs: Any) -> Any:
    """For an op to which the batch is one more axis, once its attributes count that."""
    rows = shapes.span(0, batch.size)
    changes: dict[str, Callable[[Any], Any]] = {
        "axis": _later,
        "axes": lambda axes: tuple(map(_later, axes)),
        "shape": lambda shape: (batch.size, *shape),
        "region": lambda region: (rows, *region),
        "regions": lambda regions: tuple((rows, *region) for region in regions),
    }
    attrs = {name: changes[name](x) if name in changes else x for name, x in attrs.items()}
    return _leading(batch, op, *inputs, **attrs)


def _later(axis: int) -> int:
    return axis if axis < 0 else axis + 1


def _transpose(batch: Batch, op: Op, x: Tensor, axes: Shape) -> Tensor:
    return dispatch.apply(op, x._value, axes=(0, *map(_later, axes)))


def _broadcast(batch: Batch, op: Op, x: Tensor, shape: Shape) -> Tensor:
    return dispatch.apply(op, batch.aligned(x, len(shape)), shape=(batch.size, *shape))


def _contract(
    batch: Batch, op: Op, a: Tensor, b: Tensor, bias: Tensor | None, labels: tuple[str, str, str]
) -> Tensor:
    left, right, out = labels
    shift = batch.aligned(bias, len(out))
    if not is_batched(a) and not is_batched(b):
        product = dispatch.apply(op, a._value, b._value, None, labels=labels)
        return product + shift.astype(product.dtype)  # type: ignore[no-any-return]
    new = next(x for x in string.ascii_letters + string.digits if x not in left + right)
    terms = new * is_batched(a) + left, new * is_batched(b) + right, new + out
    return dispatch.apply(op, a._value, b._value, shift, labels=terms)


def _rows_of_all(batch: Batch, rows: Tensor, height: int) -> Tensor:
    """The rows in the tables of all examples, laid end to end."""
    starts = Tensor.arange(batch.size, rows._value.backend) * height
    result: Tensor = rows._value + starts._reshape((batch.size, *(1,) * rows.ndim))
    return result


def _take(batch: Batch, op: Op, table: Tensor, rows: Tensor, **attrs: Any) -> Tensor:
    if not is_batched(table):  # so a sparse embedding's gradient stays sparse
        return dispatch.apply(op, table._value, rows._value, **attrs)
    return dispatch.apply(
        ops.TAKE, _merged(batch, table), _rows_of_all(batch, rows, table.shape[0])
    )


def _add_rows(batch: Batch, op: Op, values: Tensor, rows: Tensor, shape: Shape) -> Tensor:
    places, tables = _rows_of_all(batch, rows, shape[0]), (batch.size * shape[0], *shape[1:])
    sums = dispatch.apply(op, batch.stacked(values), places, shape=tables)
    return sums._reshape((batch.size, *shape))


def _merged(batch: Batch, x: Tensor) -> Tensor:
    """With the examples merged into its own first axis."""
    result: Tensor = batch.stacked(x)._reshape((batch.size * x.shape[0], *x.shape[1:]))
    return result


def _split(batch: Batch, count: int, x: Tensor) -> Tensor:
    return x._reshape((batch.size, count, *x.shape[1:]))


def _convolution(batch: Batch, op: Op, x: Tensor, *weights: Tensor | None, **attrs: Any) -> Any:
    if any(map(is_batched, weights)):
        return None
    if "shape" in attrs:
        attrs["shape"] = (batch.size * len(x), *attrs["shape"][1:])
    return _split(
        batch, len(x), dispatch.apply(op, _merged(batch, x), *map(_inner, weights), **attrs)
    )


def _by_sequence(batch: Batch, op: Op, *inputs: Tensor, **attrs: Any) -> Any:
    """For an op whose inputs and results all start with one batch axis."""
    results = dispatch.apply_all(op, *[_merged(batch, x) for x in inputs], **attrs)
    return dispatch.map_results(functools.partial(_split, batch, len(inputs[0])), results)


def _solve(batch: Batch, op: Op, a: Tensor, b: Tensor, **attrs: Any) -> Any:
    """With a shared matrix the examples become columns, so that it is factored once."""
    if is_batched(a):
        return _leading(batch, op, a, b, **attrs)
    columns = b._value.moveaxis(0, -2)
    x = dispatch.apply(op, a._value, columns.flatten(-2), **attrs)
    return x._reshape(columns.shape).moveaxis(-2, 0)


def _normalize(
    batch: Batch, op: Op, x: Tensor, *factors: Tensor | None, axes: Shape, **how: Any
) -> Any:
    aligned = [batch.aligned(factor, x.ndim) for factor in factors]
    return dispatch.apply_all(op, batch.stacked(x), *aligned, axes=tuple(map(_later, axes)), **how)


def _normalize_backward(
    batch: Batch,
    op: Op,
    grad: Tensor,
    x: Tensor,
    gamma: Tensor | None,
    *statistics: Tensor | None,
    axes: Shape,
    epsilon: float,
    shapes: tuple[Shape | None, Shape | None],
) -> Any:
    padded = [s if s is None else (batch.size, *(1,) * (x.ndim - len(s)), *s) for s in shapes]
    inputs = *map(batch.stacked, (grad, x)), batch.aligned(gamma, x.ndim)
    how = {"axes": tuple(map(_later, axes)), "epsilon": epsilon, "shapes": tuple(padded)}
    results = dispatch.apply_all(op, *inputs, *map(batch.stacked, statistics), **how)
    for_x, *rest = dispatch.all_results(results)
    wanted = [(batch.size, *own) for own in shapes if own is not None]
    return for_x, *map(Tensor._reshape, rest, wanted)


def _attention(batch: Batch, op: Op, *inputs: Any, **attrs: Any) -> Any:
    """As one larger batch, which keeps the device's own kernel."""
    *tensors, mask, length, first, _ = inputs
    count = len(tensors[0])
    if first is not None or is_batched(length) or attrs.get("for_mask"):
        return None
    if mask is not None and (is_batched(mask) or len(mask) > 1):
        mask = _merged(batch, mask._broadcast((count, *mask.shape[1:])))
    else:
        mask = _inner(mask)
    merged = [_merged(batch, x) for x in tensors]
    results = dispatch.apply_all(op, *merged, mask, _inner(length), None, None, **attrs)
    return dispatch.map_results(functools.partial(_split, batch, count), results)


_SHIFTED = [ops.SUM, ops.MAX, ops.MIN, ops.ARGMAX, ops.ARGSORT, ops.CUMSUM, ops.CHECK_INDEX]
_SHIFTED += [ops.RESHAPE, ops.SLICE, ops.WINDOWS, ops.ASSEMBLE, ops.FOLD]
# A composite needs no rule. With one it stays whole, and so is one kernel in eager code too.
_SHIFTED += [reductions.SUM_AS, reductions.ANY, reductions.TOP_PLACES]
_SHIFTED += [reductions.CUMPROD, reductions.CUMPROD_BACKWARD]
_SHIFTED += [reductions.MAX_POOL, reductions.MAX_POOL_BACKWARD]
_SHIFTED += [softmax.SOFTMAX, softmax.SOFTMAX_BACKWARD]
_SHIFTED += [softmax.LOG_SOFTMAX, softmax.LOG_SOFTMAX_BACKWARD]
_SHIFTED += [softmax.CROSS_ENTROPY, softmax.CROSS_ENTROPY_BACKWARD]
_SHIFTED += [random.SAMPLE, random.DROPOUT, random.DROPOUT_BACKWARD]

RULES: dict[Op, Rule] = {
    **dict.fromkeys(_SHIFTED, _shifted),
    ops.TRANSPOSE: _transpose,
    ops.BROADCAST: _broadcast,
    ops.CONTRACT: _contract,
    ops.TAKE: _take,
    lookup.SPARSE_TAKE: _take,
    ops.ADD_ROWS: _add_rows,
    convolution.CONVOLUTION: _convolution,
    convolution.CONVOLUTION_INPUT_BACKWARD: _convolution,
    ctc.CTC_PATHS: _by_sequence,
    ctc.CTC_OCCUPANCY: _by_sequence,
    SOLVE: _solve,
    norms.NORMALIZE: _normalize,
    norms.NORMALIZE_BACKWARD: _normalize_backward,
    attention.ATTENTION: _attention,
    attention.ATTENTION_BACKWARD: _attention,
}
