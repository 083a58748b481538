"""Catch what would take a head's shards for copies of one tensor, before it updates them.

A module is not told when it is wrapped, tied or given to an optimizer. So torch's global hooks
watch for that, from the moment that a head is built on several ranks. They are never removed:
the garbage collector could free the last head while torch is looping over them.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import Tensor, nn, optim
from torch.nn.modules import module as hooks
from torch.optim.optimizer import StateDict, register_optimizer_step_pre_hook

from isonorm._core import collectives
from isonorm._core.errors import ArgumentError
from isonorm._internals.compiler import never_compiled
from isonorm._internals.distributed import has_step_pre_hooks, is_flattened, ranks_of_fsdp1

from . import marks

if TYPE_CHECKING:
    from .storage import ShardedModule

TIE_FIX = "To tie an embedding to it, drop the embedding and call head.embed(ids)."

_NOT_ELEMENTWISE = optim.Adafactor, optim.LBFGS, optim.Muon

_Shards: TypeAlias = "list[tuple[ShardedModule, Tensor]]"

_watched: weakref.WeakSet[ShardedModule] = weakref.WeakSet()
# The optimizers that have our own hooks, with the shards of their last step.
_optimizers: weakref.WeakKeyDictionary[optim.Optimizer, _Shards] = weakref.WeakKeyDictionary()


def watch(head: ShardedModule) -> None:
    if head._is_split or collectives.world_size(None) > 1:
        _install_hooks()
        _watched.add(head)


@functools.cache
def _install_hooks() -> None:
    hooks.register_module_module_registration_hook(_refuse_wrapping)
    hooks.register_module_parameter_registration_hook(_refuse_tying)
    register_optimizer_step_pre_hook(_before_step)


def _owners(parameters: Iterable[Tensor]) -> Iterator[ShardedModule]:
    """The heads that any of these belong to."""
    given = set(parameters)
    return (head for head in _watched if not given.isdisjoint(head.parameters()))


def _refuse_wrapping(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None:
        return
    if isinstance(parent, nn.parallel.DistributedDataParallel) and name == "module":
        members = collectives.members(parent.process_group)
        managed = (p for n, p in child.named_parameters() if n not in parent.parameters_to_ignore)
        averaged = set(_owners(managed))
        if any(head._split.is_mixed_by(members) for head in averaged):
            raise ArgumentError(
                "DistributedDataParallel would mix the shards of a head, which hold different "
                "classes. Call exclude_from_ddp on the very module that DDP is given, before "
                "wrapping it."
            )
        for head in set(_watched).intersection(child.modules()) - averaged:
            if head.weight.requires_grad and not head._split.ranks.issuperset(members):
                raise ArgumentError(
                    "a head that is excluded from DDP must span DDP's ranks, or nothing averages "
                    f"its replicas: got one on {sorted(head._split.ranks)} of {members}. Wrap the "
                    "backbone alone, and the head in a DDP over the ranks that hold its classes."
                )
    elif (ranks := ranks_of_fsdp1(parent, name)) is not None:
        for head in set(_watched).intersection(child.modules()):
            if is_flattened(head) and head._split.is_mixed_by(ranks):
                raise ArgumentError(
                    "FullyShardedDataParallel would mix the shards of a head, which hold different "
                    "classes. Build the model again, and pass ignored_states=[head]."
                )


def _refuse_tying(module: nn.Module, name: str, parameter: Tensor | None) -> None:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and parameter is not None:
        for head in _owners([parameter]):
            if head._is_split and module.num_embeddings >= head.num_classes:
                raise ArgumentError(
                    "an embedding needs all classes: got the weight of a head, which has only this "
                    f"rank's. {TIE_FIX}"
                )


def _shards_in(optimizer: optim.Optimizer) -> _Shards:
    """The optimizer's parameters that are split by class, each with its head."""
    given = {p for group in optimizer.param_groups for p in group["params"]}
    heads = (head for head in _watched if head._is_split)
    return [(head, p) for head in heads for p in head.parameters() if p in given]


@never_compiled  # Dynamo cannot trace a change of a tensor's class
def _before_step(optimizer: Any, *_: object) -> None:
    if not (shards := _shards_in(optimizer)):
        return
    kind = type(optimizer)
    if isinstance(optimizer, _NOT_ELEMENTWISE):  # `HeadShard` would raise only after some updates
        raise ArgumentError(
            f"{kind.__name__} needs a whole weight, and each rank has only a shard of a head's. "
            "Give the head's parameters an ordinary optimizer, such as AdamW."
        )
    if any(base.__name__ == "ZeroRedundancyOptimizer" for base in kind.__mro__):
        members = collectives.members(optimizer.process_group)
        if any(head._split.is_mixed_by(members) for head, _parameter in shards):
            raise ArgumentError(
                f"{kind.__name__} would mix the shards of a head, which hold different classes. "
                "Give the head's parameters an ordinary optimizer: they are sharded already."
            )
    if optimizer not in _optimizers:
        optimizer.register_state_dict_post_hook(_shard_state_dict)
        optimizer.register_step_post_hook(_mark_again)
    _optimizers[optimizer] = shards
    # torch's other optimizers are elementwise, but a user's hook may do anything.
    is_torchs = kind.__module__.startswith("torch.optim.")
    is_elementwise = is_torchs and not has_step_pre_hooks(optimizer)
    for head, parameter in shards:
        state = optimizer.state.get(parameter, {})
        whole = head._whole_shape(parameter)
        for key, value in state.items():  # `load_state_dict` leaves tensors of all classes
            if isinstance(value, Tensor) and value.shape == whole:
                state[key] = head._own_rows(key, value, parameter)
        if parameter.grad is not None and is_elementwise:  # it is faster without the mark
            marks.unmark(parameter.grad)
        else:
            head._split.mark_gradient(parameter)


@never_compiled
def _mark_again(optimizer: optim.Optimizer, *_: object) -> None:
    for head, parameter in _optimizers[optimizer]:
        head._split.mark_gradient(parameter)


def _shard_state_dict(optimizer: optim.Optimizer, state_dict: StateDict) -> None:
    """Turn a head's state into DTensors, or a distributed checkpoint would keep only one rank's."""
    groups = zip(optimizer.param_groups, state_dict["param_groups"], strict=True)
    keys = {
        p: k for own, saved in groups for p, k in zip(own["params"], saved["params"], strict=True)
    }
    entries = state_dict["state"]
    for head, parameter in _shards_in(optimizer):
        if (key := keys[parameter]) in entries:
            entries[key] = {n: head._as_stored(v, parameter) for n, v in entries[key].items()}
