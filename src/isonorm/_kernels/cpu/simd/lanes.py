"""Spans: which elements a vector covers, and which of them are valid.

A loop is written once, as `for at in spans(start, stop, mask)`. Its loads, stores and `where` are
plain vector moves for a whole span, and take the careful way for a tail or a masked span.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_model

from .vectors import I8, I32, I64, LANES, as_vector, call_llvm, constant, lanes_of, splat, suffix

_BYTES = types.CPointer(types.uint8)


class SpanType(types.Type):
    """`LANES` elements from `index` if it is `full`, and otherwise `tail`. `mask` may be null."""

    members = (
        ("index", types.int64),
        ("tail", types.int64),
        ("mask", _BYTES),
        ("full", types.boolean),
        ("whole", types.boolean),  # full, and without a mask
    )

    def __init__(self) -> None:
        super().__init__("Span")


class _SpansType(types.SimpleIteratorType):
    members = (
        ("next", types.EphemeralPointer(types.int64)),
        ("stop", types.int64),
        ("tail", types.int64),
        ("full_stop", types.int64),
        ("mask", _BYTES),
        ("whole", types.boolean),
    )

    def __init__(self) -> None:
        super().__init__("Spans", SpanType())


@register_model(SpanType)
@register_model(_SpansType)
class _Model(models.StructModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, kind.members)


def unpack(context: Any, builder: Any, span: Any) -> Any:
    return context.make_helper(builder, SpanType(), span)


@intrinsic
def spans(_: Any, start: Any, stop: Any, mask: Any, whole: Any) -> Any:
    """Iterate over the spans of `range(start, stop)`. `mask` is a pointer, null or None.

    Kernels leave out `whole`: `split_loops` runs the loop first with True, and then with False.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first, last, flags, only_whole = args
        state = context.make_helper(builder, signature.return_type)
        if mask != types.none:
            state.mask = flags
        state.tail = builder.and_(builder.sub(last, first), I64(LANES - 1))
        state.full_stop = builder.sub(last, state.tail)
        split = builder.select(cgutils.is_null(builder, state.mask), state.full_stop, first)
        state.next = cgutils.alloca_once_value(builder, builder.select(only_whole, first, split))
        state.stop, state.whole = builder.select(only_whole, split, last), only_whole
        return state._getvalue()

    return _SpansType()(types.int64, types.int64, mask, types.boolean), emit


@lower_builtin("iternext", _SpansType)
@iternext_impl(RefType.UNTRACKED)
def _next_span(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    state = context.make_helper(builder, signature.args[0], args[0])
    span = context.make_helper(builder, SpanType())
    span.index = index = builder.load(state.next)
    span.tail, span.mask, span.whole = state.tail, state.mask, state.whole
    span.full = builder.or_(state.whole, builder.icmp_signed("<", index, state.full_stop))
    builder.store(builder.add(index, I64(LANES), flags=["nsw"]), state.next)
    result.set_valid(builder.icmp_signed("<", index, state.stop))
    result.yield_(span._getvalue())


@intrinsic
def masked(_: Any, at: Any, step: Any) -> Any:
    """The same span in another row, whose mask lies `step` further on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        span = unpack(context, builder, args[0])
        moved = builder.gep(span.mask, [args[1]])
        span.mask = builder.select(cgutils.is_null(builder, span.mask), span.mask, moved)
        return span._getvalue()

    return at(at, types.int64), emit


def branch(builder: Any, test: Any, usual: Callable[[], Any], rare: Callable[[], Any]) -> Any:
    """Emit `usual() if test else rare()`."""
    arms = []
    with builder.if_else(test, likely=True) as blocks:
        for block, arm in zip(blocks, (usual, rare), strict=True):
            with block:
                arms.append((arm(), builder.block))
    if arms[0][0] is None:
        return None
    result = builder.phi(arms[0][0].type)
    for value, block in arms:
        result.add_incoming(value, block)
    return result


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


def _masked_move(kind: str, words: Any) -> str:
    return f"llvm.masked.{kind}.{suffix(words)}.p0"


def read(builder: Any, base: Any, span: Any) -> Any:
    """Load a span's stored elements. Nothing past its end is touched, and those lanes are 0."""
    vector = lanes_of(base.type.pointee)
    address = builder.gep(base, [span.index])

    def full() -> Any:
        return builder.load(builder.bitcast(address, vector.as_pointer()), align=1)

    def tail() -> Any:
        words, whole, rest = _words(builder, vector, span.tail)
        blank = ir.Constant(words, None)
        value = call_llvm(
            builder, _masked_move("load", words), words, address, I32(1), whole, blank
        )
        value = builder.bitcast(value, vector)
        positions = ir.Constant(vector, list(range(LANES)))
        for index in rest:
            lane = splat(builder, builder.trunc(index, vector.element))
            element = splat(builder, builder.load(builder.gep(address, [index]), align=1))
            value = builder.select(builder.icmp_signed("==", positions, lane), element, value)
        return value

    return branch(builder, span.full, full, tail)


def write(builder: Any, base: Any, span: Any, value: Any) -> None:
    """Store a span's elements, valid or not. Nothing past its end is touched."""
    address = builder.gep(base, [span.index])

    def full() -> None:
        builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)

    def tail() -> None:
        words, whole, rest = _words(builder, value.type, span.tail)
        packed = builder.bitcast(value, words)
        call_llvm(
            builder, _masked_move("store", words), ir.VoidType(), packed, address, I32(1), whole
        )
        for index in rest:
            builder.store(
                builder.extract_element(value, index), builder.gep(address, [index]), align=1
            )

    branch(builder, span.full, full, tail)


def _valid_bytes(builder: Any, span: Any) -> Any:
    """A byte per lane, nonzero where it is inside the span and not masked out."""

    def inside() -> Any:  # without a mask, only a tail is not whole
        return builder.sext(_first_lanes(builder, span.tail), lanes_of(I8))

    has_mask = cgutils.is_not_null(builder, span.mask)
    return branch(builder, has_mask, lambda: read(builder, span.mask, span), inside)


def _valid_lanes(builder: Any, span: Any) -> Any:
    flags = _valid_bytes(builder, span)
    return builder.icmp_unsigned("!=", flags, constant(flags.type, 0))


@intrinsic
def where(_: Any, at: Any, vector: Any, other: Any) -> Any:
    """`vector` in the valid lanes of a span, and `other` in the rest."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        span = unpack(context, builder, args[0])

        def select() -> Any:
            fill = as_vector(context, builder, args[2], signature.args[2], vector)
            return builder.select(_valid_lanes(builder, span), args[1], fill)

        return branch(builder, span.whole, lambda: args[1], select)

    return vector(at, vector, other), emit


@intrinsic
def count_valid(_: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        span = unpack(context, builder, args[0])

        def count() -> Any:
            bits = builder.bitcast(_valid_lanes(builder, span), ir.IntType(LANES))
            return builder.zext(builder.ctpop(bits), I64)

        return branch(builder, span.whole, lambda: I64(LANES), count)

    return types.int64(at), emit
