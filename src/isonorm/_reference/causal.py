"""The causal norm's merge: from the moments of each frame to those of the frames so far."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from isonorm._core.offsets import Segments
from isonorm._core.spec import FRAME_DIM
from isonorm._core.statistics import wide
from isonorm._internals.compiler import exporting
from isonorm._internals.modes import transform_active


def so_far(
    frames: Iterable[Tensor], past: Iterable[Tensor] | None, offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The mean and variance up to each frame, by Welford's update, in which nothing cancels.

    `frames` and `past` are each a count, a mean and a variance. A frame of n values, after `before`
    others, adds n · var + step² · n · before / (n + before) to the sum of squares, where `step` is
    the distance from the mean before it to its own.
    """
    counts, means, variances = frames
    means, variances = wide(means), wide(variances)
    if past is None:
        past = [t.new_zeros(t.shape[1]) for t in (counts, means, variances)]
    if offsets is None:
        past = [t.view(*t.shape, *[1] * (counts.dim() - 2)) for t in past]
        cumsum = partial(torch.cumsum, dim=FRAME_DIM)
    else:
        segments = Segments(offsets, counts.shape[0])
        shape = segments.samples, counts.shape[1]
        past = [segments.spread(t.expand(shape))[..., None] for t in past]
        cumsum = partial(_cumsum_within, samples=segments.index)

    past_count, past_mean, past_var = past
    seen = cumsum(counts) + past_count
    before, share = seen - counts, 1 / seen.clamp_min(1).to(means.dtype)
    # Means are summed relative to the first one, so that a constant input stays exact.
    anchor = cumsum(torch.where(before == 0, means.detach(), 0.0)) + past_mean.detach()
    distances, start = means - anchor, past_count * (past_mean - anchor)
    sums = cumsum(counts * distances) + start
    step = distances - (sums - counts * distances) / before.clamp_min(1)
    squares = cumsum(counts * variances + counts * share * before * step * step)
    return anchor + sums * share, (squares + past_count * past_var) * share


def _cumsum_within(values: Tensor, samples: Tensor) -> Tensor:
    """A cumsum along dimension 0 that restarts with each sample. `samples` is each position's.

    Dynamo gets a registered op. It would recompile the loop whenever the length doubles.
    """
    if torch.compiler.is_dynamo_compiling() and not (exporting() or transform_active()):
        return _op(values, samples)
    return _by_doubling(values, samples)


def _by_doubling(values: Tensor, samples: Tensor) -> Tensor:
    """A single `cumsum` would carry one sample's rounding errors and NaN into the next."""
    values, reach = values.clone(memory_format=torch.contiguous_format), 1
    longest = 2**31 if torch.jit.is_tracing() else values.shape[0]  # type: ignore[attr-defined]
    while reach < longest:
        is_own = (samples[reach:] == samples[:-reach])[:, None, None]
        values = torch.cat([values[:reach], values[reach:] + values[:-reach].where(is_own, 0)])
        reach *= 2
    return values


def _save_samples(ctx: FunctionCtx, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _sum_backwards(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return _op(grad.flip(0), ctx.saved_tensors[0].flip(0)).flip(0), None


_op = torch.library.custom_op("isonorm::cumsum_within", _by_doubling, mutates_args=())
_op.register_fake(lambda values, samples: values.new_empty(values.shape))
_op.register_autograd(_sum_backwards, setup_context=_save_samples)
