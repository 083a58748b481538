"""The table of statistics that backends, autograd and ranks exchange.

It is float64, with a row per statistic and the columns below: (C, 4) for batch norm and (N, G, 4)
for group and instance norm. A float32 mean of 1e4 would already cost 6e-4 of a unit deviation, and
a variance, unlike a deviation, can overflow.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

COUNT, MEAN, STD, RSTD = range(4)
COLUMNS = 4

# The rules of the row family: x − mean over its deviation, or x over its root mean square, over
# max(‖x‖, eps), or over ‖x‖ + eps.
LAYER, RMS, L2_CLAMP, L2_ADD = range(4)


class Running(NamedTuple):
    """Running statistics, and how a training step updates them."""

    mean: Tensor
    var: Tensor
    momentum: float | None  # None: a cumulative average over `batches`
    batches: Tensor | None = None


def groups_of(statistics: Tensor) -> int | None:
    """None for statistics over the whole batch."""
    return statistics.shape[1] if statistics.dim() == 3 else None


def computed_dtype(dtype: torch.dtype) -> torch.dtype:
    """The precision that kernels compute a dtype in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def frozen_statistics(running: Running, eps: float, dtype: torch.dtype = torch.float64) -> Tensor:
    """The table that normalizes by running statistics. Only MEAN and RSTD are filled in."""
    mean, var = running.mean.flatten().to(dtype), running.var.flatten().to(dtype)
    blank = torch.zeros_like(mean)
    return torch.stack([blank, mean, blank, (var + eps).rsqrt()], dim=-1)


def outgrew_float64(x: Tensor, statistics: Tensor) -> bool:
    """Kernels square in float64, which only float64 input can outgrow. The reference rescales."""
    if x.dtype != torch.float64:
        return False
    rstd = statistics[..., RSTD]
    return not ((rstd > 1e-120) & (rstd < 1e120)).all()


def merged_moments(tables: Tensor, eps: float) -> Tensor:
    """The statistics of several tables' data together. They are stacked on the first dimension."""
    counts, means, deviations, _ = tables.unbind(-1)
    count = counts.sum(0)
    shares = counts / count.clamp_min(1)
    # Measured from one of the means, equal means merge exactly. Halves cannot overflow.
    anchor = means.gather(0, counts.argmax(0, keepdim=True))[0]
    offsets = means / 2 - anchor / 2
    shift = (shares * offsets).sum(0)
    spreads = shares.sqrt() * (deviations / 2).hypot(offsets - shift)
    std = 2 * functools.reduce(torch.hypot, spreads.unbind())
    root = std.hypot(torch.ones_like(std) * eps**0.5) if eps >= 0 else (std * std + eps).sqrt()
    rstd = torch.where(root == 0, 0.0, 1 / root)
    return torch.stack([count, anchor + shift + shift, std, rstd], dim=-1)


def merged_exponentials(peaks: Tensor, masses: Tensor) -> tuple[Tensor, Tensor]:
    """Merge (max x, Σ exp(x − max x)) over the first dimension. Nothing at all gives (0, 0)."""
    peak = peaks.amax(0)
    peak = torch.where(peak == -torch.inf, 0.0, peak)
    return peak, (masses * (peaks - peak).exp()).sum(0)
