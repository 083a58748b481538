"""What the row and softmax families share: an (outer, width, inner) view, its tasks and its mask.

A statistic spans `width`. If `inner` is 1, a task is a contiguous row and vectors run along it.
Otherwise a task is a strip of `LANES` neighbouring statistics, one in each lane.
"""

import functools
from array import array
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from isonorm._core.layouts import RowView, row_view, viewed_as_rows
from isonorm._core.statistics import computed_dtype

from ..memory import stored_as
from .compiler import inline
from .launch import count_workers
from .simd import LANES, Pointer, only_if

Rows: TypeAlias = tuple[int, int, int, Pointer, Pointer]


class Plan(NamedTuple):
    view: RowView
    tasks: int
    workers: int
    real: torch.dtype  # the precision of parameters
    unmasked: Rows

    def rows(self, x: Tensor, mask: Tensor | None) -> Rows:
        """The leading fields of both families' arguments.

        They are `width`, `inner`; `mask_step`, from one element of a statistic to the next, which
        is 0 to mask whole statistics; `mask`; and `mask_strides`, a size and a stride for each
        outer dimension, ended by 0.
        """
        if mask is None:
            return self.unmasked
        view = self.view
        shape, step, strides = _mask_layout(x.shape, mask.shape, view)
        return view.width, view.inner, step, stored_as(mask, shape, view.order), strides


def plan_for(x: Tensor, dims: tuple[int, ...], in_order: bool) -> tuple[Tensor, Plan]:
    """`x`, copied if no kernel can address it as it is, and its plan."""
    plan = _plan(x.shape, x.stride(), x.dtype, dims, in_order, torch.get_num_threads())
    if plan is None or x.is_neg():
        return plan_for(viewed_as_rows(x, dims, in_order)[0], dims, in_order)
    return x, plan


@functools.lru_cache(maxsize=1024)
def _plan(
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    dims: tuple[int, ...],
    in_order: bool,
    threads: int,
) -> Plan | None:
    view = row_view(shape, strides, dims, in_order)
    if view is None:
        return None
    tasks = view.outer * -(-view.inner // LANES)
    workers = count_workers(shape.numel(), min(tasks, threads))
    return Plan(
        view, tasks, workers, computed_dtype(dtype), (view.width, view.inner, 0, None, None)
    )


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


@inline
def strip_row(a: Any, start: int) -> int:
    """The number of the statistic in a strip's first lane."""
    return start // (a.width * a.inner) * a.inner + start % a.inner


# How far ahead a strip fetches: a cache line or more, whatever the dtype.
STRIP_AHEAD = 2 * LANES
