"""Runs a plan, or a sweep, on NumPy arrays."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...tensor import Op, ops
from ...tensor.dtypes import FLOAT32, FLOAT64, INT64, DType
from ...tensor.protocol import Array
from ...tensor.shapes import Shape
from .. import strides as layout
from ..expression import Kernel
from ..fusion import Launch
from ..graph import Graph, Node
from ..plan import Plan
from ..source import constant_words
from . import contraction, emitter
from .buffers import allocator
from .program import Native, Program, import_kernel

_BYTE, _NO_ARRAY = np.dtype("uint8"), np.zeros(0)
_ROW_TASK_BYTES = 2**17


class CpuGraph(Graph):
    """Knows which ops have a native kernel, and the layouts that those need."""

    def call(self, op: Op, inputs: Sequence[Node], attrs: Any, shape: Shape, dtype: DType) -> Node:
        has_kernel = dtype in (FLOAT32, FLOAT64)
        if op is ops.CONTRACT and has_kernel:
            return contraction.lower(self, inputs, attrs["labels"], shape)
        if op is ops.CHECK_INDEX and inputs[0].dtype != "uint64":
            indices = inputs[0]
            if indices.dtype != INT64:
                indices = self.map(ops.CAST, [indices], shape, INT64)
            return super().call(op, [self.contiguous(indices)], {"limits": attrs}, shape, dtype)
        if op is ops.TAKE or (op is ops.ADD_ROWS and has_kernel):
            rows, size = inputs[1].size, math.prod(shape)
            row_bytes = (size // rows if op is ops.TAKE else size // shape[0]) * dtype.itemsize
            tasks = min(max(size * dtype.itemsize // _ROW_TASK_BYTES, 1), 16)
            name = "take" if op is ops.TAKE else f"add_rows({dtype.name!r}, {dtype.itemsize})"
            words = [rows, row_bytes, tasks, *shape[:1]]
            attrs = {"native": Native(import_kernel("rows", name), words, tasks)}
            return super().call(op, [self.contiguous(x) for x in inputs], attrs, shape, dtype)
        # NumPy can make a view only of memory that has no gaps, which an argument may have.
        inputs = [self.copy(x) if x.owner and x.base.kind == "input" else x for x in inputs]
        return super().call(op, inputs, attrs, shape, dtype)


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
        self.launches = [self._native(step) or step for step in plan.steps]
        self.stages: list[Callable[[tuple[Array, ...]], None]] = []
        for is_native, group in itertools.groupby(self.launches, lambda x: isinstance(x, Native)):
            run: list[Any] = list(group)
            self.stages += [Program(run)] if is_native else map(self.stage, run)

    def stage(self, launch: Any) -> Callable[[tuple[Array, ...]], None]:
        is_native = isinstance(launch, Native)
        return Program([launch]) if is_native else functools.partial(self._run_in_numpy, launch)

    def __call__(self, inputs: list[Array], floats: Sequence[float]) -> list[Array]:
        buffers = [allocate() for allocate in self._allocators]  # the results, then the arena
        status = np.zeros(2, INT64) if self._checks else _NO_ARRAY
        numbers = np.array(floats, FLOAT64) if floats else _NO_ARRAY
        arrays = (*inputs, numbers, *self._constants, *buffers, status)
        for stage in self.stages:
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
        places = [word for node in (step, *step.inputs) for word in locate(node)]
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


class SweepRunner:
    """Runs one kernel over many rows of arrays in one launch."""

    TASK_ELEMENTS = 2**15

    def __init__(self, kernel: Kernel, constants: list[float], tensors: int) -> None:
        self._kernel, self._constants, self._tensors = kernel, constants, tensors
        self._program = functools.lru_cache(maxsize=16)(self._build)

    def __call__(self, arrays: list[Array], numbers: Array, scales: Array | None) -> Array | None:
        sizes = tuple([array.size for array in arrays[:: self._tensors]])
        program, rows = self._program(sizes, numbers.shape[1])
        sums = np.empty(len(rows)) if self._kernel.reduced[0] else _NO_ARRAY
        program((numbers, _NO_ARRAY if scales is None else scales, sums, *arrays))
        return np.bincount(rows, sums, len(sizes)) if self._kernel.reduced[0] else None

    def _build(self, sizes: Shape, numbers: int) -> tuple[Program, Array]:
        piece = self.TASK_ELEMENTS
        jobs = [
            (row, start, min(start + piece, size))
            for row, size in enumerate(sizes)
            for start in range(0, max(size, 1), piece)
        ]
        words = constant_words(self._constants) + [word for job in jobs for word in job]
        source = emitter.sweep_source(self._kernel, self._tensors, numbers)
        program = Program([Native(source, words, len(jobs), sum(sizes) > piece)])
        return program, np.array([job[0] for job in jobs], np.intp)
