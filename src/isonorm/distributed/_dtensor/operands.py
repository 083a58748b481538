"""A checked call on a DTensor, as the call that this rank makes on its shard."""

import math
from typing import Any

import torch
from torch import Tensor

from isonorm._core.masks import checked_mask, checked_padding, valid_mask
from isonorm._core.offsets import Packed
from isonorm._core.spec import CHANNEL, Operands, Spec, packed_dim, parameter_dims, replaced
from isonorm._internals.tensors import is_dtensor
from isonorm._ops.extents import checked_extent, implied_dims
from isonorm._ops.steps import Options, Steps, checked_steps, finish

from .._synced import Pieces
from .sharding import Sharding, whole_of


def cut_operands(sharding: Sharding, spec: Spec, operands: Operands) -> Operands:
    """The input, its padding and its parameters. The values of the padding are checked later."""
    dims = {d: i for i, d in enumerate(parameter_dims(spec))}
    weight, bias = (
        sharding.cut(name, flat(t) if spec.family == CHANNEL else t, dims)
        for name, t in (("weight", operands.weight), ("bias", operands.bias))
    )
    return Operands(sharding.shard(), *_cut_padding(sharding, spec, operands), weight, bias)


def flat(per_channel: Any) -> Any:
    return per_channel if per_channel is None or per_channel.dim() == 1 else per_channel.flatten()


def _cut_padding(sharding: Sharding, spec: Spec, operands: Operands) -> tuple[Any, Any]:
    x, mask, lengths = operands[:3]
    if isinstance(mask, Packed):
        offsets = whole_offsets(spec, operands)
        start, size = sharding.window(packed_dim(spec))
        return Packed((offsets - start).clamp(0, size), None), None
    if lengths is not None:
        return None, _cut_lengths(sharding, mask, lengths)
    if mask is None:
        return None, None
    implied = implied_dims(spec)
    shape = checked_mask(x, _stand_in(mask, torch.bool), implied).shape
    present = [d for d in range(x.dim()) if mask.dim() == x.dim() or d not in implied]
    dims = {d: present.index(d) for d in sharding.broadcast(shape) if d in present}
    return sharding.cut("mask", mask, dims), None


def whole_offsets(spec: Spec, operands: Any) -> Tensor:
    """Those of a packed batch, checked. Every rank needs them all."""
    (offsets, mask), x = operands.mask, operands.x
    packed: Any = Packed(whole_of(offsets), mask)
    by_sample = replaced(spec, groups=1)  # a batch norm would make a mask of them
    return checked_extent(by_sample, Operands(x, packed, operands.lengths), None, x)[0].offsets


def _stand_in(padding: Any, dtype: torch.dtype) -> Any:
    """To check the shape of a DTensor without reading other ranks' values."""
    if not is_dtensor(padding):
        return padding
    return torch.zeros((), dtype=dtype, device=padding.device).expand(padding.shape)


def _cut_lengths(sharding: Sharding, mask: Any, lengths: Any) -> Tensor:
    x, sizes = sharding.x, sharding.shape[2:]
    checked: Any = checked_padding(x, mask, _stand_in(lengths, getattr(lengths, "dtype", None)))[1]  # type: ignore[arg-type]
    rows = lengths if is_dtensor(lengths) else checked.view(x.shape[0], len(sizes))
    rows = sharding.cut("lengths", rows, {0: 0})
    columns = []
    for d, column in enumerate(rows.reshape(len(rows), len(sizes)).long().unbind(1), 2):
        start, size = sharding.window(d)
        is_bad = (column < 0) | (column > x.shape[d])  # and stays so, for the check of the shard
        columns.append(torch.where(is_bad, column, (column - start).clamp(0, size)))
    return torch.stack(columns, 1)


def cut_steps(sharding: Sharding, steps: Steps | None, given: Tensor, mask: Any) -> Steps | None:
    """An unfused activation may have parameters, so it waits for `wrapped_results`."""
    if steps is None:
        return None
    (residual, scale, shift, gate, options), is_packed = steps, isinstance(mask, Packed)
    # A packed batch's scale and shift have a row for each sample, and every rank needs them all.
    rows = (_first_row(scale), _first_row(shift)) if is_packed else (scale, shift)
    residual = checked_steps(Steps(residual, *rows, gate, options), given).residual
    if options.unfused is not None:
        gate, options = None, Options(options.return_residual)

    def cut(name: str, operand: Any, by_sample: bool = False) -> Any:
        dims = {} if operand is None else sharding.broadcast(operand.shape)
        return sharding.cut(name, operand, {d: d for d in dims if d > 0 or not by_sample})

    scale, shift = cut("scale", scale, is_packed), cut("shift", shift, is_packed)
    return Steps(cut("residual", residual), scale, shift, cut("gate", gate), options)


def as_given(shard: Tensor, given: Tensor) -> Tensor:
    """What the steps are checked against: the shard, in the dtype that it had before autocast."""
    if shard.dtype == given.dtype:
        return shard
    return shard.new_zeros((), dtype=given.dtype).expand(shard.shape)


def _first_row(operand: Any) -> Any:
    is_table = isinstance(operand, Tensor) and operand.dim() > 0
    return _stand_in(operand, operand.dtype)[:1] if is_table else operand


def wrapped_results(
    sharding: Sharding, result: Any, spec: Spec, local: Operands, steps: Steps | None
) -> Any:
    """The DTensors that the caller gets. `steps` are as the caller gave them."""
    is_pair = isinstance(result, tuple)
    result = tuple(map(sharding.like_input, result)) if is_pair else sharding.like_input(result)
    if steps is None or steps.options.unfused is None:
        return result
    mask = valid_mask(spec, checked_extent(spec, local, None, local.x)[0])
    mask = None if mask is None else sharding.like_input(mask.expand(local.x.shape).contiguous())
    gate = sharding.cut("gate", steps.gate, sharding.broadcast(sharding.shape))
    gate = None if gate is None else sharding.like_input(gate)
    return finish(result, Operands(sharding.x, mask), Steps(None, None, None, gate, steps.options))


def cut_groups(sharding: Sharding, groups: int) -> tuple[int, Pieces | None]:
    """The number of groups in this rank's channels, or of pieces if the shards cut any group."""
    size, (start, width) = max(sharding.shape[1] // groups, 1), sharding.window(1)
    if all(first % size == 0 for first in sharding.starts(1)):
        return width // size, None
    piece = math.gcd(size, start, width)
    return width // piece, Pieces(start // piece, width // piece, size // piece, groups)
