import pytest

from tests.oracles import Draws


@pytest.fixture(params=range(6))
def draw(request):
    """Runs the test with several seeded sources of settings."""
    return Draws([request.param, *request.function.__name__.encode()])
