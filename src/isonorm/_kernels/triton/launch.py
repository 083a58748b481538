"""Launch kernels on their tensors' device, and on its current stream.

Triton's launcher works out anew in every call which compiled kernel it needs. For a plan that never
changes, so only its first call goes that way. Later ones pass addresses to the compiled kernel.
"""

import contextlib
import functools
import math
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy
import torch
import triton
from torch import Tensor

from ..cache import Picker, arranger
from ..problem import Launch
from .arguments import Pointers, encoded

INTERPRETED = bool(triton.knobs.runtime.interpret)

# CUDA takes 2³¹ programs in a launch, but HIP only 2³² threads, and a program has up to 2¹⁰.
MOST_PROGRAMS = 1 << 21
WARP = 32  # the threads of a warp in `KernelCall`, whatever the GPU has


def kernel(function: Callable[..., None]) -> triton.JITFunction:
    """`triton.jit` for a function of (first, scalars, pointers) that the host launches.

    A long grid takes several launches, and `first` is the number of each one's first program.
    """
    return triton.jit(function, do_not_specialize=["first"])


class KernelCall(NamedTuple):
    kernel: triton.JITFunction
    programs: int
    warps: int
    scalars: tuple[object, ...]  # not yet `encoded`
    # The pointers to pass, such as "out statistics=table": `out` is the tensor of that name, and
    # `statistics` is the tensor named "table". A pointer whose tensor does not exist is None.
    pointers: str
    registers: int = 128  # of a thread, so that 16 warps fit on a multiprocessor


# A compiled kernel's launcher, its programs, its other arguments, and a picker for its pointers.
_DirectLaunch = tuple[Callable[..., None], int, tuple[object, ...], Picker]


def launcher(
    names: list[str],
    scratch: dict[str, int],
    calls: list[KernelCall],
    device: torch.device,
    pointers_type: type[NamedTuple] = Pointers,
) -> Launch:
    """A function that takes tensors of these names, allocates float32 scratch, and makes the calls.

    It checks nothing, so the caller must know that each tensor's size, dtype and device are right.
    """
    names, index = [*names, *scratch], device.index or 0
    allocators = [
        functools.partial(torch.empty, size, dtype=torch.float32, device=device)
        for size in scratch.values()
    ]
    prepared = [
        (call, encoded(call.scalars), _pointer_picker(call, names, pointers_type)) for call in calls
    ]
    direct: list[_DirectLaunch] = []

    def through_triton(tensors: tuple[Tensor, ...]) -> list[_DirectLaunch]:
        """Launch the slow way, and return what it takes to repeat those launches directly."""
        launches: list[_DirectLaunch] = []
        with _quiet_numpy() if INTERPRETED else torch.cuda.device(device.index):
            for call, scalars, pointers_of in prepared:
                pointers = pointers_type._make(pointers_of((*tensors, None)))
                options = _options(call, device)
                for first in range(0, call.programs, MOST_PROGRAMS):
                    programs = min(call.programs - first, MOST_PROGRAMS)
                    compiled = call.kernel[(programs,)](first, scalars, pointers, **options)
                    if hasattr(compiled, "packed_metadata"):
                        # The Nones are the metadata for launch hooks, and the two hooks.
                        head = compiled.function, compiled.packed_metadata, None, None, None
                        arguments = *head, first, scalars
                        launches.append((compiled.run, programs, arguments, pointers_of))
        return launches

    def launch(tensors: tuple[Tensor, ...]) -> None:
        tensors += (*map(operator.call, allocators),)
        addresses = [*map(Tensor.data_ptr, tensors)]
        is_aligned = not math.gcd(*addresses) % 16  # as the kernels were compiled to expect
        if (
            direct
            and is_aligned
            and (driver := triton.runtime.driver.active).get_current_device() == index
        ):
            stream = driver.get_current_stream(index)
            addresses.append(None)  # type: ignore[arg-type]
            for run, programs, arguments, pointers_of in direct:
                run(programs, 1, 1, stream, *arguments, pointers_of(addresses))
        elif (launches := through_triton(tensors)) and is_aligned:
            direct[:] = launches

    return launch


def _pointer_picker(call: KernelCall, names: list[str], pointers_type: type[NamedTuple]) -> Picker:
    sources = {entry.split("=")[0]: entry.split("=")[-1] for entry in call.pointers.split()}
    return arranger(names, [sources.get(field) for field in pointers_type._fields])


def _options(call: KernelCall, device: torch.device) -> dict[str, int]:
    options = {"num_warps": call.warps, "enable_fp_fusion": True}
    if torch.version.hip is None:  # without a limit, NVIDIA's assembler may spill to use fewer
        options["maxnreg"] = call.registers
    elif not INTERPRETED:  # AMD's warps are wider. With more threads, each loads under 16 bytes
        options["num_warps"] = max(call.warps * WARP // _wave_size(device), 1)
    return options


@functools.cache
def _wave_size(device: torch.device) -> int:
    with torch.cuda.device(device.index):
        return triton.runtime.driver.active.get_current_target().warp_size


@contextlib.contextmanager
def _quiet_numpy() -> Iterator[None]:
    """The interpreter computes with NumPy, which warns of each inf that a `where` then drops."""
    with numpy.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield
