"""Reductions. One to a single value is each sample's own: see `totals.py`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..calls import Arguments, Function, Keywords, name_of
from ..errors import refuse
from ..executors.lining_up import like
from ..executors.loop import per_sample
from ..executors.moves import flat_samples
from ..layout import BATCH, layout_of
from ..plans import Aligned, Composite, Description, Operand, PaddedBlock, RuleContext
from ..registry import rule
from ..tensor import PaddedTensor, Total, dims_of, from_data
from ..totals import shared
from .elementwise import promoted
from .labels import Ints, label_at, labels_at, labels_except, labels_of, unary

# The value that leaves each reduction's result as it is.
_NEUTRAL = {
    **dict.fromkeys(["sum", "nansum", "mean", "any", "count_nonzero"], 0.0),
    **dict.fromkeys(["prod", "all"], 1.0),
    **dict.fromkeys(["amax", "max", "argmax", "logsumexp"], -math.inf),
    **dict.fromkeys(["amin", "min", "argmin"], math.inf),
}
# Along a dimension, these share a gradient among ties, as `x.max()` and `x.min()` do.
_ALONG_A_DIM = {"max": "amax", "min": "amin"}


def _reduced_labels(x: Operand, dim: Ints | None) -> list[int]:
    return labels_at(dim, x.rank) or labels_of(x)


def _reduced(
    call: RuleContext, x: Operand, dim: Ints | None, keepdim: bool, **options: Any
) -> Description:
    given = [] if dim is None else list(dim) if isinstance(dim, Sequence) else [dim]
    dims = _reduced_labels(x, dim)
    if x.layout is None or not x.rank:
        return None
    is_single = all(x.dims[d] == (1,) for d in labels_of(x) if d not in dims)
    has_batch_dim = x.layout.batch_dim is not None
    may_be_batch = not has_batch_dim and call.count > 1 and x.dims[0] == (call.count,)
    if may_be_batch and x.layout.axes and labels_of(x)[0] in dims:
        return Composite(_over_plain_count)
    # Only a dimension counted from the front names the batch. Code that counts from the end takes
    # it for something else, such as channels, and gets each sample's own value.
    if not given or (is_single and has_batch_dim and x.layout.batch_dim not in given):
        return Composite(_over_all_dims if not given and not keepdim else _as_loop)
    result = labels_except(x, dims) if keepdim else [d for d in labels_of(x) if d not in dims]
    return unary(x, result, **options)


def _over_plain_count(
    function: Function, x: PaddedTensor, *args: object, **kwargs: object
) -> object:
    """A plain N, as in `arange(T) < lengths[:, None]`, may be the batch or count something else."""
    own = like(x, [(BATCH,), *dims_of(x)[1:]], x._batch)
    if own is None or x._batch.is_traced or not bool((own._data == 1).all()):
        refuse(
            f"{name_of(function)} reduces a dimension of size N, which may be the batch",
            "If it is, make the tensor with x.shape[0] in place of len(x), or with ones_like.",
        )
    return function(own, *args, **kwargs)  # it is the mask


def _over_all_dims(function: Function, x: PaddedTensor, *args: object, **kwargs: object) -> object:
    name = name_of(function)
    if name not in _NEUTRAL or args or {*kwargs} - {"dtype"}:
        return _as_loop(function, x, *args, **kwargs)
    if name in _ALONG_A_DIM and not x._batch.is_traced and 0 in x._batch.rows and x._batch.total:
        return shared(function(x._data), x._batch)  # an empty sample has no maximum of its own
    each = getattr(flat_samples(x), _ALONG_A_DIM.get(name, name))(1, **kwargs)
    return _with_total(from_data(each._data, layout_of(()), each._batch), function, x, args, kwargs)


def _as_loop(function: Function, x: PaddedTensor, *args: object, **kwargs: object) -> object:
    return _with_total(per_sample(function, (x, *args), kwargs, None), function, x, args, kwargs)


def _with_total(
    result: Any, function: Function, x: PaddedTensor, args: Arguments, kwargs: Keywords
) -> object:
    """Keep the whole batch's value beside the samples' own."""
    has_positions = name_of(function).startswith("arg") and not x._layout.data_is_stock
    if x._layout.is_stacked or has_positions:
        return result
    whole = function(x._data, *args, **kwargs)
    is_flat = name_of(function) == "sum" and x._layout.axes > 0 and x._layout.data_is_stock
    pairs = [(result, whole)] if isinstance(whole, Tensor) else zip(result, whole, strict=True)
    for each, total in pairs:
        each._total = Total(total, is_flat)
    return result


def _count(mask: Tensor, x: Tensor, dims: list[int]) -> Tensor:
    """The number of valid values along `dims`."""
    return mask.sum(dims, keepdim=True) * math.prod([x.shape[d] // mask.shape[d] for d in dims])


def masked_mean(x: Tensor, mask: Tensor, dims: list[int]) -> Tensor:
    """Of a tensor whose padding is 0. It keeps the dimensions, and sums in 32 bits or more."""
    total = x.sum(dims, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
    return total / _count(mask, x, dims).clamp(min=1)


@rule("sum nansum mean prod amax amin any all count_nonzero logsumexp argmax argmin")
@rule("max min median mode aminmax nanmean")
def reduction(
    call: RuleContext,
    input: Operand,
    dim: Ints | None = None,
    keepdim: bool = False,
    **kwargs: object,
) -> Description:
    if len(call.operands) > 1:
        return promoted(call) if call.name in ("max", "min") else None
    dims = _reduced_labels(input, dim)
    gives_positions = call.name in ("argmax", "argmin", "max", "min", "median", "mode")
    # In a merged dimension, the padding would shift the positions.
    is_shifted = gives_positions and any(len(input.dims[d]) > 1 for d in dims if input.rank)

    def mean(
        block: PaddedBlock, function: Function, x: Tensor, *args: object, **kwargs: Any
    ) -> Tensor:
        x = x.to(kwargs.get("dtype") or x.dtype)
        if not (x.is_floating_point() or x.is_complex()):
            return function(x, *args, **kwargs)  # for its error
        result = masked_mean(x, block.mask(input, x.device), dims).to(x.dtype)
        return result if keepdim else result.squeeze(dims)

    fill = None if is_shifted else _NEUTRAL.get(call.name)
    padded = mean if call.name == "mean" else None
    return _reduced(call, input, dim, keepdim, fill=fill, padded=padded, joins=not gives_positions)


@rule("var std var_mean std_mean")
def spread(
    call: RuleContext,
    input: Operand,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: float | None = None,
) -> Description:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    correction = int(unbiased) if correction is None else correction
    dims = _reduced_labels(input, dim)

    def padded(
        block: PaddedBlock, function: Function, x: Tensor, *_: object, **__: object
    ) -> object:
        mask = block.mask(input, x.device)
        mean = masked_mean(x, mask, dims)
        centred = (x - mean).masked_fill(~mask, 0)
        freedom = (_count(mask, x, dims) - correction).clamp(min=0).to(mean.real.dtype)
        if call.name.startswith("std"):  # whose gradient is 0 where all values are equal
            result = torch.linalg.vector_norm(centred, 2, dims, True) / freedom.sqrt()
        else:
            result = centred.abs().square().sum(dims, keepdim=True) / freedom
        pair = result.to(x.real.dtype), mean.to(x.dtype)
        results = [y if keepdim else y.squeeze(dims) for y in pair]
        return tuple(results) if call.name.endswith("mean") else results[0]

    return _reduced(call, input, dim, keepdim, fill=0, padded=padded, joins=True)


@rule("norm", torch.linalg.vector_norm, torch.linalg.norm)
def norm(
    call: RuleContext,
    input: Operand,
    p: float | str | None = None,
    dim: Ints | None = None,
    keepdim: bool = False,
    *args: object,
    **kwargs: Any,
) -> Description:
    p = kwargs.get("ord", p)
    is_matrix = p == "nuc" or (call.name == "linalg_norm" and p not in (None, "fro"))
    if is_matrix and not (isinstance(dim, int) or input.rank == 1):
        return None
    fill = 0 if p is None or isinstance(p, str) or p >= 0 else None
    return _reduced(call, input, dim, keepdim, fill=fill, joins=True)


@rule("cosine_similarity")
def cosine(x1: Operand, x2: Operand, dim: int = 1, eps: float = 1e-8) -> Description:
    rank = max(x1.rank, x2.rank)
    result = [d for d in labels_of(rank) if d != label_at(dim, rank)]
    return Aligned([(x1, labels_of(x1)), (x2, labels_of(x2))], result)
