"""The kernels that the channel and row families share. They differ in where parameters lie."""

import triton
import triton.language as tl
from torch import Tensor

from ..memory import dense
from .launch import kernel
from .moments import standardized, write_moments
from .terms import GAIN, read_term, standardized_by
from .tiles import View, affine, by_line, own_tile, read, write


def flat(parameter: Tensor | None, size: int) -> Tensor | None:
    """A kernel reads a parameter in whichever dtype it has."""
    return None if parameter is None else dense(parameter, parameter.dtype, size)


@kernel
def forward(
    first: tl.int64,
    view: View,
    x: tl.tensor,
    y: tl.tensor,
    weight: "tl.tensor | None",
    bias: "tl.tensor | None",
    partials: "tl.tensor | None",
    floor: float,
    RULE: tl.constexpr,
) -> None:
    """Whole statistics, which stay in registers from the load to the store."""
    tile = own_tile(first, view)
    output, _, _, moments = standardized(view, tile, read(view, tile, x), floor, RULE)
    if partials is not None:
        write_moments(view, tile, partials, moments)
    write(view, tile, y, affine(view, tile, output, weight, bias))


@kernel
def write_output(
    first: tl.int64,
    view: View,
    x: tl.tensor,
    y: tl.tensor,
    weight: "tl.tensor | None",
    bias: "tl.tensor | None",
    terms: tl.tensor,
) -> None:
    tile = own_tile(first, view)
    output = standardized_by(view, tile, read(view, tile, x), terms)
    write(view, tile, y, affine(view, tile, output, weight, bias))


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
    g = g - by_line(view, along_ones) - output * by_line(view, along_output)
    return g * by_line(view, rstd)


@kernel
def write_gradient(
    first: tl.int64,
    view: View,
    grad: tl.tensor,
    x: tl.tensor,
    dx: tl.tensor,
    weight: "tl.tensor | None",
    terms: tl.tensor,
    projections: tl.tensor,
) -> None:
    tile = own_tile(first, view)
    g, values = read(view, tile, grad), read(view, tile, x)
    output, rstd = standardized_by(view, tile, values, terms), read_term(tile, terms, GAIN)
    pair = projections + 2 * tile.statistic
    along_ones = tl.load(pair, tile.has_line)
    along_output = tl.load(pair + 1, tile.has_line)
    g = affine(view, tile, g, weight, None)
    write(view, tile, dx, input_gradient(view, g, output, rstd, along_ones, along_output))
