"""A loop as one op. Its inputs are the carries, the sequences, and what is the same in every step.

Its results are the last carries, and then each further output of the body, stacked on axis 0.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import dispatch, shapes
from ..dtypes import DType
from ..functions import stack
from ..observer import observe_op
from ..ops import Op, composite
from ..shapes import Shape
from ..tensor import Tensor

Form = tuple[Shape, DType]


class Value(NamedTuple):
    number: int


class Step(NamedTuple):
    """An op of the body. An input that is no `Value` is an integer, a bool or None."""

    results: tuple[Value, ...]
    op: Op
    inputs: tuple[Any, ...]
    attrs: tuple[tuple[str, Any], ...]


class Body(NamedTuple):
    inputs: tuple[Value, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Value, ...]
    forms: tuple[Form, ...]  # of the outputs
    carries: int
    sequences: int

    def __call__(self, *inputs: Any) -> list[Tensor]:
        values, backend = dict(zip(self.inputs, inputs)), inputs[self.carries].backend
        for results, op, operands, attrs in self.steps:
            given = [values[x] if type(x) is Value else x for x in operands]
            computed = observe_op(backend, op, given, dict(attrs))
            values.update(zip(results, dispatch.all_results(computed)))
        return [values[output] for output in self.outputs]

    def split(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        end = self.carries + self.sequences
        return inputs[: self.carries], inputs[self.carries : end], inputs[end:]


def _scan(*inputs: Any, body: Body, reverse: bool) -> tuple[Tensor, ...]:
    (carries, sequences, constants), rows, order = body.split(inputs), [], -1 if reverse else 1
    for at in range(len(sequences[0]))[::order]:
        regions = (shapes.region_along(x.shape, 0, range(at, at + 1)) for x in sequences)
        slices = [x._slice(region)._reshape(x.shape[1:]) for x, region in zip(sequences, regions)]
        outputs = body(*carries, *slices, *constants)
        carries = outputs[: body.carries]
        rows.append(outputs[body.carries :])
    return *carries, *map(stack, zip(*rows[::order]))


def result_forms(*inputs: Any, body: Body, reverse: bool) -> list[Form]:
    """Without the decomposition, whose time grows with the length."""
    length, stacked = inputs[body.carries].shape[0], body.forms[body.carries :]
    return [*body.forms[: body.carries], *(((length, *shape), dtype) for shape, dtype in stacked)]


def _detach(x: Tensor) -> Tensor:
    """As a step of a body that is yet to be differentiated."""
    return x.detach()


SCAN, DETACH = composite(_scan), composite(_detach, is_elementwise=True)
SCAN.widens = DETACH.widens = False  # the ops of a body do


def apply_scan(inputs: Sequence[Any], body: Body, reverse: bool) -> tuple[Tensor, ...]:
    return dispatch.all_results(dispatch.apply_all(SCAN, *inputs, body=body, reverse=reverse))
