"""A causal norm gives each frame the group norm of the frames so far, however they arrive."""

import pytest
import torch
import torch.nn.functional as F

import isonorm
from isonorm import functional as ours

from .support.inputs import each_layout, laid_out, make_mask
from .support.oracle import BOUNDS, assert_within
from .support.packing import mask_for, packing
from .support.steps import assert_near, leaves, operands_for, poisoned


def frame_by_frame(t, valid, groups):
    """Float64, from the valid values of each prefix alone."""
    h = (t["x"] + t.get("residual", 0.0)).where(valid, 0.0)
    values, flags = (u.unflatten(1, (groups, -1)).flatten(0, 1) for u in (h, valid))
    rows = []
    for row, keep in zip(values, flags, strict=True):
        prefixes = [row[:, : end + 1][keep[:, : end + 1]] for end in range(h.shape[2])]
        frames = [
            (frame - seen.mean()) / (seen.var(correction=0) + 1e-5).sqrt() if len(seen) else frame
            for frame, seen in zip(row.unbind(1), prefixes, strict=True)
        ]
        rows.append(torch.stack(frames, 1))
    weight, bias = (t[key].view(-1, *[1] * (h.dim() - 2)) for key in ("weight", "bias"))
    z = (torch.stack(rows).view(h.shape) * weight + bias) * t.get("scale", 1.0) + t.get(
        "shift", 0.0
    )
    return (z * F.silu(t["gate"]) if "gate" in t else z).where(valid, 0.0)


def whole(x, **options):
    return ours.causal_group_norm(x, 2, **options)


def check_causal(call, x, mask, steps=None):
    operands = operands_for("group", x, steps or {})
    valid = torch.ones(x.shape, dtype=torch.bool) if mask is None else mask.expand(x.shape)
    given, wide = (
        leaves(operands, lambda t: poisoned(t, valid)),
        leaves(operands, torch.Tensor.double),
    )
    y = call(**given, mask=mask, **({"activation": "silu"} if steps else {}))
    wanted, upstream = frame_by_frame(wide, valid, 2), torch.randn_like(x)
    assert (y[~valid] == 0).all()
    assert_near("the output", y.detach(), wanted.detach())
    grads = torch.autograd.grad(y, list(given.values()), poisoned(upstream, valid))
    exact = torch.autograd.grad(wanted, list(wide.values()), upstream.double())
    for key, grad, exact_grad in zip(given, grads, exact, strict=True):
        assert_near(f"the gradient of {key}", grad, exact_grad)
    return y


@each_layout
@pytest.mark.parametrize("shape", [(3, 12, 9), (2, 6, 7, 3)])
@pytest.mark.parametrize(
    "mask", [pytest.param("none", marks=pytest.mark.compiles), "left", "elements"]
)
@pytest.mark.parametrize("mean", [0.0, 1e4])
@pytest.mark.sampled
def test_each_frame_sees_the_frames_so_far(backend, layout, shape, mask, mean):
    x = laid_out(torch.randn(shape) + mean, layout)
    assert check_causal(whole, x, make_mask(mask, shape)).stride() == x.stride()


@pytest.mark.compiles
def test_fused_steps(backend):
    steps = {"residual": "whole", "scale": "sample", "shift": "whole", "gate": "whole"}
    check_causal(whole, torch.randn(3, 12, 9), mask_for([9, 0, 4]), steps)


def streamed(x, mask, **options):
    past, outputs = None, []
    for chunk, valid in zip(*(t.split([1, 4, 0, 4], 2) for t in (x, mask)), strict=True):
        outputs.append(ours.causal_group_norm(chunk, 2, mask=valid, past=past, **options))
        past = ours.moments(chunk, 2, mask=valid).merge(past)
    return torch.cat(outputs, 2)


