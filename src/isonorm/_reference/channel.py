"""Batch, instance and group norm. `groups` is None for statistics over the whole batch."""

import torch
from torch import Tensor

from isonorm._core.statistics import COLUMNS, MEAN, RSTD, Running

from .common import affine, finished, nonzero, standardize, widened


def normalize(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """The output, and the table of statistics."""
    wide = widened(x, mask)
    if groups is None:
        y, *columns = standardize(wide, mask, (0, *range(2, x.dim())), eps)
    else:
        split = (groups, x.shape[1] // groups)
        grouped_mask = None
        if mask is not None:
            grouped_mask = mask.unsqueeze(1) if mask.shape[1] == 1 else mask.unflatten(1, split)
        dims = tuple(range(2, x.dim() + 1))
        y, *columns = standardize(wide.unflatten(1, split), grouped_mask, dims, eps)
        y = y.flatten(1, 2)
    rows = (x.shape[1],) if groups is None else (x.shape[0], groups)
    statistics = torch.stack(columns, dim=-1).detach().reshape(*rows, COLUMNS)
    return finished(affine(y, weight, bias, _per_channel(x)), x, mask), statistics


def apply(
    x: Tensor, mask: Tensor | None, statistics: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Normalize by a given row of statistics per channel."""
    shape = _per_channel(x)
    y = (widened(x, mask) - statistics[:, MEAN].reshape(shape)) * statistics[:, RSTD].reshape(shape)
    return finished(affine(y, weight, bias, shape), x, mask)


def track(statistics: Tensor, running: Running, always_count: bool) -> None:
    """Move running statistics toward those of this batch, in channels that have two values.

    Instance norm averages over the samples that have two. The batch is counted if any channel
    moved, or if `always_count`.
    """
    table = statistics if statistics.dim() == 3 else statistics.unsqueeze(0)
    count, mean, std, _ = table.unbind(-1)
    enough = count > 1
    samples = enough.sum(0)
    momentum: Tensor | float = running.momentum or 0.0
    if running.momentum is None and running.batches is not None:
        momentum = 1 / (running.batches + 1).to(table.dtype)

    unbiased = std.square() * count / nonzero(count - 1)
    for buffer, values in (running.mean, mean), (running.var, unbiased):
        old = buffer.detach().flatten().to(table.dtype)
        new = torch.where(enough, values, 0.0).sum(0) / samples.clamp_min(1)
        moved = torch.where(samples > 0, (1 - momentum) * old + momentum * new, old)
        buffer.copy_(moved.view(buffer.shape))
    if running.batches is not None:
        running.batches.add_(1 if always_count else enough.any().to(running.batches.dtype))


def _per_channel(x: Tensor) -> tuple[int, ...]:
    return (x.shape[1], *[1] * (x.dim() - 2))
