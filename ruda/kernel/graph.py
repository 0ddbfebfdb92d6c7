"""A backend that computes nothing: it turns ops into a graph of values with memory layouts.

An op goes to the target's table of kernels first. Composites without one are decomposed, views
become strides, and repeated work is shared.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from ..tensor import Backend, Op, Tensor, dispatch, dtypes, ops, shapes
from ..tensor.dispatch import map_results
from ..tensor.dtypes import BOOL, FLOAT64, INT64, DType
from ..tensor.library import LibraryOp
from ..tensor.protocol import Array
from ..tensor.shapes import Region, Shape
from ..tensor.tensor import make
from ..tensor.tracing import CaptureError, Placeholder
from . import stages
from . import strides as layout

FRAMED_FROM = 2**16  # elements, from which padding clears only its margins


@dataclass(eq=False, slots=True)
class Node:
    """One value. `kind` is one of:

    input, constant: an array from outside      number: the Python number `attrs["value"]`
    index: its own offset, in no memory         buffer: memory that other nodes write into
    view: strides into `base`                   map, reduce: fused into kernels
    call: an op that the target runs whole
    """

    kind: str
    shape: Shape
    dtype: DType
    strides: Shape
    op: Any = None
    inputs: tuple[Node, ...] = ()
    attrs: dict[str, Any] = field(default_factory=dict)
    owner: Node | None = None  # whose memory it lies in, if not its own
    offset: int = 0
    more_results: tuple[Node, ...] = ()  # the buffers that a call fills besides its own
    # The (shape, axes) of the reduction that it is a result of.
    reduces: tuple[Shape, Shape] | None = None

    @property
    def base(self) -> Node:
        return self.owner or self

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class RuntimeFloat(Placeholder):
    """A float argument of a plan."""

    node: Node


def is_fusable(op: Op, inputs: Sequence[Any]) -> bool:
    """Whether the emitters know this element-wise op. The rest have no cheap exact form."""
    if op in (ops.LEFT_SHIFT, ops.RIGHT_SHIFT):
        return type(inputs[1]) is int and 0 <= inputs[1] < inputs[0].dtype.itemsize * 8
    if op is ops.POWER:
        return all(dtypes.is_float(x.dtype) for x in inputs if type(x) is Tensor)
    return op not in (ops.FLOOR_DIVIDE, ops.REMAINDER)


# Takes the graph and an op's inputs and attributes, with a node for each tensor. Returns the
# result's node, a tuple of them, or None to decline.
Lowering = Callable[..., Any]


class KernelTable(dict[Op, Lowering]):
    """A target's own kernels, by op. Use `@table.of(op)` to add one."""

    def __init__(self) -> None:
        self.takes_half: set[Op] = set()

    def of(self, op: Op, takes_half: bool = False) -> Callable[[Lowering], Lowering]:
        """A kernel never gets an empty tensor, and gets half precision only if it `takes_half`."""

        def add(lowering: Lowering) -> Lowering:
            self[op] = lowering
            if takes_half:
                self.takes_half.add(op)
            return lowering

        return add


