"""Softmax of contiguous rows. A row that is all padding or −inf has no probability anywhere.

A part measures its exponentials from its own peak, and is scaled to the row's when it is written.
"""

import math
from typing import Any

from .arguments import Arguments
from .compiler import inline
from .padding import pad, valid_columns
from .simd.functions import at_least, choose, exp, largest, log
from .simd.lanes import Span, fast_spans, spans, where, whole_spans
from .simd.moves import AHEAD
from .simd.pointers import (
    Pointer,
    clear,
    filled,
    on_stack,
    only_if,
    prefetch,
    rounded,
    store_for_later,
)
from .simd.vectors import LANES, total, wide
from .tasks import (
    BLOCK,
    PARTIALS_ROOM,
    SUM,
    WRITE,
    Task,
    columns_of,
    contiguous_task,
    parts_of,
    tasks_of,
)


@inline
def partials_of(task: Task, part: int) -> tuple[Pointer, Pointer]:
    """The peaks and masses of a part. Backward keeps its sums in the masses."""
    return task.partials + part * PARTIALS_ROOM, task.partials + (part * PARTIALS_ROOM + LANES)


@inline
def peak_of(x: Pointer, start: int, stop: int, mask: Pointer) -> float:
    """The largest valid element, or −inf. NaN is passed over here, and spreads through the sum."""
    peaks = others = filled(x, -math.inf)
    for at in fast_spans(start, stop, mask):
        peaks, others = others, at_least(peaks, where(at, x[at], -math.inf))  # two chains overlap
    return largest(at_least(peaks, others))


@inline
def sum_powers(
    a: Arguments,
    x: Pointer,
    columns: range,
    mask: Pointer,
    peak: float,
    powers: Pointer,
    ahead: int,
) -> float:
    """Σ exp(x − peak). The terms go to `powers`, unless that is null."""
    block, mass, shift = columns.start, 0.0, rounded(x, 0.0 if peak == -math.inf else peak)
    while block < columns.stop:
        recent = others = filled(x, 0.0)  # in one chain, the peak's 1 would swallow too many terms
        for at in fast_spans(block, min(block + BLOCK, columns.stop), mask):
            prefetch(a, x + ahead, at)
            power = exp(where(at, x[at] - shift, -math.inf))
            recent, others = others, recent + power
            if powers:
                prefetch(a, powers + AHEAD, at)
                powers[at] = power
        block, mass = block + BLOCK, mass + total(recent + others)
    return mass


@inline
def term_of(a: Arguments, mass: Any) -> Any:
    """What is subtracted for the logarithm, and otherwise what the powers are multiplied by."""
    mass = choose(mass == 0.0, 1.0, mass)
    return log(mass) if a.log else 1.0 / mass


@inline
def powers_of(a: Arguments, worker: int, task: Task, entry: int) -> Pointer:
    """Where a row's exponentials are kept. If that is null, they are taken twice."""
    if a.narrow:
        return only_if(bool(a.powers), a.powers + (worker * a.powers_size + entry * a.width))
    return only_if(not a.log, a.out + (task.first + entry) * a.width)


@inline
def merged(a: Arguments, task: Task, at: Span) -> tuple[Any, Any]:
    """The rows' peaks, which are 0 for rows of nothing, and their masses."""
    peak, mass = wide(-math.inf), partials_of(task, 0)[1][at]
    for part in range(a.parts):
        peak = at_least(peak, partials_of(task, part)[0][at])
    peak = choose(peak == -math.inf, 0.0, peak)
    if a.parts > 1:
        mass = wide(0.0)
        for part in range(a.parts):
            peaks, masses = partials_of(task, part)
            mass += masses[at] * exp(peaks[at] - peak)
    return peak, mass


@inline
def write_output(
    a: Arguments, row: int, columns: range, shift: float, term: float, powers: Pointer
) -> None:
    stop, mask = valid_columns(a, row, columns)
    x, y, padding = a.x + row * a.width, a.out + row * a.width, -math.inf if a.log else 0.0
    if powers:
        for at in fast_spans(columns.start, stop, mask):
            prefetch(a, y + AHEAD, at)
            y[at] = where(at, powers[at] * term, 0.0)
    else:
        for at in fast_spans(columns.start, stop, mask):
            value = x[at] - shift - term if a.log else exp(x[at] - shift) * term
            store_for_later(a, y, at, where(at, value, padding))
    pad(a, y, stop, columns.stop, padding)


