"""Norms of contiguous lines: rows, and channels-first data. Vectors run along a line.

A statistic has one line, a group's lines in one sample, or a channel's lines in all samples. A part
is several whole lines, or a piece of a long one.
"""

from typing import Any

from isonorm._core.statistics import CENTRED

from .arguments import Arguments
from .compiler import inline
from .moments import ATTEMPTS, Moments, moments_in, recalibrate, reset
from .padding import padded_alike, valid_columns
from .pointwise import fetch_operands, load_input, output, pad_output, store_output
from .simd.lanes import Span, count_valid, fast_spans, where
from .simd.moves import AHEAD
from .simd.pointers import Pointer, filled, on_stack, only_if, rounded
from .simd.vectors import LANES, both_totals
from .tasks import (
    BLOCK,
    MERGE,
    PARTIALS_ROOM,
    SUM,
    WRITE,
    Task,
    columns_of,
    contiguous_task,
    first_parameter,
    parts_of,
    tasks_of,
)
from .terms import TERM_ROWS, Terms, find_forward_terms, terms_in

TERMS_ROOM = TERM_ROWS * LANES


@inline
def part_of(a: Arguments, part: int) -> tuple[range, range]:
    """Which of a statistic's lines a part has, and which columns of those."""
    if not a.per_channel:
        return range(1), columns_of(a, part)
    first = part // a.pieces * a.part_lines
    return range(first, min(first + a.part_lines, a.lines)), columns_of(a, part % a.pieces)


@inline
def line_of(a: Arguments, statistic: int, index: int) -> int:
    if not a.per_channel:
        return statistic
    return index * a.channels + statistic if a.pooled else statistic * a.lines + index


@inline
def affine_terms(a: Arguments, terms: Terms, entry: int, channel: int) -> tuple[Any, Any]:
    """A line's slope and intercept. A channel's have its weight and bias in them."""
    slope, intercept = terms.slope[entry], terms.intercept[entry]
    if a.per_channel and a.weight:
        slope, intercept = slope * a.weight[channel], intercept * a.weight[channel]
    if a.per_channel and a.bias:
        intercept += a.bias[channel]
    return slope, intercept


@inline
def parameters_of(a: Arguments, first: int) -> tuple[Pointer, Pointer]:
    """A row's weight and bias, which start at `first`. A channel's are in its `affine_terms`."""
    return only_if(bool(a.weight), a.weight + first), only_if(bool(a.bias), a.bias + first)


@inline
def by_columns(a: Arguments, weight: Pointer, bias: Pointer, at: Span, value: Any) -> Any:
    if not a.per_channel and weight:
        value *= weight[at]
    if not a.per_channel and bias:
        value += bias[at]
    return value


@inline
def sum_moments(
    a: Arguments, task: Task, entry: int, lines: range, columns: range, sums: Moments
) -> None:
    """Short lines share a block, whose sums stay in vectors until it is full."""
    rescale, shift = rounded(a.x, sums.rescale[entry]), rounded(a.x, sums.shift[entry])
    deviations = squares = others = filled(a.x, 0.0)
    size, sum1, sum2, room, index = 0, 0.0, 0.0, BLOCK, lines.start
    while index < lines.stop:
        line, count = line_of(a, task.first + entry, index), 1
        offset, (stop, holes) = line * a.width, valid_columns(a, line, columns)
        if a.per_channel and a.joined:
            count = lines.stop - index
        index += count
        if a.per_channel and stop == a.width and not holes:
            stop, count = stop * count, 1
        start = columns.start
        while count:
            end = min(start + room, stop)
            for at in fast_spans(start, end, holes):
                deviation = where(at, load_input(a, offset, at, AHEAD) * rescale - shift, 0.0)
                size, room = size + count_valid(at), room - LANES
                deviations += deviation
                squares, others = others, squares + deviation * deviation  # two chains overlap
            start = end
            if end == stop:
                offset, start, count = offset + a.width, columns.start, count - 1
            if room <= 0 or (index >= lines.stop and not count):
                more1, more2 = both_totals(deviations, squares + others)
                sum1, sum2, room = sum1 + more1, sum2 + more2, BLOCK
                deviations = squares = others = filled(a.x, 0.0)
    sums.size[entry], sums.sum2[entry] = size, sum2
    sums.sum1[entry] = sum1 if a.rule == CENTRED else 0.0


@inline
def runs_of(a: Arguments, task: Task, lines: range) -> tuple[range, int, int]:
    """A task's part as runs of neighbouring lines: the runs, their first channel and their size.

    They are taken in the order of memory. The statistic changes after every `group_size` lines.
    """
    if not a.per_channel:
        return range(1), 0, task.size
    if a.pooled:
        return lines, task.first, task.size
    channel = (task.first * a.lines + lines.start) % a.channels
    return range(lines.start, lines.start + 1), channel, task.size * (lines.stop - lines.start)


@inline
def next_line(a: Arguments, entry: int, member: int, channel: int) -> tuple[int, int, int]:
    """The next line's statistic in the task, its place in that group, and its channel."""
    if not a.per_channel:
        return entry + 1, 0, 0
    channel = channel + 1 if channel + 1 < a.channels else 0
    return (entry, member + 1, channel) if member + 1 < a.group_size else (entry + 1, 0, channel)


@inline
def write_output(a: Arguments, task: Task, part: int, terms: Terms) -> None:
    lines, columns = part_of(a, part)
    runs, first_channel, size = runs_of(a, task, lines)
    for run in runs:
        entry, member, channel, first = 0, 0, first_channel, line_of(a, task.first, run)
        last = first + size
        while first < last:
            alike, (stop, holes) = padded_alike(a, first, last), valid_columns(a, first, columns)
            first = alike.stop
            for line in alike:
                offset, rescale, centre = line * a.width, terms.rescale[entry], terms.centre[entry]
                slope, intercept = affine_terms(a, terms, entry, channel)
                weights, biases = parameters_of(a, 0 if a.per_channel else first_parameter(a, line))
                for at in fast_spans(columns.start, stop, holes):
                    x = load_input(a, offset, at, a.ahead)
                    y = by_columns(
                        a, weights, biases, at, (x * rescale - centre) * slope + intercept
                    )
                    if a.stepped:
                        fetch_operands(a, offset + AHEAD, at)
                        y = output(a, offset, at, y)
                    store_output(a, offset, at, y, x)
                pad_output(a, offset + stop, offset + columns.stop)
                entry, member, channel = next_line(a, entry, member, channel)


def forward(first_worker: int, last_worker: int, a: Arguments) -> None:
    room, terms = on_stack(None, PARTIALS_ROOM), terms_in(on_stack(a.terms, TERMS_ROOM), LANES)
    for worker in range(first_worker, last_worker):
        parts = parts_of(a, worker)
        for number in tasks_of(a, worker):
            task = contiguous_task(a, worker, number, room)
            for part in parts if a.stages & SUM else range(0):
                (lines, columns), sums = part_of(a, part), moments_in(task.partials, part, LANES)
                reset(sums, LANES)
                for attempt in range(1, ATTEMPTS + 1):
                    for entry in range(task.size):
                        sum_moments(a, task, entry, lines, columns, sums)
                    if attempt == ATTEMPTS or not recalibrate(a, sums, LANES):
                        break
            if a.stages & (MERGE | WRITE):
                find_forward_terms(a, task, a.parts, terms)
            for part in parts if a.stages & WRITE else range(0):
                write_output(a, task, part, terms)
