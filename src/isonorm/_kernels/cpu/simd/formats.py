"""How each dtype is stored, and its conversion to and from the precision it is computed in."""

from collections.abc import Callable

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import types

from . import host
from .codegen import (
    I1,
    I16,
    I32,
    LANES,
    branch,
    call_llvm,
    constant,
    opaque,
    shuffled,
    suffix,
    vector_of,
)

_HALF, _FLOAT = ir.HalfType(), ir.FloatType()
# Without the instruction LLVM calls a runtime library that is not linked, and crashes.
_CONVERTS_HALF = host.IS_ARM or host.has("f16c", "avx")

STORED = {
    "bool": ir.IntType(8),
    "int64": ir.IntType(64),
    "bfloat16": I16,
    "float16": I16,
    "float32": _FLOAT,
    "float64": ir.DoubleType(),
}
COMPUTED = {
    "bool": types.boolean,
    "int64": types.int64,
    "bfloat16": types.float32,
    "float16": types.float32,
    "float32": types.float32,
    "float64": types.float64,
}


def decode(builder: IRBuilder, dtype: str, stored: Value) -> Value:
    """From a stored scalar or vector to the one that is computed with."""
    if dtype == "bool":
        return builder.icmp_unsigned("!=", stored, constant(stored.type, 0))
    if dtype == "float16" and _CONVERTS_HALF:
        return builder.fpext(builder.bitcast(stored, _like(stored, _HALF)), _like(stored, _FLOAT))
    if dtype in ("float16", "bfloat16"):
        bits = _Bits(builder, builder.zext(stored, _like(stored, I32)))
        return (_from_half(bits) if dtype == "float16" else bits << 16).as_float()
    return stored


def encode(builder: IRBuilder, dtype: str, value: Value) -> Value:
    """The inverse of `decode`, rounding to nearest even."""
    if dtype == "float16" and _CONVERTS_HALF:
        return builder.bitcast(builder.fptrunc(value, _like(value, _HALF)), _like(value, I16))
    if dtype not in ("float16", "bfloat16"):
        return value

    def by_arithmetic() -> Value:
        bits = _Bits.of_float(builder, value)
        rounded = _to_half(bits) if dtype == "float16" else _to_bfloat(bits)
        return builder.trunc(rounded.value, _like(value, I16))

    if dtype == "bfloat16" and isinstance(value.type, ir.VectorType):
        if host.has("avx512bf16", "avx512dq"):
            return _to_bfloat_by_instruction(builder, value, by_arithmetic)
        if host.has("avx2") and not host.has("avx512f"):
            return _to_bfloat_in_halves(builder, value)
    return by_arithmetic()


