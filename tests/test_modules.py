"""The modules are drop-in replacements, and keep their running statistics free of padding."""

import inspect
import itertools

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import isonorm
from isonorm import functional as F

from .support.inputs import each_layout, laid_out
from .support.layers import LAYERS, Layer, each_layer, has_counterpart, step

pytestmark = pytest.mark.usefixtures("backend")
REPLACEMENTS = list(filter(has_counterpart, LAYERS))

AFFINE = [{"affine": True}, {"affine": False}]
if "bias" in inspect.signature(nn.GroupNorm).parameters:
    AFFINE.append({"affine": True, "bias": False})
TRACKING = [{"track_running_stats": False}] + [
    {"track_running_stats": True, "momentum": momentum} for momentum in (0.3, None)
]
OPTIONS = [
    *(
        Layer(name, (4,), affine | tracking, shape)
        for affine, tracking in itertools.product(AFFINE, TRACKING)
        for name, shape in [
            ("BatchNorm1d", (5, 4)),
            ("BatchNorm2d", (3, 4, 5, 6)),
            ("InstanceNorm1d", (3, 4, 7)),
            ("InstanceNorm2d", (4, 5, 6)),
        ]
    ),
    *(Layer("GroupNorm", (2, 4), affine, (3, 4, 7)) for affine in AFFINE),
    Layer("LayerNorm", ((4, 7),), {"bias": False}, (3, 4, 7)),
    Layer("LayerNorm", (7,), {"elementwise_affine": False}, (7,)),
    Layer("RMSNorm", ((4, 7),), {"elementwise_affine": False, "eps": 0.5}, (3, 4, 7)),
    Layer("Softmax", (0,), {}, (3, 4, 7)),
    Layer("LogSoftmax", (1,), {}, (3, 4, 7)),
]


@each_layer(REPLACEMENTS + OPTIONS)
@pytest.mark.sampled
def test_training_and_eval_match_torch(spec, backend):
    dtype = torch.float32 if backend in ("triton", "fallback") else torch.float64
    ours, theirs = spec.build(dtype=dtype), spec.build(nn, torch.float64)
    for training in True, True, False:
        x = torch.randn(spec.shape, dtype=dtype) * 2 + 1
        wanted = step(theirs.train(training), x.double())
        rounded = tree_map(lambda t: t.to(dtype) if t.is_floating_point() else t, wanted)
        assert_close(step(ours.train(training), x), rounded)


@each_layer(REPLACEMENTS)
def test_state_dicts_load_in_both_directions(spec):
    for source, target in (nn, isonorm), (isonorm, nn):
        trained, fresh = spec.build(source), getattr(target, spec.name)(*spec.args, **spec.options)
        trained(torch.randn(spec.shape))
        fresh.load_state_dict(trained.state_dict())
        assert_close(fresh.state_dict(), trained.state_dict(), rtol=0, atol=0)
        assert repr(fresh) == repr(trained)


@each_layer(REPLACEMENTS)
def test_constructors_are_torchs(spec):
    ours, theirs = getattr(isonorm, spec.name), getattr(nn, spec.name)
    assert issubclass(ours, theirs)
    own, inherited = (list(inspect.signature(kind).parameters.values()) for kind in (ours, theirs))
    assert own[: len(inherited)] == inherited
    assert all(added.kind is added.KEYWORD_ONLY for added in own[len(inherited) :])


@each_layout
@pytest.mark.parametrize("momentum", [0.1, None])
def test_masked_batch_norm_is_batch_norm_of_the_joined_clips(layout, momentum):
    ours, theirs = (library.BatchNorm1d(4, momentum=momentum) for library in (isonorm, nn))
    for training, lengths in (True, [9, 1, 0]), (True, [4, 9, 6]), (False, [2, 0, 9]):
        x, valid = laid_out(torch.randn(3, 4, 9) + 5, layout), isonorm.lengths_to_mask(lengths, 9)
        x.mT[~valid] = torch.nan
        y = ours.train(training)(x, lengths=lengths)
        assert_close(y.mT[valid], theirs.train(training)(x.mT[valid]))
        assert (y.mT[~valid] == 0).all()
        assert_close(ours.state_dict(), theirs.state_dict())


@each_layout
def test_eval_gradients_ignore_the_padding(layout):
    spec = Layer("BatchNorm1d", (4,), {}, (3, 4, 9))
    (x, mask), grad = spec.inputs(), torch.randn(spec.shape)
    results = []
    for library, fill in (isonorm, torch.nan), (nn, 0.0):
        layer = spec.build(library).eval()
        leaf = laid_out(x.masked_fill(~mask, fill), layout).requires_grad_()
        y = layer(leaf, mask) if library is isonorm else layer(leaf)
        results.append(
            torch.autograd.grad(y, [leaf, *layer.parameters()], grad.masked_fill(~mask, fill))
        )
    assert_close(*results)


