"""The cross entropy of a head, and its gradients, from logits that exist only tile by tile.

Backward computes each tile again, so a step takes four matmuls where the plain formula takes three.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from isonorm._core import collectives
from isonorm._core.spec import Operands
from isonorm._core.statistics import computed_dtype, merged_exponentials
from isonorm._kernels.memory import output_like
from isonorm._ops import stages
from isonorm._ops.routing import route
from isonorm._reference.common import select

from .. import _shards as shards
from .._cross_entropy import Terms, cross_entropy_of_rows
from .._exchange import Exchange
from .tiles import Geometry, tiles, unit_rows

_TABLES_KEPT = 64  # merging after every tile would cost more than the tile's exponentials


class Problem(NamedTuple):
    """What a step needs besides the features and the parameters. Row tensors are (rows,)."""

    geometry: Geometry
    smoothing: float
    group: collectives.Group
    target: Tensor
    valid: Tensor
    local: Tensor  # the target's index in this shard, or −1
    sampled: Tensor | None

    @property
    def columns(self) -> Tensor:
        if self.sampled is None:
            return self.local
        return torch.where(self.local < 0, -1, torch.searchsorted(self.sampled, self.local))


def _target_logits(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
) -> tuple[Tensor, Tensor]:
    """Of each row with its own class's weight and bias: the plain logit, and the final one."""
    weight = unit_rows(weight) if geometry.normalized else weight.double()
    plain = (x.double() * weight).sum(1) + (0.0 if bias is None else bias.double())
    return plain, geometry.target_logit(plain)


def _reduce(x: Tensor, weight: Tensor, bias: Tensor | None, problem: Problem) -> list[Tensor]:
    """Per row, over this shard: the target's logit or 0, the peak, the mass and the gaps."""
    (rows,) = (problem.local >= 0).nonzero(as_tuple=True)
    own = problem.local[rows]
    plain, final = _target_logits(
        x[rows], weight[own], None if bias is None else bias[own], problem.geometry
    )
    logit = x.new_zeros(len(x), dtype=torch.float64).index_put((rows,), final)
    tables = [
        torch.stack([torch.where(problem.local < 0, -torch.inf, logit), torch.ones_like(logit)])
    ]

    def merged() -> Tensor:
        peak, mass = merged_exponentials(*torch.stack(tables).unbind(1))
        return torch.stack([torch.where(mass == 0, -torch.inf, peak), mass])

    # Smoothing needs the sum of all logits, which is linear in the weights.
    count, weight_sum, bias_sum = 0, logit.new_zeros(x.shape[1]), logit.new_zeros(())
    for tile in tiles(x, weight.detach(), bias, problem.geometry, problem.sampled, problem.columns):
        tables.append(
            stages.reduce(route(tile.logits), tile.logits, None, 1, None, False)[:2, :, 0]
        )
        tables = [merged()] if len(tables) > _TABLES_KEPT else tables
        count += len(tile.weight)
        if problem.smoothing > 0:
            weight_sum += tile.operand.sum(0, dtype=computed_dtype(weight.dtype))
            bias_sum += 0.0 if bias is None else bias[tile.classes].sum(dtype=torch.float64)
    peak, mass = merged()
    logit_sum = (x.double() @ weight_sum + bias_sum).index_add(0, rows, final - plain)
    return [logit, peak, mass, count * torch.where(peak == -torch.inf, 0.0, peak) - logit_sum]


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
        count = len(weight if problem.sampled is None else problem.sampled)
        counts, targets, logits, *tables = Exchange(x, problem.group).gather(
            [count], problem.target, *local
        )
        shards.check_same_targets(targets)
        logit = logits.sum(0)
        losses, terms = cross_entropy_of_rows(
            logit, problem.valid.double(), counts, counts.sum(), problem.smoothing, *tables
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
            if problem.sampled is not None:
                self.dw.zero_()
        self.db = torch.zeros_like(bias) if needed[2] and bias is not None else None

    def add_other_classes(self, peak: Tensor, scale: Tensor, offset: Tensor) -> None:
        """The gradient of a logit is exp(logit − peak) · scale − offset."""
        geometry, sampled = self.problem.geometry, self.problem.sampled
        x, real = self.x.to(geometry.dtype), computed_dtype(geometry.dtype)
        # The target's float64 logit may be the peak, which no tile's precision could hold. If it
        # is rounded up by as much as 40, every other logit is too far below to matter.
        shift = peak.to(real)
        scale = (scale * (shift - peak).clamp_max(40).exp()).to(real)
        terms = shift, scale, offset.to(real)
        for tile in tiles(x, self.weight, self.bias, geometry, sampled, self.problem.columns):
            dl = stages.distribute(route(tile.logits), Operands(tile.logits), 1, *terms)
            if tile.targets is not None:
                dl[tile.targets] = 0
            if self.dx is not None:
                self.dx += dl @ tile.operand.to(geometry.dtype)
            if self.db is not None:
                self.db[tile.classes] = dl.sum(0, dtype=real).to(self.db.dtype)
            if self.dw is None:
                continue
            if sampled is None and not geometry.normalized and self.dw.dtype == geometry.dtype:
                torch.mm(dl.T, x, out=self.dw[tile.classes])
                continue
            dw = (dl.T @ x).to(self.dw.dtype)
            if geometry.normalized:
                (dw,) = torch.autograd.grad(tile.operand, tile.weight, dw)
            self.dw[tile.classes] = dw

    def add_targets(self, grad: Tensor) -> None:
        (rows,) = (self.problem.local >= 0).nonzero(as_tuple=True)
        # Rows that share a class are summed in float64, and added to its gradient once.
        classes, which = self.problem.local[rows].unique(return_inverse=True)
        bias = self.x.new_zeros(len(classes)) if self.bias is None else self.bias[classes]
        leaves = [t.double().requires_grad_() for t in (self.x[rows], self.weight[classes], bias)]
        with torch.enable_grad():
            x, weight, bias = leaves[0], leaves[1][which], leaves[2][which]
            _, logits = _target_logits(x, weight, bias, self.problem.geometry)
        parts = torch.autograd.grad(logits, leaves, grad[rows])
        for total, index, part in zip(
            (self.dx, self.dw, self.db), (rows, classes, classes), parts, strict=True
        ):
            if total is not None:
                total[index] = (total[index] + part).to(total.dtype)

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
