"""Each family in plain torch: the specification in float64, and the fallback in float32.

`compute` runs any call that the kernels take. Its forward is differentiable.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from isonorm._core.devices import wide_dtype
from isonorm._core.masks import valid_mask
from isonorm._core.offsets import Segments
from isonorm._core.spec import (
    APPLY,
    RECORD,
    REDUCE,
    RUNNING,
    SOFTMAX,
    TRACK,
    Operands,
    Results,
    Spec,
    parameter_shape,
)
from isonorm._core.statistics import widened

from . import causal, channel, softmax, steps
from .common import as_fallback as as_fallback
from .common import finished, working_dtype
from .norm import StagedNorm as StagedNorm
from .standardize import table_of


def compute(spec: Spec, operands: Operands) -> Results:
    if spec.family == RUNNING:
        track(spec, operands, operands.x)
        return Results()
    mask = valid_mask(spec, operands)
    if spec.family == SOFTMAX:
        return _softmax(spec, operands, mask)
    if spec.backward:
        return _backward(spec, operands, mask)
    if not spec.stages & APPLY:
        return Results(table=_statistics(spec, operands, mask))
    return around(lambda x: _forward(spec, operands, x, mask), spec, operands, mask)


def around(
    norm: Callable[[Tensor], tuple[Tensor, Tensor | None]],
    spec: Spec,
    operands: Operands,
    mask: Tensor | None,
) -> Results:
    """Run `norm` with the fused steps. It returns an output of its input's dtype, and a table."""
    x, residual = operands.x, operands.residual
    if residual is None and not has_output_steps(spec, operands):
        return Results(*norm(x))
    stream = x if residual is None else steps.stream_of(x, residual, mask)
    u, table = norm(stream.to(working_dtype(x)))
    y = finished(steps.output(spec, operands, u, mask), x, mask)
    return Results(y, table, stream=None if residual is None else stream)


def measure(spec: Spec, operands: Operands) -> tuple[Tensor, ...]:
    return StagedNorm(spec, operands.x, valid_mask(spec, operands), operands.offsets).measure()


def track(spec: Spec, operands: Operands, statistics: Tensor) -> None:
    is_unpadded = operands.mask is None and operands.lengths is None and spec.family != RUNNING
    statistics = widened(statistics, wide_dtype(statistics.device))
    mean, var, batches = operands.running_mean, operands.running_var, operands.batches
    channel.track(statistics, mean, var, batches, spec.momentum, always_count=is_unpadded)


def has_output_steps(spec: Spec, operands: Operands) -> bool:
    has_tensors = not (operands.scale is None and operands.shift is None and operands.gate is None)
    return has_tensors or spec.activation is not None


def _statistics(spec: Spec, operands: Operands, mask: Tensor | None) -> Tensor:
    """REDUCE alone. Its table goes to other ranks, so it is float64 if the device has that."""
    norm = StagedNorm(spec, operands.x, mask, operands.offsets)
    table = norm.table(norm.standardize(spec.eps))
    return widened(table) if wide_dtype(table.device) == torch.float64 else table


def _forward(
    spec: Spec, operands: Operands, x: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    weight, bias, table = operands.weight, operands.bias, operands.statistics
    norm = StagedNorm(spec, x, mask, operands.offsets)
    if spec.causal:
        past = None if operands.past is None else operands.past.flatten(2)
        table = table_of(*causal.so_far(norm.measure(), past, None), spec.eps)
    elif spec.stages & REDUCE:
        found = norm.standardize(spec.eps)
        if spec.stages & (RECORD | TRACK):
            table = norm.table(found)
        if spec.stages & TRACK and operands.running_mean is not None:
            track(spec, operands, table)
        return norm.normalize(found, weight, bias), table
    elif table is None:
        table = channel.running_table(x, operands, spec.eps)
    return norm.apply(table, weight, bias), table


def _backward(spec: Spec, operands: Operands, mask: Tensor | None) -> Results:
    assert operands.grad is not None
    x, grad = operands.x.to(working_dtype(operands.x)), operands.grad
    norm = StagedNorm(spec, x, mask, operands.offsets)
    step_grads: dict[str, Tensor] = {}
    if has_output_steps(spec, operands):
        u = norm.apply(operands.statistics, operands.weight, operands.bias)
        grad, step_grads = steps.gradients(spec, operands, grad, u, mask)
    dx, table, *sums = norm.backward(operands, grad)[:4]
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


def _softmax(spec: Spec, operands: Operands, mask: Tensor | None) -> Results:
    x, offsets, (dim,) = operands.x, operands.offsets, spec.dims
    span = spec.dims if offsets is None else Segments(offsets, x.shape[dim], dim)
    if spec.backward:
        assert operands.grad is not None
        return Results(softmax.gradient(operands.grad, x, mask, span, spec.log))
    if not spec.stages & APPLY:
        return Results(table=softmax.reduce(x, mask, dim, operands.weight, spec.gaps))
    if spec.stages & REDUCE:
        return Results(softmax.normalize(x, mask, span, spec.log))
    return Results(softmax.apply(operands, mask, dim, spec.log))
