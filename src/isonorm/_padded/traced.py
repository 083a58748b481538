"""A batch in a graph. Its data is packed as in eager mode, and the graph builds its tables."""

import contextlib
import functools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from isonorm._core.devices import sent
from isonorm._internals.compiler import assume, example_size, is_fixed

from .batch import Batch, Block, Span
from .context import current
from .errors import PaddingError, Split, refuse
from .expression import Expression, Lengths, on_tensors
from .size import Size, computed

if TYPE_CHECKING:
    from .compiled.operators import Operators

# Rules compare the batch size with a model's constants. A dynamic one must equal none of them.
ANY_COUNT = 1_000_003


class Trace(Lengths):
    """What is known about the lengths while one graph is traced.

    Attributes:
        rows: The batch size, which may be symbolic.
        dims: The sizes of padded dimensions. No sample may exceed their padded size.
        places: Where the caller has the positions of each input.
        conditions: In an exported graph, what must hold for the values of a mask.
        operators: isonorm's own, which a compiled graph may hold and an exported one may not.
        refusal: Why the graph cannot be traced.
    """

    def __init__(self) -> None:
        super().__init__(0)
        self.inputs: list[Size] = []
        self.dims: dict[Expression, Size] = {}
        self.places: list[TracedPlaces] = []
        self.conditions: list[Tensor] = []
        self.operators: Operators | None = None
        self.refusal: str | None = None
        self._on_host: dict[int, Tensor] = {}
        self._on_device: dict[int, Tensor] = {}
        self.totals: dict[Expression, int] = {}
        self._batches: dict[Hashable, TracedBatch] = {}

    def size(self, lengths: Tensor, padded: int, device: torch.device) -> Size:
        """The size of an input. Lengths on the host let a GPU's graph run without waiting."""
        if not self.variables:
            self.rows, self.device = lengths.shape[0], device
            self.count = int(self.rows) if is_fixed(self.rows) else ANY_COUNT
            self._on_device = self._on_host if lengths.device == device else {}
        assume(lengths.shape[0] == self.rows)
        each = self.variable(example_size(padded))
        self._on_host[id(each)], self._on_device[id(each)] = lengths, sent(lengths, self.device)
        self.inputs.append(Size(each, padded))
        return self.inputs[-1]

    def sizes_from_mask(self, valid: Tensor, is_plain: bool) -> list[Size]:
        """As in eager mode, a mask for several dimensions must mark whole rows and columns."""
        sizes = []
        for d in range(1, valid.dim()):
            own = valid if valid.dim() == 2 else valid.movedim(d, 1).flatten(2).long().sum(2) > 0
            sizes.append(self.size(own.long().sum(1), own.shape[1], valid.device))
            TracedPlaces(sizes[-1], is_plain, own)
        if sizes[1:]:
            self.conditions.append(valid.long().flatten(1).sum(1) == self.tensor(_product(sizes)))
        return sizes

    def tensor(self, each: Expression) -> Tensor:
        return each.evaluated(self._on_device, on_tensors)

    def total(self, each: Expression) -> Any:
        """The sum over the samples, as a symbolic number."""
        if (constant := each.constant()) is not None:
            return self.rows * constant
        if each not in self.totals:
            total: Any = each.evaluated(self._on_host, on_tensors).sum().item()
            self.totals[each] = total
            assume(total >= 2)  # as torch assumes of any dynamic size
        return self.totals[each]

    def set_total(self, sizes: Sequence[Size], total: int) -> None:
        """For an input that is already packed, whose number of rows is a symbol of the graph."""
        self.totals.setdefault(_product(sizes), total)

    def batch(self, sizes: Sequence[Size] = ()) -> "TracedBatch":
        key = tuple([(x.each, example_size(x.padded), x.places) for x in sizes])
        if key not in self._batches:
            self._batches[key] = TracedBatch(self, tuple(sizes))
        return self._batches[key]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Raises `PaddingError` with the reason of any refusal, even if the model has caught it."""
        current.trace = self
        try:
            with contextlib.suppress(Split):
                yield
            if self.count == ANY_COUNT and is_fixed(self.rows):
                self.refusal = self.refusal or "it uses the batch size as a number, as len(x) does"
        except (TypeError, RuntimeError):  # C code and vmap turn a `Split` into these
            if self.refusal is None:
                raise
        finally:
            current.trace = None
        if self.refusal is not None:
            raise PaddingError(self.refusal)


def _product(sizes: Sequence[Size]) -> Expression:
    return computed(lambda *n: functools.reduce(operator.mul, n), *sizes).each


class TracedPlaces:
    """As `Places`, from the mask `valid`. Without one, it assumes padding on the right.

    Attributes:
        assumes_front: Whether the graph is right only if each sample starts its row, without holes.
        assumes_own_rows: Whether it is right only if no row holds several samples.
        records: The calls of `record_cat` and `record_slice`, to repeat on each batch's `Places`.
    """

    rows = None

    def __init__(self, size: Size, is_plain: bool, valid: Tensor | None = None) -> None:
        self.lengths, self.width = size.each, size.padded
        self.is_plain, self.valid = is_plain, valid
        self.assumes_front = self.assumes_own_rows = False
        self.records: list[tuple[str, *tuple[object, ...]]] = []
        self._with_gaps: set[Expression] = set()
        size.places = self  # type: ignore[assignment]
        size.each.lengths.places.append(self)

    @property
    def is_front(self) -> bool:
        self.assumes_front = True
        return True

    def record_cat(self, size: Size, parts: Sequence[Size]) -> None:
        self.records.append(("record_cat", size, list(parts)))
        if any(x.constant is None for x in parts[:-1]) or parts[-1].each in self._with_gaps:
            self._with_gaps.add(size.each)

    def record_slice(self, size: Size, source: Size, start: Size | int) -> None:
        self.records.append(("record_slice", size, source, start))
        if source.each in self._with_gaps and size.each != self.lengths:
            self._with_gaps.add(size.each)

    def columns(self, size: Size, sample: Tensor, position: Tensor) -> Tensor:
        """Where the caller has these positions."""
        if self.is_plain and size.each in self._with_gaps:
            refuse("it needs the caller's layout of sequences that it has concatenated")
        if self.valid is None or size.each != self.lengths:
            self.assumes_front = True
            return position
        steps = torch.arange(self.width, device=self.valid.device).expand_as(self.valid)
        counts = self.valid.long().cumsum(1) * self.valid  # the padding goes to column 0
        table = torch.nn.functional.pad(steps, (1, 0)).scatter(1, counts, steps)
        return table[sample, position + 1]


class _Whole(Block):
    """The block of all samples. It goes by identity, since symbolic sizes have no hash."""

    __hash__, __eq__ = object.__hash__, object.__eq__


class TracedBatch(Batch):
    """Its one block holds all samples, since a graph cannot loop over a varying number of them."""

    is_traced, is_uniform = True, False
    rows: Expression  # type: ignore[assignment]

    def __init__(self, trace: Trace, sizes: tuple[Size, ...]) -> None:
        self.trace, self.count, self.sizes, self.alone = trace, trace.count, sizes, False
        self.token, self.shapes, self._tables = object(), {}, {}
        self.length = Size(trace.constant(1), 1, includes_batch=True)
        self.rows = _product(sizes or [self.length])
        self.total, self.padded = trace.total(self.rows), tuple([size.padded for size in sizes])
        self._whole = _Whole((0, trace.rows), trace.rows, self.padded, self.total, bool(sizes))
        self._given = _Whole(*self._whole[:-1], bool(sizes))
        trace.dims |= {size.each: size for size in sizes}

    def resized(self, sizes: Sequence[Size]) -> Batch:
        return self.trace.batch(sizes)

    def constant(self, value: int) -> Size:
        return Size(self.trace.constant(value), int(value))

    def starts(self) -> Tensor:
        rows = self.trace.tensor(self.rows)
        return self.table("starts", lambda: rows.cumsum(0) - rows)

    def _samples(self) -> tuple[Tensor, Tensor]:
        rows = torch.arange(self.total, device=self.trace.device)
        if not self.sizes:
            return rows, rows
        # ONNX has no `repeat_interleave` with an `output_size`.
        ends = self.trace.tensor(self.rows).cumsum(0)
        ending = ends.new_zeros(self.total + 1).scatter_add(0, ends, torch.ones_like(ends))
        return rows, ending.cumsum(0)[:-1]

    def blocks(self, spans: tuple[Span, ...], least: int = 0) -> list[Block]:
        return [self._whole]

    def whole(self) -> Block:
        return self._whole

    def as_given(self) -> Block:
        known: list[Any] = [size.places for size in self.sizes if size.places is not None]
        for places in known:
            places.assumes_own_rows = True
        return self._given if known else self._whole

    def each_sample(self) -> list[Block]:
        refuse("it needs each sample by itself")

    def given_positions(self, k: int) -> Tensor:
        self.as_given()
        positions, places = self.positions(), None if k < 0 else self.sizes[k].places
        if not isinstance(places, TracedPlaces):
            return positions[k]
        return places.columns(self.sizes[k], positions[-1], positions[k])

    def _steps(self, block: Block, device: torch.device) -> list[tuple[Tensor, Tensor]]:
        rank = len(self.sizes)
        return [
            (
                torch.arange(size.padded, device=device).view(-1, *[1] * (rank - k - 1)),
                sent(size.tensor(), device).view(-1, *[1] * rank),
            )
            for k, size in enumerate(self.sizes)
        ]

    def valid(self, block: Block, device: torch.device) -> Tensor:
        if not self.sizes:
            return torch.ones(block.samples, dtype=torch.bool, device=device)
        return super().valid(block, device)

    def indices(self, block: Block, device: torch.device) -> Tensor:
        def build() -> Tensor:
            along = self.given_positions if block.is_given else self.positions().__getitem__
            index = along(-1)
            for k, extent in enumerate(block.extents):
                index = index * extent + along(k)
            return index

        return self.index(block, device, build)

    def _nearest(self, block: Block, device: torch.device) -> Tensor:
        """For each position of the padded block, the packed row of the nearest valid one."""
        steps = self._steps(block, self.trace.device)
        row = steps[0][0].minimum(steps[0][1] - 1)
        for positions, lengths in steps[1:]:
            row = row * lengths + positions.minimum(lengths - 1)
        starts = self.starts().view(-1, *[1] * len(steps))
        return (row + starts).clamp(0, self.total - 1)

    def _moved(self, x: Tensor, is_packing: bool) -> Tensor:
        """Pack `x`, or pad it. In a graph the rows are the first dimension."""
        block, device, operators = self._whole, x.device, self.trace.operators

        def nearest() -> Tensor:
            return self.index("nearest", device, lambda: self._nearest(block, device))

        if operators is None or not x.requires_grad:
            return x[self.indices(block, device) if is_packing else nearest()]
        tables = self.indices(block, device), nearest(), self.valid(block, device)
        return operators.moved(x, is_packing, *tables)

    def valid_rows(self, padded: Tensor, at: int, block: Block) -> Tensor:
        if block.is_given:
            return super().valid_rows(padded, at, block)
        return self._moved(padded, is_packing=True)

    def padded_rows(self, rows: Tensor, at: int, block: Block, fill: float) -> Tensor:
        """The padding gets copies of valid rows. `unpacked` fills it afterwards."""
        if block.is_given:
            return super().padded_rows(rows, at, block, fill)
        return self._moved(rows, is_packing=False)
