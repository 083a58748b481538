"""Kernels for (samples, positions, channels). Vectors run across a row of channels.

A task is one part of one sample's rows. Pooled statistics see the batch as a single sample. Where
few channels would leave lanes empty, several consecutive rows make one line of `columns` elements.

Lines are summed a few at a time, a column of vectors after another, so that a column's sums stay in
registers. The hardware cannot predict that order, so the next lines are fetched meanwhile, from
`ahead` on.
"""

from typing import Any, NamedTuple

from ..compiler import helper, inline
from ..launch import APPLY, COLLECT, FINALIZE, REDUCE, share
from ..moments import NARROW_STEPS, centring, first_valid, shifted
from ..simd import (
    AHEAD,
    LANES,
    Pointer,
    at_least,
    choose,
    clear,
    every,
    filled,
    in_full,
    masked,
    only_if,
    prefetch,
    spans,
    where,
    wide,
)
from ..totals import collect, totals_of
from .tables import (
    GRAD_DOT,
    GRAD_SUM,
    SEEN,
    SHIFT,
    SLOT_ROWS,
    SUM1,
    SUM2,
    centring_of,
    finalize_moments,
    gradient_terms,
    merged_moments,
    merged_sums,
    output_terms,
    recorded,
    slot_of,
    weight_of,
)

# The rows of a worker's coefficients.
ZOOM, CENTRE, SCALE, OFFSET, GAIN = range(5)
COEFFICIENT_ROWS = 5


class Tile(NamedTuple):
    """A task's rows, counted from the start of the tensor."""

    sample: int
    part: int
    begin: int
    end: int


class Lines(NamedTuple):
    """Consecutive valid elements, `start:stop`, in lines of `width`. The next row is `row`."""

    start: int
    stop: int
    width: int
    row: int
    ahead: int
    mask: Pointer  # if there is a flag per element