class Graph(Backend):
    """Collects nodes in order. A target subclasses it, with a table of `kernels` of its own."""

    kernels = KernelTable()
    alignment = 64  # of the temporaries in a plan's arena, in bytes
    _is_symbolic = True

    def __init__(self, float_dtype: DType) -> None:
        self.float_dtype = float_dtype
        self.nodes: list[Node] = []
        self._known: dict[Hashable, Any] = {}
        self.floats = self.add(Node("input", (0,), FLOAT64, (1,)))  # all float arguments
        # For the body of a loop: the graph around it, and its nodes for the constant inputs.
        self.outer: Graph | None = None
        self.invariants: dict[Node, Node] = {}

    @property
    def key(self) -> Hashable:
        return id(self)

    def __repr__(self) -> str:
        return "the plan of a fused function"

    def from_numpy(self, array: Array, dtype: DType) -> Tensor:
        attrs, strides = {"array": np.array(array, dtype, order="C")}, layout.dense(array.shape)
        return self.tensor(self.add(Node("constant", array.shape, dtype, strides, attrs=attrs)))

    def to_numpy(self, tensor: Tensor) -> Array:
        raise CaptureError("a fused function cannot read a tensor's values; choose with where()")

    def blank(self) -> Self:
        """An empty graph for the same target."""
        return type(self)(self.float_dtype)

    def add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def tensor(self, node: Node) -> Tensor:
        return make(self, node, node.shape, node.dtype)

    def input(self, shape: Shape, dtype: DType, strides: Shape) -> Tensor:
        return self.tensor(self.add(Node("input", shape, dtype, layout.normal(shape, strides))))

    def invariant(self, x: Node) -> Node:
        """A node of the outer graph as an input of this one."""
        assert self.outer is not None
        x = self.outer.stored(x)
        node = self.add(Node("input", x.shape, x.dtype, x.strides))
        self.invariants[node] = x
        return node

    def hoisted(self, x: Node, build: Callable[[Graph, Node], Node]) -> Node | None:
        """What `build` makes of `x` once, before the loop, or None if `x` changes in it."""
        if self.outer is None or x.base not in self.invariants:
            return None
        outside = self.outer.view(self.invariants[x.base], x.shape, x.strides, x.offset)
        return self.invariant(build(self.outer, outside))

    def runtime_float(self) -> RuntimeFloat:
        self.floats.shape = (self.floats.size + 1,)
        return RuntimeFloat(self.view(self.floats, (), (), self.floats.size - 1))

    def apply(self, op: Op, *inputs: Any, **attrs: Any) -> Any:
        values = [value._value if type(value) is Tensor else value for value in inputs]
        key = (op, *[repr(x) if type(x) is float else x for x in values], *attrs.items())
        if key not in (known := self._known):
            self._known = known if op.shares_work else {}
            try:
                known[key] = (
                    self._from_table(op, inputs, values, attrs)
                    or map_results(_node_of, dispatch.decomposed(self, op, inputs, attrs))
                    or self._lower(op, inputs, values, attrs)
                )
            finally:
                self._known = known
        return map_results(self.tensor, known[key])

    def _from_table(self, op: Op, inputs: Sequence[Any], values: list[Any], attrs: Any) -> Any:
        if isinstance(op, LibraryOp):
            return self._library_call(op, values, attrs)
        if op not in self.kernels or any(type(x) is Node and not x.size for x in values):
            return None
        if op not in self.kernels.takes_half and dispatch.needs_widening(op, inputs):
            return None
        return self.kernels[op](self, *values, **attrs)

    def _library_call(self, op: LibraryOp, inputs: list[Node], attrs: Any) -> Any:
        first, *more = op.forms(*inputs, **attrs)
        stored = [self.contiguous(x) if x.size else x for x in inputs]
        call = self.fallback(op, stored, {"library": attrs}, *first)
        return (call, *(self.add_result(call, *form) for form in more)) if more else call

    def fuses(self, op: Op, inputs: Sequence[Any]) -> bool:
        """Whether the target's emitter knows this element-wise op."""
        return is_fusable(op, inputs)

    def _lower(self, op: Op, inputs: Sequence[Any], xs: list[Any], attrs: Any) -> Node:
        """A primitive, in the way that all targets share."""
        assert op.infer is not None
        shape, dtype = op.infer(*inputs, **attrs)
        if 0 in shape:
            return self.buffer(shape, dtype)
        if op.kind == "elementwise":
            common = [x.dtype for x in xs if type(x) is Node][-1]
            nodes = [self._operand(x, common) for x in xs]
            if self.fuses(op, inputs):
                return self.map(op, nodes, shape, dtype)
            return self.fallback(op, nodes, {}, shape, dtype)
        if op is ops.ARANGE:
            return self.add(Node("index", shape, INT64, layout.dense(shape)))
        if op is ops.FULL:
            return self.filled(xs[0], shape, dtype)
        if op is ops.ASSEMBLE:
            return self.assemble(xs, attrs["regions"], shape)
        if any(x is not None and x.size == 0 for x in xs):
            # Sums of nothing: every op that can get here starts from zero, or from its bias.
            bias = xs[2] if op is ops.CONTRACT else None
            return self.filled(0, shape, dtype) if bias is None else self.repeated(bias, shape)
        if op.kind == "view":
            return self._view_op(op, xs[0], attrs, shape)
        if op.kind == "reduction":
            return self.reduce(op, xs[0], attrs["axes"])
        if op is ops.FOLD:
            return self._fold(xs[0], **attrs)
        return self.fallback(op, [x for x in xs if x is not None], attrs, shape, dtype)

    def _operand(self, value: Any, dtype: DType) -> Node:
        if type(value) is Node:
            return value
        if type(value) is RuntimeFloat:
            return self.map(ops.CAST, [value.node], (), dtype)
        key = ("number", repr(value), dtype)
        if key not in self._known:
            self._known[key] = self.add(Node("number", (), dtype, (), attrs={"value": value}))
        number: Node = self._known[key]
        return number

    # Building blocks, also for targets

    def call(self, op: Op, inputs: Sequence[Node], attrs: Any, shape: Shape, dtype: DType) -> Node:
        """An op that the target runs whole. `attrs` tell its runner how."""
        stored = tuple(self.stored(node) for node in inputs)
        return self.add(Node("call", shape, dtype, layout.dense(shape), op, stored, attrs))

    def add_result(self, call: Node, shape: Shape, dtype: DType) -> Node:
        """One more result of `call`, in C order."""
        call.more_results += (self.buffer(shape, dtype),)
        return self._written(call.more_results[-1], [call])

    def fallback(
        self, op: Op, inputs: Sequence[Node], attrs: Any, shape: Shape, dtype: DType
    ) -> Node:
        """A call of NumPy. It can view only memory without gaps, which an argument may have."""
        inputs = [self.copy(x) if x.owner and x.base.kind == "input" else x for x in inputs]
        return self.call(op, inputs, attrs, shape, dtype)

    def buffer(self, shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> Node:
        return self.add(Node("buffer", shape, dtype, layout.dense(shape, order)))

    def view(self, x: Node, shape: Shape, strides: Sequence[int], offset: int = 0) -> Node:
        node = Node("view", shape, x.dtype, layout.normal(shape, strides), inputs=(x,))
        node.owner, node.offset = x.base, x.offset + offset
        return self.add(node)

    def repeated(self, x: Node, shape: Shape) -> Node:
        return self.view(x, shape, layout.spread(x.strides, len(shape)))

    def filled(self, value: Any, shape: Shape, dtype: DType) -> Node:
        scalar = self._operand(
            dispatch.number("full", value, dtype) if value == 0 else value, dtype
        )
        return self.repeated(scalar, shape) if shape else scalar

    def map(self, op: Op, inputs: Sequence[Node], shape: Shape, dtype: DType) -> Node:
        """An element-wise op, laid out like its largest input."""
        in_memory = [x for x in inputs if x.base.kind != "index"] or inputs
        largest = max(in_memory, key=lambda x: (_elements_in_memory(x), x.dtype != BOOL))
        order = layout.order_of(layout.spread(largest.strides, len(shape)))
        node = Node("map", shape, dtype, layout.dense(shape, order), op, tuple(inputs))
        node.reduces = next((x.reduces for x in inputs if x.reduces and x.shape == shape), None)
        return self.add(node)

    def copy(self, x: Node, order: Sequence[int] | None = None) -> Node:
        """`x` in gapless memory of its own, in C order unless `order` is given."""
        return self.add(Node("map", x.shape, x.dtype, layout.dense(x.shape, order), ops.CAST, (x,)))

    def stored(self, x: Node) -> Node:
        """`x` where a kernel that is not fused can read it."""
        return self.copy(x) if x.base.kind in ("number", "index") else x

    def contiguous(self, x: Node) -> Node:
        return self.stored(x) if x.strides == layout.dense(x.shape) else self.copy(x)

    def reduce(self, op: Op, x: Node, axes: Shape, accumulator: DType | None = None) -> Node:
        """A reduction, in stages where one kernel would miss the cache or use one core. With an
        `accumulator`, the first stage of a sum adds in that dtype."""
        order = [axis for axis in layout.order_of(x.strides) if x.shape[axis] > 1]
        if not any(axis in axes for axis in order):
            return x
        stage = self.first_stage(x.shape, order, axes)
        strides = layout.dense(stage.shape, layout.order_of(x.strides))
        node = self.add(Node("reduce", stage.shape, x.dtype, strides, op, (x,)))
        node.attrs["is_streamed"], node.attrs["is_ragged"] = stage.is_streamed, stage.is_ragged
        node.attrs["accumulator"] = None if accumulator is None else accumulator.name
        now = tuple(axis for axis in sorted(order) if stage.shape[axis] == 1)
        if stage.shape == shapes.reduced(x.shape, now) and not stage.is_streamed:
            node.reduces = (x.shape, now)
        return self.reduce(op, node, axes)

    def first_stage(self, shape: Shape, order: list[int], axes: Shape) -> stages.Stage:
        return stages.in_runs(shape, order, axes)

    def _view_op(self, op: Op, x: Node, attrs: Any, shape: Shape) -> Node:
        if op is ops.BROADCAST:
            return self.repeated(x, shape)
        if op is ops.SLICE:
            return self._region(x, attrs["region"])
        if op is ops.TRANSPOSE:
            return self.view(x, shape, [x.strides[axis] for axis in attrs["axes"]])
        if op is ops.WINDOWS:
            return self._windows(x, **attrs)
        strides = layout.reshaped(x.shape, x.strides, shape)
        if strides is None:
            return self.view(self.copy(x), shape, layout.dense(shape))
        return self.view(x, shape, strides)

    def _region(self, x: Node, region: Region) -> Node:
        strides = [stride * positions.step for stride, positions in zip(x.strides, region)]
        offset = sum(stride * positions.start for stride, positions in zip(x.strides, region))
        return self.view(x, shapes.lengths(region), strides, offset)

    def _windows(self, x: Node, size: Shape, stride: Shape, dilation: Shape) -> Node:
        lead, space = x.strides[: -len(size)], x.strides[-len(size) :]
        strides = [*lead, *(a * b for a, b in zip(space * 2, stride + dilation))]
        return self.view(x, shapes.windowed(x.shape, size, stride, dilation), strides)

    def _write(self, target: Node, op: Op, *inputs: Node) -> Node:
        """A map whose result lands in the view `target`."""
        node = Node("map", target.shape, target.dtype, target.strides, op, inputs)
        node.owner, node.offset = target.base, target.offset
        return self.add(node)

    def _written(self, buffer: Node, writes: Sequence[Node]) -> Node:
        node = self.view(buffer, buffer.shape, buffer.strides)
        node.inputs = tuple(writes)
        return node

    def _clear(self, target: Node) -> Node:
        return self._write(target, ops.CAST, self.filled(0, (), target.dtype))

    def assemble(self, parts: list[Node], regions: Sequence[Region], shape: Shape) -> Node:
        buffer = self.buffer(shape, parts[0].dtype, layout.order_of(parts[0].strides))
        writes = []
        if sum(part.size for part in parts) < buffer.size:
            is_framed = len(parts) == 1 and all(x.step == 1 for x in regions[0])
            if is_framed and 2 * parts[0].size > buffer.size > FRAMED_FROM:
                writes = [self._clear(self._region(buffer, x)) for x in _frame(regions[0], shape)]
            else:
                writes = [self._clear(buffer)]
        for part, region in zip(parts, regions):
            if part.size:
                writes.append(self._write(self._region(buffer, region), ops.CAST, part))
        return self._written(buffer, writes)

    def add_in_place(self, total: Node, region: Region, part: Node) -> Node:
        """`total` with `part` added to a region. Nothing else may use the old `total`."""
        target = self._region(total, region)
        return self._written(total, [self._write(target, ops.ADD, target, part)])

    def _fold(self, x: Node, shape: Shape, size: Shape, stride: Shape, dilation: Shape) -> Node:
        buffer = self.buffer(shape, x.dtype, layout.order_of(x.strides[: len(shape)]))
        if all(gap * (k - 1) < step for k, step, gap in zip(size, stride, dilation)):
            writes = [self._clear(buffer)] if x.size < buffer.size else []
            writes.append(self._write(self._windows(buffer, size, stride, dilation), ops.CAST, x))
            return self._written(buffer, writes)
        # Windows overlap, so add one place of every window at a time.
        total, outer = self._written(buffer, [self._clear(buffer)]), x.shape[: len(shape)]
        for at in itertools.product(*map(range, size)):
            region = shapes.window_region(shape, at, outer[-len(size) :], stride, dilation)
            offset = sum(k * step for k, step in zip(at, x.strides[len(shape) :]))
            part = self.view(x, outer, x.strides[: len(shape)], offset)
            total = self.add_in_place(total, region, part)
        return total


def _frame(inside: Region, shape: Shape) -> Iterator[Region]:
    """The slabs around a box."""
    for axis, (positions, size) in enumerate(zip(inside, shape)):
        for start, stop in ((0, positions.start), (positions.stop, size)):
            if start < stop:
                yield shapes.region_along(shape, axis, shapes.span(start, stop))


def _elements_in_memory(x: Node) -> int:
    return math.prod(size for size, stride in zip(x.shape, x.strides) if stride)


def _node_of(tensor: Tensor | None) -> Node | None:
    return None if tensor is None else tensor._value
