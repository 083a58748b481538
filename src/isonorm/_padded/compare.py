"""The distance between a batched value and that of one sample's own run."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from .batching import as_padded
from .tensor import PaddedTensor, data_of, from_data, samples_of

Tree: TypeAlias = "Tensor | list[Tree]"


def tree_of(value: object, parents: tuple[int, ...] = ()) -> Tree:
    """The numbers in a value, as tensors in nested lists."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, PackedSequence):
        return as_padded(*pad_packed_sequence(value, batch_first=True), dim=1)
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy()) if value.dtype.kind in "bifc" else []
    if isinstance(value, list) and value and all(isinstance(v, int | float) for v in value):
        return torch.from_numpy(np.array(value))
    if isinstance(value, Mapping | list | tuple):
        items = list(value.values() if isinstance(value, Mapping) else value)
    elif dataclasses.is_dataclass(value):
        items = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:  # an object's own tensors, as in a distribution. Other attributes could lead anywhere.
        attributes = {} if callable(value) else getattr(value, "__dict__", {})
        items = [item for item in attributes.values() if isinstance(item, Tensor)]
    return [] if id(value) in parents else [tree_of(v, (*parents, id(value))) for v in items]


def copied(tree: Tree) -> Tree:
    if type(tree) is PaddedTensor:
        return from_data(data_of(tree).detach().clone(), tree._layout, tree._batch)
    return tree.detach().clone() if isinstance(tree, Tensor) else [copied(item) for item in tree]


def leaves(tree: Tree) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    else:
        for item in tree:
            yield from leaves(item)


def error(batched: Tree, alone: Tree, n: int, samples: int, merged: bool = False) -> float | None:
    """The largest difference over the largest value, or None if sample n cannot be found.

    With `merged`, a plain dimension that grew from k to N·k counts as the batch too.
    """
    if isinstance(batched, Tensor) and isinstance(alone, Tensor):
        return _tensor_error(batched, alone, n, samples, merged)
    if isinstance(batched, Tensor) or isinstance(alone, Tensor):
        return math.inf if samples == 1 else None
    found = [error(a, b, n, samples, merged) for a, b in zip(batched, alone, strict=False)]
    candidates = [max((e for e in found if e is not None), default=None)]
    if samples > 1 and (len(batched), len(alone)) == (samples, 1):  # an entry per sample
        candidates.append(error(batched[n], alone[0], 0, 1))
    return min((e for e in candidates if e is not None), default=None)


def _tensor_error(
    batched: Tensor, alone: Tensor, n: int, samples: int, merged: bool
) -> float | None:
    if isinstance(alone, PaddedTensor):
        (alone,) = samples_of(alone)
    if isinstance(batched, PaddedTensor):
        if batched._batch.count != samples:
            return None
        part = samples_of(batched)[n]
        same = part.squeeze().shape == alone.squeeze().shape
        return _distance(part.reshape(alone.shape), alone) if same else math.inf
    if batched.dim() != alone.dim():  # `squeeze()` also drops the dimension of a batch of one
        batched, alone = batched.squeeze(), alone.squeeze()
    # Nothing marks a plain tensor's batch dimension, so the closest candidate counts.
    parts = [
        part[tuple(slice(size) for size in alone.shape)]
        for part in _candidates(batched, alone, n, samples, merged)
    ]
    errors = [_distance(p, alone) if p.shape == alone.shape else math.inf for p in parts]
    return min(errors, default=None)


def _candidates(
    batched: Tensor, alone: Tensor, n: int, samples: int, merged: bool
) -> Iterator[Tensor]:
    """The parts of a plain tensor that may be sample n, still padded."""
    same_rank = batched.dim() == alone.dim()
    if samples == 1 and same_rank:
        yield batched
        return
    for d, size in enumerate(batched.shape):
        if batched.dim() == alone.dim() + 1 and size == samples:
            yield batched.select(d, n)
        elif same_rank and size == samples and alone.shape[d] == 1:
            yield batched.narrow(d, n, 1)
        elif same_rank and merged and size == samples * alone.shape[d] > 0:
            yield batched.unflatten(d, (samples, -1)).select(d, n)
            yield batched.unflatten(d, (-1, samples)).select(d + 1, n)
            yield batched  # or it is a padded size that happens to be N times this sample's


def _distance(actual: Tensor, expected: Tensor) -> float:
    is_discrete = not (expected.is_floating_point() or expected.is_complex())
    wide = torch.complex128 if expected.is_complex() else torch.float64
    actual, expected = actual.cpu().to(wide), expected.cpu().to(wide)
    differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if not differs.any():
        return 0.0
    if is_discrete:  # a token or a length that is off by one is not nearly right
        return math.inf
    # The huge values that stand for -inf in masked scores would hide every other difference.
    sizes = expected.abs().nan_to_num(0, 0, 0)
    scale = sizes.masked_fill(sizes >= 1e8, 0).max().clamp(min=torch.finfo(torch.float64).tiny)
    errors = (actual - expected).abs() / torch.maximum(sizes, scale)
    return errors[differs].nan_to_num(math.inf, math.inf).max().item()
