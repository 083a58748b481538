"""`check` finds the first leak, raises no false alarm, and leaves no trace."""

import collections
import copy
import pickle
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import isonorm
from isonorm import PaddingError


class Call(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *args):
        return self.function(*args, *self.layers)


@pytest.fixture
def clips():
    return [torch.randn(2, n) + 1 for n in (30, 12, 21)]


def stock(model, batch):
    return model(batch.filled())


def test_the_first_leak_is_named_and_measured(clips):
    model = nn.Sequential(
        nn.Conv1d(2, 2, 1),
        nn.Sequential(nn.ReLU(True), nn.Conv1d(2, 2, 3, padding=1)),
        nn.GroupNorm(1, 2),
    )
    nn.init.ones_(model[0].bias)
    good, bad = isonorm.check(model, clips, 1), isonorm.check(model, clips, 1, run=stock)
    assert (good.ok, bool(good), good.first_leak) == (True, True, None)
    assert good.max_error < 1e-5
    assert (bad.ok, bool(bad), bad.first_leak) == (False, False, "1.1")
    alone = model(clips[1][None])[0]
    difference = model(isonorm.pad(clips, 1).filled())[1, :, :12] - alone
    assert bad.max_error >= 0.999 * difference.abs().max() / alone.abs().max() > 0.01
    assert str(good).startswith("No leak")
    lines = str(bad).splitlines()
    assert lines[0].startswith("Padding leaks first in 1.1")
    assert next(line.split()[:2] for line in lines if "leak," in line) == ["1.1", "Conv1d"]
    assert isonorm.check(model, clips, 1, run=stock, rtol=100).ok


