"""Run a checked row norm on its route, with gradients. `dims` are ascending and non-negative."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core.layouts import laid_out_like, viewed_as_rows
from isonorm._core.statistics import computed_dtype
from isonorm._reference import row as reference

from ..autograd import (
    backward_as_op,
    differentiable,
    differentiate,
    kernel_can_run_backward,
    needs_grad,
    new_parameter_gradients,
    shaped,
)
from ..routing import KERNELS, route


def row_norm(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dims: tuple[int, ...],
    rule: int,
    eps: float,
) -> Tensor:
    chosen = route(x, mask, weight, bias)
    if chosen is None:
        return reference.normalize(x, mask, weight, bias, dims, rule, eps)
    if chosen.as_op:
        return _forward_op(x, weight, bias, mask, dims, rule, eps, chosen.backend)
    if not needs_grad(x, weight, bias):
        return _forward(x, weight, bias, mask, dims, rule, eps, chosen.backend)
    if x.is_contiguous():
        return _apply(x, weight, bias, mask, dims, rule, eps, chosen.backend)
    viewed = viewed_as_rows(x, dims, weight is not None or bias is not None)[0]  # one copy, saved
    y = _apply(viewed, weight, bias, mask, dims, rule, eps, chosen.backend)
    return y if viewed is x else laid_out_like(y, x)


def _forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    dims: Sequence[int],
    rule: int,
    eps: float,
    backend: str,
) -> Tensor:
    if x.numel() == 0:  # a compiled graph may learn this only as it runs
        return torch.empty_like(x)
    y = KERNELS[backend].row.normalize(x, mask, weight, bias, tuple(dims), rule, eps)
    return laid_out_like(y, x)


def _backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    mask: Tensor | None,
    dims: Sequence[int],
    rule: int,
    eps: float,
    for_input: bool,
    for_parameters: bool,
    backend: str,
) -> list[Tensor]:
    """The input's gradient if it is asked for, and then those of weight and bias if they are."""
    if x.numel() == 0:
        return _blank_gradients(x, dims, for_input, for_parameters)
    grads = KERNELS[backend].row.gradients(
        grad, x, mask, weight, tuple(dims), rule, eps, for_input, for_parameters
    )
    return [laid_out_like(grads[0], x), *grads[1:]] if for_input else list(grads)


def _blank_gradients(
    x: Tensor, dims: Sequence[int], for_input: bool, for_parameters: bool
) -> list[Tensor]:
    width = math.prod(x.shape[d] for d in dims)
    parameters = new_parameter_gradients(x, width) if for_parameters else []
    return [torch.empty_like(x), *parameters] if for_input else parameters


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, mask = inputs[:4]
    ctx.settings = inputs[4:]
    ctx.save_for_backward(x, weight, mask)


def _gradients(ctx: Any, grad: Tensor, as_op: bool) -> tuple[Tensor | None, ...]:
    x, weight, mask = ctx.saved_tensors
    dims, rule, eps, backend = ctx.settings
    for_input, for_weight, for_bias = needed = ctx.needs_input_grad[:3]
    shape = x.shape[dims[0] :]
    if kernel_can_run_backward(grad, as_op):
        run = _backward_op if backward_as_op(as_op) else _backward
        found = run(
            grad, x, weight, mask, dims, rule, eps, for_input, for_weight or for_bias, backend
        )
        grads = [
            found[0] if for_input else None,
            shaped(found[-2], shape) if for_weight else None,
            shaped(found[-1], shape) if for_bias else None,
        ]
    else:
        bias = (
            x.new_zeros(shape, dtype=computed_dtype(x.dtype)) if for_bias else None
        )  # no gradient depends on it
        grads = differentiate(
            lambda x, weight, bias: reference.normalize(
                x, mask, weight, bias, tuple(dims), rule, eps
            ),
            (x, weight, bias),
            needed,
            grad,
        )
    return (*grads, None, None, None, None, None)


_apply, _forward_op = differentiable("row_norm", _forward, _save, _gradients)
_backward_op = torch.library.custom_op("isonorm::row_norm_backward", _backward, mutates_args=())


@_backward_op.register_fake
def _(grad, x, weight, mask, dims, rule, eps, for_input, for_parameters, backend):  # type: ignore[no-untyped-def]
    return _blank_gradients(x, dims, for_input, for_parameters)
