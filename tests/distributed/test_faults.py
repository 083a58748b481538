"""A fault on one rank raises the same error on all, and leaves the group usable."""

import os

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import isonorm
from isonorm import distributed as D
from isonorm import functional

from ..support.meshes import mesh_of, spread
from ..support.ranks import from_all, leaf, on_ranks, raises_alike

X, LOGITS, TARGET = torch.arange(24.0).view(2, 4, 3), torch.ones(2, 4), torch.tensor([1, 5])

# name: (a call with good arguments, what the last rank passes instead, the message)
FAULTS = {
    "length": ("norm", dict(lengths=[1, 9]), "on rank .*got 9"),
    "mask value": ("norm", dict(mask=torch.full((2, 3), 2)), "got 2"),
    "mask shape": ("norm", dict(mask=torch.ones(5)), r"got \(5,\)"),
    "mask type": ("norm", dict(mask=[1]), "must be a tensor"),
    "channels": ("norm", dict(input=torch.ones(2, 7, 3)), "7 channels"),
    "dimensions": ("norm", dict(input=torch.ones(4)), "at least 2 dimensions"),
    "norm dtype": ("norm", dict(input=X.bfloat16()), "dtype.*bfloat16"),
    "group length": ("group", dict(lengths=[-1, 2]), "got -1"),
    "softmax mask": ("softmax", dict(mask=LOGITS * 3), "got 3"),
    "target": ("loss", dict(target=torch.tensor([1, 99])), "got 99"),
    "negative target": ("offset loss", dict(target=torch.tensor([-1, 5])), "got -1"),
    "other target": ("offset loss", dict(target=torch.tensor([1, 4])), "same targets"),
    "target shape": ("offset loss", dict(target=TARGET[:1]), r"got \(1,\)"),
    "target dtype": ("loss", dict(target=TARGET.float()), "class indices"),
    "nll target shape": ("nll", dict(target=TARGET[:1]), r"got \(1,\)"),
    "weight": ("offset loss", dict(weight=torch.ones(8)), "this rank's slice"),
    "offset": ("offset loss", dict(class_offset=1), "class_offset"),
    "reduction": ("offset loss", dict(reduction="sum"), "agree on reduction"),
    "ignore_index": ("offset loss", dict(ignore_index=None), "ignore_index must be an int"),
    "smoothing": ("offset loss", dict(label_smoothing=None), "label_smoothing must"),
    "weight on one rank": (
        "offset loss",
        dict(weight=torch.ones(4)),
        "agree on having class weights",
    ),
    "accuracy ignore_index": ("accuracy", dict(ignore_index=1), "agree on ignore_index"),
    "accuracy topk": ("accuracy", dict(topk=(1, 1)), "agree on topk"),
    "momentum": ("batch", dict(momentum=0.5), "agree on momentum"),
    "no momentum": ("batch", dict(momentum=None), "momentum must"),
    "eps": ("group", dict(eps=0.5), "agree on eps"),
    "groups": ("group", dict(input=X[:1], num_groups=4), "agree on num_groups"),
    "rows": ("loss", dict(input=torch.ones(1, 4), target=TARGET[:1]), r"shape.*\(1, 4\)"),
    "16-bit": ("offset loss", dict(input=LOGITS.half()), "dtype.*float16"),
    "k": ("topk", dict(k=3), "agree on k"),
    "accuracy target": ("accuracy", dict(target=torch.tensor([1, 99])), "got 99"),
    "accuracy shape": ("accuracy", dict(target=TARGET[:1]), r"got \(1,\)"),
    "cat shape": ("cat", dict(input=torch.ones(2, 5)), r"shape.*\(2, 5\)"),
    "cat rank": ("cat", dict(input=torch.ones(2, 4, 1)), r"shape.*\(2, 4, 1\)"),
    "cat dtype": ("cat", dict(input=LOGITS.int()), "dtype.*int32"),
    "cat dim": ("cat", dict(dim=2), "Dimension out of range"),
}


@on_ranks(2, 3)
@pytest.mark.parametrize("fault", FAULTS)
def test_every_rank_raises_the_same_error(rank, size, fault):
    layer, loss = isonorm.SyncBatchNorm(4), dict(input=LOGITS, target=TARGET)
    known = loss | dict(class_offset=4 * rank)
    kind, bad, message = FAULTS[fault]
    function, good = {
        "norm": (layer, dict(input=X)),
        "batch": (
            D.sync_batch_norm,
            dict(input=X, running_mean=torch.zeros(4), running_var=torch.ones(4), training=True),
        ),
        "group": (D.sync_group_norm, dict(input=X, num_groups=2)),
        "softmax": (D.sharded_log_softmax, dict(input=LOGITS)),
        "loss": (D.sharded_cross_entropy, loss),
        "offset loss": (D.sharded_cross_entropy, known),
        "nll": (D.sharded_nll_loss, known),
        "topk": (D.sharded_topk, dict(input=LOGITS, k=2)),
        "accuracy": (D.sharded_accuracy, known),
        "cat": (D.all_cat, dict(input=LOGITS)),
    }[kind]
    with pytest.raises(ValueError, match=message) as caught:
        function(**good | (bad if rank == size - 1 else {}))
    assert len(set(from_all(str(caught.value)))) == 1
    assert_close(layer.state_dict(), nn.BatchNorm1d(4).state_dict(), rtol=0, atol=0)
    function(**good)


def ones(*shape, **options):
    return torch.ones(shape, **options)


