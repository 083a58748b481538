"""The two ways to make a `PaddedTensor`."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast, overload

import torch
from torch import Tensor

from isonorm._core import torch_internals
from isonorm._core.errors import ArgumentError
from isonorm._core.masks import Lengths, checked_lengths, checked_mask
from isonorm._core.values import values_at_hand

from .collating import collated
from .context import on_whole_batch
from .moves import note_moved
from .padding import Dim, Factor, moved
from .tensor import PaddedTensor, wrap


@overload
def pad(samples: Iterable[Tensor], dim: int | Sequence[int] = 0) -> PaddedTensor: ...
@overload
def pad(samples: Iterable[Any], dim: Any = 0) -> Any: ...
@on_whole_batch
def pad(samples: Iterable[Any], dim: Any = 0) -> Any:
    """Stack tensors of different sizes along a new first dimension, and keep track of the sizes.

    It can serve as a DataLoader's `collate_fn`, and gradients flow back to the samples.

    Args:
        samples: Tensors of one dtype and device, whose shapes differ only along `dim`. Or dicts or
            tuples, which are batched field by field: tensors, arrays and lists of numbers are
            padded, scalars are stacked into a plain tensor, and strings stay a list.
        dim: The variable dimension of a sample, or a tuple of them. For dicts it may be a dict, in
            which a missing key means 0, and for tuples a list with an entry per field.

    >>> pad([torch.tensor([1, 2, 3]), torch.tensor([4])])
    PaddedTensor(tensor([[1, 2, 3],
                         [4, 0, 0]]), lengths=[3, 1])
    >>> images = pad([torch.rand(3, 20, 30), torch.rand(3, 24, 16)], dim=(1, 2))
    >>> images.shape, images.lengths.tolist()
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
    dims = _checked_dims(dim, first.dim(), "dim")
    for n, sample in enumerate(samples):
        if sample.dim() != first.dim() or any(
            sample.shape[d] != first.shape[d] for d in range(first.dim()) if d not in dims
        ):
            raise ArgumentError(
                f"samples may differ only along dim={dim}: got shapes {tuple(first.shape)} for "
                f"sample 0 and {tuple(sample.shape)} for sample {n}. Name every variable dimension "
                "in dim."
            )
    shape = [max([sample.shape[d] for sample in samples]) for d in range(first.dim())]
    batch = torch.stack([grown(sample, shape) for sample in samples])
    lengths = torch.tensor([[sample.shape[d] for d in dims] for sample in samples], device="cpu")
    return _marked(batch, lengths, [d + 1 for d in dims], 0)


@on_whole_batch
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
            The padding is on the right, and nothing is copied.
        dim: The padded dimension of `tensor`, or a tuple of k of them.
        batch_dim: The dimension of size N.
        mask: Instead of `lengths`: (N, T), true or 1 at valid positions, as a tokenizer's
            `attention_mask`. If padding lies on the left or in holes, the result is a copy of the
            same size, with the valid positions first.

    >>> time_first = torch.tensor([[1.0, 5.0], [3.0, torch.nan]])
    >>> as_padded(time_first, [2, 1], dim=0, batch_dim=1).mean(0)
    tensor([2., 5.])
    >>> ids = torch.tensor([[0, 0, 7], [4, 5, 6]])
    >>> as_padded(ids, mask=ids != 0, dim=1).unpad()
    [tensor([7]), tensor([4, 5, 6])]
    """
    if (lengths is None) == (mask is None):
        got = "neither" if mask is None else "both"
        raise ArgumentError(f"give one of lengths and mask: got {got}.")
    _check_dense(tensor, "the batch")
    dims = _checked_dims(dim, tensor.dim(), "dim")
    (batch,) = _checked_dims([batch_dim], tensor.dim(), "batch_dim")
    if batch in dims:
        raise ArgumentError(
            f"the batch dimension cannot be padded: got dim={dim} and batch_dim={batch_dim}. "
            "Here dim counts on the batched tensor, so (N, T) data has dim=1."
        )
    given = tensor
    if mask is not None:
        tensor, lengths = _valid_first(tensor, mask, dims, batch)
    assert lengths is not None
    lengths = checked_lengths(lengths, [tensor.shape[d] for d in dims], "cpu")
    if lengths.shape[0] != tensor.shape[batch]:
        raise ArgumentError(
            f"lengths must have an entry per sample: got {lengths.shape[0]} for batch_dim="
            f"{batch_dim} of shape {tuple(tensor.shape)}."
        )
    result = _marked(tensor.view_as(tensor), lengths, dims, batch)
    if mask is not None and values_at_hand(mask) and tensor is not given:
        note_moved(result._padding.lengths_along(dims[0]), mask != 0)
    return result


def _valid_first(
    tensor: Tensor, mask: Tensor, dims: list[int], batch: int
) -> tuple[Tensor, Tensor]:
    """The batch with its padding on the right, and its lengths."""
    _check_dense(mask, "mask")
    if len(dims) != 1:
        raise ArgumentError(
            f"a mask is for one padded dimension: got {len(dims)}. Give lengths of shape (N, k)."
        )
    (d,) = dims
    shape = tensor.shape[batch], tensor.shape[d]
    if mask.shape != shape:
        raise ArgumentError(
            f"mask must have shape (N, T) = {shape}: got {tuple(mask.shape)}. It has the batch "
            "first, whatever batch_dim is. Pass lengths as lengths=."
        )
    valid = checked_mask(mask, mask)
    lengths = valid.sum(1)
    positions = torch.arange(shape[1], device=valid.device)
    is_first = positions < lengths.unsqueeze(1)
    if values_at_hand(valid) and torch.equal(valid, is_first):
        return tensor, lengths
    # A permutation, so that each position's gradient goes back to where it came from.
    places = torch.where(valid, valid.cumsum(1), lengths.unsqueeze(1) + (~valid).cumsum(1)) - 1
    order = torch.empty_like(places).scatter(1, places, positions.expand_as(places))
    along = [size if i in (batch, d) else 1 for i, size in enumerate(tensor.shape)]
    index = moved(order if batch < d else order.T, tensor.device).reshape(along)
    return tensor.gather(d, index.expand(tensor.shape)), lengths


def grown(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """`tensor`, followed by zeros up to `shape`."""
    margins = [m for d in reversed(range(len(shape))) for m in (0, shape[d] - tensor.shape[d])]
    return torch.nn.functional.pad(tensor, margins)


def _marked(tensor: Tensor, lengths: Tensor, padded: list[int], batch_dim: int) -> PaddedTensor:
    dims: list[Dim] = [()] * tensor.dim()
    dims[batch_dim] = (Factor(tensor.shape[batch_dim], batch=True),)
    for column, d in enumerate(padded):
        # A copy, because callers go on to shrink their own lengths in place.
        dims[d] = (Factor(tensor.shape[d], lengths[:, column].clone()),)
    with torch_internals.subclasses_ignored():
        return cast(PaddedTensor, wrap(tensor, dims))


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


def _checked_dims(dim: int | Sequence[int], rank: int, name: str) -> list[int]:
    given = list(dim) if isinstance(dim, Sequence) else [dim]
    # The compiler cannot ask an int for its attributes once it has made it symbolic.
    if not all(isinstance(d, int) or hasattr(d, "__index__") for d in given):
        raise TypeError(f"{name} must name dimensions by integers: got {dim!r}.")
    dims = [operator.index(d) % rank for d in given if -rank <= d < rank]
    if not dims or len(set(dims)) != len(given):
        raise ArgumentError(
            f"{name} must name distinct dimensions of a tensor that has {rank}: got {dim}."
        )
    return dims
