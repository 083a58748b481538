"""Kernels for long contiguous rows. A task is a row, and each worker takes some columns of all.

A few rows keep every worker busy that way, and the parameters' gradients can be summed a small
block of columns at a time. Each worker has a table for all rows, and one more merges those.
"""

import math
from typing import Any

from ..compiler import helper, inline
from ..launch import APPLY, COLLECT, REDUCE
from ..moments import NARROW_STEPS, shifted
from ..rows import columns_of
from ..simd import (
    LANES,
    at_least,
    choose,
    clear,
    filled,
    on_stack,
    spans,
    whole_spans,
    wide,
)
from .contiguous import carry, reduce_batch, write_gradient, write_output
from .statistics import SUMS, TERMS, Table, finalize, table_in

_BLOCK = 1024
_BLOCK_ROOM = 2 * _BLOCK


@inline
def table_of(a: Any, worker: int, first: int) -> Table:
    """A worker's table, from the row `first` on."""
    step = a.tasks + -a.tasks % LANES
    sums, terms = a.sums + worker * SUMS * step, a.terms + worker * TERMS * step
    return table_in(sums + first, terms + first, step)


@helper
def merge(a: Any) -> None:
    """Bring the workers' sums to the least of their zooms and to one shift, and finalize them."""
    merged = table_of(a, a.workers, 0)
    for at in whole_spans(0, a.tasks + LANES - 1):
        zoom = wide(math.inf)
        for worker in range(a.workers):
            part = table_of(a, worker, 0)
            zoom = choose((part.size[at] > 0.0) & (part.zoom[at] < zoom), part.zoom[at], zoom)
        zoom = choose(zoom < math.inf, zoom, 1.0)
        shift = size = sum1 = sum2 = grad_sum = grad_dot = wide(0.0)
        for _ in range(3):  # find the mean, make it exact, and sum about it
            shift = wide(filled(a.x, shift + sum1 / at_least(size, 1.0)))
            size = sum1 = sum2 = grad_sum = grad_dot = wide(0.0)
            for worker in range(a.workers):
                part = table_of(a, worker, 0)
                ratio = choose(part.size[at] > 0.0, zoom / part.zoom[at], 0.0)
                step = shift - part.shift[at] * ratio
                sums = shifted(
                    part.size[at], part.sum1[at] * ratio, part.sum2[at] * ratio * ratio, step
                )
                size, sum1, sum2 = size + part.size[at], sum1 + sums[0], sum2 + sums[1]
                grad_sum += part.grad_sum[at]
                grad_dot += part.grad_dot[at] * ratio - part.grad_sum[at] * step
        merged.zoom[at], merged.shift[at] = zoom, shift
        merged.size[at], merged.sum1[at], merged.sum2[at] = size, sum1, sum2
        merged.grad_sum[at], merged.grad_dot[at] = grad_sum, grad_dot
    finalize(a, merged, a.tasks)


@inline
def reduce_columns(a: Any, worker: int, with_grad: bool) -> None:
    for first in range(0, a.tasks, LANES):
        rows = range(first, min(first + LANES, a.tasks))
        reduce_batch(a, table_of(a, worker, first), rows, columns_of(a, worker), with_grad)


def forward(first_worker: int, last_worker: int, a: Any) -> None:
    table = table_of(a, a.workers, 0)
    for worker in range(first_worker, last_worker):
        if a.stages == REDUCE:
            reduce_columns(a, worker, False)
        elif a.stages == COLLECT:
            merge(a)
        else:
            for row in range(a.tasks):
                write_output(a, table, row, row, columns_of(a, worker))


@helper
def write_columns(a: Any, columns: range) -> None:
    table = table_of(a, a.workers, 0)
    recent, totals = on_stack(a.weight, _BLOCK_ROOM), on_stack(None, _BLOCK_ROOM)
    clear(recent, 0, _BLOCK_ROOM)
    for start in range(columns.start, columns.stop, _BLOCK):
        block = range(start, min(start + _BLOCK, columns.stop))
        clear(totals, 0, _BLOCK_ROOM if a.weight_grad else 0)
        for row in range(a.tasks):
            write_gradient(a, table, row, row, block, recent + -start, recent + (_BLOCK - start))
            if a.weight_grad and (row + 1 == a.tasks or (row + 1) % NARROW_STEPS == 0):
                carry(recent, totals, _BLOCK_ROOM)
        for at in spans(0, block.stop - start if a.weight_grad else 0, None):
            (a.bias_grad + start)[at] = totals[at]
            (a.weight_grad + start)[at] = (totals + _BLOCK)[at]


def backward(first_worker: int, last_worker: int, a: Any) -> None:
    for worker in range(first_worker, last_worker):
        if a.stages == REDUCE:
            reduce_columns(a, worker, True)
        elif a.stages == COLLECT:
            merge(a)
        else:
            write_columns(a, columns_of(a, worker))


ROUNDS = REDUCE, COLLECT, APPLY
