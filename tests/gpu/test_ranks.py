"""Across real processes, each interpreting the Triton kernels."""

import pytest
import torch
from torch import nn

import isonorm
from isonorm.distributed import sharded_cross_entropy

from ..support.ranks import assert_near, from_all, leaf, on_ranks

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
def test_sharded_cross_entropy(rank, size):
    x, target = torch.randn(5, 37) * 3, torch.randint(37, (5,))
    own = slice(10, 37) if rank else slice(0, 10)
    mine, whole = leaf(x[:, own]), leaf(x, torch.float64)
    with isonorm.use_backend("triton"):
        loss = sharded_cross_entropy(mine, target, label_smoothing=0.1)
    wanted = nn.functional.cross_entropy(whole, target, label_smoothing=0.1)
    (loss + wanted).backward()
    assert_near(loss, wanted, torch.float32)
    assert_near(mine.grad, whole.grad[:, own], torch.float32)
