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
from isonorm._core.devices import values_at_hand, wide_dtype
from isonorm._core.errors import ArgumentError
from isonorm._core.masks import valid_mask
from isonorm._core.spec import CHANNEL, OUTPUT_STEPS, TRACK, Operands, Spec, replaced
from isonorm._core.statistics import COUNT, merged_moments, widened
from isonorm._internals.autograd import function_output
from isonorm._internals.tensors import arrived
from isonorm._ops import channel, stages
from isonorm._ops.autograd import needs_grad
from isonorm._ops.backward import backward_route, differentiate, shaped
from isonorm._ops.extents import checked_extent
from isonorm._ops.routing import Route, route_for
from isonorm._ops.steps import Steps, finish, with_steps

from ._exchange import FAULTS, Exchange, summed_in_order

_TENSORS = "x", "mask", "lengths", "weight", "bias", "offsets", *OUTPUT_STEPS, "statistics"
_ROW_NORMS = "a layer norm", "an RMS norm", "normalize", "normalize with eps added"  # by rule

# Checks a call but for its padding and steps, and adds the numbers that the ranks must agree on.
Check: TypeAlias = Callable[[], tuple[Spec, Operands, dict[str, float]]]
# Updates running statistics from a spec, the table of all ranks, and whether none had padding.
Track: TypeAlias = Callable[[Spec, Tensor, bool], None]


class Pieces(NamedTuple):
    """Groups of channels that the ranks cut, as equal pieces, of which this rank holds a run."""

    first: int
    held: int
    per_group: int
    groups: int

    def placed(self, values: Tensor) -> Tensor:
        """(*, held) as (*, groups, per_group), with zeros for the pieces of other ranks."""
        after = self.groups * self.per_group - self.first - self.held
        return F.pad(values, (self.first, after)).unflatten(-1, (self.groups, self.per_group))

    def own(self, values: Tensor, dim: int = -1) -> Tensor:
        """From a value for each group to one for each of this rank's pieces."""
        return values.repeat_interleave(self.per_group, dim).narrow(dim, self.first, self.held)


class Peers(NamedTuple):
    """The ranks that hold the rest of this rank's statistics."""

    group: Ranks
    pieces: Pieces | None = None

    def total(self, sums: Tensor, over_ranks: Callable[[Tensor, Ranks], Tensor]) -> Tensor:
        """From this rank's sums to those of the whole statistics."""
        if self.pieces is None:
            return over_ranks(sums, self.group)
        return self.pieces.own(over_ranks(self.pieces.placed(sums).sum(-1), self.group))


def synced(
    x: Tensor,
    check: Check,
    steps: Steps | None,
    peers: Peers,
    count: Callable[[], int],
    track: Track | None = None,
) -> Any:
    """Any norm, in one collective each way. A rank with a fault sends `count()` blanks."""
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
            local = merged_moments(pieces.placed(local).movedim(-1, 0), spec.eps)
        exchange.call, exchange.shape = _described(spec, local)
        exchange.settings = settings
    except FAULTS as error:
        exchange.error, local = error, torch.zeros(4, count(), dtype=torch.float64, device=x.device)

    tables, masked, wanted = exchange.gather(local, [is_padded], [wants_grad])
    statistics = stages.merge(tables, spec, x)
    statistics = statistics if pieces is None else pieces.own(statistics)
    unmasked = values_at_hand(masked) and not masked.any()
    is_batch_norm = spec.family == CHANNEL and spec.groups is None
    if is_batch_norm and unmasked and statistics[COUNT, :1].tolist() == [1]:
        raise channel.too_few("value per channel", "1 over all ranks")

    joined = replaced(operands, x=_joining_backward(operands.x, wanted), statistics=statistics)
    y = _Norm.apply((spec, chosen, peers), *(getattr(joined, name) for name in _TENSORS))
    if steps is not None:
        stream = None if steps.residual is None else joined.x.to(steps.residual.dtype)
        y = finish((y.to(dtype), stream), joined, steps)
    if spec.stages & TRACK and track is not None:
        track(spec, statistics, unmasked)
    elif spec.stages & TRACK:
        stages.track(spec, operands, statistics, unmasked)
    return y


def _described(spec: Spec, table: Tensor) -> tuple[str, tuple[int, ...]]:
    """The name and the shape for ranks to compare. A batch norm's size says all about its shape."""
    if spec.family != CHANNEL:
        return _ROW_NORMS[spec.rule], table.shape
    return ("a batch norm", ()) if spec.groups is None else ("a group norm", table.shape)


