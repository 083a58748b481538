"""Losses, which see the valid positions of all samples, and the heads of `isonorm.distributed`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm.distributed._heads import base, modules

from ..calls import (
    Arguments,
    Function,
    Keywords,
    effects_of,
    name_of,
    reduction_in,
    replaced,
    values_in,
)
from ..errors import refuse
from ..executors.lining_up import like
from ..executors.loop import per_sample
from ..executors.stock import as_stock_or_refused, stock_form
from ..layout import BATCH, has_batch_axis, is_ordinary
from ..plans import Aligned, Composite, Description, Operand, RuleContext, Var
from ..registry import composite, rule
from ..size import Size
from ..tensor import PaddedTensor, batch_in, dims_of, from_data, with_batch_dim
from .labels import broadcasting, labels_of, unary

_POINTWISE = """
    l1_loss mse_loss smooth_l1_loss huber_loss binary_cross_entropy soft_margin_loss kl_div
    binary_cross_entropy_with_logits poisson_nll_loss hinge_embedding_loss margin_ranking_loss
"""
_OF_ROWS = """
    cosine_embedding_loss multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss
    triplet_margin_loss gaussian_nll_loss
"""


def _lacks_batch(call: RuleContext) -> bool:
    return not any(has_batch_axis(dim) for x in call.operands for dim in x.dims)


def _reduces(call: RuleContext, args: Arguments, kwargs: Keywords) -> bool:
    return effects_of(getattr(F, call.name)).sees_all_samples(args, kwargs)


def _with_samples_as_rows(function: Function, *args: object, **kwargs: object) -> Tensor:
    """For operands without a batch dimension, such as `x.max()`."""
    first = next(x for x in values_in(args, [*kwargs.values()]) if type(x) is PaddedTensor)
    is_row = first.dim() < (2 if name_of(function) in ("cross_entropy", "nll_loss") else 1)

    def as_rows(x: object) -> object:
        if type(x) is not PaddedTensor:
            return x
        return with_batch_dim(x) if is_row else with_batch_dim(x).flatten(0, 1)

    own_args, kwargs = replaced(as_rows, args, kwargs)
    return function(*own_args, **kwargs)


@rule(*[getattr(F, name) for name in _POINTWISE.split()])
def pointwise(call: RuleContext, *args: object, **kwargs: object) -> Description:
    if not _reduces(call, args, kwargs):
        return broadcasting(call.operands)
    if _lacks_batch(call):
        return Composite(_with_samples_as_rows)
    if kwargs.get("reduction") == "batchmean":
        return Composite(_batch_mean)
    return broadcasting(call.operands, result=[], joins=True)


def _batch_mean(function: Function, input: Tensor, *args: object, **kwargs: object) -> Tensor:
    return function(input, *args, **kwargs | {"reduction": "sum"}) / len(input)


@rule(F.cross_entropy, F.nll_loss, sizes=True)
def classification(
    call: RuleContext, input: Operand, target: Operand, *args: object, **kwargs: object
) -> Description:
    reduces = _reduces(call, (input, target, *args), kwargs)
    if reduces and _lacks_batch(call):
        return Composite(_with_samples_as_rows)
    if reduces and input.dims[0] == (BATCH,) and input.rank == 2 and input.size(1) is None:
        return Composite(_over_positions)
    rows = labels_of(input.rank - 1)
    has_classes = input.rank > 1 and input.size(1) is not None
    fits = has_classes and target.rank in (input.rank, len(rows))
    if not fits or isinstance(kwargs.get("ignore_index"), Var):
        return Composite(_of_rows) if reduces else None
    logits = [*rows[:1], None, *rows[1:]]
    operands = [(input, logits), (target, logits if target.rank == input.rank else rows)]
    return Aligned(operands, [] if reduces else rows, joins=True)


def _over_positions(
    function: Function, input: PaddedTensor, target: Any, **kwargs: object
) -> Tensor:
    """The classes are each sample's positions, as for the start of an answer."""
    target = like(target, dims_of(input)[: target.dim()], input._batch)
    if target is None or kwargs.get("weight") is not None or input._batch.alone:
        refuse("a loss over padded classes needs the whole batch, its targets, and no weights")
    unreduced = kwargs | {"reduction": "none", "size_average": None, "reduce": None}
    total = per_sample(function, (input, target), unreduced, 0).sum(0)
    if reduction_in(kwargs) == "sum":
        return total
    is_index = target.dim() == 1
    return total / ((target != kwargs["ignore_index"]).sum(0) if is_index else len(target))


def _of_rows(function: Function, *args: object, **kwargs: object) -> Tensor:
    why = "a loss over the batch needs its classes or features on an unpadded dimension"
    return as_stock_or_refused(function, args, kwargs, why)


@rule(*[getattr(F, name) for name in _OF_ROWS.split()])
def of_rows(call: RuleContext, *args: object, **kwargs: object) -> Description:
    if not _reduces(call, args, kwargs):
        return None
    return Composite(_with_samples_as_rows if _lacks_batch(call) else _of_rows)


@composite(F.ctc_loss)
def ctc_loss(
    function: Function, log_probs: Tensor, targets: Tensor, *lengths: object, **kwargs: object
) -> Tensor:
    """It takes lengths itself, and so gets the padded batch."""

    def plain(x: object) -> Any:
        if isinstance(x, list | tuple):  # [T] or [T] * N stands for each sample's own
            return list(x[0].each) if x and type(x[0]) is Size else x
        if type(x) is not PaddedTensor:
            return x
        return stock_form(x) if x._layout.data_is_stock else x.filled()

    if batch_in(values_in(log_probs, targets, lengths)).alone and kwargs["reduction"] != "none":
        refuse("it calls ctc_loss, which must see the whole batch")
    frames, labels = map(plain, lengths)
    if type(log_probs) is PaddedTensor and log_probs._layout.axes:
        given = torch.as_tensor(frames).flatten().cpu()
        if log_probs._layout.dims[1:2] != ((BATCH,),) or bool((given > log_probs.lengths).any()):
            refuse(
                "ctc_loss needs (T, N, C) log-probabilities, and input_lengths that they have",
                "Pass log_probs.lengths as input_lengths.",
            )
    frames, labels = (n.flatten() if isinstance(n, Tensor) else n for n in (frames, labels))
    return function(plain(log_probs), plain(targets), frames, labels, **kwargs)


@composite(base.loss_of)
def head_loss(function: Function, x: Tensor, target: object, head: base.Head) -> Tensor:
    samples, features, targets = batch_in([x, target]), None, None
    if isinstance(target, Tensor) and target.dim() == x.dim() - 1:
        *own, last = dims_of(x)
        if not is_ordinary(last):
            refuse("a head needs its features on the last dimension, which is padded", "Move them.")
        rows = [b if is_ordinary(a) else a for a, b in zip(own, dims_of(target), strict=True)]
        features, targets = like(x, [*rows, last], samples), like(target, rows, samples)
    if features is None or targets is None:
        refuse("a head needs a target for each position of its features", "Pass it through pad.")
    losses = function(features._data, targets._data, head)
    return (
        from_data(losses, targets._layout, targets._batch) if head.reduction == "none" else losses
    )


@rule(base.topk_of)
def head_topk(x: Operand, k: int, head: base.Head) -> Description:
    labels = [*labels_of(x)[:-1], None]
    return Aligned([(x, labels)], labels)


@rule(modules.embedding_of)
def head_embedding(ids: Operand, head: base.Head) -> Description:
    return unary(ids, [*labels_of(ids), None])
