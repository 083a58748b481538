"""Which lines a program has, and sums along them.

A tile is a matrix whose last axis is the one that is contiguous in memory. So its lines run along
`AXIS` 1 if `inner` is 1, and along `AXIS` 0 otherwise. That is how one kernel serves both layouts.

A value for each line or column is kept as a vector, until `by_line` or `by_column` broadcasts it.
If it were loaded as a matrix, a thread would read it again for each of its elements.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Config, Pointers, decode
from .arithmetic import program_id, tree_sum


class Lines(NamedTuple):
    """A block, with an entry for each of its lines."""

    line: tl.tensor  # its number
    present: tl.tensor  # whether it exists. A tile has a power of two of them
    channel: tl.tensor  # if lines are strided, also its inner index
    statistic: tl.tensor  # its place in a table
    outer: tl.tensor  # its outer index. One for the whole block, if lines are strided
    parameter: tl.tensor  # the index of its weight, or for a row norm, of the block's first weight


@triton.jit
def by_line(config: Config, values: tl.tensor) -> tl.tensor:
    return tl.expand_dims(values, config.AXIS)


@triton.jit
def by_column(config: Config, values: tl.tensor) -> tl.tensor:
    return tl.expand_dims(values, 1 - config.AXIS)


@triton.jit
def aligned(config: Config, size: tl.tensor, CONTIGUOUS: tl.constexpr) -> tl.tensor:
    """`decode(size)`. A contiguous size is a multiple of `ALIGN`, which this tells the compiler."""
    return decode(size) // config.ALIGN * config.ALIGN if CONTIGUOUS else decode(size)


@triton.jit
def block_and_part(first: tl.tensor, config: Config, ONE_PASS: tl.constexpr = False) -> tl.tuple:
    """This program's first block, and its part of that."""
    number, chunks = program_id(first), decode(config.chunks)
    if ONE_PASS:
        return number.to(config.lines.dtype), tl.zeros([], config.width.dtype)
    else:
        return (number % chunks).to(config.lines.dtype), (number // chunks).to(config.width.dtype)


@triton.jit
def tile_range(config: Config, part: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The index of a part's first tile, and of the one after its last."""
    start = part * decode(config.part_tiles)
    stop = start + decode(config.part_tiles)
    return start, tl.minimum(stop, tl.cdiv(decode(config.width), config.COLUMNS))


@triton.jit
def lines_at(config: Config, ptrs: Pointers, block: tl.tensor) -> Lines:
    SPAN: tl.constexpr = config.GROUP_SIZE if config.GROUPED else config.LINES  # a block's lines
    IN_SETS: tl.constexpr = config.PER_SAMPLE and not config.PER_CHANNEL
    lane, set_index = tl.arange(0, config.LINES), block * 0
    if IN_SETS:  # block b uses set b % sets, so that all blocks of a chunk can use the same
        set_index, block = block % decode(config.sets), block // decode(config.sets)
    if config.AXIS == 1:
        line = block * SPAN + lane
        if IN_SETS:
            line = _outer_in_set(config, set_index, line)
        outer, channel = line, line
        if config.PER_CHANNEL and not config.BATCH_NORM:
            channel = line % decode(config.channels)
        present = line < decode(config.lines)
    else:
        inner = aligned(config, config.inner, True)
        blocks = tl.cdiv(inner, SPAN)  # for each outer index
        outer, channel = block // blocks, block % blocks * SPAN + lane
        if IN_SETS:
            outer = _outer_in_set(config, set_index, outer)
        line, present = outer * inner + channel, channel < inner
    if config.PER_CHANNEL:
        parameter = line if config.PER_SAMPLE else channel
    elif IN_SETS:
        parameter = set_index.to(tl.int64) * aligned(config, config.width, config.AXIS == 1)
    else:
        parameter = 0
    statistic = (line // config.GROUP_SIZE).to(tl.int64)
    if config.PACKED:
        sample = tl.minimum(tl.load(ptrs.slices + outer), decode(config.samples) - 1)
        statistic = (sample * inner + channel) // config.GROUP_SIZE
    return Lines(line, present & (lane < SPAN), channel, statistic, outer, parameter)


@triton.jit
def _outer_in_set(config: Config, set_index: tl.tensor, n: tl.tensor) -> tl.tensor:
    """The n-th outer index that uses this set of parameters. If there is none, it is too large."""
    period = decode(config.period)
    return (n // period * decode(config.sets) + set_index) * period + n % period


@triton.jit
def sum_group(config: Config, sums: tl.tensor) -> tl.tensor:
    """From a sum for each line, to one for each statistic of the block."""
    return tl.sum(sums, 0, keep_dims=True) if config.GROUPED else sums


@triton.jit
def tile_sum(config: Config, values: tl.tensor) -> tl.tensor:
    return sum_group(config, tree_sum(values, config.AXIS))


@triton.jit
def tile_max(config: Config, values: tl.tensor) -> tl.tensor:
    """This ignores NaN, which still reaches the result through the sums."""
    peaks = tl.max(values, config.AXIS)
    return tl.max(peaks, 0, keep_dims=True) if config.GROUPED else peaks


@triton.jit
def store_partials(
    config: Config, ptrs: Pointers, lines: Lines, part: tl.tensor, sums: tl.tuple
) -> None:
    """Store this program's k-th kind of sum at `partials[k, part, line]`."""
    stride = decode(config.lines).to(tl.int64)
    for kind in tl.static_range(len(sums)):
        start = ptrs.partials + (kind * decode(config.parts) + part) * stride
        tl.store(start + lines.line, sums[kind], lines.present)
