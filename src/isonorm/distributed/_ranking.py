"""The best classes among those of all ranks. Ties go to the lowest class, and NaN ranks first."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from isonorm._core import collectives
from isonorm._core.collectives import Group, Ranks
from isonorm._core.devices import wide_dtype
from isonorm._core.errors import ArgumentError
from isonorm._core.statistics import wide
from isonorm._core.values import require
from isonorm._internals.tensors import is_dtensor
from isonorm._ops.checks import check_input, checked_dim
from isonorm._ops.overrides import overridable

from . import _shards as shards
from ._dtensor.logits import Logits
from ._exchange import FAULTS, Exchange

_NO_CLASS = 2**52  # fills up a shard of fewer than k classes, and loses every tie


def sharded_topk(
    input: Tensor,
    k: int,
    dim: int = 1,
    *,
    class_offset: int | None = None,
    process_group: Group = None,
) -> tuple[Tensor, Tensor]:
    """The `k` largest values along `dim` over all ranks, in descending order, and their classes.

    Every rank gets the same result, and the values are differentiable, counted once. `k` may exceed
    a shard's width. `class_offset` is as in `sharded_cross_entropy`.

    >>> sharded_topk(torch.tensor([[1.0, 5.0, 5.0, 3.0]]), 3)
    (tensor([[5., 5., 3.]]), tensor([[1, 2, 3]]))
    """
    return _topk(input, k, dim, class_offset, process_group)


def sharded_accuracy(
    input: Tensor,
    target: Tensor,
    topk: Sequence[int] = (1,),
    *,
    ignore_index: int = -100,
    class_offset: int | None = None,
    process_group: Group = None,
) -> Tensor:
    """For each k in `topk`, the fraction of targets among the k best classes of all ranks.

    Arguments are as in `sharded_cross_entropy`. With no target but `ignore_index` it is 0.

    >>> logits = torch.tensor([[3.0, 2.0, 1.0], [3.0, 2.0, 1.0]])
    >>> sharded_accuracy(logits, torch.tensor([0, 1]), topk=(1, 2))
    tensor([0.5000, 1.0000])
    """
    correct, counted = count_correct(input, target, topk, ignore_index, class_offset, process_group)
    return (wide(correct) / counted.clamp_min(1)).float()


@overridable
def _topk(
    x: Tensor, k: int, dim: int, class_offset: int | None, group: Ranks
) -> tuple[Tensor, Tensor]:
    if is_dtensor(x):
        logits = Logits(x, checked_dim(x, dim), group)
        values, classes = _topk(logits.shard, k, dim, logits.offset, logits.classes)
        return logits.per_row(values, keepdim=True), logits.per_row(classes, keepdim=True)
    exchange = Exchange(x, group, "sharded_topk")
    try:
        check_input(x)
        if x.dim() == 0 or operator.index(k) < 0:
            raise ArgumentError(
                f"top-k needs k ≥ 0 and a dimension of classes: got k={k} for shape "
                f"{tuple(x.shape)}."
            )
        dim = checked_dim(x, dim)
        shards.check_offset(class_offset)
        exchange.settings = {"k": k, "dim": dim}
    except FAULTS as error:
        exchange.error, k = error, k if isinstance(k, int) else 0
    offset = shards.resolve_offset(exchange, dim, class_offset)
    values, classes, total, _ = _best(exchange, dim, k, offset)
    rule = "k must not exceed the classes of all ranks"
    require(total >= k, torch.full_like(total, k), rule, "Lower k.")
    own = shards.pick(x, dim, classes, offset).value
    return collectives.sum_once(own, group, values.to(x.dtype)), classes


@overridable
def count_correct(
    x: Tensor,
    target: Tensor,
    topk: Sequence[int],
    ignore_index: int,
    class_offset: int | None,
    group: Ranks,
) -> tuple[Tensor, Tensor]:
    """How many targets are among the best k, for each k, and how many are not ignored."""
    if is_dtensor(x):
        logits, listed = Logits(x, shards.class_dim(x), group), _listed(topk)
        local = logits.shard, logits.local_target(target, ignore_index), topk, ignore_index

        def counts() -> tuple[Tensor, dict[str, float]]:
            correct, counted = count_correct(*local, logits.offset, logits.classes)
            return wide(torch.cat([correct, counted[None]])), _settings(listed, ignore_index)

        totals = logits.sum_over_rows("sharded_accuracy", counts, len(listed) + 1).long()
        return logits.replicated(totals[:-1]), logits.replicated(totals[-1])
    exchange, dim = Exchange(x, group, "sharded_accuracy"), shards.class_dim(x)
    ks: list[int] = []
    try:
        ks = _listed(topk)
        if not ks or min(ks) < 1:
            raise ArgumentError(f"topk must be one or more positive integers: got {topk}.")
        target = shards.checked_target(x, target)
        shards.check_offset(class_offset)
        exchange.settings = _settings(ks, ignore_index)
    except FAULTS as error:
        exchange.error, target = error, torch.zeros(shards.row_shape(x, dim), device=x.device)
    most = max([0, *ks])
    offset = shards.resolve_offset(exchange, dim, class_offset)
    _, classes, total, (targets,) = _best(exchange, dim, most, offset, target)
    shards.check_targets(targets, total, ignore_index)
    valid = target != ignore_index
    hits = (classes == target) & valid
    return torch.stack([hits.narrow(dim, 0, k).sum() for k in ks]), valid.sum()


def _settings(ks: list[int], ignore_index: int) -> dict[str, float]:
    return {
        "ignore_index": shards.checked_ignore_index(ignore_index),
        "the largest of topk": max(ks),
        "topk (a checksum)": collectives.digest("topk", ks),
    }


def _listed(topk: Sequence[int] | int) -> list[int]:
    return [operator.index(k) for k in (topk if isinstance(topk, Sequence) else [topk])]


def _best(
    exchange: Exchange, dim: int, k: int, offset: int, *extra: Tensor
) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
    """The best values, their classes, the number of classes, and every rank's `extra`."""
    x, width = exchange.x.detach(), 0 if exchange.error else exchange.x.shape[dim]
    local = candidates(x, dim, k, offset, blank=exchange.error is not None)
    exchange.shape = local[0].shape
    ranges, values, classes, *rest = exchange.gather([offset, width], *local, *extra)
    return *best_of(values, classes, dim, k), shards.count_classes(ranges), rest


