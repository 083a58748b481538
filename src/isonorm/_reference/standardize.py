"""A norm's statistics by each rule, as exact in float32 as the kernels' are.

The result does not depend on the shift or the unit that x is measured in, so autograd takes those
for constants: the float nearest the mean, and a unit that keeps every square in range. The input's
padding must be 0.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from isonorm._core.statistics import L2_CLAMP, RMS, wide

from .common import (
    Span,
    count_valid,
    fresh,
    inverse,
    inverse_root,
    largest,
    nonzero,
    select,
    smallest,
    spare,
    spread,
    total,
    unit_for,
)

_SMALL = 2.0**-26  # times this, a sum of differences does not overflow


class Standardized(NamedTuple):
    """x̂ = (z − rest) · scale, where z = (x − shift) / (2 · half_unit), and is 0 in the padding."""

    z: Tensor
    size: Tensor
    half_unit: Tensor
    scale: Tensor
    variance: Tensor  # of z, or without a shift its mean square
    shift: Tensor | None = None
    rest: Tensor | None = None

    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """Counts, and differentiable means and variances, of a norm that subtracts the mean."""
        assert self.shift is not None
        assert self.rest is not None
        half_unit = wide(self.half_unit)
        mean = self.shift + self.rest * half_unit * 2
        return self.size.expand_as(mean), mean, 4 * self.variance * half_unit * half_unit

    def table(self) -> Tensor:
        """Of the kind that `_core/statistics.py` gives for this dtype."""
        rstd, std = self.scale * 0.5 / self.half_unit, self.variance.sqrt() * self.half_unit * 2
        if self.shift is None or self.rest is None:
            mean = remainder = torch.zeros_like(rstd)
        else:
            mean, remainder = self.shift, self.rest * self.half_unit * 2
        size, is_wide = self.size.expand_as(rstd), rstd.dtype == torch.float64
        rows = (
            [size, mean + remainder, std, rstd] if is_wide else [size, mean, remainder, rstd, std]
        )
        return torch.stack(rows).detach()


def halved_difference(x: Tensor, mask: Tensor | None, shift: Tensor) -> Tensor:
    """(x − shift) / 2, which cannot overflow, and 0 in the padding."""
    return select(mask, torch.add(shift * -0.5, x, alpha=0.5, out=fresh(x)))


def centred(x: Tensor, mask: Tensor | None, span: Span, eps: float) -> Standardized:
    """No value is nearer to the mean than the shift, so little cancels in the variance."""
    count = count_valid(x, mask, span)
    divisor, high, low = count.clamp_min(1), largest(x, mask, span), smallest(x, mask, span)
    middle = torch.add(high * 0.5, low, alpha=0.5)
    offsets = torch.add(spread(middle * -_SMALL, span), x.detach(), alpha=_SMALL, out=fresh(x))
    offsets = select(mask, offsets)
    shift = torch.addcdiv(middle, total(offsets, span), divisor * _SMALL).nan_to_num()
    shift = torch.where(count > 0, shift.minimum(high).maximum(low), 0.0)  # exact for a constant
    half_unit = unit_for((high - middle).clamp_min(abs(eps) ** 0.5 / 2))

    z = halved_difference(x, mask, spread(shift, span))
    z = torch.div(z, spread(half_unit, span), out=spare(z))
    rest = total(z, span) / divisor
    squares = total(torch.mul(z, z, out=spare(offsets)), span)
    variance = torch.addcmul(squares / divisor, rest, rest, value=-1).clamp_min(0)
    scale = inverse_root(variance + torch.full_like(rest, eps / 4) / half_unit / half_unit)
    return Standardized(z, count, half_unit, scale, variance, shift, rest)


def to_unit_length(
    x: Tensor, mask: Tensor | None, dims: tuple[int, ...], rule: int, eps: float
) -> Standardized:
    """RMS and L2 norm. The size of an L2 norm is what its backward divides by."""
    peak = torch.maximum(largest(x, None, dims), -smallest(x, None, dims))
    unit = unit_for(peak.clamp_min(abs(eps) ** 0.5 if rule == RMS else max(eps, 0.0)))
    z, floor = torch.div(x, unit, out=fresh(x)), torch.full_like(unit, eps) / unit
    squares = total(torch.mul(z, z, out=fresh(z)), dims)
    if rule == RMS:
        size = count_valid(x, mask, dims)
        squares = squares / size.clamp_min(1)
        return Standardized(z, size, unit * 0.5, inverse_root(squares + floor / unit), squares)
    norm = torch.where(squares == 0, 0.0, nonzero(squares).sqrt())  # it has no derivative at 0
    scale = inverse(torch.where(norm < floor, floor, norm) if rule == L2_CLAMP else norm + floor)
    size = (norm >= floor).to(norm.dtype) if rule == L2_CLAMP else norm * scale
    return Standardized(z, size, unit * 0.5, scale, squares)
