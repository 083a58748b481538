import pytest
import torch
from hypothesis import HealthCheck, settings

import isonorm

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also run the tests past 2**31 elements")


def pytest_runtest_setup(item):
    if item.get_closest_marker("huge") and not item.config.getoption("--huge"):
        pytest.skip("runs only with --huge")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def kernels():
    """Every call in the test runs on the CPU kernels, or raises."""
    with isonorm.use_backend("cpu"):
        yield


@pytest.fixture(params=["cpu", "reference"])
def backend(request):
    with isonorm.use_backend(request.param):
        yield request.param
