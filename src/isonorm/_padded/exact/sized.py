"""The commonest calls that take a size, on the whole batch. Others run for each sample."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core import torch_internals

from ..errors import Refusal
from ..padding import Dim, Factor, has_batch
from ..registry import Function, name_of, named
from ..rules.common import listed
from ..tensor import PaddedTensor, dims_of, has_zero_padding, plain, wrap
from .per_sample import padded_dim
from .run import Run
from .sizes import NUMBERS, PlainSize, Size, padded_value
from .trees import leaves

FOLLOWERS: dict[Function, Function] = {}
ALWAYS: set[Function] = set()  # these are checked even if all their sizes are plain


def _follows(names: str, always: bool = False) -> Callable[[Function], Function]:
    def register(follower: Function) -> Function:
        FOLLOWERS.update(dict.fromkeys(named(names), follower))
        ALWAYS.update(named(names) if always else ())
        return follower

    return register


def _by_rule(function: Function, *args: Any, **kwargs: Any) -> Any:
    return PaddedTensor.__torch_function__(function, (), args, kwargs)


def _require_shape(run: Run, result: Tensor, sizes: Sequence[Any], start: int = 0) -> Tensor:
    """Rules keep each sample's values in order. So the right shape proves a reshape right."""
    for wanted, size in zip(sizes, run.shape_of(result)[start:], strict=False):
        if wanted is size or (type(wanted) is PlainSize and wanted == padded_value(size)):
            continue
        if type(wanted) is not Size and wanted == -1:
            continue
        each = [x.each if type(x) is Size else (x,) * run.samples for x in (wanted, size)]
        if each[0] != each[1]:
            raise Refusal("its sizes do not fit how the batch is arranged")
    return result


