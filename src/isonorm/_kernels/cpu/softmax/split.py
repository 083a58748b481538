"""Softmax of a few long rows. A task is a row, and each worker takes some columns of all.

A worker reduces its columns a block at a time, so that it reads them from memory only once.
"""

import math
from typing import Any

from ..compiler import inline
from ..launch import APPLY, REDUCE
from ..rows import columns_of, unpadded
from ..simd import LANES, Pointer, on_stack, only_if, whole_spans
from .contiguous import (
    peak_of,
    sum_gradient,
    sum_powers,
    term_of,
    write_gradient,
    write_output,
)

ROUNDS = REDUCE, APPLY
_BLOCK = 1 << 12


@inline
def partial_of(a: Any, worker: int, row: int) -> Pointer:
    """A worker's peak and mass of a row, or in backward its sum."""
    return a.partials + 2 * (worker * a.tasks + row)


@inline
def merged(peak: float, mass: float, other_peak: float, other_mass: float) -> tuple[float, float]:
    if other_peak > peak:
        return other_peak, mass * math.exp(peak - other_peak) + other_mass
    return peak, mass + other_mass * (math.exp(other_peak - peak) if other_peak < peak else 1.0)


def forward(first_worker: int, last_worker: int, a: Any) -> None:
    masses, terms, none = on_stack(None, LANES), on_stack(a.powers, LANES), only_if(False, a.powers)
    for worker in range(first_worker, last_worker):
        columns = columns_of(a, worker)
        for row in range(a.tasks):
            peak, mass = -math.inf, 0.0
            if a.stages == REDUCE:
                stop, mask = unpadded(a, row, columns)
                for start in range(columns.start, stop, _BLOCK):
                    x, width = a.x + (row * a.width + start), min(_BLOCK, stop - start)
                    top = peak_of(x, width, mask + start)
                    shift = 0.0 if top == -math.inf else top
                    more = sum_powers(x, width, mask + start, shift, none, _BLOCK)
                    peak, mass = merged(peak, mass, top, more)
                partial = partial_of(a, worker, row)
                partial[0], partial[1] = peak, mass
                continue
            for other in range(a.workers):
                partial = partial_of(a, other, row)
                peak, mass = merged(peak, mass, partial[0], partial[1])
            for at in whole_spans(0, LANES):
                masses[at] = mass
                terms[at] = term_of(a, masses[at])
            write_output(a, row, columns, 0.0 if peak == -math.inf else peak, terms[0], none)


def backward(first_worker: int, last_worker: int, a: Any) -> None:
    for worker in range(first_worker, last_worker):
        for row in range(a.tasks):
            if a.stages == REDUCE:
                partial_of(a, worker, row)[0] = sum_gradient(a, row, columns_of(a, worker))
                continue
            grad_sum = 0.0
            for other in range(a.workers):
                grad_sum += partial_of(a, other, row)[0]
            write_gradient(a, row, columns_of(a, worker), grad_sum)
