"""Kernels for (samples, positions, channels). Vectors run across a row of channels.

A task is one part of one sample's rows. Pooled statistics see the batch as a single sample. Rows
are taken a few at a time, a column of vectors after another, so that a column's sums or
coefficients stay in registers while the rows stay in the nearest cache. The hardware cannot
predict that order, so the next rows are fetched meanwhile, from `ahead` on.
"""

from typing import Any, NamedTuple

from ..compiler import helper, inline
from ..launch import APPLY, FINALIZE, REDUCE, share
from ..moments import NARROW_STEPS, first_valid, shifted, strayed
from ..simd import LANES, Pointer, clear, filled, masked, only_if, prefetch, spans, where, wide
from ..totals import GRAD_DOT, GRAD_SUM
from .tables import (
    SEEN,
    SHIFT,
    SLOT_ROWS,
    SUM1,
    SUM2,
    centring_of,
    finalize_gradient,
    finalize_moments,
    gradient_terms,
    output_terms,
    slot_of,
)

# The rows of a worker's coefficients.
ZOOM, CENTRE, SCALE, OFFSET, GAIN = range(5)
COEFFICIENT_ROWS = 5

# Moments are summed in float64, since a lane cannot start again alone. This many rows share a
# shift, so cancellation amplifies float64's rounding by no more.
BLOCK = 4096


class Tile(NamedTuple):
    """A task's rows, counted from the start of the tensor."""

    sample: int
    part: int
    begin: int
    end: int
    row_mask: Pointer  # the mask, if it has a flag per row
    element_mask: Pointer  # the mask, if it has a flag per element


@helper
def tile_of(a: Any, task: int) -> Tile:
    sample, part = task // a.parts, task % a.parts
    begin = sample * a.positions + part * a.positions // a.parts
    end = sample * a.positions + (part + 1) * a.positions // a.parts
    by_row = a.mask_channels == 1
    return Tile(sample, part, begin, end, only_if(by_row, a.mask), only_if(not by_row, a.mask))


@inline
def next_rows(tile: Tile, row: int, end: int) -> tuple[int, int]:
    """The next few consecutive valid rows from `row` on. Both are `end` when there are none."""
    start = first_valid(tile.row_mask, row, end, 1)
    limit = min(start + NARROW_STEPS, end)
    stop = start if tile.row_mask else limit
    while stop < limit and tile.row_mask[stop]:
        stop += 1
    return start, stop


@helper
def choose_shifts(a: Any, tile: Tile, slot: Pointer, begin: int, end: int) -> None:
    width = a.channels
    begin = first_valid(tile.row_mask, begin, end, 1)
    for channel in range(width):
        entry = slot + channel
        count, shift = entry[SEEN * width], entry[SHIFT * width]
        sum1, sum2 = entry[SUM1 * width], entry[SUM2 * width]
        if count == 0.0:
            row = first_valid(tile.element_mask + channel, begin, end, width)
            entry[SHIFT * width] = a.x[row * width + channel] if row < end else 0.0
        elif strayed(count, sum1, sum2):
            entry[SHIFT * width] = mean = shift + sum1 / count
            entry[SUM1 * width], entry[SUM2 * width] = shifted(count, sum1, sum2, mean - shift)


@helper
def add_moments(a: Any, tile: Tile, slot: Pointer, start: int, stop: int) -> None:
    width, ahead = a.channels, stop * a.channels
    for column in spans(0, width, tile.element_mask):
        shift = (slot + SHIFT * width)[column]
        sum1, sum2 = (slot + SUM1 * width)[column], (slot + SUM2 * width)[column]
        for row in range(start, stop):
            at = masked(column, row * width)
            prefetch(a.x, ahead)
            ahead += LANES
            deviation = where(at, (a.x + row * width)[at] - shift, 0.0)
            sum1 += deviation
            sum2 += deviation * deviation
        (slot + SUM1 * width)[column], (slot + SUM2 * width)[column] = sum1, sum2
        count = wide(stop - start)
        if tile.element_mask:
            for row in range(start, stop):
                count = where(masked(column, row * width), count, count - 1.0)
        (slot + SEEN * width)[column] += count


def forward(first_worker: int, last_worker: int, a: Any) -> None:
    width, size = a.channels, a.channels // a.groups
    for worker in range(first_worker, last_worker):
        terms = a.coefficients + worker * COEFFICIENT_ROWS * width
        for task in share(a, worker):
            tile = tile_of(a, task)
            slot = slot_of(a, worker, tile.sample, tile.part)
            if a.stages & REDUCE:
                clear(slot, 0, SLOT_ROWS * width)
                for stop in range(tile.begin, tile.end, BLOCK):
                    end = min(stop + BLOCK, tile.end)
                    choose_shifts(a, tile, slot, stop, end)
                    while stop < end:
                        start, stop = next_rows(tile, stop, end)
                        add_moments(a, tile, slot, start, stop)
            if a.stages & FINALIZE and tile.part == 0:
                for group in range(a.groups):
                    finalize_moments(a, slot + group * size, size, tile.sample * a.groups + group)
            if a.stages & APPLY:
                for group in range(a.groups):
                    zoom, centre, slope, rest = centring_of(a, tile.sample * a.groups + group)
                    for channel in range(group * size, (group + 1) * size):
                        term = terms + channel
                        term[ZOOM * width], term[CENTRE * width] = zoom, centre
                        term[SCALE * width], term[OFFSET * width] = output_terms(
                            a, channel, slope, rest
                        )
                write_rows(a, tile, terms, None)


