"""One element-wise expression over many tensors: the form of an update rule and of a norm."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..tensor import Tensor
from ..tensor.dtypes import FLOAT32, FLOAT64, DType
from ..tensor.shapes import Shape
from . import strides
from .expression import ADJACENT, FIXED, Expression, Instruction, Kernel, Operand
from .graph import Graph, Node
from .writer import constant_words


class Traced(NamedTuple):
    """A kernel with one loop axis. It loads all it needs of an element before it stores any.

    Its operands are `tensors` tensors, the float64 scalars, and, if the axis is reduced, the
    float64 sum. It holds no shape, so tensors with equal traces can share a launch.
    """

    kernel: Kernel
    constants: tuple[int, ...]  # as 64-bit words
    tensors: int


def trace(
    function: Callable[..., Any], dtypes: Sequence[DType], scalars: int, shape: Shape = (2,)
) -> Traced:
    """Trace `function(tensors, scalars)` on one row of tensors of `shape`.

    It returns either {position in the row: value to write there} or one tensor to sum.
    """
    graph = Graph(FLOAT64 if FLOAT64 in dtypes else FLOAT32)
    tensors = [graph.input(shape, dtype, strides.dense(shape)) for dtype in dtypes]
    numbers = [graph.input((), FLOAT64, ()) for _ in range(scalars)]
    result = function(tensors, numbers)
    is_sum = isinstance(result, Tensor)
    written = {len(tensors) + scalars: result.astype(FLOAT64)} if is_sum else result

    expression = Expression([tensor._value for tensor in tensors + numbers])
    needed: set[Node] = {tensor._value for tensor in written.values()}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.inputs)
    for node in graph.nodes:
        if node in needed and node.kind == "map":
            expression.compute(node)
        elif node in needed and node.kind != "input" and node.base.kind != "number":
            raise TypeError(
                f"{node.op or node.kind} is not an element-wise op that can be fused; "
                "implement SimpleOptimizer.step for a rule that needs it, and draw noise with "
                "Tensor.random"
            )
    stores = [(expression.position(value._value), at) for at, value in written.items()]
    operands = [Operand(dtype.name, (ADJACENT,)) for dtype in dtypes]
    operands += [Operand("float64", (FIXED,))] * (scalars + is_sum)
    instructions = expression.instructions
    if is_sum:
        instructions.append(Instruction("sum", "float64", (stores[0][0],)))
        stores = [(len(instructions) - 1, stores[0][1])]
    kernel = Kernel(tuple(instructions), tuple(operands), tuple(stores), (is_sum,))
    return Traced(kernel, tuple(constant_words(expression.constants)), len(dtypes))
