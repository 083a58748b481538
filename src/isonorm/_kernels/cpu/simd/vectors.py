"""An explicit vector type for Numba, with its operators and reductions.

LLVM's auto-vectorizer will not reorder a floating-point sum, and gives up on loops with several
of them. A vector type leaves it nothing to decide: it only splits each vector into whatever
registers the host has.
"""

import operator
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Signature
from numba.extending import lower_cast, models, register_model

from .codegen import I32, LANES, call_llvm, fenced, shuffled, splat, suffix, vector_of
from .primitives import define, primitive, same_type


class Vector:
    """`LANES` values of float32 or float64, or the booleans that compare them.

    Operators work lane by lane. This class only annotates kernels: Numba uses `VectorType`.
    """

    def _by_lane(self, other: "Vector | float", /) -> "Vector":
        raise NotImplementedError

    __add__ = __sub__ = __mul__ = __truediv__ = _by_lane
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _by_lane
    __lt__ = __le__ = __gt__ = __ge__ = __and__ = __or__ = _by_lane

    def __eq__(self, other: object, /) -> Any:  # a Vector too, but `object` promises a bool
        raise NotImplementedError


class VectorType(types.Type):
    def __init__(self, element: types.Type) -> None:
        self.element = element
        super().__init__(f"Vector[{element}]")


BOOLEANS, DOUBLES = VectorType(types.boolean), VectorType(types.float64)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: VectorType) -> None:
        super().__init__(manager, vector, vector_of(manager[vector.element].get_value_type()))


@lower_cast(types.Number, VectorType)
@lower_cast(VectorType, VectorType)
def _to_vector(
    context: BaseContext, builder: IRBuilder, given: types.Type, wanted: VectorType, value: Value
) -> Value:
    """Broadcast a scalar, or change a vector's precision, where a signature asks for that."""
    if not isinstance(given, VectorType):
        return splat(builder, context.cast(builder, value, given, wanted.element))
    convert = builder.fpext if wanted == DOUBLES else builder.fptrunc
    return convert(value, context.get_value_type(wanted))


def widest(*operands: types.Type) -> VectorType | None:
    """Vectors promote each other. A scalar takes the vector's precision, as it does in torch."""
    vectors = [operand for operand in operands if isinstance(operand, VectorType)]
    if vectors and all(isinstance(operand, VectorType | types.Number) for operand in operands):
        return max(vectors, key=lambda vector: vector.element.bitwidth)
    return None


def _arithmetic_type(left: types.Type, right: types.Type) -> Signature | None:
    kind = widest(left, right)
    return kind and kind(kind, kind)


def _comparison_type(left: types.Type, right: types.Type) -> Signature | None:
    kind = widest(left, right)
    return kind and BOOLEANS(kind, kind)


def _logic_type(left: types.Type, right: types.Type) -> Signature | None:
    return BOOLEANS(left, right) if left == right == BOOLEANS else None


def _define_arithmetic(instruction: str, *functions: object) -> None:
    def emit(builder: IRBuilder, left: Value, right: Value) -> Value:
        # `contract` fuses a multiply with an add. Nothing is reassociated.
        return getattr(builder, instruction)(left, right, flags=["contract"])

    for function in functions:
        define(function, _arithmetic_type, emit, VectorType, VectorType)


def _define_comparison(symbol: str, function: object) -> None:
    def emit(builder: IRBuilder, left: Value, right: Value) -> Value:
        return builder.fcmp_ordered(symbol, left, right)

    define(function, _comparison_type, emit, VectorType, VectorType)


_define_arithmetic("fadd", operator.add, operator.iadd)
_define_arithmetic("fsub", operator.sub, operator.isub)
_define_arithmetic("fmul", operator.mul, operator.imul)
_define_arithmetic("fdiv", operator.truediv)
_define_comparison("<", operator.lt)
_define_comparison(">", operator.gt)
_define_comparison("==", operator.eq)
_define_comparison("<=", operator.le)
_define_comparison(">=", operator.ge)
define(operator.and_, _logic_type, IRBuilder.and_, VectorType, VectorType)
define(operator.or_, _logic_type, IRBuilder.or_, VectorType, VectorType)


@primitive(lambda value: DOUBLES(DOUBLES))
def wide(builder: IRBuilder, value: Value) -> Value:
    """A vector or a scalar as a float64 vector. The signature does the conversion."""
    return value


@primitive(same_type)
def unfused(builder: IRBuilder, product: Value) -> Value:
    """The same vector, rounded before anything is added to it."""
    return fenced(builder, product)


@primitive(lambda condition: types.boolean(condition))
def every(builder: IRBuilder, condition: Value) -> Value:
    """Whether a condition holds in every lane."""
    flags = builder.bitcast(condition, ir.IntType(LANES))
    return builder.icmp_signed("==", flags, flags.type(-1))


@primitive(lambda vector: vector.element(vector))
def largest(builder: IRBuilder, vector: Value) -> Value:
    """The largest of a vector's lanes, none of which is NaN."""
    name = f"llvm.vector.reduce.fmax.{suffix(vector.type)}"
    return call_llvm(builder, name, vector.type.element, vector, fastmath=["nnan", "nsz"])


@primitive(lambda vector: vector.element(vector))
def total(builder: IRBuilder, vector: Value) -> Value:
    """The sum of a vector's lanes."""
    name, element = f"llvm.vector.reduce.fadd.{suffix(vector.type)}", vector.type.element
    return call_llvm(builder, name, element, element(-0.0), vector, fastmath=["reassoc"])


@primitive(lambda first, second: types.UniTuple(first.element, 2)(first, second))
def both_totals(builder: IRBuilder, first: Value, second: Value) -> Value:
    """The `total` of each of two vectors. After the first step, both fit in one vector."""
    half = LANES // 2
    low = [*range(half), *range(LANES, LANES + half)]
    high = [lane + half for lane in low]
    sums = builder.fadd(*(shuffled(builder, lanes, first, second) for lanes in (low, high)))
    for bit in reversed(range(half.bit_length() - 1)):
        partners = (lane ^ 1 << bit for lane in range(LANES))
        sums = builder.fadd(sums, shuffled(builder, partners, sums))
    totals = [builder.extract_element(sums, I32(lane)) for lane in (0, half)]
    return cgutils.pack_array(builder, totals)
