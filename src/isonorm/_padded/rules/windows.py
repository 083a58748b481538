"""Operations that slide a window, or add a border: convolutions, pooling, `pad`, resampling."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batch import ANY
from ..calls import Function
from ..context import current
from ..executors.moves import Source, select_positions
from ..expression import Formula, least
from ..layout import has_batch_axis
from ..plans import Aligned, Composite, Description, Operand, PaddedBlock, RuleContext, Var
from ..registry import rule
from ..size import Size, computed, holds
from ..tensor import batch_in, dims_of
from ..views import stored
from .common import as_number, fall_back, repeated
from .labels import Ints, all_ordinary, along, label_at, labels_except, labels_of, unary
from .reductions import masked_mean

_REORDER = 30  # what a CPU's convolution spends on each weight in every call, in multiply-adds


class _Window(NamedTuple):
    size: int
    stride: int
    padding: int  # on each side
    dilation: int
    ceil_mode: bool = False

    def output_size(self, length: int) -> int:
        last_start = length + 2 * self.padding - self.dilation * (self.size - 1) - 1
        if not self.ceil_mode:
            return last_start // self.stride + 1
        # A last window that would start in the border is left out.
        return least(last_start + self.stride - 1, length + self.padding - 1) // self.stride + 1


def _windows(k: int, *settings: Any) -> list[Formula | None]:
    """The `counts` of `_sliding`, from the fields of `_Window` as torch's functions take them."""
    windows = [_Window(*each) for each in zip(*[repeated(s, k) for s in settings], strict=True)]
    return [None if window[:3] == (1, 1, 0) else window.output_size for window in windows]


def _spatial_rank(call: RuleContext) -> int:
    return next(int(c) for c in call.name if c.isdigit())


def _sliding(
    x: Operand, counts: Sequence[Formula | None], mixes_channels: bool = False, **options: Any
) -> Aligned:
    """`counts` gives each spatial dimension's new size from the old. None is a pointwise window."""
    resize = {d: count for d, count in zip(labels_of(len(counts)), counts, strict=True) if count}
    dims = [*resize, -len(counts) - 1] if mixes_channels else list(resize)
    return along(x, dims, resize=resize, cannot_compile=_needs_grad, **options)


def _is_convolvable(x: Operand, weight: Operand, k: int) -> bool:
    """Whether the ranks fit, all samples share the weight, and the channels are not padded."""
    has_ranks = weight.rank == k + 2 and x.rank - k in (1, 2)
    return has_ranks and weight.layout is None and bool(x.size(-k - 1))


def _convolving(
    x: Operand, weight: Operand, counts: Sequence[Formula | None], strides: Ints, fill: float
) -> Aligned:
    unpadded = math.prod([x.size(d) or 1 for d in labels_of(len(counts))])
    work = weight.width * unpadded // math.prod(repeated(strides, len(counts)))
    setup = _REORDER * weight.width
    return _sliding(x, counts, mixes_channels=True, fill=fill, work=work, setup=setup)


def _needs_grad(tensors: list[Tensor]) -> bool:
    """Inductor's backward specializes on a convolution's sizes, and fails on a padded max pool."""
    return torch.is_grad_enabled() and any(stored(x).requires_grad for x in tensors)


