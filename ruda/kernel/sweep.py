"""One element-wise expression over many tensors: the form of an update rule and of a norm."""

from collections.abc import Callable, Sequence
from typing import Any

from ..tensor import Tensor
from ..tensor.dtypes import FLOAT32, FLOAT64, DType
from .expression import ADJACENT, FIXED, Expression, Instruction, Kernel, Operand
from .graph import Graph, Node


def trace_sweep(
    function: Callable[..., Any], dtypes: Sequence[DType], scalars: int
) -> tuple[Kernel, list[float]]:
    """The kernel of `function(tensors, scalars)`, and its constants.

    The kernel has one loop axis. Its operands are the tensors, the float64 scalars, and, if the
    axis is reduced, the float64 sum. It loads all it needs of an element before it stores any.
    """
    graph = Graph(FLOAT64 if FLOAT64 in dtypes else FLOAT32)
    tensors = [graph.input((2,), dtype, (1,)) for dtype in dtypes]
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
                "implement SimpleOptimizer.step for a rule that needs it"
            )
    stores = [(expression.position(value._value), at) for at, value in written.items()]
    operands = [Operand(dtype.name, (ADJACENT,)) for dtype in dtypes]
    operands += [Operand("float64", (FIXED,))] * (scalars + is_sum)
    instructions = expression.instructions
    if is_sum:
        instructions.append(Instruction("sum", "float64", (stores[0][0],)))
        stores = [(len(instructions) - 1, stores[0][1])]
    kernel = Kernel(tuple(instructions), tuple(operands), tuple(stores), (is_sum,))
    return kernel, expression.constants
