"""The softmax family's primitives. A mask is bool, of the input's rank. Inputs are not empty."""

import torch
from torch import Tensor

from ...memory import dense, gradient_like, output_like, stored_as
from ..launch import launch, scratch
from ..rows import plan_for
from . import contiguous, staged, strided
from .arguments import Arguments


def normalize(x: Tensor, mask: Tensor | None, dim: int, log: bool) -> Tensor:
    x, plan = plan_for(x, (dim,), False)
    view, tasks, workers = plan[:3]
    y = output_like(x)
    powers = scratch(workers * view.width) if view.inner == 1 and not log else None
    kernel = contiguous.forward if view.inner == 1 else strided.forward
    launch(kernel, x.dtype, Arguments(*plan.rows(x, mask), log, x, y, None, powers), tasks, workers)
    return y


def gradient(grad: Tensor, y: Tensor, mask: Tensor | None, dim: int, log: bool) -> Tensor:
    """The input's gradient, from the output `y`."""
    y, plan = plan_for(y, (dim,), False)
    view, tasks, workers = plan[:3]
    dx = output_like(y)
    arguments = Arguments(*plan.rows(y, mask), log, y, dx, gradient_like(y, grad, spare=dx))
    launch(
        contiguous.backward if view.inner == 1 else strided.backward,
        y.dtype,
        arguments,
        tasks,
        workers,
    )
    return dx


def reduce(
    x: Tensor, mask: Tensor | None, dim: int, weight: Tensor | None, with_gaps: bool
) -> Tensor:
    """Per row, stacked: the peak, Σ exp(x − peak), and if `with_gaps`, Σ weight · (peak − x)."""
    x, plan = plan_for(x, (dim,), False)
    view, tasks, workers, real, _ = plan
    shape, order = (3, *x.shape[:dim], 1, *x.shape[dim + 1 :]), (0, *(d + 1 for d in view.order))
    table = torch.empty_permuted(shape, order, dtype=torch.float64, device=x.device)
    arguments = staged.ReduceArguments(
        *plan.rows(x, mask),
        view.outer * view.inner,
        with_gaps,
        x,
        dense(weight, real, view.width),
        table,
    )
    launch(
        staged.reduce_rows if view.inner == 1 else staged.reduce_strips,
        x.dtype,
        arguments,
        tasks,
        workers,
    )
    return table.contiguous()


def subtract(x: Tensor, mask: Tensor | None, dim: int, peak: Tensor, log_mass: Tensor) -> Tensor:
    """The log-softmax, from a peak and a mass for each row."""
    return distribute(x, mask, dim, peak, None, log_mass, None, None)


def distribute(
    x: Tensor,
    mask: Tensor | None,
    dim: int,
    peak: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    weight: Tensor | None,
    grad: Tensor | None,
) -> Tensor:
    """exp(x − peak) · scale − offset · weight + grad. Only `weight` has a value per class."""
    x, plan = plan_for(x, (dim,), False)
    view, tasks, workers, real, _ = plan
    out, shape = output_like(x), (*x.shape[:dim], 1, *x.shape[dim + 1 :])
    peaks, offsets, scales = (
        None if t is None else stored_as(t.to(real), shape, view.order)
        for t in (peak, offset, scale)
    )
    grad = None if grad is None else gradient_like(x, grad, spare=out)
    arguments = staged.ApplyArguments(
        *plan.rows(x, mask), x, out, peaks, offsets, scales, dense(weight, real, view.width), grad
    )
    launch(
        staged.apply_rows if view.inner == 1 else staged.apply_strips,
        x.dtype,
        arguments,
        tasks,
        workers,
    )
    return out
