"""torch's norms and ours.

For one of torch's, a block of samples with padding runs our norm with a mask. A call without
padding, such as that of a large sample alone, runs torch's own kernel, as the sample does alone.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm import functional
from isonorm._core.devices import sent
from isonorm._core.masks import lengths_to_mask
from isonorm._ops import causal, channel, moments, row, softmax
from isonorm._ops.steps import split
from isonorm.distributed import _norms as synced

from ..calls import Arguments, Function, effects_of
from ..errors import refuse
from ..executors.stock import as_stock, is_stock
from ..layout import BATCH
from ..plans import Aligned, Composite, Description, Operand, PaddedBlock
from ..registry import composite, rule
from ..tensor import PaddedTensor
from .along import softmax_dim
from .labels import Ints, along, label_at, labels_at, labels_of


def _has_channels(x: Operand) -> bool:
    """Whether dimension 1 exists, and is the same for all samples."""
    return x.rank > 1 and x.size(1) is not None


@rule("layer_norm rms_norm")
def layer_norm(input: Operand, normalized_shape: Ints, *_: object, **__: object) -> Description:
    count = len(normalized_shape) if isinstance(normalized_shape, Sequence) else 1
    return along(input, labels_of(count)) if count <= input.rank else None


def _flattened(function: Function, input: Tensor, *args: object, **kwargs: object) -> Tensor:
    """For one image, torch's batch and instance norm on a CPU can misread a gradient's strides."""
    return function(input.flatten(2), *args, **kwargs).view(input.shape)


def _flat_batch_norm(function: Function, input: Tensor, *args: object, **kwargs: object) -> Tensor:
    """As `_flattened`, but only with gradients, and without a copy of channels-last input."""
    if not torch.is_grad_enabled():
        return function(input, *args, **kwargs)
    if not input.is_contiguous() and (last := input.movedim(1, -1)).is_contiguous():
        return function(last.flatten(0, -2), *args, **kwargs).view(last.shape).movedim(-1, 1)
    return function(input.flatten(2), *args, **kwargs).view(input.shape)


@rule(F.batch_norm)
def batch_norm(input: Operand, *args: object, **kwargs: object) -> Description:
    """Its statistics are over all valid positions, so it is one call on the packed data."""
    if not _has_channels(input):
        return None
    is_training = effects_of(F.batch_norm).named((input, *args), kwargs).get("training")
    call = _flat_batch_norm if input.rank > 3 else None
    return along(input, labels_of(input) if is_training else [], joins=True, call=call)


def _masked(norm: Function, input: Operand, keeps_channels_last: bool) -> Function:
    """The call for a padded block: our `norm` in place of torch's, with the block's mask."""

    def padded(
        block: PaddedBlock, _: Function, x: Tensor, *args: object, **kwargs: object
    ) -> Tensor:
        # Our norms keep any strides. torch's do not, and a model's next `view` may rely on that.
        if not (keeps_channels_last and x.dim() > 3 and x.movedim(1, -1).is_contiguous()):
            x = x.contiguous()
        return norm(x, *args, **kwargs, mask=block.mask(input, x.device))

    return padded


@rule(F.group_norm)
def group_norm(input: Operand, *_: object, **__: object) -> Description:
    """It works along all dimensions but the first, so the padding must be masked."""
    if not _has_channels(input):
        return None
    padded = _masked(functional.group_norm, input, keeps_channels_last=True)
    return along(input, labels_of(input)[1:], fill=0, padded=padded)


@rule(F.instance_norm)
def instance_norm(input: Operand, *args: object, **kwargs: object) -> Description:
    if not _has_channels(input):
        return None
    named = effects_of(F.instance_norm).named((input, *args), kwargs)
    if not named.get("use_input_stats", True):
        return along(input, [])
    padded = _masked(functional.instance_norm, input, keeps_channels_last=False)
    call = _flattened if input.rank > 3 else None
    once = named.get("running_mean") is not None  # all samples together make one update
    return along(input, labels_of(input)[1:], fill=0, padded=padded, call=call, once=once)


def _ours(
    x: Operand, mask: object, args: Arguments, dims: list[int], implied: list[int], **options: Any
) -> Description:
    """One of our norms, called as `norm(x, mask, *args)`, whose statistics are over `dims`.

    The mask may lack the `implied` dimensions.
    """
    steps = [y for y in split(args)[1] or () if isinstance(y, Operand)]
    if not isinstance(mask, Operand | None) or any(y.rank != x.rank for y in steps):
        return None

    def with_full_mask(function: Function, x: Tensor, mask: Tensor, *args: object) -> object:
        for d in sorted(implied):
            mask = mask.unsqueeze(x.dim() + d)
        return function(x, mask, *args)

    def padded(block: PaddedBlock, norm: Function, y: Tensor, mask: Any, *args: object) -> object:
        valid = block.mask(x, y.device)
        return norm(y, valid if mask is None else valid & mask.bool(), *args)

    if mask is not None and mask.rank != x.rank:
        return Composite(with_full_mask) if mask.rank == x.rank - len(implied) else None
    operands = [(y, labels_of(x)) for y in (x, mask, *steps) if y is not None]
    return Aligned(operands, labels_of(x), along=dims, fill=0, padded=padded, **options)


def _lengths_as_mask(
    function: Function, x: Any, mask: Tensor | None, lengths: Any, *args: object
) -> object:
    if is_stock([x, lengths]):
        return as_stock(function, (x, mask, lengths, *args), {})
    lengths = lengths.filled() if type(lengths) is PaddedTensor else lengths
    valid = sent(lengths_to_mask(lengths, x.mask.shape[2:]).unsqueeze(1), x.device)
    return function(x, valid if mask is None else mask & valid, None, *args)


@rule(channel.batch_norm, synced.batch_norm)
def our_batch_norm(x: Operand, mask: object, lengths: object, *args: object) -> Description:
    if lengths is not None:
        return Composite(_lengths_as_mask)
    if not _has_channels(x):
        return None
    is_training = args[5]  # after the weight, the bias and the three running statistics
    return _ours(x, mask, args, labels_of(x) if is_training else [], [1 - x.rank], joins=True)


@rule(channel.group_norm, channel.instance_norm, channel.given_norm, causal.group_norm)
@rule(synced.group_norm)
def our_group_norm(x: Operand, mask: object, lengths: object, *args: object) -> Description:
    """It is one call, since some of these take statistics for all samples, or from all ranks."""
    if lengths is not None:
        return Composite(_lengths_as_mask)
    dims = labels_of(x)[1:]
    return _ours(x, mask, args, dims, [1 - x.rank], once=True) if _has_channels(x) else None


@composite(moments.moments)
def our_moments(function: Function, x: Tensor, mask: Any, lengths: object, *args: object) -> object:
    if lengths is not None:
        return _lengths_as_mask(function, x, mask, lengths, *args)
    if type(x) is not PaddedTensor:
        return function(x, mask.filled(), None, *args)
    dims = x._layout.dims
    if x.dim() < 2 or dims[0] != (BATCH,) or len(dims[1]) > 1 or type(x.shape[1]) is not int:
        refuse("moments need the samples on dimension 0, and unpadded channels on dimension 1")
    if mask is None:
        return function(x.filled(), x.mask, None, *args)
    if mask.dim() < x.dim():
        mask = mask.unsqueeze(1)
    mask = torch.ones_like(x[:, :1], dtype=torch.bool) & mask.bool()
    return function(x.filled(), mask.filled(), None, *args)


@rule(row.layer_norm, row.rms_norm, synced.row_norm)
def our_row_norm(x: Operand, mask: object, *args: object) -> Description:
    *_, shape, dim, _eps, _weight_offset = split(args)[0]
    count = len(shape) if isinstance(shape, Sequence) else 1
    first = -count if dim is None else label_at(dim, x.rank)
    dims = list(range(first, first + count))
    is_valid = -x.rank <= first <= -count and all(x.size(d) is not None for d in dims)
    return _ours(x, mask, args, dims, implied=dims) if is_valid else None


@rule(row.normalize)
def our_normalize(
    x: Operand, mask: object, p: object, dim: Ints | None, *args: object
) -> Description:
    return _ours(x, mask, args, labels_at(dim, x.rank), implied=[])


@rule(softmax.softmax)
def our_softmax(x: Operand, mask: object, dim: int | None, *args: object) -> Description:
    return _ours(x, mask, args, [softmax_dim(dim, x.rank)], implied=[], joins=True)
