"""The machinery around a training step: checkpointing, autocast, DDP, loaders, the compiler."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import isonorm
from isonorm import PaddedTensor

from ..support.ranks import on_ranks
from . import models
from .cases.parts import Parameters, draw
from .oracle import assert_gradients_close, assert_matches_unpadded, poisoned


def loss_of(output):
    return output.square().mean()


def step(model, batch, run=nn.Module.__call__):
    model.zero_grad()
    loss_of(run(model, batch)).backward()
    return [parameter.grad.clone() for parameter in model.parameters()]


@pytest.mark.parametrize(
    ("reentrant", "inner"), [(True, None), (False, None), (True, True), (True, False)]
)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_activation_checkpointing(reentrant, inner):
    model, samples, dims = models.build("conformer")

    def layer_by_layer(layer, x):
        return layer(x) if inner is None else checkpoint(layer, x * 1, use_reentrant=inner)

    def checkpointed(model, x):
        x = x.transpose(0, 1)
        for layer in model.layers:
            x = checkpoint(layer_by_layer, layer, x, use_reentrant=reentrant)
        return x

    grads = []
    for run in nn.Module.__call__, checkpointed:
        leaf, batch = poisoned(samples, dims)
        grads.append([*step(model, batch, run), leaf.grad])
    assert_gradients_close(*grads, 1e-9)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_under_saved_tensor_hooks(reentrant):
    model, samples, dims = models.build("conformer")
    batch = poisoned(samples, dims)[1]
    expected = step(model, batch)
    with torch.autograd.graph.save_on_cpu():
        actual = step(model, batch, functools.partial(checkpoint, use_reentrant=reentrant))
    assert_gradients_close(actual, expected, 1e-9)


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_backward_ignores_the_padding_of_the_upstream_gradient(reentrant):
    model, samples, dims = models.build("unet")
    batch = poisoned(samples, dims)[1]
    output = model(batch)
    upstream = torch.randn_like(output)
    expected = torch.autograd.grad((output * upstream).sum(), list(model.parameters()))
    output = (
        model(batch) if reentrant is None else checkpoint(model, batch, use_reentrant=reentrant)
    )
    output.backward(upstream.filled(torch.nan))
    assert_gradients_close([p.grad for p in model.parameters()], expected, 1e-9)


def test_the_gradient_of_a_padded_tensor_is_padded():
    batch = isonorm.pad([torch.ones(3), torch.ones(1)]).requires_grad_()
    (batch * 3).sum().backward()
    assert [g.tolist() for g in batch.grad.unpad()] == [[3, 3, 3], [3]]
    (grad,) = torch.autograd.grad(batch.sum(), batch)
    assert grad.mean() == 1


def test_gradient_penalty():
    model, samples, dims = models.build("ecapa")

    def penalty(x):
        x = x if x.requires_grad else x.requires_grad_()
        return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0].square()

    assert_matches_unpadded(penalty, samples, dims, model.eval().parameters())


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class Centre(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x - x.mean(-1, keepdim=True)

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(-1, keepdim=True)


class Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.sum(-1, keepdim=True)

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(ctx.shape)


@pytest.mark.parametrize("first", [Swish, Exp, Centre, Total])
@pytest.mark.parametrize("then", [torch.clone, torch.relu_, Centre.apply, lambda x: x])
def test_the_backward_of_a_custom_function_ignores_the_padding(first, then):
    bias = Parameters()(4, 1)

    def forward(x):
        y = first.apply(x + bias)
        return then(y.clone() if first is Exp and then is torch.relu_ else y)

    assert_matches_unpadded(forward, draw(1, 3, 0), (1,), [bias])


def test_a_view_can_be_written_and_read_without_grad():
    x = poisoned(draw(1, 3, 0), (1,))[1] * 2
    with torch.no_grad():
        assert not x[:, :2].zero_().sum().any()


def test_custom_autograd_functions_and_backward_hooks():
    first, norm, last = nn.Conv1d(2, 2, 3), nn.GroupNorm(1, 2), nn.Conv1d(2, 2, 3, padding=1)
    layers = nn.ModuleList([first, norm, last]).double()
    seen = []
    first.register_full_backward_hook(lambda *args: seen.append(args))
    samples = [torch.randn(2, n, dtype=torch.float64) for n in (9, 5)]

    def forward(x):
        return last(Swish.apply(norm(Swish.apply(first(x)))))

    assert_matches_unpadded(forward, samples, (1,), layers.parameters())
    assert len(seen) == 3


def test_activations_offloaded_by_hooks():
    model, samples, dims = models.build("conformer")
    batch = poisoned(samples, dims)[1]
    expected = step(model, batch)
    with torch.autograd.graph.save_on_cpu():
        assert_gradients_close(step(model, batch), expected, 1e-9)


def test_training_after_inference_mode():
    model, samples, dims = models.build("unet")
    batch = isonorm.pad(samples, dims)
    with torch.inference_mode():
        model.eval()(batch)
    torch.testing.assert_close(step(model, batch), step(model, isonorm.pad(samples, dims)))


@pytest.mark.parametrize("name", ["conformer", "unet", "transformer"])
def test_autocast(name):
    model, samples, dims = models.build(name, torch.float32)
    model.eval()
    with torch.autocast("cpu", torch.bfloat16):
        output = model(poisoned(samples, dims)[1])
        alone = [model(sample[None])[0] for sample in samples]
    for part, expected in zip(output.unpad(), alone, strict=True):
        assert part.dtype == expected.dtype
        assert (part - expected).abs().max() <= 4 * 2**-8 * expected.abs().max()
    grads = torch.autograd.grad(loss_of(output), list(model.parameters()))
    assert all(grad.isfinite().all() for grad in grads)


def test_dropout_keeps_the_lengths_and_the_rate():
    output = F.dropout(isonorm.pad([torch.ones(4000), torch.ones(1000)]), 0.25)
    assert output.lengths.tolist() == [4000, 1000]
    torch.testing.assert_close(
        (output == 0).float().mean(1), torch.full((2,), 0.25), atol=0.05, rtol=0
    )


@on_ranks(2)
def test_ddp(rank, size):
    model, samples, dims = models.build("transformer")
    shards = [samples[:2], samples[1:]]
    alone = [step(model, isonorm.pad(shard, dims)) for shard in shards]
    expected = [(a + b) / 2 for a, b in zip(*alone, strict=True)]
    for options in {}, {"find_unused_parameters": True}, {"static_graph": True}:
        wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(model), **options)
        assert_gradients_close(step(wrapped, poisoned(shards[rank], dims)[1]), expected, 1e-9)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_dataloader_with_workers():
    clips = [torch.randn(2, n) for n in (5, 3, 8, 1)]
    collate = functools.partial(isonorm.pad, dim=-1)
    batches = list(torch.utils.data.DataLoader(clips, 2, num_workers=2, collate_fn=collate))
    torch.testing.assert_close([clip for batch in batches for clip in batch.unpad()], clips)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_keep_the_lengths(duplicate):
    batch = isonorm.pad([torch.randn(2, 5), torch.randn(4, 3)], (0, 1)).requires_grad_()
    twin = duplicate(batch)
    assert isinstance(twin, PaddedTensor)
    assert twin.requires_grad
    torch.testing.assert_close(twin.unpad(), batch.unpad())
