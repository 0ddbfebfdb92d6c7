import gc
import io
import json
import math
import signal
import sys

import numpy as np
import pytest

from ruda import Autodiff, NumpyBackend, Tensor, nn
from ruda.data import DataLoader
from ruda.optim import AdamW, ExponentialLr, GradientsParams, LossScaler, PlateauLr, Sgd
from ruda.record import RecorderError
from ruda.train import Learner, accuracy, display
from tests.garbage import without_collections
from tests.train.helpers import Scalar, bits, linear_loss, noisy_run, regression
from tests.train.test_checkpoints import fill_disk

CPU = Autodiff(NumpyBackend())


def descent(backend=CPU, lr=0.1, loss=linear_loss, **options):
    return Learner(Scalar(0.0, backend), Sgd().init(), lr, loss, **options)


def ones(length=1):
    return DataLoader(np.ones(length), 1)


@pytest.mark.parametrize("compile", [False, True])
def test_the_end_of_an_epoch_closes_the_window(backend, compile):
    learner = descent(backend, ExponentialLr(0.1, 0.1), accumulate=2, compile=compile)
    assert learner.fit(ones(5), epochs=1).w.value.item() == pytest.approx(-0.111)


@pytest.mark.parametrize("compile", [False, True])
def test_gradients_and_metrics_are_weighted_by_count(backend, compile):
    def loss(model, batch):
        count = (batch != 0).sum()
        return {
            "loss": (model.w.value * batch).sum() / count,
            "x": batch.sum() / count,
            "count": count,
        }

    tokens = DataLoader(np.array([[1.0, 0, 0], [3, 3, 3]]), 1)
    learner = descent(backend, 1.0, loss, accumulate=2, compile=compile)
    assert learner.fit(tokens, epochs=1).w.value.item() == -2.5
    assert learner.history == [{"epoch": 1, "step": 2, "lr": 1.0, "train_loss": 0, "train_x": 2.5}]
    assert learner.evaluate(tokens) == {"loss": -6.25, "x": 2.5}


def test_the_count_defaults_to_the_samples_and_the_loss_scale_is_applied(backend):
    optim = Sgd().init(loss_scaler=LossScaler(1024.0))
    learner = Learner(Scalar(1.0, backend), optim, 1.0, linear_loss, accumulate=3)
    train, valid = (DataLoader(np.arange(1.0, 6), 2) for _ in range(2))
    assert learner.fit(train, valid, epochs=1).w.value.item() == -2
    assert (learner.history[0]["train_loss"], learner.history[0]["valid_loss"]) == (3, -6)


def test_it_does_what_the_plain_loop_does(backend):
    rows = np.random.RandomState(0).randn(10, 3)
    batches = DataLoader((rows[:, :2], rows[:, 2:]), 4, shuffle=True)
    model, optim = nn.Linear(2, 1, backend=backend), AdamW().init()
    learner = Learner(model, AdamW().init(), 0.1, regression)
    for _ in range(3):
        for x, y in batches:
            loss = nn.mse_loss(model(Tensor(x, backend)), Tensor(y, backend))
            model = optim.step(0.1, model, GradientsParams.from_grads(loss.backward(), model))
    _ = learner.fit(batches, epochs=1)
    list(batches), learner.evaluate(batches)  # neither moves the run
    assert bits(learner.fit(batches, epochs=3)) == bits(model)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_compiled_equals_eager(backend64, accumulate):
    results = []
    for compile in (False, True):
        learner, train, valid = noisy_run(backend64, accumulate=accumulate, compile=compile)
        weights = learner.fit(train, valid, epochs=2).into_record()
        # The first bias has no gradient but rounding noise, which Adam magnifies.
        results.append([weights["0.weight"], weights["1.running_var"]])
        results[-1] += [row["train_loss"] for row in learner.history]
    for eager, compiled in zip(*results, strict=True):
        np.testing.assert_allclose(compiled, eager, rtol=1e-9)


