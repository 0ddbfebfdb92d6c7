"""Plans a scan: one plan for the body, and the place of each of its arrays in every step."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..tensor import Tensor
from ..tensor.composites.scan import SCAN, Body
from ..tensor.dtypes import resolve
from . import strides as layout
from .graph import Graph, Node, RuntimeFloat
from .plan import Plan


class Moving(NamedTuple):
    """One of the body's arrays. In the first step it is `first`, if that is given."""

    node: Node
    stride: int = 0  # in elements, from one step to the next
    is_pair: bool = False  # it has two places, which take turns
    first: Node | None = None  # only a carry has one. It is then what the step before made


class Loop(NamedTuple):
    plan: Plan
    arrays: list[Moving]  # in the order in which the plan numbers them
    length: int
    reverse: bool

    def addresses(self, address: Callable[[Node], int]) -> Iterator[list[int]]:
        """For each step, where the body's arrays lie."""
        starts = [address(x.node) for x in self.arrays]
        for step in range(self.length):
            places = []
            for (node, stride, is_pair, first), start in zip(self.arrays, starts):
                made = step if first is None else step - 1
                row = made % 2 if is_pair else self.length - 1 - made if self.reverse else made
                moved = start + row * stride * node.dtype.itemsize
                places.append(address(first) if first and made < 0 else moved)
            yield places


def lower(graph: Graph, *inputs: Any, body: Body, reverse: bool) -> tuple[Node, ...]:
    carries, sequences, constants = body.split(inputs)
    carries, sequences = list(map(graph.contiguous, carries)), list(map(graph.stored, sequences))
    inner, length = graph.blank(), sequences[0].shape[0]
    inner.outer = graph

    def function() -> list[Tensor]:
        given: list[Any] = [inner.input(x.shape, x.dtype, x.strides) for x in carries]
        given += [inner.input(x.shape[1:], x.dtype, x.strides[1:]) for x in sequences]
        given += [_constant(inner, x) for x in constants]
        return [inner.tensor(inner.contiguous(y._value)) for y in body(*given)]

    plan = Plan(inner, function, ())
    fixed = [inner.invariants[x] for x in plan.inputs[len(carries) + len(sequences) :]]
    fixed += [graph.from_numpy(x.attrs["array"], x.dtype)._value for x in plan.constants]
    call = graph.call(
        SCAN, [*carries, *sequences, *fixed], {}, (plan.arena_bytes,), resolve("uint8")
    )
    stacked, results = {y.base for y in plan.outputs[body.carries :]}, {}
    for base in plan.results:
        rows = graph.add_result(call, (length if base in stacked else 2, base.size), base.dtype)
        results[base] = Moving(rows, base.size, base not in stacked)
    arrays = [results[y.base]._replace(first=x) for x, y in zip(carries, plan.outputs)]
    arrays += [Moving(x, x.strides[0]) for x in sequences]
    arrays += map(Moving, fixed)
    arrays.insert(len(plan.inputs), Moving(call))  # for the floats, of which the body has none
    call.attrs["loop"] = Loop(plan, [*arrays, *results.values(), Moving(call)], length, reverse)
    outputs = []
    for at, y in enumerate(plan.outputs):
        rows, size, is_pair, _ = results[y.base]
        if at < body.carries:
            last = (length - 1) % 2 if is_pair else 0 if reverse else length - 1
            outputs.append(graph.view(rows, y.shape, y.strides, last * size))
        else:
            outputs.append(graph.view(rows, (length, *y.shape), layout.dense((length, *y.shape))))
    return tuple(outputs)


def _constant(inner: Graph, x: Any) -> Any:
    if type(x) is RuntimeFloat:
        return RuntimeFloat(inner.invariant(x.node))
    return inner.tensor(inner.invariant(x)) if type(x) is Node else x
