"""Runs a plan, or a multi-tensor kernel, on NumPy arrays."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...tensor import Backend, Tensor, ops
from ...tensor.dtypes import FLOAT64, INT64
from ...tensor.observer import observe_kernel
from ...tensor.protocol import Array
from ...tensor.shapes import Shape
from ...tensor.tensor import make
from ...transaction import Transaction
from .. import strides as layout
from ..fusion import Launch
from ..graph import Node
from ..multi_tensor import Traced
from ..plan import Plan, describe
from . import emitter
from .buffers import allocator
from .program import Native, Program, import_kernel

_SIZE = operator.attrgetter("size")
Stage = Callable[[tuple[Array, ...]], None]
_BYTE, _NO_ARRAY = np.dtype("uint8"), np.zeros(0)


class Runner:
    """A plan as native programs, between which NumPy runs the ops that have no kernel."""

    def __init__(self, plan: Plan, fallback: Callable[..., Array]) -> None:
        self.plan, self._fallback = plan, fallback
        self._constants = [node.attrs["array"] for node in plan.constants]
        self._results = [(_buffer_shape(node, plan), node.dtype) for node in plan.results]
        self._outputs = [self._output(node) for node in plan.outputs]
        self._are_outputs_plain = self._outputs == [(at, None) for at in range(len(self._results))]
        wanted = [*self._results, ((plan.arena_bytes,), _BYTE)]
        self._allocators = [allocator(shape, dtype) for shape, dtype in wanted]
        self._checks: list[dict[str, Any]] = []
        self._launches = [self._native(step) or step for step in plan.steps]
        self._stages: list[Stage] = []
        for is_native, group in itertools.groupby(self._launches, lambda x: isinstance(x, Native)):
            run: list[Any] = list(group)
            self._stages += [Program(run)] if is_native else map(self._stage, run)

    def _stage(self, launch: Any) -> Stage:
        is_native = isinstance(launch, Native)
        return Program([launch]) if is_native else functools.partial(self._run_in_numpy, launch)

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
        if self._checks and status[0]:
            raise ops.index_error(status[1], **self._checks[status[0] - 1])
        if self._are_outputs_plain:
            return buffers[:-1]
        return [
            buffers[at] if view is None else buffers[at].reshape(view[0]).transpose(view[1])
            for at, view in self._outputs
        ]

    def _output(self, node: Node) -> tuple[int, Any]:
        at, order = self.plan.results.index(node.base), layout.order_of(node.strides)
        if node.shape == self._results[at][0] and order == sorted(order):
            return at, None
        return at, ([node.shape[axis] for axis in order], np.argsort(order).tolist())

    def _native(self, step: Launch | Node) -> Native | None:
        locate = self.plan.locate
        if isinstance(step, Launch):
            return Native(emitter.launch_source(step.kernel), *emitter.launch_words(step, locate))
        places = [
            word for node in (step, *step.more_results, *step.inputs) for word in locate(node)
        ]
        if limits := step.attrs.get("limits"):
            self._checks.append(limits)
            status = len(self.plan.inputs) + len(self._constants) + len(self._results) + 2
            places += [status, 0, step.size, limits["lowest"], limits["size"], len(self._checks)]
            return Native(import_kernel("rows", "check_index"), places, 1)
        native: Native | None = step.attrs.pop("native", None)
        return native and native._replace(words=np.concatenate([places, native.words]))

    def _run_in_numpy(self, call: Node, arrays: tuple[Array, ...]) -> None:
        def view(node: Node) -> Array:
            slot, offset = self.plan.locate(node)
            if node in self.plan.inputs:
                return arrays[slot]
            memory = arrays[slot].reshape(-1).view(_BYTE)
            strides = [stride * node.dtype.itemsize for stride in node.strides]
            return np.ndarray(node.shape, node.dtype, memory, offset, strides)

        inputs = [*map(view, call.inputs)]
        inputs += [None] * (call.op is ops.CONTRACT and len(inputs) == 2)  # type: ignore[list-item]
        view(call)[...] = self._fallback(call.op, *inputs, **call.attrs)


def _buffer_shape(base: Node, plan: Plan) -> Shape:
    return next(node.shape for node in plan.outputs if node.base is base)


class MultiTensorRunner:
    """Runs one kernel over many rows of arrays in one launch."""

    TASK_ELEMENTS = 2**15

    def __init__(self, backend: Backend, traced: Traced) -> None:
        self._backend, self._traced = backend, traced
        self._program = functools.lru_cache(maxsize=16)(self._build)

    def prepare(
        self,
        transaction: Transaction,
        tensors: Sequence[Tensor],
        numbers: Array,
        scales: Tensor | None = None,
    ) -> None:
        arrays = [tensor._value for tensor in tensors]
        sizes = tuple(map(_SIZE, arrays[:: self._traced.tensors]))
        factors = _NO_ARRAY if scales is None else np.ascontiguousarray(scales._value)
        program, _ = self._program(sizes, numbers.shape[1])
        program.prepare(transaction, (numbers, factors, _NO_ARRAY, *arrays))

    def sums(self, tensors: Sequence[Tensor], numbers: Array) -> Tensor:
        arrays = [tensor._value for tensor in tensors]
        sizes = tuple(map(_SIZE, arrays[:: self._traced.tensors]))
        program, rows = self._program(sizes, numbers.shape[1])
        sums: Array = np.empty(len(rows))
        program((numbers, _NO_ARRAY, sums, *arrays))
        sums = sums if len(rows) == len(sizes) else np.bincount(rows, sums)
        return make(self._backend, sums, sums.shape, FLOAT64)

    def _build(self, sizes: Shape, numbers: int) -> tuple[Program, Array]:
        """The program, and the row of each of its tasks."""
        (kernel, constants, tensors), piece = self._traced, self.TASK_ELEMENTS
        jobs = [
            (row, start, min(start + piece, size))
            for row, size in enumerate(sizes)
            for start in range(0, max(size, 1), piece)
        ]
        words = [*constants, *(word for job in jobs for word in job)]
        source = emitter.multi_tensor_source(kernel, tensors, numbers)
        program = Program([Native(source, words, len(jobs), sum(sizes) > piece)])
        return program, np.array([job[0] for job in jobs], np.intp)
