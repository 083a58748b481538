"""Catch what would take a head's shards for copies of one tensor, before it updates them.

A module is not told when it is wrapped, tied or given to an optimizer. So torch's global hooks
watch for that, from the moment that a head is built on several ranks.
"""

import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn, optim
from torch.nn.modules import module as hooks
from torch.optim.optimizer import register_optimizer_step_pre_hook

from isonorm._core import collectives
from isonorm._core.errors import ArgumentError
from isonorm._internals.distributed import is_flattened, optimizer_across_ranks, ranks_of_fsdp1

TIE_FIX = "To tie an embedding to it, drop the embedding and call head.embed(ids)."

_NOT_ELEMENTWISE = optim.Adafactor, optim.LBFGS, optim.Muon

_watched: "weakref.WeakSet[Any]" = weakref.WeakSet()


def watch(head: nn.Module) -> None:
    _install_hooks()
    _watched.add(head)


@functools.cache
def _install_hooks() -> None:
    hooks.register_module_module_registration_hook(_note_wrapping)
    hooks.register_module_parameter_registration_hook(_refuse_tying)
    register_optimizer_step_pre_hook(_refuse_mixing_optimizer)


def mixes_shards(head: Any, ranks: Iterable[int]) -> bool:
    """Whether these ranks hold different shards of the head. Replicas of one shard may mix."""
    return len(set(ranks).intersection(collectives.members(head.process_group))) > 1


def _owners(parameters: Iterable[Tensor]) -> Iterator[Any]:
    """The heads that any of these belong to."""
    given = set(parameters)
    return (head for head in _watched if not given.isdisjoint(head.parameters()))


def _note_wrapping(parent: Any, name: str, child: nn.Module | None) -> None:
    if child is None:
        return
    if isinstance(parent, nn.parallel.DistributedDataParallel) and name == "module":
        managed = (p for n, p in child.named_parameters() if n not in parent.parameters_to_ignore)
        for head in _owners(managed):
            head._wrapped_by_ddp |= mixes_shards(head, collectives.members(parent.process_group))
    elif (ranks := ranks_of_fsdp1(parent, name)) is not None:
        for head in _watched.intersection(child.modules()):
            if is_flattened(head) and mixes_shards(head, ranks):
                raise ArgumentError(
                    "FullyShardedDataParallel would mix the shards of a head, which hold different "
                    "classes. Build the model again, and pass ignored_states=[head]."
                )


def _refuse_tying(module: nn.Module, name: str, parameter: Tensor | None) -> None:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and parameter is not None:
        for head in _owners([parameter]):
            if module.num_embeddings >= head.num_classes:
                raise ArgumentError(
                    "an embedding needs all classes: got the weight of a head, which has only this "
                    f"rank's. {TIE_FIX}"
                )


def _refuse_mixing_optimizer(optimizer: Any, args: Any, kwargs: Any) -> None:
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    if isinstance(optimizer, _NOT_ELEMENTWISE):
        if list(_owners(parameters)):
            raise ArgumentError(
                f"{type(optimizer).__name__} needs a whole weight, and each rank has only a shard "
                "of a head's. Give the head's parameters an ordinary optimizer, such as AdamW."
            )
    elif (found := optimizer_across_ranks(optimizer)) is not None:
        name, ranks = found[0], collectives.members(found[1])
        if any(mixes_shards(head, ranks) for head in _owners(parameters)):
            raise ArgumentError(
                f"{name} would mix the shards of a head, which hold different classes. Give the "
                "head's parameters an ordinary optimizer: they are sharded already."
            )
