"""`exact`, and the wrapper that it puts around the `forward` of each module."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from ..context import current, for_graph, switched
from .attempts import batches_in, run_model, run_module

_Module = TypeVar("_Module", bound=nn.Module)
_METHODS = ("forward", "generate")

# Their forward is one call of torch's, and so never has to run again.
_LAYERS = "activation batchnorm conv dropout instancenorm linear normalization sparse"
_SIMPLE = ("isonorm.", *[f"torch.nn.modules.{name}" for name in _LAYERS.split()])


def exact(model: _Module) -> _Module:
    """Make a model give every sample of a `PaddedTensor` what it gives that sample alone.

    `exact(model)(batch)` has `model(sample[None])[0]` for each sample. While the model runs, a size
    from `x.shape` knows each sample's value. An operation that cannot be followed runs once per
    sample, and so does a module that reads such a size as one number, as in `range(T)`. Only
    train-mode batch norm and the losses of `torch.nn.functional` see the batch as a whole. Calls
    on plain tensors, state dicts and hooks stay as they are, and `revert` undoes it.

    Returns:
        `model`, changed in place. It raises `PaddingError`, with the name of a module, for a call
        that it can neither follow nor split.

    >>> import isonorm
    >>> class Mean(nn.Module):
    ...     def forward(self, x):
    ...         return x.sum(-1) / x.shape[-1]
    >>> batch = isonorm.pad([torch.tensor([1.0, 2.0, 3.0, 6.0]), torch.tensor([5.0, 7.0])])
    >>> Mean()(batch)
    tensor([3., 3.])
    >>> exact(Mean())(batch)
    tensor([3., 6.])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module: got {type(model).__name__}. Wrap it in one.")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("exact cannot see inside TorchScript. Wrap the module in an nn.Sequential.")
    for module in model.modules():
        if module is model or _may_need_rerun(module):
            for name in _METHODS:
                method = vars(module).get(name, getattr(type(module), name, None))
                if (wrapper := _wrapper_in(method)) is not None:
                    wrapper.is_on = True
                elif callable(method):
                    vars(module)[name] = Method(module, name)
    return model


def undo_exact(model: nn.Module) -> None:
    """Take away all that `exact` has added to the model."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        for name in _METHODS:
            method = _wrapper_in(vars(module).get(name))
            if method is None:
                continue
            method.is_on = False  # another library may have wrapped it in turn
            if vars(module)[name] is method:
                del vars(module)[name]
                if method.own is not None:
                    vars(module)[name] = method.own


def only_wraps(method: Any) -> bool:
    """Whether an attribute is just `exact`'s wrapper, which calls the method of the class."""
    return type(method) is Method and method.own is None


def _may_need_rerun(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return False
    forward = type(module).forward
    if "forward" in vars(module):
        return True
    is_simple = str(getattr(forward, "__module__", "")).startswith(_SIMPLE)
    return forward is not nn.Module.forward and not is_simple


def _wrapper_in(method: Any) -> "Method | None":
    inner = inspect.unwrap(method, stop=lambda function: isinstance(function, Method))
    return inner if isinstance(inner, Method) else None


class Method:
    """Stands in the place of a module's method, and remembers if that must run sample by sample."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name
        self.own: Callable[..., Any] | None = vars(module).get(name)
        self.is_on = True
        self.reasons: dict[bool, str] = {}  # in training mode, and in eval mode
        self.unpacked: set[tuple[str, bool]] = set()  # the kinds of submodule that may pack nothing

    @property
    def kind(self) -> tuple[str, bool]:
        return type(self.module).__qualname__, self.module.training

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The method itself. Trainers read its signature."""
        if self.own is not None:
            return self.own
        function = getattr(type(self.module), self.name)
        if torch.compiler.is_dynamo_compiling():  # which cannot bind a method in torch 2.11
            return functools.partial(function, self.module)
        return function.__get__(self.module)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_on or for_graph():
            return self.__wrapped__(*args, **kwargs)
        if torch.compiler.is_compiling():
            if not batches_in(args, kwargs, deep=False):
                return self.__wrapped__(*args, **kwargs)
            return torch.compiler.disable(Method.__call__)(self, *args, **kwargs)
        if current.run is not None:
            return run_module(current.run, self, args, kwargs)
        if current.alone is not None:
            return self.__wrapped__(*args, **kwargs)
        if batches := batches_in(args, kwargs, deep=not current.is_plain):
            return run_model(self, batches, args, kwargs)
        with switched(is_plain=True):
            return self.__wrapped__(*args, **kwargs)
