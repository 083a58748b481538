"""The two collectives that everything is built from, and their derivatives.

A value is either *local*, one per rank, with the ranks' objectives adding up, or *replicated*, the
same on all ranks and counted once. `sum_once` goes from local to replicated and `share` goes back.
Each is the other's adjoint, which gives derivatives of any order.
"""

import copy
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import ArgumentError
from .torch_internals import function_output

Group: TypeAlias = "dist.ProcessGroup | None"

# torch 2.13 renamed it.
_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"


def world_size(group: Group) -> int:
    """One rank, if torch.distributed is not initialized."""
    if group is None and not (dist.is_available() and dist.is_initialized()):
        return 1
    if not isinstance(group, dist.ProcessGroup) and group is not None:
        raise ArgumentError(
            f"process_group must be a ProcessGroup that this rank belongs to, or None: "
            f"got {group!r}."
        )
    return dist.get_world_size(group)


def rank(group: Group) -> int:
    return dist.get_rank(group) if world_size(group) > 1 else 0


def gather(tensor: Tensor, group: Group) -> Tensor:
    """Every rank's tensor, stacked in rank order. Shapes must agree. It is not differentiable."""
    ranks = world_size(group)
    if ranks == 1:
        return tensor.detach().unsqueeze(0)
    gathered = tensor.new_empty(ranks * tensor.numel())
    getattr(dist, _GATHER)(gathered, tensor.detach().contiguous().view(-1), group=group)
    return gathered.view(ranks, *tensor.shape)


def add_up(tensor: Tensor, group: Group) -> Tensor:
    """The sum over ranks, in a new tensor. Narrow types are summed wide and rounded once."""
    inexact = tensor.is_floating_point() or tensor.is_complex()
    wide = torch.promote_types(tensor.dtype, torch.float32 if inexact else torch.int64)
    total = tensor.detach().to(wide, memory_format=torch.contiguous_format, copy=True)
    if world_size(group) > 1:
        dist.all_reduce(total, group=group)
    return total if tensor.dtype == torch.bool else total.to(tensor.dtype)


def sum_once(local: Tensor, group: Group, known: Tensor | None = None) -> Tensor:
    """The sum over ranks, replicated. If that is `known` already, nothing is sent."""
    return _SumOnce.apply(local, group, known)


def share(replicated: Tensor, group: Group) -> Tensor:
    """Hand a replicated value to each rank. Nothing is sent until backward."""
    if torch.is_grad_enabled() and replicated.requires_grad:
        return _Share.apply(replicated, group)
    return replicated


def sum_shared(local: Tensor, group: Group) -> Tensor:
    """The sum over ranks, for each rank to use in its own objective."""
    return _SumShared.apply(local, group)


def sum_gradient(grad: Tensor, group: Group) -> Tensor:
    """`sum_shared` inside a backward pass, which may or may not be building a graph."""
    return sum_shared(tracked(grad), group) if torch.is_grad_enabled() else add_up(grad, group)


class _SumOnce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, group: Group, known: Tensor | None) -> Tensor:
        ctx.group = group
        return function_output(add_up(local, group)) if known is None else known.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return share(grad, ctx.group), None, None


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replicated: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return replicated.view_as(replicated)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return sum_once(grad, ctx.group), None


class _SumShared(torch.autograd.Function):
    """`share(sum_once(local))` in one step, so that the result is no view and may be modified."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return function_output(add_up(local, group))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return sum_gradient(grad, ctx.group), None


def tracked(tensor: Tensor) -> Tensor:
    """`tensor`, requiring grad. A rank for which it is a constant must still join the backward."""
    return tensor if tensor.requires_grad else tensor.detach().requires_grad_()


def copy_sharing_group(module: Any, memo: dict[int, Any]) -> Any:
    """A deep copy of a module that has a `process_group`. A connection cannot be copied."""
    memo[id(module.process_group)] = module.process_group
    twin = memo[id(module)] = object.__new__(type(module))
    twin.__setstate__(copy.deepcopy(module.__getstate__(), memo))
    return twin
