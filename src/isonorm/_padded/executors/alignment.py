"""What the labels of an `Aligned` description say about a call, for the executors that run it."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..batch import Batch
from ..calls import Arguments, Function, Keywords, Values, with_values
from ..errors import refuse
from ..layout import (
    BATCH,
    Dim,
    Layout,
    has_batch_axis,
    is_ordinary,
    layout_of,
    numbered,
    padded_factors,
)
from ..plans import Aligned, Labels, Operand, Step, Var
from ..size import Size
from ..tensor import PaddedTensor, batch_in, from_data
from .lining_up import lined_up
from .loop import check_positions, per_sample

# A padded axis of the call: the label of its dimension, and its index among that one's factors.
CallAxis: TypeAlias = tuple[Hashable, int]
# For each slot, the position or keyword of its argument. A call with a list of tensors has none.
Locations: TypeAlias = Mapping[int, int | str]
# A plan holds no lengths, so it finds each batch that it needs from the call's values.
BatchFinder: TypeAlias = Callable[[list[Any]], Batch]
_SAMPLES = "samples"  # the label of a batch dimension that is added for the call


class ResultLayout(NamedTuple):
    """What is known of a result before the call."""

    dims: tuple[Dim | None, ...]  # None for an ordinary dimension, whose size the call shows
    order: list[int]  # for each padded factor from the left, its index in `axes`
    axes: list[CallAxis]  # in the order of the rows
    batch: BatchFinder

    def with_shape(self, shape: Sequence[int]) -> Layout:
        dims = [dim or (int(shape[d]),) for d, dim in enumerate(self.dims)]
        return numbered(dims, self.order)


class Converter(NamedTuple):
    """Repeats or cuts the value in `slot` to `layout`. It returns None if the sizes do not fit."""

    slot: int
    layout: Layout
    batch: BatchFinder
    axes: Sequence[int]  # as for `lined_up`

    def __call__(self, values: Values, rows_inner: bool | None = None) -> PaddedTensor | None:
        x = values[self.slot]
        if type(x) is PaddedTensor and x._layout is self.layout:
            return x
        batch = self.batch(values)
        if type(x) is Size:
            x = from_data(x.tensor(), layout_of(()), batch.resized(()))
        data = lined_up(x, self.layout, batch, self.axes, rows_inner)
        return None if data is None else from_data(data, self.layout, batch)


class Alignment:
    """Which labels hold the batch and the padded axes, and which operands lack them.

    Attributes:
        target: The operand that the call writes, if any.
        operands: Each with its labels. A `Size` counts as a batch of rank 0.
        size_slots: The slots of the operands that are `Size`s.
        varying: The factors of each label that holds the batch or a padded axis.
        clashes: Pairs of such dimensions that share a label, but differ.
        batch_labels: The varying labels that hold the batch.
        mixed: The varying labels along which the call mixes values.
    """

    def __init__(self, description: Aligned, target: Operand | None) -> None:
        self.description, self.target, self.leading = description, target, description.leading
        self.size_slots = {x.slot for x, _ in description.operands if isinstance(x, Var)}
        self.operands = [
            (
                x if isinstance(x, Operand) else Operand(x.slot, (), layout_of(())),
                [object() if label is None else label for label in labels],
            )
            for x, labels in description.operands
        ]
        self.varying: dict[Hashable, Dim] = {}
        self.clashes: list[Dim] = []
        for x, labels in self.operands:
            for label, dim in zip(labels, x.dims, strict=True):
                if not is_ordinary(dim) and self.varying.setdefault(label, dim) != dim:
                    self.clashes += dim, self.varying[label]
        self.batch_labels = [label for label, dim in self.varying.items() if has_batch_axis(dim)]
        self.results = list(description.results or [description.result])
        kept = {label for labels in self.results for label in labels or ()}
        self.mixed = [x for x in self.varying if x in description.along or x not in kept]

    def add_batch_dim(self) -> bool:
        """For operands without a batch dimension: add one on the left, if the call allows it."""
        if self.leading is None:
            return False
        self.leading = [_SAMPLES, *self.leading]
        self.varying[_SAMPLES], self.batch_labels = (BATCH,), [_SAMPLES]
        return True

    def axes(self, labels: Iterable[Hashable]) -> list[CallAxis]:
        """The padded axes in the dimensions with these labels, from the left."""
        dims = [(label, self.varying.get(label, ())) for label in labels]
        return [(label, i) for label, dim in dims for i, f in enumerate(dim) if type(f) is Var]

    def axes_of(self, x: Operand, labels: Labels) -> list[CallAxis]:
        """The padded axes of an operand, in the order of its rows."""
        pairs = zip(labels, x.dims, strict=True)
        found = {f.axis: (a, i) for a, dim in pairs for i, f in enumerate(dim) if type(f) is Var}
        return [found[k] for k in range(len(found))]

    def is_cut(self, x: Operand, labels: Labels) -> bool:
        """Whether `x` has an ordinary dimension, not of size 1, under a varying label."""
        pairs = zip(labels, x.dims, strict=True)
        return any(a in self.varying and is_ordinary(dim) and dim != (1,) for a, dim in pairs)

    def differing_operands(self) -> list[tuple[Operand, list[Hashable]]]:
        """Those of which each sample has its own: the batches, and the plain ones that are cut."""
        return [(x, labels) for x, labels in self.operands if x.layout or self.is_cut(x, labels)]

    def batch_finder(self, sizes: list[Var]) -> BatchFinder:
        """For the batch with these padded axes. It is quickest if an operand has it."""
        for x, _ in self.operands:
            axes = sorted(padded_factors(x.dims), key=lambda size: size.axis)
            if x.layout is not None and x.slot not in self.size_slots and axes == sizes:
                slot = x.slot
                return lambda values: values[slot]._batch
        return lambda values: batch_in(values).resized([size.size_in(values) for size in sizes])

    def result_layout(self, labels: Labels, axes: list[CallAxis]) -> ResultLayout:
        order = list(map(axes.index, self.axes(labels)))
        batch = self.batch_finder([self.varying[label][i] for label, i in axes])
        return ResultLayout(tuple(map(self.varying.get, labels)), order, axes, batch)

    def converter(
        self, x: Operand, labels: Labels, repeated: Labels = (), axes: Sequence[CallAxis] = ()
    ) -> Converter:
        """It cuts `x` wherever that lines up with a varying label, and expands it along `repeated`.

        `axes` gives the order of the rows, if that matters.
        """
        added = [label for label in self.leading or () if repeated and label not in labels]
        all_labels = [*added, *labels]
        dims: list[Dim] = [*[(1,)] * len(added), *x.dims]
        for d, label in enumerate(all_labels):
            is_converted = is_ordinary(dims[d]) and (label in repeated or dims[d] != (1,))
            if label in self.varying and is_converted:
                dims[d] = self.varying[label]
        pairs = zip(all_labels, dims, strict=True)
        sizes = {(a, i): f for a, dim in pairs for i, f in enumerate(dim) if type(f) is Var}
        old_axes = self.axes_of(x, labels)
        axes = axes or (old_axes if len(old_axes) == len(sizes) else list(sizes))
        layout = numbered(dims, list(map(axes.index, sizes)))
        batch = self.batch_finder([sizes[axis] for axis in axes])
        return Converter(x.slot, layout, batch, list(map(axes.index, old_axes)))


def as_loop(alignment: Alignment) -> Step:
    """The function itself on each sample. Plain operands that line up are cut first."""
    converters = [
        alignment.converter(x, labels)
        for x, labels in alignment.differing_operands()
        if x.slot not in alignment.size_slots
    ]
    label = alignment.batch_labels[0] if alignment.batch_labels else _SAMPLES
    dims = [list(x).index(label) if x and label in x else None for x in alignment.results]
    target = alignment.target

    def step(function: Function, args: Arguments, kwargs: Keywords, values: Values) -> object:
        check_positions(function, args, kwargs)
        converted = list(values)
        for convert in converters:
            old, new = values[convert.slot], convert(values)
            if new is None or new is old:
                continue
            if target is None or target.slot != convert.slot:
                converted[convert.slot] = new
                continue
            is_uniform = new._batch.is_uniform and new._layout.batch_dim is not None
            if type(old) is not PaddedTensor or not is_uniform:
                refuse(
                    "each sample's own values are written to a tensor that lacks the batch or its "
                    "padding",
                    "Start from torch.zeros_like(x), or write it out of place.",
                )
        args, kwargs = with_values(args, kwargs, converted)
        return per_sample(function, args, kwargs, dims if dims[1:] else dims[0])

    return step
