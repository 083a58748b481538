"""Compile a kernel on first use: Numba makes LLVM's code of it, and LLVM makes machine code."""

import contextlib
import functools
import gc
import os
import threading
from collections.abc import Callable, Iterator
from typing import TypeAlias, TypeVar

import numba
from llvmlite import binding as llvm
from numba.extending import overload

from . import disk
from .arguments import POINTERS, Arguments, Numbers, Variant
from .linking import Pipeline
from .simd import host
from .simd.arguments import ArgumentsType
from .simd.formats import COMPUTED
from .simd.pointers import PointerType
from .simd.rewriting import rewritten

OBSTACLE = "NUMBA_DISABLE_JIT is set" if numba.config.DISABLE_JIT else None

Kernel: TypeAlias = Callable[[int, int, Arguments], None]
_Function = TypeVar("_Function", bound=Callable[..., object])

# Division follows IEEE 754 rather than raising, and nothing is allocated.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "pipeline_class": Pipeline}

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would inherit a lock that nobody releases.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def helper(function: _Function, *, forceinline: bool = False) -> _Function:
    """Make a function callable from kernels. It is compiled for the types that it is given.

    If it reads the flags of `a`, that must be its first argument.
    """

    def specialized(*kinds: numba.types.Type) -> Callable[..., object]:
        return rewritten(function, getattr(kinds[0], "flags", {}))

    options = _OPTIONS | {"forceinline": forceinline, "no_cfunc_wrapper": True}
    overload(function, jit_options=options, strict=False)(specialized)
    return function


def inline(function: _Function) -> _Function:
    """A helper that runs once per line or more, where a call would cost as much as its work."""
    return helper(function, forceinline=True)


def address_of(kernel: Kernel, variant: Variant) -> int:
    """The address of `kernel(first_worker, last_worker, arguments)`, as a C function."""
    with _lock:
        return _engine_for(kernel, variant).get_function_address("kernel")


@functools.cache
def _engine_for(kernel: Kernel, variant: Variant) -> llvm.ExecutionEngine:
    """The engine owns the machine code. Loading code from the disk does not start Numba."""
    # The variant is kept out of the name, because Windows limits a path to 260 characters.
    name = f"{kernel.__module__.rpartition('.')[2]}-{kernel.__name__}"
    target = variant, host.TRIPLE, host.NAME, host.FEATURES
    digests = disk.sources_of(kernel.__module__), disk.sources_of(__name__)
    source = numba.__version__, llvm.llvm_version_info, digests
    code = disk.cached(name, target, source, lambda: _machine_code(kernel, variant))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(host.TRIPLE)
    reloc = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(host.NAME, host.FEATURES, reloc=reloc, jit=True)


def _machine_code(kernel: Kernel, variant: Variant) -> bytes:
    arguments = _arguments_type(variant)
    signature = numba.types.void(numba.int64, numba.int64, arguments)
    with _collector_paused():
        callback = numba.cfunc(signature, **_OPTIONS)(rewritten(kernel, arguments.flags))
    module, machine = llvm.parse_assembly(callback.inspect_llvm()), _machine()
    for value in *module.functions, *module.global_variables:
        if value.name == callback.native_name:
            value.name = "kernel"
        elif not value.is_declaration and not value.name.startswith("llvm."):
            value.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)  # it moves tests out of loops
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    needed = [f.name for f in module.functions if f.is_declaration and f.name[:5] != "llvm."]
    assert not needed, f"a kernel must not raise, or call Numba's runtime: it needs {needed}"
    return machine.emit_object(module)


def _arguments_type(variant: Variant) -> ArgumentsType:
    dtypes = variant._asdict() | {"computed": COMPUTED[variant.data].name}
    fields = {
        name: PointerType(dtypes.get(kind, kind) or variant.data) for name, kind in POINTERS.items()
    }
    for name, kind in Numbers.__annotations__.items():
        fields[name] = numba.float64 if kind is float else numba.int64
    return ArgumentsType("_".join(map(str, variant)), fields, vars(variant.flags()))


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Numba makes so many objects that the garbage collector would keep walking torch's heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
