"""The tensor subclass: packed data, its layout and its lengths.

Note [A batch and autograd]
Operations run on `_data`, a plain tensor, so autograd records plain calls and backward runs none
of our code. The `PaddedTensor` is an alias of its data, for the sake of code that hands it straight
to autograd, such as `Function.apply`. Any operator that reaches the alias itself has passed no
rule, and ends in `__torch_dispatch__`.

The outputs of a `Function` get their `grad_fn` only after its forward has returned, and on the
alias. A leaf accumulates its gradient on the alias too. Such a tensor has `_detached` in place of
`_data`, which `_data_from_autograd` connects to the alias's graph when it is first read.
"""

import copy
import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex

import torch
from torch import Tensor

from isonorm._core.errors import ArgumentError
from isonorm._internals.autograd import forward_ad_enabled, inside_function_forward
from isonorm._internals.compiler import never_compiled
from isonorm._internals.modes import overrides_ignored
from isonorm._internals.tensors import version, without_storage

from .batch import Batch, Block, batch_for, batch_of
from .context import current
from .layout import BATCH, Dim, Layout, has_batch_axis, layout_of, numbered, padded_factors
from .packing import mask_of, packed, unpacked
from .size import Size, computed, shape_of

if TYPE_CHECKING:
    from .views import Link

_alias = Tensor.as_subclass
INTEGERS = (torch.int32, torch.int64)


class Total(NamedTuple):
    """What a reduction to a single value gives for the whole batch. See `totals.py`."""

    value: Tensor
    was_flat: bool  # whether it is a sum over padded dimensions that are merged with the batch
    is_shared: bool = False  # whether the samples have no values of their own, and hold this one


def _of_the_alias(name: str) -> Any:
    """A property that torch answers itself, without `__torch_function__`."""
    read = getattr(Tensor, name).__get__

    def getter(self: Tensor) -> object:
        with overrides_ignored():
            return read(self)

    return property(getter)


