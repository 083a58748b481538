"""A norm in separate stages, for callers that put a collective, or a user, between them.

A stage is not differentiable. Its first argument is the route, and the rest are those of the
primitive of its name, which every backend and the reference have.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isonorm._core.layouts import laid_out_like
from isonorm._core.statistics import COLUMNS, outgrew_float64
from isonorm._reference import channel, softmax

from .autograd import new_parameter_gradients
from .routing import KERNELS, Route


def _stage(
    reference: Callable[..., Any], fake: Callable[..., Any]
) -> Callable[[Any], Callable[..., Any]]:
    def register(kernel: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(kernel)
        def at_run_time(*args: Any) -> Any:  # a compiled graph may find an empty input only now
            return kernel(*args) if args[0].numel() else reference(*args[:-1])

        op = torch.library.custom_op(f"isonorm::{kernel.__name__}", at_run_time, mutates_args=())
        op.register_fake(fake)

        def run(route: Route | None, *args: Any) -> Any:
            if route is None:
                return reference(*args)
            return (op if route.as_op else kernel)(*args, route.backend)

        return run

    return register


def new_statistics(x: Tensor, groups: int | None) -> Tensor:
    rows = (x.shape[1],) if groups is None else (x.shape[0], groups)
    return x.new_empty((*rows, COLUMNS), dtype=torch.float64)


@_stage(channel.moments, lambda x, mask, groups, *_: new_statistics(x, groups))
def moments(x: Tensor, mask: Tensor | None, groups: int | None, eps: float, backend: str) -> Tensor:
    statistics = KERNELS[backend].channel.moments(x, mask, groups, eps)
    return channel.moments(x, mask, groups, eps) if outgrew_float64(x, statistics) else statistics


@_stage(channel.apply, lambda x, *_: torch.empty_like(x))
def apply(
    x: Tensor,
    mask: Tensor | None,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    backend: str,
) -> Tensor:
    return laid_out_like(KERNELS[backend].channel.apply(x, mask, statistics, weight, bias), x)


@_stage(
    channel.grad_sums,
    lambda grad, x, mask, statistics, *_: (
        statistics.new_empty(*statistics.shape[:-1], 2),
        *new_parameter_gradients(x, x.shape[1]),
    ),
)
def grad_sums(
    grad: Tensor,
    x: Tensor,
    mask: Tensor | None,
    statistics: Tensor,
    weight: Tensor | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    return KERNELS[backend].channel.grad_sums(grad, x, mask, statistics, weight)


@_stage(channel.grad_apply, lambda grad, x, *_: torch.empty_like(x))
def grad_apply(
    grad: Tensor,
    x: Tensor,
    mask: Tensor | None,
    statistics: Tensor,
    weight: Tensor | None,
    projections: Tensor,
    backend: str,
) -> Tensor:
    dx = KERNELS[backend].channel.grad_apply(grad, x, mask, statistics, weight, projections)
    return laid_out_like(dx, x)


@_stage(
    softmax.reduce,
    lambda x, mask, dim, *_: x.new_empty(
        (3, *x.shape[:dim], 1, *x.shape[dim + 1 :]), dtype=torch.float64
    ),
)
def reduce(
    x: Tensor, mask: Tensor | None, dim: int, weight: Tensor | None, with_gaps: bool, backend: str
) -> Tensor:
    return KERNELS[backend].softmax.reduce(x, mask, dim, weight, with_gaps)


@_stage(softmax.subtract, lambda x, *_: torch.empty_like(x))
def subtract(
    x: Tensor, mask: Tensor | None, dim: int, peak: Tensor, log_mass: Tensor, backend: str
) -> Tensor:
    return laid_out_like(KERNELS[backend].softmax.subtract(x, mask, dim, peak, log_mass), x)


@_stage(softmax.distribute, lambda x, *_: torch.empty_like(x))
def distribute(
    x: Tensor,
    mask: Tensor | None,
    dim: int,
    peak: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    weight: Tensor | None,
    grad: Tensor | None,
    backend: str,
) -> Tensor:
    dx = KERNELS[backend].softmax.distribute(x, mask, dim, peak, scale, offset, weight, grad)
    return laid_out_like(dx, x)
