"""Merge the partial results of programs, in a fixed order and in float64.

`partials` is float32, of shape (kinds of sum, runs, results, run_size). A *result* is a statistic,
or a parameter's gradient. It merges its *entries*: the `run_size` neighbours that it has in each
run. For a group norm's statistics, a run is a part and `run_size` is the channels of a group.

In a packed batch a run is a slice, and holds only the results of its own sample.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Pointers, decode
from .arithmetic import inverse_power, program_id, rounded_to, safe_div
from .launch import kernel
from .moments import rstd_and_divisor
from .running import Update, update_running
from .table import COUNT

WARPS, _TILE = 2, 256  # both small, because a merge waits mostly for its sums across warps
_FEWEST_PROGRAMS = 128  # about one for each multiprocessor of a large GPU


class Merge(NamedTuple):
    """The scalars of a merge. A tile is `ENTRIES` entries of each of `RESULTS` results."""

    results: tl.tensor
    entries: tl.tensor  # of one result: runs · run_size
    run_size: tl.tensor
    programs: tl.tensor
    groups: tl.tensor  # the results of a sample, if `PACKED`
    PACKED: tl.constexpr
    ENTRIES: tl.constexpr
    RESULTS: tl.constexpr


def merge_of(results: int, entries: int, run_size: int = 1, groups: int = 0) -> Merge:
    across = 1 if results < 4 * _FEWEST_PROGRAMS else 2 if results < 32 * _FEWEST_PROGRAMS else 16
    programs = -(-results // across)
    return Merge(results, entries, run_size, programs, groups, groups > 0, _TILE // across, across)


@triton.jit
def results_of(program: tl.tensor, merge: Merge) -> tuple[tl.tensor, tl.tensor]:
    result = program * merge.RESULTS + tl.arange(0, merge.RESULTS)
    return result, result < decode(merge.results)


@triton.jit
def zero_entries(merge: Merge) -> tl.tensor:
    return tl.zeros([merge.ENTRIES, merge.RESULTS], tl.float64)


class Entries(NamedTuple):
    """A tile of the first kind of sum, and the stride to the same tile of the next kind."""

    pointers: tl.tensor
    inside: tl.tensor
    stride: tl.tensor


@triton.jit
def _runs_of(merge: Merge, ptrs: Pointers, result: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """In a packed batch: each result's first run, and the number of its entries."""
    bounds = ptrs.first_slices + result // decode(merge.groups)
    inside = result < decode(merge.results)
    first = tl.load(bounds, inside, 0)
    return first, (tl.load(bounds + 1, inside, 0) - first) * decode(merge.run_size)


@triton.jit
def most_entries(merge: Merge, ptrs: Pointers, result: tl.tensor) -> tl.tensor:
    if merge.PACKED:
        return tl.max(_runs_of(merge, ptrs, result)[1], 0)
    else:
        return decode(merge.entries)


