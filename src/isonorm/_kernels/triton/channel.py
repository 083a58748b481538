"""Batch, instance and group norm. The primitives' contracts are those of the CPU backend."""

import torch
import triton.language as tl
from torch import Tensor

from isonorm._core.statistics import COLUMNS, LAYER, groups_of

from ..memory import dense, gradient_like
from . import norms
from .arithmetic import ratio, summed
from .launch import kernel
from .merging import means, totals
from .moments import finalize, floor_of, measure, new_moments
from .norms import flat, input_gradient
from .plan import BACKWARD, FORWARD, Plan, as_channels, plan_for
from .running import track
from .terms import DIVISOR, GAIN, new_terms, read_term, standardized_by, terms_of
from .tiles import View, by_line, over_group, own_tile, per_channel, read, write, write_partials

__all__ = ["apply", "grad_apply", "grad_sums", "gradients", "moments", "normalize", "track"]


def normalize(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    x, geometry = as_channels(x, groups)
    plan, y = plan_for(x, geometry, mask, FORWARD), torch.empty_like(x)
    parameters = flat(weight, x.shape[1]), flat(bias, x.shape[1])
    statistics = _new_table(x, groups)
    if plan.whole:
        partials = new_moments(plan)
        plan.run(norms.forward, x, y, *parameters, partials, floor_of(eps, LAYER), LAYER)
        finalize(plan, partials, statistics, None, LAYER, eps)
    else:
        terms = new_terms(x, geometry.statistics)
        measure(plan, x, statistics, terms, LAYER, eps)
        plan.run(norms.write_output, x, y, *parameters, terms)
    return y, statistics


def moments(x: Tensor, mask: Tensor | None, groups: int | None, eps: float) -> Tensor:
    x, geometry = as_channels(x, groups)
    plan, statistics = plan_for(x, geometry, mask, FORWARD, whole=False), _new_table(x, groups)
    measure(plan, x, statistics, None, LAYER, eps)
    return statistics


def apply(
    x: Tensor, mask: Tensor | None, statistics: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    x, plan, terms = _given(x, mask, statistics, FORWARD, whole=False)
    y = torch.empty_like(x)
    plan.run(norms.write_output, x, y, flat(weight, x.shape[1]), flat(bias, x.shape[1]), terms)
    return y


@kernel
def channel_backward(
    first: tl.int64,
    view: View,
    grad: tl.tensor,
    x: tl.tensor,
    dx: "tl.tensor | None",
    weight: "tl.tensor | None",
    terms: tl.tensor,
    partials: tl.tensor,
) -> None:
    """Each line's Σg and Σg·x̂. Then `dx` for whole statistics, or else both times the weight."""
    tile = own_tile(first, view)
    g, values = read(view, tile, grad), read(view, tile, x)
    output = standardized_by(view, tile, values, terms)
    grad_sum = summed(g, view.AXIS)
    grad_dot = summed(tl.where(tile.valid, g * output, 0.0), view.AXIS)
    gain = 1.0 if weight is None else per_channel(tile, weight)
    ones, outputs = grad_sum * gain, grad_dot * gain
    if dx is None:
        write_partials(view, tile, partials, (grad_sum, grad_dot, ones, outputs))
    else:
        write_partials(view, tile, partials, (grad_sum, grad_dot))
        rstd, count = read_term(tile, terms, GAIN), read_term(tile, terms, DIVISOR)
        along_ones = ratio(over_group(view, ones), count)
        along_output = ratio(over_group(view, outputs), count)
        if weight is not None:
            g *= by_line(view, gain)
        write(view, tile, dx, input_gradient(view, g, output, rstd, along_ones, along_output))


def gradients(
    grad: Tensor, x: Tensor, mask: Tensor | None, statistics: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    x, plan, terms = _given(x, mask, statistics, BACKWARD, whole=True)
    grad, dx, weight = gradient_like(x, grad, None), torch.empty_like(x), flat(weight, x.shape[1])
    partials = plan.new_partials(2 if plan.whole else 4)
    plan.run(channel_backward, grad, x, dx if plan.whole else None, weight, terms, partials)
    if not plan.whole:
        projections = means(partials[2:], terms, plan.geometry)
        plan.run(norms.write_gradient, grad, x, dx, weight, terms, projections)
    bias_grad, weight_grad = totals(partials, x.shape[1])
    return dx, weight_grad, bias_grad


def grad_sums(
    grad: Tensor, x: Tensor, mask: Tensor | None, statistics: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    x, plan, terms = _given(x, mask, statistics, BACKWARD, whole=False)
    grad, partials = gradient_like(x, grad, None), plan.new_partials(4)
    plan.run(channel_backward, grad, x, None, flat(weight, x.shape[1]), terms, partials)
    projections = means(partials[2:], terms, plan.geometry, torch.float64)
    bias_grad, weight_grad = totals(partials, x.shape[1])
    return projections.view(*statistics.shape[:-1], 2), weight_grad, bias_grad


def grad_apply(
    grad: Tensor,
    x: Tensor,
    mask: Tensor | None,
    statistics: Tensor,
    weight: Tensor | None,
    projections: Tensor,
) -> Tensor:
    x, plan, terms = _given(x, mask, statistics, BACKWARD, whole=False)
    grad, dx, weight = gradient_like(x, grad, None), torch.empty_like(x), flat(weight, x.shape[1])
    narrow = dense(projections, torch.float32, 2 * plan.geometry.statistics)
    plan.run(norms.write_gradient, grad, x, dx, weight, terms, narrow)
    return dx


def _new_table(x: Tensor, groups: int | None) -> Tensor:
    rows = (x.shape[1],) if groups is None else (x.shape[0], groups)
    return x.new_empty((*rows, COLUMNS), dtype=torch.float64)


def _given(
    x: Tensor, mask: Tensor | None, statistics: Tensor, per_thread: int, whole: bool
) -> tuple[Tensor, Plan, Tensor]:
    """For a stage that is given its statistics: the input, its plan and their terms."""
    x, geometry = as_channels(x, groups_of(statistics))
    plan = plan_for(x, geometry, mask, per_thread, whole)
    return x, plan, terms_of(statistics, geometry.statistics)
