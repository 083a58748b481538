"""The argument `a` of every CPU kernel, whose attributes are `Pointers`, `Numbers` and `Flags`.

Pointers are set for each call, numbers once for each plan, and flags when a kernel is compiled.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

from .simd.pointers import IntPointer, Pointer

# The bits of `a.stages`: find the partial sums, merge them into statistics, and write the output.
# They are finer than those of `spec.stages`, whose REDUCE is SUM | COMBINE.
SUM, COMBINE, WRITE = 1, 2, 4


class Pointers:
    """Each with the dtype that it points to. It is null if the call has no such tensor.

    A word such as "data" or "output" stands for that field of the `Variant`, and "computed" for the
    precision that the data is computed in.
    """

    # The operands and results, mostly by their names in `Operands` and `Results`.
    x: Annotated[Pointer, "data"]  # the input, or the residual if there is one
    addend: Annotated[Pointer, "output"]  # the input, if there is a residual
    scale: Annotated[Pointer, "scale"]
    shift: Annotated[Pointer, "shift"]
    gate: Annotated[Pointer, "gate"]
    mask: Annotated[IntPointer, "bool"]
    lengths: Annotated[IntPointer, "int64"]  # see `padding`
    offsets: Annotated[IntPointer, "int64"]
    boxes: Annotated[IntPointer, "int64"]  # lengths that must be made into a mask: see `padding`
    weight: Annotated[Pointer, "parameter"]
    bias: Annotated[Pointer, "parameter"]
    running_mean: Annotated[Pointer, "running"]
    running_var: Annotated[Pointer, "running"]
    batches: Annotated[IntPointer, "int64"]
    past: Annotated[Pointer, "float64"]  # a causal norm's moments of the frames before this call
    stream_grad: Annotated[Pointer, "data"]
    grad: Annotated[Pointer, "output"]
    statistics: Annotated[Pointer, "float64"]  # a table that is given
    projections: Annotated[Pointer, "float64"]
    out: Annotated[Pointer, "output"]
    stream: Annotated[Pointer, "data"]
    scale_grad: Annotated[Pointer, "scale"]
    shift_grad: Annotated[Pointer, "shift"]
    gate_grad: Annotated[Pointer, "gate"]
    stash: Annotated[Pointer, "computed"]  # an alias of another result: see `pointwise`
    table: Annotated[Pointer, "float64"]  # the statistics or projections that are found
    weight_grad: Annotated[Pointer, "parameter"]
    bias_grad: Annotated[Pointer, "parameter"]
    # Scratch memory, which is not initialized.
    partials: Annotated[Pointer, "float64"]  # what each part of a task has summed: see `tasks`
    lane_sums: Annotated[Pointer, "float64"]  # see `lane_tables`
    coeffs: Annotated[Pointer, "computed"]  # each strided worker's coefficients
    totals: Annotated[Pointer, "float64"]  # see `parameters`
    recent: Annotated[Pointer, "computed"]  # see `parameters`
    exps: Annotated[Pointer, "computed"]  # a softmax's exponentials, until their sum is known


POINTERS = {name: kind.__metadata__[0] for name, kind in Pointers.__annotations__.items()}


@dataclass(frozen=True)
class Flags:
    """What a kernel can ask of its `Variant`, as in `if a.gated`. The answer is compiled in."""

    per_channel: bool
    padded: bool
    packed: bool
    has_residual: bool
    stashes: bool
    activation: str
    scaled: bool
    shifted: bool
    gated: bool
    has_steps: bool  # any of a scale, a shift, a gate and an activation follows the norm
    is_float64: bool
    is_16_bit: bool


class Variant(NamedTuple):
    """What is compiled in. A kernel is compiled once for each variant that it is used with."""

    data: str = "float32"
    parameter: str = "float32"
    running: str = "float32"
    per_channel: bool = False  # a line has one weight and bias, not one for each of its elements
    padded: bool = False  # by a mask or lengths
    packed: bool = False  # by offsets
    output: str = ""  # a dtype, or empty for that of the data
    scale: str = ""  # these three are dtypes, or empty if there is no such operand
    shift: str = ""
    gate: str = ""
    activation: str = ""
    has_residual: bool = False
    stashes: bool = False  # see `pointwise`

    def flags(self) -> Flags:
        return Flags(
            self.per_channel,
            self.padded,
            self.packed,
            self.has_residual,
            self.stashes,
            self.activation,
            scaled=bool(self.scale),
            shifted=bool(self.shift),
            gated=bool(self.gate),
            has_steps=any((self.scale, self.shift, self.gate, self.activation)),
            is_float64=self.data == "float64",
            is_16_bit="16" in self.data,
        )


class Numbers(NamedTuple):
    # From the `Spec`:
    eps: float
    momentum: float
    cumulative: bool  # the momentum is 1 / (batches + 1)
    rule: int
    frozen: bool
    log: bool
    gaps: bool
    negative_slope: float
    # From the `Geometry`:
    outer: int
    width: int
    inner: int
    channels: int  # the size of the weight, with all its sets. A set of a row norm has `width`
    period: int
    group_size: int
    pooled: bool
    all_statistics: int  # how many there are, which is also the stride of a table's rows
    # From the `MaskLayout`:
    mask_period: int
    mask_heads: int
    mask_tail: int
    mask_width: int
    mask_inner: int
    # The spatial dimensions of the input, for `padding.fill`:
    box_rank: int = 0
    box_depth: int = 1
    box_height: int = 1
    box_width: int = 1
    # See `causal`:
    frames: int = 0
    frame_step: int = 1
    # How `schedule` has cut up the work, in the words of `tasks`:
    tasks: int = 1
    task_size: int = 1  # the statistics in a task. The last task may have fewer
    pitch: int = 0  # the row stride of a scratch array with an entry per statistic of a task
    lane_pitch: int = 0  # and of one with an entry per lane of a strip
    statistic_lines: int = 1  # how many lines share a statistic
    parts: int = 1  # of each task
    part_lines: int = 1  # how many of a statistic's lines a contiguous part has
    part_width: int = 0  # and how much of the width any part has
    parts_per_line: int = 1
    split: bool = False  # the workers share out the parts, and not the tasks
    adjacent_lines: bool = False  # a statistic's lines lie end to end, and have the same padding
    exceeds_cache: bool = False  # see `prefetch` and `store_result` in `simd.pointers`
    ahead: int = 0  # how many elements ahead a contiguous task prefetches while it writes
    fold: int = 1  # see `lane_tables`
    exps_size: int = 0  # a worker's share of `exps`
    total_slots: int = 0  # see `parameters`
    # Of one round:
    workers: int = 1
    stages: int = 0
    second_round: bool = False  # an earlier round of this kernel has found the sums


class Arguments(Numbers, Pointers, Flags):
    """The type of `a`. It is never instantiated: `launch` packs its fields into bytes."""
