"""From a call on the batch to a call for each sample, and from their results back."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from isonorm._core import torch_internals

from ..containers import contents, put, reachable
from ..padding import Padding
from ..tensor import PaddedTensor
from .aliases import storage_of
from .per_sample import TRACKED, PerSample, batched, parts_of
from .run import Run
from .sizes import NUMBERS, PlainSize, number, refuse
from .trees import ATOMS, rebuilt


class Split:
    """The tracked values of one call, and each sample's part of them."""

    def __init__(self, run: Run, values: Sequence[Any]) -> None:
        run.plain.require_absent([x for x in values if type(x) not in TRACKED])
        self.run = run
        self.tensors = {id(x): x for x in values if type(x) in (PaddedTensor, PerSample)}
        self.shared = [x for x in values if isinstance(x, Tensor) and id(x) not in self.tensors]
        self.from_sizes = all(x._from_sizes for x in self.tensors.values())
        self.parts = {
            key: x.parts if type(x) is PerSample else parts_of(x) for key, x in self.tensors.items()
        }
        counts = [len(x.each) for x in values if type(x) in NUMBERS]
        if any(n != run.samples for n in [*counts, *map(len, self.parts.values())]):
            refuse("its arguments come from batches of different sizes")
        sources = [x.source if type(x) is PerSample else x._padding for x in self.tensors.values()]
        self.source: Padding | None = max(
            filter(None, sources), key=lambda padding: len(padding.padded), default=None
        )
        with torch_internals.overrides_ignored():
            self._stamps = {
                key: list(map(_stamp, self.parts[key]))
                for key, x in self.tensors.items()
                if type(x) is PaddedTensor
            }
        self._memo: dict[tuple[int, ...], Any] = {}
        self._owners: dict[Any, Tensor] | None = None

    def own(self, n: int) -> Callable[[Any], Any]:
        """From a value to what sample n has in its place."""

        def part(x: Any) -> Any:
            if type(x) in NUMBERS:
                return x.each[n]
            if type(x) is PlainSize:
                return int(x)
            return self.parts[id(x)][n] if id(x) in self.parts else x

        return part

    def write_back(self) -> None:
        """Bring what the samples have written into their copies to the batch."""
        for key, before in self._stamps.items():
            x, parts = self.tensors[key], self.parts[key]
            with torch_internals.overrides_ignored():
                after = list(map(_stamp, parts))
            if after == before:
                continue
            if [stamp[1:] for stamp in after] != [stamp[1:] for stamp in before]:
                refuse("it changes the shape or the memory of an argument in place")
            others = [y for y in [*self.tensors.values(), *self.shared] if y is not x]
            if storage_of(x) in map(storage_of, others):
                refuse("it writes into an argument that shares its memory with another")
            self.run.note_write(x)
            x.copy_(
                batched(parts, x._padding.dims) if x._padding.batch_dim is not None else parts[0]
            )

    def join(self, values: Sequence[Any], as_batch: bool = False) -> Any:
        """One value from that of each sample. With `as_batch`, views are copied into one too."""
        first = values[0]
        kind = type(first)
        is_same = all(value is first for value in values)
        if is_same and (len(values) > 1 or not _is_new(first, self.shared)):
            return first
        if all(isinstance(value, Tensor) for value in values):
            return self._remembered(values, lambda: self._join_tensors(values, as_batch))
        if any(type(value) is not kind for value in values):
            names = sorted({type(value).__name__ for value in values})
            refuse(f"the samples give different kinds of value: {' and '.join(names)}")
        if kind in (int, float):
            is_equal = all(value == first or value != value for value in values)
            return (
                first
                if is_equal and len(set(map(repr, values))) == 1
                else number(max(values), values)
            )
        if isinstance(first, tuple):
            return rebuilt(first, self.join_contents([list(value) for value in values], as_batch))
        is_opaque = kind in ATOMS or isinstance(first, nn.Module | np.ndarray | set)
        if not is_opaque and reachable([first])[0]:
            return self._remembered(values, lambda: self._join_objects(values, as_batch))
        equal = np.array_equal if isinstance(first, np.ndarray) else lambda a, b: a == b
        if not all(equal(value, first) is True for value in values):
            refuse(
                f"the samples give different values of type {kind.__name__}, which form no batch"
            )
        return first

    def join_contents(self, values: Sequence[Any], as_batch: bool = False) -> Any:
        """`join`, entry by entry, for lists of one length or dicts with the same keys."""
        first = values[0]
        if any(len(value) != len(first) for value in values) or (
            type(first) is dict and any(value.keys() != first.keys() for value in values)
        ):
            refuse("the samples give lists or dicts with different entries, which form no batch")
        if type(first) is dict:
            return {key: self.join([value[key] for value in values], as_batch) for key in first}
        return [self.join(items, as_batch) for items in zip(*values, strict=True)]

    def parts_behind(self, joined: Any) -> Sequence[Any] | None:
        """The samples' tensors that `join` has made this new one of."""
        found = (values for values, result in self._memo.values() if result is joined)
        return None if id(joined) in self.tensors else next(found, None)

    def _remembered(self, values: Sequence[Any], make: Callable[[], Any]) -> Any:
        key = tuple(map(id, values))
        if key not in self._memo:
            self._memo[key] = None
            self._memo[key] = values, make()
        if self._memo[key] is None:
            refuse("the samples give values that contain themselves")
        return self._memo[key][1]

    def _join_objects(self, values: Sequence[Any], as_batch: bool) -> Any:
        if len(values) == 1:
            result = values[0]
        else:
            with torch_internals.overrides_ignored():
                result = copy.copy(values[0])
        if any(container is values[0] for container in reachable(values[:1])[0]):
            put(result, self.join_contents([contents(value) for value in values], as_batch))
        if hasattr(result, "__dict__"):
            put(
                vars(result), self.join_contents([vars(value).copy() for value in values], as_batch)
            )
        return result

    def _join_tensors(self, values: Sequence[Any], as_batch: bool) -> Tensor:
        for key, parts in self.parts.items():
            if all(a is b for a, b in zip(values, parts, strict=True)):
                return self.tensors[key]
        values = [parts_of(x)[0] if type(x) is PaddedTensor else x for x in values]
        if self._owners is None:
            self._owners = {storage_of(x): x for x in self.shared}
            for key, parts in self.parts.items():
                self._owners.update(dict.fromkeys(map(storage_of, parts), self.tensors[key]))
        viewed = next(
            filter(lambda x: x is not None, map(self._owners.get, map(storage_of, values))), None
        )
        result: Any
        if viewed is not None and not as_batch:
            result = PerSample(values, self.source)
        else:
            result = self.run.joined(values, self.source)
        if type(viewed) is PaddedTensor:
            self.run.aliases.link([viewed], values if type(result) is PerSample else [result])
        elif viewed is not None and type(result) is PaddedTensor:
            self.run.aliases.link(values, [result])
        result._from_sizes = self.from_sizes
        return result


def _stamp(x: Tensor) -> tuple[Any, ...]:
    return (
        torch_internals.version(x),
        x.shape,
        x.stride(),
        x.requires_grad and x.is_leaf,
        x.data_ptr(),
    )


def _is_new(value: Any, shared: list[Tensor]) -> bool:
    """In a batch of one, whether a result is the sample's own."""
    if isinstance(value, Tensor):
        return not isinstance(value, nn.Parameter) and not any(value is x for x in shared)
    return not isinstance(value, nn.Module) and bool(reachable([value])[1])
