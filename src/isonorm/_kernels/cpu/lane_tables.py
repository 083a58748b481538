"""A strided norm's tables with an entry per lane, and the way to those with one per statistic.

A group's channels are neighbouring lanes. Where few channels would leave lanes empty, the plan has
folded `fold` rows into one, whose lanes go through the channels that many times.
"""

from typing import NamedTuple

from .arguments import Arguments
from .compiler import helper, inline
from .simd.lanes import spans, whole_spans
from .simd.pointers import Pointer, filled
from .strips import Strip
from .tasks import in_vectors
from .terms import TERM_ROWS, Terms, terms_in


class Affine(NamedTuple):
    """Each channel's weight, and its slope and intercept with the weight and bias in them."""

    weight: Pointer
    slope: Pointer
    intercept: Pointer


# A lane has three sums, in the order of the last rows of `Moments`. The last few blocks of rows add
# to them as narrow as the data, and `carry` moves that to `line_sums`.
SUM_ROWS = 3
LINE_ROWS = TERM_ROWS + len(Affine._fields) + SUM_ROWS


class LaneTables(NamedTuple):
    """A worker's. Each row is `line_pitch` long, and has a vector to spare."""

    terms: Terms
    affine: Affine
    recent: Pointer
    sums: Pointer


@inline
def tables_of(a: Arguments, worker: int) -> tuple[Terms, LaneTables]:
    """A worker's room for the terms of each statistic, and for its lanes."""
    pitch = a.line_pitch
    own = a.terms + worker * (TERM_ROWS * a.pitch + LINE_ROWS * pitch)
    row = own + TERM_ROWS * a.pitch
    rest, sums = row + TERM_ROWS * pitch, a.line_sums + worker * SUM_ROWS * pitch
    affine = Affine(rest, rest + pitch, rest + 2 * pitch)
    lanes = LaneTables(terms_in(row, pitch), affine, rest + 3 * pitch, sums)
    return terms_in(own if a.lines > 1 else row, a.pitch), lanes


@inline
def counts_lanes(a: Arguments) -> bool:
    """Whether the mask varies from lane to lane. Otherwise only rows are counted."""
    return a.padded and a.mask_inner > 1


@helper
def blank_sums(a: Arguments, strip: Strip, lanes: LaneTables, totals: Pointer) -> Pointer:
    """Where the lanes are summed: in their statistics' `totals`, if each has its own."""
    sums = lanes.sums if a.lines > 1 else totals
    for row in range(0 if counts_lanes(a) else 1, SUM_ROWS):
        first = row * a.line_pitch
        for at in whole_spans(first, first + in_vectors(strip.lanes)):
            sums[at] = lanes.recent[at] = 0.0
    return sums


@helper
def carry(a: Arguments, strip: Strip, recent: Pointer, sums: Pointer) -> None:
    for row in range(0 if counts_lanes(a) else 1, SUM_ROWS):
        first = row * a.line_pitch
        for at in whole_spans(first, first + in_vectors(strip.lanes)):
            sums[at] += recent[at]
            recent[at] = 0.0


@helper
def gather(a: Arguments, size: int, sums: Pointer, to: Pointer) -> None:
    """Add up the lanes of each of `size` statistics, if they have several."""
    for row in range(0 if counts_lanes(a) else 1, SUM_ROWS if a.lines > 1 else 0):
        lanes, totals = sums + row * a.line_pitch, to + row * a.pitch
        for repeat in range(1, a.fold):
            for at in spans(0, size * a.group_size, None):
                lanes[at] += (lanes + repeat * size * a.group_size)[at]
        for entry in range(size):
            total = 0.0
            for lane in range(entry * a.group_size, (entry + 1) * a.group_size):
                total += lanes[lane]
            totals[entry] = total


@helper
def spread(a: Arguments, size: int, source: Pointer, to: Pointer, rows: int) -> None:
    """Give each lane its statistic's values. A store may overshoot, since the next corrects it."""
    for row in range(rows):
        values = source + row * a.pitch
        for repeat in range(a.fold):
            lanes = to + (row * a.line_pitch + repeat * size * a.group_size)
            for at in whole_spans(0, in_vectors(size) if a.group_size == 1 else 0):
                lanes[at] = values[at]
            for entry in range(size if a.group_size > 1 else 0):
                for at in whole_spans(0, in_vectors(a.group_size)):
                    (lanes + entry * a.group_size)[at] = values[entry]


@helper
def apply_parameters(a: Arguments, strip: Strip, terms: Terms, affine: Affine) -> None:
    channels = strip.lanes // a.fold
    for repeat in range(a.fold):
        first = repeat * channels
        for at in spans(0, channels, None):
            weight = (a.weight + strip.parameter)[at] if a.weight else filled(a.x, 1.0)
            bias = (a.bias + strip.parameter)[at] if a.bias else filled(a.x, 0.0)
            (affine.weight + first)[at] = weight
            (affine.slope + first)[at] = (terms.slope + first)[at] * weight
            (affine.intercept + first)[at] = (terms.intercept + first)[at] * weight + bias
