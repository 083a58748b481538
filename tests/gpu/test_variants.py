"""The calls of `make gpu-smoke` meet its bounds in Triton's interpreter."""

import pytest

from ..device.variants import VARIANTS, check

pytestmark = pytest.mark.skipif("config.getoption('--cuda')", reason="tests/device has them")


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_against_float64(name, kernels):
    check(VARIANTS[name], "cpu")
