"""The arguments of the softmax kernels."""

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
    log: bool
    x: Data  # the input in forward, the output in backward
    out: Data  # the output in forward, the input gradient in backward
    grad: Data = None
    powers: Real = None  # where exponentials wait for their sum. Without it they are taken twice
    room: int = 0  # a worker's share of `powers`, or 0 if that is the output itself
    partials: Doubles = None  # for split rows: (workers, rows, 2)
