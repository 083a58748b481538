"""What the row and softmax families share: an (outer, width, inner) view, its tasks and its mask.

A statistic spans `width`. Kernels take a `batch` of statistics through one stage after another, so
that the slow steps between the sums and the output overlap, or run in vectors.

If `inner` is 1, a task is a contiguous row and vectors run along it. Otherwise a task is a strip,
and so it is for very short rows: see `strips`.
"""

import functools
import math
from array import array
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from isonorm._core.layouts import RowView, row_view, viewed_as_rows
from isonorm._core.statistics import computed_dtype

from ..memory import stored_as
from .compiler import helper, inline
from .launch import count_workers, in_vectors
from .simd import LANES, Pointer, only_if, valid_prefix

Rows: TypeAlias = tuple[int, int, int, int, int, Pointer, Pointer]

# The most statistics in a strip. Its rows are long enough to stream from memory.
STRIP = 16 * LANES
# From this width on, a row and what goes with it crowd each other out of the second cache.
LONG_ROW = 1 << 15
# Unmasked rows up to this width are turned into strips, so many at a time.
SHORT_ROW, TURNED_ROWS = 8, 8 * LANES
# The elements of a batch: of rows, to stay in the first cache, and of a strip, in the second.
_ROW_BATCH, _STRIP_BATCH = 1 << 12, 1 << 17
# From this width on, it pays to see whether a row's mask is only padding at its end.
_WORTH_A_SCAN = 16 * LANES


class Plan(NamedTuple):
    view: RowView
    tasks: int
    workers: int
    batch: int
    in_strips: bool
    real: torch.dtype  # the precision of parameters
    unmasked: Rows

    def is_split(self) -> bool:
        """Whether rows are so long and few that each worker had better take a part of all."""
        if self.view.width < LONG_ROW or self.in_strips:
            return False
        threads = torch.get_num_threads()
        return self.tasks < 4 * threads and self.tasks % threads != 0

    def rows(self, x: Tensor, mask: Tensor | None) -> Rows:
        """The leading fields of both families' arguments.

        They are `outer`, `width`, `inner`, `batch`; `mask_step`, from one element of a statistic to
        the next, which is 0 to mask whole statistics; `mask`; and `mask_strides`, a size and a
        stride for each outer dimension, ended by 0.
        """
        if mask is None:
            return self.unmasked
        view = self.view
        shape, step, strides = _mask_layout(x.shape, mask.shape, view)
        return *view[:3], self.batch, step, stored_as(mask, shape, view.order), strides


def plan_for(
    x: Tensor, dims: tuple[int, ...], in_order: bool, may_turn: bool
) -> tuple[Tensor, Plan]:
    """`x`, copied if no kernel can address it as it is, and its plan."""
    plan = _plan(x.shape, x.stride(), x.dtype, dims, in_order, may_turn, torch.get_num_threads())
    if plan is None or x.is_neg():
        return plan_for(viewed_as_rows(x, dims, in_order)[0], dims, in_order, may_turn)
    return x, plan


@functools.lru_cache(maxsize=1024)
def _plan(
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    dims: tuple[int, ...],
    in_order: bool,
    may_turn: bool,
    threads: int,
) -> Plan | None:
    view = row_view(shape, strides, dims, in_order)
    if view is None:
        return None
    outer, width, inner = view[:3]
    workers = count_workers(shape.numel(), threads)
    is_turned = may_turn and inner == 1 and width <= SHORT_ROW
    if is_turned:
        tasks, batch = -(-outer // TURNED_ROWS), TURNED_ROWS
    elif inner == 1:
        tasks, batch = outer, 1 << max(min(_ROW_BATCH // width, LANES).bit_length() - 1, 0)
    else:
        batch = _strip_lanes(view, workers)
        tasks = outer * -(-inner // batch)
    unmasked = outer, width, inner, batch, 0, None, None
    return Plan(
        view,
        tasks,
        min(workers, tasks),
        batch,
        is_turned or inner > 1,
        computed_dtype(dtype),
        unmasked,
    )


def _strip_lanes(view: RowView, workers: int) -> int:
    """Strips of about equal size, and enough of them to keep every worker equally busy."""
    most = min(max(_STRIP_BATCH // view.width, 4 * LANES), STRIP)
    strips = -(-view.inner // most)
    if view.outer * strips < 4 * workers:
        strips += -strips % (workers // math.gcd(view.outer, workers))
    return in_vectors(-(-view.inner // strips))


@functools.lru_cache(maxsize=1024)
def _mask_layout(
    shape: tuple[int, ...], given: tuple[int, ...], view: RowView
) -> tuple[tuple[int, ...], int, Tensor]:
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
    return tuple(stored), view.inner if varies else 0, torch.frombuffer(strides, dtype=torch.int64)


@inline
def mask_of(a: Any, outer: int) -> Pointer:
    offset, pair = 0, a.mask_strides
    while a.mask and pair[0]:
        offset += outer % pair[0] * pair[1]
        outer //= pair[0]
        pair = pair + 2
    return a.mask + offset


@helper
def _unpadded(a: Any, row: int, start: int, stop: int) -> tuple[int, Pointer]:
    mask = mask_of(a, row)
    if a.mask_step == 0:
        length = stop - start if mask[0] else 0
    else:
        length = valid_prefix(mask + start, stop - start) if stop - start >= _WORTH_A_SCAN else -1
    return stop if length < 0 else start + length, only_if(length < 0, mask)


@inline
def unpadded(a: Any, row: int, columns: range) -> tuple[int, Pointer]:
    """In some columns of a contiguous row: where only padding is left, and the mask before that."""
    if not a.mask:
        return columns.stop, a.mask
    return _unpadded(a, row, columns.start, columns.stop)


@inline
def columns_of(a: Any, worker: int) -> range:
    """A worker's share of each row, where rows are split."""
    vectors = (a.width + LANES - 1) // LANES
    start, stop = worker * vectors // a.workers, (worker + 1) * vectors // a.workers
    return range(start * LANES, min(stop * LANES, a.width))
