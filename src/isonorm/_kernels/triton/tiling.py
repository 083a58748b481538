"""Choose the tiles for an input: by its shape and never by timing, so that results repeat exactly.

The numbers here were tuned on an H100. `__init__.py` explains block, tile, part and one pass.
"""

import math
from typing import NamedTuple

from triton import next_power_of_2

from isonorm._core.spec import APPLY, CHANNEL, OUTPUT_STEPS, REDUCE, ROW, SOFTMAX, TRACK
from isonorm._core.statistics import floor_of

from ..geometry import Geometry, has_ordered_positions
from ..problem import Problem
from .arguments import Config
from .launch import WARP
from .slices import most_slices

# The elements that a thread keeps in registers for each tensor, if it holds one tensor or several.
_IF_ONE_TENSOR, _IF_SEVERAL = 32, 16
# The threads of a program: a range for one pass, and a fixed number if lines are split in parts.
_FEWEST_THREADS, _MOST_THREADS, _THREADS_IF_SPLIT = 128, 512, 64
_VECTOR, _SECTOR = 16, 32  # bytes: the widest load, and the least that memory delivers
_STRIDED_LINES = 32  # in a part's tile, so that it has 64 contiguous bytes or more
_BATCH_NORM_LINES = 8  # in a part's tile. They share the work of finding each column's sample
# A program sums over at most so many tiles in float32. More would lose accuracy.
MOST_TILES = 32
# The most tiles in a part, which `sum_moments` reads twice, the second time from cache. A part has
# fewer if there would otherwise be too few programs to fill the GPU.
_CACHED_TILES, _ENOUGH_PROGRAMS = 8, 1024


def reads_lengths(geometry: Geometry) -> bool:
    """Whether the kernels take lengths for such an input, and need no mask made of them."""
    sample = math.prod(geometry.shape[2:])
    return has_ordered_positions(geometry) and not (geometry.pooled and geometry.width != sample)


class TileShape(NamedTuple):
    lines: int
    columns: int
    pieces: int  # the tiles that a program holds at once
    one_pass: bool
    warps: int
    registers: int


class _Input(NamedTuple):
    """The input as programs see it. `Config` explains most fields."""

    outer: int  # unlike in `Geometry`, the slices of a packed batch, or a batch norm's channels
    width: int
    padded_sizes: tuple[int, ...]  # those that lengths apply to
    positions: int
    batch_norm: bool
    fine_padding: bool
    mask_by_line: bool
    vector: int  # the elements in the widest load
    align: int


