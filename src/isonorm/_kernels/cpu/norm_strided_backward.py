"""The backward of `norm_strided`, on the same strips."""

from .arguments import Arguments
from .compiler import helper, inline
from .lane_tables import (
    Affine,
    LaneTables,
    apply_parameters,
    blank_sums,
    carry,
    gather,
    spread,
    tables_of,
)
from .moments import moments_in
from .norm_strided import affine_of, row_parameters
from .parameter_grads import clear_totals, totals_of
from .pointwise import (
    first_gradient,
    pad_operand_grads,
    pad_output,
    second_gradient,
    store_gradient,
)
from .shares import padding_of, rows_of, share_of, strided_tasks
from .simd.lanes import fast_spans, in_full, masked, spans, where
from .simd.pointers import Pointer, filled, prefetch
from .simd.vectors import both_totals
from .strips import CARRIED_BLOCKS, Strip, is_skipped, next_block, rows_ahead, strip_of
from .tasks import MERGE, SUM, WRITE
from .terms import Terms, find_backward_terms, read_terms


@inline
def sum_gradient(a: Arguments, strip: Strip, rows: range, lanes: LaneTables, sums: Pointer) -> None:
    """Σg and Σg·d, in which a row norm's g has the weight already."""
    if a.stepped and a.padded:
        for row in rows:
            start = strip.start + row * a.inner
            pad_operand_grads(a, start, start + strip.lanes * is_skipped(strip, row))
    sum1, sum2 = lanes.recent + a.line_pitch, lanes.recent + 2 * a.line_pitch
    block, blocks = next_block(a, strip, rows.start, rows.stop), 0
    while block.start < block.stop:
        first, ahead = strip.start + block.start * a.inner, (block.stop - block.start) * a.inner
        for column in fast_spans(0, strip.lanes, strip.lane_mask):
            entry, start, x, grad = in_full(column), first, a.x + first, a.grad + first
            rescale, centre = lanes.terms.rescale[entry], lanes.terms.centre[entry]
            grad_sum = grad_dot = others = filled(a.x, 0.0)
            for row in block:
                at, own = masked(column, row * strip.mask_step), row_parameters(a, strip, row)
                prefetch(a, x + ahead, at)
                prefetch(a, grad + ahead, at)
                g, deviation = grad[at], x[at] * rescale - centre
                if a.stepped:
                    u = affine_of(a, lanes.terms, lanes.affine, at, deviation, own)
                    g = first_gradient(a, start, at, u, ahead)
                g = where(at, g if a.per_channel else g * own[0], 0.0)
                grad_sum += g
                grad_dot, others = others, grad_dot + g * where(at, deviation, 0.0)
                start, x, grad = start + a.inner, x + a.inner, grad + a.inner
            sum1[entry] += grad_sum
            sum2[entry] += grad_dot + others
        block, blocks = next_block(a, strip, block.stop, rows.stop), blocks + 1
        if blocks % CARRIED_BLOCKS == 0 or block.start >= block.stop:
            carry(a, strip, lanes.recent, sums)


@helper
def weigh_sums(a: Arguments, worker: int, strip: Strip, lanes: LaneTables, sums: Pointer) -> None:
    """Add the channels' sums to their parameters' gradients, and multiply them by the weight."""
    channels, (grad_sums, grad_dots) = strip.lanes // a.fold, totals_of(a, a.totals, worker)
    for repeat in range(a.fold):
        sum1 = sums + (a.line_pitch + repeat * channels)
        sum2 = sum1 + a.line_pitch
        for at in spans(0, channels, None):
            grad_sum, grad_dot, weight = sum1[at], sum2[at], lanes.affine.weight[at]
            if a.totals:
                (grad_sums + strip.parameter)[at] += grad_sum
                (grad_dots + strip.parameter)[at] += (
                    grad_dot * lanes.terms.slope[at] + grad_sum * lanes.terms.intercept[at]
                )
            sum1[at], sum2[at] = grad_sum * weight, grad_dot * weight


@inline
def write_gradient(
    a: Arguments, worker: int, strip: Strip, rows: range, terms: Terms, affine: Affine
) -> None:
    """Write dx, and add a row's g and g·x̂ to its parameters' gradients: each if it is asked for."""
    ahead, (grad_sums, grad_dots) = rows_ahead(a, strip), totals_of(a, a.totals, worker)
    for row in rows:
        start, stop = strip.start + row * a.inner, 0 if is_skipped(strip, row) else strip.lanes
        x, grad = a.x + start, a.grad + start
        own = row_parameters(a, strip, row)
        if not a.per_channel:
            sums = dots = filled(a.x, 0.0)
        for at in fast_spans(0, stop, strip.lane_mask + row * strip.mask_step):
            entry = in_full(at)
            prefetch(a, x + ahead, at)
            prefetch(a, grad + ahead, at)
            g, deviation = grad[at], x[at] * terms.rescale[entry] - terms.centre[entry]
            if a.stepped:
                u = affine_of(a, terms, affine, at, deviation, own)
                g = second_gradient(a, start, at, u, ahead)
            if not a.per_channel:
                sums += where(at, g, 0.0)
                dots += where(
                    at, g * (deviation * terms.slope[entry] + terms.intercept[entry]), 0.0
                )
            g = g * affine.weight[entry] if a.per_channel else g * own[0]
            if not (a.per_channel and a.frozen):
                g -= deviation * terms.grad_slope[entry] + terms.grad_intercept[entry]
            if a.per_channel or a.out:
                store_gradient(a, start, at, g * terms.rstd[entry])
        pad_output(a, start + stop, start + strip.lanes)
        if not a.per_channel and a.totals:
            grad_sum, grad_dot = both_totals(sums, dots)
            grad_sums[strip.parameter + row] += grad_sum
            grad_dots[strip.parameter + row] += grad_dot


def backward(first_worker: int, last_worker: int, a: Arguments) -> None:
    for worker in range(first_worker, last_worker):
        of_statistics, lanes = tables_of(a, worker)
        terms, is_shared = lanes.terms, a.lines > 1
        clear_totals(a, worker)
        for number in strided_tasks(a, worker):
            task, work = share_of(a, worker, number)
            if not work.stages:
                continue
            strip = strip_of(a, task)
            read_terms(a, task, of_statistics)
            if a.per_channel:
                spread(a, task.size, of_statistics.rescale, terms.rescale, 5 * is_shared)
                apply_parameters(a, strip, terms, lanes.affine)
            for part in work.own if work.stages & SUM else range(0):
                totals = moments_in(task.partials, part, a.pitch).size
                sums = blank_sums(a, strip, lanes, totals)
                sum_gradient(a, strip, rows_of(a, work, part), lanes, sums)
                if a.per_channel:
                    weigh_sums(a, worker, strip, lanes, sums)
                    gather(a, task.size, sums, totals)
            if work.stages & (MERGE | WRITE):
                find_backward_terms(a, task, work.parts, of_statistics)
            if work.stages & WRITE:
                if a.per_channel:
                    spread(a, task.size, of_statistics.grad_slope, terms.grad_slope, 2 * is_shared)
                for part in work.own:
                    write_gradient(a, worker, strip, rows_of(a, work, part), terms, lanes.affine)
        if a.packed:
            padding = padding_of(a, worker)
            pad_output(a, padding.start, padding.stop)
            pad_operand_grads(a, padding.start, padding.stop)
