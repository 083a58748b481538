"""Normalize by the statistics of all ranks, and differentiate through those too."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm import _reference as reference
from isonorm._core import collectives
from isonorm._core.collectives import Ranks
from isonorm._core.devices import is_eager_cpu, wide_dtype
from isonorm._core.errors import ArgumentError
from isonorm._core.masks import valid_mask
from isonorm._core.spec import CHANNEL, OUTPUT_STEPS, TRACK, Operands, Spec, replaced
from isonorm._core.statistics import COUNT, merged_moments, widened
from isonorm._internals.autograd import function_output
from isonorm._internals.tensors import waited_for
from isonorm._ops import channel, stages
from isonorm._ops.autograd import needs_grad
from isonorm._ops.backward import backward_route, differentiate, shaped
from isonorm._ops.extents import checked_inputs
from isonorm._ops.routing import Route, route_for
from isonorm._ops.steps import Steps, finish, with_steps

from ._exchange import FAULTS, Exchange, summed_in_order

_TENSORS = "x", "mask", "lengths", "weight", "bias", "offsets", *OUTPUT_STEPS, "statistics"
_ROW_NORMS = "a layer norm", "an RMS norm", "normalize", "normalize with eps added"  # by rule

# A call that is checked except for its padding and steps, and the settings that ranks must share.
Checked: TypeAlias = tuple[Spec, Operands, dict[str, float]]
Output: TypeAlias = Tensor | tuple[Tensor, Tensor]  # the pair is for `return_residual`
# Updates running statistics from a spec, the table of all ranks, and whether none had padding.
Track: TypeAlias = Callable[[Spec, Tensor, bool], None]


class Pieces(NamedTuple):
    """How a group norm runs if the boundary of a shard falls inside a group of channels.

    Each of the `groups` is divided into `per_group` equal pieces, which kernels treat as groups.
    This rank has `held` consecutive pieces, starting at `first`.
    """

    first: int
    held: int
    per_group: int
    groups: int

    def by_group(self, values: Tensor) -> Tensor:
        """(*, held) as (*, groups, per_group), with zeros for the pieces of other ranks."""
        after = self.groups * self.per_group - self.first - self.held
        return F.pad(values, (self.first, after)).unflatten(-1, (self.groups, self.per_group))

    def own(self, values: Tensor, dim: int = -1) -> Tensor:
        """From a value for each group to one for each of this rank's pieces."""
        return values.repeat_interleave(self.per_group, dim).narrow(dim, self.first, self.held)


class Peers(NamedTuple):
    """The ranks that hold the other values behind this rank's statistics."""

    group: Ranks
    pieces: Pieces | None = None

    def total(self, sums: Tensor, over_ranks: Callable[[Tensor, Ranks], Tensor]) -> Tensor:
        """Add the other ranks' sums to this rank's, and also those of a group's other pieces."""
        if self.pieces is None:
            return over_ranks(sums, self.group)
        return self.pieces.own(over_ranks(self.pieces.by_group(sums).sum(-1), self.group))


def synced(
    x: Tensor,
    check: Callable[[], Checked],
    steps: Steps | None,
    peers: Peers,
    count: Callable[[], int],
    track: Track | None = None,
) -> Output:
    """Run any norm across ranks, with one collective in forward and one in backward.

    If `check` raises, this rank sends zeros for `count()` statistics, as many as the others expect.
    """
    exchange, pieces, is_padded = Exchange(x, peers.group, "a norm"), peers.pieces, False
    if wide_dtype(x.device) != torch.float64:
        raise ArgumentError(
            f"ranks merge their statistics in float64: got an input on {x.device}, which has none. "
            "Use a norm that is not synced."
        )
    wants_grad = needs_grad(x, steps.residual if steps and torch.is_tensor(steps.residual) else x)
    try:
        spec, operands, settings = check()
        dtype, is_padded = operands.x.dtype, not (operands.mask is operands.lengths is None)
        spec, operands, steps, chosen = _prepared(exchange, spec, operands, steps)
        local = stages.moments(chosen, operands, spec)
        if pieces is not None:
            local = merged_moments(pieces.by_group(local).movedim(-1, 0), spec.eps)
        exchange.call, exchange.shape = _described(spec, local)
        exchange.settings = settings
    except FAULTS as error:
        exchange.error, local = error, torch.zeros(4, count(), dtype=torch.float64, device=x.device)

    tables, masked, wanted = exchange.gather(local, [is_padded], [wants_grad])
    statistics = stages.merge(tables, spec, x)
    statistics = statistics if pieces is None else pieces.own(statistics)
    unmasked = is_eager_cpu(masked) and not masked.any()
    is_batch_norm = spec.family == CHANNEL and spec.groups is None
    if is_batch_norm and unmasked and statistics[COUNT, :1].tolist() == [1]:
        raise channel.too_few("value per channel", "1 over all ranks")

    x = operands.x
    if torch.is_grad_enabled() and not x.requires_grad and is_eager_cpu(wanted) and wanted.any():
        x = collectives.tracked(x)  # another rank needs this one to take part in backward
    merged = replaced(operands, x=x, statistics=statistics)
    y = _Norm.apply((spec, chosen, peers), *(getattr(merged, name) for name in _TENSORS))
    if steps is not None:
        stream = None if steps.residual is None else x.to(steps.residual.dtype)
        y = finish((y.to(dtype), stream), merged, steps)
    if spec.stages & TRACK and track is not None:
        track(spec, statistics, unmasked)
    elif spec.stages & TRACK:
        stages.track(spec, operands, statistics, unmasked)
    return y


