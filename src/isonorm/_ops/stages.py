"""A call in separate stages, for callers that put a collective or their own code between.

A stage is not differentiable. It runs on the route that it is given, and None is the reference.
`norm` is the spec of the whole call.
"""

import torch
from torch import Tensor

from isonorm import _reference as reference
from isonorm._core.spec import (
    APPLY,
    CHANNEL,
    MERGE,
    RECORD,
    REDUCE,
    RUNNING,
    SOFTMAX,
    TRACK,
    Operands,
    Results,
    Spec,
    replaced,
)
from isonorm._core.statistics import (
    CENTRED,
    COUNT,
    RMS,
    computed_dtype,
    groups_of,
    merged_moments,
    widened,
)
from isonorm._kernels.metas import parameter_dtype
from isonorm._reference.standardize import l2_table

from . import routing
from .backward import run
from .routing import Route

_CHANNEL_NORM = Spec(CHANNEL)


def moments(route: Route | None, operands: Operands, norm: Spec) -> Tensor:
    """The statistics of this rank's data. An L2 norm gets an RMS norm's, which can be merged."""
    rule = CENTRED if norm.rule == CENTRED else RMS
    eps = norm.eps if norm.rule == rule else 0
    spec = Spec(norm.family, norm.dims, norm.groups, rule, eps, REDUCE | RECORD)
    data = Operands(operands.x.detach(), operands.mask, operands.lengths, offsets=operands.offsets)
    return run(spec, data, route)[1]


def apply(route: Route | None, operands: Operands, norm: Spec = _CHANNEL_NORM) -> Tensor:
    """Normalize by the given statistics."""
    return run(_by_statistics(operands, norm, APPLY), operands, route)[0]


def grad_sums(
    route: Route | None, operands: Operands, norm: Spec = _CHANNEL_NORM, step_grads: str = ""
) -> Results:
    """The projections as the table, and the gradients of weight, bias and `step_grads`."""
    has_weight = operands.weight is not None
    dtype = parameter_dtype(operands) if has_weight else computed_dtype(operands.x.dtype)
    spec = _by_statistics(operands, norm, REDUCE | RECORD)
    spec = replaced(spec, backward=True, parameter_grads=dtype, step_grads=step_grads)
    return Results(*run(spec, operands, route))


def grad_apply(route: Route | None, operands: Operands, norm: Spec = _CHANNEL_NORM) -> Tensor:
    """The input's gradient, from the given projections."""
    return run(replaced(_by_statistics(operands, norm, APPLY), backward=True), operands, route)[0]


def _by_statistics(operands: Operands, norm: Spec, stages: int) -> Spec:
    return Spec(
        norm.family,
        norm.dims,
        groups=groups_of(operands.statistics) if norm.family == CHANNEL else None,
        rule=norm.rule,
        stages=stages,
        weight_offset=norm.weight_offset,
        activation=norm.activation,
        negative_slope=norm.negative_slope,
    )


def merge(tables: Tensor, spec: Spec, like: Tensor) -> Tensor:
    """The statistics of all ranks' tables together: in float64, or Triton's float32 table.

    Ranks must agree, so the route depends on nothing about the input but its dtype and device.
    """
    if spec.rule not in (CENTRED, RMS):
        return l2_table(merged_moments(tables, 0.0), spec.rule, spec.eps)
    route = routing.route(CHANNEL, like.new_empty(1), tables)
    if route is None or route.backend != "triton" or route.as_op or not tables.numel():
        return merged_moments(tables, spec.eps)
    spec = Spec(MERGE, eps=spec.eps, stages=RECORD | spec.stages & TRACK)
    return run(spec, Operands(tables), route)[1]


def track(spec: Spec, operands: Operands, statistics: Tensor, always_count: bool) -> None:
    """Update running statistics. As in `merge`, the route does not depend on the input."""
    mean, var, batches = operands.running_mean, operands.running_var, operands.batches
    assert mean is not None
    route = routing.route(CHANNEL, mean, var, batches, statistics)
    if route is None or route.as_op or (always_count and not statistics[COUNT, 0]):
        table = widened(statistics)
        reference.channel.track(table, mean, var, batches, spec.momentum, always_count)
    else:
        spec = Spec(RUNNING, stages=TRACK, momentum=spec.momentum)
        run(spec, Operands(statistics, running_mean=mean, running_var=var, batches=batches), route)


def reduce(
    route: Route | None, x: Tensor, mask: Tensor | None, dim: int, weight: Tensor | None, gaps: bool
) -> Tensor:
    """A softmax's statistics. A row with no finite value has a peak of −inf."""
    spec = Spec(SOFTMAX, (dim,), stages=REDUCE | RECORD, gaps=gaps)
    return run(spec, Operands(x, mask, weight=weight), route)[1]


def subtract(
    route: Route | None, x: Tensor, mask: Tensor | None, dim: int, peak: Tensor, log_mass: Tensor
) -> Tensor:
    """The log-softmax, from a peak and a mass for each row."""
    spec = Spec(SOFTMAX, (dim,), stages=APPLY, log=True)
    return run(spec, Operands(x, mask, statistics=_per_row(peak, peak, log_mass)), route)[0]


def distribute(
    route: Route | None,
    operands: Operands,
    dim: int,
    peak: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
) -> Tensor:
    """exp(x − peak) · scale − offset · weight + grad, which covers every gradient of a softmax."""
    table = _per_row(peak, scale, torch.zeros_like(peak) if offset is None else offset)
    operands = replaced(operands, statistics=table)
    return run(Spec(SOFTMAX, (dim,), stages=APPLY), operands, route)[0]


def _per_row(*terms: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*terms))
