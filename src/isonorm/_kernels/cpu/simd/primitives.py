"""Primitives: functions that kernels can call, and that are written as LLVM instructions.

A primitive runs once, while a kernel is compiled. It gets an `IRBuilder` and the LLVM values of its
arguments, emits instructions, and returns the value of its result. Kernels call it without the
builder. Unlike `numba.extending.overload`, this has Numba compile nothing for each operator, which
would take longer than the kernels themselves.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite.ir import IRBuilder, Value
from numba.core import types
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing.templates import AbstractTemplate, Signature, infer_global
from numba.extending import lower_builtin, models

# From the Numba types of a call's arguments to its signature, or to None if it does not apply.
# Numba spells a signature `result(*arguments)`, and casts each argument to its type in there.
Typer: TypeAlias = Callable[..., Signature | None]
Emitter: TypeAlias = Callable[..., Value | None]


class UnpackedType(types.Type):
    """A Numba type whose values reach a primitive as a Python object, not as one LLVM value."""

    def unpack(self, context: BaseContext, builder: IRBuilder, value: Value) -> object:
        raise NotImplementedError


class StructModel(models.StructModel):
    """Stores a Numba type that lists its `members` as an LLVM struct."""

    def __init__(self, manager: DataModelManager, kind: types.Type) -> None:
        super().__init__(manager, kind, kind.members)


def define(function: object, typer: Typer, emit: Emitter, *pattern: type[types.Type]) -> None:
    """Teach Numba a function or an operator, for arguments whose types match `pattern`."""

    class Typing(AbstractTemplate):
        key = function

        def generic(self, args: tuple[types.Type, ...], kwargs: object) -> Signature | None:
            return typer(*map(types.unliteral, args))

    @lower_builtin(function, *pattern)
    def lower(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: list[Value]
    ) -> Value | None:
        operands = (
            kind.unpack(context, builder, value) if isinstance(kind, UnpackedType) else value
            for kind, value in zip(signature.args, args, strict=True)
        )
        return emit(builder, *operands)

    infer_global(function, types.Function(Typing))


def primitive(typer: Typer) -> Callable[[Emitter], Callable[..., Any]]:
    """A decorator that makes a function a primitive. Other primitives can still call it."""

    def register(emit: Emitter) -> Emitter:
        define(emit, typer, emit, types.VarArg(types.Any))
        return emit

    return register


def same_type(value: types.Type) -> Signature:
    """The typer of a function of one argument, whose result has that argument's type."""
    return value(value)