@rule("conv1d conv2d conv3d")
def convolution(
    call: RuleContext,
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Description:
    k = _spatial_rank(call)
    if not _is_convolvable(input, weight, k):
        return None
    sizes = [size for (size,) in weight.dims[2:]]
    margins = 0 if padding == "valid" else padding
    if padding == "same":
        counts = [None if size == 1 else lambda length: length for size in sizes]
    else:
        counts = _windows(k, sizes, stride, margins, dilation)
    has_border = padding == "same" or any(repeated(margins, k))
    if current.trace is not None and {*sizes, groups} == {1} and not has_border:
        return Composite(functools.partial(_pointwise, repeated(stride, k)))
    # Without a border, no valid window reaches into the padding.
    return _convolving(input, weight, counts, stride, fill=0 if has_border else ANY)


def _pointwise(
    strides: list[int],
    function: Function,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *_: object,
    **__: object,
) -> Tensor:
    """A 1×1 convolution in a graph, where it is channels-last and torch's backward can crash."""
    steps = [slice(None)] * (input.dim() - len(strides)) + [slice(None, None, n) for n in strides]
    x, channels = input[tuple(steps)], -len(strides) - 1
    return F.linear(x.movedim(channels, -1), weight.flatten(1), bias).movedim(-1, channels)


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def transposed_convolution(
    call: RuleContext,
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Description:
    k = _spatial_rank(call)
    if not _is_convolvable(input, weight, k):
        return None
    sizes = [size for (size,) in weight.dims[2:]]
    settings = [repeated(s, k) for s in (sizes, stride, padding, output_padding, dilation)]

    def count(size: int, step: int, margin: int, extra: int, spacing: int) -> Formula:
        return lambda length: (length - 1) * step - 2 * margin + spacing * (size - 1) + extra + 1

    counts = [count(*each) for each in zip(*settings, strict=True)]
    return _convolving(input, weight, counts, strides=1, fill=0)


@rule("max_pool1d max_pool2d max_pool3d")
def max_pool(
    call: RuleContext,
    input: Operand,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Description:
    k = _spatial_rank(call)
    if return_indices or input.rank <= k:
        return None
    counts = _windows(k, kernel_size, stride or kernel_size, padding, dilation, ceil_mode)

    def as_2d(
        block: PaddedBlock, function: Function, x: Tensor, *_: object, **__: object
    ) -> Tensor:
        """The exporter specializes on the length of the input of `max_pool1d`."""
        settings = (1, kernel_size), (1, stride or kernel_size), (0, padding), (1, dilation)
        size, step, margin, spacing = [(unit, *repeated(value, 1)) for unit, value in settings]
        return F.max_pool2d(x.unsqueeze(-2), size, step, margin, spacing, ceil_mode).squeeze(-2)

    padded = as_2d if k == 1 else None
    return _sliding(input, counts, fill=-math.inf, padded=padded, work=100 * input.width)


@rule("avg_pool1d avg_pool2d avg_pool3d")
def average_pool(
    call: RuleContext,
    input: Operand,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Description:
    k = _spatial_rank(call)
    if input.rank <= k:
        return None
    counts = _windows(k, kernel_size, stride or kernel_size, padding, 1, ceil_mode)
    # Otherwise the divisor of a sample's last windows depends on where it ends.
    is_even = not ceil_mode and (count_include_pad or not any(repeated(padding, k)))
    return _sliding(input, counts, fill=0 if is_even else None, work=100 * input.width)


@rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
@rule(F.adaptive_max_pool1d, F.adaptive_max_pool2d, F.adaptive_max_pool3d)
def adaptive_pool(
    call: RuleContext, input: Operand, output_size: Ints, return_indices: bool = False
) -> Description:
    k = _spatial_rank(call)
    sizes = dict(zip(labels_of(k), repeated(output_size, k), strict=False))
    dims = [d for d, size in sizes.items() if size is not None]
    if return_indices or input.rank <= k:
        return None
    if any(sizes[d] != 1 for d in dims):
        return along(input, dims, keeps_size=False)
    if "max" in call.name:
        return along(input, dims, keeps_size=False, fill=-math.inf)

    def mean(block: PaddedBlock, function: Function, x: Tensor, *_: object, **__: object) -> Tensor:
        return masked_mean(x, block.mask(input, x.device), dims).to(x.dtype)

    return along(input, dims, keeps_size=False, fill=0, padded=mean)


@rule(F.interpolate)
def interpolate(
    input: Operand,
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    *_: object,
    **__: object,
) -> Description:
    factors = repeated(scale_factor, input.rank - 2)
    whole = [int(f) for f in factors if isinstance(f, int | float) and f >= 1 and f % 1 == 0]
    if "nearest" not in mode or len(whole) < len(factors):
        return along(input, labels_of(input)[2:], keeps_size=False)
    counts = [lambda length, factor=factor: length * factor for factor in whole]
    return _sliding(input, counts, fill=0) if len(counts) == input.rank - 2 else None


@rule("pixel_shuffle")
def pixel_shuffle(input: Operand, upscale_factor: int) -> Description:
    if input.rank < 3 or not input.size(-3):
        return None
    counts = [lambda length: length * upscale_factor] * 2
    return _sliding(input, counts, mixes_channels=True, fill=0)


@rule(Tensor.unfold)
def unfold(input: Operand, dimension: int, size: int, step: int) -> Description:
    if not input.rank or not -input.rank <= dimension < input.rank:
        return None
    return unary(input, [*labels_except(input, [label_at(dimension, input.rank)]), None])


@rule(F.pad, sizes=True)
def pad(
    input: Operand, pad: Sequence[object], mode: str = "constant", value: object = None
) -> Description:
    if len(pad) % 2 or len(pad) > 2 * input.rank or isinstance(value, Operand | Var):
        return None
    if not any(isinstance(n, Var | Operand) for n in pad):
        dims = [-1 - i for i in range(len(pad) // 2) if any(pad[2 * i : 2 * i + 2])]
        is_merged = any(has_batch_axis(input.dims[d]) or len(input.dims[d]) > 1 for d in dims)
        if is_merged or all_ordinary(input, dims):
            return along(input, dims, keeps_size=False)
    return Composite(_bordered)


def _source(mode: str, before: int | Size, length: int | Size) -> Source:
    """From a position in the result of `pad`, to that in its input."""

    def source(at: Tensor, own: Callable[[int | Size], Any]) -> Tensor:
        at, last = at - own(before), own(length) - 1
        if mode == "reflect":
            return last - (last - at.abs()).abs()
        if mode == "replicate":
            return at.clamp(min=0).clamp(max=last)
        return at % own(length) if mode == "circular" else at

    return source


def _bordered(
    function: Function,
    x: Tensor,
    pad: Sequence[Any],
    mode: str = "constant",
    value: float | None = None,
) -> Tensor:
    samples, pad = batch_in([x, *pad]), list(map(as_number, pad))
    sides = [(-1 - i, *pad[2 * i : 2 * i + 2]) for i in range(len(pad) // 2)]
    sides = [side for side in sides if any(type(n) is Size or n for n in side[1:])]

    def fits(length: int, before: int, after: int) -> bool:
        """Whether the margins suit a sample of this length. Otherwise the loop runs, or raises."""
        size = length + before + after
        if mode == "constant":
            kept = length + least(before, 0) + least(after, 0)
            return (length > 0) & (size >= 0) & (kept > 0)
        reach = length - 1 if mode == "reflect" else size if mode == "replicate" else length
        return (length > 0) & (least(before, after) >= 0) & (before <= reach) & (after <= reach)

    for d, *margins in sides:
        dim, includes_batch = dims_of(x)[d], any(getattr(n, "includes_batch", 0) for n in margins)
        if (
            len(dim) > 1
            or has_batch_axis(dim)
            or includes_batch
            or not holds(fits, dim[0], *margins)
        ):
            return fall_back(function, x, pad, mode, value)
    for d, before, after in sides:
        length, fill = x.shape[d], (value or 0) if mode == "constant" else None
        if Size not in map(type, (length, before, after)):
            margins = [0, 0] * (-1 - d) + [before, after]
            x = function(x, margins + [0] * (len(pad) - len(margins)), mode, value)
            continue
        size = computed(lambda *n: sum(n), length, before, after)
        x = select_positions(
            x, d, size, _source(mode, before, length), [mode, before], samples, fill
        )
    if not sides:
        return x.clone()
    is_channels_last = x.dim() > 3 and x.movedim(1, -1).is_contiguous()
    return x if is_channels_last else x.contiguous()
