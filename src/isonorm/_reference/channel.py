"""Batch, instance and group norm. `groups` is None for statistics over the whole batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core.offsets import Segments
from isonorm._core.recomputation import is_first_forward
from isonorm._core.spec import APPLY, REDUCE, Operands, Results, Spec
from isonorm._core.statistics import CENTRED, COUNT, L2_CLAMP, RMS, RSTD, narrowed

from .common import (
    Span,
    finished,
    fresh,
    inverse,
    nonzero,
    select,
    spare,
    spread,
    total,
    widened,
    working_dtype,
)
from .standardize import Standardized, centred, halved_difference


class Channels:
    """An input and its mask, seen by the statistics: as (N, G, C / G, *S) if there are groups."""

    rule = CENTRED

    def __init__(self, x: Tensor, mask: Tensor | None, groups: int | None, offsets: Any = None):
        self.x, self.mask, self.groups = x, mask, groups
        self.valid = grouped(mask, groups)
        rank = x.dim() + (groups is not None)
        self.own: tuple[int, ...] = (1,) if groups is None else (1, 2)  # the parameters' dimensions
        self.span: Span = (0, *range(2, rank)) if groups is None else tuple(range(2, rank))
        self.samples = x.shape[0] if offsets is None else offsets.shape[0] - 1
        if offsets is not None:
            self.span = Segments(offsets, x.shape[0], 0, (2,))

    def standardize(self, eps: float) -> Standardized:
        return centred(self._grouped(self.x), self.valid, self.span, eps)

    def measure(self) -> tuple[Tensor, ...]:
        """Counts, and differentiable means and variances."""
        return tuple(self._rows(t[None])[0] for t in self.standardize(0.0).moments())

    def table(self, found: Standardized) -> Tensor:
        return self._rows(found.table())

    def normalize(self, found: Standardized, weight: Any, bias: Any) -> Tensor:
        slope = spread(found.scale, self.span)
        intercept = None if found.rest is None else spread(-found.rest * found.scale, self.span)
        return self._finish(self._affine(found.z, slope, intercept, weight, bias))

    def apply(self, statistics: Tensor, weight: Any, bias: Any) -> Tensor:
        """Normalize by given statistics."""
        return self._finish(self._affine(*self._deviations(self._spread(statistics)), weight, bias))

    def refine(
        self,
        statistics: Tensor,
        weight: Any,
        bias: Any,
        eps: float,
        sum_over_ranks: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """`normalize` over the data of all ranks, given their statistics as constants.

        Normalizing again what those have normalized changes no value. But it shows autograd how the
        statistics depend on x, through sums in which nothing cancels.
        """
        z, (count, _, _, rstd) = self._normalized(self._spread(statistics)), statistics.unbind()
        sums = self._rows(torch.stack([total(values, self.span) for values in (z, z.square())]))
        sums, squares = sum_over_ranks(sums.to(statistics.dtype)).unbind()
        mean = sums / nonzero(count) if self.rule == CENTRED else torch.zeros_like(sums)
        if self.rule in (CENTRED, RMS):
            factor = nonzero(squares / nonzero(count) - mean.square() + eps * rstd * rstd).rsqrt()
        else:  # where the count is 0, the denominator is a constant
            length = torch.where(count == 0, 1.0, nonzero(squares)).sqrt()
            floor = 0.0 if self.rule == L2_CLAMP else torch.where(count == 0, 0.0, eps * rstd)
            factor = 1 / (length + floor)
        slope, intercept = self._spread(torch.stack([factor, -mean * factor]).to(z.dtype))
        return self._finish(self._affine(z, slope, intercept, weight, bias))

    def backward(self, spec: Spec, operands: Operands, grad: Tensor) -> Results:
        """dx = rstd · (g·w − mean(g·w) − x̂ · mean(g·w·x̂)), in the working precision.

        The table has those two means, unless the operands' `projections` gave them.
        """
        statistics, g = self._spread(operands.statistics), self._grouped(grad)
        weight, rstd = self._weight(operands.weight), statistics[RSTD]
        table: Any = operands.projections
        weight_grad = bias_grad = None
        if spec.stages & REDUCE or not spec.frozen:
            normalized = self._normalized(statistics)
        if spec.stages & REDUCE:
            others = [d for d in range(g.dim()) if d not in self.own]
            shared = [d for d in others if isinstance(self.span, tuple) and d in self.span]
            products = torch.mul(g, normalized, out=fresh(normalized))
            sums, dots = _summed(g, shared), _summed(products, shared)
            if spec.parameter_grads is not None:
                weight_grad, bias_grad = _summed(dots, others), _summed(sums, others)
            if weight is not None:
                sums = torch.mul(sums, weight, out=fresh(sums))
                dots = torch.mul(dots, weight, out=spare(dots) if others else None)
            table = self._rows(torch.stack([total(t, self.span) for t in (sums, dots)]))
            table = table * inverse(operands.statistics[COUNT])
            if self.rule != CENTRED:
                table = torch.stack([torch.zeros_like(table[1]), table[1]])
        if not spec.stages & APPLY:
            return Results(None, table, weight_grad, bias_grad)
        if spec.frozen:
            dx = g * (rstd if weight is None else rstd * weight)
        else:
            along_ones, along_output = self._spread(-table.to(g.dtype))
            dx = scaled(normalized, along_output, along_ones if self.rule == CENTRED else None)
            # Rounded as it was for its mean, g·w cancels exactly in a statistic of one value.
            g = g if weight is None else torch.mul(g, weight, out=fresh(g))
            dx = torch.add(dx, g, out=spare(dx))
            dx = torch.mul(dx, rstd, out=spare(dx))
        return Results(self._ungrouped(dx), table, weight_grad, bias_grad)

    def _grouped(self, values: Tensor) -> Tensor:
        """In the working precision, and with zeros in the padding."""
        return grouped(widened(values, self.mask), self.groups)

    def _ungrouped(self, values: Tensor) -> Tensor:
        return values if self.groups is None else values.flatten(1, 2)

    def _rows(self, stacked: Tensor) -> Tensor:
        """From the results of reductions to a table."""
        if self.groups is None:
            return stacked.flatten(1)
        return stacked.narrow(1, 0, self.samples).flatten(2)

    def _spread(self, table: Tensor) -> Sequence[Tensor]:
        """From a table to rows that broadcast against the grouped input."""
        ones = [1] * (self.x.dim() - 2 if self.groups is None else self.x.dim() - 1)
        table = self._narrowed(table)
        return [spread(row, self.span) for row in table.reshape(*table.shape, *ones).unbind()]

    def _narrowed(self, table: Tensor) -> Tensor:
        is_too_wide = table.dtype == torch.float64 != working_dtype(self.x)
        return narrowed(table) if is_too_wide else table

    def _deviations(self, statistics: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor | None]:
        """d, and the slope and intercept that make x̂ of it."""
        _, mean, remainder, rstd, *_ = statistics
        halves = halved_difference(self._grouped(self.x), self.valid, mean)
        has_remainder = self.rule == CENTRED and mean.dtype == torch.float32
        return halves, rstd * 2, -remainder * rstd if has_remainder else None

    def _normalized(self, statistics: Sequence[Tensor]) -> Tensor:
        return select(self.valid, scaled(*self._deviations(statistics)))

    def _weight(self, weight: Tensor | None) -> Tensor | None:
        return self._parameter(weight)

    def _parameter(self, values: Tensor | None) -> Tensor | None:
        if values is None:
            return None
        shape = 1, self.x.shape[1], *[1] * (self.x.dim() - 2)
        return grouped(values.to(working_dtype(self.x)).reshape(shape), self.groups)

    def _affine(self, z: Tensor, slope: Tensor, intercept: Any, weight: Any, bias: Any) -> Tensor:
        """(z · slope + intercept) · weight + bias, with the small factors combined first."""
        weight, bias = self._weight(weight), self._parameter(bias)
        if weight is not None:
            slope, intercept = slope * weight, None if intercept is None else intercept * weight
        if bias is not None:
            intercept = bias if intercept is None else intercept + bias
        return scaled(z, slope, intercept)

    def _finish(self, y: Tensor) -> Tensor:
        return finished(self._ungrouped(y), self.x, self.mask)


def scaled(z: Tensor, slope: Tensor | None, intercept: Tensor | None) -> Tensor:
    """z · slope + intercept, of a temporary."""
    z = z if slope is None else torch.mul(z, slope, out=spare(z))
    return z if intercept is None else torch.add(z, intercept, out=spare(z))


def _summed(values: Tensor, dims: list[int]) -> Tensor:
    return values.sum(dims, keepdim=True) if dims else values


def grouped(tensor: Any, groups: int | None) -> Any:
    """(N, C, *S) as (N, G, C / G, *S), for a tensor or a mask."""
    if groups is None or tensor is None:
        return tensor
    channels = tensor.shape[1]
    return tensor.unflatten(1, (1, 1) if channels == 1 else (groups, channels // max(groups, 1)))


def frozen(x: Tensor, running_mean: Tensor, running_var: Tensor, eps: float) -> Tensor:
    """The table that normalizes by running statistics. Only MEAN and RSTD are filled in."""
    mean, var = (t.flatten().to(working_dtype(x)) for t in (running_mean, running_var))
    blank = torch.zeros_like(mean)
    return torch.stack([blank, mean, blank, (var + eps).rsqrt()])


def track(
    statistics: Tensor,
    running_mean: Any,
    running_var: Any,
    batches: Tensor | None,
    rate: float | None,
    always_count: bool,
) -> None:
    """Move running statistics toward those of this batch, in channels that have two values.

    Instance norm averages over the samples that have two. A channel with inf or NaN stays.
    The batch is counted if any channel has two values, or if `always_count`.
    """
    table = statistics if statistics.dim() == 3 else statistics.unsqueeze(1)
    count, mean, std, _ = table.unbind()
    enough = count > 1
    samples = enough.sum(0)
    momentum: Tensor | float = rate or 0.0
    if rate is None and batches is not None:
        momentum = 1 / (batches + 1).to(table.dtype)

    unbiased = std.square() * count / nonzero(count - 1)
    moves = (samples > 0) & (~enough | (mean.isfinite() & unbiased.isfinite())).all(0)
    counts = None if always_count else enough.any()
    if (is_first := is_first_forward(table.device)) is not None:
        moves, counts = moves & is_first, is_first if counts is None else counts & is_first
    for buffer, values in (running_mean, mean), (running_var, unbiased):
        old = buffer.detach().flatten().to(table.dtype)
        new = torch.where(enough, values, 0.0).sum(0) / samples.clamp_min(1)
        moved = torch.where(moves, (1 - momentum) * old + momentum * new, old)
        buffer.copy_(moved.view(buffer.shape))
    if batches is not None:
        batches.add_(1 if counts is None else counts.to(batches.dtype))
