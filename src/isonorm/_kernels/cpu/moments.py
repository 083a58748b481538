"""Scalar numerics that the norm kernels share.

Moments are kept in float64 as (count, shift, Σ(x − shift), Σ(x − shift)²). The shift starts as a
valid element, which makes a constant input exact, and follows the mean from block to block, which
keeps the final subtraction from cancelling. Float64 squares of narrower types cannot overflow.
"""

import math

from .compiler import helper
from .simd import Pointer, rounded

# Elements summed about one shift. Cancellation can amplify float64's rounding by this at most.
BLOCK = 4096

# Vectors summed in float32 before the sum is added to a float64 one.
NARROW_STEPS = 16


@helper
def shifted(count: float, sum1: float, sum2: float, step: float) -> tuple[float, float]:
    """The two sums, after their shift has moved by `step`."""
    moved = sum1 - count * step
    return moved, sum2 - step * (sum1 + moved)


@helper
def first_valid(mask: Pointer, start: int, stop: int, stride: int) -> int:
    while mask and start < stop and not mask[start * stride]:
        start += 1
    return start


@helper
def centring(x: Pointer, mean: float, rstd: float) -> tuple[float, float, float, float]:
    """Split (x − mean) · rstd for the precision of `x`, as (x · zoom − centre) · slope + rest.

    `zoom` is a power of two that keeps everything in range, so the subtraction is exact where it
    cancels. `rest` carries the bits of the mean that `centre` cannot hold.
    """
    zoom = 1.0
    if 0.0 < rstd < 2.0**-8 or rstd > 2.0**20:
        limit = 2.0**120 if rounded(x, 1e300) == math.inf else 2.0**1000
        wanted = rstd if rstd < 1.0 else min(rstd, limit / (1.0 + abs(mean)))
        zoom = math.ldexp(0.5, math.frexp(max(wanted, 1.0 / limit))[1])
    centre = rounded(x, mean * zoom)
    slope = rstd / zoom
    return zoom, centre, slope, (centre - mean * zoom) * slope
