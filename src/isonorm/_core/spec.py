"""What every call is reduced to: a spec, its operands and its results.

The reference and every backend take these, and nothing else.
"""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .statistics import CENTRED

CHANNEL, ROW, SOFTMAX = "channel", "row", "softmax"
# The input of these two families is statistics: a table to update running statistics from, or the
# tables of all ranks, stacked, to merge.
RUNNING, MERGE = "running", "merge"

# The stages of a call. Without REDUCE, what it would have found comes as an operand.
REDUCE = 1  # find the statistics, or in backward the projections
APPLY = 2  # write the output, or in backward the input's gradient
RECORD = 4  # return what REDUCE found
TRACK = 8  # update the running statistics, or without those, record all that an update needs


class Spec(NamedTuple):
    """What to compute."""

    family: str
    dims: tuple[int, ...] = ()  # that a row or a softmax spans, ascending and non-negative
    groups: int | None = None  # of a channel norm. None is a statistic per channel of the batch
    rule: int = CENTRED  # for the denominator: see `statistics.py`
    eps: float = 0  # not 0.0, which Dynamo would make symbolic and fail to share among Functions
    stages: int = REDUCE | APPLY
    frozen: bool = False  # the statistics are given, or the running ones, and do not depend on x
    momentum: float | None = None  # None is a cumulative average over `batches`
    log: bool = False  # of a softmax
    gaps: bool = False  # a softmax's REDUCE also finds Σ weight · (peak − x)
    backward: bool = False
    parameter_grads: torch.dtype | None = None  # their dtype, if backward returns them
    weight_offset: float = 0
    activation: str | None = None  # of the gate if there is one, and otherwise of the output
    negative_slope: float = 0
    returns_stream: bool = False
    step_grads: str = ""  # those of "scale shift gate" whose gradients backward's REDUCE returns
    causal: bool = False  # a row's statistics include the earlier rows along `FRAME_DIM`


class Operands(NamedTuple):
    """A call's tensors. `mask`, `lengths` or `offsets` give the valid data, or it is all of `x`.

    The *stream* is `x + residual`, in the residual's dtype. It is what a norm normalizes.
    Before `checked_inputs`, `mask` and `lengths` are the user's, and `mask` may be a `Packed`.
    """

    x: Tensor  # in backward, a norm's stream if it has one, and a softmax's output
    mask: Tensor | None = None  # bool, of the rank of `x`
    lengths: Any = None  # once checked, an int64 tensor (N · k,) for k padded dimensions
    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    batches: Tensor | None = None
    offsets: Any = None  # int64 (N + 1,), along `packed_dim`
    past: Tensor | None = None  # a causal norm's earlier count, mean and variance, as a table
    residual: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    gate: Tensor | None = None
    statistics: Any = None  # a table, as in `statistics.py`
    projections: Tensor | None = None  # likewise, for backward's APPLY
    stream_grad: Tensor | None = None
    grad: Tensor | None = None


class Results(NamedTuple):
    out: Tensor | None = None  # of APPLY
    table: Any = None  # of RECORD
    weight_grad: Tensor | None = None
    bias_grad: Tensor | None = None
    stream: Tensor | None = None  # in backward, `out` in the stream's dtype, if that is another
    scale_grad: Tensor | None = None
    shift_grad: Tensor | None = None
    gate_grad: Tensor | None = None


FRAME_DIM = 3  # a causal norm takes (N, G, C / G, T, *S)
OUTPUT_STEPS = "scale", "shift", "gate"
_Record = TypeVar("_Record", Spec, Operands)


def replaced(record: _Record, **changes: object) -> _Record:
    """`record._replace(**changes)`, which Dynamo cannot trace."""
    fields = zip(record._fields, record, strict=True)
    values: list[Any] = [changes.get(name, value) for name, value in fields]
    return type(record)(*values)


def packed_dim(spec: Spec) -> int:
    return spec.dims[0] if spec.family == SOFTMAX else 0


def batch_shape(operands: Operands) -> tuple[int, ...]:
    """The input's shape for `table_shape`. For a packed batch, the first size is N."""
    x, offsets = operands.x, operands.offsets
    return x.shape if offsets is None else (offsets.shape[0] - 1, *x.shape[1:])


def table_shape(
    spec: Spec, shape: tuple[int, ...], dtype: torch.dtype, backward: bool = False
) -> tuple[int, ...]:
    """The shape of the statistics of an input of `shape`, or of backward's projections."""
    rows = 3 if spec.family == SOFTMAX else 2 if backward else 4
    if rows == 4 and dtype == torch.float32 and spec.stages & TRACK:
        rows = 5
    if spec.family == MERGE:
        return rows, *shape[2:]
    if spec.family == CHANNEL:
        return (rows, shape[1]) if spec.groups is None else (rows, shape[0], spec.groups)
    return (rows, *(1 if d in spec.dims else size for d, size in enumerate(shape)))


def parameter_dims(spec: Spec) -> tuple[int, ...]:
    return (1,) if spec.family == CHANNEL else spec.dims


def parameter_shape(spec: Spec, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(shape[d] for d in parameter_dims(spec))


def shape_along(dims: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a tensor that varies along `dims`, and is broadcast along the others."""
    return tuple(size if d in dims else 1 for d, size in enumerate(shape))
