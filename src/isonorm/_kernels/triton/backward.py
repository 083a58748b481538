"""A norm's backward, from its saved statistics.

Whole statistics get their `dx` at once. Others leave sums in `partials`, which are merged into the
projections that `write_gradient` takes.
"""

import triton
import triton.language as tl

from .arguments import Data, View, size
from .arithmetic import added, ratio, summed
from .launch import kernel
from .moments import CENTRED
from .pointwise import read_gradient, write_input_gradient
from .terms import Terms, recorded, standardized, table_rows, terms_of
from .tiles import (
    Tile,
    aligned,
    blank,
    by_line,
    columns_at,
    kept,
    lines_at,
    over_group,
    per_channel,
    place,
    read,
    steps_of,
    tile_at,
    weighted,
    write_partials,
)


@triton.jit
def input_gradient(
    view: View,
    g: tl.tensor,
    output: tl.tensor,
    rstd: tl.tensor,
    along_ones: tl.tensor,
    along_output: tl.tensor,
) -> tl.tensor:
    """dx = rstd · (g·w − mean(g·w) − x̂ · mean(g·w·x̂)), where `g` has the weight in it."""
    if view.RULE == CENTRED:
        g -= by_line(view, along_ones)
    return (g - output * by_line(view, along_output)) * by_line(view, rstd)


@triton.jit
def _normalized(view: View, data: Data, tile: Tile, terms: Terms) -> tl.tensor:
    return kept(view, tile, standardized(view, read(view, tile, data.x), terms))


@kernel
def channel_backward(first: tl.int64, view: View, data: Data) -> None:
    """Each line's Σg and Σg·x̂. Then `dx` for whole statistics, or else both times the weight."""
    block, part = place(first, view, data.out is not None)
    lines = lines_at(view, data, block)
    step, stop = steps_of(view, part)
    found = recorded(view, data, lines)
    terms, tile = terms_of(found), tile_at(view, data, lines, step)
    output = _normalized(view, data, tile, terms)
    g = read_gradient(view, data, lines, tile, output)
    sums, dots = g, g * output
    if data.out is None:
        while step + 1 < stop:
            step += 1
            later = tile_at(view, data, lines, step)
            later_output = _normalized(view, data, later, terms)
            more = read_gradient(view, data, lines, later, later_output)
            sums, dots = sums + more, dots + more * later_output
    grad_sum, grad_dot = summed(sums, view.AXIS), summed(dots, view.AXIS)
    weight = 1.0 if data.weight is None else per_channel(lines, data.weight)
    if data.out is None:
        write_partials(
            view, data, lines, part, (grad_dot, grad_sum, grad_sum * weight, grad_dot * weight)
        )
    else:
        if data.partials is not None:
            write_partials(view, data, lines, part, (grad_dot, grad_sum))
        along_ones = ratio(over_group(view, grad_sum * weight), found.size)
        along_output = ratio(over_group(view, grad_dot * weight), found.size)
        g = weighted(view, data, lines, tile, g)
        dx = input_gradient(view, g, output, found.rstd, along_ones, along_output)
        write_input_gradient(view, data, tile, dx)


@triton.jit
def _over_lines(view: View, values: tl.tensor) -> tl.tensor:
    """Rows side by side lie in one warp, which sums them at once. Others wait for the end."""
    return values if view.AXIS == 1 else summed(values, 1)


@triton.constexpr_function
def _pairs(columns: int, lines: int) -> list[int]:
    return [columns] + [2] * (lines.bit_length() - 1)


@triton.jit
def _at_the_end(view: View, sums: tl.tensor) -> tl.tensor:
    if view.AXIS == 1:  # in pairs, this takes a fifth of the time of a sum across warps
        if view.LINES <= 16:
            sums = tl.reshape(tl.trans(sums), _pairs(view.BLOCK, view.LINES))
            for _ in tl.static_range(len(sums.shape) - 1):
                even, odd = tl.split(sums)
                sums = even + odd
        else:
            sums = summed(sums, 0)
    return sums


@kernel
def row_backward(first: tl.int64, view: View, data: Data) -> None:
    """`dx` for whole rows, or the `partials` of Σg·w and Σg·w·x̂ for one tile of their width.

    A program takes several blocks of rows, and sums its parameters' gradients over them.
    """
    chunk, part = place(first, view, data.out is not None)
    weight_grads = [_over_lines(view, blank(view)) for _ in view.PIECES]
    bias_grads, block = weight_grads, chunk
    while block < size(view.blocks):
        lines = lines_at(view, data, block)
        found = recorded(view, data, lines)
        terms = terms_of(found)
        tiles = [tile_at(view, data, lines, part + piece) for piece in view.PIECES]
        outputs = [_normalized(view, data, tile, terms) for tile in tiles]
        grads = [read_gradient(view, data, lines, tiles[i], outputs[i]) for i in view.PIECES]
        weight_grads = [
            weight_grads[i] + _over_lines(view, grads[i] * outputs[i]) for i in view.PIECES
        ]
        bias_grads = [bias_grads[i] + _over_lines(view, grads[i]) for i in view.PIECES]
        # The weight may be NaN where nothing is valid.
        grads = [
            kept(view, tiles[i], weighted(view, data, lines, tiles[i], grads[i]))
            for i in view.PIECES
        ]
        grad_sum = summed(added(grads), view.AXIS)
        grad_dot = summed(added([grads[i] * outputs[i] for i in view.PIECES]), view.AXIS)
        if data.partials is not None:
            write_partials(view, data, lines, part, (grad_sum, grad_dot))
        if data.out is not None:
            share = ratio(1.0, found.size)
            for i in tl.static_range(len(tiles)):
                dx = input_gradient(
                    view, grads[i], outputs[i], found.rstd, grad_sum * share, grad_dot * share
                )
                write_input_gradient(view, data, tiles[i], dx)
        block += size(view.chunks).to(block.dtype)

    if data.parameter_partials is not None:
        width = aligned(view, view.width, view.AXIS == 1).to(tl.int64)
        for i in tl.static_range(len(weight_grads)):
            column, has_column = columns_at(view, part + i)
            row = data.parameter_partials + chunk * width + column
            tl.store(row, _at_the_end(view, weight_grads[i]), has_column)
            if view.RULE == CENTRED or data.bias is not None:
                tl.store(
                    row + size(view.chunks) * width, _at_the_end(view, bias_grads[i]), has_column
                )


@kernel
def write_gradient(first: tl.int64, view: View, data: Data) -> None:
    """From projections. Without those the statistics are constants, and dx = g·w · rstd."""
    block, part = place(first, view)
    lines = lines_at(view, data, block)
    step, stop = steps_of(view, part)
    found = recorded(view, data, lines)
    terms = terms_of(found)
    if data.projections is not None:
        along_ones = tl.load(data.projections + lines.statistic, lines.present, 0.0)
        along_output = tl.load(
            data.projections + table_rows(view) + lines.statistic, lines.present, 0.0
        )
    while step < stop:
        tile = tile_at(view, data, lines, step)
        output = standardized(view, read(view, tile, data.x), terms)  # loaded only if it is used
        g = weighted(view, data, lines, tile, read_gradient(view, data, lines, tile, output))
        if data.projections is None:
            dx = g * by_line(view, found.rstd)
        else:
            dx = input_gradient(view, g, output, found.rstd, along_ones, along_output)
        write_input_gradient(view, data, tile, dx)
        step += 1
