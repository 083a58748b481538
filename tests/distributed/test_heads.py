"""The heads give what the plain formula gives in one float64 process."""

import copy
import itertools
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from isonorm.distributed import ShardedLinearHead, ShardedMarginHead, class_range

from ..support.heads import HEADS, each_kind, plain_logits, plain_loss
from ..support.ranks import assert_near, expect_collectives, from_all, leaf, on_ranks, uneven

EXACT = {"rtol": 1e-9, "atol": 1e-11}
MANY = 4000  # at 2000 rows a tile has 256 classes


def compare(head, x, target, rank, size, empty=False, classes=None):
    """One step on this rank's rows, against the plain formula on all."""
    split = head.batch == "split"

    def own(rows):
        return rows.split(uneven(len(rows), size, empty))[rank] if split else rows

    whole, parameters = leaf(x), {name: leaf(p) for name, p in head.full_state_dict().items()}
    head.zero_grad()
    loss = head(mine := leaf(own(x)), own(target))
    grad = torch.randn(len(x) if head.reduction == "none" else (), dtype=x.dtype)
    loss.backward(own(grad) if grad.dim() else grad)
    wanted = plain_loss(head, parameters, whole, target, classes and classes())
    wanted.backward(grad)
    assert_close(loss, own(wanted) if grad.dim() else wanted, **EXACT)
    assert_close(mine.grad, own(whole.grad) * (size if split else 1), **EXACT)
    assert torch.equal(mine, own(x))
    for name, parameter in head.named_parameters():
        assert_close(
            parameter.grad, parameters[name].grad[head.classes.start : head.classes.stop], **EXACT
        )


@pytest.mark.sampled
@on_ranks(1, 2, 3)
@each_kind
@pytest.mark.parametrize("batch", ["split", "replicated"])
def test_loss_and_gradients(rank, size, kind, batch):
    options = itertools.product([2, 41], ["mean", "sum", "none"], [0.0, 0.1])  # 2: an empty shard
    for index, (classes, reduction, smoothing) in enumerate(options):
        head = HEADS[kind](
            5, classes, batch=batch, reduction=reduction, label_smoothing=smoothing
        ).double()
        x, target = torch.randn(9, 5, dtype=torch.float64), torch.randint(classes, (9,))
        target[:3] = torch.tensor([-100, 0, classes - 1])
        compare(head, x, target, rank, size, empty=index % 3 == 0)


@on_ranks(1, 2)
@each_kind
def test_many_tiles_take_no_more_collectives(rank, size, kind):
    head = HEADS[kind](3, MANY, label_smoothing=0.1).double()
    compare(
        head, torch.randn(2000, 3, dtype=torch.float64), torch.randint(MANY, (2000,)), rank, size
    )
    for classes in 10, 100_000:
        with expect_collectives(4):
            loss = HEADS[kind](3, classes)(
                torch.randn(900, 3, requires_grad=True), torch.randint(10, (900,))
            )
        with expect_collectives(1):
            loss.backward()


def test_more_tiles_than_tables_are_kept():
    head = ShardedLinearHead(2, 70 * 256).double()
    x, target = torch.randn(2000, 2, dtype=torch.float64) * 9, torch.randint(70 * 256, (2000,))
    with torch.no_grad():
        assert_close(head(x, target), plain_loss(head, head.full_state_dict(), x, target), **EXACT)


@on_ranks(1, 2, 3)
@each_kind
def test_sampling(rank, size, kind):
    head = HEADS[kind](4, MANY, sample_rate=0.25, label_smoothing=0.1).double()
    groups = [dist.new_group([r]) for r in range(size)]
    group = groups[rank]
    torch.manual_seed(0)
    single = HEADS[kind](
        4, MANY, sample_rate=0.25, label_smoothing=0.1, process_group=group
    ).double()
    assert_close(head.full_state_dict(), single.state_dict(), rtol=0, atol=0)
    x, target, seen = (
        torch.randn(2000, 4, dtype=torch.float64),
        torch.randint(20, (2000,)) * 200,
        [],
    )

    def sampled():
        single.zero_grad()
        single(x, target).backward()
        seen.append(single.weight.grad.any(1).nonzero()[:, 0])
        return seen[-1]

    for _ in range(2):
        compare(head, x, target, rank, size, classes=sampled)
    assert all(torch.isin(target, classes).all() and 900 < len(classes) < 1130 for classes in seen)
    assert 0.2 < torch.isin(*seen).double().mean() < 0.35
    compare(head.eval(), x, target, rank, size)


