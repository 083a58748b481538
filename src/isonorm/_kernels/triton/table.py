"""Load and store a norm's table of statistics, and normalize the data by it.

All of this is float32, because most GPUs are too slow in float64 for a kernel that reads the data.
`_core/statistics.py` describes the table.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from isonorm._core import statistics

from .arguments import Config, Pointers, decode
from .arithmetic import inverse_power, rescale_for, safe_rsqrt, to_float32
from .lines import Lines, by_line
from .moments import CENTRED, Moments, rstd_and_divisor

COUNT, MEAN = tl.constexpr(statistics.COUNT), tl.constexpr(statistics.MEAN)
STD, RSTD = tl.constexpr(statistics.STD), tl.constexpr(statistics.RSTD)
REMAINDER, NARROW_STD = tl.constexpr(statistics.REMAINDER), tl.constexpr(statistics.NARROW_STD)


class Stats(NamedTuple):
    """The table's entries for the lines of a block."""

    divisor: tl.tensor  # the row COUNT: see `rstd_and_divisor`
    mean: tl.tensor
    remainder: tl.tensor  # the bits of the mean that one float32 cannot hold
    rstd: tl.tensor
    std: tl.tensor  # holds anything unless `finalized` made it, with `TRACKS`


class Coefficients(NamedTuple):
    """x̂ = (x · rescale − centre) · slope + intercept."""

    rescale: tl.tensor  # a power of two that keeps everything in range
    centre: tl.tensor
    slope: tl.tensor
    intercept: tl.tensor  # accounts for the remainder of the mean


@triton.jit
def finalized(config: Config, moments: Moments) -> tuple[Stats, Coefficients]:
    """The statistics of x itself, and the coefficients, from the moments of x · rescale."""
    count, rescale, centre, remainder, squares = moments
    floor, unscale = tl.full([1], config.floor, tl.float32), inverse_power(rescale)
    # For constant data the denominator is eps alone, which a tiny rescale would flush to 0.
    eps_rescale = tl.where(squares == 0.0, rescale_for(floor), rescale)
    slope, divisor = rstd_and_divisor(count, squares, floor * eps_rescale, config.RULE)
    std = tl.zeros_like(squares)
    if config.TRACKS:
        variance = squares / tl.maximum(count, 1.0)
        std = variance * safe_rsqrt(variance) * unscale
    stats = Stats(divisor, centre * unscale, remainder * unscale, slope * eps_rescale, std)
    if config.RULE == CENTRED:  # constant data gives x̂ = 0, unless its slope is NaN
        slope = tl.where((eps_rescale != rescale) & (slope == slope), 0.0, slope)
    return stats, Coefficients(rescale, centre, slope, -remainder * slope)


@triton.jit
def coefficients_of(stats: Stats) -> Coefficients:
    """The table does not keep the rescale, so this chooses one for very large or small data."""
    tiny = (stats.rstd > 2.0**60) & (tl.abs(stats.mean) < 1.0)
    huge = (stats.rstd < 2.0**-60) | (tl.abs(stats.mean) > 2.0**100)
    rescale = tl.where(huge, 2.0**-60, tl.where(tiny, 2.0**60, 1.0))
    slope = stats.rstd * inverse_power(rescale)
    slope = tl.where(slope > 2.0**127, 2.0**127, slope)  # only if x − mean is 0, and 0 · inf is NaN
    return Coefficients(rescale, stats.mean * rescale, slope, -(stats.remainder * rescale) * slope)


@triton.jit
def standardized(config: Config, x: tl.tensor, coefs: Coefficients) -> tl.tensor:
    """x̂. Its padding may hold anything."""
    x *= by_line(config, coefs.rescale)
    if config.RULE == CENTRED:
        x -= by_line(config, coefs.centre)
        return x * by_line(config, coefs.slope) + by_line(config, coefs.intercept)
    else:
        return x * by_line(config, coefs.slope)


@triton.jit
def table_stride(config: Config) -> tl.tensor:
    """From one row of a table to the next, which is the number of statistics."""
    if config.PACKED:
        return decode(config.samples).to(tl.int64) * (decode(config.inner) // config.GROUP_SIZE)
    else:
        return (decode(config.lines) // config.GROUP_SIZE).to(tl.int64)


@triton.jit
def store_stats(
    config: Config, ptrs: Pointers, lines: Lines, stats: Stats, wanted: tl.tensor
) -> None:
    """The first line of each group stores its statistics, if the launch has a table for them."""
    if ptrs.table is not None:
        stores = wanted & lines.present & (lines.line % config.GROUP_SIZE == 0)
        # All four rows go in one store, because each store costs a barrier.
        row, stores = tl.arange(0, 4)[None, :], stores[:, None]
        values = tl.where(row == COUNT, stats.divisor[:, None], stats.mean[:, None])
        values = tl.where(row == REMAINDER, stats.remainder[:, None], values)
        values = tl.where(row == RSTD, stats.rstd[:, None], values)
        entry = ptrs.table + lines.statistic[:, None]
        tl.store(entry + row * table_stride(config), values, stores)
        if config.TRACKS:
            tl.store(entry + NARROW_STD * table_stride(config), stats.std[:, None], stores)


@triton.jit
def load_stats(config: Config, ptrs: Pointers, lines: Lines) -> Stats:
    """From the table `statistics` if the launch has it, and otherwise from the running ones."""
    if ptrs.statistics is not None:
        stride, entry = table_stride(config), ptrs.statistics + lines.statistic
        divisor = tl.load(entry + COUNT * stride, lines.present, 0.0)
        rstd = tl.load(entry + RSTD * stride, lines.present, 0.0)
        mean, remainder = tl.zeros_like(rstd), tl.zeros_like(rstd)
        if config.RULE == CENTRED:
            mean = tl.load(entry + MEAN * stride, lines.present, 0.0)
            remainder = tl.load(entry + REMAINDER * stride, lines.present, 0.0)
    else:
        stored = tl.load(ptrs.running_mean + lines.channel, lines.present, 0.0)
        var = to_float32(tl.load(ptrs.running_var + lines.channel, lines.present, 1.0))
        floor = tl.full([1], config.floor, tl.float32)
        mean, square = to_float32(stored), var + floor * tl.abs(floor)
        divisor, remainder = tl.zeros_like(mean), tl.zeros_like(mean)
        rstd = tl.where(square == 0.0, tl.rsqrt(square), safe_rsqrt(square))  # inf, as in torch
        if stored.dtype == tl.float64:
            remainder = (stored - mean).to(tl.float32)
    return Stats(divisor, mean, remainder, rstd, divisor)
