"""The functions of `torch.nn.functional`, with masks.

A mask is True or 1 where a value is valid, and may be bool, integer or float. Padding enters no
statistic, whatever it holds, and its outputs and gradients are exactly 0.

Batch, instance, group, layer and RMS norm also take the steps around them, fused into one call:

    h = input + residual
    z = norm(h) · scale + shift
    y = activation(z), or with a gate, z · activation(gate)

`residual` and `gate` have the input's shape. `scale` and `shift` have its rank, and are broadcast.
`activation` is a name such as "relu", "gelu" or "silu", or a module. With `return_residual=True`
the result is (y, h).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core.masks import Lengths
from isonorm._core.offsets import Offsets, or_packed
from isonorm._ops import causal, channel, row
from isonorm._ops import moments as _moments
from isonorm._ops.moments import Moments
from isonorm._ops.softmax import softmax as _softmax
from isonorm._ops.steps import Activation, steps_of

__all__ = [
    "batch_norm",
    "causal_group_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "log_softmax",
    "moments",
    "normalize",
    "rms_norm",
    "softmax",
]


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    mask: Tensor | None = None,
    lengths: Lengths | None = None,
    residual: Tensor | None = None,
    return_residual: bool = False,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate: Tensor | None = None,
    activation: Activation = None,
    offsets: Offsets | None = None,
) -> Any:
    """Normalize each channel over the valid positions of the whole batch.

        y = (x − mean) / sqrt(var + eps) · weight + bias

    Args:
        input: `(N, C, *S)`. Pass (N, T, C) data as `x.transpose(1, 2)`, which is not copied.
        running_mean: (C,). Training updates it in place, in channels with two valid values or more.
        running_var: (C,), updated likewise with the unbiased variance.
        weight: (C,).
        bias: (C,).
        training: Normalize by this batch's statistics, rather than by the running ones.
        momentum: The weight of this batch in the running statistics.
        eps: Added to the variance.
        mask: `(N, *S)`, `(N, 1, *S)` or `(N, C, *S)`, where any size may be 1.
        lengths: Instead of a mask: (N,), or (N, k) for k dimensions in S.
        residual: Added to the input first. The sum has this dtype: the input's, or float32.
        return_residual: Return the output and that sum.
        scale: Multiplies the normalized result. It has the input's rank, and any size may be 1.
        shift: Added after that, and shaped likewise. A ResNet's skip connection is a shift.
        gate: Of the input's shape. The result is multiplied by `activation(gate)`.
        activation: "relu", "relu6", "leaky_relu", "gelu", "gelu_tanh", "silu", "hardswish",
            "sigmoid", "tanh", or torch's module for one. Any other callable runs unfused.
        offsets: Instead of a mask, for a packed (total, C) input: (N + 1,) integers that start at 0
            and never fall. `scale` and `shift` are then (N, C) or (1, C).

    >>> x = torch.tensor([[[1.0, 3.0, 99.0]], [[1.0, 3.0, torch.nan]]])
    >>> batch_norm(x, None, None, training=True, lengths=[2, 2]).round()
    tensor([[[-1.,  1.,  0.]],
    <BLANKLINE>
            [[-1.,  1.,  0.]]])
    """
    steps = steps_of(residual, return_residual, scale, shift, gate, activation)
    mask = or_packed(mask, offsets)
    running = channel.updated_once(training, running_mean, running_var, None)
    return channel.batch_norm(
        input, mask, lengths, weight, bias, *running, training, float(momentum), eps, *steps
    )


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    mask: Tensor | None = None,
    lengths: Lengths | None = None,
    residual: Tensor | None = None,
    return_residual: bool = False,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate: Tensor | None = None,
    activation: Activation = None,
    offsets: Offsets | None = None,
    moments: Moments | None = None,
) -> Any:
    """Normalize each channel of each sample over its valid positions.

        y = (x − mean) / sqrt(var + eps) · weight + bias

    Shapes and fused steps are as in `batch_norm`. Running statistics follow the average over the
    samples that have two valid values or more, and are used when `use_input_stats` is False.
    `moments` of shape (N, C) or (C,) take the place of the input's own, and get their gradient.
    They cannot be given together with running statistics.

    >>> x = torch.tensor([[[10.0, 30.0, 0.0, 0.0]]])
    >>> instance_norm(x, mask=torch.tensor([[1, 1, 0, 0]]))
    tensor([[[-1.0000,  1.0000,  0.0000,  0.0000]]])
    """
    steps = steps_of(residual, return_residual, scale, shift, gate, activation)
    mask = or_packed(mask, offsets)
    running = channel.updated_once(use_input_stats, running_mean, running_var)
    if moments is not None:
        _moments.refuse_running(*running)
        return _moments.normalize(input, mask, lengths, weight, bias, None, eps, moments, *steps)
    return channel.instance_norm(
        input, mask, lengths, weight, bias, *running, use_input_stats, float(momentum), eps, *steps
    )


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    mask: Tensor | None = None,
    lengths: Lengths | None = None,
    residual: Tensor | None = None,
    return_residual: bool = False,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate: Tensor | None = None,
    activation: Activation = None,
    offsets: Offsets | None = None,
    moments: Moments | None = None,
) -> Any:
    """Normalize each group of consecutive channels of each sample over its valid positions.

        y = (x − mean) / sqrt(var + eps) · weight + bias

    Shapes and fused steps are as in `batch_norm`, and `num_groups` must divide C. `moments` of
    shape (N, G) or (G,) take the place of the input's own, and get their gradient.

    >>> x = torch.tensor([[[10.0, 7.0], [30.0, 7.0]]])
    >>> group_norm(x, 1, lengths=[1])
    tensor([[[-1.0000,  0.0000],
             [ 1.0000,  0.0000]]])
    """
    steps = steps_of(residual, return_residual, scale, shift, gate, activation)
    arguments = input, or_packed(mask, offsets), lengths, weight, bias, num_groups, eps
    if moments is not None:
        return _moments.normalize(*arguments, moments, *steps)
    return channel.group_norm(*arguments, *steps)


def causal_group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    mask: Tensor | None = None,
    lengths: Lengths | None = None,
    offsets: Offsets | None = None,
    past: Moments | None = None,
    residual: Tensor | None = None,
    return_residual: bool = False,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate: Tensor | None = None,
    activation: Activation = None,
) -> Any:
    """Normalize each frame by the moments of its group in the valid frames up to and including it.

        y[t] = (x[t] − mean[:t + 1]) / sqrt(var[:t + 1] + eps) · weight + bias

    The input is `(N, C, T, *S)`, or (total, C) with `offsets`, and the rest is as in `group_norm`.
    `past` holds the moments of earlier frames, (N, G) or (G,). To stream, start with None, and
    after each chunk set `past = moments(chunk, num_groups, mask=mask).merge(past)`.

    >>> x = torch.tensor([[[1.0, 3.0, 2.0]]])
    >>> causal_group_norm(x, 1).round()
    tensor([[[0., 1., 0.]]])
    >>> causal_group_norm(x[..., 1:], 1, past=moments(x[..., :1])).round()
    tensor([[[1., 0.]]])
    """
    steps = steps_of(residual, return_residual, scale, shift, gate, activation)
    mask = or_packed(mask, offsets)
    return causal.group_norm(input, mask, lengths, weight, bias, num_groups, eps, past, *steps)


def moments(
    input: Tensor,
    num_groups: int | None = None,
    *,
    per_sample: bool = True,
    mask: Tensor | None = None,
    lengths: Lengths | None = None,
    offsets: Offsets | None = None,
) -> Moments:
    """The count, mean and biased variance of the valid values in each group of channels.

    Shapes are as in `batch_norm`. Without `num_groups`, each channel is a group. The results are
    (N, G), or (G,) over the whole batch if `per_sample` is False, and are differentiable.

    >>> moments(torch.tensor([[[1.0, 3.0, 99.0]]]), lengths=[2]).var
    tensor([[1.]], dtype=torch.float64)
    """
    return _moments.moments(input, or_packed(mask, offsets), lengths, num_groups, per_sample)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    mask: Tensor | None = None,
    residual: Tensor | None = None,
    return_residual: bool = False,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate: Tensor | None = None,
    activation: Activation = None,
    dim: int | None = None,
    weight_offset: float = 0.0,
) -> Any:
    """Normalize over the valid values in the last dimensions.

        y = (x − mean) / sqrt(var + eps) · weight + bias

    Args:
        input: `(*B, *normalized_shape)`. A permuted view, such as NCHW seen as NHWC, is not copied.
        normalized_shape: The last sizes of `input`.
        weight: `(*normalized_shape)`.
        bias: `(*normalized_shape)`.
        eps: Added to the variance.
        mask: `(*B)`, where whole rows are padding, or of the input's rank. Any size may be 1.
        dim: The first normalized dimension, if they are not the last: 1 for the channels of NCHW.
        weight_offset: Added to `weight`, in float32 or wider. Without a weight it has no effect.

    The fused steps are as in `batch_norm`.

    >>> layer_norm(torch.tensor([[10.0, 30.0], [5.0, 6.0]]), (2,), mask=torch.tensor([1, 0]))
    tensor([[-1.0000,  1.0000],
            [ 0.0000,  0.0000]])
    """
    steps = steps_of(residual, return_residual, scale, shift, gate, activation)
    shape = _hashable(normalized_shape)
    return row.layer_norm(input, mask, weight, bias, shape, dim, eps, weight_offset, *steps)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    mask: Tensor | None = None,
    residual: Tensor | None = None,
    return_residual: bool = False,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate: Tensor | None = None,
    activation: Activation = None,
    dim: int | None = None,
    weight_offset: float = 0.0,
) -> Any:
    """Divide by the root mean square of the valid values in the last dimensions.

        y = x / sqrt(mean(x²) + eps) · weight

    Shapes and options are as in `layer_norm`. `eps` defaults to the epsilon of float32, or of
    float64 for float64 input.

    >>> rms_norm(torch.tensor([3e30, -3e30]), (2,)).round()
    tensor([ 1., -1.])
    """
    steps = steps_of(residual, return_residual, scale, shift, gate, activation)
    shape = _hashable(normalized_shape)
    return row.rms_norm(input, mask, weight, shape, dim, eps, weight_offset, *steps)


def normalize(
    input: Tensor,
    p: float = 2.0,
    dim: int | Sequence[int] = 1,
    eps: float = 1e-12,
    *,
    mask: Tensor | None = None,
    eps_mode: str = "clamp",
) -> Tensor:
    """Divide by the p-norm of the valid values along one or several dimensions.

        y = x / max(‖x‖, eps), or with eps_mode="add", y = x / (‖x‖ + eps)

    A zero vector gives zeros, the gradient g / eps, and a second derivative of 0.

    Args:
        input: Any shape.
        p: The order of the norm. Only 2 has kernels.
        dim: The dimensions that make up a vector.
        eps: Keeps the denominator from 0.
        mask: Of the input's rank. Any size may be 1.
        eps_mode: "clamp", as in torch, or "add", as in Chainer.

    >>> normalize(torch.tensor([[3.0, 4.0, 99.0]]), mask=torch.tensor([[1, 1, 0]]))
    tensor([[0.6000, 0.8000, 0.0000]])
    """
    return row.normalize(input, mask, p, _hashable(dim), eps, eps_mode)


def softmax(
    input: Tensor,
    dim: int | None = None,
    *,
    dtype: torch.dtype | None = None,
    mask: Tensor | None = None,
    offsets: Offsets | None = None,
) -> Tensor:
    """Turn the valid values along `dim` into probabilities.

        y = exp(x) / Σ exp(x)

    A row that is all padding, or all −inf, gives zeros and a zero gradient.

    Args:
        input: Any shape.
        dim: The dimension that sums to 1.
        dtype: Cast the input to this first.
        mask: Of the input's rank. Any size may be 1, as in an (N, 1, 1, T) attention mask.
        offsets: Instead of a mask: (N + 1,) integers that cut `dim` into separate samples.

    >>> softmax(torch.zeros(2, 2), dim=1, mask=torch.tensor([[1], [0]]))
    tensor([[0.5000, 0.5000],
            [0.0000, 0.0000]])
    """
    return _softmax(input, or_packed(mask, offsets), dim, dtype, False)


def log_softmax(
    input: Tensor,
    dim: int | None = None,
    *,
    dtype: torch.dtype | None = None,
    mask: Tensor | None = None,
    offsets: Offsets | None = None,
) -> Tensor:
    """The logarithm of `softmax`, with its arguments. Padding gives −inf and a zero gradient.

        y = x − log Σ exp(x)

    >>> log_softmax(torch.zeros(3), dim=0, mask=torch.tensor([1, 1, 0]))
    tensor([-0.6931, -0.6931,    -inf])
    """
    return _softmax(input, or_packed(mask, offsets), dim, dtype, True)


def _hashable(sizes: object) -> object:
    """A call is cached only if its settings are hashable."""
    return tuple(sizes) if type(sizes) is list else sizes
