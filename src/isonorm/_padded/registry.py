"""The table from torch's functions to their rules."""

import inspect
import operator
import types
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .calls import Function
from .plans import Composite, Description, RuleContext, Step

_Rule = TypeVar("_Rule", bound=Function)
_NAMESPACES = (torch, Tensor, Tensor.__base__, torch.nn.functional, torch.special)


class Rule(NamedTuple):
    describe: Callable[..., Description]  # takes a `RuleContext`, and stand-ins for the arguments
    takes_sizes: bool  # whether an argument may be a `Size`


RULES: dict[Function, Rule] = {}
USER_RULES: dict[Function, Function] = {}
PLANS: dict[Hashable, Step] = {}  # by function, layouts, plain shapes and constants


def named(*entries: str | Function) -> list[Function]:
    """Each name in a string as a function, as a method, in place and as an operator."""
    functions = [entry for entry in entries if not isinstance(entry, str)]
    for name in " ".join([entry for entry in entries if isinstance(entry, str)]).split():
        forms = [name, f"{name}_"]
        if hasattr(operator, f"__{name}__"):
            forms += f"__{name}__", f"__r{name}__", f"__i{name}__"
        found = [getattr(space, form, None) for space in _NAMESPACES for form in forms]
        functions += [
            f for f in found if callable(f) and not isinstance(f, type | types.MethodWrapperType)
        ]
    return functions


def getters(names: str) -> list[Function]:
    return [getattr(Tensor, name).__get__ for name in names.split()]


def setters(names: str) -> list[Function]:
    return [getattr(Tensor, name).__set__ for name in names.split()]


def rule(*entries: str | Function, sizes: bool = False) -> Callable[[_Rule], _Rule]:
    """Register a built-in rule, which has the function's parameters, after `call` if it needs one.

    Unless it takes `sizes`, it is not asked about a call that has a `Size` as an argument.
    """

    def register(describe: _Rule) -> _Rule:
        def without_call(call: RuleContext, *args: object, **kwargs: object) -> Description:
            return describe(*args, **kwargs)

        takes_call = "call" in inspect.signature(describe).parameters
        entry = Rule(describe if takes_call else without_call, sizes)
        RULES.update(dict.fromkeys(named(*entries), entry))
        return describe

    return register


def composite(*entries: str | Function) -> Callable[[_Rule], _Rule]:
    """Register an operation that is written with others. It gets the real arguments."""

    def register(call: _Rule) -> _Rule:
        rule(*entries, sizes=True)(lambda *args, **kwargs: Composite(call))
        return call

    return register


def register_rule(function: Function) -> Callable[[_Rule], _Rule]:
    """Teach `PaddedTensor` a faster way to run an operation, or replace the one that it has.

    The decorated `rule(function, *args, **kwargs)` gets each call as it was made, whenever an
    argument is a `PaddedTensor`. Other operations inside it work as usual. To call `function`
    itself, take the data out with `.filled()` or `.unpad()`, and make a batch of the result with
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

    def register(implementation: _Rule) -> _Rule:
        USER_RULES[function] = implementation
        PLANS.clear()
        return implementation

    return register
