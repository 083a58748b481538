"""Operations that slide a window, or add a border: convolutions, pooling, `pad`, resampling."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batch import ANY
from ..calls import Function
from ..context import current
from ..executors.moves import Source, taken
from ..executors.probe import without_rule
from ..expression import least
from ..layout import has_batch
from ..plans import Aligned, Call, Composite, Description, Group, Operand, Var
from ..registry import rule
from ..size import Size, computed, holds
from ..tensor import batch_in, dims_of
from ..views import stored
from .common import all_ordinary, along, as_number, labels_of, repeated
from .reductions import masked_mean

_REORDER = 30  # what a CPU's convolution spends on each weight in every call, in multiply-adds


class _Window(NamedTuple):
    size: int
    stride: int
    padding: int  # on each side
    dilation: int
    ceil_mode: bool = False

    def count(self, length: Any) -> Any:
        room = length + 2 * self.padding - self.dilation * (self.size - 1) - 1
        if not self.ceil_mode:
            return room // self.stride + 1
        # A last window that would start in the border is left out.
        return least(room + self.stride - 1, length + self.padding - 1) // self.stride + 1


def _spatial_rank(call: Call) -> int:
    return next(int(c) for c in call.name if c.isdigit())


def _sliding(x: Operand, counts: Sequence[Any], **options: Any) -> Aligned:
    """`counts` has each last dimension's new size from the old, or None if it is pointwise."""
    resize = {d: count for d, count in zip(labels_of(len(counts)), counts, strict=True) if count}
    dims = [*resize, *options.pop("channels", ())]
    return along(x, dims, resize=resize, cannot_compile=_needs_grad, **options)


def _windows(k: int, *settings: Any) -> list[Any]:
    windows = [_Window(*each) for each in zip(*[repeated(s, k) for s in settings], strict=True)]
    return [None if window[:3] == (1, 1, 0) else window.count for window in windows]


def _is_convolvable(x: Operand, weight: Operand, k: int) -> bool:
    """Whether the ranks fit, all samples share the weight, and the channels are not padded."""
    has_ranks = weight.rank == k + 2 and x.rank - k in (1, 2)
    return has_ranks and weight.layout is None and bool(x.size(-k - 1))


def _costs(x: Operand, weight: Operand, k: int, strides: Any) -> dict[str, Any]:
    fixed = math.prod([x.size(d) or 1 for d in labels_of(k)])
    work = weight.width * fixed // math.prod(repeated(strides, k))
    return {"fill": 0, "work": work, "setup": _REORDER * weight.width, "channels": [-k - 1]}


def _needs_grad(tensors: list[Tensor]) -> bool:
    """In backward, Inductor fixes a convolution's sizes, and fails on a max pool's padding."""
    return torch.is_grad_enabled() and any(stored(x).requires_grad for x in tensors)


