"""The softmax family's primitives. A mask is bool, of the input's rank. Inputs are not empty."""

import torch
from torch import Tensor

from ...memory import dense, gradient_like, output_like, stored_as
from ..launch import count_workers, in_vectors, launch, scratch
from ..rows import plan_for
from ..simd import Pointer
from . import contiguous, split, staged, strided
from .arguments import Arguments

# The most exponentials that a worker keeps outside the output. More would leave the cache.
MOST_POWERS = 1 << 17


def normalize(x: Tensor, mask: Tensor | None, dim: int, log: bool) -> Tensor:
    x, plan = plan_for(x, (dim,), False, mask is None)
    view, tasks, workers, batch, in_strips, real, _ = plan
    y = output_like(x)
    if plan.is_split():
        _launch_split(split.forward, Arguments(*plan.rows(x, mask), log, x, y), tasks)
        return y
    powers: Pointer = None if log or in_strips or x.dtype is not real else y
    room = 0
    if not log and powers is None and batch * view.width <= MOST_POWERS:
        room = in_vectors(batch * view.width)
        powers = scratch(workers * room * real.itemsize // 8)
    arguments = Arguments(*plan.rows(x, mask), log, x, y, None, powers, room)
    kernel = strided.forward if in_strips else contiguous.forward
    launch(kernel, x.dtype, arguments, tasks, workers)
    return y


def gradient(grad: Tensor, y: Tensor, mask: Tensor | None, dim: int, log: bool) -> Tensor:
    """The input's gradient, from the output `y`."""
    y, plan = plan_for(y, (dim,), False, mask is None)
    dx = output_like(y)
    arguments = Arguments(*plan.rows(y, mask), log, y, dx, gradient_like(y, grad, spare=dx))
    if plan.is_split():
        _launch_split(split.backward, arguments, plan.tasks)
    else:
        kernel = strided.backward if plan.in_strips else contiguous.backward
        launch(kernel, y.dtype, arguments, plan.tasks, plan.workers)
    return dx


def _launch_split(kernel: object, arguments: Arguments, rows: int) -> None:
    workers = count_workers(rows * arguments.width, torch.get_num_threads())
    arguments = arguments._replace(partials=scratch(workers * rows * 2))
    launch(kernel, arguments.x.dtype, arguments, rows, workers, split.ROUNDS)


def reduce(
    x: Tensor, mask: Tensor | None, dim: int, weight: Tensor | None, with_gaps: bool
) -> Tensor:
    """Per row, stacked: the peak, Σ exp(x − peak), and if `with_gaps`, Σ weight · (peak − x)."""
    x, plan = plan_for(x, (dim,), False, False)
    view, tasks, workers, _, _, real, _ = plan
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
    x, plan = plan_for(x, (dim,), False, False)
    view, tasks, workers, _, _, real, _ = plan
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
