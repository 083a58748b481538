"""The gradients of a head's features and parameters, summed over the tiles of its logits."""

from collections.abc import Iterable

import torch
from torch import Tensor

from isonorm._core import collectives
from isonorm._core.pages import output_like
from isonorm._core.spec import SOFTMAX, Operands
from isonorm._core.statistics import computed_dtype, wide
from isonorm._ops import stages
from isonorm._ops.routing import route
from isonorm._reference.common import select

from .._cross_entropy import Terms
from .tiles import LossSetup, Tile, target_logits


class Gradients:
    """Accumulates the `needed` gradients of x, weight and bias.

    Call `add` for each block of rows, and then `finish`, which adds the targets' terms in float64.
    """

    def __init__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        setup: LossSetup,
        needed: tuple[bool, ...],
    ) -> None:
        self.x, self.bias, self.setup = x, bias, setup
        self.weight = weight if needed[1] else weight.detach()
        self.dx = torch.zeros_like(x) if needed[0] else None
        self.dw = self.db = None
        if needed[1]:
            self.dw = output_like(weight)
            if setup.sample is not None:
                self.dw.zero_()
        if needed[2] and bias is not None:  # its terms nearly cancel, so sum them before rounding
            self.db = torch.zeros_like(bias, dtype=computed_dtype(bias.dtype))
        # For each row, the gradient of its target's logit, and the part that is already in dw.
        self.of_targets = wide(x.new_zeros(len(x)))
        self.in_tiles = torch.zeros_like(self.of_targets)

    def add(
        self, rows: slice, tiles: Iterable[Tile], grad: Tensor, logit: Tensor, terms: Terms
    ) -> None:
        """Except for the target's, a logit's gradient is exp(logit − peak) · scale − offset."""
        dtype, is_first = self.setup.formula.dtype, not rows.start
        x, computed = self.x[rows].to(dtype), computed_dtype(dtype)
        self.of_targets[rows] = terms.target_gradient(grad, logit)
        # The peak may be the target's float64 logit, so round it and move the difference into the
        # scale. If it is rounded up by 40 or more, every other logit is too far below to matter.
        shift, (scale, offset) = terms.peak.to(computed), terms.factors(grad)
        scale = scale * (shift - terms.peak).clamp_max(40).exp()
        factors = [t.to(computed)[:, None] for t in (shift, scale, offset)]
        # A 16-bit matmul rounds its result, so it must include the targets' terms, which cancel.
        joins_targets = dtype != computed and not self.setup.formula.normalized
        if joins_targets:
            self.in_tiles[rows] = self.of_targets[rows].to(dtype)
        own = self.in_tiles[rows, None].to(dtype)

        for tile in tiles:
            logits = tile.logits if self.db is None else tile.logits.to(computed)
            dl = stages.distribute(route(SOFTMAX, logits), Operands(logits), 1, *factors)
            tile.overwrite(dl, 0.0)
            if self.db is not None:
                _put(self.db, tile, dl.sum(0).to(self.db.dtype), is_first)
                dl = dl.to(dtype)
            if self.dx is not None:
                _add_product(self.dx[rows], dl, tile.operand.detach().to(dtype))
            if self.dw is not None:
                dl = tile.overwrite(dl, own) if joins_targets else dl
                self._add_to_weight(self.dw, tile, dl, x, is_first)

    def _add_to_weight(
        self, total: Tensor, tile: Tile, dl: Tensor, x: Tensor, is_first: bool
    ) -> None:
        formula = self.setup.formula
        if self.setup.sample is None and not formula.normalized and total.dtype == dl.dtype:
            total[tile.classes].addmm_(dl.T, x, beta=0 if is_first else 1)
            return
        dw = (dl.T @ x).to(total.dtype)
        if formula.normalized:
            (dw,) = torch.autograd.grad(tile.operand, tile.weight, dw)
        _put(total, tile, dw, is_first)

    def finish(self) -> tuple[Tensor | None, ...]:
        if len(self.weight) > 0:
            self._add_targets()
        db = None if self.db is None or self.bias is None else self.db.to(self.bias.dtype)
        grads = self.dx, self.dw, db
        if self.setup.formula.dtype == torch.float16:
            self._spread_overflow([t for t in grads if t is not None and t.numel() > 0])
        return grads

    def _add_targets(self) -> None:
        # Rows that share a class are summed in float64, and then each writes the same total.
        owned, classes = self.setup.targets >= 0, self.setup.targets.clamp_min(0)
        ascending = classes.sort().values
        which = torch.searchsorted(ascending, classes)
        bias = self.x.new_zeros(len(classes)) if self.bias is None else self.bias[ascending]
        leaves = [wide(t).detach().requires_grad_() for t in (self.x, self.weight[ascending], bias)]
        with torch.enable_grad():
            x, weight, bias = select(owned[:, None], leaves[0]), leaves[1][which], leaves[2][which]
            _, logits = target_logits(x, weight, bias, self.setup.formula)
        grads = self.of_targets, self.of_targets - self.in_tiles, self.of_targets
        for total, leaf, grad in zip((self.dx, self.dw, self.db), leaves, grads, strict=True):
            if total is None:
                continue
            (part,) = torch.autograd.grad(logits, leaf, select(owned, grad), retain_graph=True)
            if total is self.dx:
                total.copy_(total + part)
            else:
                total[classes] = (total[classes] + part[which]).to(total.dtype)

    def _spread_overflow(self, grads: list[Tensor]) -> None:
        """Make an overflow in one shard show on every rank: each has a `GradScaler` of its own."""
        extremes = [e.float() for t in grads for e in t.aminmax()]
        finite = torch.stack([self.x.new_zeros(()).float(), *extremes]).isfinite().all()
        all_finite = collectives.gather(finite.float(), self.setup.group).all()
        poison = torch.where(all_finite, 0.0, torch.nan)
        for grad in grads:
            grad[0] += poison


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


def _put(total: Tensor, tile: Tile, values: Tensor, is_first: bool) -> None:
    """Write a tile's rows of a gradient. Unused columns repeat a class, so they must add zeros."""
    if tile.unused is not None and isinstance(tile.classes, Tensor):
        total.index_add_(0, tile.classes, values)
    elif is_first:
        total[tile.classes] = values
    else:
        total[tile.classes] += values
