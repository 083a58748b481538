"""Reductions. Over the batch as well, they see the valid positions of all samples joined."""

from typing import Any

import torch
from torch import Tensor

from isonorm._core import torch_internals

from ..context import under_exact
from ..errors import Refusal, require_lengths
from ..fill import fill
from ..padding import Dim, counts_along, has_batch, is_padded, is_scattered
from ..registry import Function, name_of, rule
from ..tensor import dims_of, filled, mask_of, padding_of, wrap, zero_padding, zero_padding_for_grad
from .common import axes, each, highest, lowest, sample_by_sample, with_size
from .elementwise import elementwise


class Reduction:
    """Which dimensions go, and what that leaves."""

    def __init__(self, x: Tensor, dim: Any, keepdim: bool) -> None:
        self.x, self.over = x, axes(dim, x.dim())
        dims = dims_of(x)
        self.padded = [d for d in self.over if is_padded(dims[d])]
        self.joins = any(has_batch(dims[d]) for d in self.over)
        if self.joins and under_exact():
            raise Refusal("it reduces the batch dimension")
        self.left: list[Dim] = [
            () if d in self.over else dim
            for d, dim in enumerate(dims)
            if keepdim or d not in self.over
        ]

    def source(self, neutral: Any) -> Tensor:
        if not self.padded:
            return zero_padding_for_grad(self.x)
        return zero_padding(self.x) if neutral == 0 else filled(self.x, neutral)

    def count(self, keepdim: bool) -> Tensor:
        """The number of valid values behind each result."""
        mask = mask_of(self.x)
        count = mask.sum(self.over, keepdim=keepdim)
        for d in self.over:
            count = count if mask.shape[d] != 1 else count * self.x.shape[d]
        return count

    def require_values(self) -> None:
        for d in [] if self.joins else self.padded:
            counts: Any = counts_along(dims_of(self.x)[d])
            require_lengths(
                counts > 0, counts, "each sample must have a value", "Drop that sample."
            )

    def marked(self, result: Any) -> Any:
        return each(result, lambda tensor: wrap(tensor, self.left))


