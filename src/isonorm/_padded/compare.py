"""The distance between a batched value and that of one sample's own run."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from isonorm._core import torch_internals

from .batching import as_padded
from .tensor import PaddedTensor, samples_of


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, PackedSequence):
        yield as_padded(*pad_packed_sequence(value, batch_first=True), dim=1)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])


def error(batched: Tensor, alone: Tensor, n: int, samples: int) -> float | None:
    """The largest difference over the largest value, or None if sample n cannot be found."""
    with torch_internals.subclasses_ignored():
        if isinstance(alone, PaddedTensor):
            (alone,) = samples_of(alone, keepdim=True)
        if isinstance(batched, PaddedTensor) and batched._padding.samples == samples:
            part = samples_of(batched, keepdim=True)[n]
            same = part.squeeze().shape == alone.squeeze().shape
            return _distance(part.reshape(alone.shape), alone) if same else math.inf
        if isinstance(batched, PaddedTensor) or batched.dim() != alone.dim():
            return None
        # Nothing marks the batch of a plain tensor. It is a dimension that went from 1 to N, and
        # where several did, the one that fits best.
        parts = [
            batched.narrow(d, n, 1)[tuple(slice(size) for size in alone.shape)]
            for d in range(batched.dim())
            if batched.shape[d] == samples and alone.shape[d] == 1
        ]
        errors = [_distance(p, alone) if p.shape == alone.shape else math.inf for p in parts]
        return min(errors, default=None)


def _distance(actual: Tensor, expected: Tensor) -> float:
    wide = torch.complex128 if expected.is_complex() else torch.float64
    actual, expected = actual.cpu().to(wide), expected.cpu().to(wide)
    differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if not differs.any():
        return 0.0
    # The huge values that stand for -inf in masked scores would hide every other difference.
    sizes = expected.abs().nan_to_num(0, 0, 0)
    scale = sizes.masked_fill(sizes >= 1e8, 0).max().clamp(min=torch.finfo(torch.float64).tiny)
    errors = (actual - expected).abs() / torch.maximum(sizes, scale)
    return errors[differs].nan_to_num(math.inf, math.inf).max().item()
