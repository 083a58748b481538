"""Layer, RMS and L2 norm, and the other p-norms."""

import torch
from torch import Tensor

from isonorm._core.spec import shape_along
from isonorm._core.statistics import CENTRED, L2_CLAMP, RMS

from .common import (
    affine,
    count_valid,
    finished,
    largest,
    nonzero,
    reciprocal_root,
    select,
    standardize,
    widened,
)


def normalize(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dims: tuple[int, ...],
    rule: int,
    eps: float,
    p: float | str = 2.0,
) -> Tensor:
    wide = widened(x, mask)
    if rule == CENTRED:
        y = standardize(wide, mask, dims, eps).output
    elif rule == RMS:
        y = _by_root_mean_square(wide, mask, dims, eps)
    else:
        y = _by_norm(wide, mask, dims, rule, eps, p)
    return finished(affine(y, weight, bias, shape_along(dims, x.shape)), x, mask)


def _by_root_mean_square(
    x: Tensor, mask: Tensor | None, dims: tuple[int, ...], eps: float
) -> Tensor:
    unit = nonzero(largest(x.abs(), None, dims).clamp_min(abs(eps) ** 0.5))
    z = x / unit
    mean_square = z.square().sum(dims, keepdim=True) / nonzero(count_valid(x, mask, dims))
    return z * reciprocal_root(mean_square, eps, unit)


def _by_norm(
    x: Tensor, mask: Tensor | None, dims: tuple[int, ...], rule: int, eps: float, p: float | str
) -> Tensor:
    peak = largest(x.abs(), None, dims).clamp_min(0.0)
    # A norm has no derivative at 0, so a zero vector is measured as ones, and then weighted by 0.
    z = torch.where(peak == 0, 1.0, x / nonzero(peak))
    if p == 2 and not x.is_complex():
        relative = z.square().sum(dims, keepdim=True).sqrt()
    else:
        neutral = torch.inf if isinstance(p, int | float) and p < 0 else 0.0
        counted = None if mask is None else mask | (peak == 0)
        relative = torch.norm(select(counted, z, neutral), p, dims, keepdim=True)
    unit = nonzero(peak.clamp_min(eps))
    norm = relative * ((peak.sign() if p == 0 else peak) / unit)  # p=0 counts, in any unit
    floor = torch.ones_like(unit) * eps / unit
    denominator = torch.where(norm < floor, floor, norm) if rule == L2_CLAMP else norm + floor
    return torch.where(denominator == 0, 0.0, x / unit / nonzero(denominator))
