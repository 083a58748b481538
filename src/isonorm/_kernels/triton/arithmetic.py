"""Conversions and arithmetic that round as the kernels need, on a GPU and in the interpreter."""

import math

import triton
import triton.language as tl

from . import launch

INTERPRETED = tl.constexpr(launch.INTERPRETED)
INF, NEG_INF = tl.constexpr(math.inf), tl.constexpr(-math.inf)


@triton.jit
def to_float32(stored: tl.tensor) -> tl.tensor:
    if stored.dtype == tl.bfloat16:  # Triton's own conversion takes more instructions
        bits = stored.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        stored = bits.to(tl.float32, bitcast=True)
    return stored.to(tl.float32)


@triton.jit
def rounded_to(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETED and tl.bfloat16 == DTYPE:  # the interpreter would truncate, and not round
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + (bits >> 16 & 1) + 0x7FFF) >> 16, 0x7FC0)
        value = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return value.to(DTYPE)


@triton.jit
def tree_sum(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    if INTERPRETED and AXIS == 0:  # a GPU adds in a tree, but NumPy adds one row after another
        while values.shape[0] > 16:
            values = tl.sum(tl.reshape(values, [16, values.shape[0] // 16, values.shape[1]]), 0)
    return tl.sum(values, AXIS)


@triton.jit
def sum_pieces(pieces: tl.tuple) -> tl.tensor:
    sums = pieces[0]
    for index in tl.static_range(1, len(pieces)):
        sums += pieces[index]
    return sums


@triton.jit
def safe_div(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """The quotient, or 0 for a divisor of 0. In float32 a GPU may be two ulps off."""
    return tl.where(divisor == 0.0, 0.0, dividend / divisor)


@triton.jit
def safe_rsqrt(square: tl.tensor) -> tl.tensor:
    """1 / sqrt(x), or 0 for 0. In float32, a Newton step takes the estimate to within an ulp."""
    if square.dtype == tl.float64:
        return safe_div(1.0, tl.sqrt(square))
    else:
        is_tiny = square < 2.0**-100  # `tl.rsqrt` treats a subnormal number as 0
        scaled = tl.where(is_tiny, square * 2.0**64, square)
        estimate = tl.rsqrt(scaled)
        better = estimate + 0.5 * estimate * (1.0 - scaled * estimate * estimate)
        better = tl.where(is_tiny, better * 2.0**32, better)
        return tl.where((square == 0.0) | (square == INF), 0.0, better)


@triton.jit
def rescale_for(size: tl.tensor) -> tl.tensor:
    """The power of two that scales a float32 into [1, 2), clamped so that it is not subnormal."""
    exponent = tl.minimum(tl.maximum(size.to(tl.int32, bitcast=True) >> 23 & 255, 1), 253)
    return ((254 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def inverse_power(power: tl.tensor) -> tl.tensor:
    """1 / x for a power of two from `rescale_for`."""
    return ((254 << 23) - power.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def program_id(first: tl.tensor) -> tl.tensor:
    return first + tl.program_id(0).to(tl.int64)
