"""What the row and softmax families share: an (outer, width, inner) view, its tasks and its mask.

A statistic spans `width`. If `inner` is 1, a task is a contiguous row and vectors run along it.
Otherwise a task is a strip of `LANES` neighbouring statistics, one in each lane.
"""

import functools
from array import array
from typing import Any, NamedTuple

from torch import Tensor

from isonorm._core.layouts import RowView

from .compiler import inline
from .launch import count_workers
from .memory import flags_like
from .simd import LANES, Pointer, only_if


class Rows(NamedTuple):
    """The leading fields of both families' arguments."""

    width: int
    inner: int
    mask_step: int  # from one element of a statistic to the next: 0 masks whole statistics
    mask: Tensor | None
    mask_strides: "array[int] | None"  # a size and a stride per outer dimension, ended by 0


def plan(x: Tensor, view: RowView, mask: Tensor | None) -> tuple[Rows, int, int]:
    """The rows, the number of tasks, and the number of workers."""
    outer, width, inner = view[:3]
    tasks = outer * -(-inner // LANES)
    workers = min(tasks, count_workers(outer * width * inner))
    if mask is None:
        return Rows(width, inner, 0, None, None), tasks, workers
    shape, step, strides = _mask_layout(x.shape, mask.shape, view)
    return Rows(width, inner, step, flags_like(mask, shape, view.order), strides), tasks, workers


@functools.lru_cache(maxsize=1024)
def _mask_layout(
    shape: tuple[int, ...], given: tuple[int, ...], view: RowView
) -> tuple[tuple[int, ...], int, "array[int]"]:
    """Outer dimensions stay broadcast, so that an attention mask is not copied for every head."""
    varies = any(given[d] != 1 for d in view.dims)
    stored = list(shape)
    for d in view.dims:
        stored[d] = shape[d] if varies else 1
    strides, stride = array("q"), view.inner * (view.width if varies else 1)
    for d in reversed(view.outer_dims):
        stored[d] = 1 if given[d] == 1 else shape[d]
        strides.extend((shape[d], 0 if given[d] == 1 else stride))
        stride *= stored[d]
    strides.append(0)
    return tuple(stored), view.inner if varies else 0, strides


@inline
def mask_of(a: Any, outer: int) -> Pointer:
    offset, pair = 0, a.mask_strides
    while a.mask and pair[0]:
        offset += outer % pair[0] * pair[1]
        outer //= pair[0]
        pair = pair + 2
    return a.mask + offset


@inline
def row_mask(a: Any, row: int) -> tuple[bool, Pointer]:
    """Whether a contiguous row is to be read at all, and the mask of its elements."""
    mask = mask_of(a, row)
    return not mask or a.mask_step > 0 or mask[0], only_if(a.mask_step > 0, mask)


@inline
def strip_of(a: Any, task: int) -> tuple[int, int, Pointer]:
    """Where a strip starts, how many lanes it has, and where its mask starts."""
    strips = (a.inner + LANES - 1) // LANES
    outer, first = task // strips, task % strips * LANES
    return outer * a.width * a.inner + first, min(LANES, a.inner - first), mask_of(a, outer) + first


# How far ahead a strip fetches: a cache line or more, whatever the dtype.
STRIP_AHEAD = 2 * LANES
