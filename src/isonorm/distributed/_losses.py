"""Losses over classes that are split across ranks. Every rank gets the same loss, counted once."""

from typing import NamedTuple

import torch
from torch import Tensor

from isonorm._core import collectives
from isonorm._core.collectives import Group, Ranks
from isonorm._core.errors import ArgumentError
from isonorm._core.spec import SOFTMAX
from isonorm._core.statistics import computed_dtype, wide
from isonorm._internals.modes import transform_active
from isonorm._internals.tensors import is_dtensor
from isonorm._ops import stages
from isonorm._ops.autograd import needs_grad
from isonorm._ops.checks import check_operand
from isonorm._ops.overrides import overridable
from isonorm._ops.routing import route
from isonorm._reference.common import nonzero, select

from . import _shards as shards
from ._cross_entropy import CrossEntropy, cross_entropy_of_rows
from ._dtensor.logits import Logits
from ._exchange import FAULTS, Exchange
from ._fused_loss import FusedLoss, Options, is_fused

_REDUCTIONS = ("none", "mean", "sum")
_NAMES = {True: "sharded_cross_entropy", False: "sharded_nll_loss"}  # by `of_logits`


class _Loss(NamedTuple):
    """Which loss to compute. The values are the caller's, and not yet checked."""

    of_logits: bool  # the cross entropy, or else the negative log-likelihood
    ignore_index: int
    reduction: str
    smoothing: float


def sharded_nll_loss(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    class_offset: int | None = None,
    process_group: Group = None,
) -> Tensor:
    """`F.nll_loss` of log-probabilities whose classes are split across ranks.

        loss = −weight[target] · input[target]

    Arguments and collectives are as in `sharded_cross_entropy`.

    >>> sharded_nll_loss(torch.tensor([[-1.0, -2.0]]), torch.tensor([1]))
    tensor(2.)
    """
    loss = _Loss(False, ignore_index, reduction, 0.0)
    return _loss(input, target, weight, loss, class_offset, process_group)


def sharded_cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    class_offset: int | None = None,
    process_group: Group = None,
) -> Tensor:
    """`F.cross_entropy` of logits whose classes are split across ranks.

        loss = weight[target] · (log Σ exp(input) − input[target])

    Every rank returns the same loss, and gets the gradient of its own shard. Backward sends
    nothing, and the only logits-sized tensor that is made is the gradient.

    Args:
        input: This rank's logits: (C,), (N, C) or `(N, C, *)`. C may differ by rank, and may be 0.
        target: Indices among the classes of all ranks: (), (N,) or `(N, *)`. Equal on every rank.
        weight: (C,), this rank's slice of the class weights.
        ignore_index: A target that adds nothing to the loss or the gradient.
        reduction: "none", "sum", or "mean" over the other targets, which is 0 if there are none.
        label_smoothing: The share of each target that is spread over the classes of all ranks.
        class_offset: This rank's first class. With it, forward takes one collective and never waits
            for the device. Without it, one more puts the shards in rank order.
        process_group: The ranks that hold the classes.

    The input may also be a DTensor. Shapes are then those of the whole, `target` and `weight` may
    be plain, the last two arguments are not needed, and the loss is a DTensor.

    >>> sharded_cross_entropy(torch.zeros(2, 80_000).half(), torch.tensor([7, -100]))
    tensor(11.2891, dtype=torch.float16)
    """
    loss = _Loss(True, ignore_index, reduction, label_smoothing)
    return _loss(input, target, weight, loss, class_offset, process_group)


@overridable
def _loss(
    x: Tensor, target: Tensor, weight: Tensor | None, loss: _Loss, offset: int | None, group: Group
) -> Tensor:
    if is_dtensor(x):
        return _loss_of_dtensor(x, target, weight, loss, group)
    return _loss_of_shard(x, target, weight, loss, offset, group)


def _loss_of_dtensor(
    x: Tensor, target: Tensor, weight: Tensor | None, loss: _Loss, group: Group
) -> Tensor:
    of_logits, ignore_index, reduction, smoothing = loss
    logits = Logits(x, shards.class_dim(x), group)
    target = logits.local_target(target, ignore_index)
    if weight is not None:
        _check_weight(x, logits.dim, weight)
    local = logits.shard, target, logits.sharding.local_part("weight", weight, {logits.dim: 0})
    if reduction == "none" or not logits.rows.groups:
        result = _loss_of_shard(*local, loss, logits.offset, logits.classes)
        return logits.per_row(result) if reduction == "none" else logits.replicated(result)

    # The rows are sharded too, so add up the ranks' losses and weights before dividing.
    all_weights = logits.sharding.local_part("weight", weight, {}) if reduction == "mean" else None

    def sums() -> tuple[Tensor, dict[str, float]]:
        summed, dtype = _Loss(of_logits, ignore_index, "sum", smoothing), computed_dtype(x.dtype)
        total = _loss_of_shard(*local, summed, logits.offset, logits.classes, dtype)
        valid = target != ignore_index
        weights = valid if all_weights is None else wide(all_weights)[target * valid] * valid
        settings = checked_options(ignore_index, reduction, smoothing)
        return torch.stack([wide(total), wide(weights.sum())]), settings

    total, total_weight = logits.sum_over_rows(_NAMES[of_logits], sums, 2)
    return logits.replicated(_reduced(total, total_weight, reduction).to(shards.loss_dtype(x)))


