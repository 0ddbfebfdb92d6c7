"""Ops that become a `Scan`."""

from ...tensor import Tensor, shapes
from ...tensor.composites.reductions import CUMPROD
from ...tensor.composites.scan import SCAN
from ...tensor.dtypes import accumulator
from ..graph import Graph, Wire
from ..program import Form, Program
from .movement import flipped
from .table import like_input, write, writes


@writes(SCAN)
def _scan(
    graph: Graph,
    result: Form,
    *inputs: Wire,
    body: Program,
    reverse: bool,
    carries: int,
    sequences: int,
) -> list[str]:
    def in_order(name: str) -> str:
        """Not every runtime has the directions of `Scan`."""
        return flipped(graph, name, 0) if reverse else name

    inner, end = graph.body(), carries + sequences
    own = [inner.add_input(Wire(inner.new_name("step"), *form)) for form in body.inputs[:end]]
    for output in write(inner, body, [*own, *inputs[end:]]):
        inner.add_output(inner.new_name("step"), output)
    given = [x.name for x in inputs[:carries]] + [in_order(x.name) for x in inputs[carries:end]]
    names = graph.add_several(
        "Scan", len(body.outputs), *given, body=inner, num_scan_inputs=sequences
    )
    return [*names[:carries], *map(in_order, names[carries:])]


def _cumprod_forms(x: Tensor, axis: int) -> list[Form] | None:
    return like_input(x) if x.size else None


@writes(CUMPROD, _cumprod_forms)
def _cumprod(graph: Graph, result: Form, x: Wire, axis: int) -> str:
    """The decomposition has more steps for a longer axis."""
    inner, shape, dtype = graph.body(), shapes.without(x.shape, (axis,)), accumulator(x.dtype)
    factors = [inner.add_input(Wire(inner.new_name("step"), shape, dtype)) for _ in range(2)]
    product = Wire(inner.add("Mul", *factors), shape, dtype)
    for _ in range(2):  # as the carry and as the output
        inner.add_output(inner.new_name("step"), product)
    order = [axis, *(at for at in range(len(x.shape)) if at != axis)]
    given = graph.full(shape, 1, dtype), graph.transpose(graph.operand(x, dtype), order)
    _, products = graph.add_several("Scan", 2, *given, body=inner, num_scan_inputs=1)
    back = [order.index(at) for at in range(len(order))]
    return graph.cast(graph.transpose(products, back), dtype, x.dtype)
