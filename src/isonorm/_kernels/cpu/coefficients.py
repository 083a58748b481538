"""From a task's statistics to the coefficients that its data is written with.

    d  = x · rescale − centre
    x̂  = d · slope + intercept
    dx = (g·w − d · grad_slope − grad_intercept) · rstd

`rescale` is usually 1, and otherwise a power of two that keeps all of this in range. `centre` is
the rescaled mean, rounded to the precision of the data, so d is exact where it cancels. `intercept`
makes up for that rounding.
"""

from typing import NamedTuple

from isonorm._core.statistics import CENTRED, COUNT, MEAN, RSTD, STD

from .arguments import COMBINE, Arguments
from .compiler import helper, inline
from .moments import finalized, merged, moments_in
from .simd.functions import (
    at_least,
    at_most,
    choose,
    inverse_power,
    magnitude,
    power_of_two_below,
    sqrt,
)
from .simd.moves import Span
from .simd.pointers import Pointer, vector_like
from .simd.spans import as_whole, spans
from .simd.vectors import Vector, every, wide
from .tasks import Task


class Coefficients(NamedTuple):
    """Arrays with an entry for each statistic or lane of a task, padded to whole vectors."""

    rescale: Pointer
    centre: Pointer
    slope: Pointer
    intercept: Pointer
    rstd: Pointer
    grad_slope: Pointer
    grad_intercept: Pointer


COEFFICIENT_ROWS = len(Coefficients._fields)


@inline
def coefficients_in(row: Pointer, pitch: int) -> Coefficients:
    return Coefficients(
        row, row + pitch, row + 2 * pitch, row + 3 * pitch, row + 4 * pitch, row + 5 * pitch,
        row + 6 * pitch,
    )  # fmt: skip


@inline
def _set_coefficients(
    a: Arguments, coeffs: Coefficients, entry: Span, mean: Vector, rstd: Vector
) -> None:
    rescale, slope = wide(1.0), rstd
    is_moderate = ((rstd > 2.0**-8) & (rstd < 2.0**20)) | (rstd == 0.0)
    if not every(is_moderate):
        limit = 2.0**1000 if a.is_float64 else 2.0**120
        # A rescale near rstd brings d near 1, but the rescaled mean must stay below the limit.
        mean_power = power_of_two_below(at_most(at_least(magnitude(mean), 1.0), limit))
        wanted = at_least(at_most(rstd, inverse_power(mean_power) * limit), 1.0 / limit)
        rescale = choose(is_moderate, 1.0, power_of_two_below(at_most(wanted, limit)))
        # A slope gets this large only where every d is 0.
        slope = at_most(rstd * inverse_power(rescale), limit if a.is_float64 else 2.0**64)
    centre = vector_like(a.x, mean * rescale)
    coeffs.rescale[entry], coeffs.centre[entry], coeffs.rstd[entry] = rescale, centre, rstd
    coeffs.slope[entry], coeffs.intercept[entry] = slope, (centre - mean * rescale) * slope


@helper
def forward_coefficients(a: Arguments, task: Task, parts: int, coeffs: Coefficients) -> None:
    """From the partials of so many `parts`, from running statistics, or from a given table.

    The statistics also go to `a.table`, unless a causal norm is only reading its own table back.
    """
    stride = a.all_statistics
    given, table = a.statistics + task.statistic, a.table + task.statistic
    for at in spans(0, task.size):
        count = std = wide(0.0)
        if a.stages & COMBINE:
            moments = merged(task.partials, parts, a.pitch, as_whole(at))
            count, mean, std, rstd = finalized(a, moments)
        elif a.per_channel and a.frozen and a.running_mean:
            mean = wide((a.running_mean + task.statistic)[at])
            rstd = 1.0 / sqrt(wide((a.running_var + task.statistic)[at]) + a.eps)
        else:
            mean, rstd = (given + MEAN * stride)[at], (given + RSTD * stride)[at]
        if a.table and task.records and (a.stages & COMBINE or not a.frames):
            (table + COUNT * stride)[at], (table + MEAN * stride)[at] = count, mean
            (table + STD * stride)[at], (table + RSTD * stride)[at] = std, rstd
        _set_coefficients(a, coeffs, as_whole(at), mean, rstd)


@helper
def saved_coefficients(a: Arguments, task: Task, coeffs: Coefficients) -> None:
    """Forward's coefficients again, from the statistics that it saved."""
    stride, given = a.all_statistics, a.statistics + task.statistic
    for at in spans(0, task.size):
        mean, rstd = (given + MEAN * stride)[at], (given + RSTD * stride)[at]
        _set_coefficients(a, coeffs, as_whole(at), mean, rstd)


@helper
def backward_coefficients(a: Arguments, task: Task, parts: int, coeffs: Coefficients) -> None:
    """`grad_slope` and `grad_intercept`, from partials of Σg·w and Σg·w·d, or from projections.

    The projections `along_ones` and `along_output` are the means of g·w and of g·w·x̂.
    """
    stride = a.all_statistics
    given, table = a.projections + task.statistic, a.table + task.statistic
    for at in spans(0, task.size):
        entry = as_whole(at)
        slope, intercept = coeffs.slope[entry], coeffs.intercept[entry]
        along_ones = along_output = wide(0.0)
        if a.stages & COMBINE:
            for index in range(parts):
                part = moments_in(task.partials, index, a.pitch)
                along_ones += part.sum1[entry]
                along_output += part.sum2[entry]
            count = (a.statistics + (COUNT * stride + task.statistic))[at]
            inverse_count = choose(count == 0.0, 0.0, 1.0 / count)
            along_output *= slope
            if a.rule == CENTRED:
                along_output += along_ones * intercept
                along_ones *= inverse_count
            else:
                along_ones = wide(0.0)
            along_output *= inverse_count
        elif a.projections:
            along_ones, along_output = given[at], (given + stride)[at]
        if a.table and task.records:
            table[at], (table + stride)[at] = along_ones, along_output
        if a.frozen:
            along_ones = along_output = wide(0.0)
        coeffs.grad_slope[entry] = along_output * slope
        coeffs.grad_intercept[entry] = along_ones + along_output * intercept
