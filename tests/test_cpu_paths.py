"""Each way in which the CPU kernels cut up their work, on both sides of its threshold."""

import pytest
import torch

from isonorm import functional as F
from isonorm._kernels.cpu.plan import MOST_EXPS
from isonorm._kernels.cpu.schedule import PART, STRIP

from .support.inputs import each_layout, laid_out, make_mask, threads
from .support.norms import BY_NAME, CHANNEL_NORMS, NORMS, ROW_NORMS, SOFTMAXES, each
from .support.oracle import check, run

pytestmark = pytest.mark.usefixtures("kernels")

LONG_ROW = 2 * PART
LAST_DIM = [BY_NAME["layer"], BY_NAME["rms"], *SOFTMAXES]
each_mask = pytest.mark.parametrize("kind", ["none", "right", "holes", "elements"])


@each(CHANNEL_NORMS[1:])
@each_layout
@each_mask
def test_statistics_of_few_values(norm, layout, kind):
    for positions in 2, 16, 32, 33:
        x = laid_out(torch.randn(3, 4, positions) + 1e6, layout)
        check(norm, x, make_mask(kind, x.shape))


@pytest.mark.parametrize("size", [3, 1024, 1025])
def test_groups_without_positions(size):
    x = torch.randn(17, 2 * size)
    x[:, 0] = 1e5
    with threads(2):
        check(BY_NAME["group"], x, torch.rand(x.shape) < 0.9)


@each(CHANNEL_NORMS)
@each_mask
@pytest.mark.parametrize("channels", [2, 6, 22])
def test_several_rows_of_few_channels_make_a_line(norm, kind, channels):
    x = laid_out(torch.randn(3, channels, 2111) + torch.arange(channels)[:, None] * 1e3, "last")
    with threads(2):
        check(norm, x, make_mask(kind, x.shape))


@each(CHANNEL_NORMS)
@each_mask
def test_short_rows_share_a_block(norm, kind):
    x = torch.randn(9, 24, 7, 7) + torch.linspace(1e3, 2e3, 9).view(-1, 1, 1, 1)
    check(norm, x, make_mask(kind, x.shape))


@each(LAST_DIM)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_very_short_rows(norm, dtype):
    for width in 1, 3, 8, 9:
        x = (torch.randn(1, 147, width) + 5).to(dtype)
        check(norm, x)
        check(norm, x, grad=laid_out(torch.randn_like(x), "last"))  # copied to where dx goes


@each([BY_NAME["layer-of-channels"], BY_NAME["l2"]])
@pytest.mark.parametrize("kind", ["none", "elements"])
def test_several_strips(norm, kind):
    x = torch.randn(1, 37, STRIP + 21) + torch.randn(STRIP + 21) * 3
    check(norm, x, make_mask(kind, x.shape))


