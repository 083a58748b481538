"""The table of layers that the module tests run over."""

from typing import NamedTuple

import pytest
import torch
from torch import nn

import isonorm

from .inputs import make_mask


class Layer(NamedTuple):
    name: str
    args: tuple
    options: dict
    shape: tuple

    def build(self, library=isonorm, dtype=torch.float32, **options):
        """With random parameters and running statistics, which are the same in every library."""
        layer = getattr(library, self.name)(*self.args, **self.options, **options).to(dtype)
        generator = torch.Generator().manual_seed(1)
        for tensor in layer.state_dict().values():
            if tensor.is_floating_point():
                tensor.copy_(torch.rand(tensor.shape, generator=generator, device="cpu") + 0.5)
        return layer

    def inputs(self, dtype=torch.float32, shape=None):
        shape = shape or self.shape
        mask = make_mask("right", shape)
        mask[0] = True
        return torch.randn(shape).to(dtype), mask

    def __str__(self):
        return "-".join([self.name, *(f"{key}={value}" for key, value in self.options.items())])


TRACKED = {"affine": True, "track_running_stats": True}
# One layer of each kind. The last size is free in all but the first two row norms.
KINDS = [
    Layer("BatchNorm1d", (4,), {"momentum": None}, (3, 4, 7)),
    Layer("InstanceNorm1d", (4,), TRACKED, (3, 4, 7)),
    Layer("GroupNorm", (2, 4), {}, (3, 4, 7)),
    Layer("LayerNorm", (7,), {}, (3, 4, 7)),
    Layer("RMSNorm", (7,), {}, (3, 4, 7)),
    Layer("L2Norm", (), {}, (3, 4, 7)),
    Layer("Softmax", (-1,), {}, (3, 4, 7)),
    Layer("LogSoftmax", (-1,), {}, (3, 4, 7)),
]
LAYERS = [
    *KINDS,
    Layer("BatchNorm2d", (4,), {}, (3, 4, 5, 6)),
    Layer("BatchNorm3d", (4,), {}, (3, 4, 2, 5, 6)),
    Layer("InstanceNorm2d", (4,), {}, (3, 4, 5, 6)),
    Layer("InstanceNorm3d", (4,), TRACKED, (3, 4, 2, 5, 6)),
]


def each_layer(layers=LAYERS):
    return pytest.mark.parametrize("spec", layers, ids=str)


def finite(y):
    """An output without log-softmax's −inf, to build a loss from."""
    return y.masked_fill(y == -torch.inf, 0.0)


def step(layer, *inputs, call=None):
    """All that a training step produces: the output, the gradients and the buffers."""
    x = inputs[0].detach().requires_grad_()
    y = (layer if call is None else call)(x, *inputs[1:])
    weights = torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape).sin().to(y.dtype)
    leaves = [x, *(p for p in layer.parameters() if p.requires_grad)]
    return y.detach(), torch.autograd.grad(y, leaves, weights), dict(layer.named_buffers())


def training_step(layer, x, lengths):
    """With lengths where the layer takes them, and their mask elsewhere. Nothing leaves a GPU."""
    if isinstance(layer, (isonorm.BatchNorm1d, isonorm.InstanceNorm1d, isonorm.GroupNorm)):
        y = layer(x, lengths=lengths)
    else:
        y = layer(x, isonorm.lengths_to_mask(lengths, x.shape[-1])[:, None])
    return y.detach(), torch.autograd.grad(y, [x, *layer.parameters()], x.detach().cos())


def has_counterpart(spec):
    return hasattr(nn, spec.name)