def _to_bfloat_in_halves(builder: IRBuilder, vector: Value) -> Value:
    """Round the upper 16 bits by the lower ones, in one register where 32 bits would take two.

    NaN comes from arithmetic, so it is quiet, and stays NaN as long as the carry saturates.
    """
    words, kind = builder.bitcast(vector, vector_of(I16, 2 * LANES)), vector_of(I16)
    # AVX2 shuffles cheaply only within 128 bits, which exchanges the two middle quarters.
    order = [*range(4), *range(8, 12), *range(4, 8), *range(12, 16)]
    apart = [0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15]
    pair = [opaque(builder, shuffled(builder, (i + j for j in apart), words)) for i in (0, LANES)]
    lows = [lane + lane // 4 * 4 for lane in order]
    low, high = (shuffled(builder, (lane + step for lane in lows), *pair) for step in (0, 4))
    low = builder.or_(low, builder.and_(high, constant(kind, 1)))  # a tie goes to even
    carry = builder.sext(builder.icmp_unsigned(">", low, constant(kind, 0x8000)), kind)
    rounded = call_llvm(builder, f"llvm.ssub.sat.{suffix(kind)}", kind, high, carry)
    rounded = call_llvm(builder, f"llvm.umax.{suffix(kind)}", kind, rounded, high)
    return shuffled(builder, order, rounded)


class _BFloat(ir.Type):
    """LLVM's own type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


def _to_bfloat_by_instruction(
    builder: IRBuilder, vector: Value, otherwise: Callable[[], Value]
) -> Value:
    """One instruction in place of seven. It would flush subnormal numbers to zero."""

    def convert() -> Value:
        name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
        return builder.bitcast(
            call_llvm(builder, name, vector_of(_BFloat()), vector), vector_of(I16)
        )

    subnormal = call_llvm(builder, "llvm.x86.avx512.fpclass.ps.512", vector_of(I1), vector, I32(32))
    flags = builder.bitcast(subnormal, ir.IntType(LANES))
    return branch(builder, builder.icmp_unsigned("==", flags, flags.type(0)), convert, otherwise)


def _like(value: Value, element: ir.Type) -> ir.Type:
    """`element`, or a vector of it if `value` is a vector."""
    return vector_of(element) if isinstance(value.type, ir.VectorType) else element


class _Bits:
    """32-bit LLVM integers with Python's operators, so that bit tricks read as formulas."""

    def __init__(self, builder: IRBuilder, value: Value) -> None:
        self.builder, self.value = builder, value

    @classmethod
    def of_float(cls, builder: IRBuilder, value: Value) -> "_Bits":
        return cls(builder, builder.bitcast(value, _like(value, I32)))

    def as_float(self) -> Value:
        return self.builder.bitcast(self.value, _like(self.value, _FLOAT))

    def _operand(self, other: "_Bits | int") -> Value:
        return other.value if isinstance(other, _Bits) else constant(self.value.type, other)

    def _apply(self, instruction: Callable[..., Value], other: "_Bits | int") -> "_Bits":
        return _Bits(self.builder, instruction(self.value, self._operand(other)))

    def __add__(self, other: "_Bits | int") -> "_Bits":
        return self._apply(self.builder.add, other)

    def __and__(self, other: "_Bits | int") -> "_Bits":
        return self._apply(self.builder.and_, other)

    def __or__(self, other: "_Bits | int") -> "_Bits":
        return self._apply(self.builder.or_, other)

    def __lshift__(self, other: int) -> "_Bits":
        return self._apply(self.builder.shl, other)

    def __rshift__(self, other: int) -> "_Bits":
        return self._apply(self.builder.lshr, other)

    def __lt__(self, other: int) -> Value:
        return self.builder.icmp_signed("<", self.value, self._operand(other))

    def plus_float(self, number: float) -> "_Bits":
        value = self.as_float()
        return self.of_float(self.builder, self.builder.fadd(value, constant(value.type, number)))

    def where(self, condition: Value, other: "_Bits | int") -> "_Bits":
        return self._apply(lambda *pair: self.builder.select(condition, *pair), other)


def _round_off(bits: _Bits, dropped: int) -> _Bits:
    return (bits + ((bits >> dropped) & 1) + ((1 << dropped - 1) - 1)) >> dropped


def _to_bfloat(bits: _Bits) -> _Bits:
    # Rounding a NaN with a full payload would carry into the sign, and give a zero.
    is_number = bits.builder.fcmp_ordered("ord", bits.as_float(), bits.as_float())
    return _round_off(bits, 16).where(is_number, 0x7FC0)


_REBIAS = (127 - 15) << 23  # from float16's exponent to float32's
_SMALLEST_NORMAL_HALF = (127 - 14) << 23
_HALF_OVERFLOW = (127 + 16) << 23
_INFINITY = 0xFF << 23
_ONE_HALF = 126 << 23  # in [0.5, 1) float32 has the spacing of float16's subnormals


def _from_half(bits: _Bits) -> _Bits:
    size = bits & 0x7FFF
    subnormal = (size | _ONE_HALF).plus_float(-0.5)
    normal = ((size << 13) + _REBIAS).where(size < 0x7C00, (size << 13) | _INFINITY)
    return subnormal.where(size < 0x0400, normal) | ((bits & 0x8000) << 16)


def _to_half(bits: _Bits) -> _Bits:
    size = bits & 0x7FFFFFFF
    subnormal = size.plus_float(0.5) + -_ONE_HALF
    normal = _round_off(size + -_REBIAS, 13).where(size < _HALF_OVERFLOW, 0x7C00)
    half = subnormal.where(size < _SMALLEST_NORMAL_HALF, normal)
    return half.where(size < _INFINITY + 1, 0x7E00) | ((bits >> 16) & 0x8000)
