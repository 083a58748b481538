"""Kernels for (samples, channels, positions). Vectors run along a row of positions.

A task is one part of one statistic: a channel's rows in all samples, or a group's rows in one.
While a task writes its output from the cache, it fetches the input of the next.
"""

from typing import Any, NamedTuple

from ..compiler import helper, inline
from ..launch import APPLY, FINALIZE, REDUCE, share
from ..moments import ATTEMPTS, NARROW_BLOCK, add_run, first_valid, no_moments, retry
from ..simd import (
    LANES,
    Pointer,
    clear,
    count_valid,
    filled,
    only_if,
    prefetch,
    spans,
    total,
    where,
)
from ..totals import GRAD_DOT, GRAD_SUM
from .tables import (
    SEEN,
    SHIFT,
    SUM1,
    SUM2,
    centring_of,
    finalize_gradient,
    finalize_moments,
    gradient_terms,
    output_terms,
    slot_of,
)

# A sample's extent. Its valid positions lie in START:STOP, and HOLES is 1 if padding does too.
KNOWN, START, STOP, HOLES = range(4)
EXTENT_SIZE = 4


class Tile(NamedTuple):
    """A task's share of a statistic, whose rows are laid end to end and cut at `begin:end`."""

    statistic: int
    sample: int  # of the statistic's first row
    channel: int
    part: int
    begin: int
    end: int
    first_row: int
    last_row: int
    entry: Pointer
    extents: Pointer


class Row(NamedTuple):
    """A tile's share of a row, `begin:end`. Outside `start:stop` there is only padding."""

    channel: int
    offset: int
    begin: int
    start: int
    stop: int
    end: int
    holes: Pointer  # the mask, if there is padding inside `start:stop` too


@inline
def tile_of(a: Any, worker: int, task: int) -> Tile:
    statistic, part = task // a.parts, task % a.parts
    size = a.channels // a.groups
    sample, channel = statistic // a.groups, statistic % a.groups * size
    length = (a.samples if a.pooled else size) * a.positions
    begin, end = part * length // a.parts, (part + 1) * length // a.parts
    rows = begin // a.positions, (end + a.positions - 1) // a.positions
    entry = slot_of(a, worker, sample, part) + channel
    extents = a.extents + worker * a.samples * EXTENT_SIZE
    return Tile(statistic, sample, channel, part, begin, end, rows[0], rows[1], entry, extents)


@helper
def find_extent(mask: Pointer, positions: int, extent: Pointer) -> None:
    count = start = stop = seen = 0
    for at in spans(0, positions, mask):
        valid = count_valid(at)
        start = start if count else seen
        count, seen = count + valid, seen + LANES
        stop = seen if valid else stop
    start = min(start, stop)
    start, stop = first_valid(mask, start, stop, 1), min(stop, positions)
    while stop > start and not mask[stop - 1]:
        stop -= 1
    holes = count < stop - start
    if holes:  # the mask is read anyway, and a full vector is cheaper than a tail
        stop = min(stop + (start - stop) % LANES, positions)
    extent[KNOWN], extent[START], extent[STOP], extent[HOLES] = 1, start, stop, holes


@inline
def row_of(a: Any, tile: Tile, index: int) -> Row:
    sample = index if a.pooled else tile.sample
    channel = tile.channel if a.pooled else tile.channel + index
    offset = (sample * a.channels + channel) * a.positions
    start = begin = max(tile.begin - index * a.positions, 0)
    stop = end = min(tile.end - index * a.positions, a.positions)
    holes = a.mask + (offset if a.mask_channels > 1 else sample * a.positions)
    if a.extents:
        extent = tile.extents + sample * EXTENT_SIZE
        if not extent[KNOWN]:
            find_extent(holes, a.positions, extent)
        start = min(max(extent[START], begin), end)
        stop = max(min(extent[STOP], end), start)
        holes = only_if(extent[HOLES], holes)
    return Row(channel, offset, begin, start, stop, end, holes)


