"""Norms and softmax of a DTensor. Ranks communicate only if a reduced dimension is sharded."""

import functools
import math
from typing import Any

from torch import Tensor

from isonorm import _reference as reference
from isonorm._core.collectives import Grid
from isonorm._core.errors import ArgumentError
from isonorm._core.offsets import Packed, samples_of
from isonorm._core.spec import CHANNEL, SOFTMAX, TRACK, Operands, Spec, replaced
from isonorm._core.statistics import widened
from isonorm._internals.tensors import is_dtensor
from isonorm._ops import channel, row
from isonorm._ops.call import execute
from isonorm._ops.extents import checked_inputs
from isonorm._ops.overrides import Entry, implements
from isonorm._ops.softmax import softmax
from isonorm._ops.steps import Steps, finish, needs_finishing, split, with_steps

from .._softmax import split_softmax
from .._synced import Output, Peers, Pieces, synced
from .operands import as_given, flat, local_groups, local_operands, local_steps, wrapped_results
from .sharding import Sharding, redistributed


@implements("DTensor", *channel.NORMS, row.layer_norm, row.rms_norm, row.normalize, softmax)
def _norm(entry: Entry, *args: Any) -> Output:
    """`entry.__wrapped__` checks the arguments of the whole call, and runs nothing."""
    (own, steps), given = split(args), args[0]
    call = entry.__wrapped__(*own)  # type: ignore[attr-defined]
    if not isinstance(call, tuple):  # the call is left to one of torch's own functions
        return NotImplemented
    spec, operands = call
    sharding = Sharding(operands.x)
    local = local_operands(sharding, spec, operands)
    own_steps = local_steps(sharding, steps, given, operands.mask)
    x = as_given(local.x, given)
    if spec.frozen:
        spec, local = _with_given_statistics(sharding, spec, operands, local)
        result = _on_shard(spec, local, own_steps, x)
        return wrapped_results(sharding, result, spec, local, steps)

    spec, grid, pieces, count = _statistics_of(sharding, spec, local)
    if spec.family == SOFTMAX and grid.groups:
        if isinstance(local.mask, Packed):
            raise ArgumentError(
                f"a softmax with offsets needs dim {spec.dims[0]} whole on each rank: got "
                f"{sharding.placements}. Redistribute the input along another dimension."
            )
        result = split_softmax(local.x, local.mask, spec.dims[0], spec.log, 0.0, grid)
    elif grid.groups or spec.stages & TRACK:
        track = functools.partial(_track, sharding, operands)
        checked = spec, local, {"eps": spec.eps}
        result = synced(x, lambda: checked, own_steps, Peers(grid, pieces), lambda: count, track)
    else:
        result = _on_shard(spec, local, own_steps, x)
    return wrapped_results(sharding, result, spec, local, steps)


def _statistics_of(
    sharding: Sharding, spec: Spec, local: Operands
) -> tuple[Spec, Grid, Pieces | None, int]:
    """This rank's spec, the ranks that share its statistics, its pieces, and how many it sends."""
    shape = local.x.shape
    if spec.family != CHANNEL:
        count = math.prod([size for d, size in enumerate(shape) if d not in spec.dims])
        return spec, sharding.grid(spec.dims), None, count
    positions = list(range(2, len(shape)))
    if spec.groups is None:
        return spec, sharding.grid([0, *positions]), None, shape[1]
    groups, pieces = local_groups(sharding, spec.groups)
    spanned = positions + [0] * isinstance(local.mask, Packed) + [1] * (pieces is not None)
    count = samples_of(local.x, local.mask) * (groups if pieces is None else spec.groups)
    return replaced(spec, groups=groups), sharding.grid(spanned), pieces, count


def _on_shard(spec: Spec, operands: Operands, steps: Steps | None, given: Tensor) -> Output:
    operands, steps = checked_inputs(spec, operands, steps, given)
    if steps is None:
        return execute(spec, operands)
    spec, operands = with_steps(spec, operands, steps)
    result = execute(spec, operands)
    return finish(result, operands, steps) if needs_finishing(steps) else result


def _with_given_statistics(
    sharding: Sharding, spec: Spec, operands: Operands, local: Operands
) -> tuple[Spec, Operands]:
    table = operands.statistics
    if table is None:
        mean = sharding.local_part("running_mean", flat(operands.running_mean), {1: 0})
        var = sharding.local_part("running_var", flat(operands.running_var), {1: 0})
        return spec, replaced(local, running_mean=mean, running_var=var)
    if spec.groups is None:
        return spec, replaced(local, statistics=sharding.local_part("moments", table, {1: 1}))
    groups, pieces = local_groups(sharding, spec.groups)
    table = local_table(sharding, "moments", table, isinstance(local.mask, Packed), pieces is None)
    table = table if pieces is None else pieces.own(table)
    return replaced(spec, groups=groups), replaced(local, statistics=table)


def local_table(
    sharding: Sharding, name: str, table: Tensor, is_packed: bool, by_group: bool
) -> Tensor:
    """This rank's part of a (rows, N, G) table. `by_group` says that no shard splits a group."""
    dims = {} if is_packed else {0: 1}
    if by_group and table.shape[2] == sharding.shape[1]:
        return sharding.local_part(name, table, dims | {1: 2})
    table = sharding.local_part(name, table, dims)
    if not by_group:
        return table
    size, (start, width) = sharding.shape[1] // table.shape[2], sharding.window(1)
    return table.narrow(2, start // size, width // size)


def _track(
    sharding: Sharding, operands: Any, spec: Spec, statistics: Tensor, unmasked: bool
) -> None:
    """Update the running statistics: shard by shard if they are sharded like the channels.

    Otherwise each rank gathers all the statistics, and updates whole buffers.
    """
    buffers, is_packed = operands[5:8], isinstance(operands.mask, Packed)
    dims = {1: 1} if spec.groups is None else {1: 2} if is_packed else {0: 1, 1: 2}
    table = sharding.wrap(widened(statistics), dims)
    by_shard = all(is_dtensor(t) and t.placements == buffers[0].placements for t in buffers[:2])
    by_shard = by_shard and list(buffers[0].placements) == sharding.placements_for({1: 0})
    placements = sharding.placements_for({1: table.dim() - 1} if by_shard else {})
    plain_table = redistributed(table, placements).to_local()
    mean, var, batches = [_plain_buffer(t, by_shard) for t in buffers]
    reference.channel.track(plain_table, mean, var, batches, spec.momentum, unmasked)
    for buffer, values in zip(buffers[:2], (mean, var), strict=True):
        if is_dtensor(buffer) and not by_shard:
            buffer.copy_(redistributed(sharding.wrap(values, {}), buffer.placements))


def _plain_buffer(buffer: Any, by_shard: bool) -> Tensor:
    if not is_dtensor(buffer):
        return buffer
    return buffer.to_local() if by_shard or buffer.dim() == 0 else buffer.full_tensor()
