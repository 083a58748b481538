"""torch's norms and ours. A statistic over padded positions comes from the masked kernels."""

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

from ..calls import Function, effects_of
from ..errors import refuse
from ..executors.stock import as_stock, is_stock
from ..layout import BATCH
from ..plans import Aligned, Call, Composite, Description, Group, Operand
from ..registry import composite, rule
from ..tensor import PaddedTensor
from .along import softmax_dim
from .common import along, label_at, labels_at, labels_of


@rule("layer_norm rms_norm")
def layer_norm(
    call: Call, /, input: Operand, normalized_shape: Any, *args: Any, **kwargs: Any
) -> Description:
    count = len(normalized_shape) if isinstance(normalized_shape, Sequence) else 1
    return along(input, labels_of(count)) if count <= input.rank else None


def _on_rows(function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For one image, torch's batch norm on a CPU can mistake the layout of the gradient."""
    if not torch.is_grad_enabled():
        return function(input, *args, **kwargs)
    if not input.is_contiguous() and (last := input.movedim(1, -1)).is_contiguous():
        return function(last.flatten(0, -2), *args, **kwargs).view(last.shape).movedim(-1, 1)
    return function(input.flatten(2), *args, **kwargs).view(input.shape)


@rule(F.batch_norm)
def batch_norm(call: Call, /, input: Operand, *args: Any, **kwargs: Any) -> Description:
    if input.rank < 2 or input.size(1) is None:
        return None
    is_training = effects_of(F.batch_norm).named((input, *args), kwargs).get("training")
    rows = _on_rows if input.rank > 3 else None
    return along(input, labels_of(input) if is_training else [], joins=True, call=rows)


@rule(F.group_norm, F.instance_norm)
def group_norm(call: Call, /, input: Operand, *args: Any, **kwargs: Any) -> Description:
    if input.rank < 2 or input.size(1) is None:
        return None
    named = effects_of(getattr(F, call.name)).named((input, *args), kwargs)
    if not named.get("use_input_stats", True):
        return along(input, [])

    def padded(group: Group, function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # Our norms keep any layout. torch's do not, and a model's next `view` may rely on that.
        is_kept = call.name == "group_norm" and x.dim() > 3 and x.movedim(1, -1).is_contiguous()
        x = x if is_kept else x.contiguous()
        return getattr(functional, call.name)(x, *args, **kwargs, mask=group.mask(input, x.device))

    def unpadded(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """For one image, torch's instance norm on a CPU has the fault of its batch norm."""
        return function(x.flatten(2), *args, **kwargs).view(x.shape)

    own = unpadded if call.name == "instance_norm" and input.rank > 3 else None
    once = named.get("running_mean") is not None  # the samples' statistics make one update
    return along(input, labels_of(input)[1:], fill=0, padded=padded, call=own, once=once)


def _ours(
    args: Sequence[Any], dims: Sequence[int], implied: Sequence[int], **options: Any
) -> Description:
    """An entry point that begins (x, mask), whose statistics are over `dims`.

    The mask may lack the `implied` dimensions.
    """
    x, mask, *_ = args
    steps = [y for y in split(args)[1] or () if isinstance(y, Operand)]
    if not isinstance(mask, Operand | None) or any(y.rank != x.rank for y in steps):
        return None
    if mask is not None and mask.rank != x.rank:

        def with_full_mask(function: Function, x: Tensor, mask: Tensor, *args: Any) -> Any:
            for d in sorted(implied):
                mask = mask.unsqueeze(x.dim() + d)
            return function(x, mask, *args)

        return Composite(with_full_mask) if mask.rank == x.rank - len(implied) else None

    def padded(group: Group, function: Function, data: Tensor, own: Any, *args: Any) -> Any:
        valid = group.mask(x, data.device)
        return function(data, valid if own is None else valid & own.bool(), *args)

    labelled = [(y, labels_of(x)) for y in (x, mask, *steps) if y is not None]
    return Aligned(labelled, labels_of(x), along=dims, fill=0, padded=padded, **options)


def _with_mask(function: Function, x: Any, mask: Any, lengths: Any, *args: Any) -> Any:
    if is_stock([x, lengths]):
        return as_stock(function, (x, mask, lengths, *args), {})
    lengths = lengths.filled() if type(lengths) is PaddedTensor else lengths
    valid = sent(lengths_to_mask(lengths, x.mask.shape[2:]).unsqueeze(1), x.device)
    return function(x, valid if mask is None else mask & valid, None, *args)


@rule(channel.batch_norm, synced.batch_norm)
def our_batch_norm(call: Call, /, *args: Any) -> Description:
    x, is_training = args[0], args[8]
    if args[2] is not None or x.rank < 2 or x.size(1) is None:
        return None if args[2] is None else Composite(_with_mask)
    return _ours(args, labels_of(x) if is_training else [], [1 - x.rank], joins=True)


@rule(channel.group_norm, channel.instance_norm, channel.given_norm, causal.group_norm)
@rule(synced.group_norm)
def our_group_norm(call: Call, /, *args: Any) -> Description:
    x = args[0]
    if args[2] is not None or x.rank < 2 or x.size(1) is None:
        return None if args[2] is None else Composite(_with_mask)
    # It is one call, since some of these take statistics for all samples, or gather from all ranks.
    return _ours(args, labels_of(x)[1:], [1 - x.rank], once=True)


@composite(moments.moments)
def our_moments(function: Function, x: Any, mask: Any, lengths: Any, *args: Any) -> Any:
    if lengths is not None:
        return _with_mask(function, x, mask, lengths, *args)
    if type(x) is not PaddedTensor:
        return function(x, mask.filled(), None, *args)
    if (
        x.dim() < 2
        or x._layout.dims[0] != (BATCH,)
        or len(x._layout.dims[1]) > 1
        or type(x.shape[1]) is not int
    ):
        refuse("moments need the samples on dimension 0, and unpadded channels on dimension 1")
    if mask is not None and mask.dim() < x.dim():
        mask = mask.unsqueeze(1)
    if mask is not None:
        mask = (torch.ones_like(x[:, :1], dtype=torch.bool) & mask.bool()).filled()
    return function(x.filled(), x.mask if mask is None else mask, None, *args)


@rule(row.layer_norm, row.rms_norm, synced.row_norm)
def our_row_norm(call: Call, /, *args: Any) -> Description:
    shape, dim = split(args)[0][-4:-2]
    count, rank = len(shape) if isinstance(shape, Sequence) else 1, args[0].rank
    first = -count if dim is None else label_at(dim, rank)
    dims = list(range(first, first + count))
    is_valid = -rank <= first <= -count and all(args[0].size(d) is not None for d in dims)
    return _ours(args, dims, dims) if is_valid else None


@rule(row.normalize)
def our_normalize(call: Call, /, *args: Any) -> Description:
    x, dim = args[0], args[3]
    return _ours(args, labels_of(x) if dim is None else labels_at(dim, x.rank), [])


@rule(softmax.softmax)
def our_softmax(call: Call, /, *args: Any) -> Description:
    return _ours(args, [softmax_dim(args[2], args[0].rank)], [], joins=True)
