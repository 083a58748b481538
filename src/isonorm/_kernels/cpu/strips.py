"""A *strip* is the data of a strided task: a matrix of `width` rows, with a line in each column.

Vectors run across the lines, so a column is called a *lane*. In channels-last data, a row is one
position of a sample, and a lane is a channel.

A strip is summed a block of rows at a time, and within a block one vector of lanes after another,
so that their sums stay in registers. The hardware cannot predict that order, so the kernels
prefetch the next block.
"""

from typing import NamedTuple

from .arguments import Arguments
from .compiler import inline
from .padding import strided_mask
from .parameters import first_parameter
from .simd.codegen import LANES
from .simd.moves import AHEAD
from .simd.pointers import IntPointer, only_if
from .tasks import BLOCK_STEPS, Task

CARRIED_BLOCKS = 8  # a norm adds the sums of so many blocks in float32, and then in float64


class Strip(NamedTuple):
    start: int  # the offset of its first row. The rows are `inner` apart
    parameter: int  # the index in the weight of its first lane, or in a row norm of its first row
    lanes: int
    lane_mask: IntPointer  # null unless the mask varies from lane to lane
    row_mask: IntPointer  # null unless the mask has one flag for a whole row
    mask_step: int  # from one row of either mask to the next


@inline
def strip_of(a: Arguments, task: Task) -> Strip:
    first = task.first * a.group_size
    mask, step = strided_mask(a, task.outer, first)
    lane_mask, row_mask = only_if(a.mask_inner > 1, mask), only_if(a.mask_inner == 1, mask)
    start = (a.offsets[task.outer] if a.packed else task.outer * a.width) * a.inner + first
    if a.per_channel:
        parameter = task.outer * (a.inner // a.fold) % a.channels + first
    else:
        parameter = first_parameter(a, task.outer)
    return Strip(start, parameter, task.size * a.statistic_lines, lane_mask, row_mask, step)


@inline
def is_skipped(strip: Strip, row: int) -> bool:
    """Whether the whole row is padding."""
    return bool(strip.row_mask) and not strip.row_mask[row * strip.mask_step]


@inline
def next_block(a: Arguments, strip: Strip, start: int, end: int) -> range:
    """The next block of neighbouring rows that are not skipped. At the `end` it is empty."""
    # Rows that lie a large power of two apart evict each other from the cache.
    most = BLOCK_STEPS if a.inner & (16 * LANES - 1) else BLOCK_STEPS // 2
    while start < end and is_skipped(strip, start):
        start += 1
    limit = min(start + most, end)
    stop = start if strip.row_mask else limit
    while stop < limit and not is_skipped(strip, stop):
        stop += 1
    return range(start, stop)


@inline
def rows_ahead(a: Arguments, strip: Strip) -> int:
    """How many elements ahead to prefetch, when the rows are taken one after another."""
    return (AHEAD + strip.lanes - 1) // strip.lanes * a.inner
