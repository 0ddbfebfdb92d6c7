"""The GPU's table of kernels. To give an op a tuned kernel, add an entry here."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Self

from ...tensor import Op, ops, where
from ...tensor.composites import convolution
from ...tensor.composites.attention import APPEND, ATTENTION, ATTENTION_BACKWARD
from ...tensor.composites.reductions import TOP_PLACES
from ...tensor.composites.scan import SCAN
from ...tensor.dtypes import INT64, DType, accumulator
from ...tensor.shapes import Shape
from .. import scan, stages
from .. import strides as layout
from ..graph import Graph, KernelTable, Node
from . import attention, contraction, handwritten, sorting
from .gpu import Gpu
from .handwritten import launch

KERNELS = KernelTable()
_RUN = 64  # the elements that one thread adds up in a running sum
_SMALLEST_PIECE = 64  # of the sorted rows that `add_rows` adds up


class CudaGraph(Graph):
    """A `call` node has a cuBLAS `product`, a `loop`, a `library` op, or a list of `calls`."""

    kernels = KERNELS
    alignment = 256  # cuBLAS chooses a kernel, and so an order of sums, by alignments up to this

    def __init__(self, float_dtype: DType, gpu: Gpu, tf32: bool) -> None:
        super().__init__(float_dtype)
        self.gpu, self.tf32 = gpu, tf32
        self.checked_whole: list[tuple[Node, tuple[str, int, int]]] = []  # with their limits

    def blank(self) -> Self:
        return type(self)(self.float_dtype, self.gpu, self.tf32)

    def fuses(self, op: Op, inputs: Sequence[Any]) -> bool:
        return True  # CUDA C has them all

    def stored(self, x: Node) -> Node:
        return self.copy(x) if x.base is self.floats else super().stored(x)  # they come by value

    def first_stage(self, shape: Shape, order: list[int], axes: Shape) -> stages.Stage:
        return stages.in_ragged_runs(shape, order, axes)


KERNELS.of(SCAN)(scan.lower)
KERNELS.of(ATTENTION, takes_half=True)(attention.forward)
KERNELS.of(ATTENTION_BACKWARD, takes_half=True)(attention.backward)
KERNELS.of(ops.ARGSORT, takes_half=True)(sorting.argsort)
KERNELS.of(TOP_PLACES, takes_half=True)(sorting.top_places)


@KERNELS.of(ops.CONTRACT)
def _contract(graph: CudaGraph, a: Node, b: Node, bias: Node | None, labels: Sequence[str]) -> Node:
    inputs = [a, b] if bias is None else [a, b, bias]
    return contraction.lower(graph, graph.gpu, inputs, labels, graph.tf32)


def _convolve(op: Op, graph: CudaGraph, *inputs: Node | None, **attrs: Any) -> Node:
    """These only move data around their products, so half precision can stay narrow up to them."""
    assert op.decompose is not None
    result: Node = op.decompose(*[x and graph.tensor(x) for x in inputs], **attrs)._value
    return result


for _op in (
    convolution.CONVOLUTION,
    convolution.CONVOLUTION_WEIGHT_BACKWARD,
    convolution.CONVOLUTION_INPUT_BACKWARD,
):
    KERNELS.of(_op, takes_half=True)(functools.partial(_convolve, _op))


@KERNELS.of(ops.CHECK_INDEX)
def _check_index(graph: CudaGraph, x: Node, name: str, lowest: int, size: int) -> Node:
    errors = graph.gpu.index_errors
    if x.owner is None or (x.size == x.base.size and x.strides == layout.dense(x.shape)):
        graph.checked_whole.append((x.base, (name, lowest, size)))
    check = errors.register(name, lowest, size, x.dtype.kind == "u")
    words = (errors.status.address, lowest, size, check)
    return launch(graph, ops.CHECK_INDEX, handwritten.CHECK_INDEX, x.shape, INT64, x, *words)


@KERNELS.of(ops.TAKE)
def _take(graph: CudaGraph, x: Node, rows: Node) -> Node:
    shape, width = rows.shape + x.shape[1:], x.size // x.shape[0]
    return launch(graph, ops.TAKE, handwritten.TAKE, shape, x.dtype, x, rows, width)


@KERNELS.of(ops.ADD_ROWS, takes_half=True)
def _add_rows(graph: CudaGraph, values: Node, rows: Node, shape: Shape) -> Node:
    """In pieces of √count, so that no thread adds much more than that however the rows repeat."""
    op, count, width = ops.ADD_ROWS, rows.size, values.size // rows.size
    values, rows = graph.contiguous(values), graph.view(graph.contiguous(rows), (count,), (1,))
    piece = max(math.isqrt(count), _SMALLEST_PIECE)
    words = (values, rows, sorting.argsort(graph, rows), count, width, piece)
    partials: Node | int = 0
    if count > piece:
        form = ((count - 1) // piece, width), accumulator(values.dtype)
        partials = launch(graph, op, handwritten.ADD_PIECES, *form, *words)
    kernel = handwritten.ADD_ROWS
    node = launch(graph, op, kernel, shape, values.dtype, *words, partials, count=values.size)
    node.attrs["calls"].insert(0, handwritten.ramp(node.dtype, node.size, node, 0, 0))
    return node


@KERNELS.of(APPEND, takes_half=True)
def _append(graph: CudaGraph, old: Node, new: Node, length: Node, places: Node) -> Node:
    """`places` is an input only so that their check is made."""
    words = (old, new, length, places, old.shape[1], new.shape[1], math.prod(old.shape[2:]))
    return launch(graph, APPEND, handwritten.APPEND, old.shape, old.dtype, *words)


@KERNELS.of(ops.ARGMAX)
def _argmax(graph: CudaGraph, x: Node, axis: int) -> Node:
    values, size = graph.tensor(x), x.shape[axis]
    places = graph.apply(ops.ARANGE, size=size).reshape(size, *[1] * (values.ndim - axis - 1))
    is_peak = (values == values.max(axis, keepdims=True)) | values.isnan()
    first: Node = where(is_peak, places, size).min(axis, keepdims=True)._value
    return first


@KERNELS.of(ops.CUMSUM)
def _cumsum(graph: CudaGraph, x: Node, axis: int) -> Node:
    before = x = graph.contiguous(x)  # a single run reads no earlier sums
    length, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
    runs = (*x.shape[:axis], -(-length // _RUN), *x.shape[axis + 1 :])
    sizes, sums = (length, inner, _RUN), (graph, ops.CUMSUM, handwritten.RUNNING_SUMS)
    if length > _RUN:
        before = _cumsum(graph, launch(*sums, runs, x.dtype, x, x, *sizes, True), axis)
    return launch(*sums, x.shape, x.dtype, x, before, *sizes, False, count=math.prod(runs))
