"""Attention on the packed data as it is, by torch's variable-length FlashAttention."""

import functools
import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._internals.operators import flash_attention
from isonorm._ops import selfcheck

from ..layout import BATCH, axis
from ..tensor import PaddedTensor, from_data

_DTYPES = torch.float16, torch.bfloat16


def has_flash_attention(device: torch.device) -> bool:
    cuda = torch.backends.cuda
    return (
        device.type == "cuda"
        and torch.version.hip is None
        and cuda.is_flash_attention_available()
        and cuda.flash_sdp_enabled()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def attention(
    operands: Sequence[Tensor],
    dropout_p: float,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """For an (N, heads, T, D) query, key and value. None if the kernel cannot take them."""
    device = operands[0].device
    if not has_flash_attention(device):
        return None
    batches = [x for x in operands if type(x) is PaddedTensor and _is_packed(x)]
    if len(batches) < 3:
        return None
    dtypes = {x.dtype for x in batches}
    if torch.is_autocast_enabled(device.type) and torch.float64 not in dtypes:
        dtypes = {torch.get_autocast_dtype(device.type)}
    (query, key, value), dtype = batches, dtypes.pop()
    groups, spare = divmod(query.shape[1], key.shape[1])
    features = query.shape[3]
    if dtypes or dtype not in _DTYPES or features % 8 or features > 128:
        return None
    if spare or (groups > 1 and not enable_gqa) or key._data.shape != value._data.shape:
        return None
    offsets = [
        x._batch.index("offsets", device, functools.partial(_offsets, x._batch.rows))
        for x in (query, key)
    ]
    if not selfcheck.passes("variable-length attention", _compare, device, dtype, features):
        return None
    q, k, v = (x._data[0].transpose(0, 1).to(dtype).contiguous() for x in batches)
    if groups > 1:
        k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    longest = [max(x._batch.rows) for x in (query, key)]
    result = flash_attention(
        q, k, v, *offsets, *longest, dropout_p=dropout_p, is_causal=is_causal, scale=scale
    )
    return from_data(result.transpose(0, 1).unsqueeze(0), query._layout, query._batch)


def _is_packed(x: PaddedTensor) -> bool:
    dims, batch = x._layout.dims, x._batch
    is_laid_out = len(dims) == 4 and dims[::2] == ((BATCH,), (axis(0),)) and x._layout.axes == 1
    return is_laid_out and not batch.is_traced and min(batch.rows, default=0) > 0


def _offsets(lengths: Sequence[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cpu")


def _compare(device: torch.device, dtype: torch.dtype, features: int) -> None:
    """Causal self-attention and cross-attention, against each sample alone in float64."""
    queries = 9, 1, 20
    for keys, is_causal in (queries, True), ((4, 17, 2), False):
        lengths = queries, keys, keys
        inputs = [
            selfcheck.noise(sum(each), 2, features, phase=i).to(dtype)
            for i, each in enumerate(lengths)
        ]

        leaves = [x.double().requires_grad_() for x in inputs]
        parts = [x.transpose(0, 1).split(n, 1) for x, n in zip(leaves, lengths, strict=True)]
        alone = functools.partial(F.scaled_dot_product_attention, is_causal=is_causal, scale=0.2)
        each = list(map(alone, *parts))
        wanted = torch.cat(each, 1).transpose(0, 1)
        wanted_grads = torch.autograd.grad(wanted, leaves, leaves[0].detach())

        leaves = [x.to(device).requires_grad_() for x in inputs]
        offsets = [_offsets(n).to(device) for n in (queries, keys)]
        longest = max(queries), max(keys)
        found = flash_attention(
            *leaves, *offsets, *longest, dropout_p=0.0, is_causal=is_causal, scale=0.2
        )
        grads = torch.autograd.grad(found, leaves, leaves[0].detach())
        selfcheck.assert_near([found, *grads], [wanted, *wanted_grads], dtype)