def forward(first_worker: int, last_worker: int, a: Arguments) -> None:
    room = on_stack(None, PARTIALS_ROOM)
    shifts, terms = on_stack(a.terms, LANES), on_stack(a.terms, LANES)
    clear(room, 0, PARTIALS_ROOM)
    ahead = a.batch * a.part_width  # exponentials leave time to fetch what comes next
    for worker in range(first_worker, last_worker):
        parts = parts_of(a, worker)
        for number in tasks_of(a, worker):
            task = contiguous_task(a, worker, number, room)
            for part in parts if a.stages & SUM else range(0):
                columns, (peaks, masses) = columns_of(a, part), partials_of(task, part)
                for entry in range(task.size):
                    stop, mask = valid_columns(a, task.first + entry, columns)
                    peaks[entry] = peak_of(
                        a.x + (task.first + entry) * a.width, columns.start, stop, mask
                    )
                for entry in range(task.size):
                    stop, mask = valid_columns(a, task.first + entry, columns)
                    x, powers = (
                        a.x + (task.first + entry) * a.width,
                        powers_of(a, worker, task, entry),
                    )
                    masses[entry] = sum_powers(
                        a, x, range(columns.start, stop), mask, peaks[entry], powers, ahead
                    )
            for at in whole_spans(0, LANES if a.stages & WRITE else 0):
                peak, mass = merged(a, task, at)
                term = term_of(a, mass)
                for part in parts:
                    shifts[at], terms[at] = peak, term
                    if a.parts > 1 and not a.log:
                        own = partials_of(task, part)[0][at]
                        shifts[at], terms[at] = (
                            choose(own == -math.inf, 0.0, own),
                            term * exp(own - peak),
                        )
                    for entry in range(task.size):
                        powers = powers_of(a, worker, task, entry)
                        write_output(
                            a,
                            task.first + entry,
                            columns_of(a, part),
                            shifts[entry],
                            terms[entry],
                            powers,
                        )


@inline
def sum_gradient(a: Arguments, row: int, columns: range) -> float:
    """Σg·y, or for the logarithm Σg."""
    stop, mask = valid_columns(a, row, columns)
    y, grad = a.x + row * a.width, a.grad + row * a.width
    block, grad_sum = columns.start, 0.0
    while block < stop:
        recent = filled(y, 0.0)
        for at in fast_spans(block, min(block + BLOCK, stop), mask):
            prefetch(a, grad + AHEAD, at)
            prefetch(a, y + AHEAD, at)
            recent += where(at, grad[at] if a.log else grad[at] * y[at], 0.0)
        block, grad_sum = block + BLOCK, grad_sum + total(recent)
    return grad_sum


@inline
def write_gradient(a: Arguments, row: int, columns: range, grad_sum: float) -> None:
    """dx = y · (g − Σg·y), or for the logarithm dx = g − exp(y) · Σg."""
    stop, mask = valid_columns(a, row, columns)
    y, grad, dx = a.x + row * a.width, a.grad + row * a.width, a.out + row * a.width
    first = 0
    while a.log and stop > columns.start and first < a.width and y[first] == -math.inf:
        first += 1
    stop = columns.start if first == a.width else stop
    for at in fast_spans(columns.start, stop, mask):
        g, output = grad[at], y[at]
        value = g - exp(output) * grad_sum if a.log else output * (g - grad_sum)
        store_for_later(a, dx, at, where(at, value, 0.0))
    for at in spans(stop, columns.stop, None):
        dx[at] = 0.0


def backward(first_worker: int, last_worker: int, a: Arguments) -> None:
    room = on_stack(None, PARTIALS_ROOM)
    for worker in range(first_worker, last_worker):
        parts = parts_of(a, worker)
        for number in tasks_of(a, worker):
            task = contiguous_task(a, worker, number, room)
            for part in parts if a.stages & SUM else range(0):
                for entry in range(task.size):
                    grad_sum = sum_gradient(a, task.first + entry, columns_of(a, part))
                    partials_of(task, part)[1][entry] = grad_sum
            for entry in range(task.size if a.stages & WRITE else 0):
                grad_sum = 0.0
                for part in range(a.parts):
                    grad_sum += partials_of(task, part)[1][entry]
                for part in parts:
                    write_gradient(
                        a, task.first + entry, columns_of(a, part), rounded(a.x, grad_sum)
                    )
