"""Small pieces of LLVM code, which primitives are made of."""

from collections.abc import Callable, Iterable

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils

LANES = 16  # the values in a vector, whatever the width of the host's registers
I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))


def vector_of(element: ir.Type, lanes: int = LANES) -> ir.VectorType:
    return ir.VectorType(element, lanes)


def constant(kind: ir.Type, number: float) -> Value:
    """`number` in a scalar type, or in every lane of a vector type."""
    return ir.Constant(kind, [number] * kind.count if isinstance(kind, ir.VectorType) else number)


def splat(builder: IRBuilder, scalar: Value, lanes: int = LANES) -> Value:
    """A vector with `scalar` in every lane."""
    blank = ir.Constant(vector_of(scalar.type, lanes), None)
    first = builder.insert_element(blank, scalar, I32(0))
    return builder.shuffle_vector(first, blank, ir.Constant(vector_of(I32, lanes), None))


def shuffled(builder: IRBuilder, lanes: Iterable[int], *vectors: Value) -> Value:
    """Those lanes of one vector, or of two that are laid end to end."""
    lanes = list(lanes)
    indices = ir.Constant(vector_of(I32, len(lanes)), lanes)
    return builder.shuffle_vector(vectors[0], vectors[-1], indices)


def suffix(kind: ir.Type) -> str:
    """How LLVM spells a type in the name of an intrinsic."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return kind.intrinsic_name


def call_llvm(
    builder: IRBuilder, name: str, result: ir.Type, *args: Value, fastmath: Iterable[str] = ()
) -> Value:
    """Call one of LLVM's intrinsics."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, args, fastmath=fastmath)


def branch(
    builder: IRBuilder, test: Value, usual: Callable[[], Value], rare: Callable[[], Value]
) -> Value:
    """Emit `usual() if test else rare()`. Both may return None."""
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


def opaque(builder: IRBuilder, value: Value) -> Value:
    """The same integer or x86 register, passed through empty assembly so LLVM cannot trace it.

    Otherwise LLVM keeps a counter for every address that depends on a loop's index, far more than
    there are registers, and merges cheap shuffles into slow ones.
    """
    register = "x" if isinstance(value.type, ir.VectorType) else "r"
    identity = ir.FunctionType(value.type, [value.type])
    call = builder.asm(identity, "", f"={register},0", [value], side_effect=False)
    for attribute in "readnone", "nounwind":
        call.attributes.add(attribute)
    return call


def fenced(builder: IRBuilder, vector: Value) -> Value:
    """The same vector, which LLVM will not fold into the instructions that make or use it."""
    kind = vector.type
    if isinstance(kind.element, ir.IntType):  # the fence takes only floats
        kind = vector_of(ir.FloatType(), kind.count * kind.element.width // 32)
    name = f"llvm.arithmetic.fence.{suffix(kind)}"
    fence = call_llvm(builder, name, kind, builder.bitcast(vector, kind))
    return builder.bitcast(fence, vector.type)


def hoisted(builder: IRBuilder, kind: ir.VectorType, number: float) -> Value:
    """A `constant` that is made before any loop. LLVM would load a plain one at every use."""
    with builder.goto_entry_block():
        return fenced(builder, constant(kind, number))
