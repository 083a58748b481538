"""What is timed is right. These also fill the compilers' caches for the timings, on all cores."""

import pytest
import torch

from benchmarks import gpu, layers

from .timings import options_for


@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("number", range(len(gpu.FEW)))
def test_a_timed_layer_agrees_with_torch(number, training, request):
    options = options_for(request.config.getoption("--stand-in"))
    problem, masked = [*gpu.chosen_layers(options)][number]
    contestants = layers.build(problem, training, not options.quick, masked).contestants
    with torch.set_grad_enabled(training):
        results = {name: run() for name, run in contestants.items()}
    found, wanted = (
        results[name][0] if training else results[name] for name in (gpu.OURS, "torch")
    )
    assert found.isfinite().all()
    if not masked:  # torch's layer gets no lengths
        error = (found - wanted).float().norm() / wanted.float().norm()
        assert error <= max(4 * torch.finfo(problem.dtype).eps, 1e-4)
