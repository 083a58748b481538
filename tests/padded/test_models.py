"""Whole models, unmodified, against their unpadded runs."""

import copy

import pytest
import torch
from torch import nn

import isonorm

from . import models
from .oracle import (
    assert_close,
    assert_gradients_close,
    assert_matches_unpadded,
    gradients,
    poisoned,
    rows,
)


@pytest.mark.parametrize("name", models.MODELS)
def test_eval_matches_unpadded_runs(name):
    model, samples, dims = models.build(name)
    assert_matches_unpadded(model.eval(), samples, dims, model.parameters())
    assert isonorm.check(model, samples, dims).max_error < 1e-12
    assert not isonorm.check(model, samples, dims, run=lambda m, batch: m(batch.filled())).ok


@pytest.mark.parametrize("name", models.MODELS)
def test_our_layers_are_tracked_like_torchs(name):
    model, samples, dims = models.build(name)
    ours = isonorm.convert(copy.deepcopy(model))
    batch = isonorm.pad(samples, dims)
    assert torch.allclose(ours(batch), model(batch), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", models.MODELS)
def test_training_matches_batch_norm_over_the_joined_positions(name):
    model, samples, dims = models.build(name)
    assert_trains_as_unpadded(model, samples, dims)


def assert_trains_as_unpadded(model, samples, dims, run=nn.Module.__call__):
    twin = copy.deepcopy(model)
    actual = rows(run(model, poisoned(samples, dims)[1]), len(samples))
    expected = unpadded_with_joined_batch_norm(twin, samples, run)
    for a, e in zip(actual, expected, strict=True):
        assert_close(a, e, 1e-6)
    grads = gradients(actual, list(model.parameters()))
    assert_gradients_close(grads, gradients(expected, list(twin.parameters())), 1e-6)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-6, atol=1e-9)


class Paused(Exception):
    pass


def unpadded_with_joined_batch_norm(model, samples, run):
    """Run each sample up to the next batch norm, give that their inputs joined, and repeat."""
    results = []  # for each call of a batch norm so far, its output for each sample
    replay = None

    def forward(layer):
        def replayed(x):
            if (output := next(replay, None)) is None:
                raise Paused(layer, x)
            return output.clone()

        return replayed

    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.forward = forward(layer)
    while True:
        outputs, inputs = [], []
        for n, sample in enumerate(samples):
            replay = iter([result[n] for result in results])
            try:
                outputs.append(run(model, sample[None]))
            except Paused as pause:
                layer, x = pause.args
                inputs.append(x)
        if outputs:
            return outputs
        flat = [x.reshape(x.shape[1], -1) for x in inputs]
        joined = torch.cat(flat, 1)[None]
        joined = type(layer).forward(layer, joined[..., None] if x.dim() == 4 else joined)
        parts = joined.split([part.shape[1] for part in flat], 2)
        results.append([part.reshape(x.shape) for part, x in zip(parts, inputs, strict=True)])


def test_lengths_through_strided_layers_do_not_depend_on_the_padded_size():
    model = nn.Sequential(nn.Conv1d(1, 1, 3, 2), nn.Conv1d(1, 1, 3, 2))
    batch = isonorm.pad([torch.randn(1, 20), torch.randn(1, 40)], 1)
    assert model(batch).lengths.tolist() == [model(torch.randn(1, 1, 20)).shape[-1], 9] == [4, 9]


@pytest.mark.parametrize("norm", [nn.BatchNorm1d(3), nn.InstanceNorm1d(3), nn.GroupNorm(1, 3)])
def test_trailing_zeros_change_no_norm(norm):
    frames = torch.randn(1, 3, 50) + 2
    output = norm(isonorm.as_padded(nn.functional.pad(frames, (0, 50)), [50], dim=2))
    torch.testing.assert_close(output.unpad()[0], norm(frames)[0])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_transformer_encoder_with_its_own_key_padding_mask(mode):
    model, samples, dims = models.build("transformer")
    batch = isonorm.pad(samples, dims)
    with mode():
        output = model.eval()(batch, src_key_padding_mask=~batch.mask[..., 0])
        for part, sample in zip(output.unpad(), samples, strict=True):
            assert_close(part, model(sample[None]), 1e-9)


@pytest.mark.parametrize("name", ["conformer", "unet", "lstm", "transformer"])
def test_an_empty_sample_changes_nothing(name):
    model, samples, dims = models.build(name)
    twin = copy.deepcopy(model)
    empty = samples[0][tuple(slice(0 if d in dims else None) for d in range(samples[0].dim()))]
    *actual, nothing = model(poisoned([*samples, empty], dims)[1]).unpad()
    expected = twin(isonorm.pad(samples, dims)).unpad()
    assert nothing.numel() == 0
    torch.testing.assert_close(actual, expected)
    grads = gradients(actual, list(model.parameters()))
    torch.testing.assert_close(grads, gradients(expected, list(twin.parameters())))
