"""A norm's statistics, a vector of them at a time: from sums, through merges, to the table.

Sums are of d = x · rescale − shift. They start with a rescale of 1 and a shift of 0, and most stay
so. If Σd² overflows or underflows, or if the shift is so far from the mean that the variance would
cancel, `recalibrate` picks better ones and the part is summed again. That changes no bit of the
task's other statistics.
"""

import math
from typing import Generic, NamedTuple, TypeVar

from isonorm._core.statistics import CENTRED, L2_ADD, RMS

from .arguments import Arguments
from .compiler import inline
from .simd.functions import at_least, at_most, choose, inverse_power, magnitude, sqrt
from .simd.moves import Span
from .simd.pointers import Pointer, vector_like
from .simd.spans import whole_spans
from .simd.vectors import Vector, every, wide
from .tasks import PARTIAL_ROWS, in_vectors

# The most times that a part is summed: once to find its range, once within that range, and then
# about up to three better shifts, because a constant must end with d = 0.
ATTEMPTS = 5

_Row = TypeVar("_Row", Pointer, Vector)


class Moments(NamedTuple, Generic[_Row]):
    """The partials of a norm: arrays with an entry for each statistic, or one vector of each."""

    rescale: _Row  # a power of two
    shift: _Row
    size: _Row  # the count of valid elements
    sum1: _Row  # Σd
    sum2: _Row  # Σd²


@inline
def moments_in(partials: Pointer, part: int, pitch: int) -> Moments[Pointer]:
    row = partials + part * PARTIAL_ROWS * pitch
    return Moments(row, row + pitch, row + 2 * pitch, row + 3 * pitch, row + 4 * pitch)


@inline
def reset(moments: Moments[Pointer], size: int) -> None:
    for at in whole_spans(0, in_vectors(size)):
        moments.rescale[at] = 1.0
        moments.size[at] = moments.shift[at] = moments.sum1[at] = moments.sum2[at] = 0.0


@inline
def recalibrate(a: Arguments, moments: Moments[Pointer], size: int) -> bool:
    """Whether some sums are too inexact to use. Those get a better rescale or shift."""
    floor = a.eps if a.rule <= RMS else a.eps * a.eps
    least, most = (2.0**-800, 2.0**800) if a.is_float64 else (2.0**-70, 2.0**110)  # of a square
    step = 2.0**600 if a.is_float64 else 2.0**84
    again = False
    for at in whole_spans(0, in_vectors(size)):
        count, sum1, sum2 = moments.size[at], moments.sum1[at], moments.sum2[at]
        rescale, shift = moments.rescale[at], moments.shift[at]
        squares = sum2 + count * (shift * shift + magnitude(wide(floor)))
        is_rescaled = (rescale < 1.0) | (rescale > 1.0)  # that is done at most once
        in_range = is_rescaled | ((count * least <= squares) & (squares <= count * most))
        is_centred = sum1 * sum1 * 2.0 <= count * sum2  # that is, |mean − shift| ≤ std
        if not every(in_range & is_centred):
            better = choose(in_range, rescale, choose(squares < count * least, step, 1.0 / step))
            mean = wide(vector_like(a.x, shift + sum1 / count))
            centre = choose(is_centred, shift, choose(sum2 < math.inf, mean, shift))
            centre = choose(in_range, centre, 0.0)
            again |= not every((better == rescale) & (centre == shift))
            moments.rescale[at], moments.shift[at] = better, centre
    return again


@inline
def merged(partials: Pointer, parts: int, pitch: int, at: Span) -> Moments[Vector]:
    """Bring the parts' sums to the least of their rescales, and to one shift near their mean."""
    part = moments_in(partials, 0, pitch)
    count, rescale, shift = part.size[at], part.rescale[at], part.shift[at]
    sum1, sum2 = part.sum1[at], part.sum2[at]
    for index in range(1, parts):
        part = moments_in(partials, index, pitch)
        leads = (part.size[at] > 0.0) & ((count == 0.0) | (part.rescale[at] < rescale))
        rescale = choose(leads, part.rescale[at], rescale)
        shift, count = choose(leads, part.shift[at], shift), count + part.size[at]
    for attempt in range(2 if parts > 1 else 0):  # find the mean, and then sum about it
        if attempt:
            shift += sum1 / at_least(count, 1.0)
        sum1 = sum2 = wide(0.0)
        for index in range(parts):
            part = moments_in(partials, index, pitch)
            ratio = choose(part.size[at] > 0.0, rescale * inverse_power(part.rescale[at]), 0.0)
            step, own = shift - part.shift[at] * ratio, part.sum1[at] * ratio
            moved = own - part.size[at] * step
            sum1, sum2 = sum1 + moved, sum2 + (part.sum2[at] * ratio * ratio - step * (own + moved))
    return Moments(rescale, shift, count, sum1, sum2)


@inline
def finalized(a: Arguments, moments: Moments[Vector]) -> tuple[Vector, Vector, Vector, Vector]:
    """The count, mean, std and rstd of the table of statistics. A denominator of 0 gives rstd 0.

    With x̂ = (x − mean) · rstd, every rule has the gradient dx = rstd · (g·w − x̂ · Σg·w·x̂ / count),
    less the mean of g·w if it is centred. The L2 rules choose their count to make it so.
    """
    rescale, shift, count, sum1, sum2 = moments
    inverse_count = 1.0 / at_least(count, 1.0)
    mean = (shift + sum1 * inverse_count) * inverse_power(rescale)
    squares = at_least(sum2 - sum1 * inverse_count * sum1, 0.0)
    rescale = choose(squares == 0.0, 1.0, rescale)  # so that eps cannot underflow
    if a.rule == CENTRED or a.rule == RMS:
        denominator = sqrt(squares * inverse_count + a.eps * rescale * rescale)
    else:
        norm, floor = sqrt(squares), a.eps * rescale
        denominator, count = choose(norm < floor, floor, norm), choose(norm < floor, 0.0, 1.0)
        if a.rule == L2_ADD:
            denominator = norm + floor
            count = choose(norm == 0.0, 0.0, norm / denominator)
    rstd = at_most(choose(denominator == 0.0, 0.0, rescale / denominator), 2.0**1022)
    std = sqrt(squares * inverse_count) * inverse_power(rescale) if a.table else count
    return count, mean, std, rstd
