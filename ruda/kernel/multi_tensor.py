"""One element-wise expression over many tensors: the form of an update rule and of a norm."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..tensor import Op, Tensor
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

    With a `block`, the elements are taken so many at a time. The kernel then has a first axis that
    counts the blocks, and reduces the second.
    """

    kernel: Kernel
    constants: tuple[int, ...]  # as 64-bit words
    tensors: int
    block: int = 0

    def piece(self, about: int) -> int:
        """A length for the pieces of a row, which cuts no block."""
        return max(about // self.block, 1) * self.block if self.block else about


class PerBlock(NamedTuple):
    """In place of a dtype: a tensor with one element for each block. The function sees a scalar."""

    dtype: DType


def over_block(op: Op, x: Tensor) -> Tensor:
    """The `MAX` or `MIN` of each block, in a function that is traced with one. It may skip NaN."""
    graph: Any = x.backend
    node = graph.add(Node("block", (), x.dtype, (), op, (x._value,)))
    result: Tensor = graph.tensor(node)
    return result


def trace(
    function: Callable[..., Any],
    row: Sequence[DType | PerBlock],
    scalars: int,
    shape: Shape = (2,),
    block: int = 0,
) -> Traced:
    """Trace `function(tensors, scalars)` on one row of tensors of `shape`.

    It returns either {position in the row: value to write there} or one tensor to sum.
    """
    forms = [((), x.dtype) if isinstance(x, PerBlock) else (shape, x) for x in row]
    graph = Graph(FLOAT64 if any(dtype == FLOAT64 for _, dtype in forms) else FLOAT32)
    tensors = [graph.input(own, dtype, strides.dense(own)) for own, dtype in forms]
    numbers = [graph.input((), FLOAT64, ()) for _ in range(scalars)]
    result = function(tensors, numbers)
    is_sum = isinstance(result, Tensor)
    written = {len(tensors) + scalars: result.astype(FLOAT64)} if is_sum else result

    expression = Expression([tensor._value for tensor in tensors + numbers])
    needed = sources(graph, written.values())
    for node in graph.nodes:
        if node in needed and node.kind in ("map", "block"):
            expression.compute(node)
        elif node in needed and node.kind != "input" and node.base.kind != "number":
            raise TypeError(
                f"{node.op or node.kind} is not an element-wise op that can be fused; "
                "implement SimpleOptimizer.step for a rule that needs it, and draw noise with "
                "Tensor.random"
            )
    stores = [(expression.position(value._value), at) for at, value in written.items()]
    outer = (FIXED,) if block else ()
    operands = [
        Operand(dtype.name, (ADJACENT, FIXED) if isinstance(x, PerBlock) else (*outer, ADJACENT))
        for x, (_, dtype) in zip(row, forms)
    ]
    operands += [Operand("float64", (*outer, FIXED))] * (scalars + is_sum)
    instructions = expression.instructions
    if is_sum:
        instructions.append(Instruction("sum", "float64", (stores[0][0],)))
        stores = [(len(instructions) - 1, stores[0][1])]
    reduced = (False, True) if block else (is_sum,)
    kernel = Kernel(tuple(instructions), tuple(operands), tuple(stores), reduced)
    return Traced(kernel, tuple(constant_words(expression.constants)), len(row), block)


def sources(graph: Graph, results: Iterable[Tensor]) -> set[Node]:
    """The nodes of the results, and all that they are computed from."""
    needed: set[Node] = {tensor._value for tensor in results}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.inputs)
    return needed
