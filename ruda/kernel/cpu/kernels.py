"""The CPU's table of kernels. To give an op a tuned kernel, add an entry here."""

import math
from collections.abc import Sequence

from ...tensor import Op, ops
from ...tensor.composites import reductions
from ...tensor.composites.attention import APPEND, ATTENTION, ATTENTION_BACKWARD
from ...tensor.composites.ctc import CTC_OCCUPANCY, CTC_PATHS
from ...tensor.composites.quantized import DEQUANTIZE
from ...tensor.composites.scan import SCAN
from ...tensor.dtypes import FLOAT32, FLOAT64, INT64
from ...tensor.shapes import Shape
from ...tensor.sizes import for_any_size
from .. import scan, stages
from .. import strides as layout
from ..expression import piles_up
from ..graph import Graph, KernelTable, Node
from . import attention, contraction, ctc, quantized
from .program import Native, import_kernel

KERNELS = KernelTable()
_ROW_TASK_BYTES = 2**17


class CpuGraph(Graph):
    """A call with a `native` attribute is a launch, whose words follow the slot and offset of each
    result and then of each input. NumPy runs any other."""

    kernels = KERNELS

    def first_stage(self, shape: Shape, order: list[int], axes: Shape) -> stages.Stage:
        return stages.streamed(shape, order, axes) or super().first_stage(shape, order, axes)


@KERNELS.of(ops.CONTRACT)
def _contract(
    graph: Graph, a: Node, b: Node, bias: Node | None, labels: tuple[str, str, str]
) -> Node | None:
    if a.dtype not in (FLOAT32, FLOAT64):
        return None
    if (from_codes := quantized.product(graph, a, b, bias, labels)) is not None:
        return from_codes
    inputs = [a, b] if bias is None else [a, b, bias]
    return contraction.lower(graph, inputs, labels, ops.contracted(a, b, bias, labels)[0])


@KERNELS.of(ops.CHECK_INDEX)
def _check_index(graph: Graph, indices: Node, **limits: object) -> Node | None:
    if indices.dtype == "uint64":
        return None
    shape = indices.shape
    if indices.dtype != INT64:
        indices = graph.map(ops.CAST, [indices], shape, INT64)
    return graph.call(
        ops.CHECK_INDEX, [graph.contiguous(indices)], {"limits": limits}, shape, INT64
    )


@KERNELS.of(ops.TAKE)
def _take(graph: Graph, table: Node, rows: Node) -> Node:
    shape = rows.shape + table.shape[1:]
    return _by_rows(graph, ops.TAKE, "take", [table, rows], shape, table.size // table.shape[0])


@KERNELS.of(ops.ADD_ROWS)
def _add_rows(graph: Graph, values: Node, rows: Node, shape: Shape) -> Node | None:
    if values.dtype not in (FLOAT32, FLOAT64):
        return None
    if values.dtype == FLOAT32 and piles_up(rows.size, shape[0]):
        wide = graph.tensor(values).astype(FLOAT64)
        sums = graph.apply(ops.ADD_ROWS, wide, graph.tensor(rows), shape=shape)
        return graph.map(ops.CAST, [sums._value], shape, FLOAT32)
    name = f"add_rows({values.dtype.name!r}, {values.dtype.itemsize})"
    return _by_rows(graph, ops.ADD_ROWS, name, [values, rows], shape, values.size // rows.size)


@for_any_size
def row_tasks(size: int, most: int) -> int:
    return min(max(size // _ROW_TASK_BYTES, 1), most, 16)


def _by_rows(
    graph: Graph, op: Op, name: str, inputs: Sequence[Node], shape: Shape, width: int
) -> Node:
    dtype = inputs[0].dtype
    tasks = row_tasks(math.prod(shape) * dtype.itemsize, 16)
    words = [inputs[1].size, width * dtype.itemsize, tasks, *shape[:1]]
    attrs = {"native": Native(import_kernel("rows", name), words, tasks)}
    return graph.call(op, [graph.contiguous(x) for x in inputs], attrs, shape, dtype)


@KERNELS.of(reductions.CUMPROD)
def _cumprod(graph: Graph, x: Node, axis: int) -> Node:
    """NumPy makes one pass, where the decomposition makes one for each doubling."""
    return graph.fallback(reductions.CUMPROD, [x], {"axis": axis}, x.shape, x.dtype)


@KERNELS.of(reductions.TOP_PLACES, takes_half=True)
def _top_places(graph: Graph, x: Node, k: int, axis: int, largest: bool) -> Node | None:
    if k == 0 or (k > 64 and 8 * k > x.shape[axis]):  # for so many, a sort is faster
        return None
    axes = [*(other for other in range(len(x.shape)) if other != axis), axis]
    rows = graph.view(x, tuple(x.shape[at] for at in axes), [x.strides[at] for at in axes])
    shape, count = (*x.shape[:axis], k, *x.shape[axis + 1 :]), x.size // x.shape[axis]
    tasks = row_tasks(x.size * x.dtype.itemsize, count)
    source = import_kernel("selection", f"top({x.dtype.name!r}, {largest})")
    attrs = {"native": Native(source, [count, x.shape[axis], k, tasks], tasks)}
    places = graph.call(reductions.TOP_PLACES, [graph.contiguous(rows)], attrs, shape, INT64)
    places.strides = layout.dense(shape, axes)
    graph.add_result(places, shape, INT64)
    return places


KERNELS.of(SCAN)(scan.lower)
KERNELS.of(ATTENTION, takes_half=True)(attention.forward)
KERNELS.of(ATTENTION_BACKWARD)(attention.backward)
KERNELS.of(DEQUANTIZE)(quantized.dequantize)
KERNELS.of(CTC_PATHS)(ctc.paths)
KERNELS.of(CTC_OCCUPANCY)(ctc.occupancy)


@KERNELS.of(APPEND, takes_half=True)
def _append(graph: Graph, old: Node, new: Node, length: Node, places: Node) -> Node:
    """`places` is an input only so that their check is made."""
    (batch, capacity), count = old.shape[:2], new.shape[1]
    words = [capacity, count, math.prod(old.shape[2:]) * old.dtype.itemsize]
    is_shared = old.size * old.dtype.itemsize > _ROW_TASK_BYTES
    attrs = {
        "native": Native(import_kernel("rows", "append"), words, batch, is_shared),
        "marks": batch,
    }
    inputs = [graph.contiguous(old), graph.contiguous(new), length, places]
    return graph.call(APPEND, inputs, attrs, old.shape, old.dtype)
