"""Operations along a dimension that keep the rank: scans, reorderings, gates and transforms."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._core.layouts import axis

from ..errors import Refusal, require_lengths
from ..padding import has_batch, is_ordinary, is_padded
from ..registry import Function, name_of, rule
from ..tensor import (
    dims_of,
    like,
    padding_of,
    require_plain,
    wrap,
    wrap_view,
    zero_padding,
    zero_padding_for_grad,
)
from .common import (
    axes,
    broadcast,
    each,
    listed,
    positions,
    resized,
    sample_by_sample,
    take,
    with_size,
)
from .elementwise import elementwise
from .indexing import by_tensors
from .reductions import vector_norm


def on_features(function: Function, x: Tensor, dims: list[int], *args: Any, **kwargs: Any) -> Any:
    """Any operation is right if it works along ordinary dimensions only."""
    require_plain(*args, *kwargs.values())
    padding_of(x).require_ordinary(*dims)
    return each(function(zero_padding_for_grad(x), *args, **kwargs), lambda result: like(x, result))


@rule(torch.bucketize, torch.isin)
def look_up(function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return on_features(function, input, [], *args, **kwargs)


@rule(F.glu)
def glu(function: Function, input: Tensor, dim: int = -1) -> Tensor:
    return on_features(function, input, [dim], dim)


@rule(F.local_response_norm, F.channel_shuffle)
def across_channels(function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return on_features(function, input, [1], *args, **kwargs)


@rule(F.gumbel_softmax)
def gumbel_softmax(
    function: Function,
    logits: Tensor,
    tau: float = 1,
    hard: bool = False,
    eps: float = 1e-10,
    dim: int = -1,
) -> Tensor:
    return on_features(function, logits, [dim], tau, hard, eps, dim)


@rule(torch.fft.fft, torch.fft.ifft, torch.fft.rfft, torch.fft.irfft)
def fft(
    function: Function, input: Tensor, n: int | None = None, dim: int = -1, norm: Any = None
) -> Tensor:
    return on_features(function, input, [dim], n, dim, norm)


@rule(torch.cumsum, Tensor.cumsum, torch.cumprod, Tensor.cumprod, "cummax cummin logcumsumexp")
def scan(function: Function, input: Tensor, dim: int, **kwargs: Any) -> Any:
    d = axis(dim, input.dim())
    if has_batch(dims_of(input)[d]):
        padding_of(input).require_ordinary(d)
    elif is_padded(dims_of(input)[d]) and name_of(function) != "cumsum":
        padding_of(input).lengths_along(d)  # a zero is neutral in a sum only: it must come last
    return each(function(zero_padding(input), dim, **kwargs), lambda result: like(input, result))


@rule("diff")
def diff(
    function: Function,
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Any = None,
    append: Any = None,
) -> Tensor:
    if prepend is not None or append is not None:
        raise Refusal("it has prepend or append", "Concatenate them first.")
    d = axis(dim, input.dim())
    if is_ordinary(dims_of(input)[d]):
        return like(input, function(input, n, dim))
    lengths = (padding_of(input).lengths_along(d) - n).clamp(min=0)
    return resized(dims_of(input), function(input, n, dim), {d: lengths})


@rule(torch.tril, Tensor.tril, torch.triu, Tensor.triu)
def triangle(function: Function, input: Tensor, diagonal: int = 0) -> Tensor:
    for d in input.dim() - 2, input.dim() - 1:
        if not is_ordinary(dims_of(input)[d]):
            padding_of(input).lengths_along(d)
    return like(input, function(input, diagonal))


@rule("flip")
def flip(function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    function(input.detach(), *args, **kwargs)  # torch's errors
    x = input
    for d in [axis(d, x.dim()) for d in listed(args, kwargs)]:
        if is_ordinary(dims_of(x)[d]):
            x = like(x, x.flip(d), keeps_zero=True)
        elif not is_padded(dims_of(x)[d]):
            x = by_tensors(x, {d: torch.arange(x.shape[d], device="cpu").flip(0)})
        else:
            lengths = padding_of(x).lengths_along(d)
            index, ends = positions(x.shape[d], lengths)
            x = take(x, d, ends - 1 - index, lengths)
    return x


@rule("roll")
def roll(function: Function, input: Tensor, shifts: Any, dims: Any = None) -> Tensor:
    if dims is None:
        raise Refusal("it flattens the batch", "Give it dims.")
    x = input
    for shift, d in zip(listed([shifts], {}), axes(dims, x.dim()), strict=True):
        if is_ordinary(dims_of(x)[d]):
            x = like(x, x.roll(shift, d), keeps_zero=True)
        else:
            lengths = padding_of(x).lengths_along(d)
            index, ends = positions(x.shape[d], lengths)
            x = take(x, d, (index - shift) % ends.clamp(min=1), lengths)
    return x


@rule("sort argsort")
def sort(
    function: Function,
    input: Tensor,
    dim: int = -1,
    descending: bool = False,
    *,
    stable: bool = False,
) -> Any:
    def order(x: Tensor) -> Tensor:
        return x.detach().argsort(dim=dim, descending=descending, stable=stable)

    if is_ordinary(dims_of(input)[axis(dim, input.dim())]):
        return on_features(function, input, [dim], dim=dim, descending=descending, stable=stable)
    padding_of(input).lengths_along(axis(dim, input.dim()))
    indices = sample_by_sample(input, order, input.shape)
    if name_of(function) == "argsort":
        return like(input, indices)
    return torch.return_types.sort((like(input, input.gather(dim, indices)), like(input, indices)))


@rule("topk")
def topk(
    function: Function,
    input: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> Any:
    d, dims = axis(dim, input.dim()), dims_of(input)
    if is_ordinary(dims[d]):
        return on_features(function, input, [d], k, dim, largest, sorted)
    lengths = padding_of(input).lengths_along(d)
    require_lengths(lengths >= k, lengths, "each sample must have k values")
    shape = with_size(input.shape, d, k)
    indices = sample_by_sample(
        input, lambda x: x.detach().topk(k, d, largest, sorted).indices, shape
    )
    dims[d] = ()
    return torch.return_types.topk((wrap(input.gather(d, indices), dims), wrap(indices, dims)))


@rule(F.cosine_similarity)
def cosine_similarity(
    function: Function, x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8
) -> Tensor:
    dims = broadcast([x1, x2])
    a, b = (zero_padding(wrap_view(x, dims)) for x in torch.broadcast_tensors(x1, x2))
    del dims[dim]
    return wrap(function(a, b, dim, eps), dims)


@rule(F.pairwise_distance)
def pairwise_distance(
    function: Function,
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    eps: float = 1e-6,
    keepdim: bool = False,
) -> Tensor:
    differences = elementwise(torch.add, elementwise(torch.sub, x1, x2), eps)
    return vector_norm(torch.linalg.vector_norm, differences, p, -1, keepdim)
