"""The row family's primitives. A mask is bool, and of the input's rank. Inputs are not empty."""

from typing import Any

import torch
from torch import Tensor

from ...memory import dense, gradient_like, output_like
from ..launch import ALL_STAGES, count_workers, in_vectors, launch, scratch
from ..rows import LONG_ROW, plan_for
from ..totals import new_gradients, new_totals, then_collect
from . import contiguous, split, strided
from .arguments import Arguments
from .statistics import SUMS, TERMS


def normalize(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dims: tuple[int, ...],
    rule: int,
    eps: float,
) -> Tensor:
    x, plan = plan_for(x, dims, weight is not None or bias is not None, mask is None)
    view, tasks, workers, _, in_strips, real, _ = plan
    y = output_like(x)
    weight, bias = dense(weight, real, view.width), dense(bias, real, view.width)
    arguments = Arguments(*plan.rows(x, mask), rule, eps, x, y, weight, bias)
    if in_strips:
        launch(strided.forward, x.dtype, arguments, tasks, workers)
    elif not plan.is_split():
        launch(contiguous.forward, x.dtype, arguments, tasks, workers)
    else:
        _launch_split(split.forward, arguments, tasks)
    return y


def gradients(
    grad: Tensor,
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor | None,
    dims: tuple[int, ...],
    rule: int,
    eps: float,
    for_input: bool,
    for_parameters: bool,
) -> tuple[Tensor, ...]:
    """The input's gradient if it is asked for, and then those of weight and bias if they are."""
    x, plan = plan_for(x, dims, weight is not None or for_parameters, mask is None)
    view, tasks, workers, _, in_strips, real, _ = plan
    width = view.width
    dx = output_like(x) if for_input else None
    grad, weight = gradient_like(x, grad, dx), dense(weight, real, width)
    grads = new_gradients(x, real, width) if for_parameters else ()
    fields: tuple[Any, ...] = (*plan.rows(x, mask), rule, eps, x, dx, weight, None, grad, *grads)
    kernel = strided.backward if in_strips else contiguous.backward
    if width >= LONG_ROW and not in_strips and (for_parameters or plan.is_split()):
        _launch_split(split.backward, Arguments(*fields), tasks)
    elif for_parameters:
        totals = new_totals(workers, width)
        fields += totals, None if in_strips else totals[:]
        rounds = then_collect((ALL_STAGES,), workers)
        launch(kernel, x.dtype, Arguments(*fields), tasks, workers, rounds)
    else:
        launch(kernel, x.dtype, Arguments(*fields), tasks, workers)
    return grads if dx is None else (dx, *grads)


def _launch_split(kernel: object, arguments: Arguments, rows: int) -> None:
    workers = count_workers(rows * arguments.width, torch.get_num_threads())
    entries = (workers + 1) * in_vectors(rows)
    arguments = arguments._replace(sums=scratch(SUMS * entries), terms=scratch(TERMS * entries))
    launch(kernel, arguments.x.dtype, arguments, rows, workers, split.ROUNDS)
