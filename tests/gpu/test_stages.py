"""The stages that synced norms, sharded losses and heads are made of, and those users of them."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import isonorm
from isonorm._core.spec import CHANNEL, Operands, Spec
from isonorm._ops import stages
from isonorm._ops.routing import Route
from isonorm.distributed import sharded_cross_entropy, sharded_log_softmax

from ..support.heads import HEADS, each_kind, plain_loss
from ..support.inputs import each_layout, laid_out, make_mask
from ..support.layers import KINDS, each_layer, step
from ..support.ranks import assert_near, leaf

pytestmark = pytest.mark.usefixtures("kernels")


def on_both(stage, *arguments):
    """The reference's result, once the kernels' is found to equal it."""
    wanted = stage(None, *arguments)
    assert_close(stage(Route("triton", False), *arguments), wanted, rtol=2e-6, atol=4e-6)
    return wanted


@each_layout
@pytest.mark.parametrize("groups", [None, 2, 6])
@pytest.mark.parametrize("kind", ["none", "right", "elements"])
def test_channel_stages(layout, groups, kind):
    x, grad = laid_out(torch.randn(3, 6, 21) + 2, layout), torch.randn(3, 6, 21)
    mask, (weight, bias) = make_mask(kind, x.shape), torch.rand(2, 6)
    statistics = on_both(stages.moments, Operands(x, mask), Spec(CHANNEL, groups=groups, eps=1e-2))
    operands = Operands(x, mask, weight=weight, statistics=statistics)
    on_both(stages.apply, operands._replace(bias=bias))
    projections = on_both(stages.grad_sums, operands._replace(grad=grad)).table
    on_both(stages.grad_apply, operands._replace(grad=grad, projections=projections))


@pytest.mark.parametrize("shape", [(2, 9001), (2, 5, 3, 4), (1, 300, 20)], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_softmax_stages(shape, masked):
    (x, grad), weight = torch.randn(2, *shape), torch.rand(shape[1])
    mask = None
    if masked:
        mask = torch.rand(shape) < 0.7
        mask[0, :8500] = False
    on_both(stages.reduce, x, mask, 1, None, False)
    on_both(stages.reduce, x, mask, 1, None, True)
    peak, mass, _ = on_both(stages.reduce, x, mask, 1, weight, True)
    peak, mass = peak.nan_to_num(neginf=0.0), mass.clamp_min(1)
    on_both(stages.subtract, x, mask, 1, peak, mass.log())
    on_both(stages.distribute, Operands(x, mask, grad=grad), 1, peak, 1 / mass)
    on_both(
        stages.distribute,
        Operands(x, mask, weight=weight),
        1,
        peak,
        1 / mass,
        torch.rand_like(mass),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sharded_losses(dtype):
    x, target = (torch.randn(6, 37) * 3).to(dtype), torch.tensor([0, -100, 36, 5, 5, 9])
    ours, theirs, weight = leaf(x), leaf(x, torch.float64), torch.rand(37)
    loss = sharded_cross_entropy(ours, target, weight=weight, label_smoothing=0.1)
    wanted = nn.functional.cross_entropy(theirs, target, weight.double(), label_smoothing=0.1)
    (loss + wanted).backward()
    assert_near(loss, wanted, dtype)
    assert_near(ours.grad, theirs.grad, dtype)
    assert_near(sharded_log_softmax(x), theirs.log_softmax(1), dtype)


@each_kind
def test_heads(kind):
    head, x, target = HEADS[kind](8, 41), leaf(torch.randn(9, 8)), torch.randint(41, (9,))
    parameters = {name: leaf(p, torch.float64) for name, p in head.full_state_dict().items()}
    loss, wanted = head(x, target), plain_loss(head, parameters, x.detach().double(), target)
    (loss + wanted).backward()
    assert_near(loss, wanted, torch.float32)
    assert_close(head.weight.grad, parameters["weight"].grad.float(), rtol=1e-4, atol=1e-5)


def test_padded_tensor():
    model = nn.Sequential(nn.Conv1d(3, 8, 1), nn.GroupNorm(2, 8), nn.Softmax(2))
    clips = [torch.randn(3, 20), torch.randn(3, 7)]
    with torch.backends.cudnn.flags(enabled=False):  # its convolutions may round to TF32
        wanted = [copy.deepcopy(model)(clip[None])[0] for clip in clips]
        assert_close(model(isonorm.pad(clips, dim=1)).unpad(), wanted)


@each_layer(KINDS)
@pytest.mark.slow
def test_compile_runs_the_same_kernels(spec):
    torch.compiler.reset()
    layer, inputs = spec.build(), spec.inputs()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    got, wanted = step(layer, *inputs, call=compiled), step(spec.build(), *inputs)
    assert_close(got[:2], wanted[:2], rtol=0, atol=0)
    assert_close(got[2], wanted[2])
