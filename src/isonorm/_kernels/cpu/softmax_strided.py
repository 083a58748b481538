"""Softmax along a dimension that is not the innermost. A task is a strip: see `strips`.

Only a long sample of a packed batch has several parts. The partials borrow the layout of a norm's
`Moments`, with the peaks in `shift` and the masses in `sum1`. See `softmax_contiguous` for both.
"""

import math

from .arguments import SUM, WRITE, Arguments
from .compiler import inline
from .moments import moments_in
from .padding import pad
from .shares import padding_of, rows_of, strided_tasks, work_of
from .simd.functions import at_least, choose, exp
from .simd.pointers import Pointer, clear, prefetch, store_result, vector_like
from .simd.spans import as_whole, fast_spans, in_row, where, whole_spans
from .softmax_contiguous import normalizer_of, shift_for
from .strips import Strip, is_skipped, next_block, rows_ahead, strip_of
from .tasks import in_vectors


@inline
def find_peaks(a: Arguments, strip: Strip, rows: range, peaks: Pointer) -> None:
    for at in whole_spans(0, in_vectors(strip.lanes)):
        peaks[at] = -math.inf
    ahead = rows_ahead(a, strip)
    for row in rows:
        x, stop = a.x + (strip.start + row * a.inner), 0 if is_skipped(strip, row) else strip.lanes
        for at in fast_spans(0, stop, strip.lane_mask + row * strip.mask_step):
            prefetch(a, x + ahead, at)
            peaks[as_whole(at)] = at_least(peaks[as_whole(at)], where(at, x[at], -math.inf))


@inline
def sum_exps(
    a: Arguments, strip: Strip, rows: range, shifts: Pointer, masses: Pointer, exps: Pointer
) -> None:
    clear(masses, 0, in_vectors(strip.lanes))
    block = next_block(a, strip, rows.start, rows.stop)
    while block.start < block.stop:
        for column in fast_spans(0, strip.lanes, strip.lane_mask):
            shift = shifts[as_whole(column)]
            recent, others = vector_like(a.x, 0.0), vector_like(a.x, 0.0)
            for row in block:
                at, start = in_row(column, row * strip.mask_step), strip.start + row * a.inner
                prefetch(a, a.out + start, at)
                prefetch(a, a.x + (start + strip.lanes), at)  # the next strip
                value = exp(where(at, (a.x + start)[at] - shift, -math.inf))
                recent, others = others, recent + value
                if a.exps:
                    (exps + row * a.pitch)[as_whole(at)] = value
            masses[as_whole(column)] += recent + others
        block = next_block(a, strip, block.stop, rows.stop)


@inline
def merge_masses(
    a: Arguments, strip: Strip, partials: Pointer, parts: int, shifts: Pointer, normalizers: Pointer
) -> None:
    for at in whole_spans(0, in_vectors(strip.lanes)):
        peak = moments_in(partials, 0, a.pitch).shift[at]
        mass = moments_in(partials, 0, a.pitch).sum1[at]
        if a.packed:
            for index in range(1, parts):
                part = moments_in(partials, index, a.pitch)
                higher = at_least(peak, part.shift[at])
                mass = mass * exp(peak - shift_for(higher))
                mass, peak = mass + part.sum1[at] * exp(part.shift[at] - shift_for(higher)), higher
        shifts[at], normalizers[at] = shift_for(peak), normalizer_of(a, mass)


@inline
def write_output(
    a: Arguments, strip: Strip, rows: range, shifts: Pointer, normalizers: Pointer, exps: Pointer
) -> None:
    padding = -math.inf if a.log else 0.0
    for row in rows:
        x, y = a.x + (strip.start + row * a.inner), a.out + (strip.start + row * a.inner)
        stop = 0 if is_skipped(strip, row) else strip.lanes
        for at in fast_spans(0, stop, strip.lane_mask + row * strip.mask_step):
            shift, normalizer = shifts[as_whole(at)], normalizers[as_whole(at)]
            if a.exps:
                value = (exps + row * a.pitch)[as_whole(at)] * normalizer
            else:
                value = x[at] - shift - normalizer if a.log else exp(x[at] - shift) * normalizer
            y[at] = where(at, value, padding)
        pad(a, y, stop, strip.lanes, padding)


