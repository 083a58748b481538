"""Check the masks and lengths that users give, and convert them to what `Operands` holds."""

import functools
from collections.abc import Sequence
from typing import TypeAlias

import numpy
import torch
from torch import Tensor

from isonorm._internals.modes import dispatch_mode_active

from .devices import is_eager_cpu, sent
from .errors import ArgumentError
from .offsets import Packed, within
from .spec import Operands, Spec, packed_dim
from .values import Require, drops_assertions, require, zero_or_error

Lengths: TypeAlias = Tensor | Sequence[int] | Sequence[Sequence[int]]

_FEW_SAMPLES = 4096  # the lengths of a larger batch are not cached


def lengths_to_mask(lengths: Lengths, max_length: int | Sequence[int]) -> Tensor:
    """Build the bool mask that is True at the first `lengths[n]` positions of sample n.

    Args:
        lengths: Integers, as a tensor or a list: (N,), or (N, k) for k padded dimensions.
        max_length: The padded size, or the k padded sizes.

    Returns:
        A mask of shape (N, max_length) or `(N, *max_length)`, on the device of `lengths`.

    >>> lengths_to_mask([3, 1], 4)
    tensor([[ True,  True,  True, False],
            [ True, False, False, False]])
    >>> lengths_to_mask([(2, 3), (4, 1)], (4, 5)).sum(dim=(1, 2))
    tensor([6, 4])
    """
    if isinstance(max_length, Tensor) and not torch.jit.is_tracing():
        max_length = max_length.tolist()
    sizes = tuple(max_length) if isinstance(max_length, Sequence) else (max_length,)
    if not sizes or any(isinstance(size, float) or size is None or size < 0 for size in sizes):
        raise ArgumentError(
            f"max_length must be one or more whole, non-negative sizes: got {max_length}."
        )
    return _mask_of(checked_lengths(lengths, sizes), sizes)


def checked_lengths(
    lengths: Lengths, sizes: Sequence[int], device: str | None = None, require: Require = require
) -> Tensor:
    """Lengths as an int64 tensor of shape (N, k), each within its one of the k `sizes`."""
    if not isinstance(lengths, Tensor):
        lengths = _tensor_of(lengths, len(sizes), device)
    if lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool:
        raise ArgumentError(
            f"lengths must be integers: got {lengths.dtype}. Round them and call .long(), after "
            "multiplying relative lengths by the padded size. Pass a mask as mask=."
        )
    if lengths.shape[1:] != (len(sizes),) and not lengths.dim() == len(sizes) == 1:
        expected = "(N,)" if len(sizes) == 1 else f"(N, {len(sizes)})"
        raise ArgumentError(
            f"lengths must have shape {expected} for padded sizes {tuple(sizes)}: got "
            f"{tuple(lengths.shape)}. Give each sample a length along every dimension."
        )
    lengths = (lengths.unsqueeze(1) if lengths.dim() == 1 else lengths).long()
    for column, size in zip(lengths.unbind(1), sizes, strict=True):
        # Under torch.compile, printing the size would specialize the graph to it.
        shown = "" if torch.compiler.is_compiling() else f" {size}"
        rule = f"lengths must lie between 0 and the padded size{shown}"
        fix = "After a strided layer, shrink the lengths as the layer shrinks its input."
        ok = column.clamp(0, size) == column
        require(ok, column, rule, fix)
        if drops_assertions():
            lengths = lengths + zero_or_error(ok)
    return lengths


