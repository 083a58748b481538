"""What a program sees: a tile of neighbouring lines, with their bounds and their mask.

Every input is (outer, width, inner), and a *line* spans `width`: a row, or one channel of one
sample. A tile is a matrix whose last axis is the one that is contiguous in memory. So its lines
run along `AXIS` 1 if `inner` is 1, and along `AXIS` 0 otherwise. One kernel serves both layouts.

What belongs to a line or a column is a vector, until `by_line` or `by_column` spreads it over the
tile. Loaded as a matrix with one column, it would be read again for each element of a thread.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .arithmetic import narrowed, program, summed, widened


class View(NamedTuple):
    """The input's geometry. Sizes are `disguised`, and capitals are `tl.constexpr`."""

    mask: Any  # None, or bool (mask_outer · mask_tail, mask_width, `inner` or 1)
    lines: Any  # outer · inner. Line numbers have this integer's type, and offsets are 64-bit.
    width: Any
    inner: Any
    blocks: Any  # of lines. A tile is one part of the width of one block.
    chunks: Any  # the programs that share the blocks of a part
    channels: Any  # None if parameters lie along the width
    mask_period: Any  # the mask of `outer` o is (o // period % mask_outer, o % mask_tail)
    mask_outer: Any
    mask_tail: Any
    mask_width: Any  # 1, or `width`
    FINE: Any  # the mask varies along the contiguous axis
    AXIS: Any
    LINES: Any
    BLOCK: Any  # the columns in a tile
    ALIGN: Any  # the contiguous axis is a whole number of vectors of this size
    SIZE: Any  # the neighbouring lines that share a statistic
    GROUPED: Any  # a block is exactly those lines, and reductions span them
    POOLED: Any  # a channel has one statistic for all samples


def disguised(size: int) -> int:
    """Inside a tuple, Triton always specializes on 1 and on multiples of 16. This is neither."""
    return 2 * size + 3


@triton.jit
def size(disguise: tl.tensor) -> tl.tensor:
    return disguise // 2 - 1


class Tile(NamedTuple):
    line: tl.tensor
    has_line: tl.tensor
    channel: tl.tensor
    statistic: tl.tensor
    size: tl.tensor  # a line's valid elements. Float32 counts a tile exactly.
    part: tl.tensor
    column: tl.tensor
    has_column: tl.tensor
    offset: tl.tensor
    inside: tl.tensor
    valid: tl.tensor  # inside, and not padding


@triton.jit
def by_line(view: View, values: tl.tensor) -> tl.tensor:
    return tl.expand_dims(values, view.AXIS)


@triton.jit
def by_column(view: View, values: tl.tensor) -> tl.tensor:
    return tl.expand_dims(values, 1 - view.AXIS)


@triton.jit
def place(first: tl.tensor, view: View) -> tuple[tl.tensor, tl.tensor]:
    """This program's first block, and its part."""
    number, chunks = program(first), size(view.chunks)
    return (number % chunks).to(view.lines.dtype), number // chunks


@triton.jit
def own_tile(first: tl.tensor, view: View) -> Tile:
    block, part = place(first, view)
    return tile_at(view, block, part)


