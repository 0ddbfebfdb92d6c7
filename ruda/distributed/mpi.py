"""The collective over MPI."""

from __future__ import annotations

import itertools
import operator
import pickle
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from ..optim import Collective, ReduceOperation
from ..optim.collective import Value
from ..tensor import Backend, Tensor, dispatch, dtypes, tracing
from ..tensor.decorator import on_base
from ..tensor.protocol import Array
from ..tensor.shapes import Shape
from ..tensor.stateful import Stateful
from .agreement import SAME_LAYERS, check_same, checked_operation
from .job import group_of, library, wait

# The most that one call of MPI moves. Before MPI 4, and so in Open MPI 5, counts and offsets are
# 32-bit integers.
PIECE_BYTES = 2**30


def _alike(self: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return tensor.detach().zeros_like()


def _stacked(self: Any, tensor: Tensor) -> Tensor:
    return Tensor.zeros((self.size, *tensor.shape), tensor.backend, tensor.dtype)


def _one_row(self: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    _check_rows(self, tensor)
    return Tensor.zeros(tensor.shape[1:], tensor.backend, tensor.dtype)


def _check_rows(collective: Collective, tensor: Tensor) -> None:
    if tensor.shape[:1] != (collective.size,):
        raise ValueError(
            f"reduce_scatter: needs one row for each of {collective.size} ranks, as all_gather "
            f"gives, but got shape {tensor.shape}; use reshape({collective.size}, -1)"
        )


class MpiCollective(Stateful, Collective):
    """The processes that `mpiexec` started, or those of an mpi4py `communicator`.

    Without `mpiexec` it has one rank. GPU tensors are staged through the host. From here on, a
    rank that raises or leaves early ends the job, and ranks on one machine share out its cores.
    """

    _subject: str | None = None  # the sharded parameter that the next call is about

    def __init__(self, communicator: Any = None) -> None:
        self._group = group_of(library().COMM_WORLD if communicator is None else communicator)

    @property
    @tracing.traceable
    def rank(self) -> int:
        return self._group.rank

    @property
    @tracing.traceable
    def size(self) -> int:
        return self._group.size

    @property
    @tracing.traceable
    def local_rank(self) -> int:
        """This process's number among those on its machine: the GPU that it should take."""
        return self._group.local_rank

    @property
    def _last_backend(self) -> Backend | None:
        return self._group.last_backend

    @tracing.effect(tracing.nothing)
    def barrier(self) -> None:
        self._group.meet("barrier")

    def all_gather_object(self, value: Value) -> list[Value]:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        sizes = self._group.meet("all_gather_object", len(data))
        received, ends = memoryview(bytearray(sum(sizes))), list(itertools.accumulate(sizes))
        if len(received) <= PIECE_BYTES:
            wait(self._group.communicator.Iallgatherv(data, [received, sizes]))
        else:
            self._gather_in_pieces(memoryview(data), received, sizes)
        return [pickle.loads(received[end - size : end]) for size, end in zip(sizes, ends)]

    @tracing.effect(_alike)
    def all_reduce(self, tensor: Tensor, op: ReduceOperation | str) -> Tensor:
        wide, is_mean = self._to_add("all_reduce", tensor, op)
        return self._reduce(wide, is_mean)._move(tensor.backend, tensor.dtype)

    @tracing.effect(_one_row)
    def reduce_scatter(self, tensor: Tensor, op: ReduceOperation | str) -> Tensor:
        wide, is_mean = self._to_add("reduce_scatter", tensor, op)
        _check_rows(self, tensor)
        return self._reduce_scatter(wide, is_mean)._move(tensor.backend, tensor.dtype)

    def _to_add(self, call: str, tensor: Tensor, op: ReduceOperation | str) -> tuple[Tensor, bool]:
        """The tensor in at least float32, and whether the mean is wanted."""
        op, dtype = checked_operation(op, call), dispatch.expect_tensor(call, tensor).dtype
        is_mean = op is ReduceOperation.Mean
        if not dtypes.is_float(dtype) and (is_mean or dtype == dtypes.BOOL):
            raise TypeError(f"{call}: cannot take the {op} of {dtype}; convert with astype")
        return self._agreed(call, tensor, op.value).astype(dtypes.working(dtype)), is_mean

    @tracing.effect(_stacked)
    def all_gather(self, tensor: Tensor) -> Tensor:
        return self._gather(self._agreed("all_gather", tensor))._move(tensor.backend, tensor.dtype)

    @tracing.effect(_alike)
    def broadcast(self, tensor: Tensor, root: int = 0) -> Tensor:
        if not 0 <= operator.index(root) < self.size:
            raise ValueError(f"broadcast: root must be a rank below {self.size}, got {root}")
        result = self._broadcast(self._agreed("broadcast", tensor, f"root {root}"), root)
        return result._move(tensor.backend, tensor.dtype)

    def _agreed(self, call: str, tensor: Tensor, detail: str = "") -> Tensor:
        """The tensor off any tape, once it is known that the other ranks' are like it."""
        tensor = on_base(dispatch.expect_tensor(call, tensor))
        form = f"{tensor.dtype.type.__name__} {tensor.shape} {detail}".strip() + self._route(tensor)
        if len(set(self._group.meet(call, zlib.crc32(f"{form} {self._subject!a}".encode())))) > 1:
            forms, subjects = zip(*self.all_gather_object((form, self._subject)))
            check_same(call, "the parameter", subjects, SAME_LAYERS)
            check_same(call, "the input", forms, "they must be alike")
        self._group.last_backend = tensor.backend
        return tensor

    def _route(self, tensor: Tensor) -> str:
        """How the tensor travels, if not through MPI."""
        return ""

    def _reduce(self, tensor: Tensor, is_mean: bool) -> Tensor:
        source, (result, finish) = _on_host(tensor), _landing(tensor, tensor.shape)
        count = PIECE_BYTES // source.itemsize
        for start in range(0, len(source), count):
            piece = slice(start, start + count)
            self._reduce_piece(tensor, source[piece], result[piece], is_mean)
        return finish()

    def _reduce_piece(self, like: Tensor, source: Array, result: Array, is_mean: bool) -> None:
        """Each rank adds up one share, in the order of the ranks, and all gather the shares.

        That sends as many bytes as MPI's own all-reduce. But there the order of a sum may depend
        on the place in a bucket, and so on parameter ids, which differ from run to run.
        """
        rank, size, communicator = self.rank, self.size, self._group.communicator
        starts = [len(source) * other // size for other in range(size + 1)]
        counts = [end - start for start, end in itertools.pairwise(starts)]
        self._add_share(like, source, counts, result[starts[rank] : starts[rank + 1]], is_mean)
        if len(source) % size:
            wait(communicator.Iallgatherv(library().IN_PLACE, [result, counts]))
        else:  # up to three times as fast in MPICH
            wait(communicator.Iallgather(library().IN_PLACE, result))

    def _reduce_scatter(self, tensor: Tensor, is_mean: bool) -> Tensor:
        (result, finish), size = _landing(tensor, tensor.shape[1:]), self.size
        rows = _on_host(tensor).reshape(size, len(result))
        count = max(PIECE_BYTES // (rows.itemsize * size), 1)
        for start in range(0, len(result), count):
            source, own = rows[:, start : start + count].ravel(), result[start : start + count]
            self._add_share(tensor, source, [len(own)] * size, own, is_mean)
        return finish()

    def _add_share(
        self, like: Tensor, source: Array, counts: list[int], total: Array, is_mean: bool
    ) -> None:
        """Fill `total` with this rank's share of the sum. `source` has all shares end to end."""
        rank, size, communicator = self.rank, self.size, self._group.communicator
        starts = [0, *itertools.accumulate(counts)]
        own, length = slice(starts[rank], starts[rank + 1]), counts[rank]
        inbox, _ = _landing(like, ((size - 1) * length,))
        sent = [count * (other != rank) for other, count in enumerate(counts)]
        received = [length * (other != rank) for other in range(size)]
        places = [0, *itertools.accumulate(received[:-1])]
        wait(communicator.Ialltoallv([source, (sent, starts[:-1])], [inbox, (received, places)]))

        terms = list(inbox.reshape(size - 1, length))
        terms.insert(rank, source[own])
        with np.errstate(all="ignore"):
            np.add(terms[0], terms[1] if size > 1 else 0, out=total)
            for term in terms[2:]:
                total += term
            if is_mean:
                total /= size

    def _gather(self, tensor: Tensor) -> Tensor:
        source, (result, finish) = _on_host(tensor), _landing(tensor, (self.size, *tensor.shape))
        sent, received = source.view(np.uint8), result.view(np.uint8)
        if len(received) <= PIECE_BYTES:
            wait(self._group.communicator.Iallgather(sent, received))
        else:
            self._gather_in_pieces(sent.data, received.data, [len(sent)] * self.size)
        return finish()

    def _broadcast(self, tensor: Tensor, root: int) -> Tensor:
        result, finish = _landing(tensor, tensor.shape)
        if root == self.rank:
            result[...] = _on_host(tensor)
        self._broadcast_in_pieces(result.view(np.uint8).data, root)
        return finish()

    def _broadcast_in_pieces(self, data: memoryview, root: int) -> None:
        for start in range(0, len(data), PIECE_BYTES):
            wait(self._group.communicator.Ibcast(data[start : start + PIECE_BYTES], root))

    def _gather_in_pieces(self, own: memoryview, received: memoryview, sizes: list[int]) -> None:
        """Each rank in turn broadcasts its bytes into their place, so no offset is sent to MPI."""
        for rank, (size, end) in enumerate(zip(sizes, itertools.accumulate(sizes))):
            if rank == self.rank:
                received[end - size : end] = own
            self._broadcast_in_pieces(received[end - size : end], rank)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._group is self._group

    def __hash__(self) -> int:
        return hash(self._group)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rank={self.rank}, size={self.size})"

    def __deepcopy__(self, memo: Any) -> MpiCollective:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(
            "a collective, and so a replicated module, cannot be pickled; use into_record()"
        )


def _on_host(tensor: Tensor) -> Array:
    """The values, flat. Reading waits for a GPU, and copies nothing on the CPU."""
    return tensor.backend.to_numpy(tensor.backend._contiguous(tensor)).ravel()


def _landing(like: Tensor, shape: Shape) -> tuple[Array, Callable[[], Tensor]]:
    """Flat memory for MPI to fill, and the function that then makes a tensor of it."""
    backend, dtype = like.backend, like.dtype
    if type(like._value) is np.ndarray and backend._has_kernels:
        tensor = backend._empty(shape, dtype)
        return tensor._value.reshape(-1), lambda: tensor
    array = np.empty(shape, dtype)
    return array.reshape(-1), lambda: backend.from_numpy(array, dtype)
