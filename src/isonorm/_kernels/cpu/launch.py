"""Run kernels on torch's own thread pool. Numba's pool would compete with it for the cores."""

import ctypes
import functools
import itertools
import struct
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from ..cache import picker
from ..problem import Launch
from .arguments import POINTERS, Numbers, Variant
from .compiler import Kernel, address_of
from .simd.pointers import CACHE_LINE

# Scratch memory that no call is using, with its address. New memory would be zeroed by one thread,
# and then fetched from that thread's cache by the others.
_SPARE: list[tuple[numpy.ndarray, int]] = []
_SPARE_BYTES = 1 << 20  # of each. There are as many as calls have run at once
_LOW = 1 << 40  # a lower address may be a view of freed storage, which is its offset from null
_NUMBERS = struct.Struct("".join("qd"[kind is float] for kind in Numbers.__annotations__.values()))
_ZERO, _ONE = ctypes.c_int64(0), ctypes.c_int64(1)  # converted once, and not in every call


class Round(NamedTuple):
    """One run of a kernel. All its workers finish before the next round starts."""

    kernel: Kernel
    variant: Variant
    numbers: Numbers


def launcher(
    tensors: list[str], scratch: dict[str, int], aliases: dict[str, str], rounds: list[Round]
) -> Launch:
    """A function that takes a call's tensors, and runs the rounds on them.

    `tensors` names the pointer to each tensor, `scratch` the pointers to so many bytes of scratch
    memory, and `aliases` those that equal another. Any other pointer is null. Nothing is checked
    here: the caller guarantees each size and dtype.
    """
    places = {name: place for place, name in enumerate([*tensors, *scratch])}
    places |= {alias: places[name] for alias, name in aliases.items()}
    in_order = picker([places[name] for name in POINTERS if name in places])
    pack = _layout("".join("q" if name in places else "8x" for name in POINTERS)).pack
    sizes = ((size + CACHE_LINE - 1) & -CACHE_LINE for size in scratch.values())
    *starts, needed = itertools.accumulate(sizes, initial=0)
    uses_spare = 0 < needed <= _SPARE_BYTES
    runs = [(_runner(*one[:2], one.numbers.workers), _NUMBERS.pack(*one.numbers)) for one in rounds]

    def launch(tensors: tuple[Tensor, ...]) -> None:
        addresses = [*map(_data_ptr, tensors)]
        if min(addresses) < _LOW:
            _refuse_freed(tensors)
        if needed:
            memory = _spare() if uses_spare else _allocated(needed)
            addresses += map(memory[1].__add__, starts)
        pointers = pack(*in_order(addresses))
        for run, numbers in runs:
            run(pointers + numbers)  # these bytes are the kernel's `a`
        if uses_spare:
            _SPARE.append(memory)

    return launch


_data_ptr = Tensor.data_ptr
_layout = functools.cache(struct.Struct)


def _spare() -> tuple[numpy.ndarray, int]:
    try:
        return _SPARE.pop()
    except IndexError:
        return _allocated(_SPARE_BYTES)


def _allocated(size: int) -> tuple[numpy.ndarray, int]:
    memory = numpy.empty(size + CACHE_LINE, numpy.uint8)
    return memory, (memory.ctypes.data + CACHE_LINE - 1) & -CACHE_LINE


def _refuse_freed(tensors: tuple[Tensor, ...]) -> None:
    for tensor in tensors:
        if tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize:
            raise RuntimeError(
                f"a CPU kernel needs data: got a tensor at address {tensor.data_ptr()}. "
                "Was its storage freed or replaced?"
            )


@functools.lru_cache(maxsize=1024)
def _runner(kernel: Kernel, variant: Variant, workers: int) -> Callable[[bytes], object]:
    """A function of the packed arguments, which calls the kernel with each thread's workers.

    Like any call through ctypes, it releases the GIL.
    """
    address, stop = address_of(kernel, variant), ctypes.c_int64(workers)
    if workers > 1 and (parallel_for := _parallel_for()) is not None:
        return functools.partial(parallel_for, _ZERO, stop, _ONE, ctypes.c_void_p(address))
    return functools.partial(ctypes.CFUNCTYPE(None)(address), _ZERO, stop)


@functools.cache
def _parallel_for() -> Callable[..., object] | None:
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
    return None
