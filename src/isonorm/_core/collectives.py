"""The two collectives that everything is built from, and their derivatives.

A value is either *local*, one per rank, with the ranks' objectives adding up, or *replicated*, the
same on all ranks and counted once. `sum_once` goes from local to replicated and `share` goes back.
Each is the other's adjoint, which gives derivatives of any order.
"""

import copy
import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from isonorm._internals.autograd import function_output
from isonorm._internals.compiler import evaluated_while_compiling
from isonorm._internals.tensors import is_dtensor

from .devices import is_eager_cpu
from .errors import ArgumentError
from .values import require

Group: TypeAlias = "dist.ProcessGroup | None"


class Grid(NamedTuple):
    """The ranks along some dimensions of a device mesh. A collective takes one step along each."""

    groups: tuple["Group", ...]


Ranks: TypeAlias = "Group | Grid"
_Module = TypeVar("_Module", bound=torch.nn.Module)

# torch 2.13 renamed it.
_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"

_DIGEST_BITS, _PRIME = 24, 2**24 - 3  # float32 holds every digest

SAME_CALLS = "Every rank must make the same calls in the same order, forward and backward."


def world_size(group: Ranks) -> int:
    """The number of ranks. It is 1 if torch.distributed is not initialized."""
    if isinstance(group, Grid):
        return math.prod([world_size(own) for own in group.groups])
    if group is None and not (dist.is_available() and dist.is_initialized()):
        return 1
    if not isinstance(group, dist.ProcessGroup) and group is not None:
        raise ArgumentError(
            f"process_group must be a ProcessGroup that this rank belongs to, or None: "
            f"got {group!r}."
        )
    return dist.get_world_size(group)


def rank(group: Ranks) -> int:
    index = 0
    for own in _groups_with_peers(group):
        index = index * dist.get_world_size(own) + dist.get_rank(own)
    return index


def members(group: Group) -> list[int]:
    """The group's ranks, as the world numbers them."""
    return dist.get_process_group_ranks(group or dist.group.WORLD)


def digest(call: str, shape: Sequence[int] = ()) -> int:
    """A number that tells calls and shapes apart. It adds no guard on a compiler's sizes."""
    terms = [(size + 1) * _checksum(f"dim {dim}") for dim, size in enumerate(shape)]
    return (_checksum(call) + sum(terms)) % _PRIME


def digest_of_indices(indices: Tensor) -> Tensor:
    """Likewise for the values and the order of a tensor of integers, on its device."""
    places = torch.arange(1, indices.numel() + 1, device=indices.device)
    return (indices.flatten() * places % _PRIME).sum() % _PRIME


@evaluated_while_compiling
def _checksum(text: str) -> int:
    return zlib.crc32(text.encode()) % _PRIME


def _groups_with_peers(group: Ranks) -> list[Group]:
    """The process groups that have more than one rank."""
    groups = group.groups if isinstance(group, Grid) else (group,)
    return [own for own in groups if world_size(own) > 1]


def _sendable(tensor: Tensor) -> Tensor:
    if is_dtensor(tensor):
        raise ArgumentError(
            "this call takes each rank's own plain tensor: got a DTensor, which stands for those "
            "of all its ranks already. Call .full_tensor() for the whole, or pass .to_local()."
        )
    return tensor


def gather(tensor: Tensor, group: Ranks) -> Tensor:
    """Every rank's tensor, stacked in rank order. Shapes must agree. It is not differentiable."""
    gathered = tensor.detach().unsqueeze(0)
    for own in reversed(_groups_with_peers(group)):
        sent, ranks = _sendable(gathered).contiguous(), dist.get_world_size(own)
        received = sent.new_empty(ranks * sent.numel())
        getattr(dist, _GATHER)(received, sent.view(-1), group=own)
        gathered = received.view(ranks * sent.shape[0], *tensor.shape)
    return gathered


