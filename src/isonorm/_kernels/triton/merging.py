"""Merge the partial results of programs, in a fixed order and in float64.

Partials are float32 tables, one after another. Each is (runs, results, size), and a result merges
its `size` entries of every run. These kernels touch nothing but the tables.

In a packed batch a run is a slice, and holds only the results of its sample.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Data, disguised, size
from .arithmetic import inverse_power, narrowed, program, ratio
from .launch import kernel
from .moments import reciprocal
from .running import Update, update_running
from .terms import COUNT

WARPS, _TILE = 2, 256  # a merge waits mostly for its sums across warps
_FEWEST_PROGRAMS = 128  # about one for each multiprocessor of a large GPU


class Merge(NamedTuple):
    """Sizes are `disguised`. A tile is `ENTRIES` entries of each of `RESULTS` results."""

    results: tl.tensor
    entries: tl.tensor  # of one result: runs · size
    size: tl.tensor
    programs: tl.tensor
    groups: tl.tensor  # the results of a sample, if `PACKED`
    PACKED: tl.constexpr
    ENTRIES: tl.constexpr
    RESULTS: tl.constexpr


def merge_of(results: int, entries: int, size: int = 1, groups: int = 0) -> tuple[Merge, int]:
    """A merge's sizes and tiles, and the number of its programs."""
    across = 1 if results < 4 * _FEWEST_PROGRAMS else 2 if results < 32 * _FEWEST_PROGRAMS else 16
    programs = -(-results // across)
    sizes = [*map(disguised, (results, entries, size, programs, groups))]
    return Merge(*sizes, *map(tl.constexpr, (groups > 0, _TILE // across, across))), programs


@triton.jit
def results_of(number: tl.tensor, merge: Merge) -> tuple[tl.tensor, tl.tensor]:
    result = number * merge.RESULTS + tl.arange(0, merge.RESULTS)
    return result, result < size(merge.results)


@triton.jit
def blank(merge: Merge) -> tl.tensor:
    return tl.zeros([merge.ENTRIES, merge.RESULTS], tl.float64)


class Entries(NamedTuple):
    """A tile of the first table, and the distance to the same tile of the next."""

    pointers: tl.tensor
    inside: tl.tensor
    step: tl.tensor


@triton.jit
def _runs_of(merge: Merge, data: Data, result: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """In a packed batch: each result's first run, and its entries."""
    place, inside = data.firsts + result // size(merge.groups), result < size(merge.results)
    first = tl.load(place, inside, 0)
    return first, (tl.load(place + 1, inside, 0) - first) * size(merge.size)


@triton.jit
def most_entries(merge: Merge, data: Data, result: tl.tensor) -> tl.tensor:
    if merge.PACKED:
        return tl.max(_runs_of(merge, data, result)[1], 0)
    else:
        return size(merge.entries)


@triton.jit
def entries_from(
    merge: Merge, data: Data, partials: tl.tensor, result: tl.tensor, start: tl.tensor
) -> Entries:
    results, entries, run = size(merge.results), size(merge.entries), size(merge.size)
    entry = start + tl.arange(0, merge.ENTRIES)[:, None]
    if merge.PACKED:
        first, own = _runs_of(merge, data, result)
        groups = size(merge.groups)
        offset = ((first + entry // run) * groups + result % groups) * run + entry % run
        return Entries(partials + offset, entry < own, entries.to(tl.int64) * groups)
    else:
        offset = ((entry // run).to(tl.int64) * results + result) * run + entry % run
        inside = (entry < entries) & (result < results)
        return Entries(partials + offset, inside, entries.to(tl.int64) * results)


@triton.jit
def read_table(entries: Entries, TABLE: tl.constexpr, NONE: tl.constexpr = 0.0) -> tl.tensor:
    return tl.load(entries.pointers + entries.step * TABLE, entries.inside, NONE).to(tl.float64)


@triton.jit
def summed_table(
    merge: Merge, data: Data, partials: tl.tensor, result: tl.tensor, TABLE: tl.constexpr
) -> tl.tensor:
    sums, start = blank(merge), merge.entries * 0
    stop = most_entries(merge, data, result)
    while start < stop:
        sums += read_table(entries_from(merge, data, partials, result, start), TABLE)
        start += merge.ENTRIES
    return tl.sum(sums, 0)


class MomentsMerge(NamedTuple):
    merge: Merge
    update: Update
    floor: tl.tensor
    TRACKS: tl.constexpr
    RULE: tl.constexpr


@triton.jit
def write_statistics(
    sizes: MomentsMerge,
    data: Data,
    result: tl.tensor,
    count: tl.tensor,
    mean: tl.tensor,
    squares: tl.tensor,
) -> None:
    """Into a table of either precision."""
    rows, floor = size(sizes.merge.results).to(tl.int64), tl.full([1], sizes.floor, tl.float32)
    rstd, divisor = reciprocal(count, squares, floor.to(tl.float64), sizes.RULE)
    std, IS_WIDE = tl.sqrt(ratio(squares, count)), data.table.dtype.element_ty == tl.float64
    values = (
        divisor,
        mean,
        tl.where(IS_WIDE, std, mean - mean.to(tl.float32).to(tl.float64)),
        rstd,
        std,
    )
    for row in tl.static_range(
        5 if sizes.TRACKS and data.table.dtype.element_ty == tl.float32 else 4
    ):
        tl.store(data.table + row * rows + result, values[row], result < rows)


@triton.jit
def _read_moments(merge: Merge, data: Data, result: tl.tensor, start: tl.tensor) -> tl.tuple:
    """Counts, means and squares: from programs' `Moments`, or from ranks' float64 tables."""
    entries = entries_from(merge, data, data.partials, result, start)
    if data.partials.dtype.element_ty == tl.float64:
        rows, rank = size(merge.results).to(tl.int64), start + tl.arange(0, merge.ENTRIES)[:, None]
        entries = Entries(entries.pointers + 3 * rank * rows, entries.inside, rows)
        seen, std = read_table(entries, 0), read_table(entries, 2)
        return seen, read_table(entries, 1), seen * std * std
    else:
        unit = inverse_power(read_table(entries, 1, 1.0).to(tl.float32)).to(tl.float64)
        mean = (read_table(entries, 2) + read_table(entries, 3)) * unit
        return read_table(entries, 0), mean, read_table(entries, 4) * unit * unit


@kernel
def merge_moments(first: tl.int64, sizes: MomentsMerge, data: Data) -> None:
    """A norm's table. Batch norm's running statistics are updated too."""
    result, inside = results_of(program(first), sizes.merge)
    mean, stop = (
        tl.zeros([sizes.merge.RESULTS], tl.float64),
        most_entries(sizes.merge, data, result),
    )
    for _ in tl.static_range(2):  # find the mean, and then sum the squares about it
        counts, sums, squares, start = (
            blank(sizes.merge),
            blank(sizes.merge),
            blank(sizes.merge),
            sizes.merge.entries * 0,
        )
        while start < stop:
            seen, own_mean, own_squares = _read_moments(sizes.merge, data, result, start)
            step = own_mean - mean
            counts += seen
            sums += seen * step
            squares += own_squares + seen * step * step
            start += sizes.merge.ENTRIES
        count, excess = tl.sum(counts, 0), tl.sum(sums, 0)
        mean += ratio(excess, count)
        spread = tl.sum(squares, 0) - ratio(excess * excess, count)
    spread = tl.where(spread < 0.0, 0.0, spread)
    write_statistics(sizes, data, result, count, mean, spread)
    if data.running_mean is not None:
        update_running(
            sizes.update, data, result, inside & (count > 1.0), mean, spread / (count - 1.0)
        )


class GradientMerge(NamedTuple):
    """Two merges in one launch. The first programs take the parameters, and the rest the lines."""

    parameters: Merge
    projections: Merge
    FIRST_TABLE: tl.constexpr  # of the projections' two, in `partials`
    HAS_BIAS: tl.constexpr


@kernel
def merge_gradient(first: tl.int64, sizes: GradientMerge, data: Data) -> None:
    number = program(first) - size(sizes.parameters.programs)
    if data.weight_grad is not None:
        if number < 0:
            _add_up_parameters(program(first), sizes, data)
    if data.table is not None:
        if number >= 0:
            result, inside = results_of(number, sizes.projections)
            rows = size(sizes.projections.results).to(tl.int64)
            divisor = tl.load(data.statistics + COUNT * rows + result, inside, 0.0).to(tl.float64)
            for row in tl.static_range(2):
                sums = summed_table(
                    sizes.projections, data, data.partials, result, sizes.FIRST_TABLE + row
                )
                tl.store(data.table + row * rows + result, ratio(sums, divisor), inside)


@triton.jit
def _add_up_parameters(number: tl.tensor, sizes: GradientMerge, data: Data) -> None:
    result, inside = results_of(number, sizes.parameters)
    DTYPE: tl.constexpr = data.weight_grad.dtype.element_ty
    sums = summed_table(sizes.parameters, data, data.parameter_partials, result, 0)
    tl.store(data.weight_grad + result, narrowed(sums.to(tl.float32), DTYPE), inside)
    if sizes.HAS_BIAS:
        sums = summed_table(sizes.parameters, data, data.parameter_partials, result, 1)
        tl.store(data.bias_grad + result, narrowed(sums.to(tl.float32), DTYPE), inside)
