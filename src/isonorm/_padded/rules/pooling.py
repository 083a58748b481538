"""Max, average, adaptive and power pooling, in one to three dimensions."""

from typing import Any

import torch
from torch import Tensor

from ..context import for_graph, under_exact
from ..errors import Refusal
from ..padding import has_batch, is_ordinary
from ..registry import Function, name_of, rule
from ..tensor import dims_of, filled, padding_of, wrap, zero_padding
from .common import (
    each,
    lowest,
    positions,
    repeated,
    require_longer,
    resized,
    sample_by_sample,
)
from .reductions import extreme, mean
from .windows import Window, in_1_to_3d, spatial_lengths, spatial_rank, windows_of


def _pooling_windows(x: Tensor, k: int, size: Any, *settings: Any) -> list[Window]:
    """A window of exactly the padded size, as in `max_pool1d(x, x.size(2))`, is each sample's own.

    Read as a constant it would fit no shorter sample. One number for two padded dimensions does
    not tell whose size it is.
    """
    windows, padded = windows_of(k, size, *settings), list(spatial_lengths(x, k))
    if under_exact():  # where a size from x.shape is known for what it is
        return windows
    if len(padded) <= len(repeated(size, 1)) and all(
        windows[d].size == x.shape[d] and windows[d].padding == 0 and windows[d].dilation == 1
        for d in padded
    ):
        for d in padded:
            windows[d] = Window(x.shape[d], x.shape[d], ceil_mode=True)
    return windows


@rule(in_1_to_3d("max_pool{}d", "max_pool{}d_with_indices"))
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
    k, stride = spatial_rank(function), stride or kernel_size
    windows = _pooling_windows(input, k, kernel_size, stride, padding, dilation, ceil_mode)
    lengths = {d: windows[d].number(n) for d, n in spatial_lengths(input, k).items()}
    settings = kernel_size, stride, padding, dilation, ceil_mode, *[True] * return_indices
    source = filled(input, lowest(input.dtype))
    if k == 1 and not return_indices and for_graph():  # torch's own would fix the length
        planar = [(unit, *repeated(s, 1)) for unit, s in zip((1, 1, 0, 1), settings, strict=False)]
        pool: Function = torch.max_pool2d
        result = pool(source.unsqueeze(-2), *planar, ceil_mode).squeeze(-2)
    else:
        result = function(source, *settings)
    if not isinstance(result, Tensor) and any(d > -k for d in lengths):
        raise Refusal("the indices that it returns depend on the padded width")
    return each(result, lambda tensor: resized(dims_of(input), tensor, lengths))


@rule(in_1_to_3d("avg_pool{}d"))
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
    k, stride = spatial_rank(function), stride or kernel_size
    windows = _pooling_windows(input, k, kernel_size, stride, padding, 1, ceil_mode)
    lengths = spatial_lengths(input, k)
    for d, length in lengths.items() if k == 3 and under_exact() else ():
        require_longer(length, length >= windows[d].size, "one window")  # whatever its border
    override = [] if divisor_override is None else [divisor_override]
    settings = kernel_size, stride, padding, ceil_mode, count_include_pad, *override
    result = function(zero_padding(input), *settings)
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
    stop = torch.minimum(start + window.size, lengths + border)
    return (stop - start.clamp(min=-border)).clamp(min=1)


@rule(in_1_to_3d("adaptive_avg_pool{}d", "adaptive_max_pool{}d"))
def adaptive_pool(
    function: Function, input: Tensor, output_size: Any, return_indices: bool = False
) -> Tensor:
    if return_indices or function is torch.adaptive_max_pool1d:
        raise Refusal("the indices that it returns depend on the padded size")
    k, dims = spatial_rank(function), dims_of(input)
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
    return wrap(function(zero_padding(input), output_size), kept)


@rule(in_1_to_3d("lp_pool{}d"))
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
    k = spatial_rank(function)
    windows = windows_of(k, kernel_size, stride or kernel_size)
    lengths = {d: windows[d].number(n) for d, n in spatial_lengths(input, k).items()}
    result = function(zero_padding(input), norm_type, kernel_size, stride)
    return resized(dims_of(input), result, lengths)
