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
from .tiles import Problem, Tile, target_logits, tiles

_TABLES_KEPT = 64  # merging after every tile would cost more than the tile's exponentials
_LOGITS_KEPT = 1 << 25
_FEWEST_ROWS = 128  # in a block; with fewer, its matmuls would wait for memory

# By a weight's id, the call that holds its gradient. A loop of calls must not hold one each.
_holding: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def _of_targets(parameter: Tensor, local: Tensor) -> Tensor:
    """The weight or bias of each row's target, or of the first class if this shard lacks it."""
    if len(parameter) == 0:
        return parameter.new_zeros(len(local), *parameter.shape[1:])
    return parameter[local.clamp_min(0)]


def _reduce(
    x: Tensor, weight: Tensor, bias: Tensor | None, problem: Problem, walk: Iterable[Tile]
) -> list[Tensor]:
    """Per row, over this shard: the target's logit or 0, the peak, the mass and the gaps.

    Before those comes the number of classes that it used.
    """
    local, owned = problem.local, problem.local >= 0
    own_bias = None if bias is None else _of_targets(bias, local)
    both = target_logits(x, _of_targets(weight, local), own_bias, problem.geometry)
    plain, logit = (select(owned, logits) for logits in both)
    tables = [torch.stack([select(owned, logit, -torch.inf), torch.ones_like(logit)])]

    def merged() -> Tensor:
        peak, mass = merged_exponentials(*torch.stack(tables).unbind(1))
        return torch.stack([torch.where(mass == 0, -torch.inf, peak), mass])

    # Smoothing needs the sum of all logits, which is linear in the weights.
    weight_sum, bias_sum, sample = logit.new_zeros(x.shape[1]), logit.new_zeros(()), problem.sample
    for tile in walk:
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


def _losses(
    x: Tensor, problem: Problem, shard: list[Tensor], target: Tensor
) -> tuple[Tensor, Tensor, Terms]:
    """From what `_reduce` found, each row's loss, its target's logit and its gradient's terms."""
    targets, counts, logits, *tables = Exchange(x, problem.group).gather(target, *shard)
    shards.check_same_targets(targets)
    logit = logits.sum(0)
    losses, terms = cross_entropy_of_rows(
        logit, torch.ones_like(logit), counts, counts.sum(), problem.smoothing, *tables
    )
    return losses, logit, terms


def _rows_to_keep(weight: Tensor, problem: Problem) -> int:
    """The rows of a block, or 0 to keep none. Its logits take at most half the weight's memory."""
    geometry = problem.geometry
    if collectives.world_size(problem.group) > 1 or problem.sample or geometry.normalized:
        return 0
    # Blocks add up in the weight's dtype, and before a `GradScaler` has scaled the loss.
    if weight.dtype.itemsize < 4 or geometry.dtype == torch.float16:
        return 0
    rows = min(weight.shape[1] // 2, _LOGITS_KEPT // len(weight)) // 64 * 64
    is_checkpointed = saving_through_hooks()
    return 0 if rows < _FEWEST_ROWS or is_checkpointed else rows


def _in_blocks(grads: Gradients, size: int) -> tuple[Tensor, Tensor, Terms]:
    """The results of `_losses`. `grads` gets the gradients of the losses' sum."""
    x, weight, bias, problem = grads.x, grads.weight, grads.bias, grads.problem
    size = -(-len(x) // -(-len(x) // size))  # as even as they can be
    like = weight.new_empty(()).expand(size * len(weight))
    room, blocks = output_like(like, dtype=problem.geometry.dtype), []
    for start in range(0, len(x), size):
        rows = slice(start, start + size)
        block = problem._replace(local=problem.local[rows])
        kept = list(tiles(x[rows], weight, bias, block.geometry, None, block.local, room))
        shard = _reduce(x[rows], weight, bias, block, kept)
        losses, logit, terms = _losses(x, block, shard, block.local)
        grads.add(rows, kept, torch.ones_like(logit), logit, terms)
        blocks.append(torch.stack(torch.broadcast_tensors(losses, logit, *terms)))
    losses, logit, *rest = torch.cat(blocks, 1)
    return losses.clone(), logit, Terms(*rest)


class TiledLoss(torch.autograd.Function):
    """The loss of each row, replicated. The gradient of `x` is this shard's part of it.

    `x` and `target` are the same on every rank. `summed` promises that a backward will follow, in
    which all rows' losses have one gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        problem: Problem,
        target: Tensor,
        summed: bool,
    ) -> Tensor:
        ctx.problem, ctx.found = problem, None
        with torch.autocast(x.device.type, enabled=False):
            may_hold = summed and len(x) > 0 and id(weight) not in _holding
            if may_hold and (size := _rows_to_keep(weight, problem)):
                grads = Gradients(x, weight, bias, problem, ctx.needs_input_grad)
                losses, logit, terms = _in_blocks(grads, size)
                ctx.found = grads.finish()
                _holding[id(weight)] = ctx
            else:
                walk = tiles(
                    x, weight.detach(), bias, problem.geometry, problem.sample, problem.local
                )
                losses, logit, terms = _losses(
                    x, problem, _reduce(x, weight, bias, problem, walk), target
                )
        ctx.save_for_backward(x, weight, bias, logit, *terms)
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a sharded head has no second derivative: got create_graph=True. Compute the "
                "logits, and call sharded_cross_entropy."
            )
        (x, weight, bias, logit, *terms), problem = ctx.saved_tensors, ctx.problem
        found, ctx.found = ctx.found, None  # given away, so a second backward finds its own
        if found is not None:
            _holding.pop(id(weight), None)
            return *(t if t is None else t.mul_(grad[0]) for t in found), None, None, None
        with torch.autocast(x.device.type, enabled=False):
            grads = Gradients(x, weight, bias, problem, ctx.needs_input_grad)
            walk = tiles(x, grads.weight, bias, problem.geometry, problem.sample, problem.local)
            grads.add(slice(None), walk, grad, logit, Terms(*terms))
            return *grads.finish(), None, None, None
