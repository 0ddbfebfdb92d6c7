"""A plan as plain data: its launches with their words, and the memory that a run needs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...tensor import Op
from ...tensor.dtypes import DType
from ...tensor.protocol import Array
from ...tensor.shapes import Shape
from .. import strides as layout
from ..fusion import Launch
from ..graph import Node
from ..plan import Plan
from . import emitter
from .isolation import KernelError
from .kernels import CpuGraph
from .program import LOOP, Native, can_launch, import_kernel


class RunnableGraph(CpuGraph):
    """Takes it as declined if an entry of the table asks for a kernel that cannot be had."""

    def _from_table(self, op: Op, inputs: Sequence[Any], values: list[Any], attrs: Any) -> Any:
        known = len(self.nodes)
        try:
            result = super()._from_table(op, inputs, values, attrs)
        except KernelError:
            return None
        launches = [node.attrs["native"] for node in self.nodes[known:] if "native" in node.attrs]
        return result if all(can_launch(launch.source) for launch in launches) else None


class Result(NamedTuple):
    shape: Shape
    dtype: DType
    marks: int  # see `buffers.marked_allocator`


class Output(NamedTuple):
    """One of the results, which may have to be reshaped and then transposed."""

    shape: Shape
    result: int
    view: tuple[list[int], list[int]] | None


class Check(NamedTuple):
    """The arguments of a `check_index`, for its error."""

    name: str
    lowest: int
    size: int


class Schedule(NamedTuple):
    steps: list[Native | Launch | Node]  # NumPy runs those that are not native
    constants: list[Array]
    results: list[Result]
    outputs: list[Output]
    arena_bytes: int
    checks: list[Check]


def schedule(plan: Plan, is_loop_body: bool = False) -> Schedule:
    shapes = {node.base: node.shape for node in reversed(plan.outputs)}  # of the first output
    results = [Result(shapes[x], x.dtype, x.attrs.get("marks", 0)) for x in plan.results]
    checks: list[Check] = []

    def output(node: Node) -> Output:
        at, order = plan.results[node.base], layout.order_of(node.strides)
        if node.shape == results[at].shape and order == sorted(order):
            return Output(node.shape, at, None)
        back = [order.index(axis) for axis in range(len(order))]
        return Output(node.shape, at, ([node.shape[axis] for axis in order], back))

    def native(step: Launch | Node) -> Native | None:
        if isinstance(step, Launch):
            source = emitter.launch_source(step.kernel)
            return (
                Native(source, *emitter.launch_words(step, plan.locate))
                if can_launch(source)
                else None
            )
        if "loop" in step.attrs:
            return _loop(plan, step)
        words = [x for node in (step, *step.more_results, *step.inputs) for x in plan.locate(node)]
        if limits := step.attrs.get("limits"):
            if not can_launch(source := import_kernel("rows", "check_index")):
                return None
            checks.append(check := Check(**limits))
            status = len(plan.inputs) + len(plan.constants) + len(plan.results) + 2
            return Native(source, [*words, status, 0, step.size, *check[1:], len(checks)], 1)
        launch: Native | None = step.attrs.pop("native", None)
        has_marks = [step in plan.results and not is_loop_body] * ("marks" in step.attrs)
        return launch and launch._replace(words=[*words, *launch.words, *has_marks])

    steps = [native(step) or step for step in plan.steps]
    constants, outputs = [x.attrs["array"] for x in plan.constants], list(map(output, plan.outputs))
    return Schedule(steps, constants, results, outputs, plan.arena_bytes, checks)


def _loop(plan: Plan, call: Node) -> Native | None:
    """A native loop, if its body is native and cannot fail. Otherwise `call` keeps the body."""
    loop, source = call.attrs["loop"], import_kernel("loop", "loop")
    body = schedule(loop.plan, is_loop_body=True)
    launches = [step for step in body.steps if type(step) is Native]
    if len(launches) < len(body.steps) or body.checks or not can_launch(source):
        call.attrs["body"] = body
        return None
    words = [loop.length, loop.reverse, len(loop.arrays)]
    for node, stride, is_pair, first in loop.arrays:
        words += [*plan.locate(node), *plan.locate(first or node), stride * node.dtype.itemsize]
        words += [is_pair, first is not None]
    return Native(source, words, LOOP, body=launches)
