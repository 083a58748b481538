"""Softmax and its logarithm. The primitives' contracts are those of the CPU backend.

A row that is all padding or −inf has no probability anywhere.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..memory import gradient_like, stored_as
from .arithmetic import ratio
from .launch import kernel
from .merging import Merge, blank, entries_from, merge, own_results, read_table, totals
from .norms import flat
from .plan import BACKWARD, FORWARD, Plan, as_rows, plan_for
from .tiles import (
    Tile,
    View,
    affine,
    by_line,
    largest,
    own_tile,
    read,
    size,
    total,
    write,
    write_partials,
)

__all__ = ["distribute", "gradient", "normalize", "reduce", "subtract"]

_NOTHING = tl.constexpr(-math.inf)


@triton.jit
def _logits(view: View, tile: Tile, x: tl.tensor) -> tl.tensor:
    return tl.where(tile.valid, read(view, tile, x), _NOTHING)


@triton.jit
def _shift(peak: tl.tensor) -> tl.tensor:
    return tl.where(peak == _NOTHING, 0.0, peak)


@kernel
def softmax_forward(
    first: tl.int64,
    view: View,
    x: tl.tensor,
    y: tl.tensor,
    table: "tl.tensor | None",
    LOG: tl.constexpr,
) -> None:
    """Whole rows, or else parts, with the `table` of `reduce` in float32."""
    tile = own_tile(first, view)
    logits = _logits(view, tile, x)
    peak = largest(view, logits) if table is None else tl.load(table + tile.line, tile.has_line)
    logits -= by_line(view, _shift(peak))
    powers = tl.exp(logits)
    if table is None:
        mass = total(view, powers)
    else:
        mass = tl.load(table + size(view.lines) + tile.line, tile.has_line)
    mass = tl.where(mass == 0.0, 1.0, mass)
    if LOG:
        write(view, tile, y, logits - by_line(view, tl.log(mass)), _NOTHING)
    else:
        write(view, tile, y, powers * by_line(view, ratio(tl.full([1], 1.0, tl.float32), mass)))


def normalize(x: Tensor, mask: Tensor | None, dim: int, log: bool) -> Tensor:
    x, geometry = as_rows(x, (dim,), False)
    plan, y = plan_for(x, geometry, mask, FORWARD), torch.empty_like(x)
    table = None
    if not plan.whole:
        table = x.new_empty((3, geometry.lines), dtype=torch.float32)
        _reduce(plan, x, None, False, table)
    plan.run(softmax_forward, x, y, table, log)
    return y


@kernel
def softmax_backward(
    first: tl.int64,
    view: View,
    grad: tl.tensor,
    y: tl.tensor,
    dx: "tl.tensor | None",
    partials: "tl.tensor | None",
    sums: "tl.tensor | None",
    counts: "tl.tensor | None",
    LOG: tl.constexpr,
) -> None:
    """dx = y · (g − Σg·y), or for the logarithm dx = g − exp(y) · Σg.

    Parts of rows take two launches: to write `partials`, and to use the `sums` of those. `counts`
    are of the outputs above −inf.
    """
    tile = own_tile(first, view)
    g, output = read(view, tile, grad), read(view, tile, y)
    if sums is not None:
        grad_sum = tl.load(sums + tile.line, tile.has_line)
        count = tl.load(counts + tile.line, tile.has_line)
    else:
        grad_sum = total(view, g if LOG else g * output)
        count = (
            total(view, (tile.valid & ~(output == _NOTHING)).to(tl.float32)) if LOG else grad_sum
        )
    if dx is None:
        write_partials(view, tile, partials, (grad_sum, count))
    elif LOG:
        write(
            view,
            tile,
            dx,
            tl.where(
                by_line(view, count == 0.0), 0.0, g - tl.exp(output) * by_line(view, grad_sum)
            ),
        )
    else:
        write(view, tile, dx, output * (g - by_line(view, grad_sum)))


def gradient(grad: Tensor, y: Tensor, mask: Tensor | None, dim: int, log: bool) -> Tensor:
    y, geometry = as_rows(y, (dim,), False)
    plan, dx = plan_for(y, geometry, mask, BACKWARD), torch.empty_like(y)
    grad = gradient_like(y, grad, None)
    if plan.whole:
        plan.run(softmax_backward, grad, y, dx, None, None, None, log)
    else:
        partials = plan.new_partials(2)
        plan.run(softmax_backward, grad, y, None, partials, None, None, log)
        plan.run(softmax_backward, grad, y, dx, None, *totals(partials, geometry.lines), log)
    return dx


@kernel
def partial_masses(
    first: tl.int64,
    view: View,
    x: tl.tensor,
    weight: "tl.tensor | None",
    partials: tl.tensor,
    GAPS: tl.constexpr,
) -> None:
    """Of each part: the peak and Σ exp(x − peak), then Σ weight · (peak − x) and Σ weight."""
    tile = own_tile(first, view)
    logits = _logits(view, tile, x)
    peak = largest(view, logits)
    logits -= by_line(view, _shift(peak))
    mass = total(view, tl.exp(logits))
    if GAPS:
        weights = affine(view, tile, tl.full([1, 1], 1.0, tl.float32), weight, None)
        gaps = total(view, tl.where(tile.valid, -logits * weights, 0.0))
        weights = total(view, tl.where(tile.valid, weights, 0.0))
        write_partials(view, tile, partials, (peak, mass, gaps, weights))
    else:
        write_partials(view, tile, partials, (peak, mass))


@kernel
def merge_masses(first: tl.int64, merge: Merge, table: tl.tensor, GAPS: tl.constexpr) -> None:
    row, inside = own_results(first, merge)
    peaks, start = blank(merge) + _NOTHING, merge.entries * 0
    while start < size(merge.entries):
        peaks = tl.maximum(peaks, read_table(entries_from(merge, row, start), 0, _NOTHING))
        start += merge.ENTRIES
    peak = tl.max(peaks, 0)
    masses, gaps, start = blank(merge), blank(merge), merge.entries * 0
    while start < size(merge.entries):
        entries = entries_from(merge, row, start)
        peaks = read_table(entries, 0, _NOTHING)
        factor = tl.exp((peaks - _shift(peak)).to(tl.float32)).to(tl.float64)
        masses += read_table(entries, 1) * factor
        if GAPS:
            rise = (_shift(peak) - _shift(peaks)) * read_table(entries, 3)
            gaps += read_table(entries, 2) + rise
        start += merge.ENTRIES
    rows = size(merge.results).to(tl.int64)
    tl.store(table + row, peak, inside)
    tl.store(table + rows + row, tl.sum(masses, 0), inside)
    tl.store(table + 2 * rows + row, tl.sum(gaps, 0), inside)


def _reduce(plan: Plan, x: Tensor, weight: Tensor | None, with_gaps: bool, table: Tensor) -> None:
    partials = plan.new_partials(4 if with_gaps else 2)
    plan.run(partial_masses, x, weight if with_gaps else None, partials, with_gaps)
    merge(merge_masses, partials, plan.geometry.lines, 1, table, with_gaps)


def reduce(
    x: Tensor, mask: Tensor | None, dim: int, weight: Tensor | None, with_gaps: bool
) -> Tensor:
    x, geometry = as_rows(x, (dim,), False)
    shape, order = (3, *_per_row(x, dim)), (0, *(d + 1 for d in geometry.order))
    table = torch.empty_permuted(shape, order, dtype=torch.float64, device=x.device)
    plan = plan_for(x, geometry, mask, FORWARD, whole=False)
    _reduce(plan, x, flat(weight, geometry.width), with_gaps, table)
    return table.contiguous()


@triton.jit
def _per_line(view: View, tile: Tile, values: tl.tensor) -> tl.tensor:
    return by_line(view, tl.load(values + tile.line, tile.has_line))


@kernel
def write_shares(
    first: tl.int64,
    view: View,
    x: tl.tensor,
    out: tl.tensor,
    peak: tl.tensor,
    scale: "tl.tensor | None",
    offset: "tl.tensor | None",
    weight: "tl.tensor | None",
    grad: "tl.tensor | None",
) -> None:
    """exp(x − peak) · scale − offset · weight + grad, or with no `scale`, x − peak − offset."""
    tile = own_tile(first, view)
    value = read(view, tile, x) - _per_line(view, tile, peak)
    if scale is not None:
        value = tl.exp(value) * _per_line(view, tile, scale)
    if offset is not None:
        value -= affine(view, tile, _per_line(view, tile, offset), weight, None)
    if grad is not None:
        value += read(view, tile, grad)
    write(view, tile, out, value, _NOTHING if scale is None else 0.0)


def subtract(x: Tensor, mask: Tensor | None, dim: int, peak: Tensor, log_mass: Tensor) -> Tensor:
    return distribute(x, mask, dim, peak, None, log_mass, None, None)


def distribute(
    x: Tensor,
    mask: Tensor | None,
    dim: int,
    peak: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    weight: Tensor | None,
    grad: Tensor | None,
) -> Tensor:
    x, geometry = as_rows(x, (dim,), False)
    plan, out = plan_for(x, geometry, mask, BACKWARD, whole=False), torch.empty_like(x)
    terms = (
        None if t is None else stored_as(t.float(), _per_row(x, dim), geometry.order)
        for t in (peak, scale, offset)
    )
    grad = None if grad is None else gradient_like(x, grad, None)
    plan.run(write_shares, x, out, *terms, flat(weight, geometry.width), grad)
    return out


def _per_row(x: Tensor, dim: int) -> tuple[int, ...]:
    return (*x.shape[:dim], 1, *x.shape[dim + 1 :])
