"""The channel and row norms. `t` has the operands and results, by name."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isonorm._core import statistics
from isonorm._core.devices import wide_dtype
from isonorm._core.spec import APPLY, CHANNEL, REDUCE, Spec
from isonorm._core.statistics import CENTRED, L2_CLAMP, RMS, floor_of
from isonorm._reference import channel as reference
from isonorm._reference import has_output_steps, steps

from .buffers import clear_padding, finish, new_room, room_for, valid


class _Axes:
    """A tensor with its groups as a dimension, and what is summed over in that view."""

    def __init__(self, spec: Spec, x: Tensor, weight: Tensor | None) -> None:
        self.groups, rank = spec.groups, x.dim() + (spec.groups is not None)
        self.shape = self.view(x).shape
        if spec.family != CHANNEL:
            self.dims, self.own = spec.dims, spec.dims
        elif spec.groups is None:
            self.dims, self.own = (0, *range(2, rank)), (1,)
        else:
            self.dims, self.own = tuple(range(2, rank)), (1, 2)  # `own` are the parameters'
        if weight is not None and weight.numel() > math.prod(self.shape[d] for d in self.own):
            sizes = self.view(weight).shape  # each sample has its own
            self.own = tuple(d for d in range(rank) if d in self.own or sizes[d] > 1)
        self.shared = [d for d in self.dims if d not in self.own]
        self.table_shape = [1 if d in self.dims else size for d, size in enumerate(self.shape)]

    def view(self, tensor: Any) -> Any:
        if self.groups is None or tensor is None:
            return tensor
        return tensor.unflatten(1, (self.groups, -1) if tensor.shape[1] > 1 else (1, 1))

    def parameter(self, tensor: Tensor) -> Tensor:
        return tensor.view(
            [size if d in self.own else 1 for d, size in enumerate(self.shape)]
        ).float()

    def rows(self, table: Tensor) -> tuple[Tensor, ...]:
        return table.view(-1, *self.table_shape).unbind()

    def reduced(self, function: Any, values: Tensor, *stages: Any) -> Tensor:
        """Over a statistic, or else over some sets of dimensions. In stages it is quicker."""
        for dims in stages or (self.shared, [d for d in self.dims if d in self.own]):
            values = function(values, dims, keepdim=True) if dims else values
        return values


class _Terms(NamedTuple):
    """x̂ = (x · rescale − centre) · slope + intercept, as in the kernels."""

    rescale: Tensor
    centre: Tensor
    slope: Tensor
    intercept: Tensor


def _rescale_for(size: Tensor) -> Tensor:
    """The power of two that takes a float32 into [1, 2), or as near as a normal number can."""
    exponent = size.clamp(2.0**-126, 2.0**126).view(torch.int32) & 0x7F800000
    return exponent.view(torch.float32).reciprocal()


def _inverse(divisor: Tensor) -> Tensor:
    return torch.where(divisor == 0, 0.0, divisor.reciprocal())


def _deviations(
    axes: _Axes, x: Tensor, rescale: Tensor, centre: Tensor | None, room: Tensor
) -> Tensor:
    deviations = torch.mul(axes.view(x), rescale, out=axes.view(room))
    return deviations if centre is None else deviations.sub_(centre)


def _measure(spec: Spec, t: Any, axes: _Axes, room: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
    """The rows of a float32 table. `room` is left with deviations, for this slope and intercept."""
    x, mask = valid(t.x, t.mask), axes.view(t.mask)
    floor = floor_of(spec.eps, spec.rule)
    high, low = (axes.reduced(extreme, axes.view(x)) for extreme in (torch.amax, torch.amin))
    largest = torch.maximum(high, -low).float()
    rescale = _rescale_for(largest.clamp_min(abs(floor)))
    count = torch.full_like(rescale, math.prod(axes.shape[d] for d in axes.dims))
    if mask is not None:
        sizes = [axes.shape[d] if d in axes.dims else size for d, size in enumerate(mask.shape)]
        count.copy_(mask.expand(sizes).sum(axes.dims, keepdim=True))
    share, deviations = count.clamp_min(1).reciprocal(), _deviations(axes, x, rescale, None, room)
    shift = sum1 = torch.zeros_like(count)
    if spec.rule == CENTRED:
        shift = axes.reduced(torch.sum, deviations) * share
        shift = shift.clamp(low * rescale, high * rescale)  # that of a constant is exact
        sum1 = axes.reduced(torch.sum, clear_padding(deviations.sub_(shift), mask))
    sum2 = axes.reduced(torch.sum, torch.square(deviations, out=axes.view(new_room(room))))

    step = (shift + sum1 * share) - shift  # to the float32 nearest the mean
    excess = sum1 - count * step
    squares = (sum2 - step * (sum1 + excess) - excess * excess * share).clamp_min(0)
    # With no spread only eps is left, and the rescale of a large constant would flush it to 0.
    is_flat = (squares == 0) & (largest * rescale > 2.0**-35)  # below that, squares underflow
    own = torch.where(is_flat, 2.0 ** -max(min(math.frexp(floor)[1], 126), -126), rescale)
    least = own * floor
    if spec.rule <= RMS:
        slope = _inverse((squares * share + least * least.abs()).sqrt())
    else:
        norm = squares.sqrt()
        slope = _inverse(norm.maximum(least) if spec.rule == L2_CLAMP else norm + least)
        count = (norm >= least).float() if spec.rule == L2_CLAMP else norm * slope
    mean, remainder, std = (
        row / rescale for row in (shift + step, excess * share, (squares * share).sqrt())
    )
    rows = [count, mean, remainder, slope * own, std]
    slope = slope.masked_fill(is_flat, 0.0) if spec.rule == CENTRED else slope
    return rows, slope, -sum1 * share * slope


def _terms_of(mean: Tensor, remainder: Tensor, rstd: Tensor) -> _Terms:
    rescale = _rescale_for(torch.maximum(rstd.reciprocal(), mean.abs() * 2.0**-100))
    slope = (rstd / rescale).clamp_max(2.0**127)
    return _Terms(rescale, mean * rescale, slope, -(remainder * rescale) * slope)


def forward(spec: Spec, t: Any) -> None:
    axes, room = _Axes(spec, t.x, t.weight), room_for(t)
    if t.residual is not None:
        stream = torch.empty_like(t.residual) if t.stream is None else t.stream
        t.x = clear_padding(torch.add(t.x, t.residual, out=stream), t.mask)
    if spec.stages & REDUCE:
        rows, slope, intercept = _measure(spec, t, axes, room)
    else:
        if t.statistics is None:
            mean, var = axes.parameter(t.running_mean), axes.parameter(t.running_var)
            rows = [torch.zeros_like(mean), mean, torch.zeros_like(mean), (var + spec.eps).rsqrt()]
        else:
            rows = list(axes.rows(t.statistics))
        rescale, centre, slope, intercept = _terms_of(*rows[1:4])
        _deviations(axes, t.x, rescale, centre, room)
    tracks = t.running_mean is not None and not spec.frozen
    if t.table is not None or tracks:
        table = torch.stack(rows)
        if t.table is not None:
            _store(t.table, table)
        if tracks:
            _track(spec, t, table.view(5, -1, t.x.shape[1]))
    if not spec.stages & APPLY:
        return
    _affine(spec, t, axes, axes.view(room), slope, intercept)
    finish(t, steps.output(spec, t, room, None))


def _affine(spec: Spec, t: Any, axes: _Axes, y: Tensor, slope: Tensor, intercept: Tensor) -> None:
    """From deviations to x̂ · weight + bias, in place."""
    weight: Any
    bias: Any
    weight, bias = (None if p is None else axes.parameter(p) for p in (t.weight, t.bias))
    if spec.family == CHANNEL:  # the parameters fold into the terms
        slope, intercept = (
            (slope, intercept) if weight is None else (slope * weight, intercept * weight)
        )
        y.mul_(slope).add_(intercept if bias is None else intercept + bias)
    else:
        y = y.mul_(slope).add_(intercept) if spec.rule == CENTRED else y.mul_(slope)
        if weight is not None and bias is not None:
            torch.addcmul(bias, y, weight, out=y)
        elif weight is not None or bias is not None:
            y.add_(bias) if weight is None else y.mul_(weight)


def _store(table: Tensor, narrow: Tensor) -> None:
    rows = statistics.widened(narrow) if table.dtype == torch.float64 else narrow[: len(table)]
    table.copy_(rows.view(table.shape))


def backward(spec: Spec, t: Any) -> None:
    """dx = rstd · (g·w − mean(g·w) − x̂ · mean(g·w·x̂))."""
    axes, room = _Axes(spec, t.x, t.weight), room_for(t)
    count, mean, remainder, rstd, *_ = axes.rows(t.statistics)
    terms = rescale, centre, slope, intercept = _terms_of(mean, remainder, rstd)
    g = axes.view(_upstream(spec, t, axes, terms))
    weight = None if t.weight is None else axes.parameter(t.weight)
    if spec.frozen and not spec.stages & REDUCE:
        torch.mul(g, rstd if weight is None else rstd * weight, out=axes.view(room))
        return _finish_gradient(t, room)
    deviations = _deviations(axes, t.x, rescale, centre if spec.rule == CENTRED else None, room)
    if spec.stages & REDUCE:
        products = torch.mul(
            clear_padding(deviations, axes.view(t.mask)), g, out=axes.view(new_room(room))
        )
        # A channel's sums are small. A row norm's are the tensors themselves.
        sums, dots = (axes.reduced(torch.sum, values, axes.shared) for values in (g, products))
        dots = (
            dots.mul_(slope).addcmul_(sums, intercept) if spec.rule == CENTRED else dots.mul_(slope)
        )
        if t.weight_grad is not None:
            others = [d for d in range(g.dim()) if d not in axes.own]
            t.weight_grad.copy_(axes.reduced(torch.sum, dots, others).reshape(t.weight_grad.shape))
            if spec.rule == CENTRED or t.bias is not None:
                t.bias_grad.copy_(axes.reduced(torch.sum, sums, others).reshape(t.bias_grad.shape))
        own_mask = None if axes.shared else axes.view(t.mask)  # a padded column's weight may be NaN
        if weight is not None:
            clear_padding(dots.mul_(weight), own_mask)
        along_output = axes.reduced(torch.sum, dots) * _inverse(count)
        if weight is not None:
            sums = clear_padding(torch.mul(sums, weight, out=dots), own_mask)
            g, weight = (g, weight) if axes.shared else (sums, None)
        along_ones = (
            axes.reduced(torch.sum, sums) * _inverse(count) if spec.rule == CENTRED else count * 0
        )
        if t.table is not None:
            t.table.copy_(torch.stack([along_ones, along_output]).view(t.table.shape))
    else:
        along_ones, along_output = axes.rows(t.projections)
    if not spec.stages & APPLY:
        return
    if spec.frozen:
        deviations.zero_()
    else:
        deviations.mul_(-along_output * slope).sub_(along_ones + along_output * intercept)
    (deviations.add_(g) if weight is None else deviations.addcmul_(g, weight)).mul_(rstd)
    _finish_gradient(t, room)


def _upstream(spec: Spec, t: Any, axes: _Axes, terms: _Terms) -> Tensor:
    """The gradient of x̂ · weight + bias. Those of the fused steps' operands are written."""
    if not has_output_steps(spec, t):
        return valid(t.grad, t.mask).float()
    u, centre = new_room(t.x), terms.centre if spec.rule == CENTRED else None
    _affine(spec, t, axes, _deviations(axes, t.x, terms.rescale, centre, u), *terms[2:])
    g, grads = steps.gradients(spec, t, u, t.mask)
    for name, grad in grads.items():
        getattr(t, name).copy_(grad)
    return g


def _finish_gradient(t: Any, room: Tensor) -> None:
    finish(t, room if t.stream_grad is None else room.add_(t.stream_grad))
    if t.stream is not None:
        t.stream.copy_(room)


def _track(spec: Spec, t: Any, table: Tensor) -> None:
    table = statistics.widened(table, wide_dtype(table.device))
    reference.track(table, t.running_mean, t.running_var, t.batches, spec.momentum, False)


def track_table(spec: Spec, t: Any) -> None:
    _track(spec, t, t.x)
