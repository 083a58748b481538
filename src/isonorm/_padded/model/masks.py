"""Read the padding from a mask or from positions, and make batches of what they describe."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from isonorm._core.errors import ArgumentError

from ..batch import Array, batch_of
from ..batching import dims_with
from ..context import current
from ..places import Places
from ..size import Size
from ..tensor import PaddedTensor, described, from_padded, wrapped
from ..views import linked

Named = Mapping[Any, Any]  # a call's arguments, by name or, if they have none, by position


class Padding(NamedTuple):
    """Where the samples lie in an input. It has no `sizes` if there is no padding."""

    batch_dim: int
    dims: list[int]
    sizes: list[Size]

    def batch(self, x: Tensor) -> PaddedTensor:
        dims = dims_with(x, self.batch_dim, self.dims, self.sizes)
        samples = batch_of(len(self.sizes[0].each) if self.sizes else x.shape[self.batch_dim])
        if not self.sizes:
            return wrapped(x, *described(dims, samples))
        return linked(from_padded(x, dims, samples), x, lambda y: from_padded(y, dims, samples))


def padding_of(batch_dim: int, dims: list[int], sizes: list[Size]) -> Padding:
    """A graph serves batches with and without padding, so it gets the sizes of both."""
    is_graph = current.trace is not None or current.compiler is not None
    is_padded = is_graph or any(min(x.each, default=x.padded) < x.padded for x in sizes)
    return Padding(batch_dim, dims, sizes if is_padded else [])


def valid_in(module: nn.Module, name: str, mask: Tensor) -> Array:
    """True where the mask does not mark padding. It is a tensor only in a graph."""
    is_float, trace = mask.is_floating_point(), current.trace
    values: Array = mask.float() if is_float else mask
    values = values.numpy(force=True) if trace is None else values.float()
    is_unsure = name == "padding_mask" and not type(module).__module__.startswith("transformers.")
    if name == "src_key_padding_mask" or (is_unsure and mask.dtype == torch.bool):
        valid, padding = values == 0, values <= -1e4 if is_float else values == 1
    else:
        valid, padding = values == 1, values == 0
        if is_float:
            is_added = ~(values > 0).any()  # to the scores
            valid = valid | (padding & is_added)
            padding = (padding & ~is_added) | ((values <= -1e4) & is_added)
    if trace is not None:
        trace.conditions += [valid | padding, valid.flatten(1).long().sum(1) > 0]
        trace.conditions += [valid[:, 0].any()] if is_unsure and valid.ndim == 2 else []
        return valid
    if not (valid | padding).all():
        raise ArgumentError(
            f"it must hold one value for valid positions and one for padding: got "
            f"{values[~(valid | padding)][0]}."
        )
    filled = valid.reshape(len(valid), -1).any(1) if valid.size else np.ones(1, bool)
    is_reversed = is_unsure and valid.ndim == 2 and padding[:, 0].all()
    if not filled.all() or is_reversed:
        found = "no sample's first" if filled.all() else f"none of sample {filled.argmin()}'s"
        raise ArgumentError(
            f"{values[padding][0]} is read as padding, by which {found} positions are valid. "
            "Invert the mask, or leave out empty samples."
        )
    return valid


def packed_samples(positions: np.ndarray, valid: np.ndarray) -> Padding | None:
    """If the positions restart in a row, a sample for each run of them."""
    (rows, columns), values, width = valid.nonzero(), positions[valid], valid.shape[1]
    is_first = np.diff(rows, prepend=-1) > 0
    first = values[is_first][np.cumsum(is_first) - 1]
    restarts = (values <= first) & (np.diff(values, prepend=0) <= 0) & ~is_first
    if not restarts.any():
        return None
    starts = np.flatnonzero(is_first | restarts)
    lengths = tuple(np.diff(starts, append=len(values)).tolist())
    places = Places(lengths, width, columns, rows[starts])
    return Padding(0, [1], [Size(lengths, width, places=places)])
