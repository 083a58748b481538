"""A norm's forward: one kernel if its statistics fit in registers, and otherwise three.

Loops are `while` loops throughout: with NumPy 2.4, Triton 3.6 cannot interpret `range(tensor)`.
"""

import triton.language as tl

from .arguments import Data, View
from .arithmetic import added, program
from .launch import kernel
from .moments import SMALL, deviations, estimates, moments_about
from .pointwise import read_stream, write_outputs
from .running import count_batch
from .terms import finalized, frozen, record, recorded, standardized, table_rows, terms_of
from .tiles import blank, lines_at, over_group, place, steps_of, tile_at, total, write_partials


@kernel
def normalize(first: tl.int64, view: View, data: Data) -> None:
    """Whole statistics, which stay in registers from the load to the store."""
    block, step = place(first, view, True)
    lines = lines_at(view, data, block)
    tiles = [tile_at(view, data, lines, step + piece) for piece in view.PIECES]
    values = [read_stream(view, data, tile) for tile in tiles]

    peaks = tl.abs(values[0])
    for piece in tl.static_range(1, len(values)):
        peaks = tl.maximum(peaks, tl.abs(values[piece]))
    count = over_group(view, added([tile.size for tile in tiles]))
    rescale, shift = estimates(view, count, peaks, added([value * SMALL for value in values]))
    shifted = [deviations(view, tiles[i], values[i], rescale, shift) for i in view.PIECES]
    sum1, sum2 = total(view, added(shifted)), total(view, added([d * d for d in shifted]))
    moments = moments_about(view, count, rescale, shift, sum1, sum2)

    found, terms = finalized(view, moments)
    record(view, data, lines, found, True)
    for piece in tl.static_range(len(tiles)):
        normalized = standardized(view, values[piece], terms)
        write_outputs(view, data, lines, tiles[piece], values[piece], normalized)


@kernel
def sum_moments(first: tl.int64, view: View, data: Data) -> None:
    """The moments of a part of each line. It is small enough to be read again from the cache."""
    block, part = place(first, view)
    lines = lines_at(view, data, block)
    start, stop = steps_of(view, part)
    count, peaks, sums, step = tl.zeros([view.LINES], tl.float32), blank(view), blank(view), start
    counts = blank(view)  # a sum across warps for each tile would double the time
    while step < stop:
        tile = tile_at(view, data, lines, step)
        values = read_stream(view, data, tile)
        peaks, sums = tl.maximum(peaks, tl.abs(values)), sums + values * SMALL
        count, counts, step = count + tile.size, counts + tile.valid.to(tl.float32), step + 1
    if data.mask is not None or data.lengths is not None:
        count = total(view, counts)
    rescale, shift = estimates(view, count, peaks, sums)
    sum1, sum2, step = blank(view), blank(view), start
    while step < stop:
        tile = tile_at(view, data, lines, step)
        deviation = deviations(view, tile, read_stream(view, data, tile), rescale, shift)
        sum1, sum2, step = sum1 + deviation, sum2 + deviation * deviation, step + 1
    moments = moments_about(view, count, rescale, shift, total(view, sum1), total(view, sum2))
    write_partials(view, data, lines, part, moments)


@kernel
def write_output(first: tl.int64, view: View, data: Data) -> None:
    """By a table of statistics, or by running statistics."""
    block, part = place(first, view)
    lines = lines_at(view, data, block)
    step, stop = steps_of(view, part)
    found = frozen(view, data, lines) if data.statistics is None else recorded(view, data, lines)
    terms = terms_of(found)
    record(view, data, lines, found, part == 0)
    if data.batches is not None:
        if program(first) == 0:
            count_batch(data.batches, data.statistics, table_rows(view))
    while step < stop:
        tile = tile_at(view, data, lines, step)
        values = read_stream(view, data, tile)
        write_outputs(view, data, lines, tile, values, standardized(view, values, terms))
        step += 1
