"""When the Triton kernels are chosen, and what happens where they cannot be."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from isonorm import functional as F


def run(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[2],
        env=environment | variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_triton_is_imported_late_and_its_absence_is_explained():
    program = """
import sys, torch, isonorm
from isonorm._kernels import backends
isonorm.LayerNorm(4)(torch.randn(2, 4)).sum().backward()
assert "triton" not in sys.modules and "isonorm._kernels.triton" not in sys.modules

sys.modules["triton"] = None
print(backends.triton_obstacle(torch.device("cuda")))
del sys.modules["triton"]
try:
    with isonorm.use_backend("triton"):
        isonorm.LayerNorm(4)(torch.randn(2, 4))
except RuntimeError as error:
    print(error)
"""
    absent, not_interpreted = run("-c", program).splitlines()
    assert absent == "Triton is not installed"
    assert "TRITON_INTERPRET=1" in not_interpreted


@pytest.mark.parametrize(
    ("options", "reason"), [({"dtype": torch.float64}, "float64"), ({"device": "meta"}, "on meta")]
)
@pytest.mark.usefixtures("kernels")
def test_what_they_cannot_serve_is_refused(options, reason):
    with pytest.raises(RuntimeError, match=f"triton kernels cannot serve.*{reason}"):
        F.softmax(torch.randn(2, 3, **options), 1)


@pytest.mark.skipif("config.getoption('--cuda')", reason="`make bench-gpu` is the real thing")
def test_the_benchmark_runs():
    options = "--device cpu --megabytes 0.001 --shapes 1 --steps 1 --seconds 0 --dtypes float32"
    table = run("-m", "benchmarks.gpu", "rms", "--quick", *options.split(), TRITON_INTERPRET="1")
    assert "| rms 2×768 float32" in table
