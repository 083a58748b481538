"""Comparisons and elementary functions. Those that take scalars too let a formula serve both."""

import functools
import math
import operator
from typing import Any

import numpy
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from . import host
from .vectors import (
    I32,
    I64,
    LANES,
    OPERAND_PAIRS,
    VectorType,
    as_vector,
    call_llvm,
    constant,
    define,
    fenced,
    held,
    lanes_of,
    suffix,
    widest,
)


def _define_comparison(function: Any, symbol: str) -> None:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = widest(*signature.args)
        pairs = zip(args, signature.args, strict=True)
        return builder.fcmp_ordered(
            symbol, *(as_vector(context, builder, *pair, kind) for pair in pairs)
        )

    define(
        function, lambda *args: widest(*args) and VectorType(types.boolean), emit, *OPERAND_PAIRS
    )


_define_comparison(operator.lt, "<")
_define_comparison(operator.gt, ">")
_define_comparison(operator.eq, "==")
_define_comparison(operator.le, "<=")
_define_comparison(operator.ge, ">=")


def _define_logic(function: Any, instruction: str) -> None:
    def resolve(*args: Any) -> Any:
        return args[0] if all(arg == VectorType(types.boolean) for arg in args) else None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*args)

    define(function, resolve, emit, (VectorType, VectorType))


_define_logic(operator.and_, "and_")
_define_logic(operator.or_, "or_")


@intrinsic
def every(_: Any, condition: Any) -> Any:
    """Whether a condition holds in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flags = builder.bitcast(args[0], ir.IntType(LANES))
        return builder.icmp_signed("==", flags, flags.type(-1))

    return types.boolean(condition), emit


@intrinsic
def choose(_: Any, condition: Any, chosen: Any, other: Any) -> Any:
    """`chosen if condition else other`, lane by lane. Two scalars give float64."""
    kind = types.float64
    if isinstance(condition, VectorType):
        kind = widest(types.unliteral(chosen), types.unliteral(other)) or VectorType(kind)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(args[1:], signature.args[1:], strict=True)
        if isinstance(kind, VectorType):
            return builder.select(args[0], *(as_vector(context, builder, *p, kind) for p in pairs))
        return builder.select(args[0], *(context.cast(builder, *p, kind) for p in pairs))

    return kind(condition, chosen, other), emit


def _larger(builder: Any, value: Any, floor: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", floor, value), floor, value)


@intrinsic
def at_least(_: Any, vector: Any, floor: Any) -> Any:
    """The larger of the two. NaN in `vector` stays, and NaN in `floor` is ignored."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        limit = as_vector(context, builder, args[1], signature.args[1], vector)
        return fenced(builder, _larger(builder, args[0], limit))  # or a store of it is masked

    return vector(vector, floor), emit


@intrinsic
def at_most(_: Any, vector: Any, ceiling: Any) -> Any:
    """The smaller of the two. NaN in `vector` stays."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        limit = as_vector(context, builder, args[1], signature.args[1], vector)
        return builder.select(builder.fcmp_ordered("<", limit, args[0]), limit, args[0])

    return vector(vector, ceiling), emit


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    """The largest of a vector's lanes, none of which is NaN."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = f"llvm.vector.reduce.fmax.{suffix(args[0].type)}"
        return call_llvm(builder, name, args[0].type.element, args[0], fastmath=["nnan", "nsz"])

    return vector.element(vector), emit