def add_up(tensor: Tensor, group: Ranks, call: str) -> Tensor:
    """The sum over ranks, in a new tensor. Narrow types are summed wide and rounded once.

    It raises on all ranks unless they agree on `call`, the shape and the dtype. For that, each
    rank appends the bits of its digest. They sum to `bits * ranks` only if all digests are equal.
    """
    inexact = tensor.is_floating_point() or tensor.is_complex()
    wide = torch.promote_types(tensor.dtype, torch.float32 if inexact else torch.int64)
    dtype, ranks = wide if tensor.dtype == torch.bool else tensor.dtype, world_size(group)
    if ranks == 1:
        return tensor.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)
    code, count = digest(f"{call} {tensor.dtype}", tensor.shape), tensor.numel()
    sent = _sendable(tensor).new_empty(count + _DIGEST_BITS, dtype=wide)
    total, tail, on_host = sent[:count].view(tensor.shape), sent[count:], is_eager_cpu(sent)
    bits = (1 << torch.arange(_DIGEST_BITS, device=sent.device)) & code
    total.copy_(tensor.detach())
    tail.copy_(bits)
    for own in _groups_with_peers(group):
        dist.all_reduce(sent, group=own)
    rule = "ranks must agree on the call, shape and dtype"
    if not on_host:
        require(tail == bits * ranks, bits, f"{rule} in {call}", SAME_CALLS)
    elif tail.tolist() != [bit * ranks for bit in bits.tolist()]:
        raise ArgumentError(
            f"{rule}: got {call} of {tuple(tensor.shape)} in {tensor.dtype} on rank "
            f"{rank(group)}, and something else on another. {SAME_CALLS}"
        )
    # Detached, because autograd forbids writes to a view that a Function returns.
    return total.to(dtype).detach()


def sum_once(
    local: Tensor, group: Ranks, known: Tensor | None = None, call: str = "a sum"
) -> Tensor:
    """The sum over ranks, replicated. If that is `known` already, nothing is sent."""
    return _SumOnce.apply(local, group, known, call)


def share(replicated: Tensor, group: Ranks) -> Tensor:
    """Hand a replicated value to each rank. Nothing is sent until backward."""
    if torch.is_grad_enabled() and replicated.requires_grad:
        return _Share.apply(replicated, group)
    return replicated


def sum_shared(local: Tensor, group: Ranks, call: str = "a derivative") -> Tensor:
    """The sum over ranks, for each rank to use in its own objective."""
    return _SumShared.apply(local, group, call)


def sum_gradient(grad: Tensor, group: Ranks, forward: str) -> Tensor:
    """`sum_shared` in the backward of a call, which may or may not be building a graph."""
    call = f"the backward of {forward}"
    if torch.is_grad_enabled():
        return sum_shared(tracked(grad), group, call)
    return add_up(grad, group, call)


class _Context(Protocol):
    group: Ranks
    call: str


class _SumOnce(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, local: Tensor, group: Ranks, known: Tensor | None, call: str
    ) -> Tensor:
        ctx.group = group
        return function_output(add_up(local, group, call)) if known is None else known.clone()

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return share(grad, ctx.group), None, None, None


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, replicated: Tensor, group: Ranks) -> Tensor:
        ctx.group = group
        return replicated.view_as(replicated)

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor, None]:
        return sum_once(grad, ctx.group, call="the backward of a shared value"), None


class _SumShared(torch.autograd.Function):
    """`share(sum_once(local))` in one step, so that the result is no view and may be modified."""

    @staticmethod
    def forward(ctx: _Context, local: Tensor, group: Ranks, call: str) -> Tensor:
        ctx.group, ctx.call = group, call
        return function_output(add_up(local, group, call))

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor, None, None]:
        return sum_gradient(grad, ctx.group, ctx.call), None, None


def tracked(tensor: Tensor) -> Tensor:
    """`tensor`, requiring grad. A rank for which it is a constant must still join the backward."""
    return tensor if tensor.requires_grad else tensor.detach().requires_grad_()


def copy_sharing_group(module: _Module, memo: dict[int, object]) -> _Module:
    """A deep copy of a module that has a `process_group`. A process group cannot be copied."""
    memo[id(module.process_group)] = module.process_group
    twin = memo[id(module)] = object.__new__(type(module))
    twin.__setstate__(copy.deepcopy(module.__getstate__(), memo))
    return twin
