"""The optional libraries: their absence, and that the fake NCCL has only CuPy's real names."""

import importlib
import sys
import warnings
from types import SimpleNamespace

import pytest

from ruda.distributed import CollectiveError, job, nccl
from tests.distributed import fake_nccl
from tests.gpu.test_cupy_names import check


@pytest.mark.parametrize(
    ("module", "missing", "extra"), [(job, "mpi4py", "`mpi`"), (nccl, "cupy.cuda.nccl", "`cuda`")]
)
def test_a_missing_library_names_the_extra(module, missing, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ImportError, match=extra):
        module.library.__wrapped__()


@pytest.fixture
def lone_mpi(monkeypatch):
    mpi = SimpleNamespace(COMM_WORLD=SimpleNamespace(size=1), get_vendor=lambda: ("MPICH", ()))
    monkeypatch.setitem(sys.modules, "mpi4py", SimpleNamespace(MPI=mpi))
    for variable in job.LAUNCHERS:
        monkeypatch.setenv(variable, "1")
    return mpi


@pytest.mark.parametrize(
    "variable", ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "WORLD_SIZE"]
)
def test_one_rank_of_many_launched_is_refused(variable, lone_mpi, monkeypatch):
    monkeypatch.setenv(variable, "4")
    with pytest.raises(CollectiveError, match=f"4 processes.*{variable}=4.*MPICH.*unset"):
        job.library.__wrapped__()


@pytest.mark.parametrize(("variable", "value"), [("SLURM_NTASKS", "4"), ("WORLD_SIZE", "")])
def test_a_process_that_was_launched_alone_may_train(variable, value, lone_mpi, monkeypatch):
    monkeypatch.setenv(variable, value)
    assert job.library.__wrapped__() is lone_mpi


def test_every_name_and_signature_is_cupys():
    cupy = pytest.importorskip("cupy", reason="CuPy is not installed")
    assert callable(cupy.cuda.get_current_stream) and cupy.cuda.Stream.null.ptr == 0
    with warnings.catch_warnings(action="ignore"):
        real = importlib.import_module("cupy.cuda.nccl")
    if not real.available:
        pytest.skip("NCCL is missing; pip install nvidia-nccl-cu13")
    constants = [name for name in vars(fake_nccl) if name.startswith("NCCL_")]
    for name in [*constants, "get_unique_id", "NcclCommunicator"]:
        check(getattr(fake_nccl, name), getattr(real, name), name)
