"""What an exact model returns, and what its call leaves behind in its modules."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from isonorm._internals.modes import overrides_ignored
from isonorm._internals.modules import buffers_of

from ..batch import batch_for
from ..calls import values_in
from ..containers import contents, is_record, put, reachable, with_items
from ..errors import PaddingError, refuse
from ..indices import MayBeIndex, unfollowed
from ..packing import unpacked
from ..size import Count, Size
from ..tensor import PaddedTensor, data_of, samples_of
from .call import ATOMS
from .snapshot import Snapshot

CACHES = ("cache", "past_key_values")
_MUST_NOT_STAY = frozenset({PaddedTensor, Size})
_PerSample: TypeAlias = PaddedTensor | Size | Count


def as_batches(output: object) -> object:
    """For a caller who has passed a batch. All that has no padding becomes plain.

    A reduction to a single value stays as it is, since it may be a loss.
    """
    return _mapped(_plain_unless_padded, output, {})


def _plain_unless_padded(x: _PerSample) -> object:
    if type(x) is PaddedTensor:
        return x if x._layout.axes or x._total else data_of(x)
    if type(x) is Size:
        return x.value() if x.includes_batch else x.tensor()
    return int(x)


def as_plain(output: object) -> object:
    """As the stock model has it, with 0 in the padding. Only a cache keeps its batches."""
    with overrides_ignored():
        return _mapped(_plain, output, {})


def _plain(x: _PerSample) -> object:
    if type(x) is Size:
        return x.padded * (batch_for(x).total if x.includes_batch else 1)
    if type(x) is not PaddedTensor:
        return int(x)
    layout, batch = x._layout, x._batch
    if x._total is not None:
        return x._total.value
    if layout.batch_dim is None:
        return _shared(x)
    if layout.data_is_stock and all(size.places is None for size in batch.sizes):
        return data_of(x)  # it has no padding in the stock model either, as `x[mask]` has none
    return unpacked(data_of(x), layout, batch, [batch.as_given()])[0]


def _shared(x: PaddedTensor) -> Tensor:
    """Without a batch dimension, it must be one table, of which each sample has the start."""
    samples = samples_of(x)
    largest = max(samples, key=Tensor.numel)
    if not all(torch.equal(y, largest[tuple(map(slice, y.shape))]) for y in samples):
        raise PaddingError(
            f"the model returns a tensor of shape {tuple(x.shape)}, which has no batch dimension "
            "but differs between the samples. Keep the batch dimension, or for a loss reduce over "
            "it outside any method that runs sample by sample."
        )
    ends = [getattr(n, "padded", n) - own for n, own in zip(x.shape, largest.shape, strict=True)]
    return nn.functional.pad(largest, [n for end in reversed(ends) for n in (0, end)])


def _mapped(
    convert: Callable[[_PerSample], object], value: Any, done: dict[int, tuple[object, object]]
) -> object:
    """Tuples are made anew, and other containers are changed in place.

    `done` has each value so far by its id, which it keeps from being reused, with its result.
    """
    kind = type(value)
    if kind in ATOMS or kind is MayBeIndex:
        return unfollowed(value)
    if id(value) in done:
        return done[id(value)][1]
    done[id(value)] = value, value
    if kind in (PaddedTensor, Size, Count):
        done[id(value)] = value, convert(value)
    elif issubclass(kind, tuple):
        items: list[Any] = [_mapped(convert, item, done) for item in value]
        if value.__class__ is torch.Size:
            done[id(value)] = value, (tuple if Tensor in map(type, items) else torch.Size)(items)
        else:
            done[id(value)] = value, with_items(value, items)
    else:
        for container in _containers_of(value):
            old = contents(container)
            if type(old) is dict:
                new = {k: x if k in CACHES else _mapped(convert, x, done) for k, x in old.items()}
                put(container, new)
            else:
                put(container, [_mapped(convert, item, done) for item in old])
    return done[id(value)][1]


def _containers_of(value: object) -> list[object]:
    """The value, its attributes, both or neither, as far as batches must be replaced in them."""
    kind: Any = type(value)
    containers = [value] if issubclass(kind, dict | list) else []
    if dataclasses.is_dataclass(kind):
        return [*containers, getattr(value, "__dict__", value)]
    if containers or issubclass(kind, nn.Module | Tensor) or not is_record(kind):
        return containers
    is_cache = any("Cache" in base.__name__ for base in kind.__mro__)
    if is_cache or not reachable([value]).batches:
        return []
    return [getattr(value, "__dict__", value)]


def require_clear_batch(output: object) -> None:
    """Refuse an output like `ones(len(x), T)`. Each sample has N rows in it, but alone has one."""
    for x in values_in([*output.values()] if isinstance(output, dict) else output):
        if type(x) is PaddedTensor and x._layout.batch_dim is None and x._total is None:
            count, rows = x._batch.count, x.shape[0] if x.dim() else 0
            if {*getattr(rows, "each", [rows])} == {count} and (count > 1 or x._layout.is_stacked):
                refuse("it returns a dimension that has the batch size, and may be the batch")


def drop_batches_in_model(snapshot: Snapshot) -> None:
    """Replace the per-sample values that a call has left in modules for the next one to read.

    What is computed from sizes, such as a table of positions, is a cache, and keeps that of the
    largest sample. A counter or a buffer that would differ between the samples is an error.
    """
    for module in snapshot.modules:
        for table in vars(module), buffers_of(module):
            if _MUST_NOT_STAY.isdisjoint(map(type, table.values())):
                continue
            own = {k: x for k, x in table.items() if type(x) in _MUST_NOT_STAY}
            has_cache = any(type(x) is PaddedTensor and _is_from_sizes(x) for x in own.values())
            for name, x in own.items():
                if type(x) is Size and (x.is_dim or has_cache or x.includes_batch or x.is_uniform):
                    table[name] = x.value() if x.includes_batch else max(x.each)
                elif type(x) is PaddedTensor and _is_from_sizes(x):
                    table[name] = max(samples_of(x), key=Tensor.numel).clone()
                elif type(x) is Size or table is buffers_of(module):
                    if type(x) is PaddedTensor and (x._layout.data_is_stock or x._layout.axes):
                        continue
                    snapshot.restore()
                    raise PaddingError(
                        f"the model leaves a different value for each sample in "
                        f"{type(module).__name__}.{name}. For a statistic of the batch, name the "
                        "batch dimension, as in x.flatten().mean(0)."
                    )


def _is_from_sizes(x: PaddedTensor) -> bool:
    return x._layout.batch_dim is None and x._layout.axes > 0
