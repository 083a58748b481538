"""The tables that backends, autograd and ranks exchange. Their first dimension holds these rows:

- A norm's statistics: COUNT, MEAN, STD and RSTD. An L2 norm has no use for a count, and keeps
  there what its backward divides by.
- A norm's projections, in backward: the means of g·w and of g·w·x̂.
- A softmax's statistics: the peak, Σ exp(x − peak), and Σ weight · (peak − x).

STD is stored because a variance can overflow. Ranks exchange tables in float64: rounding a mean of
1e4 to float32 would already shift unit-variance data by 6e-4. So in a float32 table, the REMAINDER
of the mean takes the place of STD, which backward does not need. Running statistics do, and get it
from a fifth row, NARROW_STD. On a device without float64, every backend's table is a float32 one.
"""

import math

import torch
from torch import Tensor

from .devices import wide_dtype

COUNT, MEAN, STD, RSTD = range(4)
REMAINDER, NARROW_STD = STD, 4

# The rules of a norm: x − mean over its deviation, or x over its root mean square, over
# max(‖x‖, eps), or over ‖x‖ + eps.
CENTRED, RMS, L2_CLAMP, L2_ADD = range(4)


def floor_of(eps: float, rule: int) -> float:
    """eps in the unit of x, with its sign. As a root, an eps far below float32's range fits."""
    return math.copysign(abs(eps) ** 0.5, eps) if rule in (CENTRED, RMS) else eps


def groups_of(table: Tensor) -> int | None:
    """The number of groups in a channel norm's table, or None if it is over the whole batch."""
    return table.shape[2] if table.dim() == 3 else None


def computed_dtype(dtype: torch.dtype) -> torch.dtype:
    """The precision that kernels compute a dtype in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def wide(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor.device))


def narrowed(statistics: Tensor) -> Tensor:
    """A norm's float64 statistics, in float32."""
    count, mean, std, rstd = statistics.float()
    return torch.stack([count, mean, (statistics[MEAN] - mean).float(), rstd, std])


def widened(statistics: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """A norm's statistics of either kind, with the rows of the float64 kind."""
    if statistics.dtype == torch.float64:
        return statistics
    count, mean, remainder, rstd, *std = statistics.to(dtype).unbind()
    return torch.stack([count, mean + remainder, std[0] if std else torch.zeros_like(mean), rstd])


def merged(counts: Tensor, means: Tensor, variances: Tensor, dim: int) -> tuple[Tensor, ...]:
    """Merge moments along `dim`. Means are taken relative to one of them, so equal ones stay so."""
    count = counts.sum(dim, keepdim=True)
    shares = counts.to(means.dtype) / count.clamp_min(1)
    anchor = means.detach().gather(dim, counts.argmax(dim, keepdim=True))
    offsets = means - anchor
    shift = (shares * offsets).sum(dim, keepdim=True)
    distances = offsets - shift
    var = (shares * variances + shares * distances * distances).sum(dim)
    return count.squeeze(dim), (anchor + shift).squeeze(dim), var


def merged_moments(tables: Tensor, eps: float) -> Tensor:
    """The statistics of several tables' data together. They are stacked on the first dimension."""
    counts, means, deviations, _ = tables.unbind(1)
    # Divide by a power of two near the largest value: nothing overflows, and nothing is rounded.
    size = torch.maximum(means.abs(), deviations).amax(0).clamp_min(2.0**-1022)
    unit = (size.view(torch.int64) & 0x7FF << 52).view(torch.float64)
    count, mean, var = merged(counts, means / unit, (deviations / unit).square(), 0)
    std = var.sqrt() * unit
    root = std.hypot(torch.full_like(std, eps**0.5)) if eps >= 0 else (std * std + eps).sqrt()
    return torch.stack([count, mean * unit, std, torch.where(root == 0, 0.0, 1 / root)])


def merged_exponentials(peaks: Tensor, masses: Tensor) -> tuple[Tensor, Tensor]:
    """Merge (max x, Σ exp(x − max x)) over the first dimension. Nothing at all gives (0, 0)."""
    peak = peaks.amax(0)
    peak = torch.where(peak == -torch.inf, 0.0, peak)
    return peak, (masses * (peaks - peak).exp()).sum(0)
