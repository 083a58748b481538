"""`cat`, `stack`, and the ways to cut a tensor into parts."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..calls import Function
from ..executors.lining_up import like
from ..executors.loop import per_sample
from ..executors.moves import appended, concatenated, extended
from ..executors.stock import as_stock, as_stock_or_refused, is_stock
from ..layout import BATCH, has_batch, is_ordinary
from ..plans import Aligned, Call, Composite, Description, Operand
from ..registry import rule
from ..tensor import PaddedTensor, batch_in, dims_of
from .common import PICKS_SAMPLES, along, label_at, labels_of, moves_samples


@rule(torch.cat, torch.concat, torch.concatenate)
def cat(call: Call, /, tensors: Sequence[Operand], dim: int = 0) -> Description:
    tensors = [x for x in tensors if x.dims != ((0,),)] or tensors  # torch skips these
    if len({x.rank for x in tensors}) > 1 or not tensors[0].rank:
        return None
    d = label_at(dim, tensors[0].rank)
    if all(is_ordinary(x.dims[d]) for x in tensors):
        labels = [None if label == d else label for label in labels_of(tensors[0])]
        return Aligned([(x, labels) for x in tensors], labels)
    if len(tensors) == len(call.operands) == 2 and _is_extended(tensors[0], tensors[1], d):
        return Composite(functools.partial(_extended, d + tensors[0].rank))
    joins = _along_the_batch if any(has_batch(x.dims[d]) for x in tensors) else _along_an_axis

    def joined(function: Function, tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return joins([x for x in tensors if type(x) is PaddedTensor or x.shape != (0,)], d)

    return Composite(joined)


def _is_extended(x: Operand, new: Operand, d: int) -> bool:
    if x.layout is None or new.layout is None or (x.layout.axes, new.layout.axes) != (1, 0):
        return False
    dims = list(new.dims)
    dims[d] = x.dims[d]
    is_alike = tuple(dims) == x.dims and not x.layout.is_merged and new.size(d) is not None
    return is_alike and x.dims[0] == (BATCH,) and x.size(d) is None


def _extended(d: int, function: Function, tensors: Any, *args: Any, **kwargs: Any) -> Tensor:
    x, new = tensors
    is_usual = x._batch.count == new._batch.count and not x._batch.is_traced
    return extended(x, new, d) if is_usual else _along_an_axis([x, new], d)


def _along_the_batch(tensors: list[Any], d: int) -> Tensor:
    layout, *others = {getattr(x, "_layout", None) for x in tensors}
    has_samples = layout is not None and layout.axes and layout.dims[d] == (BATCH,)
    if has_samples and not others and not tensors[0]._batch.is_traced:
        return appended(tensors)
    if is_stock(tensors):
        return as_stock(torch.cat, (tensors, d), {}, keeps_rows=False)
    return as_stock_or_refused(torch.cat, (tensors, d), {}, "its batches are not padded alike")


def _along_an_axis(tensors: list[Tensor], d: int) -> Tensor:
    if len(tensors) == 1:
        return tensors[0].clone()
    each = list(map(dims_of, tensors))
    dims = [next((x for x in own if not is_ordinary(x)), own[0]) for own in zip(*each, strict=True)]
    samples = batch_in(tensors)
    batch_dims = [i for i, dim in enumerate(dims) if has_batch(dim)]
    if len(batch_dims) > 1 or any(
        getattr(x, "_batch", samples).count != samples.count for x in tensors
    ):
        return as_stock_or_refused(torch.cat, (tensors, d), {}, "its operands' batches differ")
    result = None
    if all(len(own[d]) == 1 for own in each):
        result = concatenated(tensors, d % len(dims), dims, samples)
    if result is not None:
        return result
    at = batch_dims[0] if batch_dims else None
    return per_sample(torch.cat, ([with_rows(x, at, dims, samples) for x in tensors], d), {}, at)


def with_rows(x: Tensor, d: int | None, dims: list[Any], samples: Any) -> Tensor:
    """`x`, whose dimension `d` holds the batch."""
    own = dims_of(x)
    if d is None or has_batch(own[d]):
        return x
    own[d] = dims[d]
    cut = like(x, own, samples)
    return x if cut is None else cut


@rule("stack")
def stack(call: Call, /, tensors: Sequence[Operand], dim: int = 0) -> Description:
    if len({x.rank for x in tensors}) > 1:
        return None
    result, d = labels_of(tensors[0]), label_at(dim, tensors[0].rank + 1)
    result.insert(len(result) + 1 + d, None)
    return Aligned([(x, labels_of(x)) for x in tensors], result)


@rule("split split_with_sizes chunk tensor_split")
def split(call: Call, /, input: Operand, *args: Any, dim: int = 0, **kwargs: Any) -> Description:
    d = label_at(args[1] if args[1:] else dim, input.rank)
    if len(call.operands) > 1 or not input.rank:
        return None
    return PICKS_SAMPLES if moves_samples(input, [d]) else along(input, [d], False, picks=True)


@rule("unbind")
def unbind(call: Call, /, input: Operand, dim: int = 0) -> Description:
    d = label_at(dim, input.rank)
    if input.rank and moves_samples(input, [d]):
        return PICKS_SAMPLES
    labels = labels_of(input)
    return Aligned([(input, labels)], [label for label in labels if label != d], picks=True)
