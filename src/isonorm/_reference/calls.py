"""Any call that the kernels take, computed by the reference. Forward is differentiable."""

from typing import Any

from isonorm._core.masks import channel_mask
from isonorm._core.spec import APPLY, CHANNEL, REDUCE, ROW, TRACK, Operands, Results, Spec

from . import channel, row, softmax


def compute(spec: Spec, operands: Operands) -> Results:
    if spec.family == CHANNEL:
        return (_channel_backward if spec.backward else _channel_forward)(spec, operands)
    x, mask, _, weight, bias = operands[:5]
    if spec.family != ROW:
        return _softmax(spec, operands)
    assert not spec.backward, "autograd differentiates forward instead"
    return Results(row.normalize(x, mask, weight, bias, spec.dims, spec.rule, spec.eps))


def track(spec: Spec, operands: Any, statistics: Any) -> None:
    is_unpadded = operands.mask is None and operands.lengths is None
    mean, var, batches = operands[5:8]
    channel.track(statistics, mean, var, batches, spec.momentum, always_count=is_unpadded)


def _channel_forward(spec: Spec, operands: Any) -> Results:
    x, weight, bias, statistics = operands.x, operands.weight, operands.bias, operands.statistics
    mask = channel_mask(x, operands.mask, operands.lengths)
    if not spec.stages & REDUCE:
        if statistics is None:
            statistics = channel.frozen(x, operands.running_mean, operands.running_var, spec.eps)
        return Results(channel.apply(x, mask, statistics, weight, bias), statistics)
    y, statistics = channel.normalize(x, mask, weight, bias, spec.groups, spec.eps)
    if spec.stages & TRACK:
        track(spec, operands, statistics)
    return Results(y, statistics)


def _channel_backward(spec: Spec, operands: Any) -> Results:
    mask = channel_mask(operands.x, operands.mask, operands.lengths)
    inputs = operands.grad, operands.x, mask, operands.statistics, operands.weight
    projections, dw, db = operands.projections, None, None
    if projections is None:
        projections, dw, db = channel.grad_sums(*inputs)
    dx = channel.grad_apply(*inputs, projections) if spec.stages & APPLY else None
    return Results(dx, projections, dw, db)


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
