"""Typed pointers into a tensor's memory.

`p[i]` is a scalar and `p[at]` a vector, both in the precision that the dtype is computed in.
`p + k` moves by k elements. An absent tensor is a null pointer, which is false.
"""

import operator
from typing import Any, Protocol

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

from . import lanes, moves
from .arguments import load_field
from .formats import COMPUTED, STORED, decode, encode
from .vectors import I64, VectorType, as_vector, call_llvm, define, hidden

CACHE_LINE = 64


class Pointer(Protocol):
    def __getitem__(self, index: "int | lanes.Span", /) -> Any: ...
    def __setitem__(self, index: "int | lanes.Span", value: Any, /) -> None: ...
    def __add__(self, step: int, /) -> "Pointer": ...


class PointerType(types.Type):
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        super().__init__(f"Pointer[{dtype}]")

    @property
    def element(self) -> Any:
        return COMPUTED[self.dtype]


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: PointerType) -> None:
        super().__init__(manager, pointer, STORED[pointer.dtype].as_pointer())


def _indexed(pointer: Any, index: Any) -> Any:
    if isinstance(pointer, PointerType):
        return VectorType(pointer.element) if isinstance(index, lanes.SpanType) else pointer.element
    return None


def _load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    pointer, index = signature.args
    if isinstance(index, lanes.SpanType):
        span = lanes.unpack(context, builder, args[1])
        stored = moves.read(builder, args[0], span, index.whole)
    else:
        stored = builder.load(builder.gep(args[0], [args[1]]))
    return decode(builder, pointer.dtype, stored)


def _store(context: Any, builder: Any, signature: Any, args: Any) -> None:
    pointer, index, given = signature.args
    if isinstance(index, lanes.SpanType):
        value = as_vector(context, builder, args[2], given, VectorType(pointer.element))
        stored = encode(builder, pointer.dtype, value)
        span = lanes.unpack(context, builder, args[1])
        moves.write(builder, args[0], span, index.whole, stored)
    else:
        value = context.cast(builder, args[2], given, pointer.element)
        builder.store(encode(builder, pointer.dtype, value), builder.gep(args[0], [args[1]]))


def _move(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    moved = builder.gep(
        args[0], [args[1] if isinstance(args[1], ir.Constant) else hidden(builder, args[1])]
    )
    if signature.return_type.dtype == "bool":  # so that every part of an absent mask is absent
        return builder.select(cgutils.is_null(builder, args[0]), args[0], moved)
    return moved


define(operator.getitem, _indexed, _load, (PointerType, types.Any))
define(
    operator.setitem,
    lambda pointer, index, value: types.none if isinstance(pointer, PointerType) else None,
    _store,
    (PointerType, types.Any, types.Any),
)
define(
    operator.add,
    lambda pointer, step: pointer if isinstance(pointer, PointerType) else None,
    _move,
    (PointerType, types.Integer),
)


def _is_present(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """An operand is taken to be likely, which keeps the loop that has it free of jumps."""
    present = cgutils.is_not_null(builder, args[0])
    if signature.args[0].dtype == "bool":
        return present
    return call_llvm(builder, "llvm.expect.i1", present.type, present, cgutils.true_bit)


def _truth_type(pointer: Any = None) -> Any:
    return types.boolean if isinstance(pointer, PointerType) else None


define(bool, _truth_type, _is_present, (PointerType,))
define(operator.not_, _truth_type, lambda *call: call[1].not_(_is_present(*call)), (PointerType,))


@intrinsic
def only_if(_: Any, condition: Any, pointer: Any) -> Any:
    """`pointer`, or null."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], args[1], args[1].type(None))

    return pointer(types.boolean, pointer), emit


@intrinsic(prefer_literal=True)
def on_stack(_: Any, like: Any, size: Any) -> Any:
    """Room for a constant number of values, of the dtype that `like` points to, or else float64.

    It is not initialized, and lasts as long as the function that asks for it.
    """
    pointer = PointerType("float64") if like == types.none else like

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            room = builder.alloca(STORED[pointer.dtype], size.literal_value)
        room.align = CACHE_LINE
        return room

    return pointer(like, size), emit


def _byte_filler(byte: int) -> Any:
    def typer(_: Any, pointer: Any, start: Any, stop: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            size = I64(context.get_abi_sizeof(STORED[pointer.dtype]))
            with builder.if_then(builder.icmp_signed("<", args[1], args[2])):
                length = builder.mul(builder.sub(args[2], args[1]), size)
                cgutils.memset(builder, builder.gep(args[0], [args[1]]), length, byte)

        return types.none(pointer, types.int64, types.int64), emit

    return intrinsic(typer)


clear = _byte_filler(0)  # clear(pointer, start, stop) is `pointer[start:stop] = 0`
set_flags = _byte_filler(1)  # and this is `mask[start:stop] = True`


@intrinsic
def rounded(_: Any, pointer: Any, scalar: Any) -> Any:
    """A scalar in the precision that `pointer` is computed in."""
    return pointer.element(pointer, pointer.element), lambda context, builder, _, args: args[1]


@intrinsic
def filled(_: Any, pointer: Any, scalar: Any) -> Any:
    """A scalar or a vector, as a vector in the precision that `pointer` is computed in."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return as_vector(context, builder, args[1], signature.args[1], signature.return_type)

    return VectorType(pointer.element)(pointer, scalar), emit


def _is_large(context: Any, builder: Any, kind: Any, a: Any) -> Any:
    return cgutils.is_not_null(builder, load_field(context, builder, kind, a, "exceeds_cache"))


@intrinsic
def prefetch(_: Any, a: Any, pointer: Any, at: Any) -> Any:
    """If `a.exceeds_cache`, hint that `pointer[at]` is needed soon. A hint never faults."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.gep(args[1], [lanes.unpack(context, builder, args[2]).index])
        with builder.if_then(_is_large(context, builder, a, args[0])):
            moves.prefetch(builder, address)

    return types.none(a, pointer, at), emit


@intrinsic
def store_for_later(_: Any, a: Any, pointer: Any, at: Any, vector: Any) -> Any:
    """`pointer[at] = vector`. If `a.exceeds_cache`, it bypasses the cache, which saves a read."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        span = lanes.unpack(context, builder, args[2])
        stored = encode(builder, pointer.dtype, args[3])
        if at.whole:
            size = context.get_abi_sizeof(stored.type)
            is_large = _is_large(context, builder, a, args[0])
            moves.write_past_cache(builder, args[1], span, stored, size, is_large)
        else:
            moves.write(builder, args[1], span, False, stored)

    return types.none(a, pointer, at, vector), emit


@intrinsic
def as_stored(_: Any, pointer: Any, vector: Any) -> Any:
    """What a vector would be if it were stored at `pointer`, and loaded again."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return decode(builder, pointer.dtype, encode(builder, pointer.dtype, args[1]))

    return vector(pointer, vector), emit
