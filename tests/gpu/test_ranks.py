"""Across real processes, each interpreting the Triton kernels."""

import numpy
import pytest
import torch
from torch import nn

import isonorm
from isonorm.distributed import sharded_cross_entropy

from ..support.inputs import laid_out
from ..support.ranks import assert_near, from_all, leaf, on_ranks, raises_alike

pytestmark = pytest.mark.skipif("config.getoption('--cuda')", reason="these ranks use gloo")


@on_ranks(2)
def test_synced_batch_norm(rank, size):
    (x, grad), lengths = torch.randn(2, 3, 4, 9) + 2, torch.tensor([9, 2, 5])
    own, valid = slice(0, 1) if rank else slice(1, 3), isonorm.lengths_to_mask(lengths, 9)
    ours, theirs = isonorm.SyncBatchNorm(4), nn.BatchNorm1d(4).double()
    mine, whole = leaf(x[own]), leaf(x, torch.float64)
    with isonorm.use_backend("triton"):
        ours(mine, lengths=lengths[own]).backward(grad[own])
    theirs(whole.mT[valid]).backward(grad.mT[valid].double())
    assert_near(mine.grad, whole.grad[own], torch.float32)
    assert_near(ours.running_var, theirs.running_var, torch.float32)
    assert torch.equal(*from_all(ours.running_mean))


@on_ranks(2)
@pytest.mark.parametrize("cut", [10, 0])
@pytest.mark.parametrize(
    ("shape", "weighted", "options"),
    [
        ((5, 37), False, {}),
        ((150, 37), True, {"label_smoothing": 0.1}),
        ((2, 37, 3), True, {"reduction": "none", "label_smoothing": 0.3}),
        ((2, 37, 3), False, {"reduction": "sum", "label_smoothing": 1.0}),
    ],
    ids=str,
)
def test_sharded_cross_entropy(rank, size, cut, shape, weighted, options):
    x, target = torch.randn(shape) * 3 + 100, torch.randint(37, (shape[0], *shape[2:]))
    own, weight = slice(cut, 37) if rank else slice(0, cut), torch.rand(37)
    target[1], offset = -100, numpy.uint8(own.start)
    mine, whole = leaf(laid_out(x[:, own], "last" if rank else "first")), leaf(x, torch.float64)
    ours, theirs = (weight[own], weight.double()) if weighted else (None, None)
    with isonorm.use_backend("triton"):
        loss = sharded_cross_entropy(mine, target, weight=ours, class_offset=offset, **options)
    wanted = nn.functional.cross_entropy(whole, target, theirs, **options)
    ((loss + wanted) * torch.rand(loss.shape)).sum().backward()
    assert_near(loss, wanted, torch.float32)
    assert_near(mine.grad, whole.grad[:, own], torch.float32)
    assert torch.equal(*from_all(loss.detach()))


@on_ranks(2)
@pytest.mark.parametrize(
    "fault",
    [
        {"target": torch.tensor([1, 2])},
        {"target": torch.tensor([0.0, 1.0])},
        {"class_offset": 3},
        {"label_smoothing": 0.5},
        {"label_smoothing": 2.0},
    ],
    ids=str,
)
def test_a_fault_on_one_rank_stops_all(rank, size, fault):
    good = {"target": torch.tensor([0, 7]), "class_offset": 4 * rank}
    with isonorm.use_backend("triton"):
        with pytest.raises(ValueError, match=r"rank|offset") as caught:
            sharded_cross_entropy(torch.randn(2, 4), **good | (fault if rank else {}))
        assert len(set(from_all(str(caught.value)))) == 1
        with pytest.raises(ValueError, match="8"):
            sharded_cross_entropy(torch.randn(2, 4), **good | {"target": torch.tensor([0, 8])})
        assert sharded_cross_entropy(torch.randn(2, 4), **good).isfinite()


@on_ranks(2)
def test_rows_that_only_agree_in_number(rank, size):
    x = torch.ones((2, 4, 6) if rank else (3, 4, 4))
    with isonorm.use_backend("triton"):
        raises_alike(
            lambda: sharded_cross_entropy(x, x[:, 0].long(), class_offset=4 * rank),
            r"\(3, 4, 4\) on rank 0.*\(2, 4, 6\) on rank 1",
        )
