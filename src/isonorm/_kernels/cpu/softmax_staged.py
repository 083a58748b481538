"""Softmax in two stages, for rows whose classes are spread over ranks or tiles. Rows have one part.

The first stage writes a table of (peak, Σ exp(x − peak), Σ weight · (peak − x)). The second is
given one of (peak, scale, offset), and writes exp(x − peak) · scale − offset · weight + grad, or
for the logarithm x − peak − offset.
"""

import math

from .arguments import Arguments
from .padding import pad, valid_columns
from .simd.codegen import LANES
from .simd.functions import exp
from .simd.pointers import only_if, prefetch, scalar_like, vector_like
from .simd.spans import as_whole, fast_spans, in_row, spans, where
from .simd.vectors import total, wide
from .softmax_contiguous import peak_of, shift_for, sum_exps
from .softmax_strided import find_peaks
from .strips import is_skipped, strip_of
from .tasks import BLOCK, share, strided_task, tasks_of


def reduce_contiguous(first_worker: int, last_worker: int, a: Arguments) -> None:
    rows, no_exps = a.all_statistics, only_if(False, a.exps)
    for worker in range(first_worker, last_worker):
        for row in share(a, worker, rows):
            x, (stop, mask) = a.x + row * a.width, valid_columns(a, row, range(a.width))
            peak = peak_of(x, 0, stop, mask)
            mass, gaps, block = sum_exps(a, x, range(stop), mask, peak, no_exps, stop), 0.0, 0
            while a.gaps and block < stop:
                recent = vector_like(x, 0.0)
                for at in spans(block, min(block + BLOCK, stop), mask):
                    gap = (0.0 if peak == -math.inf else peak) - x[at]
                    recent += where(at, gap * a.weight[at] if a.weight else gap, 0.0)
                block, gaps = block + BLOCK, gaps + total(recent)
            a.table[row], a.table[rows + row], a.table[2 * rows + row] = peak, mass, gaps


def reduce_strided(first_worker: int, last_worker: int, a: Arguments) -> None:
    rows = a.all_statistics
    for worker in range(first_worker, last_worker):
        peaks = a.coeffs + 2 * worker * a.pitch
        for number in tasks_of(a, worker):
            task = strided_task(a, worker, number)
            strip, table = strip_of(a, task), a.table + task.statistic
            find_peaks(a, strip, range(a.width), peaks)
            for column in spans(0, strip.lanes, strip.lane_mask):
                peak, mass, gaps = peaks[as_whole(column)], wide(0.0), wide(0.0)
                shift = shift_for(peak)
                for row in range(a.width):
                    if not is_skipped(strip, row):
                        at = in_row(column, row * strip.mask_step)
                        shifted = (a.x + (strip.start + row * a.inner))[at] - shift
                        mass += exp(where(at, shifted, -math.inf))
                        if a.gaps:
                            gaps -= where(at, shifted * (a.weight[row] if a.weight else 1.0), 0.0)
                table[column], (table + rows)[column], (table + 2 * rows)[column] = peak, mass, gaps


def apply_contiguous(first_worker: int, last_worker: int, a: Arguments) -> None:
    rows, padding = a.all_statistics, -math.inf if a.log else 0.0
    for worker in range(first_worker, last_worker):
        for row in share(a, worker, rows):
            x, grad, out = a.x + row * a.width, a.grad + row * a.width, a.out + row * a.width
            stop, mask = valid_columns(a, row, range(a.width))
            peak = scalar_like(x, a.statistics[row])
            scale = scalar_like(x, a.statistics[rows + row])
            offset = scalar_like(x, a.statistics[2 * rows + row])
            for at in fast_spans(0, stop, mask):
                value = x[at] - peak if a.log else exp(x[at] - peak) * scale
                value = value - a.weight[at] * offset if a.weight else value - offset
                out[at] = where(at, value + grad[at] if a.grad else value, padding)
            pad(a, out, stop, a.width, padding)


def apply_strided(first_worker: int, last_worker: int, a: Arguments) -> None:
    rows, padding = a.all_statistics, -math.inf if a.log else 0.0
    for worker in range(first_worker, last_worker):
        for number in tasks_of(a, worker):
            task = strided_task(a, worker, number)
            strip, given = strip_of(a, task), a.statistics + task.statistic
            for column in spans(0, strip.lanes, strip.lane_mask):
                peak = vector_like(a.x, given[column])
                scale = vector_like(a.x, (given + rows)[column])
                offset = vector_like(a.x, (given + 2 * rows)[column])
                for row in range(a.width):
                    at, start = in_row(column, row * strip.mask_step), strip.start + row * a.inner
                    prefetch(a, a.x + (start + 2 * LANES), at)
                    value = (a.x + start)[at] - peak
                    value = value if a.log else exp(value) * scale
                    value -= offset * (a.weight[row] if a.weight else 1.0)
                    if a.grad:
                        value += (a.grad + start)[at]
                    value = vector_like(a.x, padding) if is_skipped(strip, row) else value
                    (a.out + start)[at] = where(at, value, padding)


# By whether the stage is APPLY, and then by whether the lines are strided.
KERNELS = (reduce_contiguous, reduce_strided), (apply_contiguous, apply_strided)