def candidates(
    x: Tensor, dim: int, k: int, offset: int, blank: bool = False
) -> tuple[Tensor, Tensor]:
    """The k largest values of a shard or a tile, in `wide_dtype`, and their classes, unsorted.

    A rank with a fault sends `blank` ones, which lose to any real class.
    """
    shape = (*x.shape[:dim], max(k, 0), *x.shape[dim:][1:])
    values = torch.full(shape, -torch.inf, dtype=wide_dtype(x.device), device=x.device)
    classes = torch.full_like(values, _NO_CLASS, dtype=torch.int64)
    count = 0 if blank else min(k, x.shape[dim])
    if count > 0:
        index = _local_best(x, dim, count)
        values.narrow(dim, 0, count).copy_(x.gather(dim, index))
        classes.narrow(dim, 0, count).copy_(index + offset)
    return values, classes


def best_of(values: Tensor, classes: Tensor, dim: int, k: int) -> tuple[Tensor, Tensor]:
    """The k best of several sets of candidates, which are stacked on a new first dimension."""
    classes, by_class = torch.cat(classes.long().unbind(), dim).sort(dim=dim)
    values = torch.cat(values.unbind(), dim).gather(dim, by_class)
    best = values.argsort(dim=dim, descending=True, stable=True).narrow(dim, 0, k)
    return values.gather(dim, best), classes.gather(dim, best)


def _local_best(x: Tensor, dim: int, k: int) -> Tensor:
    """The indices of the k largest values.

    `torch.topk` breaks ties arbitrarily. So it finds only the k-th value, and a second `topk` takes
    all larger ones and then the earliest that tie with it.
    """
    last, width = x.topk(k, dim).values.narrow(dim, k - 1, 1), x.shape[dim]
    tied = (x == last) | (x.isnan() & last.isnan())
    ahead = ~(x <= last) & ~last.isnan()
    earliness = torch.arange(width, 0, -1, device=x.device).view(-1, *[1] * (x.dim() - dim - 1))
    return torch.where(ahead, width + 1, torch.where(tied, earliness, 0)).topk(k, dim).indices
