"""Concatenating, stacking and splitting."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core import torch_internals
from isonorm._core.layouts import axis

from ..context import under_exact
from ..errors import Refusal
from ..padding import Dim, Factor, Padding, has_batch, is_ordinary, is_padded
from ..registry import Function, rule
from ..tensor import PaddedTensor, dims_of, has_zero_padding, padding_of, plain, wrap
from .common import aligned, aligned_except, covers, positions, take
from .indexing import selected, sliced


@rule(torch.cat, torch.concat, torch.concatenate)
def cat(function: Function, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    result = function(tensors, dim)
    tensors = [x for x in tensors if x.dim() == result.dim()]  # torch skips empty vectors
    d = axis(dim, result.dim())
    along = [dims_of(x)[d] for x in tensors]
    if any(has_batch(dim) for dim in along) and not any(is_padded(dim) for dim in along):
        return wrap(result, _joined_batches(tensors, d))
    dims = aligned_except(tensors, d)
    if not any(is_padded(dim) for dim in along):
        padding = Padding(dims)
        return wrap(
            result, padding, all(has_zero_padding(x) and covers(x, padding) for x in tensors)
        )

    # Each sample's pieces must follow one another, so they move left over the padding between.
    pieces = [
        padding_of(x).lengths_along(d) if is_padded(dim) else x.shape[d]
        for x, dim in zip(tensors, along, strict=True)
    ]
    total: Any = sum(pieces)
    dims[d] = (Factor(result.shape[d], total),)
    result = wrap(result, dims)
    if not any(is_padded(dim) for dim in along[:-1]):
        return result
    position, _ = positions(result.shape[d], total)
    index, end = position, torch.zeros_like(total)
    for x, length in zip(tensors[:-1], pieces, strict=False):
        end = end + length
        gap = torch.zeros_like(total) + x.shape[d] - length
        index = index + (position >= end.unsqueeze(1)) * gap.unsqueeze(1)
    return take(result, d, index, total)


def _joined_batches(tensors: list[Tensor], d: int) -> list[Dim]:
    """A batch of all the samples, which each part must arrange in the same way."""
    if under_exact():
        raise Refusal("it joins along the batch dimension")
    parts = [dims_of(x) for x in tensors]
    kinds = [[[(f.batch, f.ordinary) for f in dim] for dim in dims] for dims in parts]
    if any(kind != kinds[0] for kind in kinds) or not parts[0][d][0].batch:
        raise Refusal("it joins batches that are not padded along the same dimensions")

    def joined(factors: tuple[Factor, ...]) -> Factor:
        if factors[0].batch:
            return Factor(sum([f.size for f in factors]), batch=True)
        if any(f.size != factors[0].size for f in factors):
            raise Refusal("it joins batches whose dimensions were merged from different sizes")
        lengths = [f.lengths for f in factors if f.lengths is not None]
        return Factor(factors[0].size, torch.cat(lengths) if lengths else None)

    return [
        tuple([joined(factors) for factors in zip(*dim, strict=True)])
        for dim in zip(*parts, strict=True)
    ]


@rule(torch.hstack)
def hstack(function: Function, tensors: Sequence[Tensor]) -> Tensor:
    return cat(torch.cat, tensors, 0 if tensors[0].dim() == 1 else 1)


@rule(torch.stack)
def stack(function: Function, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    result = function(tensors, dim)
    dims = list(aligned([(x, range(x.dim())) for x in tensors]).values())
    dims.insert(axis(dim, result.dim()), ())
    return wrap(result, dims)


@rule("split chunk tensor_split split_with_sizes", *torch_internals.NATIVE_SPLIT)
def split(function: Function, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    x = args[0] if args else kwargs.pop("input" if "input" in kwargs else "tensor")
    parts = function(plain(x), *args[1:], **kwargs)
    d = axis(args[2] if len(args) > 2 else kwargs.get("dim", 0), len(padding_of(x).dims))
    dims = dims_of(x)
    if is_padded(dims[d]):
        raise Refusal(
            "where it cuts a padded dimension depends on that dimension's size", "Slice it instead."
        )
    if not dims[d]:
        return tuple(wrap(part, x._padding, has_zero_padding(x)) for part in parts)
    results, start = [], 0
    for part in parts:
        results.append(sliced(x, d, slice(start, start + part.shape[d])))
        start += part.shape[d]
    return tuple(results)


@rule("unbind")
def unbind(function: Function, input: PaddedTensor, dim: int = 0) -> tuple[Tensor, ...]:
    d, dims = axis(dim, input.dim()), dims_of(input)
    if is_ordinary(dims[d]) and not has_batch(dims[d]):
        rest = Padding(dims[:d] + dims[d + 1 :])
        return tuple(wrap(part, rest, has_zero_padding(input)) for part in function(input, dim))
    return tuple(selected(input, d, n) for n in range(input.shape[d]))
