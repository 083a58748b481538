"""Heads in a training loop: DDP, clipping, and checkpoints on any number of ranks."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import isonorm
from isonorm.distributed import (
    ShardedLinearHead,
    clip_grad_norm_,
    exclude_from_ddp,
    get_state,
    set_state,
)

from ..support.heads import HEADS, each_kind, plain_loss
from ..support.ranks import from_all, on_ranks, run_on_ranks, uneven

CLASSES = 11


class Model(nn.Module):
    def __init__(self, kind, classes=CLASSES, **options):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(3, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh())
        self.head = HEADS[kind](6, classes, **options)
        self.double()

    def forward(self, x, target):
        return self.head(self.backbone(x), target)


def batch(step):
    generator, rows = torch.Generator().manual_seed(step), 9 - step  # the last batch is short
    return torch.randn(rows, 3, generator=generator).double(), torch.randint(
        CLASSES, (rows,), generator=generator
    )


def optimizer_for(parameters):
    return torch.optim.AdamW(parameters, 0.01, eps=1e-4)


class Run:
    def __init__(self, kind, **options):
        self.model = isonorm.convert(Model(kind, **options), sync=True)
        self.wrapped = self.model
        if dist.is_initialized():
            self.wrapped = DistributedDataParallel(exclude_from_ddp(self.model))
        self.optimizer = optimizer_for(self.model.parameters())

    def train(self, steps, rank=0, size=1):
        losses = []
        for step in steps:
            x, target = (t.split(uneven(len(t), size, empty=step % 2))[rank] for t in batch(step))
            self.optimizer.zero_grad()
            losses.append(self.wrapped(x, target))
            losses[-1].backward()
            clip_grad_norm_(self.wrapped, 0.5)
            self.optimizer.step()
        return [
            torch.stack(losses).detach(),
            self.model.backbone.state_dict(),
            self.model.head.full_state_dict(),
        ]


def plain_run(kind, steps):
    """torch alone, from the same seed."""
    torch.manual_seed(0)
    model, losses = Model(kind), []
    parameters = {name: nn.Parameter(p) for name, p in model.head.full_state_dict().items()}
    trained = [*model.backbone.parameters(), *parameters.values()]
    optimizer = optimizer_for(trained)
    for x, target in map(batch, steps):
        optimizer.zero_grad()
        losses.append(plain_loss(model.head, parameters, model.backbone(x), target))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(trained, 0.5)
        optimizer.step()
    return [
        torch.stack(losses).detach(),
        model.backbone.state_dict(),
        {n: p.detach() for n, p in parameters.items()},
    ]


@pytest.mark.sampled
@on_ranks(1, 2, 3)
@each_kind
def test_ddp_training_equals_one_plain_process(rank, size, kind):
    assert_close(
        Run(kind).train(range(6), rank, size), plain_run(kind, range(6)), rtol=1e-9, atol=1e-9
    )


def save(rank, size, kind, options, folder):
    run = Run(kind, **options)
    run.train(range(3), rank, size)
    dcp.save(get_state(run.wrapped, run.optimizer), checkpoint_id=folder)


def resume(rank, size, kind, options, folder, wanted):
    torch.manual_seed(99)  # everything must come from the checkpoint
    run = Run(kind, **options)
    run.wrapped(*batch(0)).backward()  # a warm-up, which leaves gradients behind
    state = get_state(run.wrapped, run.optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_state(run.wrapped, run.optimizer, state)
    assert_close(run.train(range(3, 6), rank, size), wanted, rtol=1e-9, atol=1e-9)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    ("kind", "options"),
    [("linear", {}), ("arcface", {}), ("arcface", {"sample_rate": 0.4})],
    ids=str,
)
def test_saved_on_two_ranks_and_resumed_on_others(kind, options, tmp_path):
    wanted = Run(kind, **options).train(range(6)) if options else plain_run(kind, range(6))
    wanted[0] = wanted[0][3:]
    run_on_ranks(2, save, kind=kind, options=options, folder=tmp_path)
    for size in 1, 3:
        run_on_ranks(size, resume, kind=kind, options=options, folder=tmp_path, wanted=wanted)
    resume(0, 1, kind, options, tmp_path, wanted)  # without a process group or DDP

    other = Run(kind, classes=CLASSES + 1)
    with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        dcp.load(get_state(other.model, other.optimizer), checkpoint_id=tmp_path)


@on_ranks(1, 2, 3)
@pytest.mark.parametrize("classes", [2, CLASSES])
def test_state_dicts(rank, size, classes):
    head, linear = ShardedLinearHead(4, classes), nn.Linear(4, classes)
    head.load_state_dict(linear.state_dict())
    assert type(head.weight) is nn.Parameter
    assert torch.equal(head.weight, linear.weight[head.classes.start : head.classes.stop])
    twin, state = ShardedLinearHead(4, classes), head.state_dict()
    assert {name: t.shape for name, t in state.items()} == {
        "weight": (classes, 4),
        "bias": (classes,),
    }
    twin.load_state_dict(state)
    back = nn.Linear(4, classes)
    back.load_state_dict(twin.full_state_dict())
    assert_close(back.state_dict(), linear.state_dict(), rtol=0, atol=0)


@on_ranks(2)
def test_other_classes_and_other_shards_are_refused(rank, size):
    head = ShardedLinearHead(4, 10)
    optimizer = torch.optim.Adam(head.parameters())
    torch.save(get_state(head, optimizer), file := io.BytesIO())
    files = [torch.load(io.BytesIO(data), weights_only=False) for data in from_all(file.getvalue())]
    head.reset_parameters()
    before = head.full_state_dict()
    for state, message in [
        (files[1 - rank]["model"], f"shard of rank {rank} of 2"),
        (nn.Linear(4, 11).state_dict(), r"all classes, \(10, 4\): got \(11, 4\)"),
        ({name: p.detach() for name, p in head.named_parameters()}, "does not say whose"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            head.load_state_dict(state)
    for state in (
        files[1 - rank],
        files[rank] | {"optimizer": files[1 - rank]["optimizer"]},
        files[rank] | {"format": 2},
    ):
        with pytest.raises(ValueError, match=r"shard of rank|format"):
            set_state(head, optimizer, state)
    assert_close(head.full_state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state
    set_state(head, optimizer, files[rank])
    assert torch.equal(head.weight, files[rank]["model"]["weight"].to_local())


@on_ranks(2)
def test_ddp_refuses_a_head_before_it_overwrites_the_shards(rank, size):
    model = Model("linear", classes=12)
    before = model.head.full_state_dict()
    with pytest.raises(ValueError, match="exclude_from_ddp"):
        DistributedDataParallel(model)
    assert_close(model.head.full_state_dict(), before, rtol=0, atol=0)
    with pytest.raises(ValueError, match="before wrapping"):
        exclude_from_ddp(DistributedDataParallel(model.backbone))


@on_ranks(3)
@pytest.mark.parametrize("norm_type", [1.0, 2.0, torch.inf])
@pytest.mark.parametrize("classes", [2, CLASSES])
def test_clipping_spans_the_shards(rank, size, norm_type, classes):
    model, whole = Model("linear", classes), nn.Linear(6, classes).double()
    everything = [*model.backbone.parameters(), *whole.parameters()]
    for parameter in everything:
        parameter.grad = torch.randn_like(parameter) * (9 if parameter is whole.bias else 1)
    own = slice(model.head.classes.start, model.head.classes.stop)
    model.head.weight.grad, model.head.bias.grad = (p.grad[own].clone() for p in whole.parameters())
    wanted, unclipped = (
        nn.utils.get_total_norm([p.grad for p in everything], norm_type),
        whole.weight.grad[own],
    )
    assert_close(clip_grad_norm_(model, 0.1, norm_type), wanted)
    assert_close(model.head.weight.grad, unclipped * 0.1 / (wanted + 1e-6))


def test_a_state_from_before_the_first_step():
    saved, resumed = Run("linear"), Run("linear")
    set_state(
        resumed.model, resumed.optimizer, copy.deepcopy(get_state(saved.model, saved.optimizer))
    )
    assert_close(resumed.train(range(2)), saved.train(range(2)), rtol=0, atol=0)


def test_a_tied_weight_is_not_saved_as_if_it_were_replicated():
    model = nn.ModuleDict({"embed": nn.Embedding(8, 4), "head": ShardedLinearHead(4, 8)})
    model.embed.weight = model.head.weight
    with pytest.raises(ValueError, match=r"embed\.weight is tied"):
        get_state(model, optimizer_for(model.parameters()))


@on_ranks(2)
def test_ddp_over_replicas_of_a_whole_head(rank, size):
    groups = [dist.new_group([r]) for r in range(size)]
    wrapped = DistributedDataParallel(Model("linear", process_group=groups[rank]))
    wrapped(*batch(rank)).backward()
    assert torch.equal(*from_all(wrapped.module.head.weight.grad))
    with pytest.raises(ValueError, match="nothing averages its replicas"):
        DistributedDataParallel(exclude_from_ddp(Model("linear", process_group=groups[rank])))


@on_ranks(2)
def test_float16_overflow_in_one_shard_shows_on_all(rank, size):
    head, x = ShardedLinearHead(2, 200, bias=False), torch.full((1, 2), 100.0)
    nn.init.zeros_(head.weight)
    head.weight.data[1] = 0.0 if rank else 0.02  # class 1 takes a fifth of the probability
    for scale, overflows in (1.0, False), (18_000.0, True):
        with torch.autocast("cpu", torch.float16):
            loss = head(x, torch.tensor([0]))
        assert torch.autograd.grad(loss * scale, head.weight)[0].isfinite().all() != overflows
