"""Packed batches: samples that lie end to end, with `offsets` that say where each starts."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from isonorm._internals.compiler import exporting

from .devices import is_eager_cpu, sent
from .errors import ArgumentError
from .values import Require, drops_assertions, zero_or_error

Offsets: TypeAlias = Tensor | Sequence[int]


class Packed(NamedTuple):
    """Unchecked offsets, which an entry point takes in the place of its mask."""

    offsets: Offsets
    mask: Tensor | None  # the checks raise unless this is None


def or_packed(mask: Tensor | None, offsets: Offsets | None) -> Any:
    return mask if offsets is None else Packed(offsets, mask)


def samples_of(x: Tensor, mask: object) -> int:
    """The number of samples, before any check. `mask` is what an entry point was given."""
    if not isinstance(mask, Packed) or not isinstance(mask.offsets, Tensor | list | tuple):
        return x.shape[0]
    return (mask.offsets.numel() if isinstance(mask.offsets, Tensor) else len(mask.offsets)) - 1


def checked_offsets(offsets: Offsets, x: Tensor, dim: int, require: Require) -> Tensor:
    """An int64 copy on the input's device. It is in range even if a check fails asynchronously."""
    if not isinstance(offsets, Tensor | list | tuple):
        raise TypeError(f"offsets must be a tensor or a list: got {type(offsets).__name__}.")
    given = offsets if isinstance(offsets, Tensor) else torch.tensor(offsets, device="cpu")
    is_integer = not (given.is_floating_point() or given.is_complex() or given.dtype == torch.bool)
    fix = "Pass 0, and then the running sum of the lengths."
    if not is_integer or given.dim() != 1 or given.shape[0] == 0:
        raise ArgumentError(
            f"offsets must be N + 1 integers: got {given.dtype} of shape {tuple(given.shape)}. "
            f"{fix}"
        )
    if given.device != x.device and not given.is_cpu:
        raise ArgumentError(
            f"offsets must be on the CPU or with the input on {x.device}: got {given.device}."
        )
    given, total = given.to(torch.int64, copy=True), x.shape[dim]
    # Under torch.compile, printing the size would specialize the graph to it.
    shown = "" if torch.compiler.is_compiling() else f" {total}"
    require(given[:1] == 0, given[:1], "offsets must start at 0", fix)
    require(given[1:] >= given[:-1], given[1:], "offsets must never fall", fix)
    require(given <= total, given, f"offsets must not pass the packed size{shown}", fix)
    if drops_assertions():
        ok = torch.cat([given[:1] == 0, given[1:] >= given[:-1], given <= total])
        given = given + zero_or_error(ok)
    if not (is_eager_cpu(given) or exporting()):  # a kernel may run before those checks
        given = torch.cat([given[:1] * 0, given[1:].clamp(0, total)]).cummax(0).values
    return sent(given, x.device)


def along(dim: int, rank: int, values: Tensor) -> Tensor:
    """A vector, viewed so that it broadcasts along `dim` of a tensor of this rank."""
    return values.view([-1 if d == dim else 1 for d in range(rank)])


def within(offsets: Tensor, x: Tensor, dim: int) -> Tensor:
    """The mask of the positions before the last offset."""
    return along(dim, x.dim(), torch.arange(x.shape[dim], device=x.device) < offsets[-1:])


class Segments:
    """Reductions over each sample, in plain torch, and over `dims` too.

    Positions after the last offset count as one further sample, so results have N + 1 entries.
    """

    def __init__(self, offsets: Tensor, total: int, dim: int = 0, dims: tuple[int, ...] = ()):
        self.dim, self.dims, self.samples = dim, dims, offsets.shape[0] - 1
        starts = offsets.new_zeros(total + 1).index_add(
            0, offsets[1:], torch.ones_like(offsets[1:])
        )
        self.index = starts[:total].cumsum(0)  # each position's sample

    def _full(self, x: Tensor, value: float) -> Tensor:
        shape = [self.samples + 1 if d == self.dim else size for d, size in enumerate(x.shape)]
        return x.new_full(shape, value)

    def total(self, x: Tensor) -> Tensor:
        x = x.sum(self.dims, keepdim=True) if self.dims else x
        return self._full(x, 0).index_add(self.dim, self.index, x)

    def largest(self, x: Tensor) -> Tensor:
        x = x.amax(self.dims, keepdim=True) if self.dims else x
        index = along(self.dim, x.dim(), self.index).expand_as(x)
        return self._full(x, -torch.inf).scatter_reduce(self.dim, index, x, "amax")

    def spread(self, values: Tensor) -> Tensor:
        """From a value per sample to one per position. If there are only N, the padding gets 0."""
        padding = self._full(values, 0).narrow(self.dim, 0, 1)
        return torch.cat([values, padding], self.dim).index_select(self.dim, self.index)
