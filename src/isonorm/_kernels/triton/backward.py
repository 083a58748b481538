"""A norm's backward, from its saved statistics.

`dx` needs two means over each statistic, the *projections*: of g·w, and of g·w·x̂. In one pass, one
kernel finds them and stores `dx`. Otherwise it is launched without `out`, and stores `partials`.
Those are merged into a table of projections, from which `write_gradient` computes `dx`.
"""

import triton
import triton.language as tl

from .arguments import Config, Pointers, decode
from .arithmetic import safe_div, sum_pieces, tree_sum
from .launch import kernel
from .lines import aligned, block_and_part, by_line, lines_at, store_partials, sum_group, tile_range
from .moments import CENTRED
from .pointwise import load_gradient, store_input_gradient
from .table import Coefficients, coefficients_of, load_stats, standardized, table_stride
from .tiles import (
    Tile,
    columns_at,
    load_per_line,
    load_tile,
    tile_at,
    weighted,
    zero_padding,
    zero_tile,
)


@triton.jit
def _input_gradient(
    config: Config,
    g: tl.tensor,
    x_hat: tl.tensor,
    rstd: tl.tensor,
    mean_grad: tl.tensor,
    mean_dot: tl.tensor,
) -> tl.tensor:
    """dx = rstd · (g·w − mean(g·w) − x̂ · mean(g·w·x̂)), where `g` has the weight in it."""
    if config.RULE == CENTRED:
        g -= by_line(config, mean_grad)
    return (g - x_hat * by_line(config, mean_dot)) * by_line(config, rstd)


@triton.jit
def _load_x_hat(config: Config, ptrs: Pointers, tile: Tile, coefs: Coefficients) -> tl.tensor:
    return zero_padding(config, tile, standardized(config, load_tile(config, tile, ptrs.x), coefs))


@kernel
def channel_backward(first: tl.int64, config: Config, ptrs: Pointers) -> None:
    """Each line's Σg·x̂ and Σg. They add up to dweight and dbias, and give the projections."""
    block, part = block_and_part(first, config, ptrs.out is not None)
    lines = lines_at(config, ptrs, block)
    index, stop = tile_range(config, part)
    stats = load_stats(config, ptrs, lines)
    coefs, tile = coefficients_of(stats), tile_at(config, ptrs, lines, index)
    x_hat = _load_x_hat(config, ptrs, tile, coefs)
    g = load_gradient(config, ptrs, lines, tile, x_hat)
    sums, dots = g, g * x_hat
    if ptrs.out is None:
        while index + 1 < stop:
            index += 1
            next_tile = tile_at(config, ptrs, lines, index)
            next_x_hat = _load_x_hat(config, ptrs, next_tile, coefs)
            next_g = load_gradient(config, ptrs, lines, next_tile, next_x_hat)
            sums, dots = sums + next_g, dots + next_g * next_x_hat
    grad_sum, grad_dot = tree_sum(sums, config.AXIS), tree_sum(dots, config.AXIS)
    weight = 1.0 if ptrs.weight is None else load_per_line(lines, ptrs.weight)
    if ptrs.out is None:
        partials = grad_dot, grad_sum, grad_sum * weight, grad_dot * weight
        store_partials(config, ptrs, lines, part, partials)
    else:
        if ptrs.partials is not None:
            store_partials(config, ptrs, lines, part, (grad_dot, grad_sum))
        mean_grad = safe_div(sum_group(config, grad_sum * weight), stats.divisor)
        mean_dot = safe_div(sum_group(config, grad_dot * weight), stats.divisor)
        g = weighted(config, ptrs, lines, tile, g)
        dx = _input_gradient(config, g, x_hat, stats.rstd, mean_grad, mean_dot)
        store_input_gradient(config, ptrs, tile, dx)


@triton.jit
def _start_row_sum(config: Config, values: tl.tensor) -> tl.tensor:
    """Sum a tile's rows now if that is cheap: strided ones lie in one warp."""
    return values if config.AXIS == 1 else tree_sum(values, 1)


@triton.constexpr_function
def _pairs(columns: int, lines: int) -> list[int]:
    return [columns] + [2] * (lines.bit_length() - 1)


