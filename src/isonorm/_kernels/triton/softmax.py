"""Softmax and its logarithm. A row that is all padding or −inf has no probability anywhere.

Whole rows take one launch. Longer ones take three: for their tiles, the merge, and the output.
"""

import math

import triton
import triton.language as tl

from .arguments import Data, View, size
from .arithmetic import program
from .launch import kernel
from .merging import Merge, blank, entries_from, most_entries, read_table, results_of, summed_table
from .terms import table_rows
from .tiles import (
    Lines,
    Tile,
    by_line,
    largest,
    lines_at,
    place,
    read,
    tile_at,
    total,
    weighted,
    write_partials,
    write_to,
)

_NOTHING = tl.constexpr(-math.inf)


@triton.jit
def _own_tile(
    first: tl.tensor, view: View, data: Data, WHOLE: tl.constexpr
) -> tuple[Lines, Tile, tl.tensor]:
    block, part = place(first, view, WHOLE)
    lines = lines_at(view, data, block)
    return lines, tile_at(view, data, lines, part), part


@triton.jit
def _logits(view: View, data: Data, tile: Tile) -> tl.tensor:
    return tl.where(tile.valid, read(view, tile, data.x), _NOTHING)


@triton.jit
def _shift(peak: tl.tensor) -> tl.tensor:
    return tl.where(peak == _NOTHING, 0.0, peak)


@triton.jit
def _mass(view: View, powers: tl.tensor) -> tl.tensor:
    """A GPU chooses the order of a sum, and the peak's 1 could swallow every term after it.

    So the terms are rounded to multiples of 2⁻¹⁴, which add up exactly in any order, and what that
    leaves of them is summed apart.
    """
    coarse = (powers + 512.0) - 512.0
    return total(view, coarse) + total(view, powers - coarse)


@triton.jit
def _given(view: View, data: Data, lines: Lines, ROW: tl.constexpr) -> tl.tensor:
    return tl.load(data.statistics + ROW * table_rows(view) + lines.statistic, lines.present)


@kernel
def softmax_forward(first: tl.int64, view: View, data: Data) -> None:
    """Whole rows, or else tiles of rows whose statistics are given."""
    lines, tile, _ = _own_tile(first, view, data, data.statistics is None)
    logits = _logits(view, data, tile)
    peak = largest(view, logits) if data.statistics is None else _given(view, data, lines, 0)
    logits -= by_line(view, _shift(peak))
    powers = tl.exp(logits)
    mass = _mass(view, powers) if data.statistics is None else _given(view, data, lines, 1)
    mass = tl.where(mass == 0.0, 1.0, mass)
    if view.LOG:
        write_to(data.out, data, tile, logits - by_line(view, tl.log(mass)), _NOTHING)
    else:
        write_to(
            data.out,
            data,
            tile,
            powers * by_line(view, tl.div_rn(tl.full([1], 1.0, tl.float32), mass)),
        )


@kernel
def softmax_backward(first: tl.int64, view: View, data: Data) -> None:
    """dx = y · (g − Σg·y), or for the logarithm dx = g − exp(y) · Σg.

    Tiles of rows take two launches: to write `partials`, and to use their sums as `statistics`.
    Those also count the outputs above −inf.
    """
    lines, tile, part = _own_tile(
        first, view, data, data.statistics is None and data.partials is None
    )
    g, output = read(view, tile, data.grad), read(view, tile, data.x)
    if data.statistics is not None:
        grad_sum, count = _given(view, data, lines, 0), _given(view, data, lines, 1)
    else:
        grad_sum = total(view, g if view.LOG else g * output)
        count = grad_sum
        if view.LOG:
            count = total(view, (tile.valid & ~(output == _NOTHING)).to(tl.float32))
    if data.partials is not None:
        write_partials(view, data, lines, part, (grad_sum, count))
    elif view.LOG:
        dx = g - tl.exp(output) * by_line(view, grad_sum)
        write_to(data.out, data, tile, tl.where(by_line(view, count == 0.0), 0.0, dx))
    else:
        write_to(data.out, data, tile, output * (g - by_line(view, grad_sum)))


@kernel
def merge_sums(first: tl.int64, merge: Merge, data: Data) -> None:
    row, inside = results_of(program(first), merge)
    for table in tl.static_range(2):
        sums = summed_table(merge, data, data.partials, row, table)
        tl.store(data.table + table * size(merge.results).to(tl.int64) + row, sums, inside)


@kernel
def sum_masses(first: tl.int64, view: View, data: Data) -> None:
    """Of each tile: the peak and Σ exp(x − peak), then Σ weight · (peak − x) and Σ weight."""
    lines, tile, part = _own_tile(first, view, data, False)
    logits = _logits(view, data, tile)
    peak = largest(view, logits)
    logits -= by_line(view, _shift(peak))
    gaps, weights = tl.zeros_like(peak), tl.zeros_like(peak)
    if view.GAPS:
        ones = weighted(view, data, lines, tile, tl.full([1, 1], 1.0, tl.float32))
        gaps = total(view, tl.where(tile.valid, -logits * ones, 0.0))
        weights = total(view, tl.where(tile.valid, ones, 0.0))
    write_partials(view, data, lines, part, (peak, _mass(view, tl.exp(logits)), gaps, weights))


@kernel
def merge_masses(first: tl.int64, merge: Merge, data: Data) -> None:
    row, inside = results_of(program(first), merge)
    peaks, start = blank(merge) + _NOTHING, merge.entries * 0
    stop = most_entries(merge, data, row)
    while start < stop:
        peaks = tl.maximum(
            peaks, read_table(entries_from(merge, data, data.partials, row, start), 0, _NOTHING)
        )
        start += merge.ENTRIES
    peak = tl.max(peaks, 0)
    masses, gaps, start = blank(merge), blank(merge), merge.entries * 0
    while start < stop:
        entries = entries_from(merge, data, data.partials, row, start)
        peaks = read_table(entries, 0, _NOTHING)
        masses += read_table(entries, 1) * tl.exp((peaks - _shift(peak)).to(tl.float32)).to(
            tl.float64
        )
        weights = read_table(entries, 3)
        gaps += read_table(entries, 2) + tl.where(
            weights == 0.0, 0.0, (_shift(peak) - _shift(peaks)) * weights
        )
        start += merge.ENTRIES
    rows = size(merge.results).to(tl.int64)
    tl.store(data.table + row, peak, inside)
    tl.store(data.table + rows + row, tl.sum(masses, 0), inside)
    tl.store(data.table + 2 * rows + row, tl.sum(gaps, 0), inside)


@kernel
def write_shares(first: tl.int64, view: View, data: Data) -> None:
    """From (peak, scale, offset): exp(x − peak) · scale − offset · weight + grad, or for the
    logarithm x − peak − offset."""
    lines, tile, _ = _own_tile(first, view, data, False)
    values = read(view, tile, data.x) - by_line(view, _given(view, data, lines, 0))
    if not view.LOG:
        values = tl.exp(values) * by_line(view, _given(view, data, lines, 1))
    values -= weighted(view, data, lines, tile, by_line(view, _given(view, data, lines, 2)))
    if data.grad is not None:
        values += read(view, tile, data.grad)
    write_to(data.out, data, tile, values, _NOTHING if view.LOG else 0.0)
