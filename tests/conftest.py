"""One suite for all backends: a test that takes one of these fixtures runs on each of them."""

import os

import hypothesis
import pytest

import ruda

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("RUDA_TEST_EXAMPLES", "15")),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", params=["numpy"])
def make_backend(request):
    """The backend's class: call it as `make_backend(device, float_dtype=...)`."""
    return ruda.NumpyBackend


@pytest.fixture
def device(make_backend):
    return make_backend()


@pytest.fixture
def backend(device):
    return ruda.Autodiff(device)


@pytest.fixture
def backend64(make_backend):
    return ruda.Autodiff(make_backend(float_dtype="float64"))


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch", reason="PyTorch, the oracle, is not installed")


@pytest.fixture(autouse=True)
def _seed():
    ruda.seed(0)
