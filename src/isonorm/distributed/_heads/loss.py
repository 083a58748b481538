"""The cross entropy of a head, from logits that exist only tile by tile.

Backward computes each tile again, so a step takes four matmuls where the plain formula takes three.
With wide features that costs more than the tiles save. A head that has all classes then keeps the
tiles of a block of rows, and finds their gradients in forward. Shards would need a collective for
each block, since a row's gradient depends on all its classes.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from isonorm._core import collectives
from isonorm._core.pages import output_like
from isonorm._core.spec import SOFTMAX
from isonorm._core.statistics import computed_dtype, merged_exponentials, wide
from isonorm._internals.autograd import saving_through_hooks
from isonorm._ops import stages
from isonorm._ops.routing import route
from isonorm._reference.common import select

from .. import _shards as shards
from .._cross_entropy import Terms, cross_entropy_of_rows
from .._exchange import Exchange
from .gradients import Gradients
from .tiles import LossSetup, Tile, target_logits, tiles

_TILES_PER_MERGE = 64  # a merge after every tile would cost more than the tile's exponentials
_MAX_KEPT_LOGITS = 1 << 25
_FEWEST_ROWS = 128  # in a block; with fewer, its matmuls would be limited by memory bandwidth

# For each weight's id, the `ctx` that holds a gradient of it from forward. Only one may, or a loop
# of calls before one backward would hold a weight-sized tensor each.
_holding: "weakref.WeakValueDictionary[int, object]" = weakref.WeakValueDictionary()


def _of_targets(parameter: Tensor, targets: Tensor) -> Tensor:
    """The weight or bias of each row's target, or of the first class if this shard lacks it."""
    if len(parameter) == 0:
        return parameter.new_zeros(len(targets), *parameter.shape[1:])
    return parameter[targets.clamp_min(0)]


def _reduce(
    x: Tensor, weight: Tensor, bias: Tensor | None, setup: LossSetup, all_tiles: Iterable[Tile]
) -> list[Tensor]:
    """What this rank sends: the number of classes that it used, and four values for each row.

    They are the target's logit or 0, the peak, Σ exp(logit − peak) and Σ (peak − logit).
    """
    targets, owned = setup.targets, setup.targets >= 0
    own_bias = None if bias is None else _of_targets(bias, targets)
    both = target_logits(x, _of_targets(weight, targets), own_bias, setup.formula)
    plain, logit = (select(owned, logits) for logits in both)
    tables = [torch.stack([select(owned, logit, -torch.inf), torch.ones_like(logit)])]

    def merged() -> Tensor:
        peak, mass = merged_exponentials(*torch.stack(tables).unbind(1))
        return torch.stack([torch.where(mass == 0, -torch.inf, peak), mass])

    # Smoothing needs the sum of all logits, which is linear in the weights.
    weight_sum, bias_sum, sample = logit.new_zeros(x.shape[1]), logit.new_zeros(()), setup.sample
    for tile in all_tiles:
        chosen = route(SOFTMAX, tile.logits)
        tables.append(stages.reduce(chosen, tile.logits, None, 1, None, False)[:2, :, 0])
        tables = [merged()] if len(tables) > _TILES_PER_MERGE else tables
        if setup.smoothing > 0:
            used = None if tile.unused is None else ~tile.unused
            weight_sum += select(used, tile.operand.T).sum(1, dtype=computed_dtype(weight.dtype))
            if bias is not None:
                bias_sum += select(used, bias[tile.classes]).sum(dtype=logit.dtype)
    peak, mass = merged()
    count = logit.new_full((), len(weight)) if sample is None else wide((~sample.unused).sum())
    logit_sum = wide(x) @ weight_sum + bias_sum + (logit - plain)
    gaps = count * torch.where(peak == -torch.inf, 0.0, peak) - logit_sum
    return [count.view(1), logit, peak, mass, gaps]


