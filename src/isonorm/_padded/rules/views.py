"""Operations that reorder, add, drop or repeat whole dimensions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core.layouts import axis

from ..context import under_exact
from ..errors import Refusal
from ..padding import Dim, Factor, counts_along, is_ordinary, require_unit
from ..registry import Function, name_of, rule
from ..tensor import (
    PaddedTensor,
    dims_of,
    has_zero_padding,
    like,
    mark,
    padding_of,
    require_plain,
    wrap,
)
from .common import axes, broadcast, listed
from .metadata import getters


def _permuted(x: Tensor, result: Tensor, order: Sequence[int]) -> Tensor:
    dims = dims_of(x)
    return wrap(result, [dims[d] for d in order], has_zero_padding(x))


@rule("permute")
def permute(function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _permuted(input, function(input, *args, **kwargs), listed(args, kwargs))


@rule(torch.transpose, Tensor.transpose, torch.swapaxes, Tensor.swapaxes)
@rule(torch.swapdims, Tensor.swapdims)
def transpose(function: Function, input: Tensor, *args: int, **kwargs: int) -> Tensor:
    result = function(input, *args, **kwargs)
    order = list(range(input.dim()))
    a, b = *args, *kwargs.values()
    order[a], order[b] = order[b], order[a]
    return _permuted(input, result, order)


@rule(torch.t, Tensor.t, *getters("T H"))
def reverse(function: Function, input: Tensor) -> Tensor:
    return _permuted(input, function(input), range(input.dim() - 1, -1, -1))


@rule("adjoint", *getters("mT mH"))
def transpose_matrices(function: Function, input: Tensor) -> Tensor:
    return _permuted(input, function(input), [*range(input.dim() - 2), -1, -2])


@rule("movedim moveaxis")
def movedim(function: Function, input: Tensor, source: Any, destination: Any) -> Tensor:
    result = function(input, source, destination)
    moves = dict(zip(axes(destination, input.dim()), axes(source, input.dim()), strict=True))
    rest = [d for d in range(input.dim()) if d not in moves.values()]
    return _permuted(
        input, result, [moves[d] if d in moves else rest.pop(0) for d in range(input.dim())]
    )


@rule(torch.unsqueeze, Tensor.unsqueeze)
def unsqueeze(function: Function, input: Tensor, dim: int) -> Tensor:
    dims = dims_of(input)
    dims.insert(axis(dim, input.dim() + 1), ())
    return wrap(input.unsqueeze(dim), dims, has_zero_padding(input))


@rule(torch.atleast_1d, torch.atleast_2d, torch.atleast_3d)
def at_least(function: Function, *tensors: Any) -> Any:
    given = tensors[0] if len(tensors) == 1 and not isinstance(tensors[0], Tensor) else tensors
    results = []
    for x in given:
        result, dims = function(x), dims_of(x)
        if result.dim() > x.dim() and dims:
            # (T,) becomes (1, T) or (1, T, 1), and (A, B) becomes (A, B, 1).
            dims = [*[()] * (x.dim() == 1), *dims, *[()] * (result.dim() == 3)]
            result = wrap(result, dims)
        results.append(result)
    return results[0] if given is tensors and len(tensors) == 1 else tuple(results)


@rule(torch.squeeze, Tensor.squeeze)
def squeeze(function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    given = [*args, *kwargs.values()]
    named = [axis(d, input.dim()) for d in listed(given, {})] if given else range(input.dim())
    dims = []
    for d, dim in enumerate(dims_of(input)):
        if d in named and input.shape[d] == 1:
            require_unit(dim)
        else:
            if (
                d in named
                and dim
                and under_exact()
                and (torch.as_tensor(counts_along(dim)) == 1).any()
            ):
                raise Refusal("it drops a dimension that has size 1 in a sample alone")
            dims.append(dim)
    return wrap(function(input, *args, **kwargs), dims, has_zero_padding(input))


@rule(Tensor.unsqueeze_, Tensor.squeeze_, Tensor.transpose_)
def in_place(function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    name = name_of(function)[:-1]
    rules: dict[str, Function] = {
        "unsqueeze": unsqueeze,
        "squeeze": squeeze,
        "transpose": transpose,
    }
    view = rules[name](getattr(Tensor, name), input, *args, **kwargs)
    if not isinstance(view, PaddedTensor):
        raise Refusal("it drops the last padded dimension in place", "Use squeeze.")
    function(input, *args, **kwargs)
    return mark(input, view._padding, zeroed=False)


@rule("expand broadcast_to")
def expand(function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result = function(input, *args, **kwargs)
    constant = result.new_empty(()).expand(result.shape)
    return wrap(result, broadcast([input, constant]), has_zero_padding(input))


@rule("expand_as")
def expand_as(function: Function, input: Tensor, other: Tensor) -> Tensor:
    return wrap(function(input, other), broadcast([input, other]))


@rule("repeat tile")
def repeat(function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result = function(input, *args, **kwargs)
    new = result.dim() - input.dim()
    dims: list[Dim] = [()] * new
    for dim, before, after in zip(dims_of(input), input.shape, result.shape[new:], strict=True):
        dims.append(dim if before == after else _times((Factor(after // before),), dim, ()))
    return wrap(result, dims, has_zero_padding(input))


@rule("repeat_interleave")
def repeat_interleave(
    function: Function, input: Tensor, repeats: Any = None, dim: int | None = None, **kwargs: Any
) -> Tensor:
    require_plain(repeats)
    if dim is None:
        raise Refusal("it flattens the batch", "Give it a dim.")
    if isinstance(repeats, Tensor):
        padding_of(input).require_ordinary(dim)
    result, dims = function(input, repeats, dim, **kwargs), dims_of(input)
    if result.shape != input.shape:
        dims[dim] = _times((), dims[dim], (Factor(repeats),))
    return wrap(result, dims, has_zero_padding(input))


def _times(outer: Dim, dim: Dim, inner: Dim) -> Dim:
    """A dimension after each of its positions, or the whole of it, has been repeated."""
    if is_ordinary(dim):
        return ()
    if outer and len(dim) == 1 and dim[0].size == 1:  # a pooled value, spread over positions again
        require_unit(dim)
        return ()
    return outer + dim + inner


@rule("real imag", *getters("real imag"))
def part(function: Function, input: Tensor) -> Tensor:
    return like(input, function(input))


@rule(torch.view_as_real)
def view_as_real(function: Function, input: Tensor) -> Tensor:
    return wrap(function(input), [*dims_of(input), ()])


@rule(torch.view_as_complex)
def view_as_complex(function: Function, input: Tensor) -> Tensor:
    padding_of(input).require_ordinary(-1)
    return wrap(function(input), dims_of(input)[:-1])
