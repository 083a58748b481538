"""Turn a captured graph into one on packed data, and run that. See Note [Compiling]."""

import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from isonorm._graph.own_calls import restore_own_calls
from isonorm._internals import dynamo
from isonorm._internals.dynamo import Backend, symbol_of
from isonorm._internals.modes import lowering
from isonorm._internals.tensors import is_alias, storage_id

from ..batch import Batch
from ..context import Run, current, running_in
from ..errors import PaddingError
from ..expression import Expression
from ..layout import Layout
from ..size import Size
from ..tensor import PaddedTensor, Total, from_data
from ..traced import Trace, TracedPlaces
from ..views import after_write, before_write, stored, undecided
from .host import HostSizes, UnfitBatchError
from .inputs import running, stand_ins
from .lookups import avoid_atomic_sums
from .operators import Operators


class _Result(NamedTuple):
    """How to build a result that is a batch. Its tensors are given as indices of the outputs."""

    data: int
    layout: Layout
    batch: Batch
    total: tuple[int, bool, bool] | None  # the fields of a `Total`
    source: int | None  # what it may be a view of, as an index into the inputs and then the results


class Graph:
    """What Dynamo calls in place of the captured graph. It returns batches, as the method does."""

    def __init__(self, backend: Backend, module: GraphModule, examples: list[object]) -> None:
        fakes = dynamo.examples_of(module)
        if any(type(x) is PaddedTensor for x in examples):
            raise PaddingError("it reads a batch that is no argument of its own")
        if next(module.children(), None) is not None:
            raise PaddingError("it has a checkpoint, an autograd.Function or another subgraph")
        (node,) = module.graph.find_nodes(op="call_function", target=stand_ins)
        self._lengths = [list(module.graph.nodes).index(x) for x in node.args[2]]
        sizes = [fakes[i].shape[1] for i in self._lengths]
        self._names = list(map(symbol_of, sizes))
        if "" in self._names or len({*self._names}) < len(sizes):
            raise PaddingError("it uses a size that differs between the samples as one number")
        self._symbols = {name: i for i, x in enumerate(fakes) if (name := symbol_of(x))}
        self._guards_hold, involved = dynamo.guards_on(sizes)
        if not involved <= {*self._symbols, *self._names}:
            raise PaddingError("it compares a sample's size with that of a tensor it does not use")
        restore_own_calls(module.graph)
        module.recompile()
        self.trace, self._written = Trace(), set[int]()
        self._results: list[_Result | int] = []
        packed = dynamo.retraced(functools.partial(self._on_batches, module), module)
        if torch.is_grad_enabled():
            avoid_atomic_sums(packed)
        self._totals, symbols = list[Expression](), []
        for each, total in self.trace.totals.items():
            if not dynamo.has_example(total):  # it is no size of an input
                self._totals.append(each)
                key = running.totals.key_for(self, each)
                example = running.totals[key]
                symbols.append(dynamo.as_input(packed, total, example, "totals", key))
        self._compiled = dynamo.compiled_by(backend, packed, [*examples, *symbols])

    def _on_batches(self, module: GraphModule, *inputs: Any) -> list[object]:
        """Run the captured graph through the rules, and note how to build its results."""
        trace, written, lengths = self.trace, set(), [inputs[i] for i in self._lengths]
        trace.operators = Operators(trace, lengths)
        run = Run(before_write=[lambda x, _: written.add(storage_id(x))])
        lowering.active = True
        try:
            with trace.active():
                for x, given in zip(lengths, running.inputs.sizes, strict=True):
                    size = trace.size(x[:, 0], x.shape[1], running.inputs.batches[0].device)
                    if given.places is not None:
                        TracedPlaces(size, given.places.is_plain)
                own = dict(zip(self._names, trace.inputs, strict=True))
                if rows := symbol_of(lengths[0].shape[0]):
                    own.setdefault(rows, trace.batch().length)
                with running_in(run):
                    results = module(*[own.get(symbol_of(x), x) for x in inputs])
                outputs: list[object] = []
                self._results = [self._described(x, outputs, [*inputs, *results]) for x in results]
        finally:
            lowering.active = False
        self._written = {
            i for i, x in enumerate(inputs) if isinstance(x, Tensor) and storage_id(x) in written
        }
        return outputs

    def _described(self, x: object, outputs: list[object], others: list[object]) -> _Result | int:
        """Adds the tensors of `x` to `outputs`. A plain result is described by its index there."""

        def number(value: object) -> int:
            outputs.append(value)
            return len(outputs) - 1

        if type(x) is Size:
            raise PaddingError("it returns or stores a size of the batch")
        if type(x) is not PaddedTensor:
            return number(x)
        total = x._total and (number(x._total.value), *x._total[1:])
        sources = {storage_id(stored(y)) for y in _sources(x)}
        ids = [isinstance(y, Tensor) and storage_id(stored(y)) for y in others]
        source = next((i for i, own in enumerate(ids) if own in sources), None)
        return _Result(number(stored(x)), x._layout, x._batch, total, source)

    def __call__(self, *inputs: Any) -> list[Any]:
        given, run = running.inputs, current.run
        assert run is not None
        self._check_guards(inputs, given.sizes)
        sizes = running.totals.sizes(self)
        sizes.check()
        batches = {id(x._data): x for x in given.batches}
        written = [batches.get(id(inputs[i]), inputs[i]) for i in self._written]
        if PaddedTensor in map(type, written) and len(batches) > 1:
            raise UnfitBatchError("it writes to one of several batches, which may be views")
        for x in written if len(run.modules) > 1 else ():  # the caller may yet be split
            before_write(x)
        outputs = self._compiled(*inputs, *[sum(sizes.each(each)) for each in self._totals])
        for x in written:
            after_write(x)
        results = [_built(x, outputs, sizes) for x in self._results]
        for i, (x, y) in enumerate(zip(self._results, results, strict=True)):
            if type(x) is _Result and x.source is not None:
                source = [*inputs, *results][x.source]
                results[i] = undecided(y, batches.get(id(source), source))
            elif type(x) is _Result:
                y._link = next((z._link for z in given.batches if is_alias(z._data, y._data)), None)
        return results

    def _check_guards(self, inputs: Sequence[int], given: list[Size]) -> None:
        """Dynamo's guards on the padded sizes must hold for each sample's sizes too."""
        values = {name: inputs[i] for name, i in self._symbols.items()}
        for sample in {*zip(*[size.each for size in given], strict=True)}:
            if not self._guards_hold(values | dict(zip(self._names, sample, strict=True))):
                shown = " × ".join(map(str, sample))
                raise UnfitBatchError(f"a sample of size {shown} takes another path than the batch")


