"""What many rules need: ways to read torch's arguments, and parts of composites."""

import types
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from isonorm._internals.tensors import is_alias

from ..calls import Function, values_in
from ..errors import refuse
from ..executors.moves import select_samples
from ..executors.probe import without_rule
from ..executors.stock import as_stock_or_refused
from ..layout import BATCH
from ..plans import Operand
from ..size import Count, Size
from ..tensor import PaddedTensor, for_caller, samples_of
from ..views import linked

_T = TypeVar("_T")


def unpacked_args(args: Sequence[object], keyword: Any = None) -> Sequence[Any]:
    """The sizes of `view(2, 3)`, of `view((2, 3))`, or of `view(size=keyword)`."""
    if keyword is not None:
        return keyword
    return args[0] if len(args) == 1 and isinstance(args[0], Sequence) else args


def repeated(value: _T | Sequence[_T], count: int) -> list[_T]:
    """A setting for each of `count` dimensions."""
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * count if len(values) == 1 else values


def as_number(value: object) -> Any:
    """An argument that stands for a position or a size, as a plain number or a `Size`."""
    if type(value) is PaddedTensor and value._layout.is_stacked:
        if value._batch.is_traced:
            refuse("it reads a tensor's values in Python")
        return Size(tuple(value._data.flatten().tolist()))
    if type(value) is Size:
        return value.value() if value.includes_batch else value
    return int(value) if isinstance(value, Tensor | np.integer | Count) else value


def fall_back(function: Function, *args: object, **kwargs: object) -> Tensor:
    """For a composite that cannot take these arguments: run the call as if it had no rule."""
    return without_rule(function, args, kwargs, [])


def moves_samples(x: Operand, dims: Sequence[int]) -> bool:
    """Whether `dims` is just the batch dimension of a tensor that is padded."""
    is_padded = x.layout is not None and x.layout.axes > 0
    return is_padded and len(dims) == 1 and x.dims[dims[0]] == (BATCH,)


def picked_samples(function: Function, x: PaddedTensor, *args: object, **kwargs: object) -> Any:
    """For `moves_samples`. The function runs on the samples' numbers, to show which it picks."""
    d, count = x._layout.batch_dim, x._batch.count
    assert d is not None
    if x._batch.is_traced:
        return as_stock_or_refused(function, (x, *args), kwargs, "it mixes the samples")
    values = values_in(args, [*kwargs.values()])
    is_on_device = any(isinstance(y, Tensor) and not y.is_cpu for y in values)
    numbers = torch.arange(count, device=x.device if is_on_device else "cpu")
    numbers = numbers.view([-1 if i == d else 1 for i in range(x.dim())])
    results = function(numbers, *args, **kwargs)
    samples: list[Tensor] = []  # unpacked once for all results

    def picked(result: Tensor) -> Tensor:
        order = result.flatten().tolist()
        if result.dim() < x.dim():
            if isinstance(results, Tensor):
                return for_caller(samples_of(x, order[0])[0].squeeze(d), x)
            samples[:] = samples or samples_of(x)
            return for_caller(samples[order[0]].squeeze(d), x)
        batch = select_samples(x, order)
        if is_alias(result, numbers):
            linked(
                batch, x, lambda y: select_samples(y, order), overlaps=len({*order}) < len(order)
            )
        return batch

    return picked(results) if isinstance(results, Tensor) else tuple(map(picked, results))


def body_of(function: Function) -> Function:
    """One of torch's Python functions, without the lines that hand the call to a subclass."""
    checks = "has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"
    names = function.__globals__ | dict.fromkeys(checks, lambda *args: False)
    body = types.FunctionType(function.__code__, names, None, function.__defaults__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body
