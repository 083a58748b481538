"""The row family's primitives. A mask is bool, and of the input's rank. Inputs are not empty."""

from torch import Tensor

from ...memory import dense, gradient_like, output_like
from ..launch import launch, scratch
from ..rows import plan_for
from ..totals import new_totals, parameter_gradients
from . import contiguous, strided
from .formulas import Arguments


def normalize(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dims: tuple[int, ...],
    rule: int,
    eps: float,
) -> Tensor:
    x, plan = plan_for(x, dims, weight is not None or bias is not None)
    view, tasks, workers, real, _ = plan
    y = output_like(x)
    parameters = dense(weight, real, view.width), dense(bias, real, view.width)
    arguments = Arguments(*plan.rows(x, mask), rule, eps, x, y, *parameters)
    launch(
        contiguous.forward if view.inner == 1 else strided.forward,
        x.dtype,
        arguments,
        tasks,
        workers,
    )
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
    x, plan = plan_for(x, dims, weight is not None or for_parameters)
    view, tasks, workers, real, _ = plan
    dx = output_like(x) if for_input else None
    grad, weight = gradient_like(x, grad, spare=dx), dense(weight, real, view.width)
    totals = new_totals(workers, view.width) if for_parameters else None
    recent = scratch(len(totals)) if totals and view.inner == 1 else None
    arguments = Arguments(*plan.rows(x, mask), rule, eps, x, dx, weight, None, grad, totals, recent)
    launch(
        contiguous.backward if view.inner == 1 else strided.backward,
        x.dtype,
        arguments,
        tasks,
        workers,
    )
    parameters = () if totals is None else parameter_gradients(x, totals, view.width)
    return parameters if dx is None else (dx, *parameters)
