"""Batch, instance and group norm. `groups` is None for statistics over the whole batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isonorm._core.statistics import COUNT, RSTD, computed_dtype, groups_of

from .common import affine, finished, nonzero, select, standardize, widened, working_dtype


def normalize(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """The output, and the table of statistics."""
    y, *columns = standardize(
        _grouped(widened(x, mask), groups), _grouped(mask, groups), _spanned(x, groups), eps
    )
    rows = (x.shape[1],) if groups is None else (x.shape[0], groups)
    statistics = torch.stack(columns).detach().reshape(len(columns), *rows)
    return _finish(y, x, mask, weight, bias), statistics


def frozen(x: Tensor, running_mean: Tensor, running_var: Tensor, eps: float) -> Tensor:
    """The table that normalizes by running statistics. Only MEAN and RSTD are filled in."""
    mean, var = (t.flatten().to(working_dtype(x)) for t in (running_mean, running_var))
    blank = torch.zeros_like(mean)
    return torch.stack([blank, mean, blank, (var + eps).rsqrt()])


def apply(
    x: Tensor, mask: Tensor | None, statistics: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Normalize by given statistics."""
    return _finish(_standardized(x, mask, statistics), x, mask, weight, bias)


def refine(
    x: Tensor,
    mask: Tensor | None,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    sum_over_ranks: Callable[[Tensor], Tensor],
) -> Tensor:
    """`normalize` over the data of all ranks, given their statistics as constants.

    Normalizing again what those have normalized changes no value. But it shows autograd how the
    statistics depend on x, through sums in which nothing cancels.
    """
    z, dims = _standardized(x, mask, statistics), _spanned(x, groups_of(statistics))
    count, _, _, rstd = _columns(statistics, x)
    sums = torch.stack([z.sum(dims, keepdim=True), z.square().sum(dims, keepdim=True)])
    mean, mean_square = sum_over_ranks(sums) / nonzero(count)
    y = (z - mean) * nonzero(mean_square - mean.square() + eps * rstd * rstd).rsqrt()
    return _finish(y, x, mask, weight, bias)


def grad_sums(
    grad: Tensor, x: Tensor, mask: Tensor | None, statistics: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The means of g·w and g·w·x̂ for each statistic, and the gradients of weight and bias."""
    groups, g = groups_of(statistics), widened(grad, mask)
    terms = g, g * _standardized(x, mask, statistics).reshape(x.shape)
    weighted = (_grouped(affine(t, weight, None, _per_channel(x)), groups) for t in terms)
    projections = torch.stack([t.sum(_spanned(x, groups)) for t in weighted])
    bias_grad, weight_grad = (t.sum(_spanned(x, None)).to(computed_dtype(x.dtype)) for t in terms)
    return projections / nonzero(statistics[COUNT]), weight_grad, bias_grad


def grad_apply(
    grad: Tensor,
    x: Tensor,
    mask: Tensor | None,
    statistics: Tensor,
    weight: Tensor | None,
    projections: Tensor,
) -> Tensor:
    """dx = rstd · (g·w − mean(g·w) − x̂ · mean(g·w·x̂))."""
    g = _grouped(affine(widened(grad, mask), weight, None, _per_channel(x)), groups_of(statistics))
    along_ones, along_output = _columns(projections, x)
    dx = g - along_ones - _standardized(x, mask, statistics) * along_output
    return _finish(dx * _columns(statistics, x)[RSTD], x, mask, None, None)


def track(
    statistics: Tensor,
    running_mean: Any,
    running_var: Any,
    batches: Tensor | None,
    rate: float | None,
    always_count: bool,
) -> None:
    """Move running statistics toward those of this batch, in channels that have two values.

    Instance norm averages over the samples that have two. The batch is counted if any channel
    moved, or if `always_count`.
    """
    table = statistics if statistics.dim() == 3 else statistics.unsqueeze(1)
    count, mean, std, _ = table.unbind()
    enough = count > 1
    samples = enough.sum(0)
    momentum: Tensor | float = rate or 0.0
    if rate is None and batches is not None:
        momentum = 1 / (batches + 1).to(table.dtype)

    unbiased = std.square() * count / nonzero(count - 1)
    for buffer, values in (running_mean, mean), (running_var, unbiased):
        old = buffer.detach().flatten().to(table.dtype)
        new = torch.where(enough, values, 0.0).sum(0) / samples.clamp_min(1)
        moved = torch.where(samples > 0, (1 - momentum) * old + momentum * new, old)
        buffer.copy_(moved.view(buffer.shape))
    if batches is not None:
        batches.add_(1 if always_count else enough.any().to(batches.dtype))


def _per_channel(x: Tensor) -> tuple[int, ...]:
    return (x.shape[1], *[1] * (x.dim() - 2))


def _grouped(tensor: Any, groups: int | None) -> Any:
    """(N, C, *S) as (N, G, C / G, *S), for a tensor or a mask."""
    if groups is None or tensor is None:
        return tensor
    channels = tensor.shape[1]
    return tensor.unflatten(1, (1, 1) if channels == 1 else (groups, channels // max(groups, 1)))


def _spanned(x: Tensor, groups: int | None) -> tuple[int, ...]:
    """The dimensions of the grouped input that a statistic spans."""
    return (0, *range(2, x.dim())) if groups is None else tuple(range(2, x.dim() + 1))


def _columns(table: Tensor, x: Tensor) -> list[Tensor]:
    """A table's columns, shaped to broadcast against the grouped input."""
    ones = [1] * (x.dim() - 2 if groups_of(table) is None else x.dim() - 1)
    return [column.reshape(*column.shape, *ones) for column in table.unbind()]


def _standardized(x: Tensor, mask: Tensor | None, statistics: Tensor) -> Tensor:
    """x̂, grouped, and 0 in the padding. No difference of two halves overflows."""
    groups, (_, mean, _, rstd) = groups_of(statistics), _columns(statistics, x)
    z = (_grouped(widened(x, mask), groups) / 2 - mean / 2) * rstd * 2
    return select(_grouped(mask, groups), z)


def _finish(
    y: Tensor, x: Tensor, mask: Tensor | None, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    y = y.flatten(1, 2) if y.dim() > x.dim() else y
    return finished(affine(y, weight, bias, _per_channel(x)), x, mask)
