"""The collective's own calls, and `all_reduce` of gradients."""

import copy
import functools
import operator

import numpy as np
from pytest import MonkeyPatch, raises

import ruda
from ruda import NumpyBackend, ParamId, Tensor
from ruda.distributed import CollectiveError, MpiCollective, ReduceOperation, mpi, replicate
from ruda.kernel.cpu.program import usable_cores
from ruda.optim import GradientsParams
from tests.distributed.helpers import BACKEND, Weights, counted, gradients


def check_ranks_share_out_the_cores(collective, folder):
    assert ruda.num_threads() == max(usable_cores() // collective.size, 1)
    assert collective.all_gather_object(collective.local_rank) == list(range(collective.size))


def check_tensors(collective, folder, backend=BACKEND):
    rank, size = collective.rank, collective.size
    for shape in [(), (0, 2), (1,), (5, 7), (3, 4)]:
        for dtype in ["float64", "float32", "int64", "int16"]:
            generator = np.random.default_rng(0)
            arrays = [(generator.normal(size=shape) * 99).astype(dtype).T for _ in range(size)]
            tensor = Tensor(np.array(arrays[rank].T), backend, dtype).T
            total = functools.reduce(operator.add, arrays)
            results = [
                (collective.all_reduce(tensor, "sum"), total),
                (collective.all_gather(tensor), np.stack(arrays)),
                (collective.broadcast(tensor, size - 1), arrays[-1]),
                (tensor, arrays[rank]),
            ]
            if "float" in dtype:
                results.append((collective.all_reduce(tensor, ReduceOperation.Mean), total / size))
            for result, expected in results:
                assert result.backend == backend
                np.testing.assert_array_equal(result.numpy(), expected, strict=True)
    assert collective.all_reduce(Tensor([6e4], backend, "float16"), "mean").tolist() == [6e4]
    assert collective.broadcast(Tensor([rank == 0], backend)).tolist() == [True]


class Limited:
    """A communicator that refuses more than `limit` bytes in a call, as MPI 3 does at 2 GiB."""

    def __init__(self, communicator, limit):
        self.communicator, self.limit = communicator, limit

    def __getattr__(self, name):
        def call(*arguments):
            for argument in arguments:
                data = argument[0] if isinstance(argument, list) else argument
                if isinstance(data, np.ndarray | memoryview | bytes):
                    assert memoryview(data).nbytes <= self.limit, name
            return getattr(self.communicator, name)(*arguments)

        return call


def check_large_messages_go_in_pieces(collective, folder):
    with MonkeyPatch.context() as patch:
        patch.setattr(mpi, "PIECE_BYTES", 44)  # which ends inside an element
        limited = Limited(collective._group.communicator, 64)  # a rank's inbox is rounded up
        patch.setattr(collective._group, "communicator", limited)
        check_tensors(collective, folder)
        values = [list(range(rank * 150)) for rank in range(collective.size)]
        assert collective.all_gather_object(values[collective.rank]) == values


def check_bad_input(collective, folder):
    one = Tensor([1], BACKEND)
    with raises(ValueError, match='"sum" or "mean"'):
        GradientsParams().all_reduce(collective, "max")
    with raises(TypeError, match="mean of int64"):
        collective.all_reduce(one, "mean")
    with raises(ValueError, match="root"):
        collective.broadcast(one, collective.size)
    with raises(TypeError, match="communicator"):
        MpiCollective(2)
    with raises(TypeError, match="collective"):
        Weights(a=1).a.set_distributed(True)
    with raises(TypeError, match="replicate"):
        replicate(collective, Weights(a=1))


def check_calls_that_differ_raise_on_every_rank(collective, folder):
    is_first = collective.rank == 0
    with raises(CollectiveError, match=r"float64 \(1,\) sum on rank 0, but float64 \(2,\)"):
        collective.all_reduce(Tensor.ones(1 + collective.rank, BACKEND), "sum")
    with raises(CollectiveError, match="same calls"):
        collective.barrier() if is_first else collective.all_gather_object(1)
    with raises(CollectiveError, match="op is sum on rank 0, but mean"):
        GradientsParams().all_reduce(collective, "sum" if is_first else "mean")


def check_a_part_of_the_ranks(collective, folder):
    from mpi4py import MPI

    part = MpiCollective(MPI.COMM_WORLD.Split(collective.rank % 2))
    members = range(collective.rank % 2, collective.size, 2)
    assert part != collective and copy.deepcopy(collective) == MpiCollective()
    assert part.all_reduce(Tensor(collective.rank, BACKEND), "sum").item() == sum(members)


def check_ranks_hold_different_gradients(collective, folder):
    model = replicate(Weights(a=0, b=0, c=0), collective)
    held = [{"a": 2}, {"b": 6, "a": 4}, {}][collective.rank]  # the third rank has none at all
    for op, divisor in [("sum", 1), ("mean", collective.size)]:
        grads = gradients(model, **held).all_reduce(MpiCollective(), op)
        assert grads.get(model.a.id).item() == grads.get(model.b.id).item() == 6 / divisor
        assert grads.get(model.c.id) is None


def check_another_shape_is_named_on_every_rank(collective, folder):
    model = replicate(Weights(a=[0, 0], b=0), collective)
    grads = gradients(model, a=[1] * (2 + (collective.rank == 1)), b=1)
    with raises(CollectiveError, match=rf"{model.a.id} has shape \(2,\).*rank 0.*\(3,\).*rank 1"):
        grads.all_reduce(collective, "sum")
    with raises(CollectiveError, match="step: the gradient of a has shape"):
        model = ruda.optim.Sgd().init().step(0.1, model, grads)
    assert grads.get(model.b.id).item() == 1


def check_buckets(collective, folder):
    """Many sizes and dtypes on two devices, registered in another order on each rank."""
    forms = [((3, 5), "float32"), ((), "float64"), ((0,), "float32"), ((4,), "float16")] * 5
    forms += [((30_001,), "float64")] * 15 + [((301, 401), "float32")]
    grads, total = GradientsParams(), collective.size * (collective.size + 1) // 2

    def values(number):
        return np.arange(np.prod(forms[number][0])).reshape(forms[number][0]) + number

    for number in np.random.default_rng(collective.rank).permutation(len(forms)):
        array = values(number) * (collective.rank + 1)
        grads.register(ParamId(number), Tensor(array, NumpyBackend(number % 2), forms[number][1]))
    sent, listings = counted(collective, "all_reduce"), counted(collective, "all_gather_object")
    assert grads.all_reduce(collective, "sum") is grads
    assert (len(sent), len(listings)) == (4, 1)
    for number, (_, dtype) in enumerate(forms):
        grad = grads.get(ParamId(number))
        assert (grad.backend, grad.dtype) == (NumpyBackend(number % 2), dtype.replace("16", "32"))
        np.testing.assert_array_equal(grad.numpy(), values(number) * total)
