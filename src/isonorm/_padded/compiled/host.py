"""The values of a graph's sizes for one batch, and whether the graph is right for them."""

from collections.abc import Sequence
from typing import Any

from ..batch import Batch, batch_of
from ..calls import mapped
from ..expression import Expression
from ..size import Size
from ..traced import Trace


class UnfitBatchError(Exception):
    """The graph is not right for this batch. Nothing has run yet."""


class HostSizes:
    """Turns a trace's sizes and batches into real ones, from the sizes of the `given` inputs."""

    def __init__(self, trace: Trace, given: Sequence[Size]) -> None:
        self._trace, self._count, self._batches = trace, len(given[0].each), dict[Batch, Batch]()
        self._places = {id(x.places): y.places for x, y in zip(trace.inputs, given, strict=True)}
        self._padded = trace.evaluate(*[x.padded for x in given])
        self._columns = [*zip(*map(trace.evaluate, *[x.each for x in given]), strict=True)]

    def each(self, expression: Expression) -> tuple[Any, ...]:
        return self._columns[expression.number]

    def of(self, size: Size) -> Size:
        places = size.places and self._places[id(size.places)]
        return Size(
            self.each(size.each), self._padded[size.each.number], size.includes_batch, places
        )

    def batch(self, traced: Batch) -> Batch:
        if traced not in self._batches:
            self._batches[traced] = batch_of(self._count, list(map(self.of, traced.sizes)))
        return self._batches[traced]

    def check(self) -> None:
        """See Note [Right by construction]."""
        trace = self._trace
        for expression, truth in trace.assumptions.values():
            if not (all(self.each(expression)) if truth else not any(self.each(expression))):
                raise UnfitBatchError("a sample is too short or too long for the graph")
        for expression in trace.dims:
            each = self.each(expression)
            if min(each) < 0 or max(each) > self._padded[expression.number]:
                raise UnfitBatchError("a sample would be larger than the padded batch")
        if any(sum(self.each(expression)) < 2 for expression in trace.totals):
            raise UnfitBatchError("the batch has, or shrinks to, a single position")
        for traced in trace.places:
            places = self._places[id(traced)]
            assert places is not None
            is_moved = traced.assumes_front and not places.is_front
            if is_moved or (traced.assumes_own_rows and places.rows is not None):
                raise UnfitBatchError("a plain tensor meets samples that do not start their rows")
            for name, *operands in traced.records:
                getattr(places, name)(*mapped(self.of, operands))
