"""A tensor that differs between the samples and has no batch dimension, as `arange(T)` has none."""

import functools
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from isonorm._core import torch_internals

from ..batching import grown
from ..padding import Dim, Factor, Padding
from ..tensor import PaddedTensor, follow_custom_functions, plain, wrap
from .packing.tensor import PackedTensor
from .sizes import NUMBERS, refuse
from .trees import mapped


class PerSample(Tensor):
    """Each sample's own tensor, in `parts`. It becomes a batch again at the next layer.

    `source` is the padding of the batch from which it was computed.
    """

    source: Padding | None
    last_batch: Any = None  # a weak reference to the last batch that was made of it
    _parts: list[Tensor]
    _from_sizes = False
    _batched: tuple[Any, Tensor] | None = None

    def __new__(cls, parts: Sequence[Tensor], source: Padding | None = None) -> "PerSample":
        with torch_internals.overrides_ignored():
            self = cast(PerSample, torch.empty(0, dtype=parts[0].dtype, device=parts[0].device))
        self.__class__ = cls
        self._parts, self.source = list(parts), source
        return self

    def __init__(self, *_: Any) -> None:
        pass

    @property
    def parts(self) -> list[Tensor]:
        with torch_internals.overrides_ignored():
            if self.grad_fn is not None:  # the gradient would pass the parts by
                refuse("an autograd.Function returns a value that has no batch dimension")
        return self._parts

    def __repr__(self) -> str:  # type: ignore[override]
        with torch_internals.overrides_ignored():
            return f"PerSample({self.parts})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return PerSample, ([part.detach() for part in self.parts],)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return PerSample([part.detach().clone() for part in self.parts], self.source)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Outside the model, where a hook may have taken it, it is what the model would return."""

        def outside(x: Any) -> Any:
            return stacked(x) if type(x) is PerSample else x

        return func(*mapped(outside, tuple(args)), **mapped(outside, kwargs or {}))


TRACKED = frozenset({PaddedTensor, PerSample, *NUMBERS})


def memory_of(x: Any) -> list[Tensor]:
    return x.parts if type(x) is PerSample else [x.outline if type(x) is PackedTensor else x]


def parts_of(x: PaddedTensor) -> list[Tensor]:
    """What each sample would hold alone: dense copies, with their strides in the batch's order."""
    follow_custom_functions([x])
    with torch_internals.overrides_ignored():
        dims = [dim or (Factor(n),) for dim, n in zip(x._padding.dims, x.shape, strict=True)]
        factors = [factor for dim in dims for factor in dim]
        data = plain(x).reshape([factor.size for factor in factors])
        batch = next((i for i, factor in enumerate(factors) if factor.batch), None)
        # One split has one backward, where each of N slices would fill a whole batch with zeros.
        parts = [data] if batch is None else list(data.split(1, batch))
        for i, factor in enumerate(factors):
            if factor.lengths is not None:
                lengths = factor.lengths.tolist()
                parts = [part.narrow(i, 0, n) for part, n in zip(parts, lengths, strict=True)]
        for start, dim in enumerate(dims if len(factors) > len(dims) else ()):
            parts = [part.flatten(start, start + len(dim) - 1) for part in parts]
        grad = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad):  # so that writes count
            return [part.clone() for part in parts]


