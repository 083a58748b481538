"""Sharded softmax, losses and rankings give what one process gives on all classes."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.profiler import profile
from torch.testing import assert_close

import isonorm
from isonorm.distributed import (
    sharded_accuracy,
    sharded_cross_entropy,
    sharded_log_softmax,
    sharded_nll_loss,
    sharded_topk,
)

from ..support.inputs import each_dtype, laid_out
from ..support.ranks import assert_near, expect_collectives, from_all, leaf, on_ranks, uneven

CLASSES = 37
SHAPES = [(6, CLASSES), (2, CLASSES, 3, 7), (CLASSES,)]
each_split = pytest.mark.parametrize("empty", [False, True], ids=["uneven", "empty-shard"])


class Shard:
    def __init__(self, rank, size, empty=False, classes=CLASSES):
        widths = uneven(classes, size, empty)
        self.offset, self.width = sum(widths[:rank]), widths[rank]

    def __call__(self, tensor):
        return (
            None
            if tensor is None
            else tensor.narrow(min(1, tensor.dim() - 1), self.offset, self.width)
        )


def problem(shape, dtype=torch.float64):
    x = (torch.randn(shape) * 3).to(dtype)
    target = torch.randint(CLASSES, (*shape[:1], *shape[2:]) if len(shape) > 1 else ())
    if target.dim():
        target.view(-1)[:3] = torch.tensor([0, -100, CLASSES - 1])
    return x, target


@pytest.mark.sampled
@on_ranks(1, 2, 3)
@each_split
@each_dtype
@pytest.mark.parametrize("route", ["cpu", "reference"])
def test_losses_with_every_option(rank, size, empty, dtype, route):
    shard = Shard(rank, size, empty)
    options = itertools.product(SHAPES, [None, 0.0, 0.1], [False, True], ["none", "mean", "sum"])
    for index, (shape, smoothing, weighted, reduction) in enumerate(options):
        x, target = problem(shape, dtype)
        weight, offset = (
            torch.rand(CLASSES) + 0.5 if weighted else None,
            [None, shard.offset][index % 2],
        )
        ours, theirs, extra = sharded_cross_entropy, F.cross_entropy, {"label_smoothing": smoothing}
        if smoothing is None:
            ours, theirs, extra = sharded_nll_loss, F.nll_loss, {}
        whole, own = leaf(x, torch.float64), leaf(shard(x))
        wanted = theirs(
            whole,
            target,
            weight if weight is None else weight.double(),
            reduction=reduction,
            **extra,
        )
        with isonorm.use_backend(route), expect_collectives(2 if offset is None else 1):
            loss = ours(
                own, target, weight=shard(weight), reduction=reduction, class_offset=offset, **extra
            )
        grad = torch.randn_like(loss)
        with expect_collectives(0):
            loss.backward(grad)
        wanted.backward(grad.double())
        assert loss.dtype == dtype
        assert torch.equal(own, shard(x))
        assert_near(loss, wanted, dtype)
        assert_near(torch.cat(from_all(own.grad), min(1, len(shape) - 1)), whole.grad, dtype)
    assert all(torch.equal(loss, other) for other in from_all(loss.detach()))


@on_ranks(1, 2, 3)
@each_split
@each_dtype
@pytest.mark.parametrize("route", ["cpu", "reference"])
def test_log_softmax(rank, size, empty, dtype, route):
    shard = Shard(rank, size, empty)
    for shape, layout, masked in itertools.product(SHAPES[:2], ["first", "last"], [False, True]):
        x, grad = (torch.randn(2, *shape) * 3).to(dtype)
        mask = torch.rand(shape) < (0.6 if masked else 2)
        mask[0] &= not masked
        whole, own = (
            leaf(x, torch.float64),
            leaf(laid_out(shard(x.masked_fill(~mask, torch.nan)), layout)),
        )
        wanted = whole.masked_fill(~mask, -1e300).log_softmax(1).masked_fill(~mask, -torch.inf)
        wanted.backward(grad.double())
        with isonorm.use_backend(route), expect_collectives(1):
            y = sharded_log_softmax(own, mask=shard(mask) if masked else None)
        with expect_collectives(1):
            y.backward(shard(grad.masked_fill(~mask, torch.nan)))
        assert_near(torch.cat(from_all(y.detach()), 1), wanted, dtype)
        assert_near(torch.cat(from_all(own.grad), 1), whole.grad, dtype)


@on_ranks(1, 2, 3)
@each_split
@pytest.mark.parametrize("name", ["cross entropy", "log-softmax and nll", "topk"])
def test_second_derivatives(rank, size, empty, name):
    shard, (x, target), weight = (
        Shard(rank, size, empty),
        problem(SHAPES[1]),
        torch.rand(CLASSES).double(),
    )
    ours, theirs = {
        "cross entropy": (
            lambda x: sharded_cross_entropy(x, target, weight=shard(weight), label_smoothing=0.2),
            lambda x: F.cross_entropy(x, target, weight, label_smoothing=0.2),
        ),
        "log-softmax and nll": (
            lambda x: sharded_nll_loss(sharded_log_softmax(x), target),
            lambda x: F.cross_entropy(x, target),
        ),
        "topk": (lambda x: sharded_topk(x, 3)[0].mean(), lambda x: x.topk(3, 1).values.mean()),
    }[name]

    def derivatives(function, x):  # the square makes the upstream gradient depend on x too
        (first,) = torch.autograd.grad(function(x) ** 2, x, create_graph=True)
        return first, *torch.autograd.grad(first.sin().sum(), x)

    assert_close(derivatives(ours, leaf(shard(x))), tuple(map(shard, derivatives(theirs, leaf(x)))))


@on_ranks(1, 3)
@pytest.mark.parametrize("shape", SHAPES[:2], ids=str)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_degenerate_logits(rank, size, shape, smoothing):
    shard, (x, target) = Shard(rank, size), problem(shape, torch.float32)
    ignored = (target == -100).unsqueeze(1)
    impossible = torch.ones_like(x).scatter(1, target.clamp_min(0).unsqueeze(1), 0) * (
        torch.rand(shape) < 0.8
    )
    for logits in x + 1e6, x * 1e30, x.masked_fill(impossible.bool(), -torch.inf):
        whole, own = (
            leaf(logits, torch.float64),
            leaf(shard(logits.masked_fill(ignored, torch.nan))),
        )
        wanted = F.cross_entropy(whole, target, reduction="none", label_smoothing=smoothing)
        loss = sharded_cross_entropy(own, target, reduction="none", label_smoothing=smoothing)
        assert_close(loss.double(), wanted, rtol=1e-6, atol=1e-6)
        torch.autograd.backward([loss.sum(), wanted.sum()])
        assert_close(own.grad.double(), shard(whole.grad), rtol=0, atol=1e-6)


@on_ranks(1, 2)
@pytest.mark.parametrize("function", [sharded_cross_entropy, sharded_nll_loss])
@pytest.mark.parametrize("rows", [0, 3])
def test_no_valid_target_gives_zero(rank, size, function, rows):
    x = torch.randn(rows, 5, requires_grad=True)
    loss = function(x, torch.full((rows,), -100))
    loss.backward()
    assert loss == 0
    assert (x.grad == 0).all()


@on_ranks(2)
def test_two_losses_on_the_same_logits_under_autocast(rank, size):
    shard, (x, target) = Shard(rank, size), problem(SHAPES[0], torch.bfloat16)
    whole, own = leaf(x, torch.float64), leaf(shard(x))
    with torch.autocast("cpu"):
        loss = sum(sharded_cross_entropy(own, t) for t in (target, target.flip(0)))
    wanted = sum(F.cross_entropy(whole, t) for t in (target, target.flip(0)))
    torch.autograd.backward([loss, wanted])
    assert_close(loss, wanted.float())
    assert_near(own.grad, shard(whole.grad), torch.bfloat16)


@on_ranks(2)
def test_the_gradient_is_the_only_logits_sized_tensor(rank, size):
    x, target = torch.randn(64, 5000, requires_grad=True), torch.randint(10_000, (64,))
    with profile(profile_memory=True) as profiler:
        sharded_cross_entropy(x, target, weight=torch.rand(5000), label_smoothing=0.1).backward()
    sizes = [event.self_cpu_memory_usage for event in profiler.events()]
    assert [size for size in sizes if size > x.numel() // 2] == [x.nbytes]


@on_ranks(1, 2, 3)
@each_split
@pytest.mark.parametrize("k", [0, 1, 5, CLASSES])
def test_topk_gives_ties_to_the_lowest_class(rank, size, empty, k):
    shard = Shard(rank, size, empty)
    x = torch.randint(4, (5, CLASSES, 3)).bfloat16()
    x[0], x[1, 5::7], x[2, ::2] = -torch.inf, torch.nan, torch.inf
    wanted = [t[:, :k] for t in x.sort(dim=1, descending=True, stable=True)]
    for offset in None, shard.offset:
        with expect_collectives(2 if offset is None else 1):
            got = sharded_topk(shard(x), k, -2, class_offset=offset)
        assert_close(list(got), wanted, rtol=0, atol=0, equal_nan=True)


@on_ranks(1, 2, 3)
@each_split
def test_accuracy(rank, size, empty):
    shard, (x, target) = Shard(rank, size, empty), problem((40, CLASSES, 3))
    place = x.argsort(1, descending=True) == target.unsqueeze(1)
    wanted = torch.tensor([place[:, :k].sum() / 119 for k in (1, 20, 99)])
    with expect_collectives(1):
        assert_close(
            sharded_accuracy(shard(x), target, (1, 20, 99), class_offset=shard.offset), wanted
        )
    assert sharded_accuracy(shard(x), torch.full_like(target, 7), ignore_index=7).tolist() == [0]


@on_ranks(3)
def test_a_subgroup_with_shards_out_of_rank_order(rank, size):
    group, (x, target) = dist.new_group([1, 2]), problem(SHAPES[0])
    if rank > 0:
        shard = Shard(2 - rank, 2)
        options = {"class_offset": shard.offset, "process_group": group}
        with expect_collectives(0):  # on the world
            assert_close(
                sharded_cross_entropy(shard(x), target, **options), F.cross_entropy(x, target)
            )
            assert_close(sharded_topk(shard(x), 4, **options)[1], x.topk(4).indices)
            assert_close(
                sharded_log_softmax(shard(x), process_group=group), shard(x.log_softmax(1))
            )


def test_no_process_group_at_all():
    x, target = problem(SHAPES[1])
    assert not dist.is_initialized()
    assert_close(sharded_cross_entropy(x, target), F.cross_entropy(x, target))
    with pytest.raises(ValueError, match="got 99"):
        sharded_cross_entropy(x, torch.full_like(target, 99))


@pytest.mark.parametrize("function", [sharded_cross_entropy, sharded_nll_loss])
def test_forward_mode_raises_rather_than_give_zeros(function):
    x, target = problem(SHAPES[0])
    with pytest.raises(RuntimeError, match=r"setup_context|jvp"):
        torch.func.jvp(lambda x: function(x, target), (x,), (x,))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="jvp"):
        function(forward_ad.make_dual(x, x), target)


def test_a_mean_over_no_weight_is_zero():
    x, weight = torch.randn(2, 3, requires_grad=True), torch.tensor([0.0, 1.0, 1.0])
    loss = sharded_cross_entropy(x, torch.tensor([0, 0]), weight=weight, label_smoothing=0.1)
    assert loss == 0
    assert not torch.autograd.grad(loss, x)[0].any()
