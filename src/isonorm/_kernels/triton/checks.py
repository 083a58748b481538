"""Check and copy a call's lengths or mask in one launch, where torch takes five to nine."""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .arguments import Pointers, decode
from .arithmetic import program_id
from .launch import KernelCall, launcher

_BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["first"], debug=True)  # without debug, assertions are left out
def copy_within(first: tl.int64, sizes: tl.tuple, ptrs: Pointers) -> None:
    """`sizes` is the number of values, and then k upper limits. Value i has limit i % k."""
    index = program_id(first) * _BLOCK + tl.arange(0, _BLOCK)
    values = tl.load(ptrs.x + index, index < decode(sizes[0]), 0)
    integers, limit = values.to(tl.int64), tl.zeros_like(index)
    for d in tl.static_range(1, len(sizes)):
        limit = tl.where(index % (len(sizes) - 1) == d - 1, decode(sizes[d]), limit)
    tl.device_assert(
        (integers == values) & (integers >= 0) & (integers <= limit),
        "lengths must lie between 0 and the padded size, and a mask must hold only 1 and 0",
    )
    tl.store(ptrs.out + index, integers, index < decode(sizes[0]))


def checked_copy(like: Tensor, limits: Sequence[int]) -> Callable[[Tensor], Tensor]:
    """A function that copies a contiguous tensor to one of the shape and dtype of `like`."""
    shape, dtype, device, count = like.shape, like.dtype, like.device, like.numel()
    call = KernelCall(copy_within, -(-count // _BLOCK.value), 4, (count, *limits), "x out")
    launch = launcher(["x", "out"], {}, [call], device)

    def copied(given: Tensor) -> Tensor:
        launch((given, copy := torch.empty(shape, dtype=dtype, device=device)))
        return copy

    return copied
