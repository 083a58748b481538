"""Loads and stores of a span, which touch nothing past its end on any instruction set."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from . import host
from .vectors import I1, I8, I32, I64, LANES, branch, call_llvm, constant, lanes_of, splat, suffix


def _has_lane_masks(context: Any) -> bool:
    """With AVX-512 any move can be masked, at no cost, and a tail needs no branch."""
    return host.has(context, "avx512bw", "avx512vl")


def _inside(builder: Any, span: Any) -> Any:
    """The lanes before a span's end, as a mask register."""
    tail = builder.sub(builder.shl(I64(1), span.tail), I64(1))
    bits = builder.trunc(builder.select(span.full, I64(-1), tail), ir.IntType(LANES))
    return builder.bitcast(bits, lanes_of(I1))


def _first_lanes(builder: Any, count: Any, lanes: int = LANES) -> Any:
    positions = ir.Constant(lanes_of(I32, lanes), list(range(lanes)))
    return builder.icmp_signed("<", positions, splat(builder, builder.trunc(count, I32), lanes))


def _words(builder: Any, vector: Any, count: Any) -> tuple[Any, Any, list[Any]]:
    """Split `count` elements of type `vector` into words, and the elements that may be left over.

    x86 has no masked move narrower than 32 bits before AVX-512, and LLVM would emit a branch per
    lane. Returns the type of the words, their mask, and the last few indices, which may repeat.
    """
    narrow = isinstance(vector.element, ir.IntType)
    per_word = 32 // vector.element.width if narrow else 1
    words = lanes_of(I32, LANES // per_word) if narrow else vector
    whole = _first_lanes(builder, builder.udiv(count, I64(per_word)), words.count)
    last = [builder.sub(count, I64(back)) for back in range(1, per_word)]
    return words, whole, [call_llvm(builder, "llvm.smax.i64", I64, i, I64(0)) for i in last]


def _load_lanes(builder: Any, kind: Any, address: Any, lanes: Any) -> Any:
    name = f"llvm.masked.load.{suffix(kind)}.p0"
    return call_llvm(builder, name, kind, address, I32(1), lanes, ir.Constant(kind, None))


def _store_lanes(builder: Any, value: Any, address: Any, lanes: Any) -> None:
    name = f"llvm.masked.store.{suffix(value.type)}.p0"
    call_llvm(builder, name, ir.VoidType(), value, address, I32(1), lanes)


def _fenced(builder: Any, loaded: Any) -> Any:
    """Keep a masked load an instruction of its own.

    LLVM 22 folds one into the arithmetic that uses it, and may take it out again without its mask.
    """
    kind = loaded.type
    if isinstance(kind.element, ir.IntType):  # the fence takes only floats
        kind = lanes_of(ir.FloatType(), LANES * kind.element.width // 32)
    name = f"llvm.arithmetic.fence.{suffix(kind)}"
    return builder.bitcast(
        call_llvm(builder, name, kind, builder.bitcast(loaded, kind)), loaded.type
    )


def read(context: Any, builder: Any, base: Any, span: Any) -> Any:
    """Load a span's stored elements. Nothing past its end is touched, and those lanes are 0."""
    vector = lanes_of(base.type.pointee)
    address = builder.gep(base, [span.index])

    def full() -> Any:
        return builder.load(builder.bitcast(address, vector.as_pointer()), align=1)

    def tail() -> Any:
        words, whole, rest = _words(builder, vector, span.tail)
        value = builder.bitcast(_load_lanes(builder, words, address, whole), vector)
        positions = ir.Constant(vector, list(range(LANES)))
        for index in rest:
            lane = splat(builder, builder.trunc(index, vector.element))
            element = splat(builder, builder.load(builder.gep(address, [index]), align=1))
            value = builder.select(builder.icmp_signed("==", positions, lane), element, value)
        return value

    def masked_move() -> Any:
        return _fenced(builder, _load_lanes(builder, vector, address, _inside(builder, span)))

    if _has_lane_masks(context):
        return branch(builder, span.whole, full, masked_move)
    return branch(builder, span.full, full, tail)


def write(context: Any, builder: Any, base: Any, span: Any, value: Any) -> None:
    """Store a span's elements, valid or not. Nothing past its end is touched."""
    address = builder.gep(base, [span.index])

    def full() -> None:
        builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)

    def tail() -> None:
        words, whole, rest = _words(builder, value.type, span.tail)
        _store_lanes(builder, builder.bitcast(value, words), address, whole)
        for index in rest:
            builder.store(
                builder.extract_element(value, index), builder.gep(address, [index]), align=1
            )

    def masked_move() -> None:
        _store_lanes(builder, value, address, _inside(builder, span))

    if _has_lane_masks(context):
        branch(builder, span.whole, full, masked_move)
    else:
        branch(builder, span.full, full, tail)


def valid_lanes(context: Any, builder: Any, span: Any) -> Any:
    """The lanes that are inside the span and not masked out."""

    def flags() -> Any:
        return read(context, builder, span.mask, span)

    def nonzero(flags: Any) -> Any:
        return builder.icmp_unsigned("!=", flags, constant(flags.type, 0))

    def tail() -> Any:  # without a mask, only a tail is not whole
        return builder.sext(_first_lanes(builder, span.tail), lanes_of(I8))

    has_mask = cgutils.is_not_null(builder, span.mask)
    if _has_lane_masks(context):
        return branch(builder, has_mask, lambda: nonzero(flags()), lambda: _inside(builder, span))
    return nonzero(branch(builder, has_mask, flags, tail))
