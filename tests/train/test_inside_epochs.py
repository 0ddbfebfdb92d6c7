"""Validation, callbacks and stops inside an epoch, which on a stream may never end."""

import io
import itertools
import json
import signal
import sys

import numpy as np
import pytest

from ruda.data import DataLoader
from ruda.optim import PlateauLr
from ruda.train import display
from tests.train.classifier import TRAIN, VALID, expected, learner, loader, logits_of
from tests.train.helpers import bits, calling_at, noise, noisy_run, on_ranks
from tests.train.test_learner import CPU, Terminal, descent, distance, ones
from tests.train.test_resume import interrupt, log_of, outcome


def steps(rows):
    return [(row["epoch"], row["step"]) for row in rows]


@pytest.mark.parametrize(
    ("accumulate", "due"), [(1, [2, 4, 5, 6, 8, 10, 12, 14, 15]), (3, [3, 5, 8, 10, 13, 15])]
)
def test_validations_and_callbacks_change_nothing_in_training(accumulate, due):
    def busy(learner, row):
        noise(3), learner.evaluate(valid)

    weights, rows = outcome(*noisy_run(CPU, accumulate=accumulate))
    run, train, valid = noisy_run(CPU, accumulate=accumulate, eval_every=2, callbacks=[busy])
    assert outcome(run, train, valid)[0] == weights
    assert [row["step"] for row in run.history] == due
    assert [row for row in run.history if row["step"] % 5 == 0] == rows


# The loss function's calls 4 and 5 are the validation after the third batch.
@pytest.mark.parametrize("call", [3, 4, 6, 13])
@pytest.mark.parametrize("has_folder", [True, False])
def test_ctrl_c_loses_no_validation_and_repeats_none(tmp_path, call, has_folder):
    straight = outcome(*noisy_run(CPU, tmp_path / "straight", eval_every=3))
    run = noisy_run(
        CPU, tmp_path if has_folder else None, calling_at(call, interrupt), eval_every=3
    )
    with pytest.raises(KeyboardInterrupt):
        outcome(*run)
    run = noisy_run(CPU, tmp_path, seed=1, eval_every=3) if has_folder else run
    assert outcome(*run) == straight
    assert not has_folder or log_of(tmp_path) == log_of(tmp_path / "straight")


def endless():
    return DataLoader(itertools.repeat(1.0), 1)


@pytest.mark.parametrize("has_folder", [False, True])
def test_patience_and_the_best_model_on_an_endless_stream(tmp_path, has_folder, capsys):
    options = {"monitor": "valid_closeness", "mode": "max", "patience": 3, "eval_every": 2}
    options |= {"folder": tmp_path if has_folder else None, "keep": 1}
    run = descent(CPU, 0.5, distance, **options)
    for _ in range(2):  # a run that has stopped stays stopped
        assert run.fit(endless(), ones(), epochs=1).w.value.item() == -5
        assert run.best_model().w.value.item() == -2
        assert capsys.readouterr().out.endswith("stopped early: step 4 was the best\n")
        run = descent(CPU, 0.5, distance, **options) if has_folder else run


def test_a_plateau_sees_each_validation():
    lr = PlateauLr(1.0, "max", factor=0.5, patience=0)
    run = descent(CPU, lr, distance, monitor="closeness", mode="max", eval_every=1)
    assert run.fit(ones(5), ones(), epochs=1).w.value.item() == -3.75


def test_callbacks_get_the_logs_rows_once_those_are_saved(tmp_path):
    rows, best = [], []

    def note(run, row):
        rows.append(row)
        if row["kind"] != "step":
            best.append(run.best_model().w.value.item())

    options = {"folder": tmp_path, "log_every": 2, "eval_every": 3, "callbacks": [note]}
    descent(CPU, 1.0, **options).fit(ones(4), ones(), epochs=1)
    assert rows == [json.loads(line) for line in log_of(tmp_path).splitlines()]
    assert [row["kind"] for row in rows] == ["step", "eval", "step", "epoch"] and best == [-3, -4]


