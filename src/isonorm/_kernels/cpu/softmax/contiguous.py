"""Softmax of contiguous rows. A row that is all padding or −inf has no probability anywhere."""

import math
from typing import Any

from ..compiler import inline
from ..launch import share
from ..moments import NARROW_BLOCK
from ..rows import LONG_ROW, unpadded
from ..simd import (
    AHEAD,
    LANES,
    Pointer,
    at_least,
    choose,
    clear,
    exp,
    filled,
    largest,
    log,
    on_stack,
    only_if,
    prefetch,
    spans,
    total,
    where,
    whole_spans,
)


@inline
def peak_of(x: Pointer, width: int, mask: Pointer) -> float:
    """The largest valid element, or −inf. NaN is passed over here, and spreads through the sum."""
    peaks = others = filled(x, -math.inf)
    for at in spans(0, width, mask):
        peaks, others = others, at_least(peaks, where(at, x[at], -math.inf))  # two chains overlap
    return largest(at_least(peaks, others))


@inline
def sum_powers(
    x: Pointer, width: int, mask: Pointer, shift: float, powers: Pointer, ahead: int
) -> float:
    """Σ exp(x − shift). The terms go to `powers`, unless that is null."""
    block, mass = 0, 0.0
    while block < width:
        recent = others = filled(x, 0.0)  # in one chain, the peak's 1 would swallow too many terms
        for at in spans(block, min(block + NARROW_BLOCK, width), mask):
            prefetch(x + ahead, at)
            power = exp(where(at, x[at] - shift, -math.inf))
            recent, others = others, recent + power
            if powers:
                prefetch(powers + AHEAD, at)
                powers[at] = power
        block, mass = block + NARROW_BLOCK, mass + total(recent + others)
    return mass


@inline
def term_of(a: Any, mass: Any) -> Any:
    """What is subtracted for the logarithm, and otherwise what the powers are multiplied by."""
    mass = choose(mass == 0.0, 1.0, mass)
    return filled(a.x, log(mass) if a.log else 1.0 / mass)


@inline
def powers_of(a: Any, worker: int, first: int, entry: int) -> Pointer:
    start = worker * a.room if a.room else first * a.width
    return only_if(bool(a.powers), a.powers + (start + entry * a.width))


@inline
def write_output(
    a: Any, row: int, columns: range, shift: float, term: float, powers: Pointer
) -> None:
    stop, mask = unpadded(a, row, columns)
    x, y, padding = a.x + row * a.width, a.out + row * a.width, -math.inf if a.log else 0.0
    if powers:
        for at in spans(columns.start, stop, mask):
            prefetch(y + AHEAD, at)
            y[at] = where(at, powers[at] * term, 0.0)
    else:
        for at in spans(columns.start, stop, mask):
            prefetch(y + AHEAD, at)
            value = x[at] - shift - term if a.log else exp(x[at] - shift) * term
            y[at] = where(at, value, padding)
    if stop < columns.stop:
        for at in spans(stop, columns.stop, None):
            y[at] = padding


def forward(first_worker: int, last_worker: int, a: Any) -> None:
    shifts, terms, masses = (
        on_stack(a.powers, LANES),
        on_stack(a.powers, LANES),
        on_stack(None, LANES),
    )
    clear(masses, 0, LANES)
    ahead = a.batch * a.width if a.width < LONG_ROW else AHEAD  # exponentials leave time to fetch
    for worker in range(first_worker, last_worker):
        rows = share(a, worker)
        for first in range(rows.start, rows.stop, a.batch):
            count = min(a.batch, rows.stop - first)
            for entry in range(count):
                width, mask = unpadded(a, first + entry, range(a.width))
                peak = peak_of(a.x + (first + entry) * a.width, width, mask)
                shifts[entry] = 0.0 if peak == -math.inf else peak
            for entry in range(count):
                width, mask = unpadded(a, first + entry, range(a.width))
                x, powers = a.x + (first + entry) * a.width, powers_of(a, worker, first, entry)
                masses[entry] = sum_powers(x, width, mask, shifts[entry], powers, ahead)
            for at in whole_spans(0, LANES):
                terms[at] = term_of(a, masses[at])
            for entry in range(count):
                powers = powers_of(a, worker, first, entry)
                write_output(a, first + entry, range(a.width), shifts[entry], terms[entry], powers)


@inline
def sum_gradient(a: Any, row: int, columns: range) -> float:
    """Σg·y, or for the logarithm Σg."""
    stop, mask = unpadded(a, row, columns)
    y, grad = a.x + row * a.width, a.grad + row * a.width
    block, grad_sum = columns.start, 0.0
    while block < stop:
        recent = filled(y, 0.0)
        for at in spans(block, min(block + NARROW_BLOCK, stop), mask):
            prefetch(grad + AHEAD, at)
            prefetch(y + AHEAD, at)
            recent += where(at, grad[at] if a.log else grad[at] * y[at], 0.0)
        block, grad_sum = block + NARROW_BLOCK, grad_sum + total(recent)
    return grad_sum


@inline
def write_gradient(a: Any, row: int, columns: range, grad_sum: float) -> None:
    """dx = y · (g − Σg·y), or for the logarithm dx = g − exp(y) · Σg."""
    stop, mask = unpadded(a, row, columns)
    y, grad, dx = a.x + row * a.width, a.grad + row * a.width, a.out + row * a.width
    first = 0
    while a.log and stop > columns.start and first < a.width and y[first] == -math.inf:
        first += 1
    stop = columns.start if first == a.width else stop
    for at in spans(columns.start, stop, mask):
        prefetch(dx + AHEAD, at)
        g, output = grad[at], y[at]
        value = g - exp(output) * grad_sum if a.log else output * (g - grad_sum)
        dx[at] = where(at, value, 0.0)
    clear(dx, stop, columns.stop)


def backward(first_worker: int, last_worker: int, a: Any) -> None:
    grad_sums = on_stack(a.powers, LANES)
    for worker in range(first_worker, last_worker):
        rows = share(a, worker)
        for first in range(rows.start, rows.stop, a.batch):
            batch = range(first, min(first + a.batch, rows.stop))
            for row in batch:
                grad_sums[row - first] = sum_gradient(a, row, range(a.width))
            for row in batch:
                write_gradient(a, row, range(a.width), grad_sums[row - first])
