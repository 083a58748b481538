"""Causal group norm: measure each frame, merge the frames so far, and normalize by that.

A frame's group is a row, so the data only meets a row norm's kernels. The merge is plain torch on
a table with an entry per frame, which is small unless a group has few channels.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isonorm._core.errors import ArgumentError
from isonorm._core.layouts import laid_out_like
from isonorm._core.masks import valid_mask
from isonorm._core.offsets import Packed, Segments
from isonorm._core.spec import APPLY, ROW, Operands, Spec, replaced
from isonorm._core.statistics import computed_dtype, wide
from isonorm._core.torch_internals import is_dtensor, is_jagged
from isonorm._reference.channel import grouped
from isonorm._reference.steps import stream_of

from . import channel, jagged
from .call import execute
from .extents import checked_extent
from .measure import measure
from .moments import Moments, check_moments, shapes_for, table_of
from .routing import DTensors, overridable
from .scan import cumsum_within
from .steps import Options, Steps, finish, with_steps


@overridable
def group_norm(
    x: Tensor,
    mask: Any,
    lengths: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    past: Moments | None,
    *tail: Any,
) -> Any:
    if is_jagged(x):
        own = weight, bias, groups, eps, past
        return jagged.channel_norm(group_norm, x, mask, lengths, *own, *tail)
    spec, operands = channel.checked_group_norm(
        Operands(x, mask, lengths, weight, bias), groups, eps
    )
    if x.dim() < 3 and not isinstance(mask, Packed):
        raise ArgumentError(
            f"a causal norm takes (N, C, T, *S), or (total, C) with offsets: got {tuple(x.shape)}."
        )
    steps: Any = Steps(*tail) if tail else Steps(None, None, None, None, Options())
    if past is not None:
        check_moments("past", past, x.device, shapes_for(x, mask, groups))
    if is_dtensor(x):
        return DTensors.causal_norm(spec, operands, steps, x, past)
    operands, steps = checked_extent(spec, operands, steps, x)
    return normalized(spec, operands, steps, lambda own: so_far(own, past, operands.offsets))


def normalized(
    spec: Spec, operands: Operands, steps: Steps, merge: Callable[[Moments], tuple[Tensor, Tensor]]
) -> Any:
    """A checked call. `merge` takes each frame's moments to the mean and variance so far."""
    x, groups = operands.x, spec.groups
    valid = valid_mask(spec, operands)
    stream = operands.x if steps.residual is None else stream_of(operands.x, steps.residual, valid)

    rows = Spec(ROW, (2, *range(4, x.dim() + 1)))
    frames = Operands(_in_rows(grouped(stream, groups)), grouped(valid, groups))
    mean, var = merge(Moments(*measure(rows, frames)))
    scale, shift = _with_parameters(operands, steps, valid)
    scale, shift, gate = (grouped(t, groups) for t in (scale, shift, steps.gate))
    rows, frames = with_steps(
        replaced(rows, stages=APPLY, frozen=True),
        replaced(frames, statistics=table_of(mean, var, spec.eps)),
        Steps(None, scale, shift, gate, steps.options),
    )
    y = laid_out_like(execute(rows, frames).flatten(1, 2).to(operands.x.dtype), x)
    return finish((y, None if steps.residual is None else stream), operands, steps)


def _in_rows(x: Tensor) -> Tensor:
    """A frame with dimensions of its own is brought together once, and not by each kernel."""
    return x if x.dim() <= 4 else x.movedim(3, 1).contiguous().movedim(1, 3)


def _with_parameters(operands: Operands, steps: Steps, valid: Tensor | None) -> tuple[Any, Any]:
    """A scale and a shift that hold weight and bias too, since those differ from row to row."""
    x, dtype = operands.x, computed_dtype(operands.x.dtype)
    weight, bias = (
        None if t is None else t.to(dtype).reshape(1, x.shape[1], *[1] * (x.dim() - 2))
        for t in (operands.weight, operands.bias)
    )
    scale, shift = steps.scale, steps.shift
    if scale is not None:
        if valid is not None:  # what only padding uses must not reach the parameters' gradients
            shared = [d for d, size in enumerate(scale.shape) if size == 1]
            scale = torch.where(valid.any(shared, keepdim=True) if shared else valid, scale, 0.0)
        weight, bias = (
            scale if weight is None else weight * scale,
            None if bias is None else bias * scale,
        )
    return weight, bias if shift is None else shift if bias is None else bias + shift


def so_far(frames: Moments, past: Moments | None, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    """The mean and variance up to each frame, by Welford's update, in which nothing cancels.

    A frame of n values, after `before` others, adds n · var + step² · n · before / (n + before) to
    the sum of squares, where `step` is the distance from the mean before it to its own.
    """
    counts, means, variances = frames.count, wide(frames.mean), wide(frames.var)
    if past is None:
        past = Moments(*(t.new_zeros(t.shape[1]) for t in frames))
    running: Callable[[Tensor], Tensor]
    if offsets is None:
        past = Moments(*(t.view(*t.shape, *[1] * (counts.dim() - 2)) for t in past))

        def running(values: Tensor) -> Tensor:
            return values.cumsum(3)
    else:
        segments = Segments(offsets, counts.shape[0])
        shape = segments.samples, counts.shape[1]
        past = Moments(*(segments.spread(t.expand(shape))[..., None] for t in past))

        def running(values: Tensor) -> Tensor:
            return cumsum_within(values, segments.index)

    seen = running(counts) + past.count
    before, share = seen - counts, 1 / seen.clamp_min(1).to(means.dtype)
    # Sums are taken from the first mean that there is, so that a constant stays exact.
    anchor = running(torch.where(before == 0, means.detach(), 0.0)) + past.mean.detach()
    distances, start = means - anchor, past.count * (past.mean - anchor)
    sums = running(counts * distances) + start
    step = distances - (sums - counts * distances) / before.clamp_min(1)
    squares = running(counts * variances + counts * share * before * step * step)
    return anchor + sums * share, (squares + past.count * past.var) * share
