"""Layer, RMS and L2 norm and softmax, unmasked, forward + backward."""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from isonorm import functional

from .harness import OURS, Case, compiled, training_step

SHAPES = [(1401, 761), (40_001, 131), (2003, 4099), (7001, 4001)]
IMAGES = [(6, 70, 57, 75), (9, 390, 57, 75)]  # normalized over their channels

# name: (the number of parameters, the call on either library's functions)
CALLS = {
    "layer": (
        2,
        lambda f, x, dim, *p: f.layer_norm(x.movedim(dim, -1), p[0].shape, *p).movedim(-1, dim),
    ),
    "rms": (1, lambda f, x, dim, w: f.rms_norm(x, w.shape, w)),
    "l2": (0, lambda f, x, dim: f.normalize(x, dim=dim)),
    "softmax": (0, lambda f, x, dim: f.softmax(x, dim)),
    "log_softmax": (0, lambda f, x, dim: f.log_softmax(x, dim)),
}


def build(name, shape, dtype, all_rivals) -> Case:
    count, call = CALLS[name]
    if name == "layer" and len(shape) == 2:  # spare both sides two needless views
        call = lambda f, x, dim, *p: f.layer_norm(x, p[0].shape, *p)  # noqa: E731
    x, grad = torch.randn(shape).to(dtype).requires_grad_(), torch.randn(shape).to(dtype)
    parameters = [torch.randn(shape[1]).to(dtype).requires_grad_() for _ in range(count)]

    def step(function):
        return training_step(lambda: function(x, *parameters), (x, *parameters), grad)

    def theirs(x, *parameters):
        return call(F, x, 1, *parameters)

    contestants = {
        OURS: step(lambda x, *parameters: call(functional, x, 1, *parameters)),
        "torch, eager": step(theirs),
    }
    if all_rivals:
        contestants["torch, compiled"] = step(compiled(theirs))
    return Case(
        name, f"{'×'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}", contestants
    )


def cases(all_rivals: bool) -> Iterator[Case]:
    for name in CALLS:
        shapes = SHAPES if name == "rms" else SHAPES + IMAGES
        for shape, dtype in itertools.product(shapes, (torch.float32, torch.bfloat16)):
            yield build(name, shape, dtype, all_rivals)
