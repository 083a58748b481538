"""The cross entropy of a head, and its gradients, from logits that exist only tile by tile.

Backward computes each tile again, so a step takes four matmuls where the plain formula takes three.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from isonorm._core import collectives
from isonorm._core.spec import SOFTMAX, Operands
from isonorm._core.statistics import computed_dtype, merged_exponentials, wide
from isonorm._kernels.memory import output_like
from isonorm._ops import stages
from isonorm._ops.routing import route
from isonorm._reference.common import select

from .. import _shards as shards
from .._cross_entropy import Terms, cross_entropy_of_rows
from .._exchange import Exchange
from .tiles import Geometry, Sample, Tile, tiles, unit_rows

_TABLES_KEPT = 64  # merging after every tile would cost more than the tile's exponentials


class Problem(NamedTuple):
    """What a step needs besides the features and the parameters. Row tensors are (rows,)."""

    geometry: Geometry
    smoothing: float
    group: collectives.Group
    target: Tensor
    valid: Tensor
    local: Tensor  # the target's index in this shard, or −1
    sample: Sample | None


def _target_logits(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
) -> tuple[Tensor, Tensor]:
    """Of each row with its own class's weight and bias: the plain logit, and the final one."""
    weight = unit_rows(weight) if geometry.normalized else wide(weight)
    plain = (wide(x) * weight).sum(1) + (0.0 if bias is None else wide(bias))
    return plain, geometry.target_logit(plain)


def _of_targets(parameter: Tensor, local: Tensor) -> Tensor:
    """For each row, that of its target. One that this shard lacks gets its first class."""
    if len(parameter) == 0:
        return parameter.new_zeros(len(local), *parameter.shape[1:])
    return parameter[local.clamp_min(0)]


def _reduce(x: Tensor, weight: Tensor, bias: Tensor | None, problem: Problem) -> list[Tensor]:
    """Per row, over this shard: the target's logit or 0, the peak, the mass and the gaps.

    Before those comes the number of classes that it used.
    """
    local, owned = problem.local, problem.local >= 0
    own_bias = None if bias is None else _of_targets(bias, local)
    both = _target_logits(x, _of_targets(weight, local), own_bias, problem.geometry)
    plain, logit = (select(owned, logits) for logits in both)
    tables = [torch.stack([select(owned, logit, -torch.inf), torch.ones_like(logit)])]

    def merged() -> Tensor:
        peak, mass = merged_exponentials(*torch.stack(tables).unbind(1))
        return torch.stack([torch.where(mass == 0, -torch.inf, peak), mass])

    # Smoothing needs the sum of all logits, which is linear in the weights.
    weight_sum, bias_sum, sample = logit.new_zeros(x.shape[1]), logit.new_zeros(()), problem.sample
    for tile in tiles(x, weight.detach(), bias, problem.geometry, sample, local):
        chosen = route(SOFTMAX, tile.logits)
        tables.append(stages.reduce(chosen, tile.logits, None, 1, None, False)[:2, :, 0])
        tables = [merged()] if len(tables) > _TABLES_KEPT else tables
        if problem.smoothing > 0:
            used = None if tile.unused is None else ~tile.unused
            weight_sum += select(used, tile.operand.T).sum(1, dtype=computed_dtype(weight.dtype))
            if bias is not None:
                bias_sum += select(used, bias[tile.classes]).sum(dtype=logit.dtype)
    peak, mass = merged()
    count = logit.new_full((), len(weight)) if sample is None else wide((~sample.unused).sum())
    logit_sum = wide(x) @ weight_sum + bias_sum + (logit - plain)
    gaps = count * torch.where(peak == -torch.inf, 0.0, peak) - logit_sum
    return [count.view(1), logit, peak, mass, gaps]


