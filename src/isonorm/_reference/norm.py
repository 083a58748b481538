"""Batch, instance, group, layer, RMS and L2 norm, forward and backward."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from isonorm._core.offsets import Segments
from isonorm._core.spec import (
    APPLY,
    REDUCE,
    ROW,
    Operands,
    Results,
    Spec,
    parameter_dims,
    shape_along,
)
from isonorm._core.statistics import CENTRED, COUNT, L2_CLAMP, RMS, RSTD, narrowed

from .common import (
    finished,
    fresh,
    in_working_dtype,
    inverse,
    nonzero,
    reuse,
    select,
    working_dtype,
)
from .reductions import Span, spread, total
from .standardize import Standardized, centred, halved_difference, to_unit_length

_MaybeTensor = TypeVar("_MaybeTensor", Tensor, Tensor | None)


class StagedNorm:
    """A norm of one input, with a method for each stage.

    If the norm has groups, it works on the input as (N, G, C / G, *S).
    """

    def __init__(self, spec: Spec, x: Tensor, mask: Tensor | None, offsets: Tensor | None = None):
        self.spec, self.x, self.mask = spec, x, mask
        self.is_row, self.rule, self.groups = spec.family == ROW, spec.rule, spec.groups
        self.grouped_mask = grouped(mask, self.groups)
        self.samples = x.shape[0] if offsets is None else offsets.shape[0] - 1
        if self.is_row:
            self.span: Span = spec.dims
        elif offsets is not None:
            self.span = Segments(offsets, x.shape[0], 0, (2,))
        elif self.groups is None:
            self.span = (0, *range(2, x.dim()))
        else:
            self.span = tuple(range(2, x.dim() + 1))

    def standardize(self, eps: float) -> Standardized:
        if self.rule == CENTRED:
            return centred(self._grouped(self.x), self.grouped_mask, self.span, eps)
        return to_unit_length(self._grouped(self.x), self.mask, self.spec.dims, self.rule, eps)

    def measure(self) -> tuple[Tensor, ...]:
        """Counts, and differentiable means and variances."""
        return tuple(self._as_table(t[None])[0] for t in self.standardize(0.0).moments())

    def table(self, found: Standardized) -> Tensor:
        return self._as_table(found.table())

    def normalize(self, found: Standardized, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        slope = spread(found.scale, self.span)
        intercept = None if found.rest is None else spread(-found.rest * found.scale, self.span)
        return self._output(found.z, slope, intercept, weight, bias)

    def apply(self, statistics: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        """Normalize by given statistics."""
        return self._output(*self._deviations(self._broadcast_rows(statistics)), weight, bias)

    def refine(
        self,
        statistics: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        sum_over_ranks: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """`normalize` over the data of all ranks, given their statistics as constants.

        x is normalized by those constants, and the result is normalized again. The second pass
        changes no value, but lets autograd see how the statistics depend on x, through sums in
        which nothing cancels.
        """
        z = self._normalized(self._broadcast_rows(statistics))
        count, rstd = statistics[COUNT], statistics[RSTD]
        sums = self._as_table(torch.stack([total(t, self.span) for t in (z, z.square())]))
        sums, squares = sum_over_ranks(sums.to(statistics.dtype)).unbind()
        mean = sums / nonzero(count) if self.rule == CENTRED else torch.zeros_like(sums)
        if self.rule in (CENTRED, RMS):
            factor = nonzero(squares / nonzero(count) - mean.square() + eps * rstd * rstd).rsqrt()
        else:  # where the count is 0, the denominator is a constant
            length = torch.where(count == 0, 1.0, nonzero(squares)).sqrt()
            floor = 0.0 if self.rule == L2_CLAMP else torch.where(count == 0, 0.0, eps * rstd)
            factor = 1 / (length + floor)
        slope, intercept = self._broadcast_rows(torch.stack([factor, -mean * factor]).to(z.dtype))
        return self._output(z, slope, intercept, weight, bias)

    def backward(self, operands: Operands, grad: Tensor) -> Results:
        """dx = rstd · (g·w − mean(g·w) − x̂ · mean(g·w·x̂)), in the working precision.

        The table has those two means, unless the operands' `projections` gave them.
        """
        statistics, g = self._broadcast_rows(operands.statistics), self._grouped(grad)
        weight, rstd = self._weight(operands.weight), statistics[RSTD]
        spec, table = self.spec, operands.projections
        weight_grad = bias_grad = None
        if spec.stages & REDUCE or not spec.frozen:
            normalized = self._normalized(statistics)
        if spec.stages & REDUCE:
            own = parameter_dims(spec) if self.groups is None else (1, 2)
            others = [d for d in range(g.dim()) if d not in own]
            shared = [d for d in others if isinstance(self.span, tuple) and d in self.span]
            products = torch.mul(g, normalized, out=fresh(normalized))
            sums, dots = _summed(g, shared), _summed(products, shared)
            if spec.parameter_grads is not None:
                weight_grad, bias_grad = _summed(dots, others), _summed(sums, others)
            if weight is not None:
                sums = torch.mul(sums, weight, out=fresh(sums))
                dots = torch.mul(dots, weight, out=reuse(dots) if others else None)
            table = self._as_table(torch.stack([total(t, self.span) for t in (sums, dots)]))
            table = table * inverse(operands.statistics[COUNT])
            if self.rule != CENTRED:
                table = torch.stack([torch.zeros_like(table[1]), table[1]])
        if not spec.stages & APPLY:
            return Results(None, table, weight_grad, bias_grad)
        if spec.frozen:
            dx = g * (rstd if weight is None else rstd * weight)
        else:
            assert table is not None
            along_ones, along_output = self._broadcast_rows(-table.to(g.dtype))
            dx = _scaled(normalized, along_output, along_ones if self.rule == CENTRED else None)
            # Round g·w as it was rounded for its mean, so that a statistic of one value gets 0.
            g = g if weight is None else torch.mul(g, weight, out=fresh(g))
            dx = torch.add(dx, g, out=reuse(dx))
            dx = torch.mul(dx, rstd, out=reuse(dx))
        return Results(self._ungrouped(dx), table, weight_grad, bias_grad)

    def _grouped(self, values: Tensor) -> Tensor:
        """In the working precision, and with zeros in the padding."""
        return grouped(in_working_dtype(values, self.mask), self.groups)

    def _ungrouped(self, values: Tensor) -> Tensor:
        return values if self.groups is None else values.flatten(1, 2)

    def _as_table(self, stacked: Tensor) -> Tensor:
        """From stacked results of reductions to the shape that `table_shape` gives."""
        if self.is_row:
            return stacked
        if self.groups is None:
            return stacked.flatten(1)
        return stacked.narrow(1, 0, self.samples).flatten(2)

    def _broadcast_rows(self, table: Tensor) -> Sequence[Tensor]:
        """From a table to rows that broadcast against the grouped input."""
        if table.dtype == torch.float64 and working_dtype(self.x) != torch.float64:
            table = narrowed(table)
        if self.is_row:
            return table.unbind()
        ones = [1] * (self.x.dim() - 2 if self.groups is None else self.x.dim() - 1)
        return [spread(row, self.span) for row in table.reshape(*table.shape, *ones).unbind()]

    def _deviations(self, statistics: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor | None]:
        """d = (x − mean) / 2, and the slope and intercept for x̂ = d · slope + intercept."""
        _, mean, remainder, rstd, *_ = statistics
        halves = halved_difference(self._grouped(self.x), self.grouped_mask, mean)
        has_remainder = self.rule == CENTRED and mean.dtype == torch.float32
        return halves, rstd * 2, -remainder * rstd if has_remainder else None

    def _normalized(self, statistics: Sequence[Tensor]) -> Tensor:
        return select(self.grouped_mask, _scaled(*self._deviations(statistics)))

    def _weight(self, weight: Tensor | None) -> Tensor | None:
        weight, offset = self._parameter(weight), self.spec.weight_offset
        return weight if weight is None or offset == 0 else weight + offset

    def _parameter(self, values: Tensor | None) -> Tensor | None:
        if values is None:
            return None
        shape = shape_along(parameter_dims(self.spec), self.x.shape)
        return grouped(values.to(working_dtype(self.x)).reshape(shape), self.groups)

    def _output(
        self,
        z: Tensor,
        slope: Tensor,
        intercept: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        """(z · slope + intercept) · weight + bias, with the input's dtype and strides."""
        weight, bias = self._weight(weight), self._parameter(bias)
        if self.is_row:
            y = _scaled(_scaled(z, slope, intercept), weight, bias)
        else:  # all four are small, so combine them before the pass over z
            if weight is not None:
                slope, intercept = slope * weight, None if intercept is None else intercept * weight
            if bias is not None:
                intercept = bias if intercept is None else intercept + bias
            y = _scaled(z, slope, intercept)
        return finished(self._ungrouped(y), self.x, self.mask)


def _scaled(z: Tensor, slope: Tensor | None, intercept: Tensor | None) -> Tensor:
    """z · slope + intercept. It may overwrite `z`."""
    z = z if slope is None else torch.mul(z, slope, out=reuse(z))
    return z if intercept is None else torch.add(z, intercept, out=reuse(z))


def _summed(values: Tensor, dims: list[int]) -> Tensor:
    return values.sum(dims, keepdim=True) if dims else values


def grouped(tensor: _MaybeTensor, groups: int | None) -> _MaybeTensor:
    """(N, C, *S) as (N, G, C / G, *S), for a tensor or a mask."""
    if groups is None or tensor is None:
        return tensor
    channels = tensor.shape[1]
    return tensor.unflatten(1, (1, 1) if channels == 1 else (groups, channels // max(groups, 1)))
