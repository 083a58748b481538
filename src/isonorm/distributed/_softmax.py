"""The softmax over classes that are split across ranks, its logarithm and its entropy.

With d = x − peak, where the peak is a row's maximum, each rank sends its peak and its mass,
Σ exp(d). For the entropy it also sends its gaps, −Σ exp(d) · d. The entropy is then
log mass + gaps / mass. Neither term is negative, so nothing cancels.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

from isonorm._core import collectives
from isonorm._core.collectives import Group, Ranks
from isonorm._core.masks import checked_mask
from isonorm._core.spec import SOFTMAX, Operands, Spec
from isonorm._core.statistics import computed_dtype, merged_exponentials, wide
from isonorm._internals.autograd import function_output
from isonorm._internals.tensors import is_dtensor, waited_for
from isonorm._ops import stages
from isonorm._ops.backward import backward_route
from isonorm._ops.checks import autocast, check_input, checked_dim
from isonorm._ops.overrides import overridable
from isonorm._ops.routing import Route, route
from isonorm._ops.softmax import softmax
from isonorm._reference.common import in_working_dtype, nonzero, select

from ._dtensor.logits import Logits
from ._dtensor.operands import local_operands
from ._dtensor.sharding import check_group
from ._exchange import FAULTS, Exchange, summed_in_order
from ._shards import check_has_classes, loss_dtype, row_shape, tile_width

# The dimension of the classes, what is added to the mass, forward's route, and the ranks.
_Setup: TypeAlias = tuple[int, float, Route | None, Ranks]


def sharded_log_softmax(
    input: Tensor, dim: int = 1, *, mask: Tensor | None = None, process_group: Group = None
) -> Tensor:
    """This rank's shard of the log-softmax over the classes of all ranks.

        y = x − log Σ exp(x)

    Shards may have any width, including 0. All other sizes must agree. It takes one collective
    forward and one backward. `mask` is as in `functional.log_softmax`.

    >>> sharded_log_softmax(torch.zeros(1, 2)).exp()
    tensor([[0.5000, 0.5000]])
    """
    return log_softmax(input, mask, dim, 0.0, process_group)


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
def log_softmax(
    x: Tensor, mask: Tensor | None, dim: int, extra_mass: float, group: Group
) -> Tensor:
    """`extra_mass` is added to Σ exp(x − max x)."""
    check_has_classes(x)
    if is_dtensor(x) and extra_mass == 0:
        check_group(x, group)
        return softmax(x, mask, dim, None, True)
    (x,) = autocast(x, ("cuda", "xpu", "mps"))
    return split_softmax(x, mask, checked_dim(x, dim), True, extra_mass, group)


def split_softmax(
    x: Tensor, mask: Tensor | None, dim: int, log: bool, extra_mass: float, group: Ranks
) -> Tensor:
    """This rank's shard of the softmax or its logarithm."""
    exchange = Exchange(x, group, "a log-softmax" if log else "a softmax")
    exchange.settings = {"dim": dim, "epsilon": extra_mass}
    mask, chosen, (peaks, masses) = _gather_statistics(exchange, mask, dim, with_gaps=False)
    peak, mass = merged_exponentials(peaks, masses)
    if not log:
        return _Softmax.apply(x, mask, peak, mass, (dim, 0.0, chosen, group))
    mass = torch.where(mass == 0, 0.0, mass + extra_mass)
    return _LogSoftmax.apply(x, mask, peak, mass, (dim, extra_mass, chosen, group))


@overridable
def _entropy(x: Tensor, mask: Tensor | None, dim: int, group: Ranks) -> Tensor:
    check_has_classes(x)
    dim = checked_dim(x, dim)
    if is_dtensor(x):
        logits = Logits(x, dim, group)
        local = local_operands(logits.sharding, Spec(SOFTMAX, (dim,)), Operands(x, mask))
        return logits.per_row(_entropy(local.x, local.mask, dim, logits.classes))

    exchange = Exchange(x, group, "sharded_entropy")
    exchange.settings = {"dim": dim}
    mask, _, (peaks, masses, gaps) = _gather_statistics(exchange, mask, dim, with_gaps=True)
    peak, mass = merged_exponentials(peaks, masses)
    drops = torch.where(masses == 0, 0.0, peak - peaks)
    gap = ((gaps + masses * drops) * (-drops).exp()).sum(0) / nonzero(mass)
    entropy = _Entropy.apply(x, mask, peak, nonzero(mass), gap, dim, group)
    return entropy.squeeze(dim).to(loss_dtype(x))


