"""Indexing and assignment, `gather` and `scatter`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isonorm._core.devices import sent
from isonorm._internals.modes import func_transform_active

from ..batch import batch_for
from ..calls import Function, mapped, values_in
from ..errors import refuse
from ..executors.lining_up import same_dim
from ..executors.loop import per_sample
from ..executors.stock import as_stock, is_stock
from ..layout import BATCH, Layout, holds_all_rows, is_ordinary, layout_of
from ..plans import Aligned, Composite, Description, Operand, RuleContext
from ..registry import composite, rule
from ..size import Size, computed, holds
from ..tensor import INTEGERS, PaddedTensor, batch_in, dims_of, from_data
from ..views import after_write, before_write, numbered_like, put, stored
from .common import as_number, fall_back
from .labels import all_ordinary, broadcasting, label_at, labels_except, labels_of, unary
from .lookups import by_tensors, is_mask
from .slicing import ALL, from_the_start, is_tracked, parts_of, sliced


def _is_all(item: object) -> bool:
    """Whether it is `:`, or `0::1`."""
    if type(item) is not slice or item.stop is not None:
        return False
    pairs = (item.start, 0), (item.step, 1)
    return all(n is None or (type(n) is int and n == default) for n, default in pairs)


def _spelled_out(index: object, rank: int, ranks: Callable[[Any], int]) -> list[Any] | None:
    """The index without `...`, and with an item for every dimension. None if it has too many.

    `ranks` gives the number of dimensions that an item indexes.
    """
    items = list(index) if type(index) is tuple else [index]
    rest = rank - sum(ranks(x) for x in items if x is not None and x is not ...)
    at = [i for i, x in enumerate(items) if x is ...] or [len(items)]
    items[at[0] : at[0] + 1] = [ALL] * rest
    return items if rest >= 0 and len(at) == 1 else None


@rule("__getitem__", sizes=True)
def getitem(call: RuleContext, x: Operand, index: object) -> Description:
    """Numbers and slices along ordinary dimensions are the same index on the packed data."""
    items = _spelled_out(index, x.rank, lambda item: 1) if len(call.operands) == 1 else None
    if items is None or x.layout is None:
        return Composite(_indexed)
    labels, result = iter(labels_of(x)), []
    for item in items:
        d = None if item is None else next(labels)
        if not all(n is None or type(n) is int for n in parts_of([item])):
            return Composite(_indexed)
        if d is not None and not _is_all(item) and x.size(d) is None:
            return Composite(_indexed)
        result += [d if _is_all(item) else None] * (type(item) is not int)
    whole = (ALL,) * x.layout.is_stacked + tuple(items)
    return unary(x, result, leading=labels_of(x), call=lambda _, data, index: data[whole])


def _as_item(item: object, x: Tensor) -> Any:
    """An item of an index, with a tensor for a list, and a number or a `Size` for a 0-d tensor."""
    if isinstance(item, list | np.ndarray | range) and not any(type(n) is Size for n in item):
        return torch.as_tensor(item, device=x.device, dtype=None if len(item) else torch.int64)
    if type(item) is slice:
        parts = item.start, item.stop, item.step
        return slice(*[n if n is None else _as_item(n, x) for n in parts])
    is_number = not isinstance(item, Tensor) or (item.dim() == 0 and item.dtype in INTEGERS)
    return as_number(item) if is_number else item


def _items(x: Tensor, index: object) -> list[Any] | None:
    items = tuple(_as_item(item, x) for item in (index if type(index) is tuple else [index]))
    if any(isinstance(item, bool | list | tuple) for item in items):
        return None
    return _spelled_out(items, x.dim(), lambda item: item.dim() if is_mask(item) else 1)


def _batch_first(x: Tensor, items: list[object]) -> tuple[Any, Any] | None:
    """`x[n, ...]` as two indices, since the rest need only fit sample `n`. Otherwise None."""
    if type(x) is not PaddedTensor or not x._layout.axes or (d := x._layout.batch_dim) is None:
        return None
    if x._layout.dims[d] != (BATCH,) or any(y is None or is_mask(y) for y in items[:d]):
        return None
    n, rest = items[d], (*items[:d], *items[d + 1 :])
    if type(n) is not int or all(map(_is_all, rest)) or x._batch.is_traced:
        return None
    return (*[ALL] * d, n), mapped(lambda y: y.each[n] if type(y) is Size else y, rest)


def _indexed(function: Function, x: Tensor, index: object) -> Tensor:
    if func_transform_active() and is_stock(values_in(x, index)):  # as vmap makes masks
        return as_stock(function, (x, index), {}, keeps_rows=False)
    items = _items(x, index)
    if items is None:
        return fall_back(function, x, index)
    values = [x, *parts_of(items)]
    if not is_tracked(values):
        return x[tuple(items)]
    if (split := _batch_first(x, items)) is not None:
        return x[split[0]][split[1]]
    # As in torch, numbers and slices come first, and leave the tensors to index what they give.
    rest, d, samples = [], x.dim(), batch_in(values)
    for item in reversed(items):
        d -= 0 if item is None else item.dim() if is_mask(item) else 1
        if item is None:
            x = x.unsqueeze(d)
        elif not isinstance(item, Tensor) and not _is_all(item):
            x = sliced(x, d, item, samples)
        if isinstance(item, Tensor) or item is None or type(item) is slice:
            rest.append(item if isinstance(item, Tensor) else ALL)
    return by_tensors(x, rest[::-1]) if any(isinstance(item, Tensor) for item in rest) else x


@composite("masked_select")
def masked_select(function: Function, input: Tensor, mask: Tensor) -> Tensor:
    input, mask = torch.broadcast_tensors(input, mask)
    return input[mask]


@rule("masked_scatter")
def masked_scatter(input: Operand, mask: Operand, source: Operand) -> Description:
    """The source's values go to the samples in turn, so the data must have them in that order."""
    if source.layout is not None:
        if not (source.layout.data_is_stock or _is_sample_major(source.layout)):
            return None
        return Composite(_scatter_in_turn)
    if input.layout is None or not _is_sample_major(input.layout) or input.dims[0][0] is not BATCH:
        return None
    return broadcasting([input, mask], along=labels_of(input), joins=True)


