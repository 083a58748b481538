"""Merge the partial results of programs, in a fixed order and in float64.

Partials are float32 tables, one after another. Each is (runs, results, size), and a result merges
its `size` entries of every run. These kernels touch nothing but the tables.

Loops are `while` loops throughout: with NumPy 2.4, Triton 3.6 cannot interpret `range(tensor)`.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .arithmetic import program, ratio
from .launch import kernel, launch
from .plan import Geometry, power_of_two
from .terms import DIVISOR, term
from .tiles import disguised, size

_TILE, _WARPS = 1024, 8
_FEWEST_PROGRAMS = 128  # about one for each multiprocessor of a large GPU


class Merge(NamedTuple):
    """Sizes are `disguised`. A tile is `ENTRIES` entries of each of `RESULTS` results."""

    partials: Any
    results: Any
    entries: Any  # of one result: runs · size
    size: Any
    ENTRIES: Any
    RESULTS: Any


def merge(function: Any, partials: Tensor, results: int, size: int, *arguments: Any) -> None:
    """Launch `function(first, merge, *arguments)` on tables stacked along the first dimension."""
    entries = partials.numel() // (len(partials) * results)
    share = power_of_two(results) // _FEWEST_PROGRAMS
    across = 1 if share < 8 else 8 if share < 64 else 64
    tile = (1, _WARPS * 32) if entries <= 4 else (_TILE // across, across)
    layout = Merge(partials, *map(disguised, (results, entries, size)), *map(tl.constexpr, tile))
    launch(function, partials.device, -(-results // tile[1]), _WARPS, layout, *arguments)


@triton.jit
def own_results(first: tl.tensor, merge: Merge) -> tuple[tl.tensor, tl.tensor]:
    result = program(first) * merge.RESULTS + tl.arange(0, merge.RESULTS)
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
def entries_from(merge: Merge, result: tl.tensor, start: tl.tensor) -> Entries:
    results, entries, run = size(merge.results), size(merge.entries), size(merge.size)
    entry = start + tl.arange(0, merge.ENTRIES)[:, None]
    offset = ((entry // run).to(tl.int64) * results + result) * run + entry % run
    inside = (entry < entries) & (result < results)
    return Entries(merge.partials + offset, inside, entries.to(tl.int64) * results)


@triton.jit
def read_table(entries: Entries, TABLE: tl.constexpr, NONE: tl.constexpr = 0.0) -> tl.tensor:
    return tl.load(entries.pointers + entries.step * TABLE, entries.inside, NONE).to(tl.float64)


@triton.jit
def _sums(merge: Merge, result: tl.tensor, PAIR: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    ones, others, start = blank(merge), blank(merge), merge.entries * 0
    while start < size(merge.entries):
        entries = entries_from(merge, result, start)
        ones += read_table(entries, 0)
        if PAIR:
            others += read_table(entries, 1)
        start += merge.ENTRIES
    return tl.sum(ones, 0), tl.sum(others, 0)


@kernel
def add_up(first: tl.int64, merge: Merge, sums: tl.tensor, other_sums: "tl.tensor | None") -> None:
    result, inside = own_results(first, merge)
    ones, others = _sums(merge, result, other_sums is not None)
    tl.store(sums + result, ones.to(tl.float32), inside)
    if other_sums is not None:
        tl.store(other_sums + result, others.to(tl.float32), inside)


@kernel
def average(first: tl.int64, merge: Merge, terms: tl.tensor, projections: tl.tensor) -> None:
    result, inside = own_results(first, merge)
    along_ones, along_output = _sums(merge, result, True)
    divisor = tl.load(term(terms, result, DIVISOR), inside).to(tl.float64)
    tl.store(projections + 2 * result, ratio(along_ones, divisor), inside)
    tl.store(projections + 2 * result + 1, ratio(along_output, divisor), inside)


def totals(partials: Tensor, results: int) -> tuple[Tensor, Tensor]:
    """The float32 sums of two tables. A second one that is absent sums to zeros."""
    sums, pair = partials.new_empty(results), len(partials) > 1
    others = torch.empty_like(sums) if pair else torch.zeros_like(sums)
    merge(add_up, partials, results, 1, sums, others if pair else None)
    return sums, others


def means(
    partials: Tensor, terms: Tensor, geometry: Geometry, dtype: torch.dtype = torch.float32
) -> Tensor:
    """The projections: two tables' sums for each statistic, over its divisor."""
    projections = terms.new_empty((geometry.statistics, 2), dtype=dtype)
    merge(average, partials, geometry.statistics, geometry.size, terms, projections)
    return projections
