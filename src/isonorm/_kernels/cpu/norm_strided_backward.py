"""The backward of `norm_strided`, on the same strips."""

from typing import Any

from .compiler import helper, inline
from .moments import Moments
from .norm_strided import (
    Affine,
    affine_of,
    apply_parameters,
    gather_sums,
    row_parameters,
    spread_terms,
    sums_of,
    terms_of,
)
from .parameter_grads import totals_of
from .pointwise import (
    first_gradient,
    pad_gradient,
    pad_operand_grads,
    second_gradient,
    store_gradient,
)
from .shares import padding_of, rows_of, share_of, strided_tasks
from .simd.lanes import fast_spans, in_full, masked, spans, where
from .simd.pointers import Pointer, clear, filled, prefetch
from .simd.vectors import both_totals
from .strips import Strip, is_skipped, next_block, rows_ahead, strip_of
from .tasks import (
    MERGE,
    SUM,
    WRITE,
    in_vectors,
)
from .terms import TERM_ROWS, Terms, find_backward_terms, read_terms


@inline
def sum_gradient(
    a: Any, strip: Strip, rows: range, terms: Terms, affine: Affine, sums: Moments
) -> None:
    """Σg and Σg·d, in which a row norm's g has the weight already."""
    clear(sums.sum1, 0, in_vectors(strip.lanes))
    clear(sums.sum2, 0, in_vectors(strip.lanes))
    if a.stepped and a.padded:
        for row in rows:
            start = strip.start + row * a.inner
            pad_operand_grads(a, start, start + strip.lanes * is_skipped(strip, row))
    block = next_block(a, strip, rows.start, rows.stop)
    while block.start < block.stop:
        ahead = (block.stop - block.start) * a.inner
        for column in fast_spans(0, strip.lanes, strip.lane_mask):
            entry = in_full(column)
            rescale, centre = terms.rescale[entry], terms.centre[entry]
            grad_sum = grad_dot = others = filled(a.x, 0.0)
            for row in block:
                at, start = masked(column, row * strip.mask_step), strip.start + row * a.inner
                prefetch(a.x + (start + ahead), at)
                prefetch(a.grad + (start + ahead), at)
                g, deviation = (a.grad + start)[at], (a.x + start)[at] * rescale - centre
                own = row_parameters(a, strip, row)
                if a.stepped:
                    u = affine_of(a, terms, affine, at, deviation, own)
                    g = first_gradient(a, start, at, u, ahead)
                g = where(at, g if a.per_channel else g * own[0], 0.0)
                grad_sum += g
                grad_dot, others = others, grad_dot + g * where(at, deviation, 0.0)
            sums.sum1[entry] += grad_sum
            sums.sum2[entry] += grad_dot + others
        block = next_block(a, strip, block.stop, rows.stop)


@helper
def weigh_sums(
    a: Any, worker: int, strip: Strip, terms: Terms, weights: Pointer, sums: Moments
) -> None:
    """Add the channels' sums to their parameters' gradients, and multiply them by the weight."""
    channels, (grad_sums, grad_dots) = strip.lanes // a.fold, totals_of(a, a.totals, worker)
    for repeat in range(a.fold):
        sum1, sum2 = sums.sum1 + repeat * channels, sums.sum2 + repeat * channels
        for at in spans(0, channels, None):
            grad_sum, grad_dot = sum1[at], sum2[at]
            if a.totals:
                (grad_sums + strip.parameter)[at] += grad_sum
                (grad_dots + strip.parameter)[at] += (
                    grad_dot * terms.slope[at] + grad_sum * terms.intercept[at]
                )
            sum1[at], sum2[at] = grad_sum * weights[at], grad_dot * weights[at]


@inline
def write_gradient(
    a: Any, worker: int, strip: Strip, rows: range, terms: Terms, affine: Affine
) -> None:
    """Write dx, and add a row's g and g·x̂ to its parameters' gradients: each if it is asked for."""
    ahead, (grad_sums, grad_dots) = rows_ahead(a, strip), totals_of(a, a.totals, worker)
    for row in rows:
        start, stop = strip.start + row * a.inner, 0 if is_skipped(strip, row) else strip.lanes
        x, grad, dx = a.x + start, a.grad + start, a.out + start
        own = row_parameters(a, strip, row)
        if not a.per_channel:
            sums = dots = filled(a.x, 0.0)
        for at in fast_spans(0, stop, strip.lane_mask + row * strip.mask_step):
            entry = in_full(at)
            prefetch(x + ahead, at)
            prefetch(grad + ahead, at)
            prefetch(dx + ahead, at)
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
        pad_gradient(a, start + stop, start + strip.lanes)
        if not a.per_channel and a.totals:
            grad_sum, grad_dot = both_totals(sums, dots)
            grad_sums[strip.parameter + row] += grad_sum
            grad_dots[strip.parameter + row] += grad_dot


def backward(first_worker: int, last_worker: int, a: Any) -> None:
    for worker in range(first_worker, last_worker):
        of_statistics, terms, affine = terms_of(a, worker)
        for number in strided_tasks(a, worker):
            task, work = share_of(a, worker, number)
            if not work.stages:
                continue
            strip = strip_of(a, task)
            read_terms(a, task, of_statistics)
            if a.per_channel:
                spread_terms(a, task, of_statistics, terms, range(5))
                apply_parameters(a, strip, terms, affine)
            for part in work.own if work.stages & SUM else range(0):
                sums = sums_of(a, worker, task, part)
                sum_gradient(a, strip, rows_of(a, work, part), terms, affine, sums)
                if a.per_channel:
                    weigh_sums(a, worker, strip, terms, affine.weight, sums)
                    gather_sums(a, task, part, sums, 3)
            if work.stages & (MERGE | WRITE):
                find_backward_terms(a, task, work.parts * a.lines, of_statistics)
            if work.stages & WRITE:
                if a.per_channel:
                    spread_terms(a, task, of_statistics, terms, range(5, TERM_ROWS))
                for part in work.own:
                    write_gradient(a, worker, strip, rows_of(a, work, part), terms, affine)
        if a.packed:
            padding = padding_of(a, worker)
            pad_gradient(a, padding.start, padding.stop)
            pad_operand_grads(a, padding.start, padding.stop)