def _losses(
    x: Tensor, setup: LossSetup, shard: list[Tensor], target: Tensor
) -> tuple[Tensor, Tensor, Terms]:
    """Merge the ranks' `_reduce`: each row's loss, its target's logit and its gradient's terms."""
    targets, counts, logits, *tables = Exchange(x, setup.group, "a head").gather(target, *shard)
    shards.check_same_targets(targets)
    logit = logits.sum(0)
    losses, terms = cross_entropy_of_rows(
        logit, torch.ones_like(logit), counts, counts.sum(), setup.smoothing, *tables
    )
    return losses, logit, terms


def _rows_to_keep(weight: Tensor, setup: LossSetup) -> int:
    """How many rows' logits to keep at a time, or 0. They take at most half the weight's size."""
    formula = setup.formula
    if collectives.world_size(setup.group) > 1 or setup.sample or formula.normalized:
        return 0
    # The blocks' gradients are summed in the weight's dtype, before a `GradScaler` scales the loss.
    if weight.dtype.itemsize < 4 or formula.dtype == torch.float16:
        return 0
    rows = min(weight.shape[1] // 2, _MAX_KEPT_LOGITS // len(weight)) // 64 * 64
    is_checkpointed = saving_through_hooks()
    return 0 if rows < _FEWEST_ROWS or is_checkpointed else rows


def _in_blocks(grads: Gradients, size: int) -> tuple[Tensor, Tensor, Terms]:
    """`_losses`, in blocks of up to `size` rows. It adds the gradients of their sum to `grads`."""
    x, weight, bias, setup = grads.x, grads.weight, grads.bias, grads.setup
    size = -(-len(x) // -(-len(x) // size))  # as even as they can be
    like = weight.new_empty(()).expand(size * len(weight))
    buffer, blocks = output_like(like, dtype=setup.formula.dtype), []
    for start in range(0, len(x), size):
        rows = slice(start, start + size)
        block = setup._replace(targets=setup.targets[rows])
        kept = list(tiles(x[rows], weight, bias, block.formula, block, buffer))
        shard = _reduce(x[rows], weight, bias, block, kept)
        losses, logit, terms = _losses(x, block, shard, block.targets)
        grads.add(rows, kept, torch.ones_like(logit), logit, terms)
        blocks.append(torch.stack(torch.broadcast_tensors(losses, logit, *terms)))
    losses, logit, *rest = torch.cat(blocks, 1)
    return losses.clone(), logit, Terms(*rest)


class TiledLoss(torch.autograd.Function):
    """The loss of each row, replicated. The gradient of `x` is this shard's part of it.

    `x` and `target` are the same on every rank. `summed` says that the caller will sum or average
    the losses and call backward, so forward may compute the gradients up to one factor.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        setup: LossSetup,
        target: Tensor,
        summed: bool,
    ) -> Tensor:
        ctx.setup, ctx.early_grads = setup, None
        with torch.autocast(x.device.type, enabled=False):
            may_hold = summed and len(x) > 0 and id(weight) not in _holding
            if may_hold and (size := _rows_to_keep(weight, setup)):
                grads = Gradients(x, weight, bias, setup, ctx.needs_input_grad)
                losses, logit, terms = _in_blocks(grads, size)
                ctx.early_grads = grads.finish()
                _holding[id(weight)] = ctx
            else:
                all_tiles = tiles(x, weight.detach(), bias, setup.formula, setup)
                shard = _reduce(x, weight, bias, setup, all_tiles)
                losses, logit, terms = _losses(x, setup, shard, target)
        ctx.save_for_backward(x, weight, bias, logit, *terms)
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a sharded head has no second derivative: got create_graph=True. Compute the "
                "logits, and call sharded_cross_entropy."
            )
        (x, weight, bias, logit, *terms), setup = ctx.saved_tensors, ctx.setup
        early, ctx.early_grads = ctx.early_grads, None  # a second backward recomputes them
        if early is not None:
            _holding.pop(id(weight), None)
            return *(t if t is None else t.mul_(grad[0]) for t in early), None, None, None
        with torch.autocast(x.device.type, enabled=False):
            grads = Gradients(x, weight, bias, setup, ctx.needs_input_grad)
            all_tiles = tiles(x, grads.weight, bias, setup.formula, setup)
            grads.add(slice(None), all_tiles, grad, logit, Terms(*terms))
            return *grads.finish(), None, None, None
