"""Indexing with tensors of integers and with masks."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from isonorm._core.devices import has_assertions, sent
from isonorm._internals.operators import assert_async

from ..batch import Batch
from ..executors.lining_up import like
from ..executors.loop import per_sample
from ..executors.moves import select_samples
from ..executors.stock import as_stock, as_stock_or_refused, is_stock
from ..layout import BATCH, Dim, has_batch_axis, is_ordinary, padded_factors
from ..plans import Aligned, Description, Operand
from ..registry import rule
from ..tensor import PaddedTensor, batch_in, dims_of
from ..views import is_arange, stored
from .common import fall_back
from .labels import labels_of
from .slicing import is_tracked


def is_mask(item: object) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)


def by_tensors(x: Any, items: list[Any]) -> Tensor:
    """`x` with an index of tensors and full slices."""
    places = [d for d, item in enumerate(items) if isinstance(item, Tensor)]
    indices, index = [items[d] for d in places], (x, tuple(items))
    if not is_tracked([x, *indices]):
        return x[tuple(items)]
    if any(map(is_mask, indices)):
        return _by_mask(x, items, indices)
    dims, samples = dims_of(x), batch_in([x, *indices])
    if type(x) is not PaddedTensor:
        return _look_up(x, [_as_batch(item, samples) for item in items])
    if not is_tracked(indices) and all(is_ordinary(dims[d]) for d in places):
        return _look_up(x, items)

    at = x._layout.batch_dim
    numbers = _as_batch(items[at or 0], samples)
    if at is None and dims[0] == (samples.count,) and numbers is not items[0] and places[1:]:
        return by_tensors(like(x, [(BATCH,), *dims[1:]], samples), items)  # as `zeros(len(x), T)`
    if at is None or (at in places and dims[at] != (BATCH,)):
        return fall_back(Tensor.__getitem__, *index)
    if at not in places:
        if all(type(item) is PaddedTensor and item._layout.batch_dim is None for item in indices):
            kept = [d for d in range(at) if d not in places]
            rank = max(item.dim() for item in indices) * (_first_place(places) <= len(kept))
            return per_sample(Tensor.__getitem__, index, {}, len(kept) + rank)
        if not any(has_batch_axis(dim) for item in indices for dim in dims_of(item)):
            return fall_back(Tensor.__getitem__, *index)
    elif type(numbers) is PaddedTensor and (
        numbers is not items[at] or _holds_sample_numbers(numbers)
    ):
        return _of_own_sample(x, [*items[:at], numbers, *items[at + 1 :]], at, places)
    elif places == [at] and indices[0].dim() == 1 and x._layout.axes and is_stock(indices):
        return select_samples(x, [range(samples.count)[n] for n in indices[0].tolist()])
    return as_stock_or_refused(Tensor.__getitem__, index, {}, "it pairs samples")


def _as_batch(index: object, samples: Batch) -> object:
    """`arange(N)`, along any dimension, as a batch. Anything else stays as it is."""
    count = samples.whole().samples
    if not isinstance(index, Tensor) or type(index) is PaddedTensor:
        return index
    if samples.is_traced and not is_arange(index):
        return index
    if index.numel() != count or count not in index.shape:
        return index
    if not (is_arange(index) or index.flatten().tolist() == [*range(count)]):
        return index
    d = list(index.shape).index(count)
    return like(index, [(BATCH,) if i == d else (1,) for i in range(index.dim())], samples)


def _holds_sample_numbers(index: PaddedTensor) -> bool:
    """Whether each sample holds only its own number in the batch."""
    if index._layout.batch_dim is None or index._batch.is_traced:
        return False
    numbers = torch.arange(index._batch.count, device=index.device)
    shape = [-1 if d == index._layout.batch_dim else 1 for d in range(index.dim())]
    return bool(stored(index == numbers.view(shape)).all())


def _of_own_sample(x: PaddedTensor, items: list[Any], at: int, places: list[int]) -> Tensor:
    """`x[arange(N), positions]`, where each sample looks up its own."""
    items = [item.to(x.device) if isinstance(item, Tensor) else item for item in items]
    layout, batch, numbers = x._layout, x._batch, items[at]
    padded = [d for d, dim in enumerate(layout.dims) if padded_factors([dim])]
    if not padded:
        return _look_up(x._data, items)
    if layout.axes == 1 and padded[0] in places and not layout.is_merged:
        (d,) = padded
        tables = (sent(table, x.device) for table in (x.lengths, batch.starts()))
        lengths, starts = (_look_up(table, [numbers]) for table in tables)
        position = items[d] + lengths * (items[d] < 0)
        if batch.is_traced:  # a position beyond its sample is sent out of range, where it fails
            position = position.masked_fill((position < 0) | (position >= lengths), 2**40)
        if batch.is_traced or _lie_within(position, lengths, type(items[d]) is PaddedTensor):
            items[d], items[at] = position + starts, numbers * 0
            return _look_up(x._data, items)
        items = [y.cpu() if isinstance(y, Tensor) else y for y in items]  # to raise on the host
        x = cast(PaddedTensor, x.cpu())
    indices = torch.broadcast_tensors(*[items[d] for d in places])
    for d, index in zip(places, indices, strict=True):
        items[d] = index * 0 if d == at else index
    batch_dim = _first_place(places) + indices[0]._layout.batch_dim
    return per_sample(Tensor.__getitem__, (x, tuple(items)), {}, batch_dim)


def _lie_within(position: Tensor, lengths: Tensor, is_own: bool) -> bool:
    """Whether all positions lie within their samples.

    If the model has computed them for each sample (`is_own`), a GPU only asserts it, as it does
    alone. Others may be valid in the stock batch, and are worth a sync for an error to catch.
    """
    inside = stored((position >= 0) & (position < lengths)).all()
    if not is_own or inside.is_cpu or not has_assertions(inside.device):
        return bool(inside)
    assert_async(inside, "an index is out of bounds for its sample.")
    return True


def _first_place(places: list[int]) -> int:
    """Where torch puts the dimensions of the indices."""
    return places[0] if places[-1] - places[0] == len(places) - 1 else 0


def _look_up(x: Tensor, items: Sequence[Any]) -> Tensor:
    """An index of integer tensors, along dimensions that hold no padding."""
    if not is_tracked([x, *items]):
        return x[tuple(items)]
    return PaddedTensor.__torch_function__(_look_up_data, (), (x, tuple(items)))


def _look_up_data(x: Tensor, items: tuple[Tensor | slice, ...]) -> Tensor:
    """A function of its own, so that it can have another rule than `__getitem__` has."""
    return x[items]


@rule(_look_up_data)
def look_up(x: Operand, items: tuple[Any, ...]) -> Description:
    places = [d for d, item in enumerate(items) if isinstance(item, Operand)]
    frame = [("index", d) for d in labels_of(max(items[d].rank for d in places))]
    labels = [None if d in places else d for d in range(x.rank)]
    kept, at = [d for d in labels if d is not None], _first_place(places)
    result = [*kept[:at], *frame, *kept[at:]]
    if x.layout is not None:
        return Aligned([(x, labels)], result)
    indices = [(items[d], frame[len(frame) - items[d].rank :]) for d in places]
    # Indices without rows would get a leading dimension for the samples, in the wrong place.
    has_rows = any(index.layout and not index.layout.is_stacked for index, _ in indices)
    return Aligned(indices, result, leading=frame if at == 0 or has_rows else None)


def _by_mask(x: Any, items: list[Any], indices: list[Tensor]) -> Tensor:
    """The selected positions of a batch are joined, and keep track of their samples."""
    mask, d = indices[0], next(d for d, item in enumerate(items) if isinstance(item, Tensor))
    own, covered = dims_of(x), dims_of(mask)
    if len(indices) > 1 or len(own) < d + mask.dim():
        return fall_back(Tensor.__getitem__, x, tuple(items))
    if type(mask) is not PaddedTensor and all(map(is_ordinary, own[d : d + mask.dim()])):
        return _look_up(x, (*items[:d], *mask.nonzero().unbind(1), *items[d + 1 :]))
    samples = batch_in([x, mask])
    for i, dim in enumerate(covered):
        own[d + i] = covered[i] = dim if is_ordinary(own[d + i]) else own[d + i]
    if not padded_factors(own) and is_stock([x, mask]):
        return as_stock(Tensor.__getitem__, (x, tuple(items)), {}, keeps_rows=False)
    if covered == [(BATCH,)]:
        return select_samples(x, stored(mask).nonzero()[:, 0].tolist())
    cut = [
        y if type(y) is PaddedTensor and _is_cut(y, dims) else like(y, dims, samples)
        for y, dims in ((x, own), (mask, covered))
    ]
    at = next((i for i, dim in enumerate(own) if has_batch_axis(dim)), None)
    is_inside = at is not None and d <= at < d + mask.dim()
    if any(y is None for y in cut) or (is_inside and own[d][0] is not BATCH and samples.count > 1):
        why = "its mask must have the shape of the batch, with the batch dimension first"
        return as_stock_or_refused(Tensor.__getitem__, (x, tuple(items)), {}, why)
    at = d if is_inside else at if at is None or at < d else at - mask.dim() + 1
    return per_sample(Tensor.__getitem__, (cut[0], (*items[:d], cut[1])), {}, at, is_padded=d)


def _is_cut(x: PaddedTensor, dims: list[Dim]) -> bool:
    """Whether the samples of `x` have the sizes of `dims` already."""
    is_alike = list(map(is_ordinary, dims_of(x))) == list(map(is_ordinary, dims))
    return is_alike or (x._batch.is_uniform and x._layout.batch_dim is not None)
