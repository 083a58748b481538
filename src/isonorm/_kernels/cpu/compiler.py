"""Compile a kernel on first use, once per dtype, and keep it in Numba's disk cache."""

import contextlib
import ctypes
import functools
import gc
import hashlib
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numba
import torch
from numba.core import compiler_lock, registry, types

from isonorm._core import statistics

from .linking import HelperPipeline, KernelPipeline, ignore_literals
from .simd.arguments import ArgumentsType, field_types
from .simd.pointers import PointerType
from .simd.splitting import split_loops

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Division follows IEEE 754 rather than raising, and nothing is allocated.
_OPTIONS = {"error_model": "numpy", "_nrt": False}

# Appended to every kernel's own fields, and filled in by `launch`.
_SCHEDULE = {"tasks": types.int64, "workers": types.int64, "stages": types.int64}

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would inherit a lock that nobody releases.
    os.register_at_fork(
        before=compiler_lock.global_compiler_lock.acquire,
        after_in_parent=compiler_lock.global_compiler_lock.release,
        after_in_child=compiler_lock.global_compiler_lock.release,
    )


def helper(function: _Function, *, forceinline: bool = False) -> _Function:
    """Make a function callable from kernels. It is compiled for the types that it is given."""
    options = _OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    jit = numba.njit(forceinline=forceinline, pipeline_class=HelperPipeline, **options)
    return ignore_literals(jit(split_loops(function)))


def inline(function: _Function) -> _Function:
    """A helper that runs once per row or more, where a call would cost as much as its work."""
    return helper(function, forceinline=True)


class Compiled(NamedTuple):
    callback: Any  # Numba's CFunc, which owns the machine code
    address: ctypes.c_void_p
    pack: Callable[..., bytes]
    pointers: list[int]  # the positions of the pointer fields


@functools.cache
def compile_kernel(kernel: Any, fields: type, dtype: torch.dtype) -> Compiled:
    """Compile `kernel(first_worker, last_worker, arguments)` as a C callback."""
    dtype_name = str(dtype).removeprefix("torch.")
    members = field_types(fields, dtype_name) | _SCHEDULE
    arguments = ArgumentsType(f"{fields.__module__}.{fields.__name__}[{dtype_name}]", members)
    signature = types.void(types.int64, types.int64, arguments)

    # Numba numbers the variants of one name as it saves them, so two processes can save different
    # code under one number. A name per variant leaves them nothing to disagree on.
    variant = split_loops(kernel)
    variant.__qualname__ = f"{kernel.__name__}_{dtype_name}_{_fingerprint()}"
    compile_with = functools.partial(
        numba.cfunc, signature, pipeline_class=KernelPipeline, **_OPTIONS
    )
    with _collector_paused():
        try:
            callback = compile_with(cache=True)(variant)
        except (OSError, RuntimeError):  # no cache directory can be written, or the disk is full
            callback = compile_with(cache=False)(variant)

    kinds = list(members.values())
    layout = struct.Struct("".join("d" if kind == types.float64 else "q" for kind in kinds))
    pointers = [position for position, kind in enumerate(kinds) if isinstance(kind, PointerType)]
    return Compiled(callback, ctypes.c_void_p(callback.address), layout.pack, pointers)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Numba makes so many objects that the garbage collector would keep walking torch's heap."""
    with compiler_lock.global_compiler_lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


@functools.cache
def _fingerprint() -> str:
    """Identify the target and all that kernels are built from. Numba watches one file only."""
    target = numba.__version__, registry.cpu_target.target_context.codegen().magic_tuple()
    digest = hashlib.sha256(repr(target).encode())
    for source in *sorted(Path(__file__).parent.rglob("*.py")), Path(statistics.__file__):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
