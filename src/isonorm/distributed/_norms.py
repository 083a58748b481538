"""Batch and group norm over data that is split across ranks: one collective each way."""

import math
from typing import Any

import torch
from torch import Tensor

from isonorm import _reference as reference
from isonorm._core import collectives
from isonorm._core.collectives import Group
from isonorm._core.errors import ArgumentError
from isonorm._core.masks import Lengths, valid_mask
from isonorm._core.offsets import Offsets, or_packed, samples_of
from isonorm._core.spec import Operands, Spec, replaced
from isonorm._core.statistics import COUNT, wide_dtype
from isonorm._core.torch_internals import is_jagged
from isonorm._core.values import values_at_hand
from isonorm._ops import channel, jagged, stages
from isonorm._ops.autograd import needs_grad
from isonorm._ops.extents import checked_extent
from isonorm._ops.routing import Route, overridable, route_for
from isonorm._ops.steps import Activation, Steps, steps_of, with_steps
from isonorm._padded.registry import rule
from isonorm._padded.rules import norms as padded_norms

from ._exchange import FAULTS, Exchange
from ._synced import normalized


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

    >>> x = torch.tensor([[10.0], [30.0]])
    >>> sync_batch_norm(x, None, None, training=True).flatten()
    tensor([-1.0000,  1.0000])
    """
    steps = steps_of(residual, return_residual, scale, shift, gate, activation)
    mask = or_packed(mask, offsets)
    running = channel.updated_once(training, running_mean, running_var, None)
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

    >>> sync_group_norm(torch.tensor([[[10.0, 30.0]]]), 1)
    tensor([[[-1.0000,  1.0000]]])
    """
    steps = steps_of(residual, return_residual, scale, shift, gate, activation)
    return group_norm(
        input,
        or_packed(mask, offsets),
        lengths,
        weight,
        bias,
        num_groups,
        eps,
        process_group,
        *steps,
    )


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
    *tail: Any,
) -> Any:
    if is_jagged(x):
        own = weight, bias, mean, var, batches, training, momentum, eps, group
        return jagged.channel_norm(batch_norm, x, mask, lengths, *own, *tail)
    if not training or collectives.world_size(group) == 1:
        return channel.batch_norm(
            x, mask, lengths, weight, bias, mean, var, batches, training, momentum, eps, *tail
        )
    exchange, chosen, steps = _exchange_for(x, group), None, Steps(*tail) if tail else None
    try:
        operands = Operands(x, mask, lengths, weight, bias, mean, var, batches)
        spec, operands = channel.checked_batch_norm(operands, True, momentum, eps)
        output = operands.x
        spec, operands, steps, chosen, local = _local_moments(exchange, spec, operands, steps, x)
        rate = 0.0 if mean is None else -1.0 if spec.momentum is None else spec.momentum
        exchange.settings = {"eps": spec.eps, "momentum": rate}
    except FAULTS as error:
        # The others expect a row per channel of the layer, whatever this rank's input has.
        counts = [t.numel() for t in (weight, bias, mean, var) if isinstance(t, Tensor)]
        counts += x.shape[1:2]
        exchange.error, local = error, _blank(x, max(counts, key=counts.count, default=0))

    is_padded = mask is not None or lengths is not None
    tables, masked, wanted = exchange.gather(local, [is_padded], [needs_grad(x, *tail[:1])])
    statistics = stages.merge(tables, spec, x)
    unmasked = values_at_hand(masked) and not masked.any()
    if unmasked and statistics[COUNT, :1].tolist() == [1]:
        raise channel.too_few("value per channel", "1 over all ranks")
    joined = replaced(operands, x=_joining_backward(operands.x, wanted), statistics=statistics)
    y = normalized(spec, joined, chosen, group, steps, output)
    if mean is not None:
        stages.track(spec, operands, statistics, unmasked)
    return y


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
    *tail: Any,
) -> Any:
    if is_jagged(x):
        own = weight, bias, groups, eps, group
        return jagged.channel_norm(group_norm, x, mask, lengths, *own, *tail)
    if collectives.world_size(group) == 1:
        return channel.group_norm(x, mask, lengths, weight, bias, groups, eps, *tail)
    exchange, chosen, steps = _exchange_for(x, group), None, Steps(*tail) if tail else None
    try:
        operands = Operands(x, mask, lengths, weight, bias)
        spec, operands = channel.checked_group_norm(operands, groups, eps)
        output = operands.x
        spec, operands, steps, chosen, local = _local_moments(exchange, spec, operands, steps, x)
        exchange.settings = {"eps": float(eps), "num_groups": groups, "the channels": x.shape[1]}
    except FAULTS as error:
        samples = samples_of(x, mask) if x.dim() > 0 else 0
        rows = max(samples, 0) * max(groups, 0) if isinstance(groups, int) else 0
        exchange.error, local = error, _blank(x, rows)
    tables, wanted = exchange.gather(local, [needs_grad(x, *tail[:1])])
    statistics = stages.merge(tables, spec, x)
    joined = replaced(operands, x=_joining_backward(operands.x, wanted), statistics=statistics)
    return normalized(spec, joined, chosen, group, steps, output)


rule(batch_norm)(padded_norms.channel_norm)
rule(group_norm)(padded_norms.per_sample_norm)


def _exchange_for(x: Tensor, group: Group) -> Exchange:
    exchange = Exchange(x, group)
    if wide_dtype(x.device) != torch.float64:
        raise ArgumentError(
            f"ranks merge their statistics in float64: got an input on {x.device}, which has none. "
            "Use a norm that is not synced."
        )
    return exchange


def _local_moments(
    exchange: Exchange, spec: Spec, operands: Operands, steps: Steps | None, given: Tensor
) -> tuple[Spec, Operands, Steps | None, Route | None, Tensor]:
    """The call with its padding checked and its residual added, its route, and its statistics."""
    operands, steps = checked_extent(spec, operands, steps, given, exchange.require)
    if steps is not None:
        spec, operands = with_steps(spec, operands, steps)
        if steps.residual is not None:
            stream = reference.steps.stream_of(
                operands.x, steps.residual, valid_mask(spec, operands)
            )
            operands = replaced(
                operands,
                x=stream.to(torch.promote_types(stream.dtype, operands.x.dtype)),
                residual=None,
            )
    chosen = route_for(spec, replaced(operands, running_mean=None, running_var=None, batches=None))
    return spec, operands, steps, chosen, stages.moments(chosen, operands, spec.groups, spec.eps)


def _joining_backward(x: Tensor, wanted: Tensor) -> Tensor:
    """If any rank wants its input's gradient, a placeholder here must be in the graph too."""
    if torch.is_grad_enabled() and not x.requires_grad and values_at_hand(wanted) and wanted.any():
        return collectives.tracked(x)
    return x


def _blank(x: Tensor, rows: int) -> Tensor:
    return torch.zeros(4, rows, dtype=torch.float64, device=x.device)
