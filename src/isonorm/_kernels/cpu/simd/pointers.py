"""Typed pointers to a tensor's data, or to scratch memory."""

import operator
from collections.abc import Callable
from typing import Protocol, Self, overload

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Signature
from numba.extending import models, register_model

from . import moves
from .arguments import Fields
from .codegen import I64, call_llvm, opaque
from .formats import COMPUTED, STORED, decode, encode
from .moves import Address, Span
from .primitives import Emitter, Typer, UnpackedType, define, primitive
from .spans import SpanType
from .vectors import Vector, VectorType

CACHE_LINE = 64


class Pointer(Protocol):
    """`p[i]` is a scalar and `p[at]` a vector, both in the precision that the dtype is computed in.

    `p + k` moves by k elements. An absent tensor is a null pointer, which is false.
    """

    @overload
    def __getitem__(self, index: int, /) -> float: ...
    @overload
    def __getitem__(self, index: Span, /) -> Vector: ...
    def __setitem__(self, index: int | Span, value: Vector | float, /) -> None: ...
    def __add__(self, step: int, /) -> Self: ...


class IntPointer(Protocol):
    """A `Pointer` to integers or booleans, which are read one at a time."""

    def __getitem__(self, index: int, /) -> int: ...
    def __setitem__(self, index: int, value: int, /) -> None: ...
    def __add__(self, step: int, /) -> Self: ...


class PointerType(UnpackedType):
    def __init__(self, dtype: str) -> None:
        self.dtype, self.element = dtype, COMPUTED[dtype]
        super().__init__(f"Pointer[{dtype}]")

    def unpack(self, context: BaseContext, builder: IRBuilder, value: Value) -> Address:
        return Address(value, self.dtype, context.get_abi_sizeof(STORED[self.dtype]))

    def item(self, index: types.Type) -> types.Type:
        return VectorType(self.element) if isinstance(index, SpanType) else self.element


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, pointer: PointerType) -> None:
        super().__init__(manager, pointer, STORED[pointer.dtype].as_pointer())


def _operator(function: object, typer: Typer) -> Callable[[Emitter], Emitter]:
    """A decorator that defines one of Python's operators for a pointer as its first operand."""

    def if_pointer(*args: types.Type) -> Signature | None:
        return typer(*args) if args and isinstance(args[0], PointerType) else None

    def register(emit: Emitter) -> Emitter:
        define(function, if_pointer, emit, PointerType, types.VarArg(types.Any))
        return emit

    return register


@_operator(operator.getitem, lambda pointer, index: pointer.item(index)(pointer, index))
def _load(builder: IRBuilder, pointer: Address, index: Span | Value) -> Value:
    if isinstance(index, Span):
        stored = moves.read(builder, pointer.value, index)
    else:
        stored = builder.load(builder.gep(pointer.value, [index]))
    return decode(builder, pointer.dtype, stored)


@_operator(operator.setitem, lambda pointer, at, _: types.none(pointer, at, pointer.item(at)))
def _store(builder: IRBuilder, pointer: Address, index: Span | Value, value: Value) -> None:
    stored = encode(builder, pointer.dtype, value)
    if isinstance(index, Span):
        moves.write(builder, pointer.value, index, stored)
    else:
        builder.store(stored, builder.gep(pointer.value, [index]))


@_operator(operator.add, lambda pointer, step: pointer(pointer, step))
def _add(builder: IRBuilder, pointer: Address, step: Value) -> Value:
    step = step if isinstance(step, ir.Constant) else opaque(builder, step)
    moved = builder.gep(pointer.value, [step])
    if pointer.dtype == "bool":  # a null mask stays null, so every row of it is absent too
        return builder.select(cgutils.is_null(builder, pointer.value), pointer.value, moved)
    return moved


@_operator(bool, lambda pointer: types.boolean(pointer))
def _is_present(builder: IRBuilder, pointer: Address) -> Value:
    """LLVM is told to expect any operand but a mask, which keeps the usual loop free of jumps."""
    present = cgutils.is_not_null(builder, pointer.value)
    if pointer.dtype == "bool":
        return present
    return call_llvm(builder, "llvm.expect.i1", present.type, present, cgutils.true_bit)


@_operator(operator.not_, lambda pointer: types.boolean(pointer))
def _is_null(builder: IRBuilder, pointer: Address) -> Value:
    return builder.not_(_is_present(builder, pointer))


@primitive(lambda condition, pointer: pointer(types.boolean, pointer))
def only_if(builder: IRBuilder, condition: Value, pointer: Address) -> Value:
    """`pointer`, or null."""
    return builder.select(condition, pointer.value, pointer.value.type(None))


@primitive(lambda like, size: like(like, size))
def on_stack(builder: IRBuilder, like: Address, size: ir.Constant) -> Value:
    """An array of a constant size, of the dtype that `like` points to. `like` may be null.

    It is not initialized, and lasts as long as the function that asks for it.
    """
    with builder.goto_entry_block():
        array = builder.alloca(STORED[like.dtype], size.constant)
    array.align = CACHE_LINE
    return array


def _set_bytes(byte: int, builder: IRBuilder, pointer: Address, start: Value, stop: Value) -> None:
    with builder.if_then(builder.icmp_signed("<", start, stop)):
        length = builder.mul(builder.sub(stop, start), I64(pointer.itemsize))
        cgutils.memset(builder, builder.gep(pointer.value, [start]), length, byte)


# `clear(pointer, start, stop)` is `pointer[start:stop] = 0`, and `set_flags` writes True to a mask.
_on_slice = primitive(lambda pointer, start, stop: types.none(pointer, types.int64, types.int64))
clear = _on_slice(lambda *args: _set_bytes(0, *args))
set_flags = _on_slice(lambda *args: _set_bytes(1, *args))


@primitive(lambda pointer, scalar: pointer.element(pointer, pointer.element))
def scalar_like(builder: IRBuilder, pointer: Address, scalar: Value) -> Value:
    """A scalar, rounded by the signature to the precision that `pointer` is computed in."""
    return scalar


@primitive(lambda pointer, _: VectorType(pointer.element)(pointer, VectorType(pointer.element)))
def vector_like(builder: IRBuilder, pointer: Address, value: Value) -> Value:
    """A scalar or a vector, as a vector in the precision that `pointer` is computed in."""
    return value


@primitive(lambda pointer, vector: vector(pointer, vector))
def as_stored(builder: IRBuilder, pointer: Address, vector: Value) -> Value:
    """What a vector would be if it were stored at `pointer`, and loaded again."""
    return decode(builder, pointer.dtype, encode(builder, pointer.dtype, vector))


@primitive(lambda *args: types.none(*args))
def prefetch(builder: IRBuilder, a: Fields, pointer: Address, at: Span) -> None:
    """If `a.exceeds_cache`, hint that `pointer[at]` is needed soon. A hint never faults."""
    address = builder.gep(pointer.value, [at.index])
    with builder.if_then(cgutils.is_not_null(builder, a("exceeds_cache"))):
        moves.prefetch(builder, address)


@primitive(lambda *args: types.none(*args))
def store_result(builder: IRBuilder, a: Fields, pointer: Address, at: Span, vector: Value) -> None:
    """`pointer[at] = vector`. If `a.exceeds_cache`, it bypasses the cache, which saves a read."""
    stored = encode(builder, pointer.dtype, vector)
    if at.whole:
        is_wanted = cgutils.is_not_null(builder, a("exceeds_cache"))
        moves.write_nontemporal(builder, pointer, at, stored, is_wanted)
    else:
        moves.write(builder, pointer.value, at, stored)
