"""Batch and group norm over data that is split across ranks: one collective each way."""

import math
from typing import Any

import torch
from torch import Tensor

from isonorm._core import collectives
from isonorm._core.collectives import Group
from isonorm._core.errors import ArgumentError
from isonorm._core.masks import Lengths, channel_mask, checked_padding
from isonorm._core.spec import CHANNEL, Operands, Spec
from isonorm._core.statistics import COUNT, wide_dtype, widened
from isonorm._core.torch_internals import function_output
from isonorm._core.values import values_at_hand
from isonorm._ops import channel, stages
from isonorm._ops.autograd import backward_route, differentiate, needs_grad, shaped
from isonorm._ops.routing import Route, overridable, route
from isonorm._padded.registry import rule
from isonorm._padded.rules import norms as padded_norms
from isonorm._reference import channel as reference

from ._exchange import FAULTS, Exchange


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
) -> Tensor:
    """`functional.batch_norm` of the batch that all ranks hold together.

    Ranks may differ in batch size and padded size, and may have no samples or only padding. All end
    with the same running statistics. Parameter gradients are this rank's, for DDP to average.
    Without `training` nothing is sent.

    >>> x = torch.tensor([[10.0], [30.0]])
    >>> sync_batch_norm(x, None, None, training=True).flatten()
    tensor([-1.0000,  1.0000])
    """
    running, rate = (running_mean, running_var, None), math.nan if momentum is None else momentum
    return batch_norm(
        input, mask, lengths, weight, bias, *running, training, rate, eps, process_group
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
) -> Tensor:
    """`functional.group_norm` of samples whose positions are split across ranks.

    All ranks have the same N and C, and any number of positions. `mask` and `lengths` describe this
    rank's positions. With a group per channel it is instance norm.

    >>> sync_group_norm(torch.tensor([[[10.0, 30.0]]]), 1)
    tensor([[[-1.0000,  1.0000]]])
    """
    return group_norm(input, mask, lengths, weight, bias, num_groups, eps, process_group)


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
) -> Tensor:
    if not training or collectives.world_size(group) == 1:
        return channel.batch_norm(
            x, mask, lengths, weight, bias, mean, var, batches, training, momentum, eps
        )
    exchange, chosen = _exchange_for(x, group), None
    try:
        operands = Operands(x, mask, lengths, weight, bias, mean, var, batches)
        spec, operands = channel.checked_batch_norm(operands, True, momentum, eps)
        operands, chosen, local = _local_moments(exchange, spec, operands)
        rate = 0.0 if mean is None else -1.0 if spec.momentum is None else spec.momentum
        exchange.settings = {"eps": spec.eps, "momentum": rate}
    except FAULTS as error:
        # The others expect a row per channel of the layer, whatever this rank's input has.
        counts = [t.numel() for t in (weight, bias, mean, var) if isinstance(t, Tensor)]
        counts += x.shape[1:2]
        exchange.error, local = error, _blank(x, max(counts, key=counts.count, default=0))

    is_padded = mask is not None or lengths is not None
    tables, masked, wanted = exchange.gather(local, [is_padded], [needs_grad(x)])
    statistics = stages.merge(tables, spec, x)
    unmasked = values_at_hand(masked) and not masked.any()
    if unmasked and statistics[COUNT, :1].tolist() == [1]:
        raise channel.too_few("value per channel", "1 over all ranks")
    x = _joining_backward(operands.x, wanted)
    y = _Norm.apply(x, *operands[1:5], statistics, eps, chosen, group)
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
) -> Tensor:
    if collectives.world_size(group) == 1:
        return channel.group_norm(x, mask, lengths, weight, bias, groups, eps)
    exchange, chosen = _exchange_for(x, group), None
    try:
        operands = Operands(x, mask, lengths, weight, bias)
        spec, operands = channel.checked_group_norm(operands, groups, eps)
        operands, chosen, local = _local_moments(exchange, spec, operands)
        exchange.settings = {"eps": float(eps), "num_groups": groups, "the channels": x.shape[1]}
    except FAULTS as error:
        rows = len(x) * max(groups, 0) if x.dim() > 0 and isinstance(groups, int) else 0
        exchange.error, local = error, _blank(x, rows)
    tables, wanted = exchange.gather(local, [needs_grad(x)])
    statistics = stages.merge(tables, spec, x)
    x = _joining_backward(operands.x, wanted)
    return _Norm.apply(x, *operands[1:5], statistics, eps, chosen, group)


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
    exchange: Exchange, spec: Spec, operands: Operands
) -> tuple[Operands, Route | None, Tensor]:
    """The operands with their padding checked, their route, and this rank's statistics."""
    x, mask, lengths, *others = operands
    operands = Operands(x, *checked_padding(x, mask, lengths, (1,), exchange.require), *others)
    chosen = route(CHANNEL, *operands[:5])
    return operands, chosen, stages.moments(chosen, operands, spec.groups, spec.eps)


def _joining_backward(x: Tensor, wanted: Tensor) -> Tensor:
    """If any rank wants its input's gradient, a placeholder here must be in the graph too."""
    if torch.is_grad_enabled() and not x.requires_grad and values_at_hand(wanted) and wanted.any():
        return collectives.tracked(x)
    return x


def _blank(x: Tensor, rows: int) -> Tensor:
    return torch.zeros(4, rows, dtype=torch.float64, device=x.device)


def _for(chosen: Route | None, statistics: Tensor) -> Tensor:
    return widened(statistics) if chosen is None else statistics


class _Norm(torch.autograd.Function):
    """Normalize by the statistics of all ranks, and differentiate through those too."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        mask: Tensor | None,
        lengths: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: Tensor,
        eps: float,
        chosen: Route | None,
        group: Group,
    ) -> Tensor:
        ctx.save_for_backward(x, mask, lengths, weight, statistics)
        ctx.settings = eps, chosen, group, None if bias is None else bias.shape
        operands = Operands(x, mask, lengths, weight, bias, statistics=_for(chosen, statistics))
        return function_output(stages.apply(chosen, operands))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, mask, lengths, weight, statistics = ctx.saved_tensors
        eps, chosen, group, bias_shape = ctx.settings
        for_input, _, _, for_weight, for_bias = ctx.needs_input_grad[:5]
        # Every rank takes part, since another may need its input's gradient if this one does not.
        if torch.is_grad_enabled():

            def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
                return reference.refine(
                    x,
                    channel_mask(x, mask, lengths),
                    widened(statistics),
                    weight,
                    bias,
                    eps,
                    lambda t: collectives.sum_shared(t, group),
                )

            bias = x.new_zeros(bias_shape, dtype=torch.float64) if for_bias else None
            dx, dw, db = differentiate(norm, (x, weight, bias), (True, for_weight, for_bias), grad)
            return dx if for_input else None, None, None, dw, db, *[None] * 4

        chosen = backward_route(chosen, grad)
        operands = Operands(
            x, mask, lengths, weight, grad=grad, statistics=_for(chosen, statistics)
        )
        projections, dw, db = stages.grad_sums(chosen, operands)
        projections = collectives.gather(projections, group).sum(0, dtype=operands.statistics.dtype)
        return (
            stages.grad_apply(chosen, Operands(*operands[:-2], projections, grad))
            if for_input
            else None,
            None,
            None,
            shaped(dw, weight.shape) if for_weight else None,
            shaped(db, bias_shape) if for_bias else None,
            *[None] * 4,
        )
