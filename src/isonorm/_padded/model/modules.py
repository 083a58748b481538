"""`exact`, and the subclass that it gives each module, whose methods can be split.

A wrapper on the instance would be bound to it: a copy would call the original, and the two would
keep each other alive.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..calls import Function
from ..context import current
from .attempts import forget, run_inner, run_outermost
from .boundary import batches_in
from .call import Call

_Module = TypeVar("_Module", bound=nn.Module)
_OPTIONS = "_exact_options"

# Their forward is one call of torch's, and so never has to be split.
_LAYERS = "activation batchnorm conv dropout instancenorm linear normalization sparse"
_SIMPLE = ("isonorm.", *[f"torch.nn.modules.{name}" for name in _LAYERS.split()])


def exact(model: _Module, *, strict: bool = False) -> _Module:
    """Make a model give every sample of a `PaddedTensor` what it gives that sample alone.

    A `PaddedTensor` does that by itself until Python needs one number, as in `range(x.shape[1])`
    or `if x.sum() > 0`. Under `exact`, the innermost method around such code is *split*: it runs
    once for each sample, and a warning says so. Calls on plain tensors, state dicts and hooks stay
    as they are, and `revert` undoes it.

    Args:
        model: Any module. It is changed in place, and returned.
        strict: Raise `PaddingError` where a method would be split.

    >>> import isonorm
    >>> class Mean(nn.Module):
    ...     def forward(self, x):
    ...         return (x * torch.arange(10.0)[: x.shape[1]]).sum(1) / x.shape[1]
    >>> batch = isonorm.pad([torch.tensor([1.0, 2.0, 2.0, 2.0]), torch.tensor([5.0, 7.0])])
    >>> exact(Mean())(batch)
    tensor([3.0000, 3.5000])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module: got {type(model).__name__}. Wrap it in one.")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("exact cannot see inside TorchScript. Wrap the module in an nn.Sequential.")
    for module in model.modules():
        if module is model or _may_be_split(module):
            make_exact(module)
            vars(module)[_OPTIONS] = {"strict": bool(strict), "is_root": module is model}
    return model


def undo_exact(model: nn.Module) -> None:
    """Take away all that `exact` has added to the model."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        forget(module)
        vars(module).pop(_OPTIONS, None)  # which turns off a subclass that another has built on
        if Exact in type(module).__bases__:
            module.__class__ = type(module).__bases__[1]


@contextlib.contextmanager
def without_exact(model: nn.Module) -> Iterator[None]:
    """Show the modules' own classes for a while, to code that goes by them or replaces them."""
    options = {m: vars(m)[_OPTIONS] for m in model.modules() if _OPTIONS in vars(m)}
    undo_exact(model)
    try:
        yield
    finally:
        for module, own in options.items():
            if own["is_root"] or _may_be_split(module):
                make_exact(module)
                vars(module)[_OPTIONS] = own


def _may_be_split(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return False
    forward, home = type(module).forward, type(module).__module__
    if "forward" in vars(module):
        return True
    if forward is nn.Module.forward:
        return not home.startswith("torch.")
    return not (
        home.startswith("isonorm.") or str(getattr(forward, "__module__", "")).startswith(_SIMPLE)
    )


class Exact:
    """The first base of such a subclass."""

    def __setattr__(self, name: str, value: Any) -> None:
        _before_setattr(self)
        super().__setattr__(name, value)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        _before_setattr(self)
        super().register_buffer(name, tensor, persistent)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle cannot find the subclass by its name."""
        recipe: Any = super().__reduce_ex__(protocol)
        rebuild, args, *state = recipe
        own = [x.__bases__[1] if isinstance(x, type) and Exact in x.__bases__ else x for x in args]
        return _rebuilt, (rebuild, *own), *state

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, method in list(state.items()):
            if hasattr(type(method), "stored_with_format_2"):
                state[_OPTIONS] = {"strict": False, "is_root": False}
                state.update({name: method.own}) if method.own is not None else state.pop(name)
        super().__setstate__(state)  # type: ignore[misc]


def _before_setattr(module: Any) -> None:
    if not is_dynamo_compiling() and current.run is not None:
        for save in current.run.before_setattr:
            save(module)


def _rebuilt(rebuild: Function, *args: Any) -> nn.Module:
    """Pickles name this function, so it must stay here."""
    return make_exact(rebuild(*args))


def make_exact(module: _Module) -> _Module:
    if not isinstance(module, Exact):
        module.__class__ = _exact_class(type(module))
    return module


def _exact_class(cls: type[nn.Module]) -> Any:
    """It has the names of `cls`, by which libraries choose what to initialize, record or shard."""
    for subclass in type.__subclasses__(cls):
        if subclass.__bases__ == (Exact, cls):
            return subclass
    members: dict[str, Any] = {
        name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")
    }
    for name in dir(cls):
        function = inspect.getattr_static(cls, name, None)
        is_own = name in ("forward", "__call__") or not (
            name[:2] == "__" or hasattr(nn.Module, name)
        )
        if is_own and inspect.isfunction(function) and not inspect.isgeneratorfunction(function):
            members[name] = _splittable(cls, name)
    return types.new_class(cls.__name__, (Exact, cls), {}, lambda body: body.update(members))


def _splittable(cls: type[nn.Module], name: str) -> Callable[..., Any]:
    is_call = name == "__call__"  # which is split only if `forward` is not the class's

    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        function = getattr(cls, name)
        if is_dynamo_compiling():
            if not batches_in(args, kwargs, deep=False):
                return function(self, *args, **kwargs)
            return torch.compiler.disable(method)(self, *args, **kwargs)
        run = current.run
        if run is not None:
            if run.alone or not run.may_split or (is_call and "forward" not in self.__dict__):
                return function(self, *args, **kwargs)
            return run_inner(run, self, name, function, args, kwargs)
        options, was_plain = vars(self).get(_OPTIONS), current.is_plain
        if options is not None and batches_in(args, kwargs, deep=not was_plain):
            return run_outermost(Call(self, name, function, args, kwargs), **options)
        current.is_plain = True
        try:
            return function(self, *args, **kwargs)
        finally:
            current.is_plain = was_plain

    return functools.wraps(getattr(cls, name))(method)