@helper
def write_rows(a: Any, tile: Tile, terms: Pointer, grad: Pointer | None) -> None:
    """(x · zoom − centre) · scale + offset, which in backward also has a term g · gain."""
    width, done = a.channels, tile.begin
    while done < tile.end:
        start, stop = next_rows(tile, done, tile.end)
        clear(a.out, done * width, start * width)
        ahead = stop * width
        for column in spans(0, width, tile.element_mask):
            zoom, centre = (terms + ZOOM * width)[column], (terms + CENTRE * width)[column]
            scale, offset = (terms + SCALE * width)[column], (terms + OFFSET * width)[column]
            gain = (terms + GAIN * width)[column]
            for row in range(start, stop):
                at = masked(column, row * width)
                prefetch(a.out, ahead)
                if grad is not None:
                    prefetch(grad, ahead)
                prefetch(a.x, ahead)
                ahead += LANES
                value = ((a.x + row * width)[at] * zoom - centre) * scale + offset
                if grad is not None:
                    value += (grad + row * width)[at] * gain
                (a.out + row * width)[at] = where(at, value, 0.0)
        done = stop


@helper
def add_gradient_sums(a: Any, tile: Tile, slot: Pointer, terms: Pointer) -> None:
    """Σg and Σg · (x · zoom − centre)."""
    width, stop = a.channels, tile.begin
    while stop < tile.end:
        start, stop = next_rows(tile, stop, tile.end)
        ahead = stop * width
        for column in spans(0, width, tile.element_mask):
            zoom, centre = (terms + ZOOM * width)[column], (terms + CENTRE * width)[column]
            grad_sum = grad_dot = filled(a.x, 0.0)
            for row in range(start, stop):
                at = masked(column, row * width)
                prefetch(a.grad, ahead)
                prefetch(a.x, ahead)
                ahead += LANES
                g, centred = (a.grad + row * width)[at], (a.x + row * width)[at] * zoom - centre
                g, centred = where(at, g, 0.0), where(at, centred, 0.0)
                grad_sum += g
                grad_dot += g * centred
            (slot + GRAD_SUM * width)[column] += grad_sum
            (slot + GRAD_DOT * width)[column] += grad_dot


def backward(first_worker: int, last_worker: int, a: Any) -> None:
    width, size = a.channels, a.channels // a.groups
    for worker in range(first_worker, last_worker):
        terms = a.coefficients + worker * COEFFICIENT_ROWS * width
        totals = a.totals + worker * 2 * width
        for task in share(a, worker):
            tile = tile_of(a, task)
            slot = slot_of(a, worker, tile.sample, tile.part)
            for group in range(a.groups):
                zoom, centre, slope, rest = centring_of(a, tile.sample * a.groups + group)
                for channel in range(group * size, (group + 1) * size):
                    term = terms + channel
                    term[ZOOM * width], term[CENTRE * width] = zoom, centre
                    term[SCALE * width], term[OFFSET * width] = slope, rest
            if a.stages & REDUCE:
                clear(slot, 0, 2 * width)
                add_gradient_sums(a, tile, slot, terms)
                for at in spans(0, width, None):
                    grad_sum = (slot + GRAD_SUM * width)[at]
                    grad_dot = (slot + GRAD_DOT * width)[at] * (terms + SCALE * width)[at]
                    grad_dot += grad_sum * (terms + OFFSET * width)[at]
                    weight = a.weight[at] if a.weight else filled(a.x, 1.0)
                    (slot + GRAD_SUM * width)[at] = grad_sum * weight
                    (slot + GRAD_DOT * width)[at] = grad_dot * weight
                    (totals + GRAD_SUM * width)[at] += grad_sum
                    (totals + GRAD_DOT * width)[at] += grad_dot
            if a.stages & FINALIZE and tile.part == 0:
                for group in range(a.groups):
                    finalize_gradient(a, slot + group * size, size, tile.sample * a.groups + group)
            if a.stages & APPLY:
                for group in range(a.groups):
                    statistic = tile.sample * a.groups + group
                    for channel in range(group * size, (group + 1) * size):
                        term = terms + channel
                        slope, rest = term[SCALE * width], term[OFFSET * width]
                        gain, scale, offset = gradient_terms(a, statistic, channel, slope, rest)
                        term[GAIN * width], term[SCALE * width] = gain, scale
                        term[OFFSET * width] = offset
                write_rows(a, tile, terms, a.grad)
