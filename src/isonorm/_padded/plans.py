"""What a rule is given, and the descriptions that it can return.

An operation means the loop over the samples. A rule only says which faster way equals that loop.
It sees stand-ins that hold no lengths, so its answer serves every batch. If it returns None, the
operation runs as the loop.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from isonorm._core.devices import stream_of

from .batch import Block
from .calls import Arguments, Function, Keywords
from .expression import Formula
from .layout import Dim, Layout, constant_of, is_ordinary
from .packing import mask_of
from .size import Size
from .tensor import PaddedTensor

# A plan: it takes the function, its arguments, and the values in their slots.
Step: TypeAlias = Callable[[Function, Arguments, Keywords, list[Any]], Any]
Labels: TypeAlias = Sequence[Hashable]


@dataclass(frozen=True)
class Var:
    """Stands for a `Size`: a padded axis of an operand, or an argument. Equal ones compare equal.

    Attributes:
        number: Which of the call's distinct sizes it is.
        slot: The tensor or the argument that has it.
        axis: Its place among the axes of that tensor.
        joined: As that of a `Size`.
        factors: If it is a number times some axes of the first tensor: that, and their places.
    """

    number: int
    slot: int = field(compare=False)
    axis: int | None = field(default=None, compare=False)
    joined: bool = field(default=False, compare=False)
    factors: Dim = field(default=(), compare=False)

    def size_in(self, values: Sequence[Any]) -> Size:
        value = values[self.slot]
        return value.own() if self.axis is None else value._batch.sizes[self.axis]


@dataclass(frozen=True, eq=False)
class Operand:
    """Stands for a tensor. A plain one has no layout."""

    slot: int
    dims: tuple[Dim, ...]
    layout: Layout | None = None

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def width(self) -> int:
        """The number of values, for each position if it is padded."""
        return constant_of(tuple(factor for dim in self.dims for factor in dim))

    def size(self, d: int) -> int | None:
        return self.dims[d][0] if is_ordinary(self.dims[d]) else None


@dataclass
class Call:
    """What a rule knows besides the arguments."""

    name: str
    count: int  # of samples
    operands: list[Operand]


class Group(NamedTuple):
    """The samples that one padded call gets: each operand's slot, value and block."""

    slots: list[int]
    operands: list[PaddedTensor]
    blocks: list[Block]

    def is_padded(self, x: Operand) -> bool:
        return x.slot in self.slots and self.blocks[self.slots.index(x.slot)].is_padded

    def table(self, x: Operand, key: Hashable, build: Callable[[], Tensor]) -> Tensor:
        """What `build` returns, once for this block of this operand."""
        i = self.slots.index(x.slot)
        return self.operands[i]._batch.table((self.operands[i]._layout, self.blocks[i], key), build)

    def mask(self, x: Operand, device: torch.device) -> Tensor:
        """True at the valid positions of an operand."""
        i = self.slots.index(x.slot)
        own = self.operands[i]
        return self.table(
            x, stream_of(device), lambda: mask_of(own._layout, own._batch, self.blocks[i], device)
        )


@dataclass
class Aligned:
    """An operation whose dimensions line up by their labels, as those of `einsum` do.

    It keeps the positions along a label apart, unless the label is `along` or no result has it.
    None is a label that stands once.

    Attributes:
        operands: Each tensor or `Size` that may be padded, with the label of each dimension.
        result: The labels of every tensor that it returns, unless `results` has those of each.
        along: The labels along which it works.
        leading: If operands broadcast from the right, the labels that they may lack on the left.
        fill: A value for the padding with which a padded call gives each sample its own result.
        fills: For some operands, another value.
        padded: The padded call, if it must know the `Group`, which it is given first.
        resize: For a label whose size changes, the new size from the old.
        joins: Whether it is right on packed data if it works along the batch and all padded axes.
        picks: Whether, along the batch, it only hands out the samples.
        may_copy: Whether the strides decide if it returns a view or a copy.
        is_activation: Whether it makes a new value from each value of its one operand.
        once: Whether it must be one call, as a collective must.
        cannot_compile: Whether, for these operands, a compiler fails at dynamic sizes.
        call: The call on plain tensors, if that is not the function itself.
        shortcut: Is asked first, with the call's arguments, and may return the result.
        work: The multiply-adds for each combination of the padded positions.
        setup: The multiply-adds that one more call costs beyond the usual.
    """

    operands: Sequence[tuple[Operand | Var, Labels]]
    result: Labels = ()
    results: Sequence[Labels] = ()
    along: Sequence[Hashable] = ()
    leading: Labels | None = None
    fill: float | None = None
    fills: dict[Operand, float] = field(default_factory=dict)
    padded: Function | None = None
    resize: dict[Hashable, Formula] = field(default_factory=dict)
    joins: bool = False
    picks: bool = False
    may_copy: bool = False
    is_activation: bool = False
    once: bool = False
    cannot_compile: Callable[[list[Tensor]], bool] = lambda tensors: False
    call: Function | None = None
    shortcut: Function | None = None
    work: int = 0
    setup: int = 0


@dataclass
class Regrouped:
    """A reshape: the factors of `source`, in their order, as other dimensions."""

    dims: Sequence[Dim]
    source: Operand
    is_view: bool  # whether it is one even where the data must be copied


@dataclass
class Composite:
    """An operation that is written with others. `call` gets the function and its arguments."""

    call: Function


Description: TypeAlias = Aligned | Regrouped | Composite | None
