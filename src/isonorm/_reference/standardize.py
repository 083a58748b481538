"""A norm's statistics by each rule, as exact in float32 as the kernels' are.

x is first shifted by the float nearest its mean, and divided by a unit that keeps every square in
range. The normalized result depends on neither, so both are constants to autograd. The input's
padding must be 0.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from isonorm._core.statistics import L2_CLAMP, RMS, wide

from .common import fresh, inverse, inverse_root, mode, nonzero, reuse, select
from .reductions import Span, count_valid, largest, smallest, spread, total

_SMALL = 2.0**-26  # differences are scaled by this, so that their sum does not overflow


class Standardized(NamedTuple):
    """x̂ = (z − rest) · scale, where z = (x − shift) / (2 · half_unit), and is 0 in the padding."""

    z: Tensor
    size: Tensor  # the table's COUNT row
    half_unit: Tensor
    scale: Tensor
    variance: Tensor  # of z, or without a shift its mean square
    shift: Tensor | None = None
    rest: Tensor | None = None  # the mean of z

    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """Counts, and differentiable means and variances, of a norm that subtracts the mean."""
        assert self.shift is not None
        assert self.rest is not None
        half_unit = wide(self.half_unit)
        mean = self.shift + self.rest * half_unit * 2
        return self.size.expand_as(mean), mean, 4 * self.variance * half_unit * half_unit

    def table(self) -> Tensor:
        """The rows depend on the dtype: see `_core/statistics.py`."""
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


def table_of(mean: Tensor, var: Tensor, eps: float) -> Tensor:
    """The statistics to normalize by. With a count of 1, backward's projections are plain sums."""
    mean, rstd = wide(mean), inverse_root(wide(var) + eps)
    return torch.stack([torch.ones_like(mean), mean, torch.zeros_like(mean), rstd])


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
    half_unit = _unit_near((high - middle).clamp_min(abs(eps) ** 0.5 / 2))

    z = halved_difference(x, mask, spread(shift, span))
    z = torch.div(z, spread(half_unit, span), out=reuse(z))
    rest = total(z, span) / divisor
    squares = total(torch.mul(z, z, out=reuse(offsets)), span)
    variance = torch.addcmul(squares / divisor, rest, rest, value=-1).clamp_min(0)
    scale = inverse_root(variance + torch.full_like(rest, eps / 4) / half_unit / half_unit)
    return Standardized(z, count, half_unit, scale, variance, shift, rest)


def to_unit_length(
    x: Tensor, mask: Tensor | None, dims: tuple[int, ...], rule: int, eps: float
) -> Standardized:
    """RMS and L2 norm."""
    peak = torch.maximum(largest(x, None, dims), -smallest(x, None, dims))
    unit = _unit_near(peak.clamp_min(abs(eps) ** 0.5 if rule == RMS else max(eps, 0.0)))
    z, floor = torch.div(x, unit, out=fresh(x)), torch.full_like(unit, eps) / unit
    squares = total(torch.mul(z, z, out=fresh(z)), dims)
    if rule == RMS:
        size = count_valid(x, mask, dims)
        squares = squares / size.clamp_min(1)
        return Standardized(z, size, unit * 0.5, inverse_root(squares + floor / unit), squares)
    norm = torch.where(squares == 0, 0.0, nonzero(squares).sqrt())  # it has no derivative at 0
    size, scale = _l2_rows(norm, floor, rule)
    return Standardized(z, size, unit * 0.5, scale, squares)


def l2_table(rms_table: Tensor, rule: int, eps: float) -> Tensor:
    """An L2 norm's table, from that of an RMS norm of the same data."""
    count, mean, rms, _ = rms_table.unbind()
    size, rstd = _l2_rows(rms * count.sqrt(), torch.full_like(rms, eps), rule)
    return torch.stack([size, mean, rms, rstd])


def l2_denominator(norm: Tensor, eps: Tensor, rule: int) -> Tensor:
    return torch.where(norm < eps, eps, norm) if rule == L2_CLAMP else norm + eps


def _l2_rows(norm: Tensor, eps: Tensor, rule: int) -> tuple[Tensor, Tensor]:
    """An L2 norm's COUNT, which is what its backward divides by, and its RSTD."""
    rstd = inverse(l2_denominator(norm, eps, rule))
    return (norm >= eps).to(norm.dtype) if rule == L2_CLAMP else norm * rstd, rstd


def _unit_near(size: Tensor) -> Tensor:
    """A divisor near this size. In the fallback it is a power of two, so that nothing rounds."""
    if not mode.is_fallback:  # an exported graph cannot read a float's bits
        return nonzero(size)
    return (nonzero(size).clamp_min(2.0**-126).view(torch.int32) & 0x7F800000).view(torch.float32)
