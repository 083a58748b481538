"""Softmax and its logarithm. Padding counts as −inf, and a row of nothing else has no mass."""

import torch
from torch import Tensor

from isonorm._core.offsets import along
from isonorm._core.spec import Operands

from .common import finished, fresh, in_working_dtype, nonzero, reuse, select, working_dtype
from .reductions import Span, largest, spread, total


def normalize(x: Tensor, mask: Tensor | None, span: Span, log: bool) -> Tensor:
    logits = select(mask, x.to(working_dtype(x)), -torch.inf)
    peak = spread(largest(logits, None, span), span)
    shifted = torch.sub(logits, peak, out=fresh(logits))
    powers = torch.exp(shifted, out=None if log else reuse(shifted))
    mass = spread(total(powers, span), span)
    if log:
        y = torch.where(mass == 0, -torch.inf, shifted - nonzero(mass).log())
        return finished(y, x, mask, -torch.inf)
    return finished(torch.div(powers, nonzero(mass), out=reuse(powers)), x, mask)


def gradient(grad: Tensor, y: Tensor, mask: Tensor | None, span: Span, log: bool) -> Tensor:
    """The input's gradient as a differentiable function of the output, which is what is saved."""
    g, output = in_working_dtype(grad, mask), y.to(working_dtype(y))
    if log:
        is_empty = spread(largest(output, None, span) == torch.finfo(output.dtype).min, span)
        dx = output.exp()
        dx = torch.addcmul(g, dx, spread(total(g, span), span), value=-1, out=reuse(dx))
        dx = torch.where(is_empty, 0.0, dx)
    else:
        dx = torch.mul(g, output, out=fresh(output))
        dx = torch.addcmul(dx, output, spread(total(dx, span), span), value=-1, out=reuse(dx))
    return select(mask, dx).to(y.dtype)


def reduce(
    x: Tensor, mask: Tensor | None, dim: int, weight: Tensor | None, with_gaps: bool
) -> Tensor:
    """Per row, stacked: the peak, Σ exp(x − peak), and if `with_gaps`, Σ weight · (peak − x).

    A row with no finite value has a peak of −inf, and is measured from 0.
    """
    logits = select(mask, x.to(working_dtype(x)), -torch.inf)
    peak = (
        logits.amax(dim, keepdim=True)
        if x.shape[dim]
        else logits.sum(dim, keepdim=True) - torch.inf
    )
    shifted = logits - torch.where(peak == -torch.inf, 0.0, peak)
    gaps = torch.zeros_like(peak)
    if with_gaps:
        gaps = select(mask, _weighted(-shifted, weight, dim)).sum(dim, keepdim=True)
    return torch.stack([peak, shifted.exp().sum(dim, keepdim=True), gaps])


def apply(operands: Operands, mask: Tensor | None, dim: int, log: bool) -> Tensor:
    """APPLY alone, from a table with three values for each row. `weight` has one for each class.

    It is exp(x − peak) · scale − offset · weight + grad, or if `log`, x − peak − offset.
    """
    x, grad = operands.x, operands.grad
    peak, scale, offset = operands.statistics.to(working_dtype(x))
    if log:
        return finished(in_working_dtype(x, mask) - peak - offset, x, mask, -torch.inf)
    dx = (in_working_dtype(x, mask) - peak).exp() * scale
    dx = dx - _weighted(offset, operands.weight, dim)
    return finished(dx if grad is None else dx + grad, x, mask)


def _weighted(values: Tensor, weight: Tensor | None, dim: int) -> Tensor:
    return values if weight is None else values * along(dim, values.dim(), weight.to(values.dtype))