def _described(spec: Spec, table: Tensor) -> tuple[str, tuple[int, ...]]:
    """The name and the shape that ranks compare. A batch norm's shape follows from its bytes."""
    if spec.family != CHANNEL:
        return _ROW_NORMS[spec.rule], table.shape
    return ("a batch norm", ()) if spec.groups is None else ("a group norm", table.shape)


def _prepared(
    exchange: Exchange, spec: Spec, operands: Operands, steps: Steps | None
) -> tuple[Spec, Operands, Steps | None, Route | None]:
    """The call with its padding checked and its residual added, and its route."""
    operands, steps = checked_inputs(spec, operands, steps, exchange.x, exchange.require)
    if steps is not None:
        spec, operands = with_steps(spec, operands, steps)
        if steps.residual is not None:
            mask = valid_mask(spec, operands)
            stream = reference.steps.stream_of(operands.x, steps.residual, mask)
            stream = stream.to(torch.promote_types(stream.dtype, operands.x.dtype))
            operands = replaced(operands, x=stream, residual=None)
    untracked = replaced(operands, running_mean=None, running_var=None, batches=None)
    return spec, operands, steps, route_for(spec, untracked)


def _for_route(chosen: Route | None, operands: Operands) -> Operands:
    """The reference takes only float64 statistics."""
    return operands if chosen else replaced(operands, statistics=widened(operands.statistics))


class _Norm(torch.autograd.Function):
    """Normalize by the merged statistics. The residual has already been added to `x`."""

    @staticmethod
    def forward(ctx: Any, settings: tuple[Spec, Route | None, Peers], *tensors: Any) -> Tensor:
        spec, chosen, _ = ctx.settings = settings
        given = dict(zip(_TENSORS, tensors, strict=True))
        ctx.bias_shape = None if given["bias"] is None else given["bias"].shape
        operands = _for_route(chosen, Operands(**given))
        if not reference.has_output_steps(spec, operands):
            given["bias"] = None
        ctx.save_for_backward(*given.values())
        return function_output(stages.apply(chosen, operands, spec))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Every rank takes part, since another may need a gradient that this one does not."""
        (spec, chosen, peers), grad = ctx.settings, waited_for(grad)
        operands = Operands(**dict(zip(_TENSORS, ctx.saved_tensors, strict=True)), grad=grad)
        needs = dict(zip(_TENSORS, ctx.needs_input_grad[1:], strict=True))
        if torch.is_grad_enabled():
            if needs["bias"] and operands.bias is None:  # forward did not need to save it
                bias = operands.x.new_zeros(ctx.bias_shape, dtype=torch.float64)
                operands = replaced(operands, bias=bias)
            found = _differentiate_reference(spec, operands, needs | {"x": True}, peers)
        else:
            chosen = backward_route(chosen, grad)
            operands = _for_route(chosen, operands)
            step_grads = " ".join(name for name in OUTPUT_STEPS if needs[name])
            sums = stages.grad_sums(chosen, operands, spec, step_grads)
            found = {name: getattr(sums, f"{name}_grad") for name in OUTPUT_STEPS}

            def added(table: Tensor, group: Ranks) -> Tensor:
                return summed_in_order(table, group, *_described(spec, table))

            projections = peers.total(sums.table, added).to(operands.statistics.dtype)
            if needs["x"]:
                found["x"] = stages.grad_apply(
                    chosen, replaced(operands, projections=projections), spec
                )
            if needs["weight"] and operands.weight is not None and sums.weight_grad is not None:
                found["weight"] = shaped(sums.weight_grad, operands.weight.shape)
            if needs["bias"] and sums.bias_grad is not None:
                found["bias"] = shaped(sums.bias_grad, ctx.bias_shape)
        return None, *(found[name] if needs[name] else None for name in _TENSORS)


def _differentiate_reference(
    spec: Spec, operands: Operands, needs: dict[str, bool], peers: Peers
) -> dict[str, Tensor | None]:
    """The gradients for `create_graph=True`, from differentiable operations and collectives."""
    mask, statistics = valid_mask(spec, operands), widened(operands.statistics)

    def call(*tensors: Tensor) -> Tensor:
        t = Operands(**dict(zip(needs, tensors, strict=True)))

        def norm(x: Tensor) -> tuple[Tensor, None]:
            shared = functools.partial(peers.total, over_ranks=collectives.sum_shared)
            staged = reference.StagedNorm(spec, x, mask, t.offsets)
            return staged.refine(statistics, t.weight, t.bias, spec.eps, shared), None

        out = reference.around(norm, spec, t, mask).out
        assert out is not None
        return out

    inputs = [getattr(operands, name) for name in needs]
    grads = differentiate(call, inputs, list(needs.values()), operands.grad)
    return dict(zip(needs, grads, strict=True))
