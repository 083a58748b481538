"""The channel family's primitives.

`groups` is None for statistics over the whole batch. A mask is bool, and of the input's rank.
Inputs are not empty.
"""

import math

import torch
from torch import Tensor

from isonorm._core.statistics import COLUMNS, groups_of

from ...memory import dense, gradient_like, output_like
from ..launch import ALL_STAGES, APPLY, FINALIZE, REDUCE, scratch
from ..totals import new_totals, parameter_gradients
from .plan import Backward, plan_for, run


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
    run(plan, ALL_STAGES, x, mask, statistics, out=y, weight=weight, bias=bias, eps=eps)
    return y, statistics


def moments(x: Tensor, mask: Tensor | None, groups: int | None, eps: float) -> Tensor:
    """The table of statistics."""
    x, plan = plan_for(x, groups)
    statistics = x.new_empty((*plan.table_shape, COLUMNS), dtype=torch.float64)
    run(plan, REDUCE | FINALIZE, x, mask, statistics, eps=eps)
    return statistics


def apply(
    x: Tensor, mask: Tensor | None, statistics: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Normalize by given statistics."""
    x, plan = plan_for(x, groups_of(statistics))
    y = output_like(x)
    run(plan, APPLY, x, mask, statistics, out=y, weight=weight, bias=bias)
    return y


def gradients(
    grad: Tensor, x: Tensor, mask: Tensor | None, statistics: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """`grad_sums` and `grad_apply` in one: the gradients of input, weight and bias."""
    x, plan = plan_for(x, groups_of(statistics))
    dx, totals = output_like(x), new_totals(plan.workers, plan.view.channels)
    backward = Backward(
        gradient_like(x, grad, spare=dx), scratch(2 * math.prod(plan.table_shape)), totals
    )
    run(plan, ALL_STAGES, x, mask, statistics, backward, out=dx, weight=weight)
    return dx, *parameter_gradients(x, totals, plan.view.channels)


def grad_sums(
    grad: Tensor, x: Tensor, mask: Tensor | None, statistics: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The means of g·w and g·w·x̂ for each statistic, and the gradients of weight and bias."""
    x, plan = plan_for(x, groups_of(statistics))
    projections = x.new_empty((*plan.table_shape, 2), dtype=torch.float64)
    totals = new_totals(plan.workers, plan.view.channels)
    backward = Backward(gradient_like(x, grad, spare=None), projections, totals)
    run(plan, REDUCE | FINALIZE, x, mask, statistics, backward, weight=weight)
    return projections, *parameter_gradients(x, totals, plan.view.channels)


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
    backward = Backward(gradient_like(x, grad, spare=dx), means)
    run(plan, APPLY, x, mask, statistics, backward, out=dx, weight=weight)
    return dx
