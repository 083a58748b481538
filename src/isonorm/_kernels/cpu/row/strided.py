"""Kernels for statistics that lie side by side, such as those over the channels of NCHW.

Each lane has its own statistic and cannot start again alone, so all arithmetic is in float64.
"""

from typing import Any

from isonorm._core.statistics import LAYER, RMS

from ..compiler import inline
from ..launch import share
from ..moments import is_float32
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

    # A centred norm takes two rounds: the first finds the mean, the second the squares about it.
    mean = count = squares = wide(0.0)
    for _ in range(2 if a.rule == LAYER else 1):
        count = deviations = squares = wide(0.0)
        for d in range(a.width):
            at = masked(strip, d * a.mask_step)
            prefetch(x, d * a.inner + STRIP_AHEAD)
            deviation = where(at, (x + d * a.inner)[at] * zoom - mean, 0.0)
            deviations += deviation
            squares += deviation * deviation
            if mask:
                count = where(at, count + 1.0, count)
        count = count if mask else wide(a.width)
        if a.rule == LAYER:
            rest = deviations / at_least(count, 1.0)
            mean, squares = mean + rest, at_least(squares - deviations * rest, 0.0)
    rstd, pull = reciprocal(a, count, squares, zoom)
    return mean / zoom, rstd, pull


def forward(first_worker: int, last_worker: int, a: Any) -> None:
    for worker in range(first_worker, last_worker):
        for task in share(a, worker):
            start, lanes, mask = strip_of(a, task)
            x, y = a.x + start, a.out + start
            for strip in spans(0, lanes, mask):
                mean, rstd, _ = statistics(a, x, strip, mask)
                centre, slope = mean * 0.5, rstd * 2.0  # no difference of two halves overflows
                for d in range(a.width):
                    at = masked(strip, d * a.mask_step)
                    prefetch(y, d * a.inner + STRIP_AHEAD)
                    value = filled(x, (wide((x + d * a.inner)[at]) * 0.5 - centre) * slope)
                    value = value * (a.weight[d] if a.weight else 1.0) + (
                        a.bias[d] if a.bias else 0.0
                    )
                    (y + d * a.inner)[at] = where(at, value, 0.0)


def backward(first_worker: int, last_worker: int, a: Any) -> None:
    for worker in range(first_worker, last_worker):
        totals = a.totals + worker * 2 * a.width
        for task in share(a, worker):
            start, lanes, mask = strip_of(a, task)
            x, grad, dx = a.x + start, a.grad + start, a.out + start
            for strip in spans(0, lanes, mask):
                mean, rstd, pull = statistics(a, x, strip, mask)
                centre, slope = mean * 0.5, rstd * 2.0
                sums = dots = wide(0.0)
                for d in range(a.width):
                    at = masked(strip, d * a.mask_step)
                    prefetch(grad, d * a.inner + STRIP_AHEAD)
                    g, output = (grad + d * a.inner)[at], wide((x + d * a.inner)[at]) * 0.5 - centre
                    g, output = where(at, g, 0.0), where(at, output * slope, 0.0)
                    product = g * output
                    if a.totals:
                        totals[GRAD_SUM * a.width + d] += total(g)
                        totals[GRAD_DOT * a.width + d] += total(product)
                    weight = a.weight[d] if a.weight else 1.0
                    sums += wide(g) * weight
                    dots += product * weight
                offset = sums * pull if a.rule == LAYER else wide(0.0)
                scale = dots * pull
                for d in range(a.width if a.out else 0):
                    at = masked(strip, d * a.mask_step)
                    prefetch(dx, d * a.inner + STRIP_AHEAD)
                    g = wide((grad + d * a.inner)[at]) * (a.weight[d] if a.weight else 1.0)
                    output = (wide((x + d * a.inner)[at]) * 0.5 - centre) * slope
                    (dx + d * a.inner)[at] = where(at, (g - offset - output * scale) * rstd, 0.0)
