"""Softmax along a dimension that is not the innermost. A task is a strip.

Only a long sample of a packed batch has several parts. A part's sums are its `sum1`, and its peaks
its `shift`.
"""

import math
from typing import Any

from .arguments import Arguments
from .compiler import inline
from .moments import moments_in
from .padding import pad
from .shares import padding_of, rows_of, share_of, strided_tasks
from .simd.functions import at_least, choose, exp
from .simd.lanes import fast_spans, in_full, masked, where, whole_spans
from .simd.pointers import Pointer, clear, filled, prefetch, store_for_later
from .softmax_contiguous import term_of
from .strips import Strip, is_skipped, next_block, rows_ahead, strip_of
from .tasks import SUM, WRITE, in_vectors


@inline
def find_peaks(a: Arguments, strip: Strip, rows: range, peaks: Pointer) -> None:
    for at in whole_spans(0, in_vectors(strip.lanes)):
        peaks[at] = -math.inf
    ahead = rows_ahead(a, strip)
    for row in rows:
        x, stop = a.x + (strip.start + row * a.inner), 0 if is_skipped(strip, row) else strip.lanes
        for at in fast_spans(0, stop, strip.lane_mask + row * strip.mask_step):
            prefetch(a, x + ahead, at)
            peaks[in_full(at)] = at_least(peaks[in_full(at)], where(at, x[at], -math.inf))


@inline
def sum_powers(
    a: Arguments, strip: Strip, rows: range, shifts: Pointer, masses: Pointer, powers: Pointer
) -> None:
    clear(masses, 0, in_vectors(strip.lanes))
    block = next_block(a, strip, rows.start, rows.stop)
    while block.start < block.stop:
        for column in fast_spans(0, strip.lanes, strip.lane_mask):
            shift, recent, others = shifts[in_full(column)], filled(a.x, 0.0), filled(a.x, 0.0)
            for row in block:
                at, start = masked(column, row * strip.mask_step), strip.start + row * a.inner
                prefetch(a, a.out + start, at)
                prefetch(a, a.x + (start + strip.lanes), at)  # the next strip
                power = exp(where(at, (a.x + start)[at] - shift, -math.inf))
                recent, others = others, recent + power
                if a.powers:
                    (powers + row * a.pitch)[in_full(at)] = power
            masses[in_full(column)] += recent + others
        block = next_block(a, strip, block.stop, rows.stop)


@inline
def _shift_for(peak: Any) -> Any:
    return choose(peak == -math.inf, 0.0, peak)


@inline
def merge_masses(
    a: Arguments, strip: Strip, partials: Pointer, parts: int, shifts: Pointer, terms: Pointer
) -> None:
    for at in whole_spans(0, in_vectors(strip.lanes)):
        peak, mass = (
            moments_in(partials, 0, a.pitch).shift[at],
            moments_in(partials, 0, a.pitch).sum1[at],
        )
        if a.packed:
            for index in range(1, parts):
                part = moments_in(partials, index, a.pitch)
                higher = at_least(peak, part.shift[at])
                mass = mass * exp(peak - _shift_for(higher))
                mass, peak = mass + part.sum1[at] * exp(part.shift[at] - _shift_for(higher)), higher
        shifts[at], terms[at] = _shift_for(peak), term_of(a, mass)


@inline
def write_output(
    a: Arguments, strip: Strip, rows: range, shifts: Pointer, terms: Pointer, powers: Pointer
) -> None:
    padding = -math.inf if a.log else 0.0
    for row in rows:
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


