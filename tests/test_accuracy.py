"""The accuracy table, at its limits."""

import pytest
import torch

import isonorm
from isonorm import functional as F

from .support.inputs import each_dtype, each_layout, laid_out, make_mask
from .support.norms import BY_NAME, CHANNEL_NORMS, NORMS, ROW_NORMS, each
from .support.oracle import assert_within, check, run

CENTRED = [norm for norm in NORMS if norm.centred]


@each()
@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("mean", [1e3, -1e6])
@pytest.mark.sampled
def test_large_mean(norm, layout, dtype, mean, backend):
    x = laid_out(torch.randn(2, 18, 83, dtype=dtype) + mean, layout)
    check(norm, x, make_mask("right", x.shape))


@each(CHANNEL_NORMS + ROW_NORMS)
@each_layout
@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1e19, 1e30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.sampled
def test_extreme_scale(norm, layout, scale, dtype, backend):
    check(norm, laid_out((torch.randn(2, 6, 37) * scale).to(dtype), layout))


@each()
@each_layout
@each_dtype
@pytest.mark.sampled
def test_largest_finite_values(norm, layout, dtype, backend):
    unit = (torch.rand(2, 6, 37, dtype=torch.float64) * 2 - 1).to(dtype)
    unit[..., :2] = torch.tensor([1, -1])
    x = laid_out(unit * torch.finfo(dtype).max, layout)
    y, *grads = run(norm, x, *norm.parameters(x), None, torch.randn_like(x))
    assert not any(t.isnan().any() for t in (y, *grads))
    if norm.denominator is not None:  # at either size eps is nothing, so the results are equal
        y = norm.call(x, None, None, None)
        with isonorm.use_backend("reference" if backend == "triton" else backend):
            smaller = norm.call(x.double() / x.max().item() * 1e12, None, None, None)
        assert_within(
            "the output", y, smaller, smaller.abs().clamp_min(1), max(1e-6, torch.finfo(dtype).eps)
        )


@each_layout
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float32, 2.0**-100), (torch.float32, 2.0**-135), (torch.float64, 2.0**-700)],
    ids=str,
)
@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.group_norm(x, 2, eps=0.0),
        lambda x: F.layer_norm(x, (37,), eps=0.0),
        lambda x: F.rms_norm(x, (37,), eps=0.0),
        lambda x: F.normalize(x, eps=0.0),
    ],
    ids=["group", "layer", "rms", "l2"],
)
def test_tiny_values_without_eps(layout, dtype, scale, call, backend):
    x = laid_out(torch.randint(-999, 999, (2, 6, 37)).to(dtype), layout)
    torch.testing.assert_close(call(x * scale), call(x), rtol=1e-6, atol=1e-6)
    assert (call(x * 0) == 0).all()


@each(CENTRED)
@each_layout
@each_dtype
@pytest.mark.parametrize("value", [0.1, -12345.678, "largest"])
@pytest.mark.sampled
def test_constant_input_gives_exactly_the_bias(norm, layout, dtype, value, backend):
    value = torch.finfo(dtype).max if value == "largest" else value
    x = laid_out(torch.full((2, 6, 301), value, dtype=dtype), layout)
    weight, bias = norm.parameters(x)
    y, dx, *_ = run(norm, x, weight, bias, None, grad := torch.randn_like(x))
    assert (y.movedim(norm.parameter_dim, -1) == bias).all()
    assert torch.equal(dx, run(norm, torch.zeros_like(x), weight, bias, None, grad)[1])


@each(CENTRED)
@each_layout
@pytest.mark.parametrize("position", [0, -1])
@pytest.mark.large
def test_one_outlier(norm, layout, position, backend):
    x = laid_out(torch.randn(1, 4, 20_001), layout)[..., : 101 if "channels" in norm.name else None]
    x[..., position] = 1e5
    check(norm, x)


def test_two_values_whose_rounding_errors_add_up(backend):
    """Each sum rounds the same way at every step, and the mean is 1.3 standard deviations."""
    x = torch.tensor([1.02, 8.16]).repeat(1, 1, 128)
    wanted = torch.group_norm(x.double(), 1)
    assert_within("the output", F.group_norm(x, 1), wanted, wanted.abs().clamp_min(1), 1e-6)


@each_layout
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_terms_just_too_small_to_add_to_the_peak(name, layout, backend):
    x = torch.full((1, 16, 256), -100.0)
    x[..., ::16] = x[..., [1, 2, 4, 8]] = -16.64
    x[..., 0] = 0
    got, wanted = getattr(F, name)(laid_out(x, layout), -1), getattr(torch, name)(x.double(), -1)
    assert_within("the output", got, wanted, wanted.abs().clamp_min(1), 1e-6)


