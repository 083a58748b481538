"""The calls that see all samples at once: train-mode batch norm, losses and collectives."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..context import switched
from ..errors import PaddingError
from ..registry import RULES, Function, key_of
from ..tensor import PaddedTensor
from .per_sample import PerSample, parts_of
from .run import Run
from .sizes import NUMBERS, refuse
from .trees import leaves, mapped
from .writes import Effects


def call(run: Run, function: Function, effects: Effects, args: Any, kwargs: dict[str, Any]) -> Any:
    values = leaves((args, kwargs))
    if any(type(x) in NUMBERS for x in values) and function is not F.ctc_loss:
        refuse(f"it gives {effects.name}, which sees the whole batch, a size of each sample's")
    if not effects.is_loss:
        if key_of(function) not in RULES:
            refuse(f"it calls {effects.name}, which sees the whole batch and has no rule")
        result = _by_rule(run, function, args, kwargs)
        run.track(result)
        return result
    if function is F.ctc_loss:
        result = _ctc_loss(run, effects.named(args, kwargs))
    else:
        result = _loss(run, function, args, kwargs)
    run.plain.admit(result)
    return result


def _by_rule(run: Run, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    partner = next((x._padding for x in leaves((args, kwargs)) if type(x) is PaddedTensor), None)

    def batch(x: Any) -> Any:
        return run.as_batch(x, partner) if type(x) is PerSample else x

    return function(*mapped(batch, tuple(args)), **mapped(batch, kwargs))


def _parts(x: Any) -> list[Tensor]:
    return x.parts if type(x) is PerSample else parts_of(x)


def _loss(run: Run, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """The loss of all samples' rows, one after the other."""
    tensors = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
    if any(map(run.plain.holds, tensors)) or any(
        type(x) is PaddedTensor and x._padding.padded for x in tensors
    ):
        try:
            with switched(run=run):
                return _on_padded(run, function, args, kwargs)
        except PaddingError:
            if any(map(run.plain.holds, tensors)) and not all(map(_has_no_padding, tensors)):
                raise
    effects = Effects(function)
    named = effects.named(args, kwargs)
    operands = [name for name in effects.parameters if name.startswith(_OPERANDS) and name in named]
    operands += [name for name, x in named.items() if type(x) in (PaddedTensor, PerSample)]
    each = {
        name: _parts(x) if type(x) in (PaddedTensor, PerSample) else [x] * run.samples
        for name in operands
        if isinstance(x := named[name], Tensor) and not run.plain.holds(x)
    }
    with switched(run=None):
        return function(**named | _rows(function, each))


_OPERANDS = ("input", "target", "anchor", "positive", "negative", "var")


def _has_no_padding(x: Any) -> bool:
    return type(x) is not PaddedTensor or not x._padding.padded


def _on_padded(run: Run, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    with switched(run=None):  # the rule reduces over the batch
        return _by_rule(run, function, args, kwargs)


def _rows(function: Function, each: dict[str, list[Tensor]]) -> dict[str, Tensor]:
    is_even = all(len({part.shape[1:] for part in parts}) == 1 for parts in each.values())
    if function in (F.cross_entropy, F.nll_loss) and "input" in each:
        if each["input"][0].dim() == 1:
            return {name: torch.stack(parts) for name, parts in each.items()}
        if not is_even:  # classes last, and the positions as rows
            rank = each["input"][0].dim()
            each = {
                name: [
                    x.movedim(1, -1).flatten(0, -2) if x.dim() == rank else x.flatten()
                    for x in parts
                ]
                for name, parts in each.items()
            }
    elif not is_even or len({parts[0].shape for parts in each.values()}) > 1:
        if key_of(function) in RULES and function is not F.kl_div:  # position by position
            flat = [
                [x.flatten() for x in torch.broadcast_tensors(*xs)]
                for xs in zip(*each.values(), strict=True)
            ]
            each = dict(zip(each, map(list, zip(*flat, strict=True)), strict=True))
        elif not is_even:
            refuse(f"{function.__name__} sees the whole batch, and its rows differ in shape")
    return {name: torch.cat([torch.atleast_1d(x) for x in parts]) for name, parts in each.items()}


def _ctc_loss(run: Run, named: dict[str, Any]) -> Tensor:
    """It takes lengths itself, so only its log-probabilities and padded targets stay padded."""

    def joined(x: Any) -> Any:
        if type(x) in (list, tuple) and len(x) == 1:
            return list(x[0].each) if type(x[0]) in NUMBERS else list(x) * run.samples
        if type(x) is PerSample or (type(x) is PaddedTensor and x.dim() == 1):
            return torch.cat([torch.atleast_1d(part) for part in _parts(x)])
        return x

    if type(named["log_probs"]) is PerSample:
        named["log_probs"] = run.as_batch(named["log_probs"])
    named |= {name: joined(named[name]) for name in ("targets", "input_lengths", "target_lengths")}
    with switched(run=None):
        for name in ("log_probs", "targets"):
            if type(named[name]) is PaddedTensor and not named[name]._padding.padded:
                named[name] = named[name].as_subclass(Tensor)
        return F.ctc_loss(**named)
