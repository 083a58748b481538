"""Softmax of contiguous rows. A row that is all padding or −inf has no probability anywhere.

The statistic of a row is its *peak*, max x, and its *mass*, Σ exp(x − peak). Each part of a long
row has its own peak and mass, and is scaled to the row's when it is written. In backward, `a.x` is
the output y.
"""

import math

from .arguments import SUM, WRITE, Arguments
from .compiler import inline
from .padding import pad, valid_columns
from .simd.codegen import LANES
from .simd.functions import at_least, choose, exp, log
from .simd.moves import AHEAD, Span
from .simd.pointers import (
    IntPointer,
    Pointer,
    clear,
    on_stack,
    only_if,
    prefetch,
    scalar_like,
    store_result,
    vector_like,
)
from .simd.spans import fast_spans, spans, where, whole_spans
from .simd.vectors import Vector, largest, total, wide
from .tasks import BLOCK, PARTIALS_SIZE, Task, columns_of, contiguous_task, parts_of, tasks_of


@inline
def partials_of(task: Task, part: int) -> tuple[Pointer, Pointer]:
    """The peaks and masses of a part. Backward keeps its sums in the masses."""
    return task.partials + part * PARTIALS_SIZE, task.partials + (part * PARTIALS_SIZE + LANES)


@inline
def peak_of(x: Pointer, start: int, stop: int, mask: IntPointer) -> float:
    """The largest valid element, or −inf. NaN is passed over here, and spreads through the sum."""
    peaks = others = vector_like(x, -math.inf)
    for at in fast_spans(start, stop, mask):
        # Two maxima take turns, so that a comparison need not wait for the one before it.
        peaks, others = others, at_least(peaks, where(at, x[at], -math.inf))
    return largest(at_least(peaks, others))


@inline
def sum_exps(
    a: Arguments,
    x: Pointer,
    columns: range,
    mask: IntPointer,
    peak: float,
    exps: Pointer,
    ahead: int,
) -> float:
    """Σ exp(x − peak). The exponentials are kept in `exps`, unless that is null."""
    block, mass, shift = columns.start, 0.0, scalar_like(x, 0.0 if peak == -math.inf else peak)
    while block < columns.stop:
        recent = others = vector_like(x, 0.0)  # in one sum, the peak's 1 would absorb more terms
        for at in fast_spans(block, min(block + BLOCK, columns.stop), mask):
            prefetch(a, x + ahead, at)
            value = exp(where(at, x[at] - shift, -math.inf))
            recent, others = others, recent + value
            if exps:
                prefetch(a, exps + AHEAD, at)
                exps[at] = value
        block, mass = block + BLOCK, mass + total(recent + others)
    return mass


@inline
def shift_for(peak: Vector) -> Vector:
    """What to subtract from x. A peak of −inf, in a row without values, would give NaN."""
    return choose(peak == -math.inf, 0.0, peak)


@inline
def normalizer_of(a: Arguments, mass: Vector) -> Vector:
    """What a log-softmax subtracts, or what a softmax multiplies the exponentials by."""
    mass = choose(mass == 0.0, 1.0, mass)
    return log(mass) if a.log else 1.0 / mass


@inline
def exps_of(a: Arguments, worker: int, task: Task, entry: int) -> Pointer:
    """Where a row's exponentials are kept. If that is null, they are computed twice."""
    if a.is_16_bit:
        return only_if(bool(a.exps), a.exps + (worker * a.exps_size + entry * a.width))
    return only_if(not a.log, a.out + (task.first + entry) * a.width)


@inline
def merged(a: Arguments, task: Task, at: Span) -> tuple[Vector, Vector]:
    """The shifts and masses of a task's rows, over all their parts."""
    peak, mass = wide(-math.inf), partials_of(task, 0)[1][at]
    for part in range(a.parts):
        peak = at_least(peak, partials_of(task, part)[0][at])
    peak = shift_for(peak)
    if a.parts > 1:
        mass = wide(0.0)
        for part in range(a.parts):
            peaks, masses = partials_of(task, part)
            mass += masses[at] * exp(peaks[at] - peak)
    return peak, mass


