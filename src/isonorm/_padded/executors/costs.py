"""Cut a batch into blocks of neighbouring samples, each of which is padded for one call.

A sample joins a block if its padding and its copies cost less than a call of its own. So large
samples run alone, small ones together, and memory follows the valid positions.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..batch import Batch, Span


class Costs(NamedTuple):
    """In multiply-adds. A choice depends on nothing else, so a batch always runs the same way."""

    call: float
    move: float  # of padding one value, and of taking it out again


CPU = Costs(call=2.5e6, move=60)
# On an H100. One more block costs the host about five launches.
ACCELERATOR = Costs(call=2.5e10, move=1000)
_MOST_PADDING = 4  # a block holds at most this many times its valid positions,
_SMALL = 2**16  # unless it has fewer values than this


def spans_of(
    volume: Batch, work: int, setup: int, moved: Sequence[tuple[Batch, int]], costs: Costs
) -> tuple[Span, ...]:
    """`volume` has all padded axes of the call, and each of its rows takes `work` multiply-adds.

    `setup` adds to the cost of a call. `moved` has the batch and the width of each operand.
    """
    call, widths = costs.call + setup, sum(width for _, width in moved)
    work += int(costs.move) * max(widths // len(moved), 1) // len(volume.sizes)
    padded = volume.count * math.prod([max(size.each) for size in volume.sizes])
    if (
        padded * (work + widths * costs.move) <= call
        and padded * widths <= _SMALL
        and all(volume.rows)
    ):
        return ((0, volume.count),)
    copies = [0.0] * volume.count
    for batch, width in moved:
        copies = [c + rows * width * costs.move for c, rows in zip(copies, batch.rows, strict=True)]
    # The open block begins at sample `start`, and has `valid` positions and `wasted` padding.
    # `pending` is the cost of copying its samples, which is due once it has any padding.
    spans, start, valid, wasted, pending = [], 0, 0, 0, 0.0
    longest: tuple[int, ...] = ()
    for n, sizes in enumerate(zip(*[size.each for size in volume.sizes], strict=True)):
        grown, rows = tuple(map(max, sizes, longest or sizes)), volume.rows[n]
        padded = (n + 1 - start) * math.prod(grown)
        waste = padded - valid - rows
        # Samples of one size make a block without a copy, until another size joins them.
        cost = (waste - wasted) * work + (pending + copies[n] if waste else 0)
        is_sparse = padded > _MOST_PADDING * (valid + rows) and padded * widths > _SMALL
        if n > start and (cost > call or is_sparse or not rows or not valid):
            spans.append((start, n))
            start, valid, pending, grown, waste = n, 0, 0.0, sizes, 0
        valid, wasted, longest = valid + rows, waste, grown
        pending = 0.0 if waste else pending + copies[n]
    return (*spans, (start, volume.count))