@inline
def tile_of(a: Any, task: int) -> Tile:
    sample, part = task // a.parts, task % a.parts
    begin = sample * a.positions + part * a.positions // a.parts
    return Tile(sample, part, begin, sample * a.positions + (part + 1) * a.positions // a.parts)


@helper
def next_lines(a: Any, row: int, end: int) -> Lines:
    """The next few full lines from `row` on, or else a shorter one, which at the end is empty."""
    row_mask, fold = only_if(a.mask_channels == 1, a.mask), a.columns // a.channels
    start = first_valid(row_mask, row, end, 1)
    # Many wide lines would evict each other, above all if their width is a power of two.
    most = NARROW_STEPS if a.columns <= 8 * LANES else NARROW_STEPS // 2
    limit = min(start + most * fold, end)
    stop = start if row_mask else limit
    while stop < limit and row_mask[stop]:
        stop += 1
    if stop - start > fold > 1:
        stop -= (stop - start) % fold
    width, mask = min(stop - start, fold) * a.channels, only_if(not row_mask, a.mask)
    first, last = start * a.channels, stop * a.channels
    return Lines(first, last, width, stop, max(last, first + AHEAD), mask)


@helper
def add_moments(a: Any, lines: Lines, slot: Pointer) -> None:
    """In float64, since a lane cannot start again alone. A shift starts as a valid element."""
    counts, shifts = slot + SEEN * a.pitch, slot + SHIFT * a.pitch
    sums, squares, ahead = slot + SUM1 * a.pitch, slot + SUM2 * a.pitch, lines.ahead
    for column in spans(0, lines.width, lines.mask):
        entry, line = in_full(column), lines.start
        count, shift, sum1, sum2 = counts[entry], shifts[entry], sums[entry], squares[entry]
        if not every((count > 0.0) & (sum1 * sum1 <= 0.9 * count * sum2)):
            mean = shift + sum1 / at_least(count, 1.0)
            sum1, sum2 = shifted(count, sum1, sum2, mean - shift)
            for line in range(lines.start, lines.stop, lines.width):
                mean = choose(
                    count == 0.0,
                    where(masked(column, line), wide((a.x + line)[column]), mean),
                    mean,
                )
            shifts[entry] = shift = mean
        seen, line = filled(a.x, 0.0), lines.start
        while line < lines.stop:
            at = masked(column, line)
            prefetch(a.x, ahead)
            deviation = where(at, (a.x + line)[at] - shift, 0.0)
            seen = where(at, seen + 1.0, seen)
            sum1 += deviation
            sum2 += deviation * deviation
            line, ahead = line + lines.width, ahead + LANES
        counts[entry], sums[entry], squares[entry] = count + seen, sum1, sum2


@inline
def write_rows(a: Any, tile: Tile, terms: Pointer, with_grad: bool) -> None:
    """(x · zoom − centre) · scale + offset, which in backward also has a term g · gain."""
    repeat_channels(a, terms)
    zoom, centre, gain = terms + ZOOM * a.pitch, terms + CENTRE * a.pitch, terms + GAIN * a.pitch
    scale, offset, row = terms + SCALE * a.pitch, terms + OFFSET * a.pitch, tile.begin
    while row < tile.end:
        lines = next_lines(a, row, tile.end)
        clear(a.out, row * a.channels, lines.start)
        row, line = lines.row, lines.start
        while line < lines.stop:
            x, grad, out = a.x + line, a.grad + line, a.out + line
            for at in spans(0, lines.width, lines.mask + line):
                entry = in_full(at)
                prefetch(x + AHEAD, at)
                prefetch(out + AHEAD, at)
                value = (x[at] * zoom[entry] - centre[entry]) * scale[entry] + offset[entry]
                if with_grad:
                    prefetch(grad + AHEAD, at)
                    value += grad[at] * gain[entry]
                out[at] = where(at, value, 0.0)
            line += lines.width


@helper
def repeat_channels(a: Any, terms: Pointer) -> None:
    for column in range(a.channels, a.columns):
        for row in range(COEFFICIENT_ROWS):
            terms[row * a.pitch + column] = terms[row * a.pitch + column - a.channels]


def forward(first_worker: int, last_worker: int, a: Any) -> None:
    size = a.group_size
    for worker in range(first_worker, last_worker):
        terms = a.coefficients + worker * COEFFICIENT_ROWS * a.pitch
        for task in share(a, worker):
            tile = tile_of(a, task)
            if a.stages & REDUCE:
                slot, row = slot_of(a, worker, tile.sample, tile.part), tile.begin
                clear(slot, 0, SLOT_ROWS * a.pitch)
                for spare in range(a.columns, a.pitch):  # or these would keep looking for a shift
                    slot[SEEN * a.pitch + spare] = 1.0
                while row < tile.end:
                    lines = next_lines(a, row, tile.end)
                    add_moments(a, lines, slot)
                    row = lines.row
            for group in range(a.groups if a.stages != REDUCE else 0):
                statistic = tile.sample * a.groups + group
                if a.stages & FINALIZE:
                    entries = slot_of(a, worker, tile.sample, 0) + group * size
                    moments = merged_moments(a, entries, size)
                    mean, rstd = finalize_moments(a, statistic, tile.part, moments)
                else:
                    mean, rstd = recorded(a, statistic)
                zoom, centre, slope, rest = centring(a.x, mean, rstd)
                for channel in range(group * size, (group + 1) * size):
                    term, (scale, offset) = terms + channel, output_terms(a, channel, slope, rest)
                    term[ZOOM * a.pitch], term[CENTRE * a.pitch] = zoom, centre
                    term[SCALE * a.pitch], term[OFFSET * a.pitch] = scale, offset
            if a.stages & APPLY:
                write_rows(a, tile, terms, False)


@helper
def reduce_gradient(a: Any, tile: Tile, slot: Pointer, terms: Pointer, worker: int) -> None:
    sums, dots, row = slot + GRAD_SUM * a.pitch, slot + GRAD_DOT * a.pitch, tile.begin
    clear(slot, 0, 2 * a.pitch)
    repeat_channels(a, terms)
    while row < tile.end:
        lines = next_lines(a, row, tile.end)
        row, ahead = lines.row, lines.ahead
        for column in spans(0, lines.width, lines.mask):
            entry, line = in_full(column), lines.start
            zoom, centre = (terms + ZOOM * a.pitch)[entry], (terms + CENTRE * a.pitch)[entry]
            grad_sum = grad_dot = filled(a.x, 0.0)
            while line < lines.stop:
                at = masked(column, line)
                prefetch(a.grad, ahead)
                prefetch(a.x, ahead)
                g, centred = (a.grad + line)[at], (a.x + line)[at] * zoom - centre
                g, centred = where(at, g, 0.0), where(at, centred, 0.0)
                grad_sum += g
                grad_dot += g * centred
                line, ahead = line + lines.width, ahead + LANES
            sums[entry] += grad_sum
            dots[entry] += grad_dot
    for index in range(a.columns - 1, a.channels - 1, -1):
        sums[index - a.channels] += sums[index]
        dots[index - a.channels] += dots[index]
    grad_sums, grad_dots = totals_of(a.totals, worker, a.channels)
    for at in spans(0, a.channels, None):
        entry = in_full(at)
        slope, rest = (terms + SCALE * a.pitch)[entry], (terms + OFFSET * a.pitch)[entry]
        dot, weight = (
            dots[entry] * slope + sums[entry] * rest,
            a.weight[at] if a.weight else filled(a.x, 1.0),
        )
        grad_sums[entry] += sums[entry]
        grad_dots[entry] += dot
        sums[entry], dots[entry] = sums[entry] * weight, dot * weight


def backward(first_worker: int, last_worker: int, a: Any) -> None:
    size = a.group_size
    for worker in range(first_worker, last_worker if a.stages != COLLECT else 0):
        terms = a.coefficients + worker * COEFFICIENT_ROWS * a.pitch
        for task in share(a, worker):
            tile = tile_of(a, task)
            for group in range(a.groups):
                zoom, centre, slope, rest = centring_of(a, tile.sample * a.groups + group)
                for channel in range(group * size, (group + 1) * size):
                    term = terms + channel
                    term[ZOOM * a.pitch], term[CENTRE * a.pitch] = zoom, centre
                    term[SCALE * a.pitch], term[OFFSET * a.pitch] = slope, rest
            if a.stages & REDUCE:
                reduce_gradient(a, tile, slot_of(a, worker, tile.sample, tile.part), terms, worker)
            for group in range(a.groups if a.stages != REDUCE else 0):
                first, statistic = group * size, tile.sample * a.groups + group
                sums = merged_sums(a, slot_of(a, worker, tile.sample, 0) + first, size)
                slope, rest = terms[SCALE * a.pitch + first], terms[OFFSET * a.pitch + first]
                rstd, scale, offset = gradient_terms(a, statistic, tile.part, sums, slope, rest)
                for channel in range(first, first + size):
                    term = terms + channel
                    term[SCALE * a.pitch], term[OFFSET * a.pitch] = scale, offset
                    term[GAIN * a.pitch] = rstd * weight_of(a, channel)
            if a.stages & APPLY:
                write_rows(a, tile, terms, True)
    if a.stages & COLLECT:
        collect(a, a.channels)
