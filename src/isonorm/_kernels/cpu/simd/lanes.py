"""Spans: which elements a vector covers, and which of them are valid.

A loop is written once, as `for at in spans(start, stop, mask)`. Its loads, stores and `where` are
plain vector moves for a whole span, and take the careful way for a tail or a masked span.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_model

from .moves import valid_lanes
from .vectors import (
    I64,
    LANES,
    as_vector,
    branch,
    hidden,
)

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


# `whole_spans(start, stop)` has no mask and leaves out the tail, so its loop is compiled once.
whole_spans = spans


@lower_builtin("iternext", _SpansType)
@iternext_impl(RefType.UNTRACKED)
def _next_span(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    state = context.make_helper(builder, signature.args[0], args[0])
    span = context.make_helper(builder, SpanType())
    span.index = index = builder.load(state.next)
    span.tail, span.mask, span.whole = state.tail, state.mask, state.whole
    span.full = builder.or_(state.whole, builder.icmp_signed("<", index, state.full_stop))
    builder.store(hidden(builder, builder.add(index, I64(LANES))), state.next)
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

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        span = unpack(context, builder, args[0])
        span.full = span.whole = cgutils.true_bit
        return span._getvalue()

    return at(at), emit


@intrinsic
def where(_: Any, at: Any, vector: Any, other: Any) -> Any:
    """`vector` in the valid lanes of a span, and `other` in the rest."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        span = unpack(context, builder, args[0])

        def select() -> Any:
            fill = as_vector(context, builder, args[2], signature.args[2], vector)
            return builder.select(valid_lanes(context, builder, span), args[1], fill)

        return branch(builder, span.whole, lambda: args[1], select)

    return vector(at, vector, other), emit


@intrinsic
def count_valid(_: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        span = unpack(context, builder, args[0])

        def count() -> Any:
            bits = builder.bitcast(valid_lanes(context, builder, span), ir.IntType(LANES))
            return builder.zext(builder.ctpop(bits), I64)

        return branch(builder, span.whole, lambda: I64(LANES), count)

    return types.int64(at), emit