def _from_llvm(name: str) -> Any:
    def typer(_: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return call_llvm(builder, f"llvm.{name}.{suffix(args[0].type)}", args[0].type, args[0])

        return value(value), emit

    return intrinsic(typer)


sqrt, magnitude = _from_llvm("sqrt"), _from_llvm("fabs")

_EXPONENT_BITS = 0x7FF << 52


@intrinsic
def power_of_two_below(_: Any, vector: Any) -> Any:
    """The largest power of two that is no more than a positive, normal float64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], lanes_of(I64))
        return builder.bitcast(
            builder.and_(bits, constant(bits.type, _EXPONENT_BITS)), args[0].type
        )

    return vector(vector), emit


@intrinsic
def inverse_power(_: Any, vector: Any) -> Any:
    """1 / x for a float64 power of two, without a division."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], lanes_of(I64))
        return builder.bitcast(builder.sub(constant(bits.type, 0x7FE << 52), bits), args[0].type)

    return vector(vector), emit


@intrinsic
def log(_: Any, vector: Any) -> Any:
    """ln x of a positive, normal float64, or of NaN. The C library would take a lane at a time.

    With x = 2^n · m and m near 1, it is n · ln 2 + 2 · atanh((m − 1) / (m + 1)).
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (x,), integers = args, lanes_of(I64)

        def number(value: float) -> Any:
            return constant(x.type, value)

        bits = builder.bitcast(builder.fmul(x, number(math.sqrt(2))), integers)
        power = builder.bitcast(builder.and_(bits, constant(integers, _EXPONENT_BITS)), x.type)
        biased = builder.trunc(builder.lshr(bits, constant(integers, 52)), lanes_of(I32))
        n = builder.fsub(builder.sitofp(biased, x.type), number(1023.0))
        ratio = builder.fdiv(builder.fsub(x, power), builder.fadd(x, power))
        square, series = builder.fmul(ratio, ratio), number(2 / 19)
        for odd in range(17, 0, -2):
            series = _multiply_add(builder, series, square, 2 / odd)
        return _multiply_add(builder, n, math.log(2), builder.fmul(series, ratio))

    return vector(vector), emit


def _multiply_add(builder: Any, vector: Any, *terms: Any) -> Any:
    kind = vector.type
    operands = (constant(kind, term) if isinstance(term, float) else term for term in terms)
    return call_llvm(builder, f"llvm.fmuladd.{suffix(kind)}", kind, vector, *operands)


# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058e-4

# e^r for |r| ≤ ln 2 / 2, by precision. Float32's has the least maximum relative error, 1e-7.
_EXP_SERIES = {
    32: (1.0, 0.9999997, 0.4999915, 0.16667637, 0.041897975, 0.008290307),
    64: tuple(1 / math.factorial(k) for k in range(13)),
}


def _polynomial(builder: Any, x: Any, coefficients: Any) -> Any:
    value, *others = (held(builder, x.type, term) for term in reversed(coefficients))
    for term in others:
        value = _multiply_add(builder, value, x, term)
    return value


def _exponential(vector: Any, less_one: bool) -> Any:
    """2^n · e^r, where x = n · ln 2 + r."""
    bits = vector.element.bitwidth
    mantissa, bias = (23, 127) if bits == 32 else (52, 1023)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind, multiply_add = args[0].type, functools.partial(_multiply_add, builder)
        number = functools.partial(held, builder, kind)
        r = x = _larger(builder, args[0], number(-bias * math.log(2)))
        # Adding this leaves round(x / ln 2) + bias, the exponent field of 2^n, in the low bits.
        rounder = number(1.5 * 2**mantissa + bias)
        biased = multiply_add(x, number(1 / math.log(2)), rounder)
        n = builder.fsub(biased, rounder)
        is_enough = bits == 32 and host.has("fma")  # its product is not rounded
        for part in (math.log(2),) if is_enough else (_LN2_HIGH, _LN2_LOW):
            r = multiply_add(n, number(-part), r)
        integers = lanes_of(ir.IntType(bits))
        scale = builder.shl(builder.bitcast(biased, integers), constant(integers, mantissa))
        scale = builder.bitcast(scale, kind)
        if not less_one:
            return builder.fmul(_polynomial(builder, r, _EXP_SERIES[bits]), scale)
        excess = builder.fmul(_polynomial(builder, r, _EXP_SERIES[bits][1:]), r)
        return multiply_add(excess, scale, builder.fsub(scale, number(1.0)))

    return vector(vector), emit


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """e^x for x ≤ 0, to a few ulps. Subnormal results are 0."""
    return _exponential(vector, False)


@intrinsic
def expm1(_: Any, vector: Any) -> Any:
    """e^x − 1 for x ≤ 0, to a few ulps also near 0."""
    return _exponential(vector, True)


@intrinsic
def normal_tail(_: Any, vector: Any) -> Any:
    """P(Z > x) · e^(x²/2) of a standard normal Z, for x ≥ 0. It is t · p(t), for t = 4 / (4 + x).

    The polynomial interpolates at Chebyshev's points, as far as e^(−x²/2) is not 0.
    """
    degree, end = (7, 14.0) if vector.element.bitwidth == 32 else (20, 37.0)

    def exact(t: float) -> float:
        x = 4 / t - 4
        return math.erfc(x / math.sqrt(2)) * math.exp(x * x / 2) / (2 * t)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        domain = 4 / (4 + end), 1.0
        fit = numpy.polynomial.Chebyshev.interpolate(numpy.vectorize(exact), degree, domain)
        about_half = fit.convert(kind=numpy.polynomial.Polynomial, domain=(-0.5, 1.5))
        four, half = (held(builder, args[0].type, number) for number in (4.0, 0.5))
        t = builder.fdiv(four, builder.fadd(args[0], four))
        return builder.fmul(
            _polynomial(builder, builder.fsub(t, half), about_half.coef.tolist()), t
        )

    return vector(vector), emit
