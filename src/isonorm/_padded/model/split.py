"""Run a method on one sample after the other, each from the state before the call.

A sample is a batch of one without padding, so its sizes are plain numbers. It stays a
`PaddedTensor`, which shows where a result has its batch dimension, and refuses to compare samples.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from isonorm._internals.modes import overrides_ignored
from isonorm._internals.tensors import is_alias

from ..batch import Batch, batch_of
from ..containers import contents, context_values, is_record, put, reachable
from ..context import Run
from ..errors import COUNTS, Split, refuse
from ..executors.loop import joined, joined_numbers, padded_sample, with_padding
from ..indices import MayBeIndex
from ..layout import BATCH, has_batch
from ..packing import packed
from ..size import Count, IntTotal, Shape, Size, count_of, shape_of
from ..tensor import PaddedTensor, batch_in, described, samples_of, wrapped
from ..views import after_write, before_write, has_true_strides, stored, undecided, version_of
from .call import Call
from .snapshot import Snapshot, overwrite


@functools.lru_cache(maxsize=1024)
def _may_hold(kind: type) -> bool:
    return issubclass(kind, (PaddedTensor, Size, Count, tuple, slice))


def _mapped(replace: Callable[[Any], Any], value: Any) -> Any:
    """`replace` of a value, or of each in a tuple. Other containers are changed in place."""
    kind = type(value)
    if kind is Shape or kind is torch.Size:
        return shape_of([replace(size) for size in value])
    if kind is slice:
        return slice(*map(replace, (value.start, value.stop, value.step)))
    if not issubclass(kind, tuple):
        return replace(value)
    items = [_mapped(replace, item) for item in value]
    return value if all(a is b for a, b in zip(items, value, strict=True)) else _tuple(kind, items)


def _tuple(kind: Any, items: list[Any]) -> Any:
    return kind._make(items) if hasattr(kind, "_make") else kind(items)


class _Samples:
    """The batches that a call can reach, cut into their samples, and the way back."""

    def __init__(self, tensors: list[Tensor], samples: Batch, spare: Size | None = None) -> None:
        self.pads_lists, self.spare = False, spare
        self.samples, self.alone = samples, batch_of(1, (), alone=True)
        self.batches = {
            id(x): x for x in tensors if type(x) is PaddedTensor and x._batch.count == samples.count
        }
        self.parts = {
            key: [self._part(x, y) for y in samples_of(x)] for key, x in self.batches.items()
        }
        self.versions = {key: [version_of(stored(y)) for y in ys] for key, ys in self.parts.items()}
        self.known: dict[tuple[int, ...], Any] = {
            tuple(map(id, ys)): self.batches[key] for key, ys in self.parts.items()
        }
        self.largest = max(
            range(samples.count), key=lambda n: sum(ys[n].numel() for ys in self.parts.values())
        )

    def _part(self, x: PaddedTensor, sample: Tensor) -> Tensor:
        is_dense = has_true_strides(x) and torch.ops.aten.is_non_overlapping_and_dense(x._data)
        if is_dense or x._layout.batch_dim is None:
            sample = sample.clone()  # autograd refuses a write to a view that `split` has returned
        dims = [
            (BATCH, n) if has_batch(dim) else (n,)
            for n, dim in zip(sample.shape, x._layout.dims, strict=True)
        ]
        if x._layout.batch_dim is None:
            return sample
        part = wrapped(sample, *described(dims, self.alone))
        return part if is_dense else undecided(part, x)

    def own(self, n: int) -> Callable[[Any], Any]:
        def replace(x: Any) -> Any:
            if type(x) is Count:
                return count_of(1, x // x.samples)
            if type(x) is Size and len(x.each) == self.samples.count:
                return count_of(1, x.each[n]) if x.joined else x.each[n]
            return self.parts[id(x)][n] if id(x) in self.parts else x

        return lambda value: _mapped(replace, value)

    def stock(self) -> Callable[[Any], Any]:
        """As `own`, for the largest sample with its padding."""
        parts = {
            key: self._part(x, padded_sample(x, self.largest)) for key, x in self.batches.items()
        }

        def replace(x: Any) -> Any:
            if type(x) is Size and not x.joined:
                return x.padded
            return parts[id(x)] if id(x) in parts else self.own(self.largest)(x)

        return lambda value: _mapped(replace, value)

    def join(self, each: Sequence[Any], stock: Any = None) -> Any:
        """`stock` is what the same value is for a sample with its padding, if that is known."""
        first, key = each[0], tuple(map(id, each))
        if self.spare is not None and {*map(type, (stock, *each))} == {int}:
            return with_padding(each, stock, self.spare)
        if key in self.known:
            return self.known[key]
        if all(type(x) is Count for x in each):
            return count_of(self.samples.count) * joined_numbers(list(map(int, each)))
        if all(x is first for x in each) and (len(each) > 1 or not _is_new(first)):
            return first
        if all(isinstance(x, Tensor) for x in each):
            self.known[key] = self._tensors(each, stock)
        elif any(type(x) is not type(first) for x in each):
            refuse(f"the samples get results of different types, such as {type(first).__name__}")
        elif isinstance(first, tuple):
            items = self.join_contents(list(map(list, each)), stock)
            self.known[key] = (
                shape_of(items) if type(first) is torch.Size else _tuple(type(first), items)
            )
        elif isinstance(first, list | dict) or is_record(first.__class__):
            self.known[key] = first
            held = list(map(contents, each))
            put(
                first,
                self.join_contents(
                    _padded(held) if self.pads_lists and type(first) is list else held,
                    contents(stock) if type(stock) is type(first) else None,
                ),
            )
            if hasattr(first, "__dict__"):
                put(
                    vars(first),
                    self.join_contents(
                        [vars(x).copy() for x in each], getattr(stock, "__dict__", None)
                    ),
                )
        else:
            return joined_numbers(each)
        self.known[id(each),] = each  # so that no other object takes one of their ids
        return self.known[key]

    def join_contents(self, each: list[Any], stock: Any = None) -> Any:
        keys = [[*x] if type(x) is dict else len(x) for x in each]
        if keys.count(keys[0]) < len(keys):
            refuse("the samples leave different numbers of values in a list or a dict")
        if type(each[0]) is dict:
            own = stock if type(stock) is dict else {}
            return {key: self.join([x[key] for x in each], own.get(key)) for key in each[0]}
        has_stock = isinstance(stock, list | tuple) and len(stock) == len(each[0])
        columns = enumerate(zip(*each, strict=True))
        return [self.join(items, stock[i] if has_stock else None) for i, items in columns]

    def _tensors(self, each: Sequence[Any], stock: Any) -> Tensor:
        parts = [samples_of(x)[0] if type(x) is PaddedTensor else x for x in each]
        sources = list(self.batches.values())
        dims = {x._layout.batch_dim for x in each if type(x) is PaddedTensor}
        d = dims.pop() if len(dims) == 1 else None
        if d is None and parts[0].dim():
            alike = [x._layout.batch_dim for x in sources if x.dim() == parts[0].dim()]
            d = next(
                (
                    d
                    for d in (*alike, 0)
                    if d is not None and all(x.shape[d : d + 1] == (1,) for x in parts)
                ),
                None,
            )
        if (
            d is None
            and PaddedTensor not in map(type, each)
            and len(each) > 1
            and getattr(stock, "shape", parts[0].shape) == parts[0].shape
            and _are_equal(parts)
        ):
            return parts[0]
        result = joined(parts, d, [*sources, self.spare], self.samples, _may_be_padded, stock=stock)
        for key, own in self.parts.items():
            if any(map(is_alias, parts, map(stored, own))):
                return undecided(result, self.batches[key])
        return result

    def write_back(self) -> None:
        for key, x in self.batches.items():
            parts = list(map(stored, self.parts[key]))
            if list(map(version_of, parts)) != self.versions[key]:
                if any(y is not x and is_alias(y._data, x._data) for y in self.batches.values()):
                    refuse("it writes to an argument that is a view of another")
                links = [y._link for y in self.known.values() if getattr(y, "_link", None)]
                before_write(x)
                x._data.copy_(packed(parts, x._layout, x._batch, x._batch.each_sample()))
                after_write(x)
                for link in links:
                    link.accept(x)


def _padded(lists: list[list[Any]]) -> list[list[Any]]:
    """Lists with an entry per chunk or step, which the model returns, are padded as tensors are."""
    blanks = [torch.zeros_like(x) if isinstance(x, Tensor) else x for x in max(lists, key=len)]
    return [[*own, *blanks[len(own) :]] for own in lists]


def _is_new(x: Any) -> bool:
    """For a batch of one, whose results cannot be told from shared values by comparing."""
    if isinstance(x, nn.Module | nn.Parameter):
        return False
    return isinstance(x, Tensor | tuple | list | dict) or bool(reachable([x]).tensors)


def _may_be_padded(size: Size, extent: int) -> bool:
    """Whether a stride could have given samples of these lengths one size."""
    return (max(size.each) - min(size.each)) * extent <= max(size.each)


def _are_equal(parts: Sequence[Tensor]) -> bool:
    first = parts[0]
    return all(
        not x.requires_grad
        and x.shape == first.shape
        and bool(((x == first) | (x != x) & (first != first)).all())
        for x in parts
    )


def sample_by_sample(run: Run, call: Call) -> Any:
    state = Snapshot([*call.values(), *context_values()], run, is_shared=False)
    try:
        return _each(run, call, state)
    finally:
        state.close()


class _Outcome(NamedTuple):
    """What one sample's run has returned, and what it has left in containers and tensors, by id."""

    output: Any
    changes: dict[int, Any]
    writes: dict[int, tuple[Tensor, Tensor]]


