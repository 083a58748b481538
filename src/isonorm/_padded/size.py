"""Numbers that differ between the samples, as `x.shape` holds them.

A `Size` is no real int, because Python reads an int without asking it, as in `range(T)`.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch
from torch import Tensor

from .context import current, has_mode
from .errors import USE_EXACT, PaddingError, refuse
from .expression import BINARY, Formula, least, most
from .places import Places

_NUMBERS = (int, float, np.integer, np.floating)
_SHOWN = 8
_ORDERINGS = (operator.lt, operator.le, operator.gt, operator.ge)


class Count(int):
    """A multiple of the batch size. It tells which argument of `zeros(N, T)` is the batch."""

    samples: int

    def __mul__(self, other: Any) -> Any:
        if type(other) is int:
            return count_of(self.samples, self // self.samples * other)
        return int.__mul__(self, other)

    __rmul__ = __mul__

    def __radd__(self, other: Any) -> Any:
        """A split method cannot count its samples, as `self.seen += N` would."""
        total = int.__radd__(self, other)
        return total_of(total) if current.run is not None and current.run.alone else total

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


class Longest(int):
    """The steps of a packed sequence. torch checks that `total_length=T` is no less."""


def count_of(samples: int, factor: int = 1) -> int:
    if factor <= 0:
        return samples * factor
    count = Count(samples * factor)
    count.samples = samples
    return count


class _SymbolicInt(int, torch.SymInt):  # type: ignore[misc]
    pass


class _SymbolicFloat(float, torch.SymFloat):  # type: ignore[misc]
    pass


class Size:
    """A number for each sample.

    Attributes:
        each: The samples' values. In a graph, an `Expression`: see Note [Right by construction].
        padded: The value for the batch as `filled` gives it.
        joined: Whether the batch size is a factor, as in N·T. As one number it is then their sum.
        places: Where the caller had the positions of the input that it is computed from.
        is_dim: Whether it is the size of a tensor's dimension.
    """

    __slots__ = ("each", "is_dim", "joined", "padded", "places")
    dispatch: ClassVar[Callable[..., Any]]

    def __init__(
        self,
        each: Any,
        padded: Any = None,
        joined: bool = False,
        places: Places | None = None,
    ) -> None:
        self.each, self.padded = each, max(each) if padded is None else padded
        self.joined, self.places, self.is_dim = joined, places, False

    # Note [How torch sees a size]
    # Under the mode, torch's argument parser must accept a size wherever it accepts an int, which
    # it does for a SymInt. Without the mode, the parser must reject it, because only then does it
    # look for `__torch_function__`. An object with that method cannot begin `zeros(T, C)`.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if self.kind is float:
            return _SymbolicFloat if has_mode() else float
        return _SymbolicInt if has_mode() else int

    @property
    def __torch_function__(self) -> Callable[..., Any]:
        if has_mode():
            raise AttributeError("__torch_function__")
        return Size.dispatch

    @property
    def node(self) -> NoReturn:
        """What torch reads of a SymInt, in a call that no mode sees."""
        self._refuse()

    @property
    def is_traced(self) -> bool:
        return type(self.each) is not tuple

    @property
    def guesses(self) -> tuple[Any, ...]:
        """Typical values, from which to guess what must then be checked."""
        return self.each.guesses if self.is_traced else self.each

    @property
    def kind(self) -> type:
        return type(self.guesses[0])

    @property
    def constant(self) -> Any:
        """The value that all samples have, or None."""
        if self.is_traced:
            return self.each.constant()
        return self.each[0] if self.each.count(self.each[0]) == len(self.each) else None

    @property
    def is_uniform(self) -> bool:
        """Whether it can be used as a plain number, which would forget a plain call's padding."""
        return self.constant is not None and (self.is_traced or not self.has_spare)

    @property
    def has_spare(self) -> bool:
        """Whether the caller's plain tensors have it larger than any sample does."""
        is_plain = self.places is not None and self.places.is_plain
        return is_plain and (self.is_traced or self.padded not in self.each)

    def own(self) -> "Size":
        """Without the batch size as a factor."""
        if not self.joined:
            return self
        return Size(self.each, self.padded, False, self.places)

    def tensor(self) -> Tensor:
        if self.is_traced:
            return self.each.lengths.tensor(self.each)
        return torch.from_numpy(np.array(self.each, None if self.each else np.int64))

    def value(self) -> Any:
        """As one plain number, if there is one."""
        if self.joined:
            return self.each.lengths.total(self.each) if self.is_traced else sum(self.each)
        if not self.is_uniform:
            self._refuse()
        return self.guesses[0]

    def _reason(self) -> str:
        shown = "|".join(map(str, self.guesses[:_SHOWN])) + "|..." * (len(self.each) > _SHOWN)
        shown = "" if self.is_traced else f" ({shown})"
        return f"a size that differs between the samples{shown} is used as one number"

    def _refuse(self) -> NoReturn:
        refuse(self._reason(), USE_EXACT)

    def __format__(self, spec: str) -> str:
        if self.is_traced:
            return "?"
        if self.joined:
            return format(self.value(), spec)
        values = self.each[:1] if len({*self.each}) == 1 else self.each
        return "|".join([format(value, spec) for value in values])

    def __repr__(self) -> str:
        return format(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Size, (self.each, self.padded, self.joined)

    def __hash__(self) -> int:
        return hash(self.value())

    def __index__(self) -> int:
        if not (self.joined or self.is_uniform or has_mode()):
            # torch's argument parser tries this, drops the error, and then finds the override.
            raise PaddingError(f"{self._reason()}. {USE_EXACT}")
        return operator.index(self.value())

    def __int__(self) -> int:
        return int((self if self.joined else computed(math.trunc, self)).value())

    def __float__(self) -> float:
        if self.joined and len(self.each) > 1 and has_mode():  # as in `math.sqrt(x.numel())`
            self._refuse()
        return float(self.value())

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.value(), dtype)

    def __bool__(self) -> bool:
        truths = set(map(bool, self.guesses))
        if len(truths) > 1 and not self.joined:
            refuse(
                "the samples disagree about a condition on their sizes or values", USE_EXACT, True
            )
        return bool(self.each) if self.is_traced else True in truths

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return _arithmetic(operator.floordiv, self, other), _arithmetic(operator.mod, self, other)

    def __round__(self, digits: int | None = None) -> Any:
        return _arithmetic(lambda value: round(value, digits), self)


