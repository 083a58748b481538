"""Heads beside FSDP2, tensor parallelism and ZeRO: one process's run, or one error on all ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, distribute_module
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.testing import assert_close

import isonorm
from isonorm.distributed import ShardedLinearHead, clip_grad_norm_, get_state, set_state

from ..support.meshes import every_cut, mesh_of, placements, spread
from ..support.ranks import EXACT, from_all, leaf, on_ranks, raises_alike, run_on_ranks
from ..support.versions import needs_torch

CLASSES = 11
slow = pytest.mark.slow
by_sequence = needs_torch("2.13", "nn.Linear refuses a DTensor that is cut along the sequence")


class Model(nn.Module):
    """Its head is its embedding too."""

    def __init__(self, **options):
        super().__init__()
        self.norm, self.mix = isonorm.LayerNorm(6), nn.Linear(6, 6)
        self.head = ShardedLinearHead(6, CLASSES, **options)
        self.double()

    def forward(self, ids, target):
        return self.head(self.mix(self.norm(self.head.embed(ids))).tanh(), target)


def batch(step):
    return torch.randint(CLASSES, (2, 4, 5), generator=torch.Generator().manual_seed(step))


def optimizer_for(parameters):
    return torch.optim.AdamW(parameters, 0.01, eps=1e-4)


def plain_run(steps):
    """Each step's loss and gradient norm, from torch alone."""
    torch.manual_seed(0)
    model, found = Model(), []
    weight, bias = map(nn.Parameter, model.head.full_state_dict().values())
    parameters = [*model.norm.parameters(), *model.mix.parameters(), weight, bias]
    optimizer = optimizer_for(parameters)
    for ids, target in map(batch, steps):
        optimizer.zero_grad()
        x = model.mix(F.layer_norm(weight[ids], (6,), *parameters[:2])).tanh()
        loss = F.cross_entropy(F.linear(x, weight, bias).mT, target)
        loss.backward()
        found.append([loss.item(), nn.utils.clip_grad_norm_(parameters, 0.1).item()])
        optimizer.step()
    return torch.tensor(found, dtype=torch.float64)