def _scatter_in_turn(function: Function, x: Tensor, mask: Tensor, source: PaddedTensor) -> Tensor:
    """Values that one sample leaves over must not go to the next, so all must be used."""
    if source._batch.alone and type(x) is PaddedTensor:
        return per_sample(function, (x, mask, source), {}, x._layout.batch_dim)
    if source._batch.is_traced:
        refuse("masked_scatter must count the positions that its mask selects")
    selected = torch.ones_like(x, dtype=torch.bool) & mask
    count = stored(selected).sum()
    if source._batch.count > 1 and int(count) < source._data.numel():
        refuse(
            "masked_scatter would give the values that a sample leaves over to the next one",
            "Pass as many values as the mask selects.",
        )
    return function(x, mask, source._data)


def _is_sample_major(layout: Layout) -> bool:
    return holds_all_rows(tuple(layout.factors), layout.axes)


@composite("__setitem__")
def setitem(function: Function, x: Tensor, index: object, value: object) -> None:
    values = values_in(x, index, value)
    is_padded = [type(y) is Size or (type(y) is PaddedTensor and y._layout.axes) for y in values]
    if not any(is_padded) and is_stock(values):
        before_write(x)
        as_stock(function, (x, index, value), {})
        after_write(x)
    elif (items := _items(x, index)) is not None and is_tracked([x, *parts_of(items)]):
        _assign(x, tuple(items), value)
    else:
        fall_back(function, x, index, value)


