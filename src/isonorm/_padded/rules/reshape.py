"""Views that keep every value: reshapes and permutations."""

import functools
import math
import operator
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..calls import Function
from ..context import current
from ..errors import refuse
from ..executors.loop import per_sample
from ..executors.stock import as_stock, as_stock_or_refused
from ..layout import BATCH, Dim, coalesced, has_batch_axis, holds_all_rows, padded_factors
from ..packing import padded_shape
from ..plans import Composite, Description, Operand, Regrouped, RuleContext, Var
from ..registry import composite, getters, rule
from ..size import Count, Size, holds
from ..tensor import PaddedTensor, described, from_data, from_padded, samples_of
from ..traced import ANY_COUNT
from ..views import linked
from .common import fall_back, unpacked_args
from .factories import dims_for, samples_for
from .labels import Ints, along, label_at, labels_at, labels_of, unary


class _Wanted(NamedTuple):
    """The factors of a size in a new shape."""

    constant: int
    axes: list[Var]
    has_batch: bool


def _wanted(size: object, x: Operand, count: int) -> _Wanted | None:
    """None if the size is no product of a number, the batch size and padded axes of `x`."""
    axes = sorted(padded_factors(x.dims), key=lambda factor: factor.axis)
    shows_batch = any(map(has_batch_axis, x.dims))
    if type(size) is Count and shows_batch:
        return _Wanted(size // count, [], True)
    if not isinstance(size, Var):
        return _Wanted(int(size), [], False) if isinstance(size, int) and size > 0 else None
    if size in axes:
        return _Wanted(1, [size], size.includes_batch)
    if not size.factors or not size.factors[0]:
        return None
    return _Wanted(size.factors[0], [axes[k] for k in size.factors[1:]], size.includes_batch)


def _take(factors: deque[Any], wanted: _Wanted, count: int, is_named: bool) -> Dim | None:
    """Take the factors of one new dimension off the front, or return None if they do not fit.

    `is_named` says whether some size of the new shape is known to hold the batch. Otherwise a plain
    number may stand for it.
    """
    constant, axes, needs_batch = wanted.constant, list(wanted.axes), wanted.has_batch
    if count == constant == 1 and not axes and not is_named and factors and factors[0] is BATCH:
        needs_batch = True
    dim = []
    while constant > 1 or axes or needs_batch:
        factor = factors.popleft() if factors else None
        if factor is BATCH and needs_batch:
            needs_batch = False
        elif factor is BATCH and not is_named and constant % count == 0:
            constant //= count
        elif isinstance(factor, Var) and factor in axes:
            axes.remove(factor)
        elif type(factor) is int and constant % factor == 0:
            constant //= factor
        elif type(factor) is int and factor % constant == 0 and not axes and not needs_batch:
            factors.appendleft(factor // constant)
            factor, constant = constant, 1
        else:
            return None
        dim.append(factor)
    return tuple(dim)


def _new_dims(x: Operand, shape: Sequence[object], count: int) -> list[Dim] | None:
    """The factors of `x`, in their order, as the dimensions of `shape`."""
    free = next((d for d, n in enumerate(shape) if type(n) is int and n == -1), len(shape))
    found = [_wanted(size, x, count) for d, size in enumerate(shape) if d != free]
    wanted = [size for size in found if size is not None]
    if len(wanted) < len(found) or not x.width:
        return None
    is_named = any(size.has_batch for size in wanted)
    factors = deque(f for f in coalesced(f for dim in x.dims for f in dim) if f != 1)
    # The sizes before a -1 take their factors from the front, and those after it from the back.
    left = [_take(factors, size, count, is_named) for size in wanted[:free]]
    factors.reverse()
    # In a batch of one, the 1 of `view(-1, 1)` is not the batch.
    right = [_take(factors, size, count, is_named or count == 1) for size in wanted[free:][::-1]]
    if free == len(shape) and count == 1 and list(factors) == [BATCH] and left and left[-1]:
        left[-1] += (factors.pop(),)
    if None in left or None in right or (factors and free == len(shape)):
        return None
    backwards = [tuple(factors)] * (free < len(shape)) + [dim or () for dim in right[::-1]]
    return [coalesced(dim or ()) for dim in (*left, *[dim[::-1] for dim in backwards])]


def _regrouped(x: Operand, dims: Sequence[Dim], is_view: bool) -> Description:
    merges_axes = any(len(padded_factors([dim])) > 1 for dim in dims)
    if merges_axes and x.has_swapped_axes:  # a sample alone is copied, but its data would not be
        return None
    return Regrouped(dims, x, is_view)


@rule("view reshape", sizes=True)
def reshape(call: RuleContext, input: Operand, *args: object, **kwargs: object) -> Description:
    shape = unpacked_args(args, kwargs.get("size", kwargs.get("shape")))
    if "dtype" in kwargs or (args and isinstance(args[0], torch.dtype)):
        return along(input, [-1], keeps_size=False)
    dims = None if input.layout is None else _new_dims(input, shape, call.count)
    found = None if dims is None else _regrouped(input, dims, call.name == "view")
    return found or Composite(_reshaped)


def _reshaped(function: Function, x: Tensor, *args: object, **kwargs: object) -> Tensor:
    """A reshape whose sizes are no products of the factors that the tensor has."""
    shape = list(unpacked_args(args, kwargs.get("size", kwargs.get("shape"))))
    if type(x) is not PaddedTensor:
        return _reshaped_plain(function, x, shape)
    layout, batch = x._layout, x._batch
    if Size not in map(type, shape):
        # In a shape with as many values as the padded batch, a padded size stands for its axis.
        if layout.axes and math.prod(shape) == math.prod(batch.padded) * batch.count * layout.width:
            for size, padded in zip(batch.sizes, batch.padded, strict=True):
                places = [d for d, n in enumerate(shape) if type(n) is int and n == padded]
                if places:
                    shape[places[-1]] = size
            if Size in map(type, shape):
                return function(x, shape)
        if layout.data_is_stock:
            return as_stock(function, (x, shape), {}, keeps_rows=False)
    if layout.batch_dim is None:
        return per_sample(Tensor.reshape, (x, shape), {}, None, is_view=function is Tensor.view)
    d = next((d for d, dim in enumerate(dims_for(shape)) if has_batch_axis(dim)), None)
    is_batch_first = next(f for f in layout.factors if f != 1) is BATCH
    first = shape[0] if shape and type(shape[0]) is int else None
    if d is None and is_batch_first and first and (first == -1 or first % batch.count == 0):
        d, shape[0] = 0, max(first // batch.count, -1)
    if d is None and batch.count > 1:
        return as_stock_or_refused(function, (x, shape), {}, "its shape cuts across the samples")
    return per_sample(Tensor.reshape, (x, shape), {}, d, is_view=function is Tensor.view)


def _reshaped_plain(function: Function, x: Tensor, shape: list[int | Size]) -> Tensor:
    """A plain tensor that is given a shape of the batch holds the samples, joined or padded."""
    samples, dims = samples_for(shape), dims_for(shape)
    if not any(map(has_batch_axis, dims)) and dims[0] in ((-1,), (samples.count,)):
        dims[0] = (BATCH, -1) if dims[0] == (-1,) else (BATCH,)

    def resolved(free: int) -> list[Dim]:
        return [coalesced(free if type(f) is int and f == -1 else f for f in dim) for dim in dims]

    def view(y: Tensor, free: int, is_packed: bool) -> PaddedTensor:
        layout, batch = described(resolved(free), samples)
        if is_packed:
            return from_data(y.reshape(layout.shape(batch.total)), layout, batch)
        padded = y.reshape(padded_shape(layout, batch.block_of_plain()))
        return from_padded(padded, resolved(free), samples)

    layout, batch = described(resolved(1), samples)
    has_free = any(type(size) is int and size == -1 for size in shape)
    is_in_order = holds_all_rows(tuple(f for f in layout.factors if f != 1), layout.axes)
    readings = [(batch.total, True)] * is_in_order
    for rows, is_packed in (
        *readings,
        (batch.block_of_plain().samples * math.prod(batch.padded), False),
    ):
        if samples.is_traced:  # the number of values does not show which of the two it is
            break
        free, rest = divmod(x.numel(), max(rows * layout.width, 1))
        if layout.batch_dim is not None and rest == 0 and (has_free or free == 1):
            again = functools.partial(view, free=int(free), is_packed=is_packed)
            return linked(again(x), x, again)
    return fall_back(function, x, shape)


@composite("view_as reshape_as")
def reshape_as(function: Function, x: Tensor, other: Tensor) -> Tensor:
    if x is other and type(x) is PaddedTensor:  # as autograd does with an input that is returned
        result = from_data(x._data.view_as(x._data), x._layout, x._batch)
        result._link = x._link
        return result
    return (x.view if function is Tensor.view_as else x.reshape)(other.shape)


@rule("flatten ravel")
def flatten(input: Operand, start_dim: int = 0, end_dim: int = -1) -> Description:
    start, end = [input.rank + label_at(d, input.rank) for d in (start_dim, end_dim)]
    if not 0 <= start <= end:
        return Regrouped([(1,)], input, is_view=False) if input.rank == 0 else None
    merged = coalesced(f for dim in input.dims[start : end + 1] for f in dim)
    return _regrouped(input, [*input.dims[:start], merged, *input.dims[end + 1 :]], is_view=False)


@composite("unflatten")
def unflatten(function: Function, input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    shape, d = input.shape, input.dim() + label_at(dim, input.dim())
    return input.view([*shape[:d], *sizes, *shape[d + 1 :]])


@rule(torch.unsqueeze, Tensor.unsqueeze)
def unsqueeze(input: Operand, dim: int) -> Description:
    labels, d = labels_of(input), input.rank + 1 + label_at(dim, input.rank + 1)
    if input.is_stacked:
        return Regrouped([*input.dims[:d], (1,), *input.dims[d:]], input, is_view=True)
    return unary(input, [*labels[:d], None, *labels[d:]])


@rule(torch.squeeze, Tensor.squeeze)
def squeeze(call: RuleContext, input: Operand, *args: Ints, dim: Ints | None = None) -> Description:
    named = labels_at(unpacked_args(args) if args else dim, input.rank)
    ones = [(1,), (BATCH,)] if call.count == 1 else [(1,)]
    named_dims = [input.dims[d] for d in named if input.rank]
    padded = padded_factors(named_dims)
    # A graph that is traced for any batch size may run on a batch of one.
    may_drop_batch = (BATCH,) in named_dims and call.count == ANY_COUNT
    if not padded and not may_drop_batch:
        kept = [d for d in labels_of(input) if d not in named or input.dims[d] not in ones]
        return Regrouped([input.dims[d] for d in kept], input, is_view=True)

    def squeezed(function: Function, x: PaddedTensor, *_: object, **__: object) -> Tensor:
        if may_drop_batch and current.trace and current.trace.rows == 1:
            refuse("it squeezes a batch of one")
        if all(holds(operator.ne, f.size_in([x]), 1) for f in padded):
            return x.squeeze([d for d in named if input.dims[d] in ones])
        left = [d for d in named if not has_batch_axis(input.dims[d])]
        before = [d for d in labels_of(input)[: x._layout.batch_dim] if d in left]
        gone = sum(samples_of(x)[0].shape[d] == 1 for d in before)
        at = None if x._layout.batch_dim is None else x._layout.batch_dim - gone
        return per_sample(Tensor.squeeze, (x, left), {}, at)

    return Composite(squeezed)


# How the compiler of torch 2.14 spells `T`, `mT`, `H` and `mH`.
_AS_OPERATORS = [getattr(torch.ops.aten, name) for name in ("numpy_T", "mT", "matrix_H", "mH")]


@rule(torch.permute, Tensor.permute, torch.transpose, Tensor.transpose, torch.t, Tensor.t)
@rule("movedim moveaxis adjoint", torch.swapaxes, Tensor.swapaxes, torch.swapdims, Tensor.swapdims)
@rule(*getters("T mT H mH"), *_AS_OPERATORS)
def permutation(call: RuleContext, input: Operand, *args: object, **kwargs: object) -> Description:
    """torch's own function tells the order, on a tensor whose sizes number its dimensions."""
    example = torch.empty((), device="cpu").expand([d + 2 for d in range(input.rank)])
    method = getattr(example, call.name.rpartition("_")[2])
    result = method(*args, **kwargs) if callable(method) else method
    return unary(input, [n - 2 - input.rank for n in result.shape])


@composite(Tensor.squeeze_, Tensor.unsqueeze_, Tensor.transpose_, Tensor.swapaxes_, Tensor.t_)
def view_in_place(function: Function, x: PaddedTensor, *args: object, **kwargs: object) -> Tensor:
    view = getattr(x, function.__name__[:-1])(*args, **kwargs)
    state = dict(vars(view))
    vars(x).clear()
    vars(x).update(state)
    return x
