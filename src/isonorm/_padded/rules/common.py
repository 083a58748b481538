"""What many rules need. They label a tensor's dimensions by their negative indices."""

import operator
import types
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isonorm._internals.tensors import is_alias

from ..calls import Function, values_in
from ..errors import refuse
from ..executors.moves import chosen
from ..executors.stock import as_stock_or_refused
from ..layout import BATCH, is_ordinary
from ..plans import Aligned, Composite, Description, Operand
from ..size import Count, Size
from ..tensor import PaddedTensor, for_caller, samples_of
from ..views import linked


def labels_of(x: Operand | int) -> list[Any]:
    return list(range(-(x if isinstance(x, int) else x.rank), 0))


def label_at(dim: Any, rank: int) -> int:
    d, size = operator.index(dim), max(rank, 1)
    if not -size <= d < size:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-size}, {size - 1}], "
            f"but got {d})"
        )
    return d % size - size


def labels_at(dims: Any, rank: int) -> list[int]:
    return [label_at(d, rank) for d in (dims if isinstance(dims, Sequence) else [dims])]


def unpacked_args(args: Sequence[Any]) -> Sequence[Any]:
    """The sizes of `view(2, 3)` or of `view((2, 3))`."""
    return args[0] if len(args) == 1 and isinstance(args[0], Sequence) else args


def repeated(value: Any, count: int) -> list[Any]:
    """A setting for each of `count` dimensions."""
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * count if len(values) == 1 else values


def as_number(value: Any) -> Any:
    """An argument that stands for a position or a size, as a plain number or a `Size`."""
    if type(value) is PaddedTensor and value._layout.is_stacked:
        if value._batch.is_traced:
            refuse("it reads a tensor's values in Python")
        return Size(tuple(value._data.flatten().tolist()))
    if type(value) is Size:
        return value.value() if value.joined else value
    return int(value) if isinstance(value, Tensor | np.integer | Count) else value


def broadcasting(operands: Sequence[Any], **options: Any) -> Aligned:
    """An operation on each position by itself."""
    labelled = [(x, labels_of(x) if isinstance(x, Operand) else []) for x in operands]
    frame = labels_of(max(len(labels) for _, labels in labelled))
    return Aligned(labelled, **{"result": frame, "leading": frame, **options})


def along(x: Operand, dims: Sequence[Hashable], keeps_size: bool = True, **options: Any) -> Aligned:
    """An operation that works along some dimensions of `x`, and keeps its rank."""
    result = [d if keeps_size or d not in dims else None for d in labels_of(x)]
    return Aligned([(x, labels_of(x))], result, along=dims, **options)


def moves_samples(x: Operand, dims: Sequence[int]) -> bool:
    """Whether an operation along `dims` picks among samples that are padded."""
    is_padded = x.layout is not None and x.layout.axes > 0
    return is_padded and len(dims) == 1 and x.dims[dims[0]] == (BATCH,)


def _picking(function: Function, x: PaddedTensor, *args: Any, **kwargs: Any) -> Any:
    d, count = x._layout.batch_dim, x._batch.count
    if x._batch.is_traced:
        return as_stock_or_refused(function, (x, *args), kwargs, "it mixes the samples")
    is_on_device = any(
        isinstance(y, Tensor) and not y.is_cpu for y in values_in(args, [*kwargs.values()])
    )
    numbers = torch.arange(count, device=x.device if is_on_device else "cpu")
    numbers = numbers.view([-1 if i == d else 1 for i in range(x.dim())])
    samples: list[Tensor] = []

    def picked(result: Tensor) -> Tensor:
        order = result.flatten().tolist()
        if result.dim() < x.dim():
            assert d is not None
            if isinstance(results, Tensor):
                return for_caller(samples_of(x, order[0])[0].squeeze(d), x)
            samples[:] = samples or samples_of(x)
            return for_caller(samples[order[0]].squeeze(d), x)
        batch = chosen(x, order)
        if is_alias(result, numbers):
            linked(batch, x, lambda y: chosen(y, order), overlaps=len({*order}) < len(order))
        return batch

    results = function(numbers, *args, **kwargs)
    return picked(results) if isinstance(results, Tensor) else tuple(map(picked, results))


PICKS_SAMPLES: Description = Composite(_picking)


def all_ordinary(x: Operand, dims: Sequence[int]) -> bool:
    return all(is_ordinary(x.dims[d]) for d in dims)


def body_of(function: Any) -> Function:
    """One of torch's Python functions, without the lines that hand the call to a subclass."""
    asks = "has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"
    names = function.__globals__ | dict.fromkeys(asks, lambda *args: False)
    body = types.FunctionType(function.__code__, names, None, function.__defaults__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body
