"""Softmax in two stages, for rows whose classes are spread over ranks or tiles.

A row's numbers lie at `outer · inner + i` in each of the per-row arrays.
"""

import math
from typing import Any, NamedTuple

from ..launch import share
from ..moments import NARROW_BLOCK
from ..rows import STRIP, unpadded
from ..simd import (
    LANES,
    Data,
    Doubles,
    Flags,
    Integers,
    Real,
    choose,
    exp,
    filled,
    in_full,
    masked,
    on_stack,
    only_if,
    prefetch,
    spans,
    total,
    where,
    wide,
)
from ..strips import Strip, strip_of, strip_row
from .contiguous import peak_of, sum_powers
from .strided import find_peaks


class ReduceArguments(NamedTuple):
    outer: int
    width: int
    inner: int
    batch: int
    mask_step: int
    mask: Flags
    mask_strides: Integers
    rows: int
    with_gaps: bool
    x: Data
    weight: Real
    table: Doubles  # (3, rows): the peak, Σ exp(x − peak), and Σ weight · (peak − x)


def reduce_rows(first_worker: int, last_worker: int, a: Any) -> None:
    for worker in range(first_worker, last_worker):
        for row in share(a, worker):
            x = a.x + row * a.width
            width, mask = unpadded(a, row, range(a.width))
            peak = peak_of(x, width, mask)
            shift = 0.0 if peak == -math.inf else peak
            mass, gaps = sum_powers(x, width, mask, shift, only_if(False, a.weight), width), 0.0
            for block in range(0, width if a.with_gaps else 0, NARROW_BLOCK):
                recent = filled(x, 0.0)
                for at in spans(block, min(block + NARROW_BLOCK, width), mask):
                    gap = shift - x[at]
                    recent += where(at, gap * a.weight[at] if a.weight else gap, 0.0)
                gaps += total(recent)
            a.table[row], a.table[a.rows + row], a.table[2 * a.rows + row] = peak, mass, gaps


def reduce_strips(first_worker: int, last_worker: int, a: Any) -> None:
    peaks = on_stack(a.weight, STRIP)
    for worker in range(first_worker, last_worker):
        for task in share(a, worker):
            start, lanes, mask = strip_of(a, task)
            x, table = a.x + start, a.table + strip_row(a, start)
            find_peaks(a, Strip(x, x, x, mask, lanes, a.inner), peaks)
            for strip in spans(0, lanes, mask):
                peak, mass, gaps = peaks[in_full(strip)], wide(0.0), wide(0.0)
                shift = choose(peak == -math.inf, 0.0, peak)
                for d in range(a.width):
                    at = masked(strip, d * a.mask_step)
                    shifted = (x + d * a.inner)[at] - shift
                    mass += exp(where(at, shifted, -math.inf))
                    if a.with_gaps:
                        gaps -= where(at, shifted * (a.weight[d] if a.weight else 1.0), 0.0)
                table[strip], (table + a.rows)[strip], (table + 2 * a.rows)[strip] = (
                    peak,
                    mass,
                    gaps,
                )


class ApplyArguments(NamedTuple):
    """exp(x − peak) · scale − offset · weight + grad, or with no `scale`, x − peak − offset."""

    outer: int
    width: int
    inner: int
    batch: int
    mask_step: int
    mask: Flags
    mask_strides: Integers
    x: Data
    out: Data
    peak: Real
    offset: Real
    scale: Real = None
    weight: Real = None
    grad: Data = None


def apply_rows(first_worker: int, last_worker: int, a: Any) -> None:
    padding = 0.0 if a.scale else -math.inf
    for worker in range(first_worker, last_worker):
        for row in share(a, worker):
            x, grad, out = a.x + row * a.width, a.grad + row * a.width, a.out + row * a.width
            width, mask = unpadded(a, row, range(a.width))
            peak, offset = a.peak[row], a.offset[row] if a.offset else 0.0
            scale = a.scale[row] if a.scale else 0.0
            for at in spans(width, a.width, None):
                out[at] = padding
            for at in spans(0, width, mask):
                value = x[at] - peak
                if a.scale:
                    value = exp(value) * scale
                value = value - a.weight[at] * offset if a.weight else value - offset
                out[at] = where(at, value + grad[at] if a.grad else value, padding)


def apply_strips(first_worker: int, last_worker: int, a: Any) -> None:
    padding = 0.0 if a.scale else -math.inf
    for worker in range(first_worker, last_worker):
        for task in share(a, worker):
            start, lanes, mask = strip_of(a, task)
            x, grad, out, row = a.x + start, a.grad + start, a.out + start, strip_row(a, start)
            for strip in spans(0, lanes, mask):
                peak = (a.peak + row)[strip]
                offset = (a.offset + row)[strip] if a.offset else filled(x, 0.0)
                scale = (a.scale + row)[strip] if a.scale else filled(x, 0.0)
                for d in range(a.width):
                    at = masked(strip, d * a.mask_step)
                    prefetch(x + (d * a.inner + 2 * LANES), at)
                    value = (x + d * a.inner)[at] - peak
                    if a.scale:
                        value = exp(value) * scale
                    value -= offset * (a.weight[d] if a.weight else 1.0)
                    if a.grad:
                        value += (grad + d * a.inner)[at]
                    (out + d * a.inner)[at] = where(at, value, padding)
