"""Kernels for (samples, channels, positions). Vectors run along a row of positions.

A task is one part of one statistic: a channel's rows in all samples, or a group's rows in one.
"""

from typing import Any, NamedTuple

from ..compiler import helper
from ..launch import APPLY, FINALIZE, REDUCE, share
from ..moments import BLOCK, NARROW_STEPS, first_valid
from ..simd import (
    LANES,
    Flags,
    Integers,
    Pointer,
    clear,
    count_valid,
    filled,
    only_if,
    spans,
    total,
    where,
    wide,
)
from .tables import (
    GRAD_DOT,
    GRAD_SUM,
    SEEN,
    SHIFT,
    SLOT_ROWS,
    SUM1,
    SUM2,
    centring_of,
    finalize_gradient,
    finalize_moments,
    follow_mean,
    gradient_terms,
    output_terms,
    slot_of,
)


class ExtentArguments(NamedTuple):
    positions: int
    mask: Flags
    extents: Integers


def find_extents(first_worker: int, last_worker: int, a: Any) -> None:
    """For each row of a mask: its first valid position, the end of its last, and its holes."""
    for worker in range(first_worker, last_worker):
        for row in share(a, worker):
            mask = a.mask + row * a.positions
            count = 0
            for i in range(a.positions):
                count += mask[i]
            start = first_valid(mask, 0, a.positions if count else 0, 1)
            stop = a.positions
            while stop > start + count and not mask[stop - 1]:
                stop -= 1
            extent = a.extents + 3 * row
            extent[0], extent[1], extent[2] = start, stop, stop - start - count


class Tile(NamedTuple):
    """A task's share of a statistic, whose rows are laid end to end and cut at `begin` and `end`."""

    statistic: int
    sample: int
    group: int
    size: int  # channels in a group
    part: int
    begin: int
    end: int
    first_row: int
    last_row: int


class Row(NamedTuple):
    """A tile's share of a row, `begin:end`. Outside `start:stop` there is only padding."""

    channel: int
    offset: int
    begin: int
    start: int
    stop: int
    end: int
    holes: Pointer  # the mask, if there is padding inside `start:stop` too


@helper
def tile_of(a: Any, task: int) -> Tile:
    statistic, part = task // a.parts, task % a.parts
    size = a.channels // a.groups
    length = (a.samples if a.pooled else size) * a.positions
    begin, end = part * length // a.parts, (part + 1) * length // a.parts
    first_row, last_row = begin // a.positions, (end + a.positions - 1) // a.positions
    sample, group = statistic // a.groups, statistic % a.groups
    return Tile(statistic, sample, group, size, part, begin, end, first_row, last_row)


@helper
def row_of(a: Any, tile: Tile, index: int) -> Row:
    sample = index if a.pooled else tile.sample
    channel = tile.group if a.pooled else tile.group * tile.size + index
    row = sample * a.channels + channel
    start = begin = max(tile.begin - index * a.positions, 0)
    stop = end = min(tile.end - index * a.positions, a.positions)
    holes = a.mask
    if a.mask:
        mask_row = sample if a.mask_channels == 1 else row
        extent = a.extents + 3 * mask_row
        start = min(max(extent[0], begin), end)
        stop = max(min(extent[1], end), start)
        holes = only_if(extent[2] > 0, a.mask + mask_row * a.positions)
    return Row(channel, row * a.positions, begin, start, stop, end, holes)


@helper
def add_moments(a: Any, row: Row, entry: Pointer) -> None:
    x, stride = a.x + row.offset, a.channels
    start = first_valid(row.holes, row.start, row.stop, 1)
    for block in range(start, row.stop, BLOCK):
        if entry[SEEN * stride] == 0.0:
            entry[SHIFT * stride] = x[block]
        else:
            follow_mean(entry, stride)
        shift = wide(entry[SHIFT * stride])
        count, sum1, sum2 = 0, wide(0.0), wide(0.0)
        for at in spans(block, min(block + BLOCK, row.stop), row.holes):
            deviation = where(at, x[at] - shift, 0.0)
            count += count_valid(at)
            sum1 += deviation
            sum2 += deviation * deviation
        entry[SEEN * stride] += count
        entry[SUM1 * stride] += total(sum1)
        entry[SUM2 * stride] += total(sum2)