class PaddedTensor(Tensor):
    """A batch of samples of different sizes, which behaves as if it were padded.

    Code that keeps the samples apart gives each the result that it would get alone. Code that
    names the batch dimension gets all samples, without their padding. Anything else raises
    `PaddingError`. Make one with `pad` or `as_padded`.

    >>> import isonorm, torch
    >>> batch = isonorm.pad([torch.tensor([[1.0, 2.0, 3.0, 4.0]]), torch.tensor([[5.0, 7.0]])], -1)
    >>> pooled = torch.nn.AvgPool1d(2)(batch)
    >>> pooled.lengths
    tensor([2, 1])
    >>> pooled.unpad()
    [tensor([[1.5000, 3.5000]]), tensor([[6.]])]
    >>> (batch.sum(2) / batch.shape[2]).tolist()
    [[2.5], [6.0]]
    >>> pooled.packed()[1]
    tensor([0, 2, 3])
    """

    __module__ = "isonorm"
    _data: Tensor
    _detached: Tensor
    _layout: Layout
    _batch: Batch
    _link: "Link | None" = None  # if it is a copy that must act as a view
    _total: Total | None = None
    _parts: tuple[Sequence[Tensor], Sequence[Block]] | None = None  # Note [Deferred packing]

    def __new__(cls, *args: object, **kwargs: object) -> "PaddedTensor":
        raise TypeError("a PaddedTensor needs lengths: make it with isonorm.pad or as_padded.")

    @property
    @never_compiled
    def shape(self) -> torch.Size:  # type: ignore[override]
        layout, batch = self._layout, self._batch
        shape = batch.shapes.get(layout)
        if shape is None:
            shape = batch.shapes[layout] = shape_of([_size_of(dim, batch) for dim in layout.dims])
        return shape

    @never_compiled
    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self._layout.dims)

    ndim = property(dim)
    dtype, device = _of_the_alias("dtype"), _of_the_alias("device")

    @property
    @never_compiled
    def lengths(self) -> Tensor:
        """Each sample's size along the padded dimensions, in their order: int64, (N,) or (N, k)."""
        sizes = [size_alone(dim) for dim in dims_of(self) if padded_factors([dim])]
        if not sizes:
            return torch.zeros(self._batch.count, 0, dtype=torch.int64, device="cpu")
        return torch.stack([size.tensor() for size in sizes], 1).squeeze(1)

    @property
    @never_compiled
    def mask(self) -> Tensor:
        """True at valid positions. It has the rank of `filled()`, and broadcasts against it."""
        x = with_batch_dim(self)
        return mask_of(x._layout, x._batch, x._batch.whole(), x._data.device).clone()

    @never_compiled
    def filled(self, value: float = 0.0) -> Tensor:
        """A plain copy with `value` in the padding."""
        x = with_batch_dim(self)
        block = x._batch.whole()
        (result,) = unpacked(x._data, x._layout, x._batch, [block], value)
        return result if block.is_padded else result.clone()

    @never_compiled
    def unpad(self) -> list[Tensor]:
        """The samples as plain tensors, without the padding and the batch dimension.

        As with `reshape`, they are views where that is possible, and otherwise copies.
        """
        samples = unbatched(self)
        return samples if self._link is None else [sample.clone() for sample in samples]

    @never_compiled
    def packed(self) -> tuple[Tensor, Tensor]:
        """`(values, offsets)`: the valid positions of all samples, and where each sample starts.

        There must be one padded dimension. `values` is `(total, *the other dimensions)`, and
        `offsets` is int64, (N + 1,), on the CPU.
        """
        x = with_batch_dim(self)
        dims, at = x._layout.dims, x._layout.batch_dim
        assert at is not None
        padded = [d for d, dim in enumerate(dims) if padded_factors([dim])]
        if len(padded) != 1 or dims[at][0] is not BATCH or (at != padded[0] and dims[at][1:]):
            raise ArgumentError(
                f"packed() needs one padded dimension, and the batch by itself: got {x._layout}. "
                "Flatten the padded dimensions into one, or use unpad()."
            )
        d = padded[0] - (at < padded[0])
        values = torch.cat([sample.movedim(d, 0) for sample in unbatched(x)])
        return values, torch.nn.functional.pad(x.lengths.cumsum(0), (1, 0))

    def __repr__(self) -> str:  # type: ignore[override]
        data = repr(self.filled().detach()).replace("\n", "\n" + " " * len("PaddedTensor("))
        lengths = f", lengths={self.lengths.tolist()}" if self._layout.axes else ""
        return f"PaddedTensor({data}{lengths})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        if self._total is not None:  # as a checkpoint keeps the last loss
            return self._total.value.__reduce_ex__(protocol)
        # As a plain tensor, the data goes from a DataLoader's worker through shared memory.
        x = with_batch_dim(self)
        sizes = zip(x._batch.padded, x._batch.sizes, strict=True)
        factors = [*[(n, size.tensor(), False) for n, size in sizes], (x._batch.count, None, True)]
        dims = [
            [(f, None, False) if type(f) is int else factors[f.index] for f in dim]
            for dim in x._layout.dims
        ]
        return unpickled, (x.filled().detach().requires_grad_(x._data.requires_grad), dims)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        data = data_of(self)
        twin = from_data(copy.deepcopy(data.detach(), memo), self._layout, self._batch)
        if self._total is not None:
            twin._total = self._total._replace(value=self._total.value.detach().clone())
        return twin.requires_grad_(data.requires_grad)

    def __getattr__(self, name: str) -> Any:
        if name != "_data":
            raise AttributeError(f"'PaddedTensor' object has no attribute {name!r}")
        if self._parts is None:
            return _data_from_autograd(self)
        parts, blocks = self._parts
        self._data, self._parts = packed(parts, self._layout, self._batch, blocks), None
        return self._data


def from_data(
    data: Tensor, layout: Layout, batch: Batch, has_own_history: bool = False
) -> PaddedTensor:
    """The `PaddedTensor` for packed data. `has_own_history` is for a `grad_fn` on the alias."""
    if type(data) is Tensor:
        # torch's argument parser takes only a 0-d tensor for a number, as in `arange(n.max())`.
        is_number = not layout.dims and current.run is not None and data.dtype in INTEGERS
        x = _alias(data[0] if is_number else data, PaddedTensor)
    else:  # a parameter, or a tracer's stand-in
        x = without_storage(PaddedTensor, data)
    x._layout, x._batch = layout, batch
    if has_own_history or (not forward_ad_enabled() and inside_function_forward()):
        x._detached = data
    else:
        x._data = data
    return x


class _Unwrap(torch.autograd.Function):
    """The data of a `PaddedTensor`, whose gradient flows to the alias."""

    @staticmethod
    def forward(ctx: object, x: PaddedTensor) -> Tensor:
        return x._detached.detach()

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> Tensor:
        return grad


def _data_from_autograd(x: PaddedTensor) -> Tensor:
    """See Note [A batch and autograd]."""
    with overrides_ignored():
        if not x.requires_grad or (x._detached.requires_grad and not _may_have_grad_fn(x)):
            return x._detached
        node = x.grad_fn
        with torch.enable_grad():
            data = _Unwrap.apply(x)
        if node is not None:  # a leaf that kept its data would keep itself alive
            x._data = data
            at = x.output_nr
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                node.register_prehook(functools.partial(_as_batch, at, x._layout, x._batch))
    return data


def _may_have_grad_fn(x: PaddedTensor) -> bool:
    """torch raises for the `grad_fn` of a view that was made without grad, and then written."""
    return not inside_function_forward() or not version(x)


