"""The table of operators, and the walk that writes a program with it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...tensor import Op, Tensor
from ...tensor.dtypes import INT64, DType, is_float, working
from ..errors import refusal
from ..formulas import NotFixed
from ..graph import Graph, Wire
from ..program import Constant, Form, Program, Value

OPSET = 23  # the first with Attention and RMSNormalization

Writer = TypeVar("Writer", bound=Callable[..., str | list[str]])
Forms = Callable[..., Sequence[Form] | None]


class Operator(NamedTuple):
    """`write(graph, result, *inputs, **attrs)` adds nodes, and returns the name of the result.

    For a composite, `forms(*inputs, **attrs)` gives the forms of all its results in a trace, or
    None to have it decomposed. `write` computes only the first of them.
    """

    write: Callable[..., str | list[str]]
    forms: Forms


OPERATORS: dict[Op, Operator] = {}


def like_input(x: Tensor, *_: object, **__: object) -> list[Form]:
    return [Form(x.shape, x.dtype)]


def writes(op: Op, forms: Forms = like_input) -> Callable[[Writer], Writer]:
    def register(function: Writer) -> Writer:
        OPERATORS[op] = Operator(function, forms)
        return function

    return register


def arithmetic_dtype(dtype: DType) -> DType:
    """One that holds every value of `dtype`. Runtimes lack most operators for narrow dtypes."""
    if is_float(dtype) or dtype.itemsize == 8:
        return working(dtype)
    return INT64 if dtype == "uint32" else np.dtype("int32")


def check_exportable(program: Program) -> None:
    for step in program.steps:
        if step.op not in OPERATORS:
            raise refusal(
                f"the op {step.op.name} cannot be exported",
                "compute it before or after the exported module",
                step.line,
            )
        for _, value in step.attrs:
            if type(value) is Program:
                check_exportable(value)


def write(graph: Graph, program: Program, inputs: Sequence[Wire]) -> list[Wire]:
    """Add the program's steps to the graph, and return its outputs."""
    values = list(inputs)

    def resolved(x: Any) -> Any:
        if type(x) is Value:
            return values[x.number]
        return graph.constant(x) if type(x) is Constant else x

    for step in program.steps:
        operands, attrs = tuple(map(resolved, step.inputs)), dict(step.attrs)
        try:
            names = OPERATORS[step.op].write(graph, step.results[0], *operands, **attrs)
        except NotFixed:
            raise refusal(
                f"a setting of {step.op.name} depends on a dynamic axis, but is fixed in ONNX",
                "leave that axis out of dynamic_axes",
                step.line,
            ) from None
        for name, form in zip([names] if isinstance(names, str) else names, step.results):
            # A view that changes nothing is its input, and so hides no op from a later one.
            same = (x for x in operands if type(x) is Wire and x.name == name)
            values.append(next(same, Wire(name, *form, step.op, operands, attrs)))
            graph.note_shape(values[-1])
    return list(map(resolved, program.outputs))
