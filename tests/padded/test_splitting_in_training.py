"""Padded sizes and splits under checkpoints, custom functions, autocast and several ranks."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import isonorm
from isonorm import PaddingError

from ..support.ranks import on_ranks
from .models import Call, clips
from .oracle import assert_close, assert_gradients_close, assert_matches_unpadded, poisoned
from .splits import Scaled, assert_each_alone, batch, network

pytestmark = pytest.mark.filterwarnings("ignore:.*runs sample by sample")


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.blocks, self.reentrant = nn.ModuleList([Scaled(), Scaled()]), reentrant
        self.table = nn.Parameter(torch.randn(4, 16, dtype=torch.float64))

    def forward(self, x):
        def step(block, x, pooled, table):
            return block(x * x / x.shape[-1] + table) + x / x.abs().max() + pooled / pooled.norm()

        for block in self.blocks:
            operands = block, x, x.mean(-1, True), self.table[:, : x.shape[-1]].exp()
            x = checkpoint(step, *operands, use_reentrant=self.reentrant)
        return x


def gradients(model, run):
    model.zero_grad()
    sum(y.sin().sum() for y in run(model)).backward()
    return [parameter.grad.clone() for parameter in model.parameters()]


def each_alone(model):
    return [model(x[None].requires_grad_()) for x in clips()]


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_inside_the_model(reentrant):
    model = isonorm.exact(Checkpointed(reentrant))
    for _ in range(2):
        actual = gradients(model, lambda model: model(poisoned(clips(), (1,))[1]).unpad())
        assert_gradients_close(actual, gradients(model, each_alone), 1e-9)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_around_the_model(reentrant):
    model, x = isonorm.exact(network()), poisoned(clips(), (1,))[1]
    actual = gradients(model, lambda model: checkpoint(model, x, use_reentrant=reentrant).unpad())
    assert_gradients_close(actual, gradients(model, each_alone), 1e-9)


class Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight / x.shape[-1]

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight / grad.shape[-1], (grad * x / x.shape[-1]).sum((0, 2))[:, None]


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return -grad / grad.shape[-1]


class Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.sum()

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(ctx.shape) * 2


class Untouched(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad, (grad / grad.shape[-1]).sum((0, 2))[:, None]


class Decorated(Mean):
    forward = staticmethod(torch.amp.custom_fwd(Mean.forward, device_type="cpu"))


class Partial(Reverse):
    forward = staticmethod(functools.partial(lambda x: x.round()))


@pytest.mark.parametrize(
    "function",
    [
        Mean.apply,
        Untouched.apply,
        Decorated.apply,
        lambda x, w: Partial.apply(x * w),
        lambda x, w: Mean.apply(x.mean(-1, True), w),
        lambda x, w: Reverse.apply(x * w),
        lambda x, w: Total.apply(x * w),
        lambda x, w: (y := x * w, y.register_hook(lambda grad: grad / grad.abs().max()))[0],
    ],
)
def test_the_backward_of_a_custom_function_sees_each_sample(function):
    weight = torch.randn(4, 1, dtype=torch.float64, requires_grad=True)
    model = isonorm.exact(Call(lambda x: function(x, weight)))
    assert_matches_unpadded(model, clips(), (1,), [weight], rtol=1e-9)


def test_autocast():
    model, samples = isonorm.exact(network().float()), [x.float() for x in clips()]
    with torch.autocast("cpu", torch.bfloat16):
        output, alone = model(isonorm.pad(samples, 1)), [model(x[None])[0] for x in samples]
    for part, expected in zip(output.unpad(), alone, strict=True):
        assert_close(part, expected, 4 * 2**-8)
    output.float().square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.slow
@on_ranks(2)
def test_ranks(rank, size):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    # Under DDP with a synced norm, only rank 0 has lengths that need a split.
    shards = (9, 4), (6, 6)
    model = nn.Sequential(isonorm.SyncBatchNorm(4), nn.Dropout(0.0), network()).double()
    twin = nn.Sequential(nn.BatchNorm1d(4), network()).double()
    wrapped = nn.parallel.DistributedDataParallel(isonorm.exact(model))
    actual = gradients(wrapped, lambda model: model(batch(shards[rank])).unpad())
    joined = torch.cat([x for lengths in shards for x in clips(lengths)], 1)[None]
    expected = gradients(twin, lambda m: [m[1](x) for x in m[0](joined).split([9, 4, 6, 6], 2)])
    assert_gradients_close([grad * size for grad in actual], expected, 1e-9)

    torch.manual_seed(0)
    mlp = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)).double()
    stock, plan = (
        copy.deepcopy(mlp),
        {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()},
    )
    parallel.parallelize_module(mlp, init_device_mesh("cpu", (size,)), plan)
    with pytest.raises(PaddingError, match="would drop the lengths"):
        mlp(batch().mT)
    assert_each_alone(isonorm.exact(mlp)(batch().mT), lambda x: stock(x.mT))
