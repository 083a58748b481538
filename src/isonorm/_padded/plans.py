"""What a rule is given, and the descriptions that it can return.

An operation means the loop over the samples. A rule only says which faster way equals that loop.
It gets the call's arguments with an `Operand` for each tensor and a `Var` for each `Size`. These
hold no lengths, so its answer serves every batch. If it returns None, the operation is treated as
one that has no rule: see `executors/probe.py`.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from isonorm._core.devices import stream_key

from .batch import Block
from .calls import Arguments, Function, Keywords
from .expression import Formula
from .layout import Dim, Layout, constant_of, is_ordinary, padded_factors
from .packing import mask_of
from .size import Size
from .tensor import PaddedTensor

# A plan. It takes the function, its arguments, and the tensors and `Size`s among them, in order.
# A place in that last list is a *slot*.
Step: TypeAlias = Callable[[Function, Arguments, Keywords, list[Any]], Any]
Labels: TypeAlias = Sequence[Hashable]


@dataclass(frozen=True)
class Var:
    """Stands for a `Size`: a padded axis of an operand, or an argument. Equal ones compare equal.

    Attributes:
        number: Which of the call's distinct sizes it is.
        slot: That of the tensor or the argument that has it.
        axis: Its place among the padded axes of that tensor.
        includes_batch: Whether the batch size is a factor, as in N·T.
        factors: If it is a product such as 2·H·W, the number and then the places of the axes in
            the call's first `PaddedTensor`.
    """

    number: int
    slot: int = field(compare=False)
    axis: int | None = field(default=None, compare=False)
    includes_batch: bool = field(default=False, compare=False)
    factors: Dim = field(default=(), compare=False)

    def size_in(self, values: Sequence[Any]) -> Size:
        value = values[self.slot]
        return value.without_batch() if self.axis is None else value._batch.sizes[self.axis]


@dataclass(frozen=True, eq=False)
class Operand:
    """Stands for a tensor. Only a `PaddedTensor` has a layout."""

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

    @property
    def is_stacked(self) -> bool:
        """Whether it differs by sample, but has neither a batch dimension nor a padded one."""
        return self.layout is not None and self.layout.is_stacked

    @property
    def has_swapped_axes(self) -> bool:
        """Whether its padded axes are in another order than in its data, as after `x.mT`."""
        order = [factor.axis for factor in padded_factors(self.dims)]
        return order != sorted(order)

    def size(self, d: int) -> int | None:
        """None if the dimension is padded or holds the batch."""
        return self.dims[d][0] if is_ordinary(self.dims[d]) else None


@dataclass
class RuleContext:
    """What a rule knows besides the arguments."""

    name: str  # of the function
    count: int  # of samples
    operands: list[Operand]  # all tensors among the arguments


class PaddedBlock(NamedTuple):
    """The samples of one padded call: each operand's slot, whole batch, and block of samples."""

    slots: list[int]
    operands: list[PaddedTensor]
    blocks: list[Block]

    def is_padded(self, x: Operand) -> bool:
        return x.slot in self.slots and self.blocks[self.slots.index(x.slot)].is_padded

    def table(self, x: Operand, key: Hashable, build: Callable[[], Tensor]) -> Tensor:
        """What `build` returns, cached for this block of this operand."""
        i = self.slots.index(x.slot)
        return self.operands[i]._batch.table((self.operands[i]._layout, self.blocks[i], key), build)

    def mask(self, x: Operand, device: torch.device) -> Tensor:
        """True at the valid positions of an operand."""
        i = self.slots.index(x.slot)
        own = self.operands[i]
        return self.table(
            x, stream_key(device), lambda: mask_of(own._layout, own._batch, self.blocks[i], device)
        )


@dataclass
class Aligned:
    """An operation whose dimensions line up by their labels, as those of `einsum` do.

    Dimensions with the same label line up, and one labelled None lines up with no other. The
    operation keeps the positions along a label apart, unless the label is in `along` or no result
    has it. If it so keeps the samples and all padded positions apart, it is one call on the packed
    data. Otherwise it is a call for each padded block of samples if it has a `fill`, and else the
    loop. For example, with an (N, T, C) input:

        F.linear    Aligned([(input, ["N", "T", None])], result=["N", "T", None])
        x.sum(1)    Aligned([(input, ["N", "T", "C"])], result=["N", "C"], fill=0)

    Attributes:
        operands: Each tensor or `Size` that may be padded, with the label of each dimension.
        result: The labels of the tensor that it returns, or of all if they are alike.
        results: The labels of each tensor that it returns, if they differ.
        along: The labels along which it combines or moves positions.
        leading: If operands broadcast from the right, the labels that they may lack on the left.
        fill: A value for the padding with which a padded call gives each sample its own result.
        fills: Another such value for some of the operands.
        padded: Replaces the function for a block that has padding. It gets the `PaddedBlock`, the
            function and its arguments.
        resize: For a label whose size changes, the new size from the old.
        joins: Whether one call on the packed data is right if it works along the batch and all
            padded axes at once, as a sum does.
        picks: Whether it only hands out the samples if it works along the batch, as `unbind` does.
        may_copy: Whether the strides decide if it returns a view or a copy.
        is_activation: Whether it returns a new tensor, elementwise from its only operand.
        once: Whether it must be a single call, as a collective must.
        cannot_compile: Whether Inductor fails on it at dynamic sizes, for these operands.
        call: Replaces the function on packed data and for a block without padding. It gets the
            function and its arguments.
        shortcut: Is tried before the blocks, with the function and its arguments as they were
            given. It returns the result or None.
        work: The multiply-adds for each combination of the padded positions.
        setup: The multiply-adds that one more call costs, beyond the overhead of any call.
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
    is_view: bool  # whether writes must reach `source` even where its data has to be copied


@dataclass
class Composite:
    """An operation that is written with others. `call` gets the function and its real arguments."""

    call: Function


Description: TypeAlias = Aligned | Regrouped | Composite | None