def _as_batch(
    at: int, layout: Layout, batch: Batch, grads: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """The backward of a `Function` gets the gradient of a batch as a batch."""
    with overrides_ignored():
        return tuple(
            from_data(grad, layout, batch) if i == at and type(grad) is Tensor else grad
            for i, grad in enumerate(grads)
        )


def is_leaf(x: PaddedTensor) -> bool:
    """Whether gradients accumulate in the alias itself."""
    with overrides_ignored():
        return (
            "_data" not in vars(x)
            and x.requires_grad
            and x.is_leaf
            and not x._detached.requires_grad
        )


def make_leaf(x: PaddedTensor) -> None:
    """Let gradients accumulate in a tensor that had none."""
    x._detached = x._data
    vars(x).pop("_data", None)
    with overrides_ignored():
        Tensor.requires_grad_(x)


def data_of(x: PaddedTensor) -> Tensor:
    """The data, after any write to its source. `dispatch` does that for the values of a call."""
    if x._link is not None:
        x._link.refresh()
    return x._data


def _size_of(dim: Dim, batch: Batch) -> int | Size:
    """As `x.shape` has it."""
    if len(dim) == 1:
        (f,) = dim
        return f if type(f) is int else batch.length if f is BATCH else batch.sizes[f.index]
    size = size_alone(tuple([f if type(f) is int else (*batch.sizes, f)[f.index] for f in dim]))
    return batch.length * size if has_batch_axis(dim) else size


def size_alone(dim: Dim) -> Any:
    """The size of a dimension for a sample alone."""
    factors = [f for f in dim if f is not BATCH]
    return factors[0] if len(factors) == 1 else computed(lambda *n: math.prod(n), *factors)


def dims_of(x: Tensor) -> list[Dim]:
    """Each dimension's factors, with a `Size` for each padded one."""
    if type(x) is not PaddedTensor:
        return [(size,) for size in x.shape]
    sizes = (*x._batch.sizes, BATCH)
    return [tuple([f if type(f) is int else sizes[f.index] for f in d]) for d in x._layout.dims]


def described(dims: Sequence[Dim], samples: Batch) -> tuple[Layout, Batch]:
    """The inverse of `dims_of`, for the samples of a batch."""
    return numbered(dims), samples.resized(padded_factors(dims))


def batch_in(values: Sequence[object]) -> Batch:
    """The samples that a call is about."""
    for x in values:
        if type(x) is PaddedTensor:
            return x._batch
    return batch_for(next(x for x in values if type(x) is Size))


def samples_of(x: PaddedTensor, only: int | None = None) -> list[Tensor]:
    """Each sample as it would be alone, with a batch dimension of 1."""
    return unpacked(data_of(x), x._layout, x._batch, x._batch.each_sample(), only=only)


def unbatched(x: PaddedTensor) -> list[Tensor]:
    """Each sample without the batch dimension, only to be read."""
    d, samples = x._layout.batch_dim, samples_of(x)
    if d is None or len(x._layout.dims[d]) > 1:
        return samples
    return [sample.squeeze(d) for sample in samples]


def for_caller(sample: Tensor, x: PaddedTensor) -> Tensor:
    """A sample of `x`. If `x` stands for a view, a write to the sample must reach its source."""
    return sample if x._link is None else x._link.sample_view(sample, x)


def with_batch_dim(x: PaddedTensor) -> PaddedTensor:
    """`x`, with a leading batch dimension if it has none."""
    data, layout = data_of(x), x._layout
    if layout.batch_dim is not None:
        return x
    data = data if layout.is_stacked else data.unsqueeze(0)
    return from_data(data, layout_of(((BATCH,), *layout.dims)), x._batch)


def from_padded(padded: Tensor, dims: Sequence[Dim], samples: Batch) -> PaddedTensor:
    """The valid positions of a plain tensor that has the padded sizes of `dims`."""
    layout, batch = described(dims, samples)
    return from_data(packed([padded], layout, batch, [batch.block_of_plain()]), layout, batch)


def unpickled(padded: Tensor, stored: Sequence[Sequence[Sequence[Any]]]) -> Tensor:
    """Rebuild a pickled batch. It takes only tensors and lists, so `weights_only` may allow it.

    A factor is stored as (padded size, lengths or None, whether it is the batch).
    """
    dims = [
        tuple(
            BATCH if is_batch else size if lengths is None else Size(tuple(lengths.tolist()), size)
            for size, lengths, is_batch in dim
        )
        or (extent,)
        for dim, extent in zip(stored, padded.shape, strict=True)
    ]
    counts = [size for dim in stored for size, _, is_batch in dim if is_batch]
    x = from_padded(padded.detach(), dims, batch_of(counts[0] if counts else 1))
    return x.requires_grad_(padded.requires_grad)


wrap = unpickled  # the name in pickles of format 1
torch.serialization.add_safe_globals([unpickled])
