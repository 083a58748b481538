"""A module whose parameters are split by class: the checks of their placement, and its state dict.

`fully_shard` may split a shard further, across ranks that hold replicas of it. Outside forward the
parameter is then a DTensor of this rank's classes.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isonorm._core import collectives
from isonorm._core.errors import ArgumentError
from isonorm._internals.distributed import hook_gradient_first
from isonorm._internals.tensors import is_dtensor

from .._dtensor.sharding import Sharding, dtensor_from, full_tensor, mesh_ranks
from .._joining import all_cat
from .._shards import class_range
from . import guards, marks

if TYPE_CHECKING:
    from torch.distributed.tensor import Placement

# One object for equal values, so that a parameter's hook compares equal from call to call.
_split_of = functools.cache(marks.Split)


class ShardedModule(nn.Module):
    """Every parameter has a row for each class in `classes`."""

    weight: nn.Parameter
    _is_cut = False  # whether `fully_shard` has made DTensors of the parameters

    def __init__(self, num_classes: int, process_group: collectives.Group) -> None:
        super().__init__()
        self.num_classes, self.process_group = num_classes, process_group
        self.classes = class_range(num_classes, process_group)
        self._place = collectives.rank(process_group), collectives.world_size(process_group)
        guards.watch(self)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        guards.watch(self)

    def __setattr__(self, name: str, value: Tensor | nn.Module) -> None:
        """`fully_shard` bypasses `register_parameter`, unless a module defines this."""
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: Any) -> None:
        has_fsdp = is_dtensor(param) and self._is_split
        if has_fsdp and self._split.is_mixed_by(mesh_ranks(param.device_mesh)):
            raise ArgumentError(
                f"a head's {name} holds different classes on each rank, and cannot be distributed "
                "across those ranks again. Build the model anew, and pass fully_shard "
                f"ignored_params=set(head.parameters()). {guards.TIE_FIX}"
            )
        super().register_parameter(name, param)
        if has_fsdp:
            self._is_cut = True
            self._mark_gradients()

    def full_state_dict(self) -> dict[str, Tensor]:
        """The parameters of all classes as plain tensors, which `nn.Linear` loads.

        Every rank must call it, and gets all of them.
        """
        parameters = self.named_parameters(recurse=False)
        return {n: all_cat(full_tensor(p.detach()), 0, self.process_group) for n, p in parameters}

    @property
    def _group(self) -> Any:
        return self.process_group or dist.group.WORLD

    @property
    def _is_split(self) -> bool:
        return self._place[1] > 1

    @functools.cached_property
    def _ranks(self) -> frozenset[int]:
        return frozenset(collectives.members(self.process_group))

    @property
    def _split(self) -> marks.Split:
        return _split_of(self._ranks, len(self.classes))

    def _mark_gradients(self) -> None:
        """Hook the parameters. Leave out the temporary copies that `fully_shard` gathers."""
        if not self._is_split:
            return
        hooks = self._split.mark_incoming, self._split.mark_gradient
        for parameter in self.parameters():
            is_stored = parameter.is_leaf and is_dtensor(parameter) == self._is_cut
            if is_stored and parameter.requires_grad:
                hook_gradient_first(parameter, *hooks)

    def _check_placement(self) -> None:
        group = self.process_group
        now = collectives.rank(group), collectives.world_size(group)
        if now != self._place:
            raise ArgumentError(
                f"this head was built for rank {self._place[0]} of {self._place[1]}, and runs on "
                f"rank {now[0]} of {now[1]}. Build it after init_process_group."
            )
        for name, parameter in self.named_parameters(recurse=False):
            if is_dtensor(parameter):
                raise ArgumentError(
                    f"fully_shard has not gathered this head's {name}. Call the head inside the "
                    "forward of the module that it was given, or pass the method's name to "
                    "register_fsdp_forward_method."
                )
            self._check_rows(name, parameter)
        self._mark_gradients()  # at each call, since a parameter may be replaced or unfrozen

    def _check_rows(self, name: str, parameter: Tensor) -> None:
        if self._is_split and parameter.shape[:1] != (len(self.classes),):
            raise ArgumentError(
                f"a head's {name} must have a row for each of this rank's {len(self.classes)} "
                f"classes: got shape {tuple(parameter.shape)}. {guards.TIE_FIX}"
            )

    def _whole_shape(self, shard: Tensor) -> tuple[int, ...]:
        return self.num_classes, *shard.shape[1:]

    def _as_stored(self, value: object, parameter: Tensor) -> object:
        """A value of an optimizer's state, for saving: a DTensor if elementwise, or else marked."""
        if not isinstance(value, Tensor) or value.dim() == 0:
            return value
        value = marks.unmarked(value)
        if value.shape == self._whole_shape(parameter) and (
            is_dtensor(value) or not self._is_split
        ):
            return value
        if value.shape == parameter.shape:
            return self._as_dtensor(value)
        return marks.mark(value, self._split) if self._is_split else value

    def _as_dtensor(self, shard: Any) -> Tensor:
        """A tensor of this rank's rows, as one of all classes: a DTensor on the same storage."""
        if not self._is_split:
            return shard
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.tensor import Shard  # slow to import

        shape, device = self._whole_shape(shard), shard.device.type
        if not is_dtensor(shard):
            return dtensor_from(
                shard, DeviceMesh.from_group(self._group, device), [Shard(0)], shape
            )
        # Stack the `fully_shard` meshes of the head's ranks. Each is this rank's plus an offset.
        inner = shard.device_mesh
        ranks = [inner.mesh + rank - dist.get_rank() for rank in collectives.members(self._group)]
        groups = [self._group, *inner.get_all_groups()]
        names = tuple(map(str, range(inner.ndim + 1)))
        mesh = DeviceMesh.from_group(groups, device, torch.stack(ranks), mesh_dim_names=names)
        return dtensor_from(shard.to_local(), mesh, [Shard(0), *shard.placements], shape)

    def _own_rows(self, name: str, stored: object, parameter: Tensor) -> Tensor:
        """The inverse of `_as_dtensor`, which also takes a plain tensor of all classes."""
        shape = self._whole_shape(parameter)
        if not isinstance(stored, Tensor) or stored.shape != shape:
            raise ArgumentError(
                f"{name} must have the shape of all classes, {shape}: got "
                f"{tuple(getattr(stored, 'shape', ()))}. A plain tensor of one rank's rows does "
                "not say whose they are, so save full_state_dict() or get_state()."
            )
        if not is_dtensor(stored):
            return sharded_like(parameter, stored[self.classes.start : self.classes.stop])
        dtensor: Any = stored
        found, wanted = _shardings(dtensor), _shardings(self._as_dtensor(parameter.detach()))
        if found != wanted:
            raise ArgumentError(
                f"{name} must be the shard of {_in_words(wanted)}: got that of {_in_words(found)}. "
                "To change the split, load it through torch.distributed.checkpoint."
            )
        local = dtensor.to_local()
        return Sharding(parameter).wrap_like_input(local) if is_dtensor(parameter) else local

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, parameter in self.named_parameters(prefix=prefix[:-1], recurse=False):
            self._check_rows(name, parameter)
            destination[name] = parameter if keep_vars else self._as_dtensor(destination[name])

    def _load_from_state_dict(self, state_dict: dict[str, object], prefix: str, *rest: Any) -> None:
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

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return collectives.copy_sharing_group(self, memo)


def sharded_like(parameter: Tensor, rows: Tensor) -> Tensor:
    """A plain tensor of this rank's classes, as a DTensor like the parameter if that is one."""
    if not is_dtensor(parameter):
        return rows
    sharding = Sharding(parameter)
    local = sharding.local_part("the rows", rows.detach(), sharding.broadcast(rows.shape))
    return sharding.wrap_like_input(local.contiguous())


def _shardings(x: Any) -> list[tuple[Placement, int, int]]:
    """Each placement that shards a tensor, this rank's index in it, and its number of ranks."""
    if not is_dtensor(x):
        return []
    mesh = x.device_mesh
    dims = zip(x.placements, mesh.get_coordinate() or [-1] * mesh.ndim, mesh.shape, strict=True)
    return [(p, index, ranks) for p, index, ranks in dims if ranks > 1 and not p.is_replicate()]


def _in_words(shardings: list[tuple[Placement, int, int]]) -> str:
    parts = [f"rank {place} of {ranks} in {placement!r}" for placement, place, ranks in shardings]
    return ", then ".join(parts) or "all classes"
