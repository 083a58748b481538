"""Operations that work along a dimension: softmax, scans, sorting, transforms, flips and rolls."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..calls import Function
from ..executors.moves import taken
from ..layout import coalesced, has_batch, layout_of
from ..plans import Call, Composite, Description, Operand, Var
from ..registry import composite, rule
from ..tensor import PaddedTensor, wrapped
from .common import (
    PICKS_SAMPLES,
    all_ordinary,
    along,
    body_of,
    label_at,
    labels_at,
    labels_of,
    moves_samples,
    repeated,
    unpacked_args,
)


def softmax_dim(dim: int | None, rank: int) -> int:
    """Without a `dim`, torch chooses one by the rank."""
    return label_at((0 if rank in (0, 1, 3) else 1) if dim is None else dim, rank)


@rule("softmax log_softmax softmin")
def softmax(
    call: Call, /, input: Operand, dim: Any = None, *args: Any, **kwargs: Any
) -> Description:
    fill = math.inf if "min" in call.name else -math.inf
    return along(
        input, [softmax_dim(dim, input.rank)], fill=fill, joins=True, work=20 * input.width
    )


@rule("cumsum cumprod cummax cummin logcumsumexp")
def scan(call: Call, /, input: Operand, dim: int, **kwargs: Any) -> Description:
    """The padding follows the valid positions, and so reaches none of them."""
    d = label_at(dim, input.rank)
    return along(input, [d], fill=1 if input.rank and len(input.dims[d]) == 1 else None)


@rule("tril triu")
def triangle(call: Call, /, input: Operand, diagonal: int = 0) -> Description:
    is_simple = all(len(dim) == 1 for dim in input.dims[-2:])
    return along(input, [-2, -1], fill=0 if is_simple else None, leading=labels_of(input)[:-2])


@rule("sort argsort glu")
def sort(call: Call, /, input: Operand, dim: int = -1, *args: Any, **kwargs: Any) -> Description:
    return along(input, [label_at(dim, input.rank)], call.name != "glu")


@rule("topk diff", *[getattr(torch.fft, name) for name in ("fft", "ifft", "rfft", "irfft")])
def resizing(
    call: Call, /, input: Operand, *args: Any, dim: Any = -1, **kwargs: Any
) -> Description:
    if len(call.operands) > 1:
        return None
    dim = args[1] if args[1:] else dim
    return along(input, [label_at(-1 if dim is None else dim, input.rank)], False)


@rule("multinomial")
def multinomial(call: Call, /, input: Operand, *args: Any, **kwargs: Any) -> Description:
    return along(input, [-1], False)


@rule(F.normalize)
def normalize(
    call: Call, /, input: Operand, p: float = 2, dim: Any = 1, *args: Any, **kwargs: Any
) -> Description:
    dims = labels_of(input) if dim is None else labels_at(dim, input.rank)
    return along(input, dims, fill=0 if isinstance(p, str) or p > 0 else None)


@composite(F.gumbel_softmax, F.lp_pool1d, F.lp_pool2d, F.lp_pool3d)
def written_in_python(function: Function, *args: Any, **kwargs: Any) -> Any:
    return body_of(function)(*args, **kwargs)


def _moved(x: Operand, dims: list[int], one_dim: Function) -> Description:
    """An operation that rearranges each of `dims` by itself."""
    if all_ordinary(x, dims) or not x.layout or not x.layout.axes or x.layout.is_stock:
        return along(x, dims)
    if moves_samples(x, dims):
        return PICKS_SAMPLES
    return Composite(one_dim) if all(len(x.dims[d]) == 1 for d in dims) else along(x, dims)


@rule("flip")
def flip(call: Call, /, input: Operand, *args: Any, dims: Any = None) -> Description:
    labels = labels_at(unpacked_args(args) if args else dims, input.rank)

    def flipped(function: Function, x: Any, *args: Any, **kwargs: Any) -> Tensor:
        for d in labels:
            if not isinstance(input.dims[d][0], Var):
                x = x.flip(d)
                continue
            size = x.shape[d]
            x = taken(x, d, size, lambda at, own: own(size) - 1 - at, ["flip"], x._batch)  # noqa: B023
        return x

    return _moved(input, labels, flipped) if input.rank and len({*labels}) == len(labels) else None


@rule("roll")
def roll(call: Call, /, input: Operand, shifts: Any, dims: Any = ()) -> Description:
    labels, steps = labels_at(() if dims is None else dims, input.rank), repeated(shifts, 1)

    def rolled(function: Function, x: Any, *args: Any, **kwargs: Any) -> Tensor:
        for d, step in zip(labels, steps, strict=True):
            if not isinstance(input.dims[d][0], Var):
                x = x.roll(step, d)
                continue
            size = x.shape[d]
            x = taken(x, d, size, lambda at, own: (at - step) % own(size), ["roll", step], x._batch)  # noqa: B023
        return x.contiguous()

    return _moved(input, labels, rolled) if input.rank and len(labels) == len(steps) else None


@rule("repeat_interleave")
def repeat_interleave(
    call: Call, /, input: Operand, repeats: Any = None, dim: int | None = None, **kwargs: Any
) -> Description:
    if not isinstance(repeats, int) or repeats < 1 or dim is None or not input.rank or kwargs:
        return None
    d = label_at(dim, input.rank)
    if len(input.dims[d]) == 1 and not has_batch(input.dims[d]):
        return along(input, [d], fill=0, resize={d: lambda size: size * repeats})

    def interleaved(function: Function, x: PaddedTensor, *args: Any, **kwargs: Any) -> Tensor:
        dims = list(x._layout.dims)
        dims[d] = coalesced((*dims[d], int(repeats)))
        return wrapped(function(x._data, repeats, d), layout_of(tuple(dims)), x._batch)

    return Composite(interleaved)
