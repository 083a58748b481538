"""Cut an input into tiles, and lay out its mask for them.

Tiles are chosen from the shape alone, and never by timing, so a call always gives the same bits.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from isonorm._core.layouts import viewed_as_channels, viewed_as_rows

from ..memory import stored_as
from .launch import WARP, launch
from .tiles import View, disguised

# The elements of a tile that each thread holds in registers. Backward holds several tiles.
FORWARD, BACKWARD = 32, 16
# The threads of a program: as few as hold whole statistics, or else a fixed number for each part.
_FEWEST_THREADS, _MOST_THREADS, _THREADS_IF_SPLIT = 128, 512, 256
_VECTOR, _SECTOR = 16, 32  # bytes: the widest load, and the least that memory delivers
_STRIP = 32  # lines side by side in a part, for 64 bytes or more of each row


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    order: tuple[int, ...]  # the permutation that makes the tensor contiguous
    outer: int
    width: int
    inner: int
    channels: int | None = None
    size: int = 1  # the neighbouring lines that share a statistic
    pooled: bool = False

    @property
    def lines(self) -> int:
        return self.outer * self.inner

    @property
    def statistics(self) -> int:
        return self.channels if self.pooled and self.channels else self.lines // self.size


class Plan(NamedTuple):
    geometry: Geometry
    device: torch.device
    view: View
    whole: bool  # a tile holds whole statistics
    blocks: int
    parts: int
    warps: int

    def run(self, kernel: Any, *arguments: Any, chunks: int | None = None) -> None:
        """A program for each tile, or else `chunks` programs for each part."""
        view = self.view if chunks is None else self.view._replace(chunks=disguised(chunks))
        programs = (chunks or self.blocks) * self.parts
        launch(kernel, self.device, programs, self.warps, view, *arguments)

    def new_partials(self, tables: int, span: int = 1) -> Tensor:
        shape = tables, self.parts, self.geometry.lines // span
        return torch.empty(shape, dtype=torch.float32, device=self.device)


def as_rows(x: Tensor, dims: tuple[int, ...], in_order: bool) -> tuple[Tensor, Geometry]:
    """`x`, copied if no kernel can address it as it is, and its lines."""
    x, view = viewed_as_rows(x, dims, in_order)
    return x, Geometry(x.shape, view.order, view.outer, view.width, view.inner)


def as_channels(x: Tensor, groups: int | None) -> tuple[Tensor, Geometry]:
    """As `as_rows`. In both layouts, channel c of sample n is line n · C + c."""
    x, (samples, channels, positions, channels_last, order) = viewed_as_channels(x, groups is None)
    outer, inner = (samples, channels) if channels_last else (samples * channels, 1)
    size, pooled = channels // (groups or channels), groups is None and samples > 1
    return x, Geometry(x.shape, order, outer, positions, inner, channels, size, pooled)


def plan_for(
    x: Tensor, geometry: Geometry, mask: Tensor | None, per_thread: int, whole: bool = True
) -> Plan:
    """Tiles of whole statistics, if `whole` allows that and they fit. Otherwise, of parts."""
    mask_shape = None if mask is None else mask.shape
    plan, stored = _plan(geometry, x.device, x.itemsize, mask_shape, per_thread, whole)
    if mask is None:
        return plan
    view = plan.view._replace(mask=stored_as(mask, stored, geometry.order))
    return plan._replace(view=view)


@functools.lru_cache(maxsize=1024)
def _plan(
    geometry: Geometry,
    device: torch.device,
    itemsize: int,
    mask_shape: tuple[int, ...] | None,
    per_thread: int,
    whole: bool,
) -> tuple[Plan, tuple[int, ...]]:
    """The plan without its mask, and the shape to store that in."""
    _, _, outer, width, inner, channels, size, pooled = geometry
    stored, mask_sizes, fine = _mask_layout(geometry, mask_shape)
    vector = _VECTOR // itemsize
    is_odd = math.gcd(vector, width if inner == 1 else size if size > 1 else inner) == 1
    if is_odd or (fine and inner > 1):
        per_thread //= 2  # an address and a flag for each element take registers too
    elif disguised(geometry.lines) >= 2**31:
        per_thread //= 2  # and so do line numbers of 64 bits
    fitted = _whole_tile(geometry, itemsize, per_thread) if whole else None
    lines, block = fitted or _tile(geometry, _THREADS_IF_SPLIT * per_thread, _STRIP)
    grouped = fitted is not None and size > 1
    span = size if grouped else lines
    blocks = -(-outer // span) if inner == 1 else outer * -(-inner // span)
    align = math.gcd(vector, width) if inner == 1 else math.gcd(vector, inner, span)
    fields: tuple[Any, ...] = (
        None,
        *map(disguised, (geometry.lines, width, inner, blocks, blocks)),
        None if channels is None else disguised(channels),
        *map(disguised, mask_sizes),
        *map(tl.constexpr, (fine, int(inner == 1), lines, block, align, size, grouped, pooled)),
    )
    warps = max(lines * block // (per_thread * WARP), 1)
    parts = -(-width // block)
    return Plan(geometry, device, View(*fields), fitted is not None, blocks, parts, warps), stored


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _tile(geometry: Geometry, elements: int, strip: int) -> tuple[int, int]:
    """Lines and columns, `elements` in all, with a `strip` of lines or more if they interleave."""
    if geometry.inner == 1:
        block = min(power_of_two(geometry.width), elements)
        return elements // block, block
    most = power_of_two(geometry.inner)
    block = min(power_of_two(geometry.width), elements // min(strip, most))
    return min(elements // block, most), block


def _whole_tile(geometry: Geometry, itemsize: int, per_thread: int) -> tuple[int, int] | None:
    block, strip = power_of_two(geometry.width), _SECTOR // itemsize
    fewest = 1 if geometry.inner == 1 else min(strip, power_of_two(geometry.inner))
    if geometry.size > 1:
        lines = power_of_two(geometry.size)
    else:
        elements = max(_FEWEST_THREADS * per_thread, fewest * block)
        lines = _tile(geometry, elements, strip)[0]
    fits = lines >= fewest and lines * block <= _MOST_THREADS * per_thread
    return (lines, block) if fits and not geometry.pooled else None


def _mask_layout(
    geometry: Geometry, given: tuple[int, ...] | None
) -> tuple[tuple[int, ...], tuple[int, int, int, int], bool]:
    """The shape to store a mask in, the view's sizes for it, and whether it is fine.

    Along the width, and along `inner`, it is whole or has size 1. Outer dimensions stay broadcast
    as far as two strides can say, so that an attention mask is not copied for every head.
    """
    shape, order, outer, width, inner = geometry[:5]
    if given is None:
        return (), (1, 1, 1, 1), False
    parts: list[list[int]] = [[], [], []]  # the dimensions of outer, width and inner
    seen = 1
    for d in order:
        if shape[d] > 1:
            parts[(seen >= outer) + (seen >= outer * width)].append(d)
            seen *= shape[d]

    def is_broadcast(d: int) -> bool:
        return given[d] == 1

    # From the inside out: a tail that varies, a run that is broadcast, and the rest that varies.
    runs = [list(run) for _, run in itertools.groupby(reversed(parts[0]), is_broadcast)]
    tail = runs.pop(0) if runs and not is_broadcast(runs[0][0]) else []
    skipped = runs.pop(0) if runs else []
    if runs and is_broadcast(runs[-1][0]):
        runs.pop()
    rest = [d for run in runs for d in run]
    along, across = ([] if all(map(is_broadcast, dims)) else dims for dims in parts[1:])

    kept = tail + rest + along + across
    sizes = (math.prod(shape[d] for d in dims) for dims in (tail + skipped, rest, tail, along))
    stored = tuple(size if d in kept else 1 for d, size in enumerate(shape))
    return stored, tuple(sizes), bool(along if inner == 1 else across)  # type: ignore[return-value]
