"""`Program`: the ops that a module applies to its inputs, as plain data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..tensor import Op
from ..tensor.dtypes import DType
from ..tensor.shapes import Shape


class Form(NamedTuple):
    shape: Shape
    dtype: DType


@dataclass(frozen=True, slots=True)
class Value:
    """A program's inputs are numbered from 0, and then the results of its steps."""

    number: int


@dataclass(frozen=True, slots=True)
class Constant:
    """A weight, or another tensor that does not depend on the inputs."""

    name: str


class Span(NamedTuple):
    """A `range`, whose ends may become formulas."""

    start: int
    stop: int
    step: int


class Step(NamedTuple):
    """An input that is no `Value` or `Constant` is a number or None. The `body` among the attrs of
    a scan is a `Program`. `line` is the place in the module's source."""

    op: Op
    inputs: tuple[Any, ...]
    attrs: tuple[tuple[str, Any], ...]
    results: tuple[Form, ...]
    line: str


class Program(NamedTuple):
    inputs: tuple[Form, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Value | Constant, ...]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Through tuples only. A trace has thousands, and there are hundreds of traces, for which
    `trees.map_leaves` is too slow."""
    if not isinstance(value, tuple):
        return function(value)
    items = [map_leaves(function, x) if isinstance(x, tuple) else function(x) for x in value]
    return tuple.__new__(type(value), items)


def split(program: Program) -> tuple[Program, list[float]]:
    """The program's structure, which has `int` or `float` in place of each number, and those."""
    numbers: list[float] = []

    def taken_out(leaf: object) -> object:
        if type(leaf) is int or type(leaf) is float:
            numbers.append(leaf)
            return type(leaf)
        return leaf

    return map_leaves(taken_out, program), numbers


def first_difference(one: Program, other: Program) -> tuple[Step, Step] | None:
    """Of two structures. None if one only has more steps, or other outputs."""
    return next(((a, b) for a, b in zip(one.steps, other.steps) if a != b), None)
