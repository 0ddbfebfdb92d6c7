"""Files of format version 1, which every release must open. Never write them again.

A change that breaks one of these tests needs a migration in `ruda/record/migrations.py`.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ruda
from ruda import Autodiff, Module, NumpyBackend, Param, RunningState, Tensor
from ruda.data import DataLoader
from ruda.optim import (
    LBFGS,
    Adam,
    ExponentialMovingAverage,
    GradientsAccumulator,
    GradientsParams,
    LossScaler,
    OptimizerChoice,
    ParamGroup,
    PlateauLr,
    Sgd,
)
from ruda.record import load_any
from ruda.train import Learner, TrainingRecord
from tests.train.helpers import Scalar, gradient, linear_loss, on_ranks

FOLDER = Path(__file__).parent
CPU = Autodiff(NumpyBackend())


class Tied(Module):
    def __init__(self, backend):
        self.first = Param(Tensor.zeros((2, 2), backend))
        self.rest = [self.first, RunningState(Tensor.zeros(1, backend))]


def adam(model):
    average, rule = ExponentialMovingAverage(model, 0.5), OptimizerChoice.right(Adam(epsilon=1e-8))
    return rule.init(groups=[ParamGroup("w")], loss_scaler=LossScaler(1.0, 2), average=average)


def plateau():
    return PlateauLr(1.0, factor=0.5, patience=0).with_warmup(1)


def loader():
    return DataLoader(np.arange(1.0, 7), 2, shuffle=True)


def read(name):
    return load_any(FOLDER / f"{name}.ruda")


def test_the_files_are_of_version_1():
    assert {path.read_bytes()[:17] for path in FOLDER.glob("*.ruda")} == {
        b"\xabruda.record\xce\0\0\0\1"
    }


def test_plain_data():
    tree = read("plain")
    assert tree["scalars"] == [None, True, -3, 2**70, 0.1, "é", b"\0\xff", (1, [2])]
    assert (type(tree["numpy"]), tree["numpy"]) == (np.float32, 1.5)
    assert len(tree["arrays"]) == 12
    for name, array in tree["arrays"].items():
        assert_array_equal(array, np.arange(6).reshape(2, 3).astype(name), strict=True)
    assert (tree["empty"].shape, tree["0-d"].shape, tree["0-d"]) == ((0, 2), (), 7)


@pytest.mark.parametrize("name", ["module", "module_half"])
def test_module(backend, name):
    model = Tied(backend).load_file(FOLDER / f"{name}.ruda")
    assert model.first.value.tolist() == [[1, 2], [3, 4.5]]
    assert (model.first.id, model.rest[0].id, model.rest[1].value.tolist()) == (1, 1, [-8])


def test_optimizer(backend):
    """After a gradient of 1 at the rate 0.1, from w = 1."""
    model = Scalar(0.9, backend)
    optim = adam(model).load_record(read("optimizer"), model)
    model = optim.step(0.1, model, gradient(model, -1.0))
    assert model.w.value.item() == pytest.approx(0.905263, abs=1e-6)
    assert optim.loss_scaler.loss_scale == 2
    assert_allclose(optim.to_record().average["values"]["w"], (0.95 + 0.905263) / 2, 1e-6)


def test_optimizer_with_a_master_weight(make_backend):
    """After a step too small for float16: a second one is enough to show."""
    model = Scalar(1.0, Autodiff(make_backend(float_dtype="float16")))
    optim = Sgd().init().load_record(read("optimizer_master"), model)
    assert optim.step(2e-4, model, gradient(model, 1.0)).w.value.item() == 1 - 2**-11


def test_lbfgs(backend):
    """After two iterations on w² from 5, its history knows the curvature."""
    model = Scalar(2.25, backend)
    optim = LBFGS(max_iter=1).init().load_record(read("lbfgs"), model)
    model, _ = optim.step(1.0, model, lambda x: x.w.value**2)
    assert model.w.value.item() == pytest.approx(0, abs=1e-6)


def test_gradients(backend):
    id = ruda.ParamId(1)
    assert GradientsParams.from_record(read("gradients"), backend).get(id).tolist() == [1, -2]
    window = GradientsAccumulator().load_record(read("accumulator"), backend)
    assert (window.count, window.weight, window.mean().get(id).item()) == (2, 4, 2.5)


def test_average(backend):
    average = ExponentialMovingAverage(Scalar(0.0, backend)).load_record(read("average"))
    assert average.model().w.value.item() == 2


def test_loss_scaler():
    assert LossScaler().load_record(read("loss_scaler")).loss_scale == 512


def test_schedule():
    lr = plateau().load_record(read("schedule"))
    assert lr.rate == 0.5
    lr.schedulers[1].observe(3.5)  # no gain on the saved best of 3
    assert lr.rate == 0.25


def test_random_stream(device):
    ruda.set_random_state(read("random"))
    assert Tensor.random(4, ruda.Distribution.uniform(0, 1000), device, "int64").tolist() == [
        999,
        751,
        98,
        347,
    ]


def test_loader():
    assert [batch.tolist() for batch in loader().load_record(read("loader"))] == [
        [2.0, 5.0],
        [6.0, 4.0],
    ]


def test_training_record_of_two_ranks():
    record = TrainingRecord.load_file(FOLDER / "training.ruda")
    assert record.data == {"step": 1}

    def restore(collective):
        models, window = {"scalar": Scalar(0.0, CPU), "tied": Tied(CPU)}, GradientsAccumulator()
        parts = {"optim": adam(models["scalar"]), "window": window, "lr": plateau()}
        models = record.restore(models, collective=collective, **parts, loader=loader())
        assert models["tied"].first.value.tolist() == [[1, 2], [3, 4.5]]
        model = parts["optim"].step(0.1, models["scalar"], gradient(models["scalar"], -1.0))
        assert model.w.value.item() == pytest.approx(0.905263, abs=1e-6)
        pending, running = window.mean().get(model.w.id), models["tied"].rest[1].value
        return pending.item(), running.item(), ruda.random_state()["seed"], parts["lr"].rate

    assert on_ranks(2, restore) == [(1, 10, 0, 0.5), (3, 11, 1, 0.5)]


def test_learner_checkpoint(backend, tmp_path):
    """Stopped after the first batch of epoch 2. An epoch is one update, with the gradient 3.5."""
    shutil.copy(FOLDER / "learner.ruda", tmp_path / "checkpoint-000001.ruda")
    options = {"folder": tmp_path, "accumulate": 3}
    learner = Learner(Scalar(9.0, backend), Sgd().init(), 1.0, linear_loss, **options)
    assert learner.fit(loader(), epochs=2).w.value.item() == -7
    assert [(row["step"], row["train_loss"]) for row in learner.history] == [(3, 0), (6, -12.25)]