@each(SOFTMAXES)
@pytest.mark.parametrize("shape", [(1, STRIP + 21, 37), (1, 65, MOST_EXPS // 48 + 1)], ids=str)
def test_strips_of_softmax_with_and_without_room_for_powers(norm, shape):
    check(norm, laid_out(torch.randn(shape), "last"), make_mask("elements", shape))


@each(LAST_DIM)
@pytest.mark.parametrize("kind", ["none", "right", "left", "channels"])
@pytest.mark.parametrize(("rows", "count"), [(1, 3), (2, 2), (19, 5)])
def test_long_rows_are_split(norm, kind, rows, count):
    x = torch.randn(1, rows, LONG_ROW + 37) + torch.linspace(1e6, 1e6 + 9, LONG_ROW + 37)
    with threads(count):
        check(norm, x, make_mask(kind, x.shape))


@each([*LAST_DIM, BY_NAME["l2-add-of-samples"]])
@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e30])
def test_parts_of_a_row_differ_in_scale(norm, scale):
    x = torch.randn(1, 1, LONG_ROW * 2)
    x[..., LONG_ROW:] *= scale
    with threads(2):
        check(norm, x)


@pytest.mark.parametrize("value", [0.1, 3e38])
def test_a_split_constant_row_gives_exactly_the_bias(value):
    x, bias = torch.full((1, LONG_ROW * 2 + 1), value), torch.randn(LONG_ROW * 2 + 1)
    with threads(3):
        assert torch.equal(F.layer_norm(x, bias.shape, None, bias)[0], bias)


@each(SOFTMAXES)
def test_split_softmax_of_infinities_and_nan(norm):
    x = torch.randn(1, 3, LONG_ROW * 2)
    x[0, 0, :LONG_ROW], x[0, 1], x[0, 2, -1] = -torch.inf, -torch.inf, torch.nan
    with threads(2):
        y = norm.call(x, None, None, None)[0]
    torch.testing.assert_close(y[0], norm.formula(x[0, 0]))
    assert (y[1] == norm.fill).all()
    assert y[2].isnan().all()


def test_a_16_bit_row_with_no_room_for_its_powers():
    with threads(1):
        check(BY_NAME["softmax"], torch.randn(1, 2, MOST_EXPS + 1).bfloat16())


@each(LAST_DIM)
@each_layout
@pytest.mark.parametrize("junk", [1e6, 3e38, torch.nan])
def test_a_difficult_row_changes_no_bit_of_its_batch(norm, layout, junk):
    x, grad = (laid_out(torch.randn(1, 20, 19), layout) for _ in range(2))
    other, parameters = x.clone(), norm.parameters(x)
    other[0, 0] += junk
    got, wanted = (run(norm, t, *parameters, None, grad)[:2] for t in (other, x))
    assert all(torch.equal(a[0, 1:], b[0, 1:]) for a, b in zip(got, wanted, strict=True))


@each(ROW_NORMS)
@pytest.mark.parametrize(("scale", "grad_scale"), [(3e3, 1e30), (1e9, 1e30), (1e-4, 1e-30)])
def test_extreme_gradients(norm, scale, grad_scale):
    x = torch.randn(2, 6, 300) * scale
    check(norm, x, grad=torch.randn_like(x) * grad_scale)


@each(CHANNEL_NORMS[1:])
@pytest.mark.parametrize("positions", [3, 17, 49])
def test_rows_that_end_inside_a_vector(norm, positions):
    x = torch.randn(2, 24, positions)
    check(norm, x)
    check(norm, x, grad=laid_out(torch.randn_like(x), "last"))  # copied to where dx goes


@each(LAST_DIM)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_padding_at_the_end_of_a_row_is_skipped(norm, dtype):
    mask = torch.arange(300) < torch.tensor([0, 1, 16, 299, 300, 100, 100, 300])[None, :, None]
    mask[0, 5, -1], mask[0, 6, 0], mask[0, 7, 298] = True, False, False  # these have holes
    check(norm, torch.randn(1, 8, 300).to(dtype), mask)


@each(NORMS)
@each_layout
@each_mask
def test_outputs_that_bypass_the_cache(norm, layout, kind, tiny_cpu_cache):
    """Lines of 36 or 68 values start on and off the alignment that such stores need."""
    x = laid_out(torch.randn(3, 36, 68), layout)
    check(norm, x, make_mask(kind, x.shape))


@pytest.mark.parametrize("kind", ["none", "right", "holes"])
@pytest.mark.parametrize("shape", [(4096, 8, 3, 3), (67, 70, 7, 7), (5, 33, 40, 40)], ids=str)
@pytest.mark.parametrize("count", [1, 2, 3])
def test_eval_mode_goes_sample_by_sample(kind, shape, count):
    x, mask = torch.randn(shape, requires_grad=True), make_mask(kind, shape)
    mean, var, weight, bias = (torch.rand(shape[1]) + 0.5 for _ in range(4))
    inputs, grad = (x, weight.requires_grad_(), bias.requires_grad_()), torch.randn(shape)
    with threads(count):
        y = F.batch_norm(x, mean, var, weight, bias, mask=mask)
        got = y, *torch.autograd.grad(y, inputs, grad)
    y = torch.nn.functional.batch_norm(*(t.double() for t in (x, mean, var, weight, bias))).float()
    y = y if mask is None else y.where(mask, 0.0)
    for a, b in zip(got, (y, *torch.autograd.grad(y, inputs, grad)), strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=2e-6 * b.abs().max().item())
