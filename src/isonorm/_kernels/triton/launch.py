"""Launch kernels on their tensors' device, and on the current stream of that.

Triton's launcher works out anew in every call which compiled kernel it needs. A plan knows, so only
its first call goes that way, and later ones hand addresses straight to the compiled kernel.
"""

import contextlib
import functools
import math
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy
import torch
import triton
from torch import Tensor

from ..cache import arranger
from ..problem import Launch
from .arguments import Data

INTERPRETED = bool(triton.knobs.runtime.interpret)

# CUDA takes 2³¹ programs in a launch, but HIP only 2³² threads, and a program has up to 2¹⁰.
MOST_PROGRAMS = 1 << 21
WARP = 32  # threads, in the warps that callers count


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit` for a launchable function. It starts with the `first` program's number."""
    return triton.jit(function, do_not_specialize=["first"])


class Round(NamedTuple):
    """One kernel over one grid."""

    kernel: Any
    programs: int
    warps: int
    sizes: tuple[Any, ...]
    pointers: str  # the fields of `Data` that it gets, if they exist: "name" or "field=name"
    registers: int = 128  # of a thread, so that 16 warps fit on a multiprocessor


def launcher(
    names: list[str],
    scratch: dict[str, int],
    rounds: list[Round],
    device: torch.device,
    record: Any = Data,
) -> Launch:
    """For given tensors of these names, and float32 scratch of these sizes.

    The caller vouches for each size, dtype and device.
    """
    names = [*names, *scratch]
    allocators = [
        functools.partial(torch.empty, size, dtype=torch.float32, device=device)
        for size in scratch.values()
    ]
    grids = [
        (one, first, min(one.programs - first, MOST_PROGRAMS), _pointers_of(one, names, record))
        for one in rounds
        for first in range(0, one.programs, MOST_PROGRAMS)
    ]
    direct: list[Any] = []

    def through_triton(tensors: tuple[Tensor, ...]) -> list[Any]:
        """Launch the slow way, and return the same launches, ready to be made directly."""
        ready = []
        with _like_a_gpu() if INTERPRETED else torch.cuda.device(device.index):
            for one, first, programs, pointers_of in grids:
                data = record(*pointers_of((*tensors, None)))
                compiled = one.kernel[(programs,)](first, one.sizes, data, **_options(one, device))
                if hasattr(compiled, "packed_metadata"):
                    head = compiled.function, compiled.packed_metadata, None, None, None
                    ready.append((compiled.run, programs, (*head, first, one.sizes), pointers_of))
        return ready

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
            for run, programs, head, pointers_of in direct:
                run(programs, 1, 1, stream, *head, pointers_of(addresses))
        elif (ready := through_triton(tensors)) and is_aligned:
            direct[:] = ready

    index = device.index or 0
    return launch


def _pointers_of(one: Round, names: list[str], record: Any) -> Callable[[Any], Any]:
    """From the values of the names and then a None, to the fields of the record."""
    sources = {entry.split("=")[0]: entry.split("=")[-1] for entry in one.pointers.split()}
    return arranger(names, [sources.get(field) for field in record._fields])


def _options(one: Round, device: torch.device) -> dict[str, Any]:
    options = {"num_warps": one.warps, "enable_fp_fusion": True}
    if torch.version.hip is None:  # or NVIDIA's assembler may spill in order to use fewer
        options["maxnreg"] = one.registers
    elif not INTERPRETED:  # with more threads than planned, each would load under 16 bytes
        options["num_warps"] = max(one.warps * WARP // _wave_size(device), 1)
    return options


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