@_follows("view reshape", always=True)
def _reshape(run: Run, function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
        return _by_rule(function, input, *args, **kwargs)
    if type(input) is not PaddedTensor:
        raise Refusal("it arranges a plain tensor by a sample's sizes")
    sizes = listed(args, kwargs)
    padded = [padded_value(size) for size in sizes]
    try:
        result = _by_rule(function, input, padded)
    except RuntimeError as error:
        if isinstance(error, Refusal) or name_of(function) != "view":
            raise
        result = _by_rule(Tensor.reshape, input, padded)  # a sample alone has other strides
        run.aliases.link([input], [result])
    return _require_shape(run, result, sizes)


@_follows("view_as reshape_as", always=True)
def _reshape_as(run: Run, function: Function, input: Tensor, other: Tensor) -> Tensor:
    if run.plain.holds(input) or run.plain.holds(other):
        return _by_rule(function, input, other)
    method = Tensor.view if name_of(function) == "view_as" else Tensor.reshape
    return _reshape(run, method, input, run.shape_of(other))


@_follows("unflatten", always=True)
def _unflatten(run: Run, function: Function, input: Tensor, dim: int, sizes: Any) -> Tensor:
    result = _by_rule(function, input, dim, [padded_value(size) for size in sizes])
    return _require_shape(run, result, sizes, dim % len(dims_of(input)))


def _dims_for(run: Run, sizes: Sequence[Any]) -> list[Dim]:
    """The dimensions of a new tensor with these sizes."""
    dims: list[Dim] = []
    for d, size in enumerate(sizes):
        if type(size) is PlainSize and d == 0 and size == run.samples:
            dims.append(run.batch)
        elif type(size) is not Size:
            dims.append(())
        elif size.dim is not None:
            dims.append(size.dim)
        elif size.is_uniform and size.padded == size.each[0] * run.samples:
            dims.append((*run.batch, Factor(size.each[0])))
        elif min(size.each) >= 0:
            dims.append(padded_dim(size.each))
        else:
            raise Refusal("a size is negative")
    return dims


def _extent(dim: Dim, size: Any) -> int:
    return math.prod([factor.size for factor in dim]) if dim else size


@_follows("expand broadcast_to", always=True)
def _expand(run: Run, function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    sizes = listed(args, kwargs)
    shape, new = run.shape_of(input), _dims_for(run, sizes)
    with torch_internals.subclasses_ignored():
        added = len(sizes) - len(shape)
        dims = new[:added] + [
            own if own or padded_value(size) != 1 else dim
            for own, size, dim in zip(dims_of(input), shape, new[added:], strict=True)
        ]
        if not any(map(has_batch, dims)) and run.samples > 1:
            raise Refusal("it has no batch dimension")
        result = plain(input).expand([_extent(*pair) for pair in zip(dims, sizes, strict=True)])
        return _require_shape(
            run, wrap(result, dims, has_zero_padding(input) and not any(new)), sizes
        )


@_follows("zeros ones empty full new_zeros new_ones new_empty new_full")
def _constant(run: Run, function: Function, *args: Any, **kwargs: Any) -> Tensor:
    name = name_of(function)
    like, args = (args[:1], args[1:]) if name.startswith("new") else ((), args)
    if "size" in kwargs:
        sizes, rest = kwargs.pop("size"), args
    else:
        sizes, rest = (args[0], args[1:]) if name.endswith("full") else (listed(args, {}), ())
    dims = _dims_for(run, sizes)
    if leaves((rest, kwargs)) or sum(map(has_batch, dims)) != 1:
        raise Refusal("it has no batch dimension, or a value for each sample")
    with torch_internals.subclasses_ignored():
        shape = [_extent(*pair) for pair in zip(dims, sizes, strict=True)]
        return wrap(function(*like, shape, *rest, **kwargs), dims)


@_follows("add sub mul div truediv true_divide lt le gt ge eq ne __rsub__ __rdiv__")
def _arithmetic(run: Run, function: Function, input: Any, other: Any) -> Tensor:
    if type(input) is not PaddedTensor or type(other) not in NUMBERS:
        raise Refusal("it has no batch dimension")
    with torch_internals.subclasses_ignored():
        dtype, padding = torch.result_type(input, other.each[0]), input._padding
        if dtype.itemsize < 4 or padding.batch_dim is None:  # the number would be rounded
            raise Refusal("its dtype cannot hold a size")
        table = torch.tensor(other.each, dtype=dtype, device="cpu")[padding.owners()]
        along = [d == padding.batch_dim for d in range(input.dim())]
        table = table.to(input.device).view([-1 if is_batch else 1 for is_batch in along])
        dims = [dim if is_batch else () for dim, is_batch in zip(padding.dims, along, strict=True)]
    return _by_rule(function, input, wrap(table, dims))


def _for_every_sample(run: Run, x: Tensor) -> Tensor:
    """A table that all samples share, as a batch."""
    if x.shape[:1] != (1,) or run.samples == 1 or run.plain.holds(x):
        raise Refusal("it has no batch dimension")
    return wrap(x.expand(run.samples, *x.shape[1:]), [run.batch, *[()] * (x.dim() - 1)])


@_follows("__getitem__")
def _slice(run: Run, function: Function, input: Any, index: Any) -> Tensor:
    """`x[:, :T - 2]` is a view with other lengths."""
    items = list(index) if type(index) is tuple else [index]
    if not all(type(i) is slice or i is ... for i in items):
        raise Refusal("a size is its index")
    x: Any = input if type(input) is PaddedTensor else _for_every_sample(run, input)
    rank = len(x._padding.dims)
    ellipsis = next((n for n, item in enumerate(items) if item is ...), len(items))
    for n, item in enumerate(items):
        if item is ... or type(item.stop) is not Size:
            continue
        d = n if n < ellipsis else rank - len(items) + n
        with torch_internals.subclasses_ignored():
            dims = dims_of(x)
            if dims[d]:
                x._padding.lengths_along(d)
            sizes = run.counts_of(dims[d] or (Factor(x.shape[d]),))
            stops = zip(sizes, item.stop.each, strict=True)
            counts = tuple([len(range(size)[:stop]) for size, stop in stops])
            if counts != sizes:
                own = item.stop.dim
                fits = (
                    counts == item.stop.each and own and len(own) == 1 and own[0].size <= x.shape[d]
                )
                dims[d] = own if fits and own and not has_batch(own) else padded_dim(counts)
                x = wrap(x.narrow(d, 0, dims[d][0].size), dims)
        if type(item.start) is int and item.start < 0:
            raise Refusal("its slice starts from the end")
        items[n] = slice(item.start, None, item.step)
    if leaves(items):
        raise Refusal("its slice starts at a size")
    return _by_rule(function, x, tuple(items))
