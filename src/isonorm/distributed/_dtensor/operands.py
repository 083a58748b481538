"""A checked call on a DTensor, as the call that this rank makes on its shard."""

import math
from typing import Any

import torch
from torch import Tensor

from isonorm._core.masks import Lengths, checked_mask, checked_padding, valid_mask
from isonorm._core.offsets import Packed
from isonorm._core.spec import CHANNEL, Operands, Spec, packed_dim, parameter_dims, replaced
from isonorm._internals.tensors import is_dtensor
from isonorm._ops.extents import checked_inputs, implied_dims
from isonorm._ops.steps import Options, Steps, checked_steps, finish

from .._synced import Output, Pieces
from .sharding import Sharding, full_tensor


def local_operands(sharding: Sharding, spec: Spec, operands: Operands) -> Operands:
    """This rank's input, padding and parameters. The padding's values are checked later."""
    dims = {d: i for i, d in enumerate(parameter_dims(spec))}
    weight, bias = (
        sharding.local_part(name, flat(t) if spec.family == CHANNEL else t, dims)
        for name, t in (("weight", operands.weight), ("bias", operands.bias))
    )
    return Operands(sharding.shard(), *_local_padding(sharding, spec, operands), weight, bias)


def flat(per_channel: Tensor | None) -> Tensor | None:
    return per_channel if per_channel is None or per_channel.dim() == 1 else per_channel.flatten()


def _local_padding(sharding: Sharding, spec: Spec, operands: Operands) -> tuple[Any, Tensor | None]:
    """This rank's mask, which is a `Packed` if the call has offsets, and its lengths."""
    x, mask, lengths = operands[:3]
    if isinstance(mask, Packed):
        offsets = all_offsets(spec, operands, mask)
        start, size = sharding.window(packed_dim(spec))
        return Packed((offsets - start).clamp(0, size), None), None
    if lengths is not None:
        return None, _local_lengths(sharding, mask, lengths)
    if mask is None:
        return None, None
    implied = implied_dims(spec)
    shape = checked_mask(x, _stand_in(mask, torch.bool), implied).shape
    present = [d for d in range(x.dim()) if mask.dim() == x.dim() or d not in implied]
    dims = {d: present.index(d) for d in sharding.broadcast(shape) if d in present}
    return sharding.local_part("mask", mask, dims), None


def all_offsets(spec: Spec, operands: Operands, packed: Packed) -> Tensor:
    """All the offsets of a packed batch, checked, as a plain tensor."""
    operands = replaced(operands, mask=Packed(full_tensor(packed.offsets), packed.mask))
    by_sample = replaced(spec, groups=1)  # a batch norm would make a mask of them
    return checked_inputs(by_sample, operands, None, operands.x)[0].offsets


def _stand_in(padding: Tensor, dtype: torch.dtype) -> Tensor:
    """Zeros in the place of a DTensor, so that checking its shape takes no collective."""
    if not is_dtensor(padding):
        return padding
    return torch.zeros((), dtype=dtype, device=padding.device).expand(padding.shape)


def _local_lengths(sharding: Sharding, mask: Tensor | None, lengths: Lengths) -> Tensor:
    x, sizes = sharding.x, sharding.shape[2:]
    readable = _stand_in(lengths, lengths.dtype) if isinstance(lengths, Tensor) else lengths
    _, checked = checked_padding(x, mask, readable)
    assert checked is not None
    rows = lengths if is_dtensor(lengths) else checked.view(x.shape[0], len(sizes))
    rows = sharding.local_part("lengths", rows, {0: 0})
    columns = []
    for d, column in enumerate(rows.reshape(len(rows), len(sizes)).long().unbind(1), 2):
        start, size = sharding.window(d)
        is_bad = (column < 0) | (column > x.shape[d])  # left as it is, for the later check to find
        columns.append(torch.where(is_bad, column, (column - start).clamp(0, size)))
    return torch.stack(columns, 1)


def local_steps(
    sharding: Sharding, steps: Steps | None, given: Tensor, mask: object
) -> Steps | None:
    """This rank's steps. An unfused activation may hold DTensors, so `wrapped_results` runs it."""
    if steps is None:
        return None
    (residual, scale, shift, gate, options), is_packed = steps, isinstance(mask, Packed)
    # A packed batch's scale and shift have a row for each sample, and every rank needs them all.
    rows = (_first_row(scale), _first_row(shift)) if is_packed else (scale, shift)
    residual = checked_steps(Steps(residual, rows[0], rows[1], gate, options), given).residual
    if options.unfused is not None:
        gate, options = None, Options(options.return_residual)

    def part(name: str, operand: Tensor | None, by_sample: bool = False) -> Tensor | None:
        dims = {} if operand is None else sharding.broadcast(operand.shape)
        return sharding.local_part(name, operand, {d: d for d in dims if d > 0 or not by_sample})

    scale, shift = part("scale", scale, is_packed), part("shift", shift, is_packed)
    return Steps(part("residual", residual), scale, shift, part("gate", gate), options)


def as_given(shard: Tensor, given: Tensor) -> Tensor:
    """What the steps are checked against: the shard, in the dtype that it had before autocast."""
    if shard.dtype == given.dtype:
        return shard
    return shard.new_zeros((), dtype=given.dtype).expand(shard.shape)


def _first_row(operand: Tensor | None) -> Tensor | None:
    if not isinstance(operand, Tensor) or operand.dim() == 0:
        return operand
    return _stand_in(operand, operand.dtype)[:1]


def wrapped_results(
    sharding: Sharding, result: Output, spec: Spec, local: Operands, steps: Steps | None
) -> Output:
    """The DTensors that the caller gets. `steps` are as the caller gave them."""
    wrap = sharding.wrap_like_input
    result = (wrap(result[0]), wrap(result[1])) if isinstance(result, tuple) else wrap(result)
    if steps is None or steps.options.unfused is None:
        return result
    mask = valid_mask(spec, checked_inputs(spec, local, None, local.x)[0])
    mask = None if mask is None else wrap(mask.expand(local.x.shape).contiguous())
    gate = sharding.local_part("gate", steps.gate, sharding.broadcast(sharding.shape))
    gate = None if gate is None else wrap(gate)
    return finish(result, Operands(sharding.x, mask), Steps(None, None, None, gate, steps.options))


def local_groups(sharding: Sharding, groups: int) -> tuple[int, Pieces | None]:
    """The number of groups in this rank's channels, or of `Pieces` if shards split any group."""
    size, (start, width) = max(sharding.shape[1] // groups, 1), sharding.window(1)
    if all(first % size == 0 for first in sharding.starts(1)):
        return width // size, None
    piece = math.gcd(size, start, width)
    return width // piece, Pieces(start // piece, width // piece, size // piece, groups)
