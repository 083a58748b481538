"""The functions of `torch.nn.functional`, with masks.

A mask is True or 1 where a value is valid, and may be bool, integer or float. Padding enters no
statistic, whatever it holds, and its outputs and gradients are exactly 0.
"""

from torch import Tensor

from isonorm._core.masks import Lengths
from isonorm._ops import channel

__all__ = ["batch_norm", "group_norm", "instance_norm"]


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
) -> Tensor:
    """Normalize each channel over the valid positions of the whole batch.

        y = (x − mean) / sqrt(var + eps) · weight + bias

    Args:
        input: (N, C, *S). Pass (N, T, C) data as `x.transpose(1, 2)`, which is not copied.
        running_mean: (C,). Training updates it in place, in channels with two valid values or more.
        running_var: (C,), updated likewise with the unbiased variance.
        weight: (C,).
        bias: (C,).
        training: Normalize by this batch's statistics, rather than by the running ones.
        momentum: The weight of this batch in the running statistics.
        eps: Added to the variance.
        mask: (N, *S), (N, 1, *S) or (N, C, *S), where any size may be 1.
        lengths: Instead of a mask: (N,), or (N, k) for k dimensions in S.

    >>> import torch
    >>> x = torch.tensor([[[1.0, 3.0, 99.0]], [[1.0, 3.0, torch.nan]]])
    >>> batch_norm(x, None, None, training=True, lengths=[2, 2]).round()
    tensor([[[-1.,  1.,  0.]],
    <BLANKLINE>
            [[-1.,  1.,  0.]]])
    """
    running = running_mean, running_var, None
    return channel.batch_norm(
        input, mask, lengths, weight, bias, *running, training, float(momentum), eps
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
) -> Tensor:
    """Normalize each channel of each sample over its valid positions.

        y = (x − mean) / sqrt(var + eps) · weight + bias

    Shapes are as in `batch_norm`. Running statistics follow the average over the samples that have
    two valid values or more, and are used when `use_input_stats` is False.

    >>> import torch
    >>> x = torch.tensor([[[10.0, 30.0, 0.0, 0.0]]])
    >>> instance_norm(x, mask=torch.tensor([[1, 1, 0, 0]]))
    tensor([[[-1.0000,  1.0000,  0.0000,  0.0000]]])
    """
    running = running_mean, running_var
    return channel.instance_norm(
        input, mask, lengths, weight, bias, *running, use_input_stats, float(momentum), eps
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
) -> Tensor:
    """Normalize each group of consecutive channels of each sample over its valid positions.

        y = (x − mean) / sqrt(var + eps) · weight + bias

    Shapes are as in `batch_norm`, and `num_groups` must divide C.

    >>> import torch
    >>> x = torch.tensor([[[10.0, 7.0], [30.0, 7.0]]])
    >>> group_norm(x, 1, lengths=[1])
    tensor([[[-1.0000,  0.0000],
             [ 1.0000,  0.0000]]])
    """
    return channel.group_norm(input, mask, lengths, weight, bias, num_groups, eps)
