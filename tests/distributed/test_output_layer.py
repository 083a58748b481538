"""A head as a language model's output layer: leading dimensions, padding, and a tied embedding."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import isonorm
from isonorm.distributed import ShardedLinearHead

from ..support.heads import HEADS, each_kind, plain_loss
from ..support.ranks import assert_near, expect_collectives, leaf, on_ranks, raises_alike, uneven

EXACT = {"rtol": 1e-9, "atol": 1e-11}
each_batch = pytest.mark.parametrize("batch", ["split", "replicated"])


def whole_parameters(head, dtype=None):
    return {name: leaf(p, dtype) for name, p in head.full_state_dict().items()}


def assert_shards_of(head, parameters):
    own = slice(head.classes.start, head.classes.stop)
    for name, parameter in head.named_parameters():
        assert_close(parameter.grad, parameters[name].grad[own], **EXACT)


@on_ranks(2)
@each_kind
@each_batch
def test_leading_dimensions_with_ignored_rows(rank, size, kind, batch):
    for reduction in "mean", "none":
        head = HEADS[kind](4, 9, batch=batch, reduction=reduction, label_smoothing=0.1).double()
        x, target = torch.randn(3, 5, 4).double(), torch.randint(9, (3, 5))
        target[0], target[1, 2:] = -100, -100  # all that rank 0 has of a split batch

        def own(t):
            return t.split(uneven(3, size))[rank] if batch == "split" and t.dim() else t

        mine, whole = leaf(own(x.masked_fill(target[..., None] < 0, torch.nan))), leaf(x)
        loss, parameters = head(mine, own(target)), whole_parameters(head)
        wanted = plain_loss(head, parameters, whole.flatten(0, 1), target.flatten())
        wanted = wanted.view(3, 5) if reduction == "none" else wanted
        grad = torch.randn_like(wanted)
        torch.autograd.backward([loss, wanted], [own(grad), grad])
        assert_close(loss, own(wanted), **EXACT)
        assert_close(mine.grad, own(whole.grad) * (size if batch == "split" else 1), **EXACT)
        assert_shards_of(head, parameters)
    values, classes = head.topk(own(x), 2)
    assert_close((values.flatten(0, 1), classes.flatten(0, 1)), head.topk(own(x).flatten(0, 1), 2))


def matmul_flops(call):
    with FlopCounterMode(display=False, custom_mapping=IN_PLACE) as counter:
        call().backward()
    return counter.get_total_flops()


IN_PLACE = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}


def test_ignored_rows_cost_nothing():
    head, x, target = ShardedLinearHead(8, 50), leaf(torch.randn(40, 8)), torch.randint(50, (40,))
    target[10:] = -100
    assert matmul_flops(lambda: head(x, target)) == 4 * 2 * 10 * 8 * 50


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("mode", ["float64", "autocast"])
def test_wide_features_take_three_matmuls(reduction, mode, monkeypatch):
    monkeypatch.setattr("isonorm.distributed._shards._KEPT_CPU_TILE", 256 * 1024)  # three tiles
    dtype = torch.float64 if mode == "float64" else torch.float32
    head = ShardedLinearHead(256, 2100, reduction=reduction, label_smoothing=0.1, dtype=dtype)
    x, target = leaf(torch.randn(301, 256), dtype), torch.randint(2100, (301,))
    whole, parameters = leaf(x, torch.float64), whole_parameters(head, torch.float64)
    wanted = plain_loss(head, parameters, whole, target)
    wanted = wanted, *torch.autograd.grad(wanted * 3, [whole, *parameters.values()])
    with torch.autocast("cpu", enabled=mode == "autocast"):
        losses = head(x, target), checkpoint(head, x, target, use_reentrant=False)
    for loss in losses[0], *losses:  # a second backward, and a checkpoint's, find them anew
        grads = torch.autograd.grad(loss * 3, [x, *head.parameters()], retain_graph=True)
        for got, exact in zip((loss, *grads), wanted, strict=True):
            assert_near(got, exact, torch.bfloat16 if mode == "autocast" else dtype)
    assert matmul_flops(lambda: head(x, target)) == 3 * 2 * 301 * 256 * 2100
    # Only the first of two calls holds a gradient.
    assert matmul_flops(lambda: head(x, target) + head(x, target)) == 7 * 2 * 301 * 256 * 2100


@pytest.mark.slow
def test_a_language_model_needs_a_tenth_of_the_plain_memory():
    """The plain formula holds three matrices like the logits before the weight has a gradient."""
    head, x = ShardedLinearHead(512, 128_000, bias=False), leaf(torch.randn(2048, 512))
    with profile(profile_memory=True) as profiler:
        head(x, torch.randint(128_000, (2048,))).backward()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    extra = max(itertools.accumulate(changes)) - head.weight.nbytes
    assert 0 < extra < (3 * 2048 * 128_000 * 4 - head.weight.nbytes) / 10


@pytest.mark.parametrize("spread", [1.0, 0.0], ids=["random", "equal logits"])
def test_bfloat16_gradients_over_many_rows(spread):
    """The classes' own terms and the others' nearly cancel, the more so if features have a mean."""
    head = ShardedLinearHead(16, 50, dtype=torch.bfloat16)
    head.weight.data *= spread
    head.bias.data *= spread
    x, target = (torch.randn(8192, 16) + spread).bfloat16(), torch.randint(50, (8192,))
    exact, torchs = whole_parameters(head, torch.float64), whole_parameters(head)
    losses = [plain_loss(head, exact, x.double(), target), plain_loss(head, torchs, x, target)]
    torch.autograd.backward([head(x, target), *losses])

    def error(parameter, name):
        return (parameter.grad - exact[name].grad).abs().max() / exact[name].grad.abs().max()

    assert error(head.bias, "bias") <= 2**-8
    assert error(head.weight, "weight") <= max(2**-7, error(torchs["weight"], "weight"))


@on_ranks(1, 2, 3)
@each_batch
def test_a_tied_embedding_has_the_gradient_of_one_process(rank, size, batch):
    for classes in 2, 11:  # the first leaves a rank without any
        head = ShardedLinearHead(4, classes, batch=batch).double()
        (ids, target), parameters = torch.randint(classes, (2, 6, 3)), whole_parameters(head)

        def own(t, empty=classes == 2):
            return t.split(uneven(6, size, empty))[rank] if batch == "split" else t

        with expect_collectives(3 if batch == "split" else 2):
            rows = head.embed(own(ids))
        whole = F.embedding(ids, parameters["weight"])
        assert torch.equal(rows, own(whole))
        head(rows.mul_(2).tanh(), own(target)).backward()
        plain_loss(head, parameters, (whole * 2).tanh().flatten(0, 1), target.flatten()).backward()
        assert_shards_of(head, parameters)


class Tied(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.head, self.mix = ShardedLinearHead(4, 9, **options), nn.Linear(4, 4)
        self.double()

    def forward(self, ids, target):
        return self.head(self.mix(self.head.embed(ids)).tanh(), target)


@on_ranks(1, 2)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("under_exact", [False, True])
def test_padded_batches(rank, size, reduction, under_exact):
    model = Tied(reduction=reduction)
    ids, target = ([torch.randint(9, (n,)) for n in (5 - rank, 2, 3)] for _ in range(2))
    wanted = model(torch.cat(ids), torch.cat(target))
    wanted_grads = torch.autograd.grad(wanted.sum(), model.parameters())
    padded = isonorm.pad(ids)
    call = isonorm.exact(model) if under_exact else model
    for labels in isonorm.pad(target), isonorm.pad(target).filled(77):
        loss = call(padded, labels)
        loss = torch.cat(loss.unpad()) if reduction == "none" else loss
        assert_close(loss, wanted, **EXACT)
        assert_close(torch.autograd.grad(loss.sum(), model.parameters()), wanted_grads, **EXACT)
    best = model.head.topk(model.head.embed(padded), 2)[1]
    assert_close(torch.cat(best.unpad()), model.head.topk(model.head.embed(torch.cat(ids)), 2)[1])
    with pytest.raises(isonorm.PaddingError, match="features on the last dimension"):
        model.head(isonorm.pad([torch.ones(3, 4), torch.ones(3, 2)], -1), torch.ones(2, 3).long())


@on_ranks(2)
def test_pooled_features_under_exact(rank, size):
    class Pooled(Tied):
        def forward(self, x, target):
            return self.head(self.mix(x).mean(1), target)

    model, clips = Pooled(), [torch.randn(n, 4).double() for n in (3, 5)]
    wanted = model.head(torch.stack([model.mix(c).mean(0) for c in clips]), torch.tensor([1, 8]))
    assert_close(isonorm.exact(model)(isonorm.pad(clips), torch.tensor([1, 8])), wanted, **EXACT)


@on_ranks(2)
def test_faults_in_embed(rank, size):
    head, ids = ShardedLinearHead(4, 9), torch.tensor([0, 8])
    raises_alike(lambda: head.embed(ids + rank), "on rank 1: an id must be from 0 to 8: got 9")
    raises_alike(lambda: head.embed(ids.float() if rank else ids), "must be int64 or int32")
    head.batch = "replicated"
    raises_alike(lambda: head.embed(ids.flip(0) if rank else ids), "same targets and ids")
    for target in [[1, -100], [-100, 1]], [[1, -100], [1, 1]]:
        raises_alike(lambda t=target: head(torch.ones(2, 4), torch.tensor(t[rank])), "same targets")


@on_ranks(2)
def test_tying_by_assignment_is_refused(rank, size):
    head, embedding = ShardedLinearHead(4, 9), nn.Embedding(9, 4)
    raises_alike(lambda: setattr(embedding, "weight", head.weight), r"head\.embed")
    nn.Embedding(len(head.classes), 4).weight = head.weight  # the user's own sharded lookup
    head.weight = embedding.weight
    raises_alike(lambda: head(torch.ones(1, 4), torch.tensor([0])), r"head\.embed")
    with pytest.raises(ValueError, match=r"head\.embed"):
        head.state_dict()
