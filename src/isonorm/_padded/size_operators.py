"""Python's operators for `Size`, and for the numbers of the whole batch's."""

import math
import operator
from typing import Any

import numpy as np

from .expression import BINARY, Formula, least, most
from .size import (
    Count,
    FloatTotal,
    IntTotal,
    Longest,
    Size,
    computed,
    holds,
    total_of,
    without_batch_size,
)

_NUMBERS = (int, float, np.integer, np.floating)
_ORDERINGS = (operator.lt, operator.le, operator.gt, operator.ge)


def _arithmetic(operation: Formula, *operands: Any) -> object:
    """The result is an ordinary number where that loses nothing, as for `T - T` or `T > 0`."""
    if not all(isinstance(x, _NUMBERS) for x in operands):
        return NotImplemented
    operands = tuple([x.item() if isinstance(x, np.generic) else x for x in operands])
    if operation is operator.lt and type(operands[1]) is Longest:
        return operands[0].padded < operands[1]
    if any(map(_has_batch_size, operands)):
        return _with_batch_size(operation, operands)
    result = computed(operation, *operands)
    if result.is_traced and operation in _ORDERINGS:  # a graph takes the example's branch
        return bool(result.each)
    value = result.constant
    if value is None or type(value) is bool:
        return result if value is None else value
    varied = any(type(x) is Size and not x.is_uniform for x in operands)
    return value if varied and (result.is_traced or value == result.padded) else result


def _has_batch_size(x: object) -> bool:
    return type(x) is Count or (type(x) is Size and x.includes_batch)


def _with_batch_size(operation: Formula, operands: tuple[Any, ...]) -> object:
    """The batch size stays a factor through products, and cancels in quotients."""
    has, alone = list(map(_has_batch_size, operands)), list(map(without_batch_size, operands))
    is_quotient = operation in (operator.floordiv, operator.truediv)
    if has == [True, True] and (is_quotient or operation in (operator.eq, operator.ne)):
        if is_quotient or Count not in map(type, operands):
            return _arithmetic(operation, *alone)
    elif (operation is operator.mul and type(alone[has.index(False)] + 0) in (int, Size)) or (
        operation is operator.floordiv and has[0] and holds(lambda a, b: a % b < 1, *alone)
    ):
        result = computed(operation, *alone)
        result.includes_batch = True
        return result
    others = [x for x, has_it in zip(operands, has, strict=True) if not has_it]
    if Size in map(type, others) and (Count not in map(type, operands) or is_quotient):
        return _arithmetic(operation, *alone)  # as in `x.sum().item() / x.numel()`
    # Anything else is computed from the whole batch's numbers.
    whole = [
        (x.value() if type(x) is Size else int(x)) if has_it else x
        for x, has_it in zip(operands, has, strict=True)
    ]
    if Size in map(type, whole):
        return _arithmetic(operation, *whole)
    is_sum = any(type(x) is Size and len(x.each) > 1 for x in operands)
    return total_of(operation(*whole)) if is_sum else operation(*whole)


def _method(operation: Formula, reflected: bool = False) -> Formula:
    def method(self: Size, *others: object) -> object:
        if operation is operator.mul and isinstance(others[0], list | tuple | str):
            return others[0] * self.value()
        return _arithmetic(operation, *((*others, self) if reflected else (self, *others)))

    return method


def _total_method(method: Formula) -> Formula:
    return lambda *operands: total_of(method(*operands))


def _divmod(size: Size, other: object) -> tuple[object, object]:
    return _arithmetic(operator.floordiv, size, other), _arithmetic(operator.mod, size, other)


def _round(size: Size, digits: int | None = None) -> object:
    return _arithmetic(lambda value: round(value, digits), size)


_UNARY: list[Formula] = [operator.neg, operator.pos, abs, math.ceil, math.floor, math.trunc]
_BINARY = {
    f"__{'r' * reflected}{name}__": _method(getattr(operator, f"__{name}__"), reflected)
    for name in BINARY
    for reflected in (False, True)
}
_METHODS: dict[str, Formula] = {
    **_BINARY,
    **{f"__{f.__name__}__": _method(f) for f in (*_UNARY, *_ORDERINGS, operator.eq, operator.ne)},
    "__divmod__": _divmod,
    "__round__": _round,
    "__sym_max__": _method(most),
    "__sym_min__": _method(least),
    "__sym_float__": _method(float),
    "bit_length": _method(int.bit_length),
}
for _name, _function in _METHODS.items():
    setattr(Size, _name, _function)
for _total, _base in (FloatTotal, float), (IntTotal, int):
    for _name in "__neg__", "__abs__", *_BINARY:
        if hasattr(_base, _name):
            setattr(_total, _name, _total_method(getattr(_base, _name)))