def _outcome(
    run: Run, call: Call, state: Snapshot, holders: list[Any], own: Callable[[Any], Any]
) -> _Outcome:
    changed = None
    try:
        for container, old in holders:
            _replace(container, old, own)
        call, run.alone = call.with_arguments(list(map(own, call.arguments()))), True
        output = call.run()
        if run.refusal is not None:
            raise Split
        changed = state.changed()
        with overrides_ignored():
            writes = {key: (x, x.detach().clone()) for key, (x, *_) in state.saved.items()}
        return _Outcome(
            output, {id(container): contents(container) for container, _ in changed}, writes
        )
    finally:
        run.alone = False
        state.restore(changed)


def _same_tensors(a: Any, b: Any) -> bool:
    first, second = ([stored(x).detach() for x in reachable([value]).tensors] for value in (a, b))
    return len(first) == len(second) and all(map(_are_equal, zip(first, second, strict=True)))


def _each(run: Run, call: Call, state: Snapshot) -> Any:
    given = reachable([x for x in call.arguments() if not isinstance(x, nn.Module)])
    if not given.sizes and PaddedTensor not in map(type, given.tensors):
        refuse("none of its arguments is a batch")
    batch = batch_in([*given.tensors, *given.sizes]).resized(())
    sizes = [size for x in given.tensors if type(x) is PaddedTensor for size in x._batch.sizes]
    spare = next((size for size in (*sizes, *given.sizes) if size.has_spare), None)
    samples = _Samples(state.tensors, batch, spare)
    _require_no_rows(call, batch.count)
    holders = [
        (c, old) for c, old in state.containers if any(map(_may_hold, {*map(type, _items(old))}))
    ]
    outcomes = [_outcome(run, call, state, holders, samples.own(n)) for n in range(batch.count)]
    outputs, changes, writes = zip(*outcomes, strict=True)
    stock = _Outcome(None, {}, {})
    if spare is not None:  # no sample shows the shapes that the stock batch has
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            stock = _outcome(run, call, state, holders, samples.stock())

    # The largest sample's writes stay. Another's may differ only if the next call would not notice.
    kept = writes[samples.largest]
    other = next((n for n, own in enumerate(writes) if not _same_tensors(own, kept)), None)
    if other is not None:
        for x, values in kept.values():
            before_write(x)
            overwrite(x, values)
        again = _outcome(run, call, state, holders, _Samples(state.tensors, batch).own(other))
        is_given = any(is_alias(x, y) for x, _ in kept.values() for y in map(stored, given.tensors))
        is_scratch = bool(kept) and not is_given and _same_tensors(again.writes, writes[other])
        if not (is_scratch and _same_tensors(again.output, outputs[other])):
            refuse("it leaves a different value for each sample in a buffer or a plain argument")
    ends = []
    is_changed = {key for change in changes for key in change}
    for container, old in state.containers:
        if id(container) in is_changed:
            each = [change.get(id(container), old) for change in changes]
            is_given = any(container is own for own in given.containers)
            ends.append(
                (
                    container,
                    _joined_state(
                        samples, each, None if is_given else old, stock.changes.get(id(container))
                    ),
                )
            )
    samples.known |= {(id(c),) * len(outputs): c for c, _ in state.containers}
    samples.pads_lists = len(run.modules) == 1
    output = samples.join(outputs, stock.output)
    samples.write_back()
    for container, end in ends:
        put(container, end)
    with overrides_ignored():
        for x, values in kept.values():
            overwrite(x, values)
    return output


