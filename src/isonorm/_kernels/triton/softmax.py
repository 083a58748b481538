"""Softmax and log-softmax. A row that is all padding or −inf has no probability anywhere.

A row's *peak* is its maximum, and its *mass* is Σ exp(x − peak). A row that fits in registers takes
one launch. A longer one takes three: for the sums of its tiles, their merge, and the output.
"""

import triton
import triton.language as tl

from .arguments import Config, Pointers, decode
from .arithmetic import NEG_INF, program_id
from .launch import kernel
from .lines import Lines, block_and_part, by_line, lines_at, store_partials, tile_max, tile_sum
from .merging import (
    Merge,
    entries_from,
    load_entries,
    most_entries,
    results_of,
    sum_entries,
    zero_entries,
)
from .table import table_stride
from .tiles import Tile, load_tile, store_tile, tile_at, weighted


@triton.jit
def _own_tile(first: tl.tensor, config: Config, ptrs: Pointers, ONE_PASS: tl.constexpr) -> tl.tuple:
    """This program's lines, tile and part. In a softmax, a part is a single tile."""
    block, part = block_and_part(first, config, ONE_PASS)
    lines = lines_at(config, ptrs, block)
    return lines, tile_at(config, ptrs, lines, part), part


@triton.jit
def _load_logits(config: Config, ptrs: Pointers, tile: Tile) -> tl.tensor:
    return tl.where(tile.valid, load_tile(config, tile, ptrs.x), NEG_INF)


@triton.jit
def _finite(peak: tl.tensor) -> tl.tensor:
    """0 for a peak of −inf, because −inf − (−inf) is NaN."""
    return tl.where(peak == NEG_INF, 0.0, peak)


@triton.jit
def _mass(config: Config, powers: tl.tensor) -> tl.tensor:
    """A GPU chooses the order of a sum, and the peak's 1 could swallow every term after it.

    So the terms are rounded to multiples of 2⁻¹⁴, which add up exactly in any order, and their
    rounding errors are summed apart.
    """
    coarse = (powers + 512.0) - 512.0
    return tile_sum(config, coarse) + tile_sum(config, powers - coarse)


@triton.jit
def _load_stat(config: Config, ptrs: Pointers, lines: Lines, ROW: tl.constexpr) -> tl.tensor:
    return tl.load(ptrs.statistics + ROW * table_stride(config) + lines.statistic, lines.present)


@kernel
def softmax_forward(first: tl.int64, config: Config, ptrs: Pointers) -> None:
    """Whole rows in one pass, or else one tile of rows whose peak and mass are in `statistics`."""
    ONE_PASS: tl.constexpr = ptrs.statistics is None
    lines, tile, _ = _own_tile(first, config, ptrs, ONE_PASS)
    logits = _load_logits(config, ptrs, tile)
    peak = tile_max(config, logits) if ONE_PASS else _load_stat(config, ptrs, lines, 0)
    logits -= by_line(config, _finite(peak))
    powers = tl.exp(logits)
    mass = _mass(config, powers) if ONE_PASS else _load_stat(config, ptrs, lines, 1)
    mass = tl.where(mass == 0.0, 1.0, mass)
    if config.LOG:
        store_tile(ptrs.out, ptrs, tile, logits - by_line(config, tl.log(mass)), NEG_INF)
    else:
        inverse = tl.div_rn(tl.full([1], 1.0, tl.float32), mass)
        store_tile(ptrs.out, ptrs, tile, powers * by_line(config, inverse))


@kernel
def softmax_backward(first: tl.int64, config: Config, ptrs: Pointers) -> None:
    """dx = y · (g − Σg·y), or for log-softmax dx = g − exp(y) · Σg.

    Long rows launch it twice: to store `partials`, and then with their merged sums as `statistics`.
    The second sum counts the outputs above −inf, since a row without any has no gradient.
    """
    ONE_PASS: tl.constexpr = ptrs.statistics is None and ptrs.partials is None
    lines, tile, part = _own_tile(first, config, ptrs, ONE_PASS)
    g, y = load_tile(config, tile, ptrs.grad), load_tile(config, tile, ptrs.x)
    if ptrs.statistics is not None:
        grad_sum, count = _load_stat(config, ptrs, lines, 0), _load_stat(config, ptrs, lines, 1)
    else:
        grad_sum = tile_sum(config, g if config.LOG else g * y)
        count = grad_sum  # a placeholder: only log-softmax uses it
        if config.LOG:
            count = tile_sum(config, (tile.valid & ~(y == NEG_INF)).to(tl.float32))
    if ptrs.partials is not None:
        store_partials(config, ptrs, lines, part, (grad_sum, count))
    elif config.LOG:
        dx = g - tl.exp(y) * by_line(config, grad_sum)
        store_tile(ptrs.out, ptrs, tile, tl.where(by_line(config, count == 0.0), 0.0, dx))
    else:
        store_tile(ptrs.out, ptrs, tile, y * (g - by_line(config, grad_sum)))


