"""How a DTensor is cut, and the way from it and its operands to this rank's shards and back.

`torch.distributed.tensor` is slow to import, so it is imported where a DTensor has shown up.
"""

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from isonorm._core import collectives
from isonorm._core.collectives import Grid, Group
from isonorm._core.errors import ArgumentError
from isonorm._internals.compiler import evaluated_while_compiling
from isonorm._internals.tensors import arrived, is_dtensor
from isonorm._kernels.memory import dense_strides

from .writes import Writes

# For each dimension of the input along which another tensor varies, that tensor's own dimension.
Dims: TypeAlias = dict[int, int]

# The backward of `to_local` returns a new leaf there, so terms would be missing without an error.
_CUTS_SECOND_DERIVATIVES = torch.__version__ < "2.13"


class Sharding:
    """How a DTensor is cut. `x` is that DTensor, with its pending sums reduced."""

    def __init__(self, x: Any) -> None:
        from torch.distributed.tensor import Replicate

        self.mesh = x.device_mesh
        if self.mesh.get_coordinate() is None:
            raise ArgumentError(f"this rank must be in the input's mesh: got {self.mesh}.")
        self.placements: list[Any] = [Replicate() if p.is_partial() else p for p in x.placements]
        self.x, self.shape = placed(x, self.placements), x.shape
        # The dimension of the tensor that each dimension of the mesh cuts, or −1.
        self.cuts: list[int] = [-1 if p.is_replicate() else p.dim for p in self.placements]
        self.writes = Writes()

    def shard(self) -> Tensor:
        return self._local(self.x)

    def _local(self, x: Any, grad_placements: Any = None) -> Tensor:
        local = arrived(x.to_local(grad_placements=grad_placements))
        self.writes.watch(x, local)
        if _CUTS_SECOND_DERIVATIVES and local.grad_fn and not torch.compiler.is_compiling():
            local.register_hook(_refuse_second_derivative)
        return local

    def grid(self, dims: Collection[int]) -> Grid:
        """The ranks whose shards differ from this rank's only along `dims`."""
        cutting = [m for m, d in enumerate(self.cuts) if d in dims and self.mesh.size(m) > 1]
        return Grid(tuple([self.mesh.get_group(m) for m in cutting]))

    def window(self, dim: int) -> tuple[int, int]:
        """Where this rank's shard starts along `dim`, and its size."""
        window = 0, self.shape[dim]
        for m in self._cutting(dim):
            window = _chunk(*window, self.mesh.size(m), self.mesh.get_coordinate()[m])
        return window

    def starts(self, dim: int) -> list[int]:
        """Where all ranks' shards start."""
        windows = [(0, self.shape[dim])]
        for m in self._cutting(dim):
            count = self.mesh.size(m)
            windows = [_chunk(*window, count, i) for window in windows for i in range(count)]
        return [start for start, _ in windows]

    def _cutting(self, dim: int) -> list[int]:
        if not self._is_chunked([dim]):
            raise ArgumentError(
                f"this call needs dim {dim} cut into contiguous shards: got {self.placements}. "
                f"Redistribute the input to Shard({dim})."
            )
        return [m for m, d in enumerate(self.cuts) if d == dim]

    def _is_chunked(self, dims: Collection[int]) -> bool:
        """A reshape can leave a shard of scattered indices."""
        from torch.distributed.tensor import Shard

        pairs = zip(self.placements, self.cuts, strict=True)
        return all(type(p) is Shard for p, d in pairs if d in dims)

    def along(self, dims: Dims) -> list[Any]:
        """The placements of a tensor that is cut with the input where it varies with it."""
        from torch.distributed.tensor import Replicate, Shard

        for d, own in dims.items():
            if d != own:
                self._cutting(d)
        return [
            Replicate() if d not in dims else p if dims[d] == d else Shard(dims[d])
            for p, d in zip(self.placements, self.cuts, strict=True)
        ]

    def broadcast(self, shape: Sequence[int]) -> Dims:
        """For a tensor of the input's rank, any size of which may be 1."""
        return {d: d for d, size in enumerate(shape) if size == self.shape[d]}

    def cut(self, name: str, operand: Any, dims: Dims) -> Any:
        """This rank's part of an operand. A plain one is the whole, and the same on every rank.

        What several shards use gets a `Partial` gradient, so no collective sums it here.
        """
        from torch.distributed.tensor import DTensor, Partial, Replicate

        if operand is None:
            return None
        if not is_dtensor(operand):
            if self._is_chunked(dims) and not operand.requires_grad:
                return self._narrowed(operand, dims)
            whole = [Replicate() for _ in self.cuts]
            operand = DTensor.from_local(operand, self.mesh, whole, run_check=False)
        elif operand.device_mesh != self.mesh:
            raise ArgumentError(
                f"{name} must be on the input's mesh, {self.mesh}: got {operand.device_mesh}."
            )
        is_whole = self._is_chunked(dims) and all(p.is_replicate() for p in operand.placements)
        wanted = self.along({} if is_whole else dims)
        pairs = zip(wanted, self.cuts, strict=True)
        grads = [Partial() if d >= 0 and p.is_replicate() else p for p, d in pairs]
        local = self._local(placed(operand, wanted), tuple(grads))
        return self._narrowed(local, dims) if is_whole else local

    def _narrowed(self, whole: Tensor, dims: Dims) -> Tensor:
        for d, own in dims.items():
            if d in self.cuts:
                whole = whole.narrow(own, *self.window(d))
        return whole

    def like_input(self, local: Tensor) -> Any:
        """A result with the input's shape, placements and order in memory."""
        strides = self.x.stride()
        order = sorted(range(len(strides)), key=lambda d: -strides[d])
        return self._wrapped(local, self.placements, self.shape, order)

    def result(self, local: Tensor, dims: Dims) -> Any:
        """One that is cut along `dims`, and is the same on all ranks that differ otherwise."""
        shape = list(local.shape)
        for d, own in dims.items():
            if d in self.cuts:
                shape[own] = self.shape[d]
        return self._wrapped(local.contiguous(), self.along(dims), shape)

    def _wrapped(self, local: Tensor, *layout: Any) -> Any:
        result = wrapped(local, self.mesh, *layout)
        self.writes.watch(result, local)
        self.writes.pass_on_before(local)
        return result

    def without(self, dim: int) -> Dims:
        """For a tensor with a value for each row along `dim`."""
        return {d: d - (d > dim) for d in range(len(self.shape)) if d != dim}