def _prepared(
    exchange: Exchange, spec: Spec, operands: Operands, steps: Steps | None
) -> tuple[Spec, Operands, Steps | None, Route | None]:
    """The call with its padding checked and its residual added, and its route."""
    operands, steps = checked_extent(spec, operands, steps, exchange.x, exchange.require)
    if steps is not None:
        spec, operands = with_steps(spec, operands, steps)
        if steps.residual is not None:
            mask = valid_mask(spec, operands)
            stream = reference.steps.stream_of(operands.x, steps.residual, mask)
            stream = stream.to(torch.promote_types(stream.dtype, operands.x.dtype))
            operands = replaced(operands, x=stream, residual=None)
    untracked = replaced(operands, running_mean=None, running_var=None, batches=None)
    return spec, operands, steps, route_for(spec, untracked)


def _joining_backward(x: Tensor, wanted: Tensor) -> Tensor:
    """If any rank wants its input's gradient, a placeholder here must be in the graph too."""
    if torch.is_grad_enabled() and not x.requires_grad and values_at_hand(wanted) and wanted.any():
        return collectives.tracked(x)
    return x


def _for(chosen: Route | None, operands: Operands) -> Operands:
    return operands if chosen else replaced(operands, statistics=widened(operands.statistics))


class _Norm(torch.autograd.Function):
    """Its input is the stream, and its statistics are those of all ranks."""

    @staticmethod
    def forward(ctx: Any, settings: tuple[Spec, Route | None, Peers], *tensors: Any) -> Tensor:
        spec, chosen, _ = ctx.settings = settings
        given = dict(zip(_TENSORS, tensors, strict=True))
        ctx.bias_shape = None if given["bias"] is None else given["bias"].shape
        operands = _for(chosen, Operands(**given))
        if not reference.has_output_steps(spec, operands):
            given["bias"] = None
        ctx.save_for_backward(*given.values())
        return function_output(stages.apply(chosen, operands, spec))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Every rank takes part, since another may need a gradient that this one does not."""
        (spec, chosen, peers), grad = ctx.settings, arrived(grad)
        operands = Operands(**dict(zip(_TENSORS, ctx.saved_tensors, strict=True)), grad=grad)
        needs = dict(zip(_TENSORS, ctx.needs_input_grad[1:], strict=True))
        if torch.is_grad_enabled():
            if needs["bias"] and operands.bias is None:  # no gradient depends on it
                bias = operands.x.new_zeros(ctx.bias_shape, dtype=torch.float64)
                operands = replaced(operands, bias=bias)
            found = _differentiate_reference(spec, operands, needs | {"x": True}, peers)
        else:
            chosen = backward_route(chosen, grad)
            operands = _for(chosen, operands)
            step_grads = " ".join(name for name in OUTPUT_STEPS if needs[name])
            sums = stages.grad_sums(chosen, operands, spec, step_grads)
            found = {
                name: getattr(sums, f"{name}_grad") for name in ("weight", "bias", *OUTPUT_STEPS)
            }

            def added(table: Tensor, group: Ranks) -> Tensor:
                return summed_in_order(table, group, *_described(spec, table))

            projections = peers.total(sums.table, added).to(operands.statistics.dtype)
            if needs["x"]:
                found["x"] = stages.grad_apply(
                    chosen, replaced(operands, projections=projections), spec
                )
            if needs["weight"]:
                found["weight"] = shaped(found["weight"], operands.weight.shape)  # type: ignore[union-attr]
            if needs["bias"]:
                found["bias"] = shaped(found["bias"], ctx.bias_shape)
        return None, *(found[name] if needs[name] else None for name in _TENSORS)


def _differentiate_reference(
    spec: Spec, operands: Operands, needs: dict[str, bool], peers: Peers
) -> dict[str, Any]:
    mask, statistics = valid_mask(spec, operands), widened(operands.statistics)

    def call(*tensors: Tensor) -> Any:
        t = Operands(**dict(zip(needs, tensors, strict=True)))

        def norm(x: Tensor) -> tuple[Tensor, None]:
            shared = functools.partial(peers.total, over_ranks=collectives.sum_shared)
            staged = reference.staged(spec, x, mask, t.offsets)
            return staged.refine(statistics, t.weight, t.bias, spec.eps, shared), None

        return reference.around(norm, spec, t, mask).out

    inputs = [getattr(operands, name) for name in needs]
    return dict(
        zip(needs, differentiate(call, inputs, list(needs.values()), operands.grad), strict=True)
    )
