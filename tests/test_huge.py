"""Past 2³¹ elements, where a 32-bit offset would wrap. Run with `pytest --huge`."""

import pytest
import torch

from .support.inputs import each_layout
from .support.norms import BY_NAME, each
from .support.oracle import run

pytestmark = pytest.mark.huge


@each([BY_NAME[name] for name in ("batch", "group", "layer", "l2", "softmax")])
@each_layout
def test_the_last_samples_equal_a_small_run(norm, layout, kernels):
    small = torch.randn(2, 64, 257).bfloat16()
    repeats = 2**31 // small.numel() + 1000  # every statistic is the same as in one repeat
    x = small.mT.repeat(repeats, 1, 1).mT if layout == "last" else small.repeat(repeats, 1, 1)
    mask, parameters = (
        torch.arange(257) < torch.tensor([257, 100]).view(2, 1, 1),
        norm.parameters(small, torch.float32),
    )
    y, dx, *sums = run(norm, x, *parameters, mask.repeat(repeats, 1, 1), x)
    wanted_y, wanted_dx, *wanted_sums = run(norm, small, *parameters, mask, small)
    torch.testing.assert_close((y[-2:], dx[-2:]), (wanted_y, wanted_dx))
    torch.testing.assert_close([s / repeats for s in sums], wanted_sums, rtol=1e-4, atol=1e-3)
