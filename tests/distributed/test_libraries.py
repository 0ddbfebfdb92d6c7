"""The optional libraries: their absence, and that the fake NCCL has only CuPy's real names."""

import importlib
import sys
import warnings

import pytest

from ruda.distributed import job, nccl
from tests.distributed import fake_nccl
from tests.gpu.test_cupy_names import check


@pytest.mark.parametrize(
    ("module", "missing", "extra"), [(job, "mpi4py", "`mpi`"), (nccl, "cupy.cuda.nccl", "`cuda`")]
)
def test_a_missing_library_names_the_extra(module, missing, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ImportError, match=extra):
        module.library.__wrapped__()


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