def _loss_of_shard(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    loss: _Loss,
    class_offset: int | None,
    group: Ranks,
    dtype: torch.dtype | None = None,
) -> Tensor:
    of_logits, ignore_index, reduction, smoothing = loss
    exchange, dim, chosen = Exchange(x, group, _NAMES[of_logits]), shards.class_dim(x), None
    exchange.shape = shards.row_shape(x, dim)
    try:
        target = shards.checked_target(x, target)
        exchange.settings = checked_options(ignore_index, reduction, smoothing)
        exchange.settings["having class weights"] = weight is not None
        if weight is not None:
            _check_weight(x, dim, weight)
        shards.check_offset(class_offset)
        chosen = route(SOFTMAX, x, target, weight) if of_logits else None
    except FAULTS as error:
        exchange.error = error
    offset = shards.resolve_offset(exchange, dim, class_offset)
    if exchange.error is not None:  # go on with no classes, to send tables of the usual sizes
        rows = shards.row_shape(x, dim)
        x = torch.zeros(*rows[:dim], 0, *rows[dim + 1 :], device=x.device)
        target, weight, chosen = x.new_zeros(rows, dtype=torch.int64), None, None
        ignore_index, smoothing = 0, 0.0

    dtype = dtype or shards.loss_dtype(x)
    if is_fused(x, chosen):
        options = Options(int(offset), int(ignore_index), float(smoothing), reduction, dtype)
        return FusedLoss.apply(x, target, weight, exchange, options)

    valid, width = target != ignore_index, x.shape[dim]
    picked = shards.pick(x.detach() if of_logits else x, dim, target, offset, valid)
    target_weight = wide(picked.owned)
    if weight is not None and width > 0:
        target_weight = torch.where(picked.owned, wide(weight).take(picked.column), 0.0)
    local = [target, picked.value, target_weight]
    if of_logits:
        local += stages.reduce(chosen, x.detach(), valid, dim, weight, smoothing > 0).unbind()

    all_weight = [width] if weight is None else wide(weight).sum(0, keepdim=True)
    ranges, weights, targets, values, target_weights, *softmax = exchange.gather(
        [offset, width], all_weight, *local
    )
    classes = shards.count_classes(ranges)
    shards.check_targets(targets, classes, ignore_index)

    value, target_weight = values.sum(0), target_weights.sum(0)
    if not of_logits:
        losses = -target_weight * collectives.sum_once(wide(picked.value), group, value)
    else:
        losses, terms = cross_entropy_of_rows(
            value, target_weight, weights, classes, smoothing, *softmax
        )
        # Under torch.func the Function raises. Without it, the gradient would silently be zero.
        if needs_grad(x) or transform_active():
            settings = dim, smoothing > 0, chosen, group
            losses = CrossEntropy.apply(settings, losses, x, weight, valid, *picked, *terms)
    losses = select(valid, losses).squeeze(dim)
    if reduction != "none":
        losses = _reduced(losses, target_weight.sum(), reduction)
    return losses.to(dtype)


def _reduced(losses: Tensor, total_weight: Tensor, reduction: str) -> Tensor:
    """The sum, or the mean, which is 0 if nothing has any weight."""
    if reduction == "sum":
        return losses.sum()
    return torch.where(total_weight == 0, 0.0, losses.sum() / nonzero(total_weight))


def checked_options(ignore_index: int, reduction: str, smoothing: float) -> dict[str, float]:
    """The options as numbers, for the ranks to compare."""
    if reduction not in _REDUCTIONS:
        raise ArgumentError(f"reduction must be one of {_REDUCTIONS}: got {reduction!r}.")
    if smoothing is None or not 0 <= smoothing <= 1:
        raise ArgumentError(f"label_smoothing must be between 0 and 1: got {smoothing}.")
    return {
        "ignore_index": shards.checked_ignore_index(ignore_index),
        "reduction (0 is none, 1 mean, 2 sum)": _REDUCTIONS.index(reduction),
        "label_smoothing": float(smoothing),
    }


def _check_weight(x: Tensor, dim: int, weight: Tensor) -> None:
    check_operand("weight", weight, x, any_float=True)
    if weight.shape != (x.shape[dim],):
        raise ArgumentError(
            f"weight must have a value for each of this rank's {x.shape[dim]} classes: got shape "
            f"{tuple(weight.shape)}. Pass this rank's slice."
        )
    if needs_grad(weight):
        raise ArgumentError("weight is not differentiable: got one that requires grad. Detach it.")