def test_instance_norm_tracks_the_samples_with_two_values():
    layer, x = (
        isonorm.InstanceNorm1d(4, momentum=1.0, track_running_stats=True),
        torch.randn(4, 4, 9),
    )
    layer(x, lengths=[9, 1, 0, 5])
    clips = x[0], x[3, :, :5]
    assert_close(layer.running_mean, sum(clip.mean(1) for clip in clips) / 2)
    assert_close(layer.running_var, sum(clip.var(1) for clip in clips) / 2)


@pytest.mark.parametrize("lengths", [[0, 0], [1, 0]])
def test_under_two_values_leave_the_running_statistics_alone(lengths):
    layer = isonorm.BatchNorm1d(4)
    assert (layer(torch.randn(2, 4, 9), lengths=lengths) == 0).all()
    assert_close(layer.state_dict(), nn.BatchNorm1d(4).state_dict(), rtol=0, atol=0)


@each_layout
def test_each_channel_counts_its_own_values(layout):
    layer, x = isonorm.BatchNorm1d(3, momentum=1.0), laid_out(torch.randn(1, 3, 4), layout)
    layer(x, torch.tensor([[[1, 1, 0, 1], [0, 1, 0, 0], [0, 0, 0, 0]]]))
    assert_close(layer.running_mean, torch.tensor([x[0, 0, [0, 1, 3]].mean(), 0, 0]))
    assert_close(layer.running_var, torch.tensor([x[0, 0, [0, 1, 3]].var(), 1, 1]))
    assert layer.num_batches_tracked == 1


def test_every_form_of_a_mask_agrees():
    layer, x = isonorm.GroupNorm(1, 3), torch.randn(3, 3, 4, 5)  # N equals C
    lengths = [(4, 5), (2, 3), (1, 4)]
    mask = isonorm.lengths_to_mask(lengths, (4, 5))
    wanted = layer(x, mask)
    assert_close(wanted[1:2, :, :2, :3], layer(x[1:2, :, :2, :3]))
    for form in (
        mask.long(),
        mask.half(),
        mask.to(torch.uint8),
        mask[:, None],
        mask[:, None].expand_as(x),
    ):
        assert_close(layer(x, form), wanted)
    for form in (
        lengths,
        torch.tensor(lengths, dtype=torch.int32),
        list(numpy.array(lengths)),
    ):
        assert torch.equal(layer(x, lengths=form), wanted)
    many = layer(x.repeat(30, 1, 1, 1), lengths=lengths * 30)
    assert_close(many[-3:], wanted)


def test_unbatched_instance_norm_takes_a_mask_or_lengths():
    layer, x = isonorm.InstanceNorm2d(3), torch.randn(3, 4, 5)
    wanted = nn.functional.pad(layer(x[:, :2, :3]), (0, 2, 0, 2))
    assert_close(layer(x, lengths=(2, 3)), wanted)
    assert_close(layer(x, wanted[0] != 0), wanted)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_and_strided_running_statistics(dtype):
    x = torch.randn(3, 4, 9).to(dtype) + 2
    mean, var = torch.tensor([[0.0, 1.0]] * 4, dtype=dtype).unbind(1)
    F.batch_norm(x, mean, var, training=True, momentum=0.5)
    assert_close(mean, (x.double().mean((0, 2)) / 2).to(dtype))
    assert_close(var, ((x.double().var((0, 2)) + 1) / 2).to(dtype))


@each_layer()
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("masked", [True, False])
def test_empty_batch(spec, training, masked):
    layer, x = spec.build().train(training), torch.randn(0, *spec.shape[1:])
    before = {name: buffer.clone() for name, buffer in layer.named_buffers()}
    y, grads, buffers = step(layer, x, x[:, :1] > 0 if masked else None)
    assert y.shape == grads[0].shape == x.shape
    assert all((grad == 0).all() for grad in grads)
    if spec.name.startswith("Batch") and training and not masked:  # as in torch
        before["num_batches_tracked"] += 1
    assert_close(buffers, before, rtol=0, atol=0)


def test_no_samples_or_no_positions_with_lengths():
    assert isonorm.BatchNorm1d(4)(torch.randn(0, 4, 5), lengths=[]).shape == (0, 4, 5)
    assert isonorm.GroupNorm(2, 4)(torch.randn(2, 4, 0), lengths=[0, 0]).shape == (2, 4, 0)


@pytest.mark.float64
def test_instance_norm_tracks_in_another_dtype():
    ours, theirs = (lib.InstanceNorm1d(4, track_running_stats=True) for lib in (isonorm, nn))
    x = torch.randn(2, 4, 6, dtype=torch.float64)
    assert_close((ours(x), ours.state_dict()), (theirs(x), theirs.state_dict()))
