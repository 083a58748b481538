"""Operations that only move positions or samples. Each is one look-up of rows."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core.devices import sent, stream_key

from ..batch import Batch, batch_of
from ..layout import BATCH, Dim, axis, coalesced, constant_of, layout_of
from ..packing import factored, gathered
from ..places import appended_places
from ..size import Size, computed
from ..tensor import PaddedTensor, data_of, described, dims_of, from_data
from .lining_up import like

# From each row's position in the result to that in the source. The second argument turns a `Size`
# into a tensor with the value for each row's sample, and leaves an int as it is.
Source = Callable[[Tensor, Callable[[Size | int], Any]], Tensor]


def _table_key(*numbers: object) -> tuple[Hashable, ...]:
    """A `Size` has a hash only if all samples agree on it."""
    return tuple([x.each if type(x) is Size else x for x in numbers])


def select_positions(
    x: Tensor,
    d: int,
    size: Size | int,
    source: Source,
    key: Sequence[object],
    samples: Batch,
    fill: float | None = None,
    has_gap: bool = False,
) -> PaddedTensor:
    """`size` positions along dimension `d`, which is one padded axis, or is ordinary.

    `key` has the numbers on which `source` depends. A position outside of `x` gets `fill`.
    `has_gap` leaves a spare row in the storage, so that the result is contiguous only where a slice
    would be.
    """
    dims = dims_of(x)
    (length,) = dims[d]
    dims[d] = (size,)
    layout, batch = described(dims, samples)
    data = factored(data_of(x), x._layout, x._batch.total) if type(x) is PaddedTensor else x
    if type(x) is not PaddedTensor or not x._layout.is_stacked:
        data = data.unsqueeze(0)  # so that both sides have a dimension for stacked samples
    factors: list[Any] = [None] * (not layout.is_stacked) + layout.factors
    at = 1 + sum(map(len, dims[:d]))

    def for_rows(n: Size | int) -> Tensor | int:
        return n.tensor()[batch.positions()[-1]] if type(n) is Size else n

    def sources() -> Tensor:
        positions = batch.positions()
        if type(size) is Size:
            return source(positions[factors[at].index], for_rows)
        return source(torch.zeros_like(positions[-1]), for_rows)

    def inside() -> Tensor:
        found = sources()
        return (found >= 0) & (found < for_rows(length))

    def source_rows() -> Tensor:
        found, positions = sources(), batch.positions()
        old_factors = [None] * (not old.is_stacked) + old.factors
        where = [old_factors.index(axis(k)) for k in range(old.axes)]
        along = [found if i == at else positions[factors[i].index] for i in where]
        index = old_batch.row_at([*along, positions[-1]])
        return index if fill is None else index * inside()

    name, device = (layout, d, _table_key(length, *key)), data.device
    indices: dict[int, Tensor] = {}
    if type(length) is not Size:
        indices[at] = batch.index(name, device, lambda: sources().clamp(0, length - 1))
    if type(x) is PaddedTensor:
        old, old_batch = x._layout, x._batch
        rows = batch.index((name, old, old_batch.identity), device, source_rows)
        indices[old.lead + (not old.is_stacked)] = rows
    lead = layout.lead + (not layout.is_stacked)
    if has_gap:
        indices = {i: torch.cat([n, n[:1]]) for i, n in indices.items()}
    data = gathered(data, indices, lead, None if lead in indices or has_gap else False)
    if has_gap:
        data = data.narrow(lead, 0, batch.total)
    if fill is not None:
        outside = batch.index((name, "outside"), device, lambda: ~inside())
        data = data.masked_fill_(outside.view(-1, *[1] * (data.dim() - lead - 1)), fill)
    data = data if layout.is_stacked else data.squeeze(0)
    data = data.reshape(layout.shape(batch.total)) if layout.is_merged else data
    return from_data(data, layout, batch)


def _as_part(x: Tensor, d: int, dims: list[Dim], samples: Batch) -> PaddedTensor | None:
    """`x` with `dims`, except that it keeps its size along `d`, as a padded axis."""
    length = dims_of(x)[d][0]
    size = length if type(length) is Size else samples.constant(length)
    wanted = [*dims[:d], (size,), *dims[d + 1 :]]
    if type(x) is PaddedTensor:
        layout, batch = described(wanted, samples)
        if x._layout is layout and batch.identity == x._batch.identity:
            return x
    return like(x, wanted, samples)


def cat_positions(
    tensors: Sequence[Tensor], d: int, dims: list[Dim], samples: Batch
) -> PaddedTensor | None:
    """`torch.cat` along a padded axis, or None if the other dimensions do not fit `dims`."""
    parts = [part for x in tensors if (part := _as_part(x, d, dims, samples)) is not None]
    if len(parts) < len(tensors):
        return None
    sizes = [dims_of(part)[d][0] for part in parts]
    starts = list(itertools.accumulate(sizes, functools.partial(computed, operator.add)))
    layout, batch = described([*dims[:d], (starts[-1],), *dims[d + 1 :]], samples)
    k = layout.dims[d][0].index
    if starts[-1].places is not None:
        starts[-1].places.record_cat(starts[-1], sizes)

    def order() -> Tensor:
        positions, index, before = batch.positions(), None, 0
        sample = positions[-1]
        for part, start in zip(parts, [0, *starts], strict=False):
            along = positions[k] - (start.tensor()[sample] if type(start) is Size else 0)
            row = before + part._batch.row_at([*positions[:k], along, *positions[k + 1 :]])
            index = row if index is None else torch.where(along >= 0, row, index)
            before += part._batch.total
        assert index is not None
        return index

    rows = [factored(part._data, part._layout, part._batch.total) for part in parts]
    data = torch.cat(rows, layout.lead)
    index = batch.index(("cat", k, _table_key(*sizes)), data.device, order)
    data = data.index_select(layout.lead, index)
    data = data.reshape(layout.shape(batch.total)) if layout.is_merged else data
    return from_data(data, layout, batch)


def append_positions(x: PaddedTensor, new: PaddedTensor, d: int) -> PaddedTensor:
    """`cat_positions`, as a key-value cache needs it in every layer of every step.

    Both have the batch first, and differ only in that `x` is padded along `d`.
    """

    def build() -> tuple[tuple[Size, ...], Tensor]:
        numbers = torch.arange(x._batch.total + x._batch.count * steps, device=x.device)
        old, added = numbers.split([x._batch.total, x._batch.count * steps])
        numbered = from_data(old[None], layout_of(((BATCH,), (axis(0),))), x._batch)
        parts = [numbered, added.view(x._batch.count, steps)]
        order = cat_positions(parts, 1, dims_of(numbered), x._batch)
        assert order is not None
        # A reference to its batch would keep the tables of every step since the oldest cache alive.
        return order._batch.sizes, order._data[0]

    steps = new._data.shape[d]
    sizes, order = x._batch.table(("extended", steps, stream_key(x._data.device)), build)
    added = new._data.movedim(0, d - 1).flatten(d - 1, d).unsqueeze(0)
    data = torch.cat([x._data, added], d).index_select(d, order)
    return from_data(data, x._layout, x._batch.resized(sizes))


def _reordered(size: Size, order: Sequence[int]) -> Size:
    places = None if size.places is None else size.places.reordered(size, order)
    return Size(tuple([size.each[n] for n in order]), size.padded, places=places)


def select_samples(x: PaddedTensor, order: Sequence[int]) -> PaddedTensor:
    """A batch of the samples with these indices."""
    layout, old = x._layout, x._batch
    batch = batch_of(len(order), [_reordered(size, order) for size in old.sizes], old.alone)
    *along, sample = batch.positions()
    index = old.row_at([*along, torch.tensor(order, dtype=torch.int64, device="cpu")[sample]])
    data = factored(data_of(x), layout, old.total)
    data = gathered(data, {layout.lead: sent(index, data.device)}, layout.lead)
    return from_data(data.reshape(layout.shape(batch.total)), layout, batch)


def cat_samples(batches: Sequence[PaddedTensor]) -> PaddedTensor:
    """`torch.cat` along the batch dimension, of batches that have one layout."""
    layout = batches[0]._layout
    sizes = [
        Size(
            sum([size.each for size in each], ()),
            max(size.padded for size in each),
            places=appended_places(each),
        )
        for each in zip(*[x._batch.sizes for x in batches], strict=True)
    ]
    batch = batch_of(sum(x._batch.count for x in batches), sizes)
    data = torch.cat([factored(x._data, layout, x._batch.total) for x in batches], layout.lead)
    return from_data(data.reshape(layout.shape(batch.total)), layout, batch)


def flat_samples(x: PaddedTensor) -> PaddedTensor:
    """`x` as (N, the values of a sample), wherever its batch dimension is."""
    layout, batch = x._layout, x._batch
    data = factored(data_of(x), layout, batch.total)
    rest = tuple([f for f in layout.factors if f is not BATCH])
    if layout.axes:
        return from_data(data.reshape(1, -1), layout_of(((BATCH,), coalesced(rest))), batch)
    width = constant_of(rest)
    data = data.movedim(layout.lead, 0).reshape(batch.total, width)
    return from_data(data, layout_of(((BATCH,), (width,))), batch)
