"""The loop over the samples, which is what every operation means, and the ways in and out of it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core.devices import fetched
from isonorm._internals.tensors import is_alias

from ..batch import Batch, batch_of
from ..calls import Arguments, Function, Keywords, effects_of, name_of, replaced, values_in
from ..context import Refusal, current
from ..errors import UNPAD, refuse
from ..indices import is_integer
from ..layout import BATCH, Dim, has_batch, is_ordinary, padded_factors
from ..packing import factored, packed, unpacked
from ..size import Count, Size, without_batch_size
from ..tensor import (
    PaddedTensor,
    batch_in,
    data_of,
    described,
    dims_of,
    own_size,
    samples_of,
    wrapped,
)
from ..views import has_true_strides, linked, undecided
from .stock import as_stock, is_stock

BatchDims = int | Sequence[int | None] | None  # of every result, or of each
_PICKING = "getitem", "gather", "scatter", "index", "take"
_MAY_COPY = ("reshape", "flatten", "ravel", "contiguous")


def _extents(dim: Dim, count: int) -> tuple[int, ...]:
    size = own_size(dim)
    return size.each if type(size) is Size else (size,) * count


def joined(
    parts: Sequence[Tensor],
    batch_dim: int | None,
    sources: Sequence[Any],
    samples: Batch,
    may_be_padded: Callable[[Size, int], bool] = lambda size, extent: size.is_uniform,
    is_padded: int | None = None,
    stock: Any = None,
) -> PaddedTensor:
    """The samples' own results as a batch. It takes its `Size`s from `sources` where they fit.

    `stock` is the result for a `padded_sample`, which shows the dimensions that are padded. Without
    it, one on which all samples agree is padded if a source's is, and `may_be_padded`.
    """
    first, count = parts[0], len(parts)
    if first.layout is not torch.strided:
        refuse("a batch cannot be sparse")
    if any(x.dim() != first.dim() or x.dtype != first.dtype for x in parts):
        refuse("the samples get results of different ranks or dtypes")
    tensors = [dims_of(x) for x in sources if type(x) is PaddedTensor]
    alike = [dims for dims in tensors if len(dims) == first.dim()]
    sizes = [(x.own(),) for x in sources if type(x) is Size and type(x.each[0]) is int]
    has_stock = isinstance(stock, Tensor) and stock.dim() == first.dim()
    dims: list[Dim] = []
    for d, extents in enumerate(zip(*[x.shape for x in parts], strict=True)):
        is_batch, is_even = d == batch_dim, extents.count(extents[0]) == count
        here = [dims[d] for dims in alike if has_batch(dims[d]) == is_batch]
        anywhere = [dim for dims in tensors for dim in dims if has_batch(dim) == is_batch]
        known = here + ([] if is_even and extents[0] == 1 else anywhere + sizes * (not is_batch))
        padded = max(int(stock.shape[d]), *extents) if has_stock else None
        known = [x for x in known if not is_ordinary(x) and padded in (None, _padded_size(x))]
        dim = next((x for x in known if _extents(x, count) == extents), None)
        if d == is_padded:
            dim = (BATCH, Size(extents)) if is_batch else (Size(extents),)
        elif dim is None:
            old: Any = next((own_size(x) for x in here if padded_factors([x])), None)
            if padded is not None:
                old = old if old is not None else next(iter(padded_factors(anywhere + sizes)), None)
                size = with_padding(extents, padded, old)
            elif is_even and (old is None or extents[0] == 1 or not may_be_padded(old, extents[0])):
                size = extents[0]
            else:
                spare = old.padded - max(old.each) if _is_shifted(old, extents) else 0
                size = Size(extents, max(extents) + spare, places=getattr(old, "places", None))
            dim = (BATCH, size) if is_batch else (size,)
        dims.append(dim)
    layout, batch = described(dims, samples)
    return wrapped(packed(parts, layout, batch, batch.each_sample()), layout, batch)


def _padded_size(dim: Dim) -> int:
    size = own_size(dim)
    return size.padded if type(size) is Size else size


def _is_shifted(size: Size | None, extents: tuple[int, ...]) -> bool:
    return size is not None and len({a - b for a, b in zip(size.each, extents, strict=True)}) == 1


def with_padding(each: Sequence[int], padded: int, source: Size | None) -> Any:
    """A number for each sample, which is `padded` in the stock batch."""
    if {*each} == {padded}:
        return padded
    return Size(tuple(each), padded, places=None if source is None else source.places)


def joined_numbers(each: Sequence[Any]) -> Any:
    """What the samples get, if it is no tensor."""
    first = each[0]
    if all(x is first or (type(x) is type(first) and x == first) for x in each):
        return first
    if {*map(type, each)} not in ({int}, {float}, {bool}):
        refuse(f"the samples get different Python values, such as {first!r:.40}")
    return Size(tuple(each))


def note(reason: str) -> None:
    """Tell `check` that an operation runs sample by sample."""
    if current.notes is not None and current.run is not None and current.run.modules:
        current.notes.append((current.run.modules[-1], reason, False))


def note_error(function: Function, samples: Batch, n: int) -> None:
    """Have the method split. The model may catch the error, or not get to this call alone."""
    if current.run is not None and samples.count > 1:
        current.run.refusal = Refusal(f"{name_of(function)} raises for sample {n}", UNPAD)


def of_sample(
    parts: dict[int, list[Tensor]], n: int, has_batch_dim: bool, copies: int = 1
) -> Callable[[Any], Any]:
    def own(x: Any) -> Any:
        if type(x) is Count:
            return without_batch_size(x) * copies if has_batch_dim else x
        if type(x) is Size:
            if x.joined:
                return x.each[n] * copies if has_batch_dim else x.value()
            return x.each[n]
        return parts[id(x)][n] if id(x) in parts else x

    return own


def _as_alone(x: PaddedTensor) -> list[Tensor]:
    """The samples, without the gaps in memory that their neighbours leave."""
    is_dense = torch.ops.aten.is_non_overlapping_and_dense
    if not is_dense(x._data):
        return samples_of(x)
    return [
        part if part.is_contiguous() or is_dense(part) else part.clone() for part in samples_of(x)
    ]


def per_sample(
    function: Function,
    args: Arguments,
    kwargs: Keywords,
    batch_dims: BatchDims,
    is_padded: int | None = None,
    is_view: bool = False,
) -> Any:
    """Call `function` for each sample. Plain tensors are the same for all.

    Dimension `is_padded` of the result is padded, even if the samples agree on its size. With
    `is_view`, the result is a view of the first argument even if a sample is copied.
    """
    values = values_in(args, [*kwargs.values()])
    samples = batch_in(values)
    if samples.is_traced:
        refuse(f"{name_of(function)} must run sample by sample")
    tensors = [x for x in values if type(x) is PaddedTensor]
    parts = {id(x): _as_alone(x) for x in tensors}
    written = values_in(effects_of(function).written(args, kwargs))
    if any(type(x) is not PaddedTensor for x in written):
        if is_stock(values) and samples.alone:
            return as_stock(function, args, kwargs)
        refuse(f"{name_of(function)} writes each sample's own values to a plain tensor", _OWN)
    for x in written:  # autograd refuses a write to one of the views that `split` returns
        parts[id(x)] = [part.clone() for part in parts[id(x)]]
    has_batch_dim, results = any(x._layout.batch_dim is not None for x in tensors), []
    for n in range(samples.count):
        own_args, own_kwargs = replaced(of_sample(parts, n, has_batch_dim), args, kwargs)
        try:
            results.append(function(*own_args, **own_kwargs))
        except (RuntimeError, IndexError, ValueError) as error:
            error.add_note(f"Sample {n} of the batch raises this alone too.")
            note_error(function, samples, n)
            raise
    for x in written:
        x._data.copy_(packed(parts[id(x)], x._layout, x._batch, x._batch.each_sample()))

    stock = None
    if not written and has_spare(values):
        stock = _on_padded_sample(function, args, kwargs, samples, has_batch_dim)
    may_copy = name_of(function) in _MAY_COPY and not is_view

    def join(each: Sequence[Any], i: int | None) -> Any:
        if isinstance(each[0], tuple | list):
            refuse(f"{name_of(function)} returns nested results")
        if not isinstance(each[0], Tensor):
            return joined_numbers(each)
        for x in tensors:
            if not may_copy and all(a is b for a, b in zip(each, parts[id(x)], strict=True)):
                return x
        d = batch_dims[i or 0] if isinstance(batch_dims, Sequence) else batch_dims
        like = stock if i is None or stock is None or len(stock) <= i else stock[i]
        result = joined(each, d, values, samples, is_padded=is_padded, stock=like)
        for y in [y for y in values if isinstance(y, Tensor)]:
            shared = set(map(is_alias, each, parts.get(id(y), [y] * samples.count)))
            if len(shared) > 1 or (may_copy and not has_true_strides(y)):
                return undecided(result, y)
            if shared == {True} or is_view:
                return linked(
                    result, y, _view(function, args, kwargs, batch_dims, y, i), overlaps=True
                )
        return result

    if not isinstance(results[0], tuple | list):
        return join(results, None)
    if len({*map(len, results)}) > 1:
        refuse(f"{name_of(function)} gives the samples different numbers of results")
    return type(results[0])([join(each, i) for i, each in enumerate(zip(*results, strict=True))])


def check_positions(function: Function, args: Arguments, kwargs: Keywords) -> None:
    """Before the loop, with a caller's index that may point into the padding.

    The stock batch has those positions, but a sample alone would fail an assertion on the device,
    which ends the process. So if it is in doubt, the call is tried on the CPU, which raises.
    """
    x = args[0] if args else kwargs.get("input")
    if type(x) is not PaddedTensor or x.device.type in ("cpu", "meta") or not x._layout.axes:
        return
    if not any(word in name_of(function) for word in _PICKING) or x._batch.is_traced:
        return
    values = values_in(args, [*kwargs.values()])
    indices = fetched([y for y in values if is_integer(y)])
    shortest = min(min(size.each, default=0) for size in x._batch.sizes)
    if any(((y < -shortest) | (y >= shortest)).any() for y in indices):
        with torch.no_grad():
            args, kwargs = replaced(lambda y: y.cpu() if torch.is_tensor(y) else y, args, kwargs)
            Size.dispatch(function, (), args, kwargs)


def padded_sample(x: PaddedTensor, n: int) -> Tensor:
    """Sample `n`, with as much padding as it has in the stock batch."""
    layout, batch = x._layout, x._batch
    one = batch_of(1, [Size(size.each[n : n + 1], size.padded) for size in batch.sizes])
    rows = factored(data_of(x).detach(), layout, batch.total)
    rows = rows.narrow(layout.lead, batch.offsets[n], one.total).reshape(layout.shape(one.total))
    return unpacked(rows, layout, one, [one.whole()])[0].clone()


def has_spare(values: Sequence[Any]) -> bool:
    """Whether no sample is as large as the stock batch, and so none shows its results' shapes."""
    sizes = [x._batch.sizes if type(x) is PaddedTensor else [x] for x in values]
    return any(type(size) is Size and size.has_spare for own in sizes for size in own)


def _on_padded_sample(
    function: Function, args: Arguments, kwargs: Keywords, samples: Batch, has_batch_dim: bool
) -> Any:
    n = max(range(samples.count), key=samples.rows.__getitem__)

    def own(x: Any) -> Any:
        if type(x) is Size and (has_batch_dim or not x.joined):
            return x.padded
        return (
            padded_sample(x, n) if type(x) is PaddedTensor else of_sample({}, n, has_batch_dim)(x)
        )

    own_args, own_kwargs = replaced(own, args, kwargs)
    # It may fail where the model has made a size from each sample's values.
    with torch.no_grad(), contextlib.suppress(RuntimeError, IndexError, ValueError):
        return function(*own_args, **own_kwargs)


_OWN = "Start from a tensor of the batch's own shape, as torch.zeros_like(x) makes one."


def _view(
    function: Function, args: Arguments, kwargs: Keywords, dims: BatchDims, x: Tensor, i: int | None
) -> Callable[[Tensor], PaddedTensor]:
    def again(source: Tensor) -> PaddedTensor:
        result = per_sample(
            function, *replaced(lambda y: source if y is x else y, args, kwargs), dims
        )
        return result if i is None else result[i]

    return again
