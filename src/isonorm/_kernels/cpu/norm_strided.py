"""Norms of lines that lie side by side: channels-last data, and rows such as NCHW's channels.

A task is a strip, and a part is some of its rows. Where several lines share a statistic, each
counts as a further part of it. Where few channels would leave lanes empty, the plan has folded
`fold` rows into one, whose lanes go through the channels that many times.
"""

import math
from typing import Any, NamedTuple

from isonorm._core.statistics import CENTRED

from .compiler import helper, inline
from .moments import ATTEMPTS, Moments, moments_in, recalibrate, reset
from .padding import pad
from .pointwise import (
    add_residual,
    fetch_operands,
    output,
)
from .shares import padding_of, rows_of, share_of, strided_tasks
from .simd.functions import at_least, choose, magnitude
from .simd.lanes import fast_spans, in_full, masked, spans, where, whole_spans
from .simd.pointers import Pointer, filled, move, prefetch, rounded
from .strips import Strip, is_skipped, next_block, rows_ahead, strip_of
from .tasks import (
    ADD,
    MERGE,
    PARTIAL_ROWS,
    SUM,
    WRITE,
    Task,
    in_vectors,
)
from .terms import TERM_ROWS, Terms, find_forward_terms, terms_in

_GUESSES = 20


class Affine(NamedTuple):
    """Each channel's weight, and its slope and intercept with the weight and bias in them."""

    weight: Pointer
    slope: Pointer
    intercept: Pointer


LINE_ROWS = TERM_ROWS + len(Affine._fields)


@inline
def terms_of(a: Any, worker: int) -> tuple[Terms, Terms, Affine]:
    """A worker's room for the terms of each statistic, and for those of each line."""
    pitch = a.line_pitch
    own = a.terms + worker * (TERM_ROWS * a.pitch + LINE_ROWS * pitch)
    of_lines = own + TERM_ROWS * a.pitch
    of_statistics, rest = (
        terms_in(own if a.lines > 1 else of_lines, a.pitch),
        of_lines + TERM_ROWS * pitch,
    )
    return of_statistics, terms_in(of_lines, pitch), Affine(rest, rest + pitch, rest + 2 * pitch)


@inline
def sums_of(a: Any, worker: int, task: Task, part: int) -> Moments:
    """Where the sums of each line go."""
    if a.per_channel and a.lines > 1:
        return moments_in(a.line_sums, worker, a.line_pitch)
    return moments_in(task.partials, part, a.pitch)


@inline
def first_lane(a: Any, task: Task, member: int) -> int:
    """The lane of line `member` of the first statistic. The others follow, a group apart."""
    return member // a.group_size * task.size * a.group_size + member % a.group_size


@helper
def gather_sums(a: Any, task: Task, part: int, sums: Moments, first_row: int) -> None:
    """Sort the sums of lines into partials of their statistics."""
    for member in range(a.lines if a.lines > 1 else 0):
        to = moments_in(task.partials, part * a.lines + member, a.pitch).size
        source = sums.size + first_lane(a, task, member)
        for row in range(first_row, PARTIAL_ROWS):
            move(to + row * a.pitch, 1, source + row * a.line_pitch, a.group_size, task.size)


@helper
def spread_terms(a: Any, task: Task, source: Terms, to: Terms, rows: range) -> None:
    """Give each line the terms of its statistic."""
    for member in range(a.lines if a.lines > 1 else 0):
        lanes = to.rescale + first_lane(a, task, member)
        for row in rows:
            move(
                lanes + row * a.line_pitch,
                a.group_size,
                source.rescale + row * a.pitch,
                1,
                task.size,
            )


@helper
def guess_shifts(a: Any, strip: Strip, rows: range, sums: Moments) -> None:
    """The means of a few rows. Among many channels, some mean is nearly always far from 0."""
    for column in spans(0, strip.lanes, strip.lane_mask):
        count = total = none = filled(a.x, 0.0)
        row, step = rows.start, (rows.stop - rows.start) // _GUESSES | 1
        while row < rows.stop:
            if not is_skipped(strip, row):
                at = masked(column, row * strip.mask_step)
                count += where(at, none + 1.0, 0.0)
                total += where(at, (a.x + (strip.start + row * a.inner))[at], 0.0)
            row += step
        sums.shift[in_full(column)] = choose(
            magnitude(total) < math.inf, total / at_least(count, 1.0), 0.0
        )


