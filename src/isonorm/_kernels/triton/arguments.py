"""What the Triton kernels are told. Each takes its first program's number, its sizes and `Data`."""

from typing import NamedTuple

import triton
import triton.language as tl


class Data(NamedTuple):
    """The pointers. Those that a launch lacks are None, and the code that uses them is left out."""

    x: tl.tensor = None
    mask: tl.tensor = None
    lengths: tl.tensor = None
    slices: tl.tensor = None  # of a packed batch, and the first of each sample: see `slices.py`
    firsts: tl.tensor = None
    weight: tl.tensor = None
    bias: tl.tensor = None
    running_mean: tl.tensor = None
    running_var: tl.tensor = None
    batches: tl.tensor = None
    residual: tl.tensor = None
    scale: tl.tensor = None
    shift: tl.tensor = None
    gate: tl.tensor = None
    statistics: tl.tensor = None
    projections: tl.tensor = None
    stream_grad: tl.tensor = None
    grad: tl.tensor = None
    out: tl.tensor = None
    table: tl.tensor = None
    weight_grad: tl.tensor = None
    bias_grad: tl.tensor = None
    stream: tl.tensor = None
    scale_grad: tl.tensor = None
    shift_grad: tl.tensor = None
    gate_grad: tl.tensor = None
    partials: tl.tensor = None  # float32 (tables, parts, lines): what each program has summed
    parameter_partials: tl.tensor = None  # a row norm's: (1 or 2, chunks, width)


class View(NamedTuple):
    """The input and its tiles. Integers are `disguised`, and capitals are `tl.constexpr`."""

    lines: tl.tensor  # line numbers have this integer's type, and offsets are 64-bit
    width: tl.tensor
    inner: tl.tensor
    positions: tl.tensor  # the columns that belong to one sample
    channels: tl.tensor
    blocks: tl.tensor  # of lines
    chunks: tl.tensor  # the programs that share the blocks of a part
    steps: tl.tensor  # the tiles in a part, which is one program's share of the width
    parts: tl.tensor  # those that `partials` has
    mask_period: tl.tensor  # see `MaskLayout`
    mask_heads: tl.tensor
    mask_tail: tl.tensor
    mask_width: tl.tensor
    box_height: tl.tensor  # the two innermost padded sizes, for lengths of several dimensions
    box_width: tl.tensor
    sets: tl.tensor  # of a row norm's parameters: see `Geometry`
    period: tl.tensor
    samples: tl.tensor  # of a packed batch, whose outer index counts slices
    floor: tl.tensor  # eps in the unit of x, in which float32 can hold even 1e-80
    AXIS: tl.constexpr  # along which a tile's lines run
    LINES: tl.constexpr
    BLOCK: tl.constexpr  # the columns in a tile
    FULL: tl.constexpr  # the pieces have exactly the width, and a line is all valid or all padding
    ALIGN: tl.constexpr  # the contiguous axis is a whole number of vectors of this size
    SIZE: tl.constexpr  # the neighbouring lines that share a statistic
    GROUPED: tl.constexpr  # a block is exactly those lines, and reductions span them
    PER_CHANNEL: tl.constexpr  # parameters belong to lines, and not to columns
    OF_BATCH: tl.constexpr  # a line is a channel of the whole batch
    POOLED: tl.constexpr  # and its samples lie apart, with the other channels between them
    FINE: tl.constexpr  # padding varies along the contiguous axis
    MASK_BY_LINE: tl.constexpr  # in a pooled input, it varies by channel
    BOX: tl.constexpr  # the lengths that a sample has
    TRACKS: tl.constexpr  # the table has NARROW_STD
    RULE: tl.constexpr
    LOG: tl.constexpr
    GAPS: tl.constexpr
    PER_SAMPLE: tl.constexpr  # there are several sets of parameters
    PACKED: tl.constexpr
    STEPPED: tl.constexpr  # there is a fused step after the norm
    ACTIVATION: tl.constexpr
    NEGATIVE_SLOPE: tl.constexpr
    PIECES: tuple[tl.constexpr, ...]  # (0, 1, ...): the tiles that a program holds at once


def disguised(size: int) -> int:
    """Inside a tuple, Triton always specializes on 1 and on multiples of 16. This is neither."""
    return 2 * size + 3


@triton.jit
def size(disguise: tl.tensor) -> tl.tensor:
    return (disguise >> 1) - 1
