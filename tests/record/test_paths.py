"""`~` in every path that ruda takes."""

import os
from pathlib import Path

import platformdirs
import pytest

from ruda.__main__ import main
from ruda.record import MsgpackRecorder, RecorderError, load_any
from ruda.train import Checkpoints, TrainingRecord
from tests.record.helpers import assert_same, values_of
from tests.record.runs import fitted, line
from tests.record.saving import NEW, OLD, RECORDERS, save

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home folder, beside an empty working folder."""
    cache = os.environ.get("RUDA_CACHE_DIR") or platformdirs.user_cache_dir("ruda")
    monkeypatch.setenv("RUDA_CACHE_DIR", cache)  # or the kernels would move with the home folder
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "home"


@pytest.mark.parametrize("name", RECORDERS)
def test_records_and_the_command(name, home):
    save(OLD, Path("~/new", name))
    for tree in (load_any(home / "new" / name), RECORDERS[name].load(f"~/new/{name}")):
        assert_same(values_of(tree), OLD)
    assert main(["inspect", f"~/new/{name}"]) == 0
    assert os.listdir() == []


def test_modules_and_checkpoints(home):
    model = line()
    model.save_file("~/model.ruda")
    TrainingRecord(model, data=1).save_file("~/run.ruda")
    Checkpoints("~/run").save(TrainingRecord.load_file("~/run.ruda"))
    assert line().load_file("~/model.ruda").weight.id == model.weight.id
    assert not line().load_partial("~/model.ruda")[1]
    assert Checkpoints(home / "run").latest().data == 1
    assert (os.listdir(), sorted(os.listdir(home))) == ([], ["model.ruda", "run", "run.ruda"])


def test_the_learner(home):
    pytest.importorskip("matplotlib")
    pytest.importorskip("tensorboardX")
    fitted("~/run", tensorboard=True).plot("~/plots/loss.svg")
    assert {"metrics.jsonl", "tensorboard"} < set(os.listdir(home / "run"))
    assert Checkpoints(home / "run").latest().data["step"] == 2
    assert (os.listdir(), os.listdir(home / "plots")) == ([], ["loss.svg"])


def test_other_names_with_a_tilde_stay_as_they_are(home):
    for name in ("~no such user.ruda", "a/~/b.ruda", "./~/c.ruda"):
        MsgpackRecorder().save(1, name)
        assert load_any(name) == load_any(Path(name).absolute()) == 1


def test_without_a_home_folder_nothing_is_written(home, monkeypatch):
    monkeypatch.setattr(os.path, "expanduser", os.fspath)
    with pytest.raises(RecorderError, match="no home folder"):
        MsgpackRecorder().save(1, "~/a.ruda")
    assert os.listdir() == []


def test_what_an_earlier_release_put_in_a_folder_named_tilde_is_found(home):
    save(OLD, Path.cwd() / "~" / "model.ruda")
    with pytest.warns(UserWarning, match="move it to the home folder"):
        assert_same(values_of(load_any("~/model.ruda")), OLD)
    save(NEW, Path("~/model.ruda"))
    assert_same(values_of(load_any("~/model.ruda")), NEW)

    fitted(Path.cwd() / "~" / "run")
    with pytest.warns(UserWarning, match="move it to the home folder"):
        fitted("~/run", epochs=2)
    assert len(Path("~/run/metrics.jsonl").read_text().splitlines()) == 2
    assert os.listdir(home) == ["model.ruda"]
