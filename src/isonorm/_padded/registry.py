"""The table from torch's functions to their rules."""

import inspect
import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from isonorm._core.torch_internals import evaluated_while_compiling

Function: TypeAlias = Callable[..., Any]
_Rule = TypeVar("_Rule", bound=Function)

# A built-in rule runs with tracking off: torch treats its operands as plain tensors, and it marks
# the results itself. A tracked rule is ordinary user code, and takes precedence.
RULES: dict[int, Function] = {}
TRACKED_RULES: dict[int, Function] = {}
_KEYS: dict[Function, int] = {}

_CLASSES = (Tensor, Tensor.__base__)  # the compiler traces through Python methods to those in C
_NAMESPACES = (torch, *_CLASSES, torch.nn.functional, torch.special)


def new_key(function: Function) -> int:
    return _KEYS.setdefault(function, len(_KEYS))


@evaluated_while_compiling
def key_of(function: Function) -> int:
    """A number for each function: `torch.compile` cannot look up a function, or read its name."""
    return _KEYS.get(function, -1)


@evaluated_while_compiling
def name_of(function: Function) -> str:
    name = getattr(function, "__name__", None) or getattr(function, "name", repr(function))
    return getattr(function, "__self__").__name__ if name in ("__get__", "__set__") else name  # noqa: B009


@evaluated_while_compiling
def parameters_of(function: Function) -> tuple[str, ...]:
    """The names of its positional parameters, if it is written in Python."""
    code = getattr(function, "__code__", None)
    return () if code is None else code.co_varnames[: code.co_argcount]


def named(names: str) -> list[Function]:
    """Each name as a function, as a method, in place and as an operator, wherever torch has it."""
    functions = []
    for name in names.split():
        found = [getattr(space, f, None) for space in _NAMESPACES for f in (name, f"{name}_")]
        if hasattr(operator, f"__{name}__"):
            forms = f"__{name}__", f"__r{name}__", f"__i{name}__"
            found += [getattr(space, form, None) for space in _CLASSES for form in forms]
        functions += [f for f in found if callable(f) and not isinstance(f, type)]
    return functions


def rule(*functions: str | Function, tracked: bool = False) -> Callable[[_Rule], _Rule]:
    """Register a built-in rule for functions, or for all forms of the names in a string."""
    table = TRACKED_RULES if tracked else RULES

    def register(implementation: _Rule) -> _Rule:
        for entry in functions:
            for function in named(entry) if isinstance(entry, str) else [entry]:
                table[new_key(function)] = implementation
                if inspect.isfunction(function) and function in vars(Tensor).values():
                    TRACKED_RULES[new_key(function.__get__)] = _binding(function)
        return implementation

    return register


def _binding(method: Function) -> Function:
    """The compiler dispatches the lookup of a method that is written in Python, not its call."""

    def bind(getter: Function, x: Tensor) -> Function:
        return lambda *args, **kwargs: type(x).__torch_function__(method, (), (x, *args), kwargs)

    return bind


def register_rule(function: Function) -> Callable[[_Rule], _Rule]:
    """Teach `PaddedTensor` an operation, or replace the rule that it has.

    The decorated `rule(function, *args, **kwargs)` gets each call as it was made, whenever an
    argument is a `PaddedTensor`. Other operations inside it are tracked as usual. To call
    `function` itself, take the data out with `.filled()` or `.unpad()`, and mark the result with
    `as_padded` or `pad`.

    Args:
        function: Anything that `__torch_function__` sees: a torch function, a `Tensor` method or
            a custom operator. `torch.f` and `Tensor.f` are two functions.

    >>> import isonorm
    >>> @isonorm.register_rule(torch.trapezoid)
    ... def trapezoid(function, y, **kwargs):
    ...     return torch.stack([function(sample, **kwargs) for sample in y.unpad()])
    >>> torch.trapezoid(isonorm.pad([torch.ones(5), torch.ones(3)]))
    tensor([4., 2.])
    """
    if not callable(function) or isinstance(function, type | torch.nn.Module):
        raise TypeError(
            f"register_rule takes the function that the rule is for: got {function!r}. For a "
            "module, give the function that its PaddingError names."
        )
    return rule(function, tracked=True)
