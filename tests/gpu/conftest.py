import pytest

from tests.gpu import stand_in


@pytest.fixture
def gpu(make_gpu):
    return make_gpu()


@pytest.fixture
def counts(gpu):
    """What the stand-in has been asked to do since the test began, or since `clear()`."""
    if gpu._gpu.cupy is not stand_in.cupy:
        pytest.skip("only the stand-in counts")
    stand_in.counts.clear()
    return stand_in.counts
