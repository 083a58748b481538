"""Attention and products between batches, in which each sample meets only itself."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import Refusal
from ...padding import Dim, Padding, has_batch, moved
from ...registry import Function
from ...rules import attention, products
from ...rules.common import aligned
from ...tensor import PaddedTensor, dims_of, padding_of
from ..run import Run
from .costs import costs_on
from .forms import (
    form,
    from_samples,
    pieces_of,
    require_cheap_loop,
    require_gain,
    samples_of,
    unpacking_cost,
)
from .positionwise import by_weight
from .tensor import data_of, values_of

_Operands = Sequence[tuple[Tensor, list[Any]]]


def _each_sample(
    run: Run, operands: _Operands, held: dict[Any, Dim], work: float, function: Function
) -> list[Tensor]:
    """`function` of each sample's operands, if a loop pays. The padded batch would take `work`."""
    shares = [1.0] * run.samples
    for dim in held.values():
        for factor in dim:
            if factor.lengths is not None:
                counts = run.counts_of((factor,))
                shares = [share * n / factor.size for share, n in zip(shares, counts, strict=True)]
    tensors = [x for x, _ in operands]
    saved = work * (1 - sum(shares) / run.samples) + unpacking_cost(*tensors)
    if not any(map(values_of, tensors)):
        require_gain(tensors[0], saved, run.samples * costs_on(tensors[0]).turn)
    require_cheap_loop(run, tensors[0], saved)
    samples = [samples_of(run, x, [held[label] for label in labels]) for x, labels in operands]
    return list(map(function, *samples))


@form(attention.attention, starts=True)
def scaled_dot_product(
    run: Run,
    function: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **kwargs: Any,
) -> Tensor:
    operands, held, scores = attention.lined_up(query, key, value, attn_mask, kwargs)
    dims = [*scores[:-1], ()]
    if attn_mask is None and not dropout_p and _has_varlen(run, query, key, value):
        return _varlen(run, query, key, value, is_causal, kwargs)

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        return function(q, k, v, mask, dropout_p, is_causal, **kwargs)

    # Each score takes two products, and an exponential that costs about as much as a copy.
    features, move = query.shape[-1], costs_on(data_of(query)).move
    work = (
        query.numel() / features * key.shape[-2] * (2 * features + move * (4 if dropout_p else 1))
    )
    results = _each_sample(run, operands, held, work, attend)
    return from_samples(run, results, dims, [results[run.largest]], may_stay_apart=False)


def varlen_kernel(x: Tensor, features: int) -> Function | None:
    """torch's attention for packed batches, where it has one: FlashAttention on CUDA."""
    if not (x.is_cuda and x.dtype in (torch.float16, torch.bfloat16)) or torch.version.hip:
        return None
    cuda = torch.backends.cuda
    if features % 8 or features > 128 or torch.cuda.get_device_capability(x.device) < (8, 0):
        return None
    if not (cuda.is_flash_attention_available() and cuda.flash_sdp_enabled()):
        return None
    from torch.nn.attention.varlen import varlen_attn  # slow to import

    return varlen_attn


def _has_varlen(run: Run, query: Tensor, key: Tensor, value: Tensor) -> bool:
    """For (N, heads, T, D) operands, of which one is packed."""
    tensors = query, key, value
    return (
        varlen_kernel(data_of(query), query.shape[-1]) is not None
        and any(map(values_of, tensors))
        and all(type(x) is PaddedTensor and x.dim() == 4 for x in tensors)
        and all(dims_of(x)[0] == run.batch and padding_of(x).padded == (2,) for x in tensors)
        and query.dtype == key.dtype == value.dtype
        and key.shape == value.shape
        and query.shape[1] % key.shape[1] == 0
    )


def _varlen(
    run: Run, query: Tensor, key: Tensor, value: Tensor, is_causal: bool, kwargs: dict[str, Any]
) -> Tensor:
    layouts = [run.packer.layout(padding_of(x), x) for x in (query, key, value)]
    queries, keys = layouts[0].positions, layouts[1].positions
    if is_causal and queries is not keys:
        raise Refusal("the kernel aligns a causal mask with the last key, and torch with the first")
    q, k, v = (
        pieces_of(x, layout, 1)[0][0].transpose(0, 1).contiguous()
        for x, layout in zip((query, key, value), layouts, strict=True)
    )
    if k.shape[1] != q.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    offsets = [moved(positions.offsets.int(), q.device) for positions in (queries, keys)]
    kernel: Any = varlen_kernel(q, q.shape[-1])
    options = {"scale": kwargs.get("scale"), "window_size": (-1, 0 if is_causal else -1)}
    result = kernel(q, k, v, *offsets, max(queries.each), max(keys.each), **options)
    result = result.transpose(0, 1).unsqueeze(0)
    return run.packer.outline(layouts[0], [result], [query])


def _product(run: Run, operands: _Operands, output: list[Any], function: Function) -> Tensor:
    held = aligned(operands)
    if any(has_batch(dim) for label, dim in held.items() if label not in output):
        raise Refusal("it sums over the batch")
    sizes: dict[Any, int] = {}
    for x, labels in operands:
        sizes |= {key: max(n, sizes.get(key, 1)) for key, n in zip(labels, x.shape, strict=True)}
    dims = [held[label] for label in output]
    if any(dim and not has_batch(dim) for dim in dims):
        run.packer.layout(Padding(dims))  # before any work is done
    results = _each_sample(run, operands, held, math.prod(sizes.values()), function)
    return from_samples(run, results, dims, may_stay_apart=False)


@form(products.matmul, starts=True)
def matmul(run: Run, function: Function, a: Tensor, b: Tensor) -> Tensor:
    if type(b) is not PaddedTensor and b.dim() == 2 and not dims_of(a)[-1]:
        return by_weight(run, a, b.T, lambda x: function(x, b))
    return _product(run, *products.matmul_labels(a, b), function)


@form(products.einsum, starts=True)
def einsum(run: Run, function: Function, equation: Any, *tensors: Any) -> Tensor:
    operands, output = products.einsum_labels(equation, tensors)
    if len(operands) < 2:
        raise Refusal("it may be a view")
    return _product(run, operands, output, lambda *samples: function(equation, *samples))
