"""Running statistics survive a batch that overflows, and count a checkpointed step once."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import isonorm

each_kind = pytest.mark.parametrize("kind", ["BatchNorm1d", "InstanceNorm1d"])


def layers(kind):
    return [
        getattr(library, kind)(4, affine=True, track_running_stats=True)
        for library in (isonorm, nn)
    ]


@each_kind
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.compiles)]
)
def test_a_channel_that_is_not_finite_keeps_its_buffers(backend, kind, dtype):
    (ours, theirs), x = layers(kind), (torch.randn(3, 4, 9) + 2).to(dtype)
    theirs(x.float())
    theirs.running_mean[:2], theirs.running_var[:2] = 0.0, 1.0
    x[1, 0, 5], x[2, 1, 0] = torch.inf, torch.nan
    assert ours(x).isfinite().all(2).all(0).tolist() == [False, False, True, True]
    assert_close(ours.state_dict(), theirs.state_dict())


def test_a_batch_of_nothing_but_nan_is_counted(backend):
    layer = isonorm.BatchNorm1d(4)
    layer(torch.full((3, 4, 9), torch.nan))
    assert_close(
        layer.state_dict(),
        nn.BatchNorm1d(4).state_dict() | {"num_batches_tracked": torch.tensor(1)},
    )


@each_kind
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_step_updates_once(backend, kind, reentrant):
    (ours, theirs), x = layers(kind), torch.randn(3, 4, 9, requires_grad=True)
    checkpoint(lambda x: ours(x).sin(), x, use_reentrant=reentrant).sum().backward()
    assert_close(x.grad, torch.autograd.grad(theirs(x).sin().sum(), x)[0])
    assert_close(ours.state_dict(), theirs.state_dict())


@each_kind
@pytest.mark.parametrize("training", [False, True])
def test_a_selective_checkpoint(kind, training):
    (ours, theirs), x = layers(kind), torch.randn(3, 4, 9, requires_grad=True)
    context = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    y = checkpoint(ours.train(training), x, use_reentrant=False, context_fn=context)
    wanted = theirs.train(training)(x)
    assert_close(*(torch.autograd.grad(t.sin().sum(), x) for t in (y, wanted)))
    assert_close(ours.state_dict(), theirs.state_dict())


def assigned(layer, dtype):
    state = {k: v.to(dtype) if v.is_floating_point() else v for k, v in layer.state_dict().items()}
    layer.load_state_dict(state, assign=True)
    return layer


@each_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("way", ["built", "cast", "converted", "assigned"])
def test_a_16_bit_layer_tracks_as_float64_does(kind, dtype, way):
    def make(library, **options):
        return getattr(library, kind)(2, 1e-5, 0.01, True, True, **options)

    layer = {
        "built": lambda: make(isonorm, dtype=dtype),
        "cast": lambda: make(isonorm).to(dtype),
        "converted": lambda: isonorm.convert(make(nn, dtype=dtype)),
        "assigned": lambda: assigned(make(isonorm), dtype),
    }[way]()
    wide, x = make(nn, dtype=torch.float64), torch.randn(4, 2, 64)
    x = (x * torch.tensor([[1.0], [300.0]]) + 5).to(dtype)
    with isonorm.use_backend("fallback"):
        for _ in range(300):
            layer(x), wide(x.double())
        assert_close(layer.running_mean.double(), wide.running_mean, rtol=1e-4, atol=1e-4)
        assert_close(layer.running_var.double(), wide.running_var, rtol=1e-4, atol=1e-4)
        assert_close(layer.eval()(x), wide.eval()(x.double()).to(dtype))


@each_kind
def test_a_cast_keeps_the_statistics_and_torch_can_take_the_layer_back(kind):
    layer, x = layers(kind)[0].eval(), torch.randn(3, 4, 5).bfloat16()
    layer.running_var.fill_(90_000.0)
    assert (layer.half().running_var == 90_000).all()
    assert layer.weight.dtype == torch.float16
    wanted = layer.bfloat16()(x)
    assert_close(torch.export.export(layer, (x,)).module()(x), wanted)
    assert_close(isonorm.revert(layer)(x), wanted)
    assert layer.running_var.dtype == torch.bfloat16


def test_tensors_of_the_callers_are_updated_in_their_own_dtype():
    ours, theirs = (library.BatchNorm1d(4).bfloat16() for library in (isonorm, nn))
    state, x = copy.deepcopy(theirs.state_dict()), torch.randn(8, 4).bfloat16() + 3
    torch.func.functional_call(ours, state, x), theirs(x)
    assert_close(state, theirs.state_dict())


def test_a_converted_layer_is_widened_only_for_training():
    layer = isonorm.convert(nn.BatchNorm1d(4).bfloat16().eval())
    assert layer.running_mean.dtype == torch.bfloat16
    assert layer.train().running_mean.dtype == torch.float32


def test_a_layer_that_was_pickled_with_16_bit_statistics_is_widened():
    layer = isonorm.BatchNorm1d(4).bfloat16()
    layer.running_mean = layer.running_mean.bfloat16()
    assert pickle.loads(pickle.dumps(layer)).running_mean.dtype == torch.float32
