"""Where the caller had the valid positions of a padded dimension: on the left, in holes, or packed.

Inside a batch, each sample counts its positions from 0. This is the way back, for the results, and
for plain tensors that meet the batch.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from .errors import PaddingError

if TYPE_CHECKING:
    from .size import Size

# For each valid position, sample after sample, its index along the caller's dimension.
Columns: TypeAlias = np.ndarray
_MOST_RECORDED = 64


class Places:
    """One padded dimension of an input. Every size that is computed from it shares this.

    Attributes:
        lengths: Each sample's valid positions.
        width: The size of the caller's dimension.
        rows: If a row of the caller's holds several samples, the row of each.
        is_plain: Whether the caller passed plain tensors, and so expects results in these columns.
        is_front: Whether each sample starts its row, and has no holes.
    """

    def __init__(
        self,
        lengths: tuple[int, ...],
        width: int,
        columns: Columns | None = None,
        rows: np.ndarray | None = None,
        is_plain: bool = True,
    ) -> None:
        self.lengths, self.width, self.rows, self.is_plain = lengths, width, rows, is_plain
        self.is_front = columns is None or (
            rows is None and np.array_equal(columns, _front_columns(lengths))
        )
        self._columns = _front_columns(lengths) if columns is None else columns
        # What `cat` and slices have made, by the size of the result and then by their operands.
        self._recorded: dict[Hashable, dict[Hashable, Columns]] = {}
        self._reordered: tuple[Hashable, Places] | None = None

    def columns(self, size: Size) -> Columns:
        """Where the stock model has the valid positions of a dimension of this size."""
        key = size.each, size.padded
        if key == (self.lengths, self.width):
            return self._columns
        recorded = [*self._recorded.get(key, {}).values()]
        first, others = recorded[0] if recorded else self._resized(size), recorded[1:]
        if first is None or not all(np.array_equal(first, other) for other in others):
            raise PaddingError(
                f"cannot tell where the valid positions lie in a dimension of size {size.padded}, "
                f"which the model has made from one of size {self.width}. Pass a batch from "
                "isonorm.pad or as_padded, whose results carry their lengths."
            )
        return first

    def _resized(self, size: Size) -> Columns | None:
        """The padding stays on its side, as it does through a convolution."""
        steps, old, new = _front_columns(size.each), np.array(self.lengths), np.array(size.each)
        if self.is_front:
            return steps
        starts = self._columns - _front_columns(self.lengths)
        firsts = np.append(starts, 0)[np.cumsum(old) - old]
        if len(old) != len(new) or not np.array_equal(starts, firsts.repeat(old)):
            return None
        if (new - old == size.padded - self.width).all() and (
            self.rows is None or size.padded <= self.width
        ):
            return steps + firsts.repeat(new)
        is_left = self.rows is None and (firsts + old == self.width).all()
        return steps + (size.padded - new).repeat(new) if is_left else None

    def _record(self, size: Size, operands: Hashable) -> dict[Hashable, Columns] | None:
        """The table in which to record the columns for these operands, unless that is needless."""
        if not self.is_plain or self.rows is not None:
            return None
        known = self._recorded.setdefault((size.each, size.padded), {})
        if len(self._recorded) > _MOST_RECORDED:  # a cache grows with every step
            del self._recorded[next(iter(self._recorded))]
        return None if operands in known else known

    def record_cat(self, size: Size, parts: Sequence[Size]) -> None:
        """A batch closes the gaps between the parts, which the stock model keeps."""
        operands = tuple([(part.each, part.padded) for part in parts])
        if (known := self._record(size, operands)) is not None:
            starts = np.cumsum([0, *[part.padded for part in parts]])
            samples = [np.arange(len(part.each)).repeat(part.each) for part in parts]
            try:
                columns = [columns_of(x) + at for x, at in zip(parts, starts, strict=False)]
            except PaddingError:  # which is raised again if a result needs them
                return
            order = np.concatenate(samples).argsort(kind="stable")
            known[operands] = np.concatenate(columns)[order]

    def record_slice(self, size: Size, source: Size, start: Size | int) -> None:
        """For a slice of what `cat` has made, if it takes the same positions as stock."""
        made = [*self._recorded.get((source.each, source.padded), {}).values()]
        each = (start,) * len(size.each) if type(start) is int else start.each  # type: ignore[union-attr]
        if len(made) == 1:
            before = np.cumsum(source.each) - source.each + each
            columns = made[0][_front_columns(size.each) + before.repeat(size.each)]
            columns -= getattr(start, "padded", start)
            if ((columns >= 0) & (columns < size.padded)).all():
                operands = source.each, source.padded, each
                if (known := self._record(size, operands)) is not None:
                    known[operands] = columns

    def reordered(self, size: Size, order: Sequence[int]) -> Places:
        """For the samples with these indices. Beam search asks the same for every layer's cache."""
        key = size.each, size.padded, tuple(order)
        if self._reordered is None or self._reordered[0] != key:
            each = np.split(self.columns(size), np.cumsum(size.each))
            columns = np.concatenate([each[-1], *[each[n] for n in order]])
            lengths = tuple([size.each[n] for n in order])
            rows = None if self.rows is None else self.rows[list(order)]
            self._reordered = key, Places(lengths, size.padded, columns, rows, self.is_plain)
        return self._reordered[1]


def _front_columns(lengths: Sequence[int]) -> Columns:
    """0, 1, 2 and so on, for each sample."""
    counts = np.array(lengths, np.int64)
    return np.arange(counts.sum()) - (np.cumsum(counts) - counts).repeat(counts)


def columns_of(size: Size) -> Columns:
    return _front_columns(size.each) if size.places is None else size.places.columns(size)


def places_in(valid: np.ndarray, is_plain: bool = True) -> Places:
    """From an (N, T) mask."""
    lengths = tuple(valid.sum(1).tolist())
    return Places(lengths, valid.shape[1], valid.nonzero()[1], None, is_plain)


def appended_places(sizes: Sequence[Size]) -> Places | None:
    """For the samples of several batches, one after the other."""
    found = [size.places for size in sizes if size.places is not None]
    if not found:
        return None
    if any(places.rows is not None for places in found):
        raise PaddingError("packed rows cannot be joined along the batch. Pass a padded batch.")
    lengths, width = sum([size.each for size in sizes], ()), max(size.padded for size in sizes)
    columns = np.concatenate(list(map(columns_of, sizes)))
    return Places(lengths, width, columns, None, all(places.is_plain for places in found))
