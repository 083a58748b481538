"""The entropy across ranks, and everything that takes logits when those are a DTensor."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile
from torch.testing import assert_close

import isonorm
from isonorm import distributed as D

from ..support.meshes import every_cut, expect_on_mesh, mesh_of, placements, spread, spread_like
from ..support.ranks import EXACT, assert_near, expect_collectives, from_all, leaf, on_ranks, uneven

LINE_AND_SQUARE = 2, pytest.param(4, marks=pytest.mark.slow)


def plain_entropy(x, dim, mask=None):
    valid = (x != -torch.inf) & (True if mask is None else mask)
    log_p = x.where(valid, -1e30).log_softmax(dim)
    return -(log_p.exp() * log_p).where(valid, 0.0).sum(dim)


@on_ranks(1, 2, 3)
def test_entropy(rank, size):
    dtypes = torch.float64, torch.float32, torch.bfloat16
    for dtype, shape, dim in itertools.product(dtypes, [(5, 9, 7)], [1, -1]):
        x, mask = (torch.randn(shape) * 3 + 50).to(dtype), torch.rand(shape) > 0.2
        x[0], x[1, 1:, 1:], mask[2] = -torch.inf, -torch.inf, False

        def own(t, dim=dim):
            return t.split(uneven(t.shape[dim], size, empty=dim == 1), dim)[rank]

        mine, whole = leaf(own(x.masked_fill(~mask, torch.nan))), leaf(x, torch.float64)
        with expect_collectives(1):
            entropy = D.sharded_entropy(mine, dim, mask=own(mask))
        wanted, grad = plain_entropy(whole, dim, mask), torch.randn_like(entropy)
        with expect_collectives(0):
            torch.autograd.backward([entropy, wanted], [grad, grad.double()])
        assert entropy.dtype == dtype
        assert all(torch.equal(entropy, other) for other in from_all(entropy.detach()))
        assert_near(entropy, wanted, dtype)
        assert_near(torch.cat(from_all(mine.grad), dim), whole.grad, dtype)


@on_ranks(2)
def test_the_second_derivative_of_the_entropy_and_its_faults(rank, size):
    x, direction = torch.randn(2, 3, 8).double()

    def second(entropy, x, direction):
        (first,) = torch.autograd.grad(entropy(x := leaf(x), 1).sin().sum(), x, create_graph=True)
        return first, *torch.autograd.grad((first * direction).sum(), x)

    got = second(D.sharded_entropy, x.chunk(2, 1)[rank], direction.chunk(2, 1)[rank])
    assert_close(got, [t.chunk(2, 1)[rank] for t in second(plain_entropy, x, direction)], **EXACT)
    with pytest.raises(ValueError, match="on rank 1: mask must have shape"):
        D.sharded_entropy(x, mask=torch.ones(3, 8 - rank))


def test_the_entropy_makes_nothing_large_but_the_gradient():
    x, whole = leaf(logits := torch.randn(64, 40_000) * 4), leaf(logits, torch.float64)
    with profile(profile_memory=True) as profiler:
        (entropy := D.sharded_entropy(x)).sum().backward()
    sizes = [event.self_cpu_memory_usage for event in profiler.events()]
    assert [size for size in sizes if size > 2**21] == [x.nbytes]
    (wanted := plain_entropy(whole, 1)).sum().backward()
    assert_near(entropy, wanted, torch.float32)
    assert_near(x.grad, whole.grad, torch.float32)


@on_ranks(*LINE_AND_SQUARE)
def test_losses_of_dtensors(rank, size):
    mesh, x, weight = mesh_of(size), torch.randn(3, 7, 5).double(), torch.rand(7).double()
    target = torch.randint(7, (3, 5)).index_fill(0, torch.tensor(2), -100)
    pairs = (D.sharded_cross_entropy, F.cross_entropy), (D.sharded_nll_loss, F.nll_loss)
    cases = itertools.product(every_cut(mesh, 3), ["mean", "sum", "none"], pairs)
    for index, (cuts, reduction, (ours, theirs)) in enumerate(cases):
        options = {"reduction": reduction, "weight": weight if index % 4 < 2 else None}
        options |= {"label_smoothing": 0.1} if theirs is F.cross_entropy else {}
        labels = spread_like(target, cuts, mesh, {0: 0, 2: 1}) if index % 5 < 2 else target
        mine, whole = leaf(spread(x, mesh, cuts)), leaf(x)
        count = cuts.count(1) if reduction == "none" else mesh.ndim - cuts.count(None)
        with expect_on_mesh(mesh, count):
            loss = ours(mine, labels, **options)
        wanted = theirs(whole, target, **options)
        with expect_on_mesh(mesh, 0):
            (grad,) = torch.autograd.grad(loss, mine, loss.detach())
        wanted.backward(wanted.detach())
        assert grad.placements == placements(cuts)
        assert_close((loss.full_tensor(), grad.full_tensor()), (wanted, whole.grad), **EXACT)


@on_ranks(*LINE_AND_SQUARE)
def test_ranking_entropy_and_log_softmax_of_dtensors(rank, size):
    mesh, x, target = mesh_of(size), torch.randn(3, 7, 5).double(), torch.randint(7, (3, 5))
    mask, weight = torch.rand(3, 7, 1) > 0.2, torch.rand(7).double()
    hits = x.topk(3, 1).indices == target[:, None]

    def with_gradient(result, x):
        result = result.full_tensor() if hasattr(result, "full_tensor") else result
        return result, *torch.autograd.grad(result.sin().sum(), x)

    for cuts in every_cut(mesh, 3):
        logits = spread(whole := leaf(x), mesh, cuts).detach()
        assert torch.equal(D.sharded_topk(logits, 4)[1].full_tensor(), x.topk(4, 1).indices)
        accuracy = D.sharded_accuracy(logits, target, (1, 3)).full_tensor()
        assert_close(accuracy, torch.stack([hits[:, 0].sum(), hits.sum()]) / 15)
        cut_weight = spread_like(weight, cuts, mesh, {1: 0})
        for ours, theirs in [
            (lambda x: D.sharded_topk(x, 4)[0], lambda x: x.topk(4, 1).values),
            (lambda x: D.sharded_entropy(x, mask=mask), lambda x: plain_entropy(x, 1, mask)),
            (D.sharded_log_softmax, lambda x: x.log_softmax(1)),
            (
                lambda x, w=cut_weight: D.sharded_cross_entropy(x, target, weight=w),
                lambda x: F.cross_entropy(x, target, weight),
            ),
        ]:
            got = with_gradient(ours(spread(whole, mesh, cuts)), whole)
            assert_close(got, with_gradient(theirs(whole), whole), **EXACT)


@on_ranks(*LINE_AND_SQUARE)
def test_a_bad_target_in_one_ranks_rows_raises_on_all(rank, size):
    mesh, target = mesh_of(size), torch.tensor([0, 1, 2, 6])
    cuts = [0, 1][: mesh.ndim]
    logits = spread(torch.randn(4, 6), mesh, cuts)
    for call in D.sharded_cross_entropy, D.sharded_accuracy:
        for labels in target, spread_like(target, cuts, mesh, {0: 0}), target[:2]:
            with pytest.raises(ValueError, match=r"got 6|must have shape \(4,\)") as caught:
                call(logits, labels)
            assert len(set(from_all(str(caught.value)))) == 1


@pytest.mark.slow
@on_ranks(2, 4)
@pytest.mark.parametrize("backend_name", ["triton", "fallback"])
def test_other_backends(rank, size, backend_name):
    if backend_name == "triton":
        pytest.importorskip("triton")
    mesh, x, target = mesh_of(size), torch.randn(5, 7), torch.randint(7, (5,))
    for cuts in every_cut(mesh, 2):
        mine, whole = leaf(x), leaf(x, torch.float64)
        with isonorm.use_backend(backend_name):
            logits = spread(mine, mesh, cuts)
            loss = D.sharded_cross_entropy(logits, target) + D.sharded_entropy(logits).sum()
        wanted = F.cross_entropy(whole, target) + plain_entropy(whole, 1).sum()
        (loss.full_tensor() + wanted).backward()
        assert_near(loss.full_tensor(), wanted, torch.float32)
        assert_near(mine.grad, whole.grad, torch.float32)


@on_ranks(2)
def test_a_vocabulary_that_does_not_divide(rank, size):
    """Smoothing gives a class of −inf an infinite loss, as in torch. Uneven shards need none."""
    x, target = torch.randn(4, 7), torch.randint(7, (4,))
    filled, options = F.pad(x, (0, 1), value=-torch.inf), {"label_smoothing": 0.1}
    loss = D.sharded_cross_entropy(filled.chunk(2, 1)[rank], target, **options)
    assert loss == F.cross_entropy(filled, target, **options) == torch.inf
    classes = D.class_range(7)
    loss = D.sharded_cross_entropy(x[:, classes.start : classes.stop], target, **options)
    assert_close(loss, F.cross_entropy(x, target, **options))
