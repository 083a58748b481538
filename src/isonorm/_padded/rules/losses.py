"""Losses. A mean is over the valid positions of the whole batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..context import under_exact
from ..errors import Refusal, require_lengths
from ..moves import require_moved_too
from ..padding import Padding, is_ordinary, joined
from ..registry import Function, name_of, parameters_of, rule
from ..tensor import (
    PaddedTensor,
    dims_of,
    filled,
    mask_of,
    padding_of,
    require_plain,
    wrap,
    wrap_view,
    zero_padding,
)
from .common import broadcast, zero_padding_to
from .reductions import mean, total

_POINTWISE: list[Function] = [
    F.l1_loss,
    F.mse_loss,
    F.smooth_l1_loss,
    F.huber_loss,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
    F.kl_div,
    F.poisson_nll_loss,
    F.soft_margin_loss,
    F.hinge_embedding_loss,
]


def arguments(
    function: Function, args: Any, kwargs: Any
) -> tuple[Tensor, Tensor, str, dict[str, Any]]:
    options = dict(zip(parameters_of(function), args, strict=False)) | kwargs
    if any(options.pop(name, None) is not None for name in ("size_average", "reduce")):
        raise Refusal("size_average and reduce are deprecated", "Give reduction=.")
    reduction = options.pop("reduction", "mean")
    if reduction not in ("none", "mean", "sum", *["batchmean"] * (function is F.kl_div)):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    return options.pop("input"), options.pop("target"), reduction, options


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return mean(torch.mean, losses) if reduction == "mean" else total(torch.sum, losses)


@rule(*_POINTWISE)
def pointwise(function: Function, *args: Any, **kwargs: Any) -> Tensor:
    input, target, reduction, options = arguments(function, args, kwargs)
    weights = {name: w for name, w in options.items() if isinstance(w, Tensor)}
    padding = Padding(broadcast([input, target, *weights.values()]))
    options |= {
        name: zero_padding_to(w, padding)
        for name, w in weights.items()
        if isinstance(w, PaddedTensor)
    }
    inputs = zero_padding_to(input, padding), zero_padding_to(target, padding)
    losses = wrap(function(*inputs, reduction="none", **options), padding)
    if name_of(function) in ("l1_loss", "mse_loss") and weights and reduction == "mean":
        return total(torch.sum, losses) / zero_padding_to(weights["weight"], padding).sum()
    if reduction != "batchmean":
        return _reduced(losses, reduction)
    rows = mask_of(losses).flatten(1).any(1).sum() if 0 in padding.padded else losses.shape[0]
    return total(torch.sum, losses) / rows


@rule(F.cross_entropy, F.nll_loss)
def classifying(function: Function, *args: Any, **kwargs: Any) -> Tensor:
    input, target, reduction, options = arguments(function, args, kwargs)
    require_plain(*options.values())
    soft = target.is_floating_point()
    dims = dims_of(input)
    if input.dim() < 2 or not is_ordinary(dims[1]):
        raise Refusal(
            "dimension 1 of its input must be the classes, and is padded or missing",
            "Move the classes to dimension 1.",
        )
    if soft and not is_ordinary(dims_of(target)[1]):
        raise Refusal(
            "dimension 1 of its target must be the classes, and is padded",
            "If `pad` has batched one-hot or soft labels, pass target.filled().",
        )
    if target.shape != (input.shape if soft else input.shape[:1] + input.shape[2:]):
        return function(input, target, **options)  # torch's error
    theirs = dims_of(target)
    if not soft:
        theirs.insert(1, ())
    dims = [joined(a, b) for a, b in zip(dims, theirs, strict=True)]
    padding, rows = Padding(dims), dims[:1] + dims[2:]
    if not (under_exact() or isinstance(target, PaddedTensor)):
        require_moved_too(target, dims if soft else rows)
    input = zero_padding_to(input, padding)
    if soft:
        losses = function(input, zero_padding_to(target, padding), reduction="none", **options)
        return _reduced(wrap(losses, rows), reduction)
    target = filled(wrap_view(target.long(), rows), options.get("ignore_index", -100))
    result = function(input, target, reduction=reduction, **options)
    return wrap(result, rows) if reduction == "none" else result


@rule(F.ctc_loss)
def ctc_loss(
    function: Function,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    if isinstance(log_probs, PaddedTensor):
        _require_within(log_probs, 0, input_lengths, "input_lengths")
        log_probs._padding.require_ordinary(-1)
    if isinstance(targets, PaddedTensor):
        _require_within(targets, 1, target_lengths, "target_lengths")
    return function(
        zero_padding(log_probs),
        zero_padding(targets),
        input_lengths,
        target_lengths,
        *args,
        **kwargs,
    )


def _require_within(x: Tensor, d: int, given: Any, name: str) -> None:
    lengths = padding_of(x).lengths_along(d)[padding_of(x).owners()]
    inside = torch.as_tensor(given).to(lengths.device) <= lengths
    require_lengths(inside, lengths, f"{name} must not reach into the padding", "Pass .lengths.")
