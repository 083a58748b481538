"""A kernel's argument `a` in Numba: a pointer to packed fields, which are read as attributes."""

import functools
from collections.abc import Callable
from typing import TypeAlias

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import types
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_getattr_generic, models, register_model

from .codegen import I64
from .primitives import UnpackedType

Fields: TypeAlias = Callable[[str], Value]  # `a` in a primitive: it loads the field of that name


class ArgumentsType(UnpackedType):
    """Eight bytes a field. Passing a pointer keeps signatures, and compile times, short.

    `flags` are attributes too, but `rewriting` compiles their values in.
    """

    def __init__(
        self, name: str, fields: dict[str, types.Type], flags: dict[str, bool | str]
    ) -> None:
        self.fields, self.flags = fields, flags
        super().__init__(name)

    def unpack(self, context: BaseContext, builder: IRBuilder, value: Value) -> Fields:
        return functools.partial(_load_field, context, builder, self, value)


@register_model(ArgumentsType)
class _ArgumentsModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, arguments: ArgumentsType) -> None:
        super().__init__(manager, arguments, I64.as_pointer())


@infer_getattr
class _FieldTypes(AttributeTemplate):
    key = ArgumentsType

    def generic_resolve(self, arguments: ArgumentsType, name: str) -> types.Type | None:
        return arguments.fields.get(name)


@lower_getattr_generic(ArgumentsType)
def _load_field(
    context: BaseContext, builder: IRBuilder, arguments: ArgumentsType, base: Value, name: str
) -> Value:
    slot = builder.gep(base, [I64(list(arguments.fields).index(name))])
    kind = ir.PointerType(context.get_value_type(arguments.fields[name]))
    value = builder.load(builder.bitcast(slot, kind))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))  # hoist it out of loops
    return value
