"""Numbers that differ between the samples, as `x.shape` holds them under `exact`.

They are not ints or floats, which Python reads without asking, as in `range(T)` or `math.log(T)`.
`torch.Size` keeps a `SymInt`, and torch's functions take one wherever they take a size.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from ..context import current
from ..errors import PaddingError
from ..padding import Dim


def refuse(reason: str) -> NoReturn:
    """Have the module run again sample by sample, even if it catches the error."""
    error = PaddingError(reason)
    watcher = current.run or current.alone
    if watcher is not None:
        watcher.failure = error
    raise error


class PlainSize(int):
    """A size of a plain argument, which may be that of the batch or of a padded dimension."""

    def __mul__(self, other: Any) -> Any:
        return PlainSize(int(self) * other) if type(other) in (int, PlainSize) else NotImplemented

    __rmul__ = __mul__

    def __reduce__(self) -> Any:
        return int, (int(self),)


class Number:
    """`each` has every sample's value, and `padded` is what the padded batch would give.

    `dim` is the dimension whose size it is, if any. Outside the model it reads as `padded`.
    """

    padded: Any
    each: tuple[Any, ...]
    dim: Dim | None

    def __init__(self, padded: Any, each: tuple[Any, ...], dim: Dim | None = None) -> None:
        self.padded, self.each, self.dim = padded, each, dim

    def __repr__(self) -> str:
        return repr(self.padded) if _is_outside() else "|".join(map(repr, self.each))

    def __format__(self, spec: str) -> str:
        values = [self.padded] if _is_outside() else self.each
        return "|".join(format(value, spec) for value in values)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self), (self.padded, self.each)

    @property
    def is_uniform(self) -> bool:
        return self.each.count(self.each[0]) == len(self.each)

    def value(self) -> Any:
        """As one plain number, if the samples agree on it."""
        if _is_outside():
            return self.padded
        if current.run is None or not self.is_uniform:
            self.refuse()
        current.run.plain.note_batch_read()
        return self.each[0]

    def refuse(self) -> NoReturn:
        refuse(f"it uses a size that differs between the samples ({self}) as one number")

    @property
    def node(self) -> NoReturn:
        """What torch reads, in a call that no mode sees."""
        self.refuse()

    def __hash__(self) -> int:  # a cache would keep this batch's values for the next
        if not _is_outside():
            refuse("it uses a size of the batch as a key, as a cache does")
        return hash(self.padded)

    def __index__(self) -> int:
        return operator.index(self.value())

    def __int__(self) -> int:
        return operator.index(math.trunc(self))

    def __float__(self) -> float:
        return float(self.value())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.value(), dtype)

    def __bool__(self) -> bool:
        return _computed(operator.ne, self, 0)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __trunc__(self) -> Any:
        return _computed(math.trunc, self)

    def __round__(self, digits: int | None = None) -> Any:
        return _computed(lambda value: round(value, digits), self)


class Size(Number, torch.SymInt):
    # `isinstance(size, int)` then takes the branch that a sample alone takes.
    __class__ = property(lambda self: int)


class Ratio(Number, torch.SymFloat):
    __class__ = property(lambda self: float)


NUMBERS = (Size, Ratio)


def _is_outside() -> bool:
    return current.run is None and current.alone is None


def number(padded: Any, each: Sequence[Any], dim: Dim | None = None) -> Any:
    """A plain number where nothing differs."""
    each = tuple(each)
    if each.count(padded) == len(each):
        return padded
    kinds = set(map(type, each))
    if kinds == {bool} and each.count(each[0]) == len(each):
        return each[0]
    if kinds not in ({int}, {float}):
        refuse(f"the samples disagree about a condition on their sizes: they get {list(each)}")
    return (Size if kinds == {int} else Ratio)(padded, each, dim)


def padded_value(value: Any) -> Any:
    return value.padded if type(value) in NUMBERS else value


def _computed(operation: Callable[..., Any], *operands: Any) -> Any:
    if not all(isinstance(x, int | float | np.integer | np.floating) for x in operands):
        return NotImplemented
    run = current.run
    if _is_outside():
        return operation(*map(padded_value, operands))
    if run is None or any(type(x) in NUMBERS and len(x.each) != run.samples for x in operands):
        refuse("it uses a size that comes from another batch, or from outside its arguments")
    if PlainSize in map(type, operands):
        if operation not in _COMPARISONS:
            refuse("it computes with the size of a plain argument, which may include padding")
        return operation(*map(padded_value, operands))  # the two line up position by position
    columns = [
        x.each
        if type(x) in NUMBERS
        else [x.item() if isinstance(x, np.generic) else x] * run.samples
        for x in operands
    ]
    try:
        each = list(map(operation, *columns))
    except ArithmeticError as error:
        refuse(f"a sample's size gives {error!r}")
    try:
        padded = type(each[0])(operation(*map(padded_value, operands)))
    except (ArithmeticError, TypeError):
        padded = max(each)
    return number(padded, each)


def _method(operation: Callable[..., Any], reflected: bool = False) -> Any:
    def method(self: Number, *others: Any) -> Any:
        if operation is operator.mul and isinstance(others[0], list | tuple | str):
            return others[0] * self.value()
        return _computed(operation, *((*others, self) if reflected else (self, *others)))

    return method


_COMPARISONS = [getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")]
_BINARY = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
_define = functools.partial(setattr, Number)
for _name in _BINARY.split():
    _define(f"__{_name}__", _method(getattr(operator, f"__{_name}__")))
    _define(f"__r{_name}__", _method(getattr(operator, f"__{_name}__"), reflected=True))
for _operation in [*_COMPARISONS, operator.neg, operator.pos, abs, math.ceil, math.floor]:
    _define(f"__{_operation.__name__}__", _method(_operation))
_define("__sym_max__", _method(max))
_define("__sym_min__", _method(min))
_define("__sym_float__", _method(float))
_define("bit_length", _method(int.bit_length))
