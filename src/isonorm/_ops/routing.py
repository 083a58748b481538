"""Choose, for each call, between a backend's kernels and the reference."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from isonorm._core.errors import ArgumentError
from isonorm._core.spec import Operands, Spec
from isonorm._core.values import known_true
from isonorm._internals.compiler import evaluated_while_compiling, exporting
from isonorm._internals.modes import dispatch_mode_active, graph_being_recorded, transform_active
from isonorm._internals.tensors import has_storage, suits_kernels
from isonorm._kernels.backends import obstacle_for

from .selfcheck import fault_of

_BACKENDS = ("reference", "cpu", "triton", "fallback")
_warned: set[torch.device] = set()


class _Choice(threading.local):
    """The backend that `use_backend` has named on this thread."""

    def __init__(self) -> None:
        self.backend: str | None = None


chosen = _Choice()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run the calls that this thread makes inside the block on one backend.

    A call that the named kernels cannot serve raises, where it would otherwise run in plain
    torch. Backward runs where its forward ran. Higher derivatives always use the reference.
    Activation checkpointing and the heads run forward again, so call their backward inside the
    block too.

    Args:
        name: "cpu" or "triton", for those kernels. "fallback" is the plain torch in float32 that
            devices without them use, and "reference" is the specification, in float64. The Triton
            kernels take CUDA tensors, or CPU tensors if `TRITON_INTERPRET=1` is set.

    >>> import isonorm
    >>> with isonorm.use_backend("reference"):
    ...     isonorm.GroupNorm(1, 2)(torch.ones(1, 2, 3)).tolist()
    [[[0.0, 0.0, 0.0], [0.0, 0.0, 0.0]]]
    """
    if name not in _BACKENDS:
        raise ArgumentError(f"the backend must be one of {_BACKENDS}: got {name!r}.")
    previous, chosen.backend = chosen.backend, name
    try:
        if torch.compiler.is_dynamo_compiling():
            yield
        else:  # a GPU's backward would otherwise run on another thread, which has made no choice
            with torch.autograd.set_multithreading_enabled(False):
                yield
    finally:
        chosen.backend = previous


class Route(NamedTuple):
    backend: str
    as_op: bool  # the kernel runs as a registered op, which a compiler or a dispatch mode can see


def route(
    family: str, x: Tensor, *others: Tensor | None, obstacle: str | None = None
) -> Route | None:
    """The backend for a call of this family on these tensors, or None for the reference.

    An *obstacle* is a reason why no kernel can run a call. The caller may know of one.
    """
    name, compiling = chosen.backend, torch.compiler.is_dynamo_compiling()
    if name == "reference":
        return None
    backend, obstacle = name, obstacle or _obstacle(compiling, x, others)
    if obstacle is None:
        backend, obstacle = _backend_for(name, family, x.device, x.dtype)
    if obstacle is not None and name not in (None, "fallback"):
        raise RuntimeError(
            f"the {name} kernels cannot serve this call: {obstacle}. "
            "Outside use_backend() it runs in plain torch."
        )
    if obstacle is not None or backend is None or known_true(x.numel() == 0):
        return None
    return Route(backend, compiling or dispatch_mode_active())


def route_for(spec: Spec, operands: Operands) -> Route | None:
    """The route of a checked call. The fallback leaves packed batches to the reference."""
    found, offsets = route(spec.family, *operands), operands.offsets
    if found is None or offsets is None:
        return found
    return None if found.backend == "fallback" or known_true(offsets.shape[0] == 1) else found


@evaluated_while_compiling
def _backend_for(
    name: str | None, family: str, device: torch.device, dtype: torch.dtype
) -> tuple[str, str | None]:
    """The backend of that name, or else the default for the device, and its obstacle if any."""
    backend = name or ("cpu" if device.type == "cpu" else "triton")
    obstacle = obstacle_for(backend, device, dtype)
    if backend == "triton" and obstacle is None:
        obstacle = fault_of(family, device, dtype)
    if name or backend == "cpu" or obstacle is None or obstacle_for("fallback", device, dtype):
        return backend, obstacle
    if device not in _warned:
        _warned.add(device)
        message = f"isonorm runs {device} in plain torch, which is slower than Triton: {obstacle}."
        warnings.warn(message, stacklevel=2)
    return "fallback", None


def _obstacle(compiling: bool, x: Tensor, others: tuple[Tensor | None, ...]) -> str | None:
    if transform_active():
        return "it runs under torch.func or forward-mode AD"
    if exporting() if compiling else graph_being_recorded():
        return "it is being traced or exported"
    for tensor in (x, *others):
        if tensor is None:
            continue
        if not suits_kernels(tensor):
            return f"it has an argument of type {type(tensor).__name__}"
        if not compiling and not has_storage(tensor):
            return "it has an argument with no memory of its own"
    return None
