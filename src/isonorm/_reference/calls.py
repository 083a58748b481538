"""Any call that the kernels take, computed by the reference. Forward is differentiable."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isonorm._core.masks import valid_mask
from isonorm._core.offsets import Segments
from isonorm._core.spec import APPLY, REDUCE, ROW, SOFTMAX, TRACK, Operands, Results, Spec

from . import causal, channel, row, softmax, steps
from .common import finished, working_dtype


def compute(spec: Spec, operands: Operands) -> Results:
    mask = valid_mask(spec, operands)
    if spec.family == SOFTMAX:
        return _softmax(spec, operands, mask)
    if spec.backward:
        return _backward(spec, operands, mask)
    is_whole_row = spec.family == ROW and spec.stages & REDUCE and spec.stages & APPLY
    norm = _causal_forward if spec.causal else _row_forward if is_whole_row else _forward
    return around(lambda x: norm(spec, operands, x, mask), spec, operands, mask)


def around(
    norm: Callable[[Tensor], tuple[Tensor, Any]], spec: Spec, operands: Operands, mask: Any
) -> Results:
    """The steps around `norm`, which gives an output of its input's dtype, and a table."""
    x, residual = operands.x, operands.residual
    if residual is None and not has_output_steps(spec, operands):
        return Results(*norm(x))
    stream = x if residual is None else steps.stream_of(x, residual, mask)
    u, table = norm(stream.to(working_dtype(x)))
    y = finished(steps.output(spec, operands, u, mask), x, mask)
    return Results(y, table, stream=None if residual is None else stream)


def staged(spec: Spec, x: Tensor, mask: Any, offsets: Any) -> channel.Channels:
    """The input of a channel or a row norm, with a method for each stage."""
    if spec.family == ROW:
        return row.Rows(x, mask, spec)
    return channel.Channels(x, mask, spec.groups, offsets)


def measure(spec: Spec, operands: Operands) -> tuple[Tensor, Tensor, Tensor]:
    """Counts, and differentiable means and variances."""
    found = staged(spec, operands.x, valid_mask(spec, operands), operands.offsets).standardize(0.0)
    return found.size, found.mean, found.var


def track(spec: Spec, operands: Any, statistics: Any) -> None:
    is_unpadded = operands.mask is None and operands.lengths is None
    mean, var, batches = operands[5:8]
    channel.track(statistics, mean, var, batches, spec.momentum, always_count=is_unpadded)


def has_output_steps(spec: Spec, t: Operands) -> bool:
    return not (spec.activation is None and t.scale is None and t.shift is None and t.gate is None)


def _row_forward(spec: Spec, operands: Any, x: Tensor, mask: Any) -> tuple[Tensor, None]:
    weight = operands.weight
    if weight is not None and spec.weight_offset != 0:
        weight = weight.to(working_dtype(x)) + spec.weight_offset
    return row.normalize(x, mask, weight, operands.bias, spec.dims, spec.rule, spec.eps), None


def _causal_forward(spec: Spec, operands: Operands, x: Tensor, mask: Any) -> tuple[Tensor, None]:
    rows, past = staged(spec, x, mask, None), operands.past
    own = rows.standardize(0.0)
    past = None if past is None else past.flatten(2)
    mean, var = causal.so_far((own.size, own.mean, own.var), past, None)
    statistics = torch.stack([own.size, mean, var, causal.inverse_deviation(var, spec.eps)])
    return rows.apply(statistics, operands.weight, operands.bias), None


def _forward(spec: Spec, operands: Any, x: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
    weight, bias, statistics = operands.weight, operands.bias, operands.statistics
    channels = staged(spec, x, mask, operands.offsets)
    if not spec.stages & REDUCE:
        if statistics is None:
            statistics = channel.frozen(x, operands.running_mean, operands.running_var, spec.eps)
        return channels.apply(statistics, weight, bias), statistics
    y, statistics = channels.normalize(weight, bias, spec.eps)
    if spec.stages & TRACK:
        track(spec, operands, statistics)
    return y, statistics


def _backward(spec: Spec, operands: Any, mask: Any) -> Results:
    x, grad, statistics, weight = operands.x, operands.grad, operands.statistics, operands.weight
    projections, dw, db = operands.projections, None, None
    step_grads: dict[str, Tensor] = {}
    if has_output_steps(spec, operands):
        wide = staged(spec, x.to(working_dtype(x)), mask, operands.offsets)
        u = wide.apply(statistics, weight, operands.bias)
        grad, step_grads = steps.gradients(spec, operands, u, mask)
    channels, inputs = staged(spec, x, mask, operands.offsets), (grad, statistics, weight)
    if projections is None:
        projections, dw, db = channels.grad_sums(*inputs)
    dx = channels.grad_apply(*inputs, projections) if spec.stages & APPLY else None
    return Results(dx, projections, dw, db, **step_grads)


def _softmax(spec: Spec, operands: Any, mask: Any) -> Results:
    x, offsets, weight, (dim,) = operands.x, operands.offsets, operands.weight, spec.dims
    span = spec.dims if offsets is None else Segments(offsets, x.shape[dim], dim)
    if spec.backward:
        return Results(softmax.gradient(operands.grad, x, mask, span, spec.log))
    if not spec.stages & APPLY:
        return Results(None, softmax.reduce(x, mask, dim, weight, spec.gaps))
    if spec.stages & REDUCE:
        return Results(softmax.normalize(x, mask, span, spec.log))
    peak, scale, offset = operands.statistics
    if spec.log:
        return Results(softmax.subtract(x, mask, peak, offset))
    return Results(softmax.distribute(x, mask, dim, peak, scale, offset, weight, operands.grad))