def _gather_statistics(
    exchange: Exchange, mask: Tensor | None, dim: int, with_gaps: bool
) -> tuple[Tensor | None, Route | None, tuple[Tensor, ...]]:
    """The checked mask, the route, and all ranks' peaks, masses and optionally gaps."""
    x, chosen = exchange.x, None
    exchange.shape = row_shape(x, dim)
    try:
        check_input(x)
        mask = None if mask is None else checked_mask(x, mask, (), exchange.require)
        chosen = route(SOFTMAX, x, mask)
        table = stages.reduce(chosen, x.detach(), mask, dim, None, False)[:2]
        if with_gaps:
            peak, mass = wide(table)
            gaps, shift = torch.zeros_like(peak), torch.where(peak == -torch.inf, 0.0, peak)
            for _, _, d in _shifted_tiles(x.detach(), mask, dim, shift):
                gaps -= d.exp().mul_(d).sum(dim, keepdim=True)
            table = torch.stack([peak, mass, gaps])
    except FAULTS as error:
        exchange.error, table = error, torch.zeros(2 + with_gaps, *exchange.shape, device=x.device)
    return mask, chosen, exchange.gather(table)[0].unbind(1)


def _shifted_tiles(
    x: Tensor, mask: Tensor | None, dim: int, peak: Tensor
) -> Iterator[tuple[int, Tensor | None, Tensor]]:
    """Each tile's first class, its mask and its d. That is finite, with exp(d) = 0 in padding."""
    size, dtype = x.shape[dim], computed_dtype(x.dtype)
    # A compiler fuses the steps, and would unroll the loop.
    width = max(size, 1) if torch.compiler.is_compiling() else tile_width(x, peak.numel())
    shift, lowest = peak.to(dtype), torch.finfo(dtype).min
    for start in range(0, size, width):
        count = min(width, size - start)
        own = mask if mask is None or mask.shape[dim] == 1 else mask.narrow(dim, start, count)
        d = select(own, x.narrow(dim, start, count) - shift, lowest)
        yield start, own, d.clamp_min_(lowest)


def probabilities(
    x: Tensor, mask: Tensor | None, dim: int, peak: Tensor, extra_mass: float, group: Ranks
) -> Tensor:
    """This rank's shard of the softmax, by operations that autograd can differentiate."""
    powers = select(mask, in_working_dtype(x, mask) - peak, -torch.inf).exp()
    mass = collectives.sum_shared(powers.sum(dim, keepdim=True), group)
    return powers / nonzero(mass + extra_mass)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mask: Tensor | None, peak: Tensor, mass: Tensor, setup: _Setup
    ) -> Tensor:
        dim, _, chosen, _ = ctx.setup = setup
        y = stages.distribute(chosen, Operands(x, mask), dim, peak, 1 / nonzero(mass))
        y = function_output(y)
        ctx.save_for_backward(y, mask)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """dx = y · (g − Σ g·y)."""
        (y, mask), (dim, _, _, group) = ctx.saved_tensors, ctx.setup
        dx = select(mask, waited_for(grad)).to(computed_dtype(y.dtype)) * y
        total = collectives.sum_gradient(dx.sum(dim, keepdim=True), group, "a softmax")
        dx = dx - y * total if torch.is_grad_enabled() else dx.addcmul_(y, -total)
        return select(mask, dx).to(y.dtype), None, None, None, None


class _LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mask: Tensor | None, peak: Tensor, mass: Tensor, setup: _Setup
    ) -> Tensor:
        dim, _, chosen, _ = ctx.setup = setup
        ctx.save_for_backward(x, mask, peak, mass)
        return function_output(stages.subtract(chosen, x, mask, dim, peak, nonzero(mass).log()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """dx = g − softmax · Σ g."""
        x, mask, peak, mass = ctx.saved_tensors
        (dim, extra_mass, chosen, group), grad = ctx.setup, waited_for(grad)
        mask = mass != 0 if mask is None else mask & (mass != 0)  # a row of −inf has no gradient
        local = wide(select(mask, grad).sum(dim, keepdim=True, dtype=computed_dtype(x.dtype)))
        if torch.is_grad_enabled():
            total = collectives.sum_gradient(local, group, "a log-softmax")
            dx = select(mask, grad - probabilities(x, mask, dim, peak, extra_mass, group) * total)
            return dx.to(x.dtype), None, None, None, None
        chosen = backward_route(chosen, grad)
        scale = -summed_in_order(local, group, "a log-softmax", local.shape) / nonzero(mass)
        dx = stages.distribute(chosen, Operands(x, mask, grad=grad), dim, peak, scale)
        return dx, None, None, None, None


class _Entropy(torch.autograd.Function):
    """`gap` is gaps / mass: the mean of −d under the softmax p."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        mask: Tensor | None,
        peak: Tensor,
        mass: Tensor,
        gap: Tensor,
        dim: int,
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
        for start, own, d in _shifted_tiles(x, mask, dim, peak):
            tile = d.exp().mul_(d.add_(gap)).mul_(scale)
            dx.narrow(dim, start, d.shape[dim]).copy_(select(own, tile))
        return dx, *[None] * 6
