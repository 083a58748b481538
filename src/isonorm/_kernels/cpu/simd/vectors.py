"""An explicit vector type for Numba, with arithmetic.

LLVM's auto-vectorizer will not reorder a floating-point sum, and gives up on loops with several
of them. A vector type leaves it nothing to decide: it only splits each vector into whatever
registers the host has.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

LANES = 16
I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))


class VectorType(types.Type):
    """`LANES` values of float32 or float64, or the booleans that compare them."""

    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Vector[{element}]")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, lanes_of(manager[vector.element].get_value_type()))


def lanes_of(element: Any, lanes: int = LANES) -> Any:
    return ir.VectorType(element, lanes)


def splat(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    blank = ir.Constant(lanes_of(scalar.type, lanes), None)
    first = builder.insert_element(blank, scalar, I32(0))
    return builder.shuffle_vector(first, blank, ir.Constant(lanes_of(I32, lanes), None))


def picked(builder: Any, lanes: Iterable[int], *vectors: Any) -> Any:
    """Those lanes of one vector, or of two that are laid end to end."""
    lanes = list(lanes)
    return builder.shuffle_vector(
        vectors[0], vectors[-1], ir.Constant(lanes_of(I32, len(lanes)), lanes)
    )


def constant(like: Any, number: float) -> Any:
    """`number` in the scalar or vector type `like`."""
    return ir.Constant(like, [number] * like.count if isinstance(like, ir.VectorType) else number)


def call_llvm(builder: Any, name: str, result: Any, *args: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, args, **options)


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


def hidden(builder: Any, value: Any) -> Any:
    """The same integer or x86 register, of which LLVM can no longer tell where it comes from.

    It would keep a counter for every address that depends on a loop's index, far more than there
    are registers, and it would merge cheap shuffles into dear ones.
    """
    register = "x" if isinstance(value.type, ir.VectorType) else "r"
    identity = ir.FunctionType(value.type, [value.type])
    call = builder.asm(identity, "", f"={register},0", [value], side_effect=False)
    for attribute in "readnone", "nounwind":
        call.attributes.add(attribute)
    return call


def fenced(builder: Any, vector: Any) -> Any:
    """The same vector, which LLVM will not fold into the instructions that make or use it."""
    kind = vector.type
    if isinstance(kind.element, ir.IntType):  # the fence takes only floats
        kind = lanes_of(ir.FloatType(), kind.count * kind.element.width // 32)
    name = f"llvm.arithmetic.fence.{suffix(kind)}"
    fence = call_llvm(builder, name, kind, builder.bitcast(vector, kind))
    return builder.bitcast(fence, vector.type)


def held(builder: Any, like: Any, number: float) -> Any:
    """A `constant` for a loop that has many. LLVM would fetch each again at every use."""
    with builder.goto_entry_block():
        return fenced(builder, constant(like, number))


def suffix(kind: Any) -> str:
    """How LLVM spells a type in the name of an intrinsic."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return kind.intrinsic_name


def as_vector(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
    """Broadcast a scalar, or change a vector's precision."""
    if not isinstance(given, VectorType):
        return splat(builder, context.cast(builder, value, given, wanted.element))
    if given == wanted:
        return value
    convert = builder.fpext if wanted.element == types.float64 else builder.fptrunc
    return convert(value, context.get_value_type(wanted))


def define(function: Any, resolve: Callable[..., Any], emit: Any, *patterns: Any) -> None:
    """Teach Numba a function: `resolve` maps argument types to the result's, or to None.

    Unlike `numba.extending.overload` this compiles nothing per operator, which would take longer
    than the kernels themselves.
    """

    class Typing(AbstractTemplate):
        def generic(self, args: Any, kwargs: Any) -> Any:
            args = tuple(map(types.unliteral, args))
            result = resolve(*args)
            return None if result is None else result(*args)

    infer_global(function)(Typing)
    for pattern in patterns:
        lower_builtin(function, *pattern)(emit)


def widest(*operands: Any) -> VectorType | None:
    """Vectors promote each other. A scalar takes the vector's precision, as it does in torch."""
    vectors = [operand for operand in operands if isinstance(operand, VectorType)]
    if vectors and all(isinstance(operand, VectorType | types.Number) for operand in operands):
        return max(vectors, key=lambda vector: vector.element.bitwidth)
    return None


OPERAND_PAIRS = (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)


def _define_arithmetic(instruction: str, *functions: Any) -> None:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = (
            as_vector(context, builder, value, given, signature.return_type)
            for value, given in zip(args, signature.args, strict=True)
        )
        # `contract` fuses a multiply with an add. Nothing is reassociated.
        return getattr(builder, instruction)(left, right, flags=["contract"])

    for function in functions:
        define(function, widest, emit, *OPERAND_PAIRS)


_define_arithmetic("fadd", operator.add, operator.iadd)
_define_arithmetic("fsub", operator.sub, operator.isub)
_define_arithmetic("fmul", operator.mul, operator.imul)
_define_arithmetic("fdiv", operator.truediv)


@intrinsic
def wide(_: Any, value: Any) -> Any:
    """A vector or a scalar as a float64 vector."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return as_vector(context, builder, args[0], signature.args[0], signature.return_type)

    return VectorType(types.float64)(value), emit


@intrinsic
def unfused(_: Any, product: Any) -> Any:
    """The same vector, rounded before anything is added to it."""
    return product(product), lambda context, builder, signature, args: fenced(builder, args[0])


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of a vector's lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = args[0].type
        name = f"llvm.vector.reduce.fadd.{suffix(kind)}"
        start = kind.element(-0.0)
        return call_llvm(builder, name, kind.element, start, args[0], fastmath=["reassoc"])

    return vector.element(vector), emit


@intrinsic
def both_totals(_: Any, first: Any, second: Any) -> Any:
    """The `total` of two vectors, which share most of the steps."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        half = LANES // 2
        low = [*range(half), *range(LANES, LANES + half)]
        high = [lane + half for lane in low]
        sums = builder.fadd(picked(builder, low, *args), picked(builder, high, *args))
        for bit in reversed(range(half.bit_length() - 1)):
            partners = (lane ^ 1 << bit for lane in range(LANES))
            sums = builder.fadd(sums, picked(builder, partners, sums))
        totals = [builder.extract_element(sums, I32(lane)) for lane in (0, half)]
        return context.make_tuple(builder, signature.return_type, totals)

    return types.UniTuple(first.element, 2)(first, second), emit