@rule("sum nansum any")
def total(
    function: Function, input: Tensor, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Tensor:
    reduction = Reduction(input, dim, keepdim)
    source = reduction.source(0) if reduction.padded else input
    return reduction.marked(function(source, reduction.over, keepdim, **kwargs))


@rule("count_nonzero")
def count_nonzero(function: Function, input: Tensor, dim: Any = None) -> Tensor:
    reduction = Reduction(input, dim, False)
    return reduction.marked(function(reduction.source(0), reduction.over))


@rule("prod all")
def product(
    function: Function, input: Tensor, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Tensor:
    reduction = Reduction(input, dim, keepdim)
    over = [] if dim is None and not keepdim else [dim, keepdim]
    return reduction.marked(function(reduction.source(1), *over, **kwargs))


@rule(*torch_internals.ALL_TRUE)
def all_true(function: Function, input: Tensor) -> Tensor:
    return function(filled(input, True))


@rule("mean")
def mean(
    function: Function, input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    reduction = Reduction(input, dim, keepdim)
    dtype = dtype or input.dtype
    if not reduction.padded or not (dtype.is_floating_point or dtype.is_complex):  # torch's error
        return reduction.marked(function(input, reduction.over, keepdim, dtype=dtype))
    sums = zero_padding(input).sum(reduction.over, keepdim, dtype=_wide(dtype))
    return reduction.marked((sums / reduction.count(keepdim).clamp(min=1)).to(dtype))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@rule("amax amin")
def extreme(function: Function, input: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
    reduction = Reduction(input, dim, keepdim)
    reduction.require_values()
    source = reduction.source(_neutral(function, input))
    return reduction.marked(function(source, reduction.over, keepdim))


def _neutral(function: Function, x: Tensor) -> Any:
    return lowest(x.dtype) if "max" in name_of(function) else highest(x.dtype)


@rule("max min argmax argmin")
def located_extreme(
    function: Function, input: Tensor, dim: Any = None, keepdim: bool = False, other: Any = None
) -> Any:
    largest = "max" in name_of(function)
    if other is not None or isinstance(dim, Tensor):
        pairwise = torch.maximum if largest else torch.minimum
        return elementwise(pairwise, input, dim if other is None else other)
    if dim is None:
        if "arg" in name_of(function):
            raise Refusal("an index into the flattened batch depends on the padded size")
        return extreme(torch.amax if largest else torch.amin, input)
    reduction = Reduction(input, dim, keepdim)
    if reduction.padded and reduction.joins:
        raise Refusal("an index into the flattened batch depends on the padded size", "Use amax.")
    reduction.require_values()
    result = function(reduction.source(_neutral(function, input)), dim, keepdim)
    if is_scattered(dims_of(input)[dim]):  # alone, an index would count no padding
        indices = result if isinstance(result, Tensor) else result.indices
        ranks = (mask_of(input).cumsum(dim) - 1).expand(input.shape)
        indices = ranks.gather(dim, indices if keepdim else indices.unsqueeze(dim)).view_as(indices)
        result = indices if isinstance(result, Tensor) else type(result)((result.values, indices))
    return reduction.marked(result)


@rule("logsumexp")
def logsumexp(function: Function, input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    if not input.is_floating_point():
        input = wrap(input.to(torch.get_default_dtype()), padding_of(input))
    reduction = Reduction(input, dim, keepdim)
    return reduction.marked(function(reduction.source(-torch.inf), reduction.over, keepdim))


@rule("median nanmedian")
def median(function: Function, input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return function(input.masked_select(mask_of(input)))
    reduction = Reduction(input, dim, keepdim)
    if not reduction.padded:
        return reduction.marked(function(reduction.source(0), dim, keepdim))
    padding_of(input).lengths_along(reduction.over[0])
    reduction.require_values()
    shape = with_size(input.shape, reduction.over[0], 1)
    indices = sample_by_sample(input, lambda x: function(x.detach(), dim, True).indices, shape)
    result = [t if keepdim else t.squeeze(dim) for t in (input.gather(dim, indices), indices)]
    return reduction.marked(getattr(torch.return_types, name_of(function))(result))


@rule("var std var_mean std_mean")
def spread(
    function: Function,
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    reduction = Reduction(input, dim, keepdim)
    if not reduction.padded or not (input.is_floating_point() or input.is_complex()):
        source = reduction.source(0)
        return reduction.marked(
            function(source, reduction.over, correction=correction, keepdim=keepdim)
        )
    x, over = zero_padding(input).to(_wide(input.dtype)), reduction.over
    centre = x.sum(over, True) / reduction.count(True).clamp(min=1)
    deviations = fill(x - centre, mask_of(input), 0)
    count = reduction.count(keepdim)
    freedom = torch.where(count == 0, 1, count.to(x.real.dtype) - correction).clamp(min=0)
    if name_of(function).startswith("std"):  # a norm's gradient is 0 at 0, as that of torch's std
        result = torch.linalg.vector_norm(deviations, 2, over, keepdim) / freedom.sqrt()
    else:
        result = (deviations * deviations.conj()).real.sum(over, keepdim) / freedom
    result = result.to(input.real.dtype)
    if not name_of(function).endswith("mean"):
        return reduction.marked(result)
    return reduction.marked((result, centre.reshape(result.shape).to(input.dtype)))


@rule(torch.linalg.vector_norm)
def vector_norm(
    function: Function,
    x: Tensor,
    ord: float = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Tensor:
    reduction = Reduction(x, dim, keepdim)
    source = reduction.source(0 if ord >= 0 else torch.inf)
    return reduction.marked(function(source, ord, reduction.over, keepdim, dtype=dtype))


@rule(torch.norm, Tensor.norm)
def norm(
    function: Function,
    input: Tensor,
    p: Any = "fro",
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Tensor:
    if p == "nuc":
        raise Refusal("it is a matrix norm")
    order = 2 if p is None or p == "fro" else p
    return vector_norm(torch.linalg.vector_norm, input, order, dim, keepdim, dtype=dtype)


@rule(torch.linalg.norm)
def linalg_norm(
    function: Function,
    input: Tensor,
    ord: Any = None,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Tensor:
    if ord is not None and ord != "fro" and len(axes(dim, input.dim())) != 1:
        raise Refusal("it is a matrix norm")
    return norm(function, input, ord, dim, keepdim, dtype)
