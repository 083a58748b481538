"""Operations that work along a dimension: softmax, scans, sorting, transforms, flips and rolls."""

import math

import torch.nn.functional as F
from torch import Tensor, fft

from ..calls import Function
from ..executors.moves import select_positions
from ..layout import coalesced, has_batch_axis, layout_of
from ..plans import Composite, Description, Operand, RuleContext, Var
from ..registry import composite, rule
from ..tensor import PaddedTensor, from_data
from .common import body_of, moves_samples, picked_samples, repeated, unpacked_args
from .labels import Ints, all_ordinary, along, label_at, labels_at, labels_of


def softmax_dim(dim: int | None, rank: int) -> int:
    """Without a `dim`, torch chooses one by the rank."""
    return label_at((0 if rank in (0, 1, 3) else 1) if dim is None else dim, rank)


@rule("softmax log_softmax softmin")
def softmax(
    call: RuleContext, input: Operand, dim: int | None = None, *_: object, **__: object
) -> Description:
    d, fill = softmax_dim(dim, input.rank), math.inf if "min" in call.name else -math.inf
    return along(input, [d], fill=fill, joins=True, work=20 * input.width)


@rule("cumsum cumprod cummax cummin logcumsumexp")
def scan(input: Operand, dim: int, **kwargs: object) -> Description:
    """The padding follows the valid positions, and so reaches none of them."""
    d = label_at(dim, input.rank)
    return along(input, [d], fill=1 if input.rank and len(input.dims[d]) == 1 else None)


@rule("tril triu")
def triangle(input: Operand, diagonal: int = 0) -> Description:
    is_merged = any(len(dim) > 1 for dim in input.dims[-2:])
    return along(input, [-2, -1], fill=None if is_merged else 0, leading=labels_of(input)[:-2])


@rule("sort argsort glu")
def sort(call: RuleContext, input: Operand, dim: int = -1, *_: object, **__: object) -> Description:
    return along(input, [label_at(dim, input.rank)], keeps_size=call.name != "glu")


@rule("topk diff", fft.fft, fft.ifft, fft.rfft, fft.irfft)
def resizing(
    call: RuleContext,
    input: Operand,
    n: object = None,
    dim: int | None = None,
    *_: object,
    **__: object,
) -> Description:
    if len(call.operands) > 1:
        return None
    return along(input, [label_at(-1 if dim is None else dim, input.rank)], keeps_size=False)


@rule("multinomial")
def multinomial(input: Operand, *_: object, **__: object) -> Description:
    return along(input, [-1], keeps_size=False)


@rule(F.normalize)
def normalize(
    input: Operand, p: float | str = 2, dim: Ints | None = 1, *_: object, **__: object
) -> Description:
    return along(input, labels_at(dim, input.rank), fill=0 if isinstance(p, str) or p > 0 else None)


@composite(F.gumbel_softmax, F.lp_pool1d, F.lp_pool2d, F.lp_pool3d)
def written_in_python(function: Function, *args: object, **kwargs: object) -> Tensor:
    return body_of(function)(*args, **kwargs)


def _rearranged(x: Operand, dims: list[int], dim_by_dim: Function) -> Description:
    """An operation that reorders each of `dims` by itself, as the composite `dim_by_dim` does."""
    if all_ordinary(x, dims) or not x.layout or not x.layout.axes or x.layout.data_is_stock:
        return along(x, dims)
    if moves_samples(x, dims):
        return Composite(picked_samples)
    return Composite(dim_by_dim) if all(len(x.dims[d]) == 1 for d in dims) else along(x, dims)


def _flipped(x: PaddedTensor, d: int) -> Tensor:
    size = x.shape[d]
    return select_positions(x, d, size, lambda at, own: own(size) - 1 - at, ["flip"], x._batch)


def _rolled(x: PaddedTensor, n: int, d: int) -> Tensor:
    size = x.shape[d]
    return select_positions(x, d, size, lambda at, own: (at - n) % own(size), ["roll", n], x._batch)


@rule("flip")
def flip(input: Operand, *args: Ints, dims: Ints | None = None) -> Description:
    labels = labels_at(unpacked_args(args, dims), input.rank)
    if not input.rank or len({*labels}) < len(labels):
        return None

    def flipped(function: Function, x: Tensor, *_: object, **__: object) -> Tensor:
        for d in labels:
            if isinstance(input.dims[d][0], Var) and type(x) is PaddedTensor:
                x = _flipped(x, d)
            else:
                x = x.flip(d)
        return x

    return _rearranged(input, labels, flipped)


@rule("roll")
def roll(input: Operand, shifts: Ints, dims: Ints | None = ()) -> Description:
    labels, steps = labels_at(() if dims is None else dims, input.rank), repeated(shifts, 1)
    if not input.rank or len(labels) != len(steps):
        return None

    def rolled(function: Function, x: Tensor, *_: object, **__: object) -> Tensor:
        for d, n in zip(labels, steps, strict=True):
            if isinstance(input.dims[d][0], Var) and type(x) is PaddedTensor:
                x = _rolled(x, n, d)
            else:
                x = x.roll(n, d)
        return x.contiguous()

    return _rearranged(input, labels, rolled)


@rule("repeat_interleave")
def repeat_interleave(
    input: Operand, repeats: int | Operand | None = None, dim: int | None = None, **kwargs: object
) -> Description:
    if not isinstance(repeats, int) or repeats < 1 or dim is None or not input.rank or kwargs:
        return None
    d = label_at(dim, input.rank)
    if len(input.dims[d]) == 1 and not has_batch_axis(input.dims[d]):
        return along(input, [d], fill=0, resize={d: lambda size: size * repeats})

    def interleaved(function: Function, x: PaddedTensor, *_: object, **__: object) -> Tensor:
        dims = list(x._layout.dims)
        dims[d] = coalesced((*dims[d], int(repeats)))
        return from_data(function(x._data, repeats, d), layout_of(tuple(dims)), x._batch)

    return Composite(interleaved)
