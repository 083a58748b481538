"""Softmax and its logarithm. Padding counts as −inf, and a row of nothing else has no mass."""

import torch
from torch import Tensor

from .common import finished, largest, nonzero, select, widened, working_dtype


def normalize(x: Tensor, mask: Tensor | None, dim: int, log: bool) -> Tensor:
    logits = select(mask, x.to(working_dtype(x)), -torch.inf)
    shifted = logits - largest(logits, None, (dim,))
    powers = shifted.exp()
    mass = powers.sum(dim, keepdim=True)
    if log:
        y = torch.where(mass == 0, -torch.inf, shifted - nonzero(mass).log())
        return finished(y, x, mask, -torch.inf)
    return finished(powers / nonzero(mass), x, mask)


def gradient(grad: Tensor, y: Tensor, mask: Tensor | None, dim: int, log: bool) -> Tensor:
    """The input's gradient as a differentiable function of the output, which is what is saved."""
    g, output = widened(grad, mask), y.to(working_dtype(y))
    if log:
        is_empty = (output == -torch.inf).all(dim, keepdim=True)
        dx = torch.where(is_empty, 0.0, g - output.exp() * g.sum(dim, keepdim=True))
    else:
        dx = output * (g - (g * output).sum(dim, keepdim=True))
    return select(mask, dx).to(y.dtype)
