"""The entropy of a softmax over classes that are split across ranks.

With d = x − peak, it is log Σ exp(d) − Σ exp(d) · d / Σ exp(d). Neither term is negative, so
nothing cancels, and each rank's sums merge into those of the whole row.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from isonorm._core import collectives
from isonorm._core.collectives import Group, Ranks
from isonorm._core.masks import checked_mask
from isonorm._core.spec import SOFTMAX, Operands, Spec
from isonorm._core.statistics import computed_dtype, merged_exponentials, wide
from isonorm._internals.tensors import is_dtensor
from isonorm._ops import stages
from isonorm._ops.checks import check_input, checked_dim
from isonorm._ops.overrides import overridable
from isonorm._ops.routing import route
from isonorm._reference.common import nonzero, select

from ._dtensor.logits import Logits
from ._dtensor.operands import cut_operands
from ._exchange import FAULTS, Exchange
from ._losses import loss_dtype
from ._shards import check_has_classes, row_shape, tile_width
from ._softmax import probabilities


def sharded_entropy(
    input: Tensor, dim: int = 1, *, mask: Tensor | None = None, process_group: Group = None
) -> Tensor:
    """The entropy of each row's softmax over the classes of all ranks, in nats.

        H = −Σ p · log p, with p = softmax(x)

    The result lacks `dim`. It is the same on every rank and counted once, like the losses: forward
    takes one collective and backward none. Nothing of the logits' size is made but their gradient.
    Shapes are as in `sharded_log_softmax`. A class that is masked or −inf adds nothing, and a row
    of only those gives 0.

    >>> sharded_entropy(torch.tensor([[0.0, 0.0, -torch.inf]]))  # log 2
    tensor([0.6931])
    """
    return _entropy(input, mask, dim, process_group)


@overridable
def _entropy(x: Tensor, mask: Tensor | None, dim: int, group: Ranks) -> Tensor:
    check_has_classes(x)
    dim = checked_dim(x, dim)
    if is_dtensor(x):
        logits = Logits(x, dim, group)
        local = cut_operands(logits.sharding, Spec(SOFTMAX, (dim,)), Operands(x, mask))
        return logits.per_row(_entropy(local.x, local.mask, dim, logits.classes))

    exchange = Exchange(x, group, "sharded_entropy")
    exchange.settings, exchange.shape = {"dim": dim}, row_shape(x, dim)
    try:
        check_input(x)
        mask = None if mask is None else checked_mask(x, mask, (), exchange.require)
        table = _reduce(x.detach(), mask, dim)
    except FAULTS as error:
        exchange.error, table = error, torch.zeros(3, *exchange.shape, device=x.device)
    peaks, masses, gaps = exchange.gather(table)[0].unbind(1)
    peak, mass = merged_exponentials(peaks, masses)
    drops = torch.where(masses == 0, 0.0, peak - peaks)
    gap = ((gaps + masses * drops) * (-drops).exp()).sum(0) / nonzero(mass)
    entropy = _Entropy.apply(x, mask, dim, peak, nonzero(mass), gap, group)
    return entropy.squeeze(dim).to(loss_dtype(x))


def _reduce(x: Tensor, mask: Tensor | None, dim: int) -> Tensor:
    """Per row, stacked: the peak, Σ exp(d) and −Σ exp(d) · d."""
    peak, mass, _ = wide(stages.reduce(route(SOFTMAX, x, mask), x, mask, dim, None, False))
    gaps = torch.zeros_like(peak)
    for _, _, d in _tiles(x, mask, dim, torch.where(peak == -torch.inf, 0.0, peak)):
        gaps -= d.exp().mul_(d).sum(dim, keepdim=True)
    return torch.stack([peak, mass, gaps])


def _tiles(
    x: Tensor, mask: Tensor | None, dim: int, peak: Tensor
) -> Iterator[tuple[int, Tensor | None, Tensor]]:
    """Each tile's first class, its mask and its d, which is finite and has no mass in padding."""
    size, dtype = x.shape[dim], computed_dtype(x.dtype)
    # A compiler fuses the steps, and would unroll the loop.
    width = max(size, 1) if torch.compiler.is_compiling() else tile_width(x, peak.numel())
    shift, lowest = peak.to(dtype), torch.finfo(dtype).min
    for start in range(0, size, width):
        count = min(width, size - start)
        own = mask if mask is None or mask.shape[dim] == 1 else mask.narrow(dim, start, count)
        d = select(own, x.narrow(dim, start, count) - shift, lowest)
        yield start, own, d.clamp_min_(lowest)


class _Entropy(torch.autograd.Function):
    """`gap` is the mean of −d under p."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        mask: Tensor | None,
        dim: int,
        peak: Tensor,
        mass: Tensor,
        gap: Tensor,
        group: Ranks,
    ) -> Tensor:
        ctx.save_for_backward(x, mask, peak, mass, gap)
        ctx.settings = dim, group
        return mass.log() + gap

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """dx = −g · p · (d + gap)."""
        (x, mask, peak, mass, gap), (dim, group) = ctx.saved_tensors, ctx.settings
        if torch.is_grad_enabled():
            p = probabilities(x, mask, dim, peak, 0.0, group)
            d = torch.where(p == 0, 0.0, x.to(p.dtype) - peak)
            mean = collectives.sum_shared((p * d).sum(dim, keepdim=True), group)
            dx = select(mask, collectives.share(grad, group) * p * (mean - d))
            return dx.to(x.dtype), *[None] * 6
        dx, dtype = torch.empty_like(x), computed_dtype(x.dtype)
        scale, gap = (-grad / mass).to(dtype), gap.to(dtype)
        for start, own, d in _tiles(x, mask, dim, peak):
            tile = d.exp().mul_(d.add_(gap)).mul_(scale)
            dx.narrow(dim, start, d.shape[dim]).copy_(select(own, tile))
        return dx, *[None] * 6
