"""The ops behind the layers. Most expect checked operands of one backend and dtype.

Only this file and those of the checks, activations and losses name ops. A layer uses these
functions, `checks` and the public methods of `Tensor`, so a copy of it works outside ruda.
"""

import functools
import math
from collections.abc import Sequence

from ..module import Param
from ..module.visitors import with_weights_at_hand as with_weights_at_hand
from ..tensor import Tensor, dispatch, dtypes, functions, indexing, linalg, ops, random
from ..tensor.composites import convolution, lookup, norms, reductions, softmax
from ..tensor.composites.attention import APPEND, ATTENTION, Attention
from ..tensor.composites.attention import Settings as Settings
from ..tensor.composites.attention import is_padding as is_padding
from ..tensor.composites.convolution import Geometry as Geometry
from ..tensor.dtypes import DType
from ..tensor.functions import windows as windows
from ..tensor.shapes import Shape
from . import checks
from .quantized_weight import QuantizedWeight


def linear(
    name: str, x: Tensor, weight: checks.Weight, bias: Param | Tensor | None = None
) -> Tensor:
    """x @ weight + bias over the last axis, as one op. It checks its operands itself."""
    if type(weight) is QuantizedWeight:
        x, shift = checks.operands(name, x, bias, is_product=True)
        if x.shape[-1:] != weight.shape[:1]:
            raise _width_error(name, x, weight.shape)
        y = weight._product(x, 0)
        return y if shift is None else y + shift
    x, matrix, shift = checks.operands(name, x, weight, bias, is_product=True)
    if x.shape[-1:] != matrix.shape[:1]:
        raise _width_error(name, x, matrix.shape)
    return dispatch.apply(ops.CONTRACT, x, matrix, shift, labels=_linear_labels(len(x.shape)))


def linear_transposed(name: str, x: Tensor, weight: Param | QuantizedWeight) -> Tensor:
    """x @ weight.T over the last axis."""
    if isinstance(weight, QuantizedWeight):
        (x,) = checks.operands(name, checks.last_axis(name, x, weight.shape[1]), is_product=True)
        return weight._product(x, 1)
    matrix = weight.value
    return linear(name, checks.last_axis(name, x, matrix.shape[1]), matrix.T)


def _width_error(name: str, x: Tensor, shape: Shape) -> ValueError:
    return ValueError(f"{checks.shape_error(name, x, ..., shape[0])}; the weight has shape {shape}")


@functools.cache
def _linear_labels(rank: int) -> tuple[str, str, str]:
    batch = linalg.leading(rank - 1)
    return f"{batch}k", "kn", f"{batch}n"


