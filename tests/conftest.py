import jax
import pytest

from tests.support import FLOAT32, FLOAT64


@pytest.fixture(params=[FLOAT32, FLOAT64], ids=["float32", "float64"])
def precision(request):
    """Run the test once in each precision."""
    with jax.enable_x64(request.param.x64):
        yield request.param


@pytest.fixture
def x64():
    """Run the test in float64 only."""
    with jax.enable_x64(True):
        yield
