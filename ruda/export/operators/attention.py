"""Attention, with ruda's meaning of masks."""

import math

import numpy as np

from ...tensor import Tensor
from ...tensor.composites.attention import ATTENTION, Settings, is_padding
from ...tensor.dtypes import BOOL, INT64
from ..formulas import Size, is_fixed
from ..graph import Graph, Wire
from ..program import Form
from .table import writes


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
    (_, heads, queries, _), keys = q.shape, k.shape[2]
    query, scale = q.name, settings.scale
    if not is_fixed(scale) or scale <= 0:  # the operator takes its root
        query, scale = graph.add("Mul", q, graph.operand(scale, q.dtype)), 1.0
    is_bool = mask is not None and mask.dtype == BOOL
    padding = mask if mask and is_bool and is_padding(mask.shape, heads // k.shape[1]) else None
    stored = [_for_each_head(graph, _zeroed(graph, x, padding, length), heads) for x in (k, v)]
    # `is_causal` lines up the first query with the first key, and ruda the last with the last.
    if mask is None and length is None and (queries == keys or not settings.causal):
        return graph.add("Attention", query, *stored, scale=scale, is_causal=int(settings.causal))

    zero, hidden = graph.array(0, q.dtype), graph.array(-math.inf, q.dtype)
    bias = zero if mask is None else mask.name
    if is_bool:
        bias = graph.add("Where", bias, zero, hidden)
    elif mask is not None:  # onnxruntime takes the lowest float for -inf
        lowest = np.finfo(q.dtype).min
        is_lowest = graph.add("Equal", bias, graph.array(lowest, q.dtype))
        bias = graph.add("Where", is_lowest, graph.array(np.nextafter(lowest, 0), q.dtype), bias)
    if settings.causal or length is not None:
        end = graph.operand(keys if length is None else length, INT64)
        if settings.causal:
            end = graph.unsqueeze(graph.add("Add", graph.arange(1 - queries, 1), end), 1)
        bias = graph.add("Where", graph.add("Less", graph.arange(0, keys), end), bias, hidden)
    # Runtimes disagree about a query that sees no key, and broadcast only the first two axes.
    is_blind = graph.add("Equal", graph.add("ReduceMax", bias, graph.array([-1])), hidden)
    bias = graph.add("Where", is_blind, zero, bias)
    bias = graph.add("Expand", bias, graph.sizes([1, 1, queries, keys]))
    y = graph.add("Attention", query, *stored, bias, scale=scale)
    return graph.add("Where", is_blind, zero, y)


def _zeroed(graph: Graph, x: Wire, padding: Wire | None, length: Wire | None) -> Wire:
    """Keys or values with zeros for padding and beyond `length`, where they may be NaN."""
    name, zero = x.name, graph.array(0, x.dtype)
    if length is not None:
        exists = graph.add("Less", graph.arange(0, x.shape[2]), graph.operand(length, INT64))
        name = graph.add("Where", graph.unsqueeze(exists, 1), name, zero)
    if padding is not None:
        name = graph.add("Where", graph.transpose(padding.name, (0, 1, 3, 2)), name, zero)
    return Wire(name, x.shape, x.dtype)


def _for_each_head(graph: Graph, x: Wire, heads: Size) -> str:
    """The operator takes shared heads too, but onnxruntime 1.23 groups them in another order."""
    batch, shared, *rest = x.shape
    if shared in (1, heads):
        return x.name
    copies = graph.add("Expand", graph.unsqueeze(x, 2), graph.sizes([heads // shared, 1, 1]))
    return graph.reshape(copies, (batch, heads, *rest))
