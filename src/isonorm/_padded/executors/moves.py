"""Operations that only move positions or samples. Each is one look-up of rows."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core.devices import sent, stream_of

from ..batch import Batch, batch_of
from ..layout import BATCH, Dim, axis, coalesced, constant_of, layout_of
from ..packing import factored, gathered
from ..places import appended_places
from ..size import Size, computed
from ..tensor import PaddedTensor, data_of, described, dims_of, wrapped
from .lining_up import like

# From a position in the result to that in the source. Its second argument makes a tensor of a
# number, with the value of each position's sample.
Source = Callable[[Tensor, Callable[[Any], Any]], Tensor]


def _numbers(*numbers: Any) -> Hashable:
    return tuple([x.each if type(x) is Size else x for x in numbers])


def taken(
    x: Tensor,
    d: int,
    size: Size | int,
    source: Source,
    key: Sequence[Any],
    samples: Batch,
    fill: float | None = None,
    has_gap: bool = False,
) -> PaddedTensor:
    """`size` positions along dimension `d`, which is one padded axis, or is ordinary.

    `key` has the numbers on which `source` depends. With `fill`, a source may lie outside.
    `has_gap` leaves a spare row in memory, so that it is contiguous only where a slice would be.
    """
    dims = dims_of(x)
    (length,) = dims[d]
    dims[d] = (size,)
    layout, batch = described(dims, samples)
    tracked = x if type(x) is PaddedTensor else None
    data = (
        x if tracked is None else factored(data_of(tracked), tracked._layout, tracked._batch.total)
    )
    own = None if tracked is None else tracked._layout
    if own is None or not own.is_stacked:
        data = data.unsqueeze(0)  # so that both sides have a dimension for stacked samples
    factors: list[Any] = [None] * (not layout.is_stacked) + layout.factors
    at = 1 + sum(map(len, dims[:d]))

    def places() -> tuple[Tensor, list[Tensor]]:
        positions = batch.positions()
        sample = positions[-1]
        along = positions[factors[at].index] if type(size) is Size else torch.zeros_like(sample)
        found = source(along, lambda n: n.tensor()[sample] if type(n) is Size else n)
        return found, positions

    def inside() -> Tensor:
        found, positions = places()
        end = length.tensor()[positions[-1]] if type(length) is Size else length
        return (found >= 0) & (found < end)

    def rows() -> Tensor:
        assert tracked is not None
        found, positions = places()
        old = [None] * (not tracked._layout.is_stacked) + tracked._layout.factors
        where = [old.index(axis(k)) for k in range(tracked._layout.axes)]
        along = [found if i == at else positions[factors[i].index] for i in where]
        index = tracked._batch.row_at([*along, positions[-1]])
        return index if fill is None else index * inside()

    name, device, indices = (layout, d, *_numbers(length, *key)), data.device, {}  # type: ignore[misc]
    if type(length) is not Size:
        indices[at] = batch.index(name, device, lambda: places()[0].clamp(0, length - 1))
    if tracked is not None:
        table = name, own, tracked._batch.identity
        indices[tracked._layout.lead + (not tracked._layout.is_stacked)] = batch.index(
            table, device, rows
        )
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
    return wrapped(
        data.reshape(layout.shape(batch.total)) if layout.is_merged else data, layout, batch
    )


def concatenated(tensors: Sequence[Tensor], d: int, dims: list[Dim], samples: Batch) -> Any:
    """`torch.cat` along a padded axis, or None if the other dimensions do not fit `dims`."""
    lengths = [dims_of(x)[d][0] for x in tensors]
    parts: list[Any] = []
    for x, length in zip(tensors, lengths, strict=True):
        if type(length) is not Size:
            length = samples.constant(length)
        wanted = [*dims[:d], (length,), *dims[d + 1 :]]
        is_ready = type(x) is PaddedTensor and x._layout is described(wanted, samples)[0]
        is_ready = is_ready and described(wanted, samples)[1].identity == x._batch.identity  # type: ignore[attr-defined]
        parts.append(x if is_ready else like(x, wanted, samples))
    if any(part is None for part in parts):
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
    index = batch.index(("cat", k, _numbers(*sizes)), data.device, order)
    data = data.index_select(layout.lead, index)
    return wrapped(
        data.reshape(layout.shape(batch.total)) if layout.is_merged else data, layout, batch
    )


def extended(x: PaddedTensor, new: PaddedTensor, d: int) -> PaddedTensor:
    """`concatenated`, as a cache needs it in every layer of every step.

    Both have the batch first, and differ only in that `x` is padded along `d`.
    """

    def build() -> tuple[Any, Tensor]:
        numbers = torch.arange(x._batch.total + x._batch.count * steps, device=x.device)
        old, added = numbers.split([x._batch.total, x._batch.count * steps])
        own = wrapped(old[None], layout_of(((BATCH,), (axis(0),))), x._batch)
        parts = [own, added.view(x._batch.count, steps)]
        order = concatenated(parts, 1, dims_of(own), x._batch)
        # A strong reference would keep the tables of every step since the oldest cache alive.
        return order._batch.sizes, order._data[0]

    steps = new._data.shape[d]
    sizes, order = x._batch.table(("extended", steps, stream_of(x._data.device)), build)
    added = new._data.movedim(0, d - 1).flatten(d - 1, d).unsqueeze(0)
    data = torch.cat([x._data, added], d).index_select(d, order)
    return wrapped(data, x._layout, x._batch.resized(sizes))


def _chosen(size: Size, order: Sequence[int]) -> Size:
    places = None if size.places is None else size.places.chosen(size, order)
    return Size(tuple([size.each[n] for n in order]), size.padded, places=places)


def chosen(x: PaddedTensor, order: Sequence[int]) -> PaddedTensor:
    """A batch of these samples."""
    layout, old = x._layout, x._batch
    batch = batch_of(len(order), [_chosen(size, order) for size in old.sizes], old.alone)
    *along, sample = batch.positions()
    index = old.row_at([*along, torch.tensor(order, dtype=torch.int64, device="cpu")[sample]])
    data = factored(data_of(x), layout, old.total)
    data = gathered(data, {layout.lead: sent(index, data.device)}, layout.lead)
    return wrapped(data.reshape(layout.shape(batch.total)), layout, batch)


def appended(batches: Sequence[PaddedTensor]) -> PaddedTensor:
    """The samples of several batches that have one layout."""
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
    return wrapped(data.reshape(layout.shape(batch.total)), layout, batch)


def flat_samples(x: PaddedTensor) -> PaddedTensor:
    """`x` as (N, the values of a sample), wherever its batch dimension is."""
    layout, batch = x._layout, x._batch
    data = factored(data_of(x), layout, batch.total)
    rest = tuple([f for f in layout.factors if f is not BATCH])
    if layout.axes:
        return wrapped(data.reshape(1, -1), layout_of(((BATCH,), coalesced(rest))), batch)
    width = constant_of(rest)
    data = data.movedim(layout.lead, 0).reshape(batch.total, width)
    return wrapped(data, layout_of(((BATCH,), (width,))), batch)
