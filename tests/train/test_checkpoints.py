import errno
import math
import os
import subprocess
import sys
import threading

import pytest

from ruda import Autodiff, NumpyBackend
from ruda.record import RecorderError
from ruda.record.files import EagerWriter
from ruda.train import Checkpoints, TrainingRecord
from tests.train.helpers import Scalar, on_ranks


def record(step):
    return TrainingRecord(Scalar(float(step), Autodiff(NumpyBackend())), data=step)


def steps_in(folder):
    return [TrainingRecord.load_file(path).data for path in sorted(folder.iterdir())]


def fill_disk(monkeypatch):
    """Every save now fails after its first bytes."""
    write = EagerWriter.write

    def failing(self, chunk):
        write(self, chunk)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(EagerWriter, "write", failing)


@pytest.mark.parametrize(("mode", "best"), [("min", 1), ("max", 3)])
@pytest.mark.parametrize("background", [False, True])
def test_the_last_and_the_best_are_kept_across_runs(tmp_path, mode, best, background):
    folder = tmp_path / "new" / "run"
    assert Checkpoints(folder).latest() is Checkpoints(folder).best() is None
    for step, score in enumerate([0.5, -1e-30, math.nan, 2e20, -1e-30, None, 0.25]):
        with Checkpoints(folder, keep=2, mode=mode, background=background) as checkpoints:
            checkpoints.save(record(step), score)
    assert steps_in(folder) == [best, 5, 6]
    assert (checkpoints.latest().data, checkpoints.best().data) == (6, best)


def test_other_files_are_left_alone(tmp_path):
    (tmp_path / "checkpoint-000001.ruda.copy").write_text("mine")
    for step in range(3):
        Checkpoints(tmp_path, keep=1).save(record(step))
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-000001.ruda.copy", "checkpoint-000003.ruda"]


@pytest.mark.parametrize("background", [False, True])
def test_a_failed_write_reaches_the_loop_and_spares_the_only_file(
    tmp_path, monkeypatch, background
):
    checkpoints = Checkpoints(tmp_path, keep=1, background=background)
    checkpoints.save(record(1))
    checkpoints.wait()
    fill_disk(monkeypatch)
    with pytest.raises(RecorderError, match="No space left"):
        for step in (2, 3):
            checkpoints.save(record(step))
    assert steps_in(tmp_path) == [1]
    assert checkpoints.latest().restore(Scalar(0.0, NumpyBackend())).w.value.item() == 1
    with pytest.raises(RecorderError, match="No space left"), checkpoints:
        checkpoints.save(record(4))


def test_a_background_save_returns_first_and_prunes_last(tmp_path, monkeypatch):
    checkpoints, go, sync = (
        Checkpoints(tmp_path, keep=1, background=True),
        threading.Event(),
        os.fsync,
    )
    with checkpoints:
        checkpoints.save(record(1))
    old_file_at_syncs = []

    def held(descriptor):
        assert go.wait(30)
        sync(descriptor)
        old_file_at_syncs.append((tmp_path / "checkpoint-000001.ruda").exists())

    monkeypatch.setattr(os, "fsync", held)
    checkpoints.save(record(2))
    go.set()
    assert checkpoints.latest().data == 2
    assert (old_file_at_syncs, steps_in(tmp_path)) == ([True, True], [2])


def test_an_error_that_nobody_waits_for_is_shown_at_exit(tmp_path):
    (tmp_path / "file").touch()
    program = (
        "import sys, ruda, ruda.train as train\n"
        "train.Checkpoints(sys.argv[1], background=True).save(train.TrainingRecord(ruda.Module()))"
    )
    command = [sys.executable, "-c", program, tmp_path / "file"]
    assert "Not a directory" in subprocess.run(command, capture_output=True, text=True).stderr


def test_a_damaged_file_falls_back_with_a_warning_and_displaces_no_good_one(tmp_path):
    checkpoints = Checkpoints(tmp_path, keep=2)
    for step in (1, 2):
        checkpoints.save(record(step), -step)
    good, damaged = sorted(tmp_path.iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-4])
    for read in (checkpoints.latest, checkpoints.best):
        with pytest.warns(UserWarning, match="000002.*Falling back to checkpoint-000001") as caught:
            assert read().data == 1
        assert caught[0].filename == __file__
    checkpoints.save(record(3))
    assert (good.exists(), checkpoints.latest().data) == (True, 3)
    for path in tmp_path.iterdir():
        path.write_bytes(b"")
    with pytest.raises(RecorderError, match="no file is good"):
        checkpoints.latest()


def test_only_rank_0_uses_the_disk_and_all_get_its_results_and_errors(tmp_path, monkeypatch):
    def save_and_read(collective):
        checkpoints = Checkpoints(tmp_path / str(collective.rank), collective=collective)
        try:
            checkpoints.save(record(7))
        except RecorderError as error:
            return "No space left" in str(error)
        return checkpoints.latest().data

    assert on_ranks(2, save_and_read) == [7, 7]
    assert os.listdir(tmp_path) == ["0"]
    fill_disk(monkeypatch)
    assert on_ranks(2, save_and_read) == [True, True]


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match="keep must be"):
        Checkpoints(tmp_path, keep=0)
    with pytest.raises(TypeError, match="needs a TrainingRecord"):
        Checkpoints(tmp_path).save({})
