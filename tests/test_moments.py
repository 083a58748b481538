"""Statistics as values: any cutting of the data gives the uncut result."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import isonorm
from isonorm import functional as ours

from .support.inputs import each_layout, laid_out, make_mask
from .support.norms import BY_NAME
from .support.oracle import check
from .support.packing import mask_for, offsets_for, packing
from .support.steps import assert_near, check_steps, operands_for

SHAPE = 3, 6, 5, 7


def plain_moments(x, valid, groups, per_sample):
    """From the valid values of each statistic alone."""
    x, valid = (t.unflatten(1, (groups, -1)) for t in (x, valid.expand(x.shape)))
    x, valid = (t.flatten(2) if per_sample else t.transpose(0, 1).flatten(1) for t in (x, valid))
    rows = [row[keep] for row, keep in zip(x.flatten(0, -2), valid.flatten(0, -2), strict=True)]
    mean = torch.stack([row.mean() if len(row) else row.sum() for row in rows])
    var = torch.stack([row.var(correction=0) if len(row) else row.sum() for row in rows])
    return valid.sum(-1), mean.view(x.shape[:-1]), var.view(x.shape[:-1])


@each_layout
@pytest.mark.parametrize("groups", [None, 2])
@pytest.mark.parametrize("per_sample", [True, False])
@pytest.mark.parametrize("mean", [0.0, 1e4])
@pytest.mark.sampled
def test_moments_and_their_gradient(backend, layout, groups, per_sample, mean):
    mask = make_mask("holes", SHAPE)
    mask[1] = False
    x = laid_out(
        torch.randn(SHAPE).add(mean).masked_fill(~mask, torch.nan), layout
    ).requires_grad_()
    wide = x.detach().double().requires_grad_()
    got = ours.moments(x, groups, per_sample=per_sample, mask=mask)
    wanted = plain_moments(wide, mask, groups or 6, per_sample)
    assert_close(got.count, wanted[0])
    assert_close(got[1:], wanted[1:], rtol=0, atol=2e-6)
    upstream = [torch.randn_like(t) * got.count for t in wanted[1:]]
    grads = (
        torch.autograd.grad(t[1:], leaf, upstream)[0] for t, leaf in ((got, x), (wanted, wide))
    )
    assert_near("the gradient", *grads)


def test_moments_of_a_packed_batch(backend):
    lengths = [0, 5, 37, 0]
    x, valid = torch.randn(4, 6, 37, requires_grad=True), mask_for(lengths)
    got = ours.moments(x.mT[valid[:, 0]], 2, offsets=offsets_for(lengths))
    wanted = plain_moments(x.double(), valid, 2, True)
    assert_close(tuple(got), wanted, rtol=0, atol=2e-6)
    assert_near(
        "the gradient", *(torch.autograd.grad((t[1] + t[2]).sum(), x)[0] for t in (got, wanted))
    )


def tiled(x, weight, bias, mask, groups=2, per_sample=True, **steps):
    """In three tiles, of which one is empty."""
    tiles, masks = x.split([4, 0, 3], -1), mask.split([4, 0, 3], -1)
    found = (
        ours.moments(t, groups, per_sample=per_sample, mask=m)
        for t, m in zip(tiles, masks, strict=True)
    )
    whole = functools.reduce(lambda past, more: more.merge(past), found, None)
    return torch.cat(
        [
            ours.group_norm(t, groups, weight, bias, mask=m, moments=whole, **steps)
            for t, m in zip(tiles, masks, strict=True)
        ],
        -1,
    )


@each_layout
@pytest.mark.parametrize("name", ["group", "instance", "batch"])
@pytest.mark.parametrize("mean", [0.0, 1e4])
@pytest.mark.sampled
def test_tiles_get_the_whole_images_result_and_gradient(backend, layout, name, mean):
    call = functools.partial(tiled, groups=2 if name == "group" else 6, per_sample=name != "batch")
    mask = make_mask("holes", SHAPE)
    mask[1] = False
    check(BY_NAME[name]._replace(call=call), laid_out(torch.randn(SHAPE) + mean, layout), mask)


@pytest.mark.compiles
def test_tiles_with_fused_steps(backend):
    operands = operands_for("group", torch.randn(SHAPE), {"scale": "sample", "shift": "sample"})
    check_steps("group", operands, make_mask("holes", SHAPE), call=tiled, activation="silu")


@pytest.mark.parametrize("per_sample", [True, False])
def test_a_packed_batch_by_its_moments(backend, per_sample):
    def call(x, weight, bias, offsets):
        found = ours.moments(x, per_sample=per_sample, offsets=offsets)
        return ours.instance_norm(x, weight=weight, bias=bias, offsets=offsets, moments=found)

    lengths, norm = [0, 5, 37, 0], BY_NAME["instance" if per_sample else "batch"]
    padded = packing(call, lengths)
    norm = norm._replace(call=lambda x, w, b, m: padded(x, weight=w, bias=b))
    check(norm, torch.randn(4, 6, 37), mask_for(lengths))


def test_a_group_norm_of_features_alone(backend):
    x = torch.randn(5, 8, requires_grad=True)
    y, wanted = isonorm.GroupNorm(2, 8)(x, moments=ours.moments(x, 2)), F.group_norm(x.double(), 2)
    assert_near("the output", y, wanted)
    assert_near("the gradient", *(torch.autograd.grad(t.sin().sum(), x)[0] for t in (y, wanted)))


@pytest.mark.parametrize("per_sample", [True, False])
def test_denormalize_undoes_the_norm(backend, per_sample):
    lengths = [9, 0, 4]
    x, valid = (torch.randn(3, 4, 9) * 5 + 20).requires_grad_(), mask_for(lengths)
    found = ours.moments(x, 2, per_sample=per_sample, lengths=lengths)
    y = ours.group_norm(x, 2, lengths=lengths, moments=found)
    back = found.denormalize(y, lengths=lengths)
    assert_close(back, x.where(valid, 0.0))
    assert_close(torch.autograd.grad(back.sum(), x)[0], valid.expand(x.shape).float())
    assert_close(packing(found.denormalize, lengths)(y), back)


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_gradients_at_extreme_sizes(kernels, size):
    x, upstream = (torch.randn(2, 4, 9) * size).requires_grad_(), torch.randn(2, 4, 9)
    y, wide = ours.group_norm(x, 2, eps=0.0, moments=ours.moments(x, 2)), x.double()
    wanted = torch.autograd.grad(F.group_norm(wide, 2, eps=0.0), wide, upstream.double())[0]
    assert_near("the gradient", torch.autograd.grad(y, x, upstream)[0] * size, wanted * size)
