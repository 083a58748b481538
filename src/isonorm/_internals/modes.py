"""What may intercept a call: transforms, dispatch modes, function modes and tracers."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeAlias

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch

_Context: TypeAlias = Callable[[], AbstractContextManager[object]]

TorchDispatchMode = _python_dispatch.TorchDispatchMode
func_transform_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
is_tracing: Callable[[], bool] = torch._C._is_tracing  # for torch.jit.trace
_dispatch_modes = torch._C._len_torch_dispatch_stack

function_mode_active: Callable[[], bool] = torch._C._is_torch_function_mode_enabled
pop_function_mode: Callable[[], TorchFunctionMode] = torch._C._pop_torch_function_stack
push_function_mode: Callable[[TorchFunctionMode], None] = torch._C._push_on_torch_function_stack

# Contexts that hide torch's functions from dispatch modes, from tensor subclasses, and from both
# subclasses and function modes.
dispatch_modes_disabled: _Context = _python_dispatch._disable_current_modes
subclasses_ignored: _Context = torch._C.DisableTorchFunctionSubclass
overrides_ignored: _Context = torch._C.DisableTorchFunction


def transform_active() -> bool:
    """Whether `torch.func` or forward-mode AD is active."""
    return func_transform_active() or forward_ad._current_level >= 0


def is_watched() -> bool:
    """Whether a compiler, a dispatch mode or a transform must see what a call does."""
    return (
        is_dynamo_compiling()
        or _dispatch_modes() > 0
        or func_transform_active()
        or forward_ad._current_level >= 0
    )


def dispatch_mode_active() -> bool:
    """Whether something watches every op: a FLOP counter, selective checkpointing, a tracer."""
    return _dispatch_modes() > 0


class _Lowering(threading.local):
    """Set while a compiler's backend traces one of our calls, on fake or functional tensors."""

    active = False


lowering = _Lowering()


def graph_being_recorded() -> bool:
    """Whether `torch.jit.trace`, `make_fx` or `torch.export` is recording a graph."""
    return not lowering.active and (
        torch.jit.is_tracing()  # type: ignore[attr-defined]
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )
