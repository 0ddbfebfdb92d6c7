"""Runs a plan, or a multi-tensor kernel, on a GPU. Only a library's op waits for it."""

import functools
import struct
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
from ..fusion import Launch
from ..graph import Node
from ..multi_tensor import Traced
from ..plan import Plan, Signature
from ..scan import Loop
from . import emitter, handwritten
from .emitter import BLOCK
from .gpu import DeviceArray, Gpu, by_value
from .kernels import CudaGraph
from .launches import Call, launch_call
from .library import LibraryCall

PIECE = 16 * BLOCK  # the elements of a multi-tensor kernel that one block takes
_BYTE = np.dtype("uint8")
_Step = tuple[Callable[[Array], None], Sequence[int | Node]]  # a launch, and the words it takes


class _Launches:
    """The steps of a plan, compiled.

    Each word of a launch is a fixed number plus one of a run's `bases`: the address of one of the
    plan's arrays, the bits of a float argument, or 0. So one addition fills in all launches.
    """

    def __init__(self, gpu: Gpu, plan: Plan, floats: Node | None = None) -> None:
        self._gpu, self._plan, self._floats, self.checks_indices = gpu, plan, floats, False
        self._first_float = len(plan.inputs) + len(plan.constants) + len(plan.results) + 2
        self._steps: list[tuple[Callable[[Array], None], slice]] = []
        places: list[tuple[int, int]] = []
        for run, words in (launch for step in plan.steps for launch in self._compiled(step)):
            self._steps.append((run, slice(len(places), len(places) + len(words))))
            places += map(self._place, words)
        self._slots, self._fixed = np.array(places, INT64).reshape(-1, 2).T.copy()

    def _compiled(self, step: Launch | Node) -> list[_Step]:
        if isinstance(step, Launch):
            return [self._kernel(launch_call(step, self._floats))]
        if product := step.attrs.get("product"):
            return [(lambda words: product(*words.tolist()), [step, *step.inputs])]
        if loop := step.attrs.get("loop"):
            return [self._loop(loop)]
        if "library" in step.attrs:
            call = LibraryCall(self._gpu, step)
            return [(call, call.nodes)]
        self.checks_indices |= step.op is ops.CHECK_INDEX
        return list(map(self._kernel, step.attrs["calls"]))

    def _kernel(self, call: Call) -> _Step:
        kernel, grid, block = self._gpu.kernel(call.source), (call.blocks,), (call.threads,)
        return lambda words: kernel(grid, block, (by_value(words),)), call.words

    def _loop(self, loop: Loop) -> _Step:
        body = _Launches(self._gpu, loop.plan)
        self.checks_indices |= body.checks_indices
        nodes = [node for x in loop.arrays for node in (x.node, x.first) if node is not None]

        def run(words: Array) -> None:
            for bases in loop.addresses(dict(zip(nodes, words.tolist())).__getitem__):
                body(bases)

        return run, nodes

    def _place(self, word: int | Node) -> tuple[int, int]:
        if not isinstance(word, Node):
            return -1, word
        if word.base is self._floats:
            return self._first_float + word.offset, 0
        return self._plan.locate(word)

    def __call__(self, bases: list[int]) -> None:
        words = np.array([*bases, 0], INT64)[self._slots] + self._fixed
        errors = self._gpu.index_errors
        if self.checks_indices:  # for a step that reads on the host
            errors.is_pending = True
        try:
            for run, own in self._steps:
                run(words[own])
        finally:  # again, since a read may have come before the last check
            if self.checks_indices:
                errors.is_pending = True


