"""The state of a run with sharded heads, which loads on any number of ranks."""

from typing import Any

import torch
from torch import Tensor, nn

from isonorm._core.collectives import Group
from isonorm._core.errors import ArgumentError
from isonorm._internals.distributed import checkpoint_name

from .base import Head
from .training import heads_of

_FORMAT = 1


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
        "optimizer": _map_shards(heads, optimizer_state, saving=True),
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
    optimizer_state = _map_shards(heads, state["optimizer"], saving=False)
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
    """The heads by their names in a checkpoint. No other module may own their parameters."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"pass one optimizer at a time: got {type(optimizer).__name__}.")
    heads = heads_of(model, group)
    owners = {parameter: head for head in heads.values() for parameter in head.parameters()}
    for prefix, module in model.named_modules():
        for name, parameter in module.named_parameters(prefix, recurse=False):
            if owners.get(parameter, module) is not module:
                raise ArgumentError(
                    f"a head's parameters must be its own to be saved as shards: {name} is tied to "
                    "one, or parametrizes it. Call head.embed(ids), or read head.weight, instead."
                )
    return {checkpoint_name(model, name): head for name, head in heads.items()}


def _map_shards(heads: dict[str, Head], optimizer_state: Any, saving: bool) -> dict[str, Any]:
    """The optimizer's state, with the heads' entries as DTensors if `saving`, or as shards."""
    entries = dict(optimizer_state["state"])
    for prefix, head in heads.items():
        for name, parameter in head.named_parameters(prefix):
            if name not in entries:
                continue
            entries[name] = entry = dict(entries[name])
            for key, value in entry.items():
                if not isinstance(value, Tensor) or value.dim() == 0:
                    continue
                if not saving:
                    entry[key] = head._own_rows(f"{key} of {name}", value, parameter)
                elif value.shape in (parameter.shape, head._whole_shape(parameter)):
                    entry[key] = head._as_stored(value, parameter)
                else:
                    raise ArgumentError(
                        f"the optimizer's state must be elementwise to be split anew: got {key} of "
                        f"shape {tuple(value.shape)} for {name}. Use SGD, Adam or the like."
                    )
    return optimizer_state | {"state": entries}
