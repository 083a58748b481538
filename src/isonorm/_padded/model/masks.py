"""Read the padding from a mask or from positions, and make batches of what they describe."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from isonorm._core.errors import ArgumentError

from ..batch import Array, Batch, batch_of
from ..batching import dims_with
from ..context import current
from ..executors.lining_up import like
from ..layout import BATCH
from ..places import Places
from ..size import Size
from ..tensor import INTEGERS, PaddedTensor, described, from_data, from_padded
from ..views import linked

Key: TypeAlias = str | int  # an argument's name, or its position if it has none
Named: TypeAlias = Mapping[Key, Any]  # a call's arguments
Replacements: TypeAlias = dict[Key, object]  # what takes the place of some of them


def as_batch(
    x: Tensor, sizes: Sequence[Size] = (), dims: Sequence[int] = (1,), batch_dim: int = 0
) -> PaddedTensor:
    """A batch that acts as a view of `x`, with `sizes` along `dims`, or else without padding."""
    own = dims_with(x, batch_dim, dims, sizes)
    if not sizes:
        return from_data(x, *described(own, batch_of(x.shape[batch_dim])))
    samples = batch_of(len(sizes[0].each))
    return linked(from_padded(x, own, samples), x, lambda y: from_padded(y, own, samples))


def if_padded(sizes: list[Size]) -> list[Size]:
    """No sizes if no sample has padding, except in a graph, which must serve later batches too."""
    is_graph = current.trace is not None or current.compiler is not None
    is_padded = is_graph or any(min(x.each, default=x.padded) < x.padded for x in sizes)
    return sizes if is_padded else []


def is_from_transformers(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.")


def valid_in(module: nn.Module, name: str, mask: Tensor) -> Array:
    """True where the mask does not mark padding. A NumPy array, or in a graph a tensor."""
    is_float, trace = mask.is_floating_point(), current.trace
    values: Array = mask.float() if is_float else mask
    values = values.numpy(force=True) if trace is None else values.float()
    # Libraries disagree about which value of a `padding_mask` marks the padding.
    is_unsure = name == "padding_mask" and not is_from_transformers(module)
    if name == "src_key_padding_mask" or (is_unsure and mask.dtype == torch.bool):
        valid, padding = values == 0, values <= -1e4 if is_float else values == 1
    else:
        valid, padding = values == 1, values == 0
        if is_float:
            is_additive = ~(values > 0).any()  # it is added to scores, so 0 is valid
            valid = valid | (padding & is_additive)
            padding = (padding & ~is_additive) | ((values <= -1e4) & is_additive)
    if trace is not None:
        trace.conditions += [valid | padding, valid.flatten(1).long().sum(1) > 0]
        trace.conditions += [valid[:, 0].any()] if is_unsure and valid.ndim == 2 else []
        return valid
    if not (valid | padding).all():
        raise ArgumentError(
            f"it must hold one value for valid positions and one for padding: got "
            f"{values[~(valid | padding)][0]}."
        )
    has_valid = valid.reshape(len(valid), -1).any(1) if valid.size else np.ones(1, bool)
    is_reversed = is_unsure and valid.ndim == 2 and padding[:, 0].all()
    if not has_valid.all() or is_reversed:
        found = "no sample's first" if has_valid.all() else f"none of sample {has_valid.argmin()}'s"
        raise ArgumentError(
            f"{values[padding][0]} is read as padding, by which {found} positions are valid. "
            "Invert the mask, or leave out empty samples."
        )
    return valid


def packed_size(positions: np.ndarray, valid: np.ndarray) -> Size | None:
    """If the positions restart in a row, a size with a sample for each run of them."""
    (rows, columns), values, width = valid.nonzero(), positions[valid], valid.shape[1]
    is_first = np.diff(rows, prepend=-1) > 0
    first = values[is_first][np.cumsum(is_first) - 1]
    restarts = (values <= first) & (np.diff(values, prepend=0) <= 0) & ~is_first
    if not restarts.any():
        return None
    starts = np.flatnonzero(is_first | restarts)
    lengths = tuple(np.diff(starts, append=len(values)).tolist())
    return Size(lengths, width, places=Places(lengths, width, columns, rows[starts]))


def recognized(x: Tensor, batches: list[Batch]) -> object:
    """A batch, if `x` equals the mask or the lengths of one of these. Otherwise `x`."""
    for batch in () if x.requires_grad else batches:
        (size,) = batch.sizes
        if x.shape == (batch.count,) and x.dtype in INTEGERS:
            if tuple(x.tolist()) == size.each:
                return like(x, [(BATCH,)], batch)
        elif x.shape == (batch.count, *batch.padded) and not x.is_meta:
            valid, given = batch.valid(batch.whole(), torch.device("cpu")), x.cpu()
            masks = [valid] if size.places is None else [valid, _callers_mask(batch)]
            if any(torch.equal(given, m.to(x.dtype)) for own in masks for m in (own, ~own)):
                return like(x, [(BATCH,), (size,)], batch)
            if size.places is None and torch.equal(given, valid.flip(1).to(x.dtype)):
                return like(x.flip(1), [(BATCH,), (size,)], batch)  # padded on the left
    return x


def _callers_mask(batch: Batch) -> Tensor:
    mask = torch.zeros(batch.count, *batch.padded, dtype=torch.bool, device="cpu")
    mask.view(-1)[batch.indices(batch.as_given(), mask.device)] = True
    return mask
