"""A traced function as an ordered list of steps, with a place in memory for every value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..tensor.dtypes import DType
from ..tensor.shapes import Shape
from . import strides as layout
from .arena import place
from .fusion import Launch, fuse
from .graph import Graph, Node

PLAN_BYTES, NODE_BYTES, STEP_BYTES = 4096, 512, 2048  # of Python objects, as measured
# (shape, dtype, strides in bytes) for a tensor, `float` for a float, and otherwise the value.
Signature = Sequence[tuple[Shape, DType, Shape] | type[float] | Any]


class Plan:
    """A run needs these arrays, which `locate` numbers in this order: the tensor arguments, the
    float arguments as one array, the `constants`, one array for each of `results`, and an arena
    of `arena_bytes` for everything else. Results never lie in the arena.
    """

    def __init__(self, graph: Graph, function: Callable[..., Any], signature: Signature) -> None:
        arguments = [_argument(graph, entry) for entry in signature]
        outputs: list[Node] = [tensor._value for tensor in function(*arguments)]
        whole = {node: _whole(graph, node) for node in outputs}
        self.outputs = [whole[node] for node in outputs]
        self.output_forms = [x.shape for x in outputs], [x.dtype for x in outputs]
        self.steps = fuse(graph, self.outputs)
        touched = [[node.base for node in _touched(step)] for step in self.steps]
        used = dict.fromkeys(base for bases in touched for base in bases)
        self.inputs = [x for x in graph.nodes if x.kind == "input" and x is not graph.floats]
        self.constants = [base for base in used if base.kind == "constant"]
        bases = dict.fromkeys(node.base for node in self.outputs)
        self.results = {base: number for number, base in enumerate(bases)}
        own = [*self.inputs, graph.floats, *self.constants, *self.results]
        self._places = {base: (slot, 0) for slot, base in enumerate(own)}
        self.arena_bytes = self._share_arena(touched, len(own), graph.alignment)
        # About what the plan holds, with its runner. Only the constants depend on the shapes.
        self.nbytes = PLAN_BYTES + NODE_BYTES * len(graph.nodes) + STEP_BYTES * len(self.steps)
        self.nbytes += sum(node.attrs["array"].nbytes for node in self.constants)
        self.nbytes += sum(x.attrs["loop"].plan.nbytes for x in graph.nodes if "loop" in x.attrs)

    def locate(self, node: Node) -> tuple[int, int]:
        """The number of the array that holds `node`, and its offset there in bytes."""
        slot, start = self._places[node.base]
        return slot, start + node.offset * node.dtype.itemsize

    def _share_arena(self, touched: list[list[Node]], slot: int, alignment: int) -> int:
        """Give each temporary a gap that is free for as long as it lives."""
        own = [
            [x for x in bases if x not in self._places and x.kind != "index"] for bases in touched
        ]
        first_use = {base: step for step, bases in reversed([*enumerate(own)]) for base in bases}
        last_use = {base: step for step, bases in enumerate(own) for base in bases}
        if not last_use:
            return 0
        lives = tuple((first_use[base], step) for base, step in last_use.items())
        sizes = (base.size * base.dtype.itemsize for base in last_use)
        *starts, size = place(lives, alignment, *sizes)
        self._places |= {base: (slot, start) for base, start in zip(last_use, starts)}
        return size

    def __str__(self) -> str:
        lines = [f"{len(self.steps)} steps, {self.arena_bytes:,} bytes of shared buffers"]
        return "\n  ".join([*lines, *map(describe, self.steps)])


def describe(step: Launch | Node) -> str:
    if isinstance(step, Launch):
        sources = ("load", "index", "literal", "constant")
        names = [op for op, *_ in step.kernel.instructions if op not in sources]
        more = f" and {len(names) - 12} more" if len(names) > 12 else ""
        return f"fused {step.sizes}: {' '.join(names[:12])}{more}"
    if loop := step.attrs.get("loop"):
        return f"scan of {loop.length}: " + str(loop.plan).replace("\n", "\n  ")
    return f"{step.op.name} {' '.join(str(node.shape) for node in step.inputs[:2])} -> {step.shape}"


def _argument(graph: Graph, entry: Any) -> Any:
    if type(entry) is tuple:
        shape, dtype, strides = entry
        return graph.input(shape, dtype, tuple(stride // dtype.itemsize for stride in strides))
    return graph.runtime_float() if entry is float else entry


def _whole(graph: Graph, node: Node) -> Node:
    """`node` as all of a buffer that the plan itself fills."""
    order = layout.order_of(node.strides)
    is_computed = node.base.kind in ("map", "reduce", "call", "buffer")
    if (
        is_computed
        and node.size == node.base.size
        and node.strides == layout.dense(node.shape, order)
    ):
        return node
    return graph.copy(node, order) if node.size else graph.buffer(node.shape, node.dtype)


def _touched(step: Launch | Node) -> list[Node]:
    return step.operands if isinstance(step, Launch) else [*step.inputs, step, *step.more_results]
