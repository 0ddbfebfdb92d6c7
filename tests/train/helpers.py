"""Small models and runs, and ranks that are threads."""

import copy
import functools
import operator
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ruda
from ruda import Distribution, Module, NumpyBackend, Param, Tensor, nn
from ruda.data import DataLoader, default_collate
from ruda.optim import AdamW, CosineLr, ExponentialMovingAverage, GradientsParams, LossScaler
from ruda.tensor.random import Stream, using
from ruda.train import Learner


class Scalar(Module):
    def __init__(self, value, backend):
        self.w = Param(Tensor(value, backend))


def gradient(model, value):
    return GradientsParams.from_grads((model.w.value * value).backward(), model)


def linear_loss(model, batch):
    """Its gradient is the batch's mean."""
    return (model.w.value * batch).mean()


def bits(model):
    return {path: array.tobytes() for path, array in model.into_record().items()}


def noise(shape):
    return Tensor.random(shape, Distribution.normal(0, 0.1), NumpyBackend()).numpy()


def noisy_collate(samples):
    x, y = default_collate(samples)
    return x + noise(x.shape), y


def regression(model, batch):
    return nn.mse_loss(model(batch[0]), batch[1])


def noisy_run(backend, folder=None, loss=regression, seed=0, collective=None, **options):
    """A run with every kind of state, and 5 batches in an epoch: the learner and its loaders."""
    ruda.seed(seed)
    rows = np.random.RandomState(0).randn(26, 4)
    shared = {"collate": noisy_collate, "workers": 2, "collective": collective}
    size = 4 // (collective.size if collective else 1)
    train = DataLoader((rows[:20, :3], rows[:20, 3:]), size, shuffle=True, **shared)
    valid = DataLoader((rows[20:, :3], rows[20:, 3:]), size, **shared)
    model = nn.Sequential(
        nn.Linear(3, 6, backend=backend),
        nn.BatchNorm(6, backend=backend),
        nn.Dropout(0.3),
        nn.Linear(6, 1, backend=backend),
    )
    if collective:
        from ruda.distributed import replicate

        model = replicate(model, collective)
    optim = AdamW().init(loss_scaler=LossScaler(4.0, 2), average=ExponentialMovingAverage(model))
    options = {"accumulate": 3, "log_every": 2, "quiet": True} | options
    lr = CosineLr(0.05, 6)
    return (
        Learner(model, optim, lr, loss, folder=folder, collective=collective, **options),
        train,
        valid,
    )


def calling_at(call, action):
    """The loss function, which also runs `action` on its `call`-th batch, valid ones included."""
    calls = []

    def loss(model, batch):
        calls.append(None)
        if len(calls) == call:
            action()
        return regression(model, batch)

    return loss


class ThreadCollective:
    def __init__(self, rank, values, barrier):
        self.rank, self.size, self._values, self._barrier = rank, len(values), values, barrier

    def barrier(self):
        self._barrier.wait(20)

    def all_gather_object(self, value):
        self._values[self.rank] = value
        self.barrier()
        values = copy.deepcopy(self._values)
        self.barrier()
        return values

    def all_gather(self, tensor):
        return Tensor(
            np.stack(self.all_gather_object(tensor.numpy())), tensor.backend, tensor.dtype
        )

    def all_reduce(self, tensor, op):
        total = functools.reduce(operator.add, self.all_gather(tensor))
        return total / self.size if op == "mean" else total

    def broadcast(self, tensor, root=0):
        return self.all_gather(tensor)[root]


def on_ranks(size, function):
    """Each rank's `function(collective)`. Rank 0 is the main thread, which gets the signals."""
    values, barrier = [None] * size, threading.Barrier(size)

    def run(rank):
        try:
            with using(Stream(rank)):
                return function(ThreadCollective(rank, values, barrier))
        except threading.BrokenBarrierError as error:
            return error  # the rank that broke it raises
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        others = [pool.submit(run, rank) for rank in range(1, size)]
        results = [run(0), *(other.result() for other in others)]
    assert not barrier.broken, "the ranks made different calls"
    return results
