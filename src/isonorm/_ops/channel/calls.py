"""Check the arguments of each channel norm, and reduce the three to one operation."""

import math

import torch
from torch import Tensor

from isonorm._core.errors import ArgumentError
from isonorm._core.masks import Lengths, channel_mask
from isonorm._core.statistics import Running

from ..checks import autocast, check_input, check_operand, checked_eps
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
    if isinstance(x, Tensor) and x.dim() == 1 and x.numel() == 0:  # torch lets this one through
        return x.clone()
    _check_channels(x, weight=weight, bias=bias)
    x, weight, bias = autocast(x, ("mps",), weight, bias)
    running = _checked_running(x, running_mean, running_var, batches, training, momentum)
    mask = channel_mask(x, mask, lengths)
    if training and mask is None and x.shape[0] * math.prod(x.shape[2:]) == 1:
        raise _too_few("value per channel", x.size())
    if training and eps <= 0:
        raise ArgumentError(f"batch_norm eps must be positive during training, but got {eps}")
    if eps < 0:
        raise ArgumentError(f"batch_norm eps must be non-negative, but got {eps}")
    return channel_norm(x, mask, weight, bias, None, checked_eps(eps), running, not training)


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
    running = _checked_running(x, running_mean, running_var, None, use_input_stats, momentum)
    mask = channel_mask(x, mask, lengths)
    if use_input_stats and mask is None and math.prod(x.shape[2:]) == 1:
        raise _too_few("spatial element", x.size())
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
    check_input(x)
    x, weight, bias = autocast(x, ("cuda", "xpu", "mps"), weight, bias)
    _check_channels(x, weight=weight, bias=bias)
    check_groups(groups, x.shape[1])
    mask = channel_mask(x, mask, lengths)
    if mask is None and x.numel() == groups:
        raise _too_few("value per channel", [1, groups, *x.shape[2:]])
    return channel_norm(x, mask, weight, bias, groups, checked_eps(eps), None, False)


def check_groups(groups: int, channels: int) -> None:
    if not hasattr(groups, "__index__"):
        raise TypeError(f"num_groups must be an integer: got {groups!r}.")
    if groups <= 0 or channels % groups != 0:
        divisors = [str(n) for n in range(1, max(channels, 1) + 1) if channels % n == 0]
        choices = " or ".join(filter(None, [", ".join(divisors[:-1]), divisors[-1]]))
        raise ArgumentError(
            f"num_groups must divide the channels: got {groups} groups for {channels} channels. "
            f"Use {choices}."
        )


def _check_channels(x: Tensor, **operands: Tensor | None) -> None:
    check_input(x)
    if x.dim() < 2:
        raise ArgumentError(
            f"Expected at least 2 dimensions for input tensor but received {x.dim()}: "
            "a channel norm takes (N, C, *)."
        )
    for name, operand in operands.items():
        if operand is None:
            continue
        check_operand(name, operand, x)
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
) -> Running | None:
    if mean is None and var is None and training:
        return None
    if mean is None or var is None:
        missing = "running_mean" if mean is None else "running_var"
        raise ArgumentError(
            f"running_mean and running_var must both be given, or both be None in training: "
            f"got no {missing}."
        )
    _check_channels(x, running_mean=mean, running_var=var)
    if (mean.requires_grad or var.requires_grad) and torch.is_grad_enabled():
        raise ArgumentError(
            "running statistics are not differentiable: got one that requires grad. Detach it."
        )
    if batches is not None and batches.numel() != 1:
        raise ArgumentError(
            f"num_batches_tracked must be one number: got shape {tuple(batches.shape)}."
        )
    return Running(mean, var, None if momentum is None else float(momentum), batches)


def _too_few(what: str, size: object) -> ArgumentError:
    return ArgumentError(f"Expected more than 1 {what} when training, got input size {size}")
