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
from isonorm._core.masks import valid_mask
from isonorm._core.offsets import Packed
from isonorm._core.spec import APPLY, FRAME_DIM, ROW, Operands, Spec
from isonorm._core.statistics import computed_dtype
from isonorm._internals.modes import is_watched
from isonorm._reference.causal import so_far
from isonorm._reference.channel import grouped
from isonorm._reference.steps import stream_of

from . import channel
from .autograd import needs_grad
from .call import Call, execute
from .extents import checked_extent
from .measure import measure
from .moments import Moments, check_moments, shapes_for, table_of
from .overrides import overridable
from .routing import chosen
from .steps import Options, Steps, finish, with_steps

NO_STEPS = Steps(None, None, None, None, Options())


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
    spec, operands = checked_call(Operands(x, mask, lengths, weight, bias), groups, eps, past)
    steps = Steps(*tail) if tail else NO_STEPS
    operands, checked = checked_extent(spec, operands, steps if tail else None, x)
    steps = checked or steps
    if _kernels_merge(spec, operands, past):
        return normalized(spec, operands, steps, past)
    return normalized(spec, operands, steps, merge=lambda own: so_far(own, past, operands.offsets))


def checked_call(operands: Operands, groups: int, eps: float, past: Moments | None) -> Call:
    call, (x, mask, *_) = channel.checked_group_norm(operands, groups, eps), operands
    if x.dim() < 3 and not isinstance(mask, Packed):
        raise ArgumentError(
            f"a causal norm takes (N, C, T, *S), or (total, C) with offsets: got {tuple(x.shape)}."
        )
    if past is not None:
        check_moments("past", past, x.device, shapes_for(x, mask, groups))
    return call


def _kernels_merge(spec: Spec, operands: Operands, past: Moments | None) -> bool:
    """Their backward divides by rstd, which only an eps of 0 makes 0, and has none for `past`."""
    return (
        not is_watched()
        and operands.x.is_cpu
        and chosen.backend in (None, "cpu")
        and operands.offsets is None
        and spec.eps > 0
        and (past is None or not needs_grad(*past))
    )


def normalized(
    spec: Spec,
    operands: Operands,
    steps: Steps,
    past: Moments | None = None,
    merge: Callable[[Moments], tuple[Tensor, Tensor]] | None = None,
) -> Any:
    """A checked call. `merge` takes each frame's moments to the mean and variance so far.

    Without one, the kernels do that, from `past`.
    """
    x, groups = operands.x, spec.groups
    valid = valid_mask(spec, operands)
    stream = x if steps.residual is None else stream_of(x, steps.residual, valid)
    frames, mask = _in_rows(grouped(stream, groups)), grouped(valid, groups)
    dims = (2, *range(FRAME_DIM + 1, x.dim() + 1))
    weight, bias, scale, shift = operands.weight, operands.bias, steps.scale, steps.shift
    if groups != 1 or x.dim() != 3 or scale is not None or shift is not None:
        scale, shift = (grouped(t, groups) for t in _with_parameters(operands, steps, valid))
        weight = bias = None

    if merge is None:
        rows = Spec(ROW, dims, eps=spec.eps, causal=True)
        given = Operands(frames, mask, None, weight, bias, past=_table_of_past(past, frames))
    else:
        mean, var = merge(Moments(*measure(Spec(ROW, dims), Operands(frames, mask))))
        rows = Spec(ROW, dims, stages=APPLY, frozen=True)
        given = Operands(frames, mask, None, weight, bias, statistics=table_of(mean, var, spec.eps))
    if steps is not NO_STEPS or scale is not None or shift is not None:
        own = Steps(None, scale, shift, grouped(steps.gate, groups), steps.options)
        rows, given = with_steps(rows, given, own)
    y = laid_out_like(execute(rows, given).flatten(1, 2).to(x.dtype), x)
    if steps is NO_STEPS:
        return y
    return finish((y, None if steps.residual is None else stream), operands, steps)


def _table_of_past(past: Moments | None, frames: Tensor) -> Tensor | None:
    if past is None:
        return None
    table = torch.stack([past.count, past.mean, past.var.double()])
    table = table.view(3, -1, frames.shape[1], *[1] * (frames.dim() - 2))
    return table if past.count.dim() == 2 else table.expand(3, len(frames), *table.shape[2:])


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
