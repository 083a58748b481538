"""What the Triton kernels are told. Each takes its first program's number, its sizes and `Data`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Data(NamedTuple):
    """The pointers. Those that a launch lacks are None, and the code that uses them is left out."""

    x: Any = None
    mask: Any = None
    lengths: Any = None
    slices: Any = None  # of a packed batch, and the first of each sample: see `slices.py`
    firsts: Any = None
    weight: Any = None
    bias: Any = None
    running_mean: Any = None
    running_var: Any = None
    batches: Any = None
    residual: Any = None
    scale: Any = None
    shift: Any = None
    gate: Any = None
    statistics: Any = None
    projections: Any = None
    stream_grad: Any = None
    grad: Any = None
    out: Any = None
    table: Any = None
    weight_grad: Any = None
    bias_grad: Any = None
    stream: Any = None
    scale_grad: Any = None
    shift_grad: Any = None
    gate_grad: Any = None
    partials: Any = None  # float32 (tables, parts, lines): what each program has summed
    parameter_partials: Any = None  # a row norm's: (1 or 2, chunks, width)


class View(NamedTuple):
    """The input and its tiles. Integers are `disguised`, and capitals are `tl.constexpr`."""

    lines: Any  # line numbers have this integer's type, and offsets are 64-bit
    width: Any
    inner: Any
    positions: Any  # the columns that belong to one sample
    channels: Any
    blocks: Any  # of lines
    chunks: Any  # the programs that share the blocks of a part
    steps: Any  # the tiles in a part, which is one program's share of the width
    parts: Any  # those that `partials` has
    mask_period: Any  # see `MaskLayout`
    mask_heads: Any
    mask_tail: Any
    mask_width: Any
    box_height: Any  # the two innermost padded sizes, for lengths of several dimensions
    box_width: Any
    sets: Any  # of a row norm's parameters: see `Geometry`
    period: Any
    samples: Any  # of a packed batch, whose outer index counts slices
    floor: Any  # eps in the unit of x, in which float32 can hold even 1e-80
    AXIS: Any  # along which a tile's lines run
    LINES: Any
    BLOCK: Any  # the columns in a tile
    FULL: Any  # the pieces have exactly the width, and a line is all valid or all padding
    ALIGN: Any  # the contiguous axis is a whole number of vectors of this size
    SIZE: Any  # the neighbouring lines that share a statistic
    GROUPED: Any  # a block is exactly those lines, and reductions span them
    PER_CHANNEL: Any  # parameters belong to lines, and not to columns
    OF_BATCH: Any  # a line is a channel of the whole batch
    POOLED: Any  # and its samples lie apart, with the other channels between them
    FINE: Any  # padding varies along the contiguous axis
    MASK_BY_LINE: Any  # in a pooled input, it varies by channel
    BOX: Any  # the lengths that a sample has
    TRACKS: Any  # the table has NARROW_STD
    RULE: Any
    LOG: Any
    GAPS: Any
    PER_SAMPLE: Any  # there are several sets of parameters
    PACKED: Any
    STEPPED: Any  # there is a fused step after the norm
    ACTIVATION: Any
    NEGATIVE_SLOPE: Any
    PIECES: Any  # (0, 1, ...): the tiles that a program holds at once


def disguised(size: int) -> int:
    """Inside a tuple, Triton always specializes on 1 and on multiples of 16. This is neither."""
    return 2 * size + 3


@triton.jit
def size(disguise: tl.tensor) -> tl.tensor:
    return (disguise >> 1) - 1
