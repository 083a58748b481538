"""The layers and a head on the device: where their lengths come from, and when they wait."""

import copy

import pytest
import torch
from torch.testing import assert_close

import isonorm

from ..support.heads import HEADS, each_kind, plain_loss
from ..support.layers import KINDS, each_layer, step, training_step

LENGTHS = [7, 3, 5]


@each_layer(KINDS)
def test_float64_runs_on_the_reference(spec, device):
    (x, mask), layer = spec.inputs(torch.float64), spec.build(dtype=torch.float64)
    with isonorm.use_backend("reference"):
        wanted = layer(x, mask)
    assert_close(layer.to(device)(x.to(device), mask.to(device)).cpu(), wanted)


@each_layer(KINDS)
def test_a_step_never_waits(spec, device, waits_in):
    layer, x = spec.build().to(device), spec.inputs()[0].to(device).requires_grad_()
    lengths = torch.tensor(LENGTHS, device=device)
    training_step(layer, x, lengths)
    assert waits_in(lambda: training_step(layer, x, lengths)) == []


PADDINGS = {
    "a list of lengths": lambda device: {"lengths": LENGTHS},
    "lengths on the host": lambda device: {"lengths": torch.tensor(LENGTHS)},
    "lengths on the device": lambda device: {"lengths": torch.tensor(LENGTHS, device=device)},
    "an integer mask": lambda device: {
        "mask": isonorm.lengths_to_mask(LENGTHS, 7).long().to(device)
    },
    "a list of offsets": lambda device: {"offsets": [0, 1, 3]},
}


def check_padding(name, device):
    layer, x, padding = isonorm.GroupNorm(2, 4), torch.randn(3, 4, 7), PADDINGS[name](device)
    x = x[..., 0] if "offsets" in padding else x
    with isonorm.use_backend("reference"):
        wanted = layer(x, **PADDINGS[name]("cpu"))
    layer, x = layer.to(device), x.to(device)
    assert_close(layer(x, **padding).cpu(), wanted)
    return lambda: layer(x, **padding)


@pytest.mark.parametrize("name", PADDINGS)
def test_no_form_of_the_padding_waits(name, device, waits_in):
    assert waits_in(check_padding(name, device)) == []


@pytest.mark.parametrize("name", PADDINGS)
def test_each_form_of_the_padding_on_mps(name, mps):
    check_padding(name, mps)


def test_on_mps_a_bad_mask_raises(mps):
    with pytest.raises(ValueError, match=r"only 1 .* got 2"):
        isonorm.GroupNorm(1, 1).to(mps)(torch.ones(1, 1, 2).to(mps), torch.tensor([[1, 2]]).to(mps))


def test_checkpointing_recomputes_on_the_chosen_backend(device):
    layer, (x, mask) = KINDS[2].build().to(device), (t.to(device) for t in KINDS[2].inputs())

    def checkpointed(*inputs):
        return torch.utils.checkpoint.checkpoint(layer, *inputs, use_reentrant=False)

    with isonorm.use_backend("reference"):
        assert_close(step(layer, x, mask, call=checkpointed), step(layer, x, mask), rtol=0, atol=0)


def check_head(kind, device):
    head, x, target = HEADS[kind](16, 300), torch.randn(6, 16), torch.randint(300, (6,))
    wide = copy.deepcopy(head).double()
    leaves = [x.double().requires_grad_(), *wide.parameters()]
    wanted = plain_loss(wide, dict(wide.named_parameters()), leaves[0], target)
    x, target = x.to(device).requires_grad_(), target.to(device)
    found = head.to(device)(x, target)
    grads = torch.autograd.grad(found, [x, *head.parameters()])
    for ours, exact in zip(
        [found, *grads], [wanted, *torch.autograd.grad(wanted, leaves)], strict=True
    ):
        assert_close(ours.cpu().double(), exact, rtol=0, atol=1e-5 * exact.abs().max().item())
    return lambda: head(x, target).backward()


@each_kind
def test_a_head_is_right_and_waits_once_in_a_step(kind, device, waits_in):
    assert len(waits_in(check_head(kind, device))) == 1


@each_kind
def test_a_head_on_mps(kind, mps):
    check_head(kind, mps)
