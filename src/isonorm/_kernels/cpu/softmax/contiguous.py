"""Softmax of contiguous rows. A row that is all padding or −inf has no probability anywhere."""

import math
from typing import Any

from ..compiler import inline
from ..launch import share
from ..moments import NARROW_BLOCK
from ..rows import row_mask
from ..simd import (
    Pointer,
    at_least,
    clear,
    exp,
    filled,
    largest,
    only_if,
    prefetch,
    spans,
    total,
    where,
)


@inline
def peak_of(x: Pointer, width: int, mask: Pointer) -> float:
    """The largest valid element, or −inf. NaN is passed over here, and spreads through the sum."""
    peaks = filled(x, -math.inf)
    for at in spans(0, width, mask):
        peaks = at_least(peaks, where(at, x[at], -math.inf))
    return largest(peaks)


@inline
def sum_powers(x: Pointer, width: int, mask: Pointer, shift: float, powers: Pointer) -> float:
    """Σ exp(x − shift). The terms go to `powers`, unless that is null."""
    mass = 0.0
    for block in range(0, width, NARROW_BLOCK):
        recent = filled(x, 0.0)
        for at in spans(block, min(block + NARROW_BLOCK, width), mask):
            prefetch(x + width, at)
            power = exp(where(at, x[at] - shift, -math.inf))
            recent += power
            if powers:
                powers[at] = power
        mass += total(recent)
    return mass


def forward(first_worker: int, last_worker: int, a: Any) -> None:
    for worker in range(first_worker, last_worker):
        powers = only_if(not a.log, a.powers + worker * a.width)
        for row in share(a, worker):
            x, y = a.x + row * a.width, a.out + row * a.width
            is_read, mask = row_mask(a, row)
            if not is_read:
                for at in spans(0, a.width, None):
                    y[at] = -math.inf if a.log else 0.0
                continue
            peak = peak_of(x, a.width, mask)
            shift = 0.0 if peak == -math.inf else peak
            mass = sum_powers(x, a.width, mask, shift, powers)
            mass = 1.0 if mass == 0.0 else mass
            if a.log:
                log_mass = math.log(mass)
                for at in spans(0, a.width, mask):
                    y[at] = where(at, x[at] - shift - log_mass, -math.inf)
            else:
                for at in spans(0, a.width, mask):
                    y[at] = where(at, powers[at] * (1.0 / mass), 0.0)


def backward(first_worker: int, last_worker: int, a: Any) -> None:
    """dx = y · (g − Σg·y), or for the logarithm dx = g − exp(y) · Σg."""
    for worker in range(first_worker, last_worker):
        for row in share(a, worker):
            y, grad, dx = a.x + row * a.width, a.grad + row * a.width, a.out + row * a.width
            is_read, mask = row_mask(a, row)
            first = 0
            while a.log and is_read and first < a.width and y[first] == -math.inf:
                first += 1
            if not is_read or first == a.width:
                clear(dx, 0, a.width)
                continue
            grad_sum = 0.0
            for block in range(0, a.width, NARROW_BLOCK):
                recent = filled(y, 0.0)
                for at in spans(block, min(block + NARROW_BLOCK, a.width), mask):
                    recent += where(at, grad[at] if a.log else grad[at] * y[at], 0.0)
                grad_sum += total(recent)
            for at in spans(0, a.width, mask):
                prefetch(y + a.width, at)
                prefetch(grad + a.width, at)
                g, output = grad[at], y[at]
                value = g - exp(output) * grad_sum if a.log else output * (g - grad_sum)
                dx[at] = where(at, value, 0.0)
