"""Layer, RMS and L2 norm, and the other p-norms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core.spec import ROW, Spec, shape_along
from isonorm._core.statistics import CENTRED, L2_CLAMP

from .channel import Channels, scaled
from .common import finished, largest, nonzero, select, widened, working_dtype
from .standardize import Standardized, to_unit_length


class Rows(Channels):
    """The same stages for a row norm, whose parameters lie along the statistic."""

    def __init__(self, x: Tensor, mask: Tensor | None, spec: Spec) -> None:
        super().__init__(x, mask, None)
        self.span = self.own = spec.dims
        self.rule, self.weight_offset = spec.rule, spec.weight_offset

    def standardize(self, eps: float) -> Standardized:
        if self.rule == CENTRED:
            return super().standardize(eps)
        return to_unit_length(self._grouped(self.x), self.mask, self.own, self.rule, eps)

    def _rows(self, stacked: Tensor) -> Tensor:
        return stacked

    def _spread(self, table: Tensor) -> Sequence[Tensor]:
        return self._narrowed(table).unbind()

    def _weight(self, weight: Tensor | None) -> Tensor | None:
        weight = self._parameter(weight)
        return weight if weight is None or self.weight_offset == 0 else weight + self.weight_offset

    def _parameter(self, values: Tensor | None) -> Tensor | None:
        shape = shape_along(self.own, self.x.shape)
        return None if values is None else values.to(working_dtype(self.x)).reshape(shape)

    def _affine(self, z: Tensor, slope: Tensor, intercept: Any, weight: Any, bias: Any) -> Tensor:
        return scaled(scaled(z, slope, intercept), self._weight(weight), self._parameter(bias))


def normalize(
    x: Tensor, mask: Tensor | None, dims: tuple[int, ...], rule: int, eps: float, p: float | str = 2
) -> Tensor:
    """x over its p-norm."""
    if p == 2 and not x.is_complex():
        rows = Rows(x, mask, Spec(ROW, dims, rule=rule))
        return rows.normalize(rows.standardize(eps), None, None)
    wide = widened(x, mask)
    peak = largest(wide.abs(), None, dims).clamp_min(0.0)
    # A norm has no derivative at 0, so a zero vector is measured as ones, and then weighted by 0.
    z = torch.where(peak == 0, 1.0, wide / nonzero(peak))
    neutral = torch.inf if isinstance(p, int | float) and p < 0 else 0.0
    counted = None if mask is None else mask | (peak == 0)
    relative = torch.norm(select(counted, z, neutral), p, dims, keepdim=True)
    unit = nonzero(peak.clamp_min(eps))
    norm = relative * ((peak.sign() if p == 0 else peak) / unit)  # p=0 counts, in any unit
    floor = torch.ones_like(unit) * eps / unit
    denominator = torch.where(norm < floor, floor, norm) if rule == L2_CLAMP else norm + floor
    return finished(torch.where(denominator == 0, 0.0, wide / unit / nonzero(denominator)), x, mask)
