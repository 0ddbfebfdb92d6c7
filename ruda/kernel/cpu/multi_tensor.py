"""Runs a multi-tensor kernel on NumPy arrays."""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from ...tensor import Backend, Tensor
from ...tensor.dtypes import FLOAT64
from ...tensor.protocol import Array
from ...tensor.shapes import Shape
from ...tensor.tensor import make
from ...transaction import Transaction
from ..multi_tensor import Traced
from . import buffers, emitter, interpreter
from .kernels import row_tasks
from .program import Native, Program, can_launch, import_kernel

_SIZE = operator.attrgetter("size")
_NO_ARRAY = np.zeros(0)


def put_rows(transaction: Transaction, table: Array, indices: Array, rows: Array) -> None:
    """Add `table[indices] = rows`, without the ascending indices' tail that is beyond the table."""
    count, source = int(indices.searchsorted(len(table))), import_kernel("rows", "put")
    if not can_launch(source):
        transaction.add(operator.setitem, table, indices[:count], rows[:count])
        return
    row_bytes = table.nbytes // len(table)
    tasks = row_tasks(count * row_bytes, max(count, 1))
    words = [0, 0, 1, 0, 2, 0, count, row_bytes, tasks]  # each array's slot and offset come first
    Program([Native(source, words, tasks)]).prepare(transaction, (table, rows, indices))


class MultiTensorRunner:
    """Runs one kernel over many rows of arrays in one launch, or else row by row in NumPy."""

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
        if program is not None:
            program.prepare(transaction, (numbers, factors, _NO_ARRAY, *arrays))
            return
        scalars = numbers if scales is None else np.column_stack([numbers, factors])
        # NumPy can fail halfway, so it fills new arrays, which the transaction only copies.
        for target, values in self._in_numpy(arrays, scalars):
            transaction.add(operator.setitem, target, ..., values)

    def sums(self, tensors: Sequence[Tensor], numbers: Array) -> Tensor:
        arrays = [tensor._value for tensor in tensors]
        sizes = tuple(map(_SIZE, arrays[:: self._traced.tensors]))
        program, rows = self._program(sizes, numbers.shape[1])
        if program is None:
            scalars = np.column_stack([numbers, np.zeros(len(sizes))])  # the last is for the sum
            sums = np.concatenate([total for _, total in self._in_numpy(arrays, scalars)])
        else:
            sums = np.empty(len(rows))
            program((numbers, _NO_ARRAY, sums, *arrays))
            sums = sums if len(rows) == len(sizes) else np.bincount(rows, sums)
        return make(self._backend, sums, sums.shape, FLOAT64)

    def _build(self, sizes: Shape, numbers: int) -> tuple[Program | None, Array]:
        """The program, if there is machine code for it, and the row of each of its tasks."""
        kernel, constants, tensors, block = self._traced
        piece = self._traced.piece(self.TASK_ELEMENTS)
        source = emitter.multi_tensor_source(kernel, tensors, numbers, block)
        if not can_launch(source):
            return None, _NO_ARRAY
        jobs = [
            (row, start, min(start + piece, size))
            for row, size in enumerate(sizes)
            for start in range(0, max(size, 1), piece)
        ]
        words = [*constants, *(word for job in jobs for word in job)]
        program = Program([Native(source, words, len(jobs), sum(sizes) > piece)])
        return program, np.array([job[0] for job in jobs], np.intp)

    def _in_numpy(self, arrays: list[Array], scalars: Array) -> list[tuple[Array, Array]]:
        """Each operand that the kernel writes to, with its new values."""
        (kernel, constants, width, _), written = self._traced, []
        for row, own in enumerate(scalars):
            sources = [x.reshape(-1) for x in arrays[row * width : (row + 1) * width]]
            sources += list(own.reshape(-1, 1))
            targets = sources.copy()
            for _, at in kernel.stores:
                targets[at] = buffers.empty(sources[at].shape, sources[at].dtype)
                written.append((sources[at], targets[at]))
            for read, filled in zip(self._views(sources), self._views(targets)):
                interpreter.evaluate(kernel, constants, read[0].shape, read, filled)
        return written

    def _views(self, row: list[Array]) -> list[list[Array]]:
        """A flat row with the kernel's axes: its whole blocks, and then a shorter last one."""
        if not (block := self._traced.block):
            return [row]
        count, rest = divmod(row[0].size, block)

        def view(x: Array, moves: tuple[int, ...], first: int, blocks: int, length: int) -> Array:
            if moves[1]:
                return x[first * block :][: blocks * length].reshape(blocks, length)
            return x[first : first + blocks, None] if moves[0] else x[:, None]

        parts = [x for x in ((0, count, block), (count, 1, rest)) if x[1] * x[2]]
        operands = self._traced.kernel.operands
        return [[view(x, y.moves, *part) for x, y in zip(row, operands)] for part in parts]
