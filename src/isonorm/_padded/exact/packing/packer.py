"""The packed tensors of one run: how they are made, and how they become padded ones."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core import torch_internals
from isonorm._kernels.memory import dense_strides

from ...bypass import Bypass, place_in_graph
from ...errors import Refusal
from ...padding import Dim, Padding
from ...tensor import PaddedTensor, mark, wrap
from ..aliases import Aliases
from ..functions import running_functions
from .layout import Layout, Positions, padded_factors, result_strides
from .tensor import NeedsPadding, PackedTensor, Values, attach, join, packed_tensor, values_of

# torch cannot scatter the others, such as float8.
_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_DTYPES |= {torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat, torch.cdouble}


class Packer:
    def __init__(
        self, counts_of: Callable[[Dim], tuple[int, ...]], aliases: Aliases, is_on: bool
    ) -> None:
        self.aliases, self.is_on = aliases, is_on
        self.has_bypassed = False
        self.live: weakref.WeakValueDictionary[int, PackedTensor] = weakref.WeakValueDictionary()
        self.windows: dict[Any, tuple[Dim, Dim]] = {}  # a dimension before and after a window
        self._counts_of = weakref.WeakMethod(counts_of)  # the run holds this object
        self._positions: dict[Any, Positions] = {}

    def layout(self, dims: Sequence[Dim] | Padding, *operands: Any) -> Layout:
        """The layout of a result. One of its `operands` may have it already."""
        padding = dims if isinstance(dims, Padding) else Padding(dims)
        for values in map(values_of, operands):
            if values is not None and values.layout.padding is padding:
                return values.layout
        counts_of: Any = self._counts_of()
        counts = tuple([counts_of((factor,)) for factor in padded_factors(padding)])
        if counts not in self._positions:
            if not counts or min(map(min, counts)) == 0:
                raise Refusal("it has no padded dimension, or an empty sample")
            self._positions[counts] = Positions(counts)
        return Layout(padding, self._positions[counts])

    def outline(
        self, layout: Layout, pieces: Sequence[Tensor], like: Sequence[Tensor] = ()
    ) -> Tensor:
        """An outline for new values, with the strides of an elementwise result of `like`."""
        first, positions = pieces[0], layout.positions
        shape = layout.padded_shape(first.shape)
        count = positions.total if len(pieces) == 1 else positions.each[0]
        if list(first.shape) != layout.packed_shape(shape, count) or not first.numel():
            raise Refusal("it changes the number of positions")
        if first.dtype not in _DTYPES or first.is_meta:
            raise Refusal("its result could not be unpacked")
        strides = result_strides(shape, like)
        empty = torch.empty_strided(shape, strides, dtype=first.dtype, device="meta")
        outline: Any = wrap(empty, layout.padding)
        if outline._padding is not layout.padding:  # a batch of one has lost its mark
            layout = self.layout(outline._padding)
        return attach(outline, Values(layout, pieces, strides))

    def tensor(self, outline: Tensor) -> PackedTensor:
        x = packed_tensor(outline, self)
        self.live[id(x)] = x
        return x

    def require_seen(self) -> None:
        """torch hands the inputs of a checkpoint or an `autograd.Function` on without asking."""
        if torch_internals.open_checkpoint() is not None:
            raise NeedsPadding("it runs a checkpoint")
        if torch_internals.inside_function_forward():
            for function in running_functions():
                if function.inputs is None or PackedTensor in map(type, function.inputs):
                    raise NeedsPadding(f"it calls {function.name}")

    def unpack(self, x: PackedTensor) -> None:
        self.require_seen()
        self._unpack(x)

    def unpack_all(self) -> None:
        for x in list(self.live.values()):
            if type(x) is PackedTensor:
                self.unpack(x)

    def stop(self) -> None:
        """Unpack everything and pack no more. It skips `require_seen`, so it is safe in cleanup."""
        self.is_on = False
        for x in list(self.live.values()):
            if type(x) is PackedTensor:
                self._unpack(x)

    def _unpack(self, x: PackedTensor) -> None:
        """`x` and all that share its memory become views of one padded batch."""
        root = x.contents.lineage()[-1]
        family = [y for y in self.live.values() if y.contents.lineage()[-1] is root]
        with (
            torch_internals.overrides_ignored(),
            torch.inference_mode(root.pieces[0].is_inference()),
            torch.autocast(root.pieces[0].device.type, enabled=False),
            torch.enable_grad(),
        ):
            made = {root: root.layout.spread(root.joined(), root.strides)}
            root.note_unpacked(made[root])
            self.aliases.hand_over(x.outline, made[root])
            for y in family:  # a view is younger than what it views
                values, outline = y.contents, y.outline
                if values is not root:
                    source = next(made[v] for v in values.lineage() if v in made)
                    geometry = outline.shape, outline.stride(), outline.storage_offset()
                    made[values] = source.as_strided(*geometry)
            for y in family:
                values = y.contents
                del self.live[id(y)], y.outline, y.packer
                torch_internals.become(y, made[values], PaddedTensor)
                mark(y, values.layout.padding, zeroed=True)
                if values.is_used:
                    y._bypass, self.has_bypassed = _bypass(y, values), True


def _bypass(x: Tensor, values: Values) -> Bypass:
    """Calls have used the pieces in the place of `x`, so its gradient is to be found there."""
    layout, strides = values.layout, dense_strides(x.shape)
    shapes = [piece.shape for piece in values.pieces]

    def padded(grads: Sequence[Tensor | None]) -> Tensor:
        example = next(grad for grad in grads if grad is not None)
        pairs = zip(grads, shapes, strict=True)
        whole = [example.new_zeros(shape) if grad is None else grad for grad, shape in pairs]
        return layout.spread(join(whole, layout.axis), strides)

    is_view = values.parent is not None
    return Bypass(place_in_graph(x, is_view), values.pieces, padded, is_view)
