"""Check the arguments of each channel norm, and reduce the three to one operation."""

import math
import numbers

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._core.errors import ArgumentError
from isonorm._core.masks import Lengths, channel_mask
from isonorm._core.statistics import Running
from isonorm._core.values import surely

from ..checks import autocast, check_input, check_operand, checked_eps, only_torch_takes
from ..routing import overridable
from .function import channel_norm


@overridable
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
) -> Tensor:
    if not training and lengths is None and only_torch_takes(x, mask):
        return F.batch_norm(x, running_mean, running_var, weight, bias, False, 0.0, eps)
    if isinstance(x, Tensor) and x.dim() == 1 and x.numel() == 0:  # torch lets this one through
        return x.clone()
    x, weight, bias, running = checked_batch_norm(
        x, weight, bias, running_mean, running_var, batches, training, momentum, eps
    )
    mask = channel_mask(x, mask, lengths)
    if training and mask is None and surely(x.shape[0] * math.prod(x.shape[2:]) == 1):
        raise too_few("value per channel", x.size())
    if running is None and batches is not None:  # torch counts even without running statistics
        batches.add_(1)
    return channel_norm(x, mask, weight, bias, None, float(eps), running, not training)


def checked_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
) -> tuple[Tensor, Tensor | None, Tensor | None, Running | None]:
    _check_channels(x, weight=weight, bias=bias)
    x, weight, bias = autocast(x, ("mps",), weight, bias)
    if checked_eps(eps) <= 0 and training:
        raise ArgumentError(f"batch_norm eps must be positive during training, but got {eps}")
    if eps < 0:
        raise ArgumentError(f"batch_norm eps must be non-negative, but got {eps}")
    return (
        x,
        weight,
        bias,
        _checked_running(x, running_mean, running_var, batches, training, momentum),
    )


@overridable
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
) -> Tensor:
    _check_channels(x, weight=weight, bias=bias)
    running = _checked_running(
        x, running_mean, running_var, None, use_input_stats, momentum, any_float=True
    )
    mask = channel_mask(x, mask, lengths)
    if use_input_stats and mask is None and surely(math.prod(x.shape[2:]) == 1):
        raise too_few("spatial element", x.size())
    groups = x.shape[1] if use_input_stats and x.shape[1] > 0 else None
    return channel_norm(
        x, mask, weight, bias, groups, checked_eps(eps), running, not use_input_stats
    )


@overridable
def group_norm(
    x: Tensor,
    mask: Tensor | None,
    lengths: Lengths | None,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
) -> Tensor:
    x, weight, bias = checked_group_norm(x, weight, bias, groups, eps)
    mask = channel_mask(x, mask, lengths)
    if mask is None and surely(x.numel() == groups):
        raise too_few("value per channel", [1, groups, *x.shape[2:]])
    return channel_norm(x, mask, weight, bias, groups, float(eps), None, False)


def checked_group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if isinstance(x, Tensor) and not x.is_cpu:
        x, weight, bias = autocast(x, ("cuda", "xpu", "mps"), weight, bias)
    _check_channels(x, weight=weight, bias=bias)
    check_groups(groups, x.shape[1])
    checked_eps(eps)
    return x, weight, bias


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


def _check_channels(x: Tensor, any_float: bool = False, **operands: Tensor | None) -> None:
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


def _checked_running(
    x: Tensor,
    mean: Tensor | None,
    var: Tensor | None,
    batches: Tensor | None,
    training: bool,
    momentum: float | None,
    any_float: bool = False,
) -> Running | None:
    if mean is None and var is None and training:
        return None
    if mean is None or var is None:
        missing = "running_mean" if mean is None else "running_var"
        raise ArgumentError(
            f"running_mean and running_var must both be given, or both be None in training: "
            f"got no {missing}."
        )
    _check_channels(x, any_float, running_mean=mean, running_var=var)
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
    return Running(mean, var, momentum, batches)


def too_few(what: str, size: object) -> ArgumentError:
    return ArgumentError(f"Expected more than 1 {what} when training, got input size {size}")
