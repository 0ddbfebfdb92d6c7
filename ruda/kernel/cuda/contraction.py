"""A contraction as one batched cuBLAS product. An operand is copied only if its layout is unfit.

Where the copy would cost more than the arithmetic, a kernel adds up the products in place of both.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...tensor import dtypes, ops
from ...tensor.dtypes import FLOAT64, DType
from ...tensor.shapes import Shape
from .. import strides as layout
from ..graph import Graph, Node
from .gpu import Gpu

_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}  # cudaDataType
_INT_LIMIT = 2**31
# An element with up to so many uses, as in the patches of a depthwise convolution, is multiplied in
# about the time of its copy. A single small product is left to cuBLAS.
_FEW_USES, _SMALL = 8, 2**16
# cuBLAS reads its two factors through pointers.
_ONE_AND_ZERO = {name: np.array([1, 0], name) for name in ("float32", "float64")}


class Matrix(NamedTuple):
    """How cuBLAS, for which columns are adjacent in memory, reads the transpose of an operand."""

    is_transposed: bool
    data_type: int
    leading: int
    batch_stride: int


class Product:
    """result[batch, m, n] = a[batch, m, k] @ b[batch, k, n], computed as its transpose."""

    def __init__(self, gpu: Gpu, sizes: Shape, a: Matrix, b: Matrix, dtype: str, tf32: bool):
        self._cuda, self._blas = gpu.cupy.cuda, gpu.cublas
        self._sizes, self._a, self._b, self._type = sizes, a, b, _DATA_TYPES[dtype]
        self._one = _ONE_AND_ZERO[dtype].ctypes.data
        self._zero = self._one + _ONE_AND_ZERO[dtype].itemsize
        if dtype == "float64":
            self._compute = self._blas.CUBLAS_COMPUTE_64F
        elif tf32 and a.data_type == self._type:
            self._compute = self._blas.CUBLAS_COMPUTE_32F_FAST_TF32
        else:
            self._compute = self._blas.CUBLAS_COMPUTE_32F

    def __call__(self, result: int, left: int, right: int) -> None:
        (batch, m, n, k), a, b = self._sizes, self._a, self._b
        self._blas.gemmStridedBatchedEx(
            *(self._cuda.get_cublas_handle(), b.is_transposed, a.is_transposed, n, m, k),
            *(self._one, right, *b[1:], left, *a[1:]),
            *(self._zero, result, self._type, n, m * n),
            *(batch, self._compute, self._blas.CUBLAS_GEMM_DEFAULT),
        )


def lower(
    graph: Graph, gpu: Gpu, inputs: Sequence[Node], labels: Sequence[str], tf32: bool
) -> Node:
    (a, b, *bias), (left, right, out) = inputs, labels
    sizes, dtype = dict(zip(left + right, a.shape + b.shape)), a.dtype
    if out and out[-1] not in right:  # so that the result lies in C order if it can
        a, b, left, right = b, a, right, left
    batch = "".join(label for label in out if label in left and label in right)
    rows = "".join(label for label in out if label not in right)
    columns = "".join(label for label in out if label not in left)
    larger, term = (a, left) if a.size >= b.size else (b, right)
    depth = "".join(term[at] for at in layout.order_of(larger.strides) if term[at] not in out)
    counts = tuple(math.prod(map(sizes.__getitem__, x)) for x in (batch, rows, columns, depth))
    halves = [_before_widening(graph, x) for x in (a, b)]
    groups = (batch, rows, depth), (batch, depth, columns)
    is_thin = min(counts[1:3]) <= _FEW_USES and (counts[0] > 1 or larger.size > _SMALL)
    side = 0 if larger is a else 1
    if not dtypes.is_float(dtype) or (is_thin and not _matrix(halves[side], term, groups[side])):
        result = _sum_of_products(graph, halves, (left, right), depth, out, dtype)
    else:
        if max(counts) >= _INT_LIMIT:
            raise ValueError(f"matmul: cuBLAS takes sizes below 2**31, got {counts}; split it")
        has_cores = halves[0].dtype == "float16" or gpu.capability >= 80
        a, b = halves if halves[0].dtype == halves[1].dtype and has_cores else (a, b)
        a, first = _as_matrices(graph, a, left, groups[0])
        b, second = _as_matrices(graph, b, right, groups[1])
        product = Product(gpu, counts, first, second, dtype.name, tf32 and dtype != FLOAT64)
        order = batch + rows + columns
        shape = tuple(sizes[label] for label in order)
        result = graph.call(ops.CONTRACT, [a, b], {"product": product}, shape, dtype)
        result = _arranged(graph, result, order, out)
    return graph.map(ops.ADD, [result, *bias], result.shape, dtype) if bias else result


def _sum_of_products(
    graph: Graph, factors: list[Node], terms: Sequence[str], depth: str, out: str, dtype: DType
) -> Node:
    """A fused kernel, which reads the factors where they lie. As in cuBLAS, it adds in `dtype`."""
    # Of two axes with one stride, threads then lie along the one that is kept.
    both = [_arranged(graph, x, term, depth + out) for x, term in zip(factors, terms)]
    shape = tuple(map(max, *(x.shape for x in both)))
    order = layout.order_of(max(both, key=lambda x: x.size).strides)
    innermost = next((axis for axis in reversed(order) if shape[axis] > 1), None)
    for at, x in enumerate(both):
        is_scattered = innermost is not None and abs(x.strides[innermost]) > 1
        if is_scattered and x.size < math.prod(shape) and x.size <= x.base.size:
            # A copy of what is read many times lets the reads coalesce. A view keeps it unfused.
            x = graph.view(graph.copy(x, order), x.shape, layout.dense(x.shape, order))
        both[at] = x if x.dtype == dtype else graph.map(ops.CAST, [x], x.shape, dtype)
    products = graph.map(ops.MULTIPLY, both, shape, dtype)
    products.strides = layout.dense(shape, order)
    total = graph.reduce(ops.SUM, products, tuple(range(len(depth))), accumulator=dtype)
    return graph.view(total, shape[len(depth) :], total.strides[len(depth) :])


def _arranged(graph: Graph, x: Node, labels: str, order: str) -> Node:
    """`x` with one axis for each label of `order`, which has size 1 if `x` lacks it."""
    sizes, strides = dict(zip(labels, x.shape)), dict(zip(labels, x.strides))
    shape = tuple(sizes.get(label, 1) for label in order)
    return graph.view(x, shape, [strides.get(label, 0) for label in order])


def _before_widening(graph: Graph, x: Node) -> Node:
    """The half-precision values that `x` was cast from, if any. Tensor cores read them directly."""
    cast = x.base
    if cast.op is ops.CAST and cast.dtype != FLOAT64:
        source = cast.inputs[0]
        if dtypes.is_half(source.dtype) and x is cast:
            return source
        if dtypes.is_half(source.dtype) and source.strides == cast.strides:
            return graph.view(source, x.shape, x.strides, x.offset)
    return x


def _matrix(x: Node, labels: str, groups: Sequence[str]) -> Matrix | None:
    """None if cuBLAS cannot read `x`. `groups` has the labels of the batch, rows and columns."""
    axes = [[labels.index(label) for label in group] for group in groups]
    _, height, width = (math.prod(x.shape[axis] for axis in group) for group in axes)
    batch, down, along = (
        layout.merged([x.shape[axis] for axis in group], [x.strides[axis] for axis in group])
        for group in axes
    )
    if batch is None or down is None or along is None or batch < 0:
        return None
    batch *= x.size > height * width
    for is_transposed, lines, leading, length, step in (
        (False, height, down, width, along),
        (True, width, along, height, down),
    ):
        leading = leading if lines > 1 else length
        if step == 1 and length <= leading < _INT_LIMIT:
            return Matrix(is_transposed, _DATA_TYPES[x.dtype.name], leading, batch)
    return None


def _as_matrices(graph: Graph, x: Node, labels: str, groups: Sequence[str]) -> tuple[Node, Matrix]:
    x = graph.stored(x)
    if matrix := _matrix(x, labels, groups):
        return x, matrix
    axes = [[labels.index(label) for label in group] for group in groups]
    _, height, width = (math.prod(x.shape[axis] for axis in group) for group in axes)
    # The copy keeps the innermost axis innermost if it can, so that its reads coalesce too.
    moving = [axis for axis in layout.order_of(x.strides) if x.shape[axis] > 1]
    is_transposed = bool(moving) and moving[-1] in axes[1]
    order = axes[0] + (axes[2] + axes[1] if is_transposed else axes[1] + axes[2])
    leading = height if is_transposed else width
    matrix = Matrix(is_transposed, _DATA_TYPES[x.dtype.name], leading, height * width)
    return graph.copy(x, order), matrix
