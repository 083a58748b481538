"""Norms of DTensors among torch's own tools: tensor parallelism, reshapes and the compiler."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, SequenceParallel, parallelize_module
from torch.testing import assert_close

import isonorm
from isonorm import distributed, functional

from ..support.meshes import agrees, expect_on_mesh, mesh_of, spread, spread_like
from ..support.ranks import leaf, on_ranks, raises_alike
from ..support.versions import needs_torch


class LlamaRMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        wide = wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
        return self.weight * wide.to(x.dtype)


def saved_bytes(call):
    storages = {}

    def note(tensor):
        storage = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).untyped_storage()
        storages[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        call()
    return sum(storages.values())


@on_ranks(2)
@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm, LlamaRMSNorm])
def test_sequence_parallel_runs_on_the_kernels_and_saves_what_a_local_norm_saves(rank, size, kind):
    mesh, x = mesh_of(size), torch.randn(2, 8, 32)
    local = isonorm.convert(nn.Sequential(kind(32)))
    parallel = parallelize_module(copy.deepcopy(local), mesh, {"0": SequenceParallel()})
    mine, whole, parts = leaf(x.chunk(2, 1)[rank].contiguous()), leaf(x), []
    with isonorm.use_backend("cpu"), expect_on_mesh(mesh, 0):
        saved = saved_bytes(lambda: parts.append(parallel(mine)))
        parts[0].to_local().sin().sum().backward()
    assert saved == saved_bytes(lambda: local(mine)) < 1.5 * mine.nbytes
    local(whole).sin().sum().backward()
    assert_close(mine.grad, whole.grad.chunk(2, 1)[rank])
    assert parallel[0].weight.grad.placements == (Partial(),)
    assert_close(parallel[0].weight.grad.full_tensor(), local[0].weight.grad)


@on_ranks(2)
def test_the_logits_of_a_column_parallel_layer(rank, size):
    mesh, local = mesh_of(size), nn.Linear(4, 7)
    x, target = torch.randn(2, 3, 4), torch.randint(7, (6,))
    style = ColwiseParallel(use_local_output=False)
    parallel = parallelize_module(copy.deepcopy(local), mesh, style)
    logits = parallel(x).flatten(0, 1)
    loss = distributed.sharded_cross_entropy(logits, target, process_group=mesh.get_group())
    wanted = nn.functional.cross_entropy(local(x).flatten(0, 1), target)
    loss.backward()
    wanted.backward()
    assert_close((loss.to_local(), parallel.weight.grad.full_tensor()), (wanted, local.weight.grad))


@on_ranks(2)
def test_pending_sums_and_pending_collectives_reach_the_kernels(rank, size):
    mesh, terms = mesh_of(size), torch.randn(2, 4, 8)
    wanted = nn.functional.layer_norm(terms.sum(0), (8,))
    partial = DTensor.from_local(terms[rank], mesh, [Partial()])
    with isonorm.use_backend("cpu"):
        with expect_on_mesh(mesh, 1):
            y = functional.layer_norm(partial, (8,))
        assert y.placements == (Replicate(),)
        assert_close(y.to_local(), wanted)
        pending = partial.redistribute(placements=[Shard(0)], async_op=True)
        assert_close(functional.layer_norm(pending, (8,)).full_tensor(), wanted)
        pending = _functional_collectives.all_reduce(terms[rank], "sum", mesh)
        assert_close(functional.layer_norm(pending, (8,)), wanted)


@needs_torch("2.13", "torch refuses such a reshape")
@on_ranks(2)
def test_a_shard_that_a_reshape_has_scattered(rank, size):
    mesh, mask = mesh_of(size), torch.arange(12) % 5 > 0
    x, weight = torch.randn(3, 4, 8).double(), torch.randn(8).double()

    def norm(x, weight):
        return functional.layer_norm(x.flatten(0, 1), (8,), weight, mask=mask)

    agrees(norm, mesh, [1], x, weight)
    logits, target = spread(x, mesh, [1]).flatten(0, 1), torch.randint(8, (12,))
    wanted = nn.functional.cross_entropy(x.flatten(0, 1), target)
    assert_close(distributed.sharded_cross_entropy(logits, target).to_local(), wanted)


@on_ranks(2)
def test_faults_raise_alike_on_every_rank(rank, size):
    mesh, x = mesh_of(size), torch.randn(4, 6)
    by_rows, by_features = spread(x, mesh, [0]), spread(x, mesh, [1])
    one_bad_value = spread(torch.ones(4, 6).index_fill(1, torch.tensor(5), 2.0), mesh, [1])
    for call, message in [
        (lambda: functional.layer_norm(by_features, (3,)), r"input of shape \(4, 6\)"),
        (lambda: functional.rms_norm(by_features, (6,), torch.ones(3)), r"shape \(6,\)"),
        (lambda: functional.rms_norm(by_rows, (6,), mask=torch.ones(2)), "mask must have shape"),
        (lambda: functional.rms_norm(by_rows, (6,), gate=x[:2]), "gate must have"),
        (lambda: functional.rms_norm(by_rows, (6,), mask=torch.arange(4)), "only 1"),
        (lambda: functional.rms_norm(by_features, (6,), mask=one_bad_value), "on rank 1: a mask"),
        (lambda: functional.softmax(by_features, 1, mask=one_bad_value), "on rank 1: a mask"),
        (lambda: functional.group_norm(by_rows[..., None], 2, lengths=[1, 1, 1, 2]), "lengths"),
        (lambda: functional.moments(by_features, 1, mask=one_bad_value), "only 1"),
        (lambda: distributed.all_sum(by_rows), "full_tensor"),
        (lambda: distributed.all_cat(by_rows), "full_tensor"),
        (lambda: distributed.sync_moments(functional.moments(by_rows)), "full_tensor"),
    ]:
        raises_alike(call, message)


@pytest.mark.slow
@on_ranks(4)
def test_a_mesh_that_lacks_some_ranks_of_the_group_is_refused(rank, size):
    x = spread(torch.randn(4, 6), mesh_of(size)["tp"], [0])
    world = {"process_group": dist.group.WORLD}
    for call in [
        lambda: isonorm.SyncBatchNorm(6)(x),
        lambda: distributed.sync_rms_norm(x, (6,), **world),
        lambda: distributed.sharded_log_softmax(x, **world),
        lambda: distributed.sharded_cross_entropy(x, torch.arange(4), **world),
    ]:
        raises_alike(call, "mesh of 2 for a group of 4")
    assert distributed.sync_rms_norm(x, (6,)).placements == x.placements


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.parametrize("dim", [0, 1])
def test_compiled_as_one_graph(rank, size, compiler, dim):
    torch.compiler.reset()
    mesh, mask = mesh_of(size), torch.rand(4, 6) > 0.2

    def forward(x, weight):
        y = functional.layer_norm(x, (6,), weight, mask=mask, activation="silu")
        return functional.softmax(functional.rms_norm(y, (6,), weight, residual=x), 1)

    def run(call):
        inputs = leaf(spread(x, mesh, [dim])), leaf(spread_like(weight, [dim], mesh, {1: 0}))
        y = call(*inputs)
        return [t.full_tensor() for t in (y, *torch.autograd.grad(y, inputs, y.detach()))]

    x, weight = torch.randn(4, 6), torch.randn(6)
    assert_close(run(torch.compile(forward, fullgraph=True, backend=compiler)), run(forward))


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize("dim", [0, 1])
def test_losses_compile_as_one_graph(rank, size, dim):
    torch.compiler.reset()
    x, target = leaf(spread(torch.randn(4, 7), mesh_of(size), [dim])), torch.arange(4)

    def forward(x):
        return distributed.sharded_cross_entropy(x, target) + distributed.sharded_entropy(x).sum()

    def run(call):
        loss = call(x)
        return [t.full_tensor() for t in (loss, *torch.autograd.grad(loss, x))]

    assert_close(run(torch.compile(forward, fullgraph=True, backend="aot_eager")), run(forward))
