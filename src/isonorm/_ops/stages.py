"""A call in separate stages, for callers that put a collective, or a user, between them.

A stage is not differentiable. It runs on the route that it is given, and None is the reference.
"""

from typing import Any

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
    by_length,
    computed_dtype,
    groups_of,
    merged_moments,
    widened,
)
from isonorm._kernels.forms import parameter_dtype

from .backward import run
from .routing import Route, route

_NO_STEPS = Spec(CHANNEL)


def moments(chosen: Route | None, operands: Operands, norm: Spec) -> Tensor:
    """The statistics of this rank's data. Those of an L2 norm merge only as an RMS norm's."""
    rule = CENTRED if norm.rule == CENTRED else RMS
    eps = norm.eps if norm.rule == rule else 0
    spec = Spec(norm.family, norm.dims, norm.groups, rule, eps, REDUCE | RECORD)
    return run(
        spec, Operands(operands.x.detach(), *operands[1:3], offsets=operands.offsets), chosen
    )[1]


def apply(chosen: Route | None, operands: Operands, steps: Spec = _NO_STEPS) -> Tensor:
    """Normalize by the given statistics. `steps` is the whole call's spec, here and below."""
    return run(_by_statistics(operands, steps, APPLY), operands, chosen)[0]


def grad_sums(
    chosen: Route | None, operands: Operands, steps: Spec = _NO_STEPS, step_grads: str = ""
) -> Results:
    """The projections as the table, and the gradients of weight, bias and those steps."""
    has_weight = operands.weight is not None
    spec = replaced(
        _by_statistics(operands, steps, REDUCE | RECORD),
        backward=True,
        parameter_grads=parameter_dtype(operands)
        if has_weight
        else computed_dtype(operands.x.dtype),
        step_grads=step_grads,
    )
    return Results(*run(spec, operands, chosen))


def grad_apply(chosen: Route | None, operands: Operands, steps: Spec = _NO_STEPS) -> Tensor:
    """The input's gradient, from the given projections."""
    return run(replaced(_by_statistics(operands, steps, APPLY), backward=True), operands, chosen)[0]


def _by_statistics(operands: Operands, steps: Spec, stages: int) -> Spec:
    return Spec(
        steps.family,
        steps.dims,
        groups=groups_of(operands.statistics) if steps.family == CHANNEL else None,
        rule=steps.rule,
        stages=stages,
        weight_offset=steps.weight_offset,
        activation=steps.activation,
        negative_slope=steps.negative_slope,
    )


def merge(tables: Tensor, spec: Spec, like: Tensor) -> Tensor:
    """The statistics of all ranks' tables together: in float64, or else the backend's own.

    Ranks must agree, so the route depends on nothing about the input but its dtype and device.
    """
    if spec.rule not in (CENTRED, RMS):
        return by_length(merged_moments(tables, 0.0), spec.rule, spec.eps)
    chosen = route(CHANNEL, like.new_empty(1), tables)
    if chosen is None or chosen.backend != "triton" or chosen.as_op or not tables.numel():
        return merged_moments(tables, spec.eps)
    spec = Spec(MERGE, eps=spec.eps, stages=RECORD | spec.stages & TRACK)
    return run(spec, Operands(tables), chosen)[1]


def track(spec: Spec, operands: Operands, statistics: Tensor, always_count: bool) -> None:
    """Update running statistics, again by a route that does not depend on the input."""
    running: Any = operands[5:8]
    (mean, var, batches), chosen = running, route(CHANNEL, *running, statistics)
    if chosen is None or chosen.as_op or (always_count and not statistics[COUNT, 0]):
        reference.channel.track(
            widened(statistics), mean, var, batches, spec.momentum, always_count
        )
    else:
        spec = Spec(RUNNING, stages=TRACK, momentum=spec.momentum)
        run(spec, Operands(statistics, None, None, None, None, *running), chosen)


def reduce(
    chosen: Route | None,
    x: Tensor,
    mask: Tensor | None,
    dim: int,
    weight: Tensor | None,
    gaps: bool,
) -> Tensor:
    """A softmax's statistics. A row with no finite value has a peak of −inf."""
    spec = Spec(SOFTMAX, (dim,), stages=REDUCE | RECORD, gaps=gaps)
    return run(spec, Operands(x, mask, weight=weight), chosen)[1]


def subtract(
    chosen: Route | None, x: Tensor, mask: Tensor | None, dim: int, peak: Tensor, log_mass: Tensor
) -> Tensor:
    """The log-softmax, from a peak and a mass for each row."""
    spec = Spec(SOFTMAX, (dim,), stages=APPLY, log=True)
    return run(spec, Operands(x, mask, statistics=_per_row(peak, peak, log_mass)), chosen)[0]


def distribute(
    chosen: Route | None,
    operands: Operands,
    dim: int,
    peak: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
) -> Tensor:
    """exp(x − peak) · scale − offset · weight + grad: the form of every gradient of a softmax."""
    table = _per_row(peak, scale, torch.zeros_like(peak) if offset is None else offset)
    operands = replaced(operands, statistics=table)
    return run(Spec(SOFTMAX, (dim,), stages=APPLY), operands, chosen)[0]


def _per_row(*terms: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*terms))
