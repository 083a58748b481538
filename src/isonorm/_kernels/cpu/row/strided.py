"""Kernels for statistics that lie side by side, such as those over the channels of NCHW.

Each lane has its own statistic and cannot start again alone, so statistics are summed in float64.
"""

from typing import Any

from isonorm._core.statistics import LAYER, RMS

from ..compiler import inline
from ..launch import share
from ..moments import NARROW_STEPS, is_float32
from ..rows import STRIP_AHEAD, strip_of
from ..simd import (
    Pointer,
    at_least,
    choose,
    filled,
    magnitude,
    masked,
    prefetch,
    spans,
    total,
    where,
    wide,
)
from ..totals import GRAD_DOT, GRAD_SUM
from .formulas import reciprocal


@inline
def statistics(a: Any, x: Pointer, strip: Any, mask: Pointer) -> tuple[Any, Any, Any]:
    """Per lane: the mean, the reciprocal of the denominator, and the pull."""
    zoom = wide(1.0)
    if not is_float32(x):  # only float64 can outgrow its own squares
        size = wide(abs(a.eps) ** 0.5 if a.rule in (LAYER, RMS) else abs(a.eps))
        for d in range(a.width):
            at = masked(strip, d * a.mask_step)
            size = at_least(size, where(at, magnitude((x + d * a.inner)[at]), 0.0))
        zoom = choose(size > 2.0**400, 2.0**-600, choose(size < 2.0**-400, 2.0**600, 1.0))

    mean, count, squares = wide(0.0), wide(a.width), wide(0.0)
    if mask:
        for d in range(a.width):
            count = where(masked(strip, d * a.mask_step), count, count - 1.0)
    if a.rule == LAYER:
        for _ in range(2):  # the first round finds the mean, and the second the squares about it
            deviations = squares = wide(0.0)
            for d in range(a.width):
                at = masked(strip, d * a.mask_step)
                prefetch(x, d * a.inner + STRIP_AHEAD)
                deviation = where(at, (x + d * a.inner)[at] * zoom - mean, 0.0)
                deviations += deviation
                squares += deviation * deviation
            rest = deviations / at_least(count, 1.0)
            mean, squares = mean + rest, at_least(squares - deviations * rest, 0.0)
    else:
        for d in range(a.width):
            at = masked(strip, d * a.mask_step)
            prefetch(x, d * a.inner + STRIP_AHEAD)
            value = where(at, (x + d * a.inner)[at], 0.0) * zoom
            squares += value * value
    rstd, pull = reciprocal(a, count, squares, zoom)
    return mean / zoom, rstd, pull


@inline
def centring(x: Pointer, mean: Any, rstd: Any) -> tuple[Any, Any, Any, Any]:
    """`moments.centring` for a vector of statistics, with three zooms to choose from."""
    tiny = choose(magnitude(mean) < 1.0, rstd, 0.0) > 2.0**60
    zoom = choose(rstd < 2.0**-60, 2.0**-60, choose(tiny, 2.0**60, 1.0))
    slope = rstd / zoom
    if is_float32(x):
        slope = choose(slope > 2.0**127, 2.0**127, slope)
    centre = filled(x, mean * zoom)
    return filled(x, zoom), centre, filled(x, slope), filled(x, (centre - mean * zoom) * slope)


def forward(first_worker: int, last_worker: int, a: Any) -> None:
    for worker in range(first_worker, last_worker):
        for task in share(a, worker):
            start, lanes, mask = strip_of(a, task)
            x, y = a.x + start, a.out + start
            for strip in spans(0, lanes, mask):
                mean, rstd, _ = statistics(a, x, strip, mask)
                zoom, centre, slope, rest = centring(x, mean, rstd)
                for d in range(a.width):
                    at = masked(strip, d * a.mask_step)
                    prefetch(y, d * a.inner + STRIP_AHEAD)
                    weight, bias = a.weight[d] if a.weight else 1.0, a.bias[d] if a.bias else 0.0
                    output = ((x + d * a.inner)[at] * zoom - centre) * slope + rest
                    (y + d * a.inner)[at] = where(at, output * weight + bias, 0.0)


@inline
def backward_strip(a: Any, start: int, strip: Any, mask: Pointer, totals: Pointer) -> None:
    x, grad, dx = a.x + start, a.grad + start, a.out + start
    mean, rstd, pull = statistics(a, x, strip, mask)
    zoom, centre, slope, rest = centring(x, mean, rstd)
    grad_sum = grad_dot = wide(0.0)
    for block in range(0, a.width, NARROW_STEPS):
        sums = dots = filled(x, 0.0)
        for d in range(block, min(block + NARROW_STEPS, a.width)):
            at = masked(strip, d * a.mask_step)
            prefetch(grad, d * a.inner + STRIP_AHEAD)
            g, output = (grad + d * a.inner)[at], (x + d * a.inner)[at] * zoom - centre
            g, output = where(at, g, 0.0), where(at, output * slope + rest, 0.0)
            if a.totals:
                totals[GRAD_SUM * a.width + d] += total(g)
                totals[GRAD_DOT * a.width + d] += total(g * output)
            if a.weight:
                g *= a.weight[d]
            sums += g
            dots += g * output
        grad_sum, grad_dot = grad_sum + sums, grad_dot + dots
    along_ones = grad_sum * pull if a.rule == LAYER else wide(0.0)
    along_output, gain = filled(x, grad_dot * pull), filled(x, rstd)
    offset = filled(x, along_ones + along_output * rest)
    for d in range(a.width if a.out else 0):
        at = masked(strip, d * a.mask_step)
        prefetch(dx, d * a.inner + STRIP_AHEAD)
        g = (grad + d * a.inner)[at] * (a.weight[d] if a.weight else 1.0) - offset
        output = ((x + d * a.inner)[at] * zoom - centre) * slope
        (dx + d * a.inner)[at] = where(at, (g - output * along_output) * gain, 0.0)


def backward(first_worker: int, last_worker: int, a: Any) -> None:
    for worker in range(first_worker, last_worker):
        for task in share(a, worker):
            start, lanes, mask = strip_of(a, task)
            for strip in spans(0, lanes, mask):
                backward_strip(a, start, strip, mask, a.totals + worker * 2 * a.width)
