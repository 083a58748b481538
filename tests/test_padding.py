"""Padding changes nothing, for every norm, dtype, layout and kind of mask."""

import copy

import pytest
import torch

import isonorm
from isonorm import functional as F

from .support.inputs import (
    DTYPES,
    MASKS,
    each_layout,
    laid_out,
    make_mask,
    threads,
)
from .support.norms import each
from .support.oracle import check, run


@each()
@each_layout
@pytest.mark.parametrize(
    "dtype",  # in Triton, float16 takes the tiles and masks of bfloat16
    [pytest.param(d, marks=[pytest.mark.large] * (d is torch.float16)) for d in DTYPES],
    ids=str,
)
@pytest.mark.sampled
def test_every_kind_of_mask(norm, layout, dtype, backend):
    for kind in MASKS:
        for shape in (2, 18, 35), (3, 2, 4, 5):
            check(
                norm,
                laid_out((torch.randn(shape) * 2 + 1).to(dtype), layout),
                make_mask(kind, shape),
            )


@each()
@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.large
@pytest.mark.sampled
def test_every_tail_length(norm, layout, dtype, kernels):
    for size in range(1, 35):
        # Vectors run along the positions in one layout, and across the channels in the other.
        # An odd number of channels cannot be split in two groups.
        channels = size + size % 2 if norm.name == "group" else size
        shape = (1, 2, size + 1) if layout == "first" else (1, channels, 3)
        for kind in "none", "elements":
            check(norm, laid_out(torch.randn(shape).to(dtype), layout), make_mask(kind, shape))


@each()
@each_layout
@pytest.mark.parametrize(
    "kind", [*MASKS[1::2], *(pytest.param(k, marks=pytest.mark.large) for k in MASKS[2::2])]
)
@pytest.mark.sampled
def test_padding_changes_no_bit(norm, layout, kind, backend):
    x, grad = (laid_out(torch.randn(3, 18, 41), layout) for _ in range(2))
    mask, parameters = make_mask(kind, x.shape), norm.parameters(x)
    clean = run(norm, x, *parameters, mask, grad)
    for junk in torch.nan, torch.inf, -3e38:
        dirty = [t.clone().masked_fill_(~mask, junk) for t in (x, grad)]
        for got, wanted in zip(
            run(norm, dirty[0], *parameters, mask, dirty[1]), clean, strict=True
        ):
            assert torch.equal(got.view(torch.int32), wanted.view(torch.int32))


@each()
@each_layout
def test_nothing_valid_gives_zeros(norm, layout, backend):
    x = laid_out(torch.full((2, 4, 19), torch.nan), layout)
    y, *grads = run(norm, x, *norm.parameters(x), torch.zeros(2, 1, 19), x)
    assert (y == norm.fill).all()
    assert all((grad == 0).all() for grad in grads)


@each()
@each_layout
def test_nan_among_valid_values_shows(norm, layout, backend):
    x = laid_out(torch.randn(2, 4, 19), layout)
    x[1, 2, 7] = torch.nan
    y = norm.call(x, None, None, torch.ones(2, 1, 19))
    assert torch.equal(
        norm.rows(y).isnan(), norm.rows(x).isnan().any(1, True).expand_as(norm.rows(x))
    )


@each()
@each_layout
@pytest.mark.parametrize("count", [2, 3, 5])
@pytest.mark.parametrize("kind", ["none", "right", "elements"])
@pytest.mark.large
@pytest.mark.sampled
def test_work_split_among_threads(norm, layout, count, kind, kernels):
    by_position = norm.name in ("layer-of-channels", "l2")
    shape = (1, 1402, 61) if by_position else (3, 2, 14_001)
    x, grad = (laid_out(torch.randn(shape) + 3, layout) for _ in range(2))
    mask, parameters = make_mask(kind, shape), norm.parameters(x)
    with threads(count):
        check(norm, x, mask, grad=grad, parameters=parameters)
        first, second = (run(norm, x, *parameters, mask, grad) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(
    "layer", [isonorm.BatchNorm1d(4), isonorm.InstanceNorm1d(4), isonorm.GroupNorm(2, 4)], ids=repr
)
def test_appending_zeros_leaves_the_frames_unchanged(layer, backend):
    clip = torch.randn(1, 4, 50) + 2
    layer = copy.deepcopy(layer).to(clip.device)
    y = layer(torch.nn.functional.pad(clip, (0, 50)), lengths=[50])
    torch.testing.assert_close(y[..., :50], layer(clip), rtol=0, atol=1e-6)


def test_tiny_variance_leaves_the_padding_zero(backend):
    x = torch.nn.functional.pad(5 + 1e-4 * torch.randn(1, 2, 3), (0, 20))
    assert (F.instance_norm(x, bias=torch.ones(2), lengths=[3])[..., 3:] == 0).all()
