"""Every input as (outer, width, inner), which is how the kernels of both backends see it.

A *line* is the `width` elements `[o, :, i]`, and its number is o · inner + i. It is a row of a row
norm or softmax, or one channel of one sample. It is contiguous if `inner` is 1, and else *strided*.

    call                                       outer    width    inner
    layer norm over C of (N, T, C)             N·T      C        1
    softmax over C of (N, C, T)                N        C        T
    group norm of (N, C, H, W)                 N·C      H·W      1
    group norm of the same in channels-last    N        H·W      C

So in both layouts of a group norm, channel c of sample n is line n · C + c.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from isonorm._core.spec import CHANNEL, Spec, packed_dim


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    order: tuple[int, ...]  # in which the dimensions larger than 1 are stored, outermost first
    outer: int
    width: int
    inner: int
    channels: int | None = None  # None for rows, which have a weight for each index of `width`
    group_size: int = 1  # the neighbouring lines that share a statistic
    pooled: bool = False  # in batch norm, a channel's lines in several samples share a statistic
    sets: int = 1  # of weight and bias: several if a per-sample scale or shift is folded into them
    period: int = 1  # in a row norm, outer index o uses set o // period % sets
    packed: bool = False  # then `outer` counts the samples, and `width` the rows of them all

    @property
    def is_strided(self) -> bool:
        return self.inner > 1 or self.packed

    @property
    def lines(self) -> int:
        return self.outer * self.inner

    @property
    def parameters(self) -> int:
        return self.sets * (self.channels or self.width)

    @property
    def statistics(self) -> int:
        return self.channels if self.pooled and self.channels else self.lines // self.group_size


def geometry_of(spec: Spec, x: Tensor, has_parameters: bool) -> Geometry:
    """The geometry of `x` as it is stored. If kernels cannot take that, `order` is a copy's."""
    shape = tuple(x.shape)
    order = [d for d, size in enumerate(shape) if size != 1]
    if not x.is_contiguous():
        strides = torch.empty_like(x, device="meta").stride()
        order.sort(key=lambda d: -strides[d])
    if spec.family == CHANNEL:
        return _of_channels(shape, order, spec.groups)
    return _of_rows(shape, order, spec.dims, has_parameters)


def packed_geometry(spec: Spec, shape: tuple[int, ...], samples: int) -> Geometry:
    """The packed dimension is outermost, so that a sample is like one in channels-last."""
    dim = packed_dim(spec)
    order = tuple(d for d in sorted(range(len(shape)), key=dim.__ne__) if shape[d] != 1)
    inner = math.prod(shape) // shape[dim]
    geometry = Geometry(shape, order, samples, shape[dim], inner, packed=True)
    if spec.family != CHANNEL:
        return geometry
    return geometry._replace(channels=inner, group_size=inner // (spec.groups or 1))


def with_sample_dims(geometry: Geometry, spec: Spec, dims: Sequence[int]) -> Geometry | None:
    """The geometry if the parameters also vary along `dims`, or None if kernels cannot do that."""
    shape, order = geometry[:2]
    if not dims:
        return geometry
    if spec.family == CHANNEL:
        return geometry._replace(sets=shape[0]) if spec.groups and list(dims) == [0] else None
    first = order.index(dims[0])
    stop = first + len(dims)
    if order[first:stop] != tuple(dims) or dims[-1] > spec.dims[0]:
        return None
    period, rest = divmod(geometry.outer, _size(shape, order[:stop]))
    return None if rest else geometry._replace(sets=_size(shape, dims), period=period)


def _size(shape: Sequence[int], dims: Sequence[int]) -> int:
    return math.prod(shape[d] for d in dims)


def _of_channels(shape: tuple[int, ...], order: list[int], groups: int | None) -> Geometry:
    """In batch norm, samples and positions are interchangeable, so any order will do."""
    channels, is_last = shape[1], order[-1:] == [1]
    if groups is not None and (groups < 1 or channels % groups):
        raise RuntimeError(f"a kernel cannot split {channels} channels in {groups} groups.")
    if groups is None:
        samples = 1 if is_last or channels == 1 else _size(shape, order[: order.index(1)])
    else:
        samples = shape[0]
        order = sorted(order, key=lambda d: 0 if d == 0 else 1 if d == 1 and not is_last else 2)
    width = math.prod(shape) // (samples * channels)
    outer, inner = (samples, channels) if is_last else (samples * channels, 1)
    group_size, pooled = channels // (groups or channels), groups is None and samples > 1
    return Geometry(shape, tuple(order), outer, width, inner, channels, group_size, pooled)


def _of_rows(
    shape: tuple[int, ...], order: list[int], dims: tuple[int, ...], has_parameters: bool
) -> Geometry:
    """The normalized dimensions must be neighbours, and in order if parameters lie along them."""
    spanned = [d for d in order if d in dims]
    first = order.index(spanned[0]) if spanned else 0
    if order[first : first + len(spanned)] != (sorted(spanned) if has_parameters else spanned):
        first = len(order) - len(spanned)
        order = [d for d in order if d not in dims] + sorted(spanned)
    outer, width = _size(shape, order[:first]), _size(shape, spanned)
    return Geometry(shape, tuple(order), outer, width, math.prod(shape) // (outer * width))


def has_ordered_positions(geometry: Geometry) -> bool:
    """Whether there are at most three spatial dimensions, stored in order after the batch's."""
    order = [d for d in geometry.order if d != 1]
    return len(geometry.shape) <= 5 and order == sorted(order)


class MaskLayout(NamedTuple):
    """A mask as (rows, `width` or 1, `inner` or 1).

    Outer index o uses the row `o // period % heads · tail + o % tail`. So the mask can vary along
    two runs of outer dimensions, and stay broadcast along the others. For attention scores of
    (N, H, T, S), a mask of (N, 1, T, S) has heads = N, period = H·T and tail = T. It is not copied.
    """

    shape: tuple[int, ...] = ()  # that it is expanded to, or () if there is no padding
    period: int = 1
    heads: int = 1
    tail: int = 1
    width: int = 1
    inner: int = 1


def mask_layout(geometry: Geometry, given: Sequence[int]) -> MaskLayout:
    shape, order, outer, width = geometry[:4]
    parts: list[list[int]] = [[], [], []]  # the dimensions of outer, width and inner
    seen = 1
    for d in order:
        parts[(seen >= outer) + (seen >= outer * width)].append(d)
        seen *= shape[d]

    def is_broadcast(d: int) -> bool:
        return given[d] == 1

    # Split the outer dimensions, from the inside out: `tail` varies, `skipped` is broadcast, and
    # `heads` is the rest but for a broadcast run at the front. The mask is expanded along `heads`.
    runs = [list(run) for _, run in itertools.groupby(reversed(parts[0]), is_broadcast)]
    tail = runs.pop(0) if len(runs) > 1 and not is_broadcast(runs[0][0]) else []
    skipped = runs.pop(0) if runs and is_broadcast(runs[0][0]) else []
    if runs and is_broadcast(runs[-1][0]):
        runs.pop()
    heads = [d for run in runs for d in run]
    along, across = ([] if all(map(is_broadcast, dims)) else dims for dims in parts[1:])

    kept = tail + heads + along + across
    stored = tuple(size if d in kept else 1 for d, size in enumerate(shape))
    sizes = (_size(shape, dims) for dims in (tail + skipped, heads, tail, along, across))
    return MaskLayout(stored, *sizes)