def computed(formula: Formula, *operands: Any) -> Any:
    """`formula` of each sample's values. It is a `Size` if any operand is."""
    sizes = [x for x in operands if type(x) is Size]
    if not sizes:
        return formula(*operands)
    first, count = sizes[0].each, len(sizes[0].each)
    if any(len(size.each) != count for size in sizes):
        refuse(f"sizes from batches of different sizes are combined ({sizes})", USE_EXACT)
    if type(first) is tuple:
        columns = [x.each if type(x) is Size else (x,) * count for x in operands]
        each = tuple(map(formula, *columns))
    else:
        each = first.lengths.computed(formula, *[getattr(x, "each", x) for x in operands])
    padded = formula(*[x.padded if type(x) is Size else x for x in operands])
    places = next((size.places for size in sizes if size.places is not None), None)
    return Size(each, padded, False, places)


def holds(formula: Formula, *operands: Any) -> bool:
    """Whether a condition is true for every sample."""
    condition = computed(formula, *operands)
    if type(condition) is not Size:
        return bool(condition)
    return bool(condition.each) if condition.is_traced else all(condition.each)


def _arithmetic(operation: Formula, *operands: Any) -> Any:
    """An operator of Python's. Its result is a plain number where that loses nothing."""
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
    return type(x) is Count or (type(x) is Size and x.joined)


