"""Fused attention. Written out by hand, it needs only the rules for matmul and softmax."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import Refusal
from ..fill import fill
from ..padding import (
    Dim,
    Padding,
    has_batch,
    identical,
    is_ordinary,
    is_padded,
    is_scattered,
)
from ..registry import Function, parameters_of, rule
from ..tensor import PaddedTensor, filled, require_plain, wrap
from .common import aligned, zero_filled
from .products import zeroed_operands


def _valid(dims: list[Dim], keep: int, device: torch.device) -> Tensor | None:
    """The mask of the scores' queries (`keep` is -2) or keys (-1), if those are padded."""
    if not is_padded(dims[keep]):
        return None
    dims = list(dims)
    dims[-3 - keep] = ()
    return Padding(dims).mask(device)


def _require_samples_apart(scores: list[Dim]) -> None:
    if any(has_batch(dim) and not is_ordinary(dim) for dim in scores[-2:]):
        raise Refusal("it attends across the samples of the batch", "Check batch_first.")


def _hide_padding(mask: Tensor | None, dims: list[Dim], device: torch.device) -> Tensor | None:
    """A mask that also hides padded keys. Padded queries see all, so that no row is empty."""
    keys = _valid(dims, -1, device)
    if mask is None:
        return keys
    is_bool = mask.dtype == torch.bool
    if keys is not None:
        mask = keys & mask if is_bool else torch.where(keys, mask, -torch.inf)
    queries = _valid(dims, -2, device)
    if queries is not None and mask.dim() > 1 and mask.shape[-2] != 1:
        mask = ~queries | mask if is_bool else torch.where(queries, mask, 0.0)
    return mask


def lined_up(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, kwargs: dict[str, Any]
) -> tuple[list[tuple[Tensor, list[Any]]], dict[Any, Dim], list[Dim]]:
    """The operands with their labels, what each label holds, and the dimensions of the scores."""

    def labels(x: Tensor, *last: str, heads: Any = -1) -> tuple[Tensor, list[Any]]:
        stacked = [heads if d == -1 else d for d in range(2 - x.dim(), 0)]
        return x, [*stacked, *last][-x.dim() :]

    heads = "groups" if kwargs.get("enable_gqa") and query.shape[-3] != key.shape[-3] else -1
    operands = [
        labels(query, "queries", "features"),
        labels(key, "keys", "features", heads=heads),
        labels(value, "keys", "values", heads=heads),
    ]
    operands += [] if attn_mask is None else [labels(attn_mask, "queries", "keys")]
    held = aligned(operands)
    if not all(is_ordinary(held.get(label, ())) for label in ("features", "values", "groups")):
        raise Refusal("its features or its groups of heads hold padding or the batch")
    stacked = [held[d] for d in range(2 - max(query.dim(), key.dim()), 0)]
    scores = [*stacked, held["queries"], held["keys"]]
    _require_samples_apart(scores)
    return operands, held, scores


@rule(F.scaled_dot_product_attention)
def attention(
    function: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **kwargs: Any,
) -> Tensor:
    operands, held, scores = lined_up(query, key, value, attn_mask, kwargs)
    if is_causal and any(is_scattered(dim) for dim in scores[-2:]):
        raise Refusal("it is causal along a dimension into which a padded one was flattened")

    if isinstance(attn_mask, PaddedTensor):
        attn_mask = filled(attn_mask, attn_mask.dtype == torch.bool)
    if is_causal and attn_mask is None and is_padded(scores[-1]):
        if not identical(*scores[-2:]):  # among its own frames, a query never looks at padding
            shape = query.shape[-2], key.shape[-2]
            attn_mask = torch.ones(shape, dtype=torch.bool, device=query.device).tril()
            attn_mask, is_causal = _hide_padding(attn_mask, scores, query.device), False
    else:
        attn_mask = _hide_padding(attn_mask, scores, query.device)
    inputs = zeroed_operands(operands[:3], held)
    return wrap(function(*inputs, attn_mask, dropout_p, is_causal, **kwargs), [*scores[:-1], ()])


@rule(F.multi_head_attention_forward)
def multi_head_attention(
    function: Function, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    settings = dict(zip(parameters_of(function)[3:], args, strict=False)) | kwargs
    key_mask, attn_mask = settings.pop("key_padding_mask", None), settings.pop("attn_mask", None)
    require_plain(*settings.values())
    if query.dim() != 3 or any(settings.get(name) is not None for name in ("static_k", "static_v")):
        raise Refusal("it has no batch dimension, or has static keys and values")
    operands = [
        (query, ["queries", "batch", 0]),
        (key, ["keys", "batch", 1]),
        (value, ["keys", "batch", 2]),
    ]
    masks = [] if key_mask is None else [(key_mask, ["batch", "keys"])]
    if attn_mask is not None:
        masks.append((attn_mask, ["heads", "queries", "keys"][-attn_mask.dim() :]))
    held = aligned(operands + masks)
    scores = [held["batch"], held["queries"], held["keys"]]
    if not all(is_ordinary(held[d]) for d in range(3)):
        raise Refusal("its features hold padding or the batch")
    _require_samples_apart(scores)

    # One additive mask, of shape (N, heads, queries, keys) or smaller, replaces the two.
    batch, heads = query.shape[1], settings["num_heads"]
    mask = query.new_zeros(batch, 1, 1, key.shape[0])
    if key_mask is not None:
        mask = mask + _additive(key_mask, mask).view_as(mask)
    if attn_mask is not None:
        extra = _additive(attn_mask, mask)
        mask = mask + (extra if extra.dim() == 2 else extra.unflatten(0, (batch, heads)))
    if any(is_padded(dim) for dim in scores):
        per_head = [scores[0], (), *scores[1:]]
        mask = _hide_padding(mask, per_head, query.device)  # type: ignore[assignment]
        # A sample that is all padding has only padded queries, but its softmax must be finite.
        mask = fill(mask, Padding(per_head).mask(query.device).any(-1, True).any(-2, True), 0)
    if attn_mask is None:
        settings["key_padding_mask"] = mask.view(batch, -1)
    else:
        settings["attn_mask"] = mask.expand(-1, heads, query.shape[0], -1).flatten(0, 1)
        settings["is_causal"] = False  # a hint that would have torch ignore the mask

    # torch projects in one product those of the three that are the same object.
    (q,) = zeroed_operands(operands[:1], held)
    (k,) = [q] if key is query else zeroed_operands(operands[1:2], held)
    (v,) = [k] if value is key else zeroed_operands(operands[2:], held)
    output, weights = function(q, k, v, **settings)
    output = wrap(output, [held["queries"], held["batch"], ()])
    if weights is None:
        return output, None
    if weights.shape[-1] != key.shape[0] and is_padded(held["keys"]):
        raise Refusal("its weights have extra keys after the padding", "Pass need_weights=False.")
    return output, wrap(weights, [scores[0], *[()] * (weights.dim() - 3), *scores[1:]])


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    """Here, unlike in `scaled_dot_product_attention`, True hides a key."""
    mask = zero_filled(mask)
    if mask.is_floating_point():
        return mask
    return like.new_zeros(mask.shape).masked_fill(mask, -torch.inf)
