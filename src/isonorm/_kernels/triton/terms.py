"""The float64 table of statistics, restated in float32 for the kernels that touch the data.

x̂ = (x · ZOOM − CENTRE − REST) · SLOPE. The zoom is a power of two that keeps everything in range,
and REST carries the bits of the mean that CENTRE cannot hold. GAIN is rstd, and DIVISOR is what
backward divides its sums by. Most GPUs convert from float64 too slowly to do this in every tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from isonorm._core import statistics

from ..memory import dense
from .arithmetic import program, zoom_for
from .launch import kernel, launch
from .tiles import Tile, View, by_line

COUNT, MEAN = tl.constexpr(statistics.COUNT), tl.constexpr(statistics.MEAN)
STD, RSTD = tl.constexpr(statistics.STD), tl.constexpr(statistics.RSTD)
COLUMNS = tl.constexpr(statistics.COLUMNS)

ZOOM, CENTRE, REST, SLOPE, GAIN, DIVISOR, _TERMS = map(tl.constexpr, range(7))
_RUN = tl.constexpr(16)  # statistics whose like terms are neighbours, to be loaded as vectors
_WARPS = 4
_BLOCK = tl.constexpr(32 * _WARPS)


def new_terms(x: Tensor, count: int) -> Tensor:
    return x.new_empty((-(-count // _RUN.value), _TERMS.value, _RUN.value), dtype=torch.float32)


@triton.jit
def term(terms: tl.tensor, statistic: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return terms + (statistic // _RUN * _TERMS + NAME) * _RUN + statistic % _RUN


@triton.jit
def write_terms(
    terms: tl.tensor,
    statistic: tl.tensor,
    inside: tl.tensor,
    divisor: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
) -> None:
    tiny = (rstd > 2.0**60) & (tl.abs(mean) < 1.0)
    huge = (rstd < 2.0**-60) | (tl.abs(mean) > 2.0**100)
    zoom = tl.where(huge, 2.0**-60, tl.where(tiny, 2.0**60, 1.0))
    centre = (mean * zoom).to(tl.float32)
    slope = rstd * zoom_for(zoom)
    slope = tl.where(slope > 2.0**127, 2.0**127, slope)  # only where every difference is 0
    values = zoom, centre, mean * zoom - centre, slope, rstd, divisor
    for name in tl.static_range(_TERMS):
        tl.store(term(terms, statistic, name), values[name].to(tl.float32), inside)


@kernel
def restate(first: tl.int64, table: tl.tensor, terms: tl.tensor, count: tl.int64) -> None:
    statistic = program(first) * _BLOCK + tl.arange(0, _BLOCK)
    row, inside = table + statistic * COLUMNS, statistic < count
    mean, rstd = tl.load(row + MEAN, inside), tl.load(row + RSTD, inside)
    write_terms(terms, statistic, inside, tl.load(row + COUNT, inside), mean, rstd)


def terms_of(table: Tensor, count: int) -> Tensor:
    terms, rows = new_terms(table, count), dense(table, torch.float64, count * statistics.COLUMNS)
    launch(restate, table.device, -(-count // _BLOCK.value), _WARPS, rows, terms, count)
    return terms


@triton.jit
def read_term(tile: Tile, terms: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return tl.load(term(terms, tile.statistic, NAME), tile.has_line, 0.0)


@triton.jit
def standardized_by(view: View, tile: Tile, x: tl.tensor, terms: tl.tensor) -> tl.tensor:
    """x̂. Padding holds anything."""
    z = x * by_line(view, read_term(tile, terms, ZOOM))
    z -= by_line(view, read_term(tile, terms, CENTRE))
    z -= by_line(view, read_term(tile, terms, REST))
    return z * by_line(view, read_term(tile, terms, SLOPE))
