"""Batch, instance and group norm. `groups` is None for statistics over the whole batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isonorm._core.offsets import Segments
from isonorm._core.statistics import CENTRED, COUNT, L2_CLAMP, RMS, RSTD, computed_dtype

from .common import (
    Span,
    Standardized,
    affine,
    finished,
    nonzero,
    spread,
    standardize,
    standardized,
    total,
    widened,
    working_dtype,
)


class Channels:
    """An input and its mask, seen by the statistics: as (N, G, C / G, *S) if there are groups."""

    rule = CENTRED

    def __init__(self, x: Tensor, mask: Tensor | None, groups: int | None, offsets: Any = None):
        self.x, self.mask, self.groups = x, mask, groups
        self.others: tuple[int, ...] = (0, *range(2, x.dim()))
        self.span: Span = self.others if groups is None else tuple(range(2, x.dim() + 1))
        self.samples = x.shape[0] if offsets is None else offsets.shape[0] - 1
        if offsets is not None:
            self.span = Segments(offsets, x.shape[0], 0, (2,))

    def standardize(self, eps: float) -> Standardized:
        y, *found = standardize(*self._grouped(), self.span, eps)
        return Standardized(y, *map(self._row, found))

    def normalize(self, weight: Any, bias: Any, eps: float) -> tuple[Tensor, Tensor]:
        """The output, and the table of statistics."""
        found = self.standardize(eps)
        table = torch.stack([found.size, found.mean, found.std, found.rstd]).detach()
        return self._finish(found.output, weight, bias), table

    def apply(self, statistics: Tensor, weight: Any, bias: Any) -> Tensor:
        """Normalize by given statistics."""
        return self._finish(self._standardized(statistics), weight, bias)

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
        z, (count, _, _, rstd) = self._standardized(statistics), statistics.unbind()
        sums = torch.stack([self._row(total(values, self.span)) for values in (z, z.square())])
        sums, squares = sum_over_ranks(sums).unbind()
        mean = sums / nonzero(count) if self.rule == CENTRED else torch.zeros_like(sums)
        if self.rule in (CENTRED, RMS):
            factor = nonzero(squares / nonzero(count) - mean.square() + eps * rstd * rstd).rsqrt()
        else:  # where the count is 0, the denominator is a constant
            length = torch.where(count == 0, 1.0, nonzero(squares)).sqrt()
            floor = 0.0 if self.rule == L2_CLAMP else torch.where(count == 0, 0.0, eps * rstd)
            factor = 1 / (length + floor)
        return self._finish((z - self._spread(mean)) * self._spread(factor), weight, bias)

    def grad_sums(self, grad: Tensor, statistics: Tensor, weight: Any) -> tuple[Tensor, ...]:
        """The means of g·w and g·w·x̂ for each statistic, and the gradients of weight and bias."""
        g = widened(grad, self.mask)
        terms = g, g * self._standardized(statistics).reshape(g.shape)
        sums = [self._row(total(self._weighted(term, weight), self.span)) for term in terms]
        if self.rule != CENTRED:
            sums[0] = torch.zeros_like(sums[0])
        bias_grad, weight_grad = (
            (t.sum(self.others) if self.others else t).to(computed_dtype(self.x.dtype))
            for t in terms
        )
        count = statistics[COUNT]
        means = torch.where(count == 0, 0.0, torch.stack(sums) / nonzero(count))
        return means, weight_grad, bias_grad

    def grad_apply(
        self, grad: Tensor, statistics: Tensor, weight: Any, projections: Tensor
    ) -> Tensor:
        """dx = rstd · (g·w − mean(g·w) − x̂ · mean(g·w·x̂))."""
        along_ones, along_output = map(self._spread, projections.unbind())
        g = self._weighted(widened(grad, self.mask), weight)
        dx = g - along_ones - self._standardized(statistics) * along_output
        return self._finish(dx * self._spread(statistics[RSTD]), None, None)

    def _grouped(self) -> tuple[Tensor, Tensor | None]:
        """The input, widened and with zeros in its padding, and its mask."""
        return grouped(widened(self.x, self.mask), self.groups), grouped(self.mask, self.groups)

    def _row(self, values: Tensor) -> Tensor:
        """From the result of a reduction to a row of a table."""
        if self.groups is None:
            return values.reshape(self.x.shape[1])
        return values.narrow(0, 0, self.samples).reshape(self.samples, self.groups)

    def _spread(self, row: Tensor) -> Tensor:
        """From a row of a table to values that broadcast against the grouped input."""
        ones = [1] * (self.x.dim() - 2 if self.groups is None else self.x.dim() - 1)
        return spread(row.reshape(*row.shape, *ones), self.span)

    def _standardized(self, statistics: Tensor) -> Tensor:
        _, mean, _, rstd = statistics.unbind()
        return standardized(*self._grouped(), self._spread(mean), self._spread(rstd))

    def _affine(self, y: Tensor, weight: Any, bias: Any) -> Tensor:
        return affine(y, weight, bias, (y.shape[1], *[1] * (y.dim() - 2)))

    def _weighted(self, values: Tensor, weight: Any) -> Tensor:
        return grouped(self._affine(values, weight, None), self.groups)

    def _finish(self, y: Tensor, weight: Any, bias: Any) -> Tensor:
        y = y if self.groups is None else y.flatten(1, 2)
        return finished(self._affine(y, weight, bias), self.x, self.mask)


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
    for buffer, values in (running_mean, mean), (running_var, unbiased):
        old = buffer.detach().flatten().to(table.dtype)
        new = torch.where(enough, values, 0.0).sum(0) / samples.clamp_min(1)
        moved = torch.where(moves, (1 - momentum) * old + momentum * new, old)
        buffer.copy_(moved.view(buffer.shape))
    if batches is not None:
        batches.add_(1 if always_count else enough.any().to(batches.dtype))
