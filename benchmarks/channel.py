"""Masked batch, instance and group norm, forward + backward."""

import itertools
from collections.abc import Iterator

import torch
from torch import nn

import isonorm

from .harness import OURS, Case, compiled, training_step

# (shape, groups): speech and images, from 1M to 30M elements.
SHAPES = [
    ((17, 78, 801), 6),
    ((33, 250, 999), 10),
    ((6, 510, 9601), 30),
    ((30, 200, 14, 15), 8),
    ((18, 72, 57, 75), 8),
    ((7, 60, 225, 301), 6),
]


def layers(kind, shape, groups):
    channels, dims = shape[1], len(shape) - 2
    for library in isonorm, nn:
        if kind == "group":
            yield library.GroupNorm(groups, channels)
        else:
            yield getattr(library, f"{kind.title()}Norm{dims}d")(channels, affine=True)


def masked_formula(x, mask, weight, bias, groups):
    """What users write by hand. Groups of None are batch norm; running statistics are left out."""
    z, valid = x.float(), mask
    dims, size = (0, *range(2, x.dim())), 1
    if groups is not None:
        z, valid = z.unflatten(1, (groups, -1)), mask.unsqueeze(1)
        dims, size = tuple(range(2, z.dim())), z.shape[2]
    count = valid.sum(dims, keepdim=True) * size
    mean = (z * valid).sum(dims, keepdim=True) / count
    centred = (z - mean) * valid
    var = centred.square().sum(dims, keepdim=True) / count
    y = (centred * torch.rsqrt(var + 1e-5)).reshape(x.shape)
    shape = (-1, *[1] * (x.dim() - 2))
    return ((y * weight.view(shape) + bias.view(shape)) * mask).to(x.dtype)


def build(kind, shape, groups, dtype, layout, all_rivals) -> Case:
    def noise():
        x = torch.randn(shape).to(dtype)
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if layout == "last" else x

    x, grad = noise().requires_grad_(), noise()
    # Every padded dimension has lengths from 50% to 100% of its size.
    lengths = torch.stack([torch.randint((s + 1) // 2, s + 1, shape[:1]) for s in shape[2:]], 1)
    lengths[0] = torch.tensor(shape[2:])
    mask = isonorm.lengths_to_mask(lengths, shape[2:]).unsqueeze(1).float()
    ours, theirs = layers(kind, shape, groups)
    groups = {"batch": None, "instance": shape[1], "group": groups}[kind]

    def step(forward, layer=theirs):
        return training_step(forward, (x, layer.weight, layer.bias), grad)

    def formula(function):
        return step(lambda: function(x, mask, theirs.weight, theirs.bias, groups))

    contestants = {
        OURS: step(lambda: ours(x, lengths=lengths), ours),
        "torch, unmasked": step(lambda: theirs(x)),
    }
    if all_rivals:
        contestants["masked formula, compiled"] = formula(compiled(masked_formula))
        contestants["masked formula, eager"] = formula(masked_formula)
    name = str(dtype).removeprefix("torch.")
    return Case(kind, f"{'×'.join(map(str, shape))} {name} {layout}", contestants)


def cases(all_rivals: bool) -> Iterator[Case]:
    for kind, (shape, groups), dtype, layout in itertools.product(
        ("batch", "instance", "group"), SHAPES, (torch.float32, torch.bfloat16), ("first", "last")
    ):
        yield build(kind, shape, groups, dtype, layout, all_rivals)
