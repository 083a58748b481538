"""Every layer under the rest of PyTorch, short of compilers and exporters."""

import copy
import functools
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import isonorm

from .support.layers import LAYERS, each_layer, finite, has_counterpart, step

REPLACEMENTS = list(filter(has_counterpart, LAYERS))


@each_layer(REPLACEMENTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast(spec, dtype, kernels):
    x = torch.randn(spec.shape).to(dtype)
    with torch.autocast("cpu"):
        ours, theirs = step(spec.build(), x), spec.build(nn)(x)
    assert ours[0].dtype == theirs.dtype
    assert_close(ours, step(spec.build(), x), rtol=0, atol=0)


@each_layer(REPLACEMENTS)
def test_cuda_autocast_chooses_torchs_dtype(spec):
    torch.set_autocast_enabled("cuda", True)  # the context manager wants a real GPU
    try:
        with FakeTensorMode(), torch.device("cuda"), torch.no_grad():
            x = torch.empty(spec.shape, dtype=torch.float16)
            ours, theirs = (
                getattr(lib, spec.name)(*spec.args, **spec.options).eval()(x)
                for lib in (isonorm, nn)
            )
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert ours.dtype == theirs.dtype


@each_layer()
@pytest.mark.parametrize("training", [True, False])
def test_inference_mode(spec, training, kernels):
    layer, inputs = spec.build().train(training), spec.inputs()
    with torch.inference_mode():
        y = layer(*(t.clone() for t in inputs))
    wanted, _, buffers = step(spec.build().train(training), *inputs)
    assert_close((y, dict(layer.named_buffers())), (wanted, buffers), rtol=0, atol=0)


@each_layer()
@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {
            "use_reentrant": False,
            "context_fn": functools.partial(create_selective_checkpoint_contexts, []),
        },
    ],
    ids=["reentrant", "plain", "selective"],
)
def test_activation_checkpointing(spec, options, kernels):
    (x, mask), grads = spec.inputs(), []
    for wrap in lambda layer, *inputs: layer(*inputs), functools.partial(checkpoint, **options):
        layer, leaf = spec.build(), x.clone().requires_grad_()
        finite(wrap(layer, leaf, mask)).sin().sum().backward()
        grads.append([leaf.grad, *(p.grad for p in layer.parameters())])
    assert_close(*grads, rtol=0, atol=0)


@each_layer()
@pytest.mark.parametrize(
    "context", [lambda: torch.device("meta"), FakeTensorMode], ids=["meta", "fake"]
)
def test_tensors_without_data(spec, context):
    with context():
        layer = getattr(isonorm, spec.name)(*spec.args, **spec.options)
        x = torch.empty(spec.shape, requires_grad=True)
        y = layer(x, torch.ones(spec.shape))
        y.sum().backward()
        if "lengths" in layer.forward.__annotations__:
            assert layer(x, lengths=[spec.shape[2:]] * 3).shape == spec.shape
    assert (y.shape, y.device, x.grad.shape) == (spec.shape, x.device, spec.shape)


def through_safetensors(layer, spec):
    fresh = getattr(isonorm, spec.name)(*spec.args, **spec.options)
    fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(layer.state_dict())))
    return fresh


@each_layer()
@pytest.mark.parametrize(
    "duplicate",
    [
        lambda layer, _: copy.deepcopy(layer),
        lambda layer, _: pickle.loads(pickle.dumps(layer)),
        through_safetensors,
    ],
    ids=["deepcopy", "pickle", "safetensors"],
)
def test_copies_carry_on_alike(spec, duplicate):
    layer, inputs = spec.build(), spec.inputs()
    step(layer, *inputs)
    assert_close(step(duplicate(layer, spec), *inputs), step(layer, *inputs), rtol=0, atol=0)


@each_layer()
@pytest.mark.parametrize("training", [True, False])
def test_any_one_tensor_may_be_the_only_one_trained(spec, training, kernels):
    (x, mask), layer = spec.inputs(), spec.build().train(training)
    leaves = [x.requires_grad_(), *layer.parameters()]
    wanted = torch.autograd.grad(finite(layer(x, mask)).sin().sum(), leaves)
    for trained, gradient in zip(leaves, wanted, strict=True):
        for leaf in leaves:
            leaf.requires_grad_(leaf is trained)
        assert_close(torch.autograd.grad(finite(layer(x, mask)).sin().sum(), trained)[0], gradient)


@each_layer()
def test_in_place_activation_on_the_output(spec, kernels):
    layer, inputs = spec.build(), spec.inputs()
    in_place = functools.partial(step, layer, *inputs, call=lambda *args: layer(*args).relu_())
    if "Softmax" in spec.name:  # as in torch, backward needs the output
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            in_place()
    else:
        assert_close(
            in_place()[:2], step(layer, *inputs, call=lambda *args: layer(*args).relu())[:2]
        )


def test_vmap_refuses_to_update_shared_running_statistics():
    for library in nn, isonorm:
        layer = library.BatchNorm1d(4)
        with pytest.raises(RuntimeError, match=r"vmap|batched"):
            torch.vmap(layer)(torch.randn(2, 3, 4))


@each_layer(REPLACEMENTS)
def test_torch_func_updates_buffers_that_it_is_given(spec):
    x, results = torch.randn(spec.shape, dtype=torch.float64), []
    for library in nn, isonorm:
        layer = spec.build(library, torch.float64)

        def loss(x, buffers, layer=layer):
            return torch.func.functional_call(layer, buffers, (x,)).sin().sum()

        buffers = dict(layer.named_buffers())
        results.append((torch.func.grad(loss)(x, buffers), buffers))
    assert_close(*results)


@each_layer()
def test_symbolic_tracing_keeps_the_layer_whole(spec):
    traced, x = torch.fx.symbolic_trace(nn.Sequential(spec.build())), torch.randn(spec.shape)
    assert [node.op for node in traced.graph.nodes] == ["placeholder", "call_module", "output"]
    assert torch.equal(traced(x), spec.build()(x))
