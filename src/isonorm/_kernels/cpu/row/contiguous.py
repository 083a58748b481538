"""Kernels for contiguous rows. A batch of rows is read from memory once, and then from the cache.

Backward sums a row's statistics again beside its gradient, which costs less than saving them.
"""

from typing import Any

from isonorm._core.statistics import LAYER

from ..compiler import inline
from ..launch import APPLY, COLLECT, share
from ..moments import NARROW_BLOCK, NARROW_STEPS
from ..rows import unpadded
from ..simd import (
    AHEAD,
    LANES,
    Pointer,
    both_totals,
    clear,
    count_valid,
    filled,
    in_full,
    on_stack,
    prefetch,
    spans,
    where,
    whole_spans,
)
from ..totals import collect, totals_of
from .statistics import ATTEMPTS, SUMS, TERMS, Table, finalize, forget, recalibrate, reset, table_in

_SUMS_ROOM, _TERMS_ROOM = SUMS * LANES, TERMS * LANES


@inline
def sum_row(a: Any, table: Table, entry: int, row: int, columns: range, with_grad: bool) -> None:
    """Put the sums over some columns of a row in an entry of the table."""
    stop, mask = unpadded(a, row, columns)
    start, zoom, shift = row * a.width, table.zoom[entry], table.shift[entry]
    x, grad, block = a.x + start, a.grad + start, columns.start
    size, sum1, sum2, grad_sum, grad_dot = 0, 0.0, 0.0, 0.0, 0.0
    while block < stop:
        deviations = squares = sums = dots = filled(x, 0.0)
        for at in spans(block, min(block + NARROW_BLOCK, stop), mask):
            prefetch(x + AHEAD, at)
            deviation = where(at, x[at] * zoom - shift, 0.0)
            size += count_valid(at)
            deviations += deviation
            squares += deviation * deviation
            if with_grad:
                prefetch(grad + AHEAD, at)
                g = grad[at]
                g = where(at, g * a.weight[at] if a.weight else g, 0.0)
                sums += g
                dots += g * deviation
        more, grad_more = both_totals(deviations, squares), both_totals(sums, dots)
        sum1, sum2 = sum1 + more[0], sum2 + more[1]
        grad_sum, grad_dot = grad_sum + grad_more[0], grad_dot + grad_more[1]
        block += NARROW_BLOCK
    if a.rule != LAYER:
        sum1 = grad_sum = 0.0
    table.size[entry], table.sum1[entry], table.sum2[entry] = size, sum1, sum2
    if with_grad:
        table.grad_sum[entry], table.grad_dot[entry] = grad_sum, grad_dot


@inline
def reduce_batch(a: Any, table: Table, rows: range, columns: range, with_grad: bool) -> None:
    reset(table, LANES)
    forget(table, LANES)
    for attempt in range(1, ATTEMPTS + 1):
        for row in rows:
            sum_row(a, table, row - rows.start, row, columns, with_grad)
        if attempt == ATTEMPTS or not recalibrate(a, table, LANES):
            break


@inline
def write_output(a: Any, table: Table, entry: int, row: int, columns: range) -> None:
    x, y = a.x + row * a.width, a.out + row * a.width
    stop, mask = unpadded(a, row, columns)
    zoom, shift = table.zoom[entry], table.shift[entry]
    slope, rest = table.slope[entry], table.rest[entry]
    for at in spans(columns.start, stop, mask):
        prefetch(y + AHEAD, at)
        prefetch(x + a.batch * a.width, at)  # the next batch, while there is arithmetic to do
        value = (x[at] * zoom - shift) * slope + rest
        if a.weight:
            value *= a.weight[at]
        if a.bias:
            value += a.bias[at]
        y[at] = where(at, value, 0.0)
    clear(y, stop, columns.stop)


def forward(first_worker: int, last_worker: int, a: Any) -> None:
    table = table_in(on_stack(None, _SUMS_ROOM), on_stack(a.weight, _TERMS_ROOM), LANES)
    for worker in range(first_worker, last_worker):
        rows = share(a, worker)
        for first in range(rows.start, rows.stop, a.batch):
            batch = range(first, min(first + a.batch, rows.stop))
            reduce_batch(a, table, batch, range(a.width), False)
            finalize(a, table, LANES)
            for row in batch:
                write_output(a, table, row - first, row, range(a.width))


@inline
def write_gradient(
    a: Any, table: Table, entry: int, row: int, columns: range, sums: Pointer, dots: Pointer
) -> None:
    """Write dx, and add g to `sums` and g·x̂ to `dots`: each only if it is asked for."""
    x, grad, dx = a.x + row * a.width, a.grad + row * a.width, a.out + row * a.width
    stop, mask = unpadded(a, row, columns)
    zoom, shift = table.zoom[entry], table.shift[entry]
    slope, rest, rstd = table.slope[entry], table.rest[entry], table.rstd[entry]
    ahead = a.width if columns.stop - columns.start < a.width else AHEAD  # the next row's block
    along_ones, along_output = table.along_ones[entry], table.along_output[entry]
    for at in spans(columns.start, stop, mask):
        prefetch(x + a.batch * a.width, at)
        prefetch(grad + a.batch * a.width, at)
        g, output = grad[at], (x[at] * zoom - shift) * slope + rest
        if a.weight_grad:
            dots[in_full(at)] += where(at, g * output, 0.0)
            if a.rule == LAYER:
                sums[in_full(at)] += where(at, g, 0.0)
        if a.out:
            prefetch(dx + ahead, at)
            g = g * a.weight[at] if a.weight else g
            dx[at] = where(at, (g - along_ones - output * along_output) * rstd, 0.0)
    clear(dx, stop, columns.stop if a.out else 0)


@inline
def carry(recent: Pointer, totals: Pointer, size: int) -> None:
    for at in whole_spans(0, size):
        totals[at] += recent[at]
        recent[at] = 0.0


def backward(first_worker: int, last_worker: int, a: Any) -> None:
    table = table_in(on_stack(None, _SUMS_ROOM), on_stack(a.weight, _TERMS_ROOM), LANES)
    for worker in range(first_worker, last_worker if a.stages & APPLY else 0):
        rows, (sums, dots) = share(a, worker), totals_of(a.recent, worker, a.width)
        for first in range(rows.start, rows.stop, a.batch):
            batch = range(first, min(first + a.batch, rows.stop))
            reduce_batch(a, table, batch, range(a.width), True)
            finalize(a, table, LANES)
            for row in batch:
                write_gradient(a, table, row - first, row, range(a.width), sums, dots)
            done = batch.stop
            if a.weight_grad and (done == rows.stop or (done - rows.start) % NARROW_STEPS == 0):
                totals = totals_of(a.totals, worker, a.width)[0]
                carry(sums, totals, 2 * (a.width + -a.width % LANES))
    if a.stages & COLLECT:
        collect(a, a.width)
