"""Any call that the kernels take, computed by the reference. Forward is differentiable."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isonorm._core.devices import wide_dtype
from isonorm._core.masks import valid_mask
from isonorm._core.offsets import Segments
from isonorm._core.spec import (
    APPLY,
    RECORD,
    REDUCE,
    ROW,
    RUNNING,
    SOFTMAX,
    TRACK,
    Operands,
    Results,
    Spec,
    parameter_shape,
)
from isonorm._core.statistics import widened

from . import causal, channel, row, softmax, steps
from .common import finished, inverse_root, working_dtype


def compute(spec: Spec, operands: Operands) -> Results:
    if spec.family == RUNNING:
        track(spec, operands, operands.x)
        return Results()
    mask = valid_mask(spec, operands)
    if spec.family == SOFTMAX:
        return _softmax(spec, operands, mask)
    if spec.backward:
        return _backward(spec, operands, mask)
    return around(lambda x: _forward(spec, operands, x, mask), spec, operands, mask)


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


def measure(spec: Spec, operands: Operands) -> tuple[Tensor, ...]:
    return staged(spec, operands.x, valid_mask(spec, operands), operands.offsets).measure()


def track(spec: Spec, operands: Any, statistics: Any) -> None:
    is_unpadded = operands.mask is None and operands.lengths is None and spec.family != RUNNING
    statistics = widened(statistics, wide_dtype(statistics.device))
    mean, var, batches = operands[5:8]
    channel.track(statistics, mean, var, batches, spec.momentum, always_count=is_unpadded)


def has_output_steps(spec: Spec, t: Operands) -> bool:
    return not (spec.activation is None and t.scale is None and t.shift is None and t.gate is None)


def _forward(spec: Spec, operands: Any, x: Tensor, mask: Any) -> tuple[Any, Any]:
    weight, bias = operands.weight, operands.bias
    statistics: Any = operands.statistics
    norm = staged(spec, x, mask, operands.offsets)
    if spec.causal:
        past = None if operands.past is None else operands.past.flatten(2)
        mean, var = causal.so_far(norm.measure(), past, None)
        blank = torch.zeros_like(mean)
        statistics = torch.stack([blank, mean, blank, inverse_root(var + spec.eps)])
    elif spec.stages & REDUCE:
        found = norm.standardize(spec.eps)
        statistics = norm.table(found) if spec.stages & (RECORD | TRACK) else None
        if not spec.stages & APPLY:  # for other ranks, and so in float64 if the device has it
            has_float64 = wide_dtype(x.device) == torch.float64
            return None, widened(statistics) if has_float64 else statistics
        if spec.stages & TRACK and operands.running_mean is not None:
            track(spec, operands, statistics)
        return norm.normalize(found, weight, bias), statistics
    elif statistics is None:
        statistics = channel.frozen(x, operands.running_mean, operands.running_var, spec.eps)
    return norm.apply(statistics, weight, bias), statistics


def _backward(spec: Spec, operands: Any, mask: Any) -> Results:
    x, grad = operands.x.to(working_dtype(operands.x)), operands.grad
    norm = staged(spec, x, mask, operands.offsets)
    step_grads: dict[str, Tensor] = {}
    if has_output_steps(spec, operands):
        u = norm.apply(operands.statistics, operands.weight, operands.bias)
        grad, step_grads = steps.gradients(spec, operands, u, mask)
    dx, table, *sums = norm.backward(spec, operands, grad)[:4]
    shape, dtype = parameter_shape(spec, x.shape), spec.parameter_grads
    weight_grad, bias_grad = (
        None if t is None else t.reshape(shape).to(dtype, copy=True) for t in sums
    )
    stream = None
    if dx is not None:
        dx = dx if operands.stream_grad is None else dx + operands.stream_grad
        if operands.grad.dtype != operands.x.dtype:
            stream = finished(dx, operands.x, mask)
        dx = finished(dx, operands.x, mask, dtype=operands.grad.dtype)
    return Results(dx, table, weight_grad, bias_grad, stream, **step_grads)


def _softmax(spec: Spec, operands: Any, mask: Any) -> Results:
    x, offsets, weight, (dim,) = operands.x, operands.offsets, operands.weight, spec.dims
    span = spec.dims if offsets is None else Segments(offsets, x.shape[dim], dim)
    if spec.backward:
        return Results(softmax.gradient(operands.grad, x, mask, span, spec.log))
    if not spec.stages & APPLY:
        return Results(None, softmax.reduce(x, mask, dim, weight, spec.gaps))
    if spec.stages & REDUCE:
        return Results(softmax.normalize(x, mask, span, spec.log))
    peak, scale, offset = operands.statistics.to(working_dtype(x))
    if spec.log:
        return Results(softmax.subtract(x, mask, peak, offset))
    return Results(softmax.distribute(x, mask, dim, peak, scale, offset, weight, operands.grad))
