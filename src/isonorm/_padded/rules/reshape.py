"""Reshapes, which deal the factors of the old dimensions out to the new ones."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core.layouts import axis

from .. import callers
from ..errors import FROM_SHAPE, Refusal, require_lengths
from ..padding import Dim, Factor, coalesced, is_padded, joined, require_unit
from ..registry import Function, rule
from ..tensor import PaddedTensor, dims_of, has_zero_padding, like, padding_of, wrap
from .common import listed


@rule("view reshape")
def reshape(function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result = function(input, *args, **kwargs)
    if result.dtype != input.dtype:
        if result.shape != input.shape:
            padding_of(input).require_ordinary(-1)
        return like(input, result)
    sizes = listed(args, kwargs)
    inferred = [d for d, size in enumerate(sizes) if size == -1]
    dims = regrouped(dims_of(input), input.shape, result.shape, inferred)
    return wrap(result, dims, has_zero_padding(input))


@rule("view_as reshape_as")
def reshape_as(function: Function, input: Tensor, other: Tensor) -> Tensor:
    if input is other and not torch.compiler.is_compiling() and callers.is_dtensor():
        raise Refusal(
            "it becomes a DTensor, which would drop the lengths",
            "Wrap the model with isonorm.exact, or give the parallel layers .packed() values.",
        )
    result = function(input, other)
    dims = dims_of(input)
    if input.shape != other.shape:
        dims = regrouped(dims, input.shape, result.shape, [])
    if isinstance(other, PaddedTensor):
        if not isinstance(input, PaddedTensor) and input.shape != other.shape:
            raise Refusal("it arranges a plain tensor by a padded size", FROM_SHAPE)
        dims = [joined(a, b) for a, b in zip(dims, dims_of(other), strict=True)]
    return wrap(result, dims)


@rule("flatten ravel")
def flatten(function: Function, input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    start, stop = axis(start_dim, input.dim()), axis(end_dim, input.dim()) + 1
    result = input.flatten(start_dim, end_dim)
    return _partly(input, result, start, stop, [0])


@rule("unflatten")
def unflatten(function: Function, input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    start = axis(dim, input.dim())
    inferred = [d for d, size in enumerate(sizes) if size == -1]
    return _partly(input, torch.unflatten(input, dim, sizes), start, start + 1, inferred)


def _partly(x: Tensor, result: Tensor, start: int, stop: int, inferred: list[int]) -> Tensor:
    dims = dims_of(x)
    new = result.shape[start : stop + result.dim() - x.dim()]
    middle = regrouped(dims[start:stop], x.shape[start:stop], new, inferred)
    return wrap(result, dims[:start] + middle + dims[stop:], has_zero_padding(x))


def regrouped(
    dims: list[Dim], old: Sequence[int], new: Sequence[int], inferred: list[int]
) -> list[Dim]:
    """What each dimension holds after a reshape. `inferred` names the one that was given as -1."""
    if list(old) == list(new):
        return dims
    if math.prod(old) == 0:
        raise Refusal("it reshapes a tensor with no elements")
    factors: list[Factor] = []
    units: list[tuple[int, Factor]] = []  # size 1, so a position is all that places them
    for dim, size in zip(dims, old, strict=True):
        for factor in dim or (Factor(size),):
            if factor.size == 1:
                units += [] if factor.ordinary else [(math.prod([f.size for f in factors]), factor)]
            elif factor.ordinary and factors and factors[-1].ordinary:
                factors[-1] = Factor(factors[-1].size * factor.size)
            else:
                factors.append(factor)

    result = []
    for d, size in enumerate(new):
        taken: list[Factor] = []
        while size != 1:
            if size % factors[0].size != 0:
                _split(factors, size, d, inferred, taken, new)
            taken.append(factors.pop(0))
            size //= taken[-1].size
        result.append(() if all(factor.ordinary for factor in taken) else tuple(taken))
    _place_units(result, new, units, dims)
    return result


def _split(
    factors: list[Factor],
    size: int,
    d: int,
    inferred: list[int],
    taken: list[Factor],
    new: Sequence[int],
) -> None:
    """Split the first factor, so that its outer part completes dimension `d`."""
    first = factors[0]
    frames = first.size
    if first.lengths is not None and len(factors) > 1 and factors[1].ordinary and first.size % size:
        factors[:2] = coalesced((first, factors[1]))
        if size % factors[0].size == 0:
            return
        first = factors[0]
    inner = first.size // size
    if first.size % size != 0 or first.batch:
        raise Refusal(f"shape {tuple(new)} cuts across the batch or a padded dimension", FROM_SHAPE)
    if first.lengths is None:
        # (N, T, C) viewed as (N, C, T) looks like (N, k·T, C / k) if C happens to be k·T.
        if d not in inferred and any(f.lengths is not None and f.size == inner for f in taken):
            raise Refusal(f"shape {tuple(new)} may move a padded dimension without a transpose")
        factors[:1] = Factor(size), Factor(inner)
        return
    # T frames as T / k groups of k. Only a -1 tells that from k groups of T / k.
    if d not in inferred or inner == frames:
        raise Refusal(
            f"shape {tuple(new)} splits a padded dimension, and either part may be the one that "
            "varies",
            "To group consecutive positions, give the number of groups as -1.",
        )
    rule = f"groups of {inner} positions must divide each length"
    require_lengths(first.lengths % inner == 0, first.lengths, rule)
    factors[:1] = Factor(size, first.lengths // inner), Factor(inner)


def _place_units(
    result: list[Dim], new: Sequence[int], units: list[tuple[int, Factor]], old: list[Dim]
) -> None:
    """Give each special factor of size 1 a dimension of size 1 at its position, if there is one."""
    free = [(math.prod(new[:d]), d) for d, size in enumerate(new) if size == 1]
    for position, factor in units:
        places = [place for place in free if place[0] == position]
        if places:
            free.remove(places[0])
            result[places[0][1]] = (factor,)
        else:
            require_unit((factor,))
    # A batch of one that an earlier reshape merged away comes back with the next size 1.
    if free and is_padded(sum(old, ())) and not any(f.batch for dim in result for f in dim):
        lengths = [f.lengths for dim in old for f in dim if f.lengths is not None]
        if lengths[0].shape[0] == 1:
            result[free[0][1]] = (Factor(1, batch=True),)
