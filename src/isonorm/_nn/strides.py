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
from torch.compiler import is_dynamo_compiling

from isonorm._core.values import known_true
from isonorm._internals.compiler import evaluated_while_compiling, exporting
from isonorm._internals.tensors import is_alias
from isonorm._padded import PaddedTensor

_OPERATORS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "batch_norm": lambda x, _: F.batch_norm(x, *x.new_ones(2, x.shape[1])),
    "instance_norm": lambda x, _: torch.instance_norm(
        x, None, None, None, None, True, 0.0, 1.0, False
    ),
    "group_norm": lambda x, _: torch.group_norm(x, 1),
    "layer_norm": lambda x, _: F.layer_norm(x, x.shape[-1:]),
    "rms_norm": lambda x, rank: F.rms_norm(x, x.shape[-rank:]),
    "softmax": lambda x, _: x.softmax(-1),
}
_Shape = tuple[int, ...]


def with_torch_strides(operator: str, x: Tensor, rank: int = 1) -> Tensor:
    """`x` with the strides of torch's output, since our output has the strides of its input.

    It is also copied where torch would save a copy for backward, so that `x += f(norm(x))` works.
    `rank` is the number of normalized dimensions.
    """
    if not isinstance(x, Tensor) or type(x) is PaddedTensor or x.is_nested:
        return x
    if x.layout is not torch.strided:
        return x
    shape, may_be_symbolic = x.shape, is_dynamo_compiling() or type(x) is not Tensor
    # A dimension of size 1 may have any stride, by which a convolution then picks its layout.
    has_one = any(known_true(size == 1) for size in shape) if may_be_symbolic else 1 in shape
    if not has_one and x.is_contiguous() and x.itemsize > 2:
        return x
    if may_be_symbolic and exporting():  # the graph gets torch's own operator
        return x
    has_grad = torch.is_grad_enabled()
    find = _strides_of_copy if may_be_symbolic else _cached_strides_of_copy
    strides = find(operator, rank, shape, x.stride(), x.dtype, x.device, has_grad)
    return x if strides is None else x.new_empty_strided(shape, strides).copy_(x)


def _strides_of_copy(
    operator: str,
    rank: int,
    shape: _Shape,
    strides: _Shape,
    dtype: torch.dtype,
    device: torch.device,
    has_grad: bool,
) -> _Shape | None:
    """None if the input needs no copy."""
    has_channels = operator in ("batch_norm", "instance_norm", "group_norm")
    if (
        len(shape) <= has_channels
        or not dtype.is_floating_point
        or known_true(math.prod(shape) == 0)
    ):
        return None
    sizes, given = _shrunk(shape, strides)
    wanted, saves_input = _probed_outside_graph(operator, rank, sizes, given, dtype, device)
    if wanted == given and (saves_input or operator == "softmax" or not has_grad):
        return None
    pairs = list(zip(shape, wanted, strict=True))
    return tuple([math.prod([size for size, other in pairs if other < own]) for own in wanted])


_cached_strides_of_copy = functools.lru_cache(maxsize=1024)(_strides_of_copy)


def _shrunk(shape: _Shape, strides: _Shape) -> tuple[_Shape, _Shape]:
    """Sizes of at most 2, and strides in the same order, with gaps in the same places."""
    sizes = [1 if known_true(size == 1) else 2 for size in shape]
    ends = [1, *[n * own for n, own in zip(shape, strides, strict=True) if not known_true(n == 1)]]
    dims = list(zip(sizes, strides, strict=True))
    gaps = [own for own in strides if own > 0 and not any(own == end for end in ends)]

    def shrunk(own: int) -> int:
        inner = [size for size, other in dims if 0 < other < own]
        return math.prod(inner) * 2 ** len([gap for gap in gaps if gap <= own])

    return tuple(sizes), tuple([shrunk(own) if own > 0 else 0 for own in strides])


@evaluated_while_compiling
def _probed_outside_graph(*arguments: object) -> tuple[_Shape, bool]:
    """The compiler ignores an `lru_cache`, and would trace the probe if it called it directly."""
    return _probed(*arguments)


@functools.lru_cache(maxsize=1024)
def _probed(
    operator: str,
    rank: int,
    shape: _Shape,
    strides: _Shape,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[_Shape, bool]:
    """The strides of torch's output, and whether torch saves the input for backward."""

    def probe() -> tuple[_Shape, bool]:
        x = torch.ones(sum(strides) + 1, dtype=dtype, device=device).as_strided(shape, strides)
        saved: list[Tensor] = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: x):
            y = _OPERATORS[operator](x.requires_grad_(), rank)
        return y.stride(), any(is_alias(x, other) for other in saved)

    with ThreadPoolExecutor(1) as thread:  # has none of the caller's modes, tracers and hooks
        return thread.submit(probe).result()
