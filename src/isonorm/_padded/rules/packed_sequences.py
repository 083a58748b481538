"""A model's own use of `torch.nn.utils.rnn`. A packed sequence holds plain tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from isonorm._internals.modes import subclasses_ignored
from isonorm._internals.operators import PACK_PADDED, PAD_PACKED

from ..batch import Batch, batch_of
from ..calls import Arguments, Function
from ..errors import refuse
from ..executors.stock import as_stock, is_stock, stock_form
from ..layout import BATCH
from ..packing import packed
from ..places import places_in
from ..registry import composite
from ..size import Longest, Size
from ..tensor import PaddedTensor, described, dims_of, from_data, from_padded


class _BatchSizes(Tensor):
    """The `batch_sizes` of a sequence that was packed from a batch, and unpacks to one."""

    length: Size
    samples: Batch

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else Longest(self.shape[dim])

    @classmethod
    def __torch_function__(
        cls, function: Function, types: Sequence[type], args: Arguments = (), kwargs: Any = None
    ) -> object:
        if function is PAD_PACKED:
            return unpack(function, *args)
        if PaddedTensor in types:
            return NotImplemented
        with subclasses_ignored():
            return function(*args, **kwargs or {})


def pad_samples(
    function: Function,
    count: int,
    samples: Sequence[Tensor],
    batch_first: bool = False,
    *args: object,
    **kwargs: object,
) -> Tensor:
    """`pad_sequence`, for what a loop over the batch has made of each sample."""
    x, lengths = function(samples, batch_first, *args, **kwargs), tuple(map(len, samples))
    if len(samples) != count or len({*lengths}) == 1:
        return x
    steps = np.arange(max(lengths))[:: -1 if "left" in (*args, *kwargs.values()) else 1]
    size = Size(lengths, places=places_in(steps < np.array(lengths)[:, None]))
    dims = [*[(size,), (BATCH,)][:: -1 if batch_first else 1], *dims_of(x)[2:]]
    return from_padded(x, dims, batch_of(count))


@composite(PACK_PADDED)
def pack(
    function: Function, x: Tensor, lengths: Tensor, batch_first: bool
) -> tuple[Tensor, Tensor]:
    rows, time = (dims_of(x)[d] for d in ((0, 1) if batch_first else (1, 0)))
    if type(x) is not PaddedTensor or not x._layout.axes:
        return as_stock(function, (x, lengths, batch_first), {}, keeps_rows=False)
    if rows != (BATCH,) or x._layout.axes > 1 or [*map(type, time)] != [Size]:
        refuse("pack_padded_sequence needs the batch and one padded dimension first")
    if x._batch.is_traced or not is_stock([lengths]):
        refuse("pack_padded_sequence needs the lengths as numbers")
    lengths = stock_form(lengths)
    if bool((lengths > x.lengths).any()):
        refuse("pack_padded_sequence gets lengths that include padding", "Pass each sample's own.")
    if bool((lengths.diff() > 0).any()):
        refuse(
            "pack_padded_sequence gets lengths that are not sorted", "Pass enforce_sorted=False."
        )
    data, sizes = function(x.filled(), lengths, batch_first)
    sizes = sizes.as_subclass(_BatchSizes)
    sizes.length, sizes.samples = time[0], x._batch.resized(())
    return data, sizes


@composite(PAD_PACKED)
def unpack(
    function: Function, data: Tensor, sizes: Tensor, batch_first: bool, fill: float, total: object
) -> tuple[Tensor, Tensor]:
    with subclasses_ignored():
        x, lengths = function(data, sizes, batch_first, fill, getattr(total, "padded", total))
    if type(sizes) is not _BatchSizes:
        return x, lengths
    own = Size(tuple(lengths.tolist()), x.shape[batch_first], places=sizes.length.places)
    if type(total) is Size and sorted(total.each) != sorted(own.each):
        refuse("pad_packed_sequence fills each sample up to a size of its own")
    dims = [*[(own,), (BATCH,)][:: -1 if batch_first else 1], *dims_of(x)[2:]]
    layout, batch = described(dims, sizes.samples)
    data = packed([x], layout, batch, [batch.whole()])
    return from_data(data, layout, batch), from_data(lengths, *described([(BATCH,)], batch))
