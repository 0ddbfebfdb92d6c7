"""Real `mpiexec` jobs on 2 and 3 ranks."""

import re
import shutil
import time
from contextlib import closing

import numpy as np
import pytest

from ruda.optim import Adam, Sgd
from ruda.train import Checkpoints, TrainingRecord
from tests.distributed.helpers import Weights, gradients
from tests.distributed.launch import Checker, launch, needs_mpi
from tests.distributed.ranks import CHECKS

pytestmark = [needs_mpi, pytest.mark.mpi]
ON_GPUS = "gpu_tensors_over_the_stand_in"


@pytest.fixture(scope="module")
def checker(request, tmp_path_factory):
    with closing(Checker(request.param, tmp_path_factory.mktemp("checks"))) as checker:
        yield checker


@pytest.mark.parametrize("name", [name for name in CHECKS if name != ON_GPUS])
@pytest.mark.parametrize("checker", [2, 3], ids="{}_ranks".format, indirect=True)
def test_check(checker, name):
    checker.run(name)


@pytest.mark.skipif(not shutil.which("g++"), reason="the stand-in for CuPy needs g++")
@pytest.mark.parametrize("checker", [2], ids="{}_ranks".format, indirect=True)
def test_gpu_tensors_over_the_stand_in(checker):
    """The stand-in has two devices."""
    checker.run(ON_GPUS)


def test_a_failed_check_does_not_fail_the_next(tmp_path):
    with closing(Checker(2, tmp_path)) as checker:
        with pytest.raises(pytest.fail.Exception, match="KeyError: 'no_such_check'"):
            checker.run("no_such_check")
        checker.run("bad_input")


@pytest.mark.parametrize(
    ("ranks", "failure", "message"),
    [(2, "raise", "the disk is on fire"), (3, "kill", ""), (3, "exit", "rank 1 has exited")],
)
def test_a_failed_rank_ends_the_job_and_the_checkpoint_resumes(ranks, failure, message, tmp_path):
    job = launch(ranks, "-m", "tests.distributed.failing", failure, tmp_path, timeout=90)
    assert job.returncode != 0 and message in job.stderr
    assert time.time() - float((tmp_path / "failed").read_text()) < 20  # it did not hang
    record, optim = Checkpoints(tmp_path / "run").latest(), Adam().init()
    # Every rank skipped step 2, and kept the thread count that it had chosen.
    assert record.data == {"step": 3, "ranks": [[[2], 3]] * ranks}
    model = record.restore(Weights(w=5), optim=optim)
    model = optim.step(0.1, model, gradients(model, w=1))
    assert model.w.value.item() == pytest.approx(-0.3 / (1 + 1e-5))


@pytest.mark.parametrize(("rank", "file"), [(1, "part"), (0, "ruda.split")])
def test_a_rank_that_is_killed_during_a_save_leaves_the_last_set_whole(rank, file, tmp_path):
    job = launch(2, "-m", "tests.distributed.killed_in_a_save", rank, file, tmp_path, timeout=90)
    assert job.returncode != 0 and len(list(tmp_path.glob("*.parts"))) == 2
    checkpoints, optim = Checkpoints(tmp_path, keep=1), Sgd(momentum=0.5).init()
    model = (record := checkpoints.latest()).restore(Weights(w=np.zeros(1000)), optim=optim)
    model = optim.step(1.0, model, gradients(model, w=np.arange(1000)))
    assert (record.data, model.w.value.tolist()) == (2, (np.arange(1000) * -4.25).tolist())
    checkpoints.save(TrainingRecord(model, optim=optim))
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-000003.ruda"]


ALONE = """
import sys, ruda.distributed
assert "mpi4py" not in sys.modules
from tests.distributed.checks_collective import check_tensors
from tests.distributed.checks_sharding import *
collective = ruda.distributed.MpiCollective()
assert (collective.rank, collective.size) == (0, 1)
check_tensors(collective, None)
check_sharding_changes_no_bit(collective, None)
"""


def test_without_mpiexec_there_is_one_rank():
    job = launch(None, "-c", ALONE)
    assert job.returncode == 0, job.stderr


def test_the_launcher_of_another_mpi_is_noticed():
    job = launch(None, "-c", ALONE, OMPI_COMM_WORLD_SIZE="4")
    assert "4 processes were launched, but this one is alone" in job.stderr


def test_the_example(tmp_path):
    pytest.importorskip("sklearn", reason="the example's data comes with scikit-learn")
    job = launch(2, "examples/distributed.py", "--sharded", "--epochs", 4, "--folder", tmp_path)
    assert job.returncode == 0, job.stderr
    (score,) = re.findall(r"accuracy (\S+) on 360 images", job.stdout)
    assert float(score) > 0.9
