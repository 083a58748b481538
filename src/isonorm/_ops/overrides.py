"""How a tensor subclass takes over a call of an entry point.

An *entry point* is the function behind a public one and its module, with all arguments by position.
Most subclasses see it through `__torch_function__`. We cannot extend that of DTensor or of jagged
tensors, so their overrides are registered with `implements`.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeAlias, TypeVar

from torch.overrides import handle_torch_function, has_torch_function

from isonorm._internals.tensors import is_jagged, is_pending, waited_for

Entry: TypeAlias = Callable[..., Any]
_Override = TypeVar("_Override", bound=Entry)
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def overridden(entry: Entry, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Any:
    """The call's result if a type takes it over, and otherwise `NotImplemented`."""
    if has_torch_function(args) and not is_jagged(args[0]):
        return handle_torch_function(entry, args, *args, **kwargs)
    if any(map(is_pending, args)):  # tensor-parallel layers return `AsyncCollectiveTensor`s
        return entry(*map(waited_for, args), **kwargs)
    override = entry.overrides.get(type(args[0]).__name__)  # type: ignore[attr-defined]
    return NotImplemented if override is None else override(entry, *args, **kwargs)


def implements(type_name: str, *entries: Entry) -> Callable[[_Override], _Override]:
    """Register `override(entry, *args)` for calls of these entry points on an input of that type.

    It may return `NotImplemented` to leave the call to the entry point. Types are given by name,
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
    """It is renamed, or subclasses that dispatch by name would take it for torch's function."""
    function.__name__ = f"isonorm_{function.__name__}"
    function.overrides = {}  # type: ignore[attr-defined]
    return function
