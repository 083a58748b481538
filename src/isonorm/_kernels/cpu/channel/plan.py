"""Cut an input into tasks, size every buffer that they need, and launch them."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from isonorm._core.layouts import ChannelView, channel_view, viewed_as_channels
from isonorm._core.statistics import COLUMNS, computed_dtype

from ...memory import dense, stored_as
from ..launch import APPLY, FINALIZE, REDUCE, count_workers, launch, scratch
from ..simd import Pointer
from . import first, last
from .tables import SLOT_ROWS, Arguments

_GAP = 16  # between slots, so that two threads never write to one cache line


class Plan(NamedTuple):
    view: ChannelView
    table_shape: tuple[int, ...]  # of a table of statistics, less its columns
    workers: int
    tasks: int
    parts: int
    table_size: int
    sizes: tuple[int, int, int, int, bool, int, int]  # the leading fields of `Arguments`


class Backward(NamedTuple):
    """The buffers that only backward has."""

    grad: Tensor | None = None
    projections: Pointer = None
    totals: Pointer = None


_FORWARD = Backward()


def plan_for(x: Tensor, groups: int | None) -> tuple[Tensor, Plan]:
    """`x`, copied if no kernel can address it as it is, and its plan."""
    plan = _plan(x.shape, x.stride(), groups, torch.get_num_threads())
    if plan is None or x.is_neg():
        return plan_for(viewed_as_channels(x, groups is None)[0], groups)
    return x, plan


@functools.lru_cache(maxsize=1024)
def _plan(
    shape: torch.Size, strides: tuple[int, ...], groups: int | None, threads: int
) -> Plan | None:
    view, workers = (
        channel_view(shape, strides, groups is None),
        count_workers(shape.numel(), threads),
    )
    if view is None:
        return None
    samples, channels, positions, channels_last, _ = view
    if groups is not None and (groups < 1 or channels % groups):
        raise RuntimeError(f"a kernel cannot split {channels} channels in {groups} groups.")
    table_shape = (channels,) if groups is None else (samples, groups)
    # A unit is the least data that holds whole statistics. If there are too few to keep every
    # worker equally busy, each is cut in parts.
    units = samples if channels_last else math.prod(table_shape)
    parts = workers // math.gcd(units, workers) if units < 4 * workers else 1
    slots = workers if parts == 1 else parts * (1 if groups is None else samples)
    slot_size = SLOT_ROWS * channels + _GAP
    sizes = samples, channels, positions, groups or channels, groups is None, parts, slot_size
    return Plan(view, table_shape, workers, units * parts, parts, slots * slot_size, sizes)


def run(
    plan: Plan,
    stages: int,
    x: Tensor,
    mask: Tensor | None,
    statistics: Tensor,
    backward: Backward = _FORWARD,
    *,
    out: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 0.0,
) -> None:
    """Run stages of forward, or of `backward`."""
    (samples, channels, _, channels_last, order), table_shape, workers = plan[:3]
    dtype, real = x.dtype, computed_dtype(x.dtype)
    mask_channels = 1 if mask is None or mask.shape[1] == 1 else channels
    if mask is not None:
        shape = x.shape
        mask = stored_as(mask, (shape[0], mask_channels, *shape[2:]), order)
    has_extents = mask is not None and mask_channels == 1 and not channels_last
    arguments = Arguments(
        *plan.sizes,
        mask_channels=mask_channels,
        eps=eps,
        x=x,
        grad=backward.grad,
        out=out,
        mask=mask,
        extents=scratch(workers * samples * first.EXTENT_SIZE) if has_extents else None,
        weight=dense(weight, real, channels),
        bias=dense(bias, real, channels),
        statistics=dense(statistics, torch.float64, math.prod(table_shape) * COLUMNS),
        projections=backward.projections,
        table=scratch(plan.table_size),
        totals=backward.totals,
        coefficients=scratch(workers * last.COEFFICIENT_ROWS * channels) if channels_last else None,
    )
    layout = last if channels_last else first
    kernel = layout.forward if backward is _FORWARD else layout.backward
    # Tasks that share a statistic must all finish a stage before any starts the next.
    for stage in (stages,) if plan.parts == 1 else (REDUCE, FINALIZE, APPLY):
        if stage & stages:
            launch(kernel, dtype, arguments, plan.tasks, workers, stage)
