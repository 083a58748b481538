"""Elementary functions of vectors. The C library would take one lane at a time."""

import functools
import math
from collections.abc import Sequence

import numpy
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import types
from numba.core.typing import Signature

from . import host
from .codegen import I32, I64, call_llvm, constant, fenced, hoisted, suffix, vector_of
from .primitives import primitive, same_type
from .vectors import BOOLEANS, DOUBLES, widest

_EXPONENT_BITS = 0x7FF << 52  # of a float64

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058e-4

# e^r for |r| ≤ ln 2 / 2, by precision. Float32's has the least maximum relative error, 1e-7.
_EXP_SERIES = {
    32: (1.0, 0.9999997, 0.4999915, 0.16667637, 0.041897975, 0.008290307),
    64: tuple(1 / math.factorial(k) for k in range(13)),
}


def _choice_type(condition: types.Type, chosen: types.Type, other: types.Type) -> Signature:
    kind = widest(chosen, other) or DOUBLES
    return kind(BOOLEANS, kind, kind)


@primitive(_choice_type)
def choose(builder: IRBuilder, condition: Value, chosen: Value, other: Value) -> Value:
    """`chosen if condition else other`, lane by lane. Two scalars give a float64 vector."""
    return builder.select(condition, chosen, other)


def _larger(builder: IRBuilder, value: Value, floor: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", floor, value), floor, value)


@primitive(lambda vector, floor: vector(vector, vector))
def at_least(builder: IRBuilder, vector: Value, floor: Value) -> Value:
    """The larger of the two. NaN in `vector` stays, and NaN in `floor` is ignored."""
    # Without the fence, LLVM turns a store of the result into a masked store.
    return fenced(builder, _larger(builder, vector, floor))


@primitive(lambda vector, ceiling: vector(vector, vector))
def at_most(builder: IRBuilder, vector: Value, ceiling: Value) -> Value:
    """The smaller of the two. NaN in `vector` stays."""
    return builder.select(builder.fcmp_ordered("<", ceiling, vector), ceiling, vector)


@primitive(same_type)
def sqrt(builder: IRBuilder, x: Value) -> Value:
    """This one takes a scalar too."""
    return call_llvm(builder, f"llvm.sqrt.{suffix(x.type)}", x.type, x)


@primitive(same_type)
def magnitude(builder: IRBuilder, x: Value) -> Value:
    return call_llvm(builder, f"llvm.fabs.{suffix(x.type)}", x.type, x)


@primitive(same_type)
def power_of_two_below(builder: IRBuilder, x: Value) -> Value:
    """The largest power of two that is no more than a positive, normal float64."""
    bits = builder.bitcast(x, vector_of(I64))
    return builder.bitcast(builder.and_(bits, constant(bits.type, _EXPONENT_BITS)), x.type)


@primitive(same_type)
def inverse_power(builder: IRBuilder, x: Value) -> Value:
    """1 / x for a float64 power of two, without a division."""
    bits = builder.bitcast(x, vector_of(I64))
    return builder.bitcast(builder.sub(constant(bits.type, 0x7FE << 52), bits), x.type)


def _multiply_add(builder: IRBuilder, x: Value, factor: Value, addend: Value) -> Value:
    return call_llvm(builder, f"llvm.fmuladd.{suffix(x.type)}", x.type, x, factor, addend)


def _polynomial(builder: IRBuilder, x: Value, coefficients: Sequence[float]) -> Value:
    value, *terms = (hoisted(builder, x.type, number) for number in reversed(coefficients))
    for term in terms:
        value = _multiply_add(builder, value, x, term)
    return value


def _precision(x: Value) -> int:
    return 32 if isinstance(x.type.element, ir.FloatType) else 64


@primitive(same_type)
def log(builder: IRBuilder, x: Value) -> Value:
    """ln x of a positive, normal float64, or of NaN.

    With x = 2^n · m and m near 1, it is n · ln 2 + 2 · atanh((m − 1) / (m + 1)).
    """
    number, integers = functools.partial(constant, x.type), vector_of(I64)
    bits = builder.bitcast(builder.fmul(x, number(math.sqrt(2))), integers)
    power = builder.bitcast(builder.and_(bits, constant(integers, _EXPONENT_BITS)), x.type)
    biased = builder.trunc(builder.lshr(bits, constant(integers, 52)), vector_of(I32))
    n = builder.fsub(builder.sitofp(biased, x.type), number(1023.0))
    ratio = builder.fdiv(builder.fsub(x, power), builder.fadd(x, power))
    square, series = builder.fmul(ratio, ratio), number(2 / 19)
    for odd in range(17, 0, -2):
        series = _multiply_add(builder, series, square, number(2 / odd))
    return _multiply_add(builder, n, number(math.log(2)), builder.fmul(series, ratio))


def _reduced(builder: IRBuilder, x: Value) -> tuple[Value, Value]:
    """r and 2^n, where x = n · ln 2 + r. So e^x = 2^n · e^r."""
    bits, number = _precision(x), functools.partial(hoisted, builder, x.type)
    mantissa, bias = (23, 127) if bits == 32 else (52, 1023)
    r = _larger(builder, x, number(-bias * math.log(2)))
    # Adding this leaves round(x / ln 2) + bias, the exponent field of 2^n, in the low bits.
    rounder = number(1.5 * 2**mantissa + bias)
    biased = _multiply_add(builder, r, number(1 / math.log(2)), rounder)
    n = builder.fsub(biased, rounder)
    one_part_is_enough = bits == 32 and host.has("fma")  # which does not round the product
    for part in (math.log(2),) if one_part_is_enough else (_LN2_HIGH, _LN2_LOW):
        r = _multiply_add(builder, n, number(-part), r)
    integers = vector_of(ir.IntType(bits))
    power = builder.shl(builder.bitcast(biased, integers), constant(integers, mantissa))
    return r, builder.bitcast(power, x.type)


@primitive(same_type)
def exp(builder: IRBuilder, x: Value) -> Value:
    """e^x for x ≤ 0, to a few ulps. Subnormal results are 0."""
    r, power = _reduced(builder, x)
    return builder.fmul(_polynomial(builder, r, _EXP_SERIES[_precision(x)]), power)


@primitive(same_type)
def expm1(builder: IRBuilder, x: Value) -> Value:
    """e^x − 1 for x ≤ 0, to a few ulps also near 0."""
    r, power = _reduced(builder, x)
    excess = builder.fmul(_polynomial(builder, r, _EXP_SERIES[_precision(x)][1:]), r)
    return _multiply_add(builder, excess, power, builder.fsub(power, hoisted(builder, x.type, 1.0)))


@primitive(same_type)
def normal_tail(builder: IRBuilder, x: Value) -> Value:
    """P(Z > x) · e^(x²/2) of a standard normal Z, for x ≥ 0. It is t · p(t), for t = 4 / (4 + x).

    The polynomial p interpolates at Chebyshev's points, as far as e^(−x²/2) is not 0.
    """

    def exact(t: float) -> float:
        z = 4 / t - 4
        return math.erfc(z / math.sqrt(2)) * math.exp(z * z / 2) / (2 * t)

    degree, end = (7, 14.0) if _precision(x) == 32 else (20, 37.0)
    domain = 4 / (4 + end), 1.0
    fit = numpy.polynomial.Chebyshev.interpolate(numpy.vectorize(exact), degree, domain)
    about_half = fit.convert(kind=numpy.polynomial.Polynomial, domain=(-0.5, 1.5))
    four, half = (hoisted(builder, x.type, number) for number in (4.0, 0.5))
    t = builder.fdiv(four, builder.fadd(x, four))
    coefficients = about_half.coef.real.tolist()
    return builder.fmul(_polynomial(builder, builder.fsub(t, half), coefficients), t)
