"""What the labels of an `Aligned` description say: which axes a call has, and who lacks which."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ..batch import Batch
from ..calls import Arguments, Function, Keywords, with_values
from ..errors import refuse
from ..layout import BATCH, Dim, Layout, has_batch, is_ordinary, layout_of, numbered, padded_factors
from ..plans import Aligned, Labels, Operand, Step, Var
from ..size import Size
from ..tensor import PaddedTensor, batch_in, wrapped
from .lining_up import lined_up
from .loop import check_positions, per_sample

_Key = tuple[Hashable, int]  # a padded axis of the call: its label, and its place in the dimension
SAMPLES = "samples"  # the label of a batch dimension that is added for the call


class Form(NamedTuple):
    """A layout that an operand or a result takes, and how to find its batch."""

    dims: tuple[Dim | None, ...]  # None for an ordinary dimension whose size the result shows
    order: list[int]  # the number of each padded axis, from the left
    keys: list[_Key]
    batch: Callable[[list[Any]], Batch]

    def layout(self, sizes: Sequence[int] = ()) -> Layout:
        dims = [dim or (int(sizes[d]),) for d, dim in enumerate(self.dims)]
        return numbered(dims, self.order)


class Converter(NamedTuple):
    slot: int
    layout: Layout | None
    batch: Callable[[list[Any]], Batch] | None
    axes: Sequence[int]

    def __call__(self, values: list[Any], inner: bool | None = None) -> PaddedTensor | None:
        assert self.layout is not None
        assert self.batch is not None
        x = values[self.place]
        if type(x) is PaddedTensor and x._layout is self.layout:
            return x
        batch = self.batch(values)
        if type(x) is Size:
            x = wrapped(x.tensor(), layout_of(()), batch.resized(()))
        data = lined_up(x, self.layout, batch, self.axes, inner)
        return None if data is None else wrapped(data, self.layout, batch)

    @property
    def place(self) -> int:
        return self.slot if self.slot >= 0 else ~self.slot


class Planner:
    def __init__(self, description: Aligned, target: Operand | None) -> None:
        self.description, self.target = description, target
        self.operands = [
            (_as_operand(x), [object() if label is None else label for label in labels])
            for x, labels in description.operands
        ]
        self.held: dict[Hashable, Dim] = {}
        self.clashes: list[Dim] = []
        for x, labels in self.operands:
            for label, dim in zip(labels, x.dims, strict=True):
                if not is_ordinary(dim) and self.held.setdefault(label, dim) != dim:
                    self.clashes += dim, self.held[label]
        self.batch_labels = [label for label, dim in self.held.items() if has_batch(dim)]
        self.results = list(description.results or [description.result])
        kept = {label for labels in self.results for label in labels or ()}
        self.mixed = [x for x in self.held if x in description.along or x not in kept]

    def keys(self, labels: Labels) -> list[_Key]:
        dims = [(label, self.held.get(label, ())) for label in labels]
        return [(label, i) for label, dim in dims for i, f in enumerate(dim) if type(f) is Var]

    def own_keys(self, x: Operand, labels: Labels) -> list[_Key]:
        """The padded axes of an operand, in the order of its rows."""
        pairs = zip(labels, x.dims, strict=True)
        found = {f.axis: (a, i) for a, dim in pairs for i, f in enumerate(dim) if type(f) is Var}
        return [found[k] for k in range(len(found))]

    def batch_finder(self, sizes: list[Var]) -> Callable[[list[Any]], Batch]:
        for x, _ in self.operands:
            own = sorted(padded_factors(x.dims), key=lambda size: size.axis)
            if x.layout is not None and x.slot >= 0 and own == sizes:
                return lambda values, slot=x.slot: values[slot]._batch  # type: ignore[misc]
        return lambda values: batch_in(values).resized([size.size_in(values) for size in sizes])

    def result_form(self, labels: Labels, keys: list[_Key] | None = None) -> Form:
        keys = self.keys(labels) if keys is None else keys
        order = [keys.index(key) for key in self.keys(labels)]
        batch = self.batch_finder([self.held[label][i] for label, i in keys])
        return Form(tuple(map(self.held.get, labels)), order, keys, batch)

    def converter(
        self, x: Operand, labels: Labels, filled: Sequence[Hashable], keys: list[_Key] | None = None
    ) -> "Converter":
        """Brings `x` to a form with the `filled` labels, and those where its size is not 1."""
        added = [label for label in self.description.leading or () if label not in labels]
        dims: list[Dim] = [*[(1,)] * len(added), *x.dims]
        all_labels = [*added, *labels]
        for d, label in enumerate(all_labels):
            if label in self.held and is_ordinary(dims[d]) and (label in filled or dims[d] != (1,)):
                dims[d] = self.held[label]
        if not filled:
            all_labels, dims = list(labels), dims[len(added) :]
        if x.layout is None and all(map(is_ordinary, dims)):
            return Converter(x.slot, None, None, ())
        pairs = zip(all_labels, dims, strict=True)
        sizes = {(a, i): f for a, dim in pairs for i, f in enumerate(dim) if type(f) is Var}
        own = self.own_keys(x, labels)
        keys = keys or (own if len(own) == len(sizes) else list(sizes))
        layout = numbered(dims, list(map(keys.index, sizes)))
        batch = self.batch_finder([sizes[key] for key in keys])
        return Converter(x.slot, layout, batch, list(map(keys.index, own)))

    def show_samples(self) -> None:
        """Give operands that have no batch dimension one, on the left."""
        leading = [SAMPLES, *(self.description.leading or ())]
        self.description = dataclasses.replace(self.description, leading=leading)
        self.held[SAMPLES], self.batch_labels = (BATCH,), [SAMPLES]


def _as_operand(x: Operand | Var) -> Operand:
    """A `Size` counts as a tensor of rank 0. A negative slot marks it."""
    return x if isinstance(x, Operand) else Operand(~x.slot, (), layout_of(()))


def as_loop(planner: Planner) -> Step:
    """The function itself on each sample. Plain operands that line up are cut first."""
    converters = [planner.converter(x, labels, ()) for x, labels in planner.operands if x.slot >= 0]
    label = planner.batch_labels[0] if planner.batch_labels else SAMPLES
    dims = [list(x).index(label) if x and label in x else None for x in planner.results]
    target = planner.target

    def step(function: Function, args: Arguments, kwargs: Keywords, values: list[Any]) -> Any:
        check_positions(function, args, kwargs)
        own = list(values)
        for convert in converters:
            x = None if convert.layout is None else convert(values)
            if x is not None and x is not values[convert.slot]:
                if target is not None and target.slot == convert.slot:
                    if type(values[convert.slot]) is PaddedTensor and _is_one_sample(x):
                        continue
                    refuse(_WRITES, "Start from torch.zeros_like(x), or write it out of place.")
                own[convert.slot] = x
        return per_sample(function, *with_values(args, kwargs, own), dims if dims[1:] else dims[0])

    return step


_WRITES = "each sample's own values are written to a tensor that lacks the batch or its padding"


def _is_one_sample(x: PaddedTensor) -> bool:
    return x._batch.is_uniform and x._layout.batch_dim is not None
