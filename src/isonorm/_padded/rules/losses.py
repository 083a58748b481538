"""Losses, which see the valid positions of all samples, and the heads of `isonorm.distributed`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm.distributed._heads import base, modules

from ..calls import Function, effects_of, name_of, replaced, values_in
from ..errors import refuse
from ..executors.lining_up import like
from ..executors.loop import per_sample
from ..executors.stock import as_stock_or_refused, stock_form
from ..layout import BATCH, has_batch, is_ordinary
from ..plans import Aligned, Call, Composite, Description, Operand, Var
from ..registry import composite, rule
from ..size import Size
from ..tensor import PaddedTensor, batch_in, dims_of, with_batch_dim, wrapped
from .common import broadcasting, labels_of

_POINTWISE = """
    l1_loss mse_loss smooth_l1_loss huber_loss binary_cross_entropy soft_margin_loss kl_div
    binary_cross_entropy_with_logits poisson_nll_loss hinge_embedding_loss margin_ranking_loss
"""
_OF_ROWS = """
    cosine_embedding_loss multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss
    triplet_margin_loss gaussian_nll_loss
"""


def _functions(names: str) -> list[Function]:
    return [getattr(F, name) for name in names.split()]


def _lacks_batch(call: Call) -> bool:
    return not any(has_batch(dim) for x in call.operands for dim in x.dims)


def _reduces(call: Call, args: Any, kwargs: Any) -> bool:
    function = getattr(F, call.name)
    return effects_of(function).sees_all_samples(args, kwargs)


def _with_samples_as_rows(function: Function, *args: Any, **kwargs: Any) -> Tensor:
    """For operands without a batch dimension, such as `x.max()`."""
    first = next(x for x in values_in(args, [*kwargs.values()]) if type(x) is PaddedTensor)
    is_row = first.dim() < (2 if name_of(function) in ("cross_entropy", "nll_loss") else 1)

    def as_rows(x: Any) -> Any:
        if type(x) is not PaddedTensor:
            return x
        return with_batch_dim(x) if is_row else with_batch_dim(x).flatten(0, 1)

    own_args, kwargs = replaced(as_rows, args, kwargs)
    return function(*own_args, **kwargs)


@rule(*_functions(_POINTWISE))
def pointwise(call: Call, /, *args: Any, **kwargs: Any) -> Description:
    if not _reduces(call, args, kwargs):
        return broadcasting(call.operands)
    if _lacks_batch(call):
        return Composite(_with_samples_as_rows)
    if kwargs.get("reduction") == "batchmean":
        return Composite(_batch_mean)
    return broadcasting(call.operands, result=[], joins=True)


def _batch_mean(function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return function(input, *args, **kwargs | {"reduction": "sum"}) / len(input)


@rule(F.cross_entropy, F.nll_loss, sizes=True)
def classification(
    call: Call, /, input: Operand, target: Operand, *args: Any, **kwargs: Any
) -> Description:
    reduces = _reduces(call, (input, target, *args), kwargs)
    if reduces and _lacks_batch(call):
        return Composite(_with_samples_as_rows)
    if reduces and input.dims[0] == (BATCH,) and input.rank == 2 and input.size(1) is None:
        return Composite(_over_positions)
    if isinstance(kwargs.get("ignore_index"), Var):
        return Composite(_of_rows) if reduces else None
    rows = labels_of(input.rank - 1)
    logits = [*rows[:1], None, *rows[1:]]
    if input.rank < 2 or input.size(1) is None or target.rank not in (input.rank, len(rows)):
        return Composite(_of_rows) if reduces else None
    operands = [(input, logits), (target, logits if target.rank == input.rank else rows)]
    return Aligned(operands, [] if reduces else rows, joins=True)


def _over_positions(function: Function, input: Any, target: Any, **kwargs: Any) -> Tensor:
    """The classes are each sample's positions, as for the start of an answer."""
    target = like(target, dims_of(input)[: target.dim()], input._batch)
    if target is None or kwargs.get("weight") is not None or input._batch.alone:
        refuse("a loss over padded classes needs the whole batch, its targets, and no weights")
    total = per_sample(function, (input, target), kwargs | {"reduction": "none"}, 0).sum(0)
    if kwargs.get("reduction", "mean") == "sum":
        return total
    is_index = target.dim() == 1
    return total / ((target != kwargs["ignore_index"]).sum(0) if is_index else len(target))


def _of_rows(function: Function, *args: Any, **kwargs: Any) -> Tensor:
    why = "a loss over the batch needs its classes or features on an unpadded dimension"
    return as_stock_or_refused(function, args, kwargs, why)


@rule(*_functions(_OF_ROWS))
def of_rows(call: Call, /, *args: Any, **kwargs: Any) -> Description:
    if not _reduces(call, args, kwargs):
        return None
    return Composite(_with_samples_as_rows if _lacks_batch(call) else _of_rows)


@composite(F.ctc_loss)
def ctc_loss(
    function: Function, log_probs: Any, targets: Any, *lengths: Any, **kwargs: Any
) -> Tensor:
    """It takes lengths itself, and so gets the padded batch."""

    def plain(x: Any) -> Any:
        if isinstance(x, list | tuple):  # [T] or [T] * N stands for each sample's own
            return list(x[0].each) if x and type(x[0]) is Size else x
        if type(x) is not PaddedTensor:
            return x
        return stock_form(x) if x._layout.is_stock else x.filled()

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


def _rows_of(x: Any, other: Any = None) -> list[Any]:
    *rows, features = dims_of(x)
    if not is_ordinary(features):
        refuse("a head needs its features on the last dimension, which is padded", "Move them.")
    pairs = zip(rows, rows if other is None else dims_of(other), strict=True)
    return [b if is_ordinary(a) else a for a, b in pairs]


@composite(base.loss_of)
def head_loss(function: Function, x: Any, target: Any, head: Any) -> Tensor:
    samples, cut = batch_in([x, target]), None
    if isinstance(target, Tensor) and target.dim() == x.dim() - 1:
        rows = _rows_of(x, target)
        x, cut = (
            like(x, [*rows, dims_of(x)[-1]], samples) if x.dim() else x,
            like(target, rows, samples),
        )
    if x is None or cut is None:
        refuse("a head needs a target for each position of its features", "Pass it through pad.")
    losses = function(x._data, cut._data, head)
    return wrapped(losses, cut._layout, cut._batch) if head.reduction == "none" else losses


@rule(base.topk_of)
def head_topk(call: Call, /, x: Operand, k: int, head: Any) -> Description:
    labels = [*labels_of(x)[:-1], None]
    return Aligned([(x, labels)], labels)


@rule(modules.embedding_of)
def head_embedding(call: Call, /, ids: Operand, head: Any) -> Description:
    return Aligned([(ids, labels_of(ids))], [*labels_of(ids), None])
