"""Operations that look past a sample's end: `F.pad`, resampling and the STFT."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._core import torch_internals

from ..errors import Refusal
from ..padding import is_ordinary
from ..registry import Function, rule
from ..tensor import dims_of, filled, like, padding_of, plain, require_plain, wrap, zero_padding
from .common import positions, repeated, require_longer, resized, sample_by_sample, take
from .windows import Window, spatial_lengths


@rule(F.pad, *torch_internals.NATIVE_PAD)
def pad(
    function: Function,
    input: Tensor,
    pad: Sequence[int],
    mode: str = "constant",
    value: float | None = None,
) -> Tensor:
    dims = dims_of(input)
    margins = {input.dim() - 1 - i: (pad[2 * i], pad[2 * i + 1]) for i in range(len(pad) // 2)}
    margins = {d: m for d, m in margins.items() if (m[0] or m[1]) and d >= 0 and dims[d]}
    lengths = {d: padding_of(input).lengths_along(d) for d in margins}
    new = {d: lengths[d] + left + right for d, (left, right) in margins.items()}
    for d, (left, right) in margins.items():
        if min(left, right) < 0:
            require_longer(lengths[d], lengths[d] + min(left, 0) + min(right, 0) >= 0, "the crop")
        new[d] = new[d] * (lengths[d] > 0) if mode != "constant" else new[d].clamp(min=0)
    if mode == "constant":
        source = filled(input, value) if value else zero_padding(input) if margins else input
        return resized(dims, function(plain(source), pad, mode, value), new)

    # torch pads the ordinary dimensions, and each sample's own border is gathered.
    others = [0 if input.dim() - 1 - i // 2 in margins else m for i, m in enumerate(pad)]
    x = like(input, function(plain(input), others, mode, value))
    for d, (left, right) in margins.items():
        if min(left, right) < 0:
            raise Refusal(f"it crops in mode {mode!r}", "Crop with a slice.")
        index, ends = positions(x.shape[d] + left + right, lengths[d])
        index = index - left
        if mode == "reflect":
            require_longer(lengths[d], lengths[d] > max(left, right), "the reflection")
            index = ends - 1 - (ends - 1 - index.abs()).abs()
        elif mode == "circular":
            require_longer(lengths[d], lengths[d] >= max(left, right), "the wrap-around")
            index = index % ends.clamp(min=1)
        else:
            index = torch.minimum(index, ends - 1)
        x = take(x, d, index, new[d])
    return x


@rule(F.interpolate)
def interpolate(
    function: Function,
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    def resample(x: Tensor) -> Tensor:
        return function(
            x, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
        )

    k = input.dim() - 2
    lengths = spatial_lengths(input, k)
    if not lengths:
        return like(input, resample(input))
    if scale_factor is None:
        raise Refusal(
            "size= may be meant for every sample, or be the padded size of another tensor",
            "Give scale_factor=, or resize each sample of .unpad().",
        )
    scales = repeated(scale_factor, k)
    new = {d: (n.double() * scales[d]).floor().long() for d, n in lengths.items()}
    whole = all(scales[d] == int(scales[d]) for d in lengths)
    if whole and mode in ("nearest", "nearest-exact"):
        return resized(dims_of(input), resample(input), new)
    for d, n in lengths.items():
        require_longer(n, new[d] > 0, "one output")
    shape = [
        *input.shape[:2],
        *[math.floor(n * s) for n, s in zip(input.shape[2:], scales, strict=True)],
    ]
    return resized(dims_of(input), sample_by_sample(input, resample, shape), new)


@rule(torch.stft, Tensor.stft)
def stft(
    function: Function,
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    require_plain(window)
    if align_to_window:
        raise Refusal("align_to_window is not supported")
    x = input
    if center:
        x = wrap(x.unsqueeze(0), [(), *dims_of(x)])
        x = pad(F.pad, x, (n_fft // 2, n_fft // 2), pad_mode)
        x = wrap(x.squeeze(0), dims_of(x)[1:])
    settings = hop_length, win_length, window, False, pad_mode, normalized, onesided, return_complex
    result = function(plain(zero_padding(x)), n_fft, *settings)
    dims = [*dims_of(x)[:-1], *[()] * (result.dim() - x.dim() + 1)]
    if is_ordinary(dims_of(x)[-1]):
        return wrap(result, dims)
    frames = Window(n_fft, hop_length or n_fft // 4).number(
        padding_of(x).lengths_along(x.dim() - 1)
    )
    return resized(dims, result, {x.dim(): frames})


@rule(torch.istft, Tensor.istft)
def istft(
    function: Function,
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    require_plain(window)
    if length is not None:
        raise Refusal("length= may be the padded size of another tensor", "Leave it out.")
    padding, hop = padding_of(input), hop_length or n_fft // 4
    padding.require_ordinary(-2)
    frames = padding.lengths_along(input.dim() - 1)
    edges = n_fft % 2 if center else n_fft
    settings = hop, win_length, window, center, normalized, onesided, None, return_complex
    # Each sample is divided by the overlap of its own windows.
    result = sample_by_sample(
        input,
        lambda x: function(x, n_fft, *settings),
        [*input.shape[:-2], (input.shape[-1] - 1) * hop + edges],
    )
    return resized(dims_of(input)[:-1], result, {-1: (frames - 1) * hop + edges})
