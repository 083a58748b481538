"""The update of running statistics, in one launch where torch would take thirty."""

import ctypes

import torch
import triton
import triton.language as tl
from torch import Tensor

from isonorm._core.statistics import Running

from ..memory import dense
from .arithmetic import narrowed, ratio, widened
from .launch import kernel, launch
from .norms import flat
from .terms import COLUMNS, COUNT, MEAN, STD

_WARPS = 16
_BLOCK = tl.constexpr(32 * _WARPS)


@triton.jit
def _move(buffer: tl.tensor, moves: tl.tensor, target: tl.tensor, momentum: tl.tensor) -> None:
    old = tl.load(buffer, moves)
    if old.dtype == tl.float64:
        new = (1.0 - momentum) * old + momentum * target
    else:
        new = (1.0 - momentum) * widened(old).to(tl.float64) + momentum * target
        new = narrowed(new.to(tl.float32), old.dtype)
    tl.store(buffer, new, moves)


@kernel
def update_running(
    first: tl.int64,
    table: tl.tensor,
    samples: tl.int64,
    channels: tl.int64,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batches: "tl.tensor | None",
    momentum: float,
    momentum_rest: float,  # what a float32 argument cannot hold of it
    CUMULATIVE: tl.constexpr,
) -> None:
    """One program does it all, because the count of batches depends on every channel."""
    if CUMULATIVE:
        share = 1.0 / (tl.load(batches) + 1).to(tl.float64)
    else:
        share = tl.full([1], momentum, tl.float32).to(tl.float64)
        share += tl.full([1], momentum_rest, tl.float32).to(tl.float64)
    moved, start = tl.zeros([_BLOCK], tl.int32), channels * 0
    while start < channels:
        channel, sample = start + tl.arange(0, _BLOCK), samples * 0
        seen = tl.zeros([_BLOCK], tl.float64)
        mean, var = seen, seen
        while sample < samples:
            row = table + (sample * channels + channel) * COLUMNS
            count = tl.load(row + COUNT, channel < channels, 0.0)
            enough = count > 1.0
            std = tl.load(row + STD, enough, 0.0)
            seen += enough.to(tl.float64)
            mean += tl.load(row + MEAN, enough, 0.0)
            var += ratio(std * std * count, count - 1.0)
            sample += 1
        _move(running_mean + channel, seen > 0.0, mean / seen, share)
        _move(running_var + channel, seen > 0.0, var / seen, share)
        moved |= (seen > 0.0).to(tl.int32)
        start += _BLOCK
    if batches is not None:
        counted = tl.load(batches) + tl.max(moved, 0)
        tl.debug_barrier()  # every thread has read the old count
        tl.store(batches, counted)


def track(statistics: Tensor, running: Running) -> None:
    channels = statistics.shape[-2]
    buffers = running.mean, running.var, running.batches
    mean, var = flat(running.mean, channels), flat(running.var, channels)
    batches = dense(running.batches, torch.int64, 1)
    if batches is not None and batches.device != statistics.device:
        batches = batches.to(statistics.device)
    samples, table = statistics.shape[:-2].numel(), statistics.contiguous()
    momentum = running.momentum or 0.0
    rounded = ctypes.c_float(momentum).value
    rule = rounded, momentum - rounded, running.momentum is None and batches is not None
    launch(
        update_running, table.device, 1, _WARPS, table, samples, channels, mean, var, batches, *rule
    )
    for buffer, result in zip(buffers, (mean, var, batches), strict=True):
        if buffer is not None and result is not None and result is not buffer:
            buffer.detach().copy_(result)
