"""The loop over the samples, which is what every operation means, and the ways in and out of it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core.devices import fetched
from isonorm._internals.tensors import is_alias

from ..batch import Batch, batch_of
from ..calls import Arguments, Function, Keywords, Values, name_of, replaced, values_in, written_by
from ..context import Refusal, current
from ..errors import UNPAD, refuse
from ..indices import is_integer
from ..layout import BATCH, Dim, has_batch_axis, is_ordinary, padded_factors
from ..packing import factored, packed, unpacked
from ..size import Count, Size, without_batch_size
from ..tensor import (
    PaddedTensor,
    batch_in,
    data_of,
    described,
    dims_of,
    from_data,
    samples_of,
    size_alone,
)
from ..views import has_true_strides, linked, undecided
from .stock import as_stock, is_stock

BatchDims = int | Sequence[int | None] | None  # the batch dimension of every result, or of each
_PICKING = "getitem", "gather", "scatter", "index", "take"
_MAY_COPY = ("reshape", "flatten", "ravel", "contiguous")
_START_FROM_BATCH = (
    "Start from a tensor of the batch's own shape, as torch.zeros_like(x) makes one."
)


def from_samples(
    parts: Sequence[Tensor],
    batch_dim: int | None,
    sources: Sequence[object],
    samples: Batch,
    may_be_padded: Callable[[Size, int], bool] = lambda size, extent: size.is_uniform,
    is_padded: int | None = None,
    stock: object = None,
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
    sizes = [(x.without_batch(),) for x in sources if type(x) is Size and type(x.each[0]) is int]
    stock_shape = stock.shape if isinstance(stock, Tensor) and stock.dim() == first.dim() else None
    dims: list[Dim] = []
    for d, extents in enumerate(zip(*[x.shape for x in parts], strict=True)):
        is_batch, is_even = d == batch_dim, extents.count(extents[0]) == count
        padded = None if stock_shape is None else max(int(stock_shape[d]), *extents)
        # A source's dimension at the same index comes first. Sizes of 1 alone say nothing.
        here = [x[d] for x in tensors if len(x) == first.dim() and has_batch_axis(x[d]) == is_batch]
        anywhere = [dim for x in tensors for dim in x if has_batch_axis(dim) == is_batch]
        known = here + ([] if is_even and extents[0] == 1 else anywhere + sizes * (not is_batch))
        dim = next((x for x in known if _fits(x, extents, padded)), None)
        if d == is_padded:
            dim = (BATCH, Size(extents)) if is_batch else (Size(extents),)
        elif dim is None:
            old = next((size_alone(x) for x in here if padded_factors([x])), None)
            if padded is not None:
                old = old if old is not None else next(iter(padded_factors(anywhere + sizes)), None)
                size = with_padding(extents, padded, old)
            elif is_even and (old is None or extents[0] == 1 or not may_be_padded(old, extents[0])):
                size = extents[0]
            else:
                size = _size_after(old, extents)
            dim = (BATCH, size) if is_batch else (size,)
        dims.append(dim)
    layout, batch = described(dims, samples)
    return from_data(packed(parts, layout, batch, batch.each_sample()), layout, batch)


def _fits(dim: Dim, extents: tuple[int, ...], padded: int | None) -> bool:
    """Whether `dim` is not ordinary, and has these sizes, and this padded size if that is known."""
    if is_ordinary(dim):
        return False
    size = size_alone(dim)
    if type(size) is Size:
        return padded in (None, size.padded) and size.each == extents
    return padded in (None, size) and (size,) * len(extents) == extents


def _size_after(old: Size | None, extents: tuple[int, ...]) -> Size:
    """If all samples have grown or shrunk alike, the padding beyond the longest one stays."""
    if old is None:
        return Size(extents)
    is_shifted = len({a - b for a, b in zip(old.each, extents, strict=True)}) == 1
    spare = old.padded - max(old.each) if is_shifted else 0
    return Size(extents, max(extents) + spare, places=old.places)


def with_padding(each: Sequence[int], padded: int, source: Size | None) -> Size | int:
    """A number for each sample, which is `padded` in the stock batch."""
    if {*each} == {padded}:
        return padded
    return Size(tuple(each), padded, places=None if source is None else source.places)


def number_or_size(each: Sequence[object]) -> Any:
    """The samples' results that are no tensors, as their common value or as a `Size`."""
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
    """Under `exact`, ask for a split: the model may catch the error, or skip this call alone."""
    if current.run is not None and samples.count > 1:
        current.run.refusal = Refusal(f"{name_of(function)} raises for sample {n}", UNPAD)


def of_sample(
    parts: dict[int, list[Tensor]], n: int, has_batch_dim: bool, copies: int = 1
) -> Callable[[object], object]:
    """For `replaced`: each value as a batch of `copies` of sample `n` has it.

    `parts` has the samples of each tensor, by its id.
    """

    def replace(x: object) -> object:
        if type(x) is Count:
            return without_batch_size(x) * copies if has_batch_dim else x
        if type(x) is Size:
            if x.includes_batch:
                return x.each[n] * copies if has_batch_dim else x.value()
            return x.each[n]
        return parts[id(x)][n] if id(x) in parts else x

    return replace


