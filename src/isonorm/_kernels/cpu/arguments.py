"""What every CPU kernel is told. It reads these as the attributes of its argument `a`."""

from dataclasses import asdict, dataclass
from typing import Annotated, NamedTuple

from .simd.pointers import Pointer


class Pointers:
    """Each with the dtype that it points to. It is null if the call has no such tensor."""

    # The operands and results. Words such as "data" and "output" name a dtype of the `Variant`.
    x: Annotated[Pointer, "data"]  # or the residual, and then the input is the `addend`
    addend: Annotated[Pointer, "output"]
    scale: Annotated[Pointer, "scale"]
    shift: Annotated[Pointer, "shift"]
    gate: Annotated[Pointer, "gate"]
    mask: Annotated[Pointer, "bool"]
    lengths: Annotated[Pointer, "int64"]  # see `padding`
    offsets: Annotated[Pointer, "int64"]
    boxes: Annotated[Pointer, "int64"]
    weight: Annotated[Pointer, "parameter"]
    bias: Annotated[Pointer, "parameter"]
    running_mean: Annotated[Pointer, "running"]
    running_var: Annotated[Pointer, "running"]
    batches: Annotated[Pointer, "int64"]
    past: Annotated[Pointer, "float64"]
    stream_grad: Annotated[Pointer, "data"]
    grad: Annotated[Pointer, "output"]
    statistics: Annotated[Pointer, "float64"]
    projections: Annotated[Pointer, "float64"]
    out: Annotated[Pointer, "output"]
    stream: Annotated[Pointer, "data"]
    scale_grad: Annotated[Pointer, "scale"]
    shift_grad: Annotated[Pointer, "shift"]
    gate_grad: Annotated[Pointer, "gate"]
    stash: Annotated[Pointer, "real"]  # a result, which holds a gradient between backward's passes
    table: Annotated[Pointer, "float64"]
    weight_grad: Annotated[Pointer, "parameter"]
    bias_grad: Annotated[Pointer, "parameter"]
    # Scratch memory, not initialized. "real" is the precision that the data is computed in.
    partials: Annotated[Pointer, "float64"]  # what each part of a task has summed: see `tasks`
    line_sums: Annotated[Pointer, "float64"]  # a strided worker's sums of each lane
    terms: Annotated[Pointer, "real"]  # a strided worker's coefficients
    totals: Annotated[Pointer, "float64"]  # see `parameter_grads`
    recent: Annotated[Pointer, "real"]
    powers: Annotated[Pointer, "real"]  # where a softmax's exponentials wait for their sum


POINTERS = {name: kind.__metadata__[0] for name, kind in Pointers.__annotations__.items()}


@dataclass(frozen=True)
class Flags:
    """What a kernel can ask of its `Variant`, as in `if a.gated`. The answer is compiled in."""

    per_channel: bool
    padded: bool
    packed: bool
    adds: bool
    stashes: bool
    activation: str
    scaled: bool
    shifted: bool
    gated: bool
    stepped: bool  # there is any fused step after the norm
    float64: bool
    narrow: bool  # the data has 16 bits


class Variant(NamedTuple):
    """What is compiled in. A kernel is compiled once for each variant that it is used with."""

    data: str = "float32"
    parameter: str = "float32"
    running: str = "float32"
    per_channel: bool = False  # parameters belong to lines, and not to their columns
    padded: bool = False
    packed: bool = False
    # The fused steps. An empty dtype is that of the data, or means that there is no such operand.
    output: str = ""
    scale: str = ""
    shift: str = ""
    gate: str = ""
    activation: str = ""
    adds: bool = False  # there is a residual
    stashes: bool = False

    def flags(self) -> dict[str, bool | str]:
        own = self.per_channel, self.padded, self.packed, self.adds, self.stashes, self.activation
        steps = bool(self.scale), bool(self.shift), bool(self.gate)
        stepped = any(steps) or bool(self.activation)
        return asdict(Flags(*own, *steps, stepped, self.data == "float64", "16" in self.data))


class Numbers(NamedTuple):
    # From the spec:
    eps: float
    momentum: float
    cumulative: bool
    rule: int
    frozen: bool
    log: bool
    gaps: bool
    negative_slope: float
    # From the geometry:
    outer: int
    width: int
    inner: int
    channels: int  # or the width, if parameters lie along that. Of all their sets together
    period: int
    group_size: int
    pooled: bool
    all_statistics: int
    # From the mask's layout. `box` is the padded sizes, outermost first.
    mask_period: int
    mask_heads: int
    mask_tail: int
    mask_width: int
    mask_inner: int
    box_rank: int = 0
    box_depth: int = 1
    box_height: int = 1
    box_width: int = 1
    # Of a causal norm:
    frames: int = 0
    frame_step: int = 1
    # How the work is cut: see `tasks`.
    tasks: int = 1
    batch: int = 1
    pitch: int = 0  # from one row to the next, of a table with an entry per statistic
    line_pitch: int = 0  # and of one with an entry per line
    lines: int = 1  # that share a statistic
    parts: int = 1
    part_lines: int = 1
    part_width: int = 0
    pieces: int = 1  # the parts along one line
    split: bool = False
    joined: bool = False  # the lines of a statistic are neighbours, and are padded alike
    exceeds_cache: bool = False  # see `prefetch` and `store_for_later`
    ahead: int = 0  # how far the data is that a task had best fetch while it writes
    fold: int = 1  # see `norm_strided`
    powers_size: int = 0  # a worker's share of `powers`
    total_slots: int = 0
    # Of one launch:
    workers: int = 1
    stages: int = 0
    resumes: bool = False  # an earlier round has summed


class Arguments(Numbers, Pointers, Flags):
    """The type of `a`. It is never instantiated: `launch` packs its fields into bytes."""
