"""What `exact` leaves as it was: state around a split, hooks and copies."""

import copy
import inspect
import io
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import isonorm
from isonorm import PaddingError

from .models import Call, clips
from .oracle import assert_close, assert_matches_unpadded, poisoned
from .splits import assert_each_alone, batch, count, network

pytestmark = pytest.mark.filterwarnings("ignore:.*runs sample by sample")


class Slotted:
    __slots__ = ("calls",)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.log, self.inner = 0, [], SimpleNamespace(calls={"n": 0})
        self.array, self.slotted = np.zeros(1), Slotted()
        self.slotted.calls = 0
        self.register_buffer("steps", torch.zeros(()))
        self.register_buffer("replaced", torch.zeros(()))
        self.register_buffer("by_data", torch.zeros(()))

    def state(self):
        numbers = (
            self.calls,
            len(self.log),
            self.inner.calls["n"],
            self.array[0],
            self.slotted.calls,
        )
        return [*numbers, self.steps.item(), self.replaced.item(), self.by_data.item()]

    def forward(self, x):
        self.calls += 1
        self.log.append("called")
        self.inner.calls["n"] += 1
        self.array += 1
        self.slotted.calls += 1
        self.steps += 1
        self.replaced = self.replaced + 1
        self.by_data.data = self.by_data.data + 1
        return x * sum(self.state()) * count(x)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_each_sample_starts_from_the_same_state_and_the_state_ends_as_after_one_call(mode):
    model = isonorm.exact(nn.Sequential(Counting(), Counting()))
    for calls in 1, 2:
        with mode():
            output = model(batch())
        assert_each_alone(output, lambda x, calls=calls: x * (8 * calls * count(x)) ** 2)
        assert model[0].state() == model[1].state() == [calls] * 8


def test_later_batches_do_not_try_again():
    seen = []
    model = isonorm.exact(nn.Sequential(Call(lambda x: seen.append(len(x)) or x / count(x))))
    model(batch())
    model(batch((5, 7)))
    assert seen == [3, *[1] * 5]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_input_is_written_once(mode):
    inner = Call(lambda x: x.add_(1) * count(x))
    for model in inner, Call(lambda x: inner(x.mul_(1)) + x * 0, inner):
        with mode():
            x = batch()
            output = isonorm.exact(model)(x)
        assert_each_alone(output, lambda x: (x + 1) * count(x))
        assert_each_alone(x, lambda x: x + 1)
        isonorm.revert(model)


def test_a_plain_tensor_that_is_passed_as_the_last_keyword_is_written_once():
    steps = torch.zeros(())
    model = Call(lambda x: torch.clamp_(min=steps + 1, input=steps) * x * count(x))
    model.register_buffer("steps", steps)
    assert_each_alone(isonorm.exact(model)(batch()), lambda x: x * count(x))
    assert steps == 1


def test_a_write_to_an_activation_reaches_the_caller_and_the_gradient():
    inner = Call(lambda x: x.mul_(2).sum(-1, True) / count(x))
    model = isonorm.exact(Call(lambda x: (y := x + 1, inner(y) + y)[1], inner))
    assert_matches_unpadded(model, clips(), (1,), [])


def test_a_view_that_a_split_module_returns_is_still_a_view():
    inner = Call(lambda x: x[..., : count(x) - 1])
    model = isonorm.exact(Call(lambda x: (y := x + 1, inner(y).zero_())[0], inner))
    assert_matches_unpadded(model, clips(), (1,), [])


def test_a_write_that_cannot_be_undone_raises():
    x = poisoned(clips(), (1,))[1] * 2
    with pytest.raises(PaddingError, match="cannot be undone"):
        isonorm.exact(Call(lambda x: x.mul_(2) * count(x)))(x)
    with pytest.raises(IndexError):
        isonorm.exact(Call(lambda x: x.mul_(2)[:, 4]))(x)


@pytest.mark.parametrize(
    "update",
    [
        lambda self, x: self.total.add_(x.sum()),
        lambda self, x: self.total.add_(x.shape[-1]),
        lambda self, x: setattr(self, "total", self.total + x.mean()),
        lambda self, x: setattr(self, "offset", self.offset + x.shape[-1] + 1),
        lambda self, x: self.history.extend(range(x.shape[-1])),
    ],
)
def test_state_that_would_differ_between_the_samples_raises_and_stays(update):
    model = Call(lambda x: (update(model, x), x)[1])
    model.register_buffer("total", torch.zeros((), dtype=torch.float64))
    model.offset, model.history = 0, []
    with pytest.raises(PaddingError, match=r"leaves? (a )?different"):
        isonorm.exact(model)(batch())
    assert (model.total.item(), model.offset, model.history) == (0, 0, [])


