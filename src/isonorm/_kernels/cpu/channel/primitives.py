"""The channel family's primitives: plan the tasks, size every buffer, and launch.

`groups` is None for statistics over the whole batch. A mask is bool, and of the input's rank.
Inputs are not empty.
"""

import math

import torch
from torch import Tensor

from isonorm._core.layouts import ChannelView, viewed_as_channels
from isonorm._core.statistics import COLUMNS, computed_dtype

from ..launch import ALL_STAGES, APPLY, FINALIZE, REDUCE, count_workers, launch
from ..memory import dense, gradient_like, output_like
from . import first, last
from .tables import SLOT_ROWS, Arguments


def normalize(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """`moments` and `apply` in one, while the data is in cache: the output and the statistics."""
    job = _Job(x, mask, groups)
    y, statistics = output_like(job.x), job.new_table(COLUMNS)
    job.run(ALL_STAGES, statistics, out=y, weight=weight, bias=bias, eps=eps)
    return y, statistics


def moments(x: Tensor, mask: Tensor | None, groups: int | None, eps: float) -> Tensor:
    """The table of statistics."""
    job = _Job(x, mask, groups)
    statistics = job.new_table(COLUMNS)
    job.run(REDUCE | FINALIZE, statistics, eps=eps)
    return statistics


def apply(
    x: Tensor, mask: Tensor | None, statistics: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Normalize by given statistics."""
    job = _Job(x, mask, _groups_of(statistics))
    y = output_like(job.x)
    job.run(APPLY, statistics, out=y, weight=weight, bias=bias)
    return y


def gradients(
    grad: Tensor, x: Tensor, mask: Tensor | None, statistics: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`grad_sums` and `grad_apply` in one: the input gradient and the parameter gradients."""
    job = _Job(x, mask, _groups_of(statistics))
    dx, totals = output_like(job.x), job.new_totals()
    grad = gradient_like(job.x, grad, spare=dx)
    projections = job.new_table(2)
    job.run(ALL_STAGES, statistics, grad, projections, totals, out=dx, weight=weight)
    return dx, totals.sum(0)


def grad_sums(
    grad: Tensor, x: Tensor, mask: Tensor | None, statistics: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Per statistic, the means of g·w and g·w·x̂; and the (2, C) gradients of bias and weight."""
    job = _Job(x, mask, _groups_of(statistics))
    projections, totals = job.new_table(2), job.new_totals()
    grad = gradient_like(job.x, grad, spare=None)
    job.run(REDUCE | FINALIZE, statistics, grad, projections, totals, weight=weight)
    return projections, totals.sum(0)


def grad_apply(
    grad: Tensor,
    x: Tensor,
    mask: Tensor | None,
    statistics: Tensor,
    weight: Tensor | None,
    projections: Tensor,
) -> Tensor:
    """The input gradient, given the means from `grad_sums`."""
    job = _Job(x, mask, _groups_of(statistics))
    dx = output_like(job.x)
    grad = gradient_like(job.x, grad, spare=dx)
    job.run(APPLY, statistics, grad, projections, out=dx, weight=weight)
    return dx


def _groups_of(statistics: Tensor) -> int | None:
    return statistics.shape[1] if statistics.dim() == 3 else None


class _Job:
    """An input and its mask, viewed for a kernel and cut into tasks."""

    def __init__(self, x: Tensor, mask: Tensor | None, groups: int | None) -> None:
        self.pooled = groups is None
        self.x, self.view = viewed_as_channels(x, self.pooled)
        view = self.view
        self.groups = groups or view.channels
        if view.channels % self.groups:
            raise RuntimeError(
                f"a kernel cannot split {view.channels} channels in {groups} groups."
            )
        self.table_shape = (view.channels,) if self.pooled else (view.samples, self.groups)
        self.workers = count_workers(x.numel())

        # A unit is the least data that holds whole statistics. Too few to keep every worker equally
        # busy are each cut in parts.
        self.units = view.samples if view.channels_last else math.prod(self.table_shape)
        few = self.units < 4 * self.workers
        self.parts = self.workers // math.gcd(self.units, self.workers) if few else 1

        self.mask, self.extents, self.mask_channels = None, None, 1
        if mask is not None:
            self.mask_channels = 1 if mask.shape[1] == 1 else view.channels
            shape = (x.shape[0], self.mask_channels, *x.shape[2:])
            self.mask = mask.expand(shape).permute(view.order).contiguous()
            if not view.channels_last:
                self.extents = _find_extents(self.mask, view)

    def new_table(self, columns: int) -> Tensor:
        return self.x.new_empty((*self.table_shape, columns), dtype=torch.float64)

    def new_totals(self) -> Tensor:
        return self.x.new_zeros((self.workers, 2, self.view.channels), dtype=torch.float64)

    def run(
        self,
        stages: int,
        statistics: Tensor,
        grad: Tensor | None = None,
        projections: Tensor | None = None,
        totals: Tensor | None = None,
        *,
        out: Tensor | None = None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 0.0,
    ) -> None:
        x, view, parts, workers = self.x, self.view, self.parts, self.workers
        real, rows = computed_dtype(x.dtype), math.prod(self.table_shape)
        slots = workers if parts == 1 else parts * (1 if self.pooled else view.samples)
        coefficients = None
        if view.channels_last:
            coefficients = x.new_empty(workers * last.COEFFICIENT_ROWS * view.channels, dtype=real)
        arguments = Arguments(
            samples=view.samples,
            channels=view.channels,
            positions=view.positions,
            groups=self.groups,
            pooled=self.pooled,
            mask_channels=self.mask_channels,
            parts=parts,
            eps=eps,
            x=x,
            grad=grad,
            out=out,
            mask=self.mask,
            extents=self.extents,
            weight=dense(weight, real, view.channels),
            bias=dense(bias, real, view.channels),
            statistics=dense(statistics, torch.float64, rows * COLUMNS),
            projections=dense(projections, torch.float64, rows * 2),
            table=x.new_empty(slots * SLOT_ROWS * view.channels, dtype=torch.float64),
            totals=totals,
            coefficients=coefficients,
        )
        layout = last if view.channels_last else first
        kernel = layout.forward if grad is None else layout.backward
        # Tasks that share a statistic must all finish a stage before any starts the next.
        for stage in (ALL_STAGES,) if parts == 1 else (REDUCE, FINALIZE, APPLY):
            if stage & stages:
                launch(kernel, x.dtype, arguments, self.units * parts, workers, stage & stages)


def _find_extents(mask: Tensor, view: ChannelView) -> Tensor:
    rows = mask.numel() // view.positions
    extents = mask.new_empty((rows, 3), dtype=torch.int64)
    arguments = first.ExtentArguments(view.positions, mask, extents)
    launch(first.find_extents, torch.bool, arguments, rows, count_workers(mask.numel() // 8))
    return extents