class Totals:
    """For one call, the number of packed rows of each batch that a graph computes.

    Those are inputs of the compiled graph, so Dynamo's guards read them, as `totals[key]`.
    """

    _known: ClassVar[dict[int, tuple[weakref.ref[Graph], Expression]]] = {}
    _keys = itertools.count()

    def __init__(self, given: list[Size]) -> None:
        self.sizes = functools.cache(lambda graph: HostSizes(graph.trace, given))

    def key_for(self, graph: Graph, each: Expression) -> int:
        key = next(self._keys)
        self._known[key] = weakref.ref(graph, lambda _: Totals._known.pop(key)), each
        return key

    def __getitem__(self, key: int) -> int:
        """At least 2, so that the guards pass. `HostSizes.check` then refuses a smaller total."""
        graph, each = self._known[key]
        return max(sum(self.sizes(graph()).each(each)), 2)


def _sources(x: Tensor) -> Iterator[Tensor]:
    while (link := getattr(x, "_link", None)) is not None:
        yield (x := link.source)


def _built(result: _Result | int, outputs: Sequence[Any], sizes: HostSizes) -> Any:
    if not isinstance(result, _Result):
        return outputs[result]
    x = from_data(outputs[result.data], result.layout, sizes.batch(result.batch))
    if result.total is not None:
        x._total = Total(outputs[result.total[0]], *result.total[1:])
    return x
