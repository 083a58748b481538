"""The two ways to make a `PaddedTensor`."""

import operator
from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor

from isonorm._core import torch_internals
from isonorm._core.errors import ArgumentError
from isonorm._core.masks import Lengths, checked_lengths

from .context import on_whole_batch
from .padding import Dim, Factor
from .tensor import PaddedTensor, wrap


@on_whole_batch
def pad(samples: Iterable[Tensor], dim: int | Sequence[int] = 0) -> PaddedTensor:
    """Stack tensors of different sizes along a new first dimension, and keep track of the sizes.

    It can serve as a DataLoader's `collate_fn`, and gradients flow back to the samples.

    Args:
        samples: Tensors of one dtype and device, whose shapes differ only along `dim`.
        dim: The variable dimension of a sample, or a tuple of them.

    >>> pad([torch.tensor([1, 2, 3]), torch.tensor([4])])
    PaddedTensor(tensor([[1, 2, 3],
                         [4, 0, 0]]), lengths=[3, 1])
    >>> images = pad([torch.rand(3, 20, 30), torch.rand(3, 24, 16)], dim=(1, 2))
    >>> images.shape, images.lengths.tolist()
    (torch.Size([2, 3, 24, 30]), [[20, 30], [24, 16]])
    """
    samples = list(samples)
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
    tensor: Tensor, lengths: Lengths, *, dim: int | Sequence[int], batch_dim: int = 0
) -> PaddedTensor:
    """View a batch that is already padded, on the right, as a `PaddedTensor`. Nothing is copied.

    Args:
        tensor: The batch. Its padding may hold anything, NaN included.
        lengths: Integers, as a tensor or a list: (N,), or (N, k) with a column for each of `dim`.
        dim: The padded dimension of `tensor`, or a tuple of k of them.
        batch_dim: The dimension of size N.

    >>> time_first = torch.tensor([[1.0, 5.0], [3.0, torch.nan]])
    >>> as_padded(time_first, [2, 1], dim=0, batch_dim=1).mean(0)
    tensor([2., 5.])
    """
    _check_dense(tensor, "the batch")
    dims = _checked_dims(dim, tensor.dim(), "dim")
    (batch,) = _checked_dims([batch_dim], tensor.dim(), "batch_dim")
    if batch in dims:
        raise ArgumentError(
            f"the batch dimension cannot be padded: got dim={dim} and batch_dim={batch_dim}. "
            "Here dim counts on the batched tensor, so (N, T) data has dim=1."
        )
    lengths = checked_lengths(lengths, [tensor.shape[d] for d in dims], "cpu")
    if lengths.shape[0] != tensor.shape[batch]:
        raise ArgumentError(
            f"lengths must have an entry per sample: got {lengths.shape[0]} for batch_dim="
            f"{batch_dim} of shape {tuple(tensor.shape)}."
        )
    return _marked(tensor.view_as(tensor), lengths, dims, batch)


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
            "torch.as_tensor, and pad each field of a tuple or a dict by itself."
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
