"""The backward of `norm_strided`, on the same strips. See also `norm_contiguous_backward`."""

from .arguments import COMBINE, SUM, WRITE, Arguments
from .coefficients import backward_coefficients, saved_coefficients
from .compiler import helper, inline
from .lane_tables import (
    LaneTables,
    add_up_lanes,
    apply_parameters,
    carry,
    cleared_sums,
    spread,
    tables_of,
)
from .moments import moments_in
from .norm_strided import affine_of, row_parameters
from .parameters import clear_totals, totals_of
from .pointwise import grad_for_dx, grad_for_sums, pad_operand_grads, pad_output, store_grad
from .shares import padding_of, rows_of, strided_tasks, work_of
from .simd.pointers import Pointer, prefetch, vector_like
from .simd.spans import as_whole, fast_spans, in_row, spans, where
from .simd.vectors import both_totals
from .strips import CARRIED_BLOCKS, Strip, is_skipped, next_block, rows_ahead, strip_of


def backward(first_worker: int, last_worker: int, a: Arguments) -> None:
    for worker in range(first_worker, last_worker):
        by_statistic, lanes = tables_of(a, worker)
        coeffs, is_shared = lanes.coeffs, a.statistic_lines > 1  # several lanes share a statistic
        clear_totals(a, worker)
        for number in strided_tasks(a, worker):
            task, work = work_of(a, worker, number)
            if not work.stages:
                continue
            strip = strip_of(a, task)
            saved_coefficients(a, task, by_statistic)
            if a.per_channel:
                arrays = 5 * is_shared  # from `rescale` to `rstd`
                spread(a, task.size, by_statistic.rescale, coeffs.rescale, arrays)
                apply_parameters(a, strip, lanes)
            for part in work.own if work.stages & SUM else range(0):
                partials = moments_in(task.partials, part, a.pitch).size  # and the next two rows
                sums = cleared_sums(a, strip, lanes, partials)
                sum_gradient(a, strip, rows_of(a, work, part), lanes, sums)
                if a.per_channel:
                    weigh_sums(a, worker, strip, lanes, sums)
                    add_up_lanes(a, task.size, sums, partials)
            if work.stages & (COMBINE | WRITE):
                backward_coefficients(a, task, work.parts, by_statistic)
            if work.stages & WRITE:
                if a.per_channel:
                    spread(a, task.size, by_statistic.grad_slope, coeffs.grad_slope, 2 * is_shared)
                for part in work.own:
                    write_gradient(a, worker, strip, rows_of(a, work, part), lanes)
        if a.packed:
            padding = padding_of(a, worker)
            pad_output(a, padding.start, padding.stop)
            pad_operand_grads(a, padding.start, padding.stop)


@inline
def sum_gradient(a: Arguments, strip: Strip, rows: range, lanes: LaneTables, sums: Pointer) -> None:
    """Σg·w and Σg·w·d of each lane. A channel norm leaves out w, for `weigh_sums` to apply."""
    if a.has_steps and a.padded:
        for row in rows:
            start = strip.start + row * a.inner
            pad_operand_grads(a, start, start + strip.lanes * is_skipped(strip, row))
    sum1, sum2 = lanes.recent + a.lane_pitch, lanes.recent + 2 * a.lane_pitch
    block, blocks = next_block(a, strip, rows.start, rows.stop), 0
    while block.start < block.stop:
        first, ahead = strip.start + block.start * a.inner, (block.stop - block.start) * a.inner
        for column in fast_spans(0, strip.lanes, strip.lane_mask):
            entry, start, x, grad = as_whole(column), first, a.x + first, a.grad + first
            rescale, centre = lanes.coeffs.rescale[entry], lanes.coeffs.centre[entry]
            grad_sum = grad_dot = other_dots = vector_like(a.x, 0.0)
            for row in block:
                at = in_row(column, row * strip.mask_step)
                weight, bias = row_parameters(a, strip, row)
                prefetch(a, x + ahead, at)
                prefetch(a, grad + ahead, at)
                g, deviation = grad[at], x[at] * rescale - centre
                if a.has_steps:
                    u = affine_of(a, lanes, at, deviation, weight, bias)
                    g = grad_for_sums(a, start, at, u, ahead)
                g = where(at, g if a.per_channel else g * weight, 0.0)
                grad_sum += g
                grad_dot, other_dots = other_dots, grad_dot + g * where(at, deviation, 0.0)
                start, x, grad = start + a.inner, x + a.inner, grad + a.inner
            sum1[entry] += grad_sum
            sum2[entry] += grad_dot + other_dots
        block, blocks = next_block(a, strip, block.stop, rows.stop), blocks + 1
        if blocks % CARRIED_BLOCKS == 0 or block.start >= block.stop:
            carry(a, strip, lanes.recent, sums)


@helper
def weigh_sums(a: Arguments, worker: int, strip: Strip, lanes: LaneTables, sums: Pointer) -> None:
    """Add the channels' sums to their parameters' gradients, and multiply them by the weight."""
    channels, (grad_sums, grad_dots) = strip.lanes // a.fold, totals_of(a, a.totals, worker)
    for repeat in range(a.fold):
        sum1 = sums + (a.lane_pitch + repeat * channels)
        sum2 = sum1 + a.lane_pitch
        for at in spans(0, channels):
            grad_sum, grad_dot, weight = sum1[at], sum2[at], lanes.weight[at]
            if a.totals:
                (grad_sums + strip.parameter)[at] += grad_sum
                (grad_dots + strip.parameter)[at] += (
                    grad_dot * lanes.coeffs.slope[at] + grad_sum * lanes.coeffs.intercept[at]
                )
            sum1[at], sum2[at] = grad_sum * weight, grad_dot * weight


@inline
def write_gradient(a: Arguments, worker: int, strip: Strip, rows: range, lanes: LaneTables) -> None:
    """Write dx if there is an `a.out`. A row norm also adds g and g·x̂ to its totals."""
    coeffs, ahead = lanes.coeffs, rows_ahead(a, strip)
    grad_sums, grad_dots = totals_of(a, a.totals, worker)
    for row in rows:
        start, stop = strip.start + row * a.inner, 0 if is_skipped(strip, row) else strip.lanes
        x, grad = a.x + start, a.grad + start
        weight, bias = row_parameters(a, strip, row)
        if not a.per_channel:
            sums = dots = vector_like(a.x, 0.0)
        for at in fast_spans(0, stop, strip.lane_mask + row * strip.mask_step):
            entry = as_whole(at)
            prefetch(a, x + ahead, at)
            prefetch(a, grad + ahead, at)
            g, deviation = grad[at], x[at] * coeffs.rescale[entry] - coeffs.centre[entry]
            if a.has_steps:
                u = affine_of(a, lanes, at, deviation, weight, bias)
                g = grad_for_dx(a, start, at, u, ahead)
            if not a.per_channel:
                sums += where(at, g, 0.0)
                normalized = deviation * coeffs.slope[entry] + coeffs.intercept[entry]
                dots += where(at, g * normalized, 0.0)
            g = g * lanes.weight[entry] if a.per_channel else g * weight
            if not (a.per_channel and a.frozen):
                g -= deviation * coeffs.grad_slope[entry] + coeffs.grad_intercept[entry]
            if a.per_channel or a.out:
                store_grad(a, start, at, g * coeffs.rstd[entry])
        pad_output(a, start + stop, start + strip.lanes)
        if not a.per_channel and a.totals:
            grad_sum, grad_dot = both_totals(sums, dots)
            grad_sums[strip.parameter + row] += grad_sum
            grad_dots[strip.parameter + row] += grad_dot