def embedding(
    name: str,
    indices: Tensor,
    weight: Tensor | QuantizedWeight,
    sparse: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """weight[indices], where a negative index raises too. Row `padding_idx` gets no gradient."""
    indices = indexing.as_indices(name, dispatch.expect_tensor(name, indices), indices)
    rows = indexing.checked(name, indices, weight.shape[0], wrap=False)
    if not isinstance(weight, Tensor):
        return weight._rows(rows)
    weight, rows = dispatch.unify(name, (weight, rows))[1]
    if sparse:
        vectors = dispatch.apply(lookup.SPARSE_TAKE, weight, rows, padding=padding_idx)
    else:
        vectors = dispatch.apply(ops.TAKE, weight, rows)
    if padding_idx is None or not vectors.backend.tapes:
        return vectors
    return functions.where((rows == padding_idx)[..., None], vectors.detach(), vectors)


def is_being_exported(x: Tensor) -> bool:
    """Whether its sizes may be dynamic, so that arrays which are made from them would not do."""
    return x.backend._keeps_views


def dropout(x: Tensor, p: float) -> Tensor:
    if p == 0:
        return x
    result: Tensor = dispatch.apply_all(random.DROPOUT, x, *random.key_on(x.backend), p=p)[0]
    return result


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    return dispatch.apply(convolution.CONVOLUTION, x, weight, bias, geometry=geometry)


def conv_transpose(x: Tensor, weight: Tensor, shape: Shape, geometry: Geometry) -> Tensor:
    """The adjoint of `conv` for inputs of `shape`."""
    op = convolution.CONVOLUTION_INPUT_BACKWARD
    return dispatch.apply(op, x, weight, shape=shape, geometry=geometry)


def normalize(
    x: Tensor, axes: Shape, gamma: Tensor | None, beta: Tensor | None, epsilon: float, center: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """(x - mean) / √(variance + epsilon) · gamma + beta, the mean, and the biased variance."""
    results: tuple[Tensor, Tensor, Tensor] = dispatch.apply_all(
        norms.NORMALIZE, x, gamma, beta, axes=axes, epsilon=epsilon, center=center
    )
    return results


def norm_dtype(x: Tensor) -> DType:
    """The dtype that a norm of `x` gives, which is float32 under `Autocast`."""
    return x.backend._dtype_for(norms.NORMALIZE, x.dtype)


def max_pool(x: Tensor, size: Shape, stride: Shape, dilation: Shape) -> Tensor:
    op = reductions.MAX_POOL
    result: Tensor = dispatch.apply_all(op, x, size=size, stride=stride, dilation=dilation)[0]
    return result


def max_pool_with_places(
    x: Tensor, size: Shape, stride: Shape, dilation: Shape
) -> tuple[Tensor, Tensor]:
    """The maxima, and the place of each in its flattened window."""
    op = reductions.MAX_POOL
    y, places = dispatch.apply_all(op, x, size=size, stride=stride, dilation=dilation)
    return y, places.reshape(y.shape).astype(dtypes.INT64)


def avg_pool(x: Tensor, size: Shape, stride: Shape, dilation: Shape) -> Tensor:
    return windows(x, size, stride, dilation).mean(range(-len(size), 0))


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, length: Tensor | None, settings: Settings
) -> Tensor:
    """On [batch, heads, seq, dim], with a `mask` of four axes. Only `length` keys exist."""
    inputs = _attention_inputs(q, k, v, mask, length, settings)
    y: Tensor = dispatch.apply_all(ATTENTION, *inputs, settings=settings)[0]
    return y.astype(q.dtype)


def attention_with_weights(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, settings: Settings
) -> tuple[Tensor, Tensor]:
    """The same from all weights at once, with the same draws for dropout, and those weights."""
    whole = Attention(*_attention_inputs(q, k, v, mask, None, settings), settings=settings)
    whole.block_size = max(q.shape[2], 1)
    (block,) = whole.blocks()
    weights = scores = whole.scores(block, whole.q)
    if scores.size:
        sees = (scores != -math.inf).any(3, keepdims=True)
        weights = dispatch.apply(softmax.SOFTMAX, functions.where(sees, scores, 0.0), axis=3)
        weights = whole.dropped_out(block, functions.where(sees, weights, 0.0))
    y = whole.product("bhgqk,bhkd->bhgqd", weights, whole.v)
    return y.astype(q.dtype), weights.astype(q.dtype)


def _attention_inputs(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, length: Tensor | None, settings: Settings
) -> Sequence[Tensor | None]:
    wide = dtypes.working(q.dtype)
    q = q.astype(q.backend._dtype_for(ATTENTION, wide))  # only `Autocast` keeps it narrow
    if q.backend.tapes:  # otherwise a kernel widens only the keys and values that it reads
        k, v = k.astype(q.dtype), v.astype(q.dtype)
    if mask is not None and mask.dtype != bool:
        mask = mask.astype(wide)
    key = random.key_on(q.backend) if settings.p else (None, None)
    return dispatch.unify("attention", (q, k, v, mask, length, *key))[1]


def attention_dtype(x: Tensor) -> DType:
    """The dtype in which attention takes keys and values that are computed from `x`."""
    return x.backend._dtype_for(ATTENTION, x.dtype)


def checked_places(name: str, places: Tensor, size: int) -> Tensor:
    """`places` for `append`. One that is outside [0, size) raises IndexError."""
    return indexing.checked(name, places, size, wrap=False)


def append(name: str, old: Tensor, new: Tensor, length: Tensor, places: Tensor) -> Tensor:
    """Along axis 1: the first `length` of `old`, then `new` at the checked `places`, then zeros."""
    inputs = *dispatch.promoted(name, (old, new)), length, places
    return dispatch.apply(APPEND, *dispatch.unify(name, inputs)[1])
