"""Cut the batches of a call into samples, and join the samples' results into batches again.

A sample is a batch of one without padding, so its sizes are plain numbers. It stays a
`PaddedTensor`, which shows where a result has its batch dimension, and refuses to compare samples.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from isonorm._internals.tensors import is_alias

from ..batch import Batch, batch_of
from ..containers import Contents, contents, is_record, put, reachable, with_items
from ..errors import refuse
from ..executors.loop import from_samples, number_or_size, padded_sample, with_padding
from ..layout import BATCH, has_batch_axis
from ..packing import packed
from ..size import Count, Size, count_of, shape_of
from ..tensor import PaddedTensor, described, from_data, samples_of
from ..views import after_write, before_write, has_true_strides, stored, undecided, version_of

# Gives one sample's part of a batch or a size, and any other value as it is.
Pick: TypeAlias = Callable[[object], object]


class Samples:
    """The batches that a call can reach, and their samples.

    Attributes:
        spare: A size that is larger in the caller's plain tensors than in any sample, if any is.
        largest: The number of the sample with the most values.
        pads_lists: Whether lists of different lengths are padded when they are joined.
    """

    def __init__(self, tensors: list[Tensor], batch: Batch, spare: Size | None = None) -> None:
        self.batch, self.spare, self.pads_lists = batch, spare, False
        self._alone = batch_of(1, (), alone=True)
        # These three go by the id of a batch.
        self._batches = {
            id(x): x for x in tensors if type(x) is PaddedTensor and x._batch.count == batch.count
        }
        self._parts = {
            key: [self._part(x, y) for y in samples_of(x)] for key, x in self._batches.items()
        }
        self._versions = {key: _versions(parts) for key, parts in self._parts.items()}
        # What values join into, by their ids. They are kept alive, so that no id is used again.
        self._joined: dict[tuple[int, ...], object] = {
            tuple(map(id, parts)): self._batches[key] for key, parts in self._parts.items()
        }
        self._kept_alive: list[object] = []
        self.largest = max(
            range(batch.count), key=lambda n: sum(ys[n].numel() for ys in self._parts.values())
        )

    def _part(self, x: PaddedTensor, sample: Tensor) -> Tensor:
        is_dense = has_true_strides(x) and torch.ops.aten.is_non_overlapping_and_dense(x._data)
        if is_dense or x._layout.batch_dim is None:
            sample = sample.clone()  # autograd refuses a write to a view that `split` has returned
        if x._layout.batch_dim is None:
            return sample
        dims = [
            (BATCH, n) if has_batch_axis(dim) else (n,)
            for n, dim in zip(sample.shape, x._layout.dims, strict=True)
        ]
        part = from_data(sample, *described(dims, self._alone))
        return part if is_dense else undecided(part, x)

    def sample(self, n: int) -> Pick:
        def pick(x: object) -> object:
            if type(x) is Count:
                return count_of(1, x // x.samples)
            if type(x) is Size and len(x.each) == self.batch.count:
                return count_of(1, x.each[n]) if x.includes_batch else x.each[n]
            return self._parts[id(x)][n] if id(x) in self._parts else x

        return pick

    def padded_sample(self) -> Pick:
        """The largest sample, with the padding that it has in the stock batch."""
        parts = {
            key: self._part(x, padded_sample(x, self.largest)) for key, x in self._batches.items()
        }

        def pick(x: object) -> object:
            if type(x) is Size and not x.includes_batch:
                return x.padded
            return parts[id(x)] if id(x) in parts else self.sample(self.largest)(x)

        return pick

    def keep(self, shared: object) -> None:
        """Where all samples have this object, `join` gives it as it is."""
        self._joined[(id(shared),) * self.batch.count] = shared

    def join(self, each: Sequence[Any], stock: object = None) -> object:
        """One value from each sample's. `stock` is that of the `padded_sample`, if it has run."""
        first, key = each[0], tuple(map(id, each))
        if self.spare is not None and type(stock) is int and {*map(type, each)} == {int}:
            return with_padding(each, stock, self.spare)
        if key in self._joined:
            return self._joined[key]
        if all(type(x) is Count for x in each):
            return count_of(self.batch.count) * number_or_size(list(map(int, each)))
        if all(x is first for x in each) and (len(each) > 1 or not _may_be_result(first)):
            return first
        if all(isinstance(x, Tensor) for x in each):
            self._joined[key] = self._join_tensors(each, stock)
        elif any(type(x) is not type(first) for x in each):
            refuse(f"the samples get results of different types, such as {type(first).__name__}")
        elif isinstance(first, tuple):
            items = [*self.join_contents(list(map(list, each)), stock)]
            is_shape = type(first) is torch.Size
            self._joined[key] = shape_of(items) if is_shape else with_items(first, items)
        elif isinstance(first, list | dict) or is_record(first.__class__):
            self._joined[key] = first  # before its contents are joined, which may refer to it
            self._join_into_first(each, stock)
        else:
            return number_or_size(each)
        self._kept_alive.append(each)
        return self._joined[key]

    def _join_into_first(self, each: Sequence[object], stock: object) -> None:
        first, held = each[0], list(map(contents, each))
        if self.pads_lists and type(first) is list:
            held = _padded_lists(held)
        put(
            first, self.join_contents(held, contents(stock) if type(stock) is type(first) else None)
        )
        if hasattr(first, "__dict__"):
            attributes = [vars(x).copy() for x in each]
            put(vars(first), self.join_contents(attributes, getattr(stock, "__dict__", None)))

    def join_contents(self, each: Sequence[Contents], stock: object = None) -> Contents:
        keys = [[*x] if type(x) is dict else len(x) for x in each]
        if keys.count(keys[0]) < len(keys):
            refuse("the samples leave different numbers of values in a list or a dict")
        if type(each[0]) is dict:
            by_key = stock if type(stock) is dict else {}
            return {key: self.join([x[key] for x in each], by_key.get(key)) for key in each[0]}
        if not (isinstance(stock, list | tuple) and len(stock) == len(each[0])):
            stock = [None] * len(each[0])
        return list(map(self.join, zip(*each, strict=True), stock))

    def _join_tensors(self, each: Sequence[Tensor], stock: object) -> Tensor:
        parts = [samples_of(x)[0] if type(x) is PaddedTensor else x for x in each]
        batch_dim = self._batch_dim(each, parts)
        if (
            batch_dim is None
            and PaddedTensor not in map(type, each)
            and len(each) > 1
            and getattr(stock, "shape", parts[0].shape) == parts[0].shape
            and are_equal(parts)
        ):
            return parts[0]
        sources = [*self._batches.values(), self.spare]
        result = from_samples(parts, batch_dim, sources, self.batch, _may_be_padded, stock=stock)
        for key, inputs in self._parts.items():
            if any(map(is_alias, parts, map(stored, inputs))):
                return undecided(result, self._batches[key])
        return result

    def _batch_dim(self, each: Sequence[Tensor], parts: Sequence[Tensor]) -> int | None:
        """Plain results have it with size 1: where an input of their rank does, or else first."""
        shown = {x._layout.batch_dim for x in each if type(x) is PaddedTensor}
        if len(shown) == 1 and None not in shown:
            return shown.pop()
        alike = [x._layout.batch_dim for x in self._batches.values() if x.dim() == parts[0].dim()]
        guesses = [d for d in (*alike, 0) if d is not None]
        return next((d for d in guesses if all(x.shape[d : d + 1] == (1,) for x in parts)), None)

    def write_back(self) -> None:
        """Copy the samples that were written in place into their batches."""
        for key, x in self._batches.items():
            if _versions(self._parts[key]) == self._versions[key]:
                continue
            if any(y is not x and is_alias(y._data, x._data) for y in self._batches.values()):
                refuse("it writes to an argument that is a view of another")
            parts = list(map(stored, self._parts[key]))
            links = [link for y in self._joined.values() if (link := getattr(y, "_link", None))]
            before_write(x)
            x._data.copy_(packed(parts, x._layout, x._batch, x._batch.each_sample()))
            after_write(x)
            for link in links:
                link.accept(x)


def _versions(parts: Sequence[Tensor]) -> list[int]:
    return [version_of(stored(x)) for x in parts]


def _padded_lists(lists: list[Contents]) -> list[Contents]:
    """Lists with an entry per chunk or step, which the model returns, are padded as tensors are."""
    blanks = [torch.zeros_like(x) if isinstance(x, Tensor) else x for x in max(lists, key=len)]
    return [[*own, *blanks[len(own) :]] for own in lists]


def _may_be_result(x: object) -> bool:
    """With one sample, comparing the samples cannot tell a result from a value that all share."""
    if isinstance(x, nn.Module | nn.Parameter):
        return False
    return isinstance(x, Tensor | tuple | list | dict) or bool(reachable([x]).tensors)


def _may_be_padded(size: Size, extent: int) -> bool:
    """Whether a strided layer could have given samples of these lengths one size."""
    return (max(size.each) - min(size.each)) * extent <= max(size.each)


def are_equal(parts: Sequence[Tensor]) -> bool:
    """Whether they need no gradient and have the same values, where NaN equals NaN."""
    first = parts[0]
    return all(
        not x.requires_grad
        and x.shape == first.shape
        and bool(((x == first) | (x != x) & (first != first)).all())
        for x in parts
    )
