"""A kernel's arguments in Numba: a pointer to packed fields, which are read as attributes."""

from typing import Any

from llvmlite import ir
from numba.core import types
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_getattr_generic, models, register_model

from .vectors import I64


class ArgumentsType(types.Type):
    """Eight bytes a field. Passing a pointer keeps signatures, and compile times, short.

    `flags` are attributes too, but their values are compiled in.
    """

    def __init__(self, name: str, fields: dict[str, Any], flags: dict[str, Any]) -> None:
        self.fields, self.flags = fields, flags
        super().__init__(name)


@register_model(ArgumentsType)
class _ArgumentsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, arguments: ArgumentsType) -> None:
        super().__init__(manager, arguments, I64.as_pointer())


@infer_getattr
class _Fields(AttributeTemplate):
    key = ArgumentsType

    def generic_resolve(self, arguments: ArgumentsType, name: str) -> Any:
        return arguments.fields.get(name)


@lower_getattr_generic(ArgumentsType)
def load_field(context: Any, builder: Any, arguments: ArgumentsType, base: Any, name: str) -> Any:
    slot = builder.gep(base, [I64(list(arguments.fields).index(name))])
    kind = ir.PointerType(context.get_value_type(arguments.fields[name]))
    value = builder.load(builder.bitcast(slot, kind))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))  # hoist it out of loops
    return value
