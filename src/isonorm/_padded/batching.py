"""The two ways to make a `PaddedTensor`."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from isonorm._core.errors import ArgumentError
from isonorm._core.masks import Lengths, checked_lengths, checked_mask
from isonorm._internals.compiler import never_compiled

from .batch import Array, batch_of
from .collating import collated
from .context import current
from .layout import BATCH, Dim
from .packing import packed
from .places import places_in
from .size import Size
from .tensor import PaddedTensor, described, from_data, from_padded
from .views import linked


@overload
def pad(samples: Iterable[Tensor], dim: int | Sequence[int] = 0) -> PaddedTensor: ...
@overload
def pad(samples: Iterable[Any], dim: Any = 0) -> Any: ...
@never_compiled
def pad(samples: Iterable[Any], dim: Any = 0) -> Any:
    """Stack tensors of different sizes along a new first dimension, and keep track of the sizes.

    It can serve as a DataLoader's `collate_fn`, and gradients flow back to the samples.

    Args:
        samples: Tensors of one dtype and device, whose shapes differ only along `dim`. Or dicts or
            tuples, which are batched field by field: tensors, arrays and lists of numbers are
            padded, scalars are stacked into a plain tensor, and strings stay a list. Beside
            a transformers input, such as `input_ids`, a field `label` is named `labels`.
        dim: The variable dimension of a sample, or a tuple of them. For dicts it may be a dict, in
            which a missing key means 0, and for tuples a list with an entry per field.

    >>> pad([torch.tensor([1, 2, 3]), torch.tensor([4])])
    PaddedTensor(tensor([[1, 2, 3],
                         [4, 0, 0]]), lengths=[3, 1])
    >>> images = pad([torch.rand(3, 20, 30), torch.rand(3, 24, 16)], dim=(1, 2))
    >>> images.filled().shape, images.lengths.tolist()
    (torch.Size([2, 3, 24, 30]), [[20, 30], [24, 16]])
    >>> batch = pad([{"input_ids": [7, 8], "labels": 1}, {"input_ids": [9], "labels": 0}])
    >>> batch["input_ids"].lengths, batch["labels"]
    (tensor([2, 1]), tensor([1, 0]))
    """
    samples = list(samples)
    if samples and isinstance(samples[0], Mapping | tuple):
        return collated(samples, dim, _padded)
    return _padded(samples, dim)


def _padded(samples: list[Tensor], dim: int | Sequence[int]) -> PaddedTensor:
    _check_samples(samples)
    first = samples[0]
    dims = checked_dims(dim, first.dim(), "dim")
    for n, sample in enumerate(samples):
        if sample.dim() != first.dim() or any(
            sample.shape[d] != first.shape[d] for d in range(first.dim()) if d not in dims
        ):
            raise ArgumentError(
                f"samples may differ only along dim={dim}: got shapes {tuple(first.shape)} for "
                f"sample 0 and {tuple(sample.shape)} for sample {n}. Name every variable dimension "
                "in dim."
            )
    sizes = [Size(tuple([sample.shape[d] for sample in samples])) for d in range(first.dim())]
    factors = [(size if d in dims else size.each[0],) for d, size in enumerate(sizes)]
    layout, batch = described([(BATCH,), *factors], batch_of(len(samples)))
    parts = [sample.contiguous().unsqueeze(0) for sample in samples]
    data = packed(parts, layout, batch, batch.each_sample())
    return from_data(data if len(samples) > 1 else data.clone(), layout, batch)


@never_compiled
def as_padded(
    tensor: Tensor,
    lengths: Lengths | None = None,
    *,
    dim: int | Sequence[int],
    batch_dim: int = 0,
    mask: Tensor | None = None,
) -> PaddedTensor:
    """View a batch that is already padded as a `PaddedTensor`.

    Args:
        tensor: The batch. Its padding may hold anything, NaN included.
        lengths: Integers, as a tensor or a list: (N,), or (N, k) with a column for each of `dim`.
            The padding is on the right.
        dim: The padded dimension of `tensor`, or a tuple of k of them.
        batch_dim: The dimension of size N.
        mask: Instead of `lengths`: (N, T), true or 1 at valid positions, as a tokenizer's
            `attention_mask`, or (N, H, W) for two padded dimensions. If padding lies on the left
            or in holes, the valid positions move to the front, and the result is no view.

    >>> time_first = torch.tensor([[1.0, 5.0], [3.0, torch.nan]])
    >>> as_padded(time_first, [2, 1], dim=0, batch_dim=1).mean(0).tolist()
    [2.0, 5.0]
    >>> ids = torch.tensor([[0, 0, 7], [4, 5, 6]])
    >>> as_padded(ids, mask=ids != 0, dim=1).unpad()
    [tensor([7]), tensor([4, 5, 6])]
    """
    if (lengths is None) == (mask is None):
        got = "neither" if mask is None else "both"
        raise ArgumentError(f"give one of lengths and mask: got {got}.")
    _check_dense(tensor, "the batch")
    dims = checked_dims(dim, tensor.dim(), "dim")
    (batch,) = checked_dims([batch_dim], tensor.dim(), "batch_dim")
    if batch in dims:
        raise ArgumentError(
            f"the batch dimension cannot be padded: got dim={dim} and batch_dim={batch_dim}. "
            "Here dim counts on the batched tensor, so (N, T) data has dim=1."
        )
    if mask is None:
        assert lengths is not None
        sizes = sizes_from_lengths(lengths, tensor, dims, batch)
    else:
        _check_dense(mask, "mask")
        shape, mask = tuple([tensor.shape[d] for d in (batch, *dims)]), mask.cpu()
        if mask.shape != shape:
            raise ArgumentError(
                f"mask must have shape (N, {'*sizes' if dims[1:] else 'T'}) = {shape}: got "
                f"{tuple(mask.shape)}. It has the batch first, whatever batch_dim is. Pass lengths "
                "as lengths=."
            )
        sizes = sizes_from_mask(checked_mask(mask, mask).numpy(), is_plain=False)
    factors, samples = dims_with(tensor, batch, dims, sizes), batch_of(tensor.shape[batch])
    if any(size.places is not None for size in sizes):
        layout, moved = described(factors, samples)
        return from_data(packed([tensor], layout, moved, [moved.as_given()]), layout, moved)

    def view(padded: Tensor) -> PaddedTensor:
        if not padded.requires_grad or samples.is_traced:
            return from_padded(padded, factors, samples)
        # Unlike a look-up, these views save nothing, so the batch serves any number of backwards.
        layout, lengths = described(factors, samples)
        parts = [
            sample[tuple([slice(f.each[n] if type(f) is Size else None) for (f,) in factors])]
            for n, sample in enumerate(padded.split(1, batch))
        ]
        return from_data(packed(parts, layout, lengths, lengths.each_sample()), layout, lengths)

    return linked(view(tensor), tensor, view, has_strides=True)


def dims_with(x: Tensor, batch_dim: int, dims: Sequence[int], sizes: Sequence[Size]) -> list[Dim]:
    """The dimensions of `x`, with the batch at `batch_dim` and `sizes` at `dims`."""
    varying = {batch_dim: BATCH, **dict(zip(dims, sizes, strict=False))}
    return [(varying[d] if d in varying else int(size),) for d, size in enumerate(x.shape)]


def sizes_from_lengths(
    lengths: Lengths, x: Tensor, dims: Sequence[int], batch_dim: int
) -> list[Size]:
    lengths = lengths.filled() if type(lengths) is PaddedTensor else lengths
    if isinstance(lengths, Tensor) and current.trace is None:
        lengths = lengths.cpu()
    lengths = checked_lengths(lengths, [x.shape[d] for d in dims], "cpu")
    if lengths.shape[0] != x.shape[batch_dim]:
        raise ArgumentError(
            f"lengths must have an entry per sample: got {lengths.shape[0]} for batch_dim="
            f"{batch_dim} of shape {tuple(x.shape)}."
        )
    if current.trace is not None:
        return [current.trace.size(lengths[:, k], x.shape[d], x.device) for k, d in enumerate(dims)]
    return [Size(tuple(each), x.shape[d]) for d, each in zip(dims, lengths.T.tolist(), strict=True)]


def sizes_from_mask(valid: Array, is_plain: bool) -> list[Size]:
    if current.trace is not None:
        return current.trace.sizes_from_mask(valid, is_plain)
    axes = range(1, valid.ndim)
    found = [places_in(np.asarray(valid.any(tuple({*axes} - {d}))), is_plain) for d in axes]
    if np.prod([places.lengths for places in found], 0).sum() != valid.sum():
        raise ArgumentError(
            "a mask for several dimensions must mark whole rows and columns as padding: got one "
            "with another shape. Give such a mask to isonorm's layers."
        )
    return [
        Size(x.lengths, x.width, places=x if is_plain or not x.is_front else None) for x in found
    ]


def _check_samples(samples: list[Tensor]) -> None:
    if not samples:
        raise ArgumentError("a batch needs at least one sample: got none.")
    for n, sample in enumerate(samples):
        _check_dense(sample, f"sample {n}")
        if sample.dtype != samples[0].dtype or sample.device != samples[0].device:
            raise ArgumentError(
                f"samples must share a dtype and a device: got {samples[0].dtype} on "
                f"{samples[0].device} for sample 0 and {sample.dtype} on {sample.device} for "
                f"sample {n}. Convert them with .to()."
            )


def _check_dense(tensor: Tensor, name: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"{name} must be a tensor: got {type(tensor).__name__}. Convert an array with "
            "torch.as_tensor."
        )
    if isinstance(tensor, PaddedTensor):
        raise ArgumentError(f"{name} must be a plain tensor: got a PaddedTensor. Call .filled().")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ArgumentError(f"{name} must be a dense tensor: got a sparse or nested one.")


def checked_dims(dim: int | Sequence[int], rank: int, name: str) -> list[int]:
    given = list(dim) if isinstance(dim, Sequence) else [dim]
    if not all(hasattr(d, "__index__") for d in given):
        raise TypeError(f"{name} must name dimensions by integers: got {dim!r}.")
    dims = [operator.index(d) % rank for d in given if -rank <= d < rank]
    if not dims or len(set(dims)) != len(given):
        raise ArgumentError(
            f"{name} must name distinct dimensions of a tensor that has {rank}: got {dim}."
        )
    return dims
