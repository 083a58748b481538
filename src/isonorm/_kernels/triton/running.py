"""The update of running statistics."""

import ctypes
import math
from typing import NamedTuple

import triton
import triton.language as tl

from isonorm._core import statistics

from .arguments import Data, size
from .arithmetic import narrowed, ratio, widened
from .launch import kernel

WARPS = 16
_INFINITY = tl.constexpr(math.inf)
_BLOCK = tl.constexpr(32 * WARPS)
_MEAN, _STD = tl.constexpr(statistics.MEAN), tl.constexpr(statistics.STD)
_REMAINDER, _NARROW_STD = tl.constexpr(statistics.REMAINDER), tl.constexpr(statistics.NARROW_STD)


class Update(NamedTuple):
    momentum: tl.tensor
    remainder: tl.tensor  # what a float32 argument cannot hold of it
    CUMULATIVE: tl.constexpr


def update_of(momentum: float | None, has_batches: bool) -> Update:
    rounded = ctypes.c_float(momentum or 0.0).value
    return Update(
        rounded, (momentum or 0.0) - rounded, tl.constexpr(momentum is None and has_batches)
    )


@triton.jit
def _move(buffer: tl.tensor, moves: tl.tensor, target: tl.tensor, momentum: tl.tensor) -> None:
    old = tl.load(buffer, moves)
    if old.dtype == tl.float64:
        new = (1.0 - momentum) * old + momentum * target
    else:
        new = (1.0 - momentum) * widened(old).to(tl.float64) + momentum * target
        new = narrowed(new.to(tl.float32), old.dtype)
    tl.store(buffer, new, moves)


@triton.jit
def update_running(
    update: Update,
    data: Data,
    channel: tl.tensor,
    moves: tl.tensor,
    mean: tl.tensor,
    var: tl.tensor,
) -> None:
    """It reads the count of batches, so that must change only when all channels are done."""
    moves &= (tl.abs(mean) < _INFINITY) & (var < _INFINITY)
    if update.CUMULATIVE:
        share = 1.0 / (tl.load(data.batches) + 1).to(tl.float64)
    else:
        share = tl.full([1], update.momentum, tl.float32).to(tl.float64)
        share += tl.full([1], update.remainder, tl.float32).to(tl.float64)
    _move(data.running_mean + channel, moves, mean, share)
    _move(data.running_var + channel, moves, var, share)


@triton.jit
def count_batch(batches: tl.tensor, counts: tl.tensor, rows: tl.tensor) -> None:
    """Count the batch if any statistic had two or more values. One program does this."""
    moved, start = tl.zeros([_BLOCK], tl.int32), rows * 0
    while start < rows:
        row = start + tl.arange(0, _BLOCK)
        moved |= (tl.load(counts + row, row < rows, 0.0) > 1.0).to(tl.int32)
        start += _BLOCK
    counted = tl.load(batches) + tl.max(moved, 0)
    tl.debug_barrier()  # every thread has read the old count
    tl.store(batches, counted)


class Tracking(NamedTuple):
    samples: tl.tensor
    channels: tl.tensor
    update: Update


@kernel
def track(first: tl.int64, sizes: Tracking, data: Data) -> None:
    """One program moves the buffers toward the average of the samples with two or more values."""
    IS_NARROW: tl.constexpr = data.statistics.dtype.element_ty == tl.float32
    channels, samples = size(sizes.channels).to(tl.int64), size(sizes.samples)
    rows, start = samples * channels, channels * 0
    while start < channels:
        channel, sample = start + tl.arange(0, _BLOCK), samples * 0
        seen = tl.zeros([_BLOCK], tl.float64)
        mean, var = seen, seen
        while sample < samples:
            row = data.statistics + sample * channels + channel
            count = tl.load(row, channel < channels, 0.0).to(tl.float64)
            enough = count > 1.0
            std = tl.load(row + (_NARROW_STD if IS_NARROW else _STD) * rows, enough, 0.0).to(
                tl.float64
            )
            seen += enough.to(tl.float64)
            mean += tl.load(row + _MEAN * rows, enough, 0.0).to(tl.float64)
            if IS_NARROW:
                mean += tl.load(row + _REMAINDER * rows, enough, 0.0).to(tl.float64)
            var += ratio(std * std * count, count - 1.0)
            sample += 1
        update_running(sizes.update, data, channel, seen > 0.0, mean / seen, var / seen)
        start += _BLOCK
    if data.batches is not None:
        count_batch(data.batches, data.statistics, rows)