class Run:
    """`plan` says how the ranks share the work, each time with `dp` replicas of the backbone."""

    def __init__(self, plan, size):
        shape = {"beside": (size, 1), "parallel": (1, size)}.get(plan, (size // 2, 2))
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
        self.dp, self.tp, self.plan = mesh["dp"], mesh["tp"], plan
        inside = plan == "inside"  # the head is cut by tp, and each of its shards again by FSDP
        options = {"process_group": self.tp.get_group(), "batch": "replicated"} if inside else {}
        self.model = model = Model(**options)
        if plan in ("parallel", "both"):
            parallelize_module(model.norm, self.tp, SequenceParallel())
            distribute_module(model.mix, self.tp)
        if plan != "parallel":
            ignored = set() if inside else set(model.head.parameters())
            fully_shard(model.mix, mesh=self.dp)
            fully_shard(model, mesh=self.dp, ignored_params=ignored)
        self.optimizer = optimizer_for(model.parameters())

    def train(self, steps):
        found = []
        for step in steps:
            ids, target = batch(step).chunk(self.dp.size(), 1)[self.dp.get_local_rank()]
            if self.plan in ("parallel", "both"):
                ids = spread(ids, self.tp, [None])
            self.optimizer.zero_grad()
            loss = self.model(ids, target)
            loss.backward()
            mean = sum(from_all(loss.item())) / dist.get_world_size()
            found.append([mean, clip_grad_norm_(self.model, 0.1).item()])
            self.optimizer.step()
        return torch.tensor(found, dtype=torch.float64)


def save(rank, size, plan, folder, wanted):
    run = Run(plan, size)
    assert_close(run.train(range(3)), wanted[:3], **EXACT)
    dcp.save(get_state(run.model, run.optimizer), checkpoint_id=folder)


def resume(rank, size, plan, folder, wanted):
    torch.manual_seed(99)  # everything must come from the checkpoint
    run = Run(plan, size)
    state = get_state(run.model, run.optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_state(run.model, run.optimizer, state)
    assert_close(run.train(range(3, 6)), wanted[3:], **EXACT)


@pytest.mark.parametrize(
    ("saved", "resumed"),
    [
        pytest.param(("beside", 2), ("parallel", 2), marks=by_sequence),
        pytest.param(("parallel", 2), ("inside", 2), marks=by_sequence),
        pytest.param(("both", 4), ("beside", 2), marks=[slow, by_sequence]),
        pytest.param(("inside", 4), ("parallel", 2), marks=[slow, by_sequence]),
        pytest.param(("beside", 2), ("inside", 4), marks=slow),
    ],
    ids=str,
)
def test_training_clipping_and_checkpoints_equal_one_process(saved, resumed, tmp_path):
    wanted = plain_run(range(6))
    for (plan, size), body in (saved, save), (resumed, resume):
        run_on_ranks(size, body, plan=plan, folder=tmp_path, wanted=wanted)


@on_ranks(2, pytest.param(4, marks=slow))
def test_a_head_that_fsdp_cuts_across_its_replicas(rank, size):
    mesh = init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("dp", "tp"))
    options = {"process_group": mesh["tp"].get_group(), "batch": "replicated"}
    torch.manual_seed(1)
    wanted = ShardedLinearHead(4, CLASSES, **options).full_state_dict()
    head = fully_shard(ShardedLinearHead(4, CLASSES, device="meta", **options), mesh=mesh["dp"])
    torch.manual_seed(1)
    head.to_empty(device="cpu").reset_parameters()
    assert_close(head.full_state_dict(), wanted, rtol=0, atol=0)
    assert_close({name: t.full_tensor() for name, t in head.state_dict().items()}, wanted)
    head.load_state_dict(other := nn.Linear(4, CLASSES).state_dict())
    assert_close(head.full_state_dict(), dict(other), rtol=0, atol=0)
    with pytest.raises(ValueError, match="register_fsdp_forward_method"):
        head.embed(torch.tensor([1]))
    register_fsdp_forward_method(head, "embed")
    assert torch.equal(head.embed(torch.tensor([1])), other["weight"][1:2])


@on_ranks(2)
def test_weights_that_rank_0_broadcasts_are_split_by_class(rank, size):
    model, options = Model(), StateDictOptions(full_state_dict=True)
    fully_shard(model, mesh=mesh_of(size), ignored_params=set(model.head.parameters()))
    wanted = {name: t + 1 for name, t in get_model_state_dict(model, options=options).items()}
    broadcasting = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if rank else dict(wanted), options=broadcasting)
    assert_close(get_model_state_dict(model, options=options), wanted, rtol=0, atol=0)


@on_ranks(2, pytest.param(4, marks=slow))
@pytest.mark.parametrize("kind", ["split", "replicated"])
def test_dtensor_features(rank, size, kind):
    mesh, x, target = mesh_of(size), torch.randn(3, 5, 4).double(), torch.randint(9, (3, 5))
    target[0, 1:] = -100
    head = ShardedLinearHead(4, 9, batch=kind, reduction="none").double()
    parameters, whole = {n: leaf(p) for n, p in head.full_state_dict().items()}, leaf(x)
    wanted = F.cross_entropy(F.linear(whole, **parameters).mT, target, reduction="none")
    grads = torch.autograd.grad(wanted.sin().sum(), [whole, parameters["weight"]])
    for index, cuts in enumerate(every_cut(mesh, 3)):
        labels = spread(target, mesh, [1] * mesh.ndim) if index % 2 else target
        losses = head(spread(whole, mesh, cuts), labels)
        assert isinstance(losses, DTensor)
        assert 2 in cuts or losses.placements == placements(cuts)
        assert_close(losses.full_tensor(), wanted, **EXACT)
        dx, dw = torch.autograd.grad(losses.full_tensor().sin().sum(), [whole, head.weight])
        assert_close((dx, torch.cat(from_all(dw))), grads, **EXACT)


@on_ranks(2)
@pytest.mark.parametrize("kind", ["split", "replicated"])
def test_a_fault_on_one_rank_beside_features_that_must_be_moved(rank, size, kind):
    head, x = ShardedLinearHead(4, 9, batch=kind), spread(torch.randn(6, 4), mesh_of(size), [1])
    raises_alike(lambda: head(x, torch.zeros(6 - rank).long()), "on rank 1: target must have")


@on_ranks(2)
def test_what_would_mix_the_shards_is_refused(rank, size):
    mesh = mesh_of(size)
    raises_alike(lambda: fully_shard(Model(), mesh=mesh), "ignored_params")
    raises_alike(lambda: fully_shard(Model().head, mesh=mesh), "ignored_params")
    raises_alike(lambda: distribute_module(ShardedLinearHead(4, 8), mesh), "cannot be distributed")
    even = nn.Sequential(nn.Linear(4, 4), ShardedLinearHead(4, 8))
    cpu = torch.device("cpu")
    FullyShardedDataParallel(even, device_id=cpu, ignored_states=[even[1]])
    raises_alike(
        lambda: FullyShardedDataParallel(ShardedLinearHead(4, 8), device_id=cpu), "ignored_states"
    )
    head = replicate(ShardedLinearHead(4, 8))
    raises_alike(lambda: head(torch.ones(1, 4), torch.tensor([0])), "exclude_from_ddp")


def zero(parameters):
    return ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=0.1)


@on_ranks(2)
@pytest.mark.parametrize("optimizer", [zero, torch.optim.Adafactor])
def test_an_optimizer_that_would_mix_the_shards_changes_nothing(rank, size, optimizer):
    model = Model()
    before = [p.clone() for p in model.parameters()]
    model(*batch(0)).backward()
    raises_alike(optimizer(model.parameters()).step, "ordinary optimizer")
    assert_close(list(model.parameters()), before, rtol=0, atol=0)
    optimizer(model.mix.parameters()).step()
    assert not torch.equal(model.mix.weight, before[2])
