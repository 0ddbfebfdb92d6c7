"""Sums, extremes and order along an axis."""

import functools

from ...tensor import Tensor, ops
from ...tensor.composites import reductions
from ...tensor.dtypes import INT64
from ...tensor.shapes import Shape
from ..formulas import Size
from ..graph import Graph, Wire
from ..program import Form
from .table import arithmetic_dtype, writes


def _reduce(kind: str, graph: Graph, result: Form, x: Wire, axes: Shape) -> str:
    dtype = arithmetic_dtype(x.dtype)
    reduced = graph.add(kind, graph.operand(x, dtype), graph.array(axes), noop_with_empty_axes=1)
    return graph.cast(reduced, dtype, x.dtype)


for _op, _kind in {ops.SUM: "ReduceSum", ops.MAX: "ReduceMax", ops.MIN: "ReduceMin"}.items():
    writes(_op)(functools.partial(_reduce, _kind))


@writes(ops.ARGMAX)
def _argmax(graph: Graph, result: Form, x: Wire, axis: int) -> str:
    return graph.add("ArgMax", graph.operand(x, arithmetic_dtype(x.dtype)), axis=axis)


def _top_forms(x: Tensor, k: int, axis: int, largest: bool) -> list[Form]:
    return [Form((*x.shape[:axis], k, *x.shape[axis + 1 :]), INT64)]


@writes(reductions.TOP_PLACES, _top_forms)
def _top_places(graph: Graph, result: Form, x: Wire, k: Size, axis: int, largest: bool) -> str:
    """Of equal values `TopK` takes the first, as a stable sort does."""
    if k == 0:
        return graph.full(result.shape, 0, INT64)
    operands = graph.operand(x, arithmetic_dtype(x.dtype)), graph.sizes([k])
    return graph.add_several("TopK", 2, *operands, axis=axis, largest=int(largest))[1]


@writes(ops.ARGSORT)
def _argsort(graph: Graph, result: Form, x: Wire, axis: int) -> str:
    return _top_places(graph, result, x, x.shape[axis], axis, largest=False)


@writes(ops.CUMSUM)
def _cumsum(graph: Graph, result: Form, x: Wire, axis: int) -> str:
    dtype = arithmetic_dtype(x.dtype)
    sums = graph.add("CumSum", graph.operand(x, dtype), graph.array(axis))
    return graph.cast(sums, dtype, x.dtype)
