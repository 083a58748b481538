"""A bounded cache of prepared calls. A hashable key finds a few *variants*, and a guard picks one.

The key has the settings and the input's shape. A guard checks strides, dtypes and other shapes.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

from torch import Tensor

from isonorm._internals.tensors import guard_for

_MOST_KEYS, _MOST_VARIANTS = 1024, 8

Picker: TypeAlias = Callable[[Sequence[object]], tuple[Any, ...]]
# Each variant has a picker for the tensors among a call's values, their guard, and what is cached.
Variants: TypeAlias = list[tuple[Picker, Callable[..., bool], Any]]


@functools.lru_cache(maxsize=_MOST_KEYS)
def variants_of(*key: Hashable) -> Variants:
    """The key must say which of a call's values are tensors, since guards see only those."""
    return []


def remember(variants: Variants, values: Sequence[object], cached: object) -> None:
    tensors_of = picker([i for i, value in enumerate(values) if isinstance(value, Tensor)])
    newest = tensors_of, guard_for(*tensors_of(values)), cached
    variants[:] = [newest, *variants[: _MOST_VARIANTS - 1]]


def picker(indices: Sequence[int]) -> Picker:
    """A function that takes a tuple, and returns a tuple of its values at these indices."""
    if len(indices) == 1:
        return itemgetter(slice(indices[0], indices[0] + 1))
    return itemgetter(*indices)


def arranger(present: Sequence[str], wanted: Sequence[str | None]) -> Picker:
    """A picker of the `wanted` names' values, from those of the `present` names and a last None.

    That None stands in for each wanted name that is not present.
    """
    return picker([present.index(name) if name in present else -1 for name in wanted])