def _refuse_second_derivative(grad: Tensor) -> None:
    if torch.is_grad_enabled():
        raise ArgumentError(
            f"create_graph=True through a DTensor needs torch 2.13: got {torch.__version__}. "
            "Upgrade torch, or call the synced norm on plain shards."
        )


def _chunk(start: int, size: int, count: int, index: int) -> tuple[int, int]:
    width = -(-size // count)
    first = min(index * width, size)
    return start + first, min(width, size - first)


def whole_of(value: Any) -> Any:
    return value.full_tensor() if is_dtensor(value) else value


def ranks_of(mesh: Any) -> set[int]:
    return set(mesh.mesh.flatten().tolist())


def check_group(x: Any, group: Any, or_world: bool = False) -> None:
    """A DTensor's mesh takes the place of a process group, so it must have all of those ranks."""
    if (group is not None or or_world) and collectives.world_size(group) > 1:
        _require_spanned(x.device_mesh, group)


@evaluated_while_compiling
def _require_spanned(mesh: Any, group: Group) -> None:
    ranks = collectives.members(group)
    if not set(ranks) <= ranks_of(mesh):
        raise ArgumentError(
            f"a DTensor's mesh must span the process group: got a mesh of {mesh.size()} for a "
            f"group of {len(ranks)}. Put the input on the mesh of them all, or pass its shard."
        )


def placed(x: Any, placements: Sequence[Any]) -> Any:
    return x if x.placements == tuple(placements) else x.redistribute(placements=placements)


def wrapped(
    local: Tensor,
    mesh: Any,
    placements: Sequence[Any],
    shape: Sequence[int],
    order: Sequence[int] | None = None,
) -> Any:
    """A dense DTensor of this shape on a shard's memory. `order` is from the outermost dim in."""
    from torch.distributed.tensor import DTensor

    size, strides = torch.Size(shape), dense_strides(shape, order)
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=size, stride=strides)