def test_a_sampling_head_refuses_to_be_checkpointed():
    x, target = torch.randn(4, 3, requires_grad=True), torch.arange(4)
    for reentrant in True, False:
        loss = checkpoint(
            ShardedLinearHead(3, 99, sample_rate=0.5), x, target, use_reentrant=reentrant
        )
        with pytest.raises(ValueError, match="cannot be checkpointed"):
            loss.backward()


def test_initial_weights_follow_the_seed_and_the_usual_distributions():
    linear, margin = ShardedLinearHead(16, 3000), ShardedMarginHead(16, 3000)
    assert 0.249 < linear.weight.abs().max() <= 0.25
    assert margin.weight.std().item() == pytest.approx(0.01, rel=0.02)
    assert len(linear.weight.unique(dim=0)) == 3000
    assert not torch.equal(linear.weight, ShardedLinearHead(16, 3000).weight)
    torch.manual_seed(5)
    wanted, late = (
        ShardedLinearHead(16, 3000),
        ShardedLinearHead(16, 3000, device="meta").to_empty(device="cpu"),
    )
    torch.manual_seed(5)
    late.reset_parameters()
    assert_close(late.state_dict(), wanted.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_feature_equal_or_opposite_to_its_class(dtype):
    head = ShardedMarginHead(8, 20, reduction="none", dtype=dtype)
    x = leaf(torch.cat([head.weight[:10], -head.weight[10:], torch.zeros(1, 8)]))
    target = torch.arange(21) % 20
    loss = head(x, target)
    loss.sum().backward()
    assert all(t.isfinite().all() for t in (x.grad, head.weight.grad))
    logits = 64 * F.normalize(x.double()) @ F.normalize(head.weight.double()).T
    exact = [math.cos(0.5)] * 10 + [-1 - 0.5 * math.sin(0.5)] * 10 + [-math.sin(0.5)]
    logits[range(21), target] = 64 * torch.tensor(exact, dtype=torch.float64)
    assert_close(
        loss.double(), F.cross_entropy(logits, target, reduction="none"), rtol=1e-5, atol=1e-5
    )


@on_ranks(2)
@each_kind
@pytest.mark.parametrize("mode", ["float32", "autocast", "bfloat16"])
def test_narrow_types_and_accumulation(rank, size, kind, mode):
    options = {} if kind == "linear" else {"scale": 4.0}  # bfloat16 holds a logit of 64 to 0.25
    head = HEADS[kind](16, 300, **options).to(
        torch.bfloat16 if mode == "bfloat16" else torch.float32
    )
    dtype = torch.float32 if mode == "float32" else torch.bfloat16
    x, target = torch.randn(2, 8, 16).to(dtype), torch.randint(300, (2, 8))
    whole, parameters = (
        leaf(x, torch.float64),
        {n: leaf(p, torch.float64) for n, p in head.full_state_dict().items()},
    )
    mine = leaf(x.chunk(2, 1)[rank])
    for step in range(2):
        with torch.autocast("cpu", enabled=mode == "autocast"):
            loss = head(mine[step], target[step].chunk(2)[rank])
        wanted = plain_loss(head, parameters, whole[step], target[step])
        torch.autograd.backward([loss, wanted])
        assert loss.dtype == head.weight.dtype
        assert_near(loss, wanted, dtype)
    assert_near(mine.grad / 2, whole.grad.chunk(2, 1)[rank], dtype)
    assert_near(torch.cat(from_all(head.weight.grad)), parameters["weight"].grad, dtype)


@on_ranks(2)
@each_kind
def test_frozen_parts_ignored_rows_and_no_rows(rank, size, kind):
    head, x, target = HEADS[kind](4, 9), torch.randn(3, 4), torch.tensor([1, -100, 8])
    wanted = torch.autograd.grad(head(mine := leaf(x), target), [mine, head.weight])
    x[1] = torch.nan
    assert_close(torch.autograd.grad(head(x, target), head.weight)[0], wanted[1])
    for rows in slice(1, 2), slice(0):
        loss = head(x[rows], target[rows])
        assert loss == 0
        assert not torch.autograd.grad(loss, head.weight)[0].any()
    head.requires_grad_(False)
    assert_close(torch.autograd.grad(head(mine := leaf(x), target), mine)[0], wanted[0])
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(head(mine, target), mine, create_graph=True)


@pytest.mark.sampled
@on_ranks(1, 2, 3)
@each_kind
@pytest.mark.parametrize("batch", ["split", "replicated"])
def test_topk(rank, size, kind, batch):
    for classes, rows, k in (MANY, 2000, 3), (2, 7, 2):
        head, x = (
            HEADS[kind](6, classes, batch=batch).double(),
            torch.randn(rows, 6, dtype=torch.float64),
        )
        x[-1] = 0  # without a bias, every class ties
        if batch == "split":
            x = x.split(uneven(rows, size, empty=True))[rank]
        wanted = plain_logits(head, head.full_state_dict(), x).sort(descending=True, stable=True)
        assert_close(head.topk(x, k), tuple(t[:, :k] for t in wanted))


@each_kind
@pytest.mark.parametrize("sample_rate", [1.0, 0.5])
def test_nothing_large_is_made_but_the_weight_gradient(kind, sample_rate):
    head, x = (
        HEADS[kind](64, 100_000, sample_rate=sample_rate),
        torch.randn(256, 64, requires_grad=True),
    )
    with profile(profile_memory=True) as profiler:
        head(x, torch.randint(100_000, (256,))).backward()
    sizes = [event.self_cpu_memory_usage for event in profiler.events()]
    assert [size for size in sizes if size > 2**21] == [head.weight.nbytes]


@on_ranks(2)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": torch.tensor([1, 9])}, "got 9"),
        ({"target": torch.tensor([1])}, r"got \(1,\)"),
        ({"target": None}, "must be a tensor"),
        ({"input": torch.ones(2, 5)}, r"shape \(N, 4\)"),
        ({"input": torch.ones(2, 4).double()}, "weight must be"),
        ({"label_smoothing": 0.5}, "agree on label_smoothing"),
        ({"batch": "replicated"}, "agree on batch"),
    ],
    ids=str,
)
def test_a_fault_on_one_rank_raises_on_all(rank, size, change, message):
    head, call = (
        ShardedLinearHead(4, 9, sample_rate=0.5),
        {"input": torch.ones(2, 4), "target": torch.tensor([1, 8])},
    )
    if rank == 1:
        (call if change.keys() <= call.keys() else vars(head)).update(change)
    with pytest.raises(ValueError, match=message):
        head(**call)
    assert head._steps == 0


