"""The GPU's table of kernels. To give an op a tuned kernel, add an entry here."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from ...tensor import Op, ops, where
from ...tensor.composites import convolution
from ...tensor.dtypes import INT64, DType
from ...tensor.shapes import Shape
from .. import strides as layout
from ..graph import Graph, KernelTable, Node
from . import contraction, handwritten
from .emitter import Call
from .gpu import Gpu

KERNELS = KernelTable()
_RUN = 64  # the elements that one thread ranks or adds up in the first pass of a sort or a scan


class CudaGraph(Graph):
    """Every `call` node ends up with a cuBLAS `product`, or with a list of kernel `calls`."""

    kernels = KERNELS
    few_rows = 256

    def __init__(self, float_dtype: DType, gpu: Gpu, tf32: bool) -> None:
        super().__init__(float_dtype)
        self.gpu, self.tf32 = gpu, tf32
        self.checks_indices = False
        self.checked_whole: list[tuple[Node, tuple[str, int, int]]] = []  # with their limits

    def fuses(self, op: Op, inputs: Sequence[Any]) -> bool:
        return True  # CUDA C has them all

    def launches(
        self, op: Op, shape: Shape, dtype: DType, *inputs: Node
    ) -> tuple[Node, list[Call]]:
        """A node with contiguous inputs, and the list for the launches that fill it."""
        calls: list[Call] = []
        dense = [self.contiguous(x) for x in inputs]
        return self.call(op, dense, {"calls": calls}, shape, dtype), calls

    def launch(
        self, op: Op, kernel: str, shape: Shape, inputs: list[Node], *sizes: int, count: int = 0
    ) -> Node:
        """One kernel over the result's elements, or over `count` items."""
        dtype = INT64 if op in (ops.ARGSORT, ops.CHECK_INDEX) else inputs[0].dtype
        node, calls = self.launches(op, shape, dtype, *inputs)
        words: list[int | Node] = [node, *node.inputs, *sizes]
        calls.append(handwritten.call(kernel, inputs[0].dtype, count or node.size, *words))
        return node


@KERNELS.of(ops.CONTRACT)
def _contract(graph: CudaGraph, a: Node, b: Node, bias: Node | None, labels: Sequence[str]) -> Node:
    inputs = [a, b] if bias is None else [a, b, bias]
    return contraction.lower(graph, graph.gpu, inputs, labels, graph.tf32)


def _convolve(op: Op, graph: CudaGraph, *inputs: Node | None, **attrs: Any) -> Node | None:
    """These only move data around one product, so half precision can stay narrow up to it."""
    if op is convolution.CONVOLUTION_INPUT_BACKWARD and set(attrs["geometry"].stride) != {1}:
        return None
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
    errors, graph.checks_indices = graph.gpu.index_errors, True
    if x.owner is None or (x.size == x.base.size and x.strides == layout.dense(x.shape)):
        graph.checked_whole.append((x.base, (name, lowest, size)))
    check = errors.register(name, lowest, size, x.dtype.kind == "u")
    words = (errors.status.address, lowest, size, check)
    return graph.launch(ops.CHECK_INDEX, handwritten.CHECK_INDEX, x.shape, [x], *words)


@KERNELS.of(ops.TAKE)
def _take(graph: CudaGraph, x: Node, rows: Node) -> Node:
    shape, width = rows.shape + x.shape[1:], x.size // x.shape[0]
    return graph.launch(ops.TAKE, handwritten.TAKE, shape, [x, rows], width)


@KERNELS.of(ops.ADD_ROWS)
def _add_rows(graph: CudaGraph, values: Node, rows: Node, shape: Shape) -> Node:
    rows = graph.view(graph.contiguous(rows), (rows.size,), (1,))
    node, calls = graph.launches(
        ops.ADD_ROWS, shape, values.dtype, values, rows, _argsort(graph, rows)
    )
    calls.append(handwritten.call(handwritten.RAMP, node.dtype, node.size, node, 0, 0))
    words: list[int | Node] = [node, *node.inputs, rows.size, values.size // rows.size]
    calls.append(handwritten.call(handwritten.ADD_ROWS, node.dtype, values.size, *words))
    return node


@KERNELS.of(ops.ARGMAX)
def _argmax(graph: CudaGraph, x: Node, axis: int) -> Node:
    values, size = graph.tensor(x), x.shape[axis]
    places = graph.apply(ops.ARANGE, size=size).reshape(size, *[1] * (values.ndim - axis - 1))
    is_peak = (values == values.max(axis, keepdims=True)) | values.isnan()
    first: Node = where(is_peak, places, size).min(axis, keepdims=True)._value
    return first


@KERNELS.of(ops.ARGSORT)
def _argsort(graph: CudaGraph, x: Node, axis: int = 0) -> Node:
    """A merge sort, which takes every dtype and never makes the host wait."""
    axes = [*(other for other in range(len(x.shape)) if other != axis), axis]
    keys = graph.view(x, tuple(x.shape[at] for at in axes), [x.strides[at] for at in axes])
    order = keys = graph.contiguous(keys)  # the first pass reads no order
    length, run, ways = x.shape[axis], 1, _RUN
    while run == 1 or run < length:
        sizes = (length, run, ways)
        order = graph.launch(ops.ARGSORT, handwritten.MERGE, keys.shape, [keys, order], *sizes)
        run, ways = run * ways, 4
    return graph.view(order, x.shape, layout.dense(x.shape, axes))


@KERNELS.of(ops.CUMSUM)
def _cumsum(graph: CudaGraph, x: Node, axis: int) -> Node:
    before = x = graph.contiguous(x)  # a single run reads no earlier sums
    length, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
    runs = (*x.shape[:axis], -(-length // _RUN), *x.shape[axis + 1 :])
    sizes, scan = (length, inner, _RUN), (ops.CUMSUM, handwritten.SCAN)
    if length > _RUN:
        before = _cumsum(graph, graph.launch(*scan, runs, [x, x], *sizes, True), axis)
    return graph.launch(*scan, x.shape, [x, before], *sizes, False, count=math.prod(runs))
