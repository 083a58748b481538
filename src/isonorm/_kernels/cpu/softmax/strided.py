"""Softmax along a dimension that is not the innermost, with a statistic in each lane."""

import math
from typing import Any

from ..compiler import inline
from ..launch import share
from ..rows import STRIP_AHEAD, strip_of
from ..simd import Pointer, at_least, choose, exp, filled, log, masked, prefetch, spans, where, wide


@inline
def strip_peak(a: Any, x: Pointer, strip: Any) -> Any:
    peak = filled(x, -math.inf)
    for d in range(a.width):
        at = masked(strip, d * a.mask_step)
        prefetch(x, d * a.inner + STRIP_AHEAD)
        peak = at_least(peak, where(at, (x + d * a.inner)[at], -math.inf))
    return peak


def forward(first_worker: int, last_worker: int, a: Any) -> None:
    for worker in range(first_worker, last_worker):
        for task in share(a, worker):
            start, lanes, mask = strip_of(a, task)
            x, y = a.x + start, a.out + start
            for strip in spans(0, lanes, mask):
                peak, mass = strip_peak(a, x, strip), wide(0.0)
                shift = choose(peak == -math.inf, 0.0, peak)
                for d in range(a.width):
                    at = masked(strip, d * a.mask_step)
                    prefetch(y, d * a.inner + STRIP_AHEAD)
                    mass += exp(where(at, (x + d * a.inner)[at] - shift, -math.inf))
                mass = choose(mass == 0.0, 1.0, mass)
                term = log(filled(x, mass)) if a.log else filled(x, 1.0 / mass)
                for d in range(a.width):
                    at = masked(strip, d * a.mask_step)
                    shifted = (x + d * a.inner)[at] - shift
                    value = shifted - term if a.log else exp(shifted) * term
                    (y + d * a.inner)[at] = where(at, value, -math.inf if a.log else 0.0)


def backward(first_worker: int, last_worker: int, a: Any) -> None:
    for worker in range(first_worker, last_worker):
        for task in share(a, worker):
            start, lanes, mask = strip_of(a, task)
            y, grad, dx = a.x + start, a.grad + start, a.out + start
            for strip in spans(0, lanes, mask):
                peak, sums = filled(y, -math.inf), wide(0.0)
                for d in range(a.width):
                    at = masked(strip, d * a.mask_step)
                    prefetch(y, d * a.inner + STRIP_AHEAD)
                    prefetch(grad, d * a.inner + STRIP_AHEAD)
                    g, output = (grad + d * a.inner)[at], (y + d * a.inner)[at]
                    peak = choose(output == -math.inf, peak, output)
                    sums += where(at, g if a.log else g * output, 0.0)
                grad_sum, is_empty = filled(y, sums), peak == -math.inf
                for d in range(a.width):
                    at = masked(strip, d * a.mask_step)
                    prefetch(dx, d * a.inner + STRIP_AHEAD)
                    g, output = (grad + d * a.inner)[at], (y + d * a.inner)[at]
                    if a.log:
                        value = choose(is_empty, 0.0, g - exp(output) * grad_sum)
                    else:
                        value = output * (g - grad_sum)
                    (dx + d * a.inner)[at] = where(at, value, 0.0)