@triton.jit
def entries_from(
    merge: Merge, ptrs: Pointers, partials: tl.tensor, result: tl.tensor, start: tl.tensor
) -> Entries:
    results, entries, size = decode(merge.results), decode(merge.entries), decode(merge.run_size)
    entry = start + tl.arange(0, merge.ENTRIES)[:, None]
    if merge.PACKED:
        first, count = _runs_of(merge, ptrs, result)
        groups = decode(merge.groups)
        offset = ((first + entry // size) * groups + result % groups) * size + entry % size
        return Entries(partials + offset, entry < count, entries.to(tl.int64) * groups)
    else:
        offset = ((entry // size).to(tl.int64) * results + result) * size + entry % size
        inside = (entry < entries) & (result < results)
        return Entries(partials + offset, inside, entries.to(tl.int64) * results)


@triton.jit
def load_entries(entries: Entries, KIND: tl.constexpr, OTHER: tl.constexpr = 0.0) -> tl.tensor:
    return tl.load(entries.pointers + entries.stride * KIND, entries.inside, OTHER).to(tl.float64)


@triton.jit
def sum_entries(
    merge: Merge, ptrs: Pointers, partials: tl.tensor, result: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    sums, start = zero_entries(merge), merge.entries * 0  # a 0 of the counter's dtype
    stop = most_entries(merge, ptrs, result)
    while start < stop:
        sums += load_entries(entries_from(merge, ptrs, partials, result, start), KIND)
        start += merge.ENTRIES
    return tl.sum(sums, 0)


class MomentsMerge(NamedTuple):
    merge: Merge
    update: Update
    floor: tl.tensor  # this and the next two are as in `Config`
    TRACKS: tl.constexpr
    RULE: tl.constexpr


@triton.jit
def _load_moments(merge: Merge, ptrs: Pointers, result: tl.tensor, start: tl.tensor) -> tl.tuple:
    """A tile each of counts, means and sums of squares."""
    entries = entries_from(merge, ptrs, ptrs.partials, result, start)
    if ptrs.partials.dtype.element_ty == tl.float64:  # the tables of all ranks: (ranks, 4, results)
        stride = decode(merge.results).to(tl.int64)
        rank = start + tl.arange(0, merge.ENTRIES)[:, None]
        entries = Entries(entries.pointers + 3 * rank * stride, entries.inside, stride)
        count, std = load_entries(entries, 0), load_entries(entries, 2)
        return count, load_entries(entries, 1), count * std * std
    else:  # the five fields of `Moments`
        unscale = inverse_power(load_entries(entries, 1, 1.0).to(tl.float32)).to(tl.float64)
        mean = (load_entries(entries, 2) + load_entries(entries, 3)) * unscale
        return load_entries(entries, 0), mean, load_entries(entries, 4) * unscale * unscale


@kernel
def merge_moments(first: tl.int64, scalars: MomentsMerge, ptrs: Pointers) -> None:
    """Store a norm's table, in either precision. Batch norm's buffers are updated too."""
    result, inside = results_of(program_id(first), scalars.merge)
    mean = tl.zeros([scalars.merge.RESULTS], tl.float64)
    stop = most_entries(scalars.merge, ptrs, result)
    for _ in tl.static_range(2):  # find the mean, and then sum the squares about it
        zeros = zero_entries(scalars.merge)
        counts, sums, squares, start = zeros, zeros, zeros, scalars.merge.entries * 0
        while start < stop:
            part_count, part_mean, part_squares = _load_moments(scalars.merge, ptrs, result, start)
            delta = part_mean - mean
            counts += part_count
            sums += part_count * delta
            squares += part_squares + part_count * delta * delta
            start += scalars.merge.ENTRIES
        count, excess = tl.sum(counts, 0), tl.sum(sums, 0)
        mean += safe_div(excess, count)
        sum_squares = tl.sum(squares, 0) - safe_div(excess * excess, count)
    sum_squares = tl.where(sum_squares < 0.0, 0.0, sum_squares)

    IS_WIDE: tl.constexpr = ptrs.table.dtype.element_ty == tl.float64
    results = decode(scalars.merge.results).to(tl.int64)
    floor = tl.full([1], scalars.floor, tl.float32).to(tl.float64)
    rstd, divisor = rstd_and_divisor(count, sum_squares, floor, scalars.RULE)
    std = tl.sqrt(safe_div(sum_squares, count))
    std_or_remainder = tl.where(IS_WIDE, std, mean - mean.to(tl.float32).to(tl.float64))
    rows = divisor, mean, std_or_remainder, rstd, std
    for row in tl.static_range(5 if scalars.TRACKS and not IS_WIDE else 4):
        tl.store(ptrs.table + row * results + result, rows[row], result < results)
    if ptrs.running_mean is not None:
        moves = inside & (count > 1.0)
        update_running(scalars.update, ptrs, result, moves, mean, sum_squares / (count - 1.0))


class GradientMerge(NamedTuple):
    """Two merges in one launch: its first programs do the parameters, the rest the projections."""

    parameters: Merge
    projections: Merge
    FIRST_KIND: tl.constexpr  # of the two kinds of sum in `partials` that the projections use
    HAS_BIAS: tl.constexpr


@kernel
def merge_gradient(first: tl.int64, scalars: GradientMerge, ptrs: Pointers) -> None:
    program = program_id(first) - decode(scalars.parameters.programs)
    if ptrs.weight_grad is not None:
        if program < 0:
            _merge_parameters(program_id(first), scalars, ptrs)
    if ptrs.table is not None:
        if program >= 0:
            result, inside = results_of(program, scalars.projections)
            stride = decode(scalars.projections.results).to(tl.int64)
            divisor = tl.load(ptrs.statistics + COUNT * stride + result, inside, 0.0).to(tl.float64)
            for row in tl.static_range(2):
                sums = sum_entries(
                    scalars.projections, ptrs, ptrs.partials, result, scalars.FIRST_KIND + row
                )
                tl.store(ptrs.table + row * stride + result, safe_div(sums, divisor), inside)


@triton.jit
def _merge_parameters(program: tl.tensor, scalars: GradientMerge, ptrs: Pointers) -> None:
    result, inside = results_of(program, scalars.parameters)
    DTYPE: tl.constexpr = ptrs.weight_grad.dtype.element_ty
    sums = sum_entries(scalars.parameters, ptrs, ptrs.parameter_partials, result, 0)
    tl.store(ptrs.weight_grad + result, rounded_to(sums.to(tl.float32), DTYPE), inside)
    if scalars.HAS_BIAS:
        sums = sum_entries(scalars.parameters, ptrs, ptrs.parameter_partials, result, 1)
        tl.store(ptrs.bias_grad + result, rounded_to(sums.to(tl.float32), DTYPE), inside)
