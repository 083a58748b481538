"""A call of one of torch's functions: its name, the values in its arguments, and what it writes.

The *values* of a call are the tensors and `Size`s in its arguments, also inside lists and slices.
A value's index among them is its *slot*.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._internals.operators import arguments_of

from .size import Count, Size

Function: TypeAlias = Callable[..., Any]
Arguments: TypeAlias = Sequence[Any]
Keywords: TypeAlias = Mapping[str, Any]
Values: TypeAlias = list[Tensor | Size]

_ATOMS = frozenset({int, float, bool, str, type(None)})
_VALUES = (Tensor, Size, Count)
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul"
_WRITERS = {"__setitem__", *[f"__i{name}__" for name in _OPERATORS.split()]}
_KEEP_VALUES = ("requires_grad_", "share_memory_", "detach_")
_RUNNING = ("running_mean", "running_var", "mean", "var", "batches")
# torch's names for a first parameter. `where` and `searchsorted` have `input` as their second.
_FIRST = ("condition", "sorted_sequence", "input", "self", "x", "a", "x1", "elements", "element")
_NATIVE_NORM = ("input", "weight", "bias", "running_mean", "running_var", "training")


def name_of(function: Function) -> str:
    name = getattr(function, "__name__", None) or getattr(function, "name", repr(function))
    return getattr(function, "__self__").__name__ if name in ("__get__", "__set__") else name  # noqa: B009


def mapped(replace: Function, value: Any) -> Any:
    """`value`, with `replace` of each tensor, `Size` and `Count` in it."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if issubclass(kind, _VALUES):
        return replace(value)
    if kind is slice:
        return slice(*mapped(replace, (value.start, value.stop, value.step)))
    if issubclass(kind, tuple | list):
        items = [mapped(replace, item) for item in value]
        return items if kind is list else getattr(kind, "_make", tuple)(items)
    return value


def replaced(
    replace: Function, args: Arguments, kwargs: Keywords
) -> tuple[list[Any], dict[str, Any]]:
    return [mapped(replace, x) for x in args], {k: mapped(replace, x) for k, x in kwargs.items()}


def values_in(*items: object) -> list[Any]:
    values: list[object] = []
    mapped(values.append, items)
    return [value for value in values if type(value) is not Count]


def with_values(
    args: Arguments, kwargs: Keywords, values: Iterable[object]
) -> tuple[Arguments, Keywords]:
    """The arguments with other values in their slots."""
    others = iter(values)
    return replaced(lambda x: x if type(x) is Count else next(others), args, kwargs)


class Effects(NamedTuple):
    """What a function does besides returning a value."""

    parameters: tuple[str, ...]
    in_place: bool  # whether it always writes to its first argument
    mutated: tuple[str, ...]  # the parameters that an operator's schema says it writes
    is_norm: bool  # whether it may update running statistics
    is_loss: bool
    is_irreversible: bool  # whether it is a collective or a backward, which a split cannot undo
    is_pure: bool  # whether none of this applies, so that a call can only write to `out`

    def named(self, args: Arguments, kwargs: Keywords) -> dict[str, Any]:
        return {**dict(zip(self.parameters, args, strict=False)), **kwargs}

    def first_in(self, kwargs: Keywords) -> str | None:
        """The keyword of the first parameter, in a call without positional arguments."""
        return next((name for name in self.parameters[:1] or _FIRST if name in kwargs), None)

    def sees_all_samples(self, args: Arguments, kwargs: Keywords) -> bool:
        """Whether it is a loss that is reduced, or a batch norm in training."""
        named = self.named(args, kwargs)
        if self.is_loss:
            return reduction_in(named) != "none"
        return self.is_norm and named.get("training") is True

    def written(self, args: Arguments, kwargs: Keywords) -> Arguments:
        """The arguments that a call writes to."""
        named = self.named(args, kwargs)
        targets = [kwargs.get("out"), *map(named.get, self.mutated)]
        if self.in_place or named.get("inplace"):
            targets.append(args[0] if args else kwargs[self.first_in(kwargs) or next(iter(kwargs))])
        if self.is_norm and named.get("training", named.get("use_input_stats")) is True:
            targets += map(named.get, _RUNNING)
        return [x for x in targets if x is not None]


@functools.lru_cache(maxsize=4096)
def effects_of(function: Function) -> Effects:
    name, schema = name_of(function), arguments_of(function)
    parameters = tuple(name for name, _ in schema)
    if inspect.isfunction(function):
        has_source = inspect.isfunction(inspect.unwrap(function))
        parameters = tuple(inspect.signature(function, follow_wrapped=has_source).parameters)
    is_norm = "batch_norm" in name or "instance_norm" in name
    if is_norm and not parameters:
        parameters = _NATIVE_NORM
    in_place = name in _WRITERS or (name[-2:] != "__" and name[-1] == "_")
    in_place = (in_place and name not in _KEEP_VALUES) or function == Tensor.data.__set__  # type: ignore[attr-defined]
    mutated = tuple(name for name, is_written in schema if is_written)
    home = getattr(function, "__module__", None) or ""
    is_irreversible = home.startswith(("torch.distributed", "isonorm.distributed"))
    is_irreversible |= function in (Tensor.backward, torch.autograd.backward)
    is_loss = getattr(F, name, None) is function and "reduction" in parameters
    may_write = in_place or mutated or is_norm or "inplace" in parameters
    is_pure = not (may_write or is_loss or is_irreversible)
    return Effects(parameters, in_place, mutated, is_norm, is_loss, is_irreversible, is_pure)


def reduction_in(named: Keywords) -> str:
    """A loss's `reduction`, which torch's deprecated `size_average` and `reduce` override."""
    averages, reduces = named.get("size_average"), named.get("reduce")
    if averages is None and reduces is None:
        return named.get("reduction", "mean")
    if reduces is not None and not reduces:
        return "none"
    return "mean" if averages is None or averages else "sum"


def written_by(function: Function, args: Arguments, kwargs: Keywords) -> list[Any]:
    """The tensors that a call writes to."""
    return values_in(effects_of(function).written(args, kwargs))
