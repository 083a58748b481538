"""Indexing. An index means what it would mean for each sample alone: -1 is its last position."""

import operator
from typing import Any

import torch
from torch import Tensor

from isonorm._core.layouts import axis

from ..context import current, under_exact
from ..errors import Refusal, require, require_lengths
from ..padding import Dim, Factor, is_ordinary, is_padded, moved
from ..registry import Function, name_of, rule
from ..tensor import (
    PaddedTensor,
    dims_of,
    filled,
    has_zero_padding,
    mask_of,
    padding_of,
    plain,
    require_plain,
    samples_of,
    wrap,
    wrap_view,
)
from .common import broadcast, positions, resized, take, zero_filled

_HAS_POSITION = "each sample must have the positions that are indexed"


@rule(Tensor.__getitem__)
def getitem(function: Function, input: Tensor, index: Any) -> Tensor:
    items = items_of(input, index)
    if selects_positions(input, items):
        return input[valid_only(input, items)]
    _check_bounds(input, items)
    if isinstance(input, PaddedTensor) and input._padding.batch_dim is not None:
        batch = input._padding.batch_dim
        at = [n for n, item in enumerate(items) if item is not None][batch]
        if isinstance(items[at], int):  # one sample has no padding, so torch does the rest
            require_plain(*items)
            sample = selected(input, batch, items[at])
            return sample[(*items[:at], *items[at + 1 :])]
    # From the right, so that the dimensions that remain to be indexed keep their numbers.
    x, d = input, input.dim()
    for item in reversed(items):
        if item is None:
            dims = dims_of(x)
            x = wrap(x.unsqueeze(d), [*dims[:d], (), *dims[d:]], has_zero_padding(x))
            continue
        d -= 1
        if isinstance(item, slice):
            x = sliced(x, d, item)
        elif not isinstance(item, Tensor):
            x = selected(x, d, item)
    rest = [item for item in items if not isinstance(item, int)]
    tensors = {d: item for d, item in enumerate(rest) if isinstance(item, Tensor)}
    return by_tensors(x, tensors) if tensors else x


def _check_bounds(x: Tensor, items: list[Any]) -> None:
    """Raise torch's own errors, at the cost of a view."""
    x[tuple(slice(None) if isinstance(item, Tensor) else item for item in items)]


def is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype == torch.bool


def selects_positions(x: Tensor, items: list[Any]) -> bool:
    """Whether it has a mask that does more than pick features or whole samples."""
    if items and is_mask(items[0]) and is_padded(dims_of(x)[0]):
        return True
    return any(is_mask(i) and (i.dim() > 1 or isinstance(i, PaddedTensor)) for i in items)


def items_of(x: Tensor, index: Any) -> list[Any]:
    """An index as ints, slices, tensors and None, with the ellipsis written out."""
    items: list[Any] = []
    for item in index if isinstance(index, tuple) else (index,):
        if not (item is None or item is ... or isinstance(item, int | slice | Tensor)):
            item = torch.as_tensor(item)
        if isinstance(item, bool) or (is_mask(item) and item.dim() == 0):
            raise Refusal("its index is a single bool")
        items.append(operator.index(item) if isinstance(item, Tensor) and not item.dim() else item)
    used = sum([i.dim() if is_mask(i) else 1 for i in items if i is not None and i is not ...])
    at = [n for n, item in enumerate(items) if item is ...] or [len(items)]
    return items[: at[0]] + [slice(None)] * (x.dim() - used) + items[at[0] + 1 :]


def sliced(x: Tensor, d: int, item: slice) -> Tensor:
    if item.start is None and item.stop is None and item.step is None:
        return x
    result, dims = x[(slice(None),) * d + (item,)], dims_of(x)
    if is_ordinary(dims[d]):
        return wrap(
            result, dims if result.shape == x.shape else made_ordinary(dims, d), has_zero_padding(x)
        )
    if len(dims[d]) == 1 and dims[d][0].batch:
        return wrap(result, _of_samples(dims, item, result.shape[d]), has_zero_padding(x))
    lengths = padding_of(x).lengths_along(d)
    start, step = item.start or 0, item.step or 1
    first = _bound(start, lengths)
    last = lengths if item.stop is None else _bound(item.stop, lengths)
    new = ((last - first).clamp(min=0) + step - 1) // step
    if start >= 0:
        return resized(dims, result, {d: new})
    if item.stop is not None and item.stop >= 0:
        raise Refusal("its slice starts from the end and stops from the start")
    steps, first = positions(result.shape[d], first)
    return take(x, d, first + steps * step, new)


def _bound(bound: Any, lengths: Tensor) -> Tensor:
    return lengths.clamp(max=bound) if bound >= 0 else (lengths + bound).clamp(min=0)


def made_ordinary(dims: list[Dim], d: int) -> list[Dim]:
    return [*dims[:d], (), *dims[d + 1 :]]


def _of_samples(dims: list[Dim], index: Any, count: int) -> list[Dim]:
    """The dimensions of some of the samples."""
    if under_exact():
        run = current.run
        assert run is not None
        if not run.plain.is_every_sample(index):
            run.plain.batch_was_read = run.samples > 1
            raise Refusal("it indexes the batch dimension")
        return dims

    def subset(factor: Factor) -> Factor:
        if factor.lengths is None:
            return Factor(count, batch=True) if factor.batch else factor
        here = index.to(factor.lengths.device) if isinstance(index, Tensor) else index
        return Factor(factor.size, factor.lengths[here])

    return [tuple([subset(factor) for factor in dim]) for dim in dims]