def forward(first_worker: int, last_worker: int, a: Arguments) -> None:
    for worker in range(first_worker, last_worker):
        shifts, exps = a.coeffs + 2 * worker * a.pitch, a.exps + worker * a.exps_size
        normalizers = shifts + a.pitch
        for number in strided_tasks(a, worker):
            task, work = work_of(a, worker, number)
            strip = strip_of(a, task)
            for part in work.own if work.stages & SUM else range(0):
                rows, sums = rows_of(a, work, part), moments_in(task.partials, part, a.pitch)
                find_peaks(a, strip, rows, shifts)
                for at in whole_spans(0, in_vectors(strip.lanes)):
                    sums.shift[at], shifts[at] = shifts[at], shift_for(shifts[at])
                sum_exps(a, strip, rows, shifts, sums.sum1, exps)
            if work.stages & WRITE:
                merge_masses(a, strip, task.partials, work.parts, shifts, normalizers)
                for part in work.own:
                    write_output(a, strip, rows_of(a, work, part), shifts, normalizers, exps)
        if a.packed:
            padding = padding_of(a, worker)
            pad(a, a.out, padding.start, padding.stop, -math.inf if a.log else 0.0)


@inline
def sum_gradient(a: Arguments, strip: Strip, rows: range, sums: Pointer, peaks: Pointer) -> None:
    """Σg·y, or for the logarithm Σg. `peaks` stays −inf only for a line whose y is all −inf."""
    for at in whole_spans(0, in_vectors(strip.lanes)):
        peaks[at], sums[at] = -math.inf, 0.0
    block = next_block(a, strip, rows.start, rows.stop)
    while block.start < block.stop:
        ahead = (block.stop - block.start) * a.inner
        for column in fast_spans(0, strip.lanes, strip.lane_mask):
            peak, recent = peaks[as_whole(column)], vector_like(a.x, 0.0)
            for row in block:
                at, start = in_row(column, row * strip.mask_step), strip.start + row * a.inner
                prefetch(a, a.x + (start + ahead), at)
                prefetch(a, a.grad + (start + ahead), at)
                g, output = (a.grad + start)[at], (a.x + start)[at]
                peak = choose(output == -math.inf, peak, output)
                recent += where(at, g if a.log else g * output, 0.0)
            peaks[as_whole(column)] = peak
            sums[as_whole(column)] += recent
        block = next_block(a, strip, block.stop, rows.stop)


@inline
def write_gradient(
    a: Arguments, strip: Strip, rows: range, grad_sums: Pointer, peaks: Pointer
) -> None:
    for row in rows:
        start, stop = strip.start + row * a.inner, 0 if is_skipped(strip, row) else strip.lanes
        for at in fast_spans(0, stop, strip.lane_mask + row * strip.mask_step):
            g, output, grad_sum = (a.grad + start)[at], (a.x + start)[at], grad_sums[as_whole(at)]
            if a.log:
                value = choose(peaks[as_whole(at)] == -math.inf, 0.0, g - exp(output) * grad_sum)
            else:
                value = output * (g - grad_sum)
            store_result(a, a.out + start, at, where(at, value, 0.0))
        pad(a, a.out + start, stop, strip.lanes, 0.0)


def backward(first_worker: int, last_worker: int, a: Arguments) -> None:
    for worker in range(first_worker, last_worker):
        peaks = a.coeffs + 2 * worker * a.pitch
        grad_sums = peaks + a.pitch
        for number in strided_tasks(a, worker):
            task, work = work_of(a, worker, number)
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
