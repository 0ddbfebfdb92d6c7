import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ruda import Autodiff, NumpyBackend
from ruda.data import DataLoader
from ruda.distributed import replicate
from ruda.optim import Sgd
from ruda.record import RecorderError, load_any
from ruda.train import Checkpoints, Learner, TrainingRecord, signals
from tests.train.helpers import Scalar, bits, calling_at, linear_loss, noisy_run, on_ranks

CPU = Autodiff(NumpyBackend())
# An epoch calls the loss function for 5 training batches, then for 2 of validation.
STEP_7, LAST_OF_EPOCH_1, IN_VALIDATION, LAST_OF_ALL = 9, 5, 6, 21


def outcome(learner, train, valid):
    return bits(learner.fit(train, valid, epochs=3)), learner.history


def log_of(folder):
    return (folder / "metrics.jsonl").read_text()


def interrupt():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("call", [STEP_7, LAST_OF_EPOCH_1, IN_VALIDATION, LAST_OF_ALL])
@pytest.mark.parametrize("has_folder", [True, False])
def test_ctrl_c_then_resume_gives_the_bits_of_the_straight_run(backend, tmp_path, call, has_folder):
    straight = outcome(*noisy_run(backend, tmp_path / "straight"))
    run = noisy_run(backend, tmp_path if has_folder else None, calling_at(call, interrupt))
    with pytest.raises(KeyboardInterrupt):
        outcome(*run)
    assert outcome(*(noisy_run(backend, tmp_path, seed=1) if has_folder else run)) == straight
    assert not has_folder or log_of(tmp_path) == log_of(tmp_path / "straight")


@pytest.mark.parametrize("call", [7, 8, 13, 18])
def test_a_crash_resumes_from_the_last_checkpoint_and_logs_no_row_twice(backend, tmp_path, call):
    straight = outcome(*noisy_run(backend, tmp_path / "straight"))
    with pytest.raises(ZeroDivisionError):
        outcome(*noisy_run(backend, tmp_path, calling_at(call, lambda: 1 / 0), checkpoint_every=5))
    with open(tmp_path / "metrics.jsonl", "a") as log:
        log.write('{"kind": "st')
    assert outcome(*noisy_run(backend, tmp_path, seed=1)) == straight
    assert log_of(tmp_path) == log_of(tmp_path / "straight")


def test_a_compiled_run_resumes_exactly(backend, tmp_path):
    straight = outcome(*noisy_run(backend, compile=True))
    learner, train, valid = noisy_run(backend, tmp_path, compile=True)
    learner.fit(train, valid, epochs=1)
    assert outcome(*noisy_run(backend, tmp_path, seed=1, compile=True)) == straight


def test_a_window_is_closed_when_the_resumed_epoch_has_no_batch_left(tmp_path):
    def fit(loss, batch_size):
        learner = Learner(Scalar(0.0, CPU), Sgd().init(), 1.0, loss, folder=tmp_path, accumulate=2)
        return learner.fit(DataLoader(np.ones(2), batch_size, drop_last=True), epochs=1)

    with pytest.raises(KeyboardInterrupt):
        fit(lambda model, batch: interrupt() or linear_loss(model, batch), 1)
    assert fit(linear_loss, 2).w.value.item() == -1


def test_only_a_later_second_ctrl_c_interrupts_at_once(tmp_path, monkeypatch):
    for seconds, is_saved in [(-1, False), (1000, True)]:
        monkeypatch.setattr(signals, "_ECHO_SECONDS", seconds)
        with pytest.raises(KeyboardInterrupt):
            outcome(*noisy_run(CPU, tmp_path, calling_at(2, lambda: (interrupt(), interrupt()))))
        assert (Checkpoints(tmp_path).latest() is not None) == is_saved


