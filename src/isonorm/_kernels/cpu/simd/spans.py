"""Loops over spans. A *span* is the elements that one vector covers.

A loop is written once, as `for at in spans(start, stop, mask)`. If the range does not end on a
whole vector, its last span is a shorter *tail*. `pointer[at]` touches nothing beyond the tail, and
`where(at, ...)` selects the lanes that are inside it and valid in the mask.

- `spans` tests in every step whether it has reached the tail.
- `fast_spans` gives the same spans, but `rewriting` compiles the loop's body twice: for the whole
  spans, with plain vector moves, and for the tail. It is for the loops over the data.
- `whole_spans` leaves out the tail. It is for scratch arrays, which are padded to whole vectors.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Literal

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.imputils import RefType, iternext_impl
from numba.core.typing import Signature
from numba.extending import lower_builtin, register_model

from .codegen import I64, LANES, opaque
from .moves import Address, Span, valid_lanes
from .primitives import StructModel, UnpackedType, primitive

_BYTES = types.CPointer(types.uint8)


class SpanType(UnpackedType):
    members = (
        ("index", types.int64),
        ("tail", types.int64),
        ("mask", _BYTES),
        ("full", types.boolean),
    )

    def __init__(self, whole: bool) -> None:
        self.whole = whole
        super().__init__("WholeSpan" if whole else "Span")

    def unpack(self, context: BaseContext, builder: IRBuilder, value: Value) -> Span:
        index, tail, mask, full = cgutils.unpack_tuple(builder, value, len(self.members))
        return Span(index, tail, mask, full, self.whole)


def _packed(builder: IRBuilder, span: Span) -> Value:
    return cgutils.make_anonymous_struct(builder, [span.index, span.tail, span.mask, span.full])


class _IteratorType(types.SimpleIteratorType):
    members = (
        ("next", types.EphemeralPointer(types.int64)),
        ("stop", types.int64),
        ("tail", types.int64),
        ("full_stop", types.int64),
        ("mask", _BYTES),
    )

    def __init__(self, which: str) -> None:
        self.which = which
        super().__init__(f"Spans[{which}]", SpanType(which == "whole"))


register_model(SpanType)(StructModel)
register_model(_IteratorType)(StructModel)


def _loop_over(which: Literal["all", "whole", "tail"]) -> Callable[..., Iterable[Span]]:
    @primitive(lambda start, stop, *mask: _IteratorType(which)(types.int64, types.int64, *mask))
    def iterator(
        builder: IRBuilder, start: Value, stop: Value, mask: Address | None = None
    ) -> Value:
        tail = builder.and_(builder.sub(stop, start), I64(LANES - 1))
        full_stop = builder.sub(stop, tail)
        counter = cgutils.alloca_once_value(builder, full_stop if which == "tail" else start)
        last = full_stop if which == "whole" else stop
        flags = cgutils.voidptr_t(None) if mask is None else mask.value
        return cgutils.make_anonymous_struct(builder, [counter, last, tail, full_stop, flags])

    return iterator


# Each takes a start, a stop, and optionally a pointer to a mask, which may be null.
spans, whole_spans, tail_span = _loop_over("all"), _loop_over("whole"), _loop_over("tail")
fast_spans = spans  # `rewriting.py` looks for this name, and compiles such a loop twice


@lower_builtin("iternext", _IteratorType)
@iternext_impl(RefType.UNTRACKED)
def _next_span(
    context: BaseContext, builder: IRBuilder, signature: Signature, args: list[Value], result: Any
) -> None:
    counter, stop, tail, full_stop, mask = cgutils.unpack_tuple(builder, args[0], 5)
    index = builder.load(counter)
    if signature.args[0].which == "tail":  # shows LLVM that the body runs at most once
        full, following = cgutils.false_bit, stop
    else:
        full = builder.icmp_signed("<", index, full_stop)
        following = opaque(builder, builder.add(index, I64(LANES)))
    builder.store(following, counter)
    result.set_valid(builder.icmp_signed("<", index, stop))
    result.yield_(_packed(builder, Span(index, tail, mask, full)))


@primitive(lambda at, mask_offset: at(at, types.int64))
def in_row(builder: IRBuilder, at: Span, mask_offset: Value) -> Value:
    """The same span in another row, whose mask lies `mask_offset` further on."""
    moved = builder.gep(at.mask, [mask_offset])
    mask = builder.select(cgutils.is_null(builder, at.mask), at.mask, moved)
    return _packed(builder, dataclasses.replace(at, mask=mask))


@primitive(lambda at: SpanType(whole=True)(at))
def as_whole(builder: IRBuilder, at: Span) -> Value:
    """The same span with all its lanes, for a scratch array that is padded to whole vectors."""
    return _packed(builder, at)


@primitive(lambda at, vector, other: vector(at, vector, vector))
def where(builder: IRBuilder, at: Span, vector: Value, other: Value) -> Value:
    """`vector` in the valid lanes of a span, and `other` in the rest."""
    return builder.select(valid_lanes(builder, at), vector, other)


def _valid_bits(builder: IRBuilder, at: Span) -> Value:
    return builder.zext(builder.bitcast(valid_lanes(builder, at), ir.IntType(LANES)), I64)


@primitive(lambda at: types.int64(at))
def count_valid(builder: IRBuilder, at: Span) -> Value:
    return builder.ctpop(_valid_bits(builder, at))


@primitive(lambda at: types.int64(at))
def valid_stop(builder: IRBuilder, at: Span) -> Value:
    """The index after a span's last valid element, or 0 if it has none."""
    bits = _valid_bits(builder, at)
    stop = builder.sub(builder.add(at.index, I64(64)), builder.ctlz(bits, cgutils.false_bit))
    return builder.select(cgutils.is_null(builder, bits), I64(0), stop)
