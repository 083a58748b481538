"""On a CPU, a sample's output has the same bits in any batch, on any threads, in any mode."""

import pytest
import torch

from isonorm import functional as F

from .support.inputs import each_layout, laid_out, make_mask, threads
from .support.norms import BY_NAME, NORMS, Norm, each

pytestmark = pytest.mark.usefixtures("kernels")

EVAL = Norm(
    "eval-batch",
    lambda x, w, b, m: F.batch_norm(x, w.abs(), w.abs() + 1, w, b, mask=m),
    None,
    None,
    parameter_dim=1,
    has_bias=True,
)
PER_SAMPLE = [*(norm for norm in NORMS if norm is not BY_NAME["batch"]), EVAL]
# Short lines, small maps, wide strips, several parts, and few channels that are folded.
SAMPLES = [(20, 19), (64, 7, 7), (320, 530), (4, 40_001), (2, 128, 640), (96, 1)]


def batch_of(sample, layout, dtype=torch.float32):
    """Its samples need different shifts and rescales, and one is not finite."""
    scales = torch.tensor([1, 1, 1e-3, 1e20, 1, torch.inf, 1]).view(-1, *[1] * len(sample))
    means = torch.tensor([0, 3, 1e3, 0, -0.9, 0, 0]).view_as(scales)
    return laid_out((torch.randn(7, *sample) * scales + means).to(dtype), layout)


def assert_same_bits(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


@each(PER_SAMPLE)
@each_layout
@pytest.mark.parametrize("kind", ["none", "right", "elements"])
def test_alone_and_in_a_batch(norm, layout, kind):
    for sample in SAMPLES[: 5 if norm.name == "instance" else None]:
        x = batch_of(sample, layout)
        mask, parameters = make_mask(kind, x.shape), norm.parameters(x)
        with threads(1), torch.no_grad():
            wanted = norm.call(x, *parameters, mask)
        for count, part in (2, slice(7)), (5, slice(3)), (1, slice(1, 2)), (3, slice(4, 5)):
            own = x[part].clone().requires_grad_(count != 1)
            with threads(count):
                y = norm.call(own, *parameters, None if mask is None else mask[part])
            assert_same_bits(y, wanted[part])


@each(PER_SAMPLE)
@each_layout
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_other_dtypes(norm, layout, dtype):
    x = batch_of((4, 40_001), layout, dtype)
    parameters = norm.parameters(x)
    if dtype is torch.float64:
        x[3] *= 1e200
    with threads(4):
        alone = norm.call(x[1:2], *parameters, None)
    assert_same_bits(alone, norm.call(x, *parameters, None)[1:2])


@each_layout
def test_a_full_sample_among_padded_ones_is_as_without_lengths(layout):
    x = laid_out(torch.randn(3, 32, 999) + 1, layout)
    assert_same_bits(F.group_norm(x, 4, lengths=[5, 999, 0])[1:2], F.group_norm(x[1:2], 4))


def test_a_layout_that_needs_a_copy():
    x = torch.randn(50, 7, 64).permute(1, 2, 0)  # as a (T, N, C) model has it
    assert_same_bits(F.group_norm(x[2:3], 8), F.group_norm(x, 8)[2:3])
