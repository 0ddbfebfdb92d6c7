"""The expression that a kernel computes. The CPU and CUDA emitters both start from this.

It holds no sizes, addresses or float constants, so one compiled kernel serves every shape.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ..tensor import dtypes
from .graph import Node

REDUCTIONS = {"sum": "add", "max": "maximum", "min": "minimum"}
# How an operand moves along a loop axis.
FIXED, ADJACENT, STRIDED = 0, 1, 2


class Instruction(NamedTuple):
    """`op` is the name of a primitive, applied to earlier instructions, or one of:

    load: operand number `value`            index: the offset of operand number `value`
    literal: the number `value`             constant: the launch's constant number `value`

    The `value` of a sum may name the dtype in which it adds.
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()
    value: Any = None


class Operand(NamedTuple):
    dtype: str
    moves: tuple[int, ...]  # FIXED, ADJACENT or STRIDED for each loop axis
    is_index: bool = False  # it has strides but no memory


class Kernel(NamedTuple):
    """A loop nest. The last axis is the innermost in memory; reduced axes stand before it.

    A reduction runs over all reduced axes, and later instructions may use its result.
    """

    instructions: tuple[Instruction, ...]
    operands: tuple[Operand, ...]
    stores: tuple[tuple[int, int], ...]  # (instruction, operand)
    reduced: tuple[bool, ...]
    is_streamed: bool = False  # see `stages.Stage`
    ragged_axis: int | None = None  # the axis that counts runs, if the last may be shorter

    def varies(self) -> list[set[int]]:
        """For each instruction, the loop axes along which it changes."""
        result: list[set[int]] = []
        for op, _, args, value in self.instructions:
            axes = set().union(*(result[arg] for arg in args))
            if op in ("load", "index"):
                axes = {axis for axis, move in enumerate(self.operands[value].moves) if move}
            elif op in REDUCTIONS:  # computed once for each position of the other axes
                axes = {axis for axis, reduced in enumerate(self.reduced) if not reduced}
            result.append(axes)
        return result

    def stages(self) -> list[int]:
        """For each instruction, how many passes over the reduced axes must come before it."""
        result: list[int] = []
        for op, _, args, _ in self.instructions:
            result.append(max((result[arg] for arg in args), default=0) + (op in REDUCTIONS))
        return result

    def needed(self, roots: Sequence[int], known: Collection[int]) -> list[int]:
        """The instructions, in order, that compute `roots` from those that are `known`."""
        wanted = set(roots)
        for at in reversed(range(len(self.instructions))):
            if at in wanted and at not in known:
                wanted.update(self.instructions[at].args)
        return sorted(at for at in wanted if at not in known)


def neutral(instruction: Instruction) -> float:
    """The value that a reduction starts from."""
    dtype, is_max = dtypes.resolve(instruction.dtype), instruction.op == "max"
    if instruction.op == "sum":
        return 0
    if dtypes.is_float(dtype):
        return -math.inf if is_max else math.inf
    return dtypes.integer_range(dtype)[0 if is_max else -1]


def accumulator_dtype(instruction: Instruction) -> str:
    """The dtype that a reduction is carried out in."""
    if instruction.op != "sum":
        return instruction.dtype
    name: str = instruction.value or dtypes.accumulator(dtypes.resolve(instruction.dtype)).name
    return name


def piles_up(added: int, rows: int) -> bool:
    """Whether `add_rows` adds so many rows to so few that the CPU gives it a float64 table."""
    return added > 2**14 and added > 4 * rows


class Expression:
    """Turns graph nodes into instructions. What it is not given to compute, it loads."""

    def __init__(self, loaded: Sequence[Node] = ()) -> None:
        self.instructions: list[Instruction] = []
        self.operands: list[Node] = list(loaded)
        self.constants: list[float] = []
        self._positions: dict[Node, int] = {}

    def compute(self, node: Node) -> None:
        args = tuple(map(self.position, node.inputs))
        accumulator = node.attrs.get("accumulator")
        self._append(node, Instruction(node.op.name, node.dtype.name, args, accumulator))

    def position(self, node: Node) -> int:
        if node not in self._positions:
            op, value = self._source(node)
            self._append(node, Instruction(op, node.dtype.name, value=value))
        return self._positions[node]

    def _source(self, node: Node) -> tuple[str, Any]:
        if node.base.kind == "number":
            value = node.base.attrs["value"]
            # Other numbers stay out of the source, or each setting would compile a new kernel.
            if node.dtype.kind in "ub" or repr(value) in ("0", "1", "0.0", "1.0"):
                return "literal", value
            self.constants.append(value)
            return "constant", len(self.constants) - 1
        if node not in self.operands:
            self.operands.append(node)
        return "index" if node.base.kind == "index" else "load", self.operands.index(node)

    def _append(self, node: Node, instruction: Instruction) -> None:
        self._positions[node] = len(self.instructions)
        self.instructions.append(instruction)
