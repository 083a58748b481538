"""From a DTensor and its operands to this rank's plain tensors, and from results to DTensors.

`torch.distributed.tensor` is slow to import, so functions import it only once they have a DTensor.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from isonorm._core import collectives
from isonorm._core.collectives import Grid, Group
from isonorm._core.errors import ArgumentError
from isonorm._internals.compiler import evaluated_while_compiling
from isonorm._internals.tensors import is_dtensor, waited_for
from isonorm._kernels.memory import dense_strides

from .._shards import chunk
from .writes import Writes

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement

# Maps the input's dimensions to the matching ones of another tensor: {1: 0} for a channel's weight.
Dims: TypeAlias = dict[int, int]

# Before 2.13 the backward of `to_local` returns a leaf, so second derivatives silently lack terms.
_BREAKS_SECOND_DERIVATIVES = torch.__version__ < "2.13"


class Sharding:
    """How a call's input is sharded. `x` is that DTensor, with any `Partial` placement reduced."""

    def __init__(self, x: Any) -> None:
        from torch.distributed.tensor import Replicate

        self.mesh: DeviceMesh = x.device_mesh
        if (coordinate := self.mesh.get_coordinate()) is None:
            raise ArgumentError(f"this rank must be in the input's mesh: got {self.mesh}.")
        self.coordinate = coordinate
        self.placements: list[Any] = [Replicate() if p.is_partial() else p for p in x.placements]
        self.x, self.shape = redistributed(x, self.placements), x.shape
        # For each dimension of the mesh, the dimension of the tensor that it shards, or −1.
        self.sharded_dims = [-1 if p.is_replicate() else p.dim for p in self.placements]
        self.writes = Writes()

    def shard(self) -> Tensor:
        return self._local(self.x)

    def _local(self, x: DTensor, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        local = waited_for(x.to_local(grad_placements=grad_placements))
        self.writes.watch(x, local)
        if _BREAKS_SECOND_DERIVATIVES and local.grad_fn and not torch.compiler.is_compiling():
            local.register_hook(_refuse_second_derivative)
        return local

    def grid(self, dims: Collection[int]) -> Grid:
        """The ranks whose shards differ from this rank's only along `dims`."""
        mesh_dims = [m for m, d in enumerate(self.sharded_dims) if d in dims]
        return Grid(tuple([self.mesh.get_group(m) for m in mesh_dims if self.mesh.size(m) > 1]))

    def window(self, dim: int) -> tuple[int, int]:
        """Where this rank's shard starts along `dim`, and its size."""
        window = 0, self.shape[dim]
        for m in self._mesh_dims(dim):
            window = chunk(*window, self.mesh.size(m), self.coordinate[m])
        return window

    def starts(self, dim: int) -> list[int]:
        """Where all ranks' shards start."""
        windows = [(0, self.shape[dim])]
        for m in self._mesh_dims(dim):
            count = self.mesh.size(m)
            windows = [chunk(*window, count, i) for window in windows for i in range(count)]
        return [start for start, _ in windows]

    def _mesh_dims(self, dim: int) -> list[int]:
        """The dimensions of the mesh that shard `dim`. Their shards must be contiguous."""
        if not self._is_contiguous([dim]):
            raise ArgumentError(
                f"this call needs dim {dim} cut into contiguous shards: got {self.placements}. "
                f"Redistribute the input to Shard({dim})."
            )
        return [m for m, d in enumerate(self.sharded_dims) if d == dim]

    def _is_contiguous(self, dims: Collection[int]) -> bool:
        """Whether each shard is one range along `dims`. After a reshape it may be strided."""
        from torch.distributed.tensor import Shard

        pairs = zip(self.placements, self.sharded_dims, strict=True)
        return all(type(p) is Shard for p, d in pairs if d in dims)

    def placements_for(self, dims: Dims) -> list[Placement]:
        """The placements of a tensor that is sharded like the input, but only along `dims`."""
        from torch.distributed.tensor import Replicate, Shard

        for d, own in dims.items():
            if d != own:
                self._mesh_dims(d)  # raises for a strided shard
        return [
            Replicate() if d not in dims else p if dims[d] == d else Shard(dims[d])
            for p, d in zip(self.placements, self.sharded_dims, strict=True)
        ]

    def broadcast(self, shape: Sequence[int]) -> Dims:
        """The `Dims` of a tensor that broadcasts to the input, and has as many dimensions."""
        return {d: d for d, size in enumerate(shape) if size == self.shape[d]}

    def local_part(self, name: str, operand: Any, dims: Dims) -> Any:
        """This rank's part of an operand. A plain tensor is taken to be replicated.

        An operand that several shards use gets a `Partial` gradient, which costs no collective.
        """
        from torch.distributed.tensor import DTensor, Partial, Replicate

        if operand is None:
            return None
        if not is_dtensor(operand):
            if self._is_contiguous(dims) and not operand.requires_grad:
                return self._narrowed(operand, dims)
            whole = [Replicate() for _ in self.sharded_dims]
            operand = DTensor.from_local(operand, self.mesh, whole, run_check=False)
        elif operand.device_mesh != self.mesh:
            raise ArgumentError(
                f"{name} must be on the input's mesh, {self.mesh}: got {operand.device_mesh}."
            )
        is_whole = self._is_contiguous(dims) and all(p.is_replicate() for p in operand.placements)
        wanted = self.placements_for({} if is_whole else dims)
        pairs = zip(wanted, self.sharded_dims, strict=True)
        grads = [Partial() if d >= 0 and p.is_replicate() else p for p, d in pairs]
        local = self._local(redistributed(operand, wanted), tuple(grads))
        return self._narrowed(local, dims) if is_whole else local

    def _narrowed(self, whole: Tensor, dims: Dims) -> Tensor:
        for d, own in dims.items():
            if d in self.sharded_dims:
                whole = whole.narrow(own, *self.window(d))
        return whole

    def wrap_like_input(self, local: Tensor) -> DTensor:
        """Wrap a result that has the input's shape, placements and order of strides."""
        strides = self.x.stride()
        order = sorted(range(len(strides)), key=lambda d: -strides[d])
        result = dtensor_from(local, self.mesh, self.placements, self.shape, order)
        return self._watched(result, local)

    def wrap(self, local: Tensor, dims: Dims) -> DTensor:
        """Wrap a result that is sharded like the input along `dims`, and otherwise replicated."""
        shape = list(local.shape)
        for d, own in dims.items():
            if d in self.sharded_dims:
                shape[own] = self.shape[d]
        local, placements = local.contiguous(), self.placements_for(dims)
        return self._watched(dtensor_from(local, self.mesh, placements, shape), local)

    def _watched(self, result: DTensor, local: Tensor) -> DTensor:
        self.writes.watch(result, local)
        self.writes.check_before_backward(local)
        return result

    def without(self, dim: int) -> Dims:
        """The `Dims` of a tensor that has all the input's dimensions but `dim`."""
        return {d: d - (d > dim) for d in range(len(self.shape)) if d != dim}


def _refuse_second_derivative(grad: Tensor) -> None:
    if torch.is_grad_enabled():
        raise ArgumentError(
            f"create_graph=True through a DTensor needs torch 2.13: got {torch.__version__}. "
            "Upgrade torch, or call the synced norm on plain shards."
        )


def full_tensor(value: Any) -> Any:
    return value.full_tensor() if is_dtensor(value) else value


def mesh_ranks(mesh: DeviceMesh) -> set[int]:
    return set(mesh.mesh.flatten().tolist())


def check_group(x: Any, group: Any, or_world: bool = False) -> None:
    """A DTensor's mesh takes the place of a process group, so it must have all of those ranks."""
    if (group is not None or or_world) and collectives.world_size(group) > 1:
        _require_spanned(x.device_mesh, group)


@evaluated_while_compiling
def _require_spanned(mesh: DeviceMesh, group: Group) -> None:
    ranks = collectives.members(group)
    if not set(ranks) <= mesh_ranks(mesh):
        raise ArgumentError(
            f"a DTensor's mesh must span the process group: got a mesh of {mesh.size()} for a "
            f"group of {len(ranks)}. Put the input on the mesh of them all, or pass its shard."
        )


def redistributed(x: Any, placements: Sequence[Placement]) -> DTensor:
    return x if x.placements == tuple(placements) else x.redistribute(placements=placements)


def dtensor_from(
    local: Tensor,
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    shape: Sequence[int],
    order: Sequence[int] | None = None,
) -> DTensor:
    """A dense DTensor that shares a shard's storage. `order` lists its dims by falling stride."""
    from torch.distributed.tensor import DTensor

    size, strides = torch.Size(shape), dense_strides(shape, order)
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=size, stride=strides)