@pytest.mark.parametrize(("name", "status", "step"), [("SIGKILL", -9, 7), ("SIGTERM", 143, 9)])
def test_a_killed_process_resumes_in_a_new_one(tmp_path, name, status, step):
    def process(seed, call):
        arguments = map(str, [tmp_path, seed, call, int(getattr(signal, name))])
        command = [sys.executable, "-m", "tests.train.killed_run", *arguments]
        root = Path(__file__).parents[2]
        return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120)

    assert process(0, STEP_7 + 2).returncode == status
    window = Checkpoints(tmp_path).latest().to_tree()["ranks"][0]["gradients"]["accumulator"]
    assert window["count"] > 0
    assert f"at step {step}," in process(1, 0).stdout
    straight, _ = outcome(*noisy_run(CPU, tmp_path / "straight"))
    final = load_any(tmp_path / "final.ruda")["params"]
    assert {path: param["value"].tobytes() for path, param in final.items()} == straight
    assert log_of(tmp_path) == log_of(tmp_path / "straight")


def test_the_folder_of_another_run_is_refused(tmp_path):
    learner, train, valid = noisy_run(CPU, tmp_path)
    learner.fit(train, valid, epochs=1)
    with pytest.raises(RecorderError, match="saved but not given: valid"):
        learner.fit(train, epochs=2)
    Checkpoints(tmp_path).save(TrainingRecord(learner.model))
    with pytest.raises(RecorderError, match="another program"):
        learner.fit(train, valid, epochs=2)


def one_to_five(collective, batch_size=1, loss=linear_loss, **options):
    model = replicate(Scalar(1.0 + collective.rank, CPU), collective)
    loaders = [DataLoader(np.arange(1.0, 6), batch_size, collective=collective) for _ in range(2)]
    return Learner(model, Sgd().init(), 0.5, loss, collective=collective, **options), *loaders


def test_uneven_shards_give_exact_updates_and_metrics(tmp_path, capsys):
    def run(collective):
        learner, train, valid = one_to_five(collective, folder=tmp_path / str(collective.rank))
        mean = learner.evaluate(valid)["loss"]
        return mean, learner.fit(train, valid, epochs=1).w.value.item(), learner.history

    # The updates have the gradients 1.5, 3.5 and 5.
    row = {"epoch": 1, "step": 3, "lr": 0.5, "train_loss": -0.55, "valid_loss": -12}
    assert on_ranks(2, run) == [(3.0, -4.0, [row])] * 2
    assert len(capsys.readouterr().out.splitlines()) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["0"]
    assert json.loads(log_of(tmp_path / "0")) == {"kind": "epoch", **row}


def test_a_signal_on_one_rank_stops_all_and_they_resume_exactly(tmp_path):
    def stopped(collective):
        loss = calling_at(STEP_7 if collective.rank == 0 else 0, interrupt)
        with pytest.raises(KeyboardInterrupt):
            outcome(*noisy_run(CPU, tmp_path, loss, collective=collective))

    on_ranks(2, stopped)
    resumed = on_ranks(2, lambda x: outcome(*noisy_run(CPU, tmp_path, seed=1, collective=x)))
    assert resumed == on_ranks(2, lambda x: outcome(*noisy_run(CPU, collective=x)))


@pytest.mark.parametrize("size", [1, 3])
def test_an_open_window_resumes_on_another_number_of_ranks(tmp_path, size):
    def stopping(model, batch):
        if batch.item() == 1:
            interrupt()
        return linear_loss(model, batch)

    def stopped(collective):
        learner, train, valid = one_to_five(collective, 1, stopping, folder=tmp_path, accumulate=9)
        with pytest.raises(KeyboardInterrupt):
            learner.fit(train, valid, epochs=1)

    def resumed(collective):
        learner, train, valid = one_to_five(collective, 2, folder=tmp_path, accumulate=9)
        return learner.fit(train, valid, epochs=1).w.value.item(), learner.history[0]["train_loss"]

    on_ranks(2, stopped)
    assert on_ranks(size, resumed) == [(-0.5, 3.0)] * size


def test_ranks_that_would_train_apart_are_refused():
    def run(collective):
        with pytest.raises(ValueError, match="replicate"):
            Learner(Scalar(0.0, CPU), Sgd().init(), 0.1, linear_loss, collective=collective)
        with pytest.raises(ValueError, match="2 ranks and the loader 1"):
            one_to_five(collective)[0].fit(DataLoader(np.ones(2), 1), epochs=1)

    on_ranks(2, run)