@triton.jit
def columns_of(view: View, part: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    width, start = _aligned(view, size(view.width), view.AXIS == 1), part * view.BLOCK
    step, columns = tl.arange(0, view.BLOCK), tl.minimum(width - start, view.BLOCK).to(tl.int32)
    return start + step, step < columns, columns.to(tl.float32)


@triton.jit
def tile_at(view: View, block: tl.tensor, part: tl.tensor) -> Tile:
    SPAN: tl.constexpr = view.SIZE if view.GROUPED else view.LINES
    lane, width = tl.arange(0, view.LINES), _aligned(view, size(view.width), view.AXIS == 1)
    column, has_column, columns = columns_of(view, part)
    if view.AXIS == 1:
        line = block * SPAN + lane
        channel = line if view.channels is None else line % size(view.channels)
        has_line = (line < size(view.lines)) & (lane < SPAN)
        offset = (line.to(tl.int64) * width)[:, None] + column
        kept_lines, kept_columns = has_line, has_column
        if view.mask is not None:
            row = _mask_outer(view, line)
            if view.FINE:
                flags = view.mask + (row * width)[:, None] + column
            else:
                kept_lines = tl.load(view.mask + row, has_line, 0) != 0
    else:
        inner = _aligned(view, size(view.inner), True)
        strips = tl.cdiv(inner, SPAN)
        outer, channel = block // strips, block % strips * SPAN + lane
        line, has_line = outer * inner + channel, (channel < inner) & (lane < SPAN)
        offset = ((outer.to(tl.int64) * width + column) * inner)[:, None] + channel
        kept_lines, kept_columns = has_line, has_column
        if view.mask is not None:
            rows = size(view.mask_width)
            row = _mask_outer(view, outer) * rows + tl.where(rows > 1, column, 0)
            if view.FINE:
                flags = view.mask + (row * inner)[:, None] + channel
            else:
                kept_columns = tl.load(view.mask + row, has_column, 0) != 0
                columns = tl.sum(kept_columns.to(tl.float32), 0)

    inside = by_line(view, has_line) & by_column(view, has_column)
    if view.FINE:
        valid = tl.load(flags, inside, 0) != 0
        count = tl.sum(valid.to(tl.float32), view.AXIS)
    else:
        valid = by_line(view, kept_lines) & by_column(view, kept_columns)
        count = tl.where(kept_lines, columns, 0.0)
    statistic = (channel if view.POOLED else line // view.SIZE).to(tl.int64)
    return Tile(
        line, has_line, channel, statistic, count, part, column, has_column, offset, inside, valid
    )


@triton.jit
def _mask_outer(view: View, outer: tl.tensor) -> tl.tensor:
    tail = size(view.mask_tail)
    head = outer // size(view.mask_period) % size(view.mask_outer)
    return (head * tail + outer % tail).to(tl.int64)


@triton.jit
def _aligned(view: View, extent: tl.tensor, CONTIGUOUS: tl.constexpr) -> tl.tensor:
    """The same number, in a form that shows the compiler how wide its loads can be."""
    return extent // view.ALIGN * view.ALIGN if CONTIGUOUS else extent


@triton.jit
def read(view: View, tile: Tile, data: tl.tensor) -> tl.tensor:
    """A tile in float32, with 0 wherever it is not valid."""
    if view.FINE:  # skipping single elements would take a load for each
        stored = tl.load(data + tile.offset, tile.inside)
        return tl.where(tile.valid, widened(stored), 0.0)
    else:
        return widened(tl.load(data + tile.offset, tile.valid, 0.0))


@triton.jit
def write(
    view: View, tile: Tile, data: tl.tensor, values: tl.tensor, PADDING: tl.constexpr = 0.0
) -> None:
    if view.mask is not None:
        values = tl.where(tile.valid, values, PADDING)
    tl.store(data + tile.offset, narrowed(values, data.dtype.element_ty), tile.inside)


@triton.jit
def per_channel(tile: Tile, data: tl.tensor) -> tl.tensor:
    return widened(tl.load(data + tile.channel, tile.has_line, 0.0))


@triton.jit
def parameter(view: View, tile: Tile, data: tl.tensor) -> tl.tensor:
    if view.channels is None:
        return by_column(view, widened(tl.load(data + tile.column, tile.has_column, 0.0)))
    else:
        return by_line(view, per_channel(tile, data))


@triton.jit
def affine(
    view: View, tile: Tile, values: tl.tensor, weight: "tl.tensor | None", bias: "tl.tensor | None"
) -> tl.tensor:
    if weight is not None:
        values *= parameter(view, tile, weight)
    if bias is not None:
        values += parameter(view, tile, bias)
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
def write_partials(
    view: View, tile: Tile, partials: tl.tensor, values: tl.tuple, SPAN: tl.constexpr = 1
) -> None:
    """Put each value in its own table of (parts, lines / SPAN)."""
    row = size(view.lines).to(tl.int64) // SPAN
    entry, inside = tile.part * row + tile.line // SPAN, tile.has_line & (tile.line % SPAN == 0)
    for index in tl.static_range(len(values)):
        table = partials + index * tl.cdiv(size(view.width), view.BLOCK) * row
        tl.store(table + entry, values[index], inside)
