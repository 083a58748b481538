"""The statistics of a norm: of one tile in float32, and of many tiles by merging those.

A tile is scaled by a power of two, so that no square leaves float32's range. Its mean is found in
two steps, the second from the exact differences to the first, and is kept as their sum.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from isonorm._core import statistics

from .arithmetic import ratio, root, zoom_for
from .launch import kernel
from .merging import Merge, blank, entries_from, merge, own_results, read_table
from .plan import Plan
from .terms import COLUMNS, COUNT, MEAN, RSTD, STD, write_terms
from .tiles import (
    Tile,
    View,
    by_line,
    largest,
    over_group,
    own_tile,
    read,
    size,
    total,
    write_partials,
)

LAYER = tl.constexpr(statistics.LAYER)
L2_CLAMP, L2_ADD = tl.constexpr(statistics.L2_CLAMP), tl.constexpr(statistics.L2_ADD)


class Moments(NamedTuple):
    """Those of x · zoom, whose mean is centre + rest."""

    size: tl.tensor
    zoom: tl.tensor
    centre: tl.tensor
    rest: tl.tensor
    squares: tl.tensor


def floor_of(eps: float, rule: int) -> float:
    """`eps` in the unit of x, in which a float32 argument can hold even 1e-80."""
    squared = rule in (statistics.LAYER, statistics.RMS)
    return math.copysign(abs(eps) ** 0.5, eps) if squared else eps


@triton.jit
def moments_of(
    view: View, tile: Tile, x: tl.tensor, floor: tl.tensor, RULE: tl.constexpr
) -> tuple[tl.tensor, Moments]:
    """x · zoom, less its mean if the rule centres it, and the moments."""
    count = over_group(view, tile.size)
    zoom = zoom_for(tl.maximum(largest(view, tl.abs(x)), floor))
    z, centre, rest = x * by_line(view, zoom), tl.zeros_like(zoom), tl.zeros_like(zoom)
    if RULE == LAYER:
        centre = total(view, z) / tl.maximum(count, 1.0)
        z = tl.where(tile.valid, z - by_line(view, centre), 0.0)
        excess = total(view, z)
        step = (centre + ratio(excess, count)) - centre  # to the float32 nearest the mean
        centre, rest = centre + step, ratio(excess - count * step, count)
        z = tl.where(tile.valid, z - by_line(view, step) - by_line(view, rest), 0.0)
    return z, Moments(count, zoom, centre, rest, total(view, z * z))


@triton.jit
def reciprocal(
    count: tl.tensor, squares: tl.tensor, floor: tl.tensor, RULE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """1 / denominator, and the divisor of backward, which is the count unless the rule is L2.

    With x̂ = (x − mean) · reciprocal, every rule has the gradient
    dx = reciprocal · (g·w − x̂ · Σg·w·x̂ / divisor), less the mean of g·w if it is centred.
    """
    if RULE == L2_CLAMP:
        norm = root(squares)
        denominator = tl.where(norm < floor, floor, norm)
        divisor = tl.where(norm < floor, 0.0, 1.0).to(norm.dtype)
    elif RULE == L2_ADD:
        norm = root(squares)
        denominator = norm + floor
        divisor = ratio(norm, denominator)
    else:
        denominator, divisor = root(ratio(squares, count) + floor * tl.abs(floor)), count
    return ratio(tl.full([1], 1.0, denominator.dtype), denominator), divisor


@triton.jit
def standardized(
    view: View, tile: Tile, x: tl.tensor, floor: float, RULE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, Moments]:
    """x̂, rstd, the divisor and the moments, for a tile of whole statistics."""
    least = tl.full([1], floor, tl.float32)
    z, moments = moments_of(view, tile, x, tl.abs(least), RULE)
    # With no spread only eps is left, and the zoom of a large constant would flush it to 0.
    zoom = tl.where(moments.squares == 0.0, zoom_for(least), moments.zoom)
    slope, divisor = reciprocal(moments.size, moments.squares, least * zoom, RULE)
    return z * by_line(view, slope), slope * zoom, divisor, moments


@triton.jit
def write_moments(view: View, tile: Tile, partials: tl.tensor, moments: Moments) -> None:
    count, zoom, centre, rest, squares = moments
    values = count, zoom_for(zoom), centre, rest, squares
    write_partials(view, tile, partials, values, view.SIZE if view.GROUPED else 1)


@kernel
def partial_moments(
    first: tl.int64, view: View, x: tl.tensor, partials: tl.tensor, RULE: tl.constexpr
) -> None:
    tile = own_tile(first, view)
    _, moments = moments_of(view, tile, read(view, tile, x), 0.0, RULE)
    write_moments(view, tile, partials, moments)


@kernel
def merge_moments(
    first: tl.int64,
    merge: Merge,
    table: "tl.tensor | None",
    terms: "tl.tensor | None",
    floor: float,
    RULE: tl.constexpr,
) -> None:
    result, inside = own_results(first, merge)
    mean = tl.zeros([merge.RESULTS], tl.float64)
    # The first round finds the mean, and the second sums the squares about it.
    for _ in tl.static_range(2 if RULE == LAYER else 1):
        counts, sums, squares, start = blank(merge), blank(merge), blank(merge), merge.entries * 0
        while start < size(merge.entries):
            entries = entries_from(merge, result, start)
            seen, unit = read_table(entries, 0), read_table(entries, 1)
            own = read_table(entries, 2) + read_table(entries, 3)
            step = own * unit - mean
            counts += seen
            sums += seen * step
            squares += read_table(entries, 4) * unit * unit + seen * step * step
            start += merge.ENTRIES
        count, excess = tl.sum(counts, 0), tl.sum(sums, 0)
        mean += ratio(excess, count)
        spread = tl.sum(squares, 0) - ratio(excess * excess, count)
    spread = tl.where(spread < 0.0, 0.0, spread)
    least = tl.full([1], floor, tl.float32).to(tl.float64)
    rstd, divisor = reciprocal(count, spread, least, RULE)
    if terms is not None:
        write_terms(terms, result, inside, divisor, mean, rstd)
    if table is not None:
        row = table + result * COLUMNS
        tl.store(row + COUNT, count, inside)
        tl.store(row + MEAN, mean, inside)
        tl.store(row + STD, root(ratio(spread, count)), inside)
        tl.store(row + RSTD, rstd, inside)


def new_moments(plan: Plan) -> Tensor:
    """Room for the moments of each statistic if tiles hold those whole, or else of each part."""
    return plan.new_partials(len(Moments._fields), plan.geometry.size if plan.whole else 1)


def finalize(
    plan: Plan, partials: Tensor, table: Tensor | None, terms: Tensor | None, rule: int, eps: float
) -> None:
    """Merge moments into the table of statistics, into its terms, or both."""
    results, size = plan.geometry.statistics, 1 if plan.whole else plan.geometry.size
    merge(merge_moments, partials, results, size, table, terms, floor_of(eps, rule), rule)


def measure(
    plan: Plan, x: Tensor, table: Tensor | None, terms: Tensor | None, rule: int, eps: float
) -> None:
    partials = new_moments(plan)
    plan.run(partial_moments, x, partials, rule)
    finalize(plan, partials, table, terms, rule, eps)
