"""Loads and stores of a span, which touch nothing past its end on any instruction set."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from . import host
from .vectors import (
    I1,
    I8,
    I32,
    I64,
    LANES,
    branch,
    call_llvm,
    constant,
    fenced,
    hidden,
    lanes_of,
    picked,
    splat,
    suffix,
)

AHEAD = 1024  # how many elements ahead of its use a stream is best fetched
# With AVX-512 any move can be masked, at no cost, and a tail needs no branch.
_HAS_LANE_MASKS = host.has("avx512bw", "avx512vl")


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


def read(builder: Any, base: Any, span: Any, whole: bool = False) -> Any:
    """Load a span's stored elements. Nothing past its end is touched, and those lanes are 0."""
    vector = lanes_of(base.type.pointee)
    address = builder.gep(base, [span.index])

    def full() -> Any:
        return builder.load(builder.bitcast(address, vector.as_pointer()), align=1)

    def tail() -> Any:
        words, inside, rest = _words(builder, vector, hidden(builder, span.tail))
        value = builder.bitcast(_load_lanes(builder, words, address, inside), vector)
        positions = ir.Constant(vector, list(range(LANES)))
        for index in rest:
            lane = splat(builder, builder.trunc(index, vector.element))
            element = splat(builder, builder.load(builder.gep(address, [index]), align=1))
            value = builder.select(builder.icmp_signed("==", positions, lane), element, value)
        return value

    def masked_move() -> Any:
        # LLVM 22 folds the load into its user, and may take it out again without its mask.
        return fenced(builder, _load_lanes(builder, vector, address, _inside(builder, span)))

    if whole:
        return full()
    return masked_move() if _HAS_LANE_MASKS else branch(builder, span.full, full, tail)


def write(builder: Any, base: Any, span: Any, whole: bool, value: Any) -> None:
    """Store a span's elements, valid or not. Nothing past its end is touched."""
    address = builder.gep(base, [span.index])

    def full() -> None:
        builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)

    def tail() -> None:
        """In halves, quarters and so on. Before AVX-512, a masked store is slow on AMD."""
        rest, place, count, size = value, address, LANES, hidden(builder, span.tail)
        while count := count // 2:
            low, high = (picked(builder, range(i, i + count), rest) for i in (0, count))
            step = builder.and_(size, I64(count))
            is_stored = builder.icmp_unsigned("!=", step, I64(0))
            with builder.if_then(is_stored):
                builder.store(low, builder.bitcast(place, low.type.as_pointer()), align=1)
            rest, place = builder.select(is_stored, high, low), builder.gep(place, [step])

    if whole:
        full()
    elif _HAS_LANE_MASKS:
        _store_lanes(builder, value, address, _inside(builder, span))
    else:
        branch(builder, span.full, full, tail)


def prefetch(builder: Any, address: Any) -> None:
    read, keep_in_all_caches, data = I32(0), I32(3), I32(1)
    hint = builder.bitcast(address, cgutils.voidptr_t), read, keep_in_all_caches, data
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), *hint)


def write_past_cache(
    builder: Any, base: Any, span: Any, value: Any, size: int, is_wanted: Any
) -> None:
    """Store a whole span of `size` bytes. Off their alignment, it can only prefetch instead.

    Such stores are weakly ordered on x86, but the locked instruction that ends a launch waits for
    them.
    """
    first = builder.gep(base, [span.index])
    address = builder.bitcast(first, value.type.as_pointer())
    offset = builder.and_(builder.ptrtoint(address, I64), I64(size - 1))
    with builder.if_else(builder.and_(is_wanted, cgutils.is_null(builder, offset))) as branches:
        with branches[0]:
            store = builder.store(value, address, align=size)
            store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
        with branches[1]:
            with builder.if_then(is_wanted):
                prefetch(builder, builder.gep(first, [I64(AHEAD)]))
            builder.store(value, address, align=1)


def valid_lanes(builder: Any, span: Any, whole: bool) -> Any:
    """The lanes that are inside the span and not masked out."""

    def flags() -> Any:
        return read(builder, span.mask, span, whole)

    def nonzero(flags: Any) -> Any:
        return builder.icmp_unsigned("!=", flags, constant(flags.type, 0))

    def inside() -> Any:
        count = hidden(builder, builder.select(span.full, I64(LANES), span.tail))
        return builder.sext(_first_lanes(builder, count), lanes_of(I8))

    has_mask = cgutils.is_not_null(builder, span.mask)
    if whole:
        return branch(
            builder, has_mask, lambda: nonzero(flags()), lambda: constant(lanes_of(I1), 1)
        )
    if _HAS_LANE_MASKS:
        return branch(builder, has_mask, lambda: nonzero(flags()), lambda: _inside(builder, span))
    return nonzero(branch(builder, has_mask, flags, inside))
