"""Plans the expansion of a quantized matrix, and the products that do without it."""

from ...tensor import ops
from ...tensor.composites.quantized import DEQUANTIZE, QUANTIZED_PRODUCT
from ...tensor.functions import zero_padded
from ...tensor.sizes import for_any_size
from ..graph import Graph, Node
from .contraction import READING, worth_sharing
from .machine import lanes
from .program import Native, import_kernel

FEW_ROWS = 32  # for more, it pays to expand the matrix and use the tiled product
_TASK_SIZE = 2**16  # elements of the matrix


def dequantize(graph: Graph, codes: Node, scales: Node, offsets: Node, bits: int) -> Node:
    rows, groups, run = codes.shape
    shape = rows, groups * run * 8 // bits
    tasks = -(-rows // _block(shape[1]))
    source = import_kernel("quantized", f"dequantize({_form(scales, bits, run)})")
    native = Native(source, [rows * groups, run, tasks], tasks, worth_sharing(codes.size * READING))
    inputs = [graph.contiguous(x) for x in (codes, scales, offsets)]
    return graph.call(DEQUANTIZE, inputs, {"native": native, "bits": bits}, shape, scales.dtype)


def product(
    graph: Graph, a: Node, b: Node, bias: Node | None, labels: tuple[str, str, str]
) -> Node | None:
    """A `contract` of a few rows with the rows of a matrix that `dequantize` gives. It reads the
    codes, so the matrix is not made unless something else needs it."""
    (left, right, out), matrix = labels, b.base
    if matrix.op is not DEQUANTIZE or b.offset or not left or left[:-1] != out[:-1]:
        return None
    strides, depth = dict(zip(right, b.strides)), matrix.shape[1]
    if len(left) != len(out) or strides != {left[-1]: 1, out[-1]: depth}:
        return None
    if (m := a.size // a.shape[-1]) > FEW_ROWS:
        return None
    (_, groups, run), n = matrix.inputs[0].shape, b.shape[right.index(out[-1])]
    padded = zero_padded(
        graph.tensor(a)._reshape((m, a.shape[-1])), [(0, 0), (0, depth - a.shape[-1])]
    )
    height, block = 1 if m == 1 else 2 if m == 2 else 4, _block(depth)
    source = import_kernel(
        "quantized", f"few_rows({_form(a, matrix.attrs['bits'], run)}, {height})"
    )
    is_shared = worth_sharing(n * depth * max(m, READING))
    attrs = {"native": Native(source, [m, n, groups, run, block], -(-n // block), is_shared)}
    inputs, shape = [graph.contiguous(padded._value), *matrix.inputs], (*a.shape[:-1], n)
    y = graph.call(QUANTIZED_PRODUCT, inputs, attrs, shape, a.dtype)
    return y if bias is None else graph.map(ops.ADD, [y, bias], shape, a.dtype)


def _form(like: Node, bits: int, run: int) -> str:
    return f"{like.dtype.name!r}, {bits}, {bool(run % lanes())}"


@for_any_size
def _block(depth: int) -> int:
    """The rows of one task. Their results fill whole cache lines."""
    return max(_TASK_SIZE // depth // 16, 1) * 16
