"""The gradient rules.

A rule takes the output `y` and the op's arguments, on the inner backend, and returns one function
of the output's gradient `g` for each input. The tape keeps only the functions of tracked inputs,
and so only the tensors that those close over. The engine undoes broadcasting and casts.

Where the gradients share their work, a rule returns a single function instead, of which inputs are
tracked and of `g`, that gives them all.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..tensor import Tensor, ops, random, where
from ..tensor.composites import (
    activations,
    attention,
    convolution,
    ctc,
    lookup,
    norms,
    quantized,
    reductions,
    softmax,
)
from ..tensor.dispatch import all_results, apply, apply_all
from ..tensor.dtypes import FLOAT32, DType, working
from ..tensor.linalg import contract
from ..tensor.ops import Op
from ..tensor.partial import Rows
from ..tensor.shapes import Shape
from .tape import Patch


def _same(g: Tensor) -> Tensor:
    return g


def _zero(g: Tensor) -> Tensor:
    return g.zeros_like()


def _wide(x: Tensor) -> Tensor:
    """For a rule of several ops, whose parts may overflow half precision when the whole fits."""
    return x if x.dtype.itemsize > 2 else x.astype(FLOAT32)


def _as_tensor(x: Tensor | float, like: Tensor) -> Tensor:
    """A number takes the dtype in which the op itself saw it."""
    return x if isinstance(x, Tensor) else Tensor.full((), x, like.backend, working(like.dtype))


def _share(g: Tensor, own: Tensor | float, other: Tensor | float, op: Op) -> Tensor:
    """The gradient for the operand `own` of `maximum` or `minimum`. NaN wins."""
    a, b = _as_tensor(own, g), _as_tensor(other, g)
    wins = (a >= b if op is ops.MAXIMUM else a <= b) | a.isnan()
    ties = (a == b) | b.isnan()
    return where(wins, where(ties, g * 0.5, g), 0.0)


def _pairwise(op: Op) -> Callable[..., Any]:
    return lambda y, a, b: (lambda g: _share(g, a, b, op), lambda g: _share(g, b, a, op))


def _power(y: Tensor, base: Tensor | float, exponent: Tensor | float) -> Any:
    a, b = _as_tensor(base, y), _as_tensor(exponent, y)
    # The masks keep 0⁰ and ln 0 from turning a zero gradient into NaN.
    return (
        lambda g: _wide(g) * b * a ** where((b == 0.0) & (a == 0.0), 1.0, _wide(b) - 1.0),
        lambda g: _wide(g) * y * where((a == 0.0) & (b >= 0.0), 1.0, _wide(a)).log(),
    )


def _extreme(y: Tensor, x: Tensor, axes: Shape) -> Any:
    def pullback(g: Tensor) -> Tensor:
        hits = (x == y) | x.isnan()
        return where(hits, (_wide(g) / hits.sum(axes, keepdims=True)).astype(g.dtype), 0.0)

    return (pullback,)


def _sum_as(y: Tensor, x: Tensor, axes: Shape, dtype: DType, is_mean: bool) -> Any:
    shape, count = x.shape, math.prod(x.shape[axis] for axis in axes) if is_mean else 1
    return (lambda g: (g / float(count)).broadcast_to(shape),)


def _contract(y: Tensor, a: Tensor, b: Tensor, bias: Any, labels: tuple[str, str, str]) -> Any:
    left, right, out = labels
    return (
        lambda g: contract(f"{out},{right}->{left}", g, b),
        lambda g: contract(f"{left},{out}->{right}", a, g),
        _same,
    )


def _normalize(
    outputs: Any, x: Tensor, gamma: Any, beta: Any, axes: Shape, epsilon: float, center: bool
) -> Any:
    saved = (outputs[1] if center else None, outputs[2])
    forms = [factor if factor is None else factor.shape for factor in (gamma, beta)]

    def pullback(wanted: Sequence[bool], g: Tensor) -> Any:
        shapes = tuple(shape if is_wanted else None for shape, is_wanted in zip(forms, wanted[1:]))
        how = {"axes": axes, "epsilon": epsilon, "shapes": shapes}
        grads = iter(all_results(apply_all(norms.NORMALIZE_BACKWARD, g, x, gamma, *saved, **how)))
        return [next(grads), *(None if shape is None else next(grads) for shape in shapes)]

    return pullback


def _convolution(y: Tensor, x: Tensor, weight: Tensor, bias: Any, geometry: Any) -> Any:
    shape = x.shape
    for_x = convolution.CONVOLUTION_INPUT_BACKWARD
    for_weight = convolution.CONVOLUTION_WEIGHT_BACKWARD
    return (
        lambda g: apply(for_x, g, weight, shape=shape, geometry=geometry),
        lambda g: apply(for_weight, g, x, shape=weight.shape, geometry=geometry),
        lambda g: g.sum((0, *range(2, g.ndim))),
    )


def _transposed_convolution(
    y: Tensor, x: Tensor, weight: Tensor, shape: Shape, geometry: Any
) -> Any:
    for_weight = convolution.CONVOLUTION_WEIGHT_BACKWARD
    return (
        *_by(convolution.CONVOLUTION, weight, None, geometry=geometry),
        lambda g: apply(for_weight, x, g, shape=weight.shape, geometry=geometry),
    )


def _attention(outputs: Any, *inputs: Any, settings: attention.Settings) -> Any:
    def pullback(wanted: Sequence[bool], g: Tensor) -> Any:
        op = attention.ATTENTION_BACKWARD
        return apply_all(op, g, *outputs, *inputs, settings=settings, for_mask=wanted[3])

    return pullback


def _sparse_take(y: Tensor, table: Tensor, rows: Tensor, padding: int | None) -> Any:
    shape = table.shape

    def pullback(g: Tensor) -> Rows:
        indices = rows if padding is None else where(rows == padding, shape[0], rows)
        return Rows(g._reshape((rows.size, *shape[1:])), shape, indices._reshape((rows.size,)))

    return (pullback,)


def _quantized_product(y: Tensor, x: Tensor, *parts: Tensor, by_rows: bool, **form: int) -> Any:
    codes, bits = parts[0], form["bits"]

    def for_matrix(g: Tensor) -> Tensor:
        return quantized.matrix_gradient(*((g, x) if by_rows else (x, g)), codes, bits)

    return (
        *_by(quantized.QUANTIZED_PRODUCT, *parts, by_rows=not by_rows, **form),
        None,
        lambda g: (for_matrix(g) * quantized.unpacked(codes, bits)).sum(-1),
        lambda g: for_matrix(g).sum(-1),
    )


def _by(op: Op, *saved: Any, **attrs: Any) -> tuple[Callable[[Tensor], Tensor]]:
    """The first input's gradient is `op` applied to the output's gradient and `saved`."""
    return (lambda g: apply(op, g, *saved, **attrs),)


RULES: dict[Op, Callable[..., Any]] = {
    ops.NEGATIVE: lambda y, x: (lambda g: -g,),
    ops.ABS: lambda y, x: (lambda g: g * x.sign(),),
    ops.SQRT: lambda y, x: (lambda g: g / (y * 2.0),),
    ops.EXP: lambda y, x: (lambda g: g * y,),
    ops.EXPM1: lambda y, x: (lambda g: g * (y + 1.0),),
    ops.LOG: lambda y, x: (lambda g: g / x,),
    ops.LOG1P: lambda y, x: (lambda g: g / (x + 1.0),),
    ops.SIN: lambda y, x: (lambda g: g * x.cos(),),
    ops.COS: lambda y, x: (lambda g: -g * x.sin(),),
    ops.TANH: lambda y, x: _by(activations.TANH_BACKWARD, y),
    ops.ERF: lambda y, x: (lambda g: g * (-(_wide(x) ** 2)).exp() * (2 / math.sqrt(math.pi)),),
    **dict.fromkeys([ops.SIGN, ops.FLOOR, ops.CEIL, ops.RINT], lambda y, x: (_zero,)),
    ops.ADD: lambda y, a, b: (_same, _same),
    ops.SUBTRACT: lambda y, a, b: (_same, lambda g: -g),
    ops.MULTIPLY: lambda y, a, b: (lambda g: g * b, lambda g: g * a),
    ops.DIVIDE: lambda y, a, b: (lambda g: g / b, lambda g: -g * (_wide(y) / b)),
    ops.POWER: _power,
    ops.FLOOR_DIVIDE: lambda y, a, b: (_zero, _zero),
    ops.REMAINDER: lambda y, a, b: (_same, lambda g: -g * (a // b)),
    ops.MAXIMUM: _pairwise(ops.MAXIMUM),
    ops.MINIMUM: _pairwise(ops.MINIMUM),
    ops.WHERE: lambda y, c, a, b: (None, lambda g: where(c, g, 0.0), lambda g: where(c, 0.0, g)),
    ops.CAST: lambda y, x, dtype: (_same,),
    ops.SUM: lambda y, x, axes: _by(ops.BROADCAST, shape=x.shape),
    ops.MAX: _extreme,
    ops.MIN: _extreme,
    ops.CUMSUM: lambda y, x, axis: (lambda g: g.flip(axis).cumsum(axis).flip(axis),),
    ops.CONTRACT: _contract,
    ops.RESHAPE: lambda y, x, shape: _by(ops.RESHAPE, shape=x.shape),
    ops.BROADCAST: lambda y, x, shape: (_same,),
    ops.TRANSPOSE: lambda y, x, axes: _by(ops.TRANSPOSE, axes=tuple(map(axes.index, sorted(axes)))),
    ops.SLICE: lambda y, x, region: (lambda g: Patch(region, g),),
    ops.ASSEMBLE: lambda y, *parts, shape, regions: [_by(ops.SLICE, region=r)[0] for r in regions],
    ops.WINDOWS: lambda y, x, **window: _by(ops.FOLD, shape=x.shape, **window),
    ops.FOLD: lambda y, x, shape, **window: _by(ops.WINDOWS, **window),
    ops.TAKE: lambda y, x, rows: _by(ops.ADD_ROWS, rows, shape=x.shape),
    ops.ADD_ROWS: lambda y, x, rows, shape: _by(ops.TAKE, rows),
    # A composite without a rule is differentiated through its decomposition.
    activations.RELU: lambda y, x: _by(activations.RELU_BACKWARD, y),
    activations.SIGMOID: lambda y, x: _by(activations.SIGMOID_BACKWARD, y),
    activations.SOFTPLUS: lambda y, x: (lambda g: g * apply(activations.SIGMOID, x),),
    activations.SILU: lambda y, x: _by(activations.SILU_BACKWARD, x),
    activations.HARD_SIGMOID: lambda y, x, **at: _by(activations.HARD_SIGMOID_BACKWARD, x, **at),
    activations.HARD_SWISH: lambda y, x: _by(activations.HARD_SWISH_BACKWARD, x),
    activations.GELU: lambda y, x, **form: _by(activations.GELU_BACKWARD, x, **form),
    softmax.SOFTMAX: lambda y, x, axis: _by(softmax.SOFTMAX_BACKWARD, y, axis=axis),
    softmax.LOG_SOFTMAX: lambda y, x, axis: _by(softmax.LOG_SOFTMAX_BACKWARD, y, axis=axis),
    softmax.CROSS_ENTROPY: lambda ys, *xs: _by(softmax.CROSS_ENTROPY_BACKWARD, *xs, *ys[1:]),
    ctc.CTC: lambda ys, x, *_, settings: _by(
        ctc.CTC_BACKWARD, *ys[1:], classes=x.shape[2], reduction=settings.reduction
    ),
    attention.ATTENTION: _attention,
    lookup.SPARSE_TAKE: _sparse_take,
    norms.NORMALIZE: _normalize,
    quantized.QUANTIZED_PRODUCT: _quantized_product,
    reductions.SUM_AS: _sum_as,
    reductions.CUMPROD: lambda y, x, axis: _by(reductions.CUMPROD_BACKWARD, x, axis=axis),
    reductions.MAX_POOL: lambda ys, x, **window: _by(
        reductions.MAX_POOL_BACKWARD, ys[1], shape=x.shape, **window
    ),
    convolution.CONVOLUTION: _convolution,
    convolution.CONVOLUTION_INPUT_BACKWARD: _transposed_convolution,
    random.DROPOUT: lambda ys, x, *key, p: _by(random.DROPOUT_BACKWARD, ys[1], p=p),
}
# These rules read further results of their op, or give `Rows`, which no other tape follows. For a
# higher derivative the op is decomposed.
FIRST_ORDER_ONLY = {softmax.CROSS_ENTROPY, attention.ATTENTION, norms.NORMALIZE, lookup.SPARSE_TAKE}
FIRST_ORDER_ONLY.add(ctc.CTC)
