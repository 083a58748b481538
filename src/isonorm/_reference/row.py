"""`normalize` for any p, and for complex input."""

import torch
from torch import Tensor

from isonorm._core.spec import ROW, Spec

from .common import finished, in_working_dtype, nonzero, select
from .norm import StagedNorm
from .reductions import largest
from .standardize import l2_denominator


def normalize(
    x: Tensor, mask: Tensor | None, dims: tuple[int, ...], rule: int, eps: float, p: float | str = 2
) -> Tensor:
    """x over its p-norm."""
    if p == 2 and not x.is_complex():
        rows = StagedNorm(Spec(ROW, dims, rule=rule), x, mask)
        return rows.normalize(rows.standardize(eps), None, None)
    wide = in_working_dtype(x, mask)
    peak = largest(wide.abs(), None, dims).clamp_min(0.0)
    # A norm has no derivative at 0, so a zero vector is measured as ones, and then weighted by 0.
    z = torch.where(peak == 0, 1.0, wide / nonzero(peak))
    neutral = torch.inf if isinstance(p, int | float) and p < 0 else 0.0
    counted = None if mask is None else mask | (peak == 0)
    relative = torch.norm(select(counted, z, neutral), p, dims, keepdim=True)
    unit = nonzero(peak.clamp_min(eps))
    norm = relative * ((peak.sign() if p == 0 else peak) / unit)  # p=0 counts, in any unit
    floor = torch.ones_like(unit) * eps / unit
    denominator = l2_denominator(norm, floor, rule)
    return finished(torch.where(denominator == 0, 0.0, wide / unit / nonzero(denominator)), x, mask)
