"""Numerics that the norm kernels share: moments, and centring by a float64 mean.

Moments are (count, shift, Σ(x − shift), Σ(x − shift)²). The shift starts as a valid element, or as
0 for a single block, and then follows the mean, which keeps the variance from cancelling.
"""

import math
from typing import Any, NamedTuple

from .compiler import helper, inline
from .simd import LANES, Pointer, both_totals, rounded

# Vectors summed in float32 before their sum is added to a float64 one, and the elements in them.
NARROW_STEPS = 16
NARROW_BLOCK = NARROW_STEPS * LANES


class Moments(NamedTuple):
    """The moments of x · zoom. `summed` is all squares that were added, about whichever shift."""

    zoom: float
    size: float
    shift: float
    sum1: float
    sum2: float
    summed: float


@inline
def shifted(count: float, sum1: float, sum2: float, step: float) -> tuple[float, float]:
    """The two sums, after their shift has moved by `step`."""
    moved = sum1 - count * step
    return moved, sum2 - step * (sum1 + moved)


@inline
def first_valid(mask: Pointer, start: int, stop: int, stride: int) -> int:
    while mask and start < stop and not mask[start * stride]:
        start += 1
    return start


@inline
def add_block(moments: Moments, shift: float, valid: int, deviations: Any, squares: Any) -> Moments:
    zoom, count, _, sum1, sum2, summed = moments
    more1, more2 = both_totals(deviations, squares)
    return Moments(zoom, count + valid, shift, sum1 + more1, sum2 + more2, summed + more2)


@inline
def following_the_mean(x: Pointer, moments: Moments) -> Moments:
    """Move the shift if it is more than a third of a standard deviation from the mean."""
    zoom, count, shift, sum1, sum2, summed = moments
    if sum1 * sum1 > 0.1 * count * sum2:
        mean = rounded(x, shift + sum1 / count)
        (sum1, sum2), shift = shifted(count, sum1, sum2, mean - shift), mean
    return Moments(zoom, count, shift, sum1, sum2, summed)


# A new zoom, then a new shift, then one more if the first was an outlier that swamped the sums.
ATTEMPTS = 4


@inline
def is_float32(x: Pointer) -> bool:
    return rounded(x, 1e300) == math.inf


@inline
def better_zoom(x: Pointer, zoom: float, mean_square: float, shift: float) -> float:
    """The zoom to try again with if squares left the range of their type, or else the same one."""
    step = 2.0**90 if is_float32(x) else 2.0**600
    if zoom == 1.0:
        if not mean_square < (math.inf if is_float32(x) else 2.0**900):  # room for sums of them
            return 1.0 / step
        if mean_square < (2.0**-110 if is_float32(x) else 2.0**-900) and abs(shift) < step**-0.25:
            return step
    return zoom


@inline
def retry(x: Pointer, moments: Moments, eps: float) -> tuple[bool, Moments]:
    """Whether the sums are too inexact to use, and the empty moments to start again from.

    Summing in the input's own precision is twice as fast as in float64, and as good unless the
    squares left its range or were mostly the distance from the shift to the mean.
    """
    zoom, count, shift, sum1, sum2, summed = moments
    better = better_zoom(x, zoom, summed / count + abs(eps), shift) if count > 0.0 else zoom
    if better != zoom:
        return True, Moments(better, 0.0, math.nan, 0.0, 0.0, 0.0)
    if summed / 2.0 > sum2 - sum1 / count * sum1:
        return True, Moments(zoom, 0.0, rounded(x, shift + sum1 / count) + 0.0, 0.0, 0.0, 0.0)
    return False, moments


@helper
def _zoom_for(x: Pointer, mean: float, rstd: float) -> float:
    limit = 2.0**120 if is_float32(x) else 2.0**1000
    wanted = rstd if rstd < 1.0 else min(rstd, limit / (1.0 + abs(mean)))
    return math.ldexp(0.5, math.frexp(max(wanted, 1.0 / limit))[1])


@inline
def centring(x: Pointer, mean: float, rstd: float) -> tuple[float, float, float, float]:
    """Split (x − mean) · rstd for the precision of `x`, as (x · zoom − centre) · slope + rest.

    `zoom` is a power of two that keeps everything in range, so the subtraction is exact where it
    cancels. `rest` carries the bits of the mean that `centre` cannot hold.
    """
    zoom, slope = 1.0, rstd
    if 0.0 < rstd < 2.0**-8 or rstd > 2.0**20:
        zoom = _zoom_for(x, mean, rstd)
        # A slope gets this large only where every difference is 0.
        slope = min(rstd / zoom, 2.0**64 if is_float32(x) else math.inf)
    centre = rounded(x, mean * zoom)
    return zoom, centre, slope, (centre - mean * zoom) * slope
