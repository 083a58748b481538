"""The lengths of a batch, on the host, and the index tables that follow from them."""

import contextlib
import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from isonorm._core.devices import sent, stream_key

from .context import current
from .layout import Layout
from .places import columns_of
from .size import Size, count_of

_Table = TypeVar("_Table")
_MOST_TABLES = 256
_MOST_ON_HOST = 2**16  # positions
Array: TypeAlias = Any  # NumPy's, or a tensor on a device
_NO_CONTEXT = contextlib.nullcontext()
# As a fill: the padding may hold any of the sample's own values, which is the quickest to make.
ANY: Any = object()
Span = tuple[int, int]  # neighbouring samples, from the first to before the last


class Block(NamedTuple):
    """Neighbouring samples, as one tensor whose padded axes have the sizes `extents`."""

    span: Span
    samples: int
    extents: tuple[int, ...]
    rows: int  # the valid positions
    is_padded: bool
    is_given: bool = False  # whether its positions lie where the caller had them


class Batch:
    """The sizes of a tensor's padded axes. Tensors with the same sizes share one, and its tables.

    It holds no data. In prose, "a batch" is the `PaddedTensor` that has one of these.

    Attributes:
        count: The number of samples.
        sizes: A `Size` for each padded axis.
        rows: The number of rows of each sample.
        total: Their sum.
        padded: The size of each padded axis in `filled`.
        alone: Whether it is one sample, for which a split method is running.
        key: All that a plan may depend on.
    """

    is_traced = False

    def __init__(self, count: int, sizes: tuple[Size, ...], alone: bool) -> None:
        self.count, self.sizes, self.alone = count, sizes, alone
        self.token = object()  # its key in another batch's tables, which must not keep it alive
        self.shapes: dict[Layout, torch.Size] = {}
        self._tables: dict[Hashable, Any] = {}
        each = [size.each for size in sizes]
        self.key = count, alone, *map(each.index, each)
        self.rows: Sequence[int] = each[0] if len(each) == 1 else (1,) * count
        if len(each) > 1:
            self.rows = tuple(map(math.prod, zip(*each, strict=True)))
        self.total = sum(self.rows)
        self.padded = tuple([max((size.padded, *size.each)) for size in sizes])
        for size in sizes:
            size.is_dim = True
        self.length: Any = count_of(count)  # the batch size, as `x.shape` has it

    def resized(self, sizes: Sequence[Size]) -> "Batch":
        """The same samples with other padded axes."""
        return batch_of(self.count, sizes, self.alone)

    def constant(self, value: int) -> Size:
        """A size that is the same for all samples."""
        return Size((value,) * self.count, value)

    def table(self, key: Hashable, build: Callable[[], _Table]) -> _Table:
        """What `build` returns, once for each key. Never write to it."""
        found = self._tables.get(key, self)
        if found is self:
            if len(self._tables) >= _MOST_TABLES:
                self._tables.clear()
                self.shapes.clear()
            # A later training step could not save a tensor from inference mode.
            with torch.inference_mode(False) if torch.is_inference_mode_enabled() else _NO_CONTEXT:
                found = self._tables[key] = build()
        return found

    def index(self, key: Hashable, device: torch.device, build: Callable[[], Tensor]) -> Tensor:
        """A table that is built on the host, on `device`."""
        key = key, stream_key(device)
        found = self._tables.get(key)
        return self.table(key, lambda: sent(build(), device)) if found is None else found

    @functools.cached_property
    def identity(self) -> Hashable:
        """Equal for batches with the same lengths, wherever the caller had the padding."""
        return self.count, *[size.each for size in self.sizes]

    @functools.cached_property
    def is_uniform(self) -> bool:
        return all(size.is_uniform for size in self.sizes)

    @functools.cached_property
    def offsets(self) -> list[int]:
        return [0, *itertools.accumulate(self.rows)]

    def starts(self) -> Tensor:
        """The first row of each sample."""
        return self.table("starts", lambda: Size(tuple(self.offsets)).tensor()[:-1])

    def _samples(self) -> tuple[Tensor, Tensor]:
        """The number of each row, and that of its sample."""
        rows = torch.arange(self.total, device="cpu")
        if not self.sizes or not self.count:
            return rows, rows
        return rows, torch.repeat_interleave(Size(tuple(self.rows)).tensor())

    def positions(self) -> list[Tensor]:
        """For each row, its position along each padded axis, and last its sample."""

        def build() -> list[Tensor]:
            rest, sample = self._samples()
            if not self.sizes or not self.count:
                return [rest] * (len(self.sizes) + 1)
            rest, inner = rest - self.starts()[sample], []
            for size in reversed(self.sizes[1:]):
                length = size.tensor()[sample]
                inner.append(rest % length)
                rest = rest // length
            return [rest, *reversed(inner), sample]

        return self.table("positions", build)

    def row_at(self, positions: Sequence[Tensor]) -> Tensor:
        """The inverse of `positions`."""
        *along, sample = positions
        if not along:
            return sample
        row = along[0]
        for position, size in zip(along[1:], self.sizes[1:], strict=True):
            row = row * size.tensor()[sample] + position
        return self.starts()[sample] + row

    def blocks(self, spans: tuple[Span, ...], least: int = 0) -> list[Block]:
        """Each span, padded to its longest sample, and to at least `least` positions."""

        def block(span: Span) -> Block:
            start, stop = span
            return self.block(span, [max(least, *s.each[start:stop]) for s in self.sizes])

        return self.table((spans, least), lambda: list(map(block, spans)))

    def block(self, span: Span, extents: Sequence[int]) -> Block:
        start, stop = span
        rows = self.offsets[stop] - self.offsets[start]
        is_padded = rows != (stop - start) * math.prod(extents)
        return Block(span, stop - start, tuple(extents), rows, is_padded)

    def whole(self) -> Block:
        """All samples, as `filled` has them."""
        return self.block((0, self.count), self.padded)

    def as_given(self) -> Block:
        """All samples, with each position where the caller had it."""
        whole, rows = self.whole(), self._given_rows()
        if all(size.places is None for size in self.sizes):
            return whole
        samples = self.count if rows is None else int(rows.max()) + 1
        is_padded = self.total != samples * math.prod(self.padded)
        return Block(whole.span, samples, self.padded, self.total, is_padded, True)

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether `exact` made it from plain tensors, with whose padding other operands agree."""
        return any(size.places is not None and size.places.is_plain for size in self.sizes)

    def block_of_plain(self) -> Block:
        """All samples, in the layout of a plain operand that lines up with them."""
        return self.as_given() if self.is_plain else self.whole()

    def _given_rows(self) -> np.ndarray | None:
        return next((size.places.rows for size in self.sizes if size.places is not None), None)

    def given_positions(self, k: int) -> Tensor:
        """As `positions()[k]`, in the caller's layout."""
        *along, sample = self.positions()
        if k < 0:
            rows = self._given_rows()
            return sample if rows is None else torch.from_numpy(rows)[sample]
        size = self.sizes[k]
        columns, lengths = torch.from_numpy(columns_of(size)), size.tensor()
        if len(self.sizes) == 1:
            return columns
        return columns[(lengths.cumsum(0) - lengths)[sample] + along[k]]

    def each_sample(self) -> list[Block]:
        spans = self.table("spans", lambda: tuple(itertools.pairwise(range(self.count + 1))))
        return self.blocks(spans)

    def one_block(self) -> list[Block]:
        """All samples, padded only to the longest."""
        return self.blocks(((0, self.count),))

    def _steps(self, block: Block, device: torch.device) -> list[tuple[Array, Array]]:
        """For each padded axis, its positions and its lengths, to broadcast to a block's shape."""
        rank, steps = len(block.extents), []
        for k, (size, extent) in enumerate(zip(self.sizes, block.extents, strict=True)):
            lengths = np.array(size.each[slice(*block.span)]).reshape(-1, *[1] * rank)
            positions = np.arange(extent).reshape(-1, *[1] * (rank - k - 1))
            steps.append((_array(positions, block, device), _array(lengths, block, device)))
        return steps

    def _valid(self, block: Block, device: torch.device) -> Array:
        masks = [positions < lengths for positions, lengths in self._steps(block, device)]
        return functools.reduce(operator.and_, masks) if masks else np.ones(block.samples, bool)

    def valid(self, block: Block, device: torch.device) -> Tensor:
        """A bool tensor of shape (samples, *extents), true where the block is not padding."""
        return self.index(("valid", block), device, lambda: _tensor(self._valid(block, device)))

    def indices(self, block: Block, device: torch.device) -> Tensor:
        """For each of a block's rows, its index among the padded positions."""

        def build() -> Tensor:
            if block.is_given:
                index = self.given_positions(-1)
                for k, extent in enumerate(block.extents):
                    index = index * extent + self.given_positions(k)
                return index
            valid = self._valid(block, device).ravel()
            if not isinstance(valid, Tensor):
                return torch.from_numpy(np.flatnonzero(valid))
            rows = torch.arange(block.rows, device=device)  # `nonzero` would wait for the device
            return torch.searchsorted(valid.cumsum(0), rows, right=True)

        return self.index(block, device, build)

    def _nearest(self, block: Block, device: torch.device) -> Tensor:
        """For each padded position, the nearest of its sample's rows."""
        row: Array = 0
        for positions, lengths in self._steps(block, device):
            row = row * lengths + positions.clip(max=lengths - 1)
        starts = np.array(self.offsets[slice(*block.span)]) - self.offsets[block.span[0]]
        row = row.reshape(block.samples, -1) + _array(starts[:, None], block, device)
        return _tensor(row.ravel())

    def padded_rows(self, rows: Tensor, at: int, block: Block, fill: float) -> Tensor:
        """A block's rows, which lie along dimension `at`, with `fill` between the samples."""
        if fill is ANY and block.rows:
            index = self.index(
                ("nearest", block), rows.device, lambda: self._nearest(block, rows.device)
            )
            return rows.index_select(at, index)
        shape = list(rows.shape)
        shape[at] = block.samples * math.prod(block.extents)
        padded = rows.new_full(shape, within(fill, rows.dtype))
        if not rows.requires_grad:
            return padded.index_copy_(at, self.indices(block, rows.device), rows)
        # `index_copy_` would save the rows for backward, and a later write to them would raise.
        padded[(slice(None),) * at + (self.indices(block, rows.device),)] = rows
        return padded

    def valid_rows(self, padded: Tensor, at: int, block: Block) -> Tensor:
        """The inverse of `padded_rows`."""
        return padded.index_select(at, self.indices(block, padded.device))


