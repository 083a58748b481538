"""Attention, in which each sample meets only itself."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._core.devices import stream_of
from isonorm._internals.tensors import is_plain

from ..batch import ANY
from ..calls import Function
from ..executors.lining_up import like
from ..plans import Call, Description, Group, Operand
from ..registry import composite, rule
from ..tensor import PaddedTensor, dims_of
from . import varlen
from .common import body_of, labels_of
from .products import product

_SOFTMAX = 30  # what the softmax of one score costs, in multiply-adds
_BLOCK = 5_000_000  # and what cutting three operands for one more block does, beyond the usual one


@rule(F.scaled_dot_product_attention)
def attention(
    call: Call,
    /,
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Description:
    rank = max(x.rank for x in call.operands)
    if min(query.rank, key.rank, value.rank) < 2 or None in (query.size(-1), value.size(-1)):
        return None
    leading = labels_of(rank)[:-2]
    operands = [
        (x, [*labels_of(x)[:-2], *last][-x.rank :] if x.rank else [])
        for x, last in zip((query, key, value, attn_mask), ("qd", "kd", "kd", "qk"), strict=True)
        if x is not None
    ]
    if is_causal and (len(query.dims[-2]) > 1 or len(key.dims[-2]) > 1):
        return None
    # The causal mask hides the padding from the valid queries, if no key comes after the last.
    hides_padding = is_causal and query.dims[-2] == key.dims[-2]

    def padded(group: Group, function: Function, *args: Any, **kwargs: Any) -> Tensor:
        if hides_padding or not group.is_padded(key):
            return function(*args, **kwargs)
        named = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | kwargs
        q, k, mask = named["query"], named["key"], named.get("attn_mask")

        def bias() -> Tensor:
            valid = group.mask(key, k.device).mT
            return q.new_zeros(valid.shape).masked_fill(~valid, -torch.inf)

        if mask is None and not is_causal:  # torch would turn a bool mask into this in every call
            mask = group.table(key, (q.dtype, stream_of(q.device)), bias)
            return function(q, k, named["value"], mask, dropout_p, **options)
        valid = group.mask(key, k.device).mT
        if is_causal:
            valid = valid & valid.new_ones(q.shape[-2], k.shape[-2]).tril()
        if mask is not None:
            valid = mask & valid if mask.dtype == torch.bool else mask.where(valid, -torch.inf)
        return function(q, k, named["value"], valid, dropout_p, **options)

    def shortcut(function: Function, *args: Any, **kwargs: Any) -> Tensor | None:
        return varlen.attention(args[:3], dropout_p, is_causal, **options) if args[2:] else None

    description = product(
        operands, [*leading, "q", "d"], leading=leading, joins=False, padded=padded, fill=ANY
    )
    description.setup = _BLOCK
    description.along = ["q", "k"] if is_causal else ["k"]
    description.work += description.work + description.work * _SOFTMAX // query.dims[-1][0]
    description.fills = {} if attn_mask is None else {attn_mask: 1}  # no row is hidden whole
    if attn_mask is None and 0 <= dropout_p < 1 and (hides_padding or not is_causal):
        description.shortcut = shortcut if call.operands[:3] == [query, key, value] else None
    return description


_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)


@composite(F.multi_head_attention_forward)
def multi_head(function: Function, *args: Any, **kwargs: Any) -> Any:
    """torch's own code, once its plain masks have the sizes of the batch."""
    named = _MULTI_HEAD.bind(*args, **kwargs).arguments
    query, key = dims_of(named["query"]), dims_of(named["key"])
    samples = next(x._batch for x in named.values() if type(x) is PaddedTensor)
    if len(query) == len(key) == 3:
        heads = (*query[1], named["num_heads"])
        shapes = {"key_padding_mask": [query[1], key[0]], "attn_mask": [heads, query[0], key[0]]}
        for name, dims in shapes.items():
            mask = named.get(name)
            if (
                is_plain(mask)
                and mask.dim() >= 2
                and any(type(f) is not int for d in dims[-mask.dim() :] for f in d)
            ):
                cut = like(mask, dims[-mask.dim() :], samples)
                named[name] = mask if cut is None else cut
    return body_of(function)(**named)
