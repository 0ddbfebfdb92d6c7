"""`Graph`: the nodes of an ONNX graph, as plain data while they are added."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..tensor import Op, Tensor
from ..tensor.dtypes import FLOAT64, INT64, DType
from ..tensor.protocol import Array
from ..tensor.shapes import Shape
from .constants import Constants
from .formulas import Column, Formula, NotFixed, Size, is_fixed
from .program import Constant

_ARITHMETIC = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div"}
_ARITHMETIC |= {"remainder": "Mod", "minimum": "Min", "maximum": "Max"}
_ARITHMETIC |= {"power": "Pow", "log": "Log"}


class Wire(NamedTuple):
    """A value of the graph, whose `shape` may have formulas in it. It knows the op that made it, so
    that several ops can become one operator."""

    name: str
    shape: Shape
    dtype: DType
    op: Op | None = None
    inputs: tuple[Any, ...] = ()
    attrs: dict[str, Any] = {}  # noqa: RUF012


Operand: TypeAlias = Wire | Formula | float


class Node(NamedTuple):
    """A `Graph` among the attrs is a body, and a dtype stands for ONNX's number for it."""

    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: dict[str, Any]


class Graph:
    """The names that it makes start with a slash, and so differ from the paths of weights."""

    def __init__(self, constants: Constants) -> None:
        self.nodes: list[Node] = []
        self.inputs: list[Wire] = []
        self.outputs: list[Wire] = []
        self.initializers: dict[str, Tensor | Array] = {}
        self._constants, self._numbers = constants, itertools.count()
        self._sizes: dict[tuple[bool, Column], str] = {}  # the formulas so far, each of shape [1]
        self._measurable: dict[Column, tuple[str, int]] = {}  # a value and its axis of each size

    def body(self) -> Graph:
        """A graph inside this one, which may use all that is here so far."""
        inner = Graph(self._constants)
        inner.initializers, inner._numbers = self.initializers, self._numbers
        inner._sizes, inner._measurable = self._sizes.copy(), self._measurable.copy()
        return inner

    def new_name(self, kind: str) -> str:
        return f"/{kind}_{next(self._numbers)}"

    def add_several(self, kind: str, count: int, *inputs: Wire | str, **attrs: Any) -> list[str]:
        """A node with `count` outputs."""
        for value in attrs.values():
            if not is_fixed(*(value if isinstance(value, tuple | list) else [value])):
                raise NotFixed
        outputs = [self.new_name(kind) for _ in range(count)]
        names = tuple(x if isinstance(x, str) else x.name for x in inputs)
        self.nodes.append(Node(kind, names, tuple(outputs), attrs))
        return outputs

    def add(self, kind: str, *inputs: Wire | str, **attrs: Any) -> str:
        return self.add_several(kind, 1, *inputs, **attrs)[0]

    def add_input(self, wire: Wire) -> Wire:
        self.inputs.append(wire)
        self.note_shape(wire)
        return wire

    def add_output(self, name: str, wire: Wire) -> None:
        self.nodes.append(Node("Identity", (wire.name,), (name,), {}))
        self.outputs.append(Wire(name, wire.shape, wire.dtype))

    def note_shape(self, wire: Wire) -> None:
        for axis, size in enumerate(wire.shape):
            if isinstance(size, Formula):
                self._measurable.setdefault(size.values, (wire.name, axis))

    def needed(self) -> tuple[list[Node], set[str]]:
        """The nodes that lead to the outputs, and the names that they read."""
        wanted, nodes = {x.name for x in self.outputs}, []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.outputs):
                nodes.append(node)
                wanted.update(node.inputs, *(body.needed()[1] for body in _bodies(node)))
        return nodes[::-1], wanted

    # Values

    def constant(self, constant: Constant) -> Wire:
        value = self.initializers[constant.name] = self._constants[constant]
        return Wire(constant.name, value.shape, value.dtype)

    def array(self, values: Any, dtype: DType = INT64) -> str:
        with np.errstate(over="ignore"):  # a number may be infinite in a narrow dtype
            return self.constant(self._constants.of_array(np.array(values, dtype))).name

    def cast(self, name: str, dtype: DType, to: DType) -> str:
        return name if dtype == to else self.add("Cast", name, to=to)

    def operand(self, x: Operand, dtype: DType) -> str:
        """A tensor or a number, in `dtype`."""
        if isinstance(x, Wire):
            return self.cast(x.name, x.dtype, dtype)
        if isinstance(x, Formula):
            scalar = self.add("Squeeze", self._formula(x))
            return self.cast(scalar, FLOAT64 if x.is_float else INT64, dtype)
        return self.array(x, dtype)

    def sizes(self, sizes: Sequence[Size]) -> str:
        """As a vector of int64."""
        if is_fixed(*sizes):
            return self.array(sizes)
        parts = [self._vector(size, INT64) for size in sizes]
        return parts[0] if len(parts) == 1 else self.add("Concat", *parts, axis=0)

    def _vector(self, x: Formula | float, dtype: DType) -> str:
        if not isinstance(x, Formula):
            return self.array([x], dtype)
        return self.cast(self._formula(x), FLOAT64 if x.is_float else INT64, dtype)

    def _formula(self, x: Formula) -> str:
        key = x.is_float, x.values
        if key not in self._sizes:
            self._sizes[key] = self._computed(x)
        return self._sizes[key]

    def _computed(self, x: Formula) -> str:
        if not x.function:
            name, axis = self._measurable[x.values]
            return self.add("Shape", name, start=axis, end=axis + 1)
        operands = [self._vector(each, FLOAT64 if x.is_float else INT64) for each in x.operands]
        if x.function == "floor_divide":
            return self.floor_divide(*operands)
        return self.add(_ARITHMETIC[x.function], *operands)

    # Common combinations of nodes

    def floor_divide(self, a: str, b: str) -> str:
        """Of integers, which `Div` rounds towards zero."""
        return self.add("Div", self.add("Sub", a, self.add("Mod", a, b)), b)

    def full(self, shape: Sequence[Size], value: Formula | float, dtype: DType) -> str:
        scalar = self.operand(value, dtype)
        return self.add("Expand", scalar, self.sizes(shape)) if shape else scalar

    def arange(self, start: Size, stop: Size, step: Size = 1) -> str:
        return self.add("Range", *(self.operand(end, INT64) for end in (start, stop, step)))

    def reshape(self, name: Wire | str, shape: Sequence[Size]) -> str:
        free = [size for size in shape if isinstance(size, Formula)]
        if len(free) == 1 and 0 not in shape:
            shape = [size if is_fixed(size) else -1 for size in shape]
        return self.add("Reshape", name, self.sizes(shape), allowzero=int(-1 not in shape))

    def transpose(self, name: str, order: Sequence[int]) -> str:
        return name if list(order) == sorted(order) else self.add("Transpose", name, perm=order)

    def unsqueeze(self, name: Wire | str, *axes: int) -> str:
        return self.add("Unsqueeze", name, self.array(axes))


def _bodies(node: Node) -> Iterator[Graph]:
    return (value for value in node.attrs.values() if isinstance(value, Graph))