class TiledLoss(torch.autograd.Function):
    """The loss of each row, replicated. The gradient of `x` is this shard's part of it.

    `x` is the same on every rank, and 0 in the rows that are ignored.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, problem: Problem
    ) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            local = _reduce(x, weight, bias, problem)
        targets, counts, logits, *tables = Exchange(x, problem.group).gather(problem.target, *local)
        shards.check_same_targets(targets)
        logit = logits.sum(0)
        losses, terms = cross_entropy_of_rows(
            logit, wide(problem.valid), counts, counts.sum(), problem.smoothing, *tables
        )
        ctx.save_for_backward(x, weight, bias, logit, *terms)
        ctx.problem = problem
        return select(problem.valid, losses)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a sharded head has no second derivative: got create_graph=True. Compute the "
                "logits, and call sharded_cross_entropy."
            )
        x, weight, bias, logit, *rest = ctx.saved_tensors
        terms, grad = Terms(*rest), select(ctx.problem.valid, grad)
        scale, offset = terms.factors(grad)
        with torch.autocast(x.device.type, enabled=False):
            grads = _Gradients(x, weight, bias, ctx.problem, ctx.needs_input_grad)
            grads.add_other_classes(terms.peak[:, None], scale[:, None], offset[:, None])
            grads.add_targets(terms.target_gradient(grad, logit))
        if ctx.problem.geometry.dtype == torch.float16:
            grads.spread_overflow()
        return grads.dx, grads.dw, grads.db, None


def _put(total: Tensor, tile: Tile, values: Tensor) -> None:
    """An unused place repeats a class, so it must add its zeros and not write them."""
    if tile.unused is None:
        total[tile.classes] = values
    else:
        total.index_add_(0, tile.classes, values)  # type: ignore[arg-type]


class _Gradients:
    """The gradients that are needed, summed from those of the logits."""

    def __init__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        problem: Problem,
        needed: tuple[bool, ...],
    ) -> None:
        self.x, self.bias, self.problem = x, bias, problem
        self.weight = weight if needed[1] else weight.detach()
        self.dx = torch.zeros_like(x) if needed[0] else None
        self.dw = None
        if needed[1]:
            self.dw = output_like(weight)
            if problem.sample is not None:
                self.dw.zero_()
        self.db = torch.zeros_like(bias) if needed[2] and bias is not None else None

    def add_other_classes(self, peak: Tensor, scale: Tensor, offset: Tensor) -> None:
        """The gradient of a logit is exp(logit − peak) · scale − offset."""
        geometry, sample = self.problem.geometry, self.problem.sample
        x, real = self.x.to(geometry.dtype), computed_dtype(geometry.dtype)
        # The target's float64 logit may be the peak, which no tile's precision could hold. If it
        # is rounded up by as much as 40, every other logit is too far below to matter.
        shift = peak.to(real)
        scale = (scale * (shift - peak).clamp_max(40).exp()).to(real)
        terms = shift, scale, offset.to(real)
        for tile in tiles(x, self.weight, self.bias, geometry, sample, self.problem.local):
            dl = stages.distribute(route(SOFTMAX, tile.logits), Operands(tile.logits), 1, *terms)
            tile.leave_out(dl, 0.0)
            if self.dx is not None:
                self.dx += dl @ tile.operand.to(geometry.dtype)
            if self.db is not None:
                _put(self.db, tile, dl.sum(0, dtype=real).to(self.db.dtype))
            if self.dw is None:
                continue
            if sample is None and not geometry.normalized and self.dw.dtype == geometry.dtype:
                torch.mm(dl.T, x, out=self.dw[tile.classes])
                continue
            dw = (dl.T @ x).to(self.dw.dtype)
            if geometry.normalized:
                (dw,) = torch.autograd.grad(tile.operand, tile.weight, dw)
            _put(self.dw, tile, dw)

    def add_targets(self, grad: Tensor) -> None:
        if len(self.weight) == 0:
            return
        # Rows that share a class are summed wide, and each writes the same total to its gradient.
        local, classes = self.problem.local, self.problem.local.clamp_min(0)
        ascending = classes.sort().values
        which = torch.searchsorted(ascending, classes)
        bias = self.x.new_zeros(len(classes)) if self.bias is None else self.bias[ascending]
        leaves = [wide(t).detach().requires_grad_() for t in (self.x, self.weight[ascending], bias)]
        with torch.enable_grad():
            x, weight, bias = (
                select(local[:, None] >= 0, leaves[0]),
                leaves[1][which],
                leaves[2][which],
            )
            _, logits = _target_logits(x, weight, bias, self.problem.geometry)
        dx, *parts = torch.autograd.grad(logits, leaves, select(local >= 0, grad))
        if self.dx is not None:
            self.dx.copy_(self.dx + dx)
        for total, part in zip((self.dw, self.db), parts, strict=True):
            if total is not None:
                total[classes] = (total[classes] + part[which]).to(total.dtype)

    def spread_overflow(self) -> None:
        """Make an overflow in one shard show on every rank: each has a `GradScaler` of its own."""
        grads = [t for t in (self.dx, self.dw, self.db) if t is not None and t.numel() > 0]
        extremes = [e.float() for t in grads for e in t.aminmax()]
        finite = torch.stack([self.x.new_zeros(()).float(), *extremes]).isfinite().all()
        poison = torch.where(
            collectives.gather(finite.float(), self.problem.group).all(), 0.0, torch.nan
        )
        for grad in grads:
            grad[0] += poison
