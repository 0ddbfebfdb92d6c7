"""NCCL's calls over the stand-in for CuPy, carried by MPI. It says nothing about a real GPU."""

import collections
import functools
import operator

import numpy as np

from tests.gpu import stand_in

calls = collections.Counter()
NCCL_SUM, NCCL_UINT8, NCCL_INT64, NCCL_FLOAT32, NCCL_FLOAT64 = 0, 1, 4, 7, 8
_DTYPES = {NCCL_UINT8: "u1", NCCL_INT64: "i8", NCCL_FLOAT32: "f4", NCCL_FLOAT64: "f8"}


def get_unique_id():
    return np.random.default_rng().bytes(128)


def _everyones(value):
    from mpi4py import MPI

    return MPI.COMM_WORLD.allgather(value)


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        assert _everyones((ndev, commId, rank)) == [(ndev, commId, x) for x in range(ndev)]
        self._device, self._size, self._rank = stand_in._current.device, ndev, rank

    def _run(self, name, combine, source, target, count, datatype, stream):
        assert stream == stand_in.Stream.null.ptr and self._device == stand_in._current.device
        calls[name] += 1
        dtype = np.dtype(_DTYPES[datatype])
        sent = stand_in._bytes(source, count * dtype.itemsize, self._device).view(dtype)
        result = combine(_everyones(sent))
        stand_in._bytes(target, result.nbytes, self._device)[:] = result.view(np.uint8)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        assert op == NCCL_SUM
        total = functools.partial(functools.reduce, operator.add)
        self._run("allReduce", total, sendbuf, recvbuf, count, datatype, stream)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        assert op == NCCL_SUM

        def own(everyones):
            return functools.reduce(operator.add, everyones).reshape(self._size, -1)[self._rank]

        self._run("reduceScatter", own, sendbuf, recvbuf, recvcount * self._size, datatype, stream)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        self._run("allGather", np.concatenate, sendbuf, recvbuf, count, datatype, stream)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        roots = operator.itemgetter(root)
        self._run("broadcast", roots, sendbuff, recvbuff, count, datatype, stream)
