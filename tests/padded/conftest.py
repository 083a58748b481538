import pytest

from .packing import WAYS, packing


@pytest.fixture(params=WAYS)
def way(request):
    with packing(request.param):
        yield request.param


@pytest.fixture
def joined():
    with packing("joined"):
        yield
