"""Integer arithmetic and ranges, without Python's signs and steps.

Numba's own take many instructions and long to compile, and its ranges can raise.
"""

from collections.abc import Callable
from typing import Any

from numba.core import cgutils, types
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, make_attribute_wrapper, models, register_model

from .vectors import I64, call_llvm


def _binary(emit: Callable[..., Any]) -> Any:
    def typer(_: Any, left: Any, right: Any) -> Any:
        if not (isinstance(left, types.Integer) and isinstance(right, types.Integer)):
            return None
        signature = types.int64(types.int64, types.int64)
        return signature, lambda context, builder, signature, args: emit(builder, *args)

    return intrinsic(typer)


# Of a number that is not negative, by a positive one.
quotient = _binary(lambda builder, *args: builder.udiv(*args))
remainder = _binary(lambda builder, *args: builder.urem(*args))

smaller = _binary(lambda builder, *args: call_llvm(builder, "llvm.smin.i64", I64, *args))
larger = _binary(lambda builder, *args: call_llvm(builder, "llvm.smax.i64", I64, *args))


class _CounterType(types.SimpleIteratorType):
    members = ("next", types.EphemeralPointer(types.int64)), ("stop", types.int64)


class _RangeType(types.SimpleIterableType):
    members = ("start", types.int64), ("stop", types.int64)


@register_model(_CounterType)
@register_model(_RangeType)
class StructModel(models.StructModel):
    """For a type that lists its `members`."""

    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, kind.members)


_COUNTER = _CounterType("Counter", types.int64)
_RANGE = _RangeType("Range", _COUNTER)
make_attribute_wrapper(_RangeType, "start", "start")
make_attribute_wrapper(_RangeType, "stop", "stop")


@intrinsic
def between(_: Any, start: Any, stop: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.make_anonymous_struct(builder, args)

    return _RANGE(types.int64, types.int64), emit


@lower_builtin("getiter", _RangeType)
def _start_counting(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    start, stop = (builder.extract_value(args[0], index) for index in range(2))
    return cgutils.make_anonymous_struct(builder, [cgutils.alloca_once_value(builder, start), stop])


@lower_builtin("iternext", _CounterType)
@iternext_impl(RefType.UNTRACKED)
def _count(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    place, stop = (builder.extract_value(args[0], index) for index in range(2))
    number = builder.load(place)
    builder.store(builder.add(number, I64(1), flags=["nsw"]), place)
    result.set_valid(builder.icmp_signed("<", number, stop))
    result.yield_(number)
