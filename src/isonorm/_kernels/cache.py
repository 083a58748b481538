"""A bounded cache of what was prepared for some tensors, and serves all others like them."""

import functools
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

from torch import Tensor

from isonorm._internals.tensors import guard_for

_MOST_KEYS, _MOST_VARIANTS = 1024, 8

# Each is a function that picks the tensors from a call's values, their guard, and what is kept.
Variants: TypeAlias = list[tuple[Callable[[Any], Any], Callable[..., bool], Any]]


@functools.lru_cache(maxsize=_MOST_KEYS)
def variants_of(*key: Hashable) -> Variants:
    """The key must say which of a call's values are tensors. The guards cover the rest of them."""
    return []


def remember(variants: Variants, values: Sequence[Any], kept: Any) -> None:
    tensors_of = picker([i for i, value in enumerate(values) if isinstance(value, Tensor)])
    newest = tensors_of, guard_for(*tensors_of(values)), kept
    variants[:] = [newest, *variants[: _MOST_VARIANTS - 1]]


def picker(places: Sequence[int]) -> Callable[[Any], Any]:
    """A quick function from a tuple to the tuple of its values at these places."""
    if len(places) == 1:
        return itemgetter(slice(places[0], places[0] + 1))
    return itemgetter(*places)


def arranger(present: Sequence[str], wanted: Sequence[str | None]) -> Callable[[Any], Any]:
    """From the values of the `present` names and then a None, to the values of the `wanted`."""
    return picker([present.index(name) if name in present else -1 for name in wanted])