@pytest.mark.parametrize(("step", "ends"), [(3, [(1, 3)]), (4, [(1, 4)]), (5, [(1, 4), (2, 5)])])
@pytest.mark.parametrize("by_callback", [False, True])
def test_a_stop_closes_the_window_validates_and_can_be_gone_on_from(
    tmp_path, step, ends, by_callback
):
    stop = [lambda run, row: row["step"] == step and run.stop()] if by_callback else []
    run = descent(CPU, 1.0, folder=tmp_path, accumulate=2, log_every=1, callbacks=stop)
    model = run.fit(ones(4), ones(), epochs=9, max_steps=None if by_callback else step)
    assert model.w.value.item() == run.history[-1]["valid_loss"] == -((step + 1) // 2)
    again = descent(CPU, 1.0, folder=tmp_path)
    assert bits(again.fit(ones(4), ones(), epochs=9, max_steps=step)) == bits(model)
    assert steps(again.history) == steps(run.history) == ends
    run.fit(ones(4), ones(), epochs=2)
    assert steps(run.history)[-1] == (2, 8)


def test_a_stream_trains_as_the_same_samples_with_a_length_do():
    runs = [learner(accumulate=2), learner(accumulate=2)]
    for run, is_stream in zip(runs, (False, True)):
        run.fit(loader(TRAIN, None, is_stream), loader(VALID, None, is_stream), epochs=2)
    assert (bits(runs[0].model), runs[0].history) == (bits(runs[1].model), runs[1].history)


def test_a_row_of_a_stream_is_of_the_batches_since_the_last():
    run = learner(0.0, eval_every=2)
    run.fit(loader(TRAIN, is_stream=True), loader(VALID), epochs=1, max_steps=4)
    values = expected(logits_of(run.model, TRAIN[0][12:24]), TRAIN[1][12:24], "train_")
    assert {name: run.history[1][name] for name in values} == pytest.approx(values, rel=1e-12)


@pytest.mark.parametrize("ranks", [1, 3])
def test_an_endless_stream_resumes_exactly(tmp_path, ranks):
    def fit(collective, folder=None, stop_at=None):
        def stop(_, row):
            if row["step"] == stop_at and collective.rank == 0:
                signal.raise_signal(signal.SIGINT)

        samples = itertools.cycle(zip(*TRAIN))  # which can be read only once
        options = {"shuffle": True, "shuffle_buffer": 8, "seed": 0, "collective": collective}
        train = DataLoader(samples, 2, workers=1, **options)
        options = {"eval_every": 4, "accumulate": 2, "log_every": 1, "callbacks": [stop]}
        run = learner(collective=collective, folder=folder, **options)
        run.fit(train, loader(VALID, collective), epochs=1, max_steps=10)
        return bits(run.model), run.history

    def stopped(collective):
        with pytest.raises(KeyboardInterrupt):
            fit(collective, tmp_path, 7)

    on_ranks(ranks, stopped)
    resumed = on_ranks(ranks, lambda collective: fit(collective, tmp_path))
    assert resumed == on_ranks(ranks, fit)
    assert steps(resumed[0][1]) == [(1, 4), (1, 8), (1, 10)]


def test_the_search_for_the_monitor_takes_no_sample_from_an_iterator():
    run = descent(CPU, 1.0, distance, monitor="closeness", mode="max")
    assert run.fit(DataLoader(iter(np.arange(1.0, 5)), 1), epochs=1).w.value.item() == -10


def test_eval_every_needs_a_loader():
    with pytest.raises(ValueError, match="eval_every needs a loader"):
        descent(eval_every=2).fit(ones(), epochs=1)


def test_plain_lines_of_a_stream_count_on_after_a_stop(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    monkeypatch.setattr(display, "_PLAIN_SECONDS", 0)
    run, train = descent(CPU, 1.0), endless()
    for limit in (1, 2):
        run.fit(train, epochs=1, max_steps=limit)
    assert sys.stdout.getvalue().splitlines() == [
        "epoch 1/1  batch 1  loss 0",
        "epoch 1/1  step 1  lr 1  train_loss 0",
        "epoch 1/1  batch 2  loss -1",
        "epoch 1/1  step 2  lr 1  train_loss -1",
    ]


def test_the_bar_of_a_stream_goes_on_after_a_validation(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_INTERACTIVE", "1")
    monkeypatch.setattr(sys, "stdout", Terminal())
    descent(CPU, 1.0, eval_every=2).fit(endless(), ones(), epochs=1, max_steps=3)
    shown = sys.stdout.getvalue()
    assert "3/?" in shown.partition("valid_loss -2")[2] and "valid_loss -3" in shown


def test_rows_inside_epochs_are_plotted_over_the_steps(monkeypatch):
    from matplotlib.figure import Figure

    run, saved = descent(CPU, 1.0, eval_every=2), []
    run.fit(ones(3), ones(), epochs=1)
    monkeypatch.setattr(Figure, "savefig", lambda self, *_, **__: saved.append(self))
    run.plot("unused.png")
    (axes,) = saved[0].axes
    assert (axes.get_xlabel(), list(axes.lines[0].get_xdata())) == ("step", [2, 3])


def test_a_run_that_is_over_reads_no_more_of_its_stream(tmp_path):
    run = learner()
    run.fit(DataLoader(zip(*TRAIN), 5), epochs=9, max_steps=5)  # an iterator has no second epoch
    assert steps(run.history) == [(1, 5)]
    opened = []

    def endless():
        opened.append(True)
        return itertools.cycle(zip(*TRAIN))

    for _ in range(2):
        run = learner(folder=tmp_path)
        run.fit(DataLoader(endless, 5), epochs=1, max_steps=3)
        assert (steps(run.history), opened) == ([(1, 3)], [True])