def _array(values: np.ndarray, block: Block, device: torch.device) -> Array:
    """A GPU builds the tables of a large block, for which the host would take milliseconds."""
    is_large = math.prod(block.extents, start=block.samples) > _MOST_ON_HOST
    return sent(torch.from_numpy(values), device) if is_large and device.type != "cpu" else values


def _tensor(values: Array) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(values)


def within(fill: float, dtype: torch.dtype) -> float:
    """A fill that `dtype` can hold: an integer has its extremes in place of infinities."""
    if fill is ANY:
        return 0
    if dtype.is_floating_point or dtype.is_complex or fill not in (math.inf, -math.inf):
        return fill
    if dtype == torch.bool:
        return fill > 0
    return torch.iinfo(dtype).max if fill > 0 else torch.iinfo(dtype).min


_BATCHES: weakref.WeakValueDictionary[Hashable, Batch] = weakref.WeakValueDictionary()


def batch_of(count: int, sizes: Sequence[Size] = (), alone: bool = False) -> Batch:
    """The one `Batch` for these sizes, so that tensors share its tables."""
    if current.trace is not None:
        return current.trace.batch(sizes)
    key = count, alone, *[(size.each, size.padded, id(size.places)) for size in sizes]
    batch = _BATCHES.get(key)
    if batch is None:
        batch = _BATCHES[key] = Batch(count, tuple(sizes), alone)
        if current.run is not None:
            current.run.batches.append(batch)
    return batch


def batch_for(size: Size) -> Batch:
    """The samples that a size belongs to, without a padded axis."""
    return batch_of(len(size.each))
