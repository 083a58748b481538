"""A strided norm's scratch arrays with an entry for each lane.

The loops over a strip work lane by lane, but a statistic may have several lanes. So `add_up_lanes`
adds the sums of each statistic's lanes, and `spread` copies its coefficients back to them.

A group's channels are neighbouring lanes. Where few channels would leave lanes empty, the plan
views `a.fold` rows as one. Its lanes then go through the channels that many times.
"""

from typing import NamedTuple

from .arguments import Arguments
from .coefficients import COEFFICIENT_ROWS, Coefficients, coefficients_in
from .compiler import helper, inline
from .simd.pointers import Pointer, vector_like
from .simd.spans import spans, whole_spans
from .strips import Strip
from .tasks import in_vectors

SUM_ROWS = 3  # the count, Σd and Σd², in the order of the last rows of `Moments`
LANE_ROWS = COEFFICIENT_ROWS + 3 + SUM_ROWS  # of `LaneTables`, from `coeffs` to `recent`


class LaneTables(NamedTuple):
    """One worker's arrays. Each row is `lane_pitch` long, which leaves a vector to spare."""

    coeffs: Coefficients
    weight: Pointer  # of a channel norm
    slope: Pointer  # and its slope and intercept, which include the weight and bias
    intercept: Pointer
    recent: Pointer  # the sums of the last few blocks, in the precision of the data
    sums: Pointer  # float64. `carry` adds the recent sums to these


@inline
def tables_of(a: Arguments, worker: int) -> tuple[Coefficients, LaneTables]:
    """A worker's coefficients by statistic, and its lanes' arrays, which may be the same ones."""
    pitch = a.lane_pitch
    own = a.coeffs + worker * (COEFFICIENT_ROWS * a.pitch + LANE_ROWS * pitch)
    row = own + COEFFICIENT_ROWS * a.pitch
    rest, sums = row + COEFFICIENT_ROWS * pitch, a.lane_sums + worker * SUM_ROWS * pitch
    slope, intercept = rest + pitch, rest + 2 * pitch
    lanes = LaneTables(coefficients_in(row, pitch), rest, slope, intercept, rest + 3 * pitch, sums)
    return coefficients_in(own if a.statistic_lines > 1 else row, a.pitch), lanes


@inline
def counts_lanes(a: Arguments) -> bool:
    """Whether the mask varies from lane to lane. Otherwise only rows are counted."""
    return a.padded and a.mask_inner > 1


@helper
def cleared_sums(a: Arguments, strip: Strip, lanes: LaneTables, partials: Pointer) -> Pointer:
    """Clear the lanes' sums and return them. With a lane per statistic, they are the `partials`."""
    sums = lanes.sums if a.statistic_lines > 1 else partials
    for row in range(0 if counts_lanes(a) else 1, SUM_ROWS):
        first = row * a.lane_pitch
        for at in whole_spans(first, first + in_vectors(strip.lanes)):
            sums[at] = lanes.recent[at] = 0.0
    return sums


@helper
def carry(a: Arguments, strip: Strip, recent: Pointer, sums: Pointer) -> None:
    for row in range(0 if counts_lanes(a) else 1, SUM_ROWS):
        first = row * a.lane_pitch
        for at in whole_spans(first, first + in_vectors(strip.lanes)):
            sums[at] += recent[at]
            recent[at] = 0.0


@helper
def add_up_lanes(a: Arguments, size: int, sums: Pointer, to: Pointer) -> None:
    """Add up the lanes of each of `size` statistics, if they have several."""
    for row in range(0 if counts_lanes(a) else 1, SUM_ROWS if a.statistic_lines > 1 else 0):
        lanes, totals = sums + row * a.lane_pitch, to + row * a.pitch
        for repeat in range(1, a.fold):
            for at in spans(0, size * a.group_size):
                lanes[at] += (lanes + repeat * size * a.group_size)[at]
        for entry in range(size):
            total = 0.0
            for lane in range(entry * a.group_size, (entry + 1) * a.group_size):
                total += lanes[lane]
            totals[entry] = total


@helper
def spread(a: Arguments, size: int, source: Pointer, to: Pointer, rows: int) -> None:
    """Give each lane its statistic's value, in so many consecutive `rows` of scratch arrays.

    A store may run over into the next statistic's lanes, because the next store corrects them.
    """
    for row in range(rows):
        values = source + row * a.pitch
        for repeat in range(a.fold):
            lanes = to + (row * a.lane_pitch + repeat * size * a.group_size)
            for at in whole_spans(0, in_vectors(size) if a.group_size == 1 else 0):
                lanes[at] = values[at]
            for entry in range(size if a.group_size > 1 else 0):
                for at in whole_spans(0, in_vectors(a.group_size)):
                    (lanes + entry * a.group_size)[at] = values[entry]


@helper
def apply_parameters(a: Arguments, strip: Strip, lanes: LaneTables) -> None:
    """Fill in a channel norm's `weight`, `slope` and `intercept`."""
    channels = strip.lanes // a.fold
    for repeat in range(a.fold):
        first = repeat * channels
        for at in spans(0, channels):
            weight = (a.weight + strip.parameter)[at] if a.weight else vector_like(a.x, 1.0)
            bias = (a.bias + strip.parameter)[at] if a.bias else vector_like(a.x, 0.0)
            (lanes.weight + first)[at] = weight
            (lanes.slope + first)[at] = (lanes.coeffs.slope + first)[at] * weight
            (lanes.intercept + first)[at] = (lanes.coeffs.intercept + first)[at] * weight + bias
