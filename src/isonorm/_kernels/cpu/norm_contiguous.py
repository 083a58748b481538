"""Norms of contiguous lines: rows, and channels-first data. Vectors run along a line.

A statistic covers one line in a row norm, a group's lines in one sample in a group or instance
norm, and a channel's line in every sample in a batch norm, which is `a.pooled`. A part is several
whole lines of each statistic of a task, or a slice of one long line.
"""

from isonorm._core.statistics import CENTRED

from .arguments import COMBINE, SUM, WRITE, Arguments
from .coefficients import COEFFICIENT_ROWS, Coefficients, coefficients_in, forward_coefficients
from .compiler import inline
from .moments import ATTEMPTS, Moments, moments_in, recalibrate, reset
from .padding import padded_alike, valid_columns
from .parameters import first_parameter
from .pointwise import apply_steps, load_input, pad_output, prefetch_operands, store_output
from .simd.codegen import LANES
from .simd.moves import AHEAD, Span
from .simd.pointers import Pointer, on_stack, only_if, scalar_like, vector_like
from .simd.spans import count_valid, fast_spans, where
from .simd.vectors import Vector, both_totals
from .tasks import BLOCK, PARTIALS_SIZE, Task, columns_of, contiguous_task, parts_of, tasks_of

COEFFICIENTS_SIZE = COEFFICIENT_ROWS * LANES  # a task has at most one vector of statistics


def forward(first_worker: int, last_worker: int, a: Arguments) -> None:
    """For each task: sum its parts, turn the sums into coefficients, and write its parts."""
    stack = on_stack(a.partials, PARTIALS_SIZE)
    coeffs = coefficients_in(on_stack(a.coeffs, COEFFICIENTS_SIZE), LANES)
    for worker in range(first_worker, last_worker):
        parts = parts_of(a, worker)
        for number in tasks_of(a, worker):
            task = contiguous_task(a, worker, number, stack)
            for part in parts if a.stages & SUM else range(0):
                (lines, columns), sums = part_of(a, part), moments_in(task.partials, part, LANES)
                reset(sums, LANES)
                for attempt in range(1, ATTEMPTS + 1):
                    for entry in range(task.size):
                        sum_moments(a, task, entry, lines, columns, sums)
                    if attempt == ATTEMPTS or not recalibrate(a, sums, LANES):
                        break
            if a.stages & (COMBINE | WRITE):
                forward_coefficients(a, task, a.parts, coeffs)
            for part in parts if a.stages & WRITE else range(0):
                write_output(a, task, part, coeffs)


@inline
def sum_moments(
    a: Arguments, task: Task, entry: int, lines: range, columns: range, sums: Moments[Pointer]
) -> None:
    """Find the count, Σd and Σd² of one statistic in one part.

    The sums stay in vectors until a block is full, so several short lines can share a block.
    """
    rescale, shift = scalar_like(a.x, sums.rescale[entry]), scalar_like(a.x, sums.shift[entry])
    deviations = squares = other_squares = vector_like(a.x, 0.0)
    size, sum1, sum2, block_left, index = 0, 0.0, 0.0, BLOCK, lines.start
    while index < lines.stop:
        # Take `count` lines that have the same padding. Unpadded, they are one long line.
        line, count = line_of(a, task.first + entry, index), 1
        offset, (stop, mask) = line * a.width, valid_columns(a, line, columns)
        if a.per_channel and a.adjacent_lines:
            count = lines.stop - index
        index += count
        if a.per_channel and stop == a.width and not mask:
            stop, count = stop * count, 1
        start = columns.start
        while count:
            end = min(start + block_left, stop)
            for at in fast_spans(start, end, mask):
                deviation = where(at, load_input(a, offset, at, AHEAD) * rescale - shift, 0.0)
                size, block_left = size + count_valid(at), block_left - LANES
                deviations += deviation
                # Two sums take turns, so that an addition need not wait for the one before it.
                squares, other_squares = other_squares, squares + deviation * deviation
            start = end
            if end == stop:
                offset, start, count = offset + a.width, columns.start, count - 1
            if block_left <= 0 or (index >= lines.stop and not count):
                block_sum1, block_sum2 = both_totals(deviations, squares + other_squares)
                sum1, sum2, block_left = sum1 + block_sum1, sum2 + block_sum2, BLOCK
                deviations = squares = other_squares = vector_like(a.x, 0.0)
    sums.size[entry], sums.sum2[entry] = size, sum2
    sums.sum1[entry] = sum1 if a.rule == CENTRED else 0.0


