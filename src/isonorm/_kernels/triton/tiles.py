"""What a program sees: a tile of neighbouring lines, with their bounds and their padding.

A tile is a matrix whose last axis is the one that is contiguous in memory. So its lines run along
`AXIS` 1 if `inner` is 1, and along `AXIS` 0 otherwise. One kernel serves both layouts.

What belongs to a line or a column is a vector, until `by_line` or `by_column` spreads it over the
tile. Loaded as a matrix with one column, it would be read again for each element of a thread.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Data, View, size
from .arithmetic import narrowed, program, summed, widened


class Lines(NamedTuple):
    """A block of lines."""

    line: tl.tensor
    present: tl.tensor
    channel: tl.tensor
    statistic: tl.tensor
    outer: tl.tensor  # the index that selects a row of the mask
    parameter: tl.tensor  # each line's, or where the block's set of them starts


class Tile(NamedTuple):
    column: tl.tensor
    has_column: tl.tensor
    size: tl.tensor  # a line's valid elements. Float32 counts a tile exactly.
    offset: tl.tensor
    inside: tl.tensor
    loaded: tl.tensor  # inside, and in a vector that may hold something valid
    valid: tl.tensor


@triton.jit
def by_line(view: View, values: tl.tensor) -> tl.tensor:
    return tl.expand_dims(values, view.AXIS)


@triton.jit
def by_column(view: View, values: tl.tensor) -> tl.tensor:
    return tl.expand_dims(values, 1 - view.AXIS)


@triton.jit
def blank(view: View) -> tl.tensor:
    SHAPE: tl.constexpr = (view.LINES, view.BLOCK) if view.AXIS == 1 else (view.BLOCK, view.LINES)
    return tl.zeros(SHAPE, tl.float32)


@triton.jit
def aligned(view: View, disguise: tl.tensor, CONTIGUOUS: tl.constexpr) -> tl.tensor:
    """The size, in a form that shows the compiler how wide its loads can be."""
    return size(disguise) // view.ALIGN * view.ALIGN if CONTIGUOUS else size(disguise)


@triton.jit
def place(first: tl.tensor, view: View, WHOLE: tl.constexpr = False) -> tuple[tl.tensor, tl.tensor]:
    """This program's first block, and its part. Programs with `WHOLE` lines have only one."""
    number, chunks = program(first), size(view.chunks)
    if WHOLE:
        return number.to(view.lines.dtype), tl.zeros([], view.width.dtype)
    else:
        return (number % chunks).to(view.lines.dtype), (number // chunks).to(view.width.dtype)


@triton.jit
def steps_of(view: View, part: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A part's first tile along the width, and the one after its last."""
    step = part * size(view.steps)
    return step, tl.minimum(step + size(view.steps), tl.cdiv(size(view.width), view.BLOCK))


@triton.jit
def lines_at(view: View, data: Data, block: tl.tensor) -> Lines:
    SPAN: tl.constexpr = view.SIZE if view.GROUPED else view.LINES
    IN_SETS: tl.constexpr = view.PER_SAMPLE and not view.PER_CHANNEL
    lane, own_set = tl.arange(0, view.LINES), block * 0
    if IN_SETS:  # the blocks take turns, so that a program's blocks can all have one set
        own_set, block = block % size(view.sets), block // size(view.sets)
    if view.AXIS == 1:
        line = block * SPAN + lane
        if IN_SETS:
            line = _in_set(view, own_set, line)
        outer = line
        channel = line % size(view.channels) if view.PER_CHANNEL and not view.OF_BATCH else line
        present = line < size(view.lines)
    else:
        inner = aligned(view, view.inner, True)
        strips = tl.cdiv(inner, SPAN)
        outer, channel = block // strips, block % strips * SPAN + lane
        if IN_SETS:
            outer = _in_set(view, own_set, outer)
        line, present = outer * inner + channel, channel < inner
    if view.PER_CHANNEL:
        first = line if view.PER_SAMPLE else channel
    else:
        first = own_set.to(tl.int64) * aligned(view, view.width, view.AXIS == 1) if IN_SETS else 0
    statistic = (line // view.SIZE).to(tl.int64)
    if view.PACKED:
        sample = tl.minimum(tl.load(data.slices + outer), size(view.samples) - 1)
        statistic = (sample * inner + channel) // view.SIZE
    return Lines(line, present & (lane < SPAN), channel, statistic, outer, first)


@triton.jit
def _in_set(view: View, own_set: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The outer index at this place among those of a set. Past their end, it is too large."""
    period = size(view.period)
    return (index // period * size(view.sets) + own_set) * period + index % period


@triton.jit
def columns_at(view: View, step: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    column = step * view.BLOCK + tl.arange(0, view.BLOCK)
    if view.FULL:
        return column, tl.full([view.BLOCK], True, tl.int1)
    else:
        return column, column < aligned(view, view.width, view.AXIS == 1)


@triton.jit
def tile_at(view: View, data: Data, lines: Lines, step: tl.tensor) -> Tile:
    column, has_column = columns_at(view, step)
    width, positions = (
        aligned(view, view.width, view.AXIS == 1),
        aligned(view, view.positions, view.AXIS == 1),
    )
    if view.PACKED:
        inner = aligned(view, view.inner, True)
        own, slices = data.slices + lines.outer, size(view.lines) // inner
        width = tl.load(own + 2 * slices).to(tl.int32)
        has_column = column < width
        offset = ((tl.load(own + slices) + column) * inner)[:, None] + lines.channel
    elif view.AXIS == 0:
        inner = aligned(view, view.inner, True)
        offset = ((lines.outer.to(tl.int64) * width + column) * inner)[:, None] + lines.channel
    elif view.POOLED:
        start = (column // positions).to(tl.int64) * size(view.channels) * positions
        offset = (lines.line.to(tl.int64) * positions)[:, None] + (start + column % positions)
    else:
        offset = (lines.line.to(tl.int64) * width)[:, None] + column

    inside = by_line(view, lines.present) & by_column(view, has_column)
    loaded, valid = inside, inside
    count = tl.where(lines.present, tl.minimum(width - step * view.BLOCK, view.BLOCK), 0)
    if view.FULL:
        count = tl.full([view.LINES], view.BLOCK, tl.int32)
    if view.PACKED:
        is_sample = tl.load(own) < size(view.samples)
        valid, count = valid & is_sample, tl.where(is_sample, count, 0)
        loaded = valid
    if data.mask is not None:
        valid &= _flags(view, data, lines, column, has_column, positions)
        loaded = (
            inside if view.FINE else valid
        )  # skipping single elements would take a load for each
    if data.lengths is not None:
        valid &= _within_lengths(view, data, lines, column, has_column, positions, 1)
        if not view.FINE:
            loaded = valid
        elif view.BOX == 1:
            loaded &= _within_lengths(view, data, lines, column, has_column, positions, view.ALIGN)
            loaded = tl.max_constancy(loaded, [1, view.ALIGN])  # AMD's compiler loses track of it
    if data.mask is not None or data.lengths is not None:
        count = tl.sum(valid.to(tl.int32), view.AXIS)
    return Tile(column, has_column, count.to(tl.float32), offset, inside, loaded, valid)


@triton.jit
def _mask_row(view: View, outer: tl.tensor) -> tl.tensor:
    tail = size(view.mask_tail)
    head = outer // size(view.mask_period) % size(view.mask_heads)
    return (head * tail + outer % tail).to(tl.int64)


@triton.jit
def _flags(
    view: View,
    data: Data,
    lines: Lines,
    column: tl.tensor,
    has_column: tl.tensor,
    positions: tl.tensor,
) -> tl.tensor:
    """The mask, as a matrix that broadcasts to the tile."""
    inside = by_line(view, lines.present) & by_column(view, has_column)
    if view.AXIS == 0:
        rows = size(view.mask_width)
        row = _mask_row(view, lines.outer) * rows + tl.where(rows > 1, column, 0)
        if view.FINE:
            offset = (row * aligned(view, view.inner, True))[:, None] + lines.channel
            flags = tl.load(data.mask + offset, inside, 0)
        else:
            flags = tl.load(data.mask + row, has_column, 0)[:, None]
    elif view.POOLED:
        outer = (column // positions).to(tl.int64) * size(view.channels)
        row = _mask_row(view, outer + lines.line[:, None] if view.MASK_BY_LINE else outer)
        offset = row * positions + column % positions if view.FINE else row
        flags = tl.load(data.mask + offset, inside if view.MASK_BY_LINE else has_column, 0)
    elif view.FINE:
        offset = (_mask_row(view, lines.outer) * aligned(view, view.width, True))[:, None] + column
        flags = tl.load(data.mask + offset, inside, 0)
    else:
        flags = tl.load(data.mask + _mask_row(view, lines.outer), lines.present, 0)[:, None]
    return flags != 0


@triton.jit
def _within_lengths(
    view: View,
    data: Data,
    lines: Lines,
    column: tl.tensor,
    has_column: tl.tensor,
    positions: tl.tensor,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """Where a vector of this size starts within its sample's lengths."""
    column = column // VECTOR * VECTOR
    position = by_column(view, column % positions if view.OF_BATCH else column)
    within = tl.full([1, 1], True, tl.int1)
    for d in tl.static_range(view.BOX - 1, -1, -1):
        if view.OF_BATCH:
            length = by_column(
                view, tl.load(data.lengths + column // positions * view.BOX + d, has_column, 0)
            )
        elif view.AXIS == 0:
            length = tl.load(data.lengths + lines.outer * view.BOX + d)
        else:
            sample = lines.line // size(view.channels)
            length = by_line(view, tl.load(data.lengths + sample * view.BOX + d, lines.present, 0))
        extent = size(view.box_width if d == view.BOX - 1 else view.box_height)
        within &= (position % extent if d else position) < length.to(position.dtype)
        position //= extent
    return within


@triton.jit
def kept(view: View, tile: Tile, values: tl.tensor) -> tl.tensor:
    """The values, with 0 wherever the tile has no valid element in a line that has some."""
    return values if view.FULL else tl.where(tile.valid, values, 0.0)


@triton.jit
def read(view: View, tile: Tile, pointer: tl.tensor) -> tl.tensor:
    """A tile in float32, with 0 wherever it is not valid."""
    values = widened(tl.load(pointer + tile.offset, tile.loaded, 0.0))
    return tl.where(tile.valid, values, 0.0) if view.FINE else values


@triton.jit
def write_to(
    pointer: tl.tensor, data: Data, tile: Tile, values: tl.tensor, PADDING: tl.constexpr = 0.0
) -> None:
    if pointer is not None:
        if data.mask is not None or data.lengths is not None or data.slices is not None:
            values = tl.where(tile.valid, values, PADDING)
        tl.store(pointer + tile.offset, narrowed(values, pointer.dtype.element_ty), tile.inside)


@triton.jit
def per_channel(lines: Lines, pointer: tl.tensor) -> tl.tensor:
    return widened(tl.load(pointer + lines.parameter, lines.present, 0.0))


@triton.jit
def parameter(view: View, lines: Lines, tile: Tile, pointer: tl.tensor) -> tl.tensor:
    if view.PER_CHANNEL:
        return by_line(view, per_channel(lines, pointer))
    elif view.AXIS == 1:  # as a vector, it would reach the other rows through shared memory
        columns = tl.broadcast_to(tile.column[None, :], tile.offset.shape)
        return widened(tl.load(pointer + lines.parameter + columns, tile.has_column[None, :], 0.0))
    else:
        return by_column(
            view, widened(tl.load(pointer + lines.parameter + tile.column, tile.has_column, 0.0))
        )


@triton.jit
def weighted(view: View, data: Data, lines: Lines, tile: Tile, values: tl.tensor) -> tl.tensor:
    if data.weight is not None:
        values *= parameter(view, lines, tile, data.weight)
    return values


@triton.jit
def over_group(view: View, sums: tl.tensor) -> tl.tensor:
    return tl.sum(sums, 0, keep_dims=True) if view.GROUPED else sums


@triton.jit
def total(view: View, values: tl.tensor) -> tl.tensor:
    return over_group(view, summed(values, view.AXIS))


@triton.jit
def largest(view: View, values: tl.tensor) -> tl.tensor:
    """NaN is passed over here. It spreads through the sums."""
    peaks = tl.max(values, view.AXIS)
    return tl.max(peaks, 0, keep_dims=True) if view.GROUPED else peaks


@triton.jit
def write_partials(view: View, data: Data, lines: Lines, part: tl.tensor, values: tl.tuple) -> None:
    """Put each value in its own table of (parts, lines)."""
    row = size(view.lines).to(tl.int64)
    for index in tl.static_range(len(values)):
        table = data.partials + (index * size(view.parts) + part) * row
        tl.store(table + lines.line, values[index], lines.present)
