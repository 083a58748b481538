"""The table of statistics in float32, and the coefficients that the data is written with.

Most GPUs are too slow in float64 for the kernels that touch the data.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from isonorm._core import statistics

from .arguments import Data, View, size
from .arithmetic import inverse_power, reciprocal_root, rescale_for, widened
from .moments import CENTRED, Moments, reciprocal
from .tiles import Lines, by_line

COUNT, MEAN = tl.constexpr(statistics.COUNT), tl.constexpr(statistics.MEAN)
REMAINDER, RSTD = tl.constexpr(statistics.REMAINDER), tl.constexpr(statistics.RSTD)
NARROW_STD = tl.constexpr(statistics.NARROW_STD)


class Statistics(NamedTuple):
    """A vector of each row of the table."""

    size: tl.tensor
    mean: tl.tensor
    remainder: tl.tensor
    rstd: tl.tensor
    std: tl.tensor


class Terms(NamedTuple):
    """x̂ = (x · rescale − centre) · slope + intercept."""

    rescale: tl.tensor  # a power of two that keeps everything in range
    centre: tl.tensor
    slope: tl.tensor
    intercept: tl.tensor  # carries the bits of the mean that the centre cannot hold


@triton.jit
def finalized(view: View, moments: Moments) -> tuple[Statistics, Terms]:
    count, rescale, centre, remainder, squares = moments
    floor, unit = tl.full([1], view.floor, tl.float32), inverse_power(rescale)
    # With no spread only eps is left, and the rescale of a large constant would flush it to 0.
    own = tl.where(squares == 0.0, rescale_for(floor), rescale)
    slope, divisor = reciprocal(count, squares, floor * own, view.RULE)
    std = tl.zeros_like(squares)
    if view.TRACKS:
        variance = squares / tl.maximum(count, 1.0)
        std = variance * reciprocal_root(variance) * unit
    found = Statistics(divisor, centre * unit, remainder * unit, slope * own, std)
    if view.RULE == CENTRED:
        slope = tl.where((own != rescale) & (slope == slope), 0.0, slope)
    return found, Terms(rescale, centre, slope, -remainder * slope)


@triton.jit
def terms_of(found: Statistics) -> Terms:
    tiny = (found.rstd > 2.0**60) & (tl.abs(found.mean) < 1.0)
    huge = (found.rstd < 2.0**-60) | (tl.abs(found.mean) > 2.0**100)
    rescale = tl.where(huge, 2.0**-60, tl.where(tiny, 2.0**60, 1.0))
    slope = found.rstd * inverse_power(rescale)
    slope = tl.where(slope > 2.0**127, 2.0**127, slope)  # only where every difference is 0
    return Terms(rescale, found.mean * rescale, slope, -(found.remainder * rescale) * slope)


@triton.jit
def standardized(view: View, values: tl.tensor, terms: Terms) -> tl.tensor:
    """x̂. Padding holds anything."""
    values *= by_line(view, terms.rescale)
    if view.RULE == CENTRED:
        values -= by_line(view, terms.centre)
        return values * by_line(view, terms.slope) + by_line(view, terms.intercept)
    else:
        return values * by_line(view, terms.slope)


@triton.jit
def table_rows(view: View) -> tl.tensor:
    if view.PACKED:
        return size(view.samples).to(tl.int64) * (size(view.inner) // view.SIZE)
    else:
        return (size(view.lines) // view.SIZE).to(tl.int64)


@triton.jit
def record(view: View, data: Data, lines: Lines, found: Statistics, wanted: tl.tensor) -> None:
    if data.table is not None:
        first = wanted & lines.present & (lines.line % view.SIZE == 0)
        row, first = tl.arange(0, 4)[None, :], first[:, None]  # one store, and so one barrier
        values = tl.where(row == COUNT, found.size[:, None], found.mean[:, None])
        values = tl.where(row == REMAINDER, found.remainder[:, None], values)
        values = tl.where(row == RSTD, found.rstd[:, None], values)
        place = data.table + lines.statistic[:, None]
        tl.store(place + row * table_rows(view), values, first)
        if view.TRACKS:
            tl.store(place + NARROW_STD * table_rows(view), found.std[:, None], first)


@triton.jit
def recorded(view: View, data: Data, lines: Lines) -> Statistics:
    rows, first = table_rows(view), data.statistics + lines.statistic
    count, rstd = (
        tl.load(first + COUNT * rows, lines.present, 0.0),
        tl.load(first + RSTD * rows, lines.present, 0.0),
    )
    mean, remainder = tl.zeros_like(rstd), tl.zeros_like(rstd)
    if view.RULE == CENTRED:
        mean = tl.load(first + MEAN * rows, lines.present, 0.0)
        remainder = tl.load(first + REMAINDER * rows, lines.present, 0.0)
    return Statistics(count, mean, remainder, rstd, count)


@triton.jit
def frozen(view: View, data: Data, lines: Lines) -> Statistics:
    """From the running statistics."""
    stored = tl.load(data.running_mean + lines.channel, lines.present, 0.0)
    var = widened(tl.load(data.running_var + lines.channel, lines.present, 1.0))
    floor = tl.full([1], view.floor, tl.float32)
    mean, square = widened(stored), var + floor * tl.abs(floor)
    zeros, rstd = (
        tl.zeros_like(mean),
        tl.where(square == 0.0, tl.rsqrt(square), reciprocal_root(square)),
    )
    remainder = (stored - mean).to(tl.float32) if stored.dtype == tl.float64 else zeros
    return Statistics(zeros, mean, remainder, rstd, zeros)
