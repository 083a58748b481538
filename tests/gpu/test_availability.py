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


@pytest.mark.skipif("config.getoption('--cuda')", reason="it brings a driver of its own")
def test_direct_launches_hand_the_driver_what_triton_would():
    """Triton's real launcher parses them. Every tensor is kept, so its address is its own."""
    program = """
import torch, triton, isonorm
from torch.utils._pytree import tree_flatten
from benchmarks.stub_driver import stub_gpu

def arguments_of(x, layer):
    calls.clear()
    y = layer(x)
    grads = torch.autograd.grad(y, [x, *layer.parameters()], x.detach())
    known = [t.data_ptr() for t in (x, y, *layer.parameters(), *grads)]
    def plain(value):
        value = value.data_ptr() if isinstance(value, torch.Tensor) else value
        if type(value) is int and value > 1 << 32:
            return known.index(value) if value in known else "scratch"
        return value
    return [[*call[:6], *map(plain, tree_flatten(call[9:])[0])] for call in calls]  # less the hooks

with stub_gpu() as launches:
    launcher, calls, layer = triton.runtime.driver.active.launcher_cls, [], isonorm.LayerNorm(64)
    real = launcher.__call__
    launcher.__call__ = lambda self, *call: (calls.append(call), real(self, *call))
    first, second = (arguments_of(torch.randn(2, 64).requires_grad_(), layer) for _ in range(2))
    assert not any(map(torch.is_tensor, tree_flatten(calls)[0]))
    assert first == second, (first, second)
    print(launches.value)
"""
    assert run("-c", program) == "6\n"
