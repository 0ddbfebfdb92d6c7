"""Trains a small model: beside the reference, across a resume, and against the clock."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from .. import nn
from ..autodiff import Autodiff
from ..capture import compile
from ..data import DataLoader
from ..module import Module
from ..optim import AdamW, GradientClipping, GradientsParams, OptimizerAdaptor
from ..tensor import Backend, Tensor, seed
from ..tensor.protocol import Array
from ..train import Learner
from .reference import Mismatch, Reference, compare

LR, STEPS, TIMED_STEPS = 0.01, 4, 9
ROWS, WIDTH, HIDDEN, CLASSES = 64, 48, 96, 10


def _model(backend: Backend) -> Module:
    seed(0)
    return nn.Sequential(
        nn.Linear(WIDTH, HIDDEN, backend=Autodiff(backend)),
        nn.LayerNorm(HIDDEN, backend=Autodiff(backend)),
        nn.Gelu(),
        nn.Dropout(0.1),
        nn.Linear(HIDDEN, CLASSES, backend=Autodiff(backend)),
    )


def _optimizer() -> OptimizerAdaptor:
    return AdamW().init(grad_clipping=GradientClipping.global_norm(1.0))


def _data(rows: int = ROWS) -> tuple[Array, Array]:
    x = np.random.default_rng(0).standard_normal((rows, WIDTH), "float32")
    return x, x[:, :CLASSES].argmax(1)


def _loss(model: Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return nn.cross_entropy(model(batch[0]), batch[1])


def _step(model: Module, optim: OptimizerAdaptor, x: Tensor, y: Tensor) -> tuple[Module, Tensor]:
    loss = _loss(model, (x, y))
    return optim.step(LR, model, GradientsParams.from_grads(loss.backward(), model)), loss


def _steps(backend: Backend, is_compiled: bool) -> Iterator[tuple[Module, float]]:
    """Every backend starts from the same weights, and draws the same dropout."""
    model, optim, data = _model(Reference()).fork(Autodiff(backend)), _optimizer(), _data()
    step: Callable[..., tuple[Module, Tensor]] = compile(_step, enabled=is_compiled)
    while True:
        model, loss = step(model, optim, *(Tensor(x, backend) for x in data))
        yield model, loss.item()


def check_steps(backend: Backend, is_compiled: bool) -> None:
    start = _model(Reference()).into_record()
    wanted = list(itertools.islice(_steps(Reference(), is_compiled=False), STEPS))
    got = list(itertools.islice(_steps(backend, is_compiled), STEPS))
    compare("the loss", np.array([x for _, x in got]), np.array([x for _, x in wanted]), 1e-4)
    ends = got[-1][0].into_record(), wanted[-1][0].into_record()
    for path in start:  # AdamW magnifies the rounding of a gradient that is nearly 0
        own, exact = (end[path] - start[path] for end in ends)
        compare(f"the change of {path}", own, exact, 1e-2)


def check_resume(backend: Backend) -> None:
    def fit(folder: Path, epochs: int) -> dict[str, bytes]:
        learner = Learner(_model(backend), _optimizer(), LR, _loss, folder=folder, quiet=True)
        model = learner.fit(DataLoader(_data(2 * ROWS), ROWS, shuffle=True), epochs=epochs)
        return {path: array.tobytes() for path, array in model.into_record().items()}

    with tempfile.TemporaryDirectory() as folder:
        fit(Path(folder, "parts"), 1)
        resumed, whole = (fit(Path(folder, name), 2) for name in ("parts", "whole"))
    if others := [path for path in whole if resumed[path] != whole[path]]:
        raise Mismatch(f"a resumed run ends with other bits in {others[0]}")


def time_step(backend: Backend) -> str:
    def milliseconds(is_compiled: bool) -> float:
        steps, times = _steps(backend, is_compiled), []
        for _ in range(STEPS + TIMED_STEPS):
            start = time.perf_counter()
            next(steps)
            times.append(time.perf_counter() - start)
        return statistics.median(times[STEPS:]) * 1e3

    times = f"{milliseconds(False):.2f} ms eager, {milliseconds(True):.2f} ms compiled"
    return f"{times}, for an MLP of {WIDTH}-{HIDDEN}-{CLASSES} on {ROWS} rows"
