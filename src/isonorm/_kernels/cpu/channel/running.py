"""The update of running statistics: a dozen small torch calls would cost more than many a norm."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from isonorm._core.statistics import COLUMNS, COUNT, MEAN, STD, Running, computed_dtype

from ...memory import dense
from ..launch import launch
from ..simd import Doubles, Integers, Real


class Arguments(NamedTuple):
    samples: int
    channels: int
    momentum: float
    cumulative: bool
    statistics: Doubles
    mean: Real
    var: Real
    batches: Integers


def update(first_worker: int, last_worker: int, a: Any) -> None:
    momentum = 1.0 / (a.batches[0] + 1) if a.cumulative else a.momentum
    updated = False
    for channel in range(a.channels):
        samples = mean = var = 0.0
        for sample in range(a.samples):
            row = a.statistics + (sample * a.channels + channel) * COLUMNS
            if row[COUNT] > 1.0:
                samples += 1.0
                mean += row[MEAN]
                var += row[STD] * row[STD] * row[COUNT] / (row[COUNT] - 1.0)
        if samples > 0.0:
            a.mean[channel] = (1.0 - momentum) * a.mean[channel] + momentum * mean / samples
            a.var[channel] = (1.0 - momentum) * a.var[channel] + momentum * var / samples
            updated = True
    if updated and a.batches:
        a.batches[0] += 1


def track(statistics: Tensor, running: Running) -> None:
    """Move running statistics toward those of this batch, in channels that have two values."""
    channels, dtype = statistics.shape[-2], computed_dtype(running.mean.dtype)
    buffers = running.mean, running.var, running.batches
    mean, var = dense(running.mean, dtype, channels), dense(running.var, dtype, channels)
    batches = dense(running.batches, torch.int64, 1)
    arguments = Arguments(
        samples=statistics.numel() // (channels * COLUMNS),
        channels=channels,
        momentum=running.momentum or 0.0,
        cumulative=running.momentum is None and batches is not None,
        statistics=statistics,
        mean=mean,
        var=var,
        batches=batches,
    )
    launch(update, dtype, arguments, tasks=1, workers=1)
    for buffer, result in zip(buffers, (mean, var, batches), strict=True):
        if buffer is not None and result is not None and result is not buffer:
            buffer.detach().copy_(result)
