"""Norms of lines that lie side by side: channels-last data, and rows such as NCHW's channels.

A task is a strip, and a part is some of its rows. Each lane is summed on its own, about the shift
of its statistic.
"""

import math
from typing import Any

from isonorm._core.statistics import CENTRED

from .arguments import Arguments
from .compiler import inline
from .lane_tables import (
    Affine,
    LaneTables,
    apply_parameters,
    blank_sums,
    carry,
    counts_lanes,
    gather,
    spread,
    tables_of,
)
from .moments import ATTEMPTS, Moments, moments_in, recalibrate, reset
from .pointwise import fetch_operands, load_input, output, pad_output, store_output
from .shares import padding_of, rows_of, share_of, strided_tasks
from .simd.functions import at_least, choose, magnitude
from .simd.lanes import Span, fast_spans, in_full, masked, where, whole_spans
from .simd.pointers import Pointer, filled, rounded
from .strips import CARRIED_BLOCKS, Strip, is_skipped, next_block, rows_ahead, strip_of
from .tasks import MERGE, SUM, WRITE, in_vectors
from .terms import Terms, find_forward_terms

# Among many channels, some mean is nearly always far from 0. So the first shift is the mean of this
# many rows, or of fewer if a statistic has several lanes.
_GUESSES, _FEWEST_GUESSES = 20, 6


@inline
def sum_lanes(
    a: Arguments, strip: Strip, rows: range, step: int, lanes: LaneTables, sums: Pointer
) -> int:
    """The count, Σd and Σd² of every `step`-th row. Returns how many rows those were."""
    counts, sum1, sum2 = lanes.recent, lanes.recent + a.line_pitch, lanes.recent + 2 * a.line_pitch
    block, blocks, seen = next_block(a, strip, rows.start, rows.stop), 0, 0
    while block.start < block.stop:
        size = (block.stop - block.start + step - 1) // step
        first, ahead = strip.start + block.start * a.inner, size * a.inner
        for column in fast_spans(0, strip.lanes, strip.lane_mask):
            entry, none, start = in_full(column), filled(a.x, 0.0), first
            rescale, shift = lanes.terms.rescale[entry], lanes.terms.centre[entry]
            count, deviations, squares, others = none + size, none, none, none
            for index in range(size):
                at = masked(column, (block.start + index * step) * strip.mask_step)
                deviation = where(at, load_input(a, start, at, ahead) * rescale - shift, 0.0)
                start += step * a.inner
                if a.padded:
                    count -= where(at, none, 1.0)
                deviations += deviation
                squares, others = others, squares + deviation * deviation
            if a.padded and strip.lane_mask:
                counts[entry] += count
            if a.per_channel or a.rule == CENTRED:
                sum1[entry] += deviations
            sum2[entry] += squares + others
        block = next_block(
            a, strip, block.start + size * step if step > 1 else block.stop, rows.stop
        )
        blocks, seen = blocks + 1, seen + size
        if blocks % CARRIED_BLOCKS == 0 or block.start >= block.stop:
            carry(a, strip, lanes.recent, sums)
    return seen


@inline
def sum_moments(a: Arguments, strip: Strip, rows: range, lanes: LaneTables, sums: Moments) -> None:
    size, guesses = strip.lanes // a.lines, max(_GUESSES // a.group_size, _FEWEST_GUESSES)
    reset(sums, size)
    for attempt in range(0 if a.per_channel else 1, ATTEMPTS + 1):
        spread(a, size, sums.rescale, lanes.terms.rescale, 2)
        step = 1 if attempt else (rows.stop - rows.start) // guesses | 1
        of_lanes = blank_sums(a, strip, lanes, sums.size)
        seen = sum_lanes(a, strip, rows, step, lanes, of_lanes)
        if a.per_channel:
            gather(a, size, of_lanes, sums.size)
        for at in whole_spans(0, in_vectors(size)):
            if not counts_lanes(a):
                sums.size[at] = seen * a.lines
            if not attempt:
                mean = filled(a.x, sums.sum1[at] / at_least(sums.size[at], 1.0))
                sums.shift[at] = choose(magnitude(mean) < math.inf, mean, 0.0)
        if attempt == ATTEMPTS or (attempt and not recalibrate(a, sums, size)):
            break


@inline
def row_parameters(a: Arguments, strip: Strip, row: int) -> tuple[Any, Any]:
    """A row norm's weight and bias."""
    weight, bias = rounded(a.x, 1.0), rounded(a.x, 0.0)
    if not a.per_channel and a.weight:
        weight = a.weight[strip.parameter + row]
    if not a.per_channel and a.bias:
        bias = a.bias[strip.parameter + row]
    return weight, bias


@inline
def affine_of(
    a: Arguments, terms: Terms, affine: Affine, at: Span, deviation: Any, own: Any
) -> Any:
    """x̂ · weight + bias, where `own` are the row's parameters."""
    entry = in_full(at)
    if a.per_channel:
        return deviation * affine.slope[entry] + affine.intercept[entry]
    return (deviation * terms.slope[entry] + terms.intercept[entry]) * own[0] + own[1]


@inline
def write_output(a: Arguments, strip: Strip, rows: range, terms: Terms, affine: Affine) -> None:
    ahead = rows_ahead(a, strip)
    for row in rows:
        start, stop = strip.start + row * a.inner, 0 if is_skipped(strip, row) else strip.lanes
        own = row_parameters(a, strip, row)
        for at in fast_spans(0, stop, strip.lane_mask + row * strip.mask_step):
            entry, x = in_full(at), load_input(a, start, at, ahead)
            deviation = x * terms.rescale[entry] - terms.centre[entry]
            y = affine_of(a, terms, affine, at, deviation, own)
            if a.stepped:
                fetch_operands(a, start + ahead, at)
                y = output(a, start, at, y)
            store_output(a, start, at, y, x)
        pad_output(a, start + stop, start + strip.lanes)


def forward(first_worker: int, last_worker: int, a: Arguments) -> None:
    for worker in range(first_worker, last_worker):
        of_statistics, lanes = tables_of(a, worker)
        for number in strided_tasks(a, worker):
            task, work = share_of(a, worker, number)
            if not work.stages:
                continue
            strip = strip_of(a, task)
            for part in work.own if work.stages & SUM else range(0):
                sums = moments_in(task.partials, part, a.pitch)
                sum_moments(a, strip, rows_of(a, work, part), lanes, sums)
            if work.stages & (MERGE | WRITE):
                find_forward_terms(a, task, work.parts, of_statistics)
            if work.stages & WRITE:
                if a.per_channel:
                    spread(
                        a, task.size, of_statistics.rescale, lanes.terms.rescale, 4 * (a.lines > 1)
                    )
                    apply_parameters(a, strip, lanes.terms, lanes.affine)
                for part in work.own:
                    write_output(a, strip, rows_of(a, work, part), lanes.terms, lanes.affine)
        if a.packed:
            padding = padding_of(a, worker)
            pad_output(a, padding.start, padding.stop)
