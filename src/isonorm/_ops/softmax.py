"""Softmax and its logarithm: checks, route and gradient."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._core.layouts import laid_out_like
from isonorm._core.masks import checked_mask
from isonorm._reference import softmax as reference

from .autograd import backward_as_op, differentiable, kernel_can_run_backward, needs_grad
from .checks import autocast, check_input, checked_dim, only_torch_takes
from .routing import KERNELS, overridable, route


@overridable
def softmax(
    x: Tensor, mask: Tensor | None, dim: int | None, dtype: torch.dtype | None, log: bool
) -> Tensor:
    if only_torch_takes(x, mask):
        return (F.log_softmax if log else F.softmax)(x, dim, dtype=dtype)
    if dtype is not None:
        x = x.to(dtype)
    check_input(x)
    if dtype is None:
        (x,) = autocast(x, ("cuda", "xpu", "mps"))
    dim = checked_dim(x, _implicit_dim(x, log) if dim is None else dim)
    mask = None if mask is None else checked_mask(x, mask)
    if x.dim() == 0:
        return softmax(x[None], None if mask is None else mask[None], 0, x.dtype, log)[0]
    chosen = route(x, mask)
    if chosen is None:
        return reference.normalize(x, mask, dim, log)
    run = _forward_op if chosen.as_op else _apply if needs_grad(x) else _forward
    return run(x, mask, dim, log, chosen.backend)


def _implicit_dim(x: Tensor, log: bool) -> int:
    if not torch.compiler.is_compiling():
        warnings.warn(
            f"Implicit dimension choice for {'log_softmax' if log else 'softmax'} has been "
            "deprecated. Change the call to include dim=X as an argument.",
            stacklevel=5,
        )
    return 0 if x.dim() in (0, 1, 3) else 1


def _forward(x: Tensor, mask: Tensor | None, dim: int, log: bool, backend: str) -> Tensor:
    if x.numel() == 0:  # a compiled graph may learn this only as it runs
        return torch.empty_like(x)
    return laid_out_like(KERNELS[backend].softmax.normalize(x, mask, dim, log), x)


def _backward(
    grad: Tensor, y: Tensor, mask: Tensor | None, dim: int, log: bool, backend: str
) -> Tensor:
    if y.numel() == 0:
        return torch.empty_like(y)
    return laid_out_like(KERNELS[backend].softmax.gradient(grad, y, mask, dim, log), y)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # The output, as in torch: whatever comes next usually saves it too, and the input can be freed.
    _, mask, ctx.dim, ctx.log, ctx.backend = inputs
    ctx.save_for_backward(output, mask)


def _gradients(ctx: Any, grad: Tensor, as_op: bool) -> tuple[Tensor | None, ...]:
    y, mask = ctx.saved_tensors
    if kernel_can_run_backward(grad, as_op):
        run = _backward_op if backward_as_op(as_op) else _backward
        dx = run(grad, y, mask, ctx.dim, ctx.log, ctx.backend)
    else:
        dx = reference.gradient(grad, y, mask, ctx.dim, ctx.log)
    return dx, None, None, None, None


_apply, _forward_op = differentiable("softmax", _forward, _save, _gradients)
_backward_op = torch.library.custom_op("isonorm::softmax_backward", _backward, mutates_args=())
_backward_op.register_fake(lambda grad, y, *_: torch.empty_like(y))
