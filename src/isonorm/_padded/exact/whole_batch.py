"""The calls that see all samples at once: train-mode batch norm, losses and collectives."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..context import switched
from ..registry import RULES, Function, key_of
from ..tensor import PaddedTensor
from .calls import Call
from .per_sample import TRACKED, PerSample, parts_of
from .run import Run
from .sizes import NUMBERS, refuse

_OPERANDS = ("input", "target", "anchor", "positive", "negative", "var")


def compute(run: Run, call: Call) -> Any:
    name = call.effects.name
    if call.function is F.ctc_loss:
        result = _ctc_loss(run, call.named())
    elif any(type(x) in NUMBERS for x in call.tracked):
        refuse(f"it gives {name}, which sees the whole batch, a size of each sample's")
    elif call.effects.is_loss:
        result = _loss(run, call)
    elif key_of(call.function) in RULES:
        run.track(result := call.with_each(_as_batch(run, call)))
    elif call.effects.is_collective and all(_is_rows(run, x) for x in call.tracked):
        with switched(run=None):  # as a sharded head takes pooled features
            result = call.with_each(
                lambda x: x.as_subclass(Tensor) if type(x) is PaddedTensor else x
            )
        run.plain.admit(result)
    else:
        refuse(f"it calls {name}, which sees the whole batch and has no rule")
    if call.effects.is_loss:
        run.plain.admit_loss(result, call)
    return result


def _is_rows(run: Run, x: Any) -> bool:
    return type(x) is PaddedTensor and not x._padding.padded and x._padding.dims[0] == run.batch


def _as_batch(run: Run, call: Call) -> Callable[[Any], Any]:
    partner = next((x._padding for x in call.tracked if type(x) is PaddedTensor), None)
    return lambda x: run.as_batch(x, partner) if type(x) is PerSample else x


def _parts(x: Any) -> list[Tensor]:
    return x.parts if type(x) is PerSample else parts_of(x)


def _loss(run: Run, call: Call) -> Any:
    """The loss of all samples' rows, one after the other."""
    has_plain = any(map(run.plain.holds, call.values))
    is_padded = any(type(x) is PaddedTensor and x._padding.padded for x in call.tracked)
    if is_padded:
        try:
            with switched(run=None):  # the rule reduces over the batch
                return call.with_each(_as_batch(run, call))
        except (RuntimeError, ValueError):
            if has_plain:
                raise
    named = call.named()
    each = {
        name: _parts(x) if type(x) in TRACKED else [x] * run.samples
        for name, x in named.items()
        if isinstance(x, Tensor)
        and not run.plain.holds(x)
        and (name.startswith(_OPERANDS) or type(x) in TRACKED)
    }
    with switched(run=None):
        return call.function(**named | _rows(call.function, each))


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
