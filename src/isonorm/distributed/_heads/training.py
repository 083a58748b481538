"""What a training loop needs around a model with sharded heads: DDP and clipping.

Each head knows its own group. A `process_group` that is given must be that one.
"""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from isonorm._core import collectives
from isonorm._core.collectives import Grid, Group
from isonorm._core.devices import wide_dtype
from isonorm._core.errors import ArgumentError
from isonorm._internals.distributed import ignore_in_ddp
from isonorm._internals.modes import subclasses_ignored
from isonorm._internals.tensors import is_dtensor

from .._dtensor.sharding import Sharding, redistributed
from .base import Head

_Module = TypeVar("_Module", bound=nn.Module)


def heads_of(model: nn.Module, group: Group) -> dict[str, Head]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"pass the model, not its parameters: got {type(model).__name__}.")
    heads = {name: module for name, module in model.named_modules() if isinstance(module, Head)}
    for name, head in heads.items():
        if group is not None and group is not head._group:
            raise ArgumentError(f"process_group must be the group of head {name!r}. Leave it out.")
    return heads


def exclude_from_ddp(model: _Module, process_group: Group = None) -> _Module:
    """Keep DistributedDataParallel from the heads in `model`. Call it before wrapping.

    DDP would overwrite every shard with rank 0's, and then average different classes.

    Returns:
        `model`.

    >>> from isonorm.distributed import ShardedLinearHead
    >>> model = exclude_from_ddp(nn.ModuleDict({"head": ShardedLinearHead(4, 9)}))
    """
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise ArgumentError(
            "exclude_from_ddp must come before wrapping: DDP has overwritten the shards by now."
        )
    heads = heads_of(model, process_group).values()
    own = {parameter for head in heads for parameter in head.parameters()}
    named = model.named_parameters(remove_duplicate=False)
    ignore_in_ddp(model, [name for name, parameter in named if parameter in own])
    return model


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module, max_norm: float, norm_type: float = 2.0, process_group: Group = None
) -> Tensor:
    """Clip the gradients of `model` by their norm over all ranks, and return that norm.

    Each shard counts once, whether it is a head's or a DTensor's, as under `fully_shard`. So does
    each other parameter, whose gradient must be the same on every rank. It takes a collective for
    each group that shards a parameter, and reduces any gradient that is still `Partial`.

    >>> layer = nn.Linear(1, 1)
    >>> layer.weight.grad, layer.bias.grad = torch.tensor([[3.0]]), torch.tensor([4.0])
    >>> clip_grad_norm_(layer, 1.0)
    tensor(5.)
    """
    heads, order = heads_of(model, process_group).values(), float(norm_type)
    if not order > 0:
        raise ArgumentError(f"norm_type must be positive, or inf: got {norm_type}.")
    parameters: list[Any] = list(model.parameters())
    if not parameters:
        return torch.tensor(0.0)

    # Sort the gradients by the groups that shard their parameters, which is alike on all ranks.
    owners = {parameter: head for head in heads for parameter in head.parameters()}
    shards: dict[tuple[Group, ...], list[Tensor]] = {}
    meshes: dict[object, list[Tensor]] = {}
    for p in parameters:
        groups: tuple[Group, ...] = (owners[p].process_group,) if p in owners else ()
        grad = p.grad
        if is_dtensor(p):
            groups += Sharding(p).grid(range(p.dim())).groups
            if grad is not None:
                p.grad = redistributed(grad, p.placements)
                grad = Sharding(p.grad).shard()
        shards.setdefault(groups, []).extend([] if grad is None else [grad])
        meshes.setdefault(getattr(p, "device_mesh", None), []).append(p)

    device = parameters[0].device
    with subclasses_ignored():  # or a `HeadShard` would refuse to give its norm
        own = {groups: _norm(grads, order, device) for groups, grads in shards.items()}
    norms = [collectives.gather(norm, Grid(groups)) for groups, norm in own.items()]
    total = torch.linalg.vector_norm(torch.cat(norms), order)
    total = total.to(torch.promote_types(parameters[0].dtype, torch.float32))
    for alike in meshes.values():  # torch's fused multiplication takes one mesh at a time
        with subclasses_ignored():
            nn.utils.clip_grads_with_norm_(alike, max_norm, total)
    return total


def _norm(grads: list[Tensor], order: float, device: torch.device) -> Tensor:
    """Their norm, in float64 and in slices: one float32 sum over a million classes would drift."""
    parts = [
        torch.linalg.vector_norm(part, order, dtype=wide_dtype(part.device)).to(device)
        for grad in grads
        if grad.numel() > 0
        for part in grad.flatten().split(1 << 20)
    ]
    zero = torch.zeros((), dtype=wide_dtype(device), device=device)
    return torch.linalg.vector_norm(torch.stack([zero, *parts]), order)
