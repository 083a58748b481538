"""The arguments of the row kernels."""

from typing import NamedTuple

from ..simd import Data, Doubles, Flags, Integers, Real


class Arguments(NamedTuple):
    outer: int
    width: int
    inner: int
    batch: int
    mask_step: int
    mask: Flags
    mask_strides: Integers
    rule: int
    eps: float
    x: Data
    out: Data  # the output in forward, the input gradient in backward
    weight: Real
    bias: Real = None
    grad: Data = None
    weight_grad: Real = None
    bias_grad: Real = None
    totals: Doubles = None  # see `totals_of`
    recent: Real = None  # the same for a worker's last few rows
    sums: Doubles = None  # for split rows, the two halves of the tables
    terms: Real = None
