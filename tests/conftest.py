"""One suite for all backends: a test that takes one of these fixtures runs on each of them."""

import functools
import importlib.util
import os
import re
import shutil
import signal
import time

import pytest

import ruda
from tests.gpu import nvrtc, stand_in
from tests.recording import Recording

if importlib.util.find_spec("hypothesis"):
    import hypothesis

    hypothesis.settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=int(os.environ.get("RUDA_TEST_EXAMPLES", "15")),
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("seeded")

NO_COMPILER = None if shutil.which("g++") else "the stand-in for CuPy needs g++"
# The order of the tests on a GPU, whose time may be short. All others come after these.
FIRST_ON_A_GPU = ["test_check.py", "gpu/", "tensor/test_autocast.py", "nn/", "optim/", "autodiff/"]
FIRST_ON_A_GPU += ["tensor/", "transforms/", "kernel/", "train/"]
STARTED, OUT_OF_TIME = time.monotonic(), "no time was left"


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=["cuda", "stand-in"],
        help="run only the tests that take a backend, on CupyBackend: on a GPU, or over a stand-in "
        "for CuPy after which NVRTC compiles every kernel",
    )
    parser.addoption(
        "--minutes",
        type=float,
        help="skip the tests that have not begun by then; 9 with --backend cuda, else no limit",
    )
    parser.addoption(
        "--expected-skips",
        metavar="REGEX",
        help="fail a test that skips for a reason which does not match this",
    )
    parser.addoption(
        "--record-oracles",
        action="store_true",
        help="write what PyTorch and optax answer to tests/recorded",
    )


@functools.cache
def why_no_gpu():
    try:
        ruda.CupyBackend()
    except (ImportError, RuntimeError) as error:
        return str(error)
    return None


def pytest_configure(config):
    if config.getoption("record_oracles") and config.getoption("numprocesses", None):
        raise pytest.UsageError("--record-oracles writes from one process; leave out -n")
    chosen = config.getoption("backend")
    if chosen == "cuda" and why_no_gpu():
        raise pytest.UsageError(f"--backend cuda needs a GPU. {why_no_gpu()}")
    if chosen == "stand-in" and (problem := NO_COMPILER or nvrtc.why_unavailable()):
        raise pytest.UsageError(f"--backend stand-in: {problem}")


def pytest_report_header(config):
    if not config.getoption("backend") and why_no_gpu():
        return f"The tests that take a backend run only on the CPU. {why_no_gpu()}"
    return None


def pytest_generate_tests(metafunc):
    if "make_backend" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("backend")
        names = [chosen] if chosen else ["numpy"] if why_no_gpu() else ["numpy", "cuda"]
        metafunc.parametrize("make_backend", names, indirect=True)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "make_gpu" in item.fixturenames:
            item.add_marker("stand_in")
    if config.getoption("backend"):
        wanted = {"make_backend", "make_gpu"}
        config.hook.pytest_deselected(items=[x for x in items if wanted.isdisjoint(x.fixturenames)])
        items[:] = [item for item in items if not wanted.isdisjoint(item.fixturenames)]
        items.sort(key=rank_on_a_gpu)


def rank_on_a_gpu(item):
    ranks = (at for at, x in enumerate(FIRST_ON_A_GPU) if item.nodeid.startswith(f"tests/{x}"))
    return next(ranks, len(FIRST_ON_A_GPU))


def pytest_runtest_setup(item):
    minutes = item.config.getoption("minutes")
    if minutes is None and item.config.getoption("backend") == "cuda":
        minutes = 9
    if minutes is not None and time.monotonic() > STARTED + minutes * 60:
        pytest.skip(OUT_OF_TIME)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A machine with a GPU may lack the test extra. The tests that do without it still run."""
    report = yield
    if report.failed and collector.config.getoption("backend") == "cuda":
        error = report.call.excinfo.value
        while error and type(error) is not ModuleNotFoundError:
            error = error.__cause__
        if error and not error.name.startswith(("ruda", "tests")):
            report.outcome = "skipped"
            report.longrepr = (str(collector.path), 0, f"{error.name} is not installed")
    return failed_if_skipped_unexpectedly(report, collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return failed_if_skipped_unexpectedly((yield), item.config)


def failed_if_skipped_unexpectedly(report, config):
    expected = config.getoption("expected_skips")
    if expected is not None and report.skipped and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        if not re.search(expected, reason):
            report.outcome = "failed"
            report.longrepr = f"{reason}\nThat reason is not among the expected ones: {expected}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _signals_as_in_the_foreground():
    """A shell starts a background job with SIGINT ignored, and subprocesses would inherit that."""
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    inherited = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield
    for number, handler in inherited.items():
        signal.signal(number, handler)


@pytest.fixture(scope="session", autouse=True)
def _whole_run_over_the_stand_in(pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        if is_chosen := pytestconfig.getoption("backend") == "stand-in":
            stand_in.install(patch)
        yield
    if is_chosen:
        assert not nvrtc.complaints(list(stand_in.compiled))


def pytest_terminal_summary(terminalreporter, config):
    if late := [
        x for x in terminalreporter.stats.get("skipped", []) if OUT_OF_TIME in str(x.longrepr)
    ]:
        terminalreporter.line(f"No time was left for {len(late)} tests; give more with --minutes.")
    if config.getoption("backend") == "stand-in" and stand_in.compiled:
        targets, count = " and ".join(nvrtc.ARCHITECTURES), len(stand_in.compiled)
        terminalreporter.line(f"No GPU was used. NVRTC was given {count} kernels for {targets}.")


@pytest.fixture(scope="session")
def make_backend(request):
    """The backend's class: call it as `make_backend(device, float_dtype=...)`."""
    return ruda.NumpyBackend if request.param == "numpy" else ruda.CupyBackend


@pytest.fixture
def make_gpu(pytestconfig, monkeypatch):
    """`CupyBackend` over the stand-in, or under `--backend cuda` on the GPU."""
    if pytestconfig.getoption("backend") != "cuda":
        if NO_COMPILER:
            pytest.skip(NO_COMPILER)
        stand_in.install(monkeypatch)
    return ruda.CupyBackend


@pytest.fixture
def device(make_backend):
    return make_backend()


@pytest.fixture
def second_device(make_backend):
    try:
        return make_backend(1)
    except ValueError as error:
        pytest.skip(str(error))


@pytest.fixture
def backend(device):
    return ruda.Autodiff(device)


@pytest.fixture
def backend64(make_backend):
    return ruda.Autodiff(make_backend(float_dtype="float64"))


@pytest.fixture(scope="session")
def kernels():
    """For a test that is about CPU kernels, of which there are none on the NumPy-only path."""
    if os.environ.get("RUDA_JIT") == "0":
        pytest.skip("RUDA_JIT=0")


@pytest.fixture(scope="session")
def torch():
    """For a test that needs PyTorch itself. One that needs only its values has them recorded."""
    return pytest.importorskip("torch", reason="PyTorch, the oracle, is not installed")


@pytest.fixture(autouse=True)
def _recording(request):
    is_writing, is_live = (
        request.config.getoption("record_oracles"),
        "torch" in request.fixturenames,
    )
    Recording.current = None if is_live else Recording(request.node, is_writing)


def pytest_sessionfinish():
    Recording.save()


@pytest.fixture(autouse=True)
def _seed():
    ruda.seed(0)