class Positions(nn.Module):
    """A table that is cached for the last length, or that only grows, or one for each length."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.length, self.table, self.tables = kind, None, None, {}

    def forward(self, x):
        n = x.shape[-1]
        if self.kind == "each":
            return x + self.tables.setdefault(n, torch.linspace(0, 1, n)[None])
        if self.kind == "named":
            return x + self.tables.setdefault(f"length {n}", torch.linspace(0, 1, n)[None])
        if self.kind == "cast" and (self.table is None or self.table.shape[1] < n):
            self.table = torch.arange(n)[None].to(x)
        if self.kind == "last" and n != self.length:
            self.length, self.table = n, torch.linspace(0, 1, n)[None]
        if self.kind == "growing" and (self.table is None or self.table.shape[1] < n):
            self.table = torch.arange(n)[None].double()
        return x + self.table[:, :n]


@pytest.mark.parametrize("kind", ["last", "growing", "cast", "each", "named"])
def test_a_cache_of_positions_serves_later_batches_and_plain_calls(kind):
    model = isonorm.exact(Positions(kind))
    for lengths in (9, 4, 6), (6, 9), (12, 3, 9, 5), (2, 3):
        assert_each_alone(model(batch(lengths)), Positions(kind), clips(lengths))
        for x in clips(lengths):
            assert_close(model(x[None]), Positions(kind)(x[None]), 0)


@pytest.mark.parametrize("size", [lambda x: x.shape[-1], count])
def test_a_cache_and_a_recurrent_state_that_are_passed_back(size):
    def forward(x, cache):
        cache.keys = x if cache.keys is None else torch.cat([cache.keys, x], -1)
        cache.state = cache.state + x.sum(-1) / x.abs().max()
        return cache.keys * cache.state[..., None] / size(cache.keys) / cache.state.norm()

    model, cache = isonorm.exact(Call(forward)), SimpleNamespace(keys=None, state=0)
    own = [SimpleNamespace(keys=None, state=0) for _ in range(3)]
    for lengths in (9, 4, 6), (1, 5, 2):
        parts = model(batch(lengths), cache).unpad()
        for part, x, alone in zip(parts, clips(lengths), own, strict=True):
            assert_close(part, forward(x[None], alone), 1e-12)
    assert cache.keys.lengths.tolist() == [10, 9, 8]


def test_the_first_try_draws_no_random_numbers():
    def noisy(x):
        return F.dropout(x) * random.random() * np.random.rand() / count(x)

    for function in noisy, lambda x: F.dropout(x) / count(x):
        model, outputs = isonorm.exact(nn.Sequential(nn.Dropout(), Call(function))), []
        for _ in range(2):
            torch.manual_seed(0), random.seed(0), np.random.seed(0)
            outputs.append((model(batch()).unpad(), torch.rand(1), random.random()))
        torch.testing.assert_close(*outputs, rtol=0, atol=0)


def test_hooks_see_one_call_or_one_for_each_sample():
    model, seen = isonorm.exact(network()), []
    for name, module in model.named_modules():
        module.register_forward_hook(lambda _, args, y, name=name: seen.append((name, len(y) == 3)))
    for _ in range(2):
        seen.clear()
        model(batch())
        around = [(name, True) for name in ("1", "2", "")]
        assert seen == [("0", True), *[("1.conv", False)] * 3, *around]


def test_what_a_hook_keeps_is_still_right_afterwards():
    pool, kept = Call(lambda x: (x.mean(-1), x.max())), []
    pool.register_forward_hook(lambda _, args, y: kept.extend([*y, args[0]]))
    isonorm.exact(nn.Sequential(pool))(batch())
    torch.testing.assert_close(kept[0], torch.stack([x.mean(-1) for x in clips()]))
    torch.testing.assert_close(kept[1].unpad(), [x.max() for x in clips()])
    assert kept[2].lengths.tolist() == [9, 4, 6]


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_is_exact_and_has_its_own_parameters(duplicate):
    model = isonorm.exact(network())
    model(batch())
    twin = duplicate(model)
    nn.init.zeros_(model[1].conv.weight)
    assert_each_alone(twin(batch()), network())


def test_plain_calls_and_state_dicts_are_as_they_were_and_revert_leaves_nothing():
    model, x = network(), clips()[0][None]
    assert isonorm.exact(isonorm.exact(model)) is model
    model(batch())
    assert torch.equal(model(x), network()(x))
    assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(x), network()(x))
    assert torch.equal(torch.export.export(model, (x,)).module()(x), network()(x))
    assert inspect.signature(model.forward) == inspect.signature(network().forward)
    torch.testing.assert_close(model.state_dict(), network().state_dict())
    assert type(isonorm.convert(model)[2]) is isonorm.GroupNorm
    assert_each_alone(model(batch()), network())
    isonorm.revert(model)
    assert not any("forward" in vars(module) for module in model.modules())
    assert [type(module) for module in model] == [type(module) for module in network()]


@pytest.mark.filterwarnings("ignore:torch.compile runs")
def test_a_compiled_model_is_split_too():
    assert_each_alone(torch.compile(isonorm.exact(network()), backend="eager")(batch()), network())
