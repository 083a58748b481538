"""Convolutions and other sliding windows, in one to three dimensions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from isonorm._core.layouts import axis

from ..errors import require_lengths
from ..padding import Factor, is_ordinary
from ..registry import Function, name_of, rule
from ..tensor import dims_of, padding_of, require_plain, wrap, zero_padding
from .common import repeated, require_longer, resized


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


def in_1_to_3d(*names: str) -> str:
    return " ".join(name.format(k) for name in names for k in (1, 2, 3))


def spatial_rank(function: Function) -> int:
    return 1 if "1d" in name_of(function) else 2 if "2d" in name_of(function) else 3


def spatial_lengths(x: Tensor, k: int, skipped: Sequence[int] = ()) -> dict[int, Tensor]:
    """The lengths of the padded ones among the last k dimensions, by their negative numbers."""
    padding = padding_of(x)
    return {
        d: padding.lengths_along(d + x.dim())
        for d in range(-k, 0)
        if d not in skipped and not is_ordinary(padding.dims[d])
    }


def windows_of(k: int, *settings: Any) -> list[Window]:
    return [Window(*values) for values in zip(*[repeated(s, k) for s in settings], strict=True)]


def _convolved_lengths(
    x: Tensor, k: int, weight: Tensor, bias: Tensor | None, skipped: Sequence[int] = ()
) -> dict[int, Tensor]:
    require_plain(weight, bias)
    padding_of(x).require_ordinary(-k - 1)
    return spatial_lengths(x, k, skipped)


@rule(in_1_to_3d("conv{}d"))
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
    k = spatial_rank(function)
    windows = windows_of(
        k, weight.shape[-k:], stride, 0 if isinstance(padding, str) else padding, dilation
    )
    # These keep positions apart, so they may hold anything, such as a flattened image.
    pointwise = [
        d
        for d in range(-k, 0)
        if windows[d].size == 1 and windows[d].stride == 1 and windows[d].padding == 0
    ]
    lengths = _convolved_lengths(input, k, weight, bias, pointwise)
    result = function(zero_padding(input), weight, bias, stride, padding, dilation, groups)
    if all(windows[d].stride == 1 and result.shape[d] == input.shape[d] for d in lengths):
        return wrap(result, padding_of(input))
    return resized(dims_of(input), result, {d: windows[d].number(n) for d, n in lengths.items()})


@rule(in_1_to_3d("conv_transpose{}d"))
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
    k = spatial_rank(function)
    lengths = _convolved_lengths(input, k, weight, bias)
    result = function(
        zero_padding(input), weight, bias, stride, padding, output_padding, groups, dilation
    )
    for d, old in lengths.items():  # each missing input takes one stride off the output
        new = result.shape[d] - (input.shape[d] - old) * repeated(stride, k)[d]
        require_longer(old, new > 0, "one output")
        lengths[d] = new * (old > 0)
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
        (-2, -1), windows_of(2, kernel_size, stride, padding, dilation), strict=True
    ):
        span = window.dilation * (window.size - 1) + 1
        size = (input.shape[d] + 2 * window.padding - span) // window.stride + 1
        grid.append(Factor(size, window.number(lengths[d]) if d in lengths else None))
    result = function(zero_padding(input), kernel_size, dilation, padding, stride)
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
