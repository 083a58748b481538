"""Numbers that differ between the samples, as `x.shape` holds them.

A `Size` is no real int, because Python reads an int's value without calling any of its methods, as
in `range(T)`. Its arithmetic is in `size_operators.py`.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn, SupportsIndex, final

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from .context import current, has_mode
from .errors import USE_EXACT, PaddingError, refuse
from .expression import Formula
from .places import Places

_SHOWN = 8  # samples, in an error message


class Count(int):
    """A multiple of the batch size. It tells which argument of `zeros(N, T)` is the batch."""

    samples: int

    def __mul__(self, other: int) -> int:
        if type(other) is int:
            return count_of(self.samples, self // self.samples * other)
        return int.__mul__(self, other)

    __rmul__ = __mul__

    def __radd__(self, other: int) -> int:
        """In a split method `self.seen += N` would count one sample, so the sum is marked."""
        total = int.__radd__(self, other)
        return total_of(total) if current.run is not None and current.run.alone else total

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


class Longest(int):
    """The steps of a `PackedSequence`. torch checks that `total_length=T` is no less."""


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


@final
class Size:
    """A number for each sample.

    Attributes:
        each: The samples' values. In a graph, an `Expression`: see Note [Right by construction].
        padded: The value for the batch as `filled` gives it.
        includes_batch: Whether the batch size is a factor, as in N·T. As one number, such a size
            is the sum over the samples.
        places: Where the caller had the valid positions of the input that it is computed from.
        is_dim: Whether it is the size of a tensor's dimension.
    """

    __slots__ = ("each", "includes_batch", "is_dim", "padded", "places")
    dispatch: ClassVar[Callable[..., object]]  # `dispatch.py` sets it

    def __init__(
        self,
        each: Any,
        padded: Any = None,
        includes_batch: bool = False,
        places: Places | None = None,
    ) -> None:
        self.each, self.padded = each, max(each) if padded is None else padded
        self.includes_batch, self.places, self.is_dim = includes_batch, places, False

    # Note [How torch sees a size]
    # Under `context.Mode`, torch's argument parser must accept a size wherever it accepts an int.
    # So a size claims to be a SymInt, and hides `__torch_function__`, with which it could not be
    # the first argument of `zeros(T, C)`. Without the mode, the parser must reject it, because only
    # then does it look for `__torch_function__`.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if self.kind is float:
            return _SymbolicFloat if has_mode() else float
        return _SymbolicInt if has_mode() else int

    @property
    def __torch_function__(self) -> Callable[..., object]:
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
    def guesses(self) -> tuple[float, ...]:
        """The samples' values. In a graph, typical ones: what follows from them must be checked."""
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
        """Whether one number can replace it: all samples agree, and the caller's size does too."""
        return self.constant is not None and (self.is_traced or not self.has_extra_padding)

    @property
    def has_extra_padding(self) -> bool:
        """Whether the caller's plain tensors have it larger than any sample does."""
        is_plain = self.places is not None and self.places.is_plain
        return is_plain and (self.is_traced or self.padded not in self.each)

    def without_batch(self) -> "Size":
        """Without the batch size as a factor."""
        if not self.includes_batch:
            return self
        return Size(self.each, self.padded, False, self.places)

    def tensor(self) -> Tensor:
        if self.is_traced:
            return self.each.lengths.tensor(self.each)
        return torch.from_numpy(np.array(self.each, None if self.each else np.int64))

    def value(self) -> Any:
        """As one number. It refuses if the samples differ."""
        if self.includes_batch:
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
        if self.includes_batch:
            return format(self.value(), spec)
        values = self.each[:1] if len({*self.each}) == 1 else self.each
        return "|".join([format(value, spec) for value in values])

    def __repr__(self) -> str:
        return format(self)

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[object, ...]]:
        return Size, (self.each, self.padded, self.includes_batch)

    def __hash__(self) -> int:
        return hash(self.value())

    def __index__(self) -> int:
        if not (self.includes_batch or self.is_uniform or has_mode()):
            # torch's argument parser tries this, drops the error, and then finds the override.
            raise PaddingError(f"{self._reason()}. {USE_EXACT}")
        return operator.index(self.value())

    def __int__(self) -> int:
        return int((self if self.includes_batch else computed(math.trunc, self)).value())

    def __float__(self) -> float:
        if (
            self.includes_batch and len(self.each) > 1 and has_mode()
        ):  # as in `math.sqrt(x.numel())`
            self._refuse()
        return float(self.value())

    def __array__(self, dtype: DTypeLike | None = None, copy: object = None) -> np.ndarray:
        return np.array(self.value(), dtype)

    def __bool__(self) -> bool:
        truths = set(map(bool, self.guesses))
        if len(truths) > 1 and not self.includes_batch:
            reason = "the samples disagree about a condition on their sizes or values"
            refuse(reason, USE_EXACT, is_condition=True)
        return bool(self.each) if self.is_traced else True in truths


def computed(formula: Formula, *operands: object) -> Any:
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


def holds(formula: Formula, *operands: object) -> bool:
    """Whether a condition is true for every sample."""
    condition = computed(formula, *operands)
    if type(condition) is not Size:
        return bool(condition)
    return bool(condition.each) if condition.is_traced else all(condition.each)


def without_batch_size(x: Any) -> Any:
    """A number as a batch of one would have it."""
    return x // x.samples if type(x) is Count else x.without_batch() if type(x) is Size else x


class FloatTotal(float):
    """A number of the whole batch's, such as `x.numel() + 0.5`, or `loss.item()` after the model.

    Arithmetic keeps the type, so that the result is never taken for each sample's own.
    """

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (float(self),)


class IntTotal(int):
    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


def total_of(value: object) -> Any:
    """Mark an int or a float as the whole batch's."""
    kinds: dict[type, type] = {float: FloatTotal, int: IntTotal}
    return kinds[type(value)](value) if type(value) in kinds else value


class Shape(tuple[Any, ...]):
    """A `torch.Size` that can hold a `Size`."""

    __class__ = property(lambda self: torch.Size)

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        found = tuple.__getitem__(self, index)
        return Shape(found) if type(index) is slice else found

    def __add__(self, other: object) -> "Shape":
        return Shape((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[object, ...]]:
        return Shape, (tuple(self),)

    def numel(self) -> int | Size:
        return math.prod(self)


def shape_of(sizes: Sequence[Any]) -> Any:
    return Shape(sizes) if Size in map(type, sizes) else torch.Size(sizes)