def tiling_of(problem: Problem) -> tuple[Config, TileShape]:
    spec, geometry, mask, metas = problem
    x = _input_of(problem)
    tile = _tile_for(problem, x)
    is_contiguous, grouped = not geometry.is_strided, tile.one_pass and geometry.group_size > 1

    block_lines = geometry.group_size if grouped else tile.lines
    if not is_contiguous:
        blocks = x.outer * -(-geometry.inner // block_lines)
    elif spec.family == ROW:  # a block stays within one set of parameters
        blocks = geometry.sets * -(-x.outer // geometry.sets // block_lines)
    else:
        blocks = -(-x.outer // block_lines)
    tiles, part_tiles = -(-x.width // tile.columns), tile.pieces
    if not (tile.one_pass or spec.family == SOFTMAX or (spec.family == ROW and spec.backward)):
        part_tiles = min(max(blocks * tiles // _ENOUGH_PROGRAMS, 1), _CACHED_TILES)

    fits_exactly = tile.one_pass and x.width == tile.columns * tile.pieces
    padded_height, padded_width = (1, 1, *x.padded_sizes)[-2:]
    config = Config(
        lines=x.outer * geometry.inner,
        width=x.width,
        inner=geometry.inner,
        positions=x.positions,
        channels=geometry.channels or 1,
        blocks=blocks,
        chunks=blocks,
        part_tiles=part_tiles,
        parts=-(-tiles // part_tiles),
        mask_period=mask.period,
        mask_heads=mask.heads,
        mask_tail=mask.tail,
        mask_width=mask.width,
        padded_height=padded_height,
        padded_width=padded_width,
        sets=geometry.sets,
        period=geometry.period,
        samples=geometry.outer,
        floor=float(floor_of(spec.eps, spec.rule)),
        AXIS=int(is_contiguous),
        LINES=tile.lines,
        COLUMNS=tile.columns,
        FULL=fits_exactly and is_contiguous and not grouped and not x.fine_padding,
        ALIGN=x.align if is_contiguous else math.gcd(x.vector, geometry.inner, block_lines),
        GROUP_SIZE=geometry.group_size,
        GROUPED=grouped,
        PER_CHANNEL=geometry.channels is not None,
        BATCH_NORM=x.batch_norm,
        POOLED=geometry.pooled,
        FINE_PADDING=x.fine_padding,
        MASK_BY_LINE=x.mask_by_line,
        LENGTH_DIMS=len(x.padded_sizes),
        TRACKS=bool(spec.stages & TRACK),
        RULE=spec.rule,
        LOG=spec.log,
        GAPS=spec.gaps,
        PER_SAMPLE=geometry.sets > 1,
        PACKED=geometry.packed,
        HAS_STEPS=spec.activation is not None or any(name in metas for name in OUTPUT_STEPS),
        ACTIVATION=spec.activation or "",
        NEGATIVE_SLOPE=float(spec.negative_slope),
        PIECES=tuple(range(tile.pieces)),
    )
    return config, tile


def _input_of(problem: Problem) -> _Input:
    spec, geometry, mask, metas = problem
    shape, _, outer, width, inner, channels, group_size, pooled = geometry[:8]
    is_contiguous = not geometry.is_strided
    if geometry.packed:  # each slice is an outer index of its own
        _, rows = _packed_tile(geometry)
        outer, width = most_slices(outer, width, rows), rows
    padded = shape[2:] if "lengths" in metas else ()
    positions = math.prod(padded) if padded else width
    batch_norm = spec.family == CHANNEL and spec.groups is None
    if pooled and channels:  # a line runs through all samples
        outer, width = channels, outer // channels * width
    fine = problem.is_padded and (mask.width if is_contiguous else mask.inner) > 1
    by_line = pooled and problem.is_padded and (mask.period % outer > 0 or mask.tail > 1)

    vector = max(_VECTOR // metas["x"].dtype.itemsize, 1)
    align = math.gcd(
        vector, positions if is_contiguous else group_size if group_size > 1 else inner
    )
    if batch_norm and len(shape) == 3 and is_contiguous and align < vector:
        align = 1  # so that sequences of all lengths compile two variants, and not four
    return _Input(outer, width, padded, positions, batch_norm, fine, by_line, vector, align)


def _tile_for(problem: Problem, x: _Input) -> TileShape:
    """The largest that does not spill registers, which `tests/gpu/test_compilation.py` checks."""
    spec, geometry, _, metas = problem
    is_strided, is_norm, fine = geometry.is_strided, spec.family != SOFTMAX, x.fine_padding
    is_crowded = (  # a thread keeps more in registers for each element than its value:
        x.align == 1  # its address
        or (fine and is_strided)  # its flag from the mask
        or 2 * geometry.lines + 3 >= 2**31  # a line number of 64 bits: see `encoded`
        or sum(name in metas for name in ("residual", *OUTPUT_STEPS)) > 2  # other tensors' values
    )
    # In these two cases a thread also keeps the statistics, or the lengths, of several lines.
    is_strided_norm = is_strided and is_norm
    is_padded_group = geometry.group_size > 1 and problem.is_padded and not fine
    per_thread = _IF_SEVERAL if spec.backward or not spec.stages & REDUCE else _IF_ONE_TENSOR
    per_thread //= 2 if is_crowded or (fine and is_norm) else 1

    shape, pieces = None, 1
    has_both_stages = spec.stages & REDUCE and spec.stages & APPLY and not spec.frozen
    if has_both_stages and not (x.batch_norm or geometry.packed):
        most = _MOST_THREADS // (2 if is_strided_norm or is_padded_group else 1)
        fewest = _FEWEST_THREADS // (1 if is_norm else 2)  # a norm's rows share its parameters
        shape = _one_pass_tile(geometry, x.vector, fewest * per_thread, most * per_thread)
    one_pass = shape is not None
    if shape is None:
        if is_norm:
            per_thread = _IF_SEVERAL // (2 if is_crowded else 1) // (2 if x.mask_by_line else 1)
        size = _THREADS_IF_SPLIT * per_thread
        shape = _packed_tile(geometry) if geometry.packed else _part_tile(x, geometry.inner, size)
    elif spec.family == ROW and not (is_strided or is_crowded or fine):
        # A tile's width is a power of two. So a row of 768 or 5,120 is held as 3 or 5 narrow tiles.
        for count, columns in (5, shape[1] // 8), (3, shape[1] // 4):
            if columns >= 128 and x.width <= count * columns:
                pieces, per_thread = count, 8
                shape = max(per_thread * _FEWEST_THREADS // columns, 1), columns
                break

    warps = max(math.prod(shape) // (per_thread * WARP), 1)
    needs_all_registers = (
        is_strided_norm
        or (is_padded_group and (one_pass or is_crowded))
        or (pieces > 1 if spec.backward else one_pass and is_crowded and warps <= 8)
    )
    registers = 255 if needs_all_registers else 168 if x.mask_by_line else 128
    return TileShape(*shape, pieces, one_pass, warps, registers)


def _one_pass_tile(
    geometry: Geometry, vector: int, wanted_size: int, largest_size: int
) -> tuple[int, int] | None:
    """The lines and columns of a tile that holds whole statistics, or None if it is too large."""
    columns, most_lines = next_power_of_2(geometry.width), next_power_of_2(geometry.inner)
    fewest_lines = min(vector * _SECTOR // _VECTOR, most_lines)  # strided ones must fill a sector
    lines = max(wanted_size // columns, fewest_lines)
    if geometry.group_size > 1:
        lines = next_power_of_2(geometry.group_size)
    elif geometry.inner > 1:
        lines = min(lines, most_lines)
    return (lines, columns) if lines >= fewest_lines and lines * columns <= largest_size else None


def _packed_tile(geometry: Geometry) -> tuple[int, int]:
    """As many columns as a sample has on average, within limits, so that few lanes are idle."""
    lines = min(next_power_of_2(geometry.inner), 2 * _STRIDED_LINES)
    most = 2 * _THREADS_IF_SPLIT * _IF_SEVERAL // lines
    average = next_power_of_2(geometry.width // geometry.outer + 1)
    return lines, min(max(average, most // 8, 32), most)


def _part_tile(x: _Input, inner: int, size: int) -> tuple[int, int]:
    """For batch norm it depends only on the channels, so that a new length compiles nothing."""
    if inner > 1:
        lines = min(next_power_of_2(inner), _STRIDED_LINES)
    elif x.batch_norm:
        lines = min(next_power_of_2(x.outer), _BATCH_NORM_LINES)
    else:
        lines = max(size // next_power_of_2(x.width), 1)
    return lines, max(size // lines, 1)
