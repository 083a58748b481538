"""Check the arguments of batch, instance and group norm, and describe each call.

The functions under `@prepared` compute nothing. They return a spec and its operands, and the
decorator in `call.py` checks the mask or lengths and runs the call.
"""

import math
import numbers
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._core.errors import ArgumentError
from isonorm._core.masks import Lengths
from isonorm._core.spec import APPLY, CHANNEL, REDUCE, TRACK, Operands, Spec, replaced
from isonorm._core.statistics import groups_of
from isonorm._core.values import known_true
from isonorm._internals.autograd import in_backward
from isonorm._internals.modes import dispatch_modes_disabled, lowering

from .call import CheckedCall, TorchFallback, prepared
from .checks import (
    autocast,
    check_input,
    check_operand,
    checked_eps,
    exports_to_torch_ops,
    only_torch_takes,
)


@prepared
def batch_norm(
    x: Tensor,
    mask: Tensor | None,
    lengths: Lengths | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
) -> CheckedCall | TorchFallback:
    def by_torch(x: Tensor) -> Tensor:
        if batches is not None:
            batches.add_(1)
        parameters, rate = _cast_like(running_var, weight, bias), momentum or 0.0
        return F.batch_norm(x, running_mean, running_var, *parameters, training, rate, eps)

    if not training and lengths is None and only_torch_takes(x, mask):
        return by_torch
    if isinstance(x, Tensor) and x.dim() == 1 and x.numel() == 0:  # torch lets this one through
        return Tensor.clone
    operands = Operands(x, mask, lengths, weight, bias, running_mean, running_var, batches)
    call = checked_batch_norm(operands, training, momentum, eps)
    if training and _is_unpadded(operands) and known_true(x.shape[0] * math.prod(x.shape[2:]) == 1):
        raise too_few("value per channel", x.size())
    is_cumulative = momentum is None and batches is not None  # torch's op cannot do that
    return by_torch if exports_to_torch_ops(mask, lengths) and not is_cumulative else call


def checked_batch_norm(
    operands: Operands, training: bool, momentum: float | None, eps: float
) -> CheckedCall:
    check_channels(operands.x, weight=operands.weight, bias=operands.bias)
    x, weight, bias = autocast(operands.x, ("mps",), operands.weight, operands.bias)
    if checked_eps(eps) <= 0 and training:
        raise ArgumentError(f"batch_norm eps must be positive during training, but got {eps}")
    if eps < 0:
        raise ArgumentError(f"batch_norm eps must be non-negative, but got {eps}")
    operands = Operands(x, operands.mask, operands.lengths, weight, bias, *operands[5:])
    return _running_spec(operands, None, float(eps), training, momentum), operands


