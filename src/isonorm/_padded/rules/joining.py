"""`cat`, `stack`, and the ways to cut a tensor into parts."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..batch import Batch
from ..calls import Function
from ..executors.lining_up import like
from ..executors.loop import per_sample
from ..executors.moves import append_positions, cat_positions, cat_samples
from ..executors.stock import as_stock, as_stock_or_refused, is_stock
from ..layout import BATCH, Dim, has_batch_axis, is_ordinary
from ..plans import Aligned, Composite, Description, Operand, RuleContext
from ..registry import rule
from ..tensor import PaddedTensor, batch_in, dims_of
from .common import moves_samples, picked_samples
from .labels import along, label_at, labels_except, labels_of, unary


@rule(torch.cat, torch.concat, torch.concatenate)
def cat(call: RuleContext, tensors: Sequence[Operand], dim: int = 0) -> Description:
    tensors = [x for x in tensors if x.dims != ((0,),)] or tensors  # torch skips these
    if len({x.rank for x in tensors}) > 1 or not tensors[0].rank:
        return None
    d = label_at(dim, tensors[0].rank)
    if all(is_ordinary(x.dims[d]) for x in tensors):
        labels = labels_except(tensors[0], [d])
        return Aligned([(x, labels) for x in tensors], labels)
    if len(tensors) == len(call.operands) == 2 and _is_extended(tensors[0], tensors[1], d):
        return Composite(functools.partial(_extended, d + tensors[0].rank))
    join = _along_the_batch if any(has_batch_axis(x.dims[d]) for x in tensors) else _along_an_axis

    def joined(function: Function, tensors: Sequence[Tensor], *_: object, **__: object) -> Tensor:
        return join([x for x in tensors if type(x) is PaddedTensor or x.shape != (0,)], d)

    return Composite(joined)


def _is_extended(x: Operand, new: Operand, d: int) -> bool:
    """Whether every sample of `x` gets the same number of new positions, as a cache does."""
    if x.layout is None or new.layout is None or (x.layout.axes, new.layout.axes) != (1, 0):
        return False
    dims = list(new.dims)
    dims[d] = x.dims[d]
    is_alike = tuple(dims) == x.dims and not x.layout.is_merged and new.size(d) is not None
    return is_alike and x.dims[0] == (BATCH,) and x.size(d) is None


def _extended(
    d: int, function: Function, tensors: list[PaddedTensor], *_: object, **__: object
) -> Tensor:
    x, new = tensors
    is_usual = x._batch.count == new._batch.count and not x._batch.is_traced
    return append_positions(x, new, d) if is_usual else _along_an_axis([x, new], d)


def _along_the_batch(tensors: list[Any], d: int) -> Tensor:
    layout, *others = {getattr(x, "_layout", None) for x in tensors}
    has_samples = layout is not None and layout.axes and layout.dims[d] == (BATCH,)
    if has_samples and not others and not tensors[0]._batch.is_traced:
        return cat_samples(tensors)
    if is_stock(tensors):
        return as_stock(torch.cat, (tensors, d), {}, keeps_rows=False)
    return as_stock_or_refused(torch.cat, (tensors, d), {}, "its batches are not padded alike")


def _along_an_axis(tensors: Sequence[Tensor], d: int) -> Tensor:
    if len(tensors) == 1:
        return tensors[0].clone()
    each = list(map(dims_of, tensors))
    dims = [next((x for x in own if not is_ordinary(x)), own[0]) for own in zip(*each, strict=True)]
    samples = batch_in(tensors)
    batch_dims = [i for i, dim in enumerate(dims) if has_batch_axis(dim)]
    counts = {x._batch.count for x in tensors if type(x) is PaddedTensor}
    if len(batch_dims) > 1 or len(counts) > 1:
        return as_stock_or_refused(torch.cat, (tensors, d), {}, "its operands' batches differ")
    if all(len(own[d]) == 1 for own in each):
        result = cat_positions(tensors, d % len(dims), dims, samples)
        if result is not None:
            return result
    at = batch_dims[0] if batch_dims else None
    if at is not None:
        tensors = [_with_batch(x, at, dims[at], samples) for x in tensors]
    return per_sample(torch.cat, (tensors, d), {}, at)


def _with_batch(x: Tensor, d: int, dim: Dim, samples: Batch) -> Tensor:
    """`x` with `dim`, which holds the batch, as its dimension `d`, if it fits."""
    dims = dims_of(x)
    if has_batch_axis(dims[d]):
        return x
    dims[d] = dim
    cut = like(x, dims, samples)
    return x if cut is None else cut


@rule("stack")
def stack(tensors: Sequence[Operand], dim: int = 0) -> Description:
    if len({x.rank for x in tensors}) > 1:
        return None
    labels, rank = labels_of(tensors[0]), tensors[0].rank + 1
    d = rank + label_at(dim, rank)
    return Aligned([(x, labels) for x in tensors], [*labels[:d], None, *labels[d:]])


@rule("split split_with_sizes chunk tensor_split")
def split(
    call: RuleContext, input: Operand, sizes: object = (), dim: int = 0, **_: object
) -> Description:
    d = label_at(dim, input.rank)
    if len(call.operands) > 1 or not input.rank:
        return None
    if moves_samples(input, [d]):
        return Composite(picked_samples)
    return along(input, [d], keeps_size=False, picks=True)


@rule("unbind")
def unbind(input: Operand, dim: int = 0) -> Description:
    d = label_at(dim, input.rank)
    if input.rank and moves_samples(input, [d]):
        return Composite(picked_samples)
    return unary(input, [label for label in labels_of(input) if label != d], picks=True)