def selected(x: Tensor, d: int, index: int) -> Tensor:
    result, dims = x.select(d, index), dims_of(x)
    rest = dims[:d] + dims[d + 1 :]
    if len(dims[d]) == 1 and dims[d][0].batch:
        index %= x.shape[d]
        return samples_of(sliced(x, d, slice(index, index + 1)), keepdim=False)[0]
    if is_ordinary(dims[d]):
        return wrap(result, rest, has_zero_padding(x))
    lengths = padding_of(x).lengths_along(d)
    inside = lengths > (index if index >= 0 else -index - 1)
    require_lengths(inside, lengths, _HAS_POSITION)
    if index < 0:
        result = take(x, d, (lengths + index).unsqueeze(1), torch.ones_like(lengths)).squeeze(d)
    return wrap(result, rest)


def by_tensors(x: Tensor, tensors: dict[int, Tensor]) -> Tensor:
    """Look up features, samples, or a position in each of some samples."""
    dims, at = dims_of(x), sorted(tensors)
    tensors = {d: t.nonzero()[:, 0] if is_mask(t) else t for d, t in tensors.items()}
    indices = [zero_filled(t) for t in tensors.values()]
    looked_up = broadcast(list(tensors.values()))
    if not all(is_ordinary(dims[d]) for d in at):
        padding = padding_of(x)
        batch = padding.batch_dim
        if batch not in tensors or len(dims[batch]) != 1 or len(looked_up) != 1 or looked_up[0]:
            raise Refusal("a tensor indexes a padded dimension without naming the sample of each")
        samples = tensors[batch]
        for n, d in enumerate(at):
            if is_padded(dims[d]):
                lengths = moved(padding.lengths_along(d), samples.device)[samples]
                index = moved(indices[n], samples.device)
                indices[n] = index = torch.where(index < 0, index + lengths, index)
                require((index >= 0) & (index < lengths), _HAS_POSITION)
        samples = torch.broadcast_tensors(samples, *indices)[0]
        dims = _of_samples(dims, samples, samples.shape[0])
        looked_up = [dims[batch]]
    result = x[tuple(indices[at.index(d)] if d in at else slice(None) for d in range(x.dim()))]
    rest = [dim for d, dim in enumerate(dims) if d not in at]
    where = at[0] if at[-1] - at[0] == len(at) - 1 else 0
    return wrap(result, rest[:where] + looked_up + rest[where:])


def valid_only(x: Tensor, items: list[Any]) -> Tensor:
    """A mask over the leading dimensions, less the padding: it selects from all samples joined."""
    mask = items[0]
    whole = all(isinstance(item, slice) and item == slice(None) for item in items[1:])
    if not (is_mask(mask) and whole and all(is_ordinary(dim) for dim in dims_of(x)[mask.dim() :])):
        raise Refusal("its mask must be the only index, and cover every padded dimension")
    if mask.shape != x.shape[: mask.dim()]:
        raise IndexError(
            f"The shape of the mask {list(mask.shape)} does not match the shape of the indexed "
            f"tensor {list(x.shape)}"
        )
    leading = wrap_view(mask, dims_of(x)[: mask.dim()])
    both = wrap_view(mask, broadcast([leading, mask]))
    return mask & mask_of(both)


@rule(torch.select, Tensor.select)
def select(function: Function, input: Tensor, dim: int, index: int) -> Tensor:
    return selected(input, axis(dim, input.dim()), index)


@rule(torch.narrow, Tensor.narrow)
def narrow(function: Function, input: Tensor, dim: int, start: int, length: int) -> Tensor:
    function(input.detach(), dim, start, length)  # torch's errors
    d, stop = axis(dim, input.dim()), start + length
    if is_padded(dims_of(input)[d]):
        lengths = padding_of(input).lengths_along(d)
        inside = lengths >= (stop if start >= 0 else -start)
        require_lengths(inside, lengths, _HAS_POSITION)
    return sliced(input, d, slice(start, None if start < 0 and stop == 0 else stop))


@rule("index_select")
def index_select(function: Function, input: Tensor, dim: int, index: Tensor) -> Tensor:
    return by_tensors(
        input, {axis(dim, input.dim()): index.reshape(-1) if index.dim() == 0 else index}
    )


@rule("masked_select")
def masked_select(function: Function, input: Tensor, mask: Tensor) -> Tensor:
    both = wrap(torch.broadcast_tensors(plain(mask), input)[0].clone(), broadcast([input, mask]))
    return function(input, filled(both, False))


@rule("gather take_along_dim")
def gather(function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    values = [*args, *kwargs.values()]
    (index,) = [value for value in values if isinstance(value, Tensor)]
    given = [value for value in values if type(value) is int]
    if not given:
        raise Refusal("it flattens the batch", "Give it a dim.")
    d = axis(given[0], input.dim())
    # Along the other dimensions, the index lines up with the input, or with its start.
    if name_of(function) == "gather" and index.dim() == input.dim():
        for other, size in enumerate(index.shape):
            if other != d and size < input.shape[other] and not is_padded(dims_of(index)[other]):
                input = narrow(torch.narrow, input, other, 0, size)
    row = wrap(input.narrow(d, 0, 1), made_ordinary(dims_of(input), d))
    dims = broadcast([row, index])
    inside = filled(wrap_view(index, dims), 0) if any(map(is_padded, dims)) else index
    if not is_ordinary(dims_of(input)[d]):
        padding = padding_of(input)
        lengths = padding.spread(padding.lengths_along(d).unsqueeze(1), d, index.device)
        ok = (inside >= 0) & (inside < lengths)
        if any(map(is_padded, dims)):
            ok = filled(wrap(ok, dims), True)
        require(ok, _HAS_POSITION)
    result = (
        input.gather(d, inside)
        if name_of(function) == "gather"
        else input.take_along_dim(inside, d)
    )
    return wrap(result, dims)
