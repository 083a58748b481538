"""One call of a torch function, and what it does besides returning a value."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._core import torch_internals

from ..registry import Function, name_of
from .per_sample import TRACKED
from .trees import leaves, mapped

_RUNNING = ("running_mean", "running_var", "mean", "var", "batches")
_IN_PLACE_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul"
_WRITERS = {"__setitem__", *[f"__i{name}__" for name in _IN_PLACE_OPERATORS.split()]}
_KEEP_VALUES = ("requires_grad_", "share_memory_")
_NATIVE_NORM = ("input", "weight", "bias", "running_mean", "running_var", "training")
_BACKWARD = (Tensor.backward, torch.autograd.backward)


class Effects:
    """The facts about one function that are needed in every call."""

    def __init__(self, function: Function) -> None:
        self.name = name = name_of(function)
        home = getattr(function, "__module__", None) or ""
        try:
            self.parameters = tuple(inspect.signature(function).parameters)
        except (TypeError, ValueError):
            self.parameters = ()
        self.is_batch_norm = "batch_norm" in name
        self.is_norm = self.is_batch_norm or "instance_norm" in name
        if self.is_norm and not {"training", "use_input_stats"} & {*self.parameters}:
            self.parameters = _NATIVE_NORM
        self.is_loss = getattr(F, name, None) is function and "reduction" in self.parameters
        self.is_collective = home.startswith(("torch.distributed", "isonorm.distributed"))
        self.is_irreversible = self.is_collective or function in _BACKWARD
        self.in_place = name in _WRITERS or (
            name.endswith("_") and not name.endswith("__") and name not in _KEEP_VALUES
        )
        self.in_place |= name == "data" and getattr(function, "__name__", "") == "__set__"
        arguments = getattr(getattr(function, "_schema", None), "arguments", ())
        self.mutated = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
        self.parameters = tuple(a.name for a in arguments) or self.parameters
        self.may_write = bool(
            self.in_place or self.is_norm or self.mutated or "inplace" in self.parameters
        )

    def named(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.parameters, args, strict=False)) | kwargs

    def written(self, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        """The tensors that the call is known to write."""
        if not self.may_write and "out" not in kwargs:
            return []
        named = self.named(args, kwargs)
        targets = [kwargs.get("out"), *[named.get(name) for name in self.mutated]]
        if self.in_place or named.get("inplace"):
            targets.append(args[0] if args else next(iter(kwargs.values())))
        tracks = named.get("training", named.get("use_input_stats")) if self.is_norm else False
        if not isinstance(tracks, Tensor) and tracks:
            targets += [named.get(name) for name in _RUNNING]
        return [x for x in leaves(targets) if isinstance(x, Tensor)]

    def sees_whole_batch(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether it is one of the few whose result for a sample depends on the others."""
        if self.is_batch_norm:
            training = self.named(args, kwargs).get("training")
            return not isinstance(training, Tensor) and bool(training)
        if self.is_loss:
            named = self.named(args, kwargs)
            return named.get("reduction", "mean") != "none" and named.get("reduce") is not False
        return False


_effects_of = functools.lru_cache(maxsize=4096)(Effects)


class Call:
    __slots__ = ("args", "effects", "function", "kwargs", "tracked", "values", "written")

    def __init__(self, function: Function, args: Any, kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, tuple(args), kwargs
        self.effects = _effects_of(function)
        self.values = leaves((*args, *kwargs.values()) if kwargs else args)
        self.tracked = [x for x in self.values if type(x) in TRACKED]
        self.written = self.effects.written(args, kwargs)

    def named(self) -> dict[str, Any]:
        return self.effects.named(self.args, self.kwargs)

    @property
    def sources(self) -> list[Any]:
        """The values, less a tensor that only lends its dtype and device."""
        name = self.effects.name
        if name in ("to", "type_as"):
            return self.values[:1]
        return self.values[1:] if name.startswith("new_") else self.values

    @property
    def casts_sizes(self) -> bool:
        """As in `arange(T).to(x)`."""
        is_cast = self.effects.name in ("to", "type_as")
        return is_cast and getattr(self.args[0], "_from_sizes", False)

    def with_each(self, replace: Callable[[Any], Any]) -> Any:
        """Make the call, with `replace` of each value in its arguments."""
        return self.function(*mapped(replace, self.args), **mapped(replace, self.kwargs))


def passes_through(error: BaseException) -> bool:
    """Whether an error is no reason to try another way."""
    return isinstance(error, torch.OutOfMemoryError) or torch_internals.stops_recomputation(error)


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())
