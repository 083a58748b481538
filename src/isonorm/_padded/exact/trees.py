"""Values inside nested tuples, lists, dicts and slices."""

from collections.abc import Callable, Iterable
from operator import is_
from typing import Any

import torch

from ..containers import contents, put

ATOMS = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device, type(...)})


def leaves(values: Iterable[Any]) -> list[Any]:
    """All that is neither a container nor a plain constant."""
    found: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in ATOMS:
            continue
        if kind is slice:
            found += leaves((value.start, value.stop, value.step))
        elif issubclass(kind, (tuple, list)):
            found += leaves(value)
        elif kind is dict:
            found += leaves(value.values())
        else:
            found.append(value)
    return found


def rebuilt(example: Any, items: list[Any]) -> Any:
    """A tuple or a list of the type of `example`."""
    kind = type(example)
    if kind is torch.Size and not all(isinstance(item, int) for item in items):
        return tuple(items)
    return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)


def mapped(function: Callable[[Any], Any], value: Any, mutable: bool = True) -> Any:
    """`value` with `function` of its leaves. Without `mutable`, lists and dicts are leaves too."""
    kind = type(value)
    if kind in ATOMS:
        return value
    if kind is slice:
        return slice(*mapped(function, (value.start, value.stop, value.step)))
    if issubclass(kind, tuple) or (mutable and kind is list):
        items = [mapped(function, item, mutable) for item in value]
        return value if all(map(is_, items, value)) else rebuilt(value, items)
    if mutable and kind is dict:
        return {key: mapped(function, item) for key, item in value.items()}
    return function(value)


def replace(container: Any, function: Callable[[Any], Any]) -> None:
    """Put `function` of each of its values in that value's place."""
    old = contents(container)
    items = list(old.values() if type(old) is dict else old)
    new = [mapped(function, item, mutable=False) for item in items]
    if not all(map(is_, items, new)):
        put(container, dict(zip(old, new, strict=True)) if type(old) is dict else new)