@helper
def clear_entries(a: Any, tile: Tile, slot: Pointer) -> None:
    for channel in range(tile.group * tile.size, (tile.group + 1) * tile.size):
        for field in range(SLOT_ROWS):
            slot[field * a.channels + channel] = 0.0


def forward(first_worker: int, last_worker: int, a: Any) -> None:
    for worker in range(first_worker, last_worker):
        for task in share(a, worker):
            tile = tile_of(a, task)
            slot = slot_of(a, worker, tile.sample, tile.part)
            if a.stages & REDUCE:
                clear_entries(a, tile, slot)
                for index in range(tile.first_row, tile.last_row):
                    row = row_of(a, tile, index)
                    add_moments(a, row, slot + row.channel)
            if a.stages & FINALIZE and tile.part == 0:
                finalize_moments(a, slot, tile.sample, tile.group, tile.size)
            if a.stages & APPLY:
                zoom, centre, slope, rest = centring_of(a, tile.statistic)
                for index in range(tile.first_row, tile.last_row):
                    row = row_of(a, tile, index)
                    x, y = a.x + row.offset, a.out + row.offset
                    scale, offset = output_terms(a, row.channel, slope, rest)
                    clear(y, row.begin, row.start)
                    for at in spans(row.start, row.stop, row.holes):
                        y[at] = where(at, (x[at] * zoom - centre) * scale + offset, 0.0)
                    clear(y, row.stop, row.end)


@helper
def gradient_sums(a: Any, row: Row, zoom: float, centre: float) -> tuple[float, float]:
    """Σg and Σg · (x · zoom − centre)."""
    x, grad = a.x + row.offset, a.grad + row.offset
    wide_sum, wide_dot = wide(0.0), wide(0.0)
    for block in range(row.start, row.stop, NARROW_STEPS * LANES):
        grad_sum = grad_dot = filled(x, 0.0)
        for at in spans(block, min(block + NARROW_STEPS * LANES, row.stop), row.holes):
            g = where(at, grad[at], 0.0)
            grad_sum += g
            grad_dot += g * where(at, x[at] * zoom - centre, 0.0)
        wide_sum += grad_sum
        wide_dot += grad_dot
    return total(wide_sum), total(wide_dot)


def backward(first_worker: int, last_worker: int, a: Any) -> None:
    for worker in range(first_worker, last_worker):
        totals = a.totals + worker * 2 * a.channels
        for task in share(a, worker):
            tile = tile_of(a, task)
            slot = slot_of(a, worker, tile.sample, tile.part)
            zoom, centre, slope, rest = centring_of(a, tile.statistic)
            if a.stages & REDUCE:
                clear_entries(a, tile, slot)
                for index in range(tile.first_row, tile.last_row):
                    row = row_of(a, tile, index)
                    grad_sum, grad_dot = gradient_sums(a, row, zoom, centre)
                    grad_dot = grad_dot * slope + grad_sum * rest
                    slot[GRAD_SUM * a.channels + row.channel] += grad_sum
                    slot[GRAD_DOT * a.channels + row.channel] += grad_dot
                    totals[GRAD_SUM * a.channels + row.channel] += grad_sum
                    totals[GRAD_DOT * a.channels + row.channel] += grad_dot
            if a.stages & FINALIZE and tile.part == 0:
                finalize_gradient(a, slot, tile.sample, tile.group, tile.size)
            if a.stages & APPLY:
                for index in range(tile.first_row, tile.last_row):
                    row = row_of(a, tile, index)
                    x, grad, dx = a.x + row.offset, a.grad + row.offset, a.out + row.offset
                    gain, scale, offset = gradient_terms(
                        a, tile.statistic, row.channel, slope, rest
                    )
                    clear(dx, row.begin, row.start)
                    for at in spans(row.start, row.stop, row.holes):
                        through_statistics = (x[at] * zoom - centre) * scale + offset
                        dx[at] = where(at, grad[at] * gain + through_statistics, 0.0)
                    clear(dx, row.stop, row.end)
