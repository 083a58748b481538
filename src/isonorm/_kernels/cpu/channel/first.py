"""Kernels for (samples, channels, positions). Vectors run along a row of positions.

A task is one part of one statistic: a channel's rows in all samples, or a group's rows in one.
"""

import math
from typing import Any, NamedTuple

from ..compiler import helper, inline
from ..launch import APPLY, COLLECT, FINALIZE, REDUCE, share
from ..moments import (
    ATTEMPTS,
    NARROW_BLOCK,
    Moments,
    add_block,
    centring,
    first_valid,
    following_the_mean,
    retry,
)
from ..simd import (
    AHEAD,
    LANES,
    Pointer,
    both_totals,
    clear,
    count_valid,
    filled,
    only_if,
    prefetch,
    spans,
    where,
)
from ..totals import collect, totals_of
from .tables import (
    GRAD_DOT,
    GRAD_SUM,
    SEEN,
    SHIFT,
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

# A sample's extent. Its valid positions lie in START:STOP, and HOLES is 1 if padding does too.
KNOWN, START, STOP, HOLES = range(4)
EXTENT_SIZE = 4


class Tile(NamedTuple):
    """A task's share of a statistic, whose rows are laid end to end and cut at `begin:end`."""

    statistic: int
    sample: int  # of the statistic's first row
    channel: int
    offset: int
    step: int  # from a row to the next
    part: int
    begin: int
    end: int
    first_row: int
    last_row: int
    entries: Pointer  # those of the first part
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
    rows = a.samples if a.pooled else a.group_size
    statistic, part, begin, end, first_row, last_row = task, 0, 0, rows * a.positions, 0, rows
    if a.parts > 1:
        statistic, part = task // a.parts, task % a.parts
        begin, end = part * end // a.parts, (part + 1) * end // a.parts
        first_row, last_row = begin // a.positions, (end + a.positions - 1) // a.positions
    sample = statistic // a.groups
    channel = (statistic - sample * a.groups) * a.group_size
    offset = (sample * a.channels + channel) * a.positions
    step = a.positions * (a.channels if a.pooled else 1)
    entries, entry = slot_of(a, worker, sample, 0), slot_of(a, worker, sample, part)
    extents = a.extents + worker * a.samples * EXTENT_SIZE
    return Tile(
        statistic, sample, channel, offset, step, part, begin, end, first_row, last_row,
        entries + channel, entry + channel, extents,
    )  # fmt: skip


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
    channel, offset = (
        tile.channel if a.pooled else tile.channel + index,
        tile.offset + index * tile.step,
    )
    if a.parts == 1 and not a.mask:
        return Row(channel, offset, 0, 0, a.positions, a.positions, a.mask)
    sample = index if a.pooled else tile.sample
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


@inline
def last_written(a: Any, tile: Tile, index: int, row: Row) -> int:
    """A group's row may finish its last vector in the next row, which is written after it."""
    stop = row.stop + (row.start - row.stop) % LANES
    return stop if a.may_overlap and index * a.positions + stop <= tile.end else row.stop


@inline
def pad(out: Pointer, start: int, stop: int) -> None:
    if stop - start >= AHEAD:  # enough to be worth a call
        clear(out, start, stop)
    elif start < stop:
        for at in spans(start, stop, None):
            out[at] = 0.0


@inline
def reduce_moments(a: Any, tile: Tile) -> None:
    """Short rows share a block, whose sums stay in vectors until it is full."""
    # One block has no time to follow the mean, and 0 is more often near that than an element is.
    shift = 0.0 if tile.end - tile.begin <= NARROW_BLOCK else math.nan
    fresh = moments = Moments(1.0, 0.0, shift, 0.0, 0.0, 0.0)
    is_run = not a.mask and not a.pooled  # its rows are as good as one
    for _ in range(ATTEMPTS):
        moments, zoom, shift = fresh, fresh.zoom, fresh.shift
        deviations = squares = filled(a.x, 0.0)
        room, valid = NARROW_BLOCK, 0
        for index in range(tile.first_row, tile.first_row + 1 if is_run else tile.last_row):
            row = row_of(a, tile, index)
            x, start = a.x + row.offset, row.start
            end = start + tile.end - tile.begin if is_run else row.stop
            if math.isnan(shift):
                start = first_valid(row.holes, start, end, 1)
                shift = x[start] * zoom if start < end else shift
            while start < end:
                if room <= 0:
                    moments = add_block(moments, shift, valid, deviations, squares)
                    moments = following_the_mean(x, moments)
                    deviations = squares = filled(x, 0.0)
                    room, valid, shift = NARROW_BLOCK, 0, moments.shift
                stop = min(start + room, end)
                for at in spans(start, stop, row.holes):
                    prefetch(x + AHEAD, at)
                    deviation = where(at, x[at] * zoom - shift, 0.0)
                    valid, room = valid + count_valid(at), room - LANES
                    deviations += deviation
                    squares += deviation * deviation
                start = stop
        moments = add_block(moments, shift, valid, deviations, squares)
        again, fresh = retry(a.x, moments, a.eps)
        if not again:
            break
    unit = 1.0 / moments.zoom
    tile.entry[SEEN * a.pitch] = moments.size
    tile.entry[SHIFT * a.pitch] = moments.shift * unit
    tile.entry[SUM1 * a.pitch] = moments.sum1 * unit
    tile.entry[SUM2 * a.pitch] = moments.sum2 * unit * unit


def forward(first_worker: int, last_worker: int, a: Any) -> None:
    for worker in range(first_worker, last_worker):
        for task in share(a, worker):
            tile = tile_of(a, worker, task)
            if a.stages & REDUCE:
                reduce_moments(a, tile)
            if a.stages == REDUCE:
                continue
            if a.stages & FINALIZE:
                moments = merged_moments(a, tile.entries, 1)
                mean, rstd = finalize_moments(a, tile.statistic, tile.part, moments)
            else:
                mean, rstd = recorded(a, tile.statistic)
            zoom, centre, slope, rest = centring(a.x, mean, rstd)
            for index in range(tile.first_row, tile.last_row if a.stages & APPLY else 0):
                row = row_of(a, tile, index)
                x, y = a.x + row.offset, a.out + row.offset
                scale, offset = output_terms(a, row.channel, slope, rest)
                pad(y, row.begin, row.start)
                for at in spans(row.start, last_written(a, tile, index, row), row.holes):
                    prefetch(y + AHEAD, at)
                    prefetch(x + a.group_size * a.positions, at)
                    y[at] = where(at, (x[at] * zoom - centre) * scale + offset, 0.0)
                pad(y, row.stop, row.end)


@inline
def reduce_gradient(a: Any, tile: Tile, worker: int, terms: tuple[float, ...]) -> None:
    zoom, centre, slope, rest = terms
    grad_sums, grad_dots = totals_of(a.totals, worker, a.channels)
    along_ones = along_output = 0.0
    for index in range(tile.first_row, tile.last_row):
        row = row_of(a, tile, index)
        x, grad, block = a.x + row.offset, a.grad + row.offset, row.start
        grad_sum = grad_dot = 0.0
        while block < row.stop:
            sums = dots = filled(x, 0.0)
            for at in spans(block, min(block + NARROW_BLOCK, row.stop), row.holes):
                prefetch(x + AHEAD, at)
                prefetch(grad + AHEAD, at)
                g, centred = grad[at], x[at] * zoom - centre
                g, centred = where(at, g, 0.0), where(at, centred, 0.0)
                sums += g
                dots += g * centred
            more = both_totals(sums, dots)
            grad_sum, grad_dot = grad_sum + more[0], grad_dot + more[1]
            block += NARROW_BLOCK
        grad_dot, weight = grad_dot * slope + grad_sum * rest, weight_of(a, row.channel)
        grad_sums[row.channel] += grad_sum
        grad_dots[row.channel] += grad_dot
        along_ones, along_output = along_ones + weight * grad_sum, along_output + weight * grad_dot
    tile.entry[GRAD_SUM * a.pitch], tile.entry[GRAD_DOT * a.pitch] = along_ones, along_output


def backward(first_worker: int, last_worker: int, a: Any) -> None:
    for worker in range(first_worker, last_worker if a.stages != COLLECT else 0):
        for task in share(a, worker):
            tile = tile_of(a, worker, task)
            zoom, centre, slope, rest = terms = centring_of(a, tile.statistic)
            if a.stages & REDUCE:
                reduce_gradient(a, tile, worker, terms)
            if a.stages == REDUCE:
                continue
            sums = merged_sums(a, tile.entries, 1)
            rstd, scale, offset = gradient_terms(a, tile.statistic, tile.part, sums, slope, rest)
            for index in range(tile.first_row, tile.last_row if a.stages & APPLY else 0):
                row = row_of(a, tile, index)
                x, grad, dx = a.x + row.offset, a.grad + row.offset, a.out + row.offset
                gain = rstd * weight_of(a, row.channel)
                pad(dx, row.begin, row.start)
                for at in spans(row.start, last_written(a, tile, index, row), row.holes):
                    prefetch(dx + AHEAD, at)
                    prefetch(x + a.group_size * a.positions, at)
                    prefetch(grad + a.group_size * a.positions, at)
                    through_statistics = (x[at] * zoom - centre) * scale + offset
                    dx[at] = where(at, grad[at] * gain + through_statistics, 0.0)
                pad(dx, row.stop, row.end)
    if a.stages & COLLECT:
        collect(a, a.channels)