@inline
def sum_moments(a: Any, strip: Strip, rows: range, sums: Moments) -> None:
    for at in whole_spans(0, in_vectors(strip.lanes)):
        sums.size[at] = 0.0 if a.padded else rows.stop - rows.start
        sums.sum1[at] = sums.sum2[at] = 0.0
    block = next_block(a, strip, rows.start, rows.stop)
    while block.start < block.stop:
        ahead = (block.stop - block.start) * a.inner
        for column in fast_spans(0, strip.lanes, strip.lane_mask):
            entry, none = in_full(column), filled(a.x, 0.0)
            rescale, shift = filled(a.x, sums.rescale[entry]), filled(a.x, sums.shift[entry])
            count, deviations, squares, others = none + (block.stop - block.start), none, none, none
            for row in block:
                at, x = masked(column, row * strip.mask_step), a.x + (strip.start + row * a.inner)
                prefetch(x + ahead, at)
                deviation = where(at, x[at] * rescale - shift, 0.0)
                if a.padded:
                    count -= where(at, none, 1.0)
                deviations += deviation
                squares, others = others, squares + deviation * deviation
            if a.padded:
                sums.size[entry] += count
            sums.sum2[entry] += squares + others
            if a.per_channel or a.rule == CENTRED:
                sums.sum1[entry] += deviations
        block = next_block(a, strip, block.stop, rows.stop)


@helper
def apply_parameters(a: Any, strip: Strip, terms: Terms, affine: Affine) -> None:
    channels = strip.lanes // a.fold
    for repeat in range(a.fold):
        first = repeat * channels
        for at in spans(0, channels, None):
            weight = (a.weight + strip.parameter)[at] if a.weight else filled(a.x, 1.0)
            bias = (a.bias + strip.parameter)[at] if a.bias else filled(a.x, 0.0)
            (affine.weight + first)[at] = weight
            (affine.slope + first)[at] = (terms.slope + first)[at] * weight
            (affine.intercept + first)[at] = (terms.intercept + first)[at] * weight + bias


@inline
def row_parameters(a: Any, strip: Strip, row: int) -> tuple[Any, Any]:
    """A row norm's weight and bias."""
    weight, bias = rounded(a.x, 1.0), rounded(a.x, 0.0)
    if not a.per_channel and a.weight:
        weight = a.weight[strip.parameter + row]
    if not a.per_channel and a.bias:
        bias = a.bias[strip.parameter + row]
    return weight, bias


@inline
def affine_of(a: Any, terms: Terms, affine: Affine, at: Any, deviation: Any, own: Any) -> Any:
    """x̂ · weight + bias, where `own` are the row's parameters."""
    entry = in_full(at)
    if a.per_channel:
        return deviation * affine.slope[entry] + affine.intercept[entry]
    return (deviation * terms.slope[entry] + terms.intercept[entry]) * own[0] + own[1]


@inline
def add_residuals(a: Any, strip: Strip, rows: range) -> None:
    for row in rows:
        stop, mask = (
            0 if is_skipped(strip, row) else strip.lanes,
            strip.lane_mask + row * strip.mask_step,
        )
        add_residual(a, strip.start + row * a.inner, range(strip.lanes), stop, mask)


@inline
def write_output(a: Any, strip: Strip, rows: range, terms: Terms, affine: Affine) -> None:
    ahead = rows_ahead(a, strip)
    for row in rows:
        start, stop = strip.start + row * a.inner, 0 if is_skipped(strip, row) else strip.lanes
        x, y, own = a.x + start, a.out + start, row_parameters(a, strip, row)
        for at in fast_spans(0, stop, strip.lane_mask + row * strip.mask_step):
            entry = in_full(at)
            prefetch(x + ahead, at)
            prefetch(y + ahead, at)
            deviation = x[at] * terms.rescale[entry] - terms.centre[entry]
            value = affine_of(a, terms, affine, at, deviation, own)
            if a.stepped:
                fetch_operands(a, start + ahead, at)
                value = output(a, start, at, value)
            y[at] = where(at, value, 0.0)
        pad(a, y, stop, strip.lanes, 0.0)


def forward(first_worker: int, last_worker: int, a: Any) -> None:
    for worker in range(first_worker, last_worker):
        of_statistics, terms, affine = terms_of(a, worker)
        for number in strided_tasks(a, worker):
            task, work = share_of(a, worker, number)
            if not work.stages:
                continue
            strip = strip_of(a, task)
            if a.adds:
                for part in work.own if work.stages & ADD else range(0):
                    add_residuals(a, strip, rows_of(a, work, part))
            for part in work.own if work.stages & SUM else range(0):
                sums = sums_of(a, worker, task, part)
                reset(sums, strip.lanes)
                if a.per_channel:
                    guess_shifts(a, strip, rows_of(a, work, part), sums)
                for attempt in range(1, ATTEMPTS + 1):
                    sum_moments(a, strip, rows_of(a, work, part), sums)
                    if attempt == ATTEMPTS or not recalibrate(a, sums, strip.lanes):
                        break
                if a.per_channel:
                    gather_sums(a, task, part, sums, 0)
            if work.stages & (MERGE | WRITE):
                find_forward_terms(a, task, work.parts * a.lines, of_statistics)
            if work.stages & WRITE:
                if a.per_channel:
                    spread_terms(a, task, of_statistics, terms, range(4))
                    apply_parameters(a, strip, terms, affine)
                for part in work.own:
                    write_output(a, strip, rows_of(a, work, part), terms, affine)
        if a.packed and a.out:
            padding = padding_of(a, worker)
            pad(a, a.out, padding.start, padding.stop, 0.0)
            if a.adds:
                pad(a, a.x, padding.start, padding.stop, 0.0)
