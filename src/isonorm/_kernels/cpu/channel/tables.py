"""What all channel kernels share: the arguments, and the steps from sums to coefficients.

A task leaves its sums in a slot of `table`, which has 4 rows with an entry per channel. Finalizing
a statistic merges its entries over the slots of all tasks that had a part in it. Each of those
tasks does that for itself, which is quicker than waiting for one of them.
"""

import math
from typing import Any, NamedTuple

from isonorm._core.statistics import COLUMNS, COUNT, MEAN, RSTD, STD

from ..compiler import inline
from ..launch import FINALIZE
from ..moments import centring, shifted
from ..simd import Data, Doubles, Flags, Integers, Pointer, Real

# The rows of a slot in forward, and in backward: Σg·w and Σg·w·x̂.
SEEN, SHIFT, SUM1, SUM2 = range(4)
GRAD_SUM, GRAD_DOT = range(2)
SLOT_ROWS = 4


class Arguments(NamedTuple):
    samples: int
    channels: int
    positions: int
    channels_last: bool
    groups: int
    group_size: int
    pooled: bool  # statistics span the samples
    parts: int  # the tasks that share a statistic
    columns: int  # the entries in a row of a slot: the channels, once or more. See `last`
    pitch: int  # from a row of a slot to the next
    mask_channels: int  # 1, or `channels`
    may_overlap: bool  # see `first.last_written`
    eps: float
    x: Data
    out: Data  # the output in forward, the input gradient in backward
    mask: Flags
    weight: Real
    bias: Real
    statistics: Doubles
    table: Doubles
    extents: Integers  # channels first: (workers, samples, 4), see `find_extent`
    coefficients: Real  # channels last: (workers, 5, pitch)
    grad: Data = None
    projections: Doubles = None  # (statistics, 2): the means of g·w and of g·w·x̂
    totals: Doubles = None  # see `totals_of`
    weight_grad: Real = None
    bias_grad: Real = None


@inline
def slot_of(a: Any, worker: int, sample: int, part: int) -> Pointer:
    """A task that owns its statistics is done with them at once, and can reuse one slot."""
    slot = worker if a.parts == 1 else sample * a.parts + part
    return a.table + slot * SLOT_ROWS * a.pitch


@inline
def merged_moments(a: Any, entries: Pointer, size: int) -> tuple[float, float, float, float]:
    """The moments of `size` consecutive channels, from the slots of all parts."""
    count, mean = entries[SEEN * a.pitch], entries[SHIFT * a.pitch]
    sum1, sum2 = entries[SUM1 * a.pitch], entries[SUM2 * a.pitch]
    if a.parts * size == 1 and a.columns == a.channels:
        return count, mean, sum1, sum2
    mean = count = sum1 = 0.0
    for _ in range(2):  # the first round finds the mean, and the second sums the squares about it
        mean, anchored = mean + sum1 / max(count, 1.0), count > 0.0
        count = sum1 = sum2 = 0.0
        for part in range(a.parts):
            for repeat in range(0, a.columns, a.channels):
                for channel in range(size):
                    entry = entries + (part * SLOT_ROWS * a.pitch + repeat + channel)
                    seen, shift = entry[SEEN * a.pitch], entry[SHIFT * a.pitch]
                    if seen > 0.0:
                        mean, anchored = mean if anchored else shift, True
                        step = mean - shift
                        sums = shifted(seen, entry[SUM1 * a.pitch], entry[SUM2 * a.pitch], step)
                        count, sum1, sum2 = count + seen, sum1 + sums[0], sum2 + sums[1]
    return count, mean, sum1, sum2


@inline
def finalize_moments(
    a: Any, statistic: int, part: int, moments: tuple[float, float, float, float]
) -> tuple[float, float]:
    """The mean and rstd. The first part also records them."""
    count, shift, sum1, sum2 = moments
    share = 1.0 / max(count, 1.0)
    mean, variance = shift + sum1 * share, (sum2 - sum1 * share * sum1) * share
    variance = 0.0 if variance < 0.0 else variance
    rstd = 0.0 if variance + a.eps == 0.0 else 1.0 / math.sqrt(variance + a.eps)
    if part == 0:
        row = a.statistics + statistic * COLUMNS
        row[COUNT], row[MEAN], row[STD], row[RSTD] = (
            count,
            mean if count else 0.0,
            math.sqrt(variance),
            rstd,
        )
    return mean if count else 0.0, rstd


@inline
def recorded(a: Any, statistic: int) -> tuple[float, float]:
    """The mean and rstd."""
    return a.statistics[statistic * COLUMNS + MEAN], a.statistics[statistic * COLUMNS + RSTD]


@inline
def centring_of(a: Any, statistic: int) -> tuple[float, float, float, float]:
    mean, rstd = recorded(a, statistic)
    return centring(a.x, mean, rstd)


@inline
def merged_sums(a: Any, entries: Pointer, size: int) -> tuple[float, float]:
    """Σg·w and Σg·w·x̂ over `size` consecutive channels, from the slots of all parts."""
    grad_sum = grad_dot = 0.0
    for part in range(a.parts):
        entry = entries + part * SLOT_ROWS * a.pitch
        for channel in range(size):
            grad_sum += entry[GRAD_SUM * a.pitch + channel]
            grad_dot += entry[GRAD_DOT * a.pitch + channel]
    return grad_sum, grad_dot


@inline
def gradient_terms(
    a: Any, statistic: int, part: int, sums: tuple[float, float], slope: float, rest: float
) -> tuple[float, float, float]:
    """dx = rstd · (g·w − mean(g·w) − x̂ · mean(g·w·x̂)), as g·w · rstd + (x · zoom − centre) · scale
    + offset. The means come from `sums`, unless they are given."""
    row, means = a.statistics + statistic * COLUMNS, a.projections + 2 * statistic
    if a.stages & FINALIZE:
        share = 1.0 / max(row[COUNT], 1.0)
        along_ones, along_output = sums[0] * share, sums[1] * share
        if a.projections and part == 0:
            means[0], means[1] = along_ones, along_output
    else:
        along_ones, along_output = means[0], means[1]
    rstd = row[RSTD]
    return rstd, -rstd * along_output * slope, -rstd * (along_ones + along_output * rest)


@inline
def weight_of(a: Any, channel: int) -> float:
    return a.weight[channel] if a.weight else 1.0


@inline
def output_terms(a: Any, channel: int, slope: float, rest: float) -> tuple[float, float]:
    """y = x̂ · w + b, as (x · zoom − centre) · scale + offset."""
    weight = weight_of(a, channel)
    return slope * weight, rest * weight + (a.bias[channel] if a.bias else 0.0)
