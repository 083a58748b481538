"""Run a checked channel norm on its route, with gradients.

`groups` is None for statistics over the whole batch. `frozen` normalizes by running statistics.
"""

from typing import Any

import torch
from torch import Tensor

from isonorm._core.layouts import laid_out_like, viewed_as_channels
from isonorm._core.statistics import COUNT, RSTD, Running, frozen_statistics, outgrew_float64
from isonorm._core.torch_internals import direct_apply
from isonorm._reference import channel as reference
from isonorm._reference.common import working_dtype

from ..autograd import (
    backward_as_op,
    differentiate,
    kernel_can_run_backward,
    needs_grad,
    new_parameter_gradients,
    shaped,
)
from ..routing import KERNELS, route
from ..stages import new_statistics


def channel_norm(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int | None,
    eps: float,
    running: Running | None,
    frozen: bool,
) -> Tensor:
    buffers = () if running is None else (running.mean, running.var, running.batches)
    chosen = route(x, mask, weight, bias, *buffers)
    given = None
    if frozen and running is not None:
        given = frozen_statistics(running, eps, torch.float64 if chosen else working_dtype(x))
        running = None

    if chosen is None or chosen.as_op:
        if chosen is None:
            y, statistics = _reference(x, weight, bias, mask, given, groups, eps)
        else:
            y, statistics = _forward_op(x, weight, bias, mask, given, groups, eps, chosen.backend)
        if running is not None:
            reference.track(statistics, running, always_count=mask is None)
        return y

    viewed = x if x.is_contiguous() else viewed_as_channels(x, groups is None)[0]  # one copy, saved
    inputs = viewed, weight, bias, mask, given, groups, eps, chosen.backend
    if needs_grad(x, weight, bias):
        found: list[Tensor] = []
        y, statistics = _apply(*inputs, found), found[0]
    else:
        y, statistics = _forward(*inputs)
    if running is not None:
        KERNELS[chosen.backend].channel.track(statistics, running)
    return y if viewed is x else laid_out_like(y, x)


def track(statistics: Tensor, running: Running, always_count: bool) -> None:
    """Update running statistics by a route that does not depend on the input: ranks must agree."""
    chosen = route(running.mean, running.var, statistics, running.batches)
    if chosen is None or chosen.as_op or (always_count and not statistics[0, COUNT]):
        reference.track(statistics, running, always_count)
    else:
        KERNELS[chosen.backend].channel.track(statistics, running)


def _reference(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    given: Tensor | None,
    groups: int | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    if given is not None:
        return reference.apply(x, mask, given, weight, bias), given
    return reference.normalize(x, mask, weight, bias, groups, eps)


def _forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    given: Tensor | None,
    groups: int | None,
    eps: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    if x.numel() == 0:  # a compiled graph may learn this only as it runs
        return torch.empty_like(x), new_statistics(x, groups).zero_()
    kernels = KERNELS[backend].channel
    if given is not None:
        return laid_out_like(kernels.apply(x, mask, given, weight, bias), x), given.clone()
    y, statistics = kernels.normalize(x, mask, weight, bias, groups, eps)
    if outgrew_float64(x, statistics):
        exact, statistics = reference.normalize(x, mask, weight, bias, groups, eps)
        y.copy_(exact)
    return laid_out_like(y, x), statistics


def _backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    mask: Tensor | None,
    statistics: Tensor,
    frozen: bool,
    for_input: bool,
    for_parameters: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of input, weight and bias. Those not asked for may hold anything."""
    if x.numel() == 0:
        dw, db = new_parameter_gradients(x, x.shape[1])
        return torch.empty_like(x) if for_input else x.new_empty(0), dw, db
    kernels = KERNELS[backend].channel
    if for_input and not frozen:
        dx, dw, db = kernels.gradients(grad, x, mask, statistics, weight)
        return laid_out_like(dx, x), dw, db
    if for_parameters:
        _, dw, db = kernels.grad_sums(grad, x, mask, statistics, weight)
    else:
        dw, db = new_parameter_gradients(x, x.shape[1])
    if not for_input:
        return x.new_empty(0), dw, db
    scale_only = torch.zeros_like(statistics)  # dx = g · rstd · w, whatever x holds
    scale_only[:, RSTD] = statistics[:, RSTD]
    return kernels.apply(laid_out_like(grad, x), mask, scale_only, weight, None), dw, db


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, mask, given, ctx.groups, ctx.eps, ctx.backend = inputs
    ctx.frozen, ctx.bias_shape = given is not None, None if bias is None else bias.shape
    ctx.save_for_backward(x, weight, mask, output[1])


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _save(ctx, inputs, output)
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, grad: Tensor, as_op: bool) -> tuple[Tensor | None, ...]:
    x, weight, mask, statistics = ctx.saved_tensors
    for_input, for_weight, for_bias = needed = ctx.needs_input_grad[:3]
    if kernel_can_run_backward(grad, as_op):
        run = _backward_op if backward_as_op(as_op) else _backward
        for_parameters = for_weight or for_bias
        dx, dw, db = run(
            grad, x, weight, mask, statistics, ctx.frozen, for_input, for_parameters, ctx.backend
        )
        grads = [
            dx if for_input else None,
            shaped(dw, weight.shape) if for_weight else None,
            shaped(db, ctx.bias_shape) if for_bias else None,
        ]
    else:
        # No gradient depends on the bias, so it was not saved.
        bias = statistics.new_zeros(ctx.bias_shape) if for_bias else None
        rest = mask, statistics if ctx.frozen else None, ctx.groups, ctx.eps
        grads = differentiate(
            lambda x, weight, bias: _reference(x, weight, bias, *rest)[0],
            (x, weight, bias),
            needed,
            grad,
        )
    return (*grads, *[None] * 5)


class _ChannelNorm(torch.autograd.Function):
    """The statistics go to a list, the last argument: a second output would cost autograd time."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = _forward(*inputs[:-1])
        _save(ctx, inputs[:-1], output)
        inputs[-1].append(output[1])
        return output[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, grad, as_op=False), None


_apply = direct_apply(_ChannelNorm)
_forward_op = torch.library.custom_op("isonorm::channel_norm", _forward, mutates_args=())
_backward_op = torch.library.custom_op("isonorm::channel_norm_backward", _backward, mutates_args=())
_forward_op.register_autograd(
    lambda ctx, grad, _: _gradients(ctx, grad, as_op=True), setup_context=_save_for_op
)


@_forward_op.register_fake
def _(x, weight, bias, mask, given, groups, eps, backend):  # type: ignore[no-untyped-def]
    return torch.empty_like(x), new_statistics(x, groups)


@_backward_op.register_fake
def _(grad, x, weight, mask, statistics, frozen, for_input, for_parameters, backend):  # type: ignore[no-untyped-def]
    dx = torch.empty_like(x) if for_input else x.new_empty(0)
    return dx, *new_parameter_gradients(x, x.shape[1])
