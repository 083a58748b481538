"""Convolutions, pooling and borders: sample by sample, or in one call with the gaps closed."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import Refusal
from ...padding import Dim, Factor
from ...registry import Function, name_of
from ...rules import borders, pooling, windows
from ...rules.common import repeated
from ...rules.windows import Window, spatial_rank, windows_of
from ...tensor import dims_of, padding_of, records_grad, require_plain
from ..run import Run
from .costs import costs_on
from .forms import (
    form,
    from_samples,
    named_as_in_rule,
    pieces_of,
    require_cheap_loop,
    require_gain,
    samples_of,
    unpacking_cost,
)
from .layout import Layout, padded_factors
from .positionwise import by_weight, channels_last, on_pieces
from .tensor import data_of

_CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


def _spatial_dims(run: Run, x: Tensor, k: int) -> list[Dim]:
    """The dimensions of an (N, C, *S) batch."""
    dims = dims_of(x)
    if len(dims) != k + 2 or dims[0] != run.batch or dims[1] or max(map(len, dims)) > 1:
        raise Refusal("it is not (N, C, *S), or its dimensions are merged")
    return dims


def _after(run: Run, dim: Dim, window: Window) -> Dim:
    """A dimension once the window has slid along it."""
    if not dim:
        return dim
    ((size, lengths, _),) = dim
    assert lengths is not None
    key = size, id(lengths), window
    if key not in run.packer.windows:
        counts = window.number(torch.tensor([*run.counts_of(dim), size], device="cpu"))
        new = Factor(int(counts[-1]), counts[:-1].to(lengths.device))
        run.packer.windows[key] = dim, dim if window.stride == 1 and new.size == size else (new,)
    return run.packer.windows[key][1]


@form(windows.convolution, starts=True)
def convolution(
    run: Run,
    function: Function,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    require_plain(weight, bias)
    k = spatial_rank(function)
    dims = _spatial_dims(run, input, k)
    slides = windows_of(
        k, weight.shape[2:], stride, 0 if type(padding) is str else padding, dilation
    )
    like = channels_last(input) or _as_channels_last(input, weight)
    if groups == 1 and all(window[:3] == (1, 1, 0) for window in slides):
        return _pointwise(run, function, input, weight, bias, like)

    if padding == "same":  # the larger of its two borders
        slides = [w._replace(padding=-(w.dilation * (1 - w.size) // 2)) for w in slides]
    else:
        dims[2:] = [_after(run, *pair) for pair in zip(dims[2:], slides, strict=True)]
    source, layout = run.packer.layout(padding_of(input), input), run.packer.layout(dims)
    first = slides[source.axis - 2]
    starts = _starts(source, first)
    result_starts = [start // first.stride for start in starts]

    # What each way spends beyond the work on the valid positions.
    costs, total = costs_on(weight), layout.positions.total
    spatial = zip(input.shape[2:], slides, dims[2:], strict=True)
    writes = len(weight) * math.prod([n // w.stride for n, w, dim in spatial if not dim])
    work = writes * (math.prod(weight.shape[1:]) + costs.move)
    width = math.prod([factor.size for factor in padded_factors(layout.padding)[1:]])
    copied = 2 * input.numel() * source.positions.total / source.size + total * writes
    closed = (result_starts[-1] * width - total) * work + copied * costs.move
    looped = run.samples * (costs.turn + weight.numel() * costs.move / 2)
    require_gain(input, (layout.size - total) * work, min(looped, closed))

    apply = _with_channels_last(
        function, data_of(input), weight, bias, stride, padding, dilation, groups
    )
    if looped <= closed:
        results = list(map(apply, samples_of(run, input, dims_of(input))))
        return from_samples(run, results, dims, like)
    canvas = apply(_laid_out(pieces_of(input, source, 1)[0], source, starts))
    return run.packer.outline(layout, [_picked(canvas, layout, result_starts)], like)


def _with_channels_last(
    function: Function, example: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any
) -> Function:
    """The convolution, in the layout in which a sample is one block of the joined tensor.

    In one dimension torch has no such layout. Its planar kernels are then worth a detour only for
    the forward pass of a grouped convolution, which on a CPU they make up to ten times as fast.
    """
    k, (*window, groups) = spatial_rank(function), settings
    if k > 1:
        weight = weight.contiguous(memory_format=_CHANNELS_LAST[k])
        if groups > 1:
            return lambda x: function(_with_usual_batch_stride(x), weight, bias, *settings)
    elif groups > 1 and weight.is_cpu and not records_grad(example, weight):
        planar = weight.unsqueeze(2).contiguous(memory_format=torch.channels_last)
        stride, margin, dilation = [
            cast(Any, s if type(s) is str else (unit, *repeated(s, 1)))
            for unit, s in zip((1, 0, 1), window, strict=True)
        ]

        def apply(x: Tensor) -> Tensor:
            rows = x[0].T.contiguous()[None, None].permute(0, 3, 1, 2)
            return F.conv2d(rows, planar, bias, stride, margin, dilation, groups).squeeze(2)

        return apply
    return lambda x: function(x, weight, bias, *settings)


def _with_usual_batch_stride(x: Tensor) -> Tensor:
    """A view of one channels-last sample, with the batch stride of a tensor that was made so.

    With any other, torch's own grouped convolution on a CPU gives a wrong gradient of the weight.
    """
    last = x.movedim(1, -1)
    return last.view(last.shape).movedim(-1, 1)


def _pointwise(
    run: Run, function: Function, input: Tensor, weight: Tensor, bias: Any, like: Sequence[Tensor]
) -> Tensor:
    matrix = weight.flatten(1)

    def apply(x: Tensor) -> Tensor:
        if not x.is_cpu:  # where convolutions have a precision of their own
            return function(x, weight, bias)
        return F.linear(x.movedim(1, -1), matrix, bias).movedim(-1, 1)

    return by_weight(run, input, matrix, apply, like)


def _as_channels_last(x: Tensor, weight: Tensor) -> Sequence[Tensor]:
    """A weight that is channels-last makes the result so."""
    if weight.is_contiguous() or not channels_last(weight):
        return ()
    return [torch.empty(x.shape, device="meta", memory_format=_CHANNELS_LAST[x.dim() - 2])]


def _starts(layout: Layout, window: Window) -> list[int]:
    """Where each sample starts along the first padded dimension, and where the last one ends.

    Each starts on a stride, and is followed by room for both its borders.
    """
    room = [n + 2 * window.padding + window.stride - 1 for n in layout.positions.counts[0]]
    return [0, *itertools.accumulate(n - n % window.stride for n in room)]


def _index(layout: Layout, starts: list[int], sizes: Sequence[int], device: Any) -> Tensor:
    steps = tuple([math.prod(sizes[i + 1 :]) for i in range(len(sizes))])
    return layout.positions.index(tuple([n * steps[0] for n in starts[:-1]]), steps, device)


def _laid_out(joined: Tensor, layout: Layout, starts: list[int]) -> Tensor:
    """One long sample, with zeros between the samples. Later padded dimensions stay padded."""
    padded, rows = layout.padding.padded, joined.movedim(layout.axis, 0)
    sizes = [starts[-1], *[factor.size for factor in padded_factors(layout.padding)[1:]]]
    rows = rows.squeeze(tuple(range(layout.axis + 1, padded[-1] + 1)))
    index = _index(layout, starts, sizes, joined.device)
    canvas = rows.new_zeros(math.prod(sizes), *rows.shape[1:]).index_put_((index,), rows)
    return canvas.unflatten(0, sizes).movedim(tuple(range(len(sizes))), padded)


def _picked(canvas: Tensor, layout: Layout, starts: list[int]) -> Tensor:
    padded = layout.padding.padded
    front = canvas.movedim(padded, tuple(range(len(padded))))
    index = _index(layout, starts, front.shape[: len(padded)], canvas.device)
    rows = front.flatten(0, len(padded) - 1).index_select(0, index).movedim(0, layout.axis)
    return rows.unflatten(layout.axis, (-1, *[1] * (len(padded) - 1)))


def _in_a_loop(run: Run, x: Tensor, apply: Function, saved: float = 0) -> list[Tensor]:
    require_cheap_loop(run, x, saved + unpacking_cost(x))
    return list(map(apply, samples_of(run, x, dims_of(x))))


@form(pooling.max_pool, pooling.average_pool)
def pool(run: Run, function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    k, named = spatial_rank(function), named_as_in_rule(function, args, kwargs)
    if named.get("return_indices") or "indices" in name_of(function):
        raise Refusal("it returns indices")
    size, dims = named["kernel_size"], _spatial_dims(run, input, k)
    settings = named.get("padding", 0), named.get("dilation", 1), named.get("ceil_mode", False)
    each = windows_of(k, size, named.get("stride") or size, *settings)
    dims[2:] = [_after(run, *pair) for pair in zip(dims[2:], each, strict=True)]
    results = _in_a_loop(run, input, lambda x: function(x, *args, **kwargs))
    return from_samples(run, results, dims, channels_last(input))


@form(pooling.adaptive_pool)
def adaptive_pool(
    run: Run, function: Function, input: Tensor, output_size: Any, return_indices: bool = False
) -> Tensor:
    k = spatial_rank(function)
    dims = _spatial_dims(run, input, k)
    if return_indices or function is torch.adaptive_max_pool1d or None in repeated(output_size, k):
        raise Refusal("it returns indices, or keeps a dimension")
    results = _in_a_loop(run, input, lambda x: function(x, output_size).contiguous())
    return from_samples(run, results, [*dims[:2], *[()] * k])


def _stretched(x: Tensor, run: Run, results: list[Tensor], steps: dict[int, int]) -> list[Dim]:
    """The dimensions of a result that has `steps[d]` more positions for each more along `d`."""
    dims = dims_of(x)
    for d, step in steps.items():
        if dims[d]:
            counts = [result.shape[d] for result in results]
            size = counts[0] + (x.shape[d] - run.counts_of(dims[d])[0]) * step
            if (size, *counts) != (x.shape[d], *run.counts_of(dims[d])):
                device = padding_of(x).lengths_along(d).device
                dims[d] = (Factor(size, torch.tensor(counts, device=device)),)
    return dims


@form(windows.transposed_convolution, starts=True)
def transposed_convolution(
    run: Run, function: Function, input: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    k, named = spatial_rank(function), named_as_in_rule(function, args, kwargs)
    _spatial_dims(run, input, k)
    weight, layout = named["weight"], run.packer.layout(padding_of(input), input)
    costs, share = costs_on(weight), layout.positions.total / layout.size
    saved = (1 - share) * input.numel() * math.prod(weight.shape[1:])
    require_gain(input, saved, run.samples * (costs.turn + weight.numel() * costs.move))
    results = _in_a_loop(run, input, lambda x: function(x, *args, **kwargs), saved)
    steps = dict(enumerate(repeated(named.get("stride", 1), k), 2))
    like = channels_last(input) or _as_channels_last(input, weight)
    return from_samples(run, results, _stretched(input, run, results, steps), like)


@form(borders.pad)
def pad(run: Run, function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    named, dims = named_as_in_rule(function, args, kwargs), dims_of(input)
    margins = named["pad"]
    over = {input.dim() - 1 - i // 2 for i, margin in enumerate(margins) if margin}

    def apply(x: Tensor) -> Tensor:
        return function(x, *args, **kwargs)

    if not any(dims[d] for d in over) and named.get("mode", "constant") == "constant":
        layout = run.packer.layout(padding_of(input), input)
        pieces = on_pieces(layout, apply, [input], {})
        return run.packer.outline(layout, pieces, channels_last(input))
    for d in over:
        if dims[d]:
            padding_of(input).lengths_along(d)
    results = _in_a_loop(run, input, apply)
    dims = _stretched(input, run, results, dict.fromkeys(over, 1))
    return from_samples(run, results, dims, channels_last(input))
