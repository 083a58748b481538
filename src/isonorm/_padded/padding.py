"""Where a tensor's samples and their padding lie.

The invariant of the whole package: take sample n, keep along each dimension its valid positions in
order, and you have the tensor that an unpadded run of that sample would hold.

A reshape can merge dimensions, as in (N·heads, T, D) or (N, C, H·W), so each dimension is described
as a product of factors, outermost first. An ordinary dimension has none.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from isonorm._core.errors import ArgumentError
from isonorm._core.values import values_at_hand

from .context import under_exact
from .errors import FROM_SHAPE, Refusal, require_lengths


class Factor(NamedTuple):
    """The batch, or a padded axis if it has `lengths` (int64, one per sample), or neither."""

    size: int
    lengths: Tensor | None = None
    batch: bool = False

    @property
    def ordinary(self) -> bool:
        return self.lengths is None and not self.batch


Dim: TypeAlias = tuple[Factor, ...]


def is_padded(dim: Dim) -> bool:
    return any(factor.lengths is not None for factor in dim)


def has_batch(dim: Dim) -> bool:
    return any(factor.batch for factor in dim)


def is_tracked(dims: Sequence[Dim]) -> bool:
    """Whether a tensor with these dimensions is a `PaddedTensor`."""
    return any(is_padded(dim) for dim in dims) or (under_exact() and any(map(has_batch, dims)))


def is_ordinary(dim: Dim) -> bool:
    """Whether every position along it is valid and belongs to the same sample."""
    return not any(f.lengths is not None or (f.batch and f.size != 1) for f in dim)


def is_scattered(dim: Dim) -> bool:
    """Whether a valid position's index depends on the padded size, as in a flattened image."""
    inner = [factor for factor in dim if not factor.batch][1:]
    return is_padded(tuple(inner))


def coalesced(dim: Dim) -> Dim:
    """The same positions in the fewest factors: T frames of k values are T·k padded values."""
    factors: list[Factor] = []
    for factor in dim:
        if factor.ordinary and factors and not factors[-1].batch:
            size, lengths, _ = factors.pop()
            factor = Factor(size * factor.size, None if lengths is None else lengths * factor.size)
        factors.append(factor)
    return tuple(factors)


def counts_along(dim: Dim) -> Tensor | int:
    """How many positions of this dimension each sample has."""
    count: Tensor | int = 1
    for factor in dim:
        if not factor.batch:
            count = count * (factor.size if factor.lengths is None else factor.lengths)
    return count


def require_unit(dim: Dim) -> None:
    """A dimension of size 1 can be dropped or broadcast, unless it is padding for some sample."""
    for factor in dim:
        if factor.lengths is not None:
            rule = "a padded dimension that is dropped or broadcast must have length 1"
            require_lengths(factor.lengths == 1, factor.lengths, rule)


def identical(a: Dim, b: Dim) -> bool:
    """A quick test that may miss. The compiler cannot compare tuples by identity."""
    return not torch.compiler.is_compiling() and a is b


def joined(a: Dim, b: Dim) -> Dim:
    """The dimension that two operands share. An ordinary one lines up position by position."""
    if identical(a, b) or not a or not b:
        return a or b
    if is_ordinary(a) or is_ordinary(b):
        return b if is_ordinary(a) else a
    left, right = coalesced(a), coalesced(b)
    if len(left) != len(right) or any(
        f.size != g.size or f.batch != g.batch or (f.lengths is None) != (g.lengths is None)
        for f, g in zip(left, right, strict=True)
    ):
        raise Refusal(f"it lines up a dimension that holds {describe(a)} with {describe(b)}")
    for f, g in zip(left, right, strict=True):
        if f.lengths is not None and g.lengths is not None and f.lengths is not g.lengths:
            _require_equal(f.lengths, g.lengths)
    return a if len(a) >= len(b) else b


def _require_equal(a: Tensor, b: Tensor) -> None:
    rule = "its operands must have the same lengths"
    b = b.to(a.device)
    if a.shape == b.shape and not values_at_hand(a):
        require_lengths(a == b, a, rule)
    elif not torch.equal(a, b):
        raise Refusal(f"{rule}: got {a.tolist()} and {b.tolist()}", FROM_SHAPE)


def describe(dim: Dim) -> str:
    kinds = [
        "the batch" if f.batch else "features" if f.ordinary else "padded positions" for f in dim
    ]
    return " × ".join(kinds)


