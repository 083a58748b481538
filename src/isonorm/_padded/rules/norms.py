"""torch's norms and ours, which all go to the masked kernels."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._core.masks import Lengths, channel_mask, checked_mask, checked_padding
from isonorm._ops import causal, channel, moments, row, softmax
from isonorm._ops.steps import Steps, checked_steps, split

from ..errors import Refusal
from ..padding import Padding, has_batch
from ..registry import Function, key_of, name_of, rule
from ..tensor import PaddedTensor, like, mask_of, plain, require_plain, wrap
from .common import axes, broadcast, each, zero_filled
from .metadata import cast


def _joint_mask(x: Tensor, mask: Tensor | None) -> Tensor:
    return mask_of(x) if mask is None else mask_of(x) & mask


def _require_samples_apart(padding: Padding, over: Sequence[int]) -> None:
    """A statistic may join the samples only if it takes in all their padded dimensions."""
    joins = padding.samples != 1 and any(has_batch(padding.dims[d]) for d in over)
    if joins and any(d not in over for d in padding.padded):
        raise Refusal("it mixes samples of different lengths, position by position")


def _with_plain_steps(x: Tensor, args: tuple[Any, ...]) -> tuple[Tensor, tuple[Any, ...]]:
    """The input, with the padding that it shares with the fused steps, and plain arguments."""
    own, steps = split(args)
    require_plain(*own)
    if steps is None:
        return x, args
    operands = [t for t in (x, *steps) if isinstance(t, Tensor)]
    steps = Steps(*map(plain, steps))  # type: ignore[arg-type]
    checked_steps(steps, plain(x))
    if any(isinstance(t, PaddedTensor) for t in operands):
        x = wrap(plain(x), broadcast(operands))
    return x, (*own, *steps)


def _marked(x: Tensor, result: Any, zeroed: bool = True) -> Any:
    if not isinstance(x, PaddedTensor):
        return result
    return each(result, lambda tensor: wrap(tensor, x._padding, zeroed))


@rule(channel.batch_norm)
def channel_norm(
    function: Function, x: Tensor, mask: Tensor | None, lengths: Lengths | None, *args: Any
) -> Tensor:
    """The rule for any entry point that begins (x, mask, lengths) and has (N, C, *S) data."""
    x, args = _with_plain_steps(x, args)
    if not isinstance(x, PaddedTensor):
        return function(x, zero_filled(mask), lengths, *args)
    if x.dim() > 1:
        x._padding.require_ordinary(1)
    return _marked(x, function(plain(x), _channel_mask(x, mask, lengths), None, *args))


def _channel_mask(x: Tensor, mask: Any, lengths: Any) -> Tensor:
    given = checked_padding(plain(x), zero_filled(mask), lengths)
    return _joint_mask(x, channel_mask(plain(x), *given))


@rule(moments.moments)
def channel_moments(function: Function, x: Tensor, mask: Any, lengths: Any, *args: Any) -> Any:
    if not isinstance(x, PaddedTensor):
        return function(x, zero_filled(mask), lengths, *args)
    for d in range(min(x.dim(), 2)):
        if d in x._padding.padded or (d == 0) != has_batch(x._padding.dims[d]):
            raise Refusal("moments need the samples on dimension 0, and unpadded channels on 1")
    return function(plain(x), _channel_mask(x, mask, lengths), None, *args)


@rule(channel.instance_norm, channel.group_norm, channel.given_norm, causal.group_norm)
def per_sample_norm(function: Function, x: Tensor, mask: Any, lengths: Any, *args: Any) -> Tensor:
    """As `channel_norm`, where each index of the first dimension has its own statistics."""
    x, args = _with_plain_steps(x, args)
    if isinstance(x, PaddedTensor):
        _require_samples_apart(x._padding, range(1, x.dim()))
    return channel_norm(function, x, mask, lengths, *args)


def _masked(function: Function, x: Tensor, mask: Any, over: Sequence[int], *args: Any) -> Tensor:
    require_plain(*args)
    if not isinstance(x, PaddedTensor):
        return function(x, zero_filled(mask), *args)
    _require_samples_apart(x._padding, over)
    if mask is not None:
        rows = key_of(function) in (key_of(row.layer_norm), key_of(row.rms_norm))
        mask = checked_mask(x, zero_filled(mask), over if rows else ())
    return function(plain(x), _joint_mask(x, mask), *args)


@rule(row.layer_norm, row.rms_norm)
def row_norm(function: Function, x: Tensor, mask: Any, *args: Any) -> Tensor:
    x, args = _with_plain_steps(x, args)
    shape, dim = split(args)[0][-4:-2]
    over = row.normalized_dims(plain(x), shape, dim)[0]
    return _marked(x, _masked(function, x, mask, over, *args))


@rule(row.normalize)
def unit_norm(function: Function, x: Tensor, mask: Any, p: Any, dim: Any, *args: Any) -> Tensor:
    return _marked(x, _masked(function, x, mask, axes(dim, x.dim()), p, dim, *args))


@rule(softmax.softmax)
def masked_softmax(
    function: Function, x: Tensor, mask: Any, dim: Any, dtype: Any, log: bool
) -> Tensor:
    over = softmax_axes(dim, x.dim())
    return _marked(x, _masked(function, x, mask, over, dim, dtype, log), zeroed=not log)


def softmax_axes(dim: Any, rank: int) -> list[int]:
    """Without a `dim`, torch chooses one by the rank."""
    return axes((0 if rank in (1, 3) else 1) if dim is None else dim, rank)


def is_channels_last(x: Tensor) -> bool:
    return x.dim() in (4, 5) and x.movedim(1, -1).is_contiguous()


def _as_torch_lays_out(x: Tensor, keeps_channels_last: bool = False) -> Tensor:
    """Our norms keep any layout. torch's do not, and a model's next `view` may rely on that."""
    if keeps_channels_last and is_channels_last(x):
        return x
    return cast(Tensor.contiguous, x)


def batch_norm_arguments(
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Any, ...]:
    """The arguments of our entry point, from those of torch's function."""
    return weight, bias, running_mean, running_var, None, training, momentum, eps


