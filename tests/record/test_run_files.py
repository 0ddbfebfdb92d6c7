"""The files of a training run: reading its weights, and every way in which a write can fail."""

import errno
import os
import stat
from pathlib import Path

import numpy as np
import pytest

from ruda.optim import Sgd
from ruda.record import RecorderError, files, load_any
from ruda.train import Checkpoints, TrainingRecord
from tests.record.runs import fitted, line


def full_disk(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_model_loads_its_weights_from_a_checkpoint(tmp_path):
    trained = fitted(tmp_path).model.into_record()
    (path,) = tmp_path.glob("*.ruda")
    record = TrainingRecord.load_file(path)
    for model in (line().load_file(path), line().load_partial(path)[0], line().load_record(record)):
        np.testing.assert_equal(dict(model.into_record()), dict(trained))


def test_a_file_in_the_wrong_hands_points_to_its_reader(tmp_path):
    TrainingRecord({"a": line(), "b": line()}).save_file(path := tmp_path / "run.ruda")
    with pytest.raises(
        RecorderError, match=r"\['a', 'b'\].*TrainingRecord.load_file\(path\).model"
    ):
        _ = line().load_file(path)
    with pytest.raises(RecorderError, match=r"TrainingRecord.load_file\(path\).restore"):
        Sgd().init().load_record(load_any(path))
    with pytest.raises(RecorderError, match="load_any"):
        Sgd().init().load_record(path)
    with pytest.raises(RecorderError, match=r"it is a folder.*checkpoint"):
        _ = line().load_file(tmp_path)
    line().save_file(path)
    with pytest.raises(RecorderError, match=r"model.load_file\(path\)"):
        TrainingRecord.load_file(path)


def test_a_checkpoint_under_the_name_of_another_format_warns(tmp_path):
    with pytest.warns(UserWarning, match=r"ruda's format.*SafetensorsRecorder\(\)"):
        TrainingRecord(line(), data=1).save_file(tmp_path / "run.safetensors")
    assert TrainingRecord.load_file(tmp_path / "run.safetensors").data == 1


def test_a_checkpoint_has_the_mode_of_the_one_before(tmp_path):
    checkpoints = Checkpoints(tmp_path, keep=1)
    checkpoints.save(TrainingRecord(line()))
    (tmp_path / "checkpoint-000001.ruda").chmod(0o600)
    checkpoints.save(TrainingRecord(line()))
    assert [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()] == [0o600]


def test_an_old_checkpoint_that_a_reader_holds_is_deleted_later(tmp_path, monkeypatch):
    checkpoints, unlink = Checkpoints(tmp_path, keep=1), Path.unlink

    def denying_unlink(path, missing_ok=False):
        if path.suffix == ".ruda":
            raise PermissionError(errno.EACCES, "used by another process")
        unlink(path, missing_ok)

    checkpoints.save(TrainingRecord(line()))
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="has it open"):
        patch.setattr(Path, "unlink", denying_unlink)
        patch.setattr(files.time, "sleep", lambda seconds: None)
        checkpoints.save(TrainingRecord(line()))
    checkpoints.save(TrainingRecord(line()))
    assert os.listdir(tmp_path) == ["checkpoint-000003.ruda"]


@pytest.mark.parametrize("name", ["metrics.jsonl", "tensorboard"])
def test_a_log_that_cannot_be_opened(name, tmp_path):
    pytest.importorskip("tensorboardX")
    (tmp_path / name).mkdir() if name == "metrics.jsonl" else (tmp_path / name).touch()
    with pytest.raises(RecorderError, match=f"cannot write.*{name}") as caught:
        fitted(tmp_path, tensorboard=True)
    assert isinstance(caught.value.__cause__, OSError)


def test_a_log_that_runs_out_of_room(tmp_path):
    resource = pytest.importorskip("resource")
    fitted(None)  # so that nothing else is left to be written
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
    try:
        with pytest.raises(RecorderError, match=r"cannot write.*metrics.jsonl.*File too large"):
            fitted(tmp_path, log_every=1, quiet=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_events_that_run_out_of_room(tmp_path, monkeypatch):
    writer = pytest.importorskip("tensorboardX.event_file_writer").EventsWriter
    write = writer.write_event

    def write_event(self, event):
        full_disk() if event.HasField("summary") else write(self, event)

    monkeypatch.setattr(writer, "write_event", write_event)
    with pytest.raises(RecorderError, match=r"TensorBoard.*free some space"):
        fitted(tmp_path, epochs=20, tensorboard=True)


def test_a_plot_that_cannot_be_written(tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "loss.svg").mkdir()
    with pytest.raises(RecorderError, match=r"cannot save the plot.*loss.svg"):
        fitted(None).plot(tmp_path / "loss.svg")
