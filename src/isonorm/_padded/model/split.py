"""Run a method on one sample after the other, each from the state before the call.

Afterwards the model is left as after one call: the samples' changes to its containers are joined
as their outputs are, and its tensors keep what the largest sample has written.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from isonorm._internals.modes import overrides_ignored
from isonorm._internals.tensors import is_alias

from ..containers import Contents, contents, put, reachable, values_of, with_items
from ..context import Run
from ..errors import COUNTS, Split, refuse
from ..indices import MayBeIndex
from ..size import Count, IntTotal, Shape, Size, shape_of
from ..tensor import PaddedTensor, batch_in
from ..views import before_write, stored
from .call import Call
from .samples import Pick, Samples, are_equal
from .snapshot import Snapshot, overwrite


class _Outcome(NamedTuple):
    """What one sample's run has returned, and what it has left in containers and tensors, by id."""

    output: object
    changes: dict[int, Contents]
    writes: dict[int, tuple[Tensor, Tensor]]  # a tensor, and a copy of its new values


def sample_by_sample(run: Run, call: Call) -> object:
    with contextlib.closing(Snapshot(call, run, is_shared=False)) as snapshot:
        return _SplitCall(run, call, snapshot).result()


class _SplitCall:
    def __init__(self, run: Run, call: Call, snapshot: Snapshot) -> None:
        self.run, self.call, self.snapshot = run, call, snapshot
        self.given = given = reachable(x for x in call.arguments() if not isinstance(x, nn.Module))
        if not given.sizes and not given.batches:
            refuse("none of its arguments is a batch")
        batch = batch_in([*given.tensors, *given.sizes]).resized(())
        sizes = [size for x in given.batches for size in x._batch.sizes]
        spare = next((size for size in (*sizes, *given.sizes) if size.has_extra_padding), None)
        self.samples = Samples(snapshot.tensors, batch, spare)
        _require_no_rows(call, batch.count)
        # The containers that may hold a batch or a size, where each sample must find its own.
        self.holders = [
            (container, old)
            for container, old in snapshot.containers
            if any(map(_may_vary, {*map(type, values_of(old))}))
        ]

    def result(self) -> object:
        samples = self.samples
        outcomes = [self._outcome(samples.sample(n)) for n in range(samples.batch.count)]
        stock = _Outcome(None, {}, {})
        if samples.spare is not None:  # no sample shows the shapes that the stock batch has
            with contextlib.suppress(RuntimeError, IndexError, ValueError):
                stock = self._outcome(samples.padded_sample())
        self._require_harmless_writes(outcomes)

        changed = {key for outcome in outcomes for key in outcome.changes}
        new_contents = [
            (container, self._joined_contents(container, old, outcomes, stock))
            for container, old in self.snapshot.containers
            if id(container) in changed
        ]
        for container, _ in self.snapshot.containers:
            samples.keep(container)
        samples.pads_lists = len(self.run.modules) == 1
        output = samples.join([outcome.output for outcome in outcomes], stock.output)

        # Nothing is changed before here, since joining may refuse.
        samples.write_back()
        for container, new in new_contents:
            put(container, new)
        with overrides_ignored():
            for x, values in outcomes[samples.largest].writes.values():
                overwrite(x, values)
        return output

    def _outcome(self, pick: Pick) -> _Outcome:
        """Run the method on one sample, and restore the snapshot."""
        run, snapshot, changed = self.run, self.snapshot, None
        try:
            for container, old in self.holders:
                new = [_picked(pick, x) for x in values_of(old)]
                if any(a is not b for a, b in zip(new, values_of(old), strict=True)):
                    put(container, dict(zip(old, new, strict=True)) if type(old) is dict else new)
            call = self.call.with_arguments([_picked(pick, x) for x in self.call.arguments()])
            run.alone = True
            output = call.run()
            if run.refusal is not None:  # the method has caught the exception
                raise Split
            changed = snapshot.changed()
            with overrides_ignored():
                writes = {key: (x, x.detach().clone()) for key, (x, *_) in snapshot.saved.items()}
            changes = {id(container): contents(container) for container, _ in changed}
            return _Outcome(output, changes, writes)
        finally:
            run.alone = False
            snapshot.restore(changed)

    def _require_harmless_writes(self, outcomes: list[_Outcome]) -> None:
        """The largest sample's writes stay. Another's may differ only in a scratch buffer.

        So that sample runs again after the largest one's writes, and must come out the same.
        """
        kept = outcomes[self.samples.largest].writes
        n = next((n for n, x in enumerate(outcomes) if not _same_tensors(x.writes, kept)), None)
        if n is None:
            return
        for x, values in kept.values():
            before_write(x)
            overwrite(x, values)
        again = self._outcome(Samples(self.snapshot.tensors, self.samples.batch).sample(n))
        arguments = self.given.tensors
        is_argument = any(is_alias(x, stored(y)) for x, _ in kept.values() for y in arguments)
        is_scratch = kept and not is_argument and _same_tensors(again.writes, outcomes[n].writes)
        if not (is_scratch and _same_tensors(again.output, outcomes[n].output)):
            refuse("it leaves a different value for each sample in a buffer or a plain argument")

    def _joined_contents(
        self, container: object, old: Contents, outcomes: list[_Outcome], stock: _Outcome
    ) -> Contents:
        """Plain tensors that the samples leave in the model are a cache. It keeps the largest's."""
        each = [outcome.changes.get(id(container), old) for outcome in outcomes]
        if type(old) is dict and not any(container is x for x in self.given.containers):
            entries = [entry for own in each if type(own) is dict for entry in own.items()]
            new = [x for key, x in entries if x is not old.get(key)]
            if IntTotal in map(type, new):
                refuse(COUNTS)
            found = reachable(new)
            if found.tensors and not found.batches:
                return each[self.samples.largest]
        return self.samples.join_contents(each, stock.changes.get(id(container)))


@functools.lru_cache(maxsize=1024)
def _may_vary(kind: type) -> bool:
    return issubclass(kind, (PaddedTensor, Size, Count, tuple, slice))


def _picked(pick: Pick, value: Any) -> object:
    """`pick` of a value, or of each in a tuple or a slice. Other containers change in place."""
    kind = type(value)
    if kind is Shape or kind is torch.Size:
        return shape_of([pick(size) for size in value])
    if kind is slice:
        return slice(*map(pick, (value.start, value.stop, value.step)))
    if issubclass(kind, tuple):
        return with_items(value, [_picked(pick, item) for item in value])
    return pick(value)


def _same_tensors(a: object, b: object) -> bool:
    first, second = ([stored(x).detach() for x in reachable([value]).tensors] for value in (a, b))
    return len(first) == len(second) and all(map(are_equal, zip(first, second, strict=True)))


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