def distance(model, batch):
    """w falls by the rate in each epoch, and is best at -2."""
    return {"loss": linear_loss(model, batch), "closeness": -(model.w.value + 2).abs()}


@pytest.mark.parametrize("has_folder", [False, True])
def test_early_stopping_and_the_best_model(tmp_path, has_folder, capsys):
    options = {"monitor": "closeness", "mode": "max", "patience": 3, "keep": 1}
    options["folder"] = tmp_path if has_folder else None
    learner = descent(CPU, 1.0, distance, **options)
    with pytest.raises(ValueError, match="no epoch has a finite 'closeness'"):
        learner.best_model()
    for _ in range(2):  # a run that has stopped stays stopped
        assert learner.fit(ones(), ones(), epochs=9).w.value.item() == -5
        assert learner.best_model().w.value.item() == -2
        assert capsys.readouterr().out.endswith("stopped early: epoch 2 was the best\n")
        learner = descent(CPU, 1.0, distance, **options) if has_folder else learner


def test_a_plateau_schedule_sees_the_monitored_metric():
    lr = PlateauLr(1.0, "max", factor=0.5, patience=0).with_warmup(0)
    learner = descent(CPU, lr, distance, monitor="closeness", mode="max")
    assert learner.fit(ones(), ones(), epochs=5).w.value.item() == -3.75


def test_the_log_is_strict_json_lines(tmp_path):
    def loss(model, batch):
        return {"loss": linear_loss(model, batch), "odd": math.nan}

    descent(CPU, 1.0, loss, folder=tmp_path, log_every=2).fit(ones(4), epochs=1)
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    rows = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    expected = [("step", 2, -0.5, None), ("step", 4, -2.5, None), ("epoch", 4, -1.5, None)]
    assert [(x["kind"], x["step"], x["train_loss"], x["train_odd"]) for x in rows] == expected


def test_tensorboard_gets_the_metrics(tmp_path):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    descent(CPU, 1.0, folder=tmp_path, tensorboard=True).fit(ones(2), ones(), epochs=2)
    (path,), found = (tmp_path / "tensorboard").iterdir(), []
    data = path.read_bytes()
    while data:  # a length, a checksum, an event and a checksum
        end = 12 + int.from_bytes(data[:8], "little")
        event, data = events.Event.FromString(data[12:end]), data[end + 4 :]
        values = event.summary.value
        found += [(event.step, x.simple_value) for x in values if x.tag == "epoch/valid_loss"]
    assert found == [(2, -2), (4, -4)]


