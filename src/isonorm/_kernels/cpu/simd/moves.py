"""Loads and stores of a span, which touch nothing beyond its end on any instruction set."""

from dataclasses import dataclass

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils

from . import host
from .codegen import (
    I1,
    I8,
    I32,
    I64,
    LANES,
    branch,
    call_llvm,
    constant,
    fenced,
    opaque,
    shuffled,
    splat,
    suffix,
    vector_of,
)

AHEAD = 1024  # how many elements ahead of a sequential read it is best to prefetch
# With AVX-512 any move can be masked, at no cost, and a tail needs no branch.
_HAS_LANE_MASKS = host.has("avx512bw", "avx512vl")


@dataclass(frozen=True)
class Span:
    """The elements that one vector covers: see `spans`. Only primitives can read the fields."""

    index: Value  # of the first element
    tail: Value  # how many elements there are, if the span is not full
    mask: Value  # a pointer to flags, which `index` applies to as well, or null
    full: Value  # whether it has all `LANES` elements
    whole: bool = False  # it is known to be full when it is compiled, so needs no code for a tail


@dataclass(frozen=True)
class Address:
    """A kernel's `Pointer`, as a primitive gets it."""

    value: Value
    dtype: str
    itemsize: int


def _inside(builder: IRBuilder, span: Span) -> Value:
    """The lanes before a span's end, as a mask register."""
    tail = builder.sub(builder.shl(I64(1), span.tail), I64(1))
    bits = builder.trunc(builder.select(span.full, I64(-1), tail), ir.IntType(LANES))
    return builder.bitcast(bits, vector_of(I1))


def _first_lanes(builder: IRBuilder, count: Value, lanes: int = LANES) -> Value:
    positions = ir.Constant(vector_of(I32, lanes), list(range(lanes)))
    return builder.icmp_signed("<", positions, splat(builder, builder.trunc(count, I32), lanes))


def _words(
    builder: IRBuilder, vector: ir.VectorType, count: Value
) -> tuple[ir.Type, Value, list[Value]]:
    """Split `count` elements of type `vector` into words, and the elements that may be left over.

    x86 has no masked move narrower than 32 bits before AVX-512, and LLVM would emit a branch per
    lane. Returns the type of the words, their mask, and the last few indices, which may repeat.
    """
    narrow = isinstance(vector.element, ir.IntType)
    per_word = 32 // vector.element.width if narrow else 1
    words = vector_of(I32, LANES // per_word) if narrow else vector
    whole = _first_lanes(builder, builder.udiv(count, I64(per_word)), words.count)
    last = [builder.sub(count, I64(back)) for back in range(1, per_word)]
    return words, whole, [call_llvm(builder, "llvm.smax.i64", I64, i, I64(0)) for i in last]


def _load_lanes(builder: IRBuilder, kind: ir.Type, address: Value, lanes: Value) -> Value:
    name = f"llvm.masked.load.{suffix(kind)}.p0"
    return call_llvm(builder, name, kind, address, I32(1), lanes, ir.Constant(kind, None))


def _store_lanes(builder: IRBuilder, value: Value, address: Value, lanes: Value) -> None:
    name = f"llvm.masked.store.{suffix(value.type)}.p0"
    call_llvm(builder, name, ir.VoidType(), value, address, I32(1), lanes)


def read(builder: IRBuilder, base: Value, span: Span) -> Value:
    """Load a span's stored elements. The lanes beyond its end are 0."""
    vector = vector_of(base.type.pointee)
    address = builder.gep(base, [span.index])

    def full() -> Value:
        return builder.load(builder.bitcast(address, vector.as_pointer()), align=1)

    def tail() -> Value:
        words, inside, rest = _words(builder, vector, opaque(builder, span.tail))
        value = builder.bitcast(_load_lanes(builder, words, address, inside), vector)
        positions = ir.Constant(vector, list(range(LANES)))
        for index in rest:
            lane = splat(builder, builder.trunc(index, vector.element))
            element = splat(builder, builder.load(builder.gep(address, [index]), align=1))
            value = builder.select(builder.icmp_signed("==", positions, lane), element, value)
        return value

    def masked_move() -> Value:
        # LLVM 22 folds the load into its user, and may take it out again without its mask.
        return fenced(builder, _load_lanes(builder, vector, address, _inside(builder, span)))

    if span.whole:
        return full()
    return masked_move() if _HAS_LANE_MASKS else branch(builder, span.full, full, tail)


def write(builder: IRBuilder, base: Value, span: Span, value: Value) -> None:
    """Store a span's elements, valid or not."""
    address = builder.gep(base, [span.index])

    def full() -> None:
        builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)

    def tail() -> None:
        """In halves, quarters and so on. Before AVX-512, a masked store is slow on AMD."""
        rest, place, count, size = value, address, LANES, opaque(builder, span.tail)
        while count := count // 2:
            low, high = (shuffled(builder, range(i, i + count), rest) for i in (0, count))
            step = builder.and_(size, I64(count))
            is_stored = builder.icmp_unsigned("!=", step, I64(0))
            with builder.if_then(is_stored):
                builder.store(low, builder.bitcast(place, low.type.as_pointer()), align=1)
            rest, place = builder.select(is_stored, high, low), builder.gep(place, [step])

    if span.whole:
        full()
    elif _HAS_LANE_MASKS:
        _store_lanes(builder, value, address, _inside(builder, span))
    else:
        branch(builder, span.full, full, tail)


def prefetch(builder: IRBuilder, address: Value) -> None:
    read, keep_in_all_caches, data = I32(0), I32(3), I32(1)
    hint = builder.bitcast(address, cgutils.voidptr_t), read, keep_in_all_caches, data
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), *hint)


def write_nontemporal(
    builder: IRBuilder, base: Address, span: Span, value: Value, is_wanted: Value
) -> None:
    """Store a whole span, and bypass the cache if that `is_wanted`.

    Only an aligned store can do so, and any other prefetches instead. Nontemporal stores are weakly
    ordered on x86, but the locked instruction that ends a launch waits for them.
    """
    first, size = builder.gep(base.value, [span.index]), LANES * base.itemsize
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


def valid_lanes(builder: IRBuilder, span: Span) -> Value:
    """The lanes that are inside the span and not masked out."""

    def flags() -> Value:
        return read(builder, span.mask, span)

    def nonzero(flags: Value) -> Value:
        return builder.icmp_unsigned("!=", flags, constant(flags.type, 0))

    def inside() -> Value:
        count = opaque(builder, builder.select(span.full, I64(LANES), span.tail))
        return builder.sext(_first_lanes(builder, count), vector_of(I8))

    has_mask = cgutils.is_not_null(builder, span.mask)
    if span.whole:
        all_lanes = constant(vector_of(I1), 1)
        return branch(builder, has_mask, lambda: nonzero(flags()), lambda: all_lanes)
    if _HAS_LANE_MASKS:
        return branch(builder, has_mask, lambda: nonzero(flags()), lambda: _inside(builder, span))
    return nonzero(branch(builder, has_mask, flags, inside))