class Runner:
    """A plan, with what it needs on the GPU."""

    def __init__(self, graph: CudaGraph, function: Callable[..., Any], signature: Signature):
        self.plan = plan = Plan(graph, function, signature)
        self.output_forms, self.nbytes, self._gpu = plan.output_forms, plan.nbytes, graph.gpu
        slots = {node: slot for slot, node in enumerate(plan.inputs)}
        self._checked_inputs = [
            (slots[x], limits) for x, limits in graph.checked_whole if x in slots
        ]
        self._doubles, self._bits = (struct.Struct(f"{graph.floats.size}{code}") for code in "dq")
        self._outputs = [
            (plan.results[x.base], x.shape, tuple(n * x.dtype.itemsize for n in x.strides))
            for x in plan.outputs
        ]
        with self._gpu.current():
            self._constants = [self._gpu.upload(node.attrs["array"]) for node in plan.constants]
            self._launches = _Launches(self._gpu, plan, graph.floats)

    def observed(self, backend: Backend, inputs: list[DeviceArray], floats: Sequence[float]) -> Any:
        return observe_kernel(backend, "compiled plan", lambda: self(inputs, floats))

    def __call__(self, inputs: list[DeviceArray], floats: Sequence[float]) -> list[DeviceArray]:
        gpu, plan = self._gpu, self.plan
        for at, limits in self._checked_inputs:  # so that a bad label stops a step before it starts
            inputs[at].check_extremes(*limits)
        with gpu.current():
            results = [gpu.empty(node.shape, node.dtype) for node in plan.results]
            # The pool hands freed memory out again in stream order, so it may go before the end.
            arena = gpu.empty((plan.arena_bytes,), _BYTE) if plan.arena_bytes else None
            arrays = (*inputs, None, *self._constants, *results, arena)
            bases = [array.address if array else 0 for array in arrays]
            bases += self._bits.unpack(self._doubles.pack(*floats))
            self._launches(bases)
        return [
            DeviceArray(results[at].memory, results[at].address, shape, results[at].dtype, strides)
            for at, shape, strides in self._outputs
        ]


class MultiTensorRunner:
    """Runs one kernel over many rows of arrays in one launch, and a second if it sums."""

    def __init__(self, backend: Backend, gpu: Gpu, traced: Traced) -> None:
        self._backend, self._gpu, self._traced = backend, gpu, traced
        self._pieces = functools.lru_cache(maxsize=16)(self._split)
        source = functools.partial(emitter.multi_tensor_source, traced.kernel, traced.tensors)
        self._source = functools.cache(lambda numbers: source(numbers, traced.block))

    def prepare(
        self,
        transaction: Transaction,
        tensors: Sequence[Tensor],
        numbers: Array,
        scales: Tensor | None = None,
        sums: int = 0,
    ) -> None:
        gpu, width = self._gpu, self._traced.tensors
        addresses = np.array([x._value.address for x in tensors], INT64).reshape(-1, width)
        with gpu.current():
            pieces, _ = self._pieces(tuple([x.shape for x in tensors[::width]]))
            table = gpu.upload(np.hstack([addresses, np.asarray(numbers, FLOAT64).view(INT64)]))
            kernel = gpu.kernel(self._source(numbers.shape[1]))
        scale = (0, 0)
        if scales is not None:
            scale = scales._value.address, sum(scales._value.strides) // FLOAT64.itemsize
        words = np.array(
            [pieces.address, table.address, sums, *scale, *self._traced.constants], INT64
        )
        if pieces.size:
            gpu.add_launch(transaction, kernel, words, pieces.shape[0], BLOCK)
            transaction.keep_alive(tensors, scales, pieces, table)

    def sums(self, tensors: Sequence[Tensor], numbers: Array) -> Tensor:
        gpu, shapes = self._gpu, tuple([x.shape for x in tensors[:: self._traced.tensors]])
        with gpu.current():
            (pieces, ends), transaction = self._pieces(shapes), Transaction()
            sums, result = gpu.empty(pieces.shape[:1], FLOAT64), gpu.empty((len(shapes),), FLOAT64)
            self.prepare(transaction, tensors, numbers, None, sums.address)
            transaction.commit()
            words = [result.address, sums.address, ends.address]
            gpu.launch(handwritten.ROW_SUMS, words, len(shapes), BLOCK)
        return make(self._backend, result, result.shape, FLOAT64)

    def _split(self, shapes: tuple[Shape, ...]) -> tuple[DeviceArray, DeviceArray]:
        """The (row, start, stop) of every piece, and where the pieces of each row begin."""
        sizes = np.array([np.prod(shape, dtype=INT64) for shape in shapes], INT64)
        piece = self._traced.piece(PIECE)
        counts = -(-sizes // piece)
        ends, rows = np.concatenate([[0], counts.cumsum()]), np.arange(len(sizes)).repeat(counts)
        starts = (np.arange(len(rows)) - ends[rows]) * piece
        pieces = np.stack([rows, starts, np.minimum(starts + piece, sizes[rows])], axis=1)
        return self._gpu.upload(pieces), self._gpu.upload(ends)
