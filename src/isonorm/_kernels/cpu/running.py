"""The update of running statistics: a dozen small torch calls would cost more than many a norm."""

import math

from isonorm._core.statistics import COUNT, MEAN, STD

from .arguments import Arguments
from .compiler import inline
from .simd.functions import choose, magnitude
from .simd.spans import spans
from .simd.vectors import Vector, every, unfused, wide


@inline
def moved_toward(old: Vector, sums: Vector, samples: Vector, momentum: float) -> Vector:
    """It rounds as the reference does, because another rank may use that and must agree."""
    new = unfused((1.0 - momentum) * old) + unfused(momentum * (sums / samples))
    return choose(samples > 0.0, new, old)


def track(first_worker: int, last_worker: int, a: Arguments) -> None:
    """Move the buffers toward the average of the samples with two or more values, if finite."""
    momentum = 1.0 / (a.batches[0] + 1) if a.cumulative else a.momentum
    stride, moved = a.all_statistics, False
    for at in spans(0, a.channels):
        samples = mean = var = wide(0.0)
        for sample in range(stride // a.channels):
            row = a.table + sample * a.channels
            count, std = (row + COUNT * stride)[at], (row + STD * stride)[at]
            samples += choose(count > 1.0, 1.0, 0.0)
            mean += choose(count > 1.0, (row + MEAN * stride)[at], 0.0)
            var += choose(count > 1.0, std * std * count / (count - 1.0), 0.0)
        moved |= not every(samples == 0.0)
        samples = choose((magnitude(mean) < math.inf) & (var < math.inf), samples, 0.0)
        a.running_mean[at] = moved_toward(wide(a.running_mean[at]), mean, samples, momentum)
        a.running_var[at] = moved_toward(wide(a.running_var[at]), var, samples, momentum)
    if moved and a.batches:
        a.batches[0] += 1
