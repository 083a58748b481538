"""How a type of tensor takes over a call of an entry point.

Most subclasses do so through `__torch_function__`. We cannot add to that of torch's own subclasses,
so the functions for those are registered with `implements`.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeAlias, TypeVar

from torch.overrides import handle_torch_function, has_torch_function

from isonorm._internals.tensors import arrived, is_jagged, is_pending

Entry: TypeAlias = Callable[..., Any]
_Override = TypeVar("_Override", bound=Entry)
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def overridden(entry: Entry, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Any:
    """The call's result if a type takes it over, and otherwise `NotImplemented`."""
    if has_torch_function(args) and not is_jagged(args[0]):
        return handle_torch_function(entry, args, *args, **kwargs)
    if any(map(is_pending, args)):  # as a layer of tensor parallelism returns it
        return entry(*map(arrived, args), **kwargs)
    override = entry.overrides.get(type(args[0]).__name__)  # type: ignore[attr-defined]
    return NotImplemented if override is None else override(entry, *args, **kwargs)


def implements(type_name: str, *entries: Entry) -> Callable[[_Override], _Override]:
    """Register a function of an entry point and its arguments, for an input of that type.

    The function returns `NotImplemented` to leave the call to the entry point. Types go by name,
    because DTensor's package is slow to import.
    """

    def register(override: _Override) -> _Override:
        for entry in entries:
            entry.overrides[type_name] = override  # type: ignore[attr-defined]
        return override

    return register


def overridable(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Make an entry point of a function that takes its tensors by position."""

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        result = overridden(call, args, kwargs)
        return function(*args, **kwargs) if result is NotImplemented else result

    return as_entry(call)


def as_entry(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Some subclasses recognize torch's functions by name, and would expect torch's arguments."""
    function.__name__ = f"isonorm_{function.__name__}"
    function.overrides = {}  # type: ignore[attr-defined]
    return function
