"""From a task's statistics to the coefficients that its data is written with.

With d = x · rescale − centre, forward has x̂ = d · slope + intercept, and backward has
dx = (g·w − d · grad_slope − grad_intercept) · rstd. The rescale is a power of two that keeps all of
this in range, so d is exact where it cancels. The intercept carries the bits of the mean that the
centre cannot hold.
"""

from typing import Any, NamedTuple

from isonorm._core.statistics import CENTRED, COUNT, MEAN, RSTD, STD

from .arguments import Arguments
from .compiler import helper, inline
from .moments import finalized, merged, moments_in
from .simd.functions import (
    at_least,
    at_most,
    choose,
    every,
    inverse_power,
    magnitude,
    power_of_two_below,
    sqrt,
)
from .simd.lanes import in_full, spans
from .simd.pointers import Pointer, filled
from .simd.vectors import wide
from .tasks import MERGE, Task


class Terms(NamedTuple):
    """An array of each, with room for whole vectors."""

    rescale: Pointer
    centre: Pointer
    slope: Pointer
    intercept: Pointer
    rstd: Pointer
    grad_slope: Pointer
    grad_intercept: Pointer


TERM_ROWS = len(Terms._fields)


@inline
def terms_in(row: Pointer, pitch: int) -> Terms:
    return Terms(
        row, row + pitch, row + 2 * pitch, row + 3 * pitch, row + 4 * pitch, row + 5 * pitch,
        row + 6 * pitch,
    )  # fmt: skip


@inline
def _write_terms(a: Arguments, terms: Terms, entry: Any, mean: Any, rstd: Any) -> None:
    rescale, slope = wide(1.0), rstd
    is_moderate = ((rstd > 2.0**-8) & (rstd < 2.0**20)) | (rstd == 0.0)
    if not every(is_moderate):
        limit = 2.0**1000 if a.float64 else 2.0**120
        room = inverse_power(power_of_two_below(at_most(at_least(magnitude(mean), 1.0), limit)))
        wanted = at_least(at_most(rstd, room * limit), 1.0 / limit)
        rescale = choose(is_moderate, 1.0, power_of_two_below(at_most(wanted, limit)))
        # A slope gets this large only where every d is 0.
        slope = at_most(rstd * inverse_power(rescale), limit if a.float64 else 2.0**64)
    centre = filled(a.x, mean * rescale)
    terms.rescale[entry], terms.centre[entry], terms.rstd[entry] = rescale, centre, rstd
    terms.slope[entry], terms.intercept[entry] = slope, (centre - mean * rescale) * slope


@helper
def find_forward_terms(a: Arguments, task: Task, partials: int, terms: Terms) -> None:
    """From so many `partials`, from running statistics, or from a given table."""
    rows, given, table = a.all_statistics, a.statistics + task.statistic, a.table + task.statistic
    for at in spans(0, task.size, None):
        count = std = wide(0.0)
        if a.stages & MERGE:
            moments = merged(task.partials, partials, a.pitch, in_full(at))
            count, mean, std, rstd = finalized(a, moments)
        elif a.per_channel and a.frozen and a.running_mean:
            mean = wide((a.running_mean + task.statistic)[at])
            rstd = 1.0 / sqrt(wide((a.running_var + task.statistic)[at]) + a.eps)
        else:
            mean, rstd = (given + MEAN * rows)[at], (given + RSTD * rows)[at]
        if a.table and task.records and (a.stages & MERGE or not a.frames):
            (table + COUNT * rows)[at], (table + MEAN * rows)[at] = count, mean
            (table + STD * rows)[at], (table + RSTD * rows)[at] = std, rstd
        _write_terms(a, terms, in_full(at), mean, rstd)


@helper
def read_terms(a: Arguments, task: Task, terms: Terms) -> None:
    rows, given = a.all_statistics, a.statistics + task.statistic
    for at in spans(0, task.size, None):
        _write_terms(a, terms, in_full(at), (given + MEAN * rows)[at], (given + RSTD * rows)[at])


@helper
def find_backward_terms(a: Arguments, task: Task, partials: int, terms: Terms) -> None:
    """From so many `partials`, which hold Σg·w and Σg·w·d as their sums, or from projections."""
    rows, given, table = a.all_statistics, a.projections + task.statistic, a.table + task.statistic
    for at in spans(0, task.size, None):
        entry = in_full(at)
        slope, intercept = terms.slope[entry], terms.intercept[entry]
        along_ones = along_output = wide(0.0)
        if a.stages & MERGE:
            for index in range(partials):
                part = moments_in(task.partials, index, a.pitch)
                along_ones, along_output = (
                    along_ones + part.sum1[entry],
                    along_output + part.sum2[entry],
                )
            count = (a.statistics + (COUNT * rows + task.statistic))[at]
            share = choose(count == 0.0, 0.0, 1.0 / count)
            along_output = along_output * slope
            if a.rule == CENTRED:
                along_output, along_ones = along_output + along_ones * intercept, along_ones * share
            else:
                along_ones = wide(0.0)
            along_output *= share
        elif a.projections:
            along_ones, along_output = given[at], (given + rows)[at]
        if a.table and task.records:
            table[at], (table + rows)[at] = along_ones, along_output
        if a.frozen:
            along_ones = along_output = wide(0.0)
        terms.grad_slope[entry] = along_output * slope
        terms.grad_intercept[entry] = along_ones + along_output * intercept
