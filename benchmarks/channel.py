"""Masked batch, instance and group norm, forward + backward."""

from collections.abc import Iterator

import torch

import isonorm

from .harness import OURS, Case, compiled
from .problems import CHANNEL_FAMILIES, IMAGES, SPEECH, Norm, Problem, crossed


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


def build(problem: Problem, all_rivals: bool) -> Case:
    inputs, padding, theirs = problem.inputs(), problem.padding(), problem.theirs()
    mask = isonorm.lengths_to_mask(padding["lengths"], problem.shape[2:]).unsqueeze(1).float()
    groups = {"batch": None, "instance": problem.shape[1], "group": problem.groups}[problem.family]

    def formula(function):
        norm = Norm(lambda x: function(x, mask, *theirs.parameters, groups), theirs.parameters)
        return norm.step(*inputs)

    contestants = {
        OURS: problem.ours().step(*inputs, **padding),
        "torch, unmasked": theirs.step(*inputs),
    }
    if all_rivals:
        contestants["masked formula, compiled"] = formula(compiled(masked_formula))
        contestants["masked formula, eager"] = formula(masked_formula)
    return Case(problem.family, problem.label, contestants)


def cases(all_rivals: bool) -> Iterator[Case]:
    for problem in crossed(CHANNEL_FAMILIES, SPEECH + IMAGES):
        yield build(problem, all_rivals)
