"""Softmax along a dimension that is not the innermost, with a statistic in each lane.

A strip is taken a row at a time, with its statistics in small arrays.
"""

import math
from typing import Any

from ..compiler import inline
from ..launch import share
from ..rows import STRIP
from ..simd import (
    LANES,
    Pointer,
    at_least,
    choose,
    exp,
    filled,
    in_full,
    masked,
    on_stack,
    prefetch,
    spans,
    where,
    whole_spans,
)
from ..strips import ROWS_AT_ONCE, TURNING_ROOM, Strip, ahead_of, close_strip, open_strip
from .contiguous import term_of


@inline
def find_peaks(a: Any, strip: Strip, peaks: Pointer) -> None:
    for at in whole_spans(0, strip.lanes + LANES - 1):
        peaks[at] = -math.inf
    for d in range(a.width):
        ahead = ahead_of(a, strip, d)
        row = strip.x + d * strip.step
        for at in spans(0, strip.lanes, strip.mask + d * a.mask_step):
            prefetch(row + ahead, at)
            peaks[in_full(at)] = at_least(peaks[in_full(at)], where(at, row[at], -math.inf))


def forward(first_worker: int, last_worker: int, a: Any) -> None:
    shifts, terms, masses = (
        on_stack(a.powers, STRIP),
        on_stack(a.powers, STRIP),
        on_stack(None, STRIP),
    )
    room = on_stack(a.x, TURNING_ROOM)
    padding = -math.inf if a.log else 0.0
    for worker in range(first_worker, last_worker):
        for task in share(a, worker):
            strip = open_strip(a, task, room)
            find_peaks(a, strip, shifts)
            for at in whole_spans(0, strip.lanes + LANES - 1):
                shifts[at], masses[at] = choose(shifts[at] == -math.inf, 0.0, shifts[at]), 0.0
            powers = a.powers + worker * a.room
            for block in range(0, a.width, ROWS_AT_ONCE):
                for column in spans(0, strip.lanes, strip.mask):
                    shift, recent = shifts[in_full(column)], filled(a.x, 0.0)
                    for d in range(block, min(block + ROWS_AT_ONCE, a.width)):
                        at, row = masked(column, d * a.mask_step), d * strip.step
                        prefetch(strip.out + row, at)
                        prefetch(strip.x + (row + strip.lanes), at)  # the next strip
                        power = exp(where(at, (strip.x + row)[at] - shift, -math.inf))
                        recent += power
                        if a.powers:
                            (powers + d * a.batch)[at] = power
                    masses[in_full(column)] += recent
            for at in whole_spans(0, strip.lanes + LANES - 1):
                terms[at] = term_of(a, masses[at])
            for d in range(a.width):
                x, y = strip.x + d * strip.step, strip.out + d * strip.step
                for at in spans(0, strip.lanes, strip.mask + d * a.mask_step):
                    shift, term = shifts[in_full(at)], terms[in_full(at)]
                    if a.powers:
                        value = (powers + d * a.batch)[at] * term
                    else:
                        value = x[at] - shift - term if a.log else exp(x[at] - shift) * term
                    y[at] = where(at, value, padding)
            close_strip(a, task, strip)


def backward(first_worker: int, last_worker: int, a: Any) -> None:
    peaks, alongs, sums = (
        on_stack(a.powers, STRIP),
        on_stack(a.powers, STRIP),
        on_stack(None, STRIP),
    )
    room = on_stack(a.x, TURNING_ROOM)
    for worker in range(first_worker, last_worker):
        for task in share(a, worker):
            strip = open_strip(a, task, room)
            for at in whole_spans(0, strip.lanes + LANES - 1):
                peaks[at], sums[at] = -math.inf, 0.0
            for block in range(0, a.width, ROWS_AT_ONCE):
                ahead = ahead_of(a, strip, block)
                for column in spans(0, strip.lanes, strip.mask):
                    peak, recent = peaks[in_full(column)], filled(a.x, 0.0)
                    for d in range(block, min(block + ROWS_AT_ONCE, a.width)):
                        at, row = masked(column, d * a.mask_step), d * strip.step
                        prefetch(strip.x + (row + ahead), at)
                        prefetch(strip.grad + (row + ahead), at)
                        g, output = (strip.grad + row)[at], (strip.x + row)[at]
                        peak = choose(output == -math.inf, peak, output)
                        recent += where(at, g if a.log else g * output, 0.0)
                    peaks[in_full(column)] = peak
                    sums[in_full(column)] += recent
            for at in whole_spans(0, strip.lanes + LANES - 1):
                alongs[at] = sums[at]
            for d in range(a.width):
                ahead = ahead_of(a, strip, d)
                row = d * strip.step
                for at in spans(0, strip.lanes, strip.mask + d * a.mask_step):
                    prefetch(strip.out + (row + ahead), at)
                    g, output, along = (
                        (strip.grad + row)[at],
                        (strip.x + row)[at],
                        alongs[in_full(at)],
                    )
                    if a.log:
                        is_empty = peaks[in_full(at)] == -math.inf
                        value = choose(is_empty, 0.0, g - exp(output) * along)
                    else:
                        value = output * (g - along)
                    (strip.out + row)[at] = where(at, value, 0.0)
            close_strip(a, task, strip)
