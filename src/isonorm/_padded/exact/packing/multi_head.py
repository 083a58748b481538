"""`nn.MultiheadAttention` is one call to torch's modes, so it is written out in smaller ones."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from isonorm._core import torch_internals

from ...errors import Refusal
from ...registry import TRACKED_RULES, key_of
from ...tensor import PaddedTensor, padding_of
from ..calls import Call
from ..run import Run
from .costs import costs_on
from .dispatch import may_pack
from .forms import require_gain
from .tensor import PackedTensor


def is_worth_writing_out(run: Run, call: Call) -> bool:
    """Whether it is a usual call of `multi_head_attention_forward`, and would gain by packing."""
    if call.function is not F.multi_head_attention_forward or not may_pack(run):
        return False
    if key_of(call.function) in TRACKED_RULES:
        return False
    named = call.named()
    inputs = [named[name] for name in ("query", "key", "value")]
    unusual = [named.get(name) for name in ("bias_k", "bias_v", "static_k", "static_v")]
    if any(value is not None for value in unusual) or named["add_zero_attn"]:
        return False
    if not all(isinstance(x, PaddedTensor) for x in inputs):
        return False
    shapes = [run.shape_of(x.outline if type(x) is PackedTensor else x) for x in inputs]
    if any(len(shape) != 3 for shape in shapes) or not _masks_fit(run, named, *shapes[:2]):
        return False
    if PackedTensor in map(type, inputs):
        return True
    with torch_internals.subclasses_ignored():
        query = inputs[0]
        try:
            layout = run.packer.layout(padding_of(query))
            padding = query.numel() * (1 - layout.positions.total / layout.size)
            require_gain(query, padding * 4 * query.shape[-1], query.numel() * costs_on(query).move)
        except Refusal:
            return False
    return True


def _masks_fit(run: Run, named: dict[str, Any], query: list[Any], key: list[Any]) -> bool:
    """The module makes them additive. Anything else is left to torch, with its errors."""
    mask, key_mask = named.get("attn_mask"), named.get("key_padding_mask")
    if mask is None and named.get("is_causal"):
        return False
    for x, wanted in (key_mask, [query[1], key[0]]), (mask, [query[0], key[0]]):
        if x is not None:
            x = x.outline if type(x) is PackedTensor else x
            with torch_internals.subclasses_ignored():
                if not x.is_floating_point():
                    return False
            if [_each(run, n) for n in run.shape_of(x)] != [_each(run, n) for n in wanted]:
                return False
    return True


def _each(run: Run, size: Any) -> tuple[int, ...]:
    return getattr(size, "each", None) or (size,) * run.samples


def written_out(named: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    """`multi_head_attention_forward` in calls that have packed forms. It runs as model code."""
    inputs, heads = [named[name] for name in ("query", "key", "value")], named["num_heads"]
    weight, bias = named["in_proj_weight"], named["in_proj_bias"]
    if named.get("use_separate_proj_weight"):
        weights = [named[f"{name}_proj_weight"] for name in "qkv"]
    elif inputs[0] is inputs[1] is inputs[2]:
        weights = None
    else:
        weights = weight.chunk(3)
    if weights is None:
        projected = F.linear(inputs[0], weight, bias).chunk(3, -1)
    else:
        projected = tuple(
            map(F.linear, inputs, weights, [None] * 3 if bias is None else bias.chunk(3))
        )
    q, k, v = (x.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3) for x in projected)

    mask, key_mask = named.get("attn_mask"), named.get("key_padding_mask")
    need_weights = named.get("need_weights", True)
    is_causal = bool(named.get("is_causal")) and key_mask is None and not need_weights
    if key_mask is not None:
        mask = key_mask[:, None, None] if mask is None else mask + key_mask[:, None, None]
    dropout = named["dropout_p"] if named.get("training", True) else 0.0
    shares = None
    if need_weights:
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        shares = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
        heads_out = shares @ v
        shares = shares.mean(1) if named.get("average_attn_weights", True) else shares
    else:
        heads_out = F.scaled_dot_product_attention(
            q, k, v, None if is_causal else mask, dropout, is_causal
        )
    joined = heads_out.permute(2, 0, 1, 3).flatten(2)
    return F.linear(joined, named["out_proj_weight"], named["out_proj_bias"]), shares