@prepared
def instance_norm(
    x: Tensor,
    mask: Tensor | None,
    lengths: Lengths | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> CheckedCall | TorchFallback:
    check_channels(x, weight=weight, bias=bias)
    operands = Operands(x, mask, lengths, weight, bias, running_mean, running_var)
    groups = x.shape[1] if use_input_stats and x.shape[1] > 0 else None
    spec = _running_spec(operands, groups, checked_eps(eps), use_input_stats, momentum, True)
    if use_input_stats and _is_unpadded(operands) and known_true(math.prod(x.shape[2:]) == 1):
        raise too_few("spatial element", x.size())
    if exports_to_torch_ops(mask, lengths):
        weight, bias = _cast_like(running_var, weight, bias)
        settings = use_input_stats, momentum, eps
        return lambda x: F.instance_norm(x, running_mean, running_var, weight, bias, *settings)
    return spec, operands


@prepared
def group_norm(
    x: Tensor,
    mask: Tensor | None,
    lengths: Lengths | None,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
) -> CheckedCall | TorchFallback:
    spec, operands = checked_group_norm(Operands(x, mask, lengths, weight, bias), groups, eps)
    if _is_unpadded(operands) and known_true(x.numel() == groups):
        raise too_few("value per channel", [1, groups, *x.shape[2:]])
    if exports_to_torch_ops(mask, lengths):
        return lambda x: F.group_norm(x, groups, weight, bias, eps)
    return spec, operands


def checked_group_norm(operands: Operands, groups: int, eps: float) -> CheckedCall:
    x, mask, lengths, weight, bias = operands[:5]
    check_input(x)
    x, weight, bias = autocast(x, ("cuda", "xpu", "mps"), weight, bias)
    check_channels(x, weight=weight, bias=bias)
    check_groups(groups, x.shape[1])
    if not isinstance(groups, int | torch.SymInt) and not torch.jit.is_tracing():
        groups = int(groups)
    spec = Spec(CHANNEL, groups=groups, eps=checked_eps(eps))
    return spec, Operands(x, mask, lengths, weight, bias)


@prepared
def given_norm(
    x: Tensor,
    mask: Tensor | None,
    lengths: Lengths | None,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
) -> CheckedCall:
    """Normalize by a table of statistics, which must fit the input, and which gets a gradient."""
    operands = checked_group_norm(Operands(x, mask, lengths, weight, bias), 1, 0.0)[1]
    spec = Spec(CHANNEL, groups=groups_of(statistics), stages=APPLY, frozen=True)
    return spec, replaced(operands, statistics=statistics)


NORMS = batch_norm, instance_norm, group_norm, given_norm


def updated_once(training: bool, *running: Tensor | None) -> tuple[Any, ...]:
    """The running statistics to update, or copies of them while a checkpoint recomputes forward.

    A compiled graph gets the originals, and asks `is_first_forward` each time it runs.
    """
    if not (training and in_backward()) or lowering.active:
        return running
    with dispatch_modes_disabled():  # a selective checkpoint must see the same ops both times
        return tuple(t.clone() if isinstance(t, Tensor) else t for t in running)


def check_groups(groups: int, channels: int) -> None:
    if not isinstance(groups, (int, torch.SymInt, numbers.Integral, Tensor)):
        raise TypeError(f"num_groups must be an integer: got {groups!r}.")
    if groups <= 0 or channels % groups != 0:
        divisors = [str(n) for n in range(1, max(channels, 1) + 1) if channels % n == 0]
        choices = " or ".join(filter(None, [", ".join(divisors[:-1]), divisors[-1]]))
        raise ArgumentError(
            f"num_groups must divide the channels: got {groups} groups for {channels} channels. "
            f"Use {choices}."
        )


def too_few(what: str, size: object) -> ArgumentError:
    return ArgumentError(f"Expected more than 1 {what} when training, got input size {size}")


def _cast_like(
    running: Tensor | None, weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """torch's functions need the parameters in the dtype of the running statistics."""
    weight, bias = (
        t if t is None or running is None or t.dtype == running.dtype else t.to(running.dtype)
        for t in (weight, bias)
    )
    return weight, bias


def _is_unpadded(operands: Operands) -> bool:
    return operands.mask is None and operands.lengths is None


def check_channels(x: Tensor, any_float: bool = False, **operands: Tensor | None) -> None:
    check_input(x)
    if x.dim() < 2:
        raise ArgumentError(
            f"Expected at least 2 dimensions for input tensor but received {x.dim()}: "
            "a channel norm takes (N, C, *)."
        )
    for name, operand in operands.items():
        if operand is None:
            continue
        check_operand(name, operand, x, any_float)
        if operand.numel() != x.shape[1]:
            raise ArgumentError(
                f"{name} must have a value per channel: got {operand.numel()} for the {x.shape[1]} "
                f"channels of an input of shape {tuple(x.shape)}. Channels lie on dimension 1: "
                "pass (N, T, C) data as x.transpose(1, 2)."
            )


def _running_spec(
    operands: Operands,
    groups: int | None,
    eps: float,
    training: bool,
    momentum: float | None,
    any_float: bool = False,
) -> Spec:
    """The spec of a norm that may update running statistics, or normalize by them."""
    x, mean, var, batches = operands.x, *operands[5:8]
    if mean is None and var is None and training:
        return Spec(CHANNEL, groups=groups, eps=eps)
    if mean is None or var is None:
        missing = "running_mean" if mean is None else "running_var"
        raise ArgumentError(
            f"running_mean and running_var must both be given, or both be None in training: "
            f"got no {missing}."
        )
    check_channels(x, any_float, running_mean=mean, running_var=var)
    if training and x.shape[1] > 1 and 0 in (*mean.stride(), *var.stride()):
        raise ArgumentError(
            "running statistics need memory for each channel: got an expanded tensor. Clone it."
        )
    if (mean.requires_grad or var.requires_grad) and torch.is_grad_enabled():
        raise ArgumentError(
            "running statistics are not differentiable: got one that requires grad. Detach it."
        )
    if batches is not None and batches.numel() != 1:
        raise ArgumentError(
            f"num_batches_tracked must be one number: got shape {tuple(batches.shape)}."
        )
    momentum = None if momentum is None else float(momentum)
    if momentum is not None and not -math.inf < momentum < math.inf:
        raise ArgumentError(
            f"momentum must be a finite number: got {momentum}. Only the modules take None."
        )
    if not training:
        return Spec(CHANNEL, eps=eps, stages=APPLY, frozen=True)
    return Spec(CHANNEL, groups=groups, eps=eps, stages=REDUCE | APPLY | TRACK, momentum=momentum)
