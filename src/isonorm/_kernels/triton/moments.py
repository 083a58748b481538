"""A norm's statistics in float32: from tiles, and from the partial results of other programs.

Data is scaled by a power of two, so that no square leaves float32's range, and summed about an
estimate of its mean. The mean is then kept as two floats.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from isonorm._core import statistics

from .arguments import Data, View, size
from .arithmetic import inverse_power, ratio, reciprocal_root, rescale_for, summed
from .tiles import Lines, Tile, by_line, kept, largest, total

CENTRED, RMS = tl.constexpr(statistics.CENTRED), tl.constexpr(statistics.RMS)
L2_CLAMP = tl.constexpr(statistics.L2_CLAMP)
_INFINITY = tl.constexpr(math.inf)
SMALL = tl.constexpr(2.0**-18)  # times this, a sum of up to 2¹⁸ values cannot overflow


class Moments(NamedTuple):
    """The moments of x · rescale, whose mean is centre + remainder."""

    size: tl.tensor
    rescale: tl.tensor
    centre: tl.tensor
    remainder: tl.tensor
    squares: tl.tensor  # about the mean


@triton.jit
def estimates(
    view: View, count: tl.tensor, peaks: tl.tensor, sums: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The rescale, and the shift to sum about, from tiles of |x| and of x · SMALL."""
    rescale = rescale_for(
        tl.maximum(largest(view, peaks), tl.abs(tl.full([1], view.floor, tl.float32)))
    )
    shift = tl.zeros_like(rescale)
    if view.RULE == CENTRED:
        shift = total(view, sums) * rescale * (1.0 / SMALL) / tl.maximum(count, 1.0)
    return rescale, shift


@triton.jit
def deviations(
    view: View, tile: Tile, values: tl.tensor, rescale: tl.tensor, shift: tl.tensor
) -> tl.tensor:
    if view.RULE == CENTRED:
        return kept(view, tile, values * by_line(view, rescale) - by_line(view, shift))
    else:
        return values * by_line(view, rescale)


@triton.jit
def moments_about(
    view: View,
    count: tl.tensor,
    rescale: tl.tensor,
    shift: tl.tensor,
    sum1: tl.tensor,
    sum2: tl.tensor,
) -> Moments:
    """From the sums of deviations and their squares. Where the data is nearly constant, those are
    small whole numbers of ulps, and so every step here is exact."""
    if view.RULE == CENTRED:
        share = 1.0 / tl.maximum(count, 1.0)
        step = (shift + sum1 * share) - shift  # to the float32 nearest the mean
        excess = sum1 - count * step
        squares = sum2 - step * (sum1 + excess) - excess * excess * share
        return Moments(
            count, rescale, shift + step, excess * share, tl.where(squares < 0.0, 0.0, squares)
        )
    else:
        return Moments(count, rescale, shift, shift, sum2)


@triton.jit
def _read_partials(
    view: View, data: Data, lines: Lines, start: tl.tensor, ENTRIES: tl.constexpr
) -> Moments:
    """(entries, lines): some of the parts of the lines that share each line's statistic."""
    entry, row = start + tl.arange(0, ENTRIES)[:, None], size(view.lines).to(tl.int64)
    first = (
        data.partials + lines.statistic * view.SIZE + (entry // view.SIZE * row + entry % view.SIZE)
    )
    inside, table = (entry < size(view.parts) * view.SIZE) & lines.present, size(view.parts) * row
    return Moments(
        tl.load(first, inside, 0.0),
        tl.load(first + table, inside, 1.0),
        tl.load(first + 2 * table, inside, 0.0),
        tl.load(first + 3 * table, inside, 0.0),
        tl.load(first + 4 * table, inside, 0.0),
    )


@triton.jit
def merged_partials(view: View, data: Data, lines: Lines) -> Moments:
    """Three passes, which find the least rescale, then the mean, and then the squares about it."""
    ENTRIES: tl.constexpr = 512 // view.LINES if view.LINES < 512 else 1
    zeros, entries = tl.zeros([ENTRIES, view.LINES], tl.float32), size(view.parts) * view.SIZE
    counts, rescales, start = zeros, zeros + 2.0**126, entries * 0
    while start < entries:
        part = _read_partials(view, data, lines, start, ENTRIES)
        counts += part.size
        rescales = tl.where(part.size > 0.0, tl.minimum(rescales, part.rescale), rescales)
        start += ENTRIES
    count, rescale, shift = (
        summed(counts, 0),
        tl.min(rescales, 0),
        tl.zeros([view.LINES], tl.float32),
    )

    if view.RULE == CENTRED:
        sums, lows, highs, start = zeros, zeros + _INFINITY, zeros - _INFINITY, entries * 0
        while start < entries:
            part = _read_partials(view, data, lines, start, ENTRIES)
            centre = part.centre * _factor(part, rescale)
            sums += part.size * centre
            lows = tl.where(part.size > 0.0, tl.minimum(lows, centre), lows)
            highs = tl.where(part.size > 0.0, tl.maximum(highs, centre), highs)
            start += ENTRIES
        shift = tl.maximum(
            tl.minimum(ratio(summed(sums, 0), count), tl.max(highs, 0)), tl.min(lows, 0)
        )
        shift = tl.where(count > 0.0, shift, 0.0)  # that of a constant is exact

    sum1, sum2, start = zeros, zeros, entries * 0
    while start < entries:
        part = _read_partials(view, data, lines, start, ENTRIES)
        factor = _factor(part, rescale)
        step = (part.centre * factor - shift) + part.remainder * factor
        sum1 += part.size * step
        sum2 += part.squares * factor * factor + part.size * step * step
        start += ENTRIES
    return moments_about(view, count, rescale, shift, summed(sum1, 0), summed(sum2, 0))


@triton.jit
def _factor(part: Moments, rescale: tl.tensor) -> tl.tensor:
    return tl.where(part.size > 0.0, rescale * inverse_power(part.rescale), 0.0)


@triton.jit
def reciprocal(
    count: tl.tensor, squares: tl.tensor, floor: tl.tensor, RULE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """1 / denominator, and the divisor of backward, which is the count unless the rule is L2.

    With x̂ = (x − mean) · reciprocal, every rule has the gradient
    dx = reciprocal · (g·w − x̂ · Σg·w·x̂ / divisor), less the mean of g·w if it is centred.
    """
    if RULE == CENTRED or RULE == RMS:
        return reciprocal_root(squares / tl.maximum(count, 1.0) + floor * tl.abs(floor)), count
    else:
        norm = tl.sqrt_rn(squares)
        denominator = tl.where(norm < floor, floor, norm) if RULE == L2_CLAMP else norm + floor
        inverse = tl.where(
            denominator == 0.0, 0.0, tl.div_rn(tl.full([1], 1.0, tl.float32), denominator)
        )
        return inverse, tl.where(norm < floor, 0.0, 1.0) if RULE == L2_CLAMP else norm * inverse