@inline
def write_output(
    a: Arguments, row: int, columns: range, shift: float, normalizer: float, exps: Pointer
) -> None:
    stop, mask = valid_columns(a, row, columns)
    x, y, padding = a.x + row * a.width, a.out + row * a.width, -math.inf if a.log else 0.0
    if exps:
        for at in fast_spans(columns.start, stop, mask):
            prefetch(a, y + AHEAD, at)
            y[at] = where(at, exps[at] * normalizer, 0.0)
    else:
        for at in fast_spans(columns.start, stop, mask):
            value = x[at] - shift - normalizer if a.log else exp(x[at] - shift) * normalizer
            store_result(a, y, at, where(at, value, padding))
    pad(a, y, stop, columns.stop, padding)


def forward(first_worker: int, last_worker: int, a: Arguments) -> None:
    stack = on_stack(a.partials, PARTIALS_SIZE)
    shifts, normalizers = on_stack(a.coeffs, LANES), on_stack(a.coeffs, LANES)
    clear(stack, 0, PARTIALS_SIZE)
    ahead = a.task_size * a.part_width  # the exponentials leave time to prefetch the next task
    for worker in range(first_worker, last_worker):
        parts = parts_of(a, worker)
        for number in tasks_of(a, worker):
            task = contiguous_task(a, worker, number, stack)
            for part in parts if a.stages & SUM else range(0):
                columns, (peaks, masses) = columns_of(a, part), partials_of(task, part)
                for entry in range(task.size):
                    stop, mask = valid_columns(a, task.first + entry, columns)
                    x = a.x + (task.first + entry) * a.width
                    peaks[entry] = peak_of(x, columns.start, stop, mask)
                for entry in range(task.size):
                    stop, mask = valid_columns(a, task.first + entry, columns)
                    x, exps = a.x + (task.first + entry) * a.width, exps_of(a, worker, task, entry)
                    valid = range(columns.start, stop)
                    masses[entry] = sum_exps(a, x, valid, mask, peaks[entry], exps, ahead)
            for at in whole_spans(0, LANES if a.stages & WRITE else 0):
                peak, mass = merged(a, task, at)
                normalizer = normalizer_of(a, mass)
                for part in parts:
                    shifts[at], normalizers[at] = peak, normalizer
                    if a.parts > 1 and not a.log:
                        part_peak = partials_of(task, part)[0][at]
                        shift, factor = shift_for(part_peak), normalizer * exp(part_peak - peak)
                        shifts[at], normalizers[at] = shift, factor
                    for entry in range(task.size):
                        exps = exps_of(a, worker, task, entry)
                        row, columns = task.first + entry, columns_of(a, part)
                        write_output(a, row, columns, shifts[entry], normalizers[entry], exps)


@inline
def sum_gradient(a: Arguments, row: int, columns: range) -> float:
    """Σg·y, or for the logarithm Σg."""
    stop, mask = valid_columns(a, row, columns)
    y, grad = a.x + row * a.width, a.grad + row * a.width
    block, grad_sum = columns.start, 0.0
    while block < stop:
        recent = vector_like(y, 0.0)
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
    first = 0  # a log-softmax that is −inf everywhere has no gradient
    while a.log and stop > columns.start and first < a.width and y[first] == -math.inf:
        first += 1
    stop = columns.start if first == a.width else stop
    for at in fast_spans(columns.start, stop, mask):
        g, output = grad[at], y[at]
        value = g - exp(output) * grad_sum if a.log else output * (g - grad_sum)
        store_result(a, dx, at, where(at, value, 0.0))
    for at in spans(stop, columns.stop):
        dx[at] = 0.0


def backward(first_worker: int, last_worker: int, a: Arguments) -> None:
    stack = on_stack(a.partials, PARTIALS_SIZE)
    for worker in range(first_worker, last_worker):
        parts = parts_of(a, worker)
        for number in tasks_of(a, worker):
            task = contiguous_task(a, worker, number, stack)
            for part in parts if a.stages & SUM else range(0):
                for entry in range(task.size):
                    grad_sum = sum_gradient(a, task.first + entry, columns_of(a, part))
                    partials_of(task, part)[1][entry] = grad_sum
            for entry in range(task.size if a.stages & WRITE else 0):
                grad_sum = 0.0
                for part in range(a.parts):
                    grad_sum += partials_of(task, part)[1][entry]
                for part in parts:
                    row, columns = task.first + entry, columns_of(a, part)
                    write_gradient(a, row, columns, scalar_like(a.x, grad_sum))