@rule("conv1d conv2d conv3d")
def convolution(
    call: Call,
    /,
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Description:
    k = _spatial_rank(call)
    if not _is_convolvable(input, weight, k):
        return None
    sizes = [weight.size(d) for d in labels_of(k)]
    if padding == "same":
        counts = [None if size == 1 else lambda length: length for size in sizes]
    else:
        counts = _windows(k, sizes, stride, 0 if padding == "valid" else padding, dilation)
    has_border = padding == "same" or (padding != "valid" and any(repeated(padding, k)))
    if current.trace is not None and {*sizes, groups} == {1} and not has_border:
        return Composite(functools.partial(_pointwise, repeated(stride, k)))
    return _sliding(
        input, counts, **_costs(input, weight, k, stride) | {"fill": 0 if has_border else ANY}
    )


def _pointwise(
    strides: list[int],
    _: Function,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """For a graph. Its rows are channels-last, in which torch's strided 1×1 backward can crash."""
    steps = [slice(None)] * (input.dim() - len(strides)) + [slice(None, None, n) for n in strides]
    x, channels = input[tuple(steps)], -len(strides) - 1
    return F.linear(x.movedim(channels, -1), weight.flatten(1), bias).movedim(-1, channels)


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def transposed_convolution(
    call: Call,
    /,
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Description:
    k = _spatial_rank(call)
    if not _is_convolvable(input, weight, k):
        return None
    sizes = [weight.size(d) for d in labels_of(k)]
    settings = zip(
        *[repeated(s, k) for s in (sizes, stride, padding, output_padding, dilation)], strict=True
    )

    def count(size: int, step: int, margin: int, extra: int, spacing: int) -> Any:
        return lambda length: (length - 1) * step - 2 * margin + spacing * (size - 1) + extra + 1

    return _sliding(input, [count(*each) for each in settings], **_costs(input, weight, k, 1))


@rule("max_pool1d max_pool2d max_pool3d")
def max_pool(
    call: Call,
    /,
    input: Operand,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Description:
    k = _spatial_rank(call)
    if return_indices or input.rank <= k:
        return None
    counts = _windows(k, kernel_size, stride or kernel_size, padding, dilation, ceil_mode)

    def in_two_dimensions(
        group: Group, function: Function, x: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        """The exporter fixes the length of the input of `max_pool1d`."""
        settings = (1, kernel_size), (1, stride or kernel_size), (0, padding), (1, dilation)
        size, step, margin, spacing = [(unit, *repeated(value, 1)) for unit, value in settings]
        return F.max_pool2d(x.unsqueeze(-2), size, step, margin, spacing, ceil_mode).squeeze(-2)

    padded = in_two_dimensions if k == 1 else None
    return _sliding(input, counts, fill=-math.inf, padded=padded, work=100 * input.width)


@rule("avg_pool1d avg_pool2d avg_pool3d")
def average_pool(
    call: Call,
    /,
    input: Operand,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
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
    call: Call, /, input: Operand, output_size: Any, return_indices: bool = False
) -> Description:
    k = _spatial_rank(call)
    sizes = dict(zip(labels_of(k), repeated(output_size, k), strict=False))
    dims = [d for d, size in sizes.items() if size is not None]
    if return_indices or input.rank <= k:
        return None
    if any(sizes[d] != 1 for d in dims):
        return along(input, dims, False)
    if "max" in call.name:
        return along(input, dims, False, fill=-math.inf)

    def mean(group: Group, function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return masked_mean(x, group.mask(input, x.device), dims).to(x.dtype)

    return along(input, dims, False, fill=0, padded=mean)


@rule(F.interpolate)
def interpolate(
    call: Call,
    /,
    input: Operand,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    *args: Any,
    **kwargs: Any,
) -> Description:
    factors = repeated(scale_factor, input.rank - 2)
    if "nearest" in mode and all(
        isinstance(f, int | float) and f >= 1 and f % 1 == 0 for f in factors
    ):
        counts = [lambda length, f=int(f): length * f for f in factors]
        return _sliding(input, counts, fill=0) if len(counts) == input.rank - 2 else None
    return along(input, labels_of(input)[2:], False)


@rule("pixel_shuffle")
def pixel_shuffle(call: Call, /, input: Operand, upscale_factor: int) -> Description:
    counts = [lambda length: length * upscale_factor] * 2
    return (
        _sliding(input, counts, fill=0, channels=[-3])
        if input.rank > 2 and input.size(-3)
        else None
    )


@rule(Tensor.unfold)
def unfold(call: Call, /, input: Operand, dimension: int, size: int, step: int) -> Description:
    if not input.rank or not -input.rank <= dimension < input.rank:
        return None
    labels, d = labels_of(input), dimension % input.rank - input.rank
    return Aligned([(input, labels)], [*[None if label == d else label for label in labels], None])


@rule(F.pad, sizes=True)
def pad(
    call: Call, /, input: Operand, pad: Sequence[Any], mode: str = "constant", value: Any = None
) -> Description:
    margins = {-1 - i: pad[2 * i : 2 * i + 2] for i in range(len(pad) // 2)}
    dims = [
        d for d, pair in margins.items() if any(isinstance(n, Var | Operand) or n for n in pair)
    ]
    if len(pad) % 2 or len(margins) > input.rank or isinstance(value, Operand | Var):
        return None
    if not any(isinstance(n, Var | Operand) for n in pad):
        if all_ordinary(input, dims):
            return along(input, dims, False)
        if any(has_batch(input.dims[d]) or len(input.dims[d]) > 1 for d in dims):
            return along(input, dims, False)
    return Composite(_bordered)


def _source(mode: str, before: Any, length: Any) -> Source:
    def source(at: Tensor, own: Any) -> Tensor:
        at, last = at - own(before), own(length) - 1
        if mode == "reflect":
            return last - (last - at.abs()).abs()
        if mode == "replicate":
            return at.clamp(min=0).clamp(max=last)
        return at % own(length) if mode == "circular" else at

    return source


def _bordered(
    function: Function, x: Any, pad: Sequence[Any], mode: str = "constant", value: Any = None
) -> Tensor:
    samples, pad = batch_in([x, *pad]), list(map(as_number, pad))
    sides = [(-1 - i, *pad[2 * i : 2 * i + 2]) for i in range(len(pad) // 2)]
    sides = [side for side in sides if any(type(n) is Size or n for n in side[1:])]

    def fits(length: Any, before: Any, after: Any) -> Any:
        if mode == "constant":
            return (
                (length > 0)
                & (length + before + after >= 0)
                & (length + least(before, 0) + least(after, 0) > 0)
            )
        reach = (
            length - 1
            if mode == "reflect"
            else length + before + after
            if mode == "replicate"
            else length
        )
        return (length > 0) & (least(before, after) >= 0) & (before <= reach) & (after <= reach)

    for d, *margins in sides:
        dim = dims_of(x)[d]
        is_simple = (
            len(dim) == 1
            and not has_batch(dim)
            and not any(getattr(n, "joined", 0) for n in margins)
        )
        if not (is_simple and holds(fits, dim[0], *margins)):
            return without_rule(function, (x, pad, mode, value), {}, [])
    for d, before, after in sides:
        length, fill = x.shape[d], (value or 0) if mode == "constant" else None
        if Size not in map(type, (length, before, after)):
            margins = [0, 0] * (-1 - d) + [before, after]
            x = function(x, margins + [0] * (len(pad) - len(margins)), mode, value)
            continue
        size = computed(lambda *n: sum(n), length, before, after)
        x = taken(x, d, size, _source(mode, before, length), [mode, before], samples, fill)
    is_channels_last = x.dim() > 3 and x.movedim(1, -1).is_contiguous()
    return x.clone() if not sides else x if is_channels_last else x.contiguous()
