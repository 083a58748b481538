"""A converted layer returns the strides that torch's would.

Later code depends on them: `.view` does, and so do the draws of dropout. They differ between
operators, devices and versions of torch, so we ask torch's operator, on a tiny tensor.
"""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._internals.compiler import evaluated_while_compiling
from isonorm._internals.tensors import is_alias, is_dtensor, suits_kernels

_OPERATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "batch_norm": lambda x: F.batch_norm(x, *x.new_ones(2, x.shape[1])),
    "instance_norm": lambda x: torch.instance_norm(
        x, None, None, None, None, True, 0.0, 1.0, False
    ),
    "group_norm": lambda x: torch.group_norm(x, 1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:]),
    "softmax": lambda x: x.softmax(-1),
}
_Shape = tuple[int, ...]


def as_torch_takes(operator: str, x: Tensor) -> Tensor:
    """`x` in the layout of torch's result, since ours has that of the input.

    It is also copied where torch would save a copy for backward, so that `x += f(norm(x))` works.
    """
    if not (isinstance(x, Tensor) and (suits_kernels(x) or is_dtensor(x))):
        return x
    if x.is_nested or x.layout is not torch.strided or not x.is_floating_point():
        return x
    if x.is_contiguous() and (x.element_size() > 2 or not torch.is_grad_enabled()):
        return x
    if (x.dim() < 2 and operator in ("batch_norm", "instance_norm", "group_norm")) or not x.dim():
        return x
    shrunk = _shrunk if torch.compiler.is_compiling() else _shrunk_once
    order, saves_input = _behaviour(operator, *shrunk(x.shape, x.stride()), x.dtype, x.device)
    needs_copy = not saves_input and operator != "softmax" and torch.is_grad_enabled()
    if not needs_copy and _is_dense(x, order):
        return x
    copy = x.permute(order).clone(memory_format=torch.contiguous_format)
    return copy.permute([order.index(d) for d in range(x.dim())])


def _is_dense(x: Tensor, order: _Shape) -> bool:
    if order == (0, 2, 3, 1):
        return x.is_contiguous(memory_format=torch.channels_last)
    return x.permute(order).is_contiguous()


def _shrunk(shape: _Shape, strides: _Shape) -> tuple[_Shape, _Shape]:
    """Sizes of at most 2, and dense strides in the same order."""
    sizes = [2 if size > 1 else 1 for size in shape]
    pairs = list(zip(sizes, strides, strict=True))
    inner = [math.prod([size for size, other in pairs if 0 < other < own]) for own in strides]
    return tuple(sizes), tuple([n if own > 0 else 0 for n, own in zip(inner, strides, strict=True)])


_shrunk_once = functools.lru_cache(maxsize=256)(_shrunk)


@evaluated_while_compiling
def _behaviour(operator: str, *tensor: object) -> tuple[_Shape, bool]:
    """The dimensions of the result from the outermost in, and whether the input is saved."""
    return _probed(operator, *tensor)


@functools.lru_cache(maxsize=1024)
def _probed(
    operator: str, shape: _Shape, strides: _Shape, dtype: torch.dtype, device: torch.device
) -> tuple[_Shape, bool]:
    def probe() -> tuple[_Shape, bool]:
        x = torch.ones(math.prod(shape), dtype=dtype, device=device).as_strided(shape, strides)
        saved: list[Tensor] = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: x):
            y = _OPERATORS[operator](x.requires_grad_())
        order = sorted(range(y.dim()), key=lambda d: -y.stride()[d])
        return tuple(order), any(is_alias(x, other) for other in saved)

    with ThreadPoolExecutor(1) as thread:  # has none of the caller's modes, tracers and hooks
        return thread.submit(probe).result()
