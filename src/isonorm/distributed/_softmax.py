"""Softmax and its logarithm over classes that are split across ranks."""

from typing import Any

import torch
from torch import Tensor

from isonorm._core import collectives
from isonorm._core.collectives import Group, Ranks
from isonorm._core.masks import checked_mask
from isonorm._core.spec import SOFTMAX, Operands
from isonorm._core.statistics import computed_dtype, merged_exponentials, wide
from isonorm._internals.autograd import function_output
from isonorm._internals.tensors import arrived, is_dtensor
from isonorm._ops import stages
from isonorm._ops.backward import backward_route
from isonorm._ops.checks import autocast, check_input, checked_dim
from isonorm._ops.overrides import overridable
from isonorm._ops.routing import Route, route
from isonorm._ops.softmax import softmax
from isonorm._reference.common import nonzero, select, widened

from ._dtensor.sharding import check_group
from ._exchange import FAULTS, Exchange, summed_in_order
from ._shards import check_has_classes, row_shape


def sharded_log_softmax(
    input: Tensor, dim: int = 1, *, mask: Tensor | None = None, process_group: Group = None
) -> Tensor:
    """This rank's shard of the log-softmax over the classes of all ranks.

        y = x − log Σ exp(x)

    Shards may have any width, including 0. All other sizes must agree. It takes one collective
    forward and one backward. `mask` is as in `functional.log_softmax`.

    >>> sharded_log_softmax(torch.zeros(1, 2)).exp()
    tensor([[0.5000, 0.5000]])
    """
    return log_softmax(input, mask, dim, 0.0, process_group)


@overridable
def log_softmax(
    x: Tensor, mask: Tensor | None, dim: int, extra_mass: float, group: Group
) -> Tensor:
    """`extra_mass` is added to Σ exp(x − max x)."""
    check_has_classes(x)
    if is_dtensor(x) and extra_mass == 0:
        check_group(x, group)
        return softmax(x, mask, dim, None, True)
    (x,) = autocast(x, ("cuda", "xpu", "mps"))
    return split_softmax(x, mask, checked_dim(x, dim), True, extra_mass, group)


def split_softmax(
    x: Tensor, mask: Tensor | None, dim: int, log: bool, extra_mass: float, group: Ranks
) -> Tensor:
    """This rank's shard of the softmax or its logarithm."""
    exchange, chosen = Exchange(x, group, "a log-softmax" if log else "a softmax"), None
    exchange.settings, exchange.shape = {"dim": dim, "epsilon": extra_mass}, row_shape(x, dim)
    try:
        check_input(x)
        mask = None if mask is None else checked_mask(x, mask, (), exchange.require)
        chosen = route(SOFTMAX, x, mask)
        local = stages.reduce(chosen, x.detach(), mask, dim, None, False)[:2]
    except FAULTS as error:
        exchange.error, local = error, torch.zeros(2, *exchange.shape, device=x.device)
    peak, mass = merged_exponentials(*exchange.gather(local)[0].unbind(1))
    if not log:
        return _Softmax.apply(x, mask, dim, peak, mass, chosen, group)
    mass = torch.where(mass == 0, 0.0, mass + extra_mass)
    return _LogSoftmax.apply(x, mask, dim, peak, mass, extra_mass, chosen, group)


def probabilities(
    x: Tensor, mask: Tensor | None, dim: int, peak: Tensor, extra_mass: float, group: Ranks
) -> Tensor:
    """This rank's shard of the softmax, in a form that autograd can follow across ranks."""
    powers = select(mask, widened(x, mask) - peak, -torch.inf).exp()
    mass = collectives.sum_shared(powers.sum(dim, keepdim=True), group)
    return powers / nonzero(mass + extra_mass)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        mask: Tensor | None,
        dim: int,
        peak: Tensor,
        mass: Tensor,
        chosen: Route | None,
        group: Ranks,
    ) -> Tensor:
        y = stages.distribute(chosen, Operands(x, mask), dim, peak, 1 / nonzero(mass))
        y = function_output(y)
        ctx.save_for_backward(y, mask)
        ctx.settings = dim, group
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """dx = y · (g − Σ g·y)."""
        (y, mask), (dim, group) = ctx.saved_tensors, ctx.settings
        dx = select(mask, arrived(grad)).to(computed_dtype(y.dtype)) * y
        pull = collectives.sum_gradient(dx.sum(dim, keepdim=True), group, "a softmax")
        dx = dx - y * pull if torch.is_grad_enabled() else dx.addcmul_(y, -pull)
        return select(mask, dx).to(y.dtype), *[None] * 6


class _LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        mask: Tensor | None,
        dim: int,
        peak: Tensor,
        mass: Tensor,
        extra_mass: float,
        chosen: Route | None,
        group: Ranks,
    ) -> Tensor:
        ctx.save_for_backward(x, mask, peak, mass)
        ctx.settings = dim, extra_mass, chosen, group
        return function_output(stages.subtract(chosen, x, mask, dim, peak, nonzero(mass).log()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, mask, peak, mass = ctx.saved_tensors
        (dim, extra_mass, chosen, group), grad = ctx.settings, arrived(grad)
        mask = mass != 0 if mask is None else mask & (mass != 0)  # a row of −inf has no gradient
        local = wide(select(mask, grad).sum(dim, keepdim=True, dtype=computed_dtype(x.dtype)))
        if torch.is_grad_enabled():
            pull = collectives.sum_gradient(local, group, "a log-softmax")
            dx = select(mask, grad - probabilities(x, mask, dim, peak, extra_mass, group) * pull)
            return dx.to(x.dtype), *[None] * 7
        chosen = backward_route(chosen, grad)
        scale = -summed_in_order(local, group, "a log-softmax", local.shape) / nonzero(mass)
        dx = stages.distribute(chosen, Operands(x, mask, grad=grad), dim, peak, scale)
        return dx, *[None] * 7
