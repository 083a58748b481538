"""Conversions and arithmetic that round as the kernels need, on a GPU and in the interpreter."""

import triton
import triton.language as tl

from . import launch

INTERPRETED = tl.constexpr(launch.INTERPRETED)


@triton.jit
def widened(stored: tl.tensor) -> tl.tensor:
    if INTERPRETED and stored.dtype == tl.bfloat16:  # the interpreter garbles subnormals
        stored = (stored.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(
            tl.float32, bitcast=True
        )
    return stored.to(tl.float32)


@triton.jit
def narrowed(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETED and tl.bfloat16 == DTYPE:  # the interpreter truncates
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + (bits >> 16 & 1) + 0x7FFF) >> 16, 0x7FC0)
        value = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return value.to(DTYPE)


@triton.jit
def summed(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    if INTERPRETED and AXIS == 0:  # a GPU adds in a tree, but NumPy adds one row after another
        while values.shape[0] > 16:
            values = tl.sum(tl.reshape(values, [16, values.shape[0] // 16, values.shape[1]]), 0)
    return tl.sum(values, AXIS)


@triton.jit
def ratio(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """The quotient, or 0 for a divisor of 0. In float32, `/` is off by up to two ulps."""
    quotient = dividend / divisor if divisor.dtype == tl.float64 else tl.div_rn(dividend, divisor)
    return tl.where(divisor == 0.0, 0.0, quotient)


@triton.jit
def root(value: tl.tensor) -> tl.tensor:
    """In float32, `tl.sqrt` is approximate."""
    return tl.sqrt(value) if value.dtype == tl.float64 else tl.sqrt_rn(value)


@triton.jit
def zoom_for(size: tl.tensor) -> tl.tensor:
    """The power of two that takes a float32 into [1, 2), or as near as a normal number can."""
    exponent = tl.minimum(tl.maximum(size.to(tl.int32, bitcast=True) >> 23 & 255, 1), 253)
    return ((254 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def program(first: tl.tensor) -> tl.tensor:
    return first + tl.program_id(0).to(tl.int64)
