"""The backward of `norm_contiguous`, on the same lines and parts."""

from .arguments import Arguments
from .compiler import inline
from .moments import moments_in
from .norm_contiguous import (
    TERMS_ROOM,
    affine_terms,
    by_columns,
    line_of,
    next_line,
    parameters_of,
    part_of,
    runs_of,
)
from .padding import padded_alike, valid_columns
from .parameter_grads import carry, clear_totals, is_due, sums_bias, totals_of
from .pointwise import (
    first_gradient,
    pad_operand_grads,
    pad_output,
    second_gradient,
    store_gradient,
)
from .simd.lanes import fast_spans, where
from .simd.moves import AHEAD
from .simd.pointers import clear, filled, on_stack, only_if, prefetch, rounded
from .simd.vectors import LANES, both_totals
from .tasks import (
    BLOCK,
    PARTIALS_ROOM,
    SUM,
    WRITE,
    Task,
    contiguous_task,
    first_parameter,
    parts_of,
    tasks_of,
)
from .terms import Terms, find_backward_terms, read_terms, terms_in


@inline
def sum_gradient(
    a: Arguments, worker: int, task: Task, entry: int, part: int, terms: Terms
) -> None:
    """Σg·w and Σg·w·d. A channel's sums also go to the gradients of its parameters."""
    rescale, centre, statistic = terms.rescale[entry], terms.centre[entry], task.first + entry
    (lines, columns), (grad_sums, grad_dots) = part_of(a, part), totals_of(a, a.totals, worker)
    first_channel = statistic * a.group_size % a.channels if a.per_channel else 0
    sums = dots = others = filled(a.x, 0.0)
    sum1, sum2, room = 0.0, 0.0, BLOCK
    stop, holes = valid_columns(a, line_of(a, statistic, lines.start), columns)
    for index in lines:
        line = line_of(a, statistic, index)
        x, grad, start = a.x + line * a.width, a.grad + line * a.width, columns.start
        if a.padded and a.per_channel and not a.joined:
            stop, holes = valid_columns(a, line, columns)
        channel = first_channel if a.pooled else first_channel + index
        if not a.per_channel:
            channel = first_parameter(a, line)
        weights, biases = parameters_of(a, channel)
        if a.stepped:
            slope, intercept = affine_terms(a, terms, entry, channel)
            pad_operand_grads(a, line * a.width + stop, line * a.width + columns.stop)
        while True:
            end = min(start + room, stop)
            for at in fast_spans(start, end, holes):
                prefetch(a, x + AHEAD, at)
                prefetch(a, grad + AHEAD, at)
                g, deviation, room = grad[at], x[at] * rescale - centre, room - LANES
                if a.stepped:
                    u = by_columns(a, weights, biases, at, deviation * slope + intercept)
                    g = first_gradient(a, line * a.width, at, u, AHEAD)
                if not a.per_channel and weights:
                    g *= weights[at]
                g = where(at, g, 0.0)
                sums += g
                dots, others = others, dots + g * where(at, deviation, 0.0)
            if room <= 0 or not a.pooled or index + 1 == lines.stop:
                grad_sum, grad_dot = both_totals(sums, dots + others)
                sums = dots = others = filled(a.x, 0.0)
                weight, room = 1.0, BLOCK
                if a.per_channel:
                    if a.weight:
                        weight = a.weight[channel]
                    if a.totals:
                        grad_sums[channel] += grad_sum
                        grad_dots[channel] += (
                            1.0 * grad_dot * terms.slope[entry]
                            + 1.0 * grad_sum * terms.intercept[entry]
                        )
                sum1, sum2 = sum1 + weight * grad_sum, sum2 + weight * grad_dot
            if end == stop:
                break
            start = end
    partial = moments_in(task.partials, part, LANES)
    partial.sum1[entry], partial.sum2[entry] = sum1, sum2


@inline
def write_gradient(a: Arguments, worker: int, task: Task, part: int, terms: Terms) -> None:
    """Write dx, and add a row's g and g·x̂ to its parameters' gradients: each if it is asked for."""
    (lines, columns), recent = part_of(a, part), totals_of(a, a.recent, worker)
    runs, first_channel, size = runs_of(a, task, lines)
    for run in runs:
        entry, member, channel, first = 0, 0, first_channel, line_of(a, task.first, run)
        last = first + size
        while first < last:
            alike, (stop, holes) = padded_alike(a, first, last), valid_columns(a, first, columns)
            first = alike.stop
            for line in alike:
                x, grad = a.x + line * a.width, a.grad + line * a.width
                rescale, centre, rstd = terms.rescale[entry], terms.centre[entry], terms.rstd[entry]
                grad_slope, grad_intercept = terms.grad_slope[entry], terms.grad_intercept[entry]
                slope, intercept = affine_terms(a, terms, entry, channel)
                if a.per_channel:
                    weight = a.weight[channel] if a.weight else rounded(x, 1.0)
                else:
                    channel = first_parameter(a, line)
                    dots = only_if(bool(a.recent), recent[1] + channel)
                    sums = only_if(sums_bias(a), recent[0] + channel)
                weights, biases = parameters_of(a, channel)
                for at in fast_spans(columns.start, stop, holes):
                    prefetch(a, x + a.ahead, at)
                    prefetch(a, grad + a.ahead, at)
                    g, deviation = grad[at], x[at] * rescale - centre
                    if a.stepped:
                        u = by_columns(a, weights, biases, at, deviation * slope + intercept)
                        g = second_gradient(a, line * a.width, at, u, AHEAD)
                    if a.per_channel:
                        g *= weight
                    else:
                        if dots:
                            dots[at] += where(at, g * (deviation * slope + intercept), 0.0)
                            if sums:
                                sums[at] += where(at, g, 0.0)
                        if weights:
                            g *= weights[at]
                    if not (a.per_channel and a.frozen):
                        g -= deviation * grad_slope + grad_intercept
                    if a.per_channel or a.out:
                        store_gradient(a, line * a.width, at, g * rstd)
                pad_output(a, line * a.width + stop, line * a.width + columns.stop)
                if not a.per_channel and a.recent and is_due(a, line):
                    carry(a, worker, range(channel + columns.start, channel + columns.stop))
                entry, member, channel = next_line(a, entry, member, channel)


def backward(first_worker: int, last_worker: int, a: Arguments) -> None:
    room, terms = on_stack(None, PARTIALS_ROOM), terms_in(on_stack(a.terms, TERMS_ROOM), LANES)
    clear(room, 0, PARTIALS_ROOM)
    for worker in range(first_worker, last_worker):
        parts = parts_of(a, worker)
        clear_totals(a, worker)
        for number in tasks_of(a, worker):
            task = contiguous_task(a, worker, number, room)
            read_terms(a, task, terms)
            for part in parts if a.stages & SUM else range(0):
                for entry in range(task.size):
                    sum_gradient(a, worker, task, entry, part, terms)
            if a.stages != SUM:
                find_backward_terms(a, task, a.parts, terms)
            for part in parts if a.stages & WRITE else range(0):
                write_gradient(a, worker, task, part, terms)
