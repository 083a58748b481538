"""Norms of strided lines: channels-last data, and row norms such as one over NCHW's channels.

A task is a strip, and a part is some of its rows: see `strips`. Each lane is summed on its own,
about the shift of its statistic, and `lane_tables` adds up the lanes.
"""

import math

from isonorm._core.statistics import CENTRED

from .arguments import COMBINE, SUM, WRITE, Arguments
from .coefficients import forward_coefficients
from .compiler import inline
from .lane_tables import (
    LaneTables,
    add_up_lanes,
    apply_parameters,
    carry,
    cleared_sums,
    counts_lanes,
    spread,
    tables_of,
)
from .moments import ATTEMPTS, Moments, moments_in, recalibrate, reset
from .pointwise import apply_steps, load_input, pad_output, prefetch_operands, store_output
from .shares import padding_of, rows_of, strided_tasks, work_of
from .simd.functions import at_least, choose, magnitude
from .simd.moves import Span
from .simd.pointers import Pointer, scalar_like, vector_like
from .simd.spans import as_whole, fast_spans, in_row, where, whole_spans
from .simd.vectors import Vector
from .strips import CARRIED_BLOCKS, Strip, is_skipped, next_block, rows_ahead, strip_of
from .tasks import in_vectors

# Among many channels, some mean is nearly always far from 0, and a shift of 0 would have the whole
# strip summed twice. So a channel norm first guesses each mean from this many values, which it
# takes from at least so many rows.
_GUESS_VALUES, _FEWEST_GUESS_ROWS = 20, 6


def forward(first_worker: int, last_worker: int, a: Arguments) -> None:
    for worker in range(first_worker, last_worker):
        by_statistic, lanes = tables_of(a, worker)
        for number in strided_tasks(a, worker):
            task, work = work_of(a, worker, number)
            if not work.stages:
                continue
            strip = strip_of(a, task)
            for part in work.own if work.stages & SUM else range(0):
                sums = moments_in(task.partials, part, a.pitch)
                sum_moments(a, strip, rows_of(a, work, part), lanes, sums)
            if work.stages & (COMBINE | WRITE):
                forward_coefficients(a, task, work.parts, by_statistic)
            if work.stages & WRITE:
                if a.per_channel:
                    arrays = 4 * (a.statistic_lines > 1)  # from `rescale` to `intercept`
                    spread(a, task.size, by_statistic.rescale, lanes.coeffs.rescale, arrays)
                    apply_parameters(a, strip, lanes)
                for part in work.own:
                    write_output(a, strip, rows_of(a, work, part), lanes)
        if a.packed:
            padding = padding_of(a, worker)
            pad_output(a, padding.start, padding.stop)


@inline
def sum_lanes(
    a: Arguments, strip: Strip, rows: range, step: int, lanes: LaneTables, sums: Pointer
) -> int:
    """The count, Σd and Σd² of every `step`-th row. Returns how many rows those were."""
    counts, sum1, sum2 = lanes.recent, lanes.recent + a.lane_pitch, lanes.recent + 2 * a.lane_pitch
    block, blocks, seen = next_block(a, strip, rows.start, rows.stop), 0, 0
    while block.start < block.stop:
        size = (block.stop - block.start + step - 1) // step
        first, ahead = strip.start + block.start * a.inner, size * a.inner
        for column in fast_spans(0, strip.lanes, strip.lane_mask):
            entry, zero, start = as_whole(column), vector_like(a.x, 0.0), first
            rescale, shift = lanes.coeffs.rescale[entry], lanes.coeffs.centre[entry]
            count, deviations, squares, other_squares = zero + size, zero, zero, zero
            for index in range(size):
                at = in_row(column, (block.start + index * step) * strip.mask_step)
                deviation = where(at, load_input(a, start, at, ahead) * rescale - shift, 0.0)
                start += step * a.inner
                if a.padded:
                    count -= where(at, zero, 1.0)
                deviations += deviation
                squares, other_squares = other_squares, squares + deviation * deviation
            if a.padded and strip.lane_mask:
                counts[entry] += count
            if a.per_channel or a.rule == CENTRED:
                sum1[entry] += deviations
            sum2[entry] += squares + other_squares
        next_row = block.start + size * step if step > 1 else block.stop
        block = next_block(a, strip, next_row, rows.stop)
        blocks, seen = blocks + 1, seen + size
        if blocks % CARRIED_BLOCKS == 0 or block.start >= block.stop:
            carry(a, strip, lanes.recent, sums)
    return seen


