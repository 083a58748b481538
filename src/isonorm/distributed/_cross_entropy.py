"""The cross entropy of each row from the tables of all ranks, and its gradient in one shard."""

from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from isonorm._core import collectives
from isonorm._core.spec import Operands
from isonorm._core.statistics import merged_exponentials, wide
from isonorm._ops import stages
from isonorm._ops.backward import backward_route
from isonorm._ops.routing import Route
from isonorm._reference.common import nonzero, select

from ._softmax import probabilities


class Terms(NamedTuple):
    """The gradient of a row is whole · softmax − at_target · one_hot − spread · weight.

    The softmax is exp(logit − peak) / mass, and `spread` comes from label smoothing.
    """

    peak: Tensor
    mass: Tensor
    whole: Tensor
    at_target: Tensor
    spread: Tensor

    def factors(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and the offset in a logit's gradient, exp(logit − peak) · scale − offset."""
        return grad * self.whole / nonzero(self.mass), grad * self.spread

    def target_gradient(self, grad: Tensor, logit: Tensor, weight: Tensor | float = 1.0) -> Tensor:
        """The gradient of the target's own logit, given the weight of its class."""
        scale, offset = self.factors(grad)
        return (logit - self.peak).exp() * scale - offset * weight - grad * self.at_target


def cross_entropy_of_rows(
    logit: Tensor,
    target_weight: Tensor,
    weights: Tensor,
    classes: Tensor,
    smoothing: float,
    peaks: Tensor,
    masses: Tensor,
    gaps: Tensor,
) -> tuple[Tensor, Terms]:
    """The loss of each row, from the tables of all ranks. `weights` is each rank's Σ weight."""
    peak, mass = merged_exponentials(peaks, masses)
    log_mass = nonzero(mass).log()
    at_target, spread = (1 - smoothing) * target_weight, smoothing / wide(classes.clamp_min(1))
    losses = at_target * (peak - logit + log_mass) if smoothing < 1 else torch.zeros_like(peak)
    if smoothing > 0:
        # Each rank measured its gaps from its own peak, or from 0 if it has no finite logit.
        lifts = peak - peaks.nan_to_num(torch.nan, torch.inf, 0.0) + log_mass
        losses = losses + spread * (gaps + weights.view(-1, *[1] * peak.dim()) * lifts).sum(0)
    return losses, Terms(peak, mass, at_target + spread * weights.sum(), at_target, spread)


# The dimension of the classes, whether labels are smoothed, forward's route, and the ranks.
Settings: TypeAlias = tuple[int, bool, Route | None, collectives.Ranks]
# The logits, the class weights, the rows that are not ignored, `Picked`'s fields, and the terms.
Saved: TypeAlias = tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor, Tensor, Terms]


class CrossEntropy(torch.autograd.Function):
    """Give the rows' losses, which were computed without autograd, a `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, settings: Settings, losses: Tensor, *saved: Tensor | None) -> Tensor:
        ctx.save_for_backward(*saved)
        ctx.settings = settings
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, valid, index, owned, logit, *terms = ctx.saved_tensors
        saved = x, weight, valid, index, owned, logit, Terms(*terms)
        return None, None, logits_gradient(grad, saved, ctx.settings), *[None] * 10


def logits_gradient(grad: Tensor, saved: Saved, settings: Settings) -> Tensor:
    """The gradient of this rank's logits, from that of each row's loss."""
    (x, weight, valid, index, owned, logit, terms), (dim, smoothed, chosen, group) = saved, settings
    peak, _, whole, at_target, spread = terms
    grad = collectives.share(grad, group)
    if torch.is_grad_enabled():
        per_class = (
            spread if weight is None else spread * weight.view(-1, *[1] * (x.dim() - dim - 1))
        )
        dx = probabilities(x, valid, dim, peak, 0.0, group) * whole - per_class
        if x.shape[dim] > 0:
            dx = dx.scatter_add(dim, index, torch.where(owned, -at_target, 0.0))
        return select(valid, dx * grad).to(x.dtype)

    chosen = backward_route(chosen, grad)
    scale, offset = terms.factors(grad)
    operands = Operands(x, valid, weight=weight if smoothed else None)
    dx = stages.distribute(chosen, operands, dim, peak, scale, offset if smoothed else None)
    if x.shape[dim] > 0:  # the target's entry has terms that cancel, so compute it in float64
        own_weight = 1.0 if weight is None else weight.take(index)
        entry = terms.target_gradient(grad, logit, own_weight).to(x.dtype)
        dx.scatter_(dim, index, torch.where(owned, entry, dx.gather(dim, index)))
    return dx
