"""How a tensor lies in memory, reduced to the few views that kernels work on."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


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
    if same_layout(result, x):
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
    permutation = (*order, *(d for d, size in enumerate(shape) if size == 1))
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
        x = x.clone() if _copy_has_view(x, pooled) else x.contiguous().resolve_neg()
        view = channel_view(x.shape, x.stride(), pooled)
        assert view is not None
    return x, view


def _copy_has_view(x: Tensor, pooled: bool) -> bool:
    return channel_view(x.shape, torch.empty_like(x, device="meta").stride(), pooled) is not None
