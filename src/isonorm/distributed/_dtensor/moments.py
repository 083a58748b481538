"""The moments of a DTensor, and its causal norm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._core.masks import Lengths
from isonorm._core.offsets import Packed
from isonorm._core.spec import CHANNEL, Operands, Spec, replaced
from isonorm._core.statistics import wide
from isonorm._ops import causal
from isonorm._ops.channel import check_channels
from isonorm._ops.extents import checked_inputs
from isonorm._ops.measure import measure
from isonorm._ops.moments import Moments, checked_groups, moments, pooled
from isonorm._ops.overrides import Entry, implements
from isonorm._ops.steps import split
from isonorm._reference.causal import so_far

from .._joining import merged_over
from .._synced import Output, Pieces
from .norms import local_table
from .operands import (
    all_offsets,
    as_given,
    local_groups,
    local_operands,
    local_steps,
    wrapped_results,
)
from .sharding import Sharding, full_tensor


@implements("DTensor", moments)
def _moments(
    _: Entry,
    x: Tensor,
    mask: Tensor | None,
    lengths: Lengths | None,
    groups: int | None,
    per_sample: bool,
) -> Moments:
    check_channels(x)
    operands, groups = Operands(x, mask, lengths), checked_groups(x, groups)
    sharding, spec = Sharding(operands.x), Spec(CHANNEL, groups=groups)
    local, (count, pieces) = (
        _local_with_padding_gathered(sharding, spec, operands),
        local_groups(sharding, groups),
    )
    if pieces is None and groups != sharding.shape[1]:  # Shard(1) would split the groups elsewhere
        size = sharding.shape[1] // groups
        pieces = Pieces(sharding.window(1)[0] // size, count, 1, groups)
    spec = replaced(spec, groups=count)
    found = Moments(*measure(spec, checked_inputs(spec, local, None, local.x)[0]))
    found = _by_group(found, pieces, 1)
    if not per_sample:  # with an empty sample first, since this rank may have no other
        found = pooled(Moments(*(F.pad(t, (0, 0, 1, 0)) for t in found)), 0)
    dims = {} if pieces is not None else {1: int(per_sample)}
    dims |= {0: 0} if per_sample and not isinstance(local.mask, Packed) else {}
    grid = sharding.grid([d for d in range(local.x.dim()) if d not in dims])
    return Moments(*(sharding.wrap(t, dims) for t in merged_over(found, grid, shared=False)))


def _local_with_padding_gathered(sharding: Sharding, spec: Spec, operands: Operands) -> Operands:
    """This rank's operands, after gathering any padding that could hold a bad value.

    The collective that merges moments carries no faults, so each rank must find them by itself.
    """
    mask = operands.mask
    mask = mask if getattr(mask, "dtype", None) == torch.bool else full_tensor(mask)
    whole = replaced(operands, mask=mask, lengths=full_tensor(operands.lengths))
    return local_operands(sharding, spec, whole)


def _by_group(found: Moments, pieces: Pieces | None, dim: int) -> Moments:
    """From the moments of this rank's pieces to those of every group."""
    if pieces is None:
        return found
    whole = pooled(Moments(*(pieces.by_group(t.movedim(dim, -1)) for t in found)), -1)
    return Moments(*(t.movedim(-1, dim) for t in whole))


@implements("DTensor", causal.group_norm)
def _causal_norm(_: Entry, *args: Any) -> Output:
    """The ranks merge the moments of every frame, and each then accumulates them along time."""
    (*tensors, groups, eps, past), given_steps = split(args)
    spec, operands = causal.checked_call(Operands(*tensors), groups, eps, past)
    given, steps = args[0], given_steps or causal.NO_STEPS
    sharding, packed = Sharding(operands.x), operands.mask
    is_packed = isinstance(packed, Packed)
    local = _local_with_padding_gathered(sharding, spec, operands)
    own_steps = local_steps(sharding, steps, given, operands.mask)
    count, pieces = local_groups(sharding, groups)
    time = 0 if is_packed else 2
    grid = sharding.grid([time, *range(3, given.dim()), *[1] * (pieces is not None)])
    start, frames = sharding.window(time)
    offsets = all_offsets(spec, operands, packed) if isinstance(packed, Packed) else None
    if past is not None:
        table = torch.stack([wide(t) for t in past])
        is_shared = table.dim() == 2
        table = table.unsqueeze(1) if is_shared else table
        table = local_table(sharding, "past", table, is_packed or is_shared, pieces is None)
        seen, mean, var = table.squeeze(1) if is_shared else table
        past = Moments(seen.long(), mean, var)

    def merge(own: Moments) -> tuple[Tensor, Tensor]:
        along = 0 if is_packed else 3  # the dimension of time in the moments
        pads = [0, 0] * (own.count.dim() - along - 1) + [start, given.shape[time] - start - frames]
        own = Moments(*(F.pad(t, pads) for t in _by_group(own, pieces, 1)))
        found = so_far(merged_over(own, grid, shared=True), past, offsets)
        mean, var = (t.narrow(along, start, frames) for t in found)
        return (mean, var) if pieces is None else (pieces.own(mean, 1), pieces.own(var, 1))

    spec = replaced(spec, groups=count)
    checked, own_steps = checked_inputs(spec, local, own_steps, as_given(local.x, given))
    assert own_steps is not None
    result = causal.normalized(spec, checked, own_steps, merge=merge)
    return wrapped_results(sharding, result, spec, local, steps)