def instance_norm_arguments(
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Any, ...]:
    return weight, bias, running_mean, running_var, use_input_stats, momentum, eps


def group_norm_arguments(
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> tuple[Any, ...]:
    return weight, bias, num_groups, eps


@rule(F.batch_norm)
def torch_batch_norm(function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    x = _as_torch_lays_out(input, keeps_channels_last=True)
    return channel_norm(channel.batch_norm, x, None, None, *batch_norm_arguments(*args, **kwargs))


@rule(F.instance_norm)
def torch_instance_norm(function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    own = instance_norm_arguments(*args, **kwargs)
    return per_sample_norm(channel.instance_norm, _as_torch_lays_out(input), None, None, *own)


@rule(F.group_norm, torch.group_norm)
def torch_group_norm(function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    x = _as_torch_lays_out(input, keeps_channels_last=True)
    return per_sample_norm(
        channel.group_norm, x, None, None, *group_norm_arguments(*args, **kwargs)
    )


@rule(F.layer_norm, torch.layer_norm)
def torch_layer_norm(
    function: Function,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return row_norm(
        row.layer_norm,
        _as_torch_lays_out(input),
        None,
        weight,
        bias,
        normalized_shape,
        None,
        eps,
        0,
    )


@rule(F.rms_norm, torch.rms_norm)
def torch_rms_norm(
    function: Function,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    return row_norm(
        row.rms_norm, _as_torch_lays_out(input), None, weight, normalized_shape, None, eps, 0
    )


@rule(F.normalize)
def torch_normalize(
    function: Function, input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12
) -> Tensor:
    return unit_norm(row.normalize, input, None, p, dim, eps, "clamp")


@rule("softmax log_softmax softmin")
def torch_softmax(
    function: Function, input: Tensor, dim: Any = None, *args: Any, **kwargs: Any
) -> Tensor:
    # F.softmax has a stack level before the dtype, and torch.softmax has none.
    dtypes = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.dtype)]
    if name_of(function) == "softmin":
        input = like(input, -input, keeps_zero=True)
    log = "log" in name_of(function)
    return masked_softmax(
        softmax.softmax, _as_torch_lays_out(input), None, dim, dtypes[0] if dtypes else None, log
    )