@inline
def sum_moments(
    a: Arguments, strip: Strip, rows: range, lanes: LaneTables, sums: Moments[Pointer]
) -> None:
    """Find the partials of one part. Attempt 0 is the guess, which only sets the shifts."""
    size = strip.lanes // a.statistic_lines
    guess_rows = max(_GUESS_VALUES // a.group_size, _FEWEST_GUESS_ROWS)
    reset(sums, size)
    for attempt in range(0 if a.per_channel else 1, ATTEMPTS + 1):
        spread(a, size, sums.rescale, lanes.coeffs.rescale, 2)  # the rescale and the shift
        step = 1 if attempt else (rows.stop - rows.start) // guess_rows | 1
        lane_sums = cleared_sums(a, strip, lanes, sums.size)
        seen = sum_lanes(a, strip, rows, step, lanes, lane_sums)
        if a.per_channel:
            add_up_lanes(a, size, lane_sums, sums.size)
        for at in whole_spans(0, in_vectors(size)):
            if not counts_lanes(a):
                sums.size[at] = seen * a.statistic_lines
            if not attempt:
                mean = vector_like(a.x, sums.sum1[at] / at_least(sums.size[at], 1.0))
                sums.shift[at] = choose(magnitude(mean) < math.inf, mean, 0.0)
        if attempt == ATTEMPTS or (attempt and not recalibrate(a, sums, size)):
            break


@inline
def row_parameters(a: Arguments, strip: Strip, row: int) -> tuple[float, float]:
    """The weight and bias of a strip's row in a row norm. A channel norm gets 1 and 0."""
    weight, bias = scalar_like(a.x, 1.0), scalar_like(a.x, 0.0)
    if not a.per_channel and a.weight:
        weight = a.weight[strip.parameter + row]
    if not a.per_channel and a.bias:
        bias = a.bias[strip.parameter + row]
    return weight, bias


@inline
def affine_of(
    a: Arguments, lanes: LaneTables, at: Span, deviation: Vector, weight: float, bias: float
) -> Vector:
    """x̂ · weight + bias. A channel norm has its parameters in `lanes`."""
    entry = as_whole(at)
    if a.per_channel:
        return deviation * lanes.slope[entry] + lanes.intercept[entry]
    return (deviation * lanes.coeffs.slope[entry] + lanes.coeffs.intercept[entry]) * weight + bias


@inline
def write_output(a: Arguments, strip: Strip, rows: range, lanes: LaneTables) -> None:
    ahead = rows_ahead(a, strip)
    for row in rows:
        start, stop = strip.start + row * a.inner, 0 if is_skipped(strip, row) else strip.lanes
        weight, bias = row_parameters(a, strip, row)
        for at in fast_spans(0, stop, strip.lane_mask + row * strip.mask_step):
            entry, x = as_whole(at), load_input(a, start, at, ahead)
            deviation = x * lanes.coeffs.rescale[entry] - lanes.coeffs.centre[entry]
            y = affine_of(a, lanes, at, deviation, weight, bias)
            if a.has_steps:
                prefetch_operands(a, start + ahead, at)
                y = apply_steps(a, start, at, y)
            store_output(a, start, at, y, x)
        pad_output(a, start + stop, start + strip.lanes)
