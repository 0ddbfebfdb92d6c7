"""Runs a plan on NumPy arrays."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...tensor import Backend, ops
from ...tensor.dtypes import FLOAT64, INT64
from ...tensor.observer import observe_kernel
from ...tensor.protocol import Array
from ..fusion import Launch
from ..graph import Node
from ..plan import PLAN_BYTES, Plan, describe
from ..scan import Loop
from . import interpreter
from .buffers import allocator, marked_allocator
from .program import Native, Program
from .schedule import Schedule, schedule

Stage = Callable[[tuple[Array, ...]], None]
_BYTE, _NO_ARRAY = np.dtype("uint8"), np.zeros(0)


class NativeRunner:
    """Runs a schedule whose steps are all native. It needs no plan."""

    def __init__(self, given: Schedule) -> None:
        results, outputs = given.results, given.outputs
        self.output_forms = [x.shape for x in outputs], [results[x.result].dtype for x in outputs]
        launches = sum(1 + len(x.body) for x in given.steps if type(x) is Native)
        self.nbytes = PLAN_BYTES // 2 * (1 + launches)
        self._constants, self._checks, self._outputs = given.constants, given.checks, outputs
        self._are_outputs_plain = [x[1:] for x in outputs] == [
            (at, None) for at in range(len(results))
        ]
        self._allocators = [marked_allocator(*x) if x.marks else allocator(*x[:2]) for x in results]
        self._arena = allocator((given.arena_bytes,), _BYTE) if given.arena_bytes else None
        self._stages = self._staged(given.steps)

    def _staged(self, steps: list[Any]) -> list[Stage]:
        return [Program(steps)] if steps else []

    def __call__(
        self, inputs: list[Array], floats: Sequence[float], stages: Sequence[Stage] = ()
    ) -> list[Array]:
        results = [*map(operator.call, self._allocators)]
        arena = self._arena() if self._arena else _NO_ARRAY
        status = np.zeros(2, INT64) if self._checks else _NO_ARRAY
        numbers = np.array(floats, FLOAT64) if floats else _NO_ARRAY
        arrays = (*inputs, numbers, *self._constants, *results, arena, status)
        for stage in stages or self._stages:
            stage(arrays)
        if self._checks:
            self._raise_if_failed(status)
        if self._are_outputs_plain:
            return results
        return [
            results[at] if view is None else results[at].reshape(view[0]).transpose(view[1])
            for _, at, view in self._outputs
        ]

    def _raise_if_failed(self, status: Array) -> None:
        if status[0]:
            raise ops.index_error(status[1], *self._checks[status[0] - 1])


class Runner(NativeRunner):
    """A plan as native programs, between which NumPy runs the ops that have no kernel."""

    def __init__(
        self, plan: Plan, fallback: Callable[..., Array], given: Schedule | None = None
    ) -> None:
        self.plan, self._fallback = plan, fallback
        super().__init__(given or schedule(plan))
        self.nbytes = plan.nbytes

    def _staged(self, steps: list[Any]) -> list[Stage]:
        self._steps = steps
        stages: list[Stage] = []
        for is_native, group in itertools.groupby(self._steps, lambda x: isinstance(x, Native)):
            run: list[Any] = list(group)
            stages += [Program(run)] if is_native else map(self._stage, run)
        return stages

    def _stage(self, step: Any) -> Stage:
        if isinstance(step, Native):
            return Program([step])
        if isinstance(step, Launch):
            return functools.partial(interpreter.run_launch, step, self.plan.locate)
        if loop := step.attrs.get("loop"):
            body = Runner(loop.plan, self._fallback, step.attrs["body"])
            return functools.partial(_run_loop, self.plan, loop, body)
        return functools.partial(_run_in_numpy, self.plan, self._fallback, step)

    @functools.cached_property
    def _single_steps(self) -> dict[Stage, str]:
        names = (describe(step).partition("\n")[0] for step in self.plan.steps)
        return dict(zip(map(self._stage, self._steps), names))

    def observed(
        self, backend: Backend, inputs: list[Array], floats: Sequence[float]
    ) -> list[Array]:
        def step_by_step(arrays: tuple[Array, ...]) -> None:
            for stage, name in self._single_steps.items():
                observe_kernel(backend, name, functools.partial(stage, arrays))

        return self(inputs, floats, [step_by_step])


def _run_loop(plan: Plan, loop: Loop, body: Runner, arrays: tuple[Array, ...]) -> None:
    """What `native.loop` does, for a body that needs Python."""

    def address(node: Node) -> int:
        slot, offset = plan.locate(node)
        return int(arrays[slot].ctypes.data + offset)

    forms = [(x.dtype, x.shape, x.strides) for x in loop.plan.inputs]
    forms += [(x.node.dtype, (x.stride or x.node.size,), (1,)) for x in loop.arrays[len(forms) :]]
    status = np.zeros(2, INT64)
    for places in loop.addresses(address):
        views = [interpreter.view_at(place, *form) for place, form in zip(places, forms)]
        for stage in body._stages:
            stage((*views, status))
        body._raise_if_failed(status)


def _run_in_numpy(
    plan: Plan, fallback: Callable[..., Array], call: Node, arrays: tuple[Array, ...]
) -> None:
    def view(node: Node) -> Array:
        slot, offset = plan.locate(node)
        if node.kind == "input":
            return arrays[slot]
        if not node.size:
            return np.empty(node.shape, node.dtype)
        memory = arrays[slot].reshape(-1).view(_BYTE)
        strides = [stride * node.dtype.itemsize for stride in node.strides]
        return np.ndarray(node.shape, node.dtype, memory, offset, strides)

    inputs: list[Array | None] = [*map(view, call.inputs)]
    if "library" in call.attrs:
        results = call.op.in_numpy(*inputs, **call.attrs["library"])
        for node, result in zip((call, *call.more_results), results):
            view(node)[...] = result
        return
    if call.op is ops.CONTRACT and len(inputs) == 2:
        inputs.append(None)  # the bias
    view(call)[...] = fallback(call.op, *inputs, **call.attrs.get("limits", call.attrs))
