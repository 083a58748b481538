"""The update of the running statistics, and of their count of batches."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Pointers, decode, joined_float, split_float
from .arithmetic import INF, rounded_to, safe_div, to_float32
from .launch import WARP, kernel
from .table import MEAN, NARROW_STD, REMAINDER, STD

WARPS = 16
_BLOCK = tl.constexpr(WARP * WARPS)


class Update(NamedTuple):
    momentum: tl.tensor
    momentum_remainder: tl.tensor  # see `split_float`
    CUMULATIVE: tl.constexpr


def update_of(momentum: float | None, has_batches: bool) -> Update:
    return Update(*split_float(momentum or 0.0), momentum is None and has_batches)


@triton.jit
def _move(buffer: tl.tensor, moves: tl.tensor, target: tl.tensor, momentum: tl.tensor) -> None:
    old = tl.load(buffer, moves)
    if old.dtype == tl.float64:
        new = (1.0 - momentum) * old + momentum * target
    else:
        new = (1.0 - momentum) * to_float32(old).to(tl.float64) + momentum * target
        new = rounded_to(new.to(tl.float32), old.dtype)
    tl.store(buffer, new, moves)


@triton.jit
def update_running(
    update: Update,
    ptrs: Pointers,
    channel: tl.tensor,
    moves: tl.tensor,
    mean: tl.tensor,
    var: tl.tensor,
) -> None:
    """Update the channels where `moves` is set, and the statistics are finite.

    This reads the count of batches, so `count_batch` must wait until all channels are done.
    """
    moves &= (tl.abs(mean) < INF) & (var < INF)
    if update.CUMULATIVE:
        momentum = 1.0 / (tl.load(ptrs.batches) + 1).to(tl.float64)
    else:
        momentum = joined_float(update.momentum, update.momentum_remainder)
    _move(ptrs.running_mean + channel, moves, mean, momentum)
    _move(ptrs.running_var + channel, moves, var, momentum)


@triton.jit
def count_batch(batches: tl.tensor, counts: tl.tensor, statistics: tl.tensor) -> None:
    """Count the batch if any statistic had two or more values. Only one program may call this."""
    moved, start = tl.zeros([_BLOCK], tl.int32), statistics * 0
    while start < statistics:
        index = start + tl.arange(0, _BLOCK)
        moved |= (tl.load(counts + index, index < statistics, 0.0) > 1.0).to(tl.int32)
        start += _BLOCK
    counted = tl.load(batches) + tl.max(moved, 0)
    tl.debug_barrier()  # every thread has read the old count
    tl.store(batches, counted)


class Tracking(NamedTuple):
    samples: tl.tensor
    channels: tl.tensor
    update: Update


@kernel
def track(first: tl.int64, scalars: Tracking, ptrs: Pointers) -> None:
    """One program moves the buffers toward the average of the samples with two or more values."""
    IS_NARROW: tl.constexpr = ptrs.statistics.dtype.element_ty == tl.float32
    STD_ROW: tl.constexpr = NARROW_STD if IS_NARROW else STD
    channels, samples = decode(scalars.channels).to(tl.int64), decode(scalars.samples)
    stride, start = samples * channels, channels * 0
    while start < channels:
        channel, sample = start + tl.arange(0, _BLOCK), samples * 0
        used = tl.zeros([_BLOCK], tl.float64)
        mean, var = used, used
        while sample < samples:
            entry = ptrs.statistics + sample * channels + channel
            count = tl.load(entry, channel < channels, 0.0).to(tl.float64)
            enough = count > 1.0
            std = tl.load(entry + STD_ROW * stride, enough, 0.0).to(tl.float64)
            used += enough.to(tl.float64)
            mean += tl.load(entry + MEAN * stride, enough, 0.0).to(tl.float64)
            if IS_NARROW:
                mean += tl.load(entry + REMAINDER * stride, enough, 0.0).to(tl.float64)
            var += safe_div(std * std * count, count - 1.0)
            sample += 1
        update_running(scalars.update, ptrs, channel, used > 0.0, mean / used, var / used)
        start += _BLOCK
    if ptrs.batches is not None:
        count_batch(ptrs.batches, ptrs.statistics, stride)
