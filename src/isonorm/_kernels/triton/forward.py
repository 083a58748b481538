"""A norm's forward: `normalize` in one pass, or else `sum_moments`, a merge, and `write_output`.

Loops are `while` loops throughout: with NumPy 2.4, Triton 3.6 cannot interpret `range(tensor)`.
"""

import triton.language as tl

from .arguments import Config, Pointers
from .arithmetic import program_id, sum_pieces
from .launch import kernel
from .lines import block_and_part, lines_at, store_partials, sum_group, tile_range, tile_sum
from .moments import SMALL, deviations, moments_about, rescale_and_pivot
from .pointwise import load_stream, store_outputs
from .running import count_batch
from .table import coefficients_of, finalized, load_stats, standardized, store_stats, table_stride
from .tiles import tile_at, zero_tile


@kernel
def normalize(first: tl.int64, config: Config, ptrs: Pointers) -> None:
    """One pass: the input stays in registers from its load to the store of the output."""
    block, index = block_and_part(first, config, True)
    lines = lines_at(config, ptrs, block)
    tiles = [tile_at(config, ptrs, lines, index + piece) for piece in config.PIECES]
    values = [load_stream(config, ptrs, tile) for tile in tiles]

    peaks = tl.abs(values[0])
    for piece in tl.static_range(1, len(values)):
        peaks = tl.maximum(peaks, tl.abs(values[piece]))
    count = sum_group(config, sum_pieces([tile.numel for tile in tiles]))
    sums = sum_pieces([value * SMALL for value in values])
    rescale, pivot = rescale_and_pivot(config, count, peaks, sums)
    shifted = [deviations(config, tiles[i], values[i], rescale, pivot) for i in config.PIECES]
    sum1 = tile_sum(config, sum_pieces(shifted))
    sum2 = tile_sum(config, sum_pieces([d * d for d in shifted]))
    moments = moments_about(config, count, rescale, pivot, sum1, sum2)

    stats, coefs = finalized(config, moments)
    store_stats(config, ptrs, lines, stats, True)
    for piece in tl.static_range(len(tiles)):
        x_hat = standardized(config, values[piece], coefs)
        store_outputs(config, ptrs, lines, tiles[piece], values[piece], x_hat)


@kernel
def sum_moments(first: tl.int64, config: Config, ptrs: Pointers) -> None:
    """Store the `Moments` of a part of each line. Its second loop finds the part in the cache."""
    block, part = block_and_part(first, config)
    lines = lines_at(config, ptrs, block)
    start, stop = tile_range(config, part)
    count, peaks, sums = tl.zeros([config.LINES], tl.float32), zero_tile(config), zero_tile(config)
    # With padding, `tile.numel` is a sum across warps, and one for each tile would double the time.
    index, counts = start, zero_tile(config)
    while index < stop:
        tile = tile_at(config, ptrs, lines, index)
        values = load_stream(config, ptrs, tile)
        peaks, sums = tl.maximum(peaks, tl.abs(values)), sums + values * SMALL
        count, counts, index = count + tile.numel, counts + tile.valid.to(tl.float32), index + 1
    if ptrs.mask is not None or ptrs.lengths is not None:
        count = tile_sum(config, counts)
    rescale, pivot = rescale_and_pivot(config, count, peaks, sums)

    sum1, sum2, index = zero_tile(config), zero_tile(config), start
    while index < stop:
        tile = tile_at(config, ptrs, lines, index)
        deviation = deviations(config, tile, load_stream(config, ptrs, tile), rescale, pivot)
        sum1, sum2, index = sum1 + deviation, sum2 + deviation * deviation, index + 1
    total1, total2 = tile_sum(config, sum1), tile_sum(config, sum2)
    moments = moments_about(config, count, rescale, pivot, total1, total2)
    store_partials(config, ptrs, lines, part, moments)


@kernel
def write_output(first: tl.int64, config: Config, ptrs: Pointers) -> None:
    """Normalize a part of each line by statistics that are already known."""
    block, part = block_and_part(first, config)
    lines = lines_at(config, ptrs, block)
    index, stop = tile_range(config, part)
    stats = load_stats(config, ptrs, lines)
    coefs = coefficients_of(stats)
    store_stats(config, ptrs, lines, stats, part == 0)
    if ptrs.batches is not None:
        if program_id(first) == 0:
            count_batch(ptrs.batches, ptrs.statistics, table_stride(config))
    while index < stop:
        tile = tile_at(config, ptrs, lines, index)
        values = load_stream(config, ptrs, tile)
        store_outputs(config, ptrs, lines, tile, values, standardized(config, values, coefs))
        index += 1
