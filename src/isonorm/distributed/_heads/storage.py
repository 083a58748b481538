"""A module whose parameters are split by class: its state dict, and its guard against DDP."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isonorm._core import collectives
from isonorm._core.errors import ArgumentError

from .._joining import all_cat
from .._shards import class_range


class ShardedModule(nn.Module):
    """Every parameter has a row for each class in `classes`."""

    _wrapped_by_ddp = False

    def __init__(self, num_classes: int, process_group: collectives.Group) -> None:
        super().__init__()
        self.num_classes, self.process_group = num_classes, process_group
        self.classes = class_range(num_classes, process_group)
        self._place = collectives.rank(process_group), collectives.world_size(process_group)
        if self._place[1] > 1:
            _watch_for_ddp()

    def full_state_dict(self) -> dict[str, Tensor]:
        """The parameters of all classes as plain tensors, which `nn.Linear` loads.

        Every rank must call it, and gets all of them.
        """
        parameters = self.named_parameters(recurse=False)
        return {name: all_cat(p.detach(), 0, self.process_group) for name, p in parameters}

    @property
    def _group(self) -> Any:
        return self.process_group or dist.group.WORLD

    def _check_placement(self) -> None:
        group = self.process_group
        now = collectives.rank(group), collectives.world_size(group)
        if now != self._place:
            raise ArgumentError(
                f"this head was built for rank {self._place[0]} of {self._place[1]}, and runs on "
                f"rank {now[0]} of {now[1]}. Build it after init_process_group."
            )
        if self._wrapped_by_ddp:
            raise ArgumentError(
                "DistributedDataParallel has overwritten this head's shard with rank 0's, and "
                "would average different classes. Build the model again, and call exclude_from_ddp "
                "on the very module that DDP is given, before wrapping it."
            )

    def _as_dtensor(self, shard: Tensor) -> Tensor:
        """A tensor of this rank's rows, as one of all classes: a DTensor on the same memory."""
        if self._place[1] == 1:
            return shard
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.tensor import DTensor, Shard  # slow to import

        mesh = DeviceMesh.from_group(self._group, shard.device.type)
        whole = torch.empty(self.num_classes, *shard.shape[1:], device="meta")
        return DTensor.from_local(shard, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())

    def _own_rows(self, name: str, stored: Any, parameter: Tensor) -> Tensor:
        """The inverse of `_as_dtensor`, which also takes a plain tensor of all classes."""
        shape = (self.num_classes, *parameter.shape[1:])
        if not isinstance(stored, Tensor) or stored.shape != shape:
            raise ArgumentError(
                f"{name} must have the shape of all classes, {shape}: got "
                f"{tuple(getattr(stored, 'shape', ()))}. A plain tensor of one rank's rows does "
                "not say whose they are, so save full_state_dict() or get_state()."
            )
        sharded: Any = stored
        if not hasattr(stored, "device_mesh"):
            return stored[self.classes.start : self.classes.stop]
        mesh = sharded.device_mesh
        found = *(mesh.get_coordinate() or ()), *mesh.shape
        if found != self._place or not sharded.placements[0].is_shard(0):
            raise ArgumentError(
                f"{name} must be the shard of rank {self._place[0]} of {self._place[1]}: got "
                f"{sharded.placements} at (rank, ranks) = {found}. To change the split, load it "
                "through torch.distributed.checkpoint."
            )
        return sharded.to_local()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, parameter in self.named_parameters(prefix=prefix[:-1], recurse=False):
            destination[name] = parameter if keep_vars else self._as_dtensor(destination[name])

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        parameters = dict(self.named_parameters(prefix=prefix[:-1], recurse=False))
        try:
            own = {
                n: self._own_rows(n, state_dict[n], p)
                for n, p in parameters.items()
                if n in state_dict
            }
        except ArgumentError as error:
            error_messages = rest[-1]
            error_messages.append(str(error))
            return
        super()._load_from_state_dict(state_dict | own, prefix, *rest)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return collectives.copy_sharing_group(self, memo)


@functools.cache
def _watch_for_ddp() -> None:
    """A module is not told when it is wrapped, and may be called outside the wrapper's forward."""
    nn.modules.module.register_module_module_registration_hook(_note_wrapping)


def _note_wrapping(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if (
        not isinstance(parent, nn.parallel.DistributedDataParallel)
        or name != "module"
        or child is None
    ):
        return
    managed = {p for n, p in child.named_parameters() if n not in parent.parameters_to_ignore}
    ranks = set(dist.get_process_group_ranks(parent.process_group))
    for module in child.modules():
        if isinstance(module, ShardedModule) and not managed.isdisjoint(module.parameters()):
            # DDP across replicas of one shard is as it should be.
            shared = ranks.intersection(dist.get_process_group_ranks(module._group))
            module._wrapped_by_ddp |= len(shared) > 1
