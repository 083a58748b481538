"""From the sums of a batch of statistics to the terms of their outputs, a vector at a time.

Sums are taken of d = x · zoom − shift, in the precision that x is computed in: twice as fast as in
float64, and as good unless the squares leave its range or are mostly the distance from the shift to
the mean. Most rows need neither zoom nor shift. If one does, `recalibrate` has its batch summed
again, which changes no bit for the others.
"""

import math
from typing import Any, NamedTuple

from isonorm._core.statistics import L2_ADD, L2_CLAMP, LAYER, RMS

from ..compiler import inline
from ..moments import is_float32
from ..simd import (
    LANES,
    Pointer,
    at_least,
    at_most,
    choose,
    every,
    filled,
    power_of_two_below,
    sqrt,
    whole_spans,
    wide,
)

# Up to two zooms to come into range, then up to three shifts: a constant row must end with d = 0.
ATTEMPTS = 6


class Table(NamedTuple):
    """An array of each, with an entry per statistic and room for whole vectors."""

    # Sums, in float64:
    size: Pointer
    sum1: Pointer  # Σd
    sum2: Pointer  # Σd²
    grad_sum: Pointer  # Σg·w
    grad_dot: Pointer  # Σg·w·d
    # Terms, for x̂ = d · slope + rest and dx = (g·w − along_ones − x̂ · along_output) · rstd:
    zoom: Pointer
    shift: Pointer
    slope: Pointer
    rest: Pointer
    rstd: Pointer
    along_ones: Pointer
    along_output: Pointer


SUMS, TERMS = 5, 7


@inline
def table_in(sums: Pointer, terms: Pointer, step: int) -> Table:
    return Table(
        sums, sums + step, sums + 2 * step, sums + 3 * step, sums + 4 * step,
        terms, terms + step, terms + 2 * step, terms + 3 * step, terms + 4 * step,
        terms + 5 * step, terms + 6 * step,
    )  # fmt: skip


@inline
def forget(table: Table, count: int) -> None:
    for at in whole_spans(0, count + LANES - 1):
        table.size[at] = table.sum1[at] = table.sum2[at] = 0.0
        table.grad_sum[at] = table.grad_dot[at] = 0.0


@inline
def reset(table: Table, count: int) -> None:
    for at in whole_spans(0, count + LANES - 1):
        table.zoom[at], table.shift[at] = 1.0, 0.0


@inline
def recalibrate(a: Any, table: Table, count: int) -> bool:
    """Whether some sums are too inexact to use. Those get a better zoom or shift."""
    floor = math.sqrt(abs(a.eps)) if a.rule == LAYER or a.rule == RMS else abs(a.eps)
    step, limit = (2.0**90, 2.0**120) if is_float32(a.x) else (2.0**500, 2.0**1000)
    again = False
    for at in whole_spans(0, count + LANES - 1):
        size, sum1, sum2 = table.size[at], table.sum1[at], table.sum2[at]
        zoom, shift = wide(table.zoom[at]), wide(table.shift[at])
        power = sum2 + size * (shift * shift + (zoom * floor) * (zoom * floor))
        # Far narrower than the squares need, to leave g·d nearly the whole range of g.
        in_range = (size * 2.0**-32 <= power) & (power <= size * 2.0**24)
        is_centred = sum1 * sum1 * 2.0 <= size * sum2
        if not every(in_range & is_centred):
            is_finite = power < math.inf
            root = choose(is_finite, at_most(at_least(sqrt(power / size), 1 / step), step), step)
            better = at_most(at_least(zoom / power_of_two_below(root), 1 / limit), limit)
            better = choose(in_range | (size == 0.0), zoom, better)
            mean = choose(is_centred, shift, choose(is_finite, shift + sum1 / size, shift))
            centre = filled(a.x, mean * (better / zoom))
            again |= not every((better == zoom) & (centre == shift))
            table.zoom[at], table.shift[at] = better, centre
    return again


@inline
def reciprocal(a: Any, share: Any, squares: Any, zoom: Any) -> tuple[Any, Any]:
    """1 / denominator and the `pull` of backward, from Σ((x − mean) · zoom)² and 1 / its count.

    With x̂ = (x − mean) · reciprocal, every rule has the gradient
    dx = reciprocal · (g·w − x̂ · pull · Σg·w·x̂), less the mean of g·w if it is centred.
    """
    zoom = choose(squares == 0.0, 1.0, zoom)  # or eps, all that is left, might underflow
    if a.rule == L2_CLAMP:
        norm, floor = sqrt(squares), a.eps * zoom
        denominator, pull = choose(norm < floor, floor, norm), choose(norm < floor, 0.0, 1.0)
    elif a.rule == L2_ADD:
        norm = sqrt(squares)
        denominator = norm + a.eps * zoom
        pull = choose(norm == 0.0, 0.0, denominator / norm)
    else:
        denominator, pull = sqrt(squares * share + a.eps * zoom * zoom), share
    return at_most(choose(denominator == 0.0, 0.0, zoom / denominator), 2.0**1022), pull


@inline
def finalize(a: Any, table: Table, count: int) -> None:
    steepest = 2.0**100 if is_float32(a.x) else 2.0**1000  # reached only where every d is 0
    for at in whole_spans(0, count + LANES - 1):
        share, zoom = 1.0 / at_least(table.size[at], 1.0), wide(table.zoom[at])
        mean = table.sum1[at] * share
        squares = at_least(table.sum2[at] - table.sum1[at] * mean, 0.0)
        rstd, pull = reciprocal(a, share, squares, zoom)
        slope = at_most(rstd / zoom, steepest)
        table.slope[at], table.rest[at] = slope, 0.0 - mean * slope
        if a.grad:
            grad_sum = table.grad_sum[at]
            table.rstd[at], table.along_ones[at] = rstd, grad_sum * share
            table.along_output[at] = (table.grad_dot[at] - grad_sum * mean) * slope * pull
