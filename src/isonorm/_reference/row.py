"""Layer, RMS and L2 norm, and the other p-norms."""

import torch
from torch import Tensor

from isonorm._core.spec import Spec, shape_along
from isonorm._core.statistics import CENTRED, L2_CLAMP, RMS

from .channel import Channels
from .common import (
    Standardized,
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
        y = _by_root_mean_square(wide, mask, dims, eps).output
    else:
        y = _by_norm(wide, mask, dims, rule, eps, p)
    return finished(affine(y, weight, bias, shape_along(dims, x.shape)), x, mask)


class Rows(Channels):
    """The same stages for a row norm, whose parameters lie along the statistic."""

    def __init__(self, x: Tensor, mask: Tensor | None, spec: Spec) -> None:
        super().__init__(x, mask, None)
        self.span = self.dims = spec.dims
        self.others = tuple(d for d in range(x.dim()) if d not in spec.dims)
        self.rule, self.weight_offset = spec.rule, spec.weight_offset

    def standardize(self, eps: float) -> Standardized:
        by_rule = standardize if self.rule == CENTRED else _by_root_mean_square
        return by_rule(widened(self.x, self.mask), self.mask, self.dims, eps)

    def _row(self, values: Tensor) -> Tensor:
        return values

    def _spread(self, row: Tensor) -> Tensor:
        return row

    def _affine(self, y: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if weight is not None and self.weight_offset != 0:
            weight = weight.to(y.dtype) + self.weight_offset
        return affine(y, weight, bias, shape_along(self.dims, self.x.shape))


def _by_root_mean_square(
    x: Tensor, mask: Tensor | None, dims: tuple[int, ...], eps: float
) -> Standardized:
    unit = nonzero(largest(x.abs(), None, dims).clamp_min(abs(eps) ** 0.5))
    z, count = x / unit, count_valid(x, mask, dims)
    mean_square = z.square().sum(dims, keepdim=True) / nonzero(count)
    scale, root = reciprocal_root(mean_square, eps, unit), mean_square.detach().sqrt() * unit
    table = count.expand_as(unit), torch.zeros_like(unit), root, scale / unit
    return Standardized(z * scale, *table, root * root)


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
