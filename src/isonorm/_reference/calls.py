"""Any call that the kernels take, computed by the reference. Forward is differentiable."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from isonorm._core.masks import channel_mask
from isonorm._core.spec import APPLY, CHANNEL, REDUCE, SOFTMAX, TRACK, Operands, Results, Spec

from . import channel, row, softmax, steps
from .common import finished, working_dtype


def compute(spec: Spec, operands: Operands) -> Results:
    if spec.family == SOFTMAX:
        return _softmax(spec, operands)
    mask = channel_mask(operands.x, operands.mask, operands.lengths)
    if spec.backward:
        assert spec.family == CHANNEL, "autograd differentiates a row norm's forward instead"
        return _channel_backward(spec, operands, mask)
    norm = _channel_forward if spec.family == CHANNEL else _row_forward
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


def _channel_forward(spec: Spec, operands: Any, x: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
    weight, bias, statistics = operands.weight, operands.bias, operands.statistics
    if not spec.stages & REDUCE:
        if statistics is None:
            statistics = channel.frozen(x, operands.running_mean, operands.running_var, spec.eps)
        return channel.apply(x, mask, statistics, weight, bias), statistics
    y, statistics = channel.normalize(x, mask, weight, bias, spec.groups, spec.eps)
    if spec.stages & TRACK:
        track(spec, operands, statistics)
    return y, statistics


def _channel_backward(spec: Spec, operands: Any, mask: Any) -> Results:
    x, grad, statistics, weight = operands.x, operands.grad, operands.statistics, operands.weight
    projections, dw, db = operands.projections, None, None
    step_grads: dict[str, Tensor] = {}
    if has_output_steps(spec, operands):
        u = channel.apply(x.to(working_dtype(x)), mask, statistics, weight, operands.bias)
        grad, step_grads = steps.gradients(spec, operands, u, mask)
    inputs = grad, x, mask, statistics, weight
    if projections is None:
        projections, dw, db = channel.grad_sums(*inputs)
    dx = channel.grad_apply(*inputs, projections) if spec.stages & APPLY else None
    return Results(dx, projections, dw, db, **step_grads)


def _softmax(spec: Spec, operands: Any) -> Results:
    x, mask, weight, (dim,) = operands.x, operands.mask, operands.weight, spec.dims
    if spec.backward:
        return Results(softmax.gradient(operands.grad, x, mask, dim, spec.log))
    if not spec.stages & APPLY:
        return Results(None, softmax.reduce(x, mask, dim, weight, spec.gaps))
    if spec.stages & REDUCE:
        return Results(softmax.normalize(x, mask, dim, spec.log))
    peak, scale, offset = operands.statistics
    if spec.log:
        return Results(softmax.subtract(x, mask, dim, peak, offset))
    return Results(softmax.distribute(x, mask, dim, peak, scale, offset, weight, operands.grad))