def _tensor_of(lengths: Lengths, columns: int, device: str | None) -> Tensor:
    try:
        tensor = torch.tensor(lengths, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(
            f"lengths must be a tensor, or a list of integers or of equally long tuples: "
            f"got {lengths} ({error})"
        ) from error
    return tensor.long().view(0, columns) if tensor.shape == (0,) else tensor


def _mask_of(lengths: Tensor, sizes: Sequence[int]) -> Tensor:
    mask = None
    for d, size in enumerate(sizes):
        along = torch.arange(size, device=lengths.device) < (
            lengths if len(sizes) == 1 else lengths[:, d : d + 1]
        )
        if mask is not None:
            along = mask.unsqueeze(-1) & along.view(along.shape[0], *[1] * d, size)
        mask = along
    assert mask is not None
    return mask


def channel_mask(x: Tensor, mask: Tensor | None, lengths: Tensor | None) -> Tensor | None:
    """The mask of an `(N, C, *S)` input, from the results of `checked_padding`."""
    if lengths is None:
        return mask
    return _mask_of(lengths.reshape(x.shape[0], x.dim() - 2), x.shape[2:]).unsqueeze(1)


def valid_mask(spec: Spec, operands: Operands) -> Tensor | None:
    """The mask of a checked call, however its valid data was given."""
    if operands.offsets is not None:
        return within(operands.offsets, operands.x, packed_dim(spec))
    return channel_mask(operands.x, operands.mask, operands.lengths)


def checked_padding(
    x: Tensor,
    mask: Tensor | None,
    lengths: Lengths | None,
    implied: Sequence[int] = (1,),
    require: Require = require,
) -> tuple[Tensor | None, Tensor | None]:
    """The mask or the lengths of an input, as `Operands` holds them."""
    if lengths is None:
        return None if mask is None else checked_mask(x, mask, implied, require), None
    if mask is not None:
        raise ArgumentError("give mask or lengths: got both. Drop one of them.")
    if x.dim() == 2:
        raise ArgumentError(
            f"lengths need an input with a dimension to measure: got shape {tuple(x.shape)}. "
            "To leave out whole samples, give a mask of shape (N,)."
        )
    is_eager = is_eager_cpu(x) and not dispatch_mode_active()  # a mode may make fake tensors
    if is_eager and (cached := cached_lengths(lengths, x.shape)) is not None:
        return None, cached
    lengths = checked_lengths(lengths, x.shape[2:], "cpu", require)
    if lengths.shape[0] != x.shape[0]:
        raise ArgumentError(
            f"lengths must have an entry per sample: got {lengths.shape[0]} for an input of shape "
            f"{tuple(x.shape)}."
        )
    if lengths.device != x.device and not lengths.is_cpu:
        raise ArgumentError(
            f"lengths must be on the CPU or with the input on {x.device}: got {lengths.device}."
        )
    # A copy, since the caller may overwrite its own before backward, or before a GPU reads them.
    return None, sent(lengths.flatten().clone(), x.device)


def cached_lengths(lengths: Lengths, shape: torch.Size) -> Tensor | None:
    """Lengths on the host, checked with NumPy and flattened. None leaves them to the full check."""
    if shape[0] > _FEW_SAMPLES or (isinstance(lengths, Tensor) and not lengths.is_cpu):
        return None
    try:
        values = lengths.numpy() if isinstance(lengths, Tensor) else numpy.array(lengths)
    except (TypeError, ValueError, RuntimeError):
        return None
    return _flat_lengths(values.tobytes(), values.dtype, values.shape, shape)


@functools.lru_cache(maxsize=64)  # a model gives the same lengths to layer after layer
def _flat_lengths(
    data: bytes, dtype: numpy.dtype, given: tuple[int, ...], shape: torch.Size
) -> Tensor | None:
    samples, _, *sizes = shape
    fits = given == (samples, len(sizes)) or (given == (samples,) and len(sizes) == 1)
    if dtype.kind != "i" or not fits:
        return None
    values = numpy.frombuffer(data, dtype).reshape(samples, len(sizes))
    if (values < 0).any() or (values > sizes).any():
        return None
    with torch.inference_mode(False):  # a later call may save it for backward
        return torch.from_numpy(values.astype(numpy.int64).ravel())


def checked_mask(
    x: Tensor, mask: Tensor, implied: Sequence[int] = (), require: Require = require
) -> Tensor:
    """A bool mask of the rank of `x`. The user's may lack the `implied` dimensions, and no others.

    Dimensions are never aligned from the right, as broadcasting would: (N, S) against (N, C, S)
    would be silently wrong whenever N equals C.
    """
    if isinstance(mask, Packed):
        raise ArgumentError("offsets need a plain packed tensor: got a padded batch or a scalar.")
    if not isinstance(mask, Tensor):
        raise TypeError(
            f"mask must be a tensor: got {type(mask).__name__}. Pass lengths as lengths=."
        )
    given = mask
    if mask.dim() == x.dim() - len(implied):
        for d in implied:
            mask = mask.unsqueeze(d)
    if mask.dim() != x.dim() or any(
        size != full and size != 1 for size, full in zip(mask.shape, x.shape, strict=True)
    ):
        short = tuple(size for d, size in enumerate(x.shape) if d not in implied)
        shapes = f"{short} or {tuple(x.shape)}" if implied else f"{short}"
        raise ArgumentError(
            f"mask must have shape {shapes}, where any size may be 1: got {tuple(given.shape)}."
            + (" Pass lengths as lengths=." if given.dim() == 1 and implied == (1,) else "")
        )
    if mask.device != x.device or mask.layout != torch.strided or mask.is_complex():
        raise ArgumentError(
            f"mask must be a dense bool, integer or float tensor on the input's device {x.device}: "
            f"got a {mask.layout} {mask.dtype} tensor on {mask.device}."
        )
    return as_bool(mask, require)


def as_bool(mask: Tensor, require: Require = require) -> Tensor:
    """The mask as bool, after checking that it holds only 0 and 1."""
    if mask.dtype == torch.bool:
        return mask
    valid = mask.bool()
    if is_eager_cpu(mask) and torch.equal(mask, valid):
        return valid
    fix = "For an additive mask, pass mask == 0."
    ok = (mask == 1) == valid
    require(ok, mask, "a mask must hold only 1 (valid) and 0 (padding)", fix)
    return valid | zero_or_error(ok).bool() if drops_assertions() else valid
