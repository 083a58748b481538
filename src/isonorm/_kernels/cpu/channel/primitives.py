"""The channel family's primitives.

`groups` is None for statistics over the whole batch. A mask is bool, and of the input's rank.
Inputs are not empty.
"""

import math

import torch
from torch import Tensor

from isonorm._core.statistics import COLUMNS, groups_of

from ...memory import dense, gradient_like, output_like
from ..launch import ALL_STAGES, APPLY, FINALIZE, REDUCE
from .plan import backward, forward, plan_for


def normalize(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """`moments` and `apply` in one, while the data is in cache: the output and the statistics."""
    x, plan = plan_for(x, groups)
    y, statistics = output_like(x), x.new_empty((*plan.table_shape, COLUMNS), dtype=torch.float64)
    forward(plan, ALL_STAGES, x, y, mask, statistics, weight, bias, eps)
    return y, statistics


def moments(x: Tensor, mask: Tensor | None, groups: int | None, eps: float) -> Tensor:
    """The table of statistics."""
    x, plan = plan_for(x, groups)
    statistics = x.new_empty((*plan.table_shape, COLUMNS), dtype=torch.float64)
    forward(plan, REDUCE | FINALIZE, x, None, mask, statistics, None, None, eps)
    return statistics


def apply(
    x: Tensor, mask: Tensor | None, statistics: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Normalize by given statistics."""
    x, plan = plan_for(x, groups_of(statistics))
    y = output_like(x)
    forward(plan, APPLY, x, y, mask, statistics, weight, bias, 0.0)
    return y


def gradients(
    grad: Tensor, x: Tensor, mask: Tensor | None, statistics: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """`grad_sums` and `grad_apply` in one: the gradients of input, weight and bias."""
    x, plan = plan_for(x, groups_of(statistics))
    dx = output_like(x)
    grad = gradient_like(x, grad, spare=dx)
    dw, db = backward(plan, ALL_STAGES, x, dx, mask, statistics, weight, grad, None)
    return dx, dw, db


def grad_sums(
    grad: Tensor, x: Tensor, mask: Tensor | None, statistics: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The means of g·w and g·w·x̂ for each statistic, and the gradients of weight and bias."""
    x, plan = plan_for(x, groups_of(statistics))
    projections = x.new_empty((*plan.table_shape, 2), dtype=torch.float64)
    grad = gradient_like(x, grad, spare=None)
    dw, db = backward(plan, REDUCE | FINALIZE, x, None, mask, statistics, weight, grad, projections)
    return projections, dw, db


def grad_apply(
    grad: Tensor,
    x: Tensor,
    mask: Tensor | None,
    statistics: Tensor,
    weight: Tensor | None,
    projections: Tensor,
) -> Tensor:
    """The input gradient, given the means from `grad_sums`."""
    x, plan = plan_for(x, groups_of(statistics))
    dx, means = output_like(x), dense(projections, torch.float64, 2 * math.prod(plan.table_shape))
    backward(plan, APPLY, x, dx, mask, statistics, weight, gradient_like(x, grad, spare=dx), means)
    return dx
