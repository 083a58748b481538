"""Cut an input into tiles, by its shape and never by timing, so a call keeps its bits.

The numbers here were tuned on an H100.
"""

import math
from typing import NamedTuple

import triton.language as tl

from isonorm._core.spec import APPLY, CHANNEL, OUTPUT_STEPS, REDUCE, ROW, SOFTMAX, TRACK
from isonorm._core.statistics import floor_of

from ..geometry import Geometry, has_plain_lengths
from ..problem import Problem
from .arguments import View, disguised
from .launch import WARP
from .slices import most_slices

# The elements that each thread holds in registers: of one tile, or of each of several.
_ALONE, _AMONG_SEVERAL = 32, 16
# The threads of a program: as few as hold whole statistics, or else a fixed number for each part.
_FEWEST_THREADS, _MOST_THREADS, _THREADS_IF_SPLIT = 128, 512, 64
_VECTOR, _SECTOR = 16, 32  # bytes: the widest load, and the least that memory delivers
_STRIP = 32  # lines side by side in a part, for 64 bytes or more of each row
_POOLED_LINES = 8  # channels that share the work of finding a column's sample
# A program sums over at most so many tiles in float32. More would lose accuracy.
MOST_TILES = 32
# The most tiles that a program reads again from cache, if that leaves enough programs.
_CACHED_TILES, _ENOUGH_PROGRAMS = 8, 1024


def reads_lengths(geometry: Geometry) -> bool:
    """Whether the kernels take lengths for such an input, and need no mask made of them."""
    sample = math.prod(geometry.shape[2:])
    return has_plain_lengths(geometry) and not (geometry.pooled and geometry.width != sample)


class Tiling(NamedTuple):
    view: View
    whole: bool  # a program holds whole statistics
    lines: int
    blocks: int
    parts: int
    warps: int
    registers: int


class _Lines(NamedTuple):
    """The lines as programs walk them, and the padding that they meet."""

    outer: int
    width: int
    box: tuple[int, ...]  # the sizes that lengths apply to
    positions: int
    of_batch: bool
    fine: bool
    by_line: bool
    vector: int  # the elements in the widest load
    align: int