def without_batch_size(x: Any) -> Any:
    """A number as a batch of one would have it."""
    return x // x.samples if type(x) is Count else x.own() if type(x) is Size else x


def _with_batch_size(operation: Formula, operands: tuple[Any, ...]) -> Any:
    """The batch size stays a factor through products, and cancels in quotients."""
    has, own = list(map(_has_batch_size, operands)), list(map(without_batch_size, operands))
    is_quotient = operation in (operator.floordiv, operator.truediv)
    if has == [True, True] and (is_quotient or operation in (operator.eq, operator.ne)):
        if is_quotient or Count not in map(type, operands):
            return _arithmetic(operation, *own)
    elif (operation is operator.mul and type(own[has.index(False)] + 0) in (int, Size)) or (
        operation is operator.floordiv and has[0] and holds(lambda a, b: a % b < 1, *own)
    ):
        result = computed(operation, *own)
        result.joined = True
        return result
    others = [x for x, joins in zip(operands, has, strict=True) if not joins]
    if Size in map(type, others) and (Count not in map(type, operands) or is_quotient):
        return _arithmetic(operation, *own)  # as in `x.sum().item() / x.numel()`
    plain = [
        (x.value() if type(x) is Size else int(x)) if joins else x
        for x, joins in zip(operands, has, strict=True)
    ]
    if Size in map(type, plain):
        return _arithmetic(operation, *plain)
    is_sum = any(type(x) is Size and len(x.each) > 1 for x in operands)
    return total_of(operation(*plain)) if is_sum else operation(*plain)


def _method(operation: Formula, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Size, *others: Any) -> Any:
        if operation is operator.mul and isinstance(others[0], list | tuple | str):
            return others[0] * self.value()
        return _arithmetic(operation, *((*others, self) if reflected else (self, *others)))

    return method


class FloatTotal(float):
    """A number of the whole batch's, such as `x.numel() + 0.5`, or `loss.item()` after the model.

    It remembers that through arithmetic, so that it is never taken for each sample's own.
    """

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (float(self),)


class IntTotal(int):
    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


def total_of(value: Any) -> Any:
    kinds: dict[type, type] = {float: FloatTotal, int: IntTotal}
    return kinds[type(value)](value) if type(value) in kinds else value


def _total_method(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: total_of(method(*operands))


_TOTAL_FORMS = ["__neg__", "__abs__"]
for _name in BINARY:
    _operation = getattr(operator, f"__{_name}__")
    for _form, _reflected in (f"__{_name}__", False), (f"__r{_name}__", True):
        setattr(Size, _form, _method(_operation, _reflected))
        _TOTAL_FORMS.append(_form)
for _total, _base in (FloatTotal, float), (IntTotal, int):
    for _form in _TOTAL_FORMS:
        if hasattr(_base, _form):
            setattr(_total, _form, _total_method(getattr(_base, _form)))
for _operation in (
    *(*_ORDERINGS, operator.eq, operator.ne, operator.neg, operator.pos),
    *(abs, math.ceil, math.floor, math.trunc),
):
    setattr(Size, f"__{_operation.__name__}__", _method(_operation))
_OTHERS: dict[str, Formula] = {
    "__sym_max__": most,
    "__sym_min__": least,
    "__sym_float__": float,
    "bit_length": int.bit_length,
}
for _form, _operation in _OTHERS.items():
    setattr(Size, _form, _method(_operation))


class Shape(tuple[Any, ...]):
    """A `torch.Size` that can hold a `Size`."""

    __class__ = property(lambda self: torch.Size)

    def __getitem__(self, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return Shape(found) if type(index) is slice else found

    def __add__(self, other: Any) -> Any:
        return Shape((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Shape, (tuple(self),)

    def numel(self) -> Any:
        return math.prod(self)


def shape_of(sizes: Sequence[Any]) -> Any:
    return Shape(sizes) if Size in map(type, sizes) else torch.Size(sizes)