@on_ranks(2)
def test_a_replicated_batch_must_be_the_same(rank, size):
    head = ShardedLinearHead(4, 9, batch="replicated")
    with pytest.raises(ValueError, match="same targets"):
        head(torch.ones(1, 4), torch.tensor([rank]))
    with pytest.raises(ValueError, match="one number of rows"):
        head(torch.ones(rank, 4), torch.arange(rank))


@pytest.mark.parametrize(
    "options",
    [
        {"batch": "all"},
        {"sample_rate": 0},
        {"reduction": "max"},
        {"angular_margin": 28.6},
        {"scale": -1},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ShardedMarginHead(4, 9, **options)


@on_ranks(3)
def test_a_copy_on_a_subgroup(rank, size):
    group = dist.new_group([0, 2])
    if rank != 1:
        head = copy.deepcopy(ShardedMarginHead(4, 9, process_group=group).double())
        assert head.classes == class_range(9, group)
        compare(head, torch.randn(5, 4, dtype=torch.float64), torch.randint(9, (5,)), rank // 2, 2)


def test_inside_a_compiled_model():
    head, backbone, x, target = (
        ShardedMarginHead(4, 9),
        nn.Linear(3, 4),
        torch.randn(5, 3),
        torch.arange(5),
    )

    def step(x):
        return head(backbone(x), target)

    grads = (
        torch.autograd.grad(f(x), [backbone.weight, head.weight])
        for f in (torch.compile(step, backend="aot_eager"), step)
    )
    assert_close(*grads)


def test_many_rows_of_one_class_in_bfloat16():
    head, x = ShardedLinearHead(16, 50, dtype=torch.bfloat16), torch.randn(4096, 16).bfloat16()
    target = torch.randint(50, (4096,)) * (torch.arange(4096) % 2)
    parameters = {name: leaf(p, torch.float64) for name, p in head.named_parameters()}
    torch.autograd.backward([head(x, target), plain_loss(head, parameters, x.double(), target)])
    for name, parameter in head.named_parameters():
        assert_near(parameter.grad, parameters[name].grad, torch.bfloat16)


def test_huge_logits_give_finite_gradients():
    head, x = ShardedLinearHead(8, 20), leaf(torch.randn(16, 8) * 1e10)
    head(x, head.topk(x, 1)[1][:, 0]).backward()
    assert not x.grad.any()
    assert not head.weight.grad.any()