class Padding:
    """The dimensions of one tensor. It never changes, so tensors share it, and its mask.

    A batch of one has nothing to keep apart. Its batch factor only marks the dimension that `unpad`
    drops: it is never merged with another, and may be missing.
    """

    def __init__(self, dims: Sequence[Dim]) -> None:
        self.dims = tuple(dims)
        self.padded = tuple(d for d, dim in enumerate(dims) if is_padded(dim))
        batch = [d for d, dim in enumerate(dims) if has_batch(dim)]
        self.batch_dim = batch[0] if batch else None
        lengths = [f.lengths for dim in dims for f in dim if f.lengths is not None]
        counts = [f.size for dim in dims for f in dim if f.batch]
        self.samples = lengths[0].shape[0] if lengths else counts[0]
        if any(other.shape[0] != self.samples for other in lengths):
            raise Refusal("its operands come from batches of different sizes")
        if self.samples != 1 and len(batch) != 1:
            raise Refusal("it mixes samples of different lengths, position by position")
        if len(batch) > 1:
            self.dims = tuple(() if d in batch[1:] else dim for d, dim in enumerate(dims))
        self._mask: Tensor | None = None

    def mask(self, device: torch.device) -> Tensor:
        """True at valid positions, with size 1 on ordinary dimensions. Never write to it."""
        if torch.compiler.is_compiling():
            return self._build_mask(device)
        mask = self._mask
        if mask is None or mask.device != device:
            with torch.inference_mode(False):  # or a later training step could not save it
                mask = self._mask = self._build_mask(device)
        return mask

    def _build_mask(self, device: torch.device) -> Tensor:
        factors = [factor for dim in self.dims for factor in dim]
        per_sample = [factor.size if factor.batch else 1 for factor in factors]
        mask = None
        for i, (size, lengths, _) in enumerate(factors):
            if lengths is not None:
                along = [size if j == i else 1 for j in range(len(factors))]
                positions = torch.arange(size, device=device).view(along)
                valid = positions < moved(lengths, device).view(per_sample)
                mask = valid if mask is None else mask & valid
        if mask is None:  # only `exact` tracks a batch without padding
            mask = torch.ones((), dtype=torch.bool, device=device)
        shape = [math.prod([factor.size for factor in dim]) for dim in self.dims]
        return mask.expand([factor.size for factor in factors]).reshape(shape)

    def lengths_along(self, d: int) -> Tensor:
        """The lengths of a dimension in which each sample's valid positions come first."""
        dim = coalesced(self.dims[d])
        if len(dim) != 1 or dim[0].lengths is None:
            raise Refusal(f"it works along dimension {d}, which holds {describe(self.dims[d])}")
        return dim[0].lengths

    def require_ordinary(self, *dims: int) -> None:
        for d in dims:
            if not is_ordinary(self.dims[d]):
                d %= len(self.dims)
                raise Refusal(f"it works along dimension {d}, which holds {describe(self.dims[d])}")

    def packed(self, data: Tensor) -> tuple[Tensor, Tensor]:
        """The valid positions of `data`, sample after sample, and the offsets of the samples."""
        batch, (d, *more) = self.batch_dim, self.padded
        is_merged = batch is not None and batch != d and len(self.dims[batch]) > 1
        if more or is_merged or (batch == d and not self.dims[d][0].batch):
            held = ", ".join(describe(dim) or "features" for dim in self.dims)
            raise ArgumentError(
                f"packed() needs one padded dimension, and the batch by itself: got ({held}). "
                "Flatten the padded dimensions into one, or use unpad()."
            )
        counts: Any = counts_along(self.dims[d])
        leading = [d] if batch is None or batch == d else [batch, d]
        front = list(range(len(leading)))
        mask = self.mask(counts.device).movedim(leading, front)
        index = torch.nonzero(mask.reshape(mask.shape[: len(leading)]))  # where the lengths are
        values = data.movedim(leading, front)[moved(index, data.device).unbind(1)]
        return values, torch.cat([counts.new_zeros(1), counts.cumsum(0)])

    def owners(self) -> Tensor:
        """The sample to which each position of the batch dimension belongs."""
        dim = () if self.batch_dim is None else self.dims[self.batch_dim]
        samples = torch.arange(self.samples, device="cpu")
        samples = samples.view([factor.size if factor.batch else 1 for factor in dim] or [1])
        return samples.expand([factor.size for factor in dim] or [1]).reshape(-1)

    def spread(self, table: Tensor, d: int, device: torch.device) -> Tensor:
        """An (N, S) table, shaped to broadcast: a row per sample, along dimension `d`."""
        shape = [1] * len(self.dims)
        shape[d] = table.shape[1]
        if self.samples != 1:
            assert self.batch_dim is not None
            if len(self.dims[self.batch_dim]) > 1:
                table = table[self.owners()]
            shape[self.batch_dim] = table.shape[0]
            table = table if self.batch_dim < d else table.T
        return moved(table, device).reshape(shape)


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Lengths usually stay on the CPU, where they can be checked without waiting for a GPU."""
    return tensor if tensor.device == device else tensor.to(device, non_blocking=tensor.is_cpu)
