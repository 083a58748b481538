"""Cut an input into tiles, by its shape and never by timing, so a call keeps its bits."""

import math
from typing import Any, NamedTuple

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
_FEWEST_THREADS, _MOST_THREADS, _THREADS_IF_SPLIT = 128, 512, 256
_VECTOR, _SECTOR = 16, 32  # bytes: the widest load, and the least that memory delivers
_STRIP = 32  # lines side by side in a part, for 64 bytes or more of each row
_POOLED_LINES = 8  # channels that share the work of finding a column's sample
# A program sums over at most so many tiles in float32. More would lose accuracy.
MOST_TILES = 32
# And it reads at most so many twice, unless that leaves too many partials for the others to merge.
_CACHED_TILES, _FEW_PARTIALS, _ENOUGH_PROGRAMS = 8, 256, 1024


def reads_lengths(geometry: Geometry) -> bool:
    """Whether the kernels take lengths for such an input, and need no mask made of them."""
    sample = math.prod(geometry.shape[2:])
    return has_plain_lengths(geometry) and not (geometry.pooled and geometry.width != sample)


class Tiling(NamedTuple):
    view: View
    whole: bool  # a program holds whole statistics
    lines: int
    blocks: int
    tiles: int  # along the width
    steps: int
    parts: int
    warps: int
    registers: int


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def tiling_of(problem: Problem) -> Tiling:
    spec, geometry, mask, forms = problem
    shape, _, outer, width, inner, channels, size, pooled = geometry[:8]
    is_contiguous, packed_tile = not geometry.is_strided, _packed_tile(geometry)
    if geometry.packed:  # each slice is an outer index of its own
        outer, width = most_slices(outer, width, packed_tile[1]), packed_tile[1]
    box = shape[2:] if "lengths" in forms else ()
    positions, is_norm = math.prod(box) if box else width, spec.family != SOFTMAX
    of_batch = spec.family == CHANNEL and spec.groups is None
    if pooled and channels:  # a line runs through all samples
        outer, width = channels, outer // channels * width
    fine = problem.is_padded and (mask.width if is_contiguous else mask.inner) > 1
    by_line = pooled and problem.is_padded and (mask.period % outer > 0 or mask.tail > 1)

    vector = max(_VECTOR // forms["x"].dtype.itemsize, 1)
    align = math.gcd(vector, positions if is_contiguous else size if size > 1 else inner)
    if of_batch and len(shape) == 3 and is_contiguous and align < vector:
        align = 1  # or sequences of all lengths would compile four variants
    # An address and a flag for each element take registers too, and so do line numbers of 64 bits.
    is_crowded = align == 1 or (fine and not is_contiguous) or disguised(geometry.lines) >= 2**31
    is_crowded |= sum(name in forms for name in ("residual", *OUTPUT_STEPS)) > 2
    is_wide = not is_contiguous and is_norm  # each thread has the statistics of several lines
    is_padded_group = size > 1 and problem.is_padded and not fine  # or where several lines end
    per_thread = _AMONG_SEVERAL if spec.backward or not spec.stages & REDUCE else _ALONE
    per_thread //= 2 if is_crowded or (fine and is_norm) else 1

    fitted, pieces = None, 1
    if (
        spec.stages & REDUCE
        and spec.stages & APPLY
        and not (of_batch or spec.frozen or geometry.packed)
    ):
        threads = _MOST_THREADS // (2 if is_wide or is_padded_group else 1)
        fitted = _whole_tile(geometry, vector, per_thread, threads)
    if fitted and spec.family == ROW and is_contiguous and not (is_crowded or fine):
        fitted, pieces, per_thread = _in_pieces(width, fitted, per_thread)
    if not fitted and is_norm:
        per_thread = _AMONG_SEVERAL // (2 if is_crowded else 1) // (2 if by_line else 1)
    elements = _THREADS_IF_SPLIT * per_thread
    lines, block = fitted or _part_tile(outer, width, inner, elements, of_batch)
    lines, block = packed_tile if geometry.packed else (lines, block)

    whole, grouped = fitted is not None, fitted is not None and size > 1
    span, tiles = size if grouped else lines, -(-width // block)
    blocks = -(-outer // span) if is_contiguous else outer * -(-inner // span)
    if geometry.sets > 1 and spec.family == ROW and is_contiguous:  # a block stays within one set
        blocks = geometry.sets * -(-outer // geometry.sets // span)
    steps = pieces
    if not whole and is_norm and not (spec.family == ROW and spec.backward):
        steps = _steps(tiles, size, blocks if of_batch else None)
    parts, align = -(-tiles // steps), align if is_contiguous else math.gcd(vector, inner, span)
    full = whole and width == block * pieces and is_contiguous and size == 1 and not fine

    sizes = [outer * inner, width, inner, positions, channels or 1, blocks, blocks, steps, parts]
    sizes += mask.period, mask.heads, mask.tail, mask.width, *(1, 1, *box)[-2:]
    sizes += geometry.sets, geometry.period, geometry.outer
    flags = [int(is_contiguous), lines, block, full, align, size, grouped, channels is not None]
    flags += of_batch, pooled, fine, by_line, len(box), bool(spec.stages & TRACK), spec.rule
    fields: list[Any] = [*map(disguised, sizes), floor_of(spec.eps, spec.rule)]
    is_stepped = spec.activation is not None or any(name in forms for name in OUTPUT_STEPS)
    steps_after = (
        geometry.sets > 1,
        geometry.packed,
        is_stepped,
        spec.activation or "",
        float(spec.negative_slope),
    )
    fields += (
        *map(tl.constexpr, (*flags, spec.log, spec.gaps, *steps_after)),
        (*map(tl.constexpr, range(pieces)),),
    )
    warps = max(lines * block // (per_thread * WARP), 1)
    is_wide |= is_padded_group and (whole or is_crowded)
    is_wide |= whole and is_crowded and warps <= 8 and not spec.backward
    registers = 255 if is_wide or (pieces > 1 and spec.backward) else 168 if by_line else 128
    return Tiling(
        View(*fields), whole, outer * inner, blocks, tiles, steps, parts, warps, registers
    )


def _whole_tile(geometry: Geometry, vector: int, each: int, threads: int) -> tuple[int, int] | None:
    """Lines and columns, if so many threads with so many elements each can hold them."""
    block, most = power_of_two(geometry.width), power_of_two(geometry.inner)
    fewest = min(vector * _SECTOR // _VECTOR, most)
    lines = max(_FEWEST_THREADS * each // block, fewest)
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
    most = _THREADS_IF_SPLIT * _AMONG_SEVERAL // 2 // lines
    return lines, min(max(power_of_two(geometry.width // geometry.outer + 1), most // 8, 32), most)


def _part_tile(outer: int, width: int, inner: int, size: int, of_batch: bool) -> tuple[int, int]:
    """Batch norm's follows from its channels, so that a new length compiles nothing."""
    lines = min(power_of_two(outer), _POOLED_LINES) if of_batch else size // power_of_two(width)
    lines = min(power_of_two(inner), _STRIP) if inner > 1 else max(lines, 1)
    return lines, max(size // lines, 1)


def _steps(tiles: int, group_size: int, blocks: int | None) -> int:
    """The tiles in a part. Only batch norm's depend on more than a sample's own shape."""
    if blocks is not None:
        return min(max(blocks * tiles // _ENOUGH_PROGRAMS, 1), _CACHED_TILES)
    for_the_merge = min(tiles * group_size // _FEW_PARTIALS, MOST_TILES)
    return max(min(tiles // _CACHED_TILES, _CACHED_TILES), for_the_merge, 1)
