"""Kernels for statistics that lie side by side, such as those over the channels of NCHW.

A strip is summed a few rows at a time, a column of vectors after another, so that a column's sums
stay in registers. It is written a row at a time, so that a parameter's gradient does.
"""

from typing import Any

from isonorm._core.statistics import LAYER

from ..compiler import inline
from ..launch import APPLY, COLLECT, share
from ..rows import STRIP
from ..simd import (
    LANES,
    Pointer,
    both_totals,
    filled,
    in_full,
    masked,
    on_stack,
    prefetch,
    spans,
    where,
)
from ..strips import ROWS_AT_ONCE, TURNING_ROOM, Strip, ahead_of, close_strip, open_strip
from ..totals import collect, totals_of
from .statistics import ATTEMPTS, SUMS, TERMS, Table, finalize, forget, recalibrate, reset, table_in

_STEP = STRIP + LANES  # not a power of two, or the table's arrays would evict each other
_SUMS_ROOM, _TERMS_ROOM = SUMS * _STEP, TERMS * _STEP


@inline
def sum_strip(a: Any, table: Table, strip: Strip, with_grad: bool) -> None:
    forget(table, strip.lanes)
    for block in range(0, a.width, ROWS_AT_ONCE):
        ahead = ahead_of(a, strip, block)
        for column in spans(0, strip.lanes, strip.mask):
            entry = in_full(column)
            zoom, shift = table.zoom[entry], table.shift[entry]
            size = deviations = squares = sums = dots = filled(a.x, 0.0)
            for d in range(block, min(block + ROWS_AT_ONCE, a.width)):
                at, row = masked(column, d * a.mask_step), d * strip.step
                prefetch(strip.x + (row + ahead), at)
                deviation = where(at, (strip.x + row)[at] * zoom - shift, 0.0)
                size = where(at, size + 1.0, size)
                deviations += deviation
                squares += deviation * deviation
                if with_grad:
                    prefetch(strip.grad + (row + ahead), at)
                    g = where(at, (strip.grad + row)[at] * (a.weight[d] if a.weight else 1.0), 0.0)
                    sums += g
                    dots += g * deviation
            table.size[entry] += size
            table.sum2[entry] += squares
            table.grad_dot[entry] += dots
            if a.rule == LAYER:
                table.sum1[entry] += deviations
                table.grad_sum[entry] += sums


@inline
def reduce_strip(a: Any, table: Table, strip: Strip, with_grad: bool) -> None:
    reset(table, strip.lanes)
    for attempt in range(1, ATTEMPTS + 1):
        sum_strip(a, table, strip, with_grad)
        if attempt == ATTEMPTS or not recalibrate(a, table, strip.lanes):
            break
    finalize(a, table, strip.lanes)


@inline
def normalized(table: Table, x: Pointer, at: Any) -> Any:
    entry = in_full(at)
    return (x[at] * table.zoom[entry] - table.shift[entry]) * table.slope[entry] + table.rest[entry]


def forward(first_worker: int, last_worker: int, a: Any) -> None:
    table = table_in(on_stack(None, _SUMS_ROOM), on_stack(a.weight, _TERMS_ROOM), _STEP)
    room = on_stack(a.x, TURNING_ROOM)
    for worker in range(first_worker, last_worker):
        for task in share(a, worker):
            strip = open_strip(a, task, room)
            reduce_strip(a, table, strip, False)
            for d in range(a.width):
                ahead = ahead_of(a, strip, d)
                x, y = strip.x + d * strip.step, strip.out + d * strip.step
                weight, bias = a.weight[d] if a.weight else 1.0, a.bias[d] if a.bias else 0.0
                for at in spans(0, strip.lanes, strip.mask + d * a.mask_step):
                    prefetch(y + ahead, at)
                    y[at] = where(at, normalized(table, x, at) * weight + bias, 0.0)
            close_strip(a, task, strip)


def backward(first_worker: int, last_worker: int, a: Any) -> None:
    table = table_in(on_stack(None, _SUMS_ROOM), on_stack(a.weight, _TERMS_ROOM), _STEP)
    room = on_stack(a.x, TURNING_ROOM)
    for worker in range(first_worker, last_worker if a.stages & APPLY else 0):
        grad_sums, grad_dots = totals_of(a.totals, worker, a.width)
        for task in share(a, worker):
            strip = open_strip(a, task, room)
            reduce_strip(a, table, strip, True)
            for d in range(a.width):
                ahead = ahead_of(a, strip, d)
                row, weight = d * strip.step, a.weight[d] if a.weight else 1.0
                sums = dots = filled(a.x, 0.0)
                for at in spans(0, strip.lanes, strip.mask + d * a.mask_step):
                    g, output = (strip.grad + row)[at], normalized(table, strip.x + row, at)
                    sums += where(at, g, 0.0)
                    dots += where(at, g * output, 0.0)
                    if a.out:
                        entry = in_full(at)
                        prefetch(strip.out + (row + ahead), at)
                        g = g * weight - table.along_ones[entry]
                        g -= output * table.along_output[entry]
                        (strip.out + row)[at] = where(at, g * table.rstd[entry], 0.0)
                if a.weight_grad:
                    grad_sum, grad_dot = both_totals(sums, dots)
                    grad_sums[d] += grad_sum
                    grad_dots[d] += grad_dot
            close_strip(a, task, strip)
    if a.stages & COLLECT:
        collect(a, a.width)