LONG = {
    "batch": (1, 2, 10_000_000),
    "group": (1, 2, 10_000_000),
    "layer": (1, 1, 10_000_000),
    "rms": (1, 1, 10_000_000),
    "softmax": (1, 1, 10_000_000),
    "log-softmax": (1, 1, 10_000_000),
}


@pytest.mark.parametrize(
    ("name", "layout", "dtype"),
    [(name, "first", torch.float32) for name in LONG]
    + [("batch", "last", torch.float32), ("batch", "last", torch.float64)],
    ids=str,
)
@pytest.mark.large
@pytest.mark.slow
def test_ten_million_elements(name, layout, dtype, kernels):
    x = laid_out(torch.randn(LONG[name], dtype=dtype) + 1e6, layout)
    check(BY_NAME[name], x, grad=torch.full_like(x, 0.1))  # equal terms round with a bias


@each(CHANNEL_NORMS)
@each_layout
@pytest.mark.large
def test_drifting_mean(norm, layout, backend):
    check(norm, laid_out(torch.randn(2, 2, 50_000) + torch.linspace(0, 1e4, 50_000), layout))


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("group", lambda: laid_out(torch.randn(2, 8, 64, 64) + 1000, "last")),
        ("batch", lambda: laid_out(torch.randn(64, 8, 112, 112).relu(), "last")),
        ("batch", lambda: torch.randn(10_000_000, 2)),
    ],
    ids=["group-offset", "batch-relu", "batch-tall"],
)
@pytest.mark.large
@pytest.mark.sampled
def test_layouts_that_torch_gets_wrong(name, make, kernels):
    check(BY_NAME[name], make())


@pytest.mark.parametrize("shape", [(20_000, 3, 2), (4096, 16, 2, 2)], ids=str)
@pytest.mark.large
def test_many_samples_of_few_positions(shape, backend):
    check(BY_NAME["batch"], torch.randn(shape).relu())


def test_float16_mask_is_counted_exactly(backend):
    layer = isonorm.BatchNorm1d(1, momentum=1.0)
    x = torch.randn(1, 1, 70_011).half()
    layer(x, (torch.arange(70_011) < 70_001).half()[None])
    torch.testing.assert_close(
        layer.running_var[0], x[..., :70_001].double().var().float(), rtol=1e-6, atol=0
    )


@each(CENTRED)
@each_layout
@pytest.mark.float64
def test_float64_at_every_magnitude(norm, layout, kernels):
    x = laid_out(torch.randn(1, 18, 200, dtype=torch.float64) + 1e6, layout)
    wanted = norm.call(x * 2.0**100, None, None, None)
    for exponent in range(400, 1000, 3):  # powers of two scale exactly
        y = norm.call((x * 2.0**exponent).requires_grad_(), None, None, None).mul_(1)
        assert_within(f"2**{exponent}", y, wanted, wanted.abs().clamp_min(1), 1e-9)


@each_layout
def test_constant_input_with_a_vanishing_eps(layout, backend):
    x, weight = laid_out(torch.full((1, 2, 3), 3e38), layout), torch.full((3,), 5.0)
    assert (F.group_norm(x, 1, weight[:2], eps=1e-80) == 0).all()
    assert (F.layer_norm(x, (3,), weight, eps=1e-80) == 0).all()


def test_one_ulp_in_a_constant_row(kernels):
    x = torch.full((1, 3000), 999999.9)
    x[0, 7] = x[0, 7].nextafter(x[0, 7] * 2)
    wanted = torch.nn.functional.layer_norm((x - x[0, 0]).double(), (3000,), eps=1e-12)
    torch.testing.assert_close(
        F.layer_norm(x, (3000,), eps=1e-12).double(), wanted, rtol=1e-6, atol=1e-6
    )


def test_a_running_mean_too_far_to_subtract(backend):
    x, mean, var = torch.full((2, 1), 3e38), torch.full((1,), -3e38), torch.full((1,), 1e30)
    torch.testing.assert_close(F.batch_norm(x, mean, var), torch.full_like(x, 6e23))


def test_a_momentum_near_one_keeps_its_share_of_the_past(backend):
    mean, var = torch.full((1,), 1e3), torch.ones(1)
    F.batch_norm(torch.tensor([[-1.0], [1.0]]), mean, var, training=True, momentum=0.999)
    assert abs(mean.item() - 1) < 1e-6


@pytest.mark.parametrize("scale", [1e-15, 1e-26, 1e-30])
def test_values_far_below_eps_keep_their_relative_accuracy(scale, backend):
    x = torch.tensor([[1.0, 2.0, -3.0, 4.0]]) * scale
    for name in "layer_norm", "rms_norm":
        got = getattr(isonorm.functional, name)(x, (4,), eps=1e-6)
        wanted = getattr(torch.nn.functional, name)(x.double(), (4,), eps=1e-6)
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=1e-6 * 4e3 * scale)