class _Tile(NamedTuple):
    lines: int
    block: int
    pieces: int
    whole: bool
    warps: int
    registers: int


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def tiling_of(problem: Problem) -> Tiling:
    spec, geometry, mask, forms = problem
    walk = _lines_of(problem)
    lines, block, pieces, whole, warps, registers = _tile_for(problem, walk)
    outer, width, inner, size = walk.outer, walk.width, geometry.inner, geometry.group_size
    is_contiguous, grouped = not geometry.is_strided, whole and size > 1

    span, tiles = size if grouped else lines, -(-width // block)
    blocks = -(-outer // span) if is_contiguous else outer * -(-inner // span)
    if geometry.sets > 1 and spec.family == ROW and is_contiguous:  # a block stays within one set
        blocks = geometry.sets * -(-outer // geometry.sets // span)
    steps = pieces
    if not whole and spec.family != SOFTMAX and not (spec.family == ROW and spec.backward):
        steps = min(max(blocks * tiles // _ENOUGH_PROGRAMS, 1), _CACHED_TILES)
    parts = -(-tiles // steps)

    box_height, box_width = (1, 1, *walk.box)[-2:]
    sizes = dict(
        lines=outer * inner,
        width=width,
        inner=inner,
        positions=walk.positions,
        channels=geometry.channels or 1,
        blocks=blocks,
        chunks=blocks,
        steps=steps,
        parts=parts,
        mask_period=mask.period,
        mask_heads=mask.heads,
        mask_tail=mask.tail,
        mask_width=mask.width,
        box_height=box_height,
        box_width=box_width,
        sets=geometry.sets,
        period=geometry.period,
        samples=geometry.outer,
    )
    constants = dict(
        AXIS=int(is_contiguous),
        LINES=lines,
        BLOCK=block,
        FULL=whole and width == block * pieces and is_contiguous and size == 1 and not walk.fine,
        ALIGN=walk.align if is_contiguous else math.gcd(walk.vector, inner, span),
        SIZE=size,
        GROUPED=grouped,
        PER_CHANNEL=geometry.channels is not None,
        OF_BATCH=walk.of_batch,
        POOLED=geometry.pooled,
        FINE=walk.fine,
        MASK_BY_LINE=walk.by_line,
        BOX=len(walk.box),
        TRACKS=bool(spec.stages & TRACK),
        RULE=spec.rule,
        LOG=spec.log,
        GAPS=spec.gaps,
        PER_SAMPLE=geometry.sets > 1,
        PACKED=geometry.packed,
        STEPPED=spec.activation is not None or any(name in forms for name in OUTPUT_STEPS),
        ACTIVATION=spec.activation or "",
        NEGATIVE_SLOPE=float(spec.negative_slope),
    )
    view = View(
        **{name: disguised(value) for name, value in sizes.items()},
        **{name: tl.constexpr(value) for name, value in constants.items()},
        floor=floor_of(spec.eps, spec.rule),
        PIECES=(*map(tl.constexpr, range(pieces)),),
    )
    return Tiling(view, whole, outer * inner, blocks, parts, warps, registers)


def _lines_of(problem: Problem) -> _Lines:
    spec, geometry, mask, forms = problem
    shape, _, outer, width, inner, channels, size, pooled = geometry[:8]
    is_contiguous = not geometry.is_strided
    if geometry.packed:  # each slice is an outer index of its own
        _, rows = _packed_tile(geometry)
        outer, width = most_slices(outer, width, rows), rows
    box = shape[2:] if "lengths" in forms else ()
    positions = math.prod(box) if box else width
    of_batch = spec.family == CHANNEL and spec.groups is None
    if pooled and channels:  # a line runs through all samples
        outer, width = channels, outer // channels * width
    fine = problem.is_padded and (mask.width if is_contiguous else mask.inner) > 1
    by_line = pooled and problem.is_padded and (mask.period % outer > 0 or mask.tail > 1)

    vector = max(_VECTOR // forms["x"].dtype.itemsize, 1)
    align = math.gcd(vector, positions if is_contiguous else size if size > 1 else inner)
    if of_batch and len(shape) == 3 and is_contiguous and align < vector:
        align = 1  # or sequences of all lengths would compile four variants
    return _Lines(outer, width, box, positions, of_batch, fine, by_line, vector, align)


def _tile_for(problem: Problem, walk: _Lines) -> _Tile:
    """The largest that does not spill registers, which `tests/gpu/test_compilation.py` checks."""
    spec, geometry, _, forms = problem
    is_contiguous, is_norm, fine = not geometry.is_strided, spec.family != SOFTMAX, walk.fine
    is_crowded = (  # more than its value is kept for each element
        walk.align == 1  # an address
        or (fine and not is_contiguous)  # a flag
        or disguised(geometry.lines) >= 2**31  # a line number of 64 bits
        or sum(name in forms for name in ("residual", *OUTPUT_STEPS)) > 2
    )
    is_wide = not is_contiguous and is_norm  # each thread has the statistics of several lines
    is_padded_group = geometry.group_size > 1 and problem.is_padded and not fine  # or their ends
    each = _AMONG_SEVERAL if spec.backward or not spec.stages & REDUCE else _ALONE
    each //= 2 if is_crowded or (fine and is_norm) else 1

    tile, pieces = None, 1
    is_one_pass = spec.stages & REDUCE and spec.stages & APPLY and not spec.frozen
    if is_one_pass and not (walk.of_batch or geometry.packed):
        threads = _MOST_THREADS // (2 if is_wide or is_padded_group else 1)
        fewest = _FEWEST_THREADS // (1 if is_norm else 2)  # a norm's rows share its parameters
        tile = _whole_tile(geometry, walk.vector, each, fewest, threads)
    whole = tile is not None
    if tile is None:
        if is_norm:
            each = _AMONG_SEVERAL // (2 if is_crowded else 1) // (2 if walk.by_line else 1)
        tile = _packed_tile(geometry) if geometry.packed else _part_tile(walk, geometry.inner, each)
    elif spec.family == ROW and is_contiguous and not (is_crowded or fine):
        tile, pieces, each = _in_pieces(walk.width, tile, each)

    warps = max(math.prod(tile) // (each * WARP), 1)
    needs_all = (
        is_wide
        or (is_padded_group and (whole or is_crowded))
        or (pieces > 1 if spec.backward else whole and is_crowded and warps <= 8)
    )
    return _Tile(*tile, pieces, whole, warps, 255 if needs_all else 168 if walk.by_line else 128)


def _whole_tile(
    geometry: Geometry, vector: int, each: int, fewest_threads: int, threads: int
) -> tuple[int, int] | None:
    """Lines and columns, if so many threads with so many elements each can hold them."""
    block, most = power_of_two(geometry.width), power_of_two(geometry.inner)
    fewest = min(vector * _SECTOR // _VECTOR, most)
    lines = max(fewest_threads * each // block, fewest)
    if geometry.group_size > 1:
        lines = power_of_two(geometry.group_size)
    elif geometry.inner > 1:
        lines = min(lines, most)
    return (lines, block) if lines >= fewest and lines * block <= threads * each else None


def _in_pieces(width: int, tile: tuple[int, int], each: int) -> tuple[tuple[int, int], int, int]:
    """A tile is a power of two, so a width like 768 or 5,120 is three or five smaller ones."""
    for pieces, block in (5, tile[1] // 8), (3, tile[1] // 4):
        if block >= 128 and width <= pieces * block:
            return (max(8 * _FEWEST_THREADS // block, 1), block), pieces, 8
    return tile, 1, each


def _packed_tile(geometry: Geometry) -> tuple[int, int]:
    """As many rows as a sample has on average, within limits, so that few lanes are idle."""
    lines = min(power_of_two(geometry.inner), 2 * _STRIP)
    most = 2 * _THREADS_IF_SPLIT * _AMONG_SEVERAL // lines
    return lines, min(max(power_of_two(geometry.width // geometry.outer + 1), most // 8, 32), most)


def _part_tile(walk: _Lines, inner: int, each: int) -> tuple[int, int]:
    """Batch norm's follows from its channels, so that a new length compiles nothing."""
    size = _THREADS_IF_SPLIT * each
    if inner > 1:
        lines = min(power_of_two(inner), _STRIP)
    elif walk.of_batch:
        lines = min(power_of_two(walk.outer), _POOLED_LINES)
    else:
        lines = max(size // power_of_two(walk.width), 1)
    return lines, max(size // lines, 1)