@kernel
def merge_sums(first: tl.int64, merge: Merge, ptrs: Pointers) -> None:
    row, inside = results_of(program_id(first), merge)
    for kind in tl.static_range(2):
        sums = sum_entries(merge, ptrs, ptrs.partials, row, kind)
        tl.store(ptrs.table + kind * decode(merge.results).to(tl.int64) + row, sums, inside)


@kernel
def sum_masses(first: tl.int64, config: Config, ptrs: Pointers) -> None:
    """Store each tile's peak and mass, and for label smoothing Σ weight · (peak − x), Σ weight."""
    lines, tile, part = _own_tile(first, config, ptrs, False)
    logits = _load_logits(config, ptrs, tile)
    peak = tile_max(config, logits)
    logits -= by_line(config, _finite(peak))
    gaps, weights = tl.zeros_like(peak), tl.zeros_like(peak)
    if config.GAPS:
        weight = weighted(config, ptrs, lines, tile, tl.full([1, 1], 1.0, tl.float32))
        gaps = tile_sum(config, tl.where(tile.valid, -logits * weight, 0.0))
        weights = tile_sum(config, tl.where(tile.valid, weight, 0.0))
    store_partials(config, ptrs, lines, part, (peak, _mass(config, tl.exp(logits)), gaps, weights))


@kernel
def merge_masses(first: tl.int64, merge: Merge, ptrs: Pointers) -> None:
    """Find each row's peak, and then add its tiles' sums, each moved from its own peak to that."""
    row, inside = results_of(program_id(first), merge)
    peaks, start = zero_entries(merge) + NEG_INF, merge.entries * 0
    stop = most_entries(merge, ptrs, row)
    while start < stop:
        entries = entries_from(merge, ptrs, ptrs.partials, row, start)
        peaks = tl.maximum(peaks, load_entries(entries, 0, NEG_INF))
        start += merge.ENTRIES
    peak = tl.max(peaks, 0)
    masses, gaps, start = zero_entries(merge), zero_entries(merge), merge.entries * 0
    while start < stop:
        entries = entries_from(merge, ptrs, ptrs.partials, row, start)
        peaks, mass = load_entries(entries, 0, NEG_INF), load_entries(entries, 1)
        masses += mass * tl.exp((peaks - _finite(peak)).to(tl.float32)).to(tl.float64)
        weights, gap = load_entries(entries, 3), load_entries(entries, 2)
        gaps += gap + tl.where(weights == 0.0, 0.0, (_finite(peak) - _finite(peaks)) * weights)
        start += merge.ENTRIES
    stride = decode(merge.results).to(tl.int64)
    tl.store(ptrs.table + row, peak, inside)
    tl.store(ptrs.table + stride + row, tl.sum(masses, 0), inside)
    tl.store(ptrs.table + 2 * stride + row, tl.sum(gaps, 0), inside)


@kernel
def write_probabilities(first: tl.int64, config: Config, ptrs: Pointers) -> None:
    """The APPLY stage alone. `statistics` has each row's peak, scale and offset.

    It stores exp(x − peak) · scale − offset · weight + grad, or for log-softmax x − peak − offset.
    """
    lines, tile, _ = _own_tile(first, config, ptrs, False)
    y = load_tile(config, tile, ptrs.x) - by_line(config, _load_stat(config, ptrs, lines, 0))
    if not config.LOG:
        y = tl.exp(y) * by_line(config, _load_stat(config, ptrs, lines, 1))
    y -= weighted(config, ptrs, lines, tile, by_line(config, _load_stat(config, ptrs, lines, 2)))
    if ptrs.grad is not None:
        y += load_tile(config, tile, ptrs.grad)
    store_tile(ptrs.out, ptrs, tile, y, NEG_INF if config.LOG else 0.0)
