"""A norm's moments in float32, from the tiles of one program.

The data is first multiplied by `rescale`, a power of two, so that no square leaves float32's range.
It is then summed about `pivot`, a rough mean, so that the variance does not cancel. The exact mean
is kept as two floats.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from isonorm._core import statistics

from .arguments import Config
from .arithmetic import rescale_for, safe_rsqrt
from .lines import by_line, tile_max, tile_sum
from .tiles import Tile, zero_padding

CENTRED, RMS = tl.constexpr(statistics.CENTRED), tl.constexpr(statistics.RMS)
L2_CLAMP = tl.constexpr(statistics.L2_CLAMP)
SMALL = tl.constexpr(2.0**-18)  # times this, a sum of up to 2¹⁸ values cannot overflow


class Moments(NamedTuple):
    """The moments of x · rescale, whose mean is centre + remainder."""

    numel: tl.tensor
    rescale: tl.tensor
    centre: tl.tensor
    remainder: tl.tensor
    squares: tl.tensor  # their sum, about the mean


@triton.jit
def rescale_and_pivot(
    config: Config, count: tl.tensor, peaks: tl.tensor, sums: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """`peaks` is a tile of |x|, and `sums` is one of x · SMALL."""
    peak = tile_max(config, peaks)
    rescale = rescale_for(tl.maximum(peak, tl.abs(tl.full([1], config.floor, tl.float32))))
    pivot = tl.zeros_like(rescale)
    if config.RULE == CENTRED:
        pivot = tile_sum(config, sums) * rescale * (1.0 / SMALL) / tl.maximum(count, 1.0)
    return rescale, pivot


@triton.jit
def deviations(
    config: Config, tile: Tile, x: tl.tensor, rescale: tl.tensor, pivot: tl.tensor
) -> tl.tensor:
    if config.RULE == CENTRED:
        return zero_padding(config, tile, x * by_line(config, rescale) - by_line(config, pivot))
    else:
        return x * by_line(config, rescale)


@triton.jit
def moments_about(
    config: Config,
    count: tl.tensor,
    rescale: tl.tensor,
    pivot: tl.tensor,
    sum1: tl.tensor,
    sum2: tl.tensor,
) -> Moments:
    """From the sums of the `deviations` and of their squares.

    For nearly constant data those are a few whole ulps, and so every operation here is exact.
    """
    if config.RULE == CENTRED:
        inverse = 1.0 / tl.maximum(count, 1.0)
        delta = (pivot + sum1 * inverse) - pivot  # to the float32 nearest the mean
        excess = sum1 - count * delta
        squares = sum2 - delta * (sum1 + excess) - excess * excess * inverse
        centre, remainder = pivot + delta, excess * inverse
        return Moments(count, rescale, centre, remainder, tl.where(squares < 0.0, 0.0, squares))
    else:
        return Moments(count, rescale, pivot, pivot, sum2)


@triton.jit
def rstd_and_divisor(
    count: tl.tensor, squares: tl.tensor, floor: tl.tensor, RULE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """1 / the norm's denominator, and what backward divides by: the count, unless the rule is L2.

    With x̂ = (x − mean) · rstd, every rule has the gradient
    dx = rstd · (g·w − x̂ · Σg·w·x̂ / divisor), less the mean of g·w if it is centred.
    """
    if RULE == CENTRED or RULE == RMS:
        return safe_rsqrt(squares / tl.maximum(count, 1.0) + floor * tl.abs(floor)), count
    else:
        IS_WIDE: tl.constexpr = squares.dtype == tl.float64  # its division and root are exact
        norm = tl.sqrt(squares) if IS_WIDE else tl.sqrt_rn(squares)
        denominator = tl.where(norm < floor, floor, norm) if RULE == L2_CLAMP else norm + floor
        one = tl.full([1], 1.0, squares.dtype)
        rstd = one / denominator if IS_WIDE else tl.div_rn(one, denominator)
        rstd = tl.where(denominator == 0.0, 0.0, rstd)
        return rstd, tl.where(norm < floor, 0.0, 1.0) if RULE == L2_CLAMP else norm * rstd