def _items(held: Any) -> Any:
    return held.values() if type(held) is dict else held


def _replace(container: Any, old: Any, own: Callable[[Any], Any]) -> None:
    items = list(_items(old))
    new = list(map(own, items))
    if any(a is not b for a, b in zip(new, items, strict=True)):
        put(container, dict(zip(old, new, strict=True)) if type(old) is dict else new)


def _require_no_rows(call: Call, count: int) -> None:
    """A plain argument is the same for all samples, so it must not have a row for each."""
    names = [*[f"{i + 1}" for i in range(len(call.args))], *map(repr, call.kwargs)]
    for name, value in zip(names, call.arguments(), strict=True):
        found = [] if isinstance(value, nn.Module) else reachable([value]).tensors
        has_rows = any(type(x) in (Tensor, MayBeIndex) and x.shape[:1] == (count,) for x in found)
        has_rows |= type(value) is list and len(value) == count and not found
        if has_rows and count > 1:
            refuse(
                f"its argument {name} is plain, and may have a row for each sample",
                "If it has, pass it and the input through pad or as_padded.",
            )


def _joined_state(samples: _Samples, each: list[Any], old: Any, stock: Any) -> Any:
    """A container's contents after the call, from each sample's.

    `old` has those before it, if it is the module's own. Plain tensors that the samples leave
    there are a cache, which keeps the largest sample's.
    """
    if type(old) is dict:
        new = [x for end in each for key, x in end.items() if x is not old.get(key)]
        if IntTotal in map(type, new):
            refuse(COUNTS)
        kinds = set(map(type, reachable(new).tensors))
        if kinds and PaddedTensor not in kinds:
            return each[samples.largest]
    return samples.join_contents(each, stock)
