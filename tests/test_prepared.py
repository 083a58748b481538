"""A call is prepared once. What was prepared must never serve a call that differs."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import isonorm
from isonorm import functional as F
from isonorm._kernels.plan import Plan
from isonorm._ops import checks

from .support.inputs import laid_out, with_gaps
from .support.layers import KINDS, each_layer, step

X = torch.randn(3, 4, 7)


@each_layer(KINDS)
def test_a_second_call_neither_checks_nor_plans(spec, monkeypatch):
    inputs = spec.inputs()
    first, second = spec.build(), spec.build()
    wanted = step(first, *inputs)
    monkeypatch.setattr(Plan, "__init__", None)
    monkeypatch.setattr(checks, "_FLOATING", ())  # every input would be refused
    assert_close(step(second, *inputs), wanted, rtol=0, atol=0)


@each_layer(KINDS)
def test_calls_of_one_shape_take_turns(spec):
    x, mask = spec.inputs()
    calls = [
        (x, mask),
        (laid_out(x, "last"), mask),
        (with_gaps(x), mask),
        (torch._neg_view(x), mask),
        (x.bfloat16(), mask),
        (x, mask[:1]),
        (x, mask.long()),
        (x, with_gaps(mask.float())),
        (x, None),
    ]
    for inputs in 2 * calls:
        got = step(spec.build(), *inputs)
        with isonorm.use_backend("reference"):
            wanted = step(spec.build(), *inputs)
        tolerance = 1e-5 if inputs[0].dtype == torch.float32 else 3e-2
        assert_close(got, wanted, rtol=tolerance, atol=tolerance)


@each_layer(KINDS)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_mode_or_a_transform_after_a_plain_call(spec):
    layer, x = spec.build().eval(), spec.inputs()[0]
    y = layer(x)
    with torch.no_grad():
        assert not layer(x).requires_grad
    assert layer(x.requires_grad_()).requires_grad
    with torch.autograd.forward_ad.dual_level():
        dual = layer(torch.autograd.forward_ad.make_dual(x.detach(), x.detach().cos()))
        tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
    assert_close(tangent, torch.func.jvp(layer, (x.detach(),), (x.detach().cos(),))[1])
    x = x.detach()
    for record in (
        make_fx(layer),
        make_fx(layer, pre_dispatch=True),
        partial(torch.jit.trace, layer),
    ):
        assert_close(layer(x), y)
        assert_close(record(x)(x.cos()), layer(x.cos()))


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ({"lengths": [7, 2, 3]}, {"lengths": [8, 2, 3]}, "got 8"),
        ({"lengths": [7, 2, 3]}, {"lengths": [7, 2]}, "per sample"),
        ({"lengths": torch.tensor([7, 2, 3])}, {"lengths": torch.tensor([7, -2, 3])}, "got -2"),
        ({"mask": torch.ones(3, 7)}, {"mask": torch.full((3, 7), 0.5)}, "got 0.5"),
        ({"num_groups": 2}, {"num_groups": 2.0}, "integer"),
        ({"weight": torch.ones(4)}, {"weight": torch.ones(3)}, "per channel"),
    ],
)
def test_bad_input_after_good(good, bad, message):
    for _ in range(2):
        F.group_norm(X, **{"num_groups": 2} | good)
    with pytest.raises((ValueError, TypeError), match=message):
        F.group_norm(X, **{"num_groups": 2} | bad)


def test_a_setting_in_a_tensor_is_read_every_time():
    eps = torch.tensor(1.0)
    for _ in range(3):
        assert_close(
            F.layer_norm(X, [7], eps=eps.mul_(2)), torch.layer_norm(X, [7], eps=float(eps))
        )


@pytest.mark.parametrize("samples", [3, 300])
def test_lengths_may_be_overwritten_before_backward(samples):
    x, lengths = torch.randn(samples, 4, 7, requires_grad=True), torch.randint(8, (samples,))
    (wanted,) = torch.autograd.grad(F.group_norm(x, 2, lengths=lengths), x, x.cos())
    y = F.group_norm(x, 2, lengths=lengths)
    lengths.zero_()
    assert torch.equal(torch.autograd.grad(y, x, x.cos())[0], wanted)


class Doubled(isonorm.LayerNorm):
    def reset_parameters(self):
        for parameter in self.parameters():  # `self.weight` is only a copy
            nn.init.normal_(parameter)

    def __getattr__(self, name):
        found = super().__getattr__(name)
        return found * 2 if name == "weight" else found


@pytest.mark.parametrize(
    "build",
    [
        lambda: Doubled(7),
        lambda: parametrizations.weight_norm(isonorm.LayerNorm(7)),
        lambda: prune.random_unstructured(isonorm.LayerNorm(7), "weight", 0.5),
    ],
    ids=["subclass", "parametrized", "pruned"],
)
def test_a_weight_that_is_computed(build):
    layer = build()
    assert_close(layer(X), nn.functional.layer_norm(X, [7], layer.weight, layer.bias))


def test_a_setting_that_holds_a_tensor_is_read_in_every_call():
    x, dim = torch.randn(2, 3, 4), torch.tensor(1)
    F.normalize(x, dim=(dim,))
    dim.fill_(2)
    assert torch.equal(F.normalize(x, dim=(dim,)), F.normalize(x, dim=2))


def test_an_attribute_of_the_instance_hides_a_parameter_as_in_torch():
    layer, x = isonorm.LayerNorm(4), torch.randn(2, 4)
    wanted = 2 * layer(x)
    layer.__dict__["weight"] = torch.full((4,), 2.0)
    assert torch.equal(layer(x), wanted)


def test_lengths_that_a_fake_mode_has_seen_stay_real():
    x, lengths = torch.randn(2, 4, 11), [11, 7]
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        F.group_norm(x, 2, lengths=lengths)
    y = F.group_norm(x, 2, lengths=lengths)
    assert_close(y[1:, :, :7], nn.functional.group_norm(x[1:, :, :7], 2))


def test_lengths_that_change_in_place_are_read_again():
    lengths = torch.tensor([7, 7, 7])
    for length in 7, 5, 3:
        lengths.data[1] = length
        assert F.group_norm(X, 2, lengths=lengths)[1, 0].count_nonzero() == length
    lengths.data[1] = 8
    with pytest.raises(ValueError, match="got 8"):
        F.group_norm(X, 2, lengths=lengths)
