"""A norm's statistics in float32, from the tiles of one program.

Data is scaled by a power of two, so that no square leaves float32's range, and summed about an
estimate of its mean. The mean is then kept as two floats.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from isonorm._core import statistics

from .arguments import View
from .arithmetic import reciprocal_root, rescale_for
from .tiles import Tile, by_line, kept, largest, total

CENTRED, RMS = tl.constexpr(statistics.CENTRED), tl.constexpr(statistics.RMS)
L2_CLAMP = tl.constexpr(statistics.L2_CLAMP)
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
        IS_WIDE: tl.constexpr = squares.dtype == tl.float64  # its division and root are exact
        norm = tl.sqrt(squares) if IS_WIDE else tl.sqrt_rn(squares)
        denominator = tl.where(norm < floor, floor, norm) if RULE == L2_CLAMP else norm + floor
        one = tl.full([1], 1.0, squares.dtype)
        inverse = one / denominator if IS_WIDE else tl.div_rn(one, denominator)
        inverse = tl.where(denominator == 0.0, 0.0, inverse)
        return inverse, tl.where(norm < floor, 0.0, 1.0) if RULE == L2_CLAMP else norm * inverse