def loss(*rows, function=D.sharded_cross_entropy):
    offset, target = 4 * torch.distributed.get_rank(), ones(*rows).long()
    return function(ones(rows[0], 4, *rows[1:]), target, class_offset=offset)


def topk(x, k, dim):
    return D.sharded_topk(x, k, dim, class_offset=x.shape[dim] * torch.distributed.get_rank())


# name: (the call of the last rank, that of the others). Both send the same number of bytes.
MISMATCHES = {
    "softmax rows": [
        lambda s=s: D.sharded_log_softmax(ones(*s), 2) for s in [(2, 6, 1), (3, 4, 1)]
    ],
    "softmax dim": [lambda d=d: D.sharded_log_softmax(ones(2, 2), d) for d in (0, 1)],
    "entropy rows": [lambda s=s: D.sharded_entropy(ones(*s)) for s in [(2, 5, 6), (3, 5, 4)]],
    "entropy or softmax": [
        lambda: D.sharded_entropy(ones(2, 5)),
        lambda: D.sharded_log_softmax(ones(3, 5)),
    ],
    "loss rows": [lambda: loss(2, 6), lambda: loss(3, 4)],
    "which loss": [lambda: loss(2), lambda: loss(4, function=D.sharded_nll_loss)],
    "accuracy rows": [lambda s=s: loss(*s, function=D.sharded_accuracy) for s in [(2, 6), (3, 4)]],
    "topk dim": [lambda d=d: topk(ones(2, 2), 2, d) for d in (0, 1)],
    "layer rows": [lambda s=s: D.sync_layer_norm(ones(*s, 5), (5,)) for s in [(2, 6), (3, 4)]],
    "layer or RMS": [
        lambda f=f: f(ones(2, 5), (5,), eps=0.1) for f in (D.sync_layer_norm, D.sync_rms_norm)
    ],
    "batch or softmax": [
        lambda: D.sync_batch_norm(ones(2, 4), None, None, training=True),
        lambda: D.sharded_log_softmax(ones(9, 5)),
    ],
    "batch or group": [
        lambda: D.sync_batch_norm(X, None, None, training=True),
        lambda: D.sync_group_norm(X, 2),
    ],
}


@on_ranks(2, 3)
def test_calls_that_only_agree_in_bytes(rank, size):
    for last, others in MISMATCHES.values():
        raises_alike(last if rank == size - 1 else others, "ranks must agree")
        others()


@on_ranks(2, 3)
def test_sums_that_only_agree_in_bytes(rank, size):
    def merge(*shape):
        return D.sync_moments(functional.moments(ones(*shape, 3)))

    summed, joined = D.all_sum(leaf(ones(size))), D.all_cat(leaf(ones(1)))
    for last, others in [
        (lambda: D.all_sum(ones(2, 6)), lambda: D.all_sum(ones(3, 4))),
        (lambda: D.all_sum(ones(2).half()), lambda: D.all_sum(ones(2).bfloat16())),
        (lambda: D.all_sum(ones(2).long()), lambda: D.all_sum(ones(2).double())),
        (lambda: merge(2, 6), lambda: merge(3, 4)),
        (lambda: merge(2, 6), lambda: D.all_sum(ones(size, 3, 2, 6).double())),
        (lambda: summed.sum().backward(), lambda: D.all_sum(ones(size))),
        (lambda: joined.sum().backward(), lambda: D.all_sum(ones(size))),
    ]:
        with pytest.raises(ValueError, match="agree on the call, shape and dtype: got"):
            (last if rank == size - 1 else others)()
    assert D.all_sum(leaf(ones(2))).mul_(2).tolist() == [2 * size] * 2


@on_ranks(2)
def test_a_forward_that_meets_a_backward(rank, size):
    layer = isonorm.SyncBatchNorm(4)
    for y in isonorm.SyncBatchNorm(9)(ones(2, 9)), D.sharded_log_softmax(leaf(ones(18, 2))):
        raises_alike(y.sum().backward if rank else lambda: layer(X), "batch norm.*the backward of")
    assert_close(layer.state_dict(), nn.BatchNorm1d(4).state_dict(), rtol=0, atol=0)


@on_ranks(2)
def test_ranks_that_hold_other_rows_of_a_dtensor(rank, size):
    x, target = spread(LOGITS, mesh_of(size), [0]), torch.tensor([1, 2])
    raises_alike(lambda: D.sharded_cross_entropy(x, target.roll(rank)), "a plain target")
    raises_alike(lambda: D.sharded_accuracy(x, target, (1 + rank,)), "topk")
    losses = D.sharded_cross_entropy, D.sharded_nll_loss
    raises_alike(lambda: losses[rank](x, target), "sharded_cross_entropy.*sharded_nll_loss")


@on_ranks(2)
def test_k_beyond_all_classes(rank, size):
    with pytest.raises(ValueError, match="got 9"):
        D.sharded_topk(LOGITS, 9)


@on_ranks(3, last_rank_dies=True)
def test_survivors_raise_and_keep_their_statistics(rank, size):
    layer = isonorm.SyncBatchNorm(4)
    layer(X)
    before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    torch.distributed.barrier()
    if rank == size - 1:
        os._exit(1)
    with pytest.raises(RuntimeError):
        layer(X + 1)
    assert_close(layer.state_dict(), before, rtol=0, atol=0)
    torch.distributed.destroy_process_group()  # as a process that exits on the error would
