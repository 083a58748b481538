"""How a tensor lies in memory, reduced to the few views that kernels work on."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


def axis(dim: int, rank: int) -> int:
    """A dimension counted from the front, and a constant to the compiler.

    Dynamo takes `2 in [dim]` to be false, with no guard, while `dim` is symbolic.
    """
    dim = operator.index(dim)
    if not -rank <= dim < rank:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], "
            f"but got {dim})"
        )
    return dim % rank


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int] | None:
    """The dimensions larger than 1, outermost first. None if there are gaps or overlaps."""
    order = sorted((d for d, size in enumerate(shape) if size != 1), key=lambda d: -strides[d])
    expected = 1
    for d in reversed(order):
        if strides[d] != expected:
            return None
        expected *= shape[d]
    return order


def same_layout(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape have the same strides, where a stride matters."""
    first, second = a.stride(), b.stride()
    return first == second or all(
        size == 1 or i == j for size, i, j in zip(a.shape, first, second, strict=True)
    )


def laid_out_like(result: Tensor, x: Tensor) -> Tensor:
    """`result`, with the strides of `torch.empty_like(x)`. It is copied only if it must be."""
    if result.stride() == x.stride() or same_layout(result, x):
        return result
    wanted = torch.empty_like(x, dtype=result.dtype)
    return result if same_layout(result, wanted) else wanted.copy_(result)


class ChannelView(NamedTuple):
    """A dense tensor as (samples, channels, positions), or as (samples, positions, channels)."""

    samples: int
    channels: int
    positions: int
    channels_last: bool
    order: tuple[int, ...]  # the permutation that makes the tensor contiguous


@functools.lru_cache(maxsize=1024)
def channel_view(shape: torch.Size, strides: tuple[int, ...], pooled: bool) -> ChannelView | None:
    """View an (N, C, *S) tensor without a copy, if that is possible.

    With `pooled` statistics, as in batch norm, samples and positions are interchangeable, and any
    dense layout has a view.
    """
    order = memory_order(shape, strides)
    if order is None or (not pooled and 0 in order[1:]):
        return None
    permutation = _completed(order, shape)
    samples, channels = 1 if pooled else shape[0], shape[1]
    positions = math.prod(shape) // (samples * channels)
    if channels == 1 or order[-1] == 1:
        return ChannelView(samples, channels, positions, channels > 1, permutation)
    inner = strides[1]
    if pooled:
        return ChannelView(positions // inner, channels, inner, False, permutation)
    return ChannelView(samples, channels, inner, False, permutation) if inner == positions else None


def viewed_as_channels(x: Tensor, pooled: bool) -> tuple[Tensor, ChannelView]:
    """`x` and its view, or else one copy of `x` and the view of that."""
    view = channel_view(x.shape, x.stride(), pooled)
    if view is None or x.is_neg():
        x = _copy(x, lambda strides: channel_view(x.shape, strides, pooled), ())
        view = channel_view(x.shape, x.stride(), pooled)
        assert view is not None
    return x, view


class RowView(NamedTuple):
    """A dense tensor as (outer, width, inner), where `width` spans the normalized `dims`."""

    outer: int
    width: int
    inner: int
    order: tuple[int, ...]  # the permutation that makes the tensor contiguous
    outer_dims: tuple[int, ...]
    dims: tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def row_view(
    shape: torch.Size, strides: tuple[int, ...], dims: tuple[int, ...], in_order: bool
) -> RowView | None:
    """View a tensor without a copy, if `dims` are neighbours in memory.

    They must also be `in_order` if a parameter is laid along them.
    """
    order = memory_order(shape, strides)
    if order is None:
        return None
    spanned = [d for d in order if d in dims]
    first = order.index(spanned[0]) if spanned else 0
    if order[first : first + len(spanned)] != spanned or (in_order and spanned != sorted(spanned)):
        return None
    outer, width = (math.prod(shape[d] for d in part) for part in (order[:first], spanned))
    inner = math.prod(shape) // (outer * width)
    return RowView(outer, width, inner, _completed(order, shape), tuple(order[:first]), dims)


def viewed_as_rows(x: Tensor, dims: tuple[int, ...], in_order: bool) -> tuple[Tensor, RowView]:
    """`x` and its view, or else one copy of `x` and the view of that."""
    view = row_view(x.shape, x.stride(), dims, in_order)
    if view is None or x.is_neg():
        x = _copy(x, lambda strides: row_view(x.shape, strides, dims, in_order), dims)
        view = row_view(x.shape, x.stride(), dims, in_order)
        assert view is not None
    return x, view


def _completed(order: list[int], shape: Sequence[int]) -> tuple[int, ...]:
    return (*order, *(d for d, size in enumerate(shape) if size == 1))


def _copy(x: Tensor, view_of: Callable[[tuple[int, ...]], object], last: tuple[int, ...]) -> Tensor:
    """A dense copy: in the order of `x` if that has a view, and otherwise with `last` innermost."""
    if view_of(torch.empty_like(x, device="meta").stride()) is not None:
        return x.clone()
    ends = tuple(range(x.dim() - len(last), x.dim()))
    return x.movedim(last, ends).clone(memory_format=torch.contiguous_format).movedim(ends, last)
