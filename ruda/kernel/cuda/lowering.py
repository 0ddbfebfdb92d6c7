"""How the ops that are not loop nests run on a GPU."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ...tensor import Op, convolution, ops, where
from ...tensor.dtypes import INT64, DType
from ...tensor.shapes import Shape
from .. import strides as layout
from ..graph import Graph, Node
from . import contraction, handwritten
from .emitter import Call
from .gpu import Gpu

_RUN = 64  # the elements that one thread ranks or adds up in the first pass of a sort or a scan


class CudaGraph(Graph):
    """Every `call` node ends up with a cuBLAS `product`, or with a list of kernel `calls`."""

    few_rows = 256

    def __init__(self, float_dtype: DType, gpu: Gpu, tf32: bool) -> None:
        super().__init__(float_dtype)
        self.gpu, self.tf32 = gpu, tf32
        self.checks_indices = False
        self.checked_whole: list[tuple[Node, tuple[str, int, int]]] = []  # with their limits

    def apply(self, op: Op, *inputs: Any, **attrs: Any) -> Any:
        # These only move data around one product, so half precision can stay narrow up to it.
        if op in (convolution.CONVOLUTION, convolution.CONVOLUTION_WEIGHT_BACKWARD) or (
            op is convolution.CONVOLUTION_INPUT_BACKWARD and set(attrs["geometry"].stride) == {1}
        ):
            assert op.decompose is not None
            return op.decompose(*inputs, **attrs)
        return super().apply(op, *inputs, **attrs)

    def call(self, op: Op, inputs: Sequence[Node], attrs: Any, shape: Shape, dtype: DType) -> Node:
        if op.kind == "elementwise":  # CUDA C has them all
            return self.map(op, inputs, shape, dtype)
        if op is ops.CONTRACT:
            return contraction.lower(self, self.gpu, inputs, attrs["labels"], self.tf32)
        lower: Callable[..., Node] = getattr(self, f"_{op.name}")
        return lower(*inputs, **attrs)

    def _node(self, op: Op, shape: Shape, dtype: DType, *inputs: Node) -> tuple[Node, list[Call]]:
        """A node with contiguous inputs, and the list for the launches that fill it."""
        calls: list[Call] = []
        dense = [self.contiguous(x) for x in inputs]
        return super().call(op, dense, {"calls": calls}, shape, dtype), calls

    def _launch(
        self, op: Op, kernel: str, shape: Shape, inputs: list[Node], *sizes: int, count: int = 0
    ) -> Node:
        """One kernel over the result's elements, or over `count` items."""
        dtype = INT64 if op in (ops.ARGSORT, ops.CHECK_INDEX) else inputs[0].dtype
        node, calls = self._node(op, shape, dtype, *inputs)
        words: list[int | Node] = [node, *node.inputs, *sizes]
        calls.append(handwritten.call(kernel, inputs[0].dtype, count or node.size, *words))
        return node

    def _check_index(self, x: Node, name: str, lowest: int, size: int) -> Node:
        errors, self.checks_indices = self.gpu.index_errors, True
        if x.owner is None or (x.size == x.base.size and x.strides == layout.dense(x.shape)):
            self.checked_whole.append((x.base, (name, lowest, size)))
        check = errors.register(name, lowest, size, x.dtype.kind == "u")
        words = (errors.status.address, lowest, size, check)
        return self._launch(ops.CHECK_INDEX, handwritten.CHECK_INDEX, x.shape, [x], *words)

    def _take(self, x: Node, rows: Node) -> Node:
        shape, width = rows.shape + x.shape[1:], x.size // x.shape[0]
        return self._launch(ops.TAKE, handwritten.TAKE, shape, [x, rows], width)

    def _add_rows(self, values: Node, rows: Node, shape: Shape) -> Node:
        rows = self.view(self.contiguous(rows), (rows.size,), (1,))
        node, calls = self._node(
            ops.ADD_ROWS, shape, values.dtype, values, rows, self._argsort(rows)
        )
        calls.append(handwritten.call(handwritten.RAMP, node.dtype, node.size, node, 0, 0))
        words: list[int | Node] = [node, *node.inputs, rows.size, values.size // rows.size]
        calls.append(handwritten.call(handwritten.ADD_ROWS, node.dtype, values.size, *words))
        return node

    def _argmax(self, x: Node, axis: int) -> Node:
        values, size = self.tensor(x), x.shape[axis]
        places = self.apply(ops.ARANGE, size=size).reshape(size, *[1] * (values.ndim - axis - 1))
        is_peak = (values == values.max(axis, keepdims=True)) | values.isnan()
        first: Node = where(is_peak, places, size).min(axis, keepdims=True)._value
        return first

    def _argsort(self, x: Node, axis: int = 0) -> Node:
        """A merge sort, which takes every dtype and never makes the host wait."""
        axes = [*(other for other in range(len(x.shape)) if other != axis), axis]
        keys = self.view(x, tuple(x.shape[at] for at in axes), [x.strides[at] for at in axes])
        order = keys = self.contiguous(keys)  # the first pass reads no order
        length, run, ways = x.shape[axis], 1, _RUN
        while run == 1 or run < length:
            sizes = (length, run, ways)
            order = self._launch(ops.ARGSORT, handwritten.MERGE, keys.shape, [keys, order], *sizes)
            run, ways = run * ways, 4
        return self.view(order, x.shape, layout.dense(x.shape, axes))

    def _cumsum(self, x: Node, axis: int) -> Node:
        before = x = self.contiguous(x)  # a single run reads no earlier sums
        length, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
        runs = (*x.shape[:axis], -(-length // _RUN), *x.shape[axis + 1 :])
        sizes, scan = (length, inner, _RUN), (ops.CUMSUM, handwritten.SCAN)
        if length > _RUN:
            before = self._cumsum(self._launch(*scan, runs, [x, x], *sizes, True), axis)
        return self._launch(*scan, x.shape, [x, before], *sizes, False, count=math.prod(runs))