@pytest.mark.parametrize("mean", [0.0, 1e4])
def test_a_stream_equals_the_offline_run(backend, mean):
    check_causal(streamed, torch.randn(3, 12, 9) + mean, make_mask("holes", (3, 12, 9)))


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1), (1, 0, 2)], ids=str)
@pytest.mark.parametrize("groups", [1, 3, 6])
@pytest.mark.parametrize("per_sample", [True, False])
def test_a_constant_past_in_any_layout(order, groups, per_sample):
    """The CPU kernels merge these frames themselves."""
    earlier = torch.randn(2 if per_sample else 1, 6, 5) * 3 + 1e3
    past = ours.moments(earlier, groups, per_sample=per_sample)
    x = (torch.randn(2, 6, 21) + 1e3).permute(order).contiguous()
    operands = operands_for("group", x.permute(*map(order.index, range(3))), {})
    given, wide = leaves(operands, torch.clone), leaves(operands, torch.Tensor.double)
    y = ours.causal_group_norm(given["x"], groups, given["weight"], given["bias"], past=past)
    joined = torch.cat([earlier.double().expand(2, -1, -1), wide["x"]], 2)
    valid = torch.ones_like(joined, dtype=torch.bool)
    wanted = frame_by_frame(wide | {"x": joined}, valid, groups)[..., 5:]
    assert_near("the output", y.detach(), wanted.detach())
    upstream = torch.randn_like(y)
    grads = torch.autograd.grad(y, list(given.values()), upstream)
    exact = torch.autograd.grad(wanted, list(wide.values()), upstream.double())
    for key, grad, exact_grad in zip(given, grads, exact, strict=True):
        assert_near(f"the gradient of {key}", grad, exact_grad)


@pytest.mark.parametrize("groups", [1, 2])
def test_second_derivatives_remember_the_past(groups):
    past = ours.moments(torch.randn(2, 4, 3).double(), groups)
    inputs = [torch.randn(shape).double().requires_grad_() for shape in [(2, 4, 3), 4, 4]]

    def norm(x, weight, bias):
        return ours.causal_group_norm(x, groups, weight, bias, lengths=[3, 2], past=past)

    assert torch.autograd.gradcheck(norm, inputs)
    assert torch.autograd.gradgradcheck(norm, inputs)


def test_a_packed_batch(backend):
    lengths = [0, 5, 1, 19, 0]
    x = torch.randn(5, 12, 19) + torch.tensor([0.0, 1e4, -1e4, 0.0, 0.0]).view(5, 1, 1)
    check_causal(packing(whole, lengths), x, mask_for(lengths))


def test_a_packed_batch_with_a_past(backend):
    lengths, (earlier, x) = [3, 0, 5], torch.randn(2, 3, 4, 5)
    past = ours.moments(earlier, 2)
    wanted = whole(torch.cat([earlier, x], 2), lengths=[5 + n for n in lengths])[..., 5:]
    assert_near("the output", packing(whole, lengths)(x, past=past), wanted.double())


def test_nan_reaches_no_earlier_frame_and_no_other_sample(backend):
    x = torch.randn(9, 4)
    x[2, 0] = torch.nan
    is_nan = isonorm.CausalGroupNorm(1, 4)(x, offsets=[0, 4, 9]).isnan().any(1)
    assert is_nan.nonzero().flatten().tolist() == [2, 3]


def test_a_constant_gives_the_bias(backend):
    assert not whole(torch.full((1, 4, 9), 1e6 / 3), eps=0.0).any()


@pytest.mark.large
def test_a_million_frames_at_a_large_mean(kernels):
    """Less 1,000 exactly, the plain sums are accurate in float64."""
    x = torch.randn(1, 4, 1_000_000) + 1000
    if kernels == "triton" and not x.is_cuda:  # the interpreter would take half an hour
        x = x[..., :20_000]
    centred, count = x.double() - 1000, 4 * torch.arange(1, x.shape[2] + 1)
    mean, mean_square = (t.sum(1, keepdim=True).cumsum(2) / count for t in (centred, centred**2))
    wanted = (centred - mean) / (mean_square - mean**2 + 1e-5).sqrt()
    y = ours.causal_group_norm(x, 1)
    assert_within("the output", y, wanted, wanted.abs().clamp_min(1), BOUNDS[x.dtype][0])


def test_an_exported_graph_is_accurate_at_a_large_mean():
    layer, x = isonorm.CausalGroupNorm(2, 4), torch.randn(3, 4, 9) + 1e4
    exported = torch.export.export(layer, (x,)).module()
    assert_near("the output", exported(x).detach(), whole(x.double()))


@pytest.mark.parametrize("scale", [1e-140, 1e140])
@pytest.mark.parametrize("name", ["causal", "moments"])
def test_float64_gradients_far_from_one(name, scale):
    x, upstream = torch.randn(2, 2, 4, 9).double()

    def gradient(x):
        x.requires_grad_()
        if name == "causal":
            y = whole(x, eps=0.0)
        else:
            y = ours.group_norm(x, 2, eps=0.0, moments=ours.moments(x, 2))
        return torch.autograd.grad(y, x, upstream)[0]

    with isonorm.use_backend("reference"):
        assert_near("the gradient", gradient(x * scale) * scale, gradient(x * 1.0))
