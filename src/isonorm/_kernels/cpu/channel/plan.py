"""Cut an input into tasks, size every buffer that they need, and launch them."""

import functools
import math
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from isonorm._core.layouts import ChannelView, channel_view, viewed_as_channels
from isonorm._core.statistics import COLUMNS, computed_dtype

from ...memory import dense, stored_as
from ..launch import REDUCE, count_workers, in_vectors, launch, scratch
from ..simd import LANES, Pointer
from ..totals import new_gradients, new_totals, then_collect
from . import few, first, last
from .tables import SLOT_ROWS, Arguments

FEW_VALUES = 32  # up to here, a statistic is quicker without vectors
_MOST_COLUMNS = 20 * LANES  # of a line of several rows
_LEAST_LINES = 64  # in a task, to pay for the further columns


class Plan(NamedTuple):
    view: ChannelView
    kernels: ModuleType
    real: torch.dtype  # the precision of parameters
    table_shape: tuple[int, ...]  # of a table of statistics, less its columns
    workers: int
    tasks: int
    parts: int
    pitch: int
    slots: int
    sizes: tuple[int, ...]  # the leading fields of `Arguments`


def plan_for(x: Tensor, groups: int | None) -> tuple[Tensor, Plan]:
    """`x`, copied if no kernel can address it as it is, and its plan."""
    plan = _plan(x.shape, x.stride(), x.dtype, groups, torch.get_num_threads())
    if plan is None or x.is_neg():
        return plan_for(viewed_as_channels(x, groups is None)[0], groups)
    return x, plan


@functools.lru_cache(maxsize=1024)
def _plan(
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    groups: int | None,
    threads: int,
) -> Plan | None:
    pooled, workers = groups is None, count_workers(shape.numel(), threads)
    view = channel_view(shape, strides, pooled)
    if view is None:
        return None
    samples, channels, positions, channels_last, _ = view
    if groups is not None and (groups < 1 or channels % groups):
        raise RuntimeError(f"a kernel cannot split {channels} channels in {groups} groups.")
    table_shape = (channels,) if groups is None else (samples, groups)
    groups = groups or channels
    size = channels // groups
    kernels = last if channels_last else first
    # Without positions, `last` too would merge a group's channels one at a time.
    if not pooled and size * positions <= (FEW_VALUES**2 if positions == 1 else FEW_VALUES):
        kernels = few
    # A unit is the least data that holds whole statistics. If there are too few to keep every
    # worker equally busy, each is cut in parts.
    units = samples if kernels is last else math.prod(table_shape)
    is_cut = units < 4 * workers and kernels is not few
    parts = workers // math.gcd(units, workers) if is_cut else 1
    slots = workers if parts == 1 else parts * (1 if pooled else samples)
    columns = channels * (_rows_per_line(channels, positions // parts) if kernels is last else 1)
    pitch = in_vectors(columns)
    sizes = *view[:4], groups, size, pooled, parts, columns, pitch
    real, tasks = computed_dtype(dtype), units * parts
    return Plan(view, kernels, real, table_shape, workers, tasks, parts, pitch, slots, sizes)


def _rows_per_line(channels: int, rows: int) -> int:
    """The most rows that together leave the smallest share of their vectors empty."""
    most = max(min(LANES, _MOST_COLUMNS // channels, rows // _LEAST_LINES), 1)
    return min(range(most, 0, -1), key=lambda count: in_vectors(count * channels) / count)


def forward(
    plan: Plan,
    stages: int,
    x: Tensor,
    y: Tensor | None,
    mask: Tensor | None,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> None:
    arguments = Arguments(*_fields(plan, x, y, mask, statistics, weight, bias, eps))
    rounds = _rounds(plan, stages)
    launch(plan.kernels.forward, x.dtype, arguments, plan.tasks, plan.workers, rounds)


def backward(
    plan: Plan,
    stages: int,
    x: Tensor,
    dx: Tensor | None,
    mask: Tensor | None,
    statistics: Tensor,
    weight: Tensor | None,
    grad: Tensor,
    projections: Tensor | None,
) -> tuple[Tensor, ...]:
    """If the stages reduce, the gradients of weight and bias."""
    fields = _fields(plan, x, dx, mask, statistics, weight, None, 0.0, in_place=grad is dx)
    fields += grad, projections
    channels, workers, rounds = plan.view.channels, plan.workers, _rounds(plan, stages)
    grads: tuple[Tensor, ...] = ()
    if stages & REDUCE:
        grads, rounds = new_gradients(x, plan.real, channels), then_collect(rounds, workers)
        fields += new_totals(workers, channels), *grads
    launch(plan.kernels.backward, x.dtype, Arguments(*fields), plan.tasks, workers, rounds)
    return grads


def _rounds(plan: Plan, stages: int) -> tuple[int, ...]:
    """Tasks that share a statistic must all have their sums before any goes on."""
    return (REDUCE, stages - REDUCE) if plan.parts > 1 and stages & REDUCE else (stages,)


def _fields(
    plan: Plan,
    x: Tensor,
    out: Tensor | None,
    mask: Tensor | None,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    in_place: bool = False,
) -> tuple[Pointer, ...]:
    """The fields of `Arguments` that both directions have."""
    (samples, channels, _, _, order), kernels, real, table_shape, workers, *_ = plan
    mask_channels, extents = 1, None
    if mask is not None:
        shape, mask_channels = x.shape, 1 if mask.shape[1] == 1 else channels
        mask = stored_as(mask, (shape[0], mask_channels, *shape[2:]), order)
        if mask_channels == 1 and kernels is first:
            extents = scratch(workers * samples * first.EXTENT_SIZE)
    return (
        *plan.sizes,
        mask_channels,
        mask is None and len(table_shape) == 2 and not in_place,
        eps,
        x,
        out,
        mask,
        dense(weight, real, channels),
        dense(bias, real, channels),
        dense(statistics, torch.float64, math.prod(table_shape) * COLUMNS),
        scratch(plan.slots * SLOT_ROWS * plan.pitch),
        extents,
        scratch(workers * last.COEFFICIENT_ROWS * plan.pitch) if kernels is last else None,
    )