@inline
def write_output(a: Arguments, task: Task, part: int, coeffs: Coefficients) -> None:
    """Write a part of every statistic of a task, line by line in the order of storage."""
    lines, columns = part_of(a, part)
    runs, first_channel, size = runs_of(a, task, lines)
    for run in runs:
        entry, member, channel, first = 0, 0, first_channel, line_of(a, task.first, run)
        last = first + size
        while first < last:
            alike, (stop, mask) = padded_alike(a, first, last), valid_columns(a, first, columns)
            first = alike.stop
            for line in alike:
                offset = line * a.width
                rescale, centre = coeffs.rescale[entry], coeffs.centre[entry]
                slope, intercept = line_affine(a, coeffs, entry, channel)
                weights, biases = parameters_of(a, 0 if a.per_channel else first_parameter(a, line))
                for at in fast_spans(columns.start, stop, mask):
                    x = load_input(a, offset, at, a.ahead)
                    y = (x * rescale - centre) * slope + intercept
                    y = row_affine(a, weights, biases, at, y)
                    if a.has_steps:
                        prefetch_operands(a, offset + AHEAD, at)
                        y = apply_steps(a, offset, at, y)
                    store_output(a, offset, at, y, x)
                pad_output(a, offset + stop, offset + columns.stop)
                entry, member, channel = next_line(a, entry, member, channel)


@inline
def part_of(a: Arguments, part: int) -> tuple[range, range]:
    """Which of a statistic's lines a part has, and which columns of those."""
    if not a.per_channel:
        return range(1), columns_of(a, part)
    first = part // a.parts_per_line * a.part_lines
    return range(first, min(first + a.part_lines, a.statistic_lines)), columns_of(
        a, part % a.parts_per_line
    )


@inline
def line_of(a: Arguments, statistic: int, index: int) -> int:
    """Where a statistic's n-th line is among all lines of the input."""
    if not a.per_channel:
        return statistic
    return index * a.channels + statistic if a.pooled else statistic * a.statistic_lines + index


@inline
def runs_of(a: Arguments, task: Task, lines: range) -> tuple[range, int, int]:
    """A task's part as *runs* of lines that lie end to end. Only a batch norm has several.

    Returns the index for `line_of` of each run's first line, that line's channel, and the number of
    lines in a run. Along a run, the statistic changes after every `group_size` lines.
    """
    if not a.per_channel:
        return range(1), 0, task.size
    if a.pooled:
        return lines, task.first, task.size
    channel = (task.first * a.statistic_lines + lines.start) % a.channels
    return range(lines.start, lines.start + 1), channel, task.size * (lines.stop - lines.start)


@inline
def next_line(a: Arguments, entry: int, member: int, channel: int) -> tuple[int, int, int]:
    """The entry of a run's next line, its index within its group, and its channel."""
    if not a.per_channel:
        return entry + 1, 0, 0
    channel = channel + 1 if channel + 1 < a.channels else 0
    return (entry, member + 1, channel) if member + 1 < a.group_size else (entry + 1, 0, channel)


@inline
def line_affine(
    a: Arguments, coeffs: Coefficients, entry: int, channel: int
) -> tuple[float, float]:
    """A line's slope and intercept. In a channel norm they include its weight and bias."""
    slope, intercept = coeffs.slope[entry], coeffs.intercept[entry]
    if a.per_channel and a.weight:
        slope, intercept = slope * a.weight[channel], intercept * a.weight[channel]
    if a.per_channel and a.bias:
        intercept += a.bias[channel]
    return slope, intercept


@inline
def parameters_of(a: Arguments, first: int) -> tuple[Pointer, Pointer]:
    """A row norm's weight and bias from index `first` on. Either may be null."""
    return only_if(bool(a.weight), a.weight + first), only_if(bool(a.bias), a.bias + first)


@inline
def row_affine(a: Arguments, weight: Pointer, bias: Pointer, at: Span, value: Vector) -> Vector:
    """Apply a row norm's weight and bias. A channel norm's are in `line_affine`."""
    if not a.per_channel and weight:
        value *= weight[at]
    if not a.per_channel and bias:
        value += bias[at]
    return value
