"""The causal norm's merge: from the moments of each frame to those of the frames so far."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from isonorm._core.offsets import Segments
from isonorm._core.spec import FRAME_DIM
from isonorm._core.statistics import wide

from .scan import cumsum_within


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
    running: Callable[[Tensor], Tensor]
    if offsets is None:
        past = [t.view(*t.shape, *[1] * (counts.dim() - 2)) for t in past]

        def running(values: Tensor) -> Tensor:
            return values.cumsum(FRAME_DIM)
    else:
        segments = Segments(offsets, counts.shape[0])
        shape = segments.samples, counts.shape[1]
        past = [segments.spread(t.expand(shape))[..., None] for t in past]

        def running(values: Tensor) -> Tensor:
            return cumsum_within(values, segments.index)

    past_count, past_mean, past_var = past
    seen = running(counts) + past_count
    before, share = seen - counts, 1 / seen.clamp_min(1).to(means.dtype)
    # Sums are taken from the first mean that there is, so that a constant stays exact.
    anchor = running(torch.where(before == 0, means.detach(), 0.0)) + past_mean.detach()
    distances, start = means - anchor, past_count * (past_mean - anchor)
    sums = running(counts * distances) + start
    step = distances - (sums - counts * distances) / before.clamp_min(1)
    squares = running(counts * variances + counts * share * before * step * step)
    return anchor + sums * share, (squares + past_count * past_var) * share