def _assign(x: Tensor, index: tuple[Any, ...], value: Any) -> None:
    if type(value) in (bool, int, float) and (mask := _only_mask(x, index)) is not None:
        x.masked_fill_(mask.to(x.device), value)  # which needs no count of the positions
        return
    if type(value) is Size:
        value = from_data(sent(value.tensor(), x.device), layout_of(()), batch_for(value))
    elif not isinstance(value, Tensor):
        value = sent(torch.as_tensor(value, dtype=x.dtype, device="cpu"), x.device)
    while type(value) is not PaddedTensor and value.shape[:1] == (1,):
        value = value[0]
    is_batch, has_tensors = type(x) is PaddedTensor, any(isinstance(item, Tensor) for item in index)
    if is_batch and not has_tensors and type(view := x[index]) is PaddedTensor:
        view.copy_(value)
        return
    places, value = torch.broadcast_tensors(numbered_like(x)[index], value)
    if not is_batch and type(places) is PaddedTensor and places._layout.batch_dim is None:
        reason = "it assigns each sample's own values or positions to a plain tensor"
        refuse(reason, "Start from torch.zeros_like(x).")
    put(x, stored(places), stored(value), refuses_repeats=not is_batch)


def _only_mask(x: Tensor, index: tuple[Any, ...]) -> Tensor | None:
    """If the index is just a padded mask with the first sizes of `x`, that at the rank of `x`."""
    mask, *others = index
    if {type(x), type(mask)} != {PaddedTensor} or mask.dtype != torch.bool or mask.dim() > x.dim():
        return None
    if not all(map(_is_all, others)) or not all(map(same_dim, dims_of(mask), dims_of(x))):
        return None
    return mask[(..., *[None] * (x.dim() - mask.dim()))]


@composite(torch.select, Tensor.select)
def select(function: Function, input: Tensor, dim: int, index: Any) -> Tensor:
    return input[(*[ALL] * (input.dim() + label_at(dim, input.dim())), index)]


@composite(torch.narrow, Tensor.narrow)
def narrow(function: Function, input: Tensor, dim: int, start: int, length: int) -> Tensor:
    size, start = input.shape[dim], _as_item(start, input)
    first = computed(from_the_start, start, size)
    if not holds(lambda a, n, size: (a >= 0) & (n >= 0) & (a + n <= size), first, length, size):
        return fall_back(function, input, dim, start, length)
    before = [ALL] * (input.dim() + label_at(dim, input.dim()))
    return input[(*before, slice(first, first + length))]


@rule("index_select")
def index_select(input: Operand, dim: int, index: Operand) -> Description:
    if not input.rank or index.rank != 1:
        return None
    d = input.rank + label_at(dim, input.rank)
    return Composite(lambda _, x, dim=None, index=None, axis=None: x[(*[ALL] * d, index)])


def _mismatches(x: Operand, index: Operand) -> list[int]:
    """Where one has size 1, and the other is padded or the batch. `gather` does not broadcast."""
    pairs = {d: (x.dims[d], index.dims[d]) for d in labels_of(x)}
    return [d for d, pair in pairs.items() if (1,) in pair and not all(map(is_ordinary, pair))]


@rule("gather")
def gather(
    call: RuleContext, input: Operand, dim: int, index: Operand, **kwargs: object
) -> Description:
    d = label_at(dim, input.rank)
    if not 0 < input.rank == index.rank:
        return None
    apart = [i for i in _mismatches(input, index) if call.count > 1 or input.dims[i] != (BATCH,)]
    labels = labels_except(input, [d, *apart])
    fill = 0 if all_ordinary(input, [d]) and apart in ([], [d]) else None
    return Aligned([(index, labels_of(index)), (input, labels)], labels_of(index), fill=fill)


@rule("scatter scatter_add")
def scatter(call: RuleContext, input: Operand, dim: int, *_: object, **__: object) -> Description:
    d = label_at(dim, input.rank)
    for x in call.operands:
        if not 0 < x.rank == input.rank or not all_ordinary(x, [d]) or _mismatches(input, x):
            return None
    return Aligned([(x, labels_of(x)) for x in call.operands], labels_of(input))
