"""Conversions that a user registers, in convert, survey and revert."""

import warnings

import pytest
import torch
from torch import nn

import isonorm

from .support.foreign import (
    WIDTH,
    Written,
    llama,
    without_compiling,  # noqa: F401
)


@pytest.fixture
def custom():
    """A new class, whose conversion shares its tensors and declines if it has no `eps`."""

    class Custom(Written):
        pass

    @isonorm.register_conversion(Custom)
    def _(layer):
        new = nn.BatchNorm1d(WIDTH)
        new.weight, new.running_mean, new.noise = layer.weight, layer.mean, torch.rand(1)
        layer.was_offered = True
        return new if layer.eps else None

    return Custom


def test_a_registered_conversion_and_its_undoing(custom):
    shared, declined, subclass = custom(llama), custom(llama), type("Sub", (custom,), {})(llama)
    declined.eps, calls = 0, []
    shared.register_forward_hook(lambda *_: calls.append(1))
    model = nn.Sequential(shared, nn.Sequential(shared), declined, subclass).eval()

    random_state, report = torch.get_rng_state(), isonorm.survey(model)
    assert (list(report.converted), list(report.left)) == (["0", "3"], ["2"])
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not hasattr(shared, "was_offered")

    isonorm.convert(isonorm.convert(model), sync=True)
    assert model[0] is model[1][0]
    assert (type(model[0]), model[0].training) == (isonorm.SyncBatchNorm, False)
    assert type(model[2]) is custom
    assert model[0].state_dict().keys() == nn.BatchNorm1d(WIDTH).state_dict().keys()
    model(torch.randn(3, WIDTH))
    assert len(calls) == 2

    isonorm.revert(model.double().train())
    assert model[0] is model[1][0] is shared
    assert (shared.training, shared.mean.dtype) == (True, torch.float64)


def test_a_registered_conversion_never_takes_the_root(custom):
    with pytest.warns(UserWarning, match="the module itself"):
        assert type(isonorm.convert(custom(llama))) is custom


def test_bad_arguments_are_refused_before_anything_changes(custom):
    with pytest.raises(TypeError, match=r"subclass of torch\.nn\.Module: got <function"):
        isonorm.register_conversion(llama)
    with pytest.raises(TypeError, match="got list"):
        isonorm.survey([])
    broken = type("Broken", (nn.Identity,), {})
    isonorm.register_conversion(broken)(lambda layer: "rms_norm")
    model = nn.Sequential(nn.LayerNorm(4), custom(llama), broken())
    with warnings.catch_warnings(), pytest.raises(TypeError, match=r"Broken must return.*got str"):
        isonorm.convert(model)
    assert list(map(type, model)) == [nn.LayerNorm, custom, broken]
