"""The arguments of the Triton kernels: the number of the first program, scalars, and pointers.

The scalars are a NamedTuple. Its fields in capitals are compile-time constants, and its other
integers must go through `decode`. See `encoded`.
"""

import ctypes
from typing import NamedTuple

import triton
import triton.language as tl


class Pointers(NamedTuple):
    """Mostly the fields of `Operands` and `Results`. Code for one that is None is compiled out."""

    x: tl.tensor = None
    mask: tl.tensor = None
    lengths: tl.tensor = None
    slices: tl.tensor = None  # of a packed batch: see `slices.py`
    first_slices: tl.tensor = None  # of each sample
    weight: tl.tensor = None
    bias: tl.tensor = None
    running_mean: tl.tensor = None
    running_var: tl.tensor = None
    batches: tl.tensor = None
    residual: tl.tensor = None
    scale: tl.tensor = None
    shift: tl.tensor = None
    gate: tl.tensor = None
    statistics: tl.tensor = None  # a table to read
    projections: tl.tensor = None
    stream_grad: tl.tensor = None
    grad: tl.tensor = None
    out: tl.tensor = None
    table: tl.tensor = None  # a table to write
    weight_grad: tl.tensor = None
    bias_grad: tl.tensor = None
    stream: tl.tensor = None
    scale_grad: tl.tensor = None
    shift_grad: tl.tensor = None
    gate_grad: tl.tensor = None
    partials: tl.tensor = None  # float32 (kinds of sum, parts, lines): each program's sums
    parameter_partials: tl.tensor = None  # a row norm's dweight and dbias: (1 or 2, chunks, width)


class Config(NamedTuple):
    """The scalars of the kernels that go over the input: its sizes, its tiles, and the spec."""

    lines: tl.tensor  # line numbers have this integer's dtype, and offsets are 64-bit
    width: tl.tensor
    inner: tl.tensor
    positions: tl.tensor  # the columns of one sample. A batch norm's line spans several samples
    channels: tl.tensor
    blocks: tl.tensor
    chunks: tl.tensor  # the programs for each part: `blocks`, or fewer if each loops over blocks
    part_tiles: tl.tensor  # the tiles in a part
    parts: tl.tensor  # in a block
    mask_period: tl.tensor  # see `MaskLayout`
    mask_heads: tl.tensor
    mask_tail: tl.tensor
    mask_width: tl.tensor
    padded_height: tl.tensor  # the two innermost padded sizes, for lengths in several dimensions
    padded_width: tl.tensor
    sets: tl.tensor  # of a row norm's parameters: see `Geometry`
    period: tl.tensor
    samples: tl.tensor  # of a packed batch, whose outer index counts slices
    floor: tl.tensor  # eps in the unit of x, mostly √eps, so that float32 can hold even 1e-80
    AXIS: tl.constexpr  # of a tile, along which its lines run: 1 if they are contiguous, or else 0
    LINES: tl.constexpr  # in a tile
    COLUMNS: tl.constexpr  # in a tile
    FULL: tl.constexpr  # tiles end where lines do, and a line is all valid or all padding
    ALIGN: tl.constexpr  # a divisor of the contiguous size: so many elements make one load
    GROUP_SIZE: tl.constexpr  # the neighbouring lines that share a statistic
    GROUPED: tl.constexpr  # a block is exactly one such group, and sums span its lines
    PER_CHANNEL: tl.constexpr  # there is a weight for each line, and not for each column
    BATCH_NORM: tl.constexpr  # a line is a channel of the whole batch
    POOLED: tl.constexpr  # such a line is not contiguous: other channels lie between its samples
    FINE_PADDING: tl.constexpr  # the padding varies along the contiguous axis
    MASK_BY_LINE: tl.constexpr  # the mask of a `POOLED` input varies by channel
    LENGTH_DIMS: tl.constexpr  # the lengths that each sample has
    TRACKS: tl.constexpr  # the table has the row NARROW_STD, for the running statistics
    RULE: tl.constexpr
    LOG: tl.constexpr
    GAPS: tl.constexpr
    PER_SAMPLE: tl.constexpr  # there are several sets of parameters
    PACKED: tl.constexpr
    HAS_STEPS: tl.constexpr  # a scale, shift, gate or activation follows the norm
    ACTIVATION: tl.constexpr
    NEGATIVE_SLOPE: tl.constexpr
    PIECES: tuple[tl.constexpr, ...]  # (0, 1, ...), for each tile that a program holds at once


def encoded(value: object, name: str = "") -> object:
    """The scalars of a launch, as a kernel gets them.

    Inside a tuple, Triton compiles another kernel if an integer is 1 or a multiple of 16, and
    `do_not_specialize` does not stop it. So a size n is passed as 2n + 3, which is neither.
    """
    if isinstance(value, tuple):
        if hasattr(value, "_fields") and hasattr(value, "_make"):
            return value._make(map(encoded, value, value._fields))
        return tuple(encoded(item, name) for item in value)
    if name.isupper():
        return tl.constexpr(value)
    return 2 * value + 3 if isinstance(value, int) else value


@triton.jit
def decode(size: tl.tensor) -> tl.tensor:
    return (size >> 1) - 1


def split_float(value: float) -> tuple[float, float]:
    """Triton passes a float as float32. So one that needs more bits goes with its remainder."""
    rounded = ctypes.c_float(value).value
    return rounded, value - rounded


@triton.jit
def joined_float(rounded: tl.tensor, remainder: tl.tensor) -> tl.tensor:
    value = tl.full([1], rounded, tl.float32).to(tl.float64)
    return value + tl.full([1], remainder, tl.float32).to(tl.float64)
