"""Check and copy a call's lengths or mask in one launch, where torch takes five to nine."""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .arguments import Data, disguised, size
from .arithmetic import program
from .launch import Round, launcher

_BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["first"], debug=True)  # without that, assertions are left out
def copy_within(first: tl.int64, sizes: tl.tuple, data: Data) -> None:
    """`sizes` has the number of values, and then their limits, which take turns."""
    index = program(first) * _BLOCK + tl.arange(0, _BLOCK)
    values = tl.load(data.x + index, index < size(sizes[0]), 0)
    whole, limit = values.to(tl.int64), tl.zeros_like(index)
    for d in tl.static_range(1, len(sizes)):
        limit = tl.where(index % (len(sizes) - 1) == d - 1, size(sizes[d]), limit)
    tl.device_assert(
        (whole == values) & (whole >= 0) & (whole <= limit),
        "lengths must lie between 0 and the padded size, and a mask must hold only 1 and 0",
    )
    tl.store(data.out + index, whole, index < size(sizes[0]))


def checked_copy(like: Tensor, limits: Sequence[int]) -> Callable[[Tensor], Tensor]:
    """A function from a contiguous tensor to one like this, with the same values."""
    shape, dtype, device, count = like.shape, like.dtype, like.device, like.numel()
    sizes = tuple(map(disguised, (count, *limits)))
    only = Round(copy_within, -(-count // _BLOCK.value), 4, sizes, "x out")
    launch = launcher(["x", "out"], {}, [only], device)

    def copied(given: Tensor) -> Tensor:
        launch((given, copy := torch.empty(shape, dtype=dtype, device=device)))
        return copy

    return copied
