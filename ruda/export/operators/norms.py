"""Softmax and norms."""

import math

from ...tensor import Tensor, shapes
from ...tensor.composites import norms, softmax
from ...tensor.shapes import Shape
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
