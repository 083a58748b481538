"""Tensors whose shape is given in sizes of the batch: `zeros`, `arange`, `expand` and `repeat`."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core.values import known_true

from ..batch import Batch, batch_of
from ..calls import Function, name_of, values_in
from ..context import current
from ..errors import refuse
from ..executors.lining_up import like, same_dim
from ..executors.loop import from_samples, per_sample
from ..layout import (
    BATCH,
    Dim,
    Layout,
    coalesced,
    constant_of,
    has_batch_axis,
    is_ordinary,
    layout_of,
    padded_factors,
)
from ..plans import Composite, Description, Operand, RuleContext
from ..registry import composite, named, rule
from ..size import Count, Size, holds, without_batch_size
from ..tensor import PaddedTensor, batch_in, described, dims_of, from_data, size_alone
from ..views import linked, marked_as_arange, stored
from .common import as_number, fall_back, unpacked_args
from .labels import labels_of, unary


def dim_for(size: int | Size, may_be_batch: bool = True) -> Dim:
    """The dimension that a size asks for."""
    if type(size) is Count or (type(size) is Size and size.includes_batch):
        if not may_be_batch:
            return (int(size),)
        own = without_batch_size(size)
        is_constant = type(own) is Size and own.is_traced and own.is_uniform
        return coalesced((BATCH, own.constant if is_constant else own))
    if type(size) is Size and size.kind is not int:
        refuse("a size is no integer")
    return (size if type(size) is Size else int(size),)


def dims_for(shape: Sequence[int | Size], has_batch_dim: bool = False) -> list[Dim]:
    """Only the first size that has the batch size in it is the batch dimension."""
    dims: list[Dim] = []
    for size in shape:
        dims.append(dim_for(size, not has_batch_dim and not any(map(has_batch_axis, dims))))
    return dims


def samples_for(*values: Sequence[object] | Tensor) -> Batch:
    """The samples that a call is about. If nothing else tells, the last value holds a `Count`."""
    found = values_in(values)
    if any(type(x) in (PaddedTensor, Size) for x in found):
        return batch_in(found)
    count = next(n.samples for n in values[-1] if type(n) is Count)
    return batch_of(count, (), current.run is not None and current.run.alone)


def _is_sized(shape: Sequence[object]) -> bool:
    """Whether it has a size of the batch."""
    return any(type(n) is Size or type(n) is Count for n in shape)


# `zeros(len(x), T)` has a plain N, which could also count heads or channels. So each sample gets N
# rows, and keeps its own when they meet the batch. That takes N² rows, so above this N we take the
# dimension for the batch.
_MANY = 128
_FACTORIES = "zeros ones empty full rand randn new_zeros new_ones new_empty new_full"


@composite(_FACTORIES)
def factory(function: Function, *args: Any, **kwargs: Any) -> Tensor:
    name = name_of(function)
    source, args = (args[:1], args[1:]) if name.startswith("new_") else ((), args)
    if "size" in kwargs:
        shape, rest = kwargs.pop("size"), args
    else:
        shape, rest = (args[0], args[1:]) if "full" in name else (unpacked_args(args), ())
    data = [stored(x) for x in source]
    is_per_sample = any(type(x) in (PaddedTensor, Size) for x in (*rest, *kwargs.values()))
    if is_per_sample or any(isinstance(n, PaddedTensor) for n in shape):
        return fall_back(function, *data, shape, *rest, **kwargs)
    if not _is_sized(shape):
        return function(*data, shape, *rest, **kwargs)
    dims, samples = dims_for(shape), samples_for(source, shape)
    if not any(map(has_batch_axis, dims)) and dims[0] == (samples.count,) and samples.count > _MANY:
        dims[0] = (BATCH,)
    layout, batch = described(dims, samples)
    requires_grad = kwargs.pop("requires_grad", False)
    x = from_data(function(*data, layout.shape(batch.total), *rest, **kwargs), layout, batch)
    return x.requires_grad_() if requires_grad else x


@composite("new new_tensor")
def new(function: Function, x: Tensor, *args: object, **kwargs: object) -> Tensor:
    if any(type(y) in (PaddedTensor, Size) for y in values_in(args)):
        return fall_back(function, stored(x), *args, **kwargs)
    return function(stored(x), *args, **kwargs)


@composite("tensor as_tensor")
def tensor(
    function: Function, data: object, dtype: Any = None, device: Any = None, **kwargs: object
) -> Tensor:
    if type(data) is not PaddedTensor:
        return fall_back(function, data, dtype=dtype, device=device, **kwargs)
    if function is torch.as_tensor:
        return data.to(device, dtype)
    copy = data.detach().to(device, dtype, copy=True)
    return copy.requires_grad_(bool(kwargs.get("requires_grad")))


@composite("arange")
def arange(function: Function, *args: Any, **kwargs: object) -> Tensor:
    args = tuple(as_number(x) if type(x) is PaddedTensor else x for x in args)
    start, end, step, *_ = (0, *args, 1) if len(args) == 1 else (*args, 1, 1, 1)
    kinds = [n.kind if type(n) is Size and not n.includes_batch else type(n) for n in (start, end)]
    if {*kinds, type(step)} != {int} or step < 1 or {"step", "end"} & {*kwargs}:
        result = fall_back(function, *args, **kwargs)
        return marked_as_arange(result) if len(args) == 1 and "end" not in kwargs else result
    length = end - start
    size = length if step == 1 else (length + step - 1) // step
    if type(size) is not Size or not holds(operator.ge, length, 0):
        return fall_back(function, *args, **kwargs)
    layout, batch = described([(size,)], samples_for(args))
    example = function(0, **kwargs)

    def build() -> Tensor:
        position, sample = batch.positions()
        return position * step + (start.tensor()[sample] if type(start) is Size else start)

    values = batch.index(("arange", getattr(start, "each", start), step), example.device, build)
    return from_data(values.to(example.dtype, copy=True), layout, batch)


@rule("expand broadcast_to", sizes=True)
def expand(call: RuleContext, input: Operand, *args: object, **kwargs: object) -> Description:
    """Where only ordinary dimensions grow, as for grouped keys, it is a view of the data."""
    shape = unpacked_args(args, kwargs.get("size"))
    if input.layout is None or input.is_stacked or len(shape) < input.rank:
        return Composite(_expanded)
    own: list[Dim] = [*[(1,)] * (len(shape) - input.rank), *input.dims]
    sizes = []
    for dim, size in zip(own, shape, strict=True):
        if is_ordinary(dim):
            is_simple = type(size) is int
        else:  # it must keep its size
            is_simple = size == -1 or dim == (size,) or (dim == (BATCH,) and size == call.count)
        if not is_simple:
            return Composite(_expanded)
        sizes.append(size if is_ordinary(dim) else -1)
    layout = input.layout
    return unary(input, labels_of(len(shape)), call=lambda _, x, *a, **k: _expand(x, sizes, layout))


def _expand(data: Tensor, sizes: Sequence[int], layout: Layout) -> Tensor:
    """Expand packed data, and give its batch dimension, which has size 1, a stride of 0.

    Beside a stride of 0, the stride that it had would change the strides of elementwise results.
    `contiguous` would then copy where it returns a sample alone as it is.
    """
    d, expanded = layout.batch_dim, data.expand(sizes)
    has_grown = any(known_true(step == 0) for step in expanded.stride())
    if not (has_grown and layout.axes and d is not None and layout.dims[d] == (BATCH,)):
        return expanded
    return data.expand(*data.shape[:d], 2, *data.shape[d + 1 :]).narrow(d, 0, 1).expand(sizes)


def _expanded(function: Function, x: Tensor, *args: object, **kwargs: object) -> Tensor:
    shape = unpacked_args(args, kwargs.get("size"))
    own = [(1,)] * (len(shape) - x.dim()) + dims_of(x)
    new = [n if is_ordinary(dim) else -1 for dim, n in zip(own, shape, strict=False)]
    wanted = dims_for(new, any(map(has_batch_axis, own)))
    for d, (dim, size) in enumerate(zip(own, shape, strict=False)):
        if type(size) is int and size == -1:
            wanted[d] = dim
        elif not is_ordinary(dim):
            if not _has_size(dim, size, x):
                return fall_back(Tensor.expand, x, shape)
            wanted[d] = dim
    if type(x) is not PaddedTensor and all(map(is_ordinary, wanted)):
        return x.expand([int(n) for n in shape])
    return _expanded_to(x, wanted, samples_for(x, shape))


def _has_size(dim: Dim, size: int | Size, x: Any) -> bool:
    """Whether `size` is that of `dim`, a dimension of `x` that is padded or holds the batch."""
    if has_batch_axis(dim) and type(size) is int:
        return not padded_factors([dim]) and size == x._batch.count * constant_of(dim)
    includes_batch = type(size) is Count or (type(size) is Size and size.includes_batch)
    own, wanted = size_alone(dim), without_batch_size(size)
    if type(own) is not Size and type(wanted) is Size:
        wanted = wanted.constant
    return includes_batch == has_batch_axis(dim) and same_dim((own,), (wanted,))


def _expanded_to(x: Tensor, dims: list[Dim], samples: Batch) -> Tensor:
    own = [(1,)] * (len(dims) - x.dim()) + dims_of(x)
    narrow = [mine if is_ordinary(dim) else dim for mine, dim in zip(own, dims, strict=False)]
    rows = like(x, narrow, samples) if len(own) == len(dims) else None
    if rows is None:
        shape = [
            samples.length * size_alone(d) if has_batch_axis(d) else size_alone(d) for d in dims
        ]
        d = next((d for d, dim in enumerate(dims) if has_batch_axis(dim)), None)
        return per_sample(Tensor.expand, (x, shape), {}, d)
    linked(rows, x, lambda y: like(y, narrow, samples), overlaps=True)  # type: ignore[arg-type,return-value]
    layout, batch = described(dims, samples)
    result = from_data(_expand(rows._data, layout.shape(batch.total), layout), layout, batch)
    result._link = rows._link
    return result


@composite("expand_as")
def expand_as(function: Function, x: Tensor, other: Tensor) -> Tensor:
    if type(other) is not PaddedTensor:
        return x.expand(other.shape)
    if any(map(has_batch_axis, dims_of(x))) and other._layout.batch_dim is None:
        return x.expand(other.shape)
    return _expanded_to(x, dims_of(other), other._batch)


@composite("repeat")
def repeat(function: Function, x: Tensor, *args: object, **kwargs: object) -> Tensor:
    """A size of the batch can only repeat a dimension of size 1, which is to expand it."""
    repeats = unpacked_args(args, kwargs.get("repeats"))
    own = [(1,)] * (len(repeats) - x.dim()) + dims_of(x)
    pairs = list(zip(repeats, own, strict=False))
    if len(own) > len(repeats) or any(_is_sized([n]) and dim != (1,) for n, dim in pairs):
        plain = [int(n) if type(n) is Count else n for n in repeats]
        if type(x) is not PaddedTensor and not _is_sized(plain):
            return function(x, plain)
        return fall_back(function, x, plain)
    counts = [1 if _is_sized([n]) else n for n in repeats]
    y = _expanded(function, x, [n if _is_sized([n]) else 1 if d == (1,) else -1 for n, d in pairs])
    if type(y) is not PaddedTensor:
        return function(y, counts)
    dims = [coalesced((n, *dim)) for n, dim in zip(counts, y._layout.dims, strict=True)]
    data = y._data.repeat([1] * y._layout.is_stacked + counts)
    return from_data(data, layout_of(tuple(dims)), y._batch)


def stack_samples(
    function: Function, tensors: Sequence[Tensor], dim: int = 0, **kwargs: object
) -> Tensor:
    """`stack` or `cat` of what a model's loop over the batch has made of each unpadded sample."""
    is_stack, first = function is torch.stack, tensors[0] if tensors else None
    if first is None or dim != 0 or kwargs or any(x.dim() != first.dim() for x in tensors):
        return function(tensors, dim, **kwargs)
    parts = [x.unsqueeze(0) for x in tensors] if is_stack else tensors
    if len({x.shape for x in parts}) == 1 or any(x.shape[:1] != (1,) for x in parts):
        return function(tensors, dim)
    return from_samples(parts, 0, (), batch_of(len(parts)))


# The functions that make a batch from plain arguments, if one of the sizes is the batch size.
FACTORIES: dict[Function, Function] = {
    **dict.fromkeys(named(_FACTORIES), factory),
    **dict.fromkeys(named("expand broadcast_to"), _expanded),
    **dict.fromkeys(named("repeat"), repeat),
}
