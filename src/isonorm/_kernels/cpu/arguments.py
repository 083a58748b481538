"""What every CPU kernel is told. It reads these as the attributes of its argument `a`."""

from typing import NamedTuple

from isonorm._core.spec import ACTIVATIONS

# Each pointer, and what it points to. It is null if the call has no such tensor.
POINTERS = {
    # The operands and results. Words such as "data" and "output" name a dtype of the `Variant`.
    "x": "data",  # with a residual, the stream: see `pointwise`
    "addend": "output",
    "residual": "data",
    "scale": "scale",
    "shift": "shift",
    "gate": "gate",
    "mask": "bool",
    "lengths": "int64",  # see `padding`
    "offsets": "int64",
    "boxes": "int64",
    "weight": "parameter",
    "bias": "parameter",
    "running_mean": "running",
    "running_var": "running",
    "batches": "int64",
    "stream_grad": "data",
    "grad": "output",
    "statistics": "float64",
    "projections": "float64",
    "out": "output",
    "stream": "data",
    "scale_grad": "scale",
    "shift_grad": "shift",
    "gate_grad": "gate",
    "stash": "real",  # an alias of a result, which holds a gradient between backward's passes
    "table": "float64",
    "weight_grad": "parameter",
    "bias_grad": "parameter",
    # Scratch memory, which starts as zeros. "real" is the precision that the data is computed in.
    "partials": "float64",  # what each part of a task has summed: see `tasks`
    "line_sums": "float64",  # a strided worker's, where several lines make a statistic
    "terms": "real",  # a strided worker's coefficients
    "totals": "float64",  # see `parameter_grads`
    "recent": "real",
    "powers": "real",  # where a softmax's exponentials wait for their sum
}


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

    def flags(self) -> dict[str, bool]:
        """What a kernel can ask, as in `if a.gated`."""
        flags = {name: value for name, value in self._asdict().items() if type(value) is bool}
        steps = {"scaled": bool(self.scale), "shifted": bool(self.shift), "gated": bool(self.gate)}
        flags |= steps | {"stepped": any(steps.values()) or bool(self.activation)}
        flags |= {name: name == self.activation for name in ACTIVATIONS}
        return flags | {"float64": self.data == "float64", "narrow": self.data.endswith("16")}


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
    ahead: int = 0  # how far the data is that a task had best fetch while it writes
    fold: int = 1  # see `norm_strided`
    powers_size: int = 0  # a worker's share of `powers`
    total_slots: int = 0
    # Of one launch:
    workers: int = 1
    stages: int = 0
    resumes: bool = False  # an earlier round has summed
