"""Writes by index: assignment and scatter."""

from typing import Any

import torch
from torch import Tensor

from isonorm._core.layouts import axis

from ..errors import Refusal
from ..padding import is_ordinary, is_padded
from ..registry import Function, name_of, rule
from ..tensor import PaddedTensor, dims_of, filled, like, mask_of, plain, wrap, wrap_view
from .common import aligned_except, covers
from .elementwise import elementwise
from .indexing import getitem, items_of, selects_positions, valid_only


@rule(Tensor.__setitem__)
def setitem(function: Function, input: Tensor, index: Any, value: Any) -> None:
    items = items_of(input, index)
    if not isinstance(input, PaddedTensor):
        raise Refusal(
            "it writes by padded positions into a plain tensor, which cannot carry their lengths",
            "Create the target with torch.zeros_like(x).",
        )
    if selects_positions(input, items) and not isinstance(value, PaddedTensor):
        plain(input)[valid_only(input, items)] = value
    elif _gives_view(input, items):
        _assign(getitem(Tensor.__getitem__, input, tuple(items)), value)
    else:
        # The index would give a copy, so it is applied to the numbers of the elements instead.
        numbers = torch.arange(input.numel(), device=input.device).view(input.shape)
        places = getitem(Tensor.__getitem__, like(input, numbers), tuple(items))
        values = wrap(input.new_empty(places.shape), dims_of(places))
        _assign(values, value)
        if isinstance(values, PaddedTensor) and not covers(places, values._padding):
            raise Refusal("it writes a padded value to positions that have no padding")
        valid = mask_of(places).expand(places.shape) if isinstance(places, PaddedTensor) else ...
        plain(input)[torch.unravel_index(places[valid], input.shape)] = values[valid]


def _gives_view(x: Tensor, items: list[Any]) -> bool:
    dims = dims_of(x)
    for item, dim in zip([i for i in items if i is not None], dims, strict=False):
        start = item.start if isinstance(item, slice) else item
        if isinstance(item, Tensor) or (is_padded(dim) and start is not None and start < 0):
            return False
    return all(len(dim) <= 1 for dim in dims) or not any(isinstance(i, int) for i in items)


def _assign(target: Tensor, value: Any) -> None:
    if isinstance(target, PaddedTensor):
        elementwise(Tensor.copy_ if isinstance(value, Tensor) else Tensor.fill_, target, value)
    elif isinstance(value, PaddedTensor):
        raise Refusal("it writes a padded value to positions that have no padding")
    else:
        target[...] = value


@rule("scatter scatter_add")
def scatter(
    function: Function,
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Any = None,
    value: Any = None,
    **kwargs: Any,
) -> Tensor:
    d, source = axis(dim, input.dim()), value if src is None else src
    tensors = [x for x in (input, index, source) if isinstance(x, Tensor) and x.dim()]
    if not all(is_ordinary(dims_of(x)[d]) for x in tensors):
        raise Refusal("it scatters along the batch or a padded dimension")
    if any(x.shape[i] != input.shape[i] for x in tensors for i in range(input.dim()) if i != d):
        raise Refusal("its operands differ in size along another dimension than dim")
    dims = aligned_except(tensors, d)
    inside = filled(wrap_view(index, dims), 0)
    operation: Function = torch.scatter_add if "add" in name_of(function) else torch.scatter
    result = wrap(operation(input, d, inside, source, **kwargs), dims)
    return elementwise(Tensor.copy_, input, result) if name_of(function).endswith("_") else result
