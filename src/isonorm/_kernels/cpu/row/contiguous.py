"""Kernels for contiguous rows. Each row is read from memory once, and then from the cache.

Backward computes a row's statistics again, which costs less than saving them.
"""

from typing import Any

from isonorm._core.statistics import LAYER, RMS

from ..compiler import inline
from ..launch import share
from ..moments import (
    ATTEMPTS,
    NARROW_BLOCK,
    NARROW_STEPS,
    Moments,
    add_run,
    better_zoom,
    centring,
    retry,
)
from ..rows import row_mask
from ..simd import Pointer, clear, count_valid, filled, prefetch, spans, total, where
from ..totals import GRAD_DOT, GRAD_SUM
from .formulas import reciprocal


@inline
def centred_squares(a: Any, x: Pointer, mask: Pointer) -> tuple[float, float, float, float]:
    """The count, the mean, Σ((x − mean) · zoom)², and the zoom."""
    fresh = moments = Moments(1.0, 0.0, 0.0, 0.0, 0.0, 0.0)  # most rows have a mean near 0
    for _ in range(ATTEMPTS):
        moments = add_run(fresh, x, 0, a.width, mask)
        again, fresh = retry(x, moments, a.eps)
        if not again:
            break
    rest = moments.sum1 / max(moments.size, 1.0)
    mean, squares = moments.shift + rest, moments.sum2 - moments.sum1 * rest
    if moments.zoom != 1.0:
        mean /= moments.zoom
    return moments.size, mean, 0.0 if squares < 0.0 else squares, moments.zoom


@inline
def plain_squares(a: Any, x: Pointer, mask: Pointer) -> tuple[float, float, float, float]:
    zoom = 1.0
    while True:
        count, squares = 0, 0.0
        for block in range(0, a.width, NARROW_BLOCK):
            recent = filled(x, 0.0)
            for at in spans(block, min(block + NARROW_BLOCK, a.width), mask):
                value = where(at, x[at] * zoom, 0.0)
                count += count_valid(at)
                recent += value * value
            squares += total(recent)
        floor = abs(a.eps) * count if a.rule == RMS else 0.0
        better = better_zoom(x, zoom, squares + floor, 0.0)
        if better == zoom:
            return float(count), 0.0, squares, zoom
        zoom = better


@inline
def statistics(a: Any, x: Pointer, mask: Pointer) -> tuple[float, float, float]:
    """The mean, the reciprocal of the denominator, and the pull."""
    sums = centred_squares(a, x, mask) if a.rule == LAYER else plain_squares(a, x, mask)
    count, mean, squares, zoom = sums
    rstd, pull = reciprocal(a, count, squares, zoom)
    return mean, rstd, pull


def forward(first_worker: int, last_worker: int, a: Any) -> None:
    for worker in range(first_worker, last_worker):
        for row in share(a, worker):
            x, y = a.x + row * a.width, a.out + row * a.width
            is_read, mask = row_mask(a, row)
            if not is_read:
                clear(y, 0, a.width)
                continue
            mean, rstd, _ = statistics(a, x, mask)
            zoom, centre, slope, rest = centring(x, mean, rstd)
            for at in spans(0, a.width, mask):
                prefetch(x + a.width, at)
                value = (x[at] * zoom - centre) * slope + rest
                if a.weight:
                    value *= a.weight[at]
                if a.bias:
                    value += a.bias[at]
                y[at] = where(at, value, 0.0)


@inline
def backward_row(a: Any, row: int, mask: Pointer, recent: Pointer) -> None:
    x, grad, dx = a.x + row * a.width, a.grad + row * a.width, a.out + row * a.width
    mean, rstd, pull = statistics(a, x, mask)
    zoom, centre, slope, rest = centring(x, mean, rstd)
    grad_sum = grad_dot = 0.0
    for block in range(0, a.width, NARROW_BLOCK):
        sums = dots = filled(x, 0.0)
        for at in spans(block, min(block + NARROW_BLOCK, a.width), mask):
            prefetch(x + a.width, at)
            g, output = grad[at], (x[at] * zoom - centre) * slope + rest
            g, output = where(at, g, 0.0), where(at, output, 0.0)
            if a.totals:
                (recent + GRAD_DOT * a.width)[at] += g * output
                if a.rule == LAYER:
                    (recent + GRAD_SUM * a.width)[at] += g
            if a.weight:
                g *= a.weight[at]
            sums += g
            dots += g * output
        grad_sum, grad_dot = grad_sum + total(sums), grad_dot + total(dots)
    if not a.out:
        return
    along_ones, along_output = grad_sum * pull if a.rule == LAYER else 0.0, grad_dot * pull
    scale, offset = -along_output * slope, -along_ones - along_output * rest
    for at in spans(0, a.width, mask):
        prefetch(grad + a.width, at)
        g, through_statistics = grad[at], (x[at] * zoom - centre) * scale + offset
        if a.weight:
            g *= a.weight[at]
        dx[at] = where(at, (g + through_statistics) * rstd, 0.0)


def backward(first_worker: int, last_worker: int, a: Any) -> None:
    for worker in range(first_worker, last_worker):
        totals, recent = a.totals + worker * 2 * a.width, a.recent + worker * 2 * a.width
        rows = share(a, worker)
        for block in range(rows.start, rows.stop, NARROW_STEPS):
            for row in range(block, min(block + NARROW_STEPS, rows.stop)):
                is_read, mask = row_mask(a, row)
                if is_read:
                    backward_row(a, row, mask, recent)
                elif a.out:
                    clear(a.out + row * a.width, 0, a.width)
            if a.totals:
                for at in spans(0, 2 * a.width, None):
                    totals[at] += recent[at]
                    recent[at] = 0.0
