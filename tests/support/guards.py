"""Run the CPU kernels with every buffer against a page that may not be touched.

A kernel sees nothing but the buffers that it is launched with: inputs, masks, parameters, outputs,
tables and scratch. Each launch here runs on copies of them, once with a guard page just before each
and once with one just after. An access even a byte outside ends the process.
"""

import contextlib
import ctypes
import mmap
from unittest import mock

import torch

from isonorm._kernels.cpu import plan
from isonorm._kernels.cpu.launch import launcher

from .inputs import fresh_plans

SIDES = ("before", "after")
_GUARD = 1 << 24  # wider than any row here, so that a stray row cannot leap it


class GuardedCopy:
    def __init__(self, address, size, side):
        room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        self.pages = mmap.mmap(-1, _GUARD + room + _GUARD, mmap.MAP_PRIVATE)
        whole = torch.frombuffer(self.pages, dtype=torch.uint8)
        for guard in whole[:_GUARD], whole[-_GUARD:]:
            _forbid(guard)
        start = _GUARD + (room - size if side == "after" else 0)
        self.bytes, self.original = whole[start : start + size], address
        ctypes.memmove(self.bytes.data_ptr(), address, size)

    def write_back(self):
        ctypes.memmove(self.original, self.bytes.data_ptr(), len(self.bytes))


def _forbid(pages):
    address, size, no_access = ctypes.c_void_p(pages.data_ptr()), ctypes.c_size_t(len(pages)), 0
    assert ctypes.CDLL(None).mprotect(address, size, no_access) == 0


def _moved(tensor, side, copies):
    """A tensor's copy. One that is passed twice is copied once."""
    shape, strides = tensor.shape, tensor.stride()
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    extent = tensor.data_ptr(), (last + 1) * tensor.itemsize
    if extent not in copies:
        copies[extent] = GuardedCopy(*extent, side)
    return copies[extent].bytes.view(tensor.dtype).as_strided(shape, strides)


@contextlib.contextmanager
def guarded(sides=SIDES):
    """Guard every launch in the block. The results are those of the last of `sides`."""
    counts = []

    def guarded_launcher(names, scratch, aliases, rounds):
        launch = launcher([*names, *scratch], {}, aliases, rounds)

        def guarded_launch(tensors):
            nans = (torch.full([size], 255, dtype=torch.uint8) for size in scratch.values())
            tensors = *tensors, *nans
            for side in sides:
                copies = {}
                launch(tuple(_moved(tensor, side, copies) for tensor in tensors))
            for copy in copies.values():
                copy.write_back()
            counts.append(len(copies))

        return guarded_launch

    with mock.patch.object(plan, "launcher", guarded_launcher), fresh_plans():
        yield
    assert counts, "no kernel was launched between guards"
    assert min(counts) >= 2, "a kernel was given buffers in a form that the guards do not know"
