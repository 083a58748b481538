"""What a training loop needs around a model with sharded heads: DDP and clipping.

Each head knows its own group. A `process_group` that is given must be that one.
"""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from isonorm._core import collectives, torch_internals
from isonorm._core.collectives import Group
from isonorm._core.errors import ArgumentError
from isonorm._core.statistics import wide_dtype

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
    torch_internals.ignore_in_ddp(model, [name for name, parameter in named if parameter in own])
    return model


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module, max_norm: float, norm_type: float = 2.0, process_group: Group = None
) -> Tensor:
    """Clip the gradients of `model` by their norm over all ranks, and return that norm.

    Each shard counts once, and so does each other parameter, whose gradient must be the same on
    every rank. It takes a collective for each head.

    >>> layer = nn.Linear(1, 1)
    >>> layer.weight.grad, layer.bias.grad = torch.tensor([[3.0]]), torch.tensor([4.0])
    >>> clip_grad_norm_(layer, 1.0)
    tensor(5.)
    """
    heads, order = heads_of(model, process_group).values(), float(norm_type)
    if not order > 0:
        raise ArgumentError(f"norm_type must be positive, or inf: got {norm_type}.")
    parameters = list(model.parameters())
    if not parameters:
        return torch.tensor(0.0)

    def norm(owners: Any) -> Tensor:
        # In slices, each summed in float64: one float32 sum over a million classes would drift.
        grads = [p.grad for p in owners if p.grad is not None and p.numel() > 0]
        parts = [
            torch.linalg.vector_norm(part, order, dtype=wide_dtype(part.device)).to(
                parameters[0].device
            )
            for grad in grads
            for part in grad.flatten().split(1 << 20)
        ]
        zero = parameters[0].new_zeros((), dtype=wide_dtype(parameters[0].device))
        return torch.linalg.vector_norm(torch.stack([zero, *parts]), order)

    sharded = {parameter: head for head in heads for parameter in head.parameters()}
    norms = [norm(p for p in parameters if p not in sharded)[None]]
    for head in heads:
        local = norm(p for p, owner in sharded.items() if owner is head)
        norms.append(collectives.gather(local, head.process_group))
    total = torch.linalg.vector_norm(torch.cat(norms), order)
    total = total.to(torch.promote_types(parameters[0].dtype, torch.float32))
    nn.utils.clip_grads_with_norm_(parameters, max_norm, total)
    return total
