"""Two processes with a GPU each. These run under `make test-gpu`, where there are two."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import isonorm
from isonorm.distributed import sharded_cross_entropy

from ..support.ranks import assert_near, leaf, on_ranks

pytestmark = pytest.mark.skipif(
    "not config.getoption('--cuda') or torch.cuda.device_count() < 2", reason="needs two GPUs"
)


@functools.cache
def nccl(rank):
    torch.cuda.set_device(rank)
    return dist.new_group(backend="nccl")


def captured(step):
    """The results of a replay. After its first use, a step must never wait for the GPU."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        results = step()
    graph.replay()
    return [result.detach().cpu() for result in results]


@on_ranks(2)
def test_synced_batch_norm_in_a_graph(rank, size):
    layer, own = isonorm.SyncBatchNorm(4, process_group=nccl(rank)).cuda(), slice(rank, None, 2)
    (x, grad), lengths = torch.randn(2, 3, 4, 9) + 2, torch.tensor([9, 2, 5])
    whole, valid = leaf(x, torch.float64), isonorm.lengths_to_mask(lengths, 9)
    nn.BatchNorm1d(4).double()(whole.mT[valid]).backward(grad.mT[valid].double())
    mine, grad, lengths = leaf(x[own].cuda()), grad[own].cuda(), lengths[own].cuda()
    (got,) = captured(lambda: torch.autograd.grad(layer(mine, lengths=lengths), mine, grad))
    assert_near(got, whole.grad[own], torch.float32)


@on_ranks(2)
def test_sharded_cross_entropy_in_a_graph(rank, size):
    options = {"process_group": nccl(rank), "class_offset": 20 * rank}
    x, target, own = torch.randn(5, 40), torch.randint(40, (5,)), slice(20 * rank, 20 * rank + 20)
    whole = leaf(x, torch.float64)
    (wanted := nn.functional.cross_entropy(whole, target)).backward()
    mine, target = leaf(x[:, own].cuda()), target.cuda()

    def step():
        loss = sharded_cross_entropy(mine, target, **options)
        return loss.detach(), *torch.autograd.grad(loss, mine)

    loss, grad = captured(step)
    assert_near(loss, wanted, torch.float32)
    assert_near(grad, whole.grad[:, own], torch.float32)