@triton.jit
def _finish_row_sum(config: Config, sums: tl.tensor) -> tl.tensor:
    """Sum the rows that `_start_row_sum` has left."""
    if config.AXIS == 1:
        if config.LINES <= 16:  # in pairs, this takes a fifth of the time of a sum across warps
            sums = tl.reshape(tl.trans(sums), _pairs(config.COLUMNS, config.LINES))
            for _ in tl.static_range(len(sums.shape) - 1):
                even, odd = tl.split(sums)
                sums = even + odd
        else:
            sums = tree_sum(sums, 0)
    return sums


@kernel
def row_backward(first: tl.int64, config: Config, ptrs: Pointers) -> None:
    """`dx` in one pass, or else the `partials` of Σg·w and Σg·w·x̂ for one tile of each row.

    A program loops over a *chunk* of blocks, and sums dweight and dbias over all their rows.
    """
    chunk, part = block_and_part(first, config, ptrs.out is not None)
    weight_grads = [_start_row_sum(config, zero_tile(config)) for _ in config.PIECES]
    bias_grads, block = weight_grads, chunk
    while block < decode(config.blocks):
        lines = lines_at(config, ptrs, block)
        stats = load_stats(config, ptrs, lines)
        coefs = coefficients_of(stats)
        tiles = [tile_at(config, ptrs, lines, part + piece) for piece in config.PIECES]
        x_hats = [_load_x_hat(config, ptrs, tile, coefs) for tile in tiles]
        grads = [load_gradient(config, ptrs, lines, tiles[i], x_hats[i]) for i in config.PIECES]
        weight_grads = [
            weight_grads[i] + _start_row_sum(config, grads[i] * x_hats[i]) for i in config.PIECES
        ]
        bias_grads = [bias_grads[i] + _start_row_sum(config, grads[i]) for i in config.PIECES]
        # The weight may be NaN in a column that is all padding.
        grads = [
            zero_padding(config, tiles[i], weighted(config, ptrs, lines, tiles[i], grads[i]))
            for i in config.PIECES
        ]
        grad_sum = tree_sum(sum_pieces(grads), config.AXIS)
        grad_dot = tree_sum(sum_pieces([grads[i] * x_hats[i] for i in config.PIECES]), config.AXIS)
        if ptrs.partials is not None:
            store_partials(config, ptrs, lines, part, (grad_sum, grad_dot))
        if ptrs.out is not None:
            inverse = safe_div(1.0, stats.divisor)
            mean_grad, mean_dot = grad_sum * inverse, grad_dot * inverse
            for i in tl.static_range(len(tiles)):
                dx = _input_gradient(config, grads[i], x_hats[i], stats.rstd, mean_grad, mean_dot)
                store_input_gradient(config, ptrs, tiles[i], dx)
        block += decode(config.chunks).to(block.dtype)

    if ptrs.parameter_partials is not None:
        width = aligned(config, config.width, config.AXIS == 1).to(tl.int64)
        for i in tl.static_range(len(weight_grads)):
            column, has_column = columns_at(config, part + i)
            row = ptrs.parameter_partials + chunk * width + column
            tl.store(row, _finish_row_sum(config, weight_grads[i]), has_column)
            if config.RULE == CENTRED or ptrs.bias is not None:
                row += decode(config.chunks) * width
                tl.store(row, _finish_row_sum(config, bias_grads[i]), has_column)


@kernel
def write_gradient(first: tl.int64, config: Config, ptrs: Pointers) -> None:
    """`dx` from the projections. Without those the statistics are constants: dx = g·w · rstd."""
    block, part = block_and_part(first, config)
    lines = lines_at(config, ptrs, block)
    index, stop = tile_range(config, part)
    stats = load_stats(config, ptrs, lines)
    coefs = coefficients_of(stats)
    if ptrs.projections is not None:
        mean_grad = tl.load(ptrs.projections + lines.statistic, lines.present, 0.0)
        second_row = ptrs.projections + table_stride(config)
        mean_dot = tl.load(second_row + lines.statistic, lines.present, 0.0)
    while index < stop:
        tile = tile_at(config, ptrs, lines, index)
        x = load_tile(config, tile, ptrs.x)  # the compiler drops this load if x̂ is not used
        x_hat = standardized(config, x, coefs)
        g = weighted(config, ptrs, lines, tile, load_gradient(config, ptrs, lines, tile, x_hat))
        if ptrs.projections is None:
            dx = g * by_line(config, stats.rstd)
        else:
            dx = _input_gradient(config, g, x_hat, stats.rstd, mean_grad, mean_dot)
        store_input_gradient(config, ptrs, tile, dx)
        index += 1
