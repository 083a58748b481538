"""What a training loop needs around a model with sharded heads: DDP, clipping and checkpoints.

Each head knows its own group. A `process_group` that is given must be that one.
"""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from isonorm._core import collectives, torch_internals
from isonorm._core.collectives import Group
from isonorm._core.errors import ArgumentError

from .base import Head

_Module = TypeVar("_Module", bound=nn.Module)
_FORMAT = 1


def _heads(model: nn.Module, group: Group) -> dict[str, Head]:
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
    heads = _heads(model, process_group).values()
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
    heads, order = _heads(model, process_group).values(), float(norm_type)
    if not order > 0:
        raise ArgumentError(f"norm_type must be positive, or inf: got {norm_type}.")
    parameters = list(model.parameters())
    if not parameters:
        return torch.tensor(0.0)

    def norm(owners: Any) -> Tensor:
        # In slices, each summed in float64: one float32 sum over a million classes would drift.
        grads = [p.grad for p in owners if p.grad is not None and p.numel() > 0]
        parts = [
            torch.linalg.vector_norm(part, order, dtype=torch.float64).to(parameters[0].device)
            for grad in grads
            for part in grad.flatten().split(1 << 20)
        ]
        zero = parameters[0].new_zeros((), dtype=torch.float64)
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


def get_state(
    model: nn.Module, optimizer: torch.optim.Optimizer, process_group: Group = None
) -> dict[str, Any]:
    """The state of a run, to save with `torch.distributed.checkpoint`, or to load into.

    It has the model, the optimizer and each head's sampler. Whatever is split by class is marked as
    such, so it loads on any number of ranks. Names are the same with and without DDP.

    >>> from isonorm.distributed import ShardedLinearHead
    >>> head = ShardedLinearHead(4, 9)
    >>> optimizer = torch.optim.Adam(head.parameters())
    >>> state = get_state(head, optimizer)  # then dcp.save(state, ...) or dcp.load(state, ...)
    >>> set_state(head, optimizer, state)
    """
    from torch.distributed.checkpoint.state_dict import get_state_dict  # slow to import

    heads, stepped = _named_heads(model, optimizer, process_group), bool(optimizer.state)
    # To have tensors to load into, torch lets a fresh optimizer take an empty step, but only if
    # there are no gradients.
    grads = {p: p.grad for group in optimizer.param_groups for p in group["params"]}
    try:
        for parameter in grads:
            parameter.grad = None
        model_state, optimizer_state = get_state_dict(model, optimizer)
    finally:
        for parameter, grad in grads.items():
            parameter.grad = grad
        if not stepped:
            optimizer.state.clear()
    return {
        "format": _FORMAT,
        "model": model_state,
        "optimizer": _map_shards(heads, optimizer_state, marking=True),
        "stepped": stepped,
        "samplers": {name: torch.tensor([h._seed, h._steps]) for name, h in heads.items()},
    }


def set_state(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    state: dict[str, Any],
    process_group: Group = None,
) -> None:
    """Resume from what `get_state` returned, after a checkpoint was loaded into it.

    State for other classes, or of another rank, is refused before anything changes.
    See `get_state` for an example.
    """
    from torch.distributed.checkpoint.state_dict import set_state_dict

    heads = _named_heads(model, optimizer, process_group)
    if state.get("format") != _FORMAT or state["samplers"].keys() != heads.keys():
        raise ArgumentError(
            f"state must come from get_state, in format {_FORMAT}, for the heads {list(heads)}: "
            f"got format {state.get('format')} for {list(state.get('samplers', ()))}."
        )
    for prefix, head in heads.items():
        for name, parameter in head.named_parameters(prefix):
            head._own_rows(name, state["model"].get(name), parameter)
    optimizer_state = _map_shards(heads, state["optimizer"], marking=False)
    set_state_dict(
        model, optimizer, model_state_dict=dict(state["model"]), optim_state_dict=optimizer_state
    )
    if not state["stepped"]:
        optimizer.state.clear()
    for name, head in heads.items():
        head._seed, head._steps = state["samplers"][name].tolist()


def _named_heads(
    model: nn.Module, optimizer: torch.optim.Optimizer, group: Group
) -> dict[str, Head]:
    """The heads by their names in a checkpoint, where their shards must have no other name."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"pass one optimizer at a time: got {type(optimizer).__name__}.")
    heads = _heads(model, group)
    owners = {parameter: head for head in heads.values() for parameter in head.parameters()}
    for prefix, module in model.named_modules():
        for name, parameter in module.named_parameters(prefix, recurse=False):
            if owners.get(parameter, module) is not module:
                raise ArgumentError(
                    f"a head's parameters must be its own to be saved as shards: {name} is tied to "
                    "one, or parametrizes it. Read head.weight where it is needed instead."
                )
    return {torch_internals.checkpoint_name(model, name): head for name, head in heads.items()}


def _map_shards(heads: dict[str, Head], optimizer_state: Any, marking: bool) -> dict[str, Any]:
    """The optimizer's state, with what it holds per class marked as sharded, or unmarked."""
    entries = dict(optimizer_state["state"])
    for prefix, head in heads.items():
        for name, parameter in head.named_parameters(prefix):
            if name not in entries:
                continue
            entries[name] = entry = dict(entries[name])
            for key, value in entry.items():
                if not isinstance(value, Tensor) or value.dim() == 0:
                    continue
                if not marking:
                    entry[key] = head._own_rows(f"{key} of {name}", value, parameter)
                elif value.shape == parameter.shape:
                    entry[key] = head._as_dtensor(value)
                else:
                    raise ArgumentError(
                        f"the optimizer's state must be elementwise to be split anew: got {key} of "
                        f"shape {tuple(value.shape)} for {name}. Use SGD, Adam or the like."
                    )
    return optimizer_state | {"state": entries}
