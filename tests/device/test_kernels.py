"""Each variant of the kernels against float64. On the stand-in, that is the fallback."""

import re

import pytest

from .variants import VARIANTS, check


@pytest.mark.parametrize("name", VARIANTS)
def test_against_float64(name, device):
    check(VARIANTS[name], device)


@pytest.mark.parametrize("name", [name for name in VARIANTS if not re.search("long|float64", name)])
def test_on_mps(name, mps):
    check(VARIANTS[name], mps)