def test_the_plot_has_a_panel_for_each_metric(tmp_path, monkeypatch):
    figure, saved = pytest.importorskip("matplotlib.figure"), []
    learner = descent(CPU, 1.0, distance)
    with pytest.raises(ValueError, match="call fit first"):
        learner.plot(tmp_path / "curves.png")
    learner.fit(ones(), ones(), epochs=2)
    learner.plot(tmp_path / "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.setattr(figure.Figure, "savefig", lambda self, *_, **__: saved.append(self))
    learner.plot("unused.png")
    curves = {x.get_title(): [list(line.get_ydata()) for line in x.lines] for x in saved[0].axes}
    assert curves == {"loss": [[0, -1], [-1, -2]], "closeness": [[-2, -1], [-1, 0]]}


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(ImportError, match=r"ruda\[train\]"):
        descent(folder=tmp_path, tensorboard=True).fit(ones(), epochs=1)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("screen", ["log", "terminal without rich"])
def test_plain_lines(monkeypatch, screen):
    monkeypatch.setattr(sys, "stdout", io.StringIO() if screen == "log" else Terminal())
    monkeypatch.setattr(display, "_PLAIN_SECONDS", 0)
    if screen != "log":
        monkeypatch.setitem(sys.modules, "rich", None)
    descent(CPU, 1.0).fit(ones(2), epochs=1)
    descent(quiet=True).fit(ones(2), epochs=1)
    assert sys.stdout.getvalue().splitlines() == [
        "epoch 1/1  batch 1/2  loss 0",
        "epoch 1/1  batch 2/2  loss -0.5",
        "epoch 1/1  step 2  lr 1  train_loss -0.5",
    ]


def test_a_terminal_gets_a_bar(monkeypatch):
    pytest.importorskip("rich")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_INTERACTIVE", "1")
    monkeypatch.setattr(sys, "stdout", Terminal())
    descent(CPU, 1.0).fit(ones(2), epochs=1)
    assert "2/2" in sys.stdout.getvalue().partition("\x1b[")[2]
    assert sys.stdout.getvalue().endswith("epoch 1/1  step 2  lr 1  train_loss -0.5\n")


@pytest.mark.parametrize("epochs", [1, 9])
def test_a_failed_checkpoint_ends_the_run(tmp_path, monkeypatch, epochs):
    fill_disk(monkeypatch)
    learner, handler = descent(folder=tmp_path), signal.getsignal(signal.SIGINT)
    with pytest.raises(RecorderError, match="No space left"):
        learner.fit(ones(), epochs=epochs)
    assert len(learner.history) == min(epochs, 2)
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulate": 0}, "accumulate must be"),
        ({"lr": -1}, "lr must be"),
        ({"monitor": "accuracy"}, 'mode="min" or "max"'),
        ({"lr": PlateauLr(1.0, "max")}, "mode='min'"),
        ({"checkpoint_every": 5}, "need a folder"),
        ({"backend": NumpyBackend()}, "no parameter can learn"),
        ({"loss": None}, "a loss function"),
        ({"loss": lambda model, x: 1.0}, "must return a Tensor"),
        ({"loss": lambda model, x: model.w.value * x.broadcast_to(2)}, r"'loss' has shape \(2,\)"),
        ({"loss": lambda model, x: {"loss": model.w.value, "tag": "a"}}, "'tag' is a str"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=f"^Learner: .*{message}"):
        descent(**options).fit(ones(), epochs=1)


def test_bad_loaders():
    with pytest.raises(TypeError, match="DataLoader, got a list"):
        descent().fit([np.ones(1)], epochs=1)
    with pytest.raises(ValueError, match="one loader"):
        descent().fit(*[ones()] * 2, epochs=1)


def test_accuracy(device):
    logits = Tensor([[[0.0, 1], [1, 0], [2, 3]]], device)
    assert accuracy(logits, Tensor([[1, 1, 1]], device)).item() == 2 / 3
    with pytest.raises(ValueError, match=r"need targets of shape \(1, 3\), got \(3,\)"):
        accuracy(logits, Tensor([1, 1, 1], device))


@pytest.mark.slow
@pytest.mark.parametrize("compile", [False, True])
def test_memory_is_flat_over_10_000_steps(tmp_path, compile):
    rows = np.random.RandomState(0).randn(4000, 9)
    train = DataLoader((rows[:, :8], rows[:, 8:]), 4, shuffle=True, workers=1)
    model = nn.Sequential(
        nn.Linear(8, 8, backend=CPU), nn.BatchNorm(8, backend=CPU), nn.Linear(8, 1, backend=CPU)
    )
    options = {"accumulate": 2, "folder": tmp_path, "checkpoint_every": 333, "compile": compile}
    learner = Learner(model, AdamW().init(), 1e-3, regression, **options)
    learner.fit(train, epochs=1)
    gc.collect()
    with without_collections():  # so that cycles count as a leak
        learner.fit(train, epochs=3)  # which refills the free lists that `collect` has emptied
        before = sys.getallocatedblocks()
        learner.fit(train, epochs=13)
        grown = sys.getallocatedblocks() - before
    assert learner.history[-1]["step"] == 13_000
    assert grown < 5_000  # one object kept by each update, let alone each batch, would exceed it
