"""Generated programs give the same results compiled as eagerly."""

import pytest

import ruda
from tests.capture import programs
from tests.capture.helpers import count_traces


@pytest.mark.filterwarnings("ignore::ruda.capture.RetraceWarning")
@pytest.mark.parametrize("holder", programs.HOLDERS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(x, marks=pytest.mark.slow) for x in (1, 2, 3))])
def test_no_change_is_missed(monkeypatch, holder, seed):
    monkeypatch.setenv("RUDA_TEST_NUMBER", "")
    x = ruda.Tensor(1.0, ruda.Autodiff(ruda.NumpyBackend()))
    for case in (case for case in programs.sample(seed) if case[0] == holder):
        wanted = programs.run(*case, lambda function: function, x)
        assert len(set(wanted)) > 1
        assert programs.run(*case, ruda.compile, x) == wanted, (case, programs.source(*case))


@pytest.mark.parametrize("reach", programs.REACHES)
def test_a_number_that_stays_is_traced_for_once(monkeypatch, reach):
    """Beside the first call, only the second and the eighth are traced, to check the guards."""
    monkeypatch.setenv("RUDA_TEST_NUMBER", "")
    monkeypatch.setitem(programs.CHANGES, "never", (set(), "", ""))
    traced = count_traces(monkeypatch)
    x = ruda.Tensor(1.0, ruda.Autodiff(ruda.NumpyBackend()))
    for holder in list(programs.HOLDERS)[list(programs.REACHES).index(reach) % 3 :: 3]:
        traced.clear()
        assert programs.run(holder, "never", reach, False, ruda.compile, x) == [1] * 13
        assert len(traced) <= 4, holder  # one more where the first call sets something up
