"""Kernels for statistics of a few values, such as group norm's on (N, C). A task is a statistic.

Setting up vectors would take longer than these take one value at a time, in float64.
"""

from typing import Any

from ..compiler import inline
from ..launch import APPLY, COLLECT, REDUCE, share
from ..totals import collect, totals_of
from .tables import centring_of, finalize_moments, gradient_terms, output_terms, weight_of


@inline
def channels_of(a: Any, statistic: int) -> tuple[int, range]:
    sample = statistic // a.groups
    first = (statistic - sample * a.groups) * a.group_size
    return sample, range(first, first + a.group_size)


@inline
def element_of(a: Any, sample: int, channel: int, position: int) -> tuple[int, bool]:
    """Where an element lies, and whether it is valid."""
    row = sample * a.positions + position
    if a.channels_last:
        index = row * a.channels + channel
    else:
        index = (sample * a.channels + channel) * a.positions + position
    return index, not a.mask or a.mask[index if a.mask_channels > 1 else row]


@inline
def moments_of(a: Any, sample: int, channels: range) -> tuple[float, float, float, float]:
    """Sums about the first valid value. Among so few, float64 has digits to spare."""
    count = shift = sum1 = sum2 = 0.0
    for position in range(a.positions):
        for channel in channels:
            index, is_valid = element_of(a, sample, channel, position)
            if is_valid:
                shift = shift if count else a.x[index]
                deviation = a.x[index] - shift
                count, sum1, sum2 = count + 1.0, sum1 + deviation, sum2 + deviation * deviation
    return count, shift, sum1, sum2


def forward(first_worker: int, last_worker: int, a: Any) -> None:
    for worker in range(first_worker, last_worker):
        for statistic in share(a, worker):
            sample, channels = channels_of(a, statistic)
            if a.stages & REDUCE:
                finalize_moments(a, statistic, 0, moments_of(a, sample, channels))
            zoom, centre, slope, rest = centring_of(a, statistic)
            for position in range(a.positions if a.stages & APPLY else 0):
                for channel in channels:
                    index, is_valid = element_of(a, sample, channel, position)
                    scale, offset = output_terms(a, channel, slope, rest)
                    a.out[index] = (
                        (a.x[index] * zoom - centre) * scale + offset if is_valid else 0.0
                    )


def backward(first_worker: int, last_worker: int, a: Any) -> None:
    for worker in range(first_worker, last_worker if a.stages != COLLECT else 0):
        grad_sums, grad_dots = totals_of(a.totals, worker, a.channels)
        for statistic in share(a, worker):
            sample, channels = channels_of(a, statistic)
            zoom, centre, slope, rest = centring_of(a, statistic)
            grad_sum = grad_dot = 0.0
            for position in range(a.positions if a.stages & REDUCE else 0):
                for channel in channels:
                    index, is_valid = element_of(a, sample, channel, position)
                    if is_valid:
                        g, weight = a.grad[index], weight_of(a, channel)
                        dot = g * ((a.x[index] * zoom - centre) * slope + rest)
                        grad_sums[channel] += g
                        grad_dots[channel] += dot
                        grad_sum, grad_dot = grad_sum + g * weight, grad_dot + dot * weight
            rstd, scale, offset = gradient_terms(a, statistic, 0, (grad_sum, grad_dot), slope, rest)
            for position in range(a.positions if a.stages & APPLY else 0):
                for channel in channels:
                    index, is_valid = element_of(a, sample, channel, position)
                    value = (a.x[index] * zoom - centre) * scale + offset
                    value += a.grad[index] * (rstd * weight_of(a, channel))
                    a.out[index] = value if is_valid else 0.0
    if a.stages & COLLECT:
        collect(a, a.channels)
