"""The values of a packed batch, and the tensor that the model holds in their place."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core import torch_internals

from ...padding import Padding
from ...tensor import PaddedTensor
from ..trees import leaves
from .layout import Layout


class NeedsPadding(BaseException):
    """A call that torch does not dispatch has got a `PackedTensor`.

    The model starts again, and packs nothing in the innermost `kind` of module around the call that
    has packed so far. No `except Exception` of the model's may catch it.
    """

    kind: tuple[str, bool] | None = None


class Values:
    """One tensor with all samples joined, or one for each sample if those are large.

    A `parent` makes them a view. `strides` are those that the padded batch would have.
    """

    def __init__(
        self,
        layout: Layout,
        pieces: Sequence[Tensor],
        strides: Sequence[int],
        parent: "Values | None" = None,
    ) -> None:
        self.layout, self.pieces, self.strides, self.parent = layout, pieces, strides, parent
        self.is_used = False  # by a call that records a gradient
        self._storage: weakref.ref[Any] | None = None

    def lineage(self) -> list["Values"]:
        """These, and all of which they are a view."""
        return [self] if self.parent is None else [self, *self.parent.lineage()]

    def note_use(self) -> None:
        for values in self.lineage():
            values.is_used |= values.pieces[0].requires_grad

    def storage(self) -> Any:
        """The storage of the padded batch, once there is one."""
        return self._storage and self._storage()

    def note_unpacked(self, x: Tensor) -> None:
        self._storage = weakref.ref(x.untyped_storage())

    def joined(self) -> Tensor:
        return join(self.pieces, self.layout.axis)

    def apart(self) -> Sequence[Tensor]:
        """A piece for each sample."""
        if len(self.pieces) == self.layout.padding.samples:
            return self.pieces
        return self.pieces[0].split_with_sizes(self.layout.positions.each, self.layout.axis)

    def samples(self) -> Sequence[Tensor]:
        """As each sample would hold them alone."""
        pieces = self.apart()
        if len(self.layout.positions.counts) == 1:
            return pieces
        return list(map(Tensor.view, pieces, self.layout.sample_shapes(pieces[0].shape)))


def join(pieces: Sequence[Tensor], axis: int) -> Tensor:
    """With the positions outermost in memory, where a matrix product wants them."""
    if len(pieces) == 1:
        return pieces[0]
    return torch.cat([piece.movedim(axis, 0) for piece in pieces]).movedim(0, axis)


def values_of(x: Any) -> Values | None:
    """An *outline* is a `PaddedTensor` on the meta device, with the batch's shape and strides.

    Rules can work out from it what a view holds. It carries its values as an attribute.
    """
    return x.__dict__.get("_contents") if type(x) is PaddedTensor else None


def attach(outline: Tensor, values: Values) -> Tensor:
    vars(outline)["_contents"] = values
    return outline


def data_of(x: Tensor) -> Tensor:
    """A tensor with the dtype and the device of `x`, which may be an outline."""
    values = values_of(x)
    return x if values is None else values.pieces[0]


class PackedTensor(PaddedTensor):
    """It has no memory. Whatever takes it for a `PaddedTensor` turns it into one."""

    outline: Any
    packer: Any

    @property
    def contents(self) -> Values:
        return self.outline._contents

    @property
    def _padding(self) -> Padding:  # type: ignore[override]
        self.packer.unpack(self)
        return self._padding

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        for x in leaves((args, kwargs)):
            if type(x) is PackedTensor:
                x.packer.unpack(x)
        return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise NeedsPadding(f"it calls {func} where no mode sees it")


def packed_tensor(outline: Tensor, packer: Any) -> PackedTensor:
    x = torch_internals.without_memory(PackedTensor, outline, data_of(outline).device)
    x.outline, x.packer = outline, packer
    return x
