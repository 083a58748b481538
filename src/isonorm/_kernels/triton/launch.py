"""Launch a kernel on its tensors' device, and on the current stream of that."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
import triton
import triton.language as tl

INTERPRETED = bool(triton.knobs.runtime.interpret)

# CUDA takes 2³¹ programs in a launch, but HIP only 2³² threads, and a program has up to 2¹⁰.
MOST_PROGRAMS = 1 << 21
WARP = 32  # threads, in the warps that callers count
_REGISTERS = 128  # of a thread, so that 16 warps fit on a multiprocessor


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit` for a launchable function. Its first argument is the `first` program's number.

    Triton would compile again whenever an integer becomes 1 or a multiple of 16.
    """
    sizes = [name for name, kind in function.__annotations__.items() if kind is tl.int64]
    return triton.jit(function, do_not_specialize=sizes)


def launch(function: Any, device: torch.device, programs: int, warps: int, *arguments: Any) -> None:
    """The caller vouches for each size, dtype and device."""
    options = {"num_warps": warps, "enable_fp_fusion": True}
    if torch.version.hip is None:  # or NVIDIA's assembler may spill in order to use fewer
        options["maxnreg"] = _REGISTERS
    elif not INTERPRETED:  # with more threads than planned, each would load under 16 bytes
        options["num_warps"] = max(warps * WARP // _wave_size(device), 1)
    with _like_a_gpu() if INTERPRETED else torch.cuda.device(device.index):
        for first in range(0, programs, MOST_PROGRAMS):
            function[(min(programs - first, MOST_PROGRAMS),)](first, *arguments, **options)


@functools.cache
def _wave_size(device: torch.device) -> int:
    with torch.cuda.device(device.index):
        return triton.runtime.driver.active.get_current_target().warp_size


@contextlib.contextmanager
def _like_a_gpu() -> Iterator[None]:
    """The interpreter computes with NumPy, which warns of each inf that is then selected away."""
    with numpy.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield
