"""Causal group norm: measure each frame, merge the frames so far, and normalize by that.

A frame's group is a row, so the data only meets a row norm's kernels. The CPU kernels merge the
frames themselves. Otherwise the merge is plain torch, on a table with an entry per frame.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isonorm._core.errors import ArgumentError
from isonorm._core.layouts import laid_out_like
from isonorm._core.masks import Lengths, valid_mask
from isonorm._core.offsets import Packed
from isonorm._core.spec import APPLY, FRAME_DIM, ROW, Operands, Spec, replaced
from isonorm._core.statistics import computed_dtype
from isonorm._internals.modes import is_watched
from isonorm._reference.causal import so_far
from isonorm._reference.norm import grouped
from isonorm._reference.standardize import table_of
from isonorm._reference.steps import stream_of

from . import channel
from .autograd import needs_grad
from .call import CheckedCall, execute
from .extents import checked_inputs
from .measure import measure
from .moments import Moments, check_moments, shapes_for
from .overrides import overridable
from .routing import chosen
from .steps import Options, Output, Steps, finish, with_steps

NO_STEPS = Steps(None, None, None, None, Options())


@overridable
def group_norm(
    x: Tensor,
    mask: Tensor | None,
    lengths: Lengths | None,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    past: Moments | None,
    *tail: Any,
) -> Any:
    spec, operands = checked_call(Operands(x, mask, lengths, weight, bias), groups, eps, past)
    steps = Steps(*tail) if tail else NO_STEPS
    operands, checked = checked_inputs(spec, operands, steps if tail else None, x)
    steps = checked or steps
    if not _kernels_can_merge(spec, operands, past):
        return normalized(spec, operands, steps, lambda own: so_far(own, past, operands.offsets))
    rows, frames, stream = _as_row_norm(spec, operands, steps, past)
    return _output(execute(rows, frames), stream, operands, steps)


def checked_call(operands: Operands, groups: int, eps: float, past: Moments | None) -> CheckedCall:
    call, (x, mask, *_) = channel.checked_group_norm(operands, groups, eps), operands
    if x.dim() < 3 and not isinstance(mask, Packed):
        raise ArgumentError(
            f"a causal norm takes (N, C, T, *S), or (total, C) with offsets: got {tuple(x.shape)}."
        )
    if past is not None:
        check_moments("past", past, x.device, shapes_for(x, mask, groups))
    return call


def _kernels_can_merge(spec: Spec, operands: Operands, past: Moments | None) -> bool:
    """Their backward divides by rstd, which can be 0 without eps, and gives `past` no gradient."""
    return (
        not is_watched()
        and operands.x.is_cpu
        and chosen.backend in (None, "cpu")
        and operands.offsets is None
        and spec.eps > 0
        and (past is None or not needs_grad(*past))
    )


def normalized(
    spec: Spec, operands: Operands, steps: Steps, merge: Callable[[Moments], tuple[Tensor, Tensor]]
) -> Output:
    """Run a checked call. `merge` takes each frame's moments to the mean and variance so far."""
    rows, frames, stream = _as_row_norm(spec, operands, steps, None)
    mean, var = merge(Moments(*measure(Spec(ROW, rows.dims), Operands(frames.x, frames.mask))))
    rows = replaced(rows, eps=0, stages=APPLY, frozen=True, causal=False)
    y = execute(rows, replaced(frames, statistics=table_of(mean, var, spec.eps)))
    return _output(y, stream, operands, steps)


def _as_row_norm(
    spec: Spec, operands: Operands, steps: Steps, past: Moments | None
) -> tuple[Spec, Operands, Tensor]:
    """The call as a causal row norm of (N, G, C / G, T, *S), and its stream."""
    x, groups = operands.x, spec.groups
    valid = valid_mask(spec, operands)
    stream = x if steps.residual is None else stream_of(x, steps.residual, valid)
    data = grouped(stream, groups)
    if x.dim() > 3:  # make each frame contiguous once, or every kernel would copy it
        data = data.movedim(FRAME_DIM, 1).contiguous().movedim(1, FRAME_DIM)
    weight, bias, scale, shift = operands.weight, operands.bias, steps.scale, steps.shift
    if groups != 1 or x.dim() != 3 or scale is not None or shift is not None:
        scale, shift = (grouped(t, groups) for t in _as_scale_and_shift(operands, steps, valid))
        weight = bias = None

    rows = Spec(ROW, (2, *range(FRAME_DIM + 1, x.dim() + 1)), eps=spec.eps, causal=True)
    mask, table = grouped(valid, groups), _table_of_past(past, data)
    frames = Operands(data, mask, None, weight, bias, past=table)
    if steps is not NO_STEPS or scale is not None or shift is not None:
        row_steps = Steps(None, scale, shift, grouped(steps.gate, groups), steps.options)
        rows, frames = with_steps(rows, frames, row_steps)
    return rows, frames, stream


def _output(y: Tensor, stream: Tensor, operands: Operands, steps: Steps) -> Output:
    y = laid_out_like(y.flatten(1, 2).to(operands.x.dtype), operands.x)
    if steps is NO_STEPS:
        return y
    return finish((y, None if steps.residual is None else stream), operands, steps)


def _table_of_past(past: Moments | None, frames: Tensor) -> Tensor | None:
    if past is None:
        return None
    table = torch.stack([past.count, past.mean, past.var.double()])
    table = table.view(3, -1, frames.shape[1], *[1] * (frames.dim() - 2))
    return table if past.count.dim() == 2 else table.expand(3, len(frames), *table.shape[2:])


def _as_scale_and_shift(
    operands: Operands, steps: Steps, valid: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """Fold weight and bias into scale and shift. A row norm has one weight for all its rows."""
    x, dtype = operands.x, computed_dtype(operands.x.dtype)
    weight, bias = (
        None if t is None else t.to(dtype).reshape(1, x.shape[1], *[1] * (x.dim() - 2))
        for t in (operands.weight, operands.bias)
    )
    scale, shift = steps.scale, steps.shift
    if scale is not None:
        if valid is not None:  # NaN in the scale's padding must not reach the parameters' gradients
            shared = [d for d, size in enumerate(scale.shape) if size == 1]
            scale = torch.where(valid.any(shared, keepdim=True) if shared else valid, scale, 0.0)
        weight = scale if weight is None else weight * scale
        bias = None if bias is None else bias * scale
    if shift is not None:
        bias = shift if bias is None else bias + shift
    return weight, bias
