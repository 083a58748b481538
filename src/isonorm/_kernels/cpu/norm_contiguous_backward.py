"""The backward of `norm_contiguous`, on the same lines and parts.

g is the gradient of u = x̂ · weight + bias, w is the weight, and d is defined in `coefficients`.
Names with "sum" in them add up g, and names with "dot" its product with d or x̂.
"""

from .arguments import SUM, WRITE, Arguments
from .coefficients import Coefficients, backward_coefficients, coefficients_in, saved_coefficients
from .compiler import inline
from .moments import moments_in
from .norm_contiguous import (
    COEFFICIENTS_SIZE,
    line_affine,
    line_of,
    next_line,
    parameters_of,
    part_of,
    row_affine,
    runs_of,
)
from .padding import padded_alike, valid_columns
from .parameters import carry, clear_totals, ends_block, first_parameter, needs_bias_grad, totals_of
from .pointwise import grad_for_dx, grad_for_sums, pad_operand_grads, pad_output, store_grad
from .simd.codegen import LANES
from .simd.moves import AHEAD
from .simd.pointers import clear, on_stack, only_if, prefetch, scalar_like, vector_like
from .simd.spans import fast_spans, where
from .simd.vectors import both_totals
from .tasks import BLOCK, PARTIALS_SIZE, Task, contiguous_task, parts_of, tasks_of


def backward(first_worker: int, last_worker: int, a: Arguments) -> None:
    """For each task: sum the gradient of its parts, merge the sums, and write dx."""
    stack = on_stack(a.partials, PARTIALS_SIZE)
    coeffs = coefficients_in(on_stack(a.coeffs, COEFFICIENTS_SIZE), LANES)
    clear(stack, 0, PARTIALS_SIZE)
    for worker in range(first_worker, last_worker):
        parts = parts_of(a, worker)
        clear_totals(a, worker)
        for number in tasks_of(a, worker):
            task = contiguous_task(a, worker, number, stack)
            saved_coefficients(a, task, coeffs)
            for part in parts if a.stages & SUM else range(0):
                for entry in range(task.size):
                    sum_gradient(a, worker, task, entry, part, coeffs)
            if a.stages != SUM:
                backward_coefficients(a, task, a.parts, coeffs)
            for part in parts if a.stages & WRITE else range(0):
                write_gradient(a, worker, task, part, coeffs)


@inline
def sum_gradient(
    a: Arguments, worker: int, task: Task, entry: int, part: int, coeffs: Coefficients
) -> None:
    """Σg·w and Σg·w·d of one statistic in one part. A channel norm also adds to its totals."""
    rescale, centre, statistic = coeffs.rescale[entry], coeffs.centre[entry], task.first + entry
    (lines, columns), (grad_sums, grad_dots) = part_of(a, part), totals_of(a, a.totals, worker)
    first_channel = statistic * a.group_size % a.channels if a.per_channel else 0
    sums = dots = other_dots = vector_like(a.x, 0.0)
    sum1, sum2, block_left = 0.0, 0.0, BLOCK
    stop, mask = valid_columns(a, line_of(a, statistic, lines.start), columns)
    for index in lines:
        line = line_of(a, statistic, index)
        x, grad, start = a.x + line * a.width, a.grad + line * a.width, columns.start
        if a.padded and a.per_channel and not a.adjacent_lines:
            stop, mask = valid_columns(a, line, columns)
        channel = first_channel if a.pooled else first_channel + index
        if not a.per_channel:
            channel = first_parameter(a, line)  # for a row norm, where its parameters start
        weights, biases = parameters_of(a, channel)
        if a.has_steps:
            slope, intercept = line_affine(a, coeffs, entry, channel)
            pad_operand_grads(a, line * a.width + stop, line * a.width + columns.stop)
        while True:
            end = min(start + block_left, stop)
            for at in fast_spans(start, end, mask):
                prefetch(a, x + AHEAD, at)
                prefetch(a, grad + AHEAD, at)
                g, deviation, block_left = grad[at], x[at] * rescale - centre, block_left - LANES
                if a.has_steps:
                    u = row_affine(a, weights, biases, at, deviation * slope + intercept)
                    g = grad_for_sums(a, line * a.width, at, u, AHEAD)
                if not a.per_channel and weights:
                    g *= weights[at]
                g = where(at, g, 0.0)
                sums += g
                dots, other_dots = other_dots, dots + g * where(at, deviation, 0.0)
            # A block ends with its line, unless the next line has the same channel.
            if block_left <= 0 or not a.pooled or index + 1 == lines.stop:
                grad_sum, grad_dot = both_totals(sums, dots + other_dots)
                sums = dots = other_dots = vector_like(a.x, 0.0)
                weight, block_left = 1.0, BLOCK
                if a.per_channel:
                    if a.weight:
                        weight = a.weight[channel]
                    if a.totals:  # `1.0 *` makes the products float64
                        grad_sums[channel] += grad_sum
                        grad_dots[channel] += (
                            1.0 * grad_dot * coeffs.slope[entry]
                            + 1.0 * grad_sum * coeffs.intercept[entry]
                        )
                sum1, sum2 = sum1 + weight * grad_sum, sum2 + weight * grad_dot
            if end == stop:
                break
            start = end
    partial = moments_in(task.partials, part, LANES)
    partial.sum1[entry], partial.sum2[entry] = sum1, sum2


@inline
def write_gradient(a: Arguments, worker: int, task: Task, part: int, coeffs: Coefficients) -> None:
    """Write dx if there is an `a.out`. A row norm also adds g and g·x̂ to its recent totals."""
    (lines, columns), (recent_sums, recent_dots) = part_of(a, part), totals_of(a, a.recent, worker)
    runs, first_channel, size = runs_of(a, task, lines)
    for run in runs:
        entry, member, channel, first = 0, 0, first_channel, line_of(a, task.first, run)
        last = first + size
        while first < last:
            alike, (stop, mask) = padded_alike(a, first, last), valid_columns(a, first, columns)
            first = alike.stop
            for line in alike:
                x, grad = a.x + line * a.width, a.grad + line * a.width
                rescale, centre = coeffs.rescale[entry], coeffs.centre[entry]
                rstd, grad_slope = coeffs.rstd[entry], coeffs.grad_slope[entry]
                grad_intercept = coeffs.grad_intercept[entry]
                slope, intercept = line_affine(a, coeffs, entry, channel)
                if a.per_channel:
                    weight = a.weight[channel] if a.weight else scalar_like(x, 1.0)
                else:
                    channel = first_parameter(a, line)
                    dots = only_if(bool(a.recent), recent_dots + channel)
                    sums = only_if(needs_bias_grad(a), recent_sums + channel)
                weights, biases = parameters_of(a, channel)
                for at in fast_spans(columns.start, stop, mask):
                    prefetch(a, x + a.ahead, at)
                    prefetch(a, grad + a.ahead, at)
                    g, deviation = grad[at], x[at] * rescale - centre
                    if a.has_steps:
                        u = row_affine(a, weights, biases, at, deviation * slope + intercept)
                        g = grad_for_dx(a, line * a.width, at, u, AHEAD)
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
                        store_grad(a, line * a.width, at, g * rstd)
                pad_output(a, line * a.width + stop, line * a.width + columns.stop)
                if not a.per_channel and a.recent and ends_block(a, line):
                    carry(a, worker, range(channel + columns.start, channel + columns.stop))
                entry, member, channel = next_line(a, entry, member, channel)