@helper
def reduce_moments(a: Any, tile: Tile) -> None:
    fresh = moments = no_moments()
    for _ in range(ATTEMPTS):
        moments = fresh
        for index in range(tile.first_row, tile.last_row):
            row = row_of(a, tile, index)
            moments = add_run(moments, a.x + row.offset, row.start, row.stop, row.holes)
        again, fresh = retry(a.x, moments, a.eps)
        if not again:
            break
    unit = 1.0 / moments.zoom
    tile.entry[SEEN * a.channels] = moments.size
    tile.entry[SHIFT * a.channels] = moments.shift * unit
    tile.entry[SUM1 * a.channels] = moments.sum1 * unit
    tile.entry[SUM2 * a.channels] = moments.sum2 * unit * unit


def forward(first_worker: int, last_worker: int, a: Any) -> None:
    next_tile = a.channels // a.groups * a.positions if a.parts == 1 else 0
    for worker in range(first_worker, last_worker):
        for task in share(a, worker):
            tile = tile_of(a, worker, task)
            if a.stages & REDUCE:
                reduce_moments(a, tile)
            if a.stages & FINALIZE and tile.part == 0:
                finalize_moments(a, tile.entry, 1, tile.statistic)
            if a.stages & APPLY:
                zoom, centre, slope, rest = centring_of(a, tile.statistic)
                for index in range(tile.first_row, tile.last_row):
                    row = row_of(a, tile, index)
                    x, y = a.x + row.offset, a.out + row.offset
                    scale, offset = output_terms(a, row.channel, slope, rest)
                    clear(y, row.begin, row.start)
                    for at in spans(row.start, row.stop, row.holes):
                        prefetch(x + next_tile, at)
                        y[at] = where(at, (x[at] * zoom - centre) * scale + offset, 0.0)
                    clear(y, row.stop, row.end)


@helper
def reduce_gradient(a: Any, tile: Tile, totals: Pointer) -> None:
    zoom, centre, slope, rest = centring_of(a, tile.statistic)
    along_ones = along_output = 0.0
    for index in range(tile.first_row, tile.last_row):
        row = row_of(a, tile, index)
        x, grad = a.x + row.offset, a.grad + row.offset
        grad_sum = grad_dot = 0.0
        for block in range(row.start, row.stop, NARROW_BLOCK):
            sums = dots = filled(x, 0.0)
            for at in spans(block, min(block + NARROW_BLOCK, row.stop), row.holes):
                g, centred = grad[at], x[at] * zoom - centre
                g, centred = where(at, g, 0.0), where(at, centred, 0.0)
                sums += g
                dots += g * centred
            grad_sum, grad_dot = grad_sum + total(sums), grad_dot + total(dots)
        grad_dot = grad_dot * slope + grad_sum * rest
        totals[GRAD_SUM * a.channels + row.channel] += grad_sum
        totals[GRAD_DOT * a.channels + row.channel] += grad_dot
        weight = a.weight[row.channel] if a.weight else 1.0
        along_ones, along_output = along_ones + weight * grad_sum, along_output + weight * grad_dot
    tile.entry[GRAD_SUM * a.channels], tile.entry[GRAD_DOT * a.channels] = along_ones, along_output


def backward(first_worker: int, last_worker: int, a: Any) -> None:
    next_tile = a.channels // a.groups * a.positions if a.parts == 1 else 0
    for worker in range(first_worker, last_worker):
        for task in share(a, worker):
            tile = tile_of(a, worker, task)
            if a.stages & REDUCE:
                reduce_gradient(a, tile, a.totals + worker * 2 * a.channels)
            if a.stages & FINALIZE and tile.part == 0:
                finalize_gradient(a, tile.entry, 1, tile.statistic)
            if a.stages & APPLY:
                zoom, centre, slope, rest = centring_of(a, tile.statistic)
                for index in range(tile.first_row, tile.last_row):
                    row = row_of(a, tile, index)
                    x, grad, dx = a.x + row.offset, a.grad + row.offset, a.out + row.offset
                    gain, scale, offset = gradient_terms(
                        a, tile.statistic, row.channel, slope, rest
                    )
                    clear(dx, row.begin, row.start)
                    for at in spans(row.start, row.stop, row.holes):
                        prefetch(x + next_tile, at)
                        prefetch(grad + next_tile, at)
                        through_statistics = (x[at] * zoom - centre) * scale + offset
                        dx[at] = where(at, grad[at] * gain + through_statistics, 0.0)
                    clear(dx, row.stop, row.end)
