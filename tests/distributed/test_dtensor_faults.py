"""Mistakes around DTensors and tied heads give an error on every rank, and never a wrong number."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import isonorm.functional as I
from isonorm.distributed import ShardedLinearHead, sharded_cross_entropy

from ..support.meshes import agrees, mesh_of, spread
from ..support.ranks import from_all, leaf, on_ranks, raises_alike

TARGET = torch.tensor([0, 5, 2, 3])


def data(*shape):
    return leaf(torch.randn(shape, dtype=torch.float64))


@on_ranks(2)
def test_a_write_to_what_backward_needs_raises(rank, size):
    mesh, head = mesh_of(size), ShardedLinearHead(6, 7, batch="replicated").double()
    calls = [
        lambda x, w: (I.layer_norm(x, (6,), w), x),
        lambda x, w: (I.layer_norm(x, (6,), w), w),
        lambda x, w: (I.softmax(x, 1),) * 2,
        lambda x, w: (sharded_cross_entropy(x, TARGET), x),
    ]
    cases = [(call, cut) for call in calls for cut in (0, 1)]
    for call, cut in [*cases, (lambda x, w: (head(x, TARGET), x), None)]:
        y, written = call(spread(data(4, 6), mesh, [cut]) * 1, spread(data(6), mesh, [None]) * 1)
        written.mul_(2)
        with pytest.raises(RuntimeError, match=r"modified.*inplace"):
            y.sum().backward()


@on_ranks(2)
def test_other_writes_are_allowed_and_nothing_else_is_kept(rank, size):
    def call(x):
        x = x * 1
        y = I.softmax(x, 1)
        x.mul_(2)
        return I.layer_norm(y, (6,)).relu_() + x

    agrees(call, mesh_of(size), [0], data(4, 6))
    x = spread(data(4, 6), mesh_of(size), [0]) * 1
    memory, y = weakref.ref(x.to_local().untyped_storage()), I.softmax(x, 1)
    del x
    assert y.requires_grad
    assert memory() is None


@on_ranks(2)
def test_a_narrow_target_and_a_plain_mask(rank, size):
    target = torch.tensor([156, 3, 156, 9], dtype=torch.uint8)  # −100 as a byte
    logits, mask = data(4, 256), torch.rand(4, 6) < 0.7
    loss = sharded_cross_entropy(spread(logits, mesh_of(size), [0]), target)
    assert_close(loss.full_tensor(), F.cross_entropy(logits, target.long()))
    agrees(lambda x: I.normalize(x, 3.0, mask=mask), mesh_of(size), [0], data(4, 6))


@on_ranks(2)
def test_options_that_differ_between_the_ranks(rank, size):
    rows, columns = (spread(data(4, 6), mesh_of(size), [cut]) for cut in (0, 1))
    raises_alike(lambda: I.layer_norm(columns, (6,), eps=1.0 + rank), "agree on eps")
    for x in rows, columns:
        for smoothing in 0.5 * rank, 2.0 * rank:
            raises_alike(
                lambda x=x, s=smoothing: sharded_cross_entropy(x, TARGET, label_smoothing=s),
                "label_smoothing",
            )


@on_ranks(2)
@pytest.mark.parametrize("batch", ["split", "replicated"])
def test_a_fault_on_one_rank_when_the_target_must_move(rank, size, batch):
    head = ShardedLinearHead(4, 6, batch=batch).double()
    x = spread(data(2, 2, 4), mesh_of(size), [None])
    target = spread(TARGET.view(2, 2), mesh_of(size), [1])
    raises_alike(lambda: head(x, target.float() if rank else target), "on rank 1")
    head.label_smoothing = 2.0 * rank
    raises_alike(lambda: head(x, target), "on rank 1: label_smoothing")


@on_ranks(2)
def test_plain_ids_and_features_on_a_mesh(rank, size):
    head = ShardedLinearHead(4, 6).double()
    head.embed(TARGET.chunk(2)[rank])
    raises_alike(lambda: head(spread(data(4, 4), mesh_of(size), [0]), TARGET), "both as DTensors")


@on_ranks(2)
def test_an_overflow_in_the_embedding_shows_on_every_rank(rank, size):
    head = ShardedLinearHead(4, 10, batch="replicated")
    head.embed(torch.tensor([0, 1])).backward(torch.full((2, 4), torch.inf))
    assert from_all(bool(head.weight.grad.isfinite().all())) == [False, False]