def batched(parts: Sequence[Tensor], dims: Sequence[Dim]) -> Tensor:
    """The batch whose samples are `parts`. One of `dims` has the batch as a factor."""
    with torch_internals.overrides_ignored():
        first = parts[0]
        factors = [f for dim, n in zip(dims, first.shape, strict=True) for f in dim or (Factor(n),)]
        columns = [
            [1 if f.batch else f.size] * len(parts) if f.lengths is None else f.lengths.tolist()
            for f in factors
        ]
        parts = [part.reshape(shape) for part, *shape in zip(parts, *columns, strict=True)]
        for part in parts:
            if part.grad_fn is not None:
                strides = torch.empty_like(part, device="meta").stride()
                part.register_hook(functools.partial(_with_strides, strides))
        batch = next(i for i, factor in enumerate(factors) if factor.batch)
        # The samples keep their layout, on which a later view may rely.
        strides = max(parts, key=Tensor.numel).stride()
        order = sorted(range(len(factors)), key=lambda i: -strides[i])
        if parts[0].is_contiguous():
            order = sorted(order)
        full = [1 if i == batch else factors[i].size for i in order]
        data = torch.cat([grown(part.permute(order), full) for part in parts], order.index(batch))
        data = data.permute([order.index(i) for i in range(len(order))])
        if len(factors) > len(dims):
            sizes = iter(data.shape)
            data = data.reshape([torch.Size([next(sizes) for _ in d or [0]]).numel() for d in dims])
        return wrap(data, Padding(dims))


def _with_strides(strides: Sequence[int], grad: Tensor | None) -> Tensor | None:
    """A sample's gradient, in the layout of the sample and not in that of the batch.

    On a CPU, torch's batch and instance norm of one sample misread a gradient in another layout.
    """
    if grad is None or grad.stride() == strides:
        return grad
    return grad.new_empty_strided(grad.shape, strides).copy_(grad)


def sizes_of(parts: Sequence[Tensor]) -> list[tuple[int, ...]]:
    """For each dimension, every sample's size."""
    with torch_internals.overrides_ignored():
        kinds = {(part.dim(), part.dtype, part.device, part.layout) for part in parts}
        if len(kinds) > 1 or parts[0].layout is not torch.strided:
            refuse("the samples' results differ in rank or dtype, or are not dense")
        return list(zip(*[part.shape for part in parts], strict=True))


def padded_dim(counts: Sequence[int]) -> Dim:
    with torch_internals.overrides_ignored(), torch.inference_mode(False):
        return (Factor(max(counts), torch.tensor(counts, device="cpu")),)


def batch_place(sizes: list[tuple[int, ...]], source: Padding | None) -> int | None:
    """Which dimension of size 1 is best taken for the batch."""
    places = [0]
    if source is not None and source.batch_dim is not None and len(source.dims) == len(sizes):
        places.insert(0, source.batch_dim)
    return next((d for d in places if d < len(sizes) and set(sizes[d]) == {1}), None)


def own_dims(sizes: list[tuple[int, ...]], source: Padding | None) -> list[Dim]:
    """A padded dimension wherever the samples differ, or may differ in another batch.

    Any choice gives the same values. But whether a model returns a `PaddedTensor` should not
    depend on whether the lengths in this batch happen to be equal.
    """
    dims = [padded_dim(counts) if len(set(counts)) > 1 else () for counts in sizes]
    if source is None:
        return dims
    for d in source.padded[:: -1 if any(dims) else 1]:
        if sum(map(bool, dims)) >= len(source.padded):
            break
        lengths = next(f.lengths for f in source.dims[d] if f.lengths is not None).tolist()
        same_place = [d] if len(source.dims) == len(sizes) else []
        same_size = [i for i in range(len(sizes)) if list(sizes[i]) == lengths]
        for i in [*(i for i in same_place if i in same_size), *same_size[::-1], *same_place]:
            size = sizes[i][0]
            rounded_alike = (max(lengths) - min(lengths)) * size < max(lengths)
            if not dims[i] and rounded_alike and (size > 1 or i in same_size):
                dims[i] = padded_dim(sizes[i])
                break
    return dims


def stacked(x: PerSample) -> Tensor:
    """`x` as a model returns it. The batch is a dimension of size 1, or else a new first one."""
    parts, sizes = x.parts, sizes_of(x.parts)
    dims, place = own_dims(sizes, x.source), batch_place(sizes, x.source)
    with torch_internals.overrides_ignored():
        if place is None:
            parts, dims, place = [part.unsqueeze(0) for part in parts], [(), *dims], 0
        dims[place] = (Factor(len(parts), batch=True),)
        result = batched(parts, dims)
        return result if any(dims[:place] + dims[place + 1 :]) else plain(result)
