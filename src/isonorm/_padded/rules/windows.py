"""Convolutions, pooling and other sliding windows, in one to three dimensions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import Refusal, require_lengths
from ..padding import Factor, has_batch, is_ordinary
from ..registry import Function, name_of, rule
from ..tensor import dims_of, filled, padding_of, require_plain, sealed, wrap
from .common import (
    axis,
    each,
    lowest,
    positions,
    repeated,
    require_longer,
    resized,
    sample_by_sample,
)
from .reductions import extreme, mean


class Window(NamedTuple):
    """The settings along one dimension."""

    size: int
    stride: int
    padding: int = 0
    dilation: int = 1
    ceil_mode: bool = False

    def number(self, lengths: Tensor) -> Tensor:
        """How many windows each sample has, as torch counts them."""
        room = lengths + (2 * self.padding - self.dilation * (self.size - 1) - 1)
        count = (room + self.stride - 1 if self.ceil_mode else room) // self.stride + 1
        if self.ceil_mode:  # the last window must start inside the input or its left border
            count = count - ((count - 1) * self.stride >= lengths + self.padding).long()
        require_longer(lengths, count > 0, "one window")
        return count * (lengths > 0)


def _in_1_to_3d(*names: str) -> str:
    return " ".join(name.format(k) for name in names for k in (1, 2, 3))


def _rank(function: Function) -> int:
    return 1 if "1d" in name_of(function) else 2 if "2d" in name_of(function) else 3


def spatial_lengths(x: Tensor, k: int, skipped: Sequence[int] = ()) -> dict[int, Tensor]:
    """The lengths of the padded ones among the last k dimensions, by their negative numbers."""
    padding = padding_of(x)
    return {
        d: padding.lengths_along(d + x.dim())
        for d in range(-k, 0)
        if d not in skipped and not is_ordinary(padding.dims[d])
    }


def _windows(k: int, *settings: Any) -> list[Window]:
    return [Window(*values) for values in zip(*[repeated(s, k) for s in settings], strict=True)]


def _pooling_windows(x: Tensor, k: int, size: Any, *settings: Any) -> list[Window]:
    """A window of exactly the padded size, as in `max_pool1d(x, x.size(2))`, is each sample's own.

    Read as a constant it would fit no shorter sample. One number for two padded dimensions does
    not tell whose size it is.
    """
    windows, padded = _windows(k, size, *settings), list(spatial_lengths(x, k))
    if len(padded) <= len(repeated(size, 1)) and all(
        windows[d].size == x.shape[d] and windows[d].padding == 0 and windows[d].dilation == 1
        for d in padded
    ):
        for d in padded:
            windows[d] = Window(x.shape[d], x.shape[d], ceil_mode=True)
    return windows


def _convolved_lengths(
    x: Tensor, k: int, weight: Tensor, bias: Tensor | None, skipped: Sequence[int] = ()
) -> dict[int, Tensor]:
    require_plain(weight, bias)
    padding_of(x).require_ordinary(-k - 1)
    return spatial_lengths(x, k, skipped)


@rule(_in_1_to_3d("conv{}d"))
def convolution(
    function: Function,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    k = _rank(function)
    windows = _windows(
        k, weight.shape[-k:], stride, 0 if isinstance(padding, str) else padding, dilation
    )
    # These keep positions apart, so they may hold anything, such as a flattened image.
    pointwise = [
        d
        for d in range(-k, 0)
        if windows[d].size == 1 and windows[d].stride == 1 and windows[d].padding == 0
    ]
    lengths = _convolved_lengths(input, k, weight, bias, pointwise)
    result = function(sealed(input), weight, bias, stride, padding, dilation, groups)
    if all(windows[d].stride == 1 and result.shape[d] == input.shape[d] for d in lengths):
        return wrap(result, padding_of(input))
    return resized(dims_of(input), result, {d: windows[d].number(n) for d, n in lengths.items()})


@rule(_in_1_to_3d("conv_transpose{}d"))
def transposed_convolution(
    function: Function,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    k = _rank(function)
    lengths = _convolved_lengths(input, k, weight, bias)
    result = function(
        sealed(input), weight, bias, stride, padding, output_padding, groups, dilation
    )
    for d, old in lengths.items():  # each missing input takes one stride off the output
        new = result.shape[d] - (input.shape[d] - old) * repeated(stride, k)[d]
        require_longer(old, new > 0, "one output")
        lengths[d] = new * (old > 0)
    return resized(dims_of(input), result, lengths)


@rule(_in_1_to_3d("max_pool{}d", "max_pool{}d_with_indices"))
def max_pool(
    function: Function,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    k, stride = _rank(function), stride or kernel_size
    windows = _pooling_windows(input, k, kernel_size, stride, padding, dilation, ceil_mode)
    lengths = {d: windows[d].number(n) for d, n in spatial_lengths(input, k).items()}
    settings = kernel_size, stride, padding, dilation, ceil_mode, *[True] * return_indices
    result = function(filled(input, lowest(input.dtype)), *settings)
    if not isinstance(result, Tensor) and any(d > -k for d in lengths):
        raise Refusal("the indices that it returns depend on the padded width")
    return each(result, lambda tensor: resized(dims_of(input), tensor, lengths))


@rule(_in_1_to_3d("avg_pool{}d"))
def average_pool(
    function: Function,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    k, stride = _rank(function), stride or kernel_size
    windows = _pooling_windows(input, k, kernel_size, stride, padding, 1, ceil_mode)
    lengths = spatial_lengths(input, k)
    override = [] if divisor_override is None else [divisor_override]
    settings = kernel_size, stride, padding, ceil_mode, count_include_pad, *override
    result = function(sealed(input), *settings)
    if not override and (any(window.ceil_mode for window in windows) or not count_include_pad):
        # A window that a sample's end cuts short has a smaller divisor than it had here.
        for d, length in lengths.items():
            index, ends = positions(result.shape[d], length)
            full = torch.full_like(ends, input.shape[d])
            used, due = (_divisor(windows[d], index, n, count_include_pad) for n in (full, ends))
            wide = torch.promote_types(result.dtype, torch.float32)
            scale = padding_of(input).spread(used.to(wide) / due, d + input.dim(), result.device)
            result = (result * scale).to(result.dtype)
    return resized(dims_of(input), result, {d: windows[d].number(n) for d, n in lengths.items()})


def _divisor(window: Window, index: Tensor, lengths: Tensor, include_border: bool) -> Tensor:
    border = window.padding if include_border else 0
    start = index * window.stride - window.padding
    return (torch.minimum(start + window.size, lengths + border) - start.clamp(min=-border)).clamp(
        min=1
    )


@rule(_in_1_to_3d("adaptive_avg_pool{}d", "adaptive_max_pool{}d"))
def adaptive_pool(
    function: Function, input: Tensor, output_size: Any, return_indices: bool = False
) -> Tensor:
    if return_indices or function is torch.adaptive_max_pool1d:
        raise Refusal("the indices that it returns depend on the padded size")
    k, dims = _rank(function), dims_of(input)
    sizes = repeated(output_size, k)
    pooled = [d for d in range(-k, 0) if sizes[d] is not None and not is_ordinary(dims[d])]
    if any(has_batch(dims[d]) for d in pooled):
        raise Refusal("it pools across the batch")
    kept = [() if d in pooled else dims[d] for d in range(-input.dim(), 0)]
    if pooled and all(sizes[d] == 1 for d in pooled):
        if "avg" in name_of(function):
            input = mean(torch.mean, input, pooled, True)
        else:
            input = extreme(torch.amax, input, pooled, True)
    elif pooled:
        shape = [*input.shape[:-k], *[n or m for n, m in zip(sizes, input.shape[-k:], strict=True)]]
        return wrap(sample_by_sample(input, lambda x: function(x, output_size), shape), kept)
    return wrap(function(sealed(input), output_size), kept)


@rule(_in_1_to_3d("lp_pool{}d"))
def power_pool(
    function: Function,
    input: Tensor,
    norm_type: float,
    kernel_size: Any,
    stride: Any = None,
    ceil_mode: bool = False,
) -> Tensor:
    if ceil_mode or norm_type <= 0:
        raise Refusal("with ceil_mode or a negative power, the padding's zeros would count")
    k = _rank(function)
    windows = _windows(k, kernel_size, stride or kernel_size)
    lengths = {d: windows[d].number(n) for d, n in spatial_lengths(input, k).items()}
    result = function(sealed(input), norm_type, kernel_size, stride)
    return resized(dims_of(input), result, lengths)


@rule(Tensor.unfold)
def unfold(function: Function, input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    result, dims = function(input, dimension, size, step), [*dims_of(input), ()]
    d = axis(dimension, input.dim())
    if is_ordinary(dims[d]):
        return wrap(result, dims)
    return resized(dims, result, {d: Window(size, step).number(padding_of(input).lengths_along(d))})


@rule(F.unfold)
def patches(
    function: Function,
    input: Tensor,
    kernel_size: Any,
    dilation: Any = 1,
    padding: Any = 0,
    stride: Any = 1,
) -> Tensor:
    padding_of(input).require_ordinary(-3)
    lengths, grid = spatial_lengths(input, 2), []
    for d, window in zip(
        (-2, -1), _windows(2, kernel_size, stride, padding, dilation), strict=True
    ):
        span = window.dilation * (window.size - 1) + 1
        size = (input.shape[d] + 2 * window.padding - span) // window.stride + 1
        grid.append(Factor(size, window.number(lengths[d]) if d in lengths else None))
    result = function(sealed(input), kernel_size, dilation, padding, stride)
    return wrap(result, [*dims_of(input)[:-3], (), tuple(grid) if lengths else ()])


@rule("pixel_shuffle pixel_unshuffle")
def pixel_shuffle(function: Function, input: Tensor, *args: int, **kwargs: int) -> Tensor:
    padding_of(input).require_ordinary(-3)
    result, lengths = function(input, *args, **kwargs), spatial_lengths(input, 2)
    for d, old in lengths.items():
        scaled = old * result.shape[d]
        require_lengths(scaled % input.shape[d] == 0, old, "the factor must divide each length")
        lengths[d] = scaled // input.shape[d]
    return resized(dims_of(input), result, lengths)