def _as_alone(x: PaddedTensor) -> list[Tensor]:
    """The samples with the strides that they have alone, without gaps for their neighbours."""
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
    written = written_by(function, args, kwargs)
    if any(type(x) is not PaddedTensor for x in written):
        if is_stock(values) and samples.alone:
            return as_stock(function, args, kwargs)
        refuse(
            f"{name_of(function)} writes each sample's own values to a plain tensor",
            _START_FROM_BATCH,
        )
    for x in written:  # autograd refuses a write to one of the views that `split` returns
        parts[id(x)] = [part.clone() for part in parts[id(x)]]
    has_batch_dim, results = any(x._layout.batch_dim is not None for x in tensors), []
    for n in range(samples.count):
        sample_args, sample_kwargs = replaced(of_sample(parts, n, has_batch_dim), args, kwargs)
        try:
            results.append(function(*sample_args, **sample_kwargs))
        except (RuntimeError, IndexError, ValueError) as error:
            error.add_note(f"Sample {n} of the batch raises this alone too.")
            note_error(function, samples, n)
            raise
    for x in written:
        x._data.copy_(packed(parts[id(x)], x._layout, x._batch, x._batch.each_sample()))

    stock = None
    if not written and _has_spare(values):
        stock = _on_padded_sample(function, args, kwargs, samples, has_batch_dim)
    may_copy = name_of(function) in _MAY_COPY and not is_view

    def join(each: Sequence[Any], i: int | None) -> object:
        """The `i`-th result, or with None the only one."""
        if isinstance(each[0], tuple | list):
            refuse(f"{name_of(function)} returns nested results")
        if not isinstance(each[0], Tensor):
            return number_or_size(each)
        for x in tensors:
            if not may_copy and all(a is b for a, b in zip(each, parts[id(x)], strict=True)):
                return x
        d = batch_dims[i or 0] if isinstance(batch_dims, Sequence) else batch_dims
        like = stock if i is None or stock is None or len(stock) <= i else stock[i]
        result = from_samples(each, d, values, samples, is_padded=is_padded, stock=like)
        # If the samples' results are views of an operand, the packed copy must act as one.
        for y in [y for y in values if isinstance(y, Tensor)]:
            shared = set(map(is_alias, each, parts.get(id(y), [y] * samples.count)))
            if len(shared) > 1 or (may_copy and not has_true_strides(y)):
                return undecided(result, y)
            if shared == {True} or is_view:
                view = _view(function, args, kwargs, batch_dims, y, i)
                return linked(result, y, view, overlaps=True)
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
            PaddedTensor.__torch_function__(function, (), args, kwargs)


def padded_sample(x: PaddedTensor, n: int) -> Tensor:
    """Sample `n`, with as much padding as it has in the stock batch."""
    layout, batch = x._layout, x._batch
    one = batch_of(1, [Size(size.each[n : n + 1], size.padded) for size in batch.sizes])
    rows = factored(data_of(x).detach(), layout, batch.total)
    rows = rows.narrow(layout.lead, batch.offsets[n], one.total).reshape(layout.shape(one.total))
    return unpacked(rows, layout, one, [one.whole()])[0].clone()


def _has_spare(values: Values) -> bool:
    """Whether no sample is as large as the stock batch, and so none shows its results' shapes."""
    sizes = [n for x in values for n in (x._batch.sizes if type(x) is PaddedTensor else [x])]
    return any(type(size) is Size and size.has_extra_padding for size in sizes)


def _on_padded_sample(
    function: Function, args: Arguments, kwargs: Keywords, samples: Batch, has_batch_dim: bool
) -> Any:
    """The result for the largest sample with its padding, which has the stock batch's sizes."""
    n = max(range(samples.count), key=samples.rows.__getitem__)

    def replace(x: object) -> object:
        if type(x) is Size and (has_batch_dim or not x.includes_batch):
            return x.padded
        if type(x) is PaddedTensor:
            return padded_sample(x, n)
        return of_sample({}, n, has_batch_dim)(x)

    args, kwargs = replaced(replace, args, kwargs)
    # It may fail where the model has made a size from each sample's values.
    with torch.no_grad(), contextlib.suppress(RuntimeError, IndexError, ValueError):
        return function(*args, **kwargs)


def _view(
    function: Function, args: Arguments, kwargs: Keywords, dims: BatchDims, x: Tensor, i: int | None
) -> Callable[[Tensor], PaddedTensor]:
    """The same call with another tensor in the place of `x`."""

    def again(source: Tensor) -> PaddedTensor:
        arguments = replaced(lambda y: source if y is x else y, args, kwargs)
        result = per_sample(function, *arguments, dims)
        return result if i is None else result[i]

    return again
