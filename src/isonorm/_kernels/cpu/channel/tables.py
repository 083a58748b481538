"""What both layouts share: the arguments, and the steps from per-channel sums to coefficients.

A task leaves its sums in a slot of `table`, which has 4 rows of `channels` entries. Finalizing a
statistic merges its entries over the slots of all tasks that had a part in it.
"""

import math
from typing import Any, NamedTuple

from isonorm._core.statistics import COLUMNS, COUNT, MEAN, RSTD, STD

from ..compiler import helper, inline
from ..moments import centring, shifted
from ..simd import Data, Doubles, Flags, Integers, Pointer, Real
from ..totals import GRAD_DOT, GRAD_SUM

# The rows of a slot in forward. In backward they are GRAD_SUM and GRAD_DOT, times the weight.
SEEN, SHIFT, SUM1, SUM2 = range(4)
SLOT_ROWS = 4


class Arguments(NamedTuple):
    samples: int
    channels: int
    positions: int
    groups: int
    pooled: bool  # statistics span the samples
    parts: int  # the tasks that share a statistic
    slot_size: int
    mask_channels: int  # 1, or `channels`
    eps: float
    x: Data
    grad: Data
    out: Data  # the output in forward, the input gradient in backward
    mask: Flags
    extents: Integers  # channels first: (workers, samples, 4), see `find_extent`
    weight: Real
    bias: Real
    statistics: Doubles
    projections: Doubles  # (statistics, 2): the means of g·w and of g·w·x̂
    table: Doubles
    totals: Doubles  # (workers, 2, channels): Σg and Σg·x̂ over a worker's tasks
    coefficients: Real  # channels last: (workers, 5, channels)


@inline
def slot_of(a: Any, worker: int, sample: int, part: int) -> Pointer:
    """A task that owns its statistics is done with them at once, and can reuse one slot."""
    slot = worker if a.parts == 1 else sample * a.parts + part
    return a.table + slot * a.slot_size


@helper
def finalize_moments(a: Any, entries: Pointer, size: int, statistic: int) -> None:
    """Merge `size` consecutive entries, in the slot of each part, into a statistic."""
    stride = a.channels
    mean = count = sum1 = sum2 = 0.0
    # The first round finds the mean, and the second sums the squares about it.
    for _ in range(1 if a.parts * size == 1 else 2):
        anchored = count > 0.0
        count = sum1 = sum2 = 0.0
        for part in range(a.parts):
            for index in range(size):
                entry = entries + (part * a.slot_size + index)
                seen, shift = entry[SEEN * stride], entry[SHIFT * stride]
                if seen > 0.0:
                    if not anchored:
                        mean, anchored = shift, True
                    sums = shifted(seen, entry[SUM1 * stride], entry[SUM2 * stride], mean - shift)
                    count, sum1, sum2 = count + seen, sum1 + sums[0], sum2 + sums[1]
        share = 1.0 / max(count, 1.0)
        mean += sum1 * share
    variance = (sum2 - sum1 * share * sum1) * share
    if variance < 0.0:
        variance = 0.0
    row = a.statistics + statistic * COLUMNS
    row[COUNT], row[MEAN], row[STD] = count, mean, math.sqrt(variance)
    row[RSTD] = 0.0 if variance + a.eps == 0.0 else 1.0 / math.sqrt(variance + a.eps)


@helper
def finalize_gradient(a: Any, entries: Pointer, size: int, statistic: int) -> None:
    along_ones = along_output = 0.0
    for part in range(a.parts):
        for index in range(size):
            entry = entries + (part * a.slot_size + index)
            along_ones += entry[GRAD_SUM * a.channels]
            along_output += entry[GRAD_DOT * a.channels]
    share = 1.0 / max(a.statistics[statistic * COLUMNS + COUNT], 1.0)
    a.projections[2 * statistic] = along_ones * share
    a.projections[2 * statistic + 1] = along_output * share


@inline
def centring_of(a: Any, statistic: int) -> tuple[float, float, float, float]:
    row = a.statistics + statistic * COLUMNS
    return centring(a.x, row[MEAN], row[RSTD])


@inline
def output_terms(a: Any, channel: int, slope: float, rest: float) -> tuple[float, float]:
    """y = x̂ · w + b, as (x · zoom − centre) · scale + offset."""
    weight = a.weight[channel] if a.weight else 1.0
    bias = a.bias[channel] if a.bias else 0.0
    return slope * weight, rest * weight + bias


@inline
def gradient_terms(
    a: Any, statistic: int, channel: int, slope: float, rest: float
) -> tuple[float, float, float]:
    """dx = rstd · (g·w − mean(g·w) − x̂ · mean(g·w·x̂)), as g · gain + (x · zoom − centre) · scale
    + offset."""
    rstd = a.statistics[statistic * COLUMNS + RSTD]
    along_ones, along_output = a.projections[2 * statistic], a.projections[2 * statistic + 1]
    weight = a.weight[channel] if a.weight else 1.0
    return rstd * weight, -rstd * along_output * slope, -rstd * (along_ones + along_output * rest)
