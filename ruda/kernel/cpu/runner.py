"""Runs a plan on NumPy arrays."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...tensor import Backend, Op, ops
from ...tensor.dtypes import FLOAT64, INT64
from ...tensor.observer import observe_kernel
from ...tensor.protocol import Array
from .. import strides as layout
from ..fusion import Launch
from ..graph import Node
from ..plan import Plan, describe
from . import emitter, interpreter
from .buffers import allocator, marked_allocator
from .isolation import KernelError
from .kernels import CpuGraph
from .program import Native, Program, can_launch, import_kernel
from .scan import Loop

Stage = Callable[[tuple[Array, ...]], None]
_BYTE, _NO_ARRAY = np.dtype("uint8"), np.zeros(0)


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


class Runner:
    """A plan as native programs, between which NumPy runs the ops that have no kernel."""

    def __init__(self, plan: Plan, fallback: Callable[..., Array], is_body: bool = False) -> None:
        self.plan, self._fallback, self._is_body = plan, fallback, is_body
        self._bodies: dict[Node, Runner] = {}
        self._constants = [node.attrs["array"] for node in plan.constants]
        shapes = {node.base: node.shape for node in reversed(plan.outputs)}  # of the first output
        self._results = [(shapes[node], node.dtype) for node in plan.results]
        self._outputs = [self._output(node) for node in plan.outputs]
        self._are_outputs_plain = self._outputs == [(at, None) for at in range(len(self._results))]
        wanted = [*self._results, ((plan.arena_bytes,), _BYTE)]
        self._allocators = [allocator(shape, dtype) for shape, dtype in wanted]
        for node, at in plan.results.items():
            if "marks" in node.attrs:
                self._allocators[at] = marked_allocator(*self._results[at], node.attrs["marks"])
        self._checks: list[dict[str, Any]] = []
        self._launches = [self._native(step) or step for step in plan.steps]
        self._stages: list[Stage] = []
        for is_native, group in itertools.groupby(self._launches, lambda x: isinstance(x, Native)):
            run: list[Any] = list(group)
            self._stages += [Program(run)] if is_native else map(self._stage, run)

    def _stage(self, launch: Any) -> Stage:
        if isinstance(launch, Native):
            return Program([launch])
        if isinstance(launch, Launch):
            return functools.partial(interpreter.run_launch, launch, self.plan.locate)
        if launch in self._bodies:
            return functools.partial(self._run_loop, launch)
        return functools.partial(_run_in_numpy, self.plan, self._fallback, launch)

    @functools.cached_property
    def _single_steps(self) -> dict[Stage, str]:
        return dict(zip(map(self._stage, self._launches), map(describe, self.plan.steps)))

    def observed(
        self, backend: Backend, inputs: list[Array], floats: Sequence[float]
    ) -> list[Array]:
        def step_by_step(arrays: tuple[Array, ...]) -> None:
            for stage, name in self._single_steps.items():
                observe_kernel(backend, name, functools.partial(stage, arrays))

        return self(inputs, floats, [step_by_step])

    def __call__(
        self, inputs: list[Array], floats: Sequence[float], stages: Sequence[Stage] = ()
    ) -> list[Array]:
        buffers = list(map(operator.call, self._allocators))  # the results, then the arena
        status = np.zeros(2, INT64) if self._checks else _NO_ARRAY
        numbers = np.array(floats, FLOAT64) if floats else _NO_ARRAY
        arrays = (*inputs, numbers, *self._constants, *buffers, status)
        for stage in stages or self._stages:
            stage(arrays)
        if self._checks:
            self._raise_if_failed(status)
        if self._are_outputs_plain:
            return buffers[:-1]
        return [
            buffers[at] if view is None else buffers[at].reshape(view[0]).transpose(view[1])
            for at, view in self._outputs
        ]

    def _raise_if_failed(self, status: Array) -> None:
        if status[0]:
            raise ops.index_error(status[1], **self._checks[status[0] - 1])

    def _loop(self, call: Node, loop: Loop) -> Native | None:
        """A native loop, if all of the body is native."""
        self._bodies[call] = body = Runner(loop.plan, self._fallback, is_body=True)
        program, locate = body._stages[0] if len(body._stages) == 1 else None, self.plan.locate
        if (
            type(program) is not Program
            or body._checks
            or not can_launch(import_kernel("loop", "loop"))
        ):
            return None
        words = [loop.length, loop.reverse, len(loop.arrays)]
        for node, stride, is_pair, first in loop.arrays:
            words += [*locate(node), *locate(first or node), stride * node.dtype.itemsize]
            words += [is_pair, first is not None]
        return program.in_loop(words)

    def _run_loop(self, call: Node, arrays: tuple[Array, ...]) -> None:
        """What `native.loop` does, for a body that needs Python."""
        body, loop, status = self._bodies[call], call.attrs["loop"], np.zeros(2, INT64)

        def address(node: Node) -> int:
            slot, offset = self.plan.locate(node)
            return int(arrays[slot].ctypes.data + offset)

        forms = [(x.shape, x.dtype, x.strides) for x in loop.plan.inputs]
        forms += [
            ((x.node.size if x.stride == 0 else x.stride,), x.node.dtype, (1,))
            for x in loop.arrays[len(forms) :]
        ]
        starts = [address(x.node) for x in loop.arrays]
        for step in range(loop.length):
            views = []
            for (node, stride, is_pair, first), start, (shape, dtype, strides) in zip(
                loop.arrays, starts, forms
            ):
                made = step - (first is not None)
                row = made % 2 if is_pair else loop.length - 1 - made if loop.reverse else made
                at = address(first) if made < 0 else start + row * stride * node.dtype.itemsize
                views.append(interpreter.view_at(at, dtype, shape, strides))
            for stage in body._stages:
                stage((*views, status))
            body._raise_if_failed(status)

    def _output(self, node: Node) -> tuple[int, Any]:
        at, order = self.plan.results[node.base], layout.order_of(node.strides)
        if node.shape == self._results[at][0] and order == sorted(order):
            return at, None
        return at, ([node.shape[axis] for axis in order], np.argsort(order).tolist())

    def _native(self, step: Launch | Node) -> Native | None:
        locate = self.plan.locate
        if isinstance(step, Launch):
            source = emitter.launch_source(step.kernel)
            return (
                Native(source, *emitter.launch_words(step, locate)) if can_launch(source) else None
            )
        if loop := step.attrs.get("loop"):
            return self._loop(step, loop)
        places = [
            word for node in (step, *step.more_results, *step.inputs) for word in locate(node)
        ]
        if limits := step.attrs.get("limits"):
            if not can_launch(source := import_kernel("rows", "check_index")):
                return None
            self._checks.append(limits)
            status = len(self.plan.inputs) + len(self._constants) + len(self._results) + 2
            places += [status, 0, step.size, limits["lowest"], limits["size"], len(self._checks)]
            return Native(source, places, 1)
        native: Native | None = step.attrs.pop("native", None)
        has_marks = [step in self.plan.results and not self._is_body] * ("marks" in step.attrs)
        return native and native._replace(words=[*places, *native.words, *has_marks])


def _run_in_numpy(
    plan: Plan, fallback: Callable[..., Array], call: Node, arrays: tuple[Array, ...]
) -> None:
    def view(node: Node) -> Array:
        slot, offset = plan.locate(node)
        if node.kind == "input":
            return arrays[slot]
        memory = arrays[slot].reshape(-1).view(_BYTE)
        strides = [stride * node.dtype.itemsize for stride in node.strides]
        return np.ndarray(node.shape, node.dtype, memory, offset, strides)

    inputs: list[Array | None] = [*map(view, call.inputs)]
    if call.op is ops.CONTRACT and len(inputs) == 2:
        inputs.append(None)  # the bias
    view(call)[...] = fallback(call.op, *inputs, **call.attrs.get("limits", call.attrs))
