"""Run a kernel on torch's own thread pool. Numba's pool would compete with it for the cores."""

import ctypes
import functools
import warnings
from array import array
from pathlib import Path
from typing import Any

import torch

from .compiler import compile_kernel, helper
from .simd import CACHE_LINE, LANES

# Waking a thread costs about as much as normalizing this many elements.
_ELEMENTS_PER_WORKER = 1 << 14

# The stages of a kernel. A task that owns whole statistics runs them back to back, in cache.
REDUCE, FINALIZE, APPLY = 1, 2, 4
ALL_STAGES = REDUCE | FINALIZE | APPLY
COLLECT = 8  # after all workers have finished, one of them adds up what they found

_BLANK = array("d", [0.0])
_LOW = 1 << 40  # a view of freed storage points just past null
_ZERO, _ONE = ctypes.c_int64(0), ctypes.c_int64(1)  # converted once, and not in every call


def count_workers(elements: int, threads: int) -> int:
    return max(1, min(threads, elements // _ELEMENTS_PER_WORKER))


def scratch(size: int) -> "array[float]":
    """Zeroed room for `size` values of up to 8 bytes. A tensor takes ten times as long to make."""
    return _BLANK * (size + CACHE_LINE // 8)  # `launch` starts it on a cache line


def in_vectors(size: int) -> int:
    """A size, rounded up to whole vectors."""
    return size + -size % LANES


@helper
def share(a: Any, worker: int) -> range:
    """A worker's tasks. They do not depend on which thread runs it, so neither do the results."""
    return range(worker * a.tasks // a.workers, (worker + 1) * a.tasks // a.workers)


def launch(
    kernel: Any,
    dtype: torch.dtype,
    arguments: tuple[Any, ...],
    tasks: int,
    workers: int,
    rounds: tuple[int, ...] = (ALL_STAGES,),
) -> None:
    """Run `tasks` tasks, shared among `workers`. The caller vouches for each size and dtype.

    Each of the `rounds` is a set of stages, which all workers finish before the next round starts.
    """
    _, callback, pack, pointers = compile_kernel(kernel, type(arguments), dtype)
    values = list(arguments)
    for position in pointers:
        memory = values[position]
        if memory is None:
            values[position] = 0
        elif type(memory) is array:
            values[position] = memory.buffer_info()[0] + CACHE_LINE - 1 & -CACHE_LINE
        else:
            values[position] = address = memory.data_ptr()
            if not memory.is_cpu or (address < _LOW and _is_freed(memory)):
                raise RuntimeError(
                    f"a CPU kernel needs data on the CPU: got a tensor on {memory.device} at "
                    f"address {address}. Was its storage freed or replaced?"
                )
    for stages in rounds:
        stop = _ONE if workers == 1 or stages == COLLECT else ctypes.c_int64(workers)
        _parallel_for()(_ZERO, stop, _ONE, callback, pack(*values, tasks, workers, stages))


def _is_freed(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize


def _serial_for(begin: Any, end: Any, grain: Any, callback: Any, arguments: bytes) -> None:
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)
    signature(callback.value)(begin, end, arguments)


@functools.cache
def _parallel_for() -> Any:
    """`torch_parallel_for`, from torch's stable C ABI. It obeys `torch.set_num_threads`."""
    folder = Path(torch.__file__).parent / "lib"
    for name in "libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll":
        try:
            return ctypes.CDLL(str(folder / name)).torch_parallel_for
        except (OSError, AttributeError):
            continue
    warnings.warn(
        f"isonorm's CPU kernels run on one thread: torch_parallel_for was not found in {folder}.",
        stacklevel=2,
    )
    return _serial_for
