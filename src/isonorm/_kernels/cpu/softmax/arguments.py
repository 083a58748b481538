"""The arguments of the softmax kernels."""

from typing import NamedTuple

from ..simd import Data, Flags, Integers, Real


class Arguments(NamedTuple):
    width: int
    inner: int
    mask_step: int
    mask: Flags
    mask_strides: Integers
    log: bool
    x: Data  # the input in forward, the output in backward
    out: Data  # the output in forward, the input gradient in backward
    grad: Data = None
    powers: Real = None  # (workers, width): a row's exponentials, before they are rounded
