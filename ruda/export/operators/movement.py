"""Ops that make, view, move and pick elements."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ...tensor import ops
from ...tensor.dtypes import INT64, DType, working
from ...tensor.shapes import Shape
from ..formulas import Formula, Size, least
from ..graph import Graph, Operand, Wire
from ..program import Form, Span
from .table import arithmetic_dtype, writes

Region = Sequence[Span]
Widths = Sequence[tuple[Size, Size]]  # before and after each axis


@writes(ops.FULL)
def _full(graph: Graph, result: Form, value: Formula | float, shape: Shape, dtype: DType) -> str:
    wide = working(dtype)
    return graph.cast(graph.full(shape, value, wide), wide, dtype)


@writes(ops.ARANGE)
def _arange(graph: Graph, result: Form, size: Size) -> str:
    return graph.arange(0, size)


@writes(ops.RESHAPE)
def _reshape(graph: Graph, result: Form, x: Wire, shape: Shape) -> str:
    if shape == x.shape:
        return x.name
    return graph.reshape(x.inputs[0] if x.op is ops.RESHAPE else x, shape)


@writes(ops.BROADCAST)
def _broadcast(graph: Graph, result: Form, x: Wire, shape: Shape) -> str:
    if shape == x.shape:
        return x.name
    wide = working(x.dtype)  # onnxruntime expands no bfloat16
    return graph.cast(
        graph.add("Expand", graph.operand(x, wide), graph.sizes(shape)), wide, x.dtype
    )


@writes(ops.TRANSPOSE)
def _transpose(graph: Graph, result: Form, x: Wire, axes: Shape) -> str:
    return graph.transpose(x.name, axes)


def flipped(graph: Graph, name: str, axis: int) -> str:
    start, end, step = -1, -(2**63), -1
    return graph.add("Slice", name, *(graph.array([x]) for x in (start, end, axis, step)))


def sliced(graph: Graph, name: str, shape: Shape, region: Region) -> str:
    cuts = []
    for axis, (size, (start, stop, step)) in enumerate(zip(shape, region)):
        if (start, stop, step) == (0, size, 1):
            continue
        if least(step) > 0:
            cuts.append((start, stop, axis, step))
        elif least(start) >= 0:  # a stop of -1 is before the first element, and not the last one
            cuts.append((start, stop - size, axis, step))
        else:  # `Slice` would move a start of -1, which gives nothing, to the first element
            name = flipped(graph, name, axis)
            cuts.append((size - 1 - start, size - 1 - stop, axis, -step))
    return graph.add("Slice", name, *map(graph.sizes, zip(*cuts))) if cuts else name


@writes(ops.SLICE)
def _slice(graph: Graph, result: Form, x: Wire, region: Region) -> str:
    return sliced(graph, x.name, x.shape, region)


class Padded(NamedTuple):
    x: Wire
    widths: Widths
    value: Formula | float


def _widths(shape: Shape, regions: Sequence[Region]) -> Widths | None:
    """If there is one region, without gaps."""
    if len(regions) > 1 or any(span.step != 1 for span in regions[0]):
        return None
    return [(span.start, size - span.stop) for span, size in zip(regions[0], shape)]


def is_true(x: Wire) -> bool:
    return x.op is ops.FULL and x.inputs == (True,)


def padded_by_where(condition: Wire, a: Operand, b: Operand) -> Padded | None:
    """`Tensor.pad` with a value is where(padded ones, padded x, value)."""
    if not isinstance(a, Wire) or isinstance(b, Wire) or not condition.op is a.op is ops.ASSEMBLE:
        return None
    widths = _widths(**a.attrs)
    if widths and is_true(condition.inputs[0]) and condition.attrs == a.attrs:
        return Padded(a.inputs[0], widths, b)
    return None


def pad(graph: Graph, x: Wire, widths: Widths, value: Formula | float = 0) -> str:
    if all(pair == (0, 0) for pair in widths):
        return x.name
    dtype = arithmetic_dtype(x.dtype)
    operands = graph.operand(x, dtype), graph.sizes(flat(widths)), graph.operand(value, dtype)
    return graph.cast(graph.add("Pad", *operands), dtype, x.dtype)


def flat(widths: Widths) -> list[Size]:
    """In ONNX's order: all beginnings, and then all ends."""
    return [pair[side] for side in (0, 1) for pair in widths]


def _joined_axis(shape: Shape, regions: Sequence[Region]) -> int | None:
    """The axis along which the regions follow each other and fill the shape."""
    for axis in range(len(shape)):
        ends = [0, *(region[axis].stop for region in regions)]
        expected = [
            tuple(Span(*pair, 1) if at == axis else Span(0, n, 1) for at, n in enumerate(shape))
            for pair in itertools.pairwise(ends)
        ]
        if ends[-1] == shape[axis] and list(regions) == expected:
            return axis
    return None


@writes(ops.ASSEMBLE)
def _assemble(
    graph: Graph, result: Form, *parts: Wire, shape: Shape, regions: Sequence[Region]
) -> str:
    is_whole = all(x.shape == tuple(s.stop - s.start for s in r) for x, r in zip(parts, regions))
    if is_whole and (widths := _widths(shape, regions)) is not None:
        return pad(graph, parts[0], widths)
    if is_whole and (axis := _joined_axis(shape, regions)) is not None:
        return graph.add("Concat", *parts, axis=axis)
    places = numbered(graph, shape)
    pairs = [(x, sliced(graph, places, shape, region)) for x, region in zip(parts, regions)]
    return added_up(graph, result, pairs)


def numbered(graph: Graph, shape: Shape) -> str:
    """The place of each element in the flattened tensor."""
    return graph.reshape(graph.arange(0, math.prod(shape)), shape)


def added_up(graph: Graph, result: Form, parts: Sequence[tuple[Wire, str]]) -> str:
    """Zeros, with the elements of each part added at their places, which `numbered` gave."""
    dtype, row = arithmetic_dtype(result.dtype), graph.array([-1])
    total = graph.full([math.prod(result.shape)], 0, dtype)
    for x, places in parts:
        flats = [graph.add("Reshape", each, row) for each in (places, graph.operand(x, dtype))]
        total = graph.add("ScatterElements", total, *flats, reduction="add")
    return graph.cast(graph.reshape(total, result.shape), dtype, result.dtype)


def _limited(graph: Graph, indices: Wire, lowest: Size, size: Size) -> str:
    """Indices for which `Gather` fails just where ruda would. It counts any negative one from the
    end, so those that may not are moved beyond it."""
    name = graph.operand(indices, INT64)
    if lowest == -size:
        return name
    is_low = graph.add("Less", name, graph.operand(lowest, INT64))
    return graph.add("Where", is_low, graph.operand(size, INT64), name)


@writes(ops.CHECK_INDEX)
def _check_index(graph: Graph, result: Form, indices: Wire, lowest: Size, size: Size) -> str:
    return graph.add("Gather", graph.arange(0, size), _limited(graph, indices, lowest, size))


@writes(ops.TAKE)
def _take(graph: Graph, result: Form, x: Wire, rows: Wire) -> str:
    if rows.op is ops.CHECK_INDEX and rows.attrs["size"] == x.shape[0]:  # this makes that check
        return graph.add("Gather", x, _limited(graph, *rows.inputs, **rows.attrs))
    return graph.add("Gather", x, rows)


@writes(ops.ADD_ROWS)
def _add_rows(graph: Graph, result: Form, values: Wire, rows: Wire, shape: Shape) -> str:
    return added_up(graph, result, [(values, graph.add("Gather", numbered(graph, shape), rows))])
