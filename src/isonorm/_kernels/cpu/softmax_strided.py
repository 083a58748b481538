"""Softmax along a dimension that is not the innermost. A task is a strip, which has one part."""

import math
from typing import Any

from .compiler import inline
from .padding import pad
from .simd.functions import at_least, choose, exp
from .simd.lanes import fast_spans, in_full, masked, where, whole_spans
from .simd.pointers import Pointer, clear, filled, prefetch
from .softmax_contiguous import term_of
from .strips import Strip, is_skipped, next_block, rows_ahead, strip_of
from .tasks import in_vectors, strided_task, tasks_of


@inline
def find_peaks(a: Any, strip: Strip, peaks: Pointer) -> None:
    for at in whole_spans(0, in_vectors(strip.lanes)):
        peaks[at] = -math.inf
    ahead = rows_ahead(a, strip)
    for row in range(a.width):
        x, stop = a.x + (strip.start + row * a.inner), 0 if is_skipped(strip, row) else strip.lanes
        for at in fast_spans(0, stop, strip.lane_mask + row * strip.mask_step):
            prefetch(x + ahead, at)
            peaks[in_full(at)] = at_least(peaks[in_full(at)], where(at, x[at], -math.inf))


@inline
def sum_powers(a: Any, strip: Strip, shifts: Pointer, masses: Pointer, powers: Pointer) -> None:
    clear(masses, 0, in_vectors(strip.lanes))
    block = next_block(a, strip, 0, a.width)
    while block.start < block.stop:
        for column in fast_spans(0, strip.lanes, strip.lane_mask):
            shift, recent, others = shifts[in_full(column)], filled(a.x, 0.0), filled(a.x, 0.0)
            for row in block:
                at, start = masked(column, row * strip.mask_step), strip.start + row * a.inner
                prefetch(a.out + start, at)
                prefetch(a.x + (start + strip.lanes), at)  # the next strip
                power = exp(where(at, (a.x + start)[at] - shift, -math.inf))
                recent, others = others, recent + power
                if a.powers:
                    (powers + row * a.pitch)[in_full(at)] = power
            masses[in_full(column)] += recent + others
        block = next_block(a, strip, block.stop, a.width)


def forward(first_worker: int, last_worker: int, a: Any) -> None:
    padding = -math.inf if a.log else 0.0
    for worker in range(first_worker, last_worker):
        shifts, powers = a.terms + 2 * worker * a.pitch, a.powers + worker * a.powers_size
        terms = shifts + a.pitch
        for number in tasks_of(a, worker):
            task = strided_task(a, worker, number)
            strip, masses = strip_of(a, task), task.partials
            find_peaks(a, strip, shifts)
            for at in whole_spans(0, in_vectors(strip.lanes)):
                shifts[at] = choose(shifts[at] == -math.inf, 0.0, shifts[at])
            sum_powers(a, strip, shifts, masses, powers)
            for at in whole_spans(0, in_vectors(strip.lanes)):
                terms[at] = term_of(a, masses[at])
            for row in range(a.width):
                x, y = a.x + (strip.start + row * a.inner), a.out + (strip.start + row * a.inner)
                stop = 0 if is_skipped(strip, row) else strip.lanes
                for at in fast_spans(0, stop, strip.lane_mask + row * strip.mask_step):
                    shift, term = shifts[in_full(at)], terms[in_full(at)]
                    if a.powers:
                        value = (powers + row * a.pitch)[in_full(at)] * term
                    else:
                        value = x[at] - shift - term if a.log else exp(x[at] - shift) * term
                    y[at] = where(at, value, padding)
                pad(a, y, stop, strip.lanes, padding)


@inline
def sum_gradient(a: Any, strip: Strip, sums: Pointer, peaks: Pointer) -> None:
    """Σg·y, or for the logarithm Σg. A peak stays −inf only in a row of nothing else."""
    for at in whole_spans(0, in_vectors(strip.lanes)):
        peaks[at], sums[at] = -math.inf, 0.0
    block = next_block(a, strip, 0, a.width)
    while block.start < block.stop:
        ahead = (block.stop - block.start) * a.inner
        for column in fast_spans(0, strip.lanes, strip.lane_mask):
            peak, recent = peaks[in_full(column)], filled(a.x, 0.0)
            for row in block:
                at, start = masked(column, row * strip.mask_step), strip.start + row * a.inner
                prefetch(a.x + (start + ahead), at)
                prefetch(a.grad + (start + ahead), at)
                g, output = (a.grad + start)[at], (a.x + start)[at]
                peak = choose(output == -math.inf, peak, output)
                recent += where(at, g if a.log else g * output, 0.0)
            peaks[in_full(column)] = peak
            sums[in_full(column)] += recent
        block = next_block(a, strip, block.stop, a.width)


def backward(first_worker: int, last_worker: int, a: Any) -> None:
    for worker in range(first_worker, last_worker):
        peaks = a.terms + 2 * worker * a.pitch
        grad_sums = peaks + a.pitch
        for number in tasks_of(a, worker):
            task = strided_task(a, worker, number)
            strip = strip_of(a, task)
            sum_gradient(a, strip, task.partials, peaks)
            for at in whole_spans(0, in_vectors(strip.lanes)):
                grad_sums[at] = task.partials[at]
            ahead = rows_ahead(a, strip)
            for row in range(a.width):
                start, stop = (
                    strip.start + row * a.inner,
                    0 if is_skipped(strip, row) else strip.lanes,
                )
                for at in fast_spans(0, stop, strip.lane_mask + row * strip.mask_step):
                    prefetch(a.out + (start + ahead), at)
                    g, output, grad_sum = (
                        (a.grad + start)[at],
                        (a.x + start)[at],
                        grad_sums[in_full(at)],
                    )
                    if a.log:
                        is_empty = peaks[in_full(at)] == -math.inf
                        value = choose(is_empty, 0.0, g - exp(output) * grad_sum)
                    else:
                        value = output * (g - grad_sum)
                    (a.out + start)[at] = where(at, value, 0.0)
                pad(a, a.out + start, stop, strip.lanes, 0.0)
