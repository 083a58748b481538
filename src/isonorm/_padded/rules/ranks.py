"""The synced norms and the heads of `isonorm.distributed`."""

from typing import Any

import torch
from torch import Tensor

from isonorm._core.masks import checked_mask
from isonorm._ops import row
from isonorm._ops.steps import split
from isonorm.distributed import _norms
from isonorm.distributed._heads import base, modules

from ..errors import Refusal
from ..padding import Padding, is_ordinary, joined
from ..registry import Function, rule
from ..tensor import PaddedTensor, dims_of, filled, plain, wrap, wrap_view
from .common import zero_filled
from .norms import channel_norm, per_sample_norm, row_norm

rule(_norms.batch_norm)(channel_norm)
rule(_norms.group_norm)(per_sample_norm)


@rule(_norms.row_norm)
def synced_row_norm(function: Function, x: Tensor, mask: Any, *args: Any) -> Tensor:
    if isinstance(x, PaddedTensor) and mask is not None:  # it may lack the normalized dimensions
        dims = row.normalized_dims(plain(x), *split(args)[0][-4:-2])[0]
        mask = checked_mask(x, zero_filled(mask), dims)
    return row_norm(function, x, mask, *args)


def _rows_of(x: Tensor) -> list[Any]:
    *rows, features = dims_of(x)
    if not is_ordinary(features):
        raise Refusal("its features, on the last dimension, hold padding", "Move them there.")
    return rows


@rule(base.loss_of)
def head_loss(function: Function, x: Tensor, target: Any, head: Any) -> Tensor:
    """Padding is ignored, so the head never reads it."""
    if x.dim() == 0 or not isinstance(target, Tensor) or target.shape != x.shape[:-1]:
        return function(plain(x), plain(target), head)  # for an error that all ranks hear of
    rows = [joined(a, b) for a, b in zip(_rows_of(x), dims_of(target), strict=True)]
    if not (target.is_floating_point() or target.dtype == torch.bool):
        target = filled(wrap_view(target.long(), Padding(rows)), head.ignore_index)
    losses = function(plain(x), plain(target), head)
    return wrap(losses, rows) if head.reduction == "none" else losses


@rule(base.topk_of)
def head_topk(function: Function, x: Tensor, k: int, head: Any) -> tuple[Tensor, ...]:
    dims = [*_rows_of(x), ()]
    return tuple(wrap(result, dims) for result in function(filled(x, 0), k, head))


@rule(modules.embedding_of)
def head_embedding(function: Function, ids: Tensor, head: Any) -> Tensor:
    return wrap(function(filled(ids, 0), head), [*dims_of(ids), ()])
