"""A kernel's arguments: a NamedTuple in Python, and a pointer to its packed fields in Numba.

A field is annotated as `int`, `float` or one of the pointer kinds below. Python fills a pointer
field with a dense CPU tensor, scratch memory or None.
"""

from typing import Annotated, Any, TypeAlias, get_args

from llvmlite import ir
from numba.core import types
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_getattr_generic, models, register_model

from .formats import COMPUTED
from .pointers import PointerType
from .vectors import I64

Pointer: TypeAlias = Any
Data: TypeAlias = Annotated[Pointer, "data"]  # the dtype that the kernel is compiled for
Real: TypeAlias = Annotated[Pointer, "real"]  # the precision that dtype is computed in
Doubles: TypeAlias = Annotated[Pointer, "float64"]
Integers: TypeAlias = Annotated[Pointer, "int64"]
Flags: TypeAlias = Annotated[Pointer, "bool"]


def field_types(fields: type, dtype: str) -> dict[str, Any]:
    """The Numba type of each field of the NamedTuple `fields`, in a kernel for `dtype`."""

    def resolve(annotation: Any) -> Any:
        if annotation in (int, bool, float):
            return types.float64 if annotation is float else types.int64
        kind = get_args(annotation)[1]
        return PointerType({"data": dtype, "real": COMPUTED[dtype].name}.get(kind, kind))

    return {name: resolve(annotation) for name, annotation in fields.__annotations__.items()}


class ArgumentsType(types.Type):
    """Eight bytes a field. Passing a pointer keeps signatures, and compile times, short."""

    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        self.fields = fields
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
def _load_field(context: Any, builder: Any, arguments: ArgumentsType, base: Any, name: str) -> Any:
    slot = builder.gep(base, [I64(list(arguments.fields).index(name))])
    kind = ir.PointerType(context.get_value_type(arguments.fields[name]))
    value = builder.load(builder.bitcast(slot, kind))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))  # hoist it out of loops
    return value
