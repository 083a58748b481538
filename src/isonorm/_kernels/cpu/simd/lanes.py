"""Spans: which elements a vector covers, and which of them are valid.

A loop is written once, as `for at in spans(start, stop, mask)`. Its loads, stores and `where` mind
the tail and the mask. Over `fast_spans`, all but the tail are plain vector moves.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, register_model

from .integers import StructModel
from .moves import valid_lanes
from .vectors import I64, LANES, as_vector, hidden

_BYTES = types.CPointer(types.uint8)
ALL, WHOLE, TAIL = range(3)  # which spans a loop takes


class Span:
    """What `spans` yields, for annotations."""


class SpanType(types.Type):
    """`LANES` elements from `index` if it is `full`, and otherwise `tail`. `mask` may be null.

    A `whole` span is known to be full, so no code for a tail is made for it.
    """

    members = (
        ("index", types.int64),
        ("tail", types.int64),
        ("mask", _BYTES),
        ("full", types.boolean),
    )

    def __init__(self, whole: bool) -> None:
        self.whole = whole
        super().__init__("WholeSpan" if whole else "Span")


class _SpansType(types.SimpleIteratorType):
    members = (
        ("next", types.EphemeralPointer(types.int64)),
        ("stop", types.int64),
        ("tail", types.int64),
        ("full_stop", types.int64),
        ("mask", _BYTES),
    )

    def __init__(self, which: int) -> None:
        self.which = which
        super().__init__(f"Spans{which}", SpanType(which == WHOLE))


register_model(SpanType)(StructModel)
register_model(_SpansType)(StructModel)


def unpack(context: Any, builder: Any, span: Any) -> Any:
    return context.make_helper(builder, SpanType(False), span)


@intrinsic(prefer_literal=True)
def spans(_: Any, start: Any, stop: Any, mask: Any, which: Any) -> Any:
    """Iterate over the spans of `range(start, stop)`. `mask` is a pointer, null or None.

    Kernels leave out `which`, and `rewriting` puts it in.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first, last, flags, _ = args
        state = context.make_helper(builder, signature.return_type)
        if mask != types.none:
            state.mask = flags
        state.tail = builder.and_(builder.sub(last, first), I64(LANES - 1))
        state.full_stop = builder.sub(last, state.tail)
        split = state.full_stop
        bounds = {ALL: (first, last), WHOLE: (first, split), TAIL: (split, last)}
        begin, state.stop = bounds[which.literal_value]
        state.next = cgutils.alloca_once_value(builder, begin)
        return state._getvalue()

    kind = _SpansType(which.literal_value)
    return kind(types.int64, types.int64, mask, which), emit


# `whole_spans(start, stop)` has no mask and leaves out the tail, as suits a table of whole vectors.
fast_spans = whole_spans = spans


@lower_builtin("iternext", _SpansType)
@iternext_impl(RefType.UNTRACKED)
def _next_span(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    state = context.make_helper(builder, signature.args[0], args[0])
    span = context.make_helper(builder, signature.args[0].yield_type)
    span.index = index = builder.load(state.next)
    span.tail, span.mask = state.tail, state.mask
    if signature.args[0].which == TAIL:  # shows LLVM that this is no loop
        span.full, following = cgutils.false_bit, state.stop
    else:
        span.full = builder.icmp_signed("<", index, state.full_stop)
        following = hidden(builder, builder.add(index, I64(LANES)))
    builder.store(following, state.next)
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


@intrinsic
def in_full(_: Any, at: Any) -> Any:
    """The same span with all its lanes, for scratch memory that is rounded up to whole vectors."""
    return SpanType(True)(at), lambda context, builder, signature, args: args[0]


@intrinsic
def where(_: Any, at: Any, vector: Any, other: Any) -> Any:
    """`vector` in the valid lanes of a span, and `other` in the rest."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        valid = valid_lanes(builder, unpack(context, builder, args[0]), at.whole)
        return builder.select(valid, args[1], as_vector(context, builder, args[2], other, vector))

    return vector(at, vector, other), emit


def _valid_bits(context: Any, builder: Any, span: Any, whole: bool) -> Any:
    valid = valid_lanes(builder, unpack(context, builder, span), whole)
    return builder.zext(builder.bitcast(valid, ir.IntType(LANES)), I64)


@intrinsic
def count_valid(_: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(_valid_bits(context, builder, args[0], at.whole))

    return types.int64(at), emit


@intrinsic
def valid_stop(_: Any, at: Any) -> Any:
    """The index after a span's last valid element, or 0 if it has none."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = _valid_bits(context, builder, args[0], at.whole)
        end = builder.add(unpack(context, builder, args[0]).index, I64(64))
        stop = builder.sub(end, builder.ctlz(bits, cgutils.false_bit))
        return builder.select(cgutils.is_null(builder, bits), I64(0), stop)

    return types.int64(at), emit
