"""Samples that are dicts or tuples, batched field by field."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isonorm._core.errors import ArgumentError

_Pad = Callable[[list[Tensor], int | Sequence[int]], Tensor]
_NUMBERS = (Tensor, np.ndarray, np.number, np.bool_, int, float, complex)
_HUB_INPUTS = frozenset({"input_ids", "input_values", "input_features", "pixel_values"})


class Labelled(dict[str, object]):
    """transformers' models and `Trainer` know a `label` column as `labels`. Both names find it."""

    def __missing__(self, key: str) -> object:
        if key != "label":
            raise KeyError(key)
        return self["labels"]

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles name this class, so it must stay here."""
        return Labelled, (dict(self),)


torch.serialization.add_safe_globals([Labelled])


def collated(samples: list[Any], dim: Any, pad: _Pad) -> object:
    first = samples[0]
    if not isinstance(first, Mapping | tuple):
        return _field(samples, dim, pad)
    keys = _keys(first)
    for n, sample in enumerate(samples):
        if _keys(sample) != keys and not (isinstance(sample, Mapping) and {*sample} == {*keys}):
            raise ArgumentError(
                f"samples must have the same fields: got {keys} for sample 0 and "
                f"{_keys(sample) or type(sample).__name__} for sample {n}."
            )
    fields = {}
    for key, field_dim in zip(keys, _dims(first, dim), strict=True):
        try:
            fields[key] = collated([sample[key] for sample in samples], field_dim, pad)
        except (TypeError, ArgumentError) as error:
            raise type(error)(f"in field {key!r}, {error}") from None
    if "label" in fields and "labels" not in fields and not _HUB_INPUTS.isdisjoint(fields):
        return Labelled({"labels" if key == "label" else key: x for key, x in fields.items()})
    if isinstance(first, Mapping):
        return fields
    return getattr(type(first), "_make", tuple)(fields.values())


def _keys(sample: object) -> list[Any]:
    if isinstance(sample, Mapping):
        return list(sample)
    return list(range(len(sample))) if isinstance(sample, tuple) else []


def _dims(sample: object, dim: object) -> list[object]:
    keys = _keys(sample)
    if isinstance(dim, Mapping):
        if not isinstance(sample, Mapping) or not {*dim} <= {*keys}:
            raise ArgumentError(f"dim must name fields of the samples, {keys}: got {list(dim)}.")
        return [dim.get(key, 0) for key in keys]
    if not isinstance(dim, list):
        return [dim] * len(keys)
    if isinstance(sample, Mapping) or len(dim) != len(keys):
        raise ArgumentError(
            f"a list as dim must have an entry for each field of a tuple: got {dim} for fields "
            f"{keys}. For dicts give a dict, and for several dimensions of one field a tuple."
        )
    return dim


def _field(values: list[Any], dim: Any, pad: _Pad) -> object:
    if all(value is None for value in values):
        return None
    if not any(map(_is_numeric, values)):
        return values
    for n, value in enumerate(values):
        if not _is_numeric(value):
            raise TypeError(f"sample {n} must hold numbers, as others do: got {value!r:.60}.")
    try:
        tensors = [x if isinstance(x, Tensor) else torch.tensor(x) for x in values]
    except ValueError as error:
        raise ArgumentError(f"nested lists must be rectangular: {error}.") from None
    # Python's numbers have no dtype: [1] may stand beside [0.5], and [] beside either.
    typed = [x for x in tensors if x.numel()] or tensors
    dtype = typed[0].dtype
    for x in typed:
        dtype = torch.promote_types(dtype, x.dtype)
    tensors = [
        x.to(dtype) if type(value) in (list, bool, int, float) else x
        for x, value in zip(tensors, values, strict=True)
    ]
    return torch.stack(tensors) if all(x.dim() == 0 for x in tensors) else pad(tensors, dim)


def _is_numeric(value: object) -> bool:
    if isinstance(value, list | tuple):
        return not value or _is_numeric(value[0])
    is_text = isinstance(value, np.ndarray) and value.dtype.kind not in "biufc"
    return isinstance(value, _NUMBERS) and not is_text
