"""The values of a graph's sizes for one batch, and whether the graph is right for them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from ..batch import Batch, batch_of
from ..calls import mapped
from ..expression import Expression
from ..size import Size
from ..traced import Trace


class UnfitBatchError(Exception):
    """The graph is not right for this batch. Nothing has run yet."""


def as_function(trace: Trace) -> Callable[..., tuple[Any, ...]]:
    """From one sample's lengths to the value of every expression, as straight Python code."""
    graph = fx.Graph()
    nodes = {id(x): graph.placeholder(f"length{k}") for k, x in enumerate(trace.variables)}
    graph.output(
        [x.evaluated(nodes, lambda f, *args: graph.call_function(f, args)) for x in trace.all]
    )
    return fx.GraphModule({}, graph).forward


class HostSizes:
    def __init__(self, trace: Trace, function: Callable[..., Any], given: Sequence[Size]) -> None:
        self._trace, self._count, self._batches = trace, len(given[0].each), dict[Any, Batch]()
        self._places = {id(x.places): y.places for x, y in zip(trace.inputs, given, strict=True)}
        self._padded = function(*[x.padded for x in given])
        self._columns = [*zip(*map(function, *[x.each for x in given]), strict=True)]

    def each(self, expression: Expression) -> tuple[Any, ...]:
        return self._columns[expression.number]

    def of(self, size: Size) -> Size:
        places = size.places and self._places[id(size.places)]
        return Size(self.each(size.each), self._padded[size.each.number], size.joined, places)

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
            places: Any = self._places[id(traced)]
            is_moved = traced.assumes_front and not places.is_front
            if is_moved or (traced.assumes_own_rows and places.rows is not None):
                raise UnfitBatchError("a plain tensor meets samples that do not start their rows")
            for name, *operands in traced.records:
                getattr(places, name)(*mapped(self.of, operands))
