"""Softmax, norms and attention."""

import math

from ...tensor import Tensor, shapes
from ...tensor.composites import norms, softmax
from ...tensor.composites.attention import ATTENTION, Settings, is_padding
from ...tensor.dtypes import BOOL, INT64
from ...tensor.shapes import Shape
from ..formulas import is_fixed
from ..graph import Graph, Wire
from ..program import Form
from .table import writes


@writes(softmax.SOFTMAX)
def _softmax(graph: Graph, result: Form, x: Wire, axis: int) -> str:
    return graph.add("Softmax", x, axis=axis)


@writes(softmax.LOG_SOFTMAX)
def _log_softmax(graph: Graph, result: Form, x: Wire, axis: int) -> str:
    return graph.add("LogSoftmax", x, axis=axis)


def _norm_forms(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, axes: Shape, epsilon: float, center: bool
) -> list[Form] | None:
    is_group_norm = center and axes == tuple(range(2, x.ndim))
    if not x.size or not (is_group_norm or _is_layer_norm(x.shape, gamma, beta, axes)):
        return None
    statistic = Form(shapes.reduced(x.shape, axes), x.dtype)
    return [Form(x.shape, x.dtype), statistic, statistic]


def _is_layer_norm(
    shape: Shape, gamma: Tensor | Wire | None, beta: Tensor | Wire | None, axes: Shape
) -> bool:
    are_rows = all(x is None or x.shape == shape[-1:] for x in (gamma, beta))
    return axes == (len(shape) - 1,) and gamma is not None and are_rows


@writes(norms.NORMALIZE, _norm_forms)
def _normalize(
    graph: Graph,
    result: Form,
    x: Wire,
    gamma: Wire | None,
    beta: Wire | None,
    axes: Shape,
    epsilon: float,
    center: bool,
) -> str:
    if gamma and _is_layer_norm(x.shape, gamma, beta, axes):
        kind = "LayerNormalization" if center else "RMSNormalization"
        if center and beta:
            return graph.add(kind, x, gamma, beta, axis=-1, epsilon=epsilon)
        y = graph.add(kind, x, gamma, axis=-1, epsilon=epsilon)
    else:  # each group is one channel to `InstanceNormalization`
        groups = graph.reshape(x, (*x.shape[:2], math.prod(x.shape[2:])))
        neutral = [graph.full(x.shape[1:2], value, x.dtype) for value in (1, 0)]
        y = graph.add("InstanceNormalization", groups, *neutral, epsilon=epsilon)
        y = graph.reshape(y, x.shape)
        y = graph.add("Mul", y, gamma) if gamma else y
    return graph.add("Add", y, beta) if beta else y


def _attention_forms(
    q: Tensor, k: Tensor, v: Tensor, *_: Tensor | None, settings: Settings
) -> list[Form] | None:
    if settings.p or not (q.size and k.size and v.size):
        return None
    saved = Form((*q.shape[:3], 1), q.dtype)
    return [Form((*q.shape[:3], v.shape[3]), q.dtype), saved, saved]


@writes(ATTENTION, _attention_forms)
def _attention(
    graph: Graph,
    result: Form,
    q: Wire,
    k: Wire,
    v: Wire,
    mask: Wire | None,
    length: Wire | None,
    *key: None,
    settings: Settings,
) -> str:
    queries, keys, scale = q.shape[2], k.shape[2], settings.scale
    query = q.name
    if not is_fixed(scale) or scale <= 0:  # the operator takes its root
        query, scale = graph.add("Mul", q, graph.operand(scale, q.dtype)), 1.0
    # `is_causal` lines up the first query with the first key, and ruda the last with the last.
    if mask is None and length is None and (queries == keys or not settings.causal):
        return graph.add("Attention", query, k, v, scale=scale, is_causal=int(settings.causal))

    zero, hidden = graph.array(0, q.dtype), graph.array(-math.inf, q.dtype)
    places, count = graph.arange(0, keys), graph.operand(keys if length is None else length, INT64)
    exists = graph.add("Less", places, count)
    # As in ruda, what no query may see is not read, and so may be NaN.
    are_read = [] if length is None else [graph.unsqueeze(exists, 1)]
    bias = zero
    if mask is not None:
        bias = graph.add("Where", mask, zero, hidden) if mask.dtype == BOOL else mask.name
        if mask.dtype == BOOL and is_padding(mask.shape, q.shape[1] // k.shape[1]):
            are_read.append(graph.transpose(mask.name, (0, 1, 3, 2)))
    stored = [k.name, v.name]
    for is_read in are_read:
        stored = [graph.add("Where", is_read, x, zero) for x in stored]
    if settings.causal:
        last = graph.add("Add", graph.arange(-queries, 0), count)
        exists = graph.add("LessOrEqual", places, graph.unsqueeze(last, 1))
    if settings.causal or length is not None:
        bias = graph.add("Where", exists, bias, hidden)

    # Runtimes disagree about a query that sees no key, and broadcast only the first two axes.
    peak = graph.add("ReduceMax", bias, graph.array([-1]))
    is_blind = graph.add("Equal", peak, hidden)
    bias = graph.add("Where", is_blind, zero, bias)
    bias = graph.add("Expand", bias, graph.sizes([1, 1, queries, keys]))
    y = graph.add("Attention", query, *stored, bias, scale=scale)
    return graph.add("Where", is_blind, zero, y)
