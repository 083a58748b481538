"""The table of statistics that backends, autograd and ranks exchange.

It is float64, with a row per statistic and the columns below: (C, 4) for batch norm and (N, G, 4)
for group and instance norm. A float32 mean of 1e4 would already cost 6e-4 of a unit deviation, and
a variance, unlike a deviation, can overflow.
"""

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
