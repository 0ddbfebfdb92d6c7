"""Matrix products, determinants and convolutions."""

import math
from collections.abc import Sequence

from ...linalg.determinants import DET
from ...tensor import Tensor, ops, shapes
from ...tensor.composites import convolution
from ...tensor.composites.convolution import Geometry
from ...tensor.dtypes import is_float
from ...tensor.shapes import Shape
from ..formulas import is_fixed
from ..graph import Graph, Wire
from ..program import Form, Span
from . import movement
from .table import arithmetic_dtype, writes


@writes(ops.CONTRACT)
def _contract(
    graph: Graph, result: Form, a: Wire, b: Wire, bias: Wire | None, labels: tuple[str, str, str]
) -> str:
    (left, right, out), dtype = labels, arithmetic_dtype(result.dtype)
    size = dict(zip(left + right, a.shape + b.shape))
    batch = [label for label in out if label in left and label in right]
    rows = [label for label in out if label not in right]
    columns = [label for label in out if label not in left]
    depth = [label for label in left if label not in out]
    # Without batch axes, `MatMul` takes any number of axes of rows.
    are_matrices = len(depth) == len(columns) == 1 and (len(rows) == 1 or (rows and not batch))

    def arranged(x: Wire, term: str, *groups: Sequence[str]) -> str:
        order = [term.index(label) for group in (batch, *groups) for label in group]
        name = graph.transpose(graph.operand(x, dtype), order)
        if are_matrices:
            return name
        merged = [math.prod(size[label] for label in group) for group in groups]
        return graph.reshape(name, [*(size[label] for label in batch), *merged])

    factors = arranged(a, left, rows, depth), arranged(b, right, depth, columns)
    order = batch + rows + columns
    if bias and are_matrices and is_float(dtype) and len(out) == 2 and order == list(out):
        return graph.add("Gemm", *factors, bias)
    product = graph.add("MatMul", *factors)
    if not are_matrices:
        product = graph.reshape(product, [size[label] for label in order])
    product = graph.transpose(product, [order.index(label) for label in out])
    if bias:
        product = graph.add("Add", product, graph.operand(bias, dtype))
    return graph.cast(product, dtype, result.dtype)


@writes(DET)
def _determinant(graph: Graph, result: Form, a: Wire) -> str:
    return graph.add("Det", a) if a.shape[-1] != 0 else graph.full(result.shape, 1, a.dtype)


def _convolution_forms(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
) -> list[Form]:
    padded = tuple(size + sum(ends) for size, ends in zip(x.shape[2:], geometry.padding))
    windows = shapes.windowed(padded, weight.shape[2:], geometry.stride, geometry.dilation)
    return [Form((x.shape[0], weight.shape[0], *windows[: len(padded)]), x.dtype)]


def _settings(geometry: Geometry) -> dict[str, object]:
    return {"strides": geometry.stride, "dilations": geometry.dilation, "group": geometry.groups}


@writes(convolution.CONVOLUTION, _convolution_forms)
def _convolution(
    graph: Graph, result: Form, x: Wire, weight: Wire, bias: Wire | None, geometry: Geometry
) -> str:
    name, pads = x.name, movement.flat(geometry.padding)
    if not is_fixed(*pads):
        name, pads = movement.pad(graph, x, [(0, 0), (0, 0), *geometry.padding]), [0] * len(pads)
    operands = [weight] if bias is None else [weight, bias]
    return graph.add("Conv", name, *operands, pads=pads, **_settings(geometry))


def _transposed_forms(x: Tensor, weight: Tensor, shape: Shape, geometry: Geometry) -> list[Form]:
    return [Form(shape, x.dtype)]


@writes(convolution.CONVOLUTION_INPUT_BACKWARD, _transposed_forms)
def _transposed_convolution(
    graph: Graph, result: Form, x: Wire, weight: Wire, shape: Shape, geometry: Geometry
) -> str:
    axes = zip(x.shape[2:], weight.shape[2:], geometry.stride, geometry.dilation)
    whole = [(length - 1) * step + gap * (k - 1) + 1 for length, k, step, gap in axes]
    extras = [n + sum(ends) - own for n, ends, own in zip(shape[2:], geometry.padding, whole)]
    pads, settings = movement.flat(geometry.padding), _settings(geometry)
    if is_fixed(*pads, *extras):
        return graph.add("ConvTranspose", x, weight, pads=pads, output_padding=extras, **settings)
    spread = Wire(graph.add("ConvTranspose", x, weight, **settings), (*shape[:2], *whole), x.dtype)
    longer = movement.pad(graph, spread, [(0, extra) for extra in (0, 0, *extras)])
    befores = [0, 0, *(before for before, _ in geometry.padding)]
    region = [Span(before, before + size, 1) for before, size in zip(befores, shape)]
    sizes = (*shape[:2], *(size + extra for size, extra in zip(whole, extras)))
    return movement.sliced(graph, longer, sizes, region)
