"""Runs a plan, or a multi-tensor kernel, on a GPU. Neither waits for it."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...tensor import Backend, Tensor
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
from . import emitter, handwritten
from .emitter import BLOCK, PIECE, Call
from .gpu import DeviceArray, Gpu, by_value
from .kernels import CudaGraph

_BYTE = np.dtype("uint8")


class Runner:
    """A plan as compiled launches.

    Each word of a launch is a fixed number plus one of a run's `bases`: the address of one of the
    plan's arrays, the bits of a float argument, or 0. So one addition fills in all launches.
    """

    def __init__(self, graph: CudaGraph, function: Callable[..., Any], signature: Signature):
        self.plan = plan = Plan(graph, function, signature)
        self.output_forms, self.nbytes = plan.output_forms, plan.nbytes
        self._gpu, self._floats, self._checks = graph.gpu, graph.floats, graph.checks_indices
        slots = {node: slot for slot, node in enumerate(plan.inputs)}
        self._checked_inputs = [
            (slots[x], limits) for x, limits in graph.checked_whole if x in slots
        ]
        self._first_float = len(plan.inputs) + len(plan.constants) + len(plan.results) + 2
        self._doubles, self._bits = (struct.Struct(f"{graph.floats.size}{code}") for code in "dq")
        self._outputs = [
            (plan.results[x.base], x.shape, tuple(n * x.dtype.itemsize for n in x.strides))
            for x in plan.outputs
        ]
        self._steps: list[tuple[Callable[[Array], None], slice]] = []
        places: list[tuple[int, int]] = []
        with self._gpu.current():
            self._constants = [self._gpu.upload(node.attrs["array"]) for node in plan.constants]
            for run, words in (launch for step in plan.steps for launch in self._launches(step)):
                self._steps.append((run, slice(len(places), len(places) + len(words))))
                places += map(self._place, words)
        self._slots, self._fixed = np.array(places, INT64).reshape(-1, 2).T.copy()

    def _launches(self, step: Launch | Node) -> list[tuple[Any, Sequence[int | Node]]]:
        if isinstance(step, Launch):
            calls = [emitter.launch_call(step, lambda node: node.base is self._floats)]
        elif product := step.attrs.get("product"):
            return [(lambda words: product(*words.tolist()), [step, *step.inputs])]
        else:
            calls = step.attrs["calls"]
        return [(self._launcher(call), call.words) for call in calls]

    def _launcher(self, call: Call) -> Callable[[Array], None]:
        kernel, grid, block = self._gpu.kernel(call.source), (call.blocks,), (call.threads,)
        return lambda words: kernel(grid, block, (by_value(words),))

    def _place(self, word: int | Node) -> tuple[int, int]:
        if not isinstance(word, Node):
            return -1, word
        if word.base is self._floats:
            return self._first_float + word.offset, 0
        return self.plan.locate(word)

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
            bases += (*self._bits.unpack(self._doubles.pack(*floats)), 0)
            words = np.array(bases, INT64)[self._slots] + self._fixed
            for run, own in self._steps:
                run(words[own])
        if self._checks:
            gpu.index_errors.is_pending = True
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
        self._source = functools.cache(source)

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
            device = gpu.current()
            transaction.add(device.__enter__)
            transaction.add(kernel, pieces.shape[:1], (BLOCK,), (by_value(words),))
            transaction.add(device.__exit__, None, None, None)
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
        counts = -(-sizes // PIECE)
        ends, rows = np.concatenate([[0], counts.cumsum()]), np.arange(len(sizes)).repeat(counts)
        starts = (np.arange(len(rows)) - ends[rows]) * PIECE
        pieces = np.stack([rows, starts, np.minimum(starts + PIECE, sizes[rows])], axis=1)
        return self._gpu.upload(pieces), self._gpu.upload(ends)
