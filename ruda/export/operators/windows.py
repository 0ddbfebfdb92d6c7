"""Sliding windows, and the pools that are made of them."""

import math

import numpy as np

from ...tensor import Tensor, ops, shapes
from ...tensor.composites import reductions
from ...tensor.shapes import Shape
from ..formulas import is_fixed, least
from ..graph import Graph, Operand, Wire
from ..program import Form
from . import movement
from .table import writes


def _gathered(
    graph: Graph, name: str, shape: Shape, size: Shape, stride: Shape, dilation: Shape
) -> str:
    lead, rank = len(shape) - len(size), len(size)
    counts = shapes.windowed(shape, size, stride, dilation)[lead : len(shape)]
    for at in reversed(range(rank)):
        starts = graph.add("Mul", graph.arange(0, counts[at]), graph.sizes([stride[at]]))
        taps = graph.arange(0, size[at] * dilation[at], dilation[at])
        places = graph.add("Add", graph.unsqueeze(starts, 1), taps)
        name = graph.add("Gather", name, places, axis=lead + at)
    end = lead + 2 * rank
    return graph.transpose(name, [*range(lead), *range(lead, end, 2), *range(lead + 1, end, 2)])


@writes(ops.WINDOWS)
def _windows(graph: Graph, result: Form, x: Wire, **window: Shape) -> str:
    return _gathered(graph, x.name, x.shape, **window)


@writes(ops.FOLD)
def _fold(graph: Graph, result: Form, x: Wire, shape: Shape, **window: Shape) -> str:
    places = _gathered(graph, movement.numbered(graph, shape), shape, **window)
    return movement.added_up(graph, result, [(x, places)])


def _is_pool(shape: Shape, size: Shape, stride: Shape, dilation: Shape) -> bool:
    """Whether ONNX's pools take these windows."""
    return len(shape) == len(size) + 2 and len(size) <= 3 and is_fixed(*size, *stride, *dilation)


def _settings(size: Shape, stride: Shape, dilation: Shape) -> dict[str, Shape]:
    return {"kernel_shape": size, "strides": stride, "dilations": dilation}


def mean_of_windows(graph: Graph, total: Operand, count: Operand) -> str | None:
    """`AveragePool`, if total / count is that."""
    if not isinstance(total, Wire) or isinstance(count, Wire) or total.op is not ops.RESHAPE:
        return None
    summed = total.inputs[0]
    if summed.op is not ops.SUM or (view := summed.inputs[0]).op is not ops.WINDOWS:
        return None
    (x,), rank = view.inputs, len(view.inputs[0].shape)
    is_mean = (
        summed.attrs["axes"] == tuple(range(rank, len(view.shape)))
        and total.shape == view.shape[:rank]
        and count == math.prod(view.shape[rank:])
    )
    if not is_mean or not _is_pool(x.shape, **view.attrs):
        return None
    return graph.add("AveragePool", x, **_settings(**view.attrs))


def _max_pool_forms(x: Tensor, **window: Shape) -> list[Form]:
    shape = shapes.windowed(x.shape, **window)[: x.ndim]
    places = shape + (1,) * len(window["size"])
    return [Form(shape, x.dtype), Form(places, np.dtype("int32"))]


@writes(reductions.MAX_POOL, _max_pool_forms)
def _max_pool(graph: Graph, result: Form, x: Wire, **window: Shape) -> str:
    size = window["size"]
    axes = graph.array(range(-len(size), 0))
    if size == x.shape[-len(size) :]:
        return graph.add("ReduceMax", x, axes)
    if not _is_pool(x.shape, **window):
        return graph.add("ReduceMax", _gathered(graph, x.name, x.shape, **window), axes, keepdims=0)
    padded = movement.padded_by_where(*x.inputs) if x.op is ops.WHERE else None
    if padded and padded.value == -math.inf and list(padded.widths[:2]) == [(0, 0)] * 2:
        pads = movement.flat(padded.widths[2:])
        is_dense = set(window["dilation"]) == {1}  # so that no window has only padding
        if is_dense and is_fixed(*pads) and all(least(n) < k for n, k in zip(pads, size * 2)):
            return graph.add("MaxPool", padded.x, pads=pads, **_settings(**window))
    return graph.add("MaxPool", x, **_settings(**window))
