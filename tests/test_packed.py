"""Samples that lie end to end get what each gets alone."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import isonorm
from isonorm import functional as ours

from .support.inputs import threads
from .support.norms import BY_NAME, CHANNEL_NORMS, SOFTMAXES, each
from .support.oracle import check
from .support.packing import mask_for, offsets_for, packed, packing
from .support.steps import CALLS, check_steps, operands_for

LENGTHS = [0, 5, 1, 0, 0, 37, 2, 0]


def check_packed(norm, lengths, channels, mean=0.0, dtype=torch.float32, spare=3):
    mask = mask_for(lengths)
    x = (torch.randn(len(lengths), channels, mask.shape[-1], dtype=torch.float64) + mean).to(dtype)
    check(packed(norm, lengths, spare), x, mask)


@each(CHANNEL_NORMS + SOFTMAXES)
@pytest.mark.parametrize(("channels", "mean", "spare"), [(2, 0.0, 0), (22, 1e4, 3), (64, 1.0, 70)])
@pytest.mark.sampled
def test_each_sample_gets_its_own_result(backend, norm, channels, mean, spare):
    check_packed(norm, LENGTHS, channels, mean, spare=spare)


@pytest.mark.slow
@each([BY_NAME["group"], BY_NAME["softmax"]])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_other_dtypes(backend, norm, dtype):
    check_packed(norm, LENGTHS, 6, 3.0, dtype)


@pytest.mark.large
@each(CHANNEL_NORMS[1:] + SOFTMAXES)
@pytest.mark.parametrize("count", [1, 3])
def test_long_samples_among_short_ones(kernels, norm, count):
    with threads(count):
        check_packed(norm, [3, 9000, 0, 1, 4097, 2048, 2, 2047], 64, 100.0)


@pytest.mark.parametrize("lengths", [[0], [0, 0], [1]])
@each(CHANNEL_NORMS + SOFTMAXES)
@pytest.mark.parametrize("spare", [0, 2])
@pytest.mark.sampled
def test_next_to_nothing(backend, norm, lengths, spare):
    check_packed(norm, lengths, 2, spare=spare)


def test_no_samples(backend):
    x = torch.randn(3, 4, requires_grad=True)
    y = ours.group_norm(x, 2, offsets=[0]) + ours.softmax(x, 0, offsets=[0])
    assert not y.any()
    assert not torch.autograd.grad(y.sum(), x)[0].any()


@pytest.mark.compiles
@pytest.mark.parametrize("name", ["batch", "eval-batch", "instance", "group"])
@pytest.mark.parametrize("extent", ["sample", "shared"])
@pytest.mark.sampled
def test_fused_steps(backend, name, extent):
    steps = {"residual": "whole", "scale": extent, "shift": extent, "gate": "whole"}
    lengths = [0, 5, 37, 0, 9]
    operands, call = operands_for(name, torch.randn(5, 6, 37), steps), packing(CALLS[name], lengths)
    check_steps(
        name, operands, mask_for(lengths), call=call, activation="silu", return_residual=True
    )


@pytest.mark.parametrize(("shape", "dim"), [((45,), 0), ((3, 45), -1), ((2, 45, 3), 1)])
def test_softmax_along_any_dimension(backend, shape, dim):
    x = torch.randn(shape, requires_grad=True)
    y = isonorm.Softmax(dim)(x, offsets=offsets_for(LENGTHS))
    wanted = torch.cat([sample.softmax(dim) for sample in x.split(LENGTHS, dim)], dim)
    assert_close(y, wanted)
    assert_close(*(torch.autograd.grad(t.square().sum(), x) for t in (y, wanted)))


def test_a_sample_of_minus_infinity_or_nan_stays_alone(backend):
    x = torch.tensor([-torch.inf, -torch.inf, 0.0, 0.0, torch.nan, 1.0])
    wanted = torch.tensor([0.0, 0.0, 0.5, 0.5, torch.nan, torch.nan])
    assert_close(ours.softmax(x, 0, offsets=[0, 2, 4, 6]), wanted, equal_nan=True)


@pytest.mark.parametrize("kind", ["BatchNorm1d", "InstanceNorm1d"])
def test_running_statistics_are_those_of_the_padded_batch(backend, kind):
    layers = [getattr(isonorm, kind)(4, track_running_stats=True) for _ in range(2)]
    x = torch.randn(len(LENGTHS), 4, 37) + 2
    for training in True, False:
        with isonorm.use_backend("reference"):
            wanted = layers[0].train(training)(x, lengths=LENGTHS)
        assert_close(packing(layers[1].train(training), LENGTHS)(x), wanted)
    assert_close(*(layer.state_dict() for layer in layers))


def test_the_caller_may_overwrite_its_offsets(backend):
    x, offsets = torch.randn(45, 4, requires_grad=True), offsets_for(LENGTHS)
    y, again = (ours.group_norm(x, 2, offsets=t).sin().sum() for t in (offsets, offsets.clone()))
    offsets.fill_(10**9)
    assert_close(torch.autograd.grad(y, x), torch.autograd.grad(again, x))


def jagged_and_samples(*sizes):
    samples = [torch.randn(length, *sizes, requires_grad=True) for length in (5, 2, 9)]
    return torch.nested.as_nested_tensor(samples, layout=torch.jagged), samples


@pytest.mark.parametrize(
    ("call", "alone"),
    [
        (
            lambda x: isonorm.GroupNorm(2, 4)(x.transpose(1, 2)).transpose(1, 2),
            lambda x: F.group_norm(x.T[None], 2)[0].T,
        ),
        (lambda x: ours.softmax(x, 1), lambda x: x.softmax(0)),
        (lambda x: ours.log_softmax(x, -1), lambda x: x.log_softmax(-1)),
        (isonorm.LayerNorm(4), nn.LayerNorm(4)),
        (isonorm.RMSNorm(4), nn.RMSNorm(4)),
        (lambda x: ours.normalize(x, dim=-1), lambda x: F.normalize(x, dim=-1)),
    ],
    ids=["group", "softmax", "log-softmax-of-features", "layer", "rms", "l2"],
)
@pytest.mark.sampled
def test_jagged_tensors(backend, call, alone):
    x, samples = jagged_and_samples(4)
    if isinstance(call, nn.Module):
        call, alone = call.to(x.device), alone.to(x.device)
    y, wanted = call(x), torch.cat([alone(sample) for sample in samples])
    assert y.shape == x.shape
    assert_close(y.values(), wanted)
    assert_close(*(torch.autograd.grad(t.sin().sum(), samples) for t in (y.values(), wanted)))


@pytest.mark.compiles
@pytest.mark.parametrize("is_channel", [False, True])
def test_jagged_tensors_with_fused_steps(backend, is_channel):
    (x, samples), scale = jagged_and_samples(4), torch.randn(3, 1, 4)
    if is_channel:
        steps = {"residual": x.cos().transpose(1, 2), "scale": scale.mT, "return_residual": True}
        y, h = (t.transpose(1, 2) for t in ours.instance_norm(x.transpose(1, 2), **steps))
    else:
        y, h = ours.layer_norm(x, (4,), residual=x.cos(), scale=scale, return_residual=True)
    for index, sample in enumerate(samples):
        stream = sample + sample.cos()
        wanted = F.instance_norm(stream.T[None])[0].T if is_channel else F.layer_norm(stream, (4,))
        assert_close((y[index], h[index]), (wanted * scale[index], stream))


@pytest.mark.parametrize("name", ["group", "softmax"])
def test_a_samples_bits_depend_on_neither_its_batch_nor_the_threads(name):
    def call(x, offsets):
        return (
            ours.softmax(x, 0, offsets=offsets)
            if name == "softmax"
            else CALLS[name](x, offsets=offsets)
        )

    lengths = [7, 5000, 0, 40]
    x = torch.randn(sum(lengths), 64)
    with threads(3):
        together = call(x, offsets_for(lengths))
    assert torch.equal(together, torch.cat([call(t, [0, len(t)]) for t in x.split(lengths)]))