@pytest.mark.parametrize(
    "arithmetic",
    [
        lambda x: x / x.shape[-1],
        lambda x: x.sum(-1, keepdim=True) / x.size(-1),
        lambda x: x[..., x.shape[-1] // 4 :],
        lambda x: x + torch.linspace(0, 1, x.shape[-1]),
        lambda x: x if x.shape[-1] > 20 else -x,
    ],
)
def test_arithmetic_on_the_shape_is_caught_and_blamed_on_the_code_that_does_it(arithmetic, clips):
    leaf = nn.Sequential(nn.Tanh(), Call(arithmetic), nn.Tanh())
    assert isonorm.check(leaf, clips, 1, run=stock).first_leak == "1"
    parent = Call(lambda x, layer: layer(arithmetic(x)), nn.Tanh())
    assert isonorm.check(nn.Sequential(nn.Tanh(), parent), clips, 1, run=stock).first_leak == "1"
    report = isonorm.check(parent, clips, 1, run=stock)
    assert (report.ok, report.first_leak) == (False, "")
    assert isonorm.check(isonorm.exact(parent), clips, 1).ok


@pytest.mark.parametrize("masks_the_convolution", [True, False])
def test_auditing_masks_of_ones_own(masks_the_convolution, clips):
    def forward(x, mask, first, norm, last):
        x = norm(first(x), mask) + 1
        x = last(x * mask if masks_the_convolution else x).permute(2, 0, 1)
        return {"frames": x, "lengths": mask.sum((1, 2)), "name": "anything"}

    model = Call(
        forward, nn.Conv1d(2, 3, 1), isonorm.GroupNorm(1, 3), nn.Conv1d(3, 3, 3, padding=1)
    )
    report = isonorm.check(model, clips, 1, run=lambda m, batch: m(batch.filled(), batch.mask))
    assert report.first_leak == (None if masks_the_convolution else "layers.2")


def test_packed_sequences_are_compared(clips):
    def packed(model, batch):
        return model(nn.utils.rnn.pack_padded_sequence(batch.filled(), batch.lengths, True, False))

    model, clips = nn.LSTM(2, 3, bidirectional=True, batch_first=True), [clip.T for clip in clips]
    assert isonorm.check(model, clips, run=packed).ok
    assert not isonorm.check(model, clips, run=stock).ok


@pytest.mark.parametrize("leaks", [True, False])
def test_what_run_does_after_the_model_is_compared_too(leaks, clips):
    def pooled(model, batch):
        return model(batch).filled().mean(-1) if leaks else model(batch).mean(-1)

    def unpadded(model, batch):
        return (model(batch) * (batch.filled().shape[-1] if leaks else 1)).unpad()

    for run in pooled, unpadded:
        assert isonorm.check(nn.Tanh(), clips, 1, run=run).ok != leaks


def test_nan_is_a_leak(clips):
    report = isonorm.check(
        nn.AvgPool1d(3, 1, 1), clips, 1, run=lambda m, batch: m(batch.filled(torch.nan))
    )
    assert (report.ok, report.max_error) == (False, float("inf"))


def test_the_tolerance_follows_the_dtype(clips):
    model = Call(lambda x: x * (1 + 1e-6 * x.shape[-1]))
    assert isonorm.check(model, clips, 1, run=stock).ok
    assert not isonorm.check(model, [clip.double() for clip in clips], 1, run=stock).ok


class Stateful(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.norm, self.frozen, self.dropout = (
            nn.BatchNorm1d(2),
            nn.BatchNorm1d(2).eval(),
            nn.Dropout(),
        )
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("cache", torch.zeros(1))
        self.seen, self.then = [], then

    def forward(self, x):
        self.calls += 1
        self.cache, self.size = torch.rand(x.shape[-1]), x.shape[-1]
        self.seen.append(x.shape)
        return self.then(self.dropout(self.frozen(self.norm(x.mul_(2)))))


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was(fails, clips):
    model = Stateful(torch.flipud if fails else torch.tanh)
    before = copy.deepcopy((model.state_dict(), clips, torch.get_rng_state()))
    if fails:
        with pytest.raises(PaddingError, match="raised in the model itself"):
            isonorm.check(model, clips, 1)
    else:
        assert isonorm.check(model, clips, 1).ok
    torch.testing.assert_close(
        (model.state_dict(), clips, torch.get_rng_state()), before, rtol=0, atol=0
    )
    assert [module.training for module in model.modules()] == [True, True, False, True]
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert (model.seen, hasattr(model, "size")) == ([], False)


def test_state_outside_the_buffers_is_put_back_too(clips):
    def forward(x):
        model.steps += 1
        model.recent.append(random.random())
        model.cache["keys"].append(np.random.rand())
        model.options.calls += 1
        return x

    model = Call(forward)
    model.steps, model.recent = torch.zeros(()), collections.deque()
    model.cache, model.options = {"keys": []}, types.SimpleNamespace(calls=0)
    model.register_buffer("unset", torch.full((1,), torch.nan).expand(2))
    python_state, numpy_state = random.getstate(), np.random.get_state()
    assert isonorm.check(model, clips, 1).ok
    assert not any([model.steps, model.recent, model.cache["keys"], model.options.calls])
    assert random.getstate() == python_state
    np.testing.assert_equal(np.random.get_state(), numpy_state)


OUTPUT_FORMS = {
    "squeezed": lambda y: y.squeeze(),
    "squeezed to a number": lambda y: y[:, :1].squeeze(),
    "flattened": lambda y: y.reshape(-1, 1),
    "interleaved": lambda y: torch.cat(list(y.T)),
    "array": lambda y: y.numpy(),
    "lists": lambda y: y.tolist(),
    "distribution": lambda y: torch.distributions.Normal(y, 1.0),
    "a dict per sample": lambda y: [{"boxes": row * 0, "scores": row} for row in y],
    "a list among others": lambda y: (y * 0, list(y)),
    "large integers": lambda y: (y * 10).long() + 100_000,
}


@pytest.mark.parametrize("form", OUTPUT_FORMS)
@pytest.mark.parametrize("leaks", [True, False])
def test_a_leak_after_the_last_module_is_found_in_any_form_of_output(form, leaks, clips):
    def forward(x, layer):
        size = x.mask.shape[-1] if leaks and isinstance(x, isonorm.PaddedTensor) else x.shape[-1]
        return OUTPUT_FORMS[form](layer(x).sum(-1) / size)

    assert isonorm.check(Call(forward, nn.Sigmoid()), clips, 1).ok != leaks


def test_an_output_that_cannot_be_compared_is_not_passed_in_silence(clips):
    with pytest.warns(UserWarning, match="only the submodules"):
        isonorm.check(
            Call(lambda x, layer: nn.functional.mse_loss(layer(x), x), nn.Tanh()), clips, 1
        )


def test_a_report_pickled_by_the_first_release_still_prints(clips):
    report = isonorm.check(nn.Tanh(), clips, 1)
    old = copy.copy(report)
    del vars(old)["per_sample"], vars(old)["_operations"]
    loaded = pickle.loads(pickle.dumps(old))
    assert loaded == report
    assert repr(loaded) == repr(report)


def test_bad_input(clips):
    with pytest.raises(TypeError, match=r"nn\.Module"):
        isonorm.check(torch.tanh, clips, 1)
    with pytest.raises(ValueError, match="different sizes"):
        isonorm.check(nn.Tanh(), clips[:1] * 2, 1)
    with pytest.raises(ValueError, match="rtol"):
        isonorm.check(nn.Tanh(), clips, 1, rtol=-1)
    with pytest.raises(ValueError, match="lazy"):
        isonorm.check(nn.LazyConv1d(2, 1), clips, 1)
    with pytest.raises(ValueError, match="no output"):
        isonorm.check(Call(lambda x: nn.functional.mse_loss(x, -x)), clips, 1)
