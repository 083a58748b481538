"""Attention, in which each sample meets only itself."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._core.devices import stream_key
from isonorm._internals.tensors import is_plain

from ..batch import ANY
from ..calls import Function
from ..executors.lining_up import like
from ..plans import Aligned, Description, Operand, PaddedBlock, RuleContext
from ..registry import composite, rule
from ..tensor import PaddedTensor, dims_of
from . import varlen
from .common import body_of
from .labels import labels_of
from .products import multiply_adds

# Costs, in multiply-adds.
_SOFTMAX = 30  # of one score
_BLOCK = 5_000_000  # of padding three operands, and not one, for one more block
_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)


@rule(F.scaled_dot_product_attention)
def attention(
    call: RuleContext,
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Description:
    if min(query.rank, key.rank, value.rank) < 2 or None in (query.size(-1), value.size(-1)):
        return None
    if is_causal and (len(query.dims[-2]) > 1 or len(key.dims[-2]) > 1):
        return None
    # If queries and keys are equally long, the causal mask hides the padding from valid queries.
    hides_padding = is_causal and query.dims[-2] == key.dims[-2]

    def padded(block: PaddedBlock, function: Function, *args: Tensor, **kwargs: Tensor) -> Tensor:
        if hides_padding or not block.is_padded(key):
            return function(*args, **kwargs)
        named = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | kwargs
        q, k, mask = named["query"], named["key"], named.get("attn_mask")

        def bias() -> Tensor:
            valid = block.mask(key, k.device).mT
            return q.new_zeros(valid.shape).masked_fill(~valid, -torch.inf)

        if mask is None and not is_causal:  # torch would turn a bool mask into this in every call
            mask = block.table(key, (q.dtype, stream_key(q.device)), bias)
            return function(q, k, named["value"], mask, dropout_p, **options)
        valid = block.mask(key, k.device).mT
        if is_causal:
            valid = valid & valid.new_ones(q.shape[-2], k.shape[-2]).tril()
        if mask is not None:
            valid = mask & valid if mask.dtype == torch.bool else mask.where(valid, -torch.inf)
        return function(q, k, named["value"], valid, dropout_p, **options)

    def flash(function: Function, *args: Tensor, **kwargs: object) -> Tensor | None:
        return varlen.attention(args[:3], dropout_p, is_causal, **options) if args[2:] else None

    may_flash = attn_mask is None and 0 <= dropout_p < 1 and (hides_padding or not is_causal)
    operands = [
        (x, [*labels_of(x)[:-2], *last][-x.rank :] if x.rank else [])
        for x, last in ((query, "qd"), (key, "kd"), (value, "kd"), (attn_mask, "qk"))
        if x is not None
    ]
    leading, product = labels_of(max(x.rank for x in call.operands))[:-2], multiply_adds(operands)
    return Aligned(
        operands,
        [*leading, "q", "d"],
        along=["q", "k"] if is_causal else ["k"],
        leading=leading,
        fill=ANY,
        fills={} if attn_mask is None else {attn_mask: 1},  # a query that sees no key may give NaN
        padded=padded,
        shortcut=flash if may_flash and call.operands[:3] == [query, key, value] else None,
        work=2 * product + product * _SOFTMAX // query.dims[-1][0],
        setup=_BLOCK,
    )


@composite(F.multi_head_attention_forward)
def multi_head(function: Function, *args: object, **kwargs: object) -> object:
    """torch's own code, once its plain masks are cut to the sizes of the batch."""
    named = _MULTI_HEAD.bind(*args, **kwargs).arguments
    query, key = dims_of(named["query"]), dims_of(named["key"])
    samples = next(x._batch for x in named.values() if type(x) is PaddedTensor)
    if len(query) == len(key) == 3:
        heads = (*query[1], named["num_heads"])
        shapes = {"key_padding_mask": [query[1], key[0]], "attn_mask": [heads, query[0], key[0]]}
        for name, shape in shapes.items():
            mask = named.get(name)
            if not is_plain(mask) or mask.dim() < 2:
                continue
            dims = shape[-mask.dim() :]
            if any(type(factor) is not int for dim in dims for factor in dim):
                cut = like(mask, dims, samples)
                named[name] = mask if cut is None else cut
    return body_of(function)(**named)
