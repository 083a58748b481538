"""Integer arithmetic and ranges, without Python's rules for signs and steps.

Numba's own take many instructions and long to compile, and its ranges can raise. `rewriting` puts
these in their place.
"""

from typing import Any

from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.imputils import RefType, iternext_impl
from numba.core.typing import Signature
from numba.extending import lower_builtin, make_attribute_wrapper, register_model

from .codegen import I64, call_llvm
from .primitives import StructModel, primitive


def _binary_type(left: types.Type, right: types.Type) -> Signature | None:
    are_integers = isinstance(left, types.Integer) and isinstance(right, types.Integer)
    return types.int64(types.int64, types.int64) if are_integers else None


_binary = primitive(_binary_type)

# These two divide a number that is not negative by a positive one.
quotient = _binary(lambda builder, *args: builder.udiv(*args))
remainder = _binary(lambda builder, *args: builder.urem(*args))

smaller = _binary(lambda builder, *args: call_llvm(builder, "llvm.smin.i64", I64, *args))
larger = _binary(lambda builder, *args: call_llvm(builder, "llvm.smax.i64", I64, *args))


class _CounterType(types.SimpleIteratorType):
    members = ("next", types.EphemeralPointer(types.int64)), ("stop", types.int64)


class _RangeType(types.SimpleIterableType):
    members = ("start", types.int64), ("stop", types.int64)


_RANGE = _RangeType("Range", _CounterType("Counter", types.int64))
register_model(_CounterType)(StructModel)
register_model(_RangeType)(StructModel)
make_attribute_wrapper(_RangeType, "start", "start")
make_attribute_wrapper(_RangeType, "stop", "stop")


@primitive(lambda *bounds: _RANGE(*[types.int64] * len(bounds)))
def between(builder: IRBuilder, *bounds: Value) -> Value:
    """`range(stop)` or `range(start, stop)`."""
    start, stop = (I64(0), *bounds) if len(bounds) == 1 else bounds
    return cgutils.make_anonymous_struct(builder, [start, stop])


@lower_builtin("getiter", _RangeType)
def _start_counting(
    context: BaseContext, builder: IRBuilder, signature: Signature, args: list[Value]
) -> Value:
    start, stop = cgutils.unpack_tuple(builder, args[0], 2)
    return cgutils.make_anonymous_struct(builder, [cgutils.alloca_once_value(builder, start), stop])


@lower_builtin("iternext", _CounterType)
@iternext_impl(RefType.UNTRACKED)
def _count(
    context: BaseContext, builder: IRBuilder, signature: Signature, args: list[Value], result: Any
) -> None:
    counter, stop = cgutils.unpack_tuple(builder, args[0], 2)
    number = builder.load(counter)
    builder.store(builder.add(number, I64(1), flags=["nsw"]), counter)
    result.set_valid(builder.icmp_signed("<", number, stop))
    result.yield_(number)
