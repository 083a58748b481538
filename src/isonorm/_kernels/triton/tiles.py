"""Load and store a tile. This hides the layout, the bounds and the padding from the kernels."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Config, Pointers, decode
from .arithmetic import rounded_to, to_float32
from .lines import Lines, aligned, by_column, by_line


class Tile(NamedTuple):
    column: tl.tensor
    has_column: tl.tensor
    numel: tl.tensor  # each line's valid elements, in float32, which counts so few exactly
    offset: tl.tensor  # of each element, in any tensor of the input's shape
    inside: tl.tensor  # the element exists
    loaded: tl.tensor  # it exists, and shares a vector load with one that may be valid
    valid: tl.tensor  # it exists, and is not padding


@triton.jit
def zero_tile(config: Config) -> tl.tensor:
    if config.AXIS == 1:
        return tl.zeros((config.LINES, config.COLUMNS), tl.float32)
    else:
        return tl.zeros((config.COLUMNS, config.LINES), tl.float32)


@triton.jit
def columns_at(config: Config, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    column = index * config.COLUMNS + tl.arange(0, config.COLUMNS)
    if config.FULL:
        return column, tl.full([config.COLUMNS], True, tl.int1)
    else:
        return column, column < aligned(config, config.width, config.AXIS == 1)


@triton.jit
def tile_at(config: Config, ptrs: Pointers, lines: Lines, index: tl.tensor) -> Tile:
    """A block's tile with this index, counted along the lines."""
    column, has_column = columns_at(config, index)
    width = aligned(config, config.width, config.AXIS == 1)
    positions = aligned(config, config.positions, config.AXIS == 1)
    if config.PACKED:  # `slices` has three rows: the sample, the start and the length
        inner = aligned(config, config.inner, True)
        entry, slices = ptrs.slices + lines.outer, decode(config.lines) // inner
        width = tl.load(entry + 2 * slices).to(tl.int32)
        has_column = column < width
        offset = ((tl.load(entry + slices) + column) * inner)[:, None] + lines.channel
    elif config.AXIS == 0:
        inner = aligned(config, config.inner, True)
        offset = ((lines.outer.to(tl.int64) * width + column) * inner)[:, None] + lines.channel
    elif config.POOLED:
        start = (column // positions).to(tl.int64) * decode(config.channels) * positions
        offset = (lines.line.to(tl.int64) * positions)[:, None] + (start + column % positions)
    else:
        offset = (lines.line.to(tl.int64) * width)[:, None] + column

    inside = by_line(config, lines.present) & by_column(config, has_column)
    loaded, valid = inside, inside
    count = tl.where(lines.present, tl.minimum(width - index * config.COLUMNS, config.COLUMNS), 0)
    if config.FULL:
        count = tl.full([config.LINES], config.COLUMNS, tl.int32)
    if config.PACKED:  # the rows after the last offset are padding
        is_sample = tl.load(entry) < decode(config.samples)
        valid, count = valid & is_sample, tl.where(is_sample, count, 0)
        loaded = valid
    if ptrs.mask is not None:
        valid &= _load_mask(config, ptrs, lines, column, has_column, positions)
        # To skip single elements, each would need a load of its own. So such padding is read.
        loaded = inside if config.FINE_PADDING else valid
    if ptrs.lengths is not None:
        valid &= _in_lengths(config, ptrs, lines, column, has_column, positions, 1)
        if not config.FINE_PADDING:
            loaded = valid
        elif config.LENGTH_DIMS == 1:  # skip the vectors that start after the end
            loaded &= _in_lengths(config, ptrs, lines, column, has_column, positions, config.ALIGN)
            loaded = tl.max_constancy(loaded, [1, config.ALIGN])  # AMD's compiler does not see it
    if ptrs.mask is not None or ptrs.lengths is not None:
        count = tl.sum(valid.to(tl.int32), config.AXIS)
    return Tile(column, has_column, count.to(tl.float32), offset, inside, loaded, valid)


@triton.jit
def _mask_row(config: Config, outer: tl.tensor) -> tl.tensor:
    """See `MaskLayout`."""
    tail = decode(config.mask_tail)
    head = outer // decode(config.mask_period) % decode(config.mask_heads)
    return (head * tail + outer % tail).to(tl.int64)


@triton.jit
def _load_mask(
    config: Config,
    ptrs: Pointers,
    lines: Lines,
    column: tl.tensor,
    has_column: tl.tensor,
    positions: tl.tensor,
) -> tl.tensor:
    """The mask, as a matrix that broadcasts to the tile."""
    inside = by_line(config, lines.present) & by_column(config, has_column)
    if config.AXIS == 0:
        rows = decode(config.mask_width)
        row = _mask_row(config, lines.outer) * rows + tl.where(rows > 1, column, 0)
        if config.FINE_PADDING:
            offset = (row * aligned(config, config.inner, True))[:, None] + lines.channel
            flags = tl.load(ptrs.mask + offset, inside, 0)
        else:
            flags = tl.load(ptrs.mask + row, has_column, 0)[:, None]
    elif config.POOLED:
        outer = (column // positions).to(tl.int64) * decode(config.channels)
        row = _mask_row(config, outer + lines.line[:, None] if config.MASK_BY_LINE else outer)
        offset = row * positions + column % positions if config.FINE_PADDING else row
        flags = tl.load(ptrs.mask + offset, inside if config.MASK_BY_LINE else has_column, 0)
    elif config.FINE_PADDING:
        start = _mask_row(config, lines.outer) * aligned(config, config.width, True)
        offset = start[:, None] + column
        flags = tl.load(ptrs.mask + offset, inside, 0)
    else:
        flags = tl.load(ptrs.mask + _mask_row(config, lines.outer), lines.present, 0)[:, None]
    return flags != 0


@triton.jit
def _in_lengths(
    config: Config,
    ptrs: Pointers,
    lines: Lines,
    column: tl.tensor,
    has_column: tl.tensor,
    positions: tl.tensor,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """Whether each element's vector, of `VECTOR` elements, starts within its sample's lengths."""
    DIMS: tl.constexpr = config.LENGTH_DIMS
    column = column // VECTOR * VECTOR
    position = by_column(config, column % positions if config.BATCH_NORM else column)
    within = tl.full([1, 1], True, tl.int1)
    for d in tl.static_range(DIMS - 1, -1, -1):  # split the position into coordinates
        if config.BATCH_NORM:
            sample = column // positions
            length = by_column(config, tl.load(ptrs.lengths + sample * DIMS + d, has_column, 0))
        elif config.AXIS == 0:
            length = tl.load(ptrs.lengths + lines.outer * DIMS + d)
        else:
            sample = lines.line // decode(config.channels)
            length = by_line(config, tl.load(ptrs.lengths + sample * DIMS + d, lines.present, 0))
        extent = decode(config.padded_width if d == DIMS - 1 else config.padded_height)
        within &= (position % extent if d else position) < length.to(position.dtype)
        position //= extent
    return within


@triton.jit
def zero_padding(config: Config, tile: Tile, values: tl.tensor) -> tl.tensor:
    """0 wherever the tile is not valid. Only a line that is all padding may keep its values."""
    return values if config.FULL else tl.where(tile.valid, values, 0.0)


@triton.jit
def load_tile(config: Config, tile: Tile, pointer: tl.tensor) -> tl.tensor:
    """A tile in float32, with 0 wherever it is not valid."""
    values = to_float32(tl.load(pointer + tile.offset, tile.loaded, 0.0))
    return tl.where(tile.valid, values, 0.0) if config.FINE_PADDING else values


@triton.jit
def store_tile(
    pointer: tl.tensor, ptrs: Pointers, tile: Tile, values: tl.tensor, PADDING: tl.constexpr = 0.0
) -> None:
    if pointer is not None:
        if ptrs.mask is not None or ptrs.lengths is not None or ptrs.slices is not None:
            values = tl.where(tile.valid, values, PADDING)
        tl.store(pointer + tile.offset, rounded_to(values, pointer.dtype.element_ty), tile.inside)


@triton.jit
def load_per_line(lines: Lines, pointer: tl.tensor) -> tl.tensor:
    return to_float32(tl.load(pointer + lines.parameter, lines.present, 0.0))


@triton.jit
def load_parameter(config: Config, lines: Lines, tile: Tile, pointer: tl.tensor) -> tl.tensor:
    """A weight or bias, as a matrix that broadcasts to the tile."""
    if config.PER_CHANNEL:
        return by_line(config, load_per_line(lines, pointer))
    elif config.AXIS == 1:  # as a vector, it would reach the other rows through shared memory
        columns = tl.broadcast_to(tile.column[None, :], tile.offset.shape)
        values = tl.load(pointer + lines.parameter + columns, tile.has_column[None, :], 0.0)
        return to_float32(values)
    else:
        values = tl.load(pointer + lines.parameter + tile.column, tile.has_column, 0.0)
        return by_column(config, to_float32(values))


@triton.jit
def weighted(
    config: Config, ptrs: Pointers, lines: Lines, tile: Tile, values: tl.tensor
) -> tl.tensor:
    if ptrs.weight is not None:
        values *= load_parameter(config, lines, tile, ptrs.weight)
    return values
