"""Norms of plain tensors that are split across ranks: one collective each way."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from isonorm._core import collectives
from isonorm._core.collectives import Group
from isonorm._core.masks import Lengths
from isonorm._core.offsets import Offsets, or_packed, samples_of
from isonorm._core.spec import Operands
from isonorm._core.statistics import CENTRED, RMS
from isonorm._internals.tensors import is_dtensor
from isonorm._ops import channel, jagged, row
from isonorm._ops.checks import check_tensor
from isonorm._ops.overrides import implements, overridable
from isonorm._ops.steps import Activation, Steps, steps_of

from ._dtensor.sharding import check_group
from ._synced import Checked, Output, Peers, synced


def sync_batch_norm(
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
    process_group: Group = None,
    residual: Tensor | None = None,
    return_residual: bool = False,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate: Tensor | None = None,
    activation: Activation = None,
    offsets: Offsets | None = None,
) -> Any:
    """`functional.batch_norm` of the batch that all ranks hold together.

    Ranks may differ in batch size and padded size, and may have no samples or only padding. All end
    with the same running statistics. Parameter gradients are this rank's, for DDP to average.
    Without `training` nothing is sent.

    >>> import torch
    >>> x = torch.tensor([[10.0], [30.0]])
    >>> sync_batch_norm(x, None, None, training=True).flatten()
    tensor([-1.0000,  1.0000])
    """
    steps = steps_of(residual, return_residual, scale, shift, gate, activation)
    mask = or_packed(mask, offsets)
    running = channel.updated_once(training, running_mean, running_var, None)
    # Only the modules take momentum=None. Pass NaN, so that the check raises on all ranks.
    rate = math.nan if momentum is None else momentum
    return batch_norm(
        input, mask, lengths, weight, bias, *running, training, rate, eps, process_group, *steps
    )


def sync_group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    mask: Tensor | None = None,
    lengths: Lengths | None = None,
    process_group: Group = None,
    residual: Tensor | None = None,
    return_residual: bool = False,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate: Tensor | None = None,
    activation: Activation = None,
    offsets: Offsets | None = None,
) -> Any:
    """`functional.group_norm` of samples whose positions are split across ranks.

    All ranks have the same N and C, and any number of positions. `mask` and `lengths` describe this
    rank's positions. With a group per channel it is instance norm.

    >>> import torch
    >>> sync_group_norm(torch.tensor([[[10.0, 30.0]]]), 1)
    tensor([[[-1.0000,  1.0000]]])
    """
    steps = steps_of(residual, return_residual, scale, shift, gate, activation)
    mask = or_packed(mask, offsets)
    return group_norm(input, mask, lengths, weight, bias, num_groups, eps, process_group, *steps)


def sync_layer_norm(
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
    weight_offset: float = 0.0,
    process_group: Group = None,
) -> Any:
    """`functional.layer_norm` of rows whose last dimension is split across ranks.

    All ranks have the same rows, and any number of their features. `normalized_shape`, the
    parameters and every other operand describe this rank's slice.

    >>> import torch
    >>> sync_layer_norm(torch.tensor([[10.0, 30.0]]), (2,))
    tensor([[-1.0000,  1.0000]])
    """
    steps = steps_of(residual, return_residual, scale, shift, gate, activation)
    settings = CENTRED, process_group, normalized_shape, None, eps, weight_offset
    return row_norm(input, mask, weight, bias, *settings, *steps)


def sync_rms_norm(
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
    weight_offset: float = 0.0,
    process_group: Group = None,
) -> Any:
    """`functional.rms_norm` of rows whose last dimension is split, as in `sync_layer_norm`.

    >>> import torch
    >>> sync_rms_norm(torch.tensor([[7.0, -7.0]]), (2,)).tolist()
    [[1.0, -1.0]]
    """
    steps = steps_of(residual, return_residual, scale, shift, gate, activation)
    settings = RMS, process_group, normalized_shape, None, eps, weight_offset
    return row_norm(input, mask, weight, None, *settings, *steps)


@overridable
def batch_norm(
    x: Tensor,
    mask: Tensor | None,
    lengths: Lengths | None,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    batches: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
    group: Group,
    *steps: object,
) -> Output:
    if not training or _needs_no_sync(x, group, or_world=True):
        return channel.batch_norm(
            x, mask, lengths, weight, bias, mean, var, batches, training, momentum, eps, *steps
        )

    def check() -> Checked:
        operands = Operands(x, mask, lengths, weight, bias, mean, var, batches)
        spec, operands = channel.checked_batch_norm(operands, True, momentum, eps)
        rate = 0.0 if mean is None else -1.0 if spec.momentum is None else spec.momentum
        return spec, operands, {"eps": spec.eps, "momentum": rate}

    def count() -> int:
        """The layer's channels, by a vote: any one of this rank's tensors may be the wrong one."""
        counts = [t.numel() for t in (weight, bias, mean, var) if isinstance(t, Tensor)]
        counts += x.shape[1:2]
        return max(counts, key=counts.count, default=0)

    return synced(x, check, _as_steps(steps), Peers(group), count)


@overridable
def group_norm(
    x: Tensor,
    mask: Tensor | None,
    lengths: Lengths | None,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    group: Group,
    *steps: object,
) -> Output:
    if _needs_no_sync(x, group):
        return channel.group_norm(x, mask, lengths, weight, bias, groups, eps, *steps)

    def check() -> Checked:
        operands = Operands(x, mask, lengths, weight, bias)
        spec, operands = channel.checked_group_norm(operands, groups, eps)
        return spec, operands, {"eps": spec.eps, "num_groups": groups, "the channels": x.shape[1]}

    def count() -> int:
        samples = samples_of(x, mask) if x.dim() > 0 else 0
        return max(samples, 0) * max(groups, 0) if isinstance(groups, int) else 0

    return synced(x, check, _as_steps(steps), Peers(group), count)


@overridable
def row_norm(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    rule: int,
    group: Group,
    shape: Sequence[int],
    dim: int | None,
    eps: float | None,
    offset: float,
    *steps: object,
) -> Output:
    """Layer and RMS norm. From `shape` on, the arguments are those of `row.layer_norm`."""
    shape = tuple(shape) if isinstance(shape, list) else shape
    if _needs_no_sync(x, group):
        if rule == RMS:
            return row.rms_norm(x, mask, weight, shape, dim, eps, offset, *steps)
        return row.layer_norm(x, mask, weight, bias, shape, dim, eps, offset, *steps)

    def check() -> Checked:
        operands = Operands(x, mask, weight=weight, bias=bias)
        spec, operands = row.checked_row_norm(rule, operands, shape, dim, eps, offset)
        return spec, operands, {"eps": spec.eps}

    def count() -> int:
        return math.prod(x.shape[: -max(len(shape), 1) if isinstance(shape, tuple) else -1])

    return synced(x, check, _as_steps(steps), Peers(group), count)


implements(jagged.JAGGED, batch_norm, group_norm)(jagged.channel_norm)
implements(jagged.JAGGED, row_norm)(jagged.row_norm)


def _as_steps(fields: tuple[Any, ...]) -> Steps | None:
    return Steps(*fields) if fields else None


def _needs_no_sync(x: Tensor, group: Group, or_world: bool = False) -> bool:
    """Whether the ordinary norm will do: on one rank, or for a DTensor, which it syncs itself.

    A batch norm passes `or_world`. Its samples may lie on any rank of the world, so their mesh must
    span the world if no group is given.
    """
    if not is_dtensor(x):
        check_tensor(x)
        return collectives.world_size(group) == 1
    check_group(x, group, or_world=or_world)
    return True
