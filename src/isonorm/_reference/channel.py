"""The running statistics of batch and instance norm."""

import torch
from torch import Tensor

from isonorm._core.recomputation import is_first_forward
from isonorm._core.spec import Operands

from .common import nonzero, working_dtype


def running_table(x: Tensor, operands: Operands, eps: float) -> Tensor:
    """The table that normalizes by running statistics. Only MEAN and RSTD are filled in."""
    buffers = operands.running_mean, operands.running_var
    mean, var = (t.flatten().to(working_dtype(x)) for t in buffers if t is not None)
    blank = torch.zeros_like(mean)
    return torch.stack([blank, mean, blank, (var + eps).rsqrt()])


def track(
    statistics: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    rate: float | None,
    always_count: bool,
) -> None:
    """Move running statistics toward those of this batch, in channels that have two values.

    Instance norm averages over the samples that have two. A channel with inf or NaN is left as it
    is. The batch is counted if any channel has two values, or if `always_count`.
    """
    table = statistics if statistics.dim() == 3 else statistics.unsqueeze(1)
    count, mean, std, _ = table.unbind()
    enough = count > 1
    samples = enough.sum(0)
    momentum: Tensor | float = rate or 0.0
    if rate is None and batches is not None:
        momentum = 1 / (batches + 1).to(table.dtype)

    unbiased = std.square() * count / nonzero(count - 1)
    moves = (samples > 0) & (~enough | (mean.isfinite() & unbiased.isfinite())).all(0)
    counts = None if always_count else enough.any()
    if (is_first := is_first_forward(table.device)) is not None:
        moves, counts = moves & is_first, is_first if counts is None else counts & is_first
    for buffer, values in (running_mean, mean), (running_var, unbiased):
        assert buffer is not None
        old = buffer.detach().flatten().to(table.dtype)
        new = torch.where(enough, values, 0.0).sum(0) / samples.clamp_min(1)
        moved = torch.where(moves, (1 - momentum) * old + momentum * new, old)
        buffer.copy_(moved.view(buffer.shape))
    if batches is not None:
        batches.add_(1 if counts is None else counts.to(batches.dtype))
