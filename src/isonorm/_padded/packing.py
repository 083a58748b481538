"""Moves between packed data and padded tensors. See Note [Packed data].

Each keeps the order of the strides, because a later `view` or `contiguous` depends on it.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .batch import Batch, Block, within
from .layout import BATCH, Layout, axis


def factored(data: Tensor, layout: Layout, rows: int) -> Tensor:
    """A view of the data with a dimension for each factor."""
    return data.view(layout.factor_shape(rows)) if layout.is_merged else data


def _by_stride(x: Tensor) -> tuple[int, ...] | None:
    """The dimensions from the largest stride to the smallest, or None if `x` is contiguous."""
    is_real = type(x) in (Tensor, torch.nn.Parameter)  # a graph has no strides to keep
    if not is_real or x.is_contiguous():
        return None
    return tuple(sorted(range(x.dim()), key=x.stride().__getitem__, reverse=True))


def _permuted(x: Tensor, order: Sequence[int] | None) -> Tensor:
    return x if order is None else x.permute(*order)


def _unless_identity(order: Sequence[int]) -> tuple[int, ...] | None:
    return None if list(order) == sorted(order) else tuple(order)


class _Recipe(NamedTuple):
    """How to turn rows into (samples, *extents) and back, and keep the order of the strides."""

    before: list[int]  # the sizes of the ordinary factors with larger strides than the rows
    after: list[int]  # and of those with smaller ones
    spread: tuple[int, ...] | None  # permutes (*before, samples, *extents, *after) to the factors
    unspread: tuple[int, ...] | None  # the inverse
    units: list[int]  # what follows the rows once the other padded factors are 1 again
    stored: tuple[int, ...] | None  # permutes (*before, rows, *units) to the factors


@functools.lru_cache(maxsize=4096)
def _recipe(layout: Layout, order: tuple[int, ...] | None, rows_at: int) -> _Recipe:
    factors = layout.factors
    order = order or tuple(range(len(factors)))
    ordinary = [i for i in order if type(factors[i]) is int]
    outer = [i for i in order[: order.index(rows_at)] if i in ordinary]
    inner = ordinary[len(outer) :]
    varying = [factors.index(f) for f in (BATCH, *map(axis, range(layout.axes))) if f in factors]
    padded = [*outer, *varying, *inner]
    stored = [*outer, layout.lead, *[i for i in varying if i != layout.lead], *inner]
    return _Recipe(
        [factors[i] for i in outer],
        [factors[i] for i in inner],
        _unless_identity([padded.index(i) for i in range(len(factors))]),
        _unless_identity(padded),
        [1] * (len(varying) - 1) + [factors[i] for i in inner],
        _unless_identity([stored.index(i) for i in range(len(factors))]),
    )


def _factor_sizes(layout: Layout, block: Block) -> list[int]:
    sizes = (*block.extents, block.samples)
    return [f if type(f) is int else sizes[f.index] for f in layout.factors]


def padded_shape(layout: Layout, block: Block) -> list[int]:
    sizes = (*block.extents, block.samples)
    return [math.prod([f if type(f) is int else sizes[f.index] for f in d]) for d in layout.dims]


def _rows_first(layout: Layout) -> tuple[int, ...]:
    """The order of the strides in a graph, where a look-up of whole rows is vectorized."""
    return layout.lead, *[d for d in range(len(layout.factors)) if d != layout.lead]


def _for_graph(x: Tensor, batch: Batch) -> Tensor:
    """A contiguous copy in a graph. From other strides, a tracer would assume that N is not 1."""
    return x.clone(memory_format=torch.contiguous_format) if batch.is_traced else x


def unpacked(
    data: Tensor,
    layout: Layout,
    batch: Batch,
    blocks: Sequence[Block],
    fill: float = 0,
    only: int | None = None,
) -> list[Tensor]:
    """Each block as a padded tensor. One without padding is a view, if its dimensions allow.

    The blocks must cover all rows. Without a batch dimension, each must be one sample. With
    `only`, the result has just that block, as a view that autograd allows to be written.
    """
    if not blocks:
        return []
    data = factored(data, layout, batch.total)
    order = _rows_first(layout) if batch.is_traced else _by_stride(data)
    at = order.index(layout.lead) if order else layout.lead
    recipe, data = _recipe(layout, order, layout.lead), _for_graph(_permuted(data, order), batch)
    if only is not None:
        data = data.narrow(at, sum(b.rows for b in blocks[:only]), blocks[only].rows)
        blocks = [blocks[only]]
    pieces = data.split_with_sizes([b.rows for b in blocks], at) if len(blocks) > 1 else [data]
    shows_batch, results = layout.batch_dim is not None or layout.is_stacked, []
    for piece, block in zip(pieces, blocks, strict=True):
        if block.is_padded:
            piece = batch.padded_rows(piece, at, block, fill)
        rows = (block.samples, *block.extents) if shows_batch else block.extents
        piece = _permuted(piece.view(*recipe.before, *rows, *recipe.after), recipe.spread)
        if layout.is_merged or layout.is_stacked:
            piece = piece.reshape(padded_shape(layout, block))
        if batch.is_traced and block.is_padded and not block.is_given:
            piece = _masked(piece, mask_of(layout, batch, block, piece.device), fill)
        results.append(piece)
    return results


def _masked(x: Tensor, valid: Tensor, fill: float) -> Tensor:
    """In a graph. As the last step, it lets a compiler choose the strides of the result."""
    if x.dtype == torch.bool:  # ONNX Runtime has no `where` for bools
        return x | ~valid if within(fill, x.dtype) else x & valid
    return x.masked_fill(~valid, within(fill, x.dtype))


def packed(
    parts: Sequence[Tensor], layout: Layout, batch: Batch, blocks: Sequence[Block]
) -> Tensor:
    """The inverse of `unpacked`. One part without padding may come back as a view."""
    if layout.is_merged or layout.is_stacked:
        parts = [x.reshape(_factor_sizes(layout, b)) for x, b in zip(parts, blocks, strict=True)]
    largest = max(parts, key=Tensor.numel) if len(parts) > 1 else parts[0]
    innermost = layout.factors.index(axis(layout.axes - 1)) if layout.axes else layout.lead
    order = (
        (_rows_first(layout), layout.lead) if batch.is_traced else (_by_stride(largest), innermost)
    )
    recipe = _recipe(layout, *order)
    at, pieces = len(recipe.before), []
    for piece, block in zip(parts, blocks, strict=True):
        rows = math.prod(block.extents, start=block.samples)
        piece = _for_graph(_permuted(piece, recipe.unspread), batch)
        piece = piece.reshape(*recipe.before, rows, *recipe.after)
        pieces.append(batch.valid_rows(piece, at, block) if block.is_padded else piece)
    data = torch.cat(pieces, at) if len(pieces) > 1 else pieces[0]
    data = _permuted(data.view(*recipe.before, batch.total, *recipe.units), recipe.stored)
    return data.reshape(layout.shape(batch.total)) if layout.is_merged else data


def mask_of(layout: Layout, batch: Batch, block: Block, device: torch.device) -> Tensor:
    """True where `unpacked` has no padding. It has size 1 along the ordinary dimensions."""
    sizes, valid = _factor_sizes(layout, block), batch.valid(block, device)
    is_ordinary = [type(f) is int for f in layout.factors]
    order = [f.index + 1 for f in layout.factors if type(f) is not int]
    valid = valid.permute(order).reshape([1 if o else n for o, n in zip(is_ordinary, sizes)])  # noqa: B905
    if not layout.is_merged:
        return valid
    is_spread = [len(dim) > 1 for dim in layout.dims for _ in dim]
    valid = valid.expand([n if spread else -1 for n, spread in zip(sizes, is_spread, strict=True)])
    shape = zip(layout.dims, padded_shape(layout, block), strict=True)
    return valid.reshape([1 if len(d) == 1 and type(d[0]) is int else n for d, n in shape])


def gathered(
    x: Tensor, indices: dict[int, Tensor], lead: int, rows_inner: bool | None = None
) -> Tensor:
    """Rows that are looked up in `x` along some dimensions, which are left with size 1.

    The rows go to dimension `lead`, which is one of those, or has size 1. `rows_inner` says whether
    they get the smallest stride or the largest. By default the order of the strides stays.
    """
    order = _by_stride(x) or range(x.dim())
    others = [d for d in order if d not in indices and d != lead]
    if rows_inner is None:
        at = sum(d in others for d in order[: max(map(order.index, indices))])
    else:
        at = len(others) if rows_inner else 0
    looked_up = list(indices) if lead in indices else [*indices, lead]
    x = x.permute(*others[:at], *looked_up, *others[at:])
    if len(indices) == 1:
        x = x.index_select(at, indices[looked_up[0]])
    else:
        x = x[(slice(None),) * at + tuple(indices.values())]
        x = x.unflatten(at, (x.shape[at], *[1] * (len(indices) - 1)))
    now = [*others[:at], lead, *[d for d in looked_up if d != lead], *others[at:]]
    return x.permute([now.index(d) for d in range(len(now))])
