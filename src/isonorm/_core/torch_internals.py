"""Every private torch hook that isonorm relies on, so that an upgrade has one file to check."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_C = torch._C
_PRE_DISPATCH = _C.DispatchKey.PreDispatch
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def transform_active() -> bool:
    """Whether `torch.func` or forward-mode AD is at work."""
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def func_transform_active() -> bool:
    return _C._are_functorch_transforms_active()


def dispatch_mode_active() -> bool:
    """Whether something watches every op: a FLOP counter, selective checkpointing, a tracer."""
    return _C._len_torch_dispatch_stack() > 0


def graph_being_recorded() -> bool:
    """Whether `torch.jit.trace`, `make_fx` or `torch.export` is recording a graph."""
    return (
        _C._is_tracing()
        or _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or (
            dispatch_mode_active()
            and _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None
        )
    )


def is_ordinary_eager(*tensors: Tensor | None) -> bool:
    """None of the above, and plain tensors with their own memory: the usual case, in one call."""
    if (
        _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _C._len_torch_dispatch_stack()
        or _C._is_tracing()
    ):
        return False
    for tensor in tensors:
        if tensor is not None and not (type(tensor) in _PLAIN_TYPES and _C._has_storage(tensor)):
            return False
    return not _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)


def is_plain_type(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN_TYPES


def has_own_memory(tensor: Tensor) -> bool:
    """False for the stand-ins that autograd passes as gradients: batched ones, and lazy zeros."""
    return _C._has_storage(tensor) and not tensor._is_zerotensor()


def unwrapped(tensor: Tensor) -> Tensor:
    """The values under the wrappers of `torch.func`. Under `vmap` they have extra dimensions."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def assert_async(condition: Tensor, message: str) -> None:
    """Fail on the device, without waiting for it."""
    torch._assert_async(condition, message)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python prologue, which only prepares for `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