def forward(first_worker: int, last_worker: int, a: Arguments) -> None:
    for worker in range(first_worker, last_worker):
        shifts, powers = a.terms + 2 * worker * a.pitch, a.powers + worker * a.powers_size
        terms = shifts + a.pitch
        for number in strided_tasks(a, worker):
            task, work = share_of(a, worker, number)
            strip = strip_of(a, task)
            for part in work.own if work.stages & SUM else range(0):
                rows, sums = rows_of(a, work, part), moments_in(task.partials, part, a.pitch)
                find_peaks(a, strip, rows, shifts)
                for at in whole_spans(0, in_vectors(strip.lanes)):
                    sums.shift[at], shifts[at] = shifts[at], _shift_for(shifts[at])
                sum_powers(a, strip, rows, shifts, sums.sum1, powers)
            if work.stages & WRITE:
                merge_masses(a, strip, task.partials, work.parts, shifts, terms)
                for part in work.own:
                    write_output(a, strip, rows_of(a, work, part), shifts, terms, powers)
        if a.packed:
            padding = padding_of(a, worker)
            pad(a, a.out, padding.start, padding.stop, -math.inf if a.log else 0.0)


@inline
def sum_gradient(a: Arguments, strip: Strip, rows: range, sums: Pointer, peaks: Pointer) -> None:
    """Σg·y, or for the logarithm Σg. A peak stays −inf only in a row of nothing else."""
    for at in whole_spans(0, in_vectors(strip.lanes)):
        peaks[at], sums[at] = -math.inf, 0.0
    block = next_block(a, strip, rows.start, rows.stop)
    while block.start < block.stop:
        ahead = (block.stop - block.start) * a.inner
        for column in fast_spans(0, strip.lanes, strip.lane_mask):
            peak, recent = peaks[in_full(column)], filled(a.x, 0.0)
            for row in block:
                at, start = masked(column, row * strip.mask_step), strip.start + row * a.inner
                prefetch(a, a.x + (start + ahead), at)
                prefetch(a, a.grad + (start + ahead), at)
                g, output = (a.grad + start)[at], (a.x + start)[at]
                peak = choose(output == -math.inf, peak, output)
                recent += where(at, g if a.log else g * output, 0.0)
            peaks[in_full(column)] = peak
            sums[in_full(column)] += recent
        block = next_block(a, strip, block.stop, rows.stop)


@inline
def write_gradient(
    a: Arguments, strip: Strip, rows: range, grad_sums: Pointer, peaks: Pointer
) -> None:
    for row in rows:
        start, stop = strip.start + row * a.inner, 0 if is_skipped(strip, row) else strip.lanes
        for at in fast_spans(0, stop, strip.lane_mask + row * strip.mask_step):
            g, output, grad_sum = (a.grad + start)[at], (a.x + start)[at], grad_sums[in_full(at)]
            if a.log:
                value = choose(peaks[in_full(at)] == -math.inf, 0.0, g - exp(output) * grad_sum)
            else:
                value = output * (g - grad_sum)
            store_for_later(a, a.out + start, at, where(at, value, 0.0))
        pad(a, a.out + start, stop, strip.lanes, 0.0)


def backward(first_worker: int, last_worker: int, a: Arguments) -> None:
    for worker in range(first_worker, last_worker):
        peaks = a.terms + 2 * worker * a.pitch
        grad_sums = peaks + a.pitch
        for number in strided_tasks(a, worker):
            task, work = share_of(a, worker, number)
            strip = strip_of(a, task)
            for part in work.own if work.stages & SUM else range(0):
                sums = moments_in(task.partials, part, a.pitch)
                sum_gradient(a, strip, rows_of(a, work, part), sums.sum1, peaks)
                for at in whole_spans(0, in_vectors(strip.lanes)):
                    sums.shift[at] = peaks[at]
            for at in whole_spans(0, in_vectors(strip.lanes) if work.stages & WRITE else 0):
                sums = moments_in(task.partials, 0, a.pitch)
                grad_sum, peak = sums.sum1[at], sums.shift[at]
                for part in range(1, work.parts):
                    sums = moments_in(task.partials, part, a.pitch)
                    grad_sum, peak = grad_sum + sums.sum1[at], at_least(peak, sums.shift[at])
                grad_sums[at], peaks[at] = grad_sum, peak
            for part in work.own if work.stages & WRITE else range(0):
                write_gradient(a, strip, rows_of(a, work, part), grad_sums, peaks)
        if a.packed:
            padding = padding_of(a, worker)
            pad(a, a.out, padding.start, padding.stop, 0.0)
